"""The guard for code that depends on another library's private names.

A library's version must be in the range that we know, and the names must exist. Otherwise the
caller does without them, and a warning says what that costs.
"""

from __future__ import annotations

import functools
import operator
import re
import sys
import warnings
from typing import Any

KNOWN_VERSIONS = {
    "PIL": ("11.0", 14),
    "accelerate": ("1.0", 2),
    "datasets": ("2.14", 6),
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
"""The oldest version of each package that works, and its first unknown major version."""

_REMEDY = "Upgrade liveloader, or install a version that it was tested with."
_warned: set[str] = set()


@functools.cache
def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def _version(package: str) -> str:
    if package == "Python":
        return sys.version.split()[0]
    return str(getattr(sys.modules.get(package), "__version__", "of an unknown version"))


def is_older(package: str, version: str) -> bool:
    """Return whether the imported `package` is older than `version`."""
    return _numbers(_version(package)) < _numbers(version)


def missing_name(package: str, owner: object, *names: str) -> str | None:
    """Return a clause that names the first of these dotted attributes that `owner` lacks."""
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            return f"{package} {_version(package)} has no {name}, which liveloader relies on"
    return None


def obstacle(package: str, owner: object = None, *names: str) -> str | None:
    """Return why these private attributes of an object of `package` cannot be used, or None."""
    floor, major = KNOWN_VERSIONS[package]
    if is_older(package, str(major)) and not is_older(package, floor):
        return missing_name(package, owner, *names)
    known = f"before {major}" if floor == "0" else f"from {floor} and before {major}"
    return f"liveloader knows the versions of {package} {known}, and this is {_version(package)}"


def warn_of(why: str, consequence: str) -> None:
    """Warn of an obstacle, and say what is done in view of it."""
    warnings.warn(f"{why}. {consequence} {_REMEDY}", stacklevel=2)


def _warn_once(why: str | None, consequence: str) -> None:
    if why is not None and why + consequence not in _warned:
        _warned.add(why + consequence)
        warn_of(why, consequence)


def can_use(package: str, owner: object, *names: str, otherwise: str) -> bool:
    """Return whether there is no `obstacle`, and warn of one once a process, with `otherwise`."""
    _warn_once(why := obstacle(package, owner, *names), otherwise)
    return why is None


def private(package: str, owner: object, name: str, default: Any = None, *, otherwise: str) -> Any:
    """Return a dotted private attribute in any version that has it, or warn and give `default`."""
    try:
        return operator.attrgetter(name)(owner)
    except AttributeError:
        _warn_once(missing_name(package, owner, name), otherwise)
        return default


def require(package: str, owner: object, *names: str, otherwise: str) -> None:
    """Raise `RuntimeError` if a private attribute is missing that nothing can replace."""
    if why := missing_name(package, owner, *names):
        raise RuntimeError(f"{why}. {otherwise} {_REMEDY}")
