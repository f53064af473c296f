"""Seeded streams are the same in every release. Never write these fixtures again."""

import json
import pickle

import pytest
import streams
import torch
from helpers import TESTS

DIGESTS = json.loads((TESTS / "fixtures" / "streams.json").read_text())


@pytest.mark.parametrize("name", DIGESTS)
def test_two_seeded_epochs(name):
    assert streams.two_epochs(name) == DIGESTS[name]


def test_a_state_with_fused_augmentation_goes_on_as_it_did():
    saved = torch.load(TESTS / "fixtures" / "states-fused.pt", weights_only=True)
    for name, loader in streams.resumable().items():
        loader.load_state_dict(saved[name]["state"])
        wanted = saved[name]["epochs"]
        assert [streams.digest(loader) for _ in wanted] == wanted != []


def test_objects_that_were_pickled_with_the_release_still_work():
    saved = pickle.loads((TESTS / "fixtures" / "objects.pickle").read_bytes())
    assert [info.indices.tolist() for _, info in saved["loader"]] == saved["next epoch"]
    assert saved["info"].indices.tolist() == saved["indices"]
    assert set(saved["identities"]) == set(saved["blocks"]) == set(range(20))
