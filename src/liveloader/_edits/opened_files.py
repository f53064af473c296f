"""The image that a dataset's own code reads for a sample, as the input of its transform."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from .._deferred.readers import (
    ARRAY_READERS,
    ENCODERS,
    IMDECODE,
    IMREAD,
    OPEN,
    TORCHVISION_DECODERS,
    ReaderCall,
    intercepted,
)
from .._deferred.scope import current
from .._util.rng import preserve_rng
from .leaves import is_image

_NAMES = (OPEN, *ARRAY_READERS, *ENCODERS)
_REMEDY = (
    "Have the dataset return untransformed samples, and wrap it: "
    "liveloader.TransformedDataset(dataset, transform), or joint= for several fields."
)


class HiddenInput(TypeError):
    """The refusal of `before_transform=True` where nothing shows the transform's input."""


def opened_image(dataset: Any, index: Any) -> Any:
    """Return a copy of the one image that the dataset reads for a sample.

    A failure to read it is raised even if the dataset goes on to another sample.
    """
    outcomes: list[Any] = []

    def keep(call: ReaderCall) -> Any:
        try:
            if (image := call.run()) is None:
                raise OSError(f"{call.name} cannot read the image of the sample at index {index}")
            outcomes.append(_copy(image))
        except Exception as error:
            outcomes.append(error)
            raise
        return image

    reads, modules = _SampleReads(dataset, index, keep), len(sys.modules)
    try:
        with preserve_rng():
            reads.run(lambda: dataset[index])
            if not outcomes and len(sys.modules) != modules:  # it may have imported its reader
                reads.run(lambda: dataset[index])
    except Exception:
        if not outcomes:  # or else the transform fails on it, which a replacement may repair
            raise
    if outcomes and isinstance(outcomes[0], Exception):
        raise outcomes[0]
    reads.check()
    return outcomes[0]


def sample_with(dataset: Any, index: Any, read: Callable[[], Any], image: Any) -> Any:
    """Return `read()`, in which the dataset gets `image` and its own file is not opened."""
    misfits: list[str] = []
    library, readers = _readers_of(image)
    with contextlib.suppress(ImportError):  # a new worker's dataset may import it only as it reads
        importlib.import_module(library)

    def stand_in(call: ReaderCall) -> Any:
        if call.name not in readers:
            misfits.append(call.name)
            return call.run()
        given = _copy(image)
        if call.name == OPEN:
            given.filename = _path_of(call) or ""
        return given

    reads = _SampleReads(dataset, index, stand_in)
    sample = reads.run(read)
    reads.check()
    if misfits:
        raise TypeError(
            f"The sample at index {index} is read by {misfits[0]}, but its replacement is a "
            f"{type(image).__name__}. The edit was made for other samples: revert it."
        )
    return sample


def _readers_of(image: Any) -> tuple[str, tuple[str, ...]]:
    """Return the module whose readers give an image of this type, and those readers."""
    if isinstance(image, np.ndarray):
        return "cv2", (IMREAD, IMDECODE)
    if isinstance(image, Tensor):
        return "torchvision.io", TORCHVISION_DECODERS
    return "PIL.Image", (OPEN,) if is_image(image) else ()


def _copy(image: Any) -> Any:
    return image.clone() if isinstance(image, Tensor) else image.copy()


class _SampleReads:
    """The images that one sample reads. `answer` takes each call that reads the first of them.

    Refusals wait until the dataset's code has returned, because it may catch any error.
    """

    def __init__(self, dataset: Any, index: Any, answer: Callable[[ReaderCall], Any]) -> None:
        self._dataset, self._index, self._answer = dataset, index, answer
        self._images: list[object] = []
        self._encoded = 0
        self._is_inside = False
        self._scope = current.scope

    def run(self, read: Callable[[], Any]) -> Any:
        return intercepted(_NAMES, self._handle, read)

    def check(self) -> None:
        name, index = type(self._dataset).__name__, self._index
        if not self._images:
            raise HiddenInput(
                "before_transform=True needs the input of the transform, which is hidden inside "
                f"{name}.__getitem__: for index {index} it calls none of Image.open, cv2.imread, "
                f"cv2.imdecode and torchvision's decoders by name. {_REMEDY}"
            )
        if len(self._images) > 1:
            raise HiddenInput(
                f"before_transform=True needs one input of the transform, but {name} opens "
                f"{len(self._images)} images for index {index}. {_REMEDY}"
            )

    def _handle(self, call: ReaderCall) -> Any:
        # Deferred images open files for their own ends, always under another scope.
        if self._is_inside or current.scope is not self._scope:
            return call.run()
        self._is_inside = True
        try:
            return self._answer(call) if self._reads_first_image(call) else call.run()
        finally:
            self._is_inside = False

    def _reads_first_image(self, call: ReaderCall) -> bool:
        if call.name in ENCODERS:
            self._encoded += 1
            return False
        path, source = _path_of(call), _source_of(call)
        if path is None and self._images and self._encoded:  # augmentation by compression
            self._encoded -= 1
            return False
        options = repr((call.args[1:], {k: v for k, v in call.kwargs.items() if v is not source}))
        identity = path or (source if isinstance(source, io.IOBase) else object())
        if (image := (call.name, identity, options)) not in self._images:
            self._images.append(image)
        return image == self._images[0]


def _source_of(call: ReaderCall) -> Any:
    named = (value for name, value in call.kwargs.items() if name in ("fp", "filename", "buf"))
    return call.args[0] if call.args else next(named, None)


def _path_of(call: ReaderCall) -> str | None:
    source = _source_of(call)
    path = source.name if isinstance(source, io.BufferedReader) else source
    return os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else None
