"""Seeded, made-up files with the sizes and encodings of ImageNet, Pascal VOC and Market-1501.

train/CLASS/N.jpg   photos
masks/N.png         a palette mask for each
index.json          for each: its file, label, caption, mask and objects
people/*.jpg        128×64 crops, named IDENTITY_cCAMERA_N.jpg
tiny.npy            32×32 images
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import ExifTags, Image, ImageDraw, ImageFilter

_VERSION = 1  # in the folder's name: raise it with any change to the files
_CLASSES = 10
_SCENE = 1024
WORDS = (  # noqa: SIM905
    "a the two some old young small large red green wooden bright dog bird woman man child boat "
    "train table street garden kitchen mountain river stands sits runs waits on in beside under "
    "near with and at morning night photo of"
).split()

# Each of these gives values with their shares.
_SIZES = {
    (500, 375): 0.36,
    (500, 333): 0.17,
    (375, 500): 0.11,
    (333, 500): 0.06,
    (500, 500): 0.03,
    (500, 400): 0.07,
    (640, 480): 0.05,
    (400, 300): 0.05,
    (250, 188): 0.04,
    (120, 160): 0.03,
    (1024, 768): 0.02,
    (1600, 1200): 0.01,
}
_ENCODINGS = {
    (96, "4:4:4"): 0.50,
    (90, "4:4:4"): 0.14,
    (92, "4:2:0"): 0.12,
    (75, "4:2:0"): 0.17,
    (92, "4:2:2"): 0.07,
}
_GREY, _PROGRESSIVE, _EXIF, _ROTATED = 0.02, 0.04, 0.15, 0.01


def stored_corpus() -> Path:
    """The benchmark's files, which the first call writes to the temporary folder."""
    root = Path(tempfile.gettempdir(), f"liveloader-wild-{_VERSION}")
    with FileLock(f"{root}.lock"):
        if not (root / "index.json").exists():
            print(f"Writing the photos to {root}, once", flush=True)
            write_corpus(root, photos=1536, people=4096, tiny=8192, scenes=8)
    return root


def read_index(root: Path, count: int) -> list[dict[str, Any]]:
    return json.loads((root / "index.json").read_text())[:count]


def write_corpus(root: Path, *, photos: int, people: int, tiny: int, scenes: int) -> None:
    rng = np.random.default_rng(0)
    stock = [_scene(rng) for _ in range(scenes)]
    for folder in ("masks", "people", *(f"train/n{label}" for label in range(_CLASSES))):
        (root / folder).mkdir(parents=True, exist_ok=True)

    sizes, encodings = _dealt(rng, _SIZES, photos), _dealt(rng, _ENCODINGS, photos)
    oddities = {"grey": _GREY, "progressive": _PROGRESSIVE, "exif": _EXIF, "rotated": _ROTATED}
    oddities = _dealt(rng, {None: 1 - sum(oddities.values()), **oddities}, photos)
    index = []
    for number, (width, height) in enumerate(sizes):
        if rng.random() < 0.3:  # people trim their photos, so not all sizes are round
            width, height = width, height - int(rng.integers(height // 8))
        label = number % _CLASSES
        file, mask = f"train/n{label}/{number:05}.jpg", f"masks/{number:05}.png"
        photo = _view(rng, stock, width, height)
        _save_photo(photo, root / file, *encodings[number], oddities[number])
        objects = _save_mask(rng, root / mask, width, height)
        caption = " ".join(rng.choice(WORDS, rng.integers(6, 24))).capitalize() + "."
        index.append(
            {"file": file, "label": label, "caption": caption, "mask": mask, "objects": objects}
        )

    for number in range(people):
        name = f"{number // 16:04}_c{rng.integers(1, 7)}_{number:06}.jpg"
        crop = _view(rng, stock, 32, 64).resize((64, 128), Image.Resampling.BICUBIC)
        crop.save(root / "people" / name, quality=75)
    np.save(root / "tiny.npy", np.stack([_view(rng, stock, 32, 32) for _ in range(tiny)]))
    # Last, and in one step, since it says that the rest is complete.
    (partial := root / "index.partial").write_text(json.dumps(index))
    partial.replace(root / "index.json")


def _dealt(rng: np.random.Generator, shares: dict[Any, float], count: int) -> list[Any]:
    """Values in proportion to their shares, and each at least once, even in a small corpus."""
    first, *others = shares
    values = [value for value in others for _ in range(max(1, round(shares[value] * count)))]
    values += [first] * (count - len(values))
    return [values[place] for place in rng.permutation(len(values))[:count]]


def _noise(rng: np.random.Generator, slope: float) -> np.ndarray:
    """A field whose amplitude falls as a power of the frequency, as that of photographs does."""
    frequency = np.hypot(np.fft.fftfreq(_SCENE)[:, None], np.fft.rfftfreq(_SCENE))
    frequency[0, 0] = np.inf
    field = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(_SCENE, _SCENE))) / frequency**slope)
    return (field / field.std()).astype(np.float32)


def _scene(rng: np.random.Generator) -> Image.Image:
    """Overlapping shapes of all scales (the dead leaves model), textured and partly out of focus.

    JPEG blocks then range from flat to busy, and the Huffman decoder meets codes of all lengths.
    """
    shapes = Image.new("RGBA", (_SCENE, _SCENE), (120, 120, 110, 60))
    draw = ImageDraw.Draw(shapes)
    for radius in np.sort(5 / np.sqrt(rng.uniform(0.0003, 1, 2200)))[::-1]:
        colour = (rng.uniform(30, 220) + rng.normal(0, 15, 3)).clip(0, 255)
        roughness = 255 * rng.random() ** 2
        outline = _outline(rng, rng.uniform(0, _SCENE, 2), radius)
        draw.polygon(outline.ravel().tolist(), (*map(int, colour), int(roughness)))
    layers = np.asarray(shapes, np.float32)
    texture = _noise(rng, 0.6) * (2 + layers[..., 3] / 7) + 14 * _noise(rng, 1.3)
    tint = np.stack([_noise(rng, 1.1) for _ in range(3)], axis=-1)
    sharp = _as_image(layers[..., :3] + texture[..., None] + 5 * tint)
    focus = _as_image(200 + 200 * _noise(rng, 2.0))
    return Image.composite(sharp, sharp.filter(ImageFilter.GaussianBlur(3)), focus)


def _outline(rng: np.random.Generator, centre: np.ndarray, radius: Any) -> np.ndarray:
    angles = np.sort(rng.uniform(0, 2 * np.pi, 12))
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return centre + directions * radius * rng.uniform(0.7, 1.2, (12, 1))


def _as_image(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def _view(
    rng: np.random.Generator, scenes: list[Image.Image], width: int, height: int
) -> Image.Image:
    """A random part of a random scene, at this size and with a sensor's noise."""
    scale = min(rng.uniform(0.8, 2), (_SCENE - 1) / max(width, height))
    extent = np.array([width, height]) * scale
    corner = rng.uniform(0, _SCENE - extent)
    scene = scenes[rng.integers(len(scenes))]
    view = scene.resize((width, height), Image.Resampling.BICUBIC, (*corner, *(corner + extent)))
    grain = rng.standard_normal((height, width, 1), np.float32) * np.float32(rng.uniform(0.5, 3))
    return _as_image(np.asarray(view) + grain)


def _save_photo(
    photo: Image.Image, path: Path, quality: int, subsampling: str, oddity: str | None
) -> None:
    options = {"quality": quality, "optimize": True, "progressive": oddity == "progressive"}
    if oddity in ("exif", "rotated"):
        exif = options["exif"] = Image.Exif()
        exif[ExifTags.Base.Make], exif[ExifTags.Base.Model] = "Example", "Compact 100"
        exif[ExifTags.Base.DateTime] = "2008:06:01 12:00:00"
        exif[ExifTags.Base.Orientation] = 6 if oddity == "rotated" else 1
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.MakerNote] = bytes(4000)
    if oddity == "grey":
        photo.convert("L").save(path, **options)
    else:
        photo.save(path, subsampling=subsampling, **options)


def _save_mask(
    rng: np.random.Generator, path: Path, width: int, height: int
) -> list[dict[str, Any]]:
    """Draw objects with VOC's unlabelled borders, and describe them as COCO does."""
    mask, size, objects = Image.new("P", (width, height)), np.array([width, height]), []
    mask.putpalette(np.random.default_rng(1).bytes(768))
    for _ in range(rng.integers(1, 12)):
        centre, radius = size * rng.uniform(0.1, 0.9, 2), size * rng.uniform(0.05, 0.35, 2)
        outline, category = _outline(rng, centre, radius).clip(0, size), int(rng.integers(1, 21))
        ImageDraw.Draw(mask).polygon(outline.ravel().tolist(), category, 255, 3)
        corner, extent = outline.min(axis=0), np.ptp(outline, axis=0)
        box = np.concatenate([corner, extent]).round(2).tolist()
        objects.append({"bbox": box, "category_id": category, "area": box[2] * box[3]})
    mask.save(path)
    return objects
