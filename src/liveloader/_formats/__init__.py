"""From a file to chunks of typed columns. A format's library is imported when it is first read."""

from .cells import Cells, Chunk, Name, Packed, decode_nested, no_cells
from .choice import KNOWN, TEXT_FORMATS, compression_of, format_of, read_chunks
from .column_types import Type, joined
from .source import Malformed, Parsing, Source, check_size, folded, matching, optional_import

__all__ = [
    "KNOWN",
    "TEXT_FORMATS",
    "Cells",
    "Chunk",
    "Malformed",
    "Name",
    "Packed",
    "Parsing",
    "Source",
    "Type",
    "check_size",
    "compression_of",
    "decode_nested",
    "folded",
    "format_of",
    "joined",
    "matching",
    "no_cells",
    "optional_import",
    "read_chunks",
]
