"""Any sequence of Pillow's calls gives the same on deferred images as on real ones."""

import copy
import functools
import gc
import pickle
import warnings

import numpy as np
import pytest
from deferring import deferral, deferred, encoded, opened
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat
from PIL.PngImagePlugin import PngInfo
from vision import scene

from liveloader._compat.pillow import core_of
from liveloader._deferred.records import ImageRecord

pytestmark = pytest.mark.usefixtures("image_kernels")
MODES = ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "HSV", "CMYK", "YCbCr", "I", "I;16", "F"]


def picture(width, height, mode="RGB"):
    image = Image.frombytes("RGB", (width, height), scene(height, width, width).tobytes())
    if mode in ("LA", "RGBA"):
        image.putalpha(image.getchannel(0))
    return image.convert("L").convert(mode) if mode == "I;16" else image.convert(mode)


@functools.cache
def file_of(width, height, kind):
    mode, _, variant = kind.partition(" ")
    if variant == "png":
        return encoded(picture(width, height, mode), "PNG", dpi=(7, 7))
    if variant == "transparent":
        colour = (1, 2, 3) if mode == "RGB" else 3
        return encoded(picture(width, height, mode), "PNG", transparency=colour)
    if variant == "late text":
        (text := PngInfo()).add_text("note", "after the pixels")
        data = encoded(picture(width, height), "PNG", pnginfo=text)
        start, stop = data.index(b"tEXt") - 4, data.index(b"IDAT") - 4
        return data[:start] + data[stop:-12] + data[start:stop] + data[-12:]
    (exif := Image.Exif())[0x112] = 6
    options = {
        "progressive": {"progressive": True},
        "exif": {"exif": exif},
        "444": {"subsampling": 0},
    }
    data = encoded(picture(width, height, mode), **options.get(variant, {}))
    return data[: len(data) * 9 // 10] if variant == "truncated" else data


FILES = [
    *("RGB", "RGB 444", "RGB progressive", "RGB exif", "RGB truncated", "L", "CMYK"),
    *(f"{mode} png" for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")),
    *("P transparent", "L transparent", "RGB transparent", "RGB late text"),
]
sides = st.sampled_from([1, 2, 7, 16, 31, 33, 48, 70])
sizes = st.tuples(sides, sides)
places = st.integers(-9, 60)
others = st.integers(0, 9)
colours = st.sampled_from([0, 200, 300, -1, (9, 99, 199), (9,), (1, 2, 3, 4), "red", None, 1.5])
factors = st.sampled_from([0, 0.3, 1, 1.0, 1.7, -0.4]) | st.floats(0, 2)
filters = st.sampled_from([*Image.Resampling, 9, None, 0, 2])


@st.composite
def sources(draw):
    (width, height), way = (
        draw(sizes),
        draw(st.sampled_from(["file"] * 3 + ["array", "new", "real"])),
    )
    if way == "file":
        data = file_of(width, height, draw(st.sampled_from(FILES + FILES[:1] * 5)))
        return f"open {len(data)} bytes", lambda: opened(data)
    if way == "array":
        view = draw(
            st.sampled_from([np.s_[:], np.s_[::-1], np.s_[:, ::2], np.s_[..., ::-1], np.s_[..., 0]])
        )
        order = draw(st.sampled_from([(0, 1, 2), (2, 0, 1)]))
        array = scene(height, width).transpose(order).copy().transpose(np.argsort(order))
        return f"fromarray {view} {order}", lambda: Image.fromarray(array[view])
    mode, colour = (
        draw(st.sampled_from(MODES + ["RGB", "L"] * 3)),
        draw(colours.filter(lambda c: c is not None)),
    )
    if way == "new":
        return f"new {mode} {colour}", lambda: Image.new(mode, (width, height), colour)
    image = picture(width, height, mode)
    return f"real {mode}", image.copy


def draw_on(image, xy):
    ImageDraw.Draw(image).line((0, 0, *xy), fill=7)


def write_pixel(image, xy):
    pixels = image.load()
    pixels[xy] = pixels[0, 0]


def leave(image):
    with image:
        return image.convert("RGB")


def set_palette(image):
    image.putpalette(list(range(255, -1, -1)) * 3)


TABLES = [lambda v: 255 - v, lambda v: v * 1.3 - 20, list(range(256)), [3] * 768, [1.5] * 768, [1]]
FILTERS = [
    *(ImageFilter.SMOOTH, ImageFilter.EMBOSS(), ImageFilter.BLUR, ImageFilter.MedianFilter()),
    *(
        ImageFilter.GaussianBlur,
        ImageFilter.GaussianBlur((1, 0.4)),
        ImageFilter.BoxBlur(1.5),
        "blur",
    ),
    ImageFilter.Kernel((3, 3), [0.1, 2, 0, -1, 3, 0, 0, 1, 0.5], offset=4),
]
entries = st.floats(-1.5, 1.5) | st.sampled_from([0, 1, -1, 4, 0.5])
matrices = st.tuples(*[entries] * 6, st.floats(-0.01, 0.01), st.floats(-0.01, 0.01))
CALLS = {
    "convert": (
        Image.Image.convert,
        st.sampled_from([*MODES, *["RGB", "L", "HSV"] * 4, None, "X"]),
    ),
    "crop": (lambda i, x, y, s: i.crop((x, y, x + s[0], y + s[1])), places, places, sizes),
    "crop inside": (
        lambda i, a, b: i.crop((i.width * a, i.height * b, i.width, i.height - 1)),
        st.floats(0, 0.6),
        st.floats(0, 0.6),
    ),
    "crop any": (lambda i, box: i.crop(box=box), st.none() | st.tuples(*[places] * 4)),
    "resize": (lambda i, s, f: i.resize(s, resample=f), sizes | st.just((0, 3)), filters),
    "resize one axis": (lambda i, n, f: i.resize([i.width, np.int64(n)], f), sides, filters),
    "resize a box": (lambda i, s: i.resize(s, box=(0, 0, 1, 1)), sizes),
    "transpose": (lambda i, m: i.transpose(m), st.sampled_from([*Image.Transpose, 0, 9])),
    "rotate": (
        lambda i, a, f, e, c: i.rotate(a, f, e, fillcolor=c),
        st.sampled_from([0, 90, 180, 13.5, -70]),
        filters,
        st.booleans(),
        colours,
    ),
    "transform": (
        lambda i, s, m, d, f, c: i.transform(s, m, d, f, fillcolor=c),
        sizes,
        st.sampled_from([0, 1, 2]),
        matrices,
        st.sampled_from([0, 2, 3]),
        colours,
    ),
    "point": (lambda i, t: i.point(t), st.sampled_from(TABLES)),
    "filter": (
        lambda i, f: i.filter(f),
        st.sampled_from(FILTERS) | st.builds(ImageFilter.GaussianBlur, st.floats(0, 4)),
    ),
    "enhance": (
        lambda i, k, f: getattr(ImageEnhance, k)(i).enhance(f),
        st.sampled_from(["Color", "Contrast", "Brightness", "Sharpness"]),
        factors,
    ),
    "ops": (
        lambda i, n: getattr(ImageOps, n)(i),
        st.sampled_from(
            [
                "solarize",
                "invert",
                "equalize",
                "autocontrast",
                "grayscale",
                "mirror",
                "flip",
                "exif_transpose",
            ]
        ),
    ),
    "expand": (
        lambda i, b, c: ImageOps.expand(i, b, c),
        st.integers(-1, 5),
        colours.filter(lambda c: c is not None),
    ),
    "fit": (
        lambda i, s, n: getattr(ImageOps, n)(i, s),
        sizes,
        st.sampled_from(["fit", "pad", "contain"]),
    ),
    "bands": (lambda i, m: Image.merge(m, i.split()[::-1]), st.sampled_from(["RGB", "HSV", "L"])),
    "copy": (
        lambda i, f: f(i),
        st.sampled_from(
            [copy.copy, copy.deepcopy, lambda i: i.copy(), lambda i: pickle.loads(pickle.dumps(i))]
        ),
    ),
    "array": (
        lambda i: (lambda a: (a.tobytes(), a.shape, a.dtype, a.flags.writeable))(np.asarray(i)),
    ),
    "read": (
        lambda i, n: getattr(i, n)(),
        st.sampled_from(["histogram", "tobytes", "getpalette", "getextrema", "getbbox"]),
    ),
    "metadata": (lambda i: (dict(i.getexif()), getattr(i, "text", None), ImageStat.Stat(i).sum),),
    "getpixel": (lambda i, xy: i.getpixel(xy), st.tuples(places, places)),
    "load": (lambda i: i.load() is None,),
    "draft": (lambda i: i.draft("L", (8, 8)),),
    "thumbnail": (lambda i, s: i.thumbnail(s), sizes),
    "putpixel": (lambda i, c: i.putpixel((0, 0), c), colours),
    "putalpha": (lambda i: i.putalpha(9),),
    "fill": (lambda i, c: i.paste(c, (1, 1, 5, 5)), colours),
    "in place": (
        lambda i, f, xy: f(i, xy),
        st.sampled_from([draw_on, write_pixel]),
        st.tuples(places, places),
    ),
    "other": (
        lambda i, f: f(i),
        st.sampled_from([leave, set_palette, lambda i: i.close(), lambda i: i.info.update(a=[1])]),
    ),
}
CALLS["convert"] = (lambda i, mode: i.convert(mode), CALLS["convert"][1])
PAIRS = {
    "paste": (lambda a, b, xy: a.paste(b, xy), st.none() | st.tuples(places, places)),
    "blend": (lambda a, b, f: Image.blend(a, b, f), factors),
    "blend alike": (lambda a, b, f: Image.blend(a, b.convert(a.mode).resize(a.size), f), factors),
    "chops": (lambda a, b: ImageChops.difference(a, b),),
    "equal": (lambda a, b: a == b,),
}
COMMON = ["convert", "crop", "crop inside", "resize", "transpose", "paste"] * 3


@st.composite
def calls(draw):
    name = draw(st.sampled_from([*CALLS, *PAIRS, *COMMON]))
    function, *arguments = CALLS.get(name) or PAIRS[name]
    images = [draw(st.just(0) | others) for _ in range(1 + (name in PAIRS))]
    return name, function, images, [draw(each) for each in arguments]


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return type(error), str(error).partition("<_io")[0]


def attributes(image):
    palette = image.palette and (image.palette.mode, bytes(image.palette.palette))
    state = (
        attempt(lambda: bool(image.readonly)),
        getattr(image, "fp", None) is None,
        getattr(image, "tile", None),
    )
    return type(image), image.mode, image.size, image.format, dict(image.info), palette, state


def run(starts, program):
    """Return what can be seen on the way without making pixels, and all the images."""
    seen, images = [], []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        steps = [(name, make, [], []) for name, make in starts] + program
        for _, function, numbers, arguments in steps:
            if numbers and not images:
                break
            given = [images[-1 - number % len(images)] for number in numbers]
            result = attempt(function, *given, *arguments)
            if isinstance(result, Image.Image):
                images.append(result)
            else:
                seen.append(result)
            seen.append([attributes(image) for image in images])
    return seen, {str(warning.message) for warning in caught}, images


def contents(images):
    return [(attempt(image.tobytes), attempt(image.getpalette)) for image in images]


@settings(max_examples=6 * settings().max_examples)
@given(
    st.lists(sources(), min_size=1, max_size=2),
    st.lists(calls(), max_size=7),
    st.booleans(),
    st.booleans(),
)
def test_any_calls_give_pillows_bytes_attributes_and_errors(starts, program, cached, escapes):
    *wanted, images = run(starts, program)
    wanted.append(contents(images))

    def within_a_batch():
        *seen, images = run(starts, program)
        return [*seen, images if escapes else contents(images[::-1])[::-1]]

    batches = deferral("10MB" if cached else None)
    for _ in range(1 + 5 * cached):  # enough visits for a resize to be kept
        got = deferred(within_a_batch, batches)
        assert [*got[:2], contents(got[2]) if escapes else got[2]] == wanted


RECORDED = {
    "HSV": lambda i: i.convert("HSV").convert("RGB"),
    "grey": lambda i: i.convert("L").convert("RGB"),
    "crop and pad": lambda i: ImageOps.expand(i.crop((-3, 2, 30, 40)), 4, (1, 2, 3)),
    **{f"resize {n}": lambda i, n=n: i.resize((90, 17), n) for n in range(6)},
    "transpose": lambda i: i.transpose(Image.Transpose.ROTATE_90),
    "blur": lambda i: i.filter(ImageFilter.GaussianBlur(1.2)),
    "ops": lambda i: ImageOps.equalize(ImageOps.autocontrast(ImageOps.solarize(i))),
    "sharpness": lambda i: ImageEnhance.Sharpness(ImageEnhance.Contrast(i).enhance(0.5)).enhance(2),
    "colour": lambda i: ImageEnhance.Color(ImageEnhance.Brightness(i).enhance(0.5)).enhance(2),
    "affine": lambda i: i.rotate(9, Image.Resampling.BICUBIC, fillcolor=(1, 2, 3)),
    "through NumPy": lambda i: Image.fromarray(np.array(i)[2:, 3:]),
}


@pytest.mark.parametrize("call", RECORDED.values(), ids=RECORDED)
def test_the_common_calls_never_reach_pillow(call):
    data = file_of(70, 48, "RGB")

    def is_deferred():
        result = call(source := opened(data))
        return [isinstance(core_of(image), ImageRecord) for image in (source, result)]

    assert deferred(is_deferred) == [True, True]


def test_a_mask_with_a_palette_is_deferred_once_it_is_cached():
    data, batches = file_of(70, 48, "P png"), deferral("1MB")

    def mask():
        image = opened(data).resize((99, 60)).transpose(0).crop((5, 5, 120, 50))
        return isinstance(core_of(image), ImageRecord), np.array(image).tolist(), image.getpalette()

    assert [deferred(mask, batches) for _ in range(3)] == [(True, *mask()[1:])] * 3


@pytest.mark.parametrize("size", [(500, 375), (3, 900), (2000, 2), (257, 129)])
@pytest.mark.parametrize("resample", range(6))
def test_a_crop_of_a_resize_of_any_proportions(size, resample):
    data = encoded(picture(*size))

    def crops():
        for new in ((224, 224), (5, 700), (900, 33), (1, 1)):
            image = opened(data).resize(new, resample)
            for box in ((new[0] // 3, new[1] // 2, new[0], new[1]), (0, 0, 1, 1)):
                yield image.crop(box).tobytes()

    assert deferred(lambda: list(crops())) == list(crops())


def test_thousands_of_calls_on_one_image():
    def chain():
        image = canvas = opened(file_of(70, 48, "RGB"))
        for number in range(2000):
            image = image.transpose(number % 2).crop((-1, 0, 69, 48))
            canvas.paste(image.crop((0, 0, 9, 9)), (number % 70, number % 40))
        return image.tobytes(), canvas.tobytes()

    assert deferred(chain) == chain()


def test_a_deferred_image_holds_no_reference_cycle():
    def garbage():
        gc.collect()
        opened(file_of(70, 48, "RGB")).convert("RGB").resize((9, 9)).load()
        return gc.collect()

    assert deferred(garbage) == 0


def test_a_kernel_refuses_arguments_that_are_not_its_numbers():
    from liveloader._deferred.kernels import kernels

    plane = np.zeros(100, np.uint8)
    kernels.fill(np.int32(3), True, plane.ctypes.data, 7)
    for arguments in [(), (3, 1, plane.ctypes.data), (9, 1, plane.ctypes.data, 0.5), (None,) * 4]:
        with pytest.raises(TypeError):
            kernels.fill(*arguments)
    assert plane.tolist() == [7] * 3 + [0] * 97
