"""A torch that lacks a private name costs speed, and changes no result."""

import pytest
import torch
from helpers import TorchLoader, assert_same
from torchvision import transforms
from vision import cifar

from liveloader import DataLoader


def test_transforms_run_as_written_if_their_hooks_cannot_be_seen(monkeypatch):
    dataset = cifar(transforms.ToTensor(), count=8)
    assert DataLoader(dataset, 4).report().path == "fused"
    monkeypatch.delattr(torch.nn.modules.module, "_global_forward_pre_hooks")
    with pytest.warns(UserWarning, match="has no _global_forward_pre_hooks") as caught:
        batches = list(loader := DataLoader(dataset, 4))
    assert len(caught) == 1 and loader.report().path != "fused"
    assert_same(batches, list(TorchLoader(dataset, 4)))
