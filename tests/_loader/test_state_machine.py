"""Any sequence of operations gives what the reference loader gives."""

import copy
import functools
import inspect
import re
import tempfile
import types
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from deferring import ImageFiles, counts
from guessing import finish_guesses
from helpers import TorchLoader, assert_same, flat, numbers, through_a_file
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from machines import as_test
from PIL import Image
from reference import ReferenceLoader, padded_by_hand
from torch.utils.data import StackDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from vision import scene

from liveloader import DataLoader, FileDataset, PadCollate, TransformedDataset, install, uninstall
from liveloader._files import grouping

sizes = st.integers(1, 9)
picks = st.lists(st.integers(0, 39), max_size=6)
REVERTED = {
    None: ["inputs", "outputs", "labels", "excluded"],
    "values": ["inputs", "outputs"],
    "labels": ["labels"],
    "exclusion": ["excluded"],
}


def collate(samples):
    return torch.utils.data.default_collate(samples)


TIERS = {
    "fused": {},
    "as written": {"fuse": False},
    "partly fused": {"collate_fn": collate},
    "padded": {"collate_fn": PadCollate(-1, multiple_of=2)},
    "deferred": {},
    "cached": {"cache": "20MB"},
}


def image(number):
    return torch.tensor([[[number, 255 - number]]], dtype=torch.uint8)


class LoaderMachine(RuleBasedStateMachine):
    kinds = (("as written", 0), ("partly fused", 0), ("fused", 0), ("fused", 1), ("fused", 2))
    loader = folder = None
    flip = transforms.RandomHorizontalFlip
    """Makes the transform, from odds of 0 or 1."""
    input = output = staticmethod(image)
    """They make the replacements for before and after the transform, from a number."""

    @initialize(
        data=st.data(),
        count=st.integers(1, 40),
        size=sizes,
        order=st.sampled_from(["sequential", "shuffled", "seeded", "foreign"]),
        drop_last=st.booleans(),
        pad_last=st.booleans(),
    )
    def make(self, data, count, size, order, drop_last, pad_last):
        self.tier, workers = data.draw(st.sampled_from(self.kinds))
        self.count, self.order = count, order
        self.dataset, read, transform = self.make_dataset()
        self.sampling = {"shuffle": order != "sequential"}
        if order == "foreign":
            self.sampling = {"sampler": data.draw(st.lists(st.integers(0, count - 1), max_size=40))}
        ends = {"drop_last": drop_last, "pad_last": pad_last}
        self.options = {
            "num_workers": workers,
            "prefetch_factor": data.draw(st.integers(1, 3)) if workers else None,
            "with_info": True,
            "seed": 7 if order == "seeded" else None,
            **TIERS[self.tier],
            **self.sampling,
            **ends,
        }
        self.loader = self.make_loader(size)
        self.reference = ReferenceLoader(read, transform, size, **ends)
        self.live, self.epochs, self.saved = [], 0, None
        self.infos = {}  # of each epoch's batches, which the reference's `starts` belong to
        self.overtaken = []  # by the end of a later epoch, and not used since
        self.begin()
        self.check_tier()

    def make_loader(self, size):
        return DataLoader(self.dataset, size, **self.options)

    def make_dataset(self):
        """The dataset, and the reference's functions that read and transform its samples."""
        indices = torch.arange(self.count)
        stored = TensorDataset(torch.stack([image(i) for i in indices]), indices)
        dataset = TransformedDataset(stored, self.flip(1))
        return dataset, stored.__getitem__, lambda value: dataset.transform(value)

    def check_tier(self):
        assert self.loader.report().path == self.tier

    @rule()
    def read_the_report(self):
        """It disturbs no epoch, and its shares make up the whole."""
        for line in re.findall("Time in .*", self.loader.report()):
            assert 90 <= sum(map(int, re.findall(r"(\d+)%", line))) <= 105

    def next_order(self):
        if self.order == "seeded":  # its quality has tests of its own
            plain = DataLoader(numbers(self.count), 64, shuffle=True, seed=7)
            plain.set_epoch(self.epochs)
            return flat(plain)
        torch.manual_seed(self.epochs)
        return flat(TorchLoader(numbers(self.count), 64, **self.sampling))

    @precondition(lambda self: len(self.live) < 3)
    @rule()
    def iterate(self):
        self.begin()

    def begin(self, expected=None):
        expected = self.reference.epoch(self.next_order()) if expected is None else expected
        torch.manual_seed(self.epochs)
        iterator = iter(self.loader)
        # Without workers, the shuffle seed is drawn by the first next().
        self.live.append((iterator, expected, self.epochs, torch.get_rng_state()))
        self.epochs += 1

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 2), steps=st.integers(1, 4))
    def advance(self, which, steps):
        iterator, expected, epoch, random_state = self.live[which % len(self.live)]
        for _ in range(steps):
            torch.set_rng_state(random_state)
            ends = not expected.finished and not expected.cuts()
            got, wanted = next(iterator, None), expected.next()
            if ends:
                self.overtaken += [e for _, e, number, _ in self.live if number < epoch]
            if wanted is None:
                assert got is None
                continue
            self.overtaken = [e for e in self.overtaken if e is not expected]
            batch, info = got
            assert_same((batch, info.indices.tolist(), info.mask.tolist()), wanted)
            assert (info.epoch, info.position) == (epoch, expected.position)
            self.infos.setdefault(expected, []).append(info)

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 2), count=st.integers(1, 3))
    def put_back(self, which, count):
        expected = self.live[which % len(self.live)][1]
        if len(infos := self.infos.get(expected, [])) < count:
            return
        if expected.finished or len(expected.starts) < count:
            with pytest.raises(ValueError, match=r"not running|has been replaced"):
                self.loader.put_back(infos[-count])
            return
        self.loader.put_back(infos[-count])
        expected.put_back(count)
        with pytest.raises(ValueError, match="put back already"):
            self.loader.put_back(infos[-1])
        del infos[-count:]

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 2), size=sizes)
    def try_a_batch(self, which, size):
        self.advance(which, 1)
        if not (expected := self.live[which % len(self.live)][1]).finished:
            self.loader.put_back()
            expected.put_back(1)
            self.infos[expected].pop()
            self.resize(size)

    @rule(picked=st.lists(st.integers(0, 39), max_size=20), size=st.none() | sizes)
    def set_sampler(self, picked, size):
        order = [index % self.count for index in picked]
        self.loader.set_sampler(order, batch_size=size)
        self.reference.batch_size = size or self.reference.batch_size
        self.order, self.sampling, self.saved = "foreign", {"sampler": order}, None
        self.options |= {"shuffle": None, **self.sampling}
        for _, expected, *_ in self.live:
            if not expected.finished:
                expected.set_sampler(order)

    @rule(size=sizes)
    def resize(self, size):
        self.loader.batch_size = self.reference.batch_size = size

    @rule(pad_last=st.booleans(), on_error=st.sampled_from(["raise", "skip", "substitute"]))
    def assign(self, pad_last, on_error):
        self.loader.pad_last = self.reference.pad_last = self.options["pad_last"] = pad_last
        self.loader.on_error = on_error

    @rule(picked=picks, kind=st.sampled_from(REVERTED[None]), base=st.integers(50, 240))
    def edit(self, picked, kind, base):
        indices = [index % self.count for index in picked]
        values = list(range(base, base + len(indices)))
        if kind == "excluded":
            self.loader.exclude(indices)
        elif kind == "labels":
            self.loader.relabel(indices, values)
        else:
            values = list(map(self.input if kind == "inputs" else self.output, values))
            self.loader.replace(indices, values, field=0, before_transform=kind == "inputs")
        self.reference.put(kind, indices, values)

    @rule(picked=picks, what=st.sampled_from(list(REVERTED)), everything=st.booleans())
    def revert(self, picked, what, everything):
        indices = range(self.count) if everything else [index % self.count for index in picked]
        self.loader.revert(indices, what)
        self.reference.revert(indices, REVERTED[what])

    @rule(odds=st.sampled_from([0, 1]))
    def refresh(self, odds):
        self.dataset.transform = self.flip(odds)
        self.loader.refresh()

    @rule(picked=picks)
    def fetch(self, picked):
        indices = [index % self.count for index in picked]
        assert_same(self.fetched(indices), [self.reference.sample(i) for i in indices])

    def fetched(self, indices):
        return self.loader.fetch(indices)

    @precondition(lambda self: len(self.live) == 1 and self.live[0][1].position)
    @rule()
    def save(self):
        _, expected, epoch, _ = self.live[0]
        over = expected.finished or not expected.cuts()
        # Over a foreign sampler, exclusions hide the end until it is reached.
        if self.epochs == epoch + 1 and not (over and self.order == "foreign"):
            state = through_a_file(self.loader.state_dict())
            place = None if over else copy.copy(expected)
            self.saved = state, place, epoch + over, copy.deepcopy(self.reference.edits)

    @precondition(lambda self: self.saved)
    @rule(anew=st.booleans())
    def load(self, anew):
        state, place, self.epochs, edits = self.saved
        self.live, self.reference.edits = [], copy.deepcopy(edits)
        if anew:
            self.loader = self.make_loader(self.reference.batch_size)
        self.loader.load_state_dict(state)
        if place is not None and not place.cuts():  # the batch size is another now
            self.epochs += 1
            place = None
        self.begin(copy.copy(place))

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 2))
    def drop(self, which):
        del self.live[which % len(self.live)]

    @invariant()
    def length_agrees(self):
        running = [e for _, e, *_ in self.live if not (e.finished or e in self.overtaken)]
        current = running[-1] if running else self.reference.epoch(self.next_order())
        if self.order == "foreign" and self.reference.edits["excluded"]:
            assert len(self.loader) >= len(current)
        else:
            assert len(self.loader) == len(current)

    def teardown(self):
        if self.loader is not None:
            self.loader.close()
        if self.folder is not None:
            self.folder.cleanup()


class ProcessMachine(LoaderMachine):
    kinds = (("as written", 1), ("as written", 2), ("partly fused", 2))


class InstalledMachine(LoaderMachine):
    """A subclass of torch's loader, which gets its options from `install`."""

    class Subclass(TorchLoader):
        def __len__(self):
            return super().__len__()

    def make_loader(self, size):
        torchs = inspect.signature(TorchLoader).parameters
        given = {name: value for name, value in self.options.items() if name in torchs}
        install(**{name: value for name, value in self.options.items() if name not in torchs})
        try:
            return self.Subclass(self.dataset, size, **given)
        finally:
            uninstall()

    def assign(self):
        """This is no rule here, since a subclass's attributes are not options."""


class OpenedFilesMachine(LoaderMachine):
    """A hand-written dataset that opens files. The reference reads them with plain Pillow."""

    kinds = (("cached", 0), ("deferred", 0), ("as written", 0))

    def flip(self, odds):
        moves = [transforms.Resize(12), transforms.CenterCrop(10), LoaderMachine.flip(odds)]
        return transforms.Compose([*moves, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])

    def input(self, number, version=0):
        pixels = scene(16 + number % 5, 24 - number % 7, number + version)
        return Image.fromarray(pixels).convert("RGB" if number % 4 else "L")

    def output(self, number):
        return torch.full((3, 10, 10), float(number))

    def make_dataset(self):
        self.folder = tempfile.TemporaryDirectory()
        files = ImageFiles(self.folder.name, torch.arange(self.count), self.flip(1))
        for index in range(self.count):
            files.write(index, self.input(index), "JPEG" if index % 3 else "PNG")
        return files, lambda index: (files.open(index), index), files.augment

    def check_tier(self):
        list(loader := DataLoader(self.dataset, 40, **TIERS[self.tier]))
        assert bool(counts(loader)["layout"]) == (self.tier != "as written")
        loader.close()

    @rule(picked=picks, version=st.integers(50, 240), kind=st.sampled_from(["JPEG", "PNG"]))
    def rewrite(self, picked, version, kind):
        for index in [index % self.count for index in picked] or range(self.count):
            self.dataset.write(index, self.input(index, version), kind)
        if self.loader.num_workers:  # which have read ahead. The cache outlasts them.
            self.loader.refresh()

    @rule(picked=picks, edited=st.booleans())
    def fetch_inputs(self, picked, edited):
        indices = [index % self.count for index in picked]
        inputs = self.reference.edits["inputs"] if edited else {}
        wanted = [inputs.get(index) or self.dataset.open(index).copy() for index in indices]
        assert self.loader.fetch(indices, before_transform=True, edited=edited) == wanted

    @invariant()
    def pillow_is_untouched(self):
        assert type(Image.open) is types.FunctionType
        assert not hasattr(Image.Image.resize, "__wrapped__")


class OpenedFilesProcessMachine(OpenedFilesMachine):
    kinds = (("cached", 2), ("deferred", 1))


class NextEpochMachine(LoaderMachine):
    """Fused photos under a seed, whose workers start on each epoch before it has begun."""

    kinds = (("fused", 1), ("fused", 2))
    is_persistent = False

    def flip(self, odds):
        moves = [transforms.Resize(12), transforms.CenterCrop(10), LoaderMachine.flip(odds)]
        return transforms.Compose([*moves, transforms.PILToTensor()])

    def input(self, number, version=0):
        return Image.fromarray(scene(16, 24, number + version))

    def output(self, number):
        return torch.full((3, 10, 10), number, dtype=torch.uint8)

    def make_dataset(self):
        self.order = "seeded" if self.order == "shuffled" else self.order
        self.folder = tempfile.TemporaryDirectory()
        Path(self.folder.name, "a").mkdir()
        for index in range(self.count):
            self.input(index).save(Path(self.folder.name, "a", f"{index:02}.jpg"))
        photos = ImageFolder(self.folder.name, self.flip(1))

        def read(index):
            path, label = photos.samples[index]
            return photos.loader(path), label

        return photos, read, lambda value: photos.transform(value)

    def fetched(self, indices):
        return [(image, torch.as_tensor(label)) for image, label in self.loader.fetch(indices)]

    def make_loader(self, size):
        self.options |= {"seed": 7, "persistent_workers": self.is_persistent}
        return super().make_loader(size)

    @rule(
        picked=picks,
        version=st.integers(50, 240),
        change=st.sampled_from([None, "files", "labels", "paths", "transform", "epoch"]),
        is_guessed=st.booleans(),
    )
    def begin_next_epoch(self, picked, version, change, is_guessed):
        """Finish every epoch, change the dataset without telling the loader, and go on."""
        for which, (_, expected, *_) in enumerate(self.live):
            while not expected.finished:
                self.advance(which, 1)
        self.live = []
        if is_guessed:
            finish_guesses(self.loader)
        samples = self.dataset.samples
        for index in [index % self.count for index in picked] or range(self.count):
            path, label = samples[index]
            if change == "files":
                self.input(index, version).save(path, "JPEG" if version % 2 else "PNG")
            elif change == "labels" and not self.is_persistent:
                samples[index] = path, version
            elif change == "paths" and not self.is_persistent:
                samples[index] = samples[version % self.count][0], label
        if change == "transform" and not self.is_persistent:
            self.dataset.transform.transforms[2].p = version % 2
        if change == "epoch":
            self.epochs += version % 2
            self.loader.set_epoch(self.epochs)
        self.begin()
        self.advance(0, 2)


class NextEpochProcessMachine(NextEpochMachine):
    """The same in persistent processes, where a new `iter()` rewinds the one iterator."""

    kinds = (("partly fused", 1), ("partly fused", 2))
    is_persistent = True

    def begin(self, expected=None):
        self.live = []
        super().begin(expected)

    def drop(self):
        """This is no rule here, since the workers would read on while files are rewritten."""


@functools.cache
def sequence_files(size):
    """The same 40 rows, in files of `size`. With more than two files, entries are in groups."""
    folder = tempfile.TemporaryDirectory()
    for start in range(0, 40, size):
        rows = [PaddedMachine.input(start + row)["tokens"].tolist() for row in range(size)]
        pq.write_table(pa.table({"tokens": rows}), f"{folder.name}/{start}.parquet")
    with mock.patch.multiple(grouping, _MAX_UNGROUPED=2, _GROUP_FILES=3):
        dataset = FileDataset(f"{folder.name}/*.parquet", cache_dir=f"{folder.name}/cache")
        dataset[0]  # which chooses how single rows are read
    return folder, dataset


class PaddedMachine(LoaderMachine):
    """Sequences in files are gathered and padded at once, until a transform is assigned."""

    kinds = (("padded", 0), ("padded", 1), ("padded", 2))

    def flip(self, odds):
        return None if odds else lambda value: {"tokens": value["tokens"].flip(0)}

    @staticmethod
    def input(number):
        return {"tokens": torch.arange(number, number + 1 + (number + 3) % 7)}

    output = input

    def make_dataset(self):
        self.count = max(self.count, 2)  # or all would have one length, which edits must keep
        rows = Subset(sequence_files(4 if self.count % 2 else 20)[1], range(self.count))
        dataset = TransformedDataset(StackDataset(rows, torch.arange(self.count)))
        return (
            dataset,
            lambda i: (self.input(i), torch.tensor(i)),
            lambda x: (dataset.transform or dict)(x),
        )

    def check_tier(self):
        assert self.loader.report().path == "fused"
        self.reference.collate = lambda samples: [
            {"tokens": padded_by_hand([value["tokens"] for value, _ in samples], -1, 2)},
            torch.stack([label for _, label in samples]),
        ]

    @rule(odds=st.sampled_from([0, 1]))
    def refresh(self, odds):
        """With workers there is no transform, which would start processes."""
        self.dataset.transform = self.flip(odds or self.loader.num_workers)
        self.loader.refresh()


TestPadded = as_test(PaddedMachine, 0.4)
TestInlineAndThreads = LoaderMachine.TestCase
TestProcesses = ProcessMachine.TestCase
TestProcesses.settings = settings(max_examples=settings.default.max_examples // 8)
TestNextEpoch = as_test(NextEpochMachine, 0.25)
TestNextEpochInProcesses = pytest.mark.slow(as_test(NextEpochProcessMachine, 0.08))
TestInstalled = as_test(InstalledMachine, 0.15)
with_kernels = pytest.mark.usefixtures("image_kernels")
TestOpenedFiles = with_kernels(as_test(OpenedFilesMachine, 0.4))
TestOpenedFilesInProcesses = pytest.mark.slow(
    with_kernels(as_test(OpenedFilesProcessMachine, 0.08))
)
