"""The Lightning program that opens docs/frameworks.md runs as it is printed."""

import re

import pytest
from helpers import TESTS


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch")
def test_lightning_follows_the_new_batch_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for the Trainer's logs and checkpoints
    page = (TESTS.parent / "docs" / "frameworks.md").read_text()
    names = {"__name__": "manual"}
    exec(re.search(r"^```py\n(.*?)^```", page, re.M | re.S)[1], names)
    assert names["trainer"].global_step == 7
