"""The public `diagnose` function, which runs each probe and collects the results."""

from __future__ import annotations

import contextlib
from typing import Any

from .batches import check_batches
from .clipping import find_clipping
from .frozen import find_frozen
from .repetition import find_repetition
from .results import Diagnosis, Finding, Rate, Scanned, StepTime
from .samples import scan
from .sheet import draw, read_images
from .speed import measure
from .step_times import time_steps
from .subprocesses import Probe, Unfinished, run_in_subprocess
from .target import Target
from .worker_copies import find_copies

_TIMEOUT = 45
"""The time limit of one probe in seconds, with room to compile kernels or spawn workers."""
_SEE_THE_STACK = (
    "To see the sample and the stack, iterate a liveloader DataLoader over the dataset with "
    "num_workers=1 and a timeout."
)
_PROBES: dict[str, Probe] = {
    "Reading samples": scan,
    "Timing the steps": time_steps,
    "Looking at batches": check_batches,
    "Looking for frozen augmentation": find_frozen,
    "Looking for repetition": find_repetition,
    "Looking for clipped images": find_clipping,
    "Looking for what workers copy": find_copies,
    "Measuring the speed": measure,
    "Drawing samples": read_images,
}
_SLOWER: dict[Probe, int] = {measure: 4}
"""The factor on the time limit of a probe that may compile every family of kernels."""


def diagnose(loader: Any, training: bool = False) -> Diagnosis:
    """Find what is slow or wrong in any loader, in seconds. Print the result, or see `findings`.

    The loader, its dataset and the random state are left as they were.

    Args:
        loader: liveloader's, torch's, another library's, or any iterable of batches.
        training: True also checks that batches mix the classes and the files.
    """
    target, diagnosis = Target(loader, training), Diagnosis()
    for name, probe in _PROBES.items():
        if probe is read_images and not target.is_torch:
            continue
        target.sample_seconds = sum(step.seconds for step in diagnosis.steps)
        try:
            for result in run_in_subprocess(probe, target, _TIMEOUT * _SLOWER.get(probe, 1)):
                _record(result, diagnosis)
        except Unfinished as reason:
            diagnosis.unfinished.append(f"{name} did not finish: {reason}.")
            if probe is scan:  # the others would hang or crash on the same sample
                message = f"The samples could not be read: {reason}."
                diagnosis.findings.append(Finding("unreadable-sample", message, _SEE_THE_STACK))
                break
    return diagnosis


def _record(result: Any, diagnosis: Diagnosis) -> None:
    if isinstance(result, Finding):
        kinds = [finding.kind for finding in diagnosis.findings]
        if result.kind != "unreadable-sample" or result.kind not in kinds:
            diagnosis.findings.append(result)
    elif isinstance(result, StepTime):
        diagnosis.steps.append(result)
    elif isinstance(result, Rate):
        diagnosis.rates.append(result)
    elif isinstance(result, Scanned):
        diagnosis._scanned = result
    else:
        with contextlib.suppress(ImportError):  # Pillow is optional
            diagnosis._sheet = draw(result)
