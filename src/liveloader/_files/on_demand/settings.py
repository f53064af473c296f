"""What decides how a dataset's files are read and where they are cached."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..._formats.readers import REVISIONS, format_of
from ..._formats.source import Parsing
from ..._util.sizes import spell_size
from ..file import File
from ..staging import decoded_limit, naming_errors
from .folder import BoundedFolder, Reservation, TooLittleReserved

UNLIMITED = 10**15
OVERHEAD = 512
"""The bytes of a limit that are left for the folder's bookkeeping."""


class FetchSettings(NamedTuple):
    path: str
    limit: int
    parsing: Parsing
    format_name: str | None
    max_bytes: int | None
    storage_options: Mapping[str, Any]

    @property
    def folder(self) -> BoundedFolder:
        return BoundedFolder.at(self.path, self.limit)

    def format_of(self, file: File) -> str:
        name = self.format_name or format_of(file.name)
        assert name is not None
        return name

    def decoded_limit(self, file: File) -> int:
        return decoded_limit(file, self.max_bytes)

    def options(self) -> dict[str, Any]:
        """Return the options that decide a file's rows, without defaults, as plain values."""
        given, usual = dataclasses.asdict(self.parsing), dataclasses.asdict(Parsing())
        options = {key: value for key, value in given.items() if value != usual[key]}
        options.update({"format": self.format_name} if self.format_name else {})
        plain: dict[str, Any] = json.loads(json.dumps(options))
        return plain

    def name_for(self, file: File, *what: Any) -> str:
        """Return a name in the cache, which differs for each version of a file and each option."""
        revision = REVISIONS.get(self.format_of(file), 0)
        source = file.path, file.size, file.version, file.ctime, file.partition
        text = repr((source, revision, self.parsing, self.format_name, what))
        return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:32]

    def make(
        self,
        file: File,
        name: str,
        size: int,
        write: Callable[[Reservation], None],
        *,
        wait: bool = True,
    ) -> None:
        """Have `write` make the cache's file `name` from `file`, unless someone else has.

        `size` is an estimate of the room that this takes. Without `wait`, it may raise `Busy`.
        """
        self.folder.uninterrupted(lambda: self._make_now(file, name, size, write, wait))

    def _make_now(
        self, file: File, name: str, size: int, write: Callable[[Reservation], None], wait: bool
    ) -> None:
        folder, attempts = self.folder, 5
        while True:
            size = folder.outgrown.get(name, size)
            if size + OVERHEAD > self.limit:
                raise self.too_small(size, f"to fetch and decode {file.path}")
            with naming_errors(file, folder.path):
                try:
                    if room := (folder.claim if wait else folder.try_claim)(name, size):
                        with room:
                            write(room)
                    return
                except TooLittleReserved as error:
                    needed = error.args[0]
                    folder.outgrown[name] = max(needed, min(2 * needed, self.limit - OVERHEAD))
                except FileNotFoundError as error:  # the folder may be deleted at any time
                    if folder.path not in str(error) or not (attempts := attempts - 1):
                        raise

    def too_small(self, needed: int, purpose: str, remedy: str = "") -> ValueError:
        return ValueError(
            f"cache_size is {self.limit:,} bytes, which is too small {purpose}. That takes "
            f'at least cache_size="{spell_size(needed + OVERHEAD)}".{remedy}'
        )
