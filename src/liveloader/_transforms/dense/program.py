"""A list of ops, folded into as few passes over the batch as keep its meaning."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..._types import Array, Integers
from ..._util.arrays import as_array, as_tensor
from .device_steps import DeviceSteps
from .fused_pass import FusedPass, ramp
from .ops import ConvertOp, EraseOp, IndexMap, Op
from .stored import Stored

_SEED_STEP = 0x1D8E4E27C47D124F


class Program:
    """The stages that turn stored images of one shape and type into a batch.

    Bytes usually take one pass. Another begins at a second fill value, or at a fill that the
    table does not hold. Other types have no table, so their conversions are passes of their own.
    """

    def __init__(self, ops: Sequence[Op], shape: Sequence[int], dtype: torch.dtype) -> None:
        self.stages: list[FusedPass | ConvertOp | EraseOp] = []
        while ops or not self.stages:
            if self.stages and isinstance(ops[0], EraseOp):
                self.stages.append(ops[0])
                ops = ops[1:]
            elif self.stages and dtype != torch.uint8 and isinstance(ops[0], ConvertOp):
                self.stages.append(ops[0])
                dtype = ops[0].function(torch.zeros(*shape, dtype=dtype, device="cpu")).dtype
                ops = ops[1:]
            else:
                fused_pass, ops = _fold(ops, shape, dtype)
                self.stages.append(fused_pass)
                shape, dtype = fused_pass.shape, fused_pass.dtype

    def prepare(self) -> None:
        for stage in self.stages:
            if not isinstance(stage, ConvertOp):
                stage.prepare()

    def split(self) -> tuple[Program, DeviceSteps] | None:
        """Return a program that ends in bytes and the steps that remain, which together are this.

        Return None unless the last pass turns bytes into floats, and only erasing follows it.
        """
        last = max(n for n, stage in enumerate(self.stages) if not isinstance(stage, EraseOp))
        conversion = self.stages[last]
        if not isinstance(conversion, FusedPass) or conversion.table is None:
            return None
        if not conversion.dtype.is_floating_point or conversion.dtype.itemsize == 1:
            return None
        in_bytes = copy.copy(self)
        in_bytes.stages = [*self.stages[:last], conversion.without_table()]
        erasers = [
            (stage, number * _SEED_STEP)
            for number, stage in enumerate(self.stages)
            if number > last and isinstance(stage, EraseOp)
        ]
        return in_bytes, DeviceSteps(conversion, erasers)

    def write(
        self,
        stored: Stored,
        rows: Integers,
        slots: Integers | None,
        positions: Integers,
        seed: int,
        out: Array,
    ) -> None:
        """Write `stored[rows]` to `out[slots]`, drawing from `seed` and `positions[slots]`."""
        drawn_at = positions if slots is None else positions[slots]
        is_in_out = False
        for number, stage in enumerate(self.stages):
            if isinstance(stage, ConvertOp):
                assert isinstance(stored.values, Tensor)
                stored = Stored(stage.function(stored.values))
                continue
            if isinstance(stage, EraseOp):
                own = slots if is_in_out and slots is not None else np.arange(len(rows))
                # NumPy 2.0 shows any tensor as read-only.
                erased = out if is_in_out else np.require(stored.array, requirements="W")
                stage.run(erased, own, seed, drawn_at)
                if not is_in_out and isinstance(stored.values, Tensor):
                    stored = Stored(as_tensor(erased, stored.values.dtype))
            elif is_in_out := all(isinstance(op, EraseOp) for op in self.stages[number + 1 :]):
                stage.write(stored, rows, slots, positions, seed, out)
            else:
                between = np.empty((len(rows), *stage.shape), stage.array_type)
                stage.write(stored, rows, None, drawn_at, seed, between)
                stored, rows = Stored(as_tensor(between, stage.dtype)), np.arange(len(rows))
            seed = (seed + _SEED_STEP) % 2**63
        if not is_in_out:
            out[... if slots is None else slots] = stored.array


def _fold(
    ops: Sequence[Op], shape: Sequence[int], dtype: torch.dtype
) -> tuple[FusedPass, Sequence[Op]]:
    """Return one pass for as many of `ops` as it can do, and the ops that are left."""
    moves: list[IndexMap] = []
    fill: Tensor | None = None
    table: Tensor | None = None
    taken = 0
    for op in ops:
        if isinstance(op, EraseOp):
            break
        if isinstance(op, ConvertOp):
            if dtype != torch.uint8:
                break
            table = op.function(ramp(shape[0]) if table is None else table)
        else:
            if op.fill is not None:
                stored_fill = op.fill if table is None else _bytes_for(op.fill, table)
                if stored_fill is None or not (fill is None or _same(fill, stored_fill)):
                    break
                fill = stored_fill
            moves.append(op)
        taken += 1
    return FusedPass(shape, dtype, moves, fill, table), ops[taken:]


def _bytes_for(values: Tensor, table: Tensor) -> Tensor | None:
    """Return for each channel the byte that `table` turns into its value, or None."""
    matches = as_array(table)[:, 0] == as_array(values)[:, None]
    if not matches.any(axis=1).all():
        return None
    return torch.from_numpy(matches.argmax(axis=1).astype(np.uint8))


def _same(first: Tensor, second: Tensor) -> bool:
    return as_array(first).tobytes() == as_array(second).tobytes()
