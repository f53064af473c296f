"""Each example solves its problem, and its command line works."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import TESTS, TorchLoader, realdata
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from examples import common, many_files, recommender, relabel_cifar, replace_samples, two_models
from liveloader import CannotClone, DataLoader, TransformedDataset

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _one_thread():
    """These nets are too small to gain from more, and stall when the cores are shared."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """What `python -m examples.NAME` prints. It runs here, to spare the seconds of importing."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.delitem(sys.modules, f"examples.{name}", raising=False)
        runpy.run_module(f"examples.{name}", run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def cifar_folder(tmp_path):
    """Class c is noise around a colour of its own."""
    random = np.random.default_rng(0)
    for label, colour in enumerate(random.integers(0, 200, (10, 3))):
        for split, count in (("train", 13), ("test", 2)):
            (folder := tmp_path / "cifar" / split / str(label)).mkdir(parents=True)
            for number, noise in enumerate(random.integers(0, 20, (count, 32, 32, 3))):
                Image.fromarray((colour + noise).astype("u1")).save(folder / f"{number}.png")
    return tmp_path / "cifar"


def percentages(text):
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


def crops(image):
    """The nine that the digits' augmentation can give."""
    padded = (nn.functional.pad(image, [1] * 4) / 255 - 0.45) / 0.27
    return torch.stack([padded[:, y : y + 8, x : x + 8] for y in range(3) for x in range(3)])


def which_crops(images, originals):
    """Which crop of its original each image is. It must be one of them."""
    errors = (torch.stack([*map(crops, originals)]) - images[:, None]).abs().amax((2, 3, 4))
    assert errors.amin(1).max() < 1e-5
    return errors.argmin(1)


def in_order(loader):
    """An epoch of a loader with `with_info`, sorted by index."""
    images, labels, indices = map(
        torch.cat, zip(*((*b, i.indices) for b, i in loader), strict=True)
    )
    return images[indices.argsort()], labels[indices.argsort()]


def test_recovering_from_running_out_of_memory(command):
    output = command("out_of_memory", "--epochs", 2)
    assert re.findall(r"going on with (\d+)", output) == ["256", "128", "64", "32"]
    assert output.count("1437 samples, 1437 distinct, of 1437") == 2
    assert percentages(output)[0] > 50


def test_an_embedding_of_made_up_characters(command):
    pixels, learnt = percentages(command("embedding", "--epochs", 2))
    assert learnt > pixels + 10


def test_an_embedding_of_omniglot(command):
    output = command("embedding", "--omniglot", realdata().omniglot(), "--epochs", 3)
    pixels, learnt = percentages(output)
    assert learnt > pixels + 10


def test_pseudo_labels_of_made_up_characters(command):
    output = command("pseudo_labels", "--epochs", 2, "--workers", 1)
    untrained, _, learnt = percentages(output)
    assert learnt > untrained
    assert re.findall(r"batches of (\d+)", output) == ["64", "128"]


def test_a_recommender_of_made_up_items(command, tmp_path):
    users, items = recommender.made_up_ratings(500, 500, 40)
    rows = enumerate(zip(users.tolist(), items.tolist(), strict=True))
    (tmp_path / "u.data").write_text("".join(f"{u}\t{i}\t5\t{time}\n" for time, (u, i) in rows))
    popular, learnt = percentages(command("recommender", "--movielens", "u.data"))
    assert learnt > 1.5 * popular


def test_the_recommender_needs_no_file(command):
    popular, _ = percentages(command("recommender", "--epochs", 1))
    assert popular > 100 * 10 / 1400  # ten guesses among a user's unseen items


def test_many_files_in_a_process_of_its_own(cache_folder):
    arguments = [sys.executable, "-m", "examples.many_files"]
    done = subprocess.run(arguments, cwd=TESTS.parent, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    assert percentages(done.stdout)[-1] > 80  # a guess is right once in eight times
    assert "{(256, 8, 24)}" in done.stdout and "20 of 20 files" in done.stdout
    assert not cache_folder.exists()


def test_many_files_count_each_row_once_in_batches_of_one_shape(command, tmp_path):
    for number, count in enumerate([300, 7, 250]):
        vectors = torch.randn(count, 5).tolist()
        table = pa.table({"query": vectors, "document": vectors, "title": ["a"] * count})
        pq.write_table(table, tmp_path / f"{number}.parquet")
    output = command("many_files", "--files", "*.parquet", "--epochs", 2)
    assert output.count("of 557 documents") == 2 and "{(256, 8, 5)}" in output


def test_padding_has_no_part_in_the_masked_loss():
    assert (
        many_files.masked_mean(torch.tensor([1.0, 3, 50]), torch.tensor([True, True, False])) == 2
    )


@pytest.mark.parametrize("fuse", [True, False], ids=["threads", "processes"])
@pytest.mark.parametrize("repair", [replace_samples.per_sample, replace_samples.per_batch])
def test_just_the_misclassified_are_replaced_and_stay_augmented(repair, fuse, monkeypatch):
    images, labels = torch.randint(5, (90, 1, 8, 8), dtype=torch.uint8), torch.arange(90) % 10
    monkeypatch.setattr(replace_samples, "learn", lambda model, optimiser, x, y: y >= 3)
    dataset = TransformedDataset(TensorDataset(images.clone(), labels), common.AUGMENT_DIGIT)
    loader = DataLoader(dataset, 16, shuffle=True, num_workers=2, with_info=True, fuse=fuse)
    _, replaced = replace_samples.train(loader, repair, epochs=1)

    wrong = labels < 3
    assert replaced == {index for index in range(90) if wrong[index]}
    images[wrong] *= 60
    first, second = (which_crops(in_order(loader)[0], images) for _ in range(2))
    assert (first != second)[wrong].float().mean() > 0.6  # 8 in 9 are expected to


def test_replacing_helps_and_both_ways_agree(command):
    output = command("replace_samples", "--epochs", 3)
    untouched, per_sample, per_batch = percentages(output)
    assert per_sample == per_batch > untouched + 10
    assert "9 different crops" in output


@pytest.mark.parametrize("kind", [TorchLoader, DataLoader])
def test_two_models_get_their_sizes_while_the_callers_epoch_goes_on(kind):
    dataset = TensorDataset(torch.rand(20, 3), torch.arange(20))
    loader, unused = (
        kind(dataset, 5, shuffle=True, generator=torch.Generator().manual_seed(1)) for _ in range(2)
    )
    models, seen = [nn.Linear(3, 20), nn.Linear(3, 20)], []
    for model in models:
        model.register_forward_pre_hook(lambda m, x: seen.append((models.index(m), len(x[0]))))
    batches = iter(loader)
    first = next(batches)
    two_models.train_each(models, [8, 16], loader, epochs=2)
    assert seen == [(0, 8), (0, 8), (0, 4)] * 2 + [(1, 16), (1, 4)] * 2
    got, wanted = [first, *batches, *loader], [*unused, *unused]
    assert [y.tolist() for _, y in got] == [y.tolist() for _, y in wanted]


def test_two_models_refuse_what_has_no_batch_size():
    with pytest.raises(CannotClone):
        two_models.train_each([nn.Linear(3, 2)], [8], iter([]), epochs=1)


def test_two_models_learn_from_the_callers_class(command):
    output = command("two_models", "--epochs", 2)
    assert re.findall(r"ProjectLoader of (\d+)", output) == [str(1437 // 32), str(1437 // 128)]
    assert min(percentages(output)) > 30
    assert "batch size 64, and its order is kept: True" in output


@pytest.mark.parametrize(("way", "changes"), [("frozen", False), ("fresh", True)])
def test_both_ways_relabel_but_only_one_keeps_augmenting(way, changes):
    images, labels = torch.randint(256, (10, 1, 8, 8), dtype=torch.uint8), torch.arange(10)
    dataset = TransformedDataset(TensorDataset(images, labels), common.AUGMENT_DIGIT)
    loader = getattr(relabel_cifar, way)(dataset)
    first, second = (
        which_crops(x[y.argsort(descending=True)], images) for x, y in [*loader, *loader]
    )
    assert torch.equal(first, second) != changes


def test_frozen_augmentation_costs_test_accuracy(command, tmp_path):
    frozen_training, frozen_test, _, fresh_test = percentages(command("relabel_cifar"))
    assert frozen_training > 99 and fresh_test > max(90, frozen_test + 4)
    assert Image.open(tmp_path / "build" / "frozen-and-fresh.png").size == (700, 400)


def test_the_plot_shows_the_curves_under_their_names():
    curves = {"frozen": [(0.5, 0.25), (1, 0.5)], "fresh": [(0.25, 0.125), (0.875, 0.75)]}
    lines = relabel_cifar.plot(curves, "").axes[0].lines
    assert {line.get_label(): line.get_xydata().tolist() for line in lines} == {
        "frozen, training: 100.0%": [[1, 50], [2, 100]],
        "frozen, test: 50.0%": [[1, 25], [2, 50]],
        "fresh, training: 87.5%": [[1, 25], [2, 87.5]],
        "fresh, test: 75.0%": [[1, 12.5], [2, 75]],
    }


def test_cifar_comes_from_a_folder(command, cifar_folder):
    output = command("relabel_cifar", "--cifar10", cifar_folder, "--epochs", 6, "--plot", "a/b.svg")
    assert min(percentages(output)) > 30 and (cifar_folder.parent / "a" / "b.svg").exists()
    output = command("two_models", "--cifar10", cifar_folder)
    assert re.findall(r"ProjectLoader of (\d+)", output) == [str(130 // 32), str(130 // 128)]


@pytest.mark.parametrize("path", ["missing", "empty", "empty.csv", "words.csv"])
@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("demo", "--cifar10"),
        ("embedding", "--omniglot"),
        ("many_files", "--files"),
        ("recommender", "--movielens"),
        ("relabel_cifar", "--cifar10"),
        ("two_models", "--cifar10"),
    ],
)
def test_a_bad_path_is_named_without_a_traceback(command, tmp_path, name, option, path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty.csv").touch()
    (tmp_path / "words.csv").write_text("query,document\nthis,that\nhere,there\n")
    with pytest.raises(SystemExit, match=re.escape(str(tmp_path / path))):
        command(name, option, tmp_path / path)


def test_a_killed_language_model_resumes_on_another_world_size(command, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    output = command("language_model", "--before", 2, "--after", 3, "--kill-at", 34)
    assert "Killed after 34 steps, and resumed from step 30" in output
    assert "64 of 64 global batches are those of the undisturbed run" in output
    lines = re.findall(r"^ *(\d+) +(\d+) +(\[.*\]) +(\w+) (\S+) +(\w+) (\S+) ", output, re.M)
    steps, epochs, mixtures, batches, losses, other_batches, other_losses = zip(*lines, strict=True)
    assert batches == other_batches and len(set(batches)) == len(set(steps)) == 12
    losses, other_losses = np.float64(losses), np.float64(other_losses)
    assert other_losses == pytest.approx(losses, abs=0.01) and losses[-1] < losses[0] - 2
    stages = "[4, 1, 1]", "[8, 2, 2]", "[4, 4, 4]", "[8, 8, 8]", "[0, 16, 8]"
    assert tuple(dict.fromkeys(mixtures)) == stages and set(epochs) == {"0", "1", "2"}
