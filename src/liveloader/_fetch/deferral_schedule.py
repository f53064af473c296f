"""The choice of the batches whose images are deferred, which changes no result."""

from __future__ import annotations

from collections.abc import Mapping

from .._deferred.events import MISSED, TENSORS

_QUICK_BATCH = 0.002
_TRIAL_SAMPLES = 32
_PAUSE, _INTERVAL = 100, 400
"""The batches without deferring where it does not pay, and between trials where it does."""
_MANY_CALLS = 40
_MARGIN = 0.85


class DeferralSchedule:
    """A comparison of batches with and without deferring, which slows down many tiny calls.

    A trial without costs several batches' time where deferring pays. So there is none while files
    are read, and the first comes early only if the calls give cause for doubt.
    """

    def __init__(self) -> None:
        self._to_skip = self._batches = self._samples = 0
        self._seconds = 0.0
        self._due: int | None = None
        self._deferred: float | None = None
        """During a trial, the seconds that a sample took before it."""

    @property
    def defers(self) -> bool:
        return not self._to_skip and self._deferred is None

    def record(self, seconds: float, samples: int, counts: Mapping[str, int]) -> None:
        """Note the processor time of a batch that was made as `defers` said."""
        self._batches += 1
        if self._to_skip:
            self._to_skip -= 1
        elif self._deferred is not None:
            if (plain := self._mean(seconds, samples)) is not None:
                is_quicker = plain < _MARGIN * self._deferred
                self._to_skip, self._deferred = _PAUSE * is_quicker, None
                self._due = self._batches + (0 if is_quicker else _INTERVAL)
        elif not counts:  # patching would be a fair part of a quick batch
            self._to_skip = _PAUSE * (seconds < _QUICK_BATCH)
        elif "files" in counts or "decoded" in counts or "cached" in counts:
            self._due = self._batches + _INTERVAL
        elif any(event.startswith(MISSED) for event in counts):
            pass  # without its kernels, deferring would lose a trial and never earn them
        elif self._due is None:  # the first batch, which also pays for imports
            is_doubtful = TENSORS not in counts or counts["layout"] > _MANY_CALLS * samples
            self._due = 0 if is_doubtful else _INTERVAL
        elif self._batches >= self._due:
            self._deferred = self._mean(seconds, samples)

    def _mean(self, seconds: float, samples: int) -> float | None:
        """Add a batch, and return the seconds of a sample once there have been enough."""
        self._seconds, self._samples = self._seconds + seconds, self._samples + samples
        if self._samples < _TRIAL_SAMPLES:
            return None
        mean, self._seconds, self._samples = self._seconds / self._samples, 0.0, 0
        return mean
