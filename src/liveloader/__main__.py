"""The command line: `python -m liveloader` with `diagnose`, `run`, `index` or `compile`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import importlib.util
import json
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from ._install.launching import launch

_FOUND, _FAILED = 1, 2


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m liveloader")
    commands = parser.add_subparsers(required=True, dest="command")
    run = _add_run(commands)
    _add_index(commands)
    commands.add_parser(
        "compile",
        help="compile all kernels for this processor beforehand, as for a container image",
        epilog="They are stored beside the package, or in NUMBA_CACHE_DIR if that is set. It "
        "exits with 2 if they cannot be stored.",
    )
    command = commands.add_parser(
        "diagnose",
        help="find what is slow or wrong in a loader",
        epilog="It exits with 1 on a finding, and with 2 if it could not do all of its checks.",
    )
    command.add_argument(
        "target",
        help="file.py:name or module:name, of a loader or of a function that returns one. The "
        "file is imported, so its training should be under if __name__ == '__main__'",
    )
    command.add_argument("--training", action="store_true", help="also check that batches mix")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.add_argument("--sheet", type=Path, metavar="FILE.png", help="save a contact sheet")
    if sys.argv[1:2] == ["run"]:
        _run(run, sys.argv[2:])
    arguments = parser.parse_args()
    if arguments.command == "compile":
        return _compile()
    return _index(arguments) if arguments.command == "index" else _diagnose(arguments, command)


def _compile() -> int:
    from ._fetch.precompiling import CannotStore, compile_all
    from ._util.compile_notice import SWITCH

    os.environ[SWITCH] = "0"  # it would advise this very command
    try:
        compile_all(lambda line: print(_printable(line), flush=True))
    except CannotStore as error:
        print(error, file=sys.stderr)
        return _FAILED
    return 0


def _add_index(commands: Any) -> None:
    index: argparse.ArgumentParser = commands.add_parser(
        "index",
        help="write the row counts and types of files, for FileDataset(index=...)",
        argument_default=argparse.SUPPRESS,
    )
    index.add_argument("paths", nargs="+", metavar="PATH", help="a file, folder, glob or URL")
    index.add_argument("-o", "--output", required=True, metavar="FILE", help="a path or a URL")
    add = index.add_argument_group(
        "FileDataset's options, which the dataset must repeat"
    ).add_argument
    for name in ("format", "dtype", "encoding", "delimiter", "decimal", "thousands", "escape"):
        add(f"--{name}", metavar="TEXT")
    for name in ("columns", "text-columns", "names", "missing"):
        add(f"--{name}", nargs="+", metavar="NAME")
    add("--skip-lines", type=int, metavar="N")
    add("--no-quoted", dest="quoted", action="store_false")
    add("--keep-blank-lines", action="store_true")
    add = index.add_argument_group("FileDataset's options for this run").add_argument
    add("--partitioning", choices=["hive"])
    add("--window", type=int, metavar="N")
    add("--max-decoded-bytes", type=int, metavar="N")
    add("--cache-dir", metavar="FOLDER")
    add("--cache-size", metavar="SIZE", help="the most disk space to use meanwhile")
    add("--storage-options", type=json.loads, metavar="JSON")


def _index(arguments: argparse.Namespace) -> int:
    from ._files.index_command import write_index

    options = {name: value for name, value in vars(arguments).items() if name != "command"}
    try:
        print(write_index(**options))
    except (OSError, ValueError, ImportError) as error:
        print(error, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return _FAILED
    return 0


def _add_run(commands: Any) -> argparse.ArgumentParser:
    run: argparse.ArgumentParser = commands.add_parser(
        "run",
        help="run a program with all of its DataLoaders live",
        usage="%(prog)s [--cache SIZE] [--seed N] [--report] (train.py | -m module) [ARGS ...]",
        epilog="All that follows the script or the module is the program's own.",
        allow_abbrev=False,
    )
    run.add_argument("--cache", metavar="SIZE", help="give each loader a cache, such as 8GB")
    run.add_argument("--seed", type=int, metavar="N", help="derive each loader's seed= from N")
    run.add_argument("--report", action="store_true", help="print each loader's report at exit")
    return run


def _run(parser: argparse.ArgumentParser, words: list[str]) -> NoReturn:
    # argparse would also read the program's arguments, so ours are split off first.
    count = 0
    while count < len(words) and words[count].startswith(("--", "-h")) and words[count] != "--":
        count += 2 if words[count] in ("--cache", "--seed") else 1
    options, program = vars(parser.parse_args(words[:count])), words[count:]
    if program in ([], ["--"], ["-m"]):
        parser.error("name a script, or a module after -m")
    report = options.pop("report")
    try:
        launch(program, {k: v for k, v in options.items() if v is not None}, report=report)
    except (ValueError, NotImplementedError) as error:
        parser.error(str(error))


def _diagnose(arguments: argparse.Namespace, command: argparse.ArgumentParser) -> int:
    from . import contact_sheet, diagnose  # most of the library, which `run` need not wait for

    try:
        with contextlib.redirect_stdout(sys.stderr):  # the user's prints would spoil the JSON
            loader = _find(arguments.target, command)
            diagnosis = diagnose(loader, arguments.training)
        print(
            json.dumps(diagnosis.to_dict(), indent=2) if arguments.json else _printable(diagnosis)
        )
        if arguments.sheet is not None:
            with contextlib.redirect_stdout(sys.stderr):
                contact_sheet(loader).save(arguments.sheet)
    except Exception:
        traceback.print_exc()
        return _FAILED
    return _FOUND if diagnosis.findings else _FAILED if diagnosis.unfinished else 0


def _printable(value: object) -> str:
    encoding = sys.stdout.encoding or "ascii"
    return str(value).encode(encoding, "replace").decode(encoding)


def _find(target: str, parser: argparse.ArgumentParser) -> Any:
    source, _, name = target.rpartition(":")
    if not (source and name):
        parser.error(f"expected file.py:name, but got {target!r}")
    if source.endswith(".py") and not Path(source).is_file():
        parser.error(f"there is no file {source}")
    sys.argv = [source]  # the file may parse arguments of its own
    module = _run_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        parser.error(f"{source} has no {name} once it is imported. Name a function that makes it")
    return found() if callable(found) and not isinstance(found, Iterable) else found


def _run_file(path: Path) -> Any:
    """Import a file as a module that workers can import too, unless its name is taken."""
    sys.path.insert(0, str(path.resolve().parent))
    name = path.stem if path.stem not in sys.modules else f"diagnosed_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    sys.exit(main())
