"""Lowering torchvision's and timm's `RandomErasing`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._tree.identify import Unrecognised
from ..._util.arrays import as_array
from ..dense.ops import EraseOp, Op
from ..identify import V1, V2
from ..ragged.erasing import Erase
from .parameters import image_size


def _erase_fill(step: Any, example: Any, values: Any) -> Any:
    """`values` as the batch holds them. Text says what is random."""
    image_size(step, example)
    if not isinstance(example, Tensor):
        raise Unrecognised("its input is not a tensor")
    if isinstance(values, str):
        if example.dtype not in (torch.float16, torch.float32, torch.float64):
            raise Unrecognised(f"it writes random floats into {example.dtype}")
        return values
    fill = torch.tensor(values, dtype=torch.float32, device="cpu").reshape(-1, 1, 1)
    return as_array(fill.to(example.dtype).expand(len(example), 1, 1))


def _erase(step: Any, example: Any) -> tuple[list[Op], Any]:
    if step.inplace and not example.is_floating_point():
        raise Unrecognised("it may write into the dataset")
    fill = _erase_fill(
        step, example, "pixels" if step.value is None or isinstance(step.value, str) else step.value
    )
    erase = Erase(step.p, tuple(step.scale), tuple(step.ratio), fill)
    return [EraseOp(erase, erase.prepare)], example


def _timm_erase(step: Any, example: Any) -> tuple[list[Op], Any]:
    fill = _erase_fill(
        step, example, "pixels" if step.per_pixel else "colour" if step.rand_color else 0
    )
    if step.device != "cpu":
        raise Unrecognised("it draws on another device")
    low, high = np.exp(step.log_aspect_ratio).tolist()
    counts = step.min_count, step.max_count
    erase = Erase(step.probability, (step.min_area, step.max_area), (low, high), fill, counts)
    return [EraseOp(erase, erase.prepare)], example


PAINTS: dict[str, Callable[[Any, Any], tuple[list[Op], Any]]] = {
    f"{V1}.RandomErasing": _erase,
    f"{V2}._augment.RandomErasing": _erase,
    "timm.data.random_erasing.RandomErasing": _timm_erase,
}
