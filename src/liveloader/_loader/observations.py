"""What a loader's batches have shown of how they were made, and what `report()` says of that."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from .._cache.sample_cache import SampleCache
from .._deferred import events
from .._deferred.events import details
from .._fetch.spec import ExecutionPath
from .._transforms.per_sample.notes import COMPILED
from .._tree.identify import KEPT, Note
from .._types import FetchResult, Step

CACHED_FORMATS = ("JPEG", "PNG")
_MAX_CALLS_SHOWN = 3


class Observations:
    """The record of the batches that were delivered under one set of options and steps."""

    def __init__(self, expected: ExecutionPath, cache: SampleCache | None, *, fuse: bool) -> None:
        self.expected, self.cache, self.fuse = expected, cache, fuse
        self.samples = 0
        self.counts: Counter[str] = Counter()
        self.seconds: defaultdict[Step, float] = defaultdict(float)
        """Each step's time in the latest epoch with a timed batch. The first fills the cache."""
        self.timed_batches, self.timed_samples = 0, 0.0
        self._measured_samples = 0
        self._timed_epoch = 0

    def record(self, result: FetchResult, epoch: int) -> None:
        self.samples += result.size
        if result.image_counts:
            self.counts.update(result.image_counts)
        if result.cache_counts and self.cache is not None:
            self.cache.counts.update(result.cache_counts)
        if result.step_seconds:
            if epoch != self._timed_epoch:
                self.seconds.clear()
                self._timed_epoch, self.timed_batches, self.timed_samples = epoch, 0, 0
            self.timed_batches += 1
            self.timed_samples += result.size * result.timing_weight
            self._measured_samples += result.size
            for step, seconds in result.step_seconds.items():
                self.seconds[step] += seconds * result.timing_weight

    def decoded_bytes(self) -> float:
        """Return the size of a sample's image files once decoded. A batch has been timed."""
        pixels, arrays = self.counts[events.PIXEL_BYTES], self.counts[events.ARRAY_BYTES]
        return pixels / self.samples + arrays / self._measured_samples

    def execution(self) -> ExecutionPath:
        """Return the path and the notes of what ran, or before any batch of what is expected."""
        path, notes = self.expected
        if not self.samples or path not in ("compiled per sample", "as written"):
            return self.expected
        if self._have_kernels_worked():
            return ExecutionPath("compiled per sample", notes)
        idle = "as written: no kernel has run"
        notes = [Note(step, idle if how == COMPILED else how) for step, how in notes]
        return ExecutionPath("as written", notes)

    def _have_kernels_worked(self) -> bool:
        counts = self.counts
        granted = {
            family: counts[family]
            - counts[events.MISSED + family]
            - counts[events.REFUSED + family]
            for family in events.FAMILIES
        }
        # Each file asks for these two as it is opened, even if Pillow then does everything.
        granted["layout"] -= counts["files"]
        granted["jpeg"] = counts[events.BY_KERNEL]
        return max(granted.values()) > 0

    def lines(self) -> Iterator[str]:
        counts = self.counts
        ours, pillows = counts[events.BY_KERNEL], counts[events.BY_PILLOW]
        files = {
            "decoded by liveloader": ours,
            "decoded by Pillow": pillows + sum(details(counts, events.UNDEFERRED).values()),
            "decoded by other libraries": counts["decoded"] - ours - pillows,
            "taken from the cache": counts["cached"],
        }
        if ways := [f"{count:,} {way}" for way, count in files.items() if count > 0]:
            yield f"Image files: {', '.join(ways)}"
        if missed := details(counts, events.MISSED):
            calls = ", ".join(f"{family} ({count:,})" for family, count in missed.items())
            yield (
                f"Calls made before their kernels were compiled: {calls}. Kernels are compiled "
                f"once for a machine, after {events.WORTH_COMPILING:,} calls or at once with cache="
            )
        if refused := details(counts, events.REFUSED):
            yield (
                "Kernels that are not used, since they do not compile or differ from this build "
                f"of Pillow: {', '.join(refused)}"
            )
        if loaded := list(details(counts, events.LOADED))[:_MAX_CALLS_SHOWN]:
            yield f"Calls that ran in Pillow and had to load their image: {', '.join(loaded)}"

    def cache_line(self, cache: SampleCache) -> str:
        (entries, used), counts, size = cache.usage(), cache.counts, cache.options.size
        if why := self.why_nothing_is_cached():
            return f"Cache: it keeps nothing, since {why}"
        if not (entries or self.samples or self._caches_steps()):
            return (
                "Cache: it will keep the image files that the dataset opens. Beside those, no "
                "step is both worth keeping and known to be deterministic"
            )
        return (
            f"Cache: {entries:,} entries, {used / 1e6:,.1f} of {size / 1e6:,.1f} MB"
            f"{' (full)' * bool(counts['no room'])}, in {cache.options.dir or 'memory'}, "
            f"with {counts['hits']:,} hits"
        )

    def _caches_steps(self) -> bool:
        return any(note.how == KEPT for note in self.expected.notes)

    def why_nothing_is_cached(self) -> str | None:
        """Return the cause and the remedy, or None if the cache is of use or may yet be."""
        cache, counts = self.cache, self.counts
        # A failure has given a warning of its own.
        if cache is None or any(cache.counts[event] for event in ("kept", "hits", "failures")):
            return None
        if refusals := cache.counts["no room"]:
            return (
                f"its {cache.options.size:,} bytes have no room for an entry of about "
                f"{cache.counts['bytes without room'] // refusals:,}, beside the "
                f"{cache.usage()[1]:,} that are taken. Pass a larger cache=."
            )
        if not self.fuse:
            return "fuse=False turns it off. Remove one of the two options."
        if self._caches_steps():
            return None
        if self.expected.path == "fused":
            return "the data is read straight from memory or from mapped files. Remove cache=."
        if not self.samples or counts[events.MISSED + "layout"]:
            return None
        declare = (
            "Declare your code with TransformedDataset(..., deterministic=True) or "
            "register_transform(..., deterministic=True) if it is never random, or remove cache=."
        )
        obstacle = dict(self.expected.notes).get("Pillow", "").removeprefix("as written: ")
        if obstacle or counts[events.REFUSED + "layout"]:
            return f"Pillow's images cannot be deferred: {obstacle or 'no kernel works'}. {declare}"
        if formats := ", ".join(details(counts, events.UNDEFERRED)):
            kinds = " and ".join(CACHED_FORMATS)
            return f"it keeps whole, still {kinds} images, and not these {formats} files. {declare}"
        return (
            f"no image file was decoded for {self.samples:,} samples, and no step is both worth "
            f"keeping and known to be deterministic. {declare}"
        )
