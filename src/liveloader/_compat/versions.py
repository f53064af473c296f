"""The guard for code that depends on another library's private names.

A library's version must be in the range that we know, and the names must exist. Otherwise the
caller does without them, and the user is told what that costs.
"""

from __future__ import annotations

import functools
import operator
import re
import sys
import warnings

KNOWN_VERSIONS = {
    "accelerate": ("1.0", 2),
    "lightning": ("2.4", 3),
    "monai": ("0", 2),
    "pytorch_lightning": ("2.4", 3),
    "timm": ("0", 2),
    "torch": ("2.6", 3),
    "torch_geometric": ("0", 3),
    "torch_xla": ("2.6", 3),
    "torchdata": ("0", 1),
    "transformers": ("5.3", 6),
}
"""For each package: the oldest version that works, and the first major one that we do not know."""

_warned: set[str] = set()


@functools.cache
def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def _version(package: str) -> str:
    return str(getattr(sys.modules.get(package), "__version__", "of an unknown version"))


def is_older(package: str, version: str) -> bool:
    """Whether the imported `package` is older than `version`."""
    return _numbers(_version(package)) < _numbers(version)


def unknown_version(package: str) -> str | None:
    """A clause that says so, if the imported `package` is outside the known range."""
    floor, major = KNOWN_VERSIONS[package]
    if is_older(package, str(major)) and not is_older(package, floor):
        return None
    known = f"before {major}" if floor == "0" else f"from {floor} and before {major}"
    return f"liveloader knows the versions of {package} {known}, and this is {_version(package)}"


def missing_name(package: str, owner: object, *names: str) -> str | None:
    """A clause that names the first of these dotted attributes that `owner` lacks, if any."""
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            return f"{package} {_version(package)} has no {name}, which liveloader relies on"
    return None


def obstacle(package: str, owner: object = None, *names: str) -> str | None:
    """Why these private attributes of `owner`, an object of `package`, cannot be used; or None."""
    return unknown_version(package) or missing_name(package, owner, *names)


def warn_of(why: str, consequence: str) -> None:
    """Tell the user of an obstacle, and of what is done in view of it."""
    warnings.warn(
        f"{why}. {consequence} Upgrade liveloader, or install a version that it was tested with.",
        stacklevel=2,
    )


def can_use(package: str, owner: object, *names: str, otherwise: str) -> bool:
    """Whether there is no `obstacle`. If there is, it warns once a process, adding `otherwise`."""
    why = obstacle(package, owner, *names)
    if why is not None and why + otherwise not in _warned:
        _warned.add(why + otherwise)
        warn_of(why, otherwise)
    return why is None
