"""Opening an encoded image as RGB, with Pillow's pixels, and by libjpeg-turbo where it can."""

from __future__ import annotations

import functools
import importlib
import io
import struct
from typing import Any, NamedTuple

import numpy as np

from ..._kernels.codes import SLACK
from ..._types import Array

_PROGRESSIVE, _RESTARTS = 0xC2, 0xDD
_FRAMES = (0xC0, 0xC1, _PROGRESSIVE)
_ROWS_LEFT_OVER = "extraneous bytes before marker 0xd9"
_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHHB")
_START_OF_SCAN, _END_OF_IMAGE = 0xDA, b"\xff\xd9"
_CONTEXT_ROWS = 4
"""The rows to decode past the last one needed, which smooth chroma upsampling reads."""


@functools.cache
def _decoder() -> Any:
    try:
        return importlib.import_module("simplejpeg").decode_jpeg
    except ImportError:
        return None


class Jpeg(NamedTuple):
    data: bytes
    shape: tuple[int, int, int]
    height_at: int | None
    """The offset of the height in the header, or None if decoding cannot stop early."""

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1] * 3

    def decode(self, out: Array, rows: int) -> None:
        """Fill at least the first `rows` of `out`."""
        if not self._decode(out, rows if _stopping_works() else self.shape[0]):
            out[...] = _by_pillow(self.data)

    def _decode(self, out: Array, rows: int) -> bool:
        """Decode as if the image ended after `rows`. Return False if libjpeg finds damage."""
        data: Any = self.data
        if self.height_at is not None and rows + _CONTEXT_ROWS < self.shape[0]:
            data = bytearray(data)
            struct.pack_into(">H", data, self.height_at, rows + _CONTEXT_ROWS)
        try:
            _decoder()(data, "RGB", fastdct=False, fastupsample=False, buffer=out, strict=True)
        except ValueError as error:
            # Any other complaint is of damage, and what becomes of that is for Pillow to say.
            return data is not self.data and str(error).endswith(_ROWS_LEFT_OVER)
        return True


@functools.cache
def _stopping_works() -> bool:
    """Return whether simplejpeg fills the rows before it complains, which it does not promise."""
    from PIL import Image

    noise = np.random.default_rng(0).integers(0, 256, (64, 24, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", subsampling="4:2:0")
    jpeg, whole = _header(file.getvalue()), np.empty_like(noise)
    if jpeg is None or not jpeg._decode(whole, len(whole)):
        return False
    for rows in (1, 12, 16, 33):  # in a row of blocks, and with the image or crop ending with one
        part = ~whole
        if not (jpeg._decode(part, rows) and np.array_equal(part[:rows], whole[:rows])):
            return False
    return True


def open_image(data: bytes) -> Array | Jpeg:
    """Open an image, raising what Pillow would unless the fault shows only in decoding."""
    from PIL import Image

    jpeg = _header(data) if _decoder() else None
    limit = Image.MAX_IMAGE_PIXELS
    return jpeg if jpeg and (limit is None or jpeg.size <= 3 * limit) else _by_pillow(data)


def _header(data: bytes) -> Jpeg | None:
    """Parse the header of a plain, untruncated grey or colour JPEG. Return None for other data."""
    if not data.startswith(b"\xff\xd8\xff"):
        return None
    at, jpeg, components, is_one_run = 2, None, 0, True
    while at + _SEGMENT.size + _FRAME.size < len(data):
        lead, marker, length = _SEGMENT.unpack_from(data, at)
        if lead != 0xFF or marker == 0xFF:
            break
        is_one_run &= marker not in (_PROGRESSIVE, _RESTARTS)
        if marker == _START_OF_SCAN:
            # Both decoders ignore what follows the end. One before the scan is a thumbnail's.
            if data.rfind(_END_OF_IMAGE, at) < 0:
                break
            is_one_run &= data[at + _SEGMENT.size] == components
            return jpeg if is_one_run or jpeg is None else jpeg._replace(height_at=None)
        if marker in _FRAMES:
            bits, height, width, components = _FRAME.unpack_from(data, at + _SEGMENT.size)
            if bits != 8 or components not in (1, 3) or not (height and width) or jpeg:
                break
            jpeg = Jpeg(data, (height, width, 3), at + _SEGMENT.size + 1)
        at += 2 + length
    return None


def _by_pillow(data: bytes) -> Array:
    from PIL import Image

    with Image.open(io.BytesIO(data)) as opened:
        image = opened.convert("RGB")
    return with_slack(image.tobytes(), (image.height, image.width, 3))


def with_slack(pixels: bytes, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(pixels + bytes(SLACK), np.uint8, len(pixels)).reshape(shape)
