"""Compiled kernels on disk, which are compiled again when stale, damaged or out of reach."""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numba
import pytest
from helpers import run_script

import liveloader
from liveloader._kernels import store
from liveloader._kernels.jit import kernel
from liveloader._util.compile_clock import compiling


def double(number):
    return 2 * number


def triple(number):
    return 3 * number


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "_has_warned", False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield tmp_path


def call(function, number):
    """The result of a new dispatcher, as in a new process, and whether it came from the disk."""
    dispatcher = kernel(function)
    return dispatcher(number), bool(dispatcher.stats.cache_hits)


def stored(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flipped(data, share):
    at = int(share * (len(data) - 1))
    return data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


def test_a_damaged_kernel_is_compiled_and_stored_again(folder):
    assert [call(double, 4), call(double, 4)] == [(8, False), (8, True)]
    [file] = stored(folder)
    data = file.read_bytes()
    flips = [flipped(data, share) for share in (0, 0.1, 0.5, 1)]
    for damaged in [b"", data[:20], data[:-1], data + b"\0", bytes(len(data)), *flips]:
        file.write_bytes(damaged)
        assert [call(double, 4), call(double, 4)] == [(8, False), (8, True)]


@pytest.mark.parametrize(("function", "number"), [(triple, 4), (double, 4.0)])
def test_the_code_of_another_kernel_or_signature_is_not_run(folder, function, number):
    call(double, 4)
    [ours] = stored(folder)
    call(function, number)
    [other] = set(stored(folder)) - {ours}
    shutil.copy(other, ours)
    assert repr(call(double, 4)) == "(8, False)"


def test_code_without_bounds_checks_does_not_serve_a_run_with_them(folder, monkeypatch):
    call(double, 4)
    monkeypatch.setattr("numba.core.config.BOUNDSCHECK", 1)
    assert call(double, 4) == (8, False)


def test_only_compiling_our_kernels_is_timed(folder):
    def unsupported(number):
        return open(number)

    before = len(compiling.spans)
    call(double, 4), call(double, 4), numba.njit(triple)(4)
    assert len(compiling.spans) == before + 1
    with pytest.raises(numba.TypingError):
        call(unsupported, 4)
    assert compiling.busy_until < float("inf")


def test_a_place_that_cannot_be_read_or_written(folder):
    call(double, 4)
    [file] = stored(folder)
    file.unlink()
    file.mkdir()
    assert [call(double, 4), call(double, 4)] == [(8, False)] * 2
    assert stored(folder) == []


@pytest.mark.parametrize(
    "name", ["compiler.CompileResult._reduce", "codegen.CPUCodegen.magic_tuple"]
)
def test_a_numba_without_the_private_names_warns_once_and_compiles(folder, monkeypatch, name):
    monkeypatch.setattr(f"numba.core.{name}", None)
    with pytest.warns(RuntimeWarning, match="cannot keep its kernels") as caught:
        assert [call(double, 4), call(double, 4)] == [(8, False)] * 2
    assert len(caught) == 1


@pytest.fixture
def package(tmp_path):
    """The store in a package of its own, which imports no torch."""
    source, copy = Path(liveloader.__file__).parent, tmp_path / "copied" / "_kernels"
    kernels = (f"_kernels/{name}.py" for name in ("jit", "store", "folders", "sources", "codes"))
    for name in (*kernels, "_compat/numba.py", "_util/compile_clock.py", "_util/compile_notice.py"):
        (copy.parent / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / name, copy.parent / name)
    (copy / "__init__.py").touch()
    (copy / "part.py").write_text("from .jit import helper\noffset = helper(lambda: 10)\n")
    (copy / "whole.py").write_text(
        "from .jit import kernel\nfrom .part import offset\n"
        "@kernel\ndef add(number):\n    return number + offset()\n"
    )
    return copy


def start(package, numbers="1", before="", prefix=()):
    script = f"{before}\nfrom copied._kernels.whole import add\n"
    script += f"print(*map(add, [{numbers}]), len(add.stats.cache_hits))"
    command = [*prefix, sys.executable, "-B", "-W", "error", "-c", script]
    return subprocess.Popen(command, cwd=package.parents[1], stdout=subprocess.PIPE, text=True)


def output(process):
    return process.communicate()[0].strip()


@pytest.mark.slow
def test_a_change_to_a_helpers_file_is_noticed(package, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache := package.parent / "cache"))
    assert [output(start(package)) for _ in range(2)] == ["11 0", "11 1"]
    helper = package / "part.py"
    helper.write_text(helper.read_text().replace("10", "20"))
    assert output(start(package)) == "21 0"
    assert len(stored(cache)) == 1


@pytest.mark.slow
def test_processes_that_compile_at_once_keep_all_their_kernels(package, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(package.parent / "cache"))
    processes = [start(package, numbers) for numbers in ("1", "1.5", "1")]
    assert [output(process).split()[0] for process in processes] == ["11", "11.5", "11"]
    assert output(start(package, "1, 1.5")) == "11 11.5 2"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("setpriv"), reason="root could write to any folder")
@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_read_only_folder_serves_a_user_with_another_home(package, monkeypatch, is_chosen):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(package.parent / "cache") * is_chosen)
    assert output(start(package)) == "11 0"
    for path in package.parent.rglob("*"):
        path.chmod(0o555)
    monkeypatch.setenv("XDG_CACHE_HOME", str(home := package.parents[1] / "home"))
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] * (os.getuid() == 0)
    assert output(start(package, "1, 1.5", prefix=unprivileged)) == "11 11.5 1"
    assert len(stored(home)) == 1  # only the new signature, which shows that the rest is read-only


def test_a_full_disk_fails_nothing_and_leaves_nothing(package, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache := package.parent / "cache"))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"
    assert output(start(package, before=limit)) == "11 0"
    assert stored(cache) == []


@pytest.mark.slow
def test_an_install_with_nowhere_to_write_works(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()  # not even root can make a folder below a file
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(file))
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    script = f"""
        from pathlib import Path
        from liveloader import DataLoader
        from liveloader._kernels import folders
        from vision import cifar, recipe

        folders.PACKAGE_FOLDER = Path({str(file)!r}, "__pycache__")
        loader = DataLoader(cifar(recipe()), 20)
        print(tuple(next(iter(loader))[0].shape), loader.report().path)
        print(set(folders.locations.values()))
    """
    assert run_script(tmp_path, script) == "(20, 3, 32, 32) fused\n{None}\n"
