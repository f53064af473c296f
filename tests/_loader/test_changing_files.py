"""Files that come and go: at `refresh()`, and between saving a state and loading it."""

import copy
import json
import pickle
import zlib

import numpy as np
import pytest
import torch
from helpers import TESTS, run_ranks, through_a_file
from shards import delivered, index_of, values_of, write_shard
from torch.utils import data

from liveloader import (
    BudgetSampler,
    DataLoader,
    FileDataset,
    MixtureSampler,
    Negatives,
    PackedDataset,
    RandomIdentitySampler,
    TransformedDataset,
)
from liveloader._files.file_list import FileList
from liveloader._loader.file_watch import FileWatch

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will"),
    pytest.mark.usefixtures("prompt_listings"),
]
MOVED = "some indices mean other rows"
KEPT = "keeps the old ones, because "


class Folder:
    def __init__(self, path, *numbers):
        self.path = path
        self.add(*numbers)

    def add(self, *numbers, rows=4):
        for number in numbers:
            write_shard(self.path / f"day{number}.npy", number, rows)

    def remove(self, number):
        (self.path / f"day{number}.npy").unlink()

    def dataset(self, **options):
        return FileDataset(self.path, **options)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "data", 1, 3)


def days(*numbers, without=()):
    return [value for number in numbers for value in values_of(number, 4) if value not in without]


def after_one_batch(loader):
    first = delivered([next(iterator := iter(loader))])
    return first, through_a_file(loader.state_dict()), iterator


# refresh()


@pytest.mark.parametrize(
    "workers",
    [
        {},
        {"fuse": False},
        {"num_workers": 2},
        {"num_workers": 1, "fuse": False},
        {"num_workers": 1, "fuse": False, "persistent_workers": True},
    ],
)
def test_new_files_join_at_the_next_epoch_after_the_old_rows(folder, workers):
    loader = DataLoader(dataset := folder.dataset(), 3, **workers)
    loader.exclude([5])
    first, _, iterator = after_one_batch(loader)
    folder.add(2)
    loader.refresh()
    assert (len(loader), len(dataset)) == (3, 8)
    assert first + delivered(iterator) == days(1, 3, without=[301])
    assert len(loader) == 4
    assert delivered(loader) == days(1, 3, 2, without=[301])
    folder.add(0)
    assert delivered(loader) == days(1, 3, 2, without=[301])
    loader.refresh()
    assert dataset.locate(12) == (str(folder.path / "day0.npy"), 0)
    assert delivered(loader) == days(1, 3, 2, 0, without=[301])
    loader.close()


@pytest.mark.parametrize("options", [{"cache_size": "1MB"}, {"reader": "records"}])
def test_other_ways_of_reading_grow_and_shrink_too(folder, options):
    opened = []

    def records(path):
        opened.append(path[-8:])
        return [{"v": value} for value in np.load(path)["v"].tolist()]

    options = {"reader": records} if "reader" in options else options
    loader = DataLoader(folder.dataset(**options), 3)
    _, state, _ = after_one_batch(loader)
    folder.add(2)
    opened.clear()
    loader.refresh()
    assert opened == ["day2.npy"] * ("reader" in options)
    assert delivered(loader) == days(1, 3, 2)
    loader.load_state_dict(state)
    assert [delivered(loader), delivered(loader)] == [days(1, 3)[3:], days(1, 3, 2)]


def test_a_rolling_window_keeps_edits_and_infos_on_their_rows(folder):
    loader = DataLoader(dataset := folder.dataset(), 8, with_info=True)
    ((_, info),) = loader
    kept = info.indices
    loader.exclude([0, 4])
    folder.remove(1)
    folder.add(4)
    loader.refresh()
    assert len(loader) == 1
    loader.relabel(kept[5:6], [7])  # indices change only as the epoch begins
    with pytest.warns(UserWarning, match=MOVED):
        ((batch, _),) = loader
    assert batch["v"].tolist() == days(3, 4, without=[300])
    assert batch["label"].tolist() == [7] + [0] * 6
    assert len(dataset) == 8 and info.indices.tolist() == [-1] * 4 + [0, 1, 2, 3]


def test_lists_globs_and_relative_paths_are_listed_again(folder, monkeypatch):
    monkeypatch.chdir(folder.path)
    other = Folder(folder.path.with_name("other"), 5)
    loader = DataLoader(FileDataset(iter(["day1.npy", "day3.npy", "../other/*.npy"])), 9)
    monkeypatch.chdir("/")
    other.add(6)
    folder.add(2)
    folder.remove(1)
    loader.refresh()
    with pytest.warns(UserWarning, match=MOVED):
        assert delivered(loader) == days(3, 5, 6)


def write_wider(path):
    np.save(path, np.zeros(2, [(name, "f8") for name in ("v", "who", "size", "label")]))


def write_half(path):
    write_shard(path, 2, 50)
    path.write_bytes(path.read_bytes()[:400])


@pytest.mark.parametrize(
    ("write", "named"),
    [
        (write_wider, "day2.npy.*from int64 values into float64"),
        (lambda path: np.save(path, np.zeros(2, [("v", "i8")])), "day2.npy has no column"),
        (write_half, "day2.npy"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_nothing_changes(folder, write, named):
    loader = DataLoader(folder.dataset(), 3)
    folder.add(4)
    write(folder.path / "day2.npy")
    with pytest.raises(ValueError, match=named):
        loader.refresh()
    assert delivered(loader) == days(1, 3)
    folder.add(2)
    loader.refresh()
    assert delivered(loader) == days(1, 3, 2, 4)


def test_a_rewritten_file_is_taken_up_unless_its_edits_would_be_lost(folder):
    loader = DataLoader(folder.dataset(), 9)
    loader.exclude([0, 4])
    folder.add(1, rows=2)
    loader.refresh()
    with pytest.warns(UserWarning, match="day1.npy.*other row counts"), pytest.raises(RuntimeError):
        delivered(loader)
    loader.revert([0])
    with pytest.warns(UserWarning, match=MOVED):
        assert delivered(loader) == [100, 101, 301, 302, 303]


def test_a_listing_that_fails_keeps_the_files(folder):
    loader = DataLoader(folder.dataset(), 9)
    hidden = folder.path.rename(folder.path.with_name("hidden"))
    with pytest.warns(UserWarning, match="could not list.*No file matches"):
        loader.refresh()
    hidden.rename(folder.path)
    assert delivered(loader) == days(1, 3)


def test_slow_listings_are_put_off_until_the_next_epoch(folder, monkeypatch):
    listings, count = [], FileWatch.count_listing
    monkeypatch.setattr(FileWatch, "count_listing", lambda w, _: listings.append(count(w, 60)))
    loader = DataLoader(folder.dataset(), 1)
    for step, _ in enumerate(loader):
        folder.add(4 + step // 4)
        loader.refresh()
    assert len(listings) == 1
    assert delivered(loader) == days(1, 3, 4, 5) and len(listings) == 2
    loader.refresh()
    write_half(folder.path / "day2.npy")
    with pytest.warns(UserWarning, match="No new file joins.*day2.npy"):
        assert delivered(loader) == days(1, 3, 4, 5)


class Backwards:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __iter__(self):
        return reversed(range(len(self)))


class Stale(Backwards):
    def __len__(self):
        return 8


class Own(data.Dataset):
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.files[index]


def with_targets(dataset):
    dataset.targets = [0] * len(dataset)
    return DataLoader(dataset, 4)


FIXED = {
    "Subset": lambda d: DataLoader(data.Subset(d, range(8)), 4),
    "class of your own": lambda d: DataLoader(Own(d), 4),
    "a class": with_targets,
    "DistributedSampler": lambda d: DataLoader(d, 4, sampler=data.DistributedSampler(d, 1, 0)),
    "Stale": lambda d: DataLoader(d, 4, sampler=Stale(d)),
    "Identity": lambda d: DataLoader(
        d, 4, sampler=RandomIdentitySampler(d, 4, 2, labels=[0, 1] * 4)
    ),
    "Budget": lambda d: DataLoader(d, batch_sampler=BudgetSampler(d, 4, lengths=[1] * 8)),
}


@pytest.mark.parametrize("name", FIXED)
def test_what_cannot_follow_keeps_its_files_and_says_so(folder, name):
    loader = FIXED[name](dataset := folder.dataset())
    loader.refresh()
    folder.add(2)
    with pytest.warns(UserWarning, match=f"{KEPT}.*{name}"):
        loader.refresh()
    assert sorted(delivered(loader)) == days(1, 3) and len(dataset) == 8


def test_a_sampler_of_your_own_follows_new_files_by_its_length(folder):
    loader = DataLoader(dataset := folder.dataset(), 4, sampler=Backwards(dataset))
    folder.add(2)
    loader.refresh()
    assert delivered(loader) == days(1, 3, 2)[::-1]


def test_weights_and_negatives_over_a_growing_dataset(folder):
    dataset = folder.dataset()
    sampler = data.WeightedRandomSampler([1] * 8, 8, replacement=False)
    loader = DataLoader(dataset, 4, sampler=sampler, negatives=Negatives(50, differ="who"))
    folder.add(2)
    with pytest.warns(UserWarning, match="8 to 12 rows.*draws none of the new"):
        loader.refresh()
    batches = list(loader)
    assert sorted(delivered(batches)) == days(1, 3)
    assert {v for _, others in batches for v in others["v"].view(-1).tolist()} == {*days(1, 2, 3)}
    loader.negatives = Negatives(1, weights=[1] * 12)
    folder.add(4)
    with pytest.warns(UserWarning, match=f"{KEPT}.*Negatives"):
        loader.refresh()


def test_a_source_of_a_mixture_that_grows_begins_a_new_shuffle_and_the_others_go_on(folder):
    other = Folder(folder.path.with_name("other"), 5, 6)

    def make():
        both = data.ConcatDataset([folder.dataset(), other.dataset()])
        return DataLoader(both, 2, sampler=MixtureSampler(both, [1, 1], 4), seed=0)

    loader = make()
    first, state = delivered(loader), loader.state_dict()
    folder.add(4)
    loader.refresh()
    with pytest.warns(UserWarning, match=MOVED):
        later = [value for _ in range(6) for value in delivered(loader)]
    assert sorted(value for value in later if value < 500) == days(1, 3, 4)
    assert sorted([value for value in first + later if value >= 500][:8]) == days(5, 6)
    (resumed := make()).load_state_dict(state)
    assert [value for _ in range(6) for value in delivered(resumed)] == later


def test_other_loaders_over_the_dataset_follow_and_their_epochs_are_undisturbed(folder):
    dataset = folder.dataset()
    train = DataLoader(dataset, 3)
    other = DataLoader(TransformedDataset(dataset), 3, num_workers=1)
    other.exclude([7])
    first, _, iterator = after_one_batch(other)
    folder.add(2)
    train.refresh()
    assert delivered(train) == days(1, 3, 2)
    state = other.state_dict()
    assert first + delivered(iterator) == days(1, 3, without=[303])
    (resumed := DataLoader(folder.dataset(), 3)).load_state_dict(state)
    assert first + delivered(resumed) == days(1, 3, without=[303])

    iterator = iter(other)
    folder.remove(1)
    train.refresh()
    with pytest.warns(UserWarning, match="another loader.*middle of an epoch"):
        iter(train)
    other.close()
    with pytest.warns(UserWarning, match=MOVED):
        assert delivered(train) == days(3, 2)
    assert delivered(other) == days(3, 2, without=[303])


@pytest.mark.parametrize("holder", ["Subset", "shares the edits"])
def test_rows_do_not_move_under_another_loader_that_could_not_follow(folder, holder):
    loader = DataLoader(dataset := folder.dataset(), 3)
    if holder == "Subset":
        other = DataLoader(data.Subset(dataset, [5]))
    else:
        other = DataLoader(folder.dataset(), sampler=[5], edits=loader.edits)
    loader.exclude([4])
    folder.remove(1)
    loader.refresh()
    with pytest.warns(UserWarning, match=f"{KEPT}.*{holder}"):
        iter(loader)
    assert delivered(other) == [301]


def test_an_older_iterator_never_reads_rows_that_have_moved(folder):
    loader = DataLoader(folder.dataset(), 2, with_info=True)
    _, info = next(older := iter(loader))
    folder.remove(1)
    loader.refresh()
    with pytest.warns(UserWarning, match=MOVED):
        assert delivered(loader) == days(3)
    with pytest.raises(RuntimeError, match="other files now"):
        next(older)
    assert loader.state_dict()["epoch"] == 2
    assert loader.state_dict(after=info)["finished"]


def test_ranks_that_cannot_compare_their_files_say_so(folder):
    loader = DataLoader(folder.dataset(), 2, distributed=(0, 2))
    folder.add(2)
    with pytest.warns(UserWarning, match="12 rows.*cannot tell whether the others"):
        loader.refresh()


@pytest.mark.slow
def test_the_ranks_of_a_process_group_take_the_files_that_all_have(tmp_path):
    script = """
        import pathlib, warnings
        import torch.distributed as dist
        from shards import delivered, values_of, write_shard
        from liveloader import DataLoader, FileDataset

        dist.init_process_group("gloo")
        rank, folder = dist.get_rank(), pathlib.Path("data")

        def add(number):
            write_shard(folder / f"day{number}.npy", number, 4)

        def check_epoch(numbers, warned, without=()):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                dist.all_gather_object(shares := [None, None], delivered(loader))
            wanted = [v for n in numbers for v in values_of(n, 4) if v not in without]
            assert sorted(shares[0] + shares[1]) == wanted, shares
            assert warned in str([each.message for each in caught]), caught

        add(1), add(3)
        loader = DataLoader(FileDataset(folder), 2, shuffle=True, distributed=True)
        add(2)
        if rank:
            add(4), loader.refresh()
        check_epoch([1, 2, 3], "['day4.npy']")
        if not rank:
            add(4)
        check_epoch([1, 2, 3, 4], "[]")
        loader.exclude([4 + rank])
        (folder / "day1.npy").unlink()
        loader.refresh()
        check_epoch([2, 3, 4], "other rows", without=[300, 301])
        dist.destroy_process_group()
    """
    run_ranks(tmp_path, script)


# States


def test_every_kind_of_edit_follows_its_row_into_a_rolled_and_moved_folder(folder):
    def make(dataset):
        sampler = data.WeightedRandomSampler([1e-30] * len(dataset), 40)
        return DataLoader(dataset, 40, sampler=sampler)

    loader = make(folder.dataset())
    loader.reweight([0, 4, 5, 6], 1.0)
    loader.exclude([0, 4])
    loader.relabel([1, 5], [8, 9])
    loader.replace([6], [77], field="size")
    state = through_a_file(loader.state_dict())
    folder.remove(1)
    folder.add(0, 2, 4)
    resumed = make(FileDataset(folder.path.rename(folder.path.with_name("elsewhere"))))
    with pytest.warns(UserWarning, match="day1.npy.*dropped"):
        resumed.load_state_dict(state)
    (batch,) = resumed
    found = zip(*(batch[name].tolist() for name in ("v", "label", "size")), strict=True)
    assert set(found) == {(301, 9, 2), (302, 0, 77)}


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("seed", [None, 0])
def test_an_epoch_finishes_over_the_files_that_it_had(folder, is_new, seed):
    loader = DataLoader(folder.dataset(), 3, shuffle=True, seed=seed)
    first, state, iterator = after_one_batch(loader)
    folder.add(2)
    loader.refresh()
    rest, following = delivered(iterator), delivered(loader)
    resumed = DataLoader(folder.dataset(), 3, shuffle=True) if is_new else loader
    resumed.load_state_dict(state)
    assert delivered(resumed) == rest and sorted(first + rest) == days(1, 3)
    assert sorted(again := delivered(resumed)) == days(1, 2, 3)
    assert seed is None or again == following


def test_edits_of_files_that_wait_for_the_next_epoch_are_kept(folder):
    loader = DataLoader(folder.dataset(), 3)
    next(iter(loader))
    state = loader.state_dict(edits=False)
    folder.add(2)
    loader = DataLoader(dataset := folder.dataset(), 3)
    loader.exclude([index_of(dataset, 201), index_of(dataset, 301)])
    loader.load_state_dict(state)
    folder.add(0)
    for each in (pickle.loads(pickle.dumps(loader)), resumed := DataLoader(folder.dataset(), 3)):
        each.load_state_dict(loader.state_dict())
        assert delivered(each) == days(1, 3, without=[301])[3:]
        assert delivered(each) == days(1, 3, 2, *[0] * (each is resumed), without=[201, 301])


def test_a_dataset_that_was_swapped_in_mid_epoch_is_the_one_in_the_state(folder):
    other = Folder(folder.path.with_name("other"), 5, 6)
    loader = DataLoader(wrapper := TransformedDataset(folder.dataset()), 3)
    next(iterator := iter(loader))
    wrapper.dataset = other.dataset()
    loader.refresh()
    (resumed := DataLoader(other.dataset(), 3)).load_state_dict(loader.state_dict())
    assert delivered(resumed) == delivered(iterator) == days(5, 6)[3:]


def test_a_state_saved_after_a_refresh_gives_a_new_dataset_its_order(folder):
    loader = DataLoader(folder.dataset(), 3, shuffle=True, seed=0)
    for _ in loader:
        if not (folder.path / "day2.npy").exists():
            folder.add(2)
        loader.refresh()
    before_joining, second = loader.state_dict(), delivered(loader)
    for state, wanted in (before_joining, second), (loader.state_dict(), delivered(loader)):
        (resumed := DataLoader(folder.dataset(), 3, shuffle=True)).load_state_dict(state)
        assert delivered(resumed) == wanted


def test_a_state_from_between_epochs_leaves_a_grown_dataset_in_its_order(folder):
    loader = DataLoader(folder.dataset(), 3)
    loader.set_sampler(data.SequentialSampler(loader.dataset))
    loader.exclude([4])
    folder.add(2)
    (resumed := DataLoader(folder.dataset(), 3)).load_state_dict(loader.state_dict())
    assert delivered(resumed) == days(1, 2, 3, without=[300])


@pytest.mark.parametrize(
    ("change", "in_epoch", "named"),
    [
        (lambda f: f.remove(3), True, r"\['day3.npy'\] are gone.*Put them back"),
        (lambda f: f.add(1, rows=5), True, r"day1.npy'\] are of another row count"),
        (lambda f: f.add(3, rows=5), False, r"day3.npy'\], which now have other row counts"),
        (lambda f: [f.remove(1), f.remove(3), f.add(4)], False, "day1.npy.*none of which"),
    ],
)
def test_a_state_is_refused_with_the_files_that_differ(folder, change, in_epoch, named):
    loader = DataLoader(folder.dataset(), 3)
    loader.exclude([4])
    state = after_one_batch(loader)[1] if in_epoch else loader.state_dict()
    change(folder)
    folder.add(2)
    resumed = DataLoader(folder.dataset(), 3)
    wanted = delivered(resumed)
    with pytest.raises(ValueError, match=named):
        resumed.load_state_dict(state)
    assert delivered(resumed) == wanted


def test_a_refusal_for_another_reason_leaves_the_files_as_they_were(folder):
    _, state, _ = after_one_batch(DataLoader(folder.dataset(), 3, shuffle=True))
    folder.add(2)
    loader = DataLoader(folder.dataset(), 3, num_workers=1)
    first, _, iterator = after_one_batch(loader)
    with pytest.raises(ValueError, match="same shuffle"):
        loader.load_state_dict(state)
    assert first + delivered(iterator) == days(1, 2, 3) == delivered(loader)


def test_a_subset_loads_only_while_its_rows_are_the_same(folder):
    def loaded(indices, state):
        loader = DataLoader(data.Subset(folder.dataset(), indices), 1)
        loader.load_state_dict(state)
        return delivered(loader)

    loader = DataLoader(data.Subset(folder.dataset(), [5, 1, 6]), 1)
    unedited = loader.state_dict()
    loader.exclude([2])
    edited, in_epoch = loader.state_dict(), after_one_batch(loader)[1]
    folder.add(4)
    assert [loaded([5, 1, 6], each) for each in (edited, in_epoch)] == [[301, 101], [101]]
    with pytest.raises(ValueError, match=r"Subset.*day4.npy'\] are new"):
        loaded([5, 9, 1], edited)
    folder.add(2)
    for state in edited, in_epoch:
        with pytest.raises(ValueError, match=r"Subset.*day2.npy"):
            loaded([5, 1, 6], state)
    assert loaded([5, 1], unedited) == [201, 101]


def test_packs_of_other_files_take_a_state_only_from_between_epochs(tmp_path):
    def make():
        return DataLoader(PackedDataset(FileDataset(tmp_path / "*.npy"), 4), 1)

    np.save(tmp_path / "a.npy", np.ones((4, 3), "i8"))
    loader = make()
    next(iterator := iter(loader))
    in_epoch, _, at_end = loader.state_dict(), list(iterator), loader.state_dict()
    np.save(tmp_path / "b.npy", np.ones((4, 3), "i8"))
    with pytest.raises(ValueError, match=r"PackedDataset.*b.npy'\] are new"):
        make().load_state_dict(in_epoch)
    (resumed := make()).load_state_dict(at_end)
    assert len(list(resumed)) == 6 and resumed.state_dict()["epoch"] == 2


def test_files_of_one_name_in_several_folders(tmp_path):
    paths = [tmp_path / "data" / name / "part-0.npy" for name in "abc"]
    for number, path in enumerate(paths):
        write_shard(path, number, 4)

    def moved(saved, dataset, index):
        (loader := DataLoader(saved)).exclude([index])
        (resumed := DataLoader(dataset)).load_state_dict(loader.state_dict())
        return set(delivered(DataLoader(dataset))) - set(delivered(resumed))

    def concat(*numbers):
        return data.ConcatDataset([FileDataset(paths[number]) for number in numbers])

    assert moved(FileDataset(paths[1:]), FileDataset(tmp_path / "data"), 4) == {200}
    assert moved(FileDataset(paths), FileDataset(paths[1]), 4) == {100}
    assert moved(concat(0, 1), concat(0, 1, 2), 4) == {100}
    assert moved(FileDataset(paths[1]), data.Subset(concat(1), range(4)), 0) == {100}
    with pytest.raises(ValueError, match="none of which"):
        moved(FileDataset(paths[1]), FileDataset(paths), 0)
    with pytest.raises(ValueError, match="another order"):
        moved(concat(0, 1), concat(1, 0), 0)
    with pytest.raises(ValueError, match="other parts or wrappers"):
        moved(concat(0, 1), FileDataset(paths[1:]), 0)


@pytest.mark.parametrize(
    ("place", "paths"),
    [
        ("/d/e", ["/d/e/a b/0.csv", "/d/e/c/0.csv"]),
        ("s3://bucket/*/*.csv", ["s3://bucket/a b/0.csv", "s3://bucket/c/0.csv"]),
        (
            "https://me:pw@host/x/?sig=1",
            ["https://host/x/a%20b/0.csv?v=1", "https://host/x/c/0.csv"],
        ),
        (
            "zip://**::s3://b/x.zip",
            ["zip://a b/0.csv::s3://b/x.zip", "zip://c/0.csv::s3://b/x.zip"],
        ),
    ],
)
def test_names_hold_no_folder_host_or_query_and_do_not_depend_on_other_files(place, paths):
    assert FileList(paths, [1, 1], 2, [place]).names == ["a b/0.csv", "c/0.csv"]
    assert FileList(paths[1:], [1], 1, [place]).names == ["c/0.csv"]


def test_urls_that_differ_only_in_host_or_query_have_different_names():
    paths = ["https://one/get?id=1", "https://one/get?id=2", "https://two/get?id=1"]
    names = FileList(paths, [1] * 3, 3, paths).names
    assert len(set(names)) == 3 and {name[:-8] for name in names} == {"get#"}


def test_a_state_moves_from_a_disk_to_a_bucket(folder):
    system = pytest.importorskip("fsspec").filesystem("memory")
    first, state, _ = after_one_batch(DataLoader(folder.dataset(), 3, shuffle=True))
    (part,) = json.loads(zlib.decompress(state["files"]["listed"].numpy().tobytes()))
    assert (part["files"][0]["names"], state["version"]) == (["day1.npy", "day3.npy"], 3)
    folder.add(2)
    system.put(str(folder.path), "/changing-files/copy", recursive=True)
    try:
        resumed = DataLoader(FileDataset("memory://changing-files/copy"), 3, shuffle=True)
        resumed.load_state_dict(state)
        assert sorted(first + delivered(resumed)) == days(1, 3)
        folder.add(4)
        system.put(str(folder.path / "day4.npy"), "/changing-files/copy/day4.npy")
        resumed.refresh()
        assert sorted(delivered(resumed)) == days(1, 2, 3, 4)
    finally:
        system.rm("/changing-files", recursive=True)


def test_the_list_of_files_is_packed_once_and_is_under_the_checksum(folder):
    loader = DataLoader(folder.dataset(), 3)
    lists = [loader.state_dict()["files"]["listed"] for _ in range(2) for _ in loader]
    assert len(set(map(id, lists))) == 1
    state = copy.deepcopy(loader.state_dict())
    state["files"]["listed"][9] ^= 1
    with pytest.raises(ValueError, match="damaged"):
        loader.load_state_dict(state)


def version_3_loader(folder):
    other = Folder(folder.path.with_name("other"), 5)
    both = data.ConcatDataset([folder.dataset(), data.Subset(other.dataset(), [3, 1])])
    return DataLoader(both, 3, shuffle=True, seed=0)


def test_states_of_format_version_3_always_load(folder):
    """Never write this fixture again. It was saved in mid-epoch, after day 2 had been appended."""
    saved = torch.load(TESTS / "fixtures" / "states-v3.pt", weights_only=True)
    folder.add(0, 2)
    (loader := version_3_loader(folder)).load_state_dict(saved["state"])
    assert saved["state"]["version"] == 3 and delivered(loader) == saved["rest"] != []
    with pytest.warns(UserWarning, match=MOVED):
        assert sorted(delivered(loader)) == [*days(0, 1, 2, 3, without=[301]), 501, 503]


def test_a_subset_of_other_rows_of_the_same_files_warns(folder):
    saving, same, other = (
        DataLoader(data.Subset(folder.dataset(), indices), 1)
        for indices in ([5, 1], [5, 1], [1, 6])
    )
    saving.exclude([0])
    same.load_state_dict(saving.state_dict())
    assert delivered(same) == [101]
    with pytest.warns(UserWarning, match="Subset of other rows"):
        other.load_state_dict(saving.state_dict())
