"""The dataset that packs documents into rows of one length."""

from __future__ import annotations

import functools
import numbers
import operator
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .._tree.epochs import EpochDataset
from .._tree.sequences import TOKENS
from .._tree.slices import ADDRESS, CODE, LENGTH, code_of, copy_slices, empty_table
from .._types import Array, Integers
from .._util.messages import whole_number
from .._util.rng import mix
from .documents import documents_of
from .packing import BestFit, JoinAndCut, Packs
from .transformed import check_indexed, check_one_split

POSITIONS = "position_ids"


class PackedDataset(EpochDataset):
    """Documents of token ids, packed into rows of `length` tokens, anew in each epoch.

    A sample is a dict of two int64 tensors: the tokens, under the name of `field` or else as
    "input_ids", and "position_ids". Those count from 0 in each document or part of one, and are 0
    in padding. Each epoch has every token once, and the same number of packs.

    The packs follow the epoch of liveloader's `DataLoader`. Under any other loader, call
    `set_epoch` before each epoch.

    Args:
        dataset: The documents. Empty ones are skipped. The lengths in a `FileDataset` or a Hugging
            Face dataset are looked up; any other dataset is read once to find them.
        length: The number of tokens in a pack.
        field: The key or position of a sample's tokens. By default it is "input_ids", or the only
            sequence in a sample, or the sample itself.
        eos: A token to append to each document.
        split: True joins the documents and cuts wherever a pack is full. False keeps each whole,
            and fills the packs by best fit.
        pad: The token that fills the room left in a pack.
        seed: With the epoch, it decides the packs. Give all ranks the same.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        length: int,
        *,
        field: Any = None,
        eos: int | None = None,
        split: bool = True,
        pad: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_indexed(dataset, "PackedDataset", "Write a stream to files for a FileDataset.")
        check_one_split(dataset, "PackedDataset")
        if not isinstance(split, bool | np.bool_):
            raise ValueError(
                f"split says whether to cut documents, and should be True or False, but got "
                f"split={split!r}"
            )
        if isinstance(field, list | set):
            raise TypeError(
                f"field should name one field, but got field={field!r}. Make a PackedDataset of "
                "each, and join those in a StackDataset."
            )
        length = whole_number("length", length)
        self._eos = None if eos is None else _integer("eos", eos)
        self._pad, self._seed = _integer("pad", pad), _integer("seed", seed)
        self.dataset, self._documents = dataset, documents_of(dataset, field)
        name = self._documents.name
        name = name[-1] if isinstance(name, tuple) else name
        if name == POSITIONS:
            raise ValueError(
                f"{POSITIONS!r} is made by PackedDataset. Name the tokens with field=."
            )
        self._field_names = name if isinstance(name, str) else TOKENS, POSITIONS
        self._packing = (JoinAndCut if split else BestFit)(self._sizes(length, split), length)
        self._counting = np.arange(length, dtype=np.int64)
        self._recent: tuple[tuple[int, Packs], ...] = ()

    def _sizes(self, length: int, split: bool) -> Array:
        """Return the tokens that each document takes up in packs."""
        lengths, extra = self._documents.lengths(), self._eos is not None
        if len(lengths) > 2**32:
            raise ValueError(
                f"A PackedDataset takes at most 2**32 documents, but got {len(lengths):,}. Pack "
                "them in parts, and put those into a ConcatDataset."
            )
        longest = int(lengths.max(initial=0))
        if not split and longest and longest + extra > length:
            too_long = np.flatnonzero(lengths > length - extra)
            others = f", as do {len(too_long) - 1:,} more" * (len(too_long) > 1)
            first = too_long[0]
            raise ValueError(
                f"Document {first} has {lengths[first]} tokens{' and eos' * extra}, and "
                f"so exceeds length={length}{others}. Pass split=True or a length of at least "
                f"{longest + extra}, or shorten or drop such documents."
            )
        sizes: Array = lengths.astype(np.int32 if longest + extra < 2**31 else np.int64)
        if extra:
            sizes += sizes > 0
        return sizes

    def __len__(self) -> int:
        return self._packing.count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        try:
            number, count = operator.index(index), self._packing.count
        except TypeError:
            raise TypeError(f"A PackedDataset's index is an integer, but got {index!r}") from None
        if not -count <= number < count:
            raise IndexError(f"Index {number} is out of range for a PackedDataset of {count} packs")
        outs = [np.empty((1, self._packing.length), np.int64) for _ in self._field_names]
        self._write(self._epoch_to_read(), np.array([number % count], np.int64), None, *outs)
        return {
            key: torch.from_numpy(out[0]) for key, out in zip(self._field_names, outs, strict=True)
        }

    def __repr__(self) -> str:
        sizes, length = self._packing.sizes, self._packing.length
        fill = int(sizes.sum(dtype=np.int64)) / max(1, self._packing.count * length)
        return (
            f"<{type(self).__name__} of {np.count_nonzero(sizes):,} documents in "
            f"{self._packing.count:,} packs of {length:,} tokens, {fill:.2%} full>"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recent": ()}

    def _settings(self) -> str:
        split = isinstance(self._packing, JoinAndCut)
        return (
            f"length={self._packing.length}, eos={self._eos}, split={split}, seed={self._seed} and "
            f"documents whose lengths have the checksum {self._sizes_checksum:08x}"
        )

    @functools.cached_property
    def _sizes_checksum(self) -> int:
        return zlib.crc32(self._packing.sizes.data)

    def _prepare_epoch(self) -> None:
        self._packs(self.epoch)

    def _packs(self, epoch: int) -> Packs:
        """Return an epoch's packs. Two are kept, since two loaders may share the dataset."""
        for known, packs in self._recent:
            if known == epoch:
                return packs
        self._recent = self._recent[:1]
        packs = self._packing.arrange(mix(self._seed, epoch))
        self._recent = (epoch, packs), *self._recent[:1]
        return packs

    def _write(
        self,
        epoch: int,
        packs: Integers,
        slots: Integers | None,
        tokens: Array | None,
        positions: Array | None,
    ) -> None:
        """Write packs to `slots`, or to all rows, of those contiguous arrays that are given."""
        documents, starts, counts, rows, columns = self._packing.contents(self._packs(epoch), packs)
        length, written = self._packing.length, slice(None) if slots is None else slots
        places = (rows if slots is None else slots[rows]) * length + columns
        is_padded = counts.sum() < len(packs) * length
        if positions is not None:
            if is_padded:
                positions[written] = 0
            table = empty_table(len(counts))
            table[:, ADDRESS], table[:, CODE] = self._counting.ctypes.data, code_of(positions.dtype)
            table[:, LENGTH] = counts
            copy_slices(table, places, positions)
        if tokens is not None:
            if is_padded:
                tokens[written] = self._pad
            if self._eos is not None:
                is_last = starts + counts == self._packing.sizes[documents]
                counts = counts - is_last
                tokens.reshape(-1)[(places + counts)[is_last]] = self._eos
            self._documents.gather(documents, starts, counts, places, tokens)


def _integer(name: str, value: Any) -> int:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not -(2**63) <= int(value) < 2 ** (64 if name == "seed" else 63):
        raise ValueError(f"{name} should be an integer of 64 bits, but got {name}={value!r}")
    return int(value)
