"""Seeded streams are the same in every release. Never write these fixtures again."""

import json
import pickle

import PIL
import pytest
import streams
import torch
from helpers import TESTS

DIGESTS = json.loads((TESTS / "fixtures" / "streams.json").read_text())
# A resize has the pixels of the installed Pillow, and the fixtures were written with Pillow 13.
OTHER_PIXELS = {"photos", "two views", "policy"} if int(PIL.__version__.split(".")[0]) < 13 else ()


@pytest.mark.parametrize("name", DIGESTS)
def test_two_seeded_epochs(name):
    if name in OTHER_PIXELS:
        pytest.skip("this Pillow resizes in another order")
    assert streams.two_epochs(name) == DIGESTS[name]


def test_a_state_with_fused_augmentation_goes_on_as_it_did():
    saved = torch.load(TESTS / "fixtures" / "states-fused.pt", weights_only=True)
    for name, loader in streams.resumable().items():
        if name in OTHER_PIXELS:
            continue
        loader.load_state_dict(saved[name]["state"])
        wanted = saved[name]["epochs"]
        assert [streams.digest(loader) for _ in wanted] == wanted != []


def test_objects_that_were_pickled_with_the_release_still_work():
    pytest.importorskip("numpy._core", reason="NumPy 1.26.0 cannot unpickle NumPy 2's arrays")
    saved = pickle.loads((TESTS / "fixtures" / "objects.pickle").read_bytes())
    assert [info.indices.tolist() for _, info in saved["loader"]] == saved["next epoch"]
    assert saved["info"].indices.tolist() == saved["indices"]
    assert set(saved["identities"]) == set(saved["blocks"]) == set(range(20))
