"""Turns on a GPU. A worker's request fails here once it has its turn, since its engine is not there."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from planforge.runtime import messages
from planforge.runtime.errors import PlanforgeError
from planforge.runtime.messages import GpuAccess
from planforge.runtime.progress import SILENT
from planforge.runtime.worker.lock import gpu_identity, gpu_turn
from tests.targets.watching import Recorder, eventually

SHARED, TACTICS, ALONE = GpuAccess.SHARED, GpuAccess.TIMES_TACTICS, GpuAccess.EXCLUSIVE
PLAN = messages.Plan(Path("/absent.engine"))
NETWORK = messages.Network(messages.Graph(Path("/absent.onnx")), ())


class Contender:
    """A job that takes its turn as soon as it can, and leaves at once."""

    def __init__(self, access, order, gpu="a"):
        self.heard = Recorder()
        self.thread = threading.Thread(target=self._run, args=(access, order, gpu), daemon=True)
        self.thread.start()
        eventually(lambda: self.heard.logs or not self.thread.is_alive())

    def _run(self, access, order, gpu):
        with gpu_turn(gpu, access, self.heard):
            order.append(access)


@pytest.mark.parametrize("first", GpuAccess)
@pytest.mark.parametrize("second", GpuAccess)
def test_benchmarks_have_the_gpu_alone_and_builders_take_turns(first, second):
    order = []
    with gpu_turn("a", first, SILENT):
        contender = Contender(second, order)
        waited = not order
    contender.thread.join()
    assert waited == (ALONE in (first, second) or first == second == TACTICS)
    assert order == [second]


def test_another_gpu_is_free():
    order = []
    with gpu_turn("a", ALONE, SILENT):
        Contender(ALONE, order, gpu="b")
        assert order == [ALONE]


def test_later_jobs_do_not_starve_a_benchmark():
    order = []
    with gpu_turn("a", SHARED, SILENT):
        contenders = [Contender(ALONE, order), Contender(SHARED, order)]
        assert not order
    for contender in contenders:
        contender.thread.join()
    assert order == [ALONE, SHARED]


def test_every_user_can_take_the_lock_whatever_the_first_ones_umask(tmp_path):
    umask = os.umask(0o077)
    try:
        with gpu_turn("a", TACTICS, SILENT):
            pass
    finally:
        os.umask(umask)
    assert stat.S_IMODE((tmp_path / "locks").stat().st_mode) == 0o1777
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "locks").iterdir()} == {0o444}


@contextmanager
def started_during(access, worker, request):
    with ThreadPoolExecutor() as pool, gpu_turn(gpu_identity(0), access, SILENT):
        yield pool.submit(worker.ask, request)


@pytest.mark.parametrize(
    ("held", "request_"),
    [(SHARED, messages.Benchmark(PLAN)), (ALONE, messages.Build(NETWORK, messages.Typing(strong=True)))],
)
def test_a_worker_says_that_it_waits_and_then_goes_on(local, heard, held, request_):
    with started_during(held, local(), request_) as job:
        assert eventually(lambda: heard.said("info"))[0].startswith("Waiting for the GPU: a benchmark")
        assert not job.done()
    assert isinstance(job.exception(), PlanforgeError)
    assert [done for task, done, _ in heard.steps if task.startswith("Waiting")] == [0, 1]


def test_probes_and_host_requests_do_not_wait(local, stunts):
    with gpu_turn(gpu_identity(0), ALONE, SILENT):
        assert local().ask(stunts.Echo(1)) == 1
        assert local().ask(messages.Probe()).fingerprint.runtime == "rtx"


@pytest.mark.gpu
def test_a_gpu_is_known_by_its_uuid():
    assert len(bytes.fromhex(gpu_identity(0))) == 16
