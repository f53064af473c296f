"""A source file's size and version when it was found."""

from __future__ import annotations

import os
from typing import NamedTuple

from .._util.renamed import moved_to


class FileChanged(RuntimeError):
    """A source file is no longer the version that was indexed."""


class File(NamedTuple):
    path: str
    """The absolute path, or the URL without any password or signature."""
    size: int
    """The number of bytes, or -1 if a server does not tell it."""
    version: str
    """The modification time, or a server's equivalent such as an ETag."""
    ctime: int = 0
    """The ctime, which also reveals a change whose modification time was set back."""
    is_remote: bool = False
    partition: tuple[tuple[str, int | str | None], ...] = ()
    """The columns that its folders name, as in `year=2024/`, with their values."""
    secret_url: str = ""
    """The URL to request, where that is not `path`. It belongs in no message, key or state."""

    def __repr__(self) -> str:
        return f"File({self.path!r}, {self.size}, {self.version!r})"

    @classmethod
    def local(cls, path: str) -> File:
        status = os.stat(path)
        return cls(path, status.st_size, str(status.st_mtime_ns), status.st_ctime_ns)

    @property
    def name(self) -> str:
        """The last component of the path or URL."""
        if self.is_remote:
            return self.path.partition("::")[0].partition("?")[0].rpartition("/")[2]
        return os.path.basename(self.path)

    def check(self) -> None:
        """Raise if a local file has changed. A remote file is read from its copy, so is safe."""
        if self.is_remote:
            return
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            raise self.changed("was removed") from None
        if status.st_size != self.size or str(status.st_mtime_ns) != self.version:
            raise self.changed()

    def changed(self, how: str = "has changed") -> FileChanged:
        return FileChanged(
            f"{self.path} {how} since it was indexed, so its rows may no longer be where they "
            "were. Make a new FileDataset, which indexes only what has changed."
        )


globals()["__getattr__"] = moved_to(
    "_files.change_check", Watch="FileChangeCheck", FileChangeCheck=""
)
