"""What a loader must deliver, with no prefetch and nothing clever. Samples are (value, label)."""

import torch
from torch.utils.data import default_collate


class ReferenceLoader:
    collate = staticmethod(default_collate)

    def __init__(self, read, transform, batch_size, *, drop_last=False, pad_last=False):
        self.read, self.transform, self.batch_size = read, transform, batch_size
        self.drop_last, self.pad_last = drop_last, pad_last
        self.edits = {"inputs": {}, "outputs": {}, "labels": {}, "excluded": {}}

    def sample(self, index):
        value, label = self.read(index)
        value = self.transform(self.edits["inputs"].get(index, value))
        value = self.edits["outputs"].get(index, value)
        return value, torch.as_tensor(self.edits["labels"].get(index, label))

    def put(self, kind, indices, values):
        self.edits[kind].update(zip(indices, values, strict=True))
        if kind == "inputs":
            self.revert(indices, ["outputs"])

    def revert(self, indices, kinds):
        for kind in kinds:
            self.edits[kind] = {i: v for i, v in self.edits[kind].items() if i not in indices}

    def epoch(self, order):
        return ReferenceEpoch(self, list(order))


class ReferenceEpoch:
    def __init__(self, loader, order):
        self.loader, self.order = loader, order
        self.position = self.delivered = 0
        self.finished = False
        self.starts = ()
        """The position before each batch that can be put back."""

    def put_back(self, count):
        self.position, self.starts = self.starts[-count], self.starts[:-count]
        self.delivered -= count

    def set_sampler(self, order):
        self.order, self.starts = self.order[: self.position] + list(order), ()

    def cuts(self):
        """The positions of each batch to come."""
        size, excluded = self.loader.batch_size, self.loader.edits["excluded"]
        rest = [p for p in range(self.position, len(self.order)) if self.order[p] not in excluded]
        cuts = [rest[start : start + size] for start in range(0, len(rest), size)]
        return [cut for cut in cuts if len(cut) == size or not self.loader.drop_last]

    def __len__(self):
        return self.delivered + len(self.cuts())

    def next(self):
        """The batch, its indices and its mask; or None at the end."""
        if self.finished or not self.cuts():
            self.finished = True
            return None
        cut = self.cuts()[0]
        self.starts += (self.position,)
        self.position, self.delivered = cut[-1] + 1, self.delivered + 1
        indices = [self.order[position] for position in cut]
        padding = self.loader.batch_size - len(cut) if self.loader.pad_last else 0
        indices += indices[-1:] * padding
        batch = self.loader.collate([self.loader.sample(index) for index in indices])
        return batch, indices, [True] * len(cut) + [False] * padding


def padded_by_hand(rows, value=0, multiple_of=1, left=False, least=0):
    """Tensors as one, padded with torch's own functions."""
    width = -(-max(least, *map(len, rows)) // multiple_of) * multiple_of
    fills = [row.new_full((width - len(row), *row.shape[1:]), value) for row in rows]
    pairs = zip(fills, rows, strict=True) if left else zip(rows, fills, strict=True)
    return torch.stack([torch.cat(pair) for pair in pairs])
