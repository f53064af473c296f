"""The reader of Arrow IPC files and streams, and of Feather files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.feather

from .arrow_cells import batch_chunks, chosen_fields, true_causes
from .arrow_messages import FILE_MAGIC, largest_allocation
from .cells import Chunk
from .source import SourceFile

_SMALL_BATCH = 1 << 20
"""Smaller batches are joined. Larger ones are not copied, and so can be mapped in place."""
_FEATHER_1 = b"FEA1"


def read_arrow(source: SourceFile) -> Iterator[Chunk]:
    with true_causes():
        yield from batch_chunks(_batches(source), source, _SMALL_BATCH)


def _batches(source: SourceFile) -> Iterable[Any]:
    memory, head = pa.py_buffer(source.memory), source.memory[:8].tobytes()
    if head.startswith(_FEATHER_1):  # which has no compression
        table = pa.feather.read_table(pa.BufferReader(memory))
        return list(table.select(chosen_fields(table.schema, source)).to_batches())
    opener = pa.ipc.open_file if head.startswith(FILE_MAGIC) else pa.ipc.open_stream
    fields = chosen_fields(opener(memory).schema, source)
    source.check_size(compressed := largest_allocation(memory))
    if compressed and fields:
        return _all_of(opener(memory, options=pa.ipc.IpcReadOptions(included_fields=fields)))
    # Asked for some fields, pyarrow would copy them out of the mapped file.
    return (batch.select(fields) for batch in _all_of(opener(memory)))


def _all_of(reader: Any) -> Iterator[Any]:
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        reader = map(reader.get_batch, range(reader.num_record_batches))
    yield from reader
