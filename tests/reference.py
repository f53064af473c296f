"""What a loader must deliver, with no prefetch and nothing clever."""

from torch.utils.data import default_collate


class ReferenceLoader:
    def __init__(self, dataset, batch_size, *, drop_last=False, pad_last=False):
        self.dataset, self.batch_size = dataset, batch_size
        self.drop_last, self.pad_last = drop_last, pad_last

    def epoch(self, order):
        return ReferenceEpoch(self, list(order))


class ReferenceEpoch:
    def __init__(self, loader, order):
        self.loader, self.order = loader, order
        self.position = self.delivered = 0
        self.finished = False

    def _cuts(self):
        """The positions of each batch to come."""
        size = self.loader.batch_size
        rest = list(range(self.position, len(self.order)))
        cuts = [rest[start : start + size] for start in range(0, len(rest), size)]
        return [cut for cut in cuts if len(cut) == size or not self.loader.drop_last]

    def __len__(self):
        return self.delivered + len(self._cuts())

    def next(self):
        """The batch, its indices and its mask; or None at the end."""
        if self.finished or not self._cuts():
            self.finished = True
            return None
        cut = self._cuts()[0]
        self.position, self.delivered = cut[-1] + 1, self.delivered + 1
        indices = [self.order[position] for position in cut]
        padding = self.loader.batch_size - len(cut) if self.loader.pad_last else 0
        indices += indices[-1:] * padding
        batch = default_collate([self.loader.dataset[index] for index in indices])
        return batch, indices, [True] * len(cut) + [False] * padding
