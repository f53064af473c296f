"""The reader of WebDataset's tar shards. It records where members lie, and extracts nothing."""

from __future__ import annotations

import tarfile
from collections.abc import Iterator

import numpy as np

from .cells import Cells, Chunk, Packed, plain_cells
from .column_types import Type
from .source import Malformed, SourceFile

_KEY = "__key__"


def read_tar(source: SourceFile) -> Iterator[Chunk]:
    rows: dict[str, int] = {}
    members: dict[str, dict[int, tuple[int, int]]] = {}
    for member in _members(source):
        folder, slash, name = member.name.rpartition("/")
        stem, _, extension = name.partition(".")
        if member.isdir() or not (stem and extension):
            continue
        if not member.isreg() or member.issparse():
            raise Malformed(
                f"its member {member.name!r} is a link, sparse or special. Pack plain files, as "
                "tar --dereference --hard-dereference does."
            )
        row = rows.setdefault(folder + slash + stem, len(rows))
        spans = members.setdefault(extension.lower(), {})
        if row in spans:
            raise Malformed(f"it has the member {member.name!r} twice.")
        spans[row] = member.offset_data, member.offset_data + member.size
    if not rows:
        return
    chunk: Chunk = {}
    for name in source.select([_KEY, *members]):
        if name == _KEY:
            chunk[name,] = plain_cells(list(rows))
            continue
        ends = np.full((len(rows), 2), -1)
        ends[list(members[name])] = list(members[name].values())
        kind = Type("member", gaps=len(members[name]) < len(rows))
        chunk[name,] = Cells(kind, len(rows), list, strings=Packed(source.memory, ends))
    yield chunk


def _members(source: SourceFile) -> Iterator[tarfile.TarInfo]:
    with tarfile.open(source.path, "r:") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            yield member
        # tarfile takes a missing or damaged header for the end, which is a block of zeros.
        end = source.memory[archive.offset : archive.offset + tarfile.BLOCKSIZE]
        if len(end) < tarfile.BLOCKSIZE or end.any():
            raise Malformed(f"it is truncated or damaged at byte {archive.offset:,}.")
