"""Fetching one block from its file, and decoding it into the cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..._formats.cells import Chunk
from ..._formats.column_types import Type, joined
from ..._formats.source import Malformed
from ..._types import Array
from ..addresses import map_file
from ..decoding import Types, label, packed, resolved, typed_chunks
from ..fields import Field
from ..file import File
from . import block_files
from .catalog import Catalog, FileBlock
from .downloads import staged_block
from .folder import BLOCK, Reservation
from .index_files import REMEDY
from .settings import FetchSettings

_OUTDATED = f"Write an index, which records the files as they are, and pass it as index=: {REMEDY}"


class BlockSet:
    """The blocks of one dataset, by number."""

    def __init__(self, files: Sequence[File], catalog: Catalog, settings: FetchSettings) -> None:
        self.files, self.settings = files, settings
        self._schema, self._blocks = catalog.schema, catalog.blocks
        self.field_sizes = [Field.of(*column).row_size() for column in self._schema.types.items()]
        self._records = [block.rows * sum(self.field_sizes) for block in self._blocks]
        heaps = [block.heap_bytes for block in self._blocks]
        self.sizes = np.array(list(map(block_files.size_of, self._records, heaps)), np.int64)
        """An estimate of the size of each in the cache."""
        self.staged_sizes = np.array([block.staged_bytes for block in self._blocks], np.int64)
        self._names: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._blocks)

    def file_of(self, number: int) -> File:
        return self.files[self._blocks[number].file]

    def name(self, number: int) -> str:
        if number not in self._names:
            block = self._blocks[number]
            what = block.rows, block.part and block.part.ranges, resolved(self._types_of(block))
            self._names[number] = self.settings.name_for(self.file_of(number), *what) + BLOCK
        return self._names[number]

    def _types_of(self, block: FileBlock) -> Types:
        """Return the common types, by the names that the block's file has for them."""
        return dict(
            zip(self._schema.spellings[block.file], self._schema.types.values(), strict=True)
        )

    def map(self, number: int) -> Array | None:
        """Map a block, or return None if it is not in the cache."""
        folder = self.settings.folder
        try:
            memory = map_file(folder.file(self.name(number)))
        except FileNotFoundError:
            return None
        if block_files.is_whole(memory, self._records[number]):
            return memory
        folder.discard(self.name(number))
        return None

    def fetch(self, number: int, on_claim: Callable[[], None] | None = None) -> None:
        """Put a block into the cache.

        With `on_claim`, which is called once there is room, raise `Busy` in place of waiting.
        """

        def write(room: Reservation) -> None:
            if on_claim is not None:
                on_claim()
            self._decode(self._blocks[number], room)

        size = int(self.sizes[number] + self.staged_sizes[number])
        self.settings.make(self.file_of(number), self.name(number), size, write, wait=not on_claim)

    def _decode(self, block: FileBlock, room: Reservation) -> None:
        file, types, total = self.files[block.file], self._types_of(block), 0
        with (
            staged_block(file, block.part, self.settings, room) as (source, read),
            room.result() as stream,
        ):
            writer = block_files.BlockWriter(stream, block.rows, self.field_sizes)
            for rows, chunk in typed_chunks(file, source, read):
                _check_types(chunk, types)
                if (total := total + rows) <= block.rows:
                    writer.add(rows, list(packed(rows, chunk, resolved(types)).values()))
                    source.check_size(stream.tell())
            file.check()
            if total != block.rows:
                raise Malformed(
                    f"{total:,} rows were read where {block.rows:,} were counted, so its index is "
                    f"stale. {_OUTDATED}"
                )
            writer.finish()


def _check_types(chunk: Chunk, types: Types) -> None:
    for name in chunk:
        if name not in types:
            raise Malformed(f"it has {label(name)}, which its index lacks. {_OUTDATED}")
    for name, expected in types.items():
        found = chunk[name].type if name in chunk else Type("empty")
        both = joined(expected, found)
        if both is None or Field.of(name, both) != Field.of(name, expected):
            what = "missing values" if found.kind == "empty" or found.gaps else found
            raise Malformed(
                f"{label(name)} has {what} here, where the footers or the index told of "
                f"{expected}. {_OUTDATED}"
            )
