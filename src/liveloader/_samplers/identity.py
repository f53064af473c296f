"""The public sampler of batches of P identities with K instances each."""

from __future__ import annotations

import copy
import itertools
import numbers
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch

from .._plan.batchers import EpochSpec
from .._plan.orders.base import Order, draw_seed
from .._plan.samplers import PlannedSampler
from .._tree.field_values import as_values, is_same
from .._tree.stored_fields import CAMERA, LABEL, Relabelling, stored_values
from .._types import NO_INDICES, Array, Integers
from .._util.messages import whole_number
from .._util.rng import on_main_thread
from .identity_batches import Identities, IdentityRules
from .identity_order import IdentityBatcher, IdentityOrder, LiveIdentities
from .positions import warn_if_ambiguous

_LISTED = 1 << 14
_OPTIONS = ("data_source", "labels", "cameras", "epoch_covers", "ignore_label", "num_batches")


class RandomIdentitySampler(PlannedSampler):
    """A sampler for batches of P identities with K instances each. Pass it as `sampler=`.

    P is `batch_size // num_instances`. No identity comes twice in a batch, and a group repeats a
    sample only if its identity has fewer than K. Workers have no part in any of this.

    Args:
        data_source: The dataset, or torchreid's list of `(path, person, camera)` records.
        batch_size: The batch size, which must equal the loader's.
        num_instances: K, the number of samples of each identity in a batch.
        labels: A hashable label for each sample, or the name or position of the field that holds
            it. By default they are found in records, `targets` or a `TensorDataset`. Where
            the dataset has records, a position counts in those, and not in its samples.
        cameras: Given like `labels`, or True for those of the records. Each group is then spread
            over as many cameras as it can be without adding a batch.
        epoch_covers: "samples" or "identities": which come at least once in an epoch. It has the
            fewest batches that can do that.
        ignore_label: Samples with this label, such as a clustering's outliers, are left out. A
            list or set names several.
        num_batches: Fixes the length of an epoch instead.
        generator: Gives each epoch's seed, in place of torch's global generator.
    """

    _checked: Mapping[str, int] = {}
    """The positions in `labels` and `cameras` that were compared with the samples."""

    def __init__(
        self,
        data_source: Any,
        batch_size: int,
        num_instances: int,
        *,
        labels: Any = None,
        cameras: Any = None,
        epoch_covers: Literal["samples", "identities"] = "samples",
        ignore_label: Hashable | list[Any] | set[Any] = -1,
        num_batches: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        if epoch_covers not in ("samples", "identities"):
            raise ValueError(
                f'epoch_covers should be "samples" or "identities", but got {epoch_covers!r}'
            )
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(f"generator should be a torch.Generator or None, but got {generator!r}")
        self.data_source = data_source
        self.batch_size = whole_number("batch_size", batch_size)
        self.num_instances = whole_number("num_instances", num_instances)
        self.labels, self.cameras = labels, cameras
        self.epoch_covers, self.ignore_label = epoch_covers, ignore_label
        self.num_batches = None if num_batches is None else whole_number("num_batches", num_batches)
        self.generator = generator
        self._latest: tuple[tuple[Any, ...], tuple[Array | None, ...], Identities] | None = None
        self._original: tuple[RandomIdentitySampler, dict[str, Any]] | None = None
        """The user's sampler, if this is a resized copy, and the options last copied from it."""
        self._labels = self._read_labels()
        self._sorted_identities(self._labels, NO_INDICES).check(self.batch_size)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self._pieces())

    def _pieces(self) -> Iterator[list[int]]:
        identities = self._sorted_identities(self._read_labels(), NO_INDICES)
        identities.check(self.batch_size)
        indices = identities.arrange(self.batch_size, NO_INDICES, 0, draw_seed(self.generator))
        for start in range(0, len(indices), _LISTED):
            yield indices[start : start + _LISTED].tolist()

    def __len__(self) -> int:
        identities = self._sorted_identities(self._labels, NO_INDICES)
        return self.batch_size * identities.batches(self.batch_size, NO_INDICES, 0)

    @property
    def _label_field(self) -> int | str | None:
        named = isinstance(self.labels, numbers.Integral | str)
        return np.asarray(self.labels).item() if named else None

    @property
    def _ignored(self) -> tuple[Any, ...]:
        if isinstance(self.ignore_label, list | set):
            return tuple(self.ignore_label)
        return () if self.ignore_label is None else (self.ignore_label,)

    def _option_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}

    def _read_labels(self) -> Array:
        if self._original is not None:
            original, taken = self._original
            self._original = original, (options := original._option_values())
            vars(self).update((k, value) for k, value in options.items() if value is not taken[k])
        labels = self._read("labels", LABEL if self.labels is None else self.labels)
        self._cameras = None
        if self.cameras is not None and self.cameras is not False:
            self._cameras = self._read("cameras", CAMERA if self.cameras is True else self.cameras)
        if not is_same(labels, vars(self).get("_labels")):
            self._labels = labels
        return self._labels

    def _read(self, name: str, given: Any) -> Array:
        source = self.data_source
        if not hasattr(source, "__len__"):
            raise TypeError(f"data_source needs a length, which a {type(source).__name__} lacks")
        if hasattr(given, "__len__") and not isinstance(given, str):
            if isinstance(given, dict | set) or len(given) != len(source):
                raise ValueError(
                    f"{name} should be a sequence with an entry for each of the {len(source)} "
                    f"samples, but got a {type(given).__name__} of {len(given)}"
                )
            return as_values(given)
        if not len(source):
            raise ValueError("data_source is empty, so it has no identities")
        if isinstance(given, numbers.Integral):
            given = int(given)
        elif not isinstance(given, str) and given not in (LABEL, CAMERA):
            raise TypeError(
                f"{name} should be a sequence, or the name or position of a field, but got a "
                f"{type(given).__name__}"
            )
        relabelling = Relabelling(exact=False, unchanged=self._ignored)
        if (values := stored_values(source, given, relabelling)) is None:
            what = name if given in (LABEL, CAMERA) else f"field {given!r}"
            found = name == "labels" and stored_values(source, LABEL, relabelling) is not None
            raise ValueError(
                f"The {what} of a {type(source).__name__} cannot be found without reading its "
                f"samples{', or is not there' * (what != name)}. "
                f"Pass {name}=, with an entry for each sample."
                + " Or leave it out, since the dataset's own labels can be found."
                * found
            )
        # On another thread, reading a sample would use up training's random numbers.
        if isinstance(given, int) and self._checked.get(name) != given and on_main_thread():
            self._checked = {**self._checked, name: given}
            wanted = self._are_wanted(values) if name == "labels" else np.ones(len(values), bool)
            warn_if_ambiguous(source, name, given, values, wanted)
        return values

    def _sorted_identities(self, labels: Array, excluded: Integers) -> Identities:
        rules = IdentityRules(self.num_instances, self.epoch_covers == "samples", self.num_batches)
        options, arrays = (rules, self._ignored), (labels, self._cameras, excluded)
        latest = self._latest
        if latest and latest[0] == options and all(map(is_same, latest[1], arrays)):
            identities = latest[2]
        else:
            wanted = self._are_wanted(labels)
            wanted[excluded[excluded < len(labels)]] = False
            identities = Identities(rules, np.flatnonzero(wanted), labels, self._cameras)
        self._latest = options, arrays, identities
        return identities

    def _are_wanted(self, labels: Array) -> Array:
        wanted = np.ones(len(labels), dtype=bool)
        for label in self._ignored:
            wanted &= labels != as_values([label])
        return wanted

    def _batcher(self, spec: EpochSpec) -> IdentityBatcher | None:
        return None if spec.settings.batch_sampler is None else IdentityBatcher(self, spec)

    def _guessed_batcher(
        self, spec: EpochSpec, running: Order, stop: int
    ) -> IdentityBatcher | None:
        if not isinstance(running, IdentityOrder):
            return None
        return IdentityBatcher(self, spec, running.identities)  # reading labels may run user code

    def _check_fit(self, dataset: Any, outermost: Any, batch_size: int | None) -> None:
        name, wrapper = type(self).__name__, type(outermost).__name__
        if wrapper == "DistributedSamplerWrapper" and outermost.num_replicas > 1:
            raise ValueError(
                "A DistributedSamplerWrapper shards single indices, which would tear the identity "
                "batches apart. Make the loader with distributed=True in its place."
            )
        if outermost is self and batch_size not in (None, self.batch_size):
            raise ValueError(
                f"The loader has batch_size={batch_size}, but its {name} arranges batches of "
                f"{self.batch_size}. Give the loader batch_size={self.batch_size}."
            )
        length = len(self.data_source)
        if outermost is self and hasattr(dataset, "__len__") and length != len(dataset):
            raise ValueError(
                f"The {name} was made for {length} samples, but the loader's dataset has "
                f"{len(dataset)}. Give both the same dataset."
            )

    def _resized(self, batch_size: int, spec: EpochSpec | None = None) -> RandomIdentitySampler:
        assert self._latest is not None
        live = spec and LiveIdentities(self, spec).current(spec.settings.edits)
        (live or self._latest[2]).check(batch_size)
        resized = copy.copy(self)
        resized.batch_size = batch_size
        resized._original = self._original or (self, self._option_values())
        return resized
