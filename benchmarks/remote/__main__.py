"""The workload's tables. `python -m benchmarks.remote --shards 32` makes a quick run."""

from __future__ import annotations

import argparse
import dataclasses
import gc
import importlib

from tests.servers import ServerProcess

from ..harness import WORKERS
from .contenders import BATCH, CONTENDERS, Contender, Setting, go_offline
from .corpus import KINDS, Corpus
from .measure import Epoch, Failure, bandwidth, check_once, first_epoch, in_process

_LATENCY = 0.02
_LIMIT = 100e6
_NEAR = 1.1
"""Within this factor of the least possible time, no other number of workers is tried."""
_RANKS = 8
_ATTEMPTS = 2
_ROUNDS_SECONDS = 2.0
"""No further round begins after so long."""


def _last_line(failure: Failure) -> str:
    return str(failure).strip().splitlines()[-1]


def _checked(contender: Contender, setting: Setting, server: ServerProcess) -> Epoch:
    """An epoch with each row once. A peer gets another try after a crash or a hang."""
    for attempts_left in reversed(range(1 if contender.is_ours else _ATTEMPTS)):
        try:
            epoch = first_epoch(contender, setting, server)
            break
        except Failure as crash:
            if not attempts_left:
                raise
            print(f"  ({contender.name} is run again, after {_last_line(crash)})")
    check_once(setting.corpus, epoch)
    return epoch


def _at_its_best(
    contender: Contender, setting: Setting, server: ServerProcess, rounds: int, floor: float = 0.0
) -> tuple[Setting, Epoch]:
    """The best number of workers, and its median epoch.

    From the setting's number, more are tried while they gain, and then fewer. An epoch of at most
    `floor` seconds ends the trial.
    """
    best = _checked(contender, setting, server)
    more = [count for count in contender.workers if count > setting.workers]
    fewer = [count for count in reversed(contender.workers) if count < setting.workers]
    for counts in (more, fewer):
        for count in counts:
            other = dataclasses.replace(setting, workers=count)
            if best.seconds <= floor:
                break
            try:
                epoch = _checked(contender, other, server)
            except Failure as failure:
                if contender.is_ours:
                    raise
                print(f"  ({contender.name} failed with {count} workers: {_last_line(failure)})")
                break
            if epoch.seconds >= best.seconds:
                break
            setting, best = other, epoch
        if setting.workers in more:
            break
    epochs = [best]
    while len(epochs) < rounds and sum(epoch.seconds for epoch in epochs) < _ROUNDS_SECONDS:
        epochs.append(_checked(contender, setting, server))
    return setting, sorted(epochs, key=lambda epoch: epoch.seconds)[len(epochs) // 2]


def _report(corpus: Corpus, contenders: list[Contender], rounds: int) -> None:
    print(
        f"\n{corpus.rows:,} rows of {corpus.kind} in {corpus.shards} shards, batch {BATCH}, "
        f"a cache of {corpus.cache_size / 1e6:.0f} MB, {_LATENCY * 1e3:.0f} ms a request"
    )
    with (
        ServerProcess(corpus.root, latency=_LATENCY) as unlimited,
        ServerProcess(corpus.root, latency=_LATENCY, bandwidth=_LIMIT) as limited,
    ):
        print(
            f"  {'A first epoch':<26}{'MB':>4}{'server':>11}{'workers':>9}{'epoch':>9}{'rows/s':>9}"
            f"{'first batch':>13}{'bytes by then':>15}{'in all':>8}{'shards a batch':>16}"
        )
        servers, ours = {"unlimited": unlimited, f"{_LIMIT / 1e6:.0f} MB/s": limited}, {}
        for contender in contenders:
            if contender.is_ours:
                ours[contender] = _epochs(contender, corpus, servers, rounds)
                continue
            try:
                _epochs(contender, corpus, servers, rounds)
            except Failure as failure:
                print(f"  {contender.name} failed: {failure}")

        rates = {name: bandwidth(each, corpus.files("parquet")) for name, each in servers.items()}
        plain = ", ".join(f"{rate / 1e6:,.0f} MB/s ({name})" for name, rate in rates.items())
        print(f"  A plain download: {plain}")
        for contender, results in ours.items():
            seconds = {name: epoch.seconds for name, (_, epoch) in results.items()}
            _against_bounds(contender, corpus, seconds, rates, unlimited, rounds)
            _ranks(contender, results["unlimited"][0], unlimited)


def _epochs(
    contender: Contender, corpus: Corpus, servers: dict[str, ServerProcess], rounds: int
) -> dict[str, tuple[Setting, Epoch]]:
    """Print a line for each server. Its trial begins where the one before has ended."""
    workers, results, size = WORKERS, {}, corpus.size(contender.format)
    for name, server in servers.items():
        # Behind the limit, no number of workers beats the line or the unlimited epoch.
        floor = _NEAR * max(size / _LIMIT, results["unlimited"][1].seconds) if results else 0.0
        setting = Setting(corpus, server.url, workers)
        setting, epoch = results[name] = _at_its_best(contender, setting, server, rounds, floor)
        workers = setting.workers
        print(
            f"  {contender.name:<26}{size / 1e6:4.0f}{name:>11}{workers:9}{epoch.seconds:7.2f} s"
            f"{corpus.rows / epoch.seconds:9,.0f}{epoch.first_seconds:11.2f} s"
            f"{epoch.first_bytes / size:15.1%}{epoch.bytes / size:8.0%}"
            f"{epoch.mixed_shards(corpus):16.1f}",
            flush=True,
        )
    return results


def _against_bounds(
    contender: Contender,
    corpus: Corpus,
    seconds: dict[str, float],
    rates: dict[str, float],
    server: ServerProcess,
    rounds: int,
) -> None:
    """Print our rate as a share of the server's or our better local one, whichever is lower."""
    size, local = corpus.size(contender.format), []
    for is_bounded in (True, False):
        setting = Setting(corpus, str(corpus.root), is_bounded=is_bounded)
        local.append(size / _at_its_best(contender, setting, server, rounds)[1].seconds)
    print(f"  {contender.name}")
    print(
        f"    from local files: {local[0] / 1e6:,.0f} MB/s with cache_size=, "
        f"{local[1] / 1e6:,.0f} without"
    )
    for name, time_taken in seconds.items():
        bounds = {"the server's": rates[name], "the local rate": max(local)}
        lower, rate = min(bounds, key=bounds.__getitem__), size / time_taken
        print(f"    {name}: {rate / 1e6:,.0f} MB/s, {rate / bounds[lower]:.0%} of {lower}")


def _ranks(contender: Contender, setting: Setting, server: ServerProcess) -> None:
    ranks = [dataclasses.replace(setting, rank=(rank, _RANKS)) for rank in range(_RANKS)]
    epochs = [first_epoch(contender, each, server) for each in ranks]
    check_once(setting.corpus, *epochs)
    most = max(epoch.bytes for epoch in epochs) * _RANKS / setting.corpus.size(contender.format)
    print(f"    each of {_RANKS} ranks fetches at most {most:.2f}× its share", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.remote")
    libraries = list(dict.fromkeys(contender.library for contender in CONTENDERS))
    parser.add_argument("--shards", type=int, default=200, help="(default: 200)")
    parser.add_argument("--rounds", type=int, default=3, help="for quick epochs (default: 3)")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=libraries)
    arguments = parser.parse_args()

    go_offline()
    contenders = []
    for contender in CONTENDERS:
        if contender.library not in arguments.libraries:
            continue
        if contender.is_installed:
            importlib.import_module(contender.library)  # which no epoch's time includes
            contenders.append(contender)
        else:
            print(f"\n{contender.library} is not installed, so it is skipped")
    gc.freeze()  # or each library would pay for collecting over the others' modules
    for kind in arguments.kinds:
        corpus = Corpus(kind, arguments.shards)
        taking_part = [contender for contender in contenders if kind in contender.kinds]
        for format in sorted({"parquet", *(contender.format for contender in taking_part)}):
            in_process(corpus.store, format)
        if any(contender.is_ours for contender in contenders):
            corpus.write_index()
        _report(corpus, taking_part, arguments.rounds)


if __name__ == "__main__":
    main()
