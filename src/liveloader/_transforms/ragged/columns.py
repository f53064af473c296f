"""The interface of a dataset's images that have to be opened."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from ..._types import CacheReader, Integers
from .batch import RaggedImageBatch
from .opening import Opener


class ImageColumn(ABC):
    """A column of RGB images, which are opened by row."""

    namespace: CacheReader | None = None
    """The part of the cache that holds the deterministic prefix of the images' pipeline."""
    number = 0
    """What tells it from the dataset's other columns, which may share its namespace."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def open(self, rows: list[int], opener: Opener) -> Iterator[RaggedImageBatch]:
        """Return the images of some rows, in their order, as one or more batches."""

    def identity(self, row: int) -> tuple[str, str]:
        """Return the name and the version of a row's image, for the cache."""
        raise NotImplementedError

    def versions(self, rows: list[int]) -> Integers | None:
        """Return for each row a hash of its identity, or 0, if that is quick for many at once."""
        return None

    def name(self, row: int) -> str:
        return "an image"

    def explained(self, row: int, error: Exception) -> Exception:
        """Return an error of the same kind that names the row's image."""
        if getattr(error, "filename", None):
            return error
        reason = str(error).partition(" <_io.BytesIO")[0]
        try:
            named = type(error)(f"{self.name(row)}: {reason}")
        except TypeError:
            named = ValueError(f"{self.name(row)}: {reason}")
        return named.with_traceback(error.__traceback__)
