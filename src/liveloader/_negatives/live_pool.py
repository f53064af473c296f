"""The binding of `Negatives` to a loader's dataset, with a pool that follows the edits."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from .._edits.changes import Derived
from .._edits.edited_fields import EditedField, FieldReader
from .._edits.probe import SampleProbe
from .._edits.store import Edits
from .._tree.block_stores import stores_in
from .._tree.field_values import factorize, is_same, joined
from .._tree.nodes import Concat, Map, Select
from .._tree.resolve import FILES, resolve_as_written
from .._types import NO_INDICES, Array
from .._util.rng import preserve_rng
from .block_fields import BlockLabels, EditedLabels, FieldsByBlock, WholeFields
from .block_pools import LiveBlockPools
from .fetcher import NegativeSpec
from .layout import Fields
from .options import Negatives, field_list
from .pool import NegativePool, PoolBuilder


class LivePool(Derived[NegativePool]):
    """The pool of negatives under the current edits, which is the same object until it changes."""

    def __init__(self, options: Negatives, dataset: Any) -> None:
        self.options, self._dataset = options, dataset
        self._source = dataset if options.source is None else options.source
        self.is_own = self._source is dataset
        self._readers = FieldReader(dataset), FieldReader(self._source)
        self._is_on_demand = bool(stores_in(dataset) or stores_in(self._source))
        self._edited: list[EditedField | None] | None = None
        self._of_source: list[Array | None] = []
        self._lengths = 0, 0
        """Those of the dataset and the source, when their fields were last read."""
        self.read_for: tuple[Any] | None = None
        """The `label_field` under which the fields were last read, once they have been."""
        self._builder = PoolBuilder(options, None, is_own=self.is_own)
        self.by_block = LiveBlockPools(options, self._fields_by_block)
        self._block_labels: BlockLabels | None = None
        self._whole = WholeFields(Fields())

    def refresh(self, label: Any, with_info: bool) -> None:
        """Read the fields that the rules need from the dataset and the source as they are now."""
        options, length = self.options, len(self._source)
        if options.weights is not None and len(options.weights) != length:
            raise ValueError(
                f"Negatives got {len(options.weights)} weights for a source of {length} rows"
            )
        differ, unseen = field_list(options.differ), field_list(options.unseen)
        if options.shared and (differ or unseen) and not with_info:
            warnings.warn(
                "Shared negatives follow differ and unseen only through info.negative_mask. "
                "Pass with_info=True to get it.",
                stacklevel=2,
            )
        if self.is_own:
            for names in (differ, unseen[1:]):
                if len(set(names)) > 1:
                    raise ValueError(f"{names[1]!r} names a field of source=, but there is none")
        lengths = len(self._dataset), length
        if self._is_on_demand and (self.read_for, self._lengths) == ((label,), lengths):
            return  # each scan would fetch every block, and files change only with a refresh
        if self._is_on_demand and self.is_own and differ and not unseen:
            read = functools.partial(_labels_of, name=differ[0], label=label)
            self._edited, self._block_labels = None, BlockLabels(self._dataset, read)
        else:
            self._read(label)
        self._lengths, self._latest, self.read_for = lengths, None, (label,)
        self.by_block.outdate()

    def _read(self, label: Any) -> None:
        differ, unseen = field_list(self.options.differ), field_list(self.options.unseen)
        labels = users = items = source_labels = source_items = None
        if (differ or unseen) and len(self._dataset):
            own = SampleProbe(self._dataset, 0)
            fields = [_field(own, name, label, "the dataset") for name in differ[:1] + unseen[:2]]
            found = self._readers[0].read(own, fields, own.label_field(label))
            edited = [EditedField(own, *each) for each in zip(fields, found, strict=True)]
            if differ:
                labels, source_labels = edited[0], self._source_values(differ, found[0], own)
            if unseen:
                users, items = edited[-2:]
                source_items = self._source_values(unseen[1:], found[-1], own)
        self._of_source, self._edited = [source_labels, source_items], [labels, users, items]

    def _source_values(self, names: list[Any], own_values: Array, own: SampleProbe) -> Array | None:
        """Return the source's values of the field `names[-1]`, or None if it is the dataset."""
        if self.is_own:
            return None
        if not len(self._source):
            return own_values[:0]
        probe = SampleProbe(self._source, 0)
        sample, name, is_guess = probe.sample(False), names[-1], len(names) == 1
        if not isinstance(sample, Mapping | tuple | list):
            raise ValueError(
                f"differ and unseen need samples of source= that have fields, but they are of type "
                f"{type(sample).__name__}. For a tensor of ids, pass TensorDataset(ids)."
            )
        if is_guess and len(sample) == 1 and not isinstance(sample, Mapping):
            name = 0
        field = _field(probe, name, None, "source=")
        (values,) = self._readers[1].read(probe, [field], probe.label_field(None))
        codes, count = factorize(joined([own_values, values]))
        is_anchors, is_source = np.zeros((2, count), dtype=bool)
        is_anchors[codes[: len(own_values)]] = is_source[codes[len(own_values) :]] = True
        # A position means the same in both only if their samples are laid out alike.
        doubtful = isinstance(names[0], int) and len(sample) > 1
        unlike = len(sample) != len(own.sample(False))
        if is_guess and doubtful and (unlike or 2 * is_source[is_anchors].sum() < is_anchors.sum()):
            raise ValueError(
                f"Field {field} of source= does not look like field {names[0]} of the dataset. "
                "Name the source's field last, as in unseen=(0, 1, 0) or differ=(1, 0)."
            )
        if len(own_values) and not (is_source & is_anchors).any():
            warnings.warn(
                f"No value of field {field!r} of source=, such as {values.item(0)!r}, is among "
                f"the dataset's, such as {own_values.item(0)!r}. So differ or unseen rules "
                "nothing out. Check that both hold the same kind of value.",
                stacklevel=2,
            )
        return values

    def _fields(self, edits: Edits) -> Fields:
        if self._edited is None and self.read_for is not None:  # the sampler keeps to no blocks
            with preserve_rng():
                self._read(*self.read_for)
        own = [None if field is None else field.values(edits) for field in self._edited or ()]
        return Fields(*own, *self._of_source)

    def _fields_by_block(self, edits: Edits) -> FieldsByBlock:
        if self._block_labels is not None:
            return EditedLabels(self._block_labels, edits)
        if not all(map(is_same, fields := self._fields(edits), self._whole.fields)):
            self._whole = WholeFields(fields)
        self._whole.fields = fields  # the same arrays are quick to compare
        return self._whole

    def _compute(self, edits: Edits) -> NegativePool:
        excluded = edits.excluded() if self.is_own else NO_INDICES
        return self._builder.pool(self._lengths[1], self._fields(edits), excluded)


def _labels_of(rows: Any, name: Any, label: Any) -> EditedField:
    """Read the field that `differ` names from a part of the dataset."""
    probe = SampleProbe(rows, 0)
    field = _field(probe, name, label, "the dataset")
    (stored,) = FieldReader(rows).read(probe, [field], probe.label_field(label))
    return EditedField(probe, field, stored)


def negative_spec(
    options: Negatives | None, dataset: Any, batch_collate: Any, label: Any
) -> NegativeSpec | None:
    """Return how to read and collate the negatives of a dataset's batches."""
    if options is None:
        return None
    source = dataset if options.source is None else options.source
    probe = _probe_for_names(source)
    label = label if source is dataset else None
    fields = [_field(probe, name, label, "the source") for name in field_list(options.fields)]
    collate_fn = options.collate_fn or default_collate
    if options.collate_fn is None and not fields and batch_collate is not default_collate:
        own = _probe_for_names(dataset)
        if source is dataset or own.field_names() == probe.field_names():
            collate_fn = batch_collate
    rules = {
        "is another than its own": source is dataset and not options.shared,
        "is not excluded": source is dataset,
        "has a positive weight": options.weights is not None,
        f"differs in {options.differ!r}": options.differ is not None and not options.shared,
        "holds an item that its user has not seen": options.unseen and not options.shared,
    }
    rule = " and ".join(text for text, applies in rules.items() if applies) or "exists"
    return NegativeSpec(source, fields or None, collate_fn, options.shared, rule)


def _probe_for_names(dataset: Any) -> SampleProbe:
    """Return a probe of the samples' fields, which fetches no block if the files' columns tell."""
    node = resolve_as_written(dataset)
    while isinstance(node, Select | Concat) or (isinstance(node, Map) and not node.transforms()):
        node = next(node.children())
    is_on_demand = node.owner == FILES and node.dataset._on_demand is not None
    return SampleProbe([node.dataset._on_demand.layout.tree] if is_on_demand else dataset, 0)


def _field(probe: SampleProbe, name: Any, label_field: Any, holder: str) -> Any:
    """Return the position or key that `name` stands for."""
    field = probe.find_field(name)
    if field is None and name == "label":
        field = probe.label_field(label_field)
    if field is None:
        remedy = " Name its position, or pass label_field= to the loader." * (name == "label")
        raise ValueError(
            f"Negatives names the field {name!r}, but the samples of {holder} have the fields "
            f"{probe.field_names()}.{remedy}"
        )
    return field
