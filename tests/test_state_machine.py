"""Any sequence of operations gives what the reference loader gives."""

import torch
from helpers import Numbers, TorchLoader, assert_same, flat, numbers
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from reference import ReferenceLoader

from liveloader import DataLoader

sizes = st.integers(1, 9)


class LoaderMachine(RuleBasedStateMachine):
    kinds = ((Numbers, 0), (numbers, 0), (numbers, 1), (numbers, 2))
    loader = None

    @initialize(
        data=st.data(),
        count=st.integers(1, 40),
        size=sizes,
        order=st.sampled_from(["sequential", "shuffled", "foreign"]),
        drop_last=st.booleans(),
        pad_last=st.booleans(),
    )
    def make(self, data, count, size, order, drop_last, pad_last):
        make_dataset, workers = data.draw(st.sampled_from(self.kinds))
        self.dataset = make_dataset(count)
        self.sampling = {"shuffle": order == "shuffled"}
        if order == "foreign":
            self.sampling = {"sampler": data.draw(st.lists(st.integers(0, count - 1), max_size=40))}
        ends = {"drop_last": drop_last, "pad_last": pad_last}
        prefetch = data.draw(st.integers(1, 3)) if workers else None
        self.loader = DataLoader(
            self.dataset,
            size,
            num_workers=workers,
            prefetch_factor=prefetch,
            with_info=True,
            **self.sampling,
            **ends,
        )
        self.reference = ReferenceLoader(self.dataset, size, **ends)
        self.live = []
        self.epochs = 0
        self.begin()

    def next_order(self):
        torch.manual_seed(self.epochs)
        return flat(TorchLoader(self.dataset, 64, **self.sampling))

    @precondition(lambda self: len(self.live) < 3)
    @rule()
    def begin(self):
        expected = self.reference.epoch(self.next_order())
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
            got, wanted = next(iterator, None), expected.next()
            if wanted is None:
                assert got is None
                continue
            batch, info = got
            assert_same((batch, info.indices.tolist(), info.mask.tolist()), wanted)
            assert (info.epoch, info.position) == (epoch, expected.position)

    @rule(size=sizes)
    def resize(self, size):
        self.loader.batch_size = self.reference.batch_size = size

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 2))
    def drop(self, which):
        del self.live[which % len(self.live)]

    @invariant()
    def length_agrees(self):
        running = [expected for _, expected, *_ in self.live if not expected.finished]
        current = running[-1] if running else self.reference.epoch(self.next_order())
        assert len(self.loader) == len(current)

    def teardown(self):
        if self.loader is not None:
            self.loader.close()


class ProcessMachine(LoaderMachine):
    kinds = ((Numbers, 1), (Numbers, 2))


TestInlineAndThreads = LoaderMachine.TestCase
TestProcesses = ProcessMachine.TestCase
TestProcesses.settings = settings(max_examples=settings.default.max_examples // 8)
