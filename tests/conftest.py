import gc
import itertools
import multiprocessing
import os
import signal
import warnings

import pytest
from devices import CUDA, StandIn, send_bytes_to_the_cpu
from helpers import Numbers, numbers, seed_all
from hypothesis import HealthCheck, settings

from liveloader import DataLoader, uninstall
from liveloader._tree import slices

# Python 3.14's default, forkserver, imports torch anew in each worker and takes no local class.
# The tests of the other start methods name them.
if "fork" in multiprocessing.get_all_start_methods():
    multiprocessing.set_start_method("fork", force=True)

# A background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Whichever test first needs a kernel compiles it, and many expect nothing on stderr.
os.environ["LIVELOADER_COMPILE_NOTICE"] = "0"

_TESTS = itertools.count()
_QUIET = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=100, **_QUIET)
settings.register_profile("thorough", max_examples=2000, **_QUIET)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off all that is imported, since each pass would take a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _seeded():
    seed_all()


@pytest.fixture(autouse=True)
def _ignoring_warnings_of_versions():
    """These come with an old torch or a new Python. Filters in pyproject.toml lose to a test's."""
    warnings.filterwarnings("ignore", "torch .* cannot load a .pt file safely")
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """No test touches the user's own cache."""
    folder = tmp_path_factory.getbasetemp() / f"cache-{next(_TESTS)}"
    monkeypatch.setenv("LIVELOADER_CACHE", str(folder))
    return folder


@pytest.fixture
def uninstalled_after():
    yield
    uninstall()


@pytest.fixture(scope="session")
def image_kernels():
    """The kernels of deferred images are in use from the first sample, on a new machine too."""
    from deferring import load_kernels

    load_kernels()


@pytest.fixture(params=["inline", "fused inline", "threads", "processes", "persistent"])
def counting(request):
    """Makes a loader of the numbers below `count`, on each kind of workers in turn."""
    dataset = numbers if request.param in ("fused inline", "threads") else Numbers
    workers = {
        "threads": {"num_workers": 2},
        "processes": {"num_workers": 2},
        "persistent": {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 5},
    }.get(request.param, {})
    made = []

    def make(count, *args, **options):
        made.append(DataLoader(dataset(count), *args, **workers, **options))
        return made[-1]

    yield make
    for loader in made:
        loader.close()


@pytest.fixture(params=["NumPy", "kernel"])
def either_copy(request, monkeypatch):
    """Run a test with the kernels that copy slices, and again without them."""
    slices.load_kernels()
    if request.param == "NumPy":
        monkeypatch.setattr(slices, "kernels", None)
        monkeypatch.setattr(slices, "load", lambda *arguments: None)


@pytest.fixture
def prompt_listings(monkeypatch):
    """`refresh()` puts listings off once they have taken half a second, as on a busy machine."""
    monkeypatch.setattr("liveloader._loader.file_watch._FREE_SECONDS", 30)


@pytest.fixture
def stand_in(monkeypatch):
    return StandIn().install(monkeypatch)


@pytest.fixture(params=["stand-in", CUDA])
def gpu(request, monkeypatch):
    """The name of a GPU, or of the CPU while that runs a GPU's code with stand-ins for streams."""
    if request.param == "cuda":
        return "cuda"
    send_bytes_to_the_cpu(monkeypatch, request.getfixturevalue("stand_in"))
    return "cpu"
