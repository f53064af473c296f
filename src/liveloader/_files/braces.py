"""Expanding `{000..127}` and `{a,b}` in a path, as a shell and WebDataset do."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

_MAX_NAMES = 1_000_000
_MAX_GROUPS = 64
_RANGE = re.compile(
    r"(-?\d{1,18})\.\.(-?\d{1,18})(?:\.\.-?(\d{1,18}))?|([a-z])\.\.([a-z])", re.I | re.A
)


def expand_braces(pattern: str) -> list[str]:
    """Return the names that a pattern stands for. Braces with no range or comma are kept."""
    if "{" not in pattern or pattern.count("{") > _MAX_GROUPS:
        return [pattern]
    factors: list[Sequence[str]] = []
    done = 0
    for start, commas, stop in _outer_groups(pattern):
        if commas:
            cuts = itertools.pairwise([start, *commas, stop])
            members: list[str] = []
            for before, after in cuts:
                members += expand_braces(pattern[before + 1 : after])
                _check_count(len(members))
        else:
            inside = pattern[start + 1 : stop]
            members = _range(inside) or [f"{{{name}}}" for name in expand_braces(inside)]
        factors += [[pattern[done:start]], members]
        _check_count(math.prod(map(len, factors)))
        done = stop + 1
    return ["".join(parts) for parts in itertools.product(*factors, [pattern[done:]])]


def _outer_groups(pattern: str) -> list[tuple[int, list[int], int]]:
    """Return where each outermost pair of braces opens, has its own commas, and closes."""
    groups: list[tuple[int, list[int], int]] = []
    opened: list[tuple[int, list[int]]] = []
    for mark in re.finditer("[{,}]", pattern):
        if mark[0] == "{":
            opened.append((mark.start(), []))
        elif opened and mark[0] == ",":
            opened[-1][1].append(mark.start())
        elif opened:
            start, commas = opened.pop()
            groups = [
                *(group for group in groups if group[0] < start),
                (start, commas, mark.start()),
            ]
    return groups


def _range(text: str) -> list[str]:
    if not (match := _RANGE.fullmatch(text)):
        return []
    ends = match.group(4, 5) if match[4] else match.group(1, 2)
    first, last = map(ord if match[4] else int, ends)
    direction = 1 if first <= last else -1
    numbers = range(first, last + direction, direction * (int(match[3] or 1) or 1))
    _check_count(len(numbers))
    if match[4]:
        return [letter for letter in map(chr, numbers) if letter.isalpha()]
    width = max(map(len, ends)) * any(re.match(r"-?0\d", end) for end in ends)
    return [str(number).zfill(width) for number in numbers]


def _check_count(count: int) -> None:
    if count > _MAX_NAMES:
        raise ValueError(f"its braces stand for more than {_MAX_NAMES:,} names, the limit")
