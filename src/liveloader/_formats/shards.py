"""The reader of WebDataset's tar shards. It records where members lie, and extracts nothing."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import numpy as np

from .._util.messages import name_key
from . import outlines
from .cells import Cells, Chunk, Packed, plain_cells
from .column_types import SPAN_BYTES, Type
from .outlines import Block
from .source import MAX_COLUMNS, Malformed, SourceFile, folded
from .tar_headers import FILE, FOLDER, SPARSE, members_of

_KEY, _BAD = "__key__", "__bad__"
_METADATA = re.compile(r"__[^/]*__($|/)")
_CHUNK_SPANS = 1 << 22
_AFTER_END = 1 << 20
"""How far past a tar's end another is looked for. Writers pad with far fewer zeros."""
_MANY_PARTS = 8
_SHOWN = 3
_DOTS = (
    "A key ends at a name's first dot, as in WebDataset, so members whose names differ only after "
    "it form one sample. If they should not, rename them to have no other dots."
)


def read_tar(source: SourceFile) -> Iterator[Chunk]:
    shard = _TarSamples(source)
    shard.warn()
    return shard.chunks(source.select([_KEY, *shard.members]) if shard.keys else [])


def read_block(block: Block, source: SourceFile) -> Iterator[Chunk]:
    shard = _TarSamples(source, is_whole=False)
    own = {folded(name): name for name in [_KEY, *shard.members]}
    wanted = [own.get(folded(name), name.lower()) for name in source.parsing.columns or ()]
    return shard.chunks(wanted or [_KEY, *shard.members])


def cut_points(source: SourceFile) -> list[tuple[int, int, int]]:
    """Return the rows, start and stop of blocks of whole samples, each a tar but for its end."""
    shard = _TarSamples(source)
    rows, starts = [0], [0]
    for row, start in enumerate(shard.starts):
        stop = shard.starts[row + 1] if row + 1 < len(shard.starts) else shard.end
        if rows[-1] and stop - starts[-1] > outlines.BLOCK_BYTES and start > shard.starts[row - 1]:
            rows.append(0)
            starts.append(start)
        rows[-1] += 1
    return list(zip(rows, starts, [*starts[1:], shard.end], strict=True)) if shard.keys else []


class _TarSamples:
    """A tar's samples. Each is a run of members whose names agree up to their first dot."""

    def __init__(self, source: SourceFile, *, is_whole: bool = True) -> None:
        self._source = source
        self.keys: list[str] = []
        self.starts: list[int] = []
        """Where the headers begin that each sample needs."""
        self.members: dict[str, list[int]] = {}
        """The row, start and stop of one member after another, by their extension."""
        self._links: list[str] = []
        self._unnamed: list[str] = []
        key, first, sample = "", 0, dict[str, tuple[int, int]]()
        for name, kind, header, start, stop in members_of(source.memory.data, is_whole=is_whole):
            base = name.rfind("/") + 1
            dot = name.find(".", base)
            if kind == FOLDER or dot == base or (name[:2] == "__" and _METADATA.match(name)):
                continue
            if dot < 0 or kind != FILE:
                self._skip(name, kind)
                continue
            if name[:dot] != key:
                self._add(key, first, sample)
                key, first, sample = name[:dot], header, {}
            extension = name[dot + 1 :].lower()
            if extension in sample or extension == _KEY:
                raise Malformed(f"its sample {key!r} has the member {name!r} twice.")
            sample[extension] = start, stop
        self._add(key, first, sample)
        self.end = start

    def _skip(self, name: str, kind: int) -> None:
        if kind == SPARSE:
            raise Malformed(f"its member {name!r} is sparse. Pack it again without --sparse.")
        (self._unnamed if kind == FILE else self._links).append(name)

    def _add(self, key: str, first: int, sample: dict[str, tuple[int, int]]) -> None:
        if not sample or (_BAD in sample and sample[_BAD][1] > sample[_BAD][0]):
            return
        row, members = len(self.keys), self.members
        for extension, (start, stop) in sample.items():
            if extension in members:
                members[extension] += row, start, stop
            else:
                members[extension] = [row, start, stop]
        self.keys.append(key)
        self.starts.append(first)

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        if not (rows := len(self.keys)):
            return
        self._check_limits(names)
        found = {name: np.array(self.members.get(name, ()), np.int64) for name in names}
        step = max(1, _CHUNK_SPANS // len(names))
        for start in range(0, rows, step):
            keys, chunk = self.keys[start : start + step], Chunk()
            for name, members in found.items():
                if name == _KEY:
                    chunk[name,] = plain_cells(keys)
                    continue
                low, high = np.searchsorted(members[::3], [start, start + step])
                own, spans = members.reshape(-1, 3)[low:high], np.full((len(keys), 2), -1)
                spans[own[:, 0] - start] = own[:, 1:]
                kind = Type("member", gaps=len(own) < len(keys))
                chunk[name,] = Cells(
                    kind, len(keys), list, strings=Packed(self._source.memory, spans)
                )
            yield chunk

    def _check_limits(self, names: Sequence[str]) -> None:
        rows, limit = len(self.keys), self._source.max_bytes
        found = f"its {rows:,} samples have {len(names):,} keys, such as {name_key(names[-1])}"
        remedy = f"{_DOTS} Or choose some with columns=" if "." in names[-1] else "Pass columns="
        if len(names) > MAX_COLUMNS:
            raise Malformed(f"{found}, and the limit is {MAX_COLUMNS:,} columns. {remedy}.")
        if (size := SPAN_BYTES * rows * len(names)) > limit:
            raise Malformed(
                f"{found}. Their index takes {size:,} bytes, and the limit for a file of its size "
                f"is {limit:,}. {remedy}, or raise max_decoded_bytes=."
            )

    def warn(self) -> None:
        """Warn where WebDataset's rules probably do not give the samples that were meant."""
        warn = self._source.warn
        if self._links:
            warn(
                f"members that are links or special files are left out: {_some(self._links)}. To "
                "keep them, pack with tar --dereference --hard-dereference."
            )
        if self._unnamed:
            warn(f"members without an extension are left out: {_some(self._unnamed)}.")
        if odd := self._odd_keys():
            warn(f"it has samples with odd keys, such as {odd}. {_DOTS}")
        if scattered := self._scattered():
            warn(
                f"members of one name are not next to each other, and so are separate samples, as "
                f"in WebDataset: {_some(scattered)}. To join them, pack with tar --sort=name."
            )
        if self._source.memory[self.end : self.end + _AFTER_END].any():
            warn(
                f"data after the end of the tar is left out, from byte {self.end:,}. Join tars "
                "with tar --concatenate, and not with cat."
            )

    def _odd_keys(self) -> str | None:
        """Describe a sample whose keys all have a dot, and all are missing from other samples."""
        dotted = [name for name in self.members if "." in name]
        if len(self.keys) == 1 and len(dotted) > _MANY_PARTS:
            return f"{_some(dotted)} in {name_key(self.keys[0])}"
        rare = {name for name in dotted if len(self.members[name]) < 3 * len(self.keys)}
        if not rare:
            return None
        is_odd = np.ones(len(self.keys), bool)
        for name in self.members.keys() - rare:
            is_odd[self.members[name][::3]] = False
        if not is_odd.any():
            return None
        row = int(is_odd.argmax())
        own = [name for name in dotted if row in self.members[name][::3]]
        return f"{_some(own)} in {name_key(self.keys[row])}"

    def _scattered(self) -> list[str]:
        """Return the keys that several samples have, none of which share an extension."""
        if len(set(self.keys)) == len(self.keys):
            return []
        rows, repeated = dict[str, int](), dict[str, None]()
        for row, key in enumerate(self.keys):
            if rows.setdefault(key, row) != row:
                repeated[key] = None
        for members in self.members.values():
            seen = set()
            for key in map(self.keys.__getitem__, members[::3]):
                if key in seen:  # as in joined shards, each of which counts from 0
                    repeated.pop(key, None)
                seen.add(key)
        return list(repeated)


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _SHOWN
    return ", ".join(map(name_key, names[:_SHOWN])) + f" and {rest:,} more" * (rest > 0)
