"""The script that opens docs/ranks.md trains and resumes under torchrun."""

import os
import re
import subprocess
import sys

import pytest
import torch
from helpers import TESTS
from torch.utils.data import TensorDataset

from liveloader import DataLoader

TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
RENDEZVOUS = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"


def torchrun(folder):
    """What the folder's `train.py` prints on two CPU ranks, and the model that it saves."""
    env = {
        **os.environ,
        "PYTHONPATH": str(TESTS.parent / "src"),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, *TORCHRUN, *RENDEZVOUS, "train.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=env, **pipes) as process:
        try:
            out, err = process.communicate(timeout=170)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks
    assert process.returncode == 0, err
    model = torch.load(folder / "model.pt")
    (folder / "model.pt").unlink()
    return out, model


def trained_in_one_process():
    """The script's model after its 50 steps, each on the batches of both ranks together."""
    torch.manual_seed(0)
    dataset = TensorDataset(torch.rand(1024, 8), torch.randint(10, (1024,)))
    loader = DataLoader(dataset, 64, shuffle=True, seed=0)
    model = torch.nn.Linear(8, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y in [batch for _ in range(4) for batch in loader][:50]:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.slow
def test_it_trains_as_one_process_would_and_resumes_to_the_same_weights(tmp_path):
    page = (TESTS.parent / "docs" / "ranks.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"^```py\n(.*?)^```", page, re.M | re.S)[1])

    out, whole = torchrun(tmp_path)
    assert "Resuming" not in out
    torch.testing.assert_close(whole, trained_in_one_process())

    # The last checkpoint is from the middle of the third epoch, as if the run had died after it.
    state = torch.load(tmp_path / "checkpoint.pt")["loader"]
    assert (state["epoch"], state["position"]) == (2, 512)
    out, resumed = torchrun(tmp_path)
    assert out.count("Resuming after step 40") == 2
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
