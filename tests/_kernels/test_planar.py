"""The planar kernels give Pillow's bytes, from any layout, and write nowhere else."""

import math

import numpy as np
import pytest
from PIL import Image, ImageFilter

from liveloader._kernels.codes import TERM_LANES
from liveloader._kernels.planar import colour, filters, warps
from liveloader._kernels.planar.layout import scale

SIZES = [(1, 1), (1, 9), (9, 1), (2, 2), (3, 3), (5, 40), (31, 7), (32, 32), (33, 65), (100, 37)]
LAYOUTS = ["contiguous", "padded", "upside down", "one plane"]
GUARD, SLACK = 256, 64
both_modes = pytest.mark.parametrize("channels", [1, 3])


class Source:
    """Planes laid out in memory among random bytes, and the same as a Pillow image."""

    def __init__(self, planes, layout="contiguous", mode="RGB"):
        channels, height, width = planes.shape
        y_step = width if layout in ("contiguous", "one plane") else width + 5
        plane_step = y_step * height + 3
        size = channels * plane_step + SLACK
        self.memory = np.random.default_rng(0).integers(0, 256, size, np.uint8)
        view = np.ndarray(planes.shape, np.uint8, self.memory, strides=(plane_step, y_step, 1))
        view = view[:, ::-1] if layout == "upside down" else view
        view[:] = planes
        view = np.broadcast_to(view[0], view.shape) if layout == "one plane" else view
        self.place = view.ctypes.data, view.strides[1], view.strides[0]
        self.arguments = *self.place, width, height
        bands = [Image.fromarray(plane.copy()) for plane in view]
        self.image = Image.merge(mode if channels == 3 else "L", bands)


class Guarded:
    """Memory for a kernel to write, between bytes that it must leave alone."""

    def __init__(self, size, slack=0):
        self.size, self.slack = size, slack
        self.memory = np.full(GUARD + size + slack + GUARD, 0xA5, np.uint8)
        self.address = self.memory.ctypes.data + GUARD

    def read(self):
        assert (self.memory[:GUARD] == 0xA5).all() and (self.memory[-GUARD:] == 0xA5).all()
        return self.memory[GUARD : GUARD + self.size]


def sources(channels, mode="RGB", sizes=SIZES):
    """Yield noise, and noise of a few levels, whose flat patches land on rounding ties."""
    random = np.random.default_rng(channels)
    for width, height in sizes:
        for layout in LAYOUTS:
            for levels in (np.arange(256), [0, 255, 255, 255, random.integers(256)]):
                planes = random.choice(levels, (channels, height, width)).astype(np.uint8)
                yield Source(planes, layout, mode)


def check(expected, kernel, before, *after, scratch=None):
    planes = np.stack([np.asarray(band) for band in expected.split()])
    out, spare = Guarded(planes.size, SLACK), Guarded(scratch or 0)
    kernel(*before, out.address, *after, *([spare.address] if scratch else []))
    spare.read()
    np.testing.assert_array_equal(out.read().reshape(planes.shape), planes, f"{before} {after}")


def many_colours(mode):
    """Return every pair of levels beside a third that is 0, 255 or random, in each order."""
    first, second = np.mgrid[:256, :256]
    thirds = 0 * first, 0 * first + 255, np.random.default_rng(0).integers(0, 256, first.shape)
    parts = [np.roll([first, second, third], turn, 0) for third in thirds for turn in range(3)]
    return Source(np.concatenate(parts, axis=1).astype(np.uint8), mode=mode)


def packed(levels):
    return int.from_bytes(bytes(levels), "little")


@pytest.mark.parametrize(
    ("kernel", "mode", "result"),
    [(colour.grey, "RGB", "L"), (colour.to_hsv, "RGB", "HSV"), (colour.from_hsv, "HSV", "RGB")],
)
def test_conversions(kernel, mode, result):
    for source in [*sources(3, mode), many_colours(mode)]:
        check(source.image.convert(result), kernel, source.arguments)


@pytest.mark.parametrize("shift", [0, 1, 25, 128, 255])
def test_shift_hue(shift):
    for source in [*sources(3), many_colours("RGB")]:
        hue, *others = source.image.convert("HSV").split()
        hue = hue.point(lambda level: (level + shift) % 256)
        expected = Image.merge("HSV", [hue, *others]).convert("RGB")
        check(expected, colour.shift_hue, source.arguments, shift)


@both_modes
def test_grey_sum(channels):
    for source in sources(channels):
        expected = np.asarray(source.image.convert("L")).sum()
        assert colour.grey_sum(*source.arguments, channels) == expected


def test_grey_sum_exceeds_32_bits():
    row = np.full(5000 + SLACK, 255, np.uint8)
    assert colour.grey_sum(row.ctypes.data, 0, 0, 5000, 20000, 1) == 255 * 5000 * 20000


ALPHAS = [0.0, 1.0, 0.5, 0.1, 0.6180339, 1.4, 1.9, -0.3, 300.0, -1e30]


@both_modes
def test_blend(channels):
    random = np.random.default_rng(0)
    for source in sources(channels):
        planes = random.integers(0, 256, (channels, *source.image.size[::-1]), np.uint8)
        other = Source(planes, random.choice(LAYOUTS))
        before = *source.place, *other.arguments, channels
        for alpha in ALPHAS:
            check(Image.blend(source.image, other.image, alpha), colour.blend, before, alpha)


@both_modes
def test_blend_constant(channels):
    random = np.random.default_rng(0)
    for source in sources(channels):
        for alpha in ALPHAS:
            levels = tuple(random.integers(0, 256, channels).tolist())
            constant = Image.new(source.image.mode, source.image.size, levels)
            expected = Image.blend(constant, source.image, alpha)
            before = *source.arguments, channels
            check(expected, colour.blend_constant, before, packed(levels), alpha)


@both_modes
def test_point(channels):
    table = np.random.default_rng(0).integers(0, 256, 256 * channels, np.uint8)
    for source in sources(channels):
        expected = source.image.point(table.tolist())
        check(expected, colour.point, (*source.arguments, channels), table.ctypes.data)


@both_modes
def test_histogram(channels):
    for source in sources(channels):
        out = Guarded(4 * 256 * channels)
        colour.histogram(*source.arguments, channels, out.address)
        assert out.read().view(np.int32).tolist() == source.image.histogram()


def radii(random):
    yield from [(0.0, 0.0), (1.0, 0.0), (0.0, 2.0), (1000.0, 127.5)]
    for most in (0.3, 2, 2, 2, 8, 200):
        yield tuple(random.uniform(0, most, 2).tolist())


def blur_scratch(source):
    return 4 * (source.image.width + 128) * (source.image.height + 128)


@both_modes
@pytest.mark.parametrize("passes", [1, 2, 4])
def test_box_blur(channels, passes):
    random = np.random.default_rng(passes)
    for source in sources(channels):
        for x, y in radii(random):
            expected = source.image
            for radius in [(x, 0)] * passes + [(0, y)] * passes:
                expected = expected.filter(ImageFilter.BoxBlur(radius))
            before = *source.arguments, channels
            check(expected, filters.box_blur, before, x, y, passes, scratch=blur_scratch(source))


@both_modes
def test_gaussian_blur(channels):
    random = np.random.default_rng(0)
    for source in sources(channels, sizes=[*SIZES, (700, 2), (2, 700)]):
        for radius in radii(random):
            expected = source.image.filter(ImageFilter.GaussianBlur(radius))
            before = *source.arguments, channels
            check(expected, filters.gaussian_blur, before, *radius, scratch=blur_scratch(source))


@pytest.mark.parametrize("radius", [0.1, 0.2, 1.0, 1.1, 1.5, 1.8, 2.5, 0.7971302, 1.997156])
def test_gaussian_blur_where_a_mean_is_nearly_a_tie(radius):
    source = Source(np.random.default_rng(0).integers(0, 256, (3, 200, 200), np.uint8))
    expected, before = source.image.filter(ImageFilter.GaussianBlur(radius)), (*source.arguments, 3)
    check(expected, filters.gaussian_blur, before, radius, radius, scratch=blur_scratch(source))


@both_modes
def test_filter3(channels):
    random = np.random.default_rng(0)
    stock = [ImageFilter.SMOOTH, ImageFilter.SHARPEN, ImageFilter.EMBOSS, ImageFilter.CONTOUR]
    for source in sources(channels):
        own = ImageFilter.Kernel((3, 3), random.normal(size=9).tolist(), 1.7, random.normal() * 50)
        for each in [*stock, own]:
            _, scale, offset, kernel = each.filterargs
            weights = np.array(kernel, np.float32) / np.float32(scale)
            expected, before = source.image.filter(each), (*source.arguments, channels)
            check(expected, filters.filter3, before, weights.ctypes.data, float(offset))


def affine_matrices(random, width, height):
    angle, amount = random.uniform(0, 2 * math.pi), random.uniform(-0.5, 0.5)
    cos, sin = math.cos(angle), math.sin(angle)
    x, y = width / 2, height / 2
    return [
        (1, 0, 0, 0, 1, 0),
        (cos, sin, x - cos * x - sin * y, -sin, cos, y + sin * x - cos * y),
        (1, amount, 0, 0, 1, 0),
        (1, 0, 0, amount, 1, 0),
        (1, 0, amount * width, 0, 1, 0),
        (1, 0, 0, 0, 1, amount * height),
        (1, 0, -3, 0, 1, 2),
        (0.1, 0, 0.95, 0, 0.2, 0.9),  # steps whose rounding errors decide the pixel
        (-1.5, 0, width, 0, -0.7, height),
        (0.1, 40000, -19999.05, 0.2, 0, 0.9),  # too large for fixed point
        (0, 0, 0.5, 0, 0, 0.5),
        (1, 0, -0.5, 0, 1, -0.5),  # with the last tilt, 0 / 0 in the corner
        (1e18, -1e18, 0, 1e-300, 1, 0),
        (1e300, 1e300, -1e300, -3e9, 3e9, 0.5),
    ]


def check_warp(source, size, method, matrix, resample, levels):
    channels = len(source.image.mode)
    expected = source.image.transform(size, method, matrix, resample, fillcolor=levels)
    doubles = np.array([*matrix, 0, 0][:8], np.float64)
    after = doubles.ctypes.data, int(method == Image.PERSPECTIVE), resample, packed(levels or ())
    before = *source.arguments, channels
    check(expected, warps.warp, before, *size, *after, scratch=64 * (size[0] + 64))


@both_modes
@pytest.mark.parametrize("resample", [0, 2, 3])
def test_affine_warp(channels, resample):
    random = np.random.default_rng(resample)
    for source in sources(channels):
        for matrix in affine_matrices(random, *source.image.size):
            size = source.image.size if random.random() < 0.5 else SIZES[random.integers(10)]
            levels = tuple(random.integers(0, 256, channels).tolist())
            check_warp(
                source, size, Image.AFFINE, matrix, resample, levels if levels[0] % 4 else None
            )


@pytest.mark.slow
@both_modes
@pytest.mark.parametrize("resample", [0, 2, 3])
def test_perspective_warp(channels, resample):
    random = np.random.default_rng(resample)
    for source in sources(channels):
        for matrix in affine_matrices(random, *source.image.size):
            # The last puts the horizon through the centres of a column.
            for tilt in [(0, 0), random.normal(0, 0.01, 2).tolist(), (-2, 0)]:
                levels = tuple(random.integers(0, 256, channels).tolist())
                full = *matrix, *tilt
                check_warp(source, source.image.size, Image.PERSPECTIVE, full, resample, levels)


@pytest.mark.parametrize(("kind", "streams"), [(np.uint8, 0), (np.uint8, 1), (np.float32, 0)])
@pytest.mark.parametrize("length", [1, 15, 47, 48, 49, 64, 111, 500])
def test_scale_at_every_alignment(length, kind, streams):
    levels = np.random.default_rng(length).integers(0, 256, (2, length)).astype(kind)
    means, stds = np.float32([3, 100.5, 7]), np.float32([0.3, 7, 59])
    terms = np.stack([np.resize(each, TERM_LANES) for each in (1, 0, means, stds)] * 2)
    terms = terms.astype(np.float32)
    expected = (levels - np.resize(means, length)) / np.resize(stds, length)
    for offset in range(0, 64, 4):
        out = Guarded(offset + expected.nbytes)
        at = out.address + offset
        source = levels.ctypes.data, levels.strides[0], length, 2
        scale(*source, at, terms.ctypes.data, levels.itemsize, streams)
        assert out.read().tobytes() == b"\xa5" * offset + expected.tobytes()
