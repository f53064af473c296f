"""Decoding columns of encoded images, for `FileDataset(images=...)`."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._formats.source import matching
from .fields import Field


@dataclass(frozen=True)
class DecodeImages:
    """A transform that decodes a sample's image columns as torchvision's `ImageFolder` would."""

    names: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, wanted: Sequence[str], fields: Sequence[Field]) -> DecodeImages:
        """Resolve the column names. A struct means its `bytes` field, as in Hugging Face."""
        binary = [field.name for field in fields if field.stored.kind in ("bytes", "member")]
        names = {".".join(name): name for name in binary}
        names |= {name[0]: name for name in binary if name[1:] == ("bytes",)}
        keys = [matching(name, names) for name in wanted]
        if None in keys:
            raise ValueError(
                f"images has {wanted[keys.index(None)]!r}, but the columns of bytes are "
                f"{list(names)}"
            )
        return cls(tuple(names[key] for key in dict.fromkeys(keys) if key))

    def __call__(self, sample: Any) -> Any:
        from PIL import Image

        for *outer, key in self.names:
            holder = sample
            for part in outer:
                holder = holder[part]
            if key in holder:
                with Image.open(io.BytesIO(holder[key])) as image:
                    holder[key] = image.convert("RGB")
        return sample
