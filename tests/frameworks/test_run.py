"""`python -m liveloader run`, against plain Python."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest
from helpers import TESTS

RUN = "-m", "liveloader", "run"


@pytest.fixture
def python(tmp_path):
    """Starts Python with these arguments, in a folder where `project/train.py` has this text."""

    def start(text, *words, paths=()):
        (tmp_path / "project").mkdir(exist_ok=True)
        (tmp_path / "project" / "train.py").write_text(textwrap.dedent(text))
        found = os.pathsep.join(map(str, [TESTS, TESTS.parent / "src", *paths]))
        env = {
            **os.environ,
            "PYTHONPATH": found,
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, *words], env=env, cwd=tmp_path, **pipes)

    return start


def outcome(process):
    with process:
        try:
            out, err = process.communicate(timeout=170)
        finally:
            process.kill()
    return process.returncode, out, err


def succeeded(process):
    code, out, err = outcome(process)
    assert code == 0, err
    return out, err


SURROUNDINGS = """
    import sys
    print(sys.argv, sys.path, sys.flags, sys.warnoptions, "torch" in sys.modules)
    print(__name__, __file__, __package__, sorted(globals()), sys.modules["sitecustomize"].MARK)
    if "--fail" in sys.argv:
        raise KeyError("the program's own")
    sys.exit(3)
"""


@pytest.mark.parametrize(
    "program",
    [
        ["project/train.py", "--seed", "x", "--", "-h", "--report", "-m"],
        ["-m", "project.train", "--fail", "--cache"],
        ["missing.py"],
    ],
    ids=["script", "module", "missing"],
)
def test_a_program_cannot_tell_it_from_python(python, tmp_path, program):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'the environment has its own'")
    flags, paths = ["-B", "-W", "ignore::UserWarning"], [tmp_path / "site"]
    wanted = outcome(python(SURROUNDINGS, *flags, *program, paths=paths))
    got = outcome(python(SURROUNDINGS, *flags, *RUN, "--seed", "1", *program, paths=paths))
    assert got == wanted and wanted[0] in (1, 2, 3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--cache", "plenty", "project/train.py"], "8GB"),
        (["--workers=2", "project/train.py"], "unrecognized arguments: --workers"),
        (["--report"], "name a script"),
    ],
)
def test_bad_arguments_are_refused_before_the_program_runs(python, words, message):
    code, out, err = outcome(python("print('it ran')", *RUN, *words))
    assert (code, out) == (2, "") and message in err


def test_ctrl_c_ends_it_as_it_ends_python_and_the_report_is_printed(python):
    text = """
        import time
        from liveloader import clone
        from torch.utils.data import DataLoader
        for batch in DataLoader(range(100), 4, num_workers=1):
            print("training", flush=True)
            time.sleep(100)
    """
    process = python(text, *RUN, "--report", "project/train.py")
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    code, _, err = outcome(process)
    assert code == -signal.SIGINT and err.count("  File ") == 1
    assert "KeyboardInterrupt" in err and "Delivered: 4 samples" in err


def test_the_report_has_every_loader_and_keeps_none_alive(python):
    text = """
        import multiprocessing, os, weakref
        from torch.utils.data import DataLoader
        from torchdata.stateful_dataloader import StatefulDataLoader
        from helpers import Numbers, Stream

        def child(count):
            list(DataLoader(Numbers(count), 64))

        if __name__ == "__main__":
            data = Numbers(11)
            list(DataLoader(data, 4, num_workers=1, persistent_workers=True))
            data = weakref.ref(data)
            assert data() is None and not multiprocessing.active_children()
            batches = iter(DataLoader(Numbers(12), 4))
            DataLoader(Numbers(13))
            list(batches)
            list(DataLoader(Stream(14)))
            list(StatefulDataLoader(Numbers(15)))
            for _ in range(12):
                list(DataLoader(Numbers(16)))
            import liveloader
            liveloader.diagnose(DataLoader(Numbers(19)))
            for count, method in ((17, "fork"), (18, "spawn")):
                process = multiprocessing.get_context(method).Process(target=child, args=[count])
                process.start()
                process.join()
    """
    _, err = succeeded(python(text, *RUN, "--report", "--cache=1MB", "project/train.py"))
    delivered = list(map(int, re.findall(r"Delivered: (\d+) samples", err)))
    assert delivered == [17, 18, 11, 12, 14, *[16] * 10]
    assert re.search(r"DataLoader of Numbers at \S*train.py:16\nIt was never iterated", err)
    assert "keeps nothing" in err and "2 more loaders at" in err
    assert "It stays torch's, since StatefulDataLoader " in err


def test_under_torchrun(python):
    text = """
        import torch.distributed as dist
        from helpers import Noisy
        from torch.utils.data import DataLoader, DistributedSampler

        dist.init_process_group("gloo")
        data = Noisy()
        (batch,) = DataLoader(data, 100, sampler=DistributedSampler(data))
        print(f"{batch}".replace("\\n", "") + "\\n", end="")
        list(DataLoader(data, 4, shuffle=True))
        dist.destroy_process_group()
    """
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    words = *torchrun, *meeting, *RUN, "--seed", "0", "--report", "project/train.py"
    (out, err), (again, _) = (succeeded(python(text, *words)) for _ in range(2))
    assert len(set(out.splitlines())) == 2 and set(out.splitlines()) == set(again.splitlines())
    assert err.count("liveloader, rank 0: ") == err.count("liveloader, rank 1: ") == 2
    assert err.count("seed= is left out, since its sampler takes no rank's share") == 2


SCRIPTS = {
    "timm": """
        import torch
        from timm.data import create_dataset, create_loader

        for multi in (False, True):
            torch.manual_seed(0)
            loader = create_loader(
                create_dataset("", PHOTOS), (3, 16, 16), 2, num_workers=1,
                device=torch.device("cpu"), use_multi_epochs_loader=multi,
            )
            print([(y.tolist(), x.sum().item()) for _ in range(2) for x, y in loader])
    """,
    "lightning": """
        import lightning
        from torch.utils.data import DataLoader
        from trainers import QUIET, Recording, labelled

        class Model(Recording, lightning.LightningModule):
            def train_dataloader(self):
                return DataLoader(labelled(12), 2, shuffle=True, num_workers=1)

        lightning.seed_everything(0)
        trainer = lightning.Trainer(max_epochs=2, devices=2, strategy="ddp", **QUIET)
        trainer.fit(model := Model())
        if trainer.is_global_zero:
            print(model.batches)
    """,
    "accelerate": """
        import torch
        from accelerate import Accelerator
        from torch.utils.data import DataLoader
        from trainers import labelled

        torch.manual_seed(0)
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(DataLoader(labelled(10), 4, shuffle=True, num_workers=1))
        print([(x.tolist(), loader.end_of_dataloader) for _ in range(2) for x, _ in loader])
        print([x.tolist() for x, _ in accelerator.skip_first_batches(loader, 1)])
    """,
    "transformers": """
        from torch.utils.data import StackDataset
        from trainers import labelled
        from transformers import Trainer, TrainingArguments
        import torch

        class Model(torch.nn.Linear):
            def forward(self, x, labels):
                print(x.tolist())
                return {"loss": super().forward(x[:, None].float()).mean()}

        x, labels = labelled(20).tensors
        data = StackDataset(x=x, labels=labels)
        arguments = TrainingArguments("out", use_cpu=True, save_steps=4, disable_tqdm=True)
        for checkpoint in (None, "out/checkpoint-4"):
            trainer = Trainer(Model(1, 1), arguments, train_dataset=data)
            trainer.train(checkpoint)
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_unedited_script_trains_on_the_same_batches(python, name):
    text = SCRIPTS[name].replace("PHOTOS", repr(str(TESTS / "fixtures" / "photos")))
    wanted, _ = succeeded(python(text, "project/train.py"))
    got, err = succeeded(python(text, *RUN, "--report", "project/train.py"))
    batches = [re.findall(r"^\[.*", out, re.M) for out in (got, wanted)]
    assert batches[0] == batches[1] != []
    assert err.count("Delivered: ") >= 2 and "stays torch's" not in err and "replaces" not in err
