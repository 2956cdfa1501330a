"""Locking a GPU across users, projects and processes.

Each GPU has three lock files. `use` is held exclusively by a benchmark and shared by all other jobs. A
benchmark holds `queue` while it waits, so that a stream of other jobs cannot starve it. A build holds
`tactics`, since two builds that time kernels at once would disturb each other's measurements.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Iterator

from planforge.runtime.errors import PlanforgeError
from planforge.runtime.messages import GpuAccess
from planforge.runtime.progress import Reporter

FOLDER_VARIABLE = "PLANFORGE_LOCK_DIR"
DEFAULT_FOLDER = "/tmp/planforge-locks"  # not $TMPDIR, which differs between users


@contextmanager
def gpu_turn(gpu: str, access: GpuAccess, reporter: Reporter) -> Iterator[None]:
    """Hold the locks of the GPU with this identity. Any wait for them is reported."""

    @contextmanager
    def holding(name: str, mode: int, obstacle: str) -> Iterator[None]:
        descriptor = _open(f"{gpu}.{name}")
        try:
            _acquire(descriptor, mode, f"Waiting for the GPU: {obstacle}", reporter)
            yield
        finally:
            os.close(descriptor)

    with ExitStack() as held:
        if access is GpuAccess.TIMES_TACTICS:
            held.enter_context(holding("tactics", fcntl.LOCK_EX, "another build is timing kernels on it"))
        with holding("queue", fcntl.LOCK_EX, "another job is ahead in the queue"):
            if access is GpuAccess.EXCLUSIVE:
                held.enter_context(holding("use", fcntl.LOCK_EX, "a benchmark needs it alone"))
            else:
                held.enter_context(holding("use", fcntl.LOCK_SH, "a benchmark is running on it"))
        yield


def gpu_identity(device: int) -> str:
    """The GPU's UUID, since its number depends on CUDA_VISIBLE_DEVICES. This makes no CUDA context."""
    handle, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    with suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1")
        failed = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(handle), device)
        if not (failed or driver.cuDeviceGetUuid(uuid, handle)):
            return uuid.raw.hex()
    return f"device-{device}"


def _acquire(descriptor: int, mode: int, waiting: str, reporter: Reporter) -> None:
    deadline = time.monotonic() + 0.2  # a job that passes through the queue holds it for an instant
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return
        time.sleep(0.02)
    reporter.log("info", waiting)
    reporter.progress(waiting, 0, 1)
    fcntl.flock(descriptor, mode)
    reporter.progress(waiting, 1, 1)


def _open(name: str) -> int:
    """Open a lock file that any user may have made. `flock` needs only the right to read it."""
    folder = Path(os.environ.get(FOLDER_VARIABLE, DEFAULT_FOLDER))
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    umask = os.umask(0)
    try:
        folder.mkdir(mode=0o1777, parents=True, exist_ok=True)
        try:
            return os.open(folder / name, flags | os.O_CREAT | os.O_EXCL, 0o444)
        except FileExistsError:  # in a sticky folder, Linux refuses O_CREAT on another user's file
            return os.open(folder / name, flags)
    except OSError as error:
        raise PlanforgeError(
            f"Cannot open the GPU's lock {folder / name}: {error.strerror}. Let every user write to that "
            f"folder, or set {FOLDER_VARIABLE} in the env of every target on this device."
        ) from error
    finally:
        os.umask(umask)
