"""No thread of ours is inside a library when Python finalizes, which would abort the process."""

import sys

import pytest
from helpers import run_script

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.platform != "linux", reason="it lists the threads in /proc")
def test_the_threads_of_our_gloo_group_have_ended(tmp_path):
    script = """
        import atexit, os, time

        def threads():
            return set(os.listdir("/proc/self/task"))

        @atexit.register  # before the imports, so that it runs last
        def count():
            deadline = time.monotonic() + 10  # a thread stays listed briefly after it is joined
            while ours & threads() and time.monotonic() < deadline:
                time.sleep(0.01)
            print(len(ours), len(ours & threads()))

        import torch.distributed as dist
        from liveloader._loader.process_groups import all_gather, whole_world

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        before = threads()
        assert all_gather(whole_world(), "a") == ["a"]
        ours = threads() - before
    """
    started, left = map(int, run_script(tmp_path, script).split())
    assert started > 0 and left == 0


def test_a_thread_that_computes_is_waited_for_and_a_stalled_one_is_not(tmp_path):
    script = """
        import sys, threading, time, torch
        from liveloader._workers import threads

        class SlowToFinalize:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        def fetch(task):
            begun.wait()
            if task == "stall":
                threading.Event().wait()
            end = time.thread_time() + 1
            while time.thread_time() < end:
                torch.ones(300, 300).matrix_power(9)
            print("computed")

        threads.STOP_TIMEOUT, begun = 0.01, threading.Barrier(3)
        pool = threads.ThreadPool(fetch, 2, 2, 0, None)
        pool.submit("stall", 0), pool.submit("compute", 1), begun.wait()
        sys.last_value = SlowToFinalize()
    """
    assert run_script(tmp_path, script) == "computed\n"
