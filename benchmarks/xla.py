"""Behind PyTorch/XLA's `MpDeviceLoader`. It needs the environment of requirements-xla.txt."""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from liveloader import DataLoader, FileDataset, Negatives

from .data import cifar10, recipe
from .harness import WORKERS, Options, behind_wrapper, epoch_of, hardware

_FILES, _ROWS_EACH, _WIDTH = 100, 2_000, 32


def _compare(title: str, dataset: Any, options: Options, **arguments: Any) -> None:
    import torch_xla
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    device = torch_xla.device()
    for workers in (0, WORKERS):
        loader = DataLoader(
            dataset, shuffle=True, num_workers=workers, seed=0, pad_last=True, **arguments
        )
        behind_wrapper(
            f"{title}, {workers} workers",
            len(dataset),
            options.rounds,
            alone=epoch_of(loader),
            ready=epoch_of(MpDeviceLoader(list(loader), device)),
            wrapped=epoch_of(MpDeviceLoader(loader, device)),
        )


def cifar(options: Options) -> None:
    _compare("The CIFAR-10 recipe", cifar10(options.data, recipe()), options, batch_size=128)


def files(options: Options) -> None:
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number in range(_FILES):
            x = generator.random((_ROWS_EACH, _WIDTH), np.float32)
            np.savez(folder / f"{number}.npz", x=x, label=generator.integers(100, size=_ROWS_EACH))
        _compare(
            f"{_FILES} files, 4 negatives of another label",
            FileDataset(folder / "*.npz", cache_dir=folder / "cache"),
            options,
            batch_size=1024,
            negatives=Negatives(4, differ="label"),
            with_info=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.xla")
    parser.add_argument("--data", type=Path, help="a CIFAR-10 folder (default: random pixels)")
    parser.add_argument("--rounds", type=int, default=3, help="the median is shown (default: 3)")
    arguments = parser.parse_args()

    # Set before torch_xla is imported, so that it looks for no TPU and asks no metadata server.
    os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
    import torch_xla

    print(f"{hardware()}, torch_xla {torch_xla.__version__} on its CPU device")
    print(f"Images: {arguments.data or 'random pixels'}; median of {arguments.rounds} rounds")
    for workload in (cifar, files):
        workload(Options(arguments.data, arguments.rounds))


if __name__ == "__main__":
    main()
