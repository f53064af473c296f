"""The specs of torchvision's type conversions, `Normalize` and `RandomErasing`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._tree.identify import Unrecognised
from ...._util.arrays import as_array
from ...dense.ops import ConvertOp, EraseOp, Op
from ...spec import TransformSpec
from ...value_specs import ValueKind, ValueSpec, image_kind, planes_of
from ..parameters import erase_fill


def _convert(step: Any, example: Any, *, retypes: bool = False) -> tuple[list[Op], Any]:
    """Lower a conversion. One that only `retypes` needs no op unless it changes the dtype."""
    spec = ValueSpec.of_image(example)
    before = planes_of(example)
    result = step(example)
    if planes_of(result).shape != spec.shape:
        raise Unrecognised("it changes the number of channels")
    if isinstance(result, Tensor) and result.ndim != 3:
        raise Unrecognised("its input is not an image that we handle")
    if retypes and planes_of(result).dtype == before.dtype:
        return [], result
    if image_kind(result) is ValueKind.PIL_IMAGE and spec.kind is not ValueKind.PIL_IMAGE:
        if not before.is_floating_point():
            raise Unrecognised(f"its input is of type {before.dtype}")
        return [ConvertOp(_to_bytes)], result

    def convert(planes: Tensor) -> Tensor:
        # Older releases of torch give a read-only view, and then warn of it.
        converted = step(spec.value(np.require(as_array(planes), requirements="W")))
        return converted.as_subclass(Tensor) if planes.ndim > 3 else planes_of(converted)

    return [ConvertOp(convert)], result


def _to_bytes(planes: Tensor) -> Tensor:
    return torch.from_numpy((planes.numpy() * 255).astype(np.uint8))


def _normalize(step: Any, example: Any) -> tuple[list[Op], Any]:
    if any(np.shape(values)[1:] not in ((), (1, 1)) for values in (step.mean, step.std)):
        raise Unrecognised("it has a mean or std for each pixel")
    return _convert(step, example)


def _erase(step: Any, example: Any) -> tuple[list[Op], Any]:
    if step.inplace and not example.is_floating_point():
        raise Unrecognised("it may write into the dataset")
    is_noise = step.value is None or isinstance(step.value, str)
    fill = erase_fill(step, example, "pixels" if is_noise else step.value)
    return [EraseOp(step.p, tuple(step.scale), tuple(step.ratio), fill)], example


CONVERSION = TransformSpec(dense=_convert, deterministic=True, converts=True)
RETYPING = CONVERSION._replace(dense=functools.partial(_convert, retypes=True), retypes=True)
SPECS = {
    "torchvision.ToTensor": CONVERSION,
    "torchvision.ToDtype": CONVERSION,
    "torchvision.ConvertImageDtype": CONVERSION,
    "torchvision.Normalize": CONVERSION._replace(dense=_normalize),
    "torchvision.PILToTensor": RETYPING,
    "torchvision.ToPILImage": RETYPING,
    "torchvision.ToImage": RETYPING,
    "torchvision.ToPureTensor": RETYPING,
    "torchvision.Identity": RETYPING,
    "torchvision.RandomErasing": TransformSpec(erase=_erase),
}
