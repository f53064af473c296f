from __future__ import annotations

import argparse
from pathlib import Path

from liveloader import DataLoader

from . import (
    accuracy,
    files,
    footprint,
    fused,
    live,
    pictures,
    processes,
    ranks,
    sampling,
    trainers,
)
from .data import cifar10, recipe
from .harness import Options, hardware

USUAL = [
    fused.cifar,
    fused.table,
    pictures.photos,
    pictures.strong,
    pictures.samplewise,
    processes.transport,
    processes.handwritten,
    processes.overhead,
    live.edits,
    live.scale,
    live.resize,
    sampling.identities,
    sampling.reweight,
    sampling.negatives,
    files.files,
    files.opening,
    ranks.ranks,
    footprint.startup,
    footprint.memory,
]
WORKLOADS = {
    workload.__name__: workload for workload in [*USUAL, accuracy.accuracy, trainers.trainers]
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--data", type=Path, help="a CIFAR-10 folder (default: random pixels)")
    parser.add_argument("--ratings", type=Path, help="a MovieLens file (default: made up)")
    parser.add_argument("--photos", type=Path, help="an ImageFolder of JPEGs (default: made up)")
    parser.add_argument("--rounds", type=int, default=3, help="the median is shown (default: 3)")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")

    print(hardware())
    print(f"Images: {arguments.data or 'random pixels'}; median of {arguments.rounds} rounds")
    next(iter(DataLoader(cifar10(None, recipe()))))  # loads Numba, which `startup` measures
    for workload in [WORKLOADS[name] for name in arguments.workloads] or USUAL:
        workload(Options(arguments.data, arguments.rounds, arguments.ratings, arguments.photos))


if __name__ == "__main__":
    main()
