import ctypes
import functools
import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest

import planforge  # noqa: F401  it turns ONNX Runtime's telemetry off, before any test imports that
from planforge.planning.watcher import heed_interrupts
from tests.support.programs import find_program
from tests.support.warm.databases import remember_set_up

IN_MEMORY = "/dev/shm"


@functools.cache
def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def has_room(folder):
    """Whether it can hold the tests' files, some of which are programs."""
    if not os.access(folder, os.W_OK):
        return False
    found = os.statvfs(folder)
    return found.f_bavail * found.f_frsize > 4 << 30 and not found.f_flag & os.ST_NOEXEC


def pytest_configure():
    # The store and Dagster's databases wait for the disk after every write. Set TMPDIR to test on a disk.
    if "TMPDIR" not in os.environ and has_room(IN_MEMORY):
        os.environ["TMPDIR"] = tempfile.tempdir = IN_MEMORY
    # Containers often turn bytecode off, and each of the tests' processes would then compile planforge again.
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # or an S3 client without keys asks the network for some
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, on the other tests' cores


def pytest_sessionstart():
    heed_interrupts()  # as the command line does, which tests run in this process
    gc.set_threshold(100_000)  # a full collection walks all of Dagster, pandas and Numba


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if "dagster" in sys.modules:
        remember_set_up()
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    for marker in item.iter_markers("needs"):
        for program in marker.args:
            if not find_program(program):
                give_up = pytest.fail if os.environ.get("CI") else pytest.skip
                give_up(f"needs {program}, which is not installed")


@pytest.fixture(scope="session", autouse=True)
def warm_workers():
    if "planforge.targets.pipes" not in sys.modules:  # the runtime's tests must not need the pipeline
        yield None
        return
    from tests.support.warm.workers import serving

    with serving() as workers, workers.in_use():
        yield workers


@pytest.fixture(scope="session")
def samples():
    """A folder of models and caches made by others, which the repository does not hold."""
    default = Path(__file__).parents[2] / "shared" / "samples"
    folder = Path(os.environ.get("PLANFORGE_TEST_SAMPLES", default))
    if not folder.is_dir():
        pytest.skip("needs third-party sample files; name their folder in PLANFORGE_TEST_SAMPLES")
    return folder


@pytest.fixture
def project(tmp_path):
    from tests.support.projects import classifier_project  # the runtime's tests must not need the pipeline

    return classifier_project(tmp_path / "project")


@pytest.fixture(scope="session")
def _built_once(tmp_path_factory):
    from tests.support.projects import classifier_project

    folder = classifier_project(tmp_path_factory.mktemp("built"))
    assert {result.action for result in folder.build().values()} == {"built"}
    return folder


@pytest.fixture
def built(_built_once, tmp_path):
    """`project`, with its three engines built."""
    return _built_once.copy(tmp_path / "built")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    for name in ("DAGSTER_HOME", "PLANFORGE_PROJECT"):
        monkeypatch.delenv(name, raising=False)
