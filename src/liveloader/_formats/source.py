"""The input of a format's reader, and the error that readers raise for a bad file."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from .._types import Array
from .._util.messages import name_key

CHUNK_BYTES = 8 << 20
"""The approximate number of bytes that a reader decodes at a time."""
MAX_NESTING = 64
MAX_COLUMNS = 1 << 16
_SHOWN_NAMES = 20


class Malformed(ValueError):
    """A file cannot be read. The message leaves out its path, which the caller adds."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


def too_deep(line: int | None = None) -> Malformed:
    return Malformed(f"its values are nested more than {MAX_NESTING} deep, the limit.", line)


@dataclasses.dataclass(frozen=True)
class Parsing:
    """The options that decide how a file is parsed into rows. `FileDataset` describes them."""

    columns: tuple[str, ...] | None = None
    text_columns: tuple[str, ...] = ()
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    quoted: bool = True
    escape: str | None = None
    skip_lines: int | None = None
    names: tuple[str, ...] | None = None
    missing: tuple[str, ...] = ()
    keep_blank_lines: bool = False
    dtype: str | None = None


class SourceFile(NamedTuple):
    """A local, non-empty file to be read, with the options for reading it."""

    path: str
    memory: Array
    """The whole file, memory-mapped. Values that are views of it are not copied into the cache."""
    parsing: Parsing
    max_bytes: int
    warnings: list[str]

    def warn(self, message: str) -> None:
        """Note something doubtful about the file. The message leaves out its path."""
        if message not in self.warnings:
            self.warnings.append(message)

    def select(self, names: Iterable[str]) -> list[str]:
        """Return the file's column names that `columns=` asks for. Raise if one is missing."""
        names = list(names)
        trimmed = {name.strip(): name for name in names}
        chosen = []
        for wanted in self.parsing.columns or ():
            if (found := matching(wanted, trimmed)) is None:
                shown = ", ".join(map(name_key, names[:_SHOWN_NAMES]))
                more = ", ..." * (len(names) > _SHOWN_NAMES)
                raise Malformed(f"it has no column {wanted!r}. Its columns are {shown}{more}.")
            chosen.append(trimmed[found])
        chosen = [name for name in names if self.parsing.columns is None or name in chosen]
        seen = set()
        for name in map(str.strip, chosen):
            if name in seen:
                raise Malformed(
                    f"two columns are named {name!r}. Rename one, or leave both out of columns=."
                )
            seen.add(name)
        return chosen

    def wants(self, name: str) -> bool:
        """Return whether `columns=` asks for a column, in formats that name them row by row."""
        columns = self.parsing.columns
        return columns is None or folded(name) in map(folded, columns)

    def check_size(self, decoded_bytes: int) -> None:
        check_size(decoded_bytes, self.max_bytes)


def check_size(decoded_bytes: int, max_bytes: int) -> None:
    if decoded_bytes > max_bytes:
        raise Malformed(
            f"it decodes to at least {decoded_bytes:,} bytes, and the limit for a file of its size "
            f"is {max_bytes:,}. If that is expected, raise max_decoded_bytes=."
        )


def folded(name: str) -> str:
    return name.strip().casefold()


def matching(wanted: str, names: Collection[str]) -> str | None:
    """Return the name equal to `wanted`, else the only case-insensitive match, else None."""
    if wanted in names:
        return wanted
    alike = [name for name in names if folded(name) == folded(wanted)]
    return alike[0] if len(alike) == 1 else None


def optional_import(library: str, purpose: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise ImportError(f'{purpose} needs {library}: pip install "liveloader[files]"') from error
