"""The replacements of Pillow's functions and methods that record calls on deferred images.

Whatever is not replaced reads the image's `im`, which makes the pixels.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from .._compat.pillow import OPEN_METHOD, core_of
from .._tree.identify import origin
from .._util.patching import Patches, Replacement
from .._util.stopwatch import DECODING, timed
from . import colours, geometry
from .events import PIXEL_BYTES, UNDEFERRED
from .files import defer_loading
from .images import DeferredPixelAccess, materialise, record_of, watch
from .jpeg_headers import remembering
from .records import ImageRecord
from .scope import current

_FUNCTIONS = (geometry.new, geometry.fromarray, colours.blend, colours.merge)
_METHODS = (
    *(geometry.copy, geometry.crop, geometry.resize, geometry.transpose, geometry.transform),
    *(colours.convert, colours.point, colours.histogram, colours.split, colours.filter),
)


def pillow_patches() -> Patches | None:
    """Return the patches of Pillow, or None if someone else has replaced what they would."""
    image, pixels, interface = Image.Image, Image.Image.im, Image.Image.__array_interface__
    replacements = [
        *(_recording(Image, function) for function in _FUNCTIONS),
        *(_recording(image, method) for method in (*_METHODS, tobytes)),
        Replacement.of(image, "paste", _paste(image.paste)),
        Replacement.of(image, "load", _load(image.load)),
        Replacement.of(ImageFile.ImageFile, "load", _load_file(ImageFile.ImageFile.load)),
        Replacement.of(
            JpegImageFile, OPEN_METHOD, remembering(getattr(JpegImageFile, OPEN_METHOD))
        ),
        Replacement.of(image, "im", pixels.getter(_im(pixels.fget))),  # type: ignore[attr-defined]
        Replacement.of(image, "__array_interface__", property(_array_interface(interface))),
    ]
    originals = (getattr(each.original, "fget", each.original) for each in replacements)
    is_pillows = all(origin(original).startswith("PIL.") for original in originals)
    return Patches(replacements) if is_pillows else None


def _recording(owner: Any, deferred: Callable[..., Any]) -> Replacement:
    """Replace Pillow's function of this name by one that tries `deferred` first."""
    original, names = (
        getattr(owner, deferred.__name__),
        list(inspect.signature(deferred).parameters),
    )
    most, least = len(names), len(names) - len(deferred.__defaults__ or ())

    def call(*args: Any, **kwargs: Any) -> Any:
        count = len(args)
        if current.scope is not None and least <= count + len(kwargs) <= most:
            is_known = not kwargs or set(names[count:least]) <= kwargs.keys() <= set(names[count:])
            if is_known and (result := deferred(*args, **kwargs)) is not None:
                return result
        return original(*args, **kwargs)

    return Replacement.of(owner, deferred.__name__, call)


def tobytes(image: Any) -> bytes | None:
    record = record_of(image) if isinstance(core_of(image), ImageRecord) else None
    return None if record is None else bytes(record.interleaved())


def _paste(original: Callable[..., None]) -> Callable[..., None]:
    def paste(self: Any, im: Any, box: Any = None, mask: Any = None) -> None:
        if current.scope is not None and (pasted := geometry.paste(self, im, box, mask)):
            self.im = pasted
        else:
            original(self, im, box, mask)

    return paste


def _load(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def load(self: Any) -> Any:
        if isinstance(core_of(self), ImageRecord):
            if not (self.palette and self.palette.dirty):
                return DeferredPixelAccess(self)
            materialise(self)
        return original(self)

    return load


def _load_file(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    decode = timed(DECODING)(original)

    def load(self: Any) -> Any:
        scope = current.scope
        if scope is None or core_of(self) is not None or self.fp is None:
            return original(self)
        scope.counts[PIXEL_BYTES] += self.width * self.height * min(len(self.mode), 4)
        if file := defer_loading(scope, self, decode):
            self.im = file
            watch(scope, self)
            return DeferredPixelAccess(self)
        scope.counts[f"{UNDEFERRED}{self.format}"] += 1
        return decode(self)

    return load


def _im(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def im(self: Any) -> Any:
        if isinstance(core_of(self), ImageRecord):
            materialise(self)
        return original(self)

    return im


def _array_interface(original: Any) -> Callable[[Any], Any]:
    def array_interface(self: Any) -> Any:
        if (record := record_of(self)) is None:
            return original.fget(self)
        shape = (*record.size[::-1], 3)[: 3 if record.channels == 3 else 2]
        data = record.interleaved().toreadonly()
        return {"version": 3, "data": data, "shape": shape, "typestr": "|u1"}

    return array_interface
