"""The JPEG decoder gives Pillow's pixels or refuses, and stays inside its buffers."""

import ctypes
import io
import mmap
import re
import sys

import numpy as np
import pytest
from helpers import TESTS, realdata
from PIL import Image

from liveloader._kernels.jpeg.decode import check_jpeg, decode_jpeg

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="guard pages need mprotect")
LAYOUTS = ["grey", "4:4:4", "4:2:2", "4:2:0", "4:4:0"]


class Guarded:
    """Memory between two pages that cannot be touched."""

    def __init__(self, size):
        whole = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
        for page in (whole, whole[-mmap.PAGESIZE :]):
            address, length = ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(mmap.PAGESIZE)
            assert ctypes.CDLL(None).mprotect(address, length, 0) == 0
        self.bytes = whole[mmap.PAGESIZE : -mmap.PAGESIZE]

    def take(self, size, at_end):
        assert size <= len(self.bytes)
        return self.bytes[len(self.bytes) - size :] if at_end else self.bytes[:size]


class Decoder:
    """Calls the kernels with every buffer against a guard page, at a random one of its ends."""

    def __init__(self):
        self.files, self.pixels, self.scratch = (Guarded(1 << 23) for _ in range(3))
        self.random = np.random.default_rng(0)
        self.noise = np.frombuffer(self.random.bytes(1 << 23), np.uint8)

    def _place(self, data, at_end):
        placed = self.files.take(len(data), at_end)
        placed[:] = np.frombuffer(data, np.uint8)
        return self.files.bytes.ctypes.data + at_end * (len(self.files.bytes) - len(data))

    def check(self, data):
        found = check_jpeg(self._place(data, at_end=True), len(data))
        return found and (found >> 34, found >> 18 & 0xFFFF, found >> 2 & 0xFFFF, found & 3)

    def decode(self, data, box=None):
        needed, width, height, channels = self.check(data)
        left, top, width, height = box or (0, 0, width, height)
        at_end = bool(self.random.integers(4))
        out = self.pixels.take(channels * width * height + 64, at_end)
        scratch = self.scratch.take(needed + -needed % 64, at_end)
        scratch[:] = self.noise[self.random.integers(4096) :][: len(scratch)]
        spare, out[:] = scratch[needed:].copy(), 0x55
        file = self._place(data, at_end), len(data)
        done = decode_jpeg(*file, left, top, width, height, out.ctypes.data, scratch.ctypes.data)
        assert done in (0, 1)
        assert np.array_equal(scratch[needed:], spare)
        return out[:-64].reshape(channels, height, width) if done else None

    def box(self, width, height):
        (left, right), (top, bottom) = (
            sorted(map(int, self.random.integers(side, size=2))) for side in (width, height)
        )
        return left, top, right + 1 - left, bottom + 1 - top

    def assert_exact(self, data, boxes=3):
        expected = by_pillow(data)
        channels, height, width = expected.shape
        assert self.check(data)[1:] == (width, height, channels)
        for box in [(0, 0, width, height), *(self.box(width, height) for _ in range(boxes))]:
            assert np.array_equal(self.decode(data, box), cropped(expected, box)), box

    def is_exact_or_refused(self, data):
        """Return whether any box was decoded, and fail if one differs from Pillow's."""
        if not (checked := self.check(data)):
            return False
        _, width, height, _ = checked
        if width * height > 1 << 20:
            return False
        expected, decoded = by_pillow(data), False
        for box in ((0, 0, width, height), self.box(width, height)):
            if (pixels := self.decode(data, box)) is not None:
                assert np.array_equal(pixels, cropped(expected, box)), box
                decoded = True
        return decoded


@pytest.fixture
def decoder():
    return Decoder()


def by_pillow(data):
    return np.atleast_3d(Image.open(io.BytesIO(data))).transpose(2, 0, 1)


def cropped(planes, box):
    left, top, width, height = box
    return planes[:, top : top + height, left : left + width]


def picture(random, width, height):
    """Smooth colours, with flat, grainy and saturated parts."""
    coarse = random.integers(0, 256, (height // 12 + 2, width // 12 + 2, 3), np.uint8)
    pixels = np.array(Image.fromarray(coarse).resize((width, height)), np.int64)
    pixels[: height // 4] = coarse[0, 0]
    grain = random.choice([2, 20, 2000])
    pixels[:, width // 2 :] += random.integers(-grain, grain, pixels[:, width // 2 :].shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def encoded(image, **options):
    image.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def jpeg(random, width, height, layout="4:2:0", **options):
    if layout == "grey":
        return encoded(picture(random, width, height).convert("L"), **options)
    if layout != "4:4:0":
        return encoded(picture(random, width, height), subsampling=layout, **options)
    # Pillow cannot write this one, but the other way round has the same number of blocks.
    data = bytearray(jpeg(random, height, width, "4:2:2", **options))
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4], data[at + 6] = data[at + 2 : at + 4] + data[at : at + 2], 0x12
    return bytes(data)


def segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2, "big") + body


def by_hand(blocks, length=5, quantiser=1):
    """A row of grey blocks, each a DC difference and AC values, in codes that have one length."""
    bits = ""
    for difference, *values in blocks:
        for value in (difference, *values, 0):  # a symbol is its value's size, and 0 ends a block
            size = int(value).bit_length()
            bits += f"{size << size | (value - (value < 0)) % (1 << size):0{length + size}b}"
    bits += "1" * (-len(bits) % 8)
    codes = bytes(16 * (each == length) for each in range(1, 17)) + bytes(range(16))
    return (
        b"\xff\xd8"
        + segment(0xDB, bytes([0] + [quantiser] * 64))
        + segment(0xC0, b"\x08\0\x08" + (8 * len(blocks)).to_bytes(2, "big") + b"\1\1\x11\0")
        + segment(0xC4, b"\0" + codes + b"\x10" + codes)
        + segment(0xDA, b"\1\1\0\0\x3f\0")
        + int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0")
        + b"\xff\xd9"
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_small_size(decoder, layout):
    for width in (*range(1, 20), 31, 32, 33, 34, 63, 65):
        for height in (1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 18, 33):
            decoder.assert_exact(jpeg(decoder.random, width, height, layout, quality=90))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_quality_with_optimised_tables_and_restarts(decoder, layout):
    for quality in range(1, 101):
        width, height = map(int, decoder.random.integers(1, 200, 2))
        restarts = int(decoder.random.choice([0, 0, 1, 3, 7, 40]))
        options = {"optimize": quality % 2 == 0, "restart_marker_blocks": restarts}
        data = jpeg(decoder.random, width, height, layout, quality=quality, **options)
        decoder.assert_exact(data, boxes=6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_boxes_at_every_edge(decoder, layout):
    data = jpeg(decoder.random, 50, 50, layout, quality=95)
    expected = by_pillow(data)
    for start in range(50):
        for size in range(1, 51 - start):
            box = start, start, size, size
            assert np.array_equal(decoder.decode(data, box), cropped(expected, box)), box


def test_every_pair_of_chroma_values(decoder):
    blue, red = np.indices((256, 256), np.uint8).repeat(2, axis=1).repeat(2, axis=2)
    luma = decoder.random.integers(0, 256, blue.shape, np.uint8)
    image = Image.merge("YCbCr", [Image.fromarray(plane) for plane in (luma, blue, red)])
    decoder.assert_exact(encoded(image, quality=100, subsampling="4:4:4"))


def test_sixteen_bit_quantisers_and_sampling_factors_of_grey(decoder):
    data = jpeg(decoder.random, 70, 40, qtables=[list(range(200, 264)), [300] * 64])
    assert b"\xff\xc1" in data
    decoder.assert_exact(data)
    decoder.assert_exact(jpeg(decoder.random, 70, 40, "grey", subsampling="4:2:0"))


@pytest.mark.parametrize("length", [5, 10, 11, 16])
def test_runs_of_the_longest_symbols(decoder, length):
    """The file is large enough for the widest tables."""
    values = decoder.random.integers(512, 600, (2500, 4)) * decoder.random.choice(
        [-1, 1], (2500, 4)
    )
    blocks = [[0, *row[: 2 + number % 3]] for number, row in enumerate(values.tolist())]
    decoder.assert_exact(by_hand(blocks, length))


@pytest.mark.parametrize("size", range(11, 16))
def test_longer_symbols_than_the_standard_has_are_left_to_pillow(decoder, size):
    data = by_hand([[0, *[1 << size - 1] * 5], [40, 7]], length=16)
    assert decoder.decode(data, (8, 0, 8, 8)) is None


@pytest.mark.parametrize("quantiser", [1, 3, 255])
def test_flat_blocks_are_exact_until_they_overflow(decoder, quantiser):
    low, high = -(4100 // quantiser), 4091 // quantiser
    decoder.assert_exact(by_hand([[low]] + [[1]] * min(high - low, 8000), quantiser=quantiser))
    decoder.assert_exact(by_hand([[high]], quantiser=quantiser))
    for dc in (low - 1, high + 1):
        assert decoder.decode(by_hand([[dc]], quantiser=quantiser)) is None


@pytest.mark.parametrize("place", range(3))
def test_an_overflow_is_found_in_any_block(decoder, place):
    blocks = [[0, 1000 if number == place else 1] for number in range(3)]
    assert decoder.decode(by_hand(blocks, quantiser=255)) is None


def test_photos(decoder):
    files = sorted((TESTS / "fixtures" / "photos").glob("*/*.jpg"))
    assert files
    for file in files:
        decoder.assert_exact(file.read_bytes())


def test_real_photos(decoder):
    files = sorted(realdata().odd_images().glob("*/*.jpg"))
    assert len(files) == 18
    for file in files:
        decoder.assert_exact(file.read_bytes(), boxes=2)


def test_metadata_and_bytes_after_the_end_are_ignored(decoder):
    thumbnail = jpeg(decoder.random, 8, 8)
    data = jpeg(decoder.random, 40, 30, comment=thumbnail, icc_profile=bytes(70000))
    decoder.assert_exact(data + thumbnail[:-9])


@pytest.mark.parametrize("transform", [None, 0, 1, 2])
@pytest.mark.parametrize("is_jfif", [False, True])
@pytest.mark.parametrize("names", [b"\1\2\3", b"\0\1\2", b"RGB"])
def test_only_what_libjpeg_takes_for_ycbcr_is_decoded(decoder, transform, is_jfif, names):
    data = bytearray(jpeg(decoder.random, 24, 24, "4:4:4"))
    frame, scan = data.index(b"\xff\xc0") + 10, data.index(b"\xff\xda") + 5
    data[frame : frame + 9 : 3] = data[scan : scan + 6 : 2] = names
    adobe = b"" if transform is None else segment(0xEE, b"Adobe" + bytes([0] * 6 + [transform]))
    data[20 if is_jfif else 2 : 20] = adobe
    is_taken = names != b"RGB" and (is_jfif or transform != 0)
    assert decoder.is_exact_or_refused(bytes(data)) == is_taken


def test_other_kinds_of_file_are_refused(decoder):
    image = picture(decoder.random, 40, 30)
    data = encoded(image)
    assert not decoder.check(encoded(image, progressive=True))
    assert not decoder.check(encoded(image.convert("CMYK")))
    assert not decoder.check(encoded(image, keep_rgb=True))
    assert not decoder.check(data[:-2] + segment(0xFE, b"late") + data[-2:])
    assert not any(decoder.check(data[:size]) for size in range(len(data)))


@pytest.mark.parametrize(
    ("marker", "body"),
    [(0xE0, b"JFIF\0"), (0xEE, b"Adobe"), (0xE2, b"ICC_PROFILE\0"),
     (0xED, b"Photoshop 3.0\x008BIM\4\4")],
)  # fmt: skip
def test_short_segments_that_pillow_cannot_open_are_refused(decoder, marker, body):
    data = jpeg(decoder.random, 8, 8)
    assert not decoder.check(data[:2] + segment(marker, body) + data[2:])


def test_irregular_data_is_left_to_pillow(decoder):
    data = jpeg(decoder.random, 64, 64, quality=100, restart_marker_blocks=2)
    table = data.index(b"\xff\xdb") + 5
    for damaged in (
        data[:-30] + data[-2:],
        data.replace(b"\xff\xd2", b"\xff\xd3"),
        data[:-30] + b"\xff\0" * 14 + data[-2:],
        data[:table] + b"\xff" * 64 + data[table + 64 :],
    ):
        by_pillow(damaged)
        assert decoder.decode(damaged) is None


def test_a_box_outside_the_image_is_refused(decoder):
    data = jpeg(decoder.random, 20, 10)
    for box in ((-1, 0, 4, 4), (0, -1, 4, 4), (17, 0, 4, 4), (0, 7, 4, 4), (0, 0, 0, 4)):
        assert decoder.decode(data, box) is None


def mutated(random, data):
    data, scan = bytearray(data), data.index(b"\xff\xda") + 14
    markers = [found.start() for found in re.finditer(b"\xff[^\0]", data)]
    for _ in range(random.choice([1, 1, 2, 6])):
        near_marker = random.choice(markers) + random.integers(20)
        places = near_marker, random.integers(scan), random.integers(len(data))
        at = min(int(random.choice(places)), len(data) - 1)
        match random.integers(8):
            case 0:
                del data[at : at + random.integers(1, 9)]
            case 1:
                data[at:at] = random.bytes(random.integers(1, 9))
            case 2:
                data[at : at + 2] = 0xFF, random.choice([0, 1, 0xFF, *range(0xC0, 0xE2)])
            case 3:
                data[at] = random.choice([0, 1, 2, 3, 4, 0x10, 0x11, 0x12, 0x21, 0x22, 0xFF])
            case 4:
                data[at] = random.integers(256)
            case _:
                data[at] ^= 1 << random.integers(8)
    return bytes(data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mutant_is_refused_or_has_pillows_pixels(decoder, layout, files=30):
    random, decoded = decoder.random, 0
    for number in range(files):
        width, height = map(int, random.integers(1, 200 if number % 5 == 0 else 50, 2))
        options = {"optimize": number % 2 == 0, "restart_marker_blocks": 2 * (number % 3 == 0)}
        data = jpeg(random, width, height, layout, quality=int(random.integers(1, 101)), **options)
        decoded += sum(decoder.is_exact_or_refused(mutated(random, data)) for _ in range(60))
    assert 5 * files < decoded < 50 * files
