"""Images that have to be decoded, and that may differ in size."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import sys
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..._transforms.ragged.batch import RaggedImageBatch
from ..._transforms.ragged.cached import LAYOUT
from ..._transforms.ragged.columns import ImageColumn
from ..._transforms.ragged.files import hash_versions, read_file
from ..._transforms.ragged.opening import Opener
from ..._transforms.ragged.ops import Size
from ..._tree.identify import Unrecognised, attribute, origin
from ..._tree.resolve import FOLDER
from ..._types import Array, Integers

_PROBES = 16


class EncodedImages(ImageColumn):
    @abstractmethod
    def read(self, row: int) -> bytes: ...

    @abstractmethod
    def origin(self) -> str:
        """Return a text that tells these images from those of other datasets."""

    def open(self, rows: list[int], opener: Opener) -> Iterator[RaggedImageBatch]:
        return opener.encoded(map(self._read_or_error, rows))

    def _read_or_error(self, row: int) -> bytes | Exception:
        try:
            return self.read(row)
        except Exception as error:
            return error

    def common_size(self) -> Size:
        """Return the size of a few evenly spread images, or None if they differ."""
        from PIL import Image

        sizes = set()
        for row in range(0, len(self), -(-len(self) // _PROBES)):
            try:
                with Image.open(io.BytesIO(self.read(row))) as image:
                    sizes.add((image.height, image.width))
            except Exception:  # it raises again when its turn comes
                continue
            if len(sizes) > 1:
                return None
        return sizes.pop() if sizes else None


class FolderImages(EncodedImages):
    def __init__(self, dataset: Any) -> None:
        if not has_builtin_loader(dataset):
            raise Unrecognised("it has a loader of its own")
        self._root, samples = attribute(dataset, "root"), attribute(dataset, "samples")
        if type(samples) not in (list, tuple) or not samples or set(map(len, samples)) != {2}:
            raise Unrecognised("its samples are not a list of paths and labels")
        self._paths, self.labels = [path for path, _ in samples], [label for _, label in samples]

    def __len__(self) -> int:
        return len(self._paths)

    def read(self, row: int) -> bytes:
        return read_file(self._paths[row])

    def open(self, rows: list[int], opener: Opener) -> Iterator[RaggedImageBatch]:
        if open is not io.open:  # a program that has replaced it expects its own to be called
            return super().open(rows, opener)
        return opener.files([self._paths[row] for row in rows])

    def origin(self) -> str:
        return os.path.abspath(str(self._root))

    def identity(self, row: int) -> tuple[str, str]:
        return file_identity(self._paths[row])

    def versions(self, rows: list[int]) -> Integers | None:
        return hash_versions([self._paths[row] for row in rows])

    def name(self, row: int) -> str:
        return str(self._paths[row])


class FileColumnImages(EncodedImages):
    """A `FileDataset`'s column of bytes."""

    def __init__(self, dataset: Any, number: int) -> None:
        self._dataset, self._number = dataset, number

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, row: int) -> bytes:
        table, value = self._dataset._rows, np.empty(1, object)
        table.gather(
            np.array([row]),
            [value if n == self._number else None for n in range(len(table.fields))],
        )
        data: bytes = value[0]
        return data

    def origin(self) -> str:
        return f"{self._dataset.files[0]} {self._number}"

    def identity(self, row: int) -> tuple[str, str]:
        return repr(self._dataset.locate(row)), hashlib.sha256(self.read(row)).hexdigest()

    def name(self, row: int) -> str:
        return "{}, row {}".format(*self._dataset.locate(row))


class ReplacementImages(ImageColumn):
    def __init__(self, values: Array) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def open(self, rows: list[int], opener: Opener) -> Iterator[RaggedImageBatch]:
        images = [np.asarray(self._values[row]) for row in rows]
        if any(it.shape[2:] != (3,) or it.dtype != np.uint8 or not it.size for it in images):
            raise Unrecognised("a replacement is not an RGB image")
        return opener.arrays(images)


def has_builtin_loader(dataset: Any) -> bool:
    module = sys.modules[FOLDER.rpartition(".")[0]]
    builtin = [f"{module.__name__}.{name}" for name in ("default_loader", "pil_loader")]
    is_builtin = {origin(attribute(dataset, "loader")), origin(module.pil_loader)} <= set(builtin)
    return is_builtin and sys.modules["torchvision"].get_image_backend() == "PIL"


def file_identity(path: Any) -> tuple[str, str]:
    """Return a file's path and version. ctime shows a change even if mtime was set back."""
    status = os.stat(path)
    is_tidy = type(path) is str and path[0] == "/" and "/." not in path and "//" not in path
    whole = path if is_tidy else os.fsdecode(os.path.abspath(path))  # which takes as long again
    return whole, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def decoding_settings() -> str:
    """Describe all that decides the pixels, apart from the file and the steps' parameters."""
    settings: list[Any] = [LAYOUT, _versions(), torch.get_default_dtype()]
    with contextlib.suppress(ImportError):
        from PIL import Image, ImageFile

        settings += Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    return str(settings)


@functools.cache
def _versions() -> str:
    from importlib import metadata

    def version(name: str) -> str:
        return next((found.version for found in metadata.distributions(name=name)), "")

    return " ".join(map(version, ("liveloader", "pillow", "simplejpeg", "torch", "torchvision")))
