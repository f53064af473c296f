"""Copying slices that lie anywhere in memory. `_tree/slices.py` describes their table."""

from __future__ import annotations

from typing import Any

from numba import types

from ..._types import Array, Integers
from ..addresses import _pointer_to, bytes_at, doubles_at, floats_at, ints_at, shorts_at
from ..jit import helper, kernel
from ..simd import copy_bytes, prefetch_address

_SIZES = 32
"""A type's code is this times the character of its NumPy kind, plus its size in bytes."""
_SIGNED, _UNSIGNED, _FLOAT = (ord(kind) * _SIZES for kind in "iuf")
_int8_at, _int16_at = _pointer_to(types.int8), _pointer_to(types.int16)
_uint32_at, _int64_at = _pointer_to(types.uint32), _pointer_to(types.int64)


@helper
def _assign(to: Any, source: Any, count: int) -> None:
    for place in range(count):
        to[place] = source[place]


@helper
def _convert(to: int, to_code: int, source: int, code: int, count: int) -> bool:
    if code == to_code:
        copy_bytes(to, source, count * (code % _SIZES))
    elif to_code == _FLOAT + 4 and code == _FLOAT + 8:
        _assign(floats_at(to), doubles_at(source), count)
    elif to_code != _SIGNED + 8:
        return False
    elif code == _SIGNED + 4:
        _assign(_int64_at(to), ints_at(source), count)
    elif code == _SIGNED + 2:
        _assign(_int64_at(to), _int16_at(source), count)
    elif code == _SIGNED + 1:
        _assign(_int64_at(to), _int8_at(source), count)
    elif code == _UNSIGNED + 4:
        _assign(_int64_at(to), _uint32_at(source), count)
    elif code == _UNSIGNED + 2:
        _assign(_int64_at(to), shorts_at(source), count)
    elif code == _UNSIGNED + 1:
        _assign(_int64_at(to), bytes_at(source), count)
    else:
        return False
    return True


@helper
def _repeat(to: Any, value: int, count: int) -> None:
    for place in range(count):
        to[place] = value


@helper
def _fill(to: int, size: int, bits: int, count: int) -> None:
    if size == 8:
        _repeat(_int64_at(to), bits, count)
    elif size == 4:
        _repeat(ints_at(to), bits, count)
    elif size == 2:
        _repeat(shorts_at(to), bits, count)
    else:
        _repeat(bytes_at(to), bits, count)


@kernel
def copy(slices: Array, places: Integers, out: int, out_code: int, numbers: int) -> bool:
    """Copy each slice, whose items have `numbers` numbers, to the item `places[i]` of `out`.

    Return False if a conversion is not known here.
    """
    item_size = numbers * (out_code % _SIZES)
    for row in range(len(slices)):
        prefetch_address(slices[min(row + 4, len(slices) - 1), 0])
        to, count = out + places[row] * item_size, slices[row, 1] * numbers
        if not _convert(to, out_code, slices[row, 0], slices[row, 2], count):
            return False
    return True


@kernel
def pad(slices: Array, outs: Array, is_left: bool) -> bool:
    """Write padded batches of `slices[field, row]`. Return False as `copy` does.

    A row of `outs` has a batch's field, address, type code, width, numbers per item, the bits of
    its padding, and whether it is the mask, which has ones in place of the values.
    """
    rows = slices.shape[1]
    for number in range(len(outs)):
        field, out, code = outs[number, 0], outs[number, 1], outs[number, 2]
        numbers, size = outs[number, 4], code % _SIZES
        width = outs[number, 3] * numbers
        for row in range(rows):
            prefetch_address(slices[field, min(row + 2, rows - 1), 0])
            count, start = slices[field, row, 1] * numbers, out + row * width * size
            values = start + (width - count) * size if is_left else start
            _fill(start if is_left else start + count * size, size, outs[number, 5], width - count)
            if outs[number, 6]:
                _fill(values, size, 1, count)
            elif not _convert(values, code, slices[field, row, 0], slices[field, row, 2], count):
                return False
    return True
