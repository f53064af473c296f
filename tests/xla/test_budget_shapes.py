"""`num_shapes` bounds how often XLA compiles."""

import pytest
import torch
import torch_xla
from budgets import budgeted, text_lengths
from torch_xla.debug import metrics

from liveloader import PadCollate

LENGTHS = text_lengths(300, 200)


def compilations(wrapper, hidden, epochs):
    """Of a whole training. A new `hidden` keeps earlier tests out of XLA's cache."""
    model = torch.nn.Embedding(len(LENGTHS) + 1, hidden).to(torch_xla.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    torch_xla.sync()
    before, seen = metrics.counter_value("UncachedCompile") or 0, []
    for _ in range(epochs):
        for batch, info in wrapper:
            optimizer.zero_grad()
            (model(batch["input_ids"]).square().sum(2) * batch["mask"]).mean().backward()
            optimizer.step()
            torch_xla.sync()
            seen += info.indices[info.mask].tolist()
    assert sorted(seen) == sorted(epochs * list(range(len(LENGTHS))))
    return metrics.counter_value("UncachedCompile") - before


@pytest.mark.parametrize("pad_last", [False, True])
def test_four_shapes_compile_four_times(on_device, pad_last):
    options = {"collate_fn": PadCollate(mask="mask"), "with_info": True, "pad_last": pad_last}
    loader = budgeted(LENGTHS, 800, {"num_shapes": 4}, **options)
    assert compilations(on_device(loader), hidden=11 + pad_last, epochs=3) == 4


def test_without_them_most_batches_are_compiled(on_device):
    loader = budgeted(LENGTHS, 800, collate_fn=PadCollate(mask="mask"), with_info=True)
    assert compilations(on_device(loader), hidden=13, epochs=1) > 8
