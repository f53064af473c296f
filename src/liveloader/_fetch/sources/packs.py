"""A `PackedDataset` over stored tokens as a source."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..._datasets.documents import SampleDocuments
from ..._transforms.dense.stored import within
from ..._transforms.value_specs import ValueKind, ValueSpec
from ..._tree.identify import Unrecognised
from ..._types import Integers
from .base import Draws, Outs, Source


class PackSource(Source):
    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset._documents, SampleDocuments):
            raise Unrecognised(f"it reads its documents as samples: {dataset._documents.reason}")
        self._dataset, self.layout = dataset, dict.fromkeys(dataset._field_names)
        shape = (dataset._packing.length,)
        self.specs = [ValueSpec(ValueKind.TENSOR, shape, np.dtype(np.int64), torch.int64)] * 2

    def fill(self, rows: Integers, slots: Integers | None, outs: Outs, draws: Draws) -> None:
        if draws.inputs is not None:
            raise Unrecognised("the input of its transform is a whole sample")
        dataset = self._dataset
        epoch = dataset._epoch_to_read(draws.dataset_epochs)
        dataset._write(epoch, within(rows, dataset._packing.count), slots, *outs)

    def sample(self, row: int, values: Iterator[Any]) -> Any:
        return {key: next(values) for key in self.layout}
