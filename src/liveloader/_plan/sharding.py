"""The sharding of a step over ranks. All ranks cut the same steps, so their cursors agree."""

from __future__ import annotations

from typing import NamedTuple


class Shard(NamedTuple):
    """One rank's part of the samples of a step."""

    rows: range
    pad_to: int
    is_filler: bool
    """Whether the step had nothing left for this rank, which then repeats another's samples."""
    step_size: int


class Rank(NamedTuple):
    number: int = 0
    world_size: int = 1
    pads_at_end: bool = False
    """Whether a short step fills rank after rank, so that all padding follows all real rows."""

    def shard(self, samples: int, unit: int, pad_to: int) -> Shard:
        """Return this rank's shard. Shards are as equal as runs of `unit` samples allow."""
        runs = samples // unit
        each, extra = divmod(runs, self.world_size)
        most = max(each + (extra > 0), pad_to // unit)
        first = self.number * each + min(self.number, extra)
        count = each + (self.number < extra)
        if self.pads_at_end:
            first = self.number * most
            count = max(0, min(most, runs - first))
        if not count:
            first = self.number % runs
        rows = range(first * unit, (first + max(1, count)) * unit)
        is_short = most * unit > len(rows)
        return Shard(rows, max(pad_to, most * unit) if is_short else pad_to, not count, samples)
