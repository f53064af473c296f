"""`distributed=`. The ranks of a pair are loaders side by side, and those of True are processes."""

import itertools

import pytest
import torch
from helpers import (
    Drawing,
    Numbers,
    Stream,
    TorchLoader,
    assert_same,
    flat,
    numbers,
    rows,
    run_ranks,
    start_script,
    through_a_file,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    DistributedSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from vision import cifar, recipe

from liveloader import BlockShuffleSampler, DataLoader, Negatives, RandomIdentitySampler


def ranks(world_size, dataset, size, sampler=None, **options):
    order = {"shuffle": True} if sampler is None else {"sampler": sampler}
    options = {"seed": 0, "with_info": True, **order, **options}
    return [
        DataLoader(dataset, size, distributed=(r, world_size), **options) for r in range(world_size)
    ]


def steps(loaders):
    return zip(*loaders, strict=True)


def real(steps):
    return [
        row
        for step in steps
        for *batch, info in step
        for row in itertools.compress(rows([batch]), info.mask)
    ]


SAMPLERS = {
    "shuffle": lambda dataset: None,
    "blocks": BlockShuffleSampler,
    "subset": lambda dataset: SubsetRandomSampler(range(len(dataset))),
    "weights": lambda dataset: WeightedRandomSampler(
        torch.arange(len(dataset)) + 1.0, len(dataset), False
    ),
}


@given(
    st.integers(1, 40),
    st.integers(1, 5),
    st.integers(1, 4),
    st.sampled_from(list(SAMPLERS)),
    st.sets(st.integers(0, 39)),
    st.booleans(),
    st.booleans(),
)
def test_ranks_share_out_what_one_loader_gives(
    count, world_size, size, order, excluded, pad_last, looked_up
):
    dataset = numbers(count)
    loaders = ranks(world_size, dataset, size, SAMPLERS[order](dataset), pad_last=pad_last)
    (alone,) = ranks(1, dataset, size, SAMPLERS[order](dataset))
    for loader in (*loaders, alone):
        loader.exclude([index for index in excluded if index < count])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("liveloader._plan.batchers._LOOKED_UP", 0 if looked_up else 10**9)
        for _ in range(2):
            promised, taken = len(loaders[0]), list(steps(loaders))
            assert real(taken) == real(steps([alone]))
            assert promised == len(taken) or (excluded and order in ("subset", "weights"))
    for step in taken:
        (rows_each,) = {len(batch[0]) for batch, _ in step}
        assert rows_each == size or not pad_last
        assert all(batch[0].tolist() == info.indices.tolist() for batch, info in step)


def test_ten_items_on_four_ranks(counting):
    loaders = [counting(10, 2, distributed=(rank, 4), with_info=True) for rank in range(4)]
    last = list(steps(loaders))[1]
    assert [info.mask.tolist() for _, info in last] == [[True], [True], [False], [False]]
    assert [batch[0].item() for batch, _ in last] == [8, 9, 8, 9]
    dropping = [counting(10, 2, distributed=(rank, 4), drop_last=True) for rank in range(4)]
    assert [(len(loader), flat(loader)) for loader in dropping] == [
        (1, [n, n + 1]) for n in range(0, 8, 2)
    ]


@pytest.mark.parametrize("dataset", [Drawing(23), cifar(recipe(), count=23)], ids=["own", "fused"])
@pytest.mark.parametrize("world_size", [4, 1])
def test_a_state_resumes_on_any_world_size(dataset, world_size):
    loaders = ranks(2, dataset, 3, negatives=Negatives(2))
    running = steps(loaders)
    next(running)
    first, second = (through_a_file(loader.state_dict()) for loader in loaders)
    assert_same(first, second)
    resumed = ranks(world_size, dataset, 2, seed=99, negatives=Negatives(2))
    for loader in resumed:
        loader.load_state_dict(first)
    rest = real(steps(resumed))
    assert rest == real(running) and len(rest) == 17


@pytest.mark.parametrize("workers", [0, 1])
def test_live_changes_on_every_rank(workers):
    loaders = ranks(3, numbers(60), 2, shuffle=False, num_workers=workers)
    running = steps(loaders)
    seen = [next(running)]
    for loader in loaders:
        loader.exclude([7])
    seen.append(next(running))
    for loader in loaders:
        loader.batch_size = 5
    assert real([*seen, *running]) == [[n] for n in range(60) if n != 7]


def test_identity_batches_on_every_rank():
    labels = torch.arange(120) % 15
    dataset = TensorDataset(torch.arange(120), labels)
    loaders = ranks(2, dataset, 8, RandomIdentitySampler(dataset, 8, 4))
    taken = list(steps(loaders))
    assert len(taken) == len(loaders[0]) == 8 and not taken[-1][1][1].mask.any()
    for (_, people), _ in itertools.chain(*taken):
        assert people.unique(return_counts=True)[1].tolist() == [4, 4]
    assert sorted(row[0] for row in real(taken)) == list(range(120))


@pytest.mark.parametrize(("before", "after"), [(1, 4), (2, 4), (4, 1)])
def test_a_fixed_number_of_identity_batches_holds_across_world_sizes(before, after):
    dataset = TensorDataset(torch.arange(60), torch.arange(60) % 10)
    sampler = RandomIdentitySampler(dataset, 8, 2, num_batches=24)
    first, second = (ranks(count, dataset, 8, sampler)[0] for count in (before, after))
    list(itertools.islice(first, 4))
    second.load_state_dict(first.state_dict())
    second.relabel([0], [1])
    assert 4 * before + len(list(second)) * after == 24


class Buckets:
    """Seven batches of 1 to 7 samples, in an order from the global generator."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 7

    def __iter__(self):
        return (part.tolist() for part in torch.randperm(28).split(list(range(1, 8))))


def whole_batches(steps):
    return [info.indices.tolist() for step in steps for _, info in step if info.mask.all()]


def bucket_ranks(world_size, **options):
    return ranks(world_size, numbers(28), 1, shuffle=None, batch_sampler=Buckets(), **options)


@pytest.mark.parametrize(("world_size", "length"), [(2, 4), (3, 3), (7, 1), (9, 1)])
def test_a_batch_samplers_batches_are_shared_out_whole(world_size, length):
    alone, loaders = bucket_ranks(1), bucket_ranks(world_size)
    assert {len(loader) for loader in loaders} == {length}
    epochs = [list(steps(loaders)) for _ in range(2)]
    assert whole_batches(epochs[0]) != whole_batches(epochs[1])
    for epoch in epochs:
        assert len(epoch) == length
        assert whole_batches(epoch) == whole_batches(steps(alone))
        fillers = [info for _, info in epoch[-1] if not info.mask.any()]
        assert len(fillers) == length * world_size - 7
        assert all(info.indices.tolist() in whole_batches(epoch[-1:]) for info in fillers)


@pytest.mark.parametrize(("before", "after", "length"), [(2, 3, 3), (3, 1, 5), (1, 4, 3)])
def test_a_batch_sampler_resumes_on_another_world_size(before, after, length):
    running = steps(first := bucket_ranks(before))
    next(running)
    resumed = bucket_ranks(after)
    for loader in resumed:
        loader.load_state_dict(through_a_file(first[-1].state_dict()))
    assert {len(loader) for loader in resumed} == {length}
    rest = list(steps(resumed))
    assert whole_batches(rest) == whole_batches(running) and 1 + len(rest) == length


def test_no_rank_gets_an_empty_batch():
    groups = [[0, 1], [], [2], [3, 4], [5], [6]]
    loaders = ranks(2, numbers(7), 1, shuffle=None, batch_sampler=groups, seed=None)
    for loader in loaders:
        loader.exclude([2, 3])
    assert [[info.indices.tolist() for _, info in step] for step in steps(loaders)] == [
        [[0, 1], [4]],
        [[5], [6]],
    ]


def test_a_pair_refuses_a_state_with_no_seed():
    (loader,) = ranks(1, numbers(9), 2)
    with pytest.raises(ValueError, match="saved without seed="):
        loader.load_state_dict(DataLoader(numbers(9), 2, True).state_dict())
    assert loader.seed == 0


def test_ranks_draw_their_own_random_numbers():
    mixing = ranks(2, Numbers(4), 2, collate_fn=lambda samples: torch.rand(1), with_info=False)
    assert len({next(iter(loader)).item() for loader in mixing}) == 2
    drawn = set()
    for loader in ranks(2, Drawing(4), 2, shuffle=False, seed=None, num_workers=1, with_info=False):
        torch.manual_seed(0)
        drawn.update(next(iter(loader))[1].tolist())
    assert len(drawn) == 4


def test_a_rank_of_a_thousand_computes_its_own_share_only(monkeypatch):
    from liveloader._plan.orders.permutations import SeededShuffleOrder

    asked, at = [], SeededShuffleOrder.at
    monkeypatch.setattr(
        SeededShuffleOrder, "at", lambda order, p: (asked.append(len(p)), at(order, p))[1]
    )
    loader = DataLoader(Numbers(10**9), 32, True, seed=0, distributed=(5, 1024))
    assert len(flat(itertools.islice(loader, 3))) == sum(asked) == 96


def test_a_distributed_sampler_of_ones_own_is_as_in_torch():
    sampler = DistributedSampler(numbers(10), 4, 1)
    assert_same(
        *(list(kind(numbers(10), 2, sampler=sampler)) for kind in (DataLoader, TorchLoader))
    )
    with pytest.raises(ValueError, match="shard twice"):
        DataLoader(numbers(10), sampler=sampler, distributed=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": True}, "same seed="),
        ({"on_error": "skip"}, "substitute"),
        ({"batch_sampler": Buckets()}, "same seed="),
        ({"batch_sampler": Buckets(world_size=2), "seed": 0}, "Buckets takes a rank's share"),
        ({"batch_sampler": Buckets(sampler=DistributedSampler([0], 2, 0)), "seed": 0}, "twice"),
        ({"dataset": Stream(3)}, "iterable"),
        ({"distributed": (2, 2)}, "below the world size"),
        ({"distributed": "dp"}, "a ProcessGroup, a DeviceMesh.*'dp'"),
        ({"distributed": True}, "init_process_group"),
    ],
)
def test_what_cannot_be_dealt_is_refused(options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        list(DataLoader(**{"dataset": numbers(4), "distributed": (0, 2), **options}))


@pytest.mark.slow
def test_two_processes_over_gloo(tmp_path):
    script = """
        import os, warnings, pytest, torch
        import torch.distributed as dist
        from torch.utils.data import TensorDataset, WeightedRandomSampler
        from torch.utils.data.datapipes.iter import IterableWrapper
        from helpers import assert_same
        from liveloader import DataLoader

        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", "file://" + os.environ["STORE"], rank=rank, world_size=2)
        torch.manual_seed(rank)
        warnings.simplefilter("error", UserWarning)
        dataset = TensorDataset(torch.arange(11), torch.zeros(11, dtype=torch.int64))

        def both(value):
            dist.all_gather_object(values := [None, None], value)
            return values

        def everyones(batches):
            own = [r for batch, i in batches for r in torch.stack(batch, 1)[i.mask].tolist()]
            return [row for rows in both(own) for row in rows]

        def make(size=2, **options):
            options = {"dataset": dataset, "batch_size": size, **options}
            return DataLoader(**options, distributed=True, with_info=True)

        loader = make(shuffle=True, num_workers=1)
        first, second = everyones(loader), everyones(loader)
        assert sorted(first) == sorted(second) == [[n, 0] for n in range(11)] and first != second

        seen = everyones([next(iterator := iter(loader))])
        assert_same(*(states := both(loader.state_dict())))
        alone = DataLoader(dataset, 3, True)
        alone.load_state_dict(states[0])
        again = make(1, shuffle=True)
        again.load_state_dict(states[0])
        pair = DataLoader(dataset, 2, True, seed=1, distributed=(rank, 2), with_info=True)
        pair.load_state_dict(states[0])
        rest = sorted(everyones(iterator))
        assert rest == sorted(everyones(pair))
        assert rest == sorted(everyones(again))
        assert rest == sorted([n, 0] for x, _ in alone for n in x.tolist())
        assert len(seen + rest) == 11

        loader = make()
        next(iterator := iter(loader))
        labels = torch.tensor([7])
        loader.exclude({4: 1}.keys()) if rank else loader.relabel([3, 5], 9)
        loader.relabel(iter([6]), labels + rank)
        with pytest.raises(IndexError):
            loader.exclude([99])
        assert loader.fetch([5])[0][1] == 0
        loader.sync()
        assert sorted(everyones(iterator))[:3] == [[5, 9], [6, 8], [7, 0]]
        assert loader.fetch([3])[0][1] == 9
        loader.revert([4])
        with pytest.warns(UserWarning, match="sync"):
            assert len(everyones(loader)) == 10

        loader = make(sampler=WeightedRandomSampler(torch.ones(11), 12))
        next(iterator := iter(loader))
        assert_same(*both(loader.state_dict()))
        loader.reweight(range(rank * 6, 5 + rank * 6), 0)
        loader.sync()
        assert everyones(iterator) == [[5, 0]] * 8

        loader = make(4, shuffle=True)
        next(iterator := iter(loader))
        loader.put_back()
        loader.batch_size = 2
        loader.sync()
        seen = everyones([next(iterator) for _ in range(3)])
        loader.set_sampler(torch.utils.data.SubsetRandomSampler(range(5)))
        assert_same(*both(loader.state_dict()))
        assert (sorted(seen), sorted(everyones(iterator))) == (sorted(first), sorted(first)[:5])
        next(iterator := iter(loader))
        loader.set_sampler([rank, 5, 6, 7])
        with pytest.raises(RuntimeError, match="differ in the sampler's order"):
            next(iterator)

        def shuffled():
            yield from torch.randperm(11, generator=torch.Generator().manual_seed(rank)).tolist()

        class Triples:
            def __iter__(self):
                return (part.tolist() for part in torch.randperm(11).split(3))

        loader_of_triples = make(1, batch_sampler=Triples())
        assert sorted(everyones(loader_of_triples)) == [[n, 0] for n in range(11)]
        assert len(everyones(make(1, batch_sampler=[[0, 1], [], [2], [3]]))) == 4

        for options, fact in (
            ({"size": 1, "batch_sampler": [[0, rank + 1]]}, "order"),
            ({"size": 1, "batch_sampler": [[0, 1, 2][: rank + 1], [1, 2][rank:]]}, "batches end"),
            ({"size": 2 + rank}, "batch_size"),
            ({"seed": rank}, "seed"),
            ({"dataset": TensorDataset(torch.arange(9 + rank))}, "length"),
            ({"sampler": shuffled()}, "order"),
            ({"sampler": range(4 + 4 * rank)}, "steps"),
            ({"sampler": WeightedRandomSampler([1, 1 + rank], 4)}, "weights"),
        ):
            with pytest.raises(RuntimeError, match=f"differ in .*{fact}"):
                iter(make(**options))
        loader.set_epoch(rank)
        with pytest.raises(RuntimeError, match="differ in the epoch"):
            iter(loader)
        loader.batch_size = 3 + rank
        with pytest.raises(RuntimeError, match="differ in batch_size"):
            loader.sync()

        for workers in (0, 2):
            pipe = IterableWrapper(range(20)).shuffle().sharding_filter()
            delivered = []
            for kind in (DataLoader, torch.utils.data.DataLoader):
                torch.manual_seed(rank)
                delivered.append([x.item() for x in kind(pipe, num_workers=workers)])
            assert delivered[0] == delivered[1] and len(delivered[0]) == 10
        dist.destroy_process_group()
        print("done")
    """
    processes = []
    for rank in "01":
        (folder := tmp_path / rank).mkdir()
        env = {"RANK": rank, "STORE": str(tmp_path / "store")}
        processes.append(start_script(folder, script, env=env))
    try:
        results = [process.communicate(timeout=120) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(out.endswith("done\n") for out, _ in results), "\n".join(err for _, err in results)


@pytest.mark.slow
def test_groups_and_meshes(tmp_path):
    script = """
        import copy, os, pickle, warnings, pytest, torch
        import torch.distributed as dist
        from concurrent.futures import ThreadPoolExecutor
        from torch.distributed.device_mesh import init_device_mesh
        from helpers import Drawing, flat, numbers, rows
        from liveloader import DataLoader, clone
        from trainers import everyones

        dist.init_process_group("gloo")
        torch.manual_seed(rank := dist.get_rank())
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        data_parallel = mesh["dp"]  # ranks 0 and 1 are one replica, and 2 and 3 the other

        def check(loader):
            a, b, c, d = everyones([own := rows(loader)])
            assert a == b and c == d
            assert sorted(row[0] for row in a + c) == list(range(12))
            assert len({row[-1] for row in a + c}) == 12
            return own

        for given in (data_parallel, data_parallel.get_group()):
            for options in ({}, {"num_workers": 1}, {"seed": 3}):
                loader = DataLoader(Drawing(12), 2, True, distributed=given, **options)
                assert len(loader) == 3 and check(loader) != check(loader)
        loader = DataLoader(Drawing(12), 2, True, distributed=data_parallel)
        for twin in (clone(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
            check(twin)
        next(iterator := iter(loader))
        twin.load_state_dict(everyones([loader.state_dict()])[0])
        assert rows(twin) == rows(iterator)
        with pytest.raises(RuntimeError, match="this process is rank"):
            iter(pickle.loads(everyones([pickle.dumps(loader)])[rank ^ 1]))

        loader = DataLoader(numbers(6), 1, distributed=data_parallel)
        loader.exclude([rank // 2])
        assert len(loader) == 3
        loader.sync()
        assert flat(loader) == [2 + rank // 2, 4 + rank // 2]
        with pytest.raises(RuntimeError, match=f"batch_size: rank {rank % 2} has"):
            iter(DataLoader(numbers(6), 1 + rank, distributed=data_parallel))
        with pytest.raises(ValueError, match="one dimension, but this has 2"):
            DataLoader(numbers(6), distributed=mesh)

        # The other ranks need no loader, and groups can still be made afterwards.
        some = dist.new_group([1, 2])
        if rank in (1, 2):
            assert len(flat(DataLoader(numbers(8), 2, True, distributed=some))) == 4
        else:
            with pytest.raises(ValueError, match="not in"):
                DataLoader(numbers(8), distributed=some)
        dist.barrier(dist.new_group())

        # Half of the ranks begin an epoch on a thread before training's collective, half after.
        loader, total = DataLoader(numbers(8), 2, distributed=True), torch.ones(1)
        with ThreadPoolExecutor() as pool:
            work = dist.all_reduce(total, async_op=True) if rank % 2 else None
            assert pool.submit(flat, loader).result() == [2 * rank, 2 * rank + 1]
            (work or dist.all_reduce(total, async_op=True)).wait()
        assert total == 4
        with torch.device("meta"), torch.inference_mode():
            loader.sync()

        dist.destroy_process_group()
        store = "file://" + os.environ["SHARED"] + "/store"
        dist.init_process_group("gloo", store, rank=3 - rank, world_size=4)
        assert flat(loader) == [6 - 2 * rank, 7 - 2 * rank]
        dist.destroy_process_group()

        del dist.distributed_c10d._get_default_store
        dist.init_process_group("gloo", store + "2", rank=rank, world_size=4)
        with pytest.warns(UserWarning, match="has no _get_default_store"):
            assert flat(loader) == [2 * rank, 2 * rank + 1]
        dist.destroy_process_group()
    """
    run_ranks(tmp_path, script, world_size=4)
