"""Learning a file's row count, types and blocks: from its footer or header, or by reading it."""

from __future__ import annotations

import contextlib
import functools
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..._formats import shards
from ..._formats.cells import Name
from ..._formats.column_types import Type
from ..._formats.compression import compression_of
from ..._formats.outlines import Block, Outline, outline_of
from .. import remote
from ..decoding import Types, packed, resolved, typed_chunks, widened
from ..file import File
from ..staging import Busy, naming_errors
from .downloads import staged_block, staged_size
from .folder import SUMMARY, Reservation
from .settings import FetchSettings

_REQUESTS = 32
"""The footers that are asked for at a time. They are small, so only the latency counts."""
_USUAL_SIZE = 256
"""The bytes that are reserved for a summary, which may grow."""


class Scan(NamedTuple):
    """What reading a whole file has shown."""

    types: dict[Name, Type]
    rows: int
    heap_bytes: dict[Name, int]
    """The size of each column whose values have no fixed size, apart from a tar's members."""
    plain_size: int
    """The file's size once it is decompressed."""
    cuts: list[tuple[int, int, int]]
    """The rows, start and stop of each part, if it is a tar that can be fetched in parts."""
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        heaps = [self.heap_bytes.get(name, 0) for name in self.types]
        return {**self._asdict(), "types": _types_to_json(self.types), "heap_bytes": heaps}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Scan:
        types = _types_from_json(saved["types"])
        heaps = dict(zip(types, map(_count, saved["heap_bytes"]), strict=True))
        cuts = [(_count(rows), _count(start), _count(stop)) for rows, start, stop in saved["cuts"]]
        rows, size = _count(saved["rows"]), _count(saved["plain_size"])
        return cls(types, rows, heaps, size, cuts, list(map(str, saved["warnings"])))


def _types_to_json(types: Types) -> list[Any]:
    return [[name, *kind] for name, kind in types.items()]


def _types_from_json(saved: Any) -> dict[Name, Type]:
    types = {
        tuple(map(str, name)): Type(kind, dtype, tuple(map(int, shape)), *facts)
        for name, kind, dtype, shape, *facts in saved
    }
    for kind in map(Type.resolved, types.values()):
        if kind.kind == "number" and kind.array_type().kind not in "biufc":
            raise ValueError(f"{kind.dtype!r} is no type of numbers")
    return types


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is no count")
    return value


def outlines_of(jobs: Sequence[tuple[File, FetchSettings]]) -> list[Outline | None]:
    """Return what each file's footer or header tells, or None if it has none that does."""
    first, settings = jobs[0]
    name = settings.name_for(first._replace(size=0, version=""), "outlines") + SUMMARY
    is_remote = any(file.is_remote for file, _ in jobs)
    saved = (is_remote and _load(settings, name)) or {}
    keys = [own.name_for(file) for file, own in jobs]

    def find(key: str, job: tuple[File, FetchSettings]) -> Outline | None:
        return _outline_from_json(saved[key]) if key in saved else _outline(*job)

    pool = ThreadPoolExecutor(_REQUESTS if is_remote else 1)
    try:
        found = list(pool.map(find, keys, jobs))
    finally:
        pool.shutdown(cancel_futures=True)
    fresh = {key: each for key, each in zip(keys, found, strict=True) if each is not None}
    if is_remote and fresh.keys() - saved.keys():
        text = _framed(
            {k: {**o._asdict(), "types": _types_to_json(o.types)} for k, o in fresh.items()}
        )
        settings.folder.discard(name)
        if len(text) < settings.limit // 20:  # it only saves requests, and blocks need the room
            with contextlib.suppress(Busy):
                settings.make(first, name, len(text), functools.partial(_write, text), wait=False)
    return found


def _outline(file: File, settings: FetchSettings) -> Outline | None:
    def read(start: int, stop: int) -> bytes:
        return remote.read(file, start, stop, settings.storage_options)

    if compression_of(file.name) or file.size <= 0:
        return None
    with naming_errors(file, settings.path):
        return outline_of(settings.format_of(file), read, file.size, settings.parsing)


def _outline_from_json(saved: Mapping[str, Any]) -> Outline:
    blocks = [
        Block(rows, tuple(map(tuple, ranges)), *rest) for rows, ranges, *rest in saved["blocks"]
    ]
    return Outline(_types_from_json(saved["types"]), blocks, tuple(map(tuple, saved["guessed"])))


def scan(
    file: File,
    settings: FetchSettings,
    part: Block | None = None,
    advance: Callable[[int], None] = lambda rows: None,
    *,
    wait: bool = True,
) -> Scan:
    """Read a file or a part of it, keeping only what it shows. Processes share the work."""
    name, found = settings.name_for(file, "scan", part and part.ranges) + SUMMARY, list[Scan]()
    size = max(0, file.size) * file.is_remote if part is None else staged_size(part)

    def write(room: Reservation) -> None:
        found[:] = [_scanned(file, part, settings, room, advance)]
        _write(_framed(found[0].to_json()), room)

    while not found:
        if (saved := _load(settings, name)) is not None:
            return Scan.from_json(saved)
        settings.make(file, name, size + _USUAL_SIZE, write, wait=wait)
        if not (found or wait):
            raise Busy
    return found[0]


def _scanned(
    file: File,
    part: Block | None,
    settings: FetchSettings,
    room: Reservation,
    advance: Callable[[int], None],
) -> Scan:
    with staged_block(file, part, settings, room, advance) as (source, read):
        seen: Types = {}
        total, heaps = 0, dict[Name, int]()
        for rows, chunk in typed_chunks(file, source, read):
            seen, total = widened(seen, chunk), total + rows
            ragged = {
                n: t for n, t in resolved(seen).items() if t.is_ragged() and t.kind != "member"
            }
            for column, (_, spans) in packed(rows, chunk, ragged).items():
                assert spans is not None
                heaps[column] = heaps.get(column, 0) + int((spans[:, 1] - spans[:, 0]).sum())
            source.check_size(sum(heaps.values()))
            advance(rows)
        is_plain_tar = (
            settings.format_of(file) == "tar" and len(source.memory) == file.size and total
        )
        cuts = shards.cut_points(source) if is_plain_tar else []
        file.check()
    return Scan(dict(seen), total, heaps, len(source.memory), cuts, source.warnings)


def _framed(value: Any) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    return b"%08x" % zlib.crc32(text) + text


def _write(text: bytes, room: Reservation) -> None:
    with room.result() as stream:
        stream.write(text)


def _load(settings: FetchSettings, name: str) -> Any:
    """Return a cached summary, or None. A damaged one is deleted, so that it is made again."""
    try:
        with open(settings.folder.file(name), "rb") as stream:
            checksum, text = stream.read(8), stream.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if checksum == b"%08x" % zlib.crc32(text):
        return json.loads(text)
    settings.folder.discard(name)
    return None
