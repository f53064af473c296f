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
    many_files,
    pictures,
    processes,
    ranks,
    remote,
    sampling,
    trainers,
)
from .data import cifar10, recipe
from .harness import Options, hardware
from .sequences import budgets, mixture, packs, padding
from .wild import runner

USUAL = [
    runner.wild,
    fused.cifar,
    fused.table,
    pictures.photos,
    pictures.timm,
    pictures.strong,
    pictures.samplewise,
    processes.transport,
    processes.handwritten,
    processes.overhead,
    processes.seeded,
    live.edits,
    live.scale,
    live.resize,
    live.put_back,
    live.set_sampler,
    live.next_epoch,
    sampling.identities,
    sampling.reweight,
    sampling.negatives,
    budgets.budgets,
    packs.packing,
    mixture.mixture,
    files.files,
    files.opening,
    remote.remote,
    many_files.many_files,
    padding.padding,
    padding.tokens,
    ranks.ranks,
    footprint.startup,
    footprint.memory,
]
WORKLOADS = {
    workload.__name__: workload
    for workload in [*USUAL, accuracy.accuracy, trainers.trainers, many_files.many_files_in_full]
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--data", type=Path, help="a CIFAR-10 folder (default: random pixels)")
    parser.add_argument("--ratings", type=Path, help="a MovieLens file (default: made up)")
    parser.add_argument("--photos", type=Path, help="an ImageFolder of JPEGs (default: made up)")
    parser.add_argument("--rounds", type=int, default=3, help="the median is shown (default: 3)")
    parser.add_argument(
        "--pipelines",
        nargs="+",
        default=(),
        choices=runner.NAMES,
        metavar="NAME",
        help=f"the parts of wild to run, of {', '.join(runner.NAMES)} (default: all)",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")

    print(hardware())
    print(f"Images: {arguments.data or 'random pixels'}; median of {arguments.rounds} rounds")
    next(iter(DataLoader(cifar10(None, recipe()))))  # loads Numba, which `startup` measures
    paths = arguments.ratings, arguments.photos
    options = Options(arguments.data, arguments.rounds, *paths, tuple(arguments.pipelines))
    for workload in [WORKLOADS[name] for name in arguments.workloads] or USUAL:
        workload(options)


if __name__ == "__main__":
    main()
