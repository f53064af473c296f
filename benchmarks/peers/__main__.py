from __future__ import annotations

import argparse
from pathlib import Path

from ..harness import Options, hardware
from . import report
from .race import race
from .work import TITLES, prepared


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(TITLES)}")
    parser.add_argument("--data", type=Path, help="a CIFAR-10 folder (default: random pixels)")
    parser.add_argument("--photos", type=Path, help="an ImageFolder of JPEGs (default: made up)")
    parser.add_argument("--rounds", type=int, default=3, help="the median is shown (default: 3)")
    parser.add_argument(
        "--chart", type=Path, default="build/peers.png", help="a PNG (default: %(default)s)"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(TITLES):
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(TITLES)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for folder in (arguments.data, arguments.photos):
        if folder is not None and not folder.is_dir():
            parser.error(f"there is no folder {folder}")

    options = Options(arguments.data, arguments.rounds, photos=arguments.photos)
    results = {}
    for name in arguments.workloads or TITLES:
        with prepared(name, options) as work:
            results[name] = race(work, options.rounds)

    print(hardware())
    print(
        f"CIFAR-10: {options.data or 'random pixels'}; photos: {options.photos or 'made up'}; "
        f"median of {options.rounds} rounds"
    )
    print(f"\n{report.table(results)}\n\n{report.notes(results)}", flush=True)
    report.chart(results, arguments.chart)
    print(f"\nThe chart is {arguments.chart}")


if __name__ == "__main__":
    main()
