"""The public options of negative sampling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from .._util.arrays import check_weights, numbers_of
from .._util.messages import name_key, whole_number

Field = int | str


@dataclass(frozen=True, eq=False)
class Negatives:
    """The options that make a loader yield `(batch, negatives)`, with `k` negatives per sample.

    They are drawn from all rows of `source`, whatever the worker or the batch, and mirror its
    samples with leaves of shape `[B, k, ...]`. An anchor's own row is never drawn. Under a
    `BlockShuffleSampler` with `by_rank=True`, or over files that are fetched on demand, they are
    drawn from the open blocks, unless `source` is another dataset.

    Args:
        k: The number of negatives for each anchor.
        source: A map-style dataset. By default the loader's, with its edits and exclusions.
        fields: The keys or positions to deliver. By default all.
        weights: A sampling weight for each row of `source`. They are copied.
        shared: True draws `k` for the whole batch, with leaves `[k, ...]`. Where one is not valid
            for a row, `info.negative_mask` is false.
        replacement: False makes an anchor's negatives distinct rows.
        differ: A field, or "label" for the label. Rows with the anchor's value are not drawn. A
            pair names the field of the dataset and that of `source`.
        unseen: The fields `(user, item)`. Items that occur with the anchor's user anywhere in the
            dataset are not drawn. A third names the item field of `source`.
        collate_fn: Collates the flat list of a batch's negatives. By default the loader's does if
            they are whole samples like the dataset's, and else torch's.
    """

    k: int
    _: KW_ONLY
    source: Any = field(default=None, repr=False)
    fields: Field | Sequence[Field] | None = None
    weights: Any = field(default=None, repr=False)
    shared: bool = False
    replacement: bool = True
    differ: Field | Sequence[Field] | None = None
    unseen: Sequence[Field] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None

    def __post_init__(self) -> None:
        vars(self)["k"] = whole_number("k", self.k)
        for name in ("shared", "replacement"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} should be True or False, but got {value!r}")
        if self.source is not None and not is_indexed(self.source):
            raise ValueError(
                "source should be a map-style dataset with a length, but got a "
                f"{type(self.source).__name__}"
            )
        if self.source is not None and not len(self.source):
            raise ValueError("source is empty, so no negative can be drawn from it")
        if self.collate_fn is not None and not callable(self.collate_fn):
            raise ValueError(f"collate_fn should be callable, but got {self.collate_fn!r}")
        _check_fields("fields", self.fields, range(1, 1 << 30), "keys or positions")
        _check_fields("differ", self.differ, range(1, 3), "a key or position, or a pair of them")
        _check_fields("unseen", self.unseen, range(2, 4), 'two fields, such as ("user", "item")')
        if self.weights is not None:
            numbers = numbers_of(self.weights)
            if numbers.dtype.kind not in "biuf":
                raise ValueError(
                    f"weights should hold a number for each row, but got {name_key(self.weights)}"
                )
            weights = vars(self)["weights"] = numbers.astype(np.float64)
            check_weights(weights, "weights")
            weights.flags.writeable = False


def is_indexed(dataset: Any) -> bool:
    sized = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return sized and not isinstance(dataset, IterableDataset | str)


def field_list(given: Any) -> list[Field]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _check_fields(name: str, given: Any, counts: range, wanted: str) -> None:
    fields = field_list(given)
    plain = all(isinstance(each, Field) and not isinstance(each, bool) for each in fields)
    if given is not None and not (plain and len(fields) in counts):
        raise ValueError(f"{name} should be {wanted}, but got {given!r}")
