"""Dagster's web server and daemon, for one project."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from planforge.assets.automation.history import DagsterRunHistory
from planforge.assets.names import UNPREFIXED
from planforge.project.loader import PATH_VARIABLE
from planforge.project.schema import ProjectSettings
from planforge.resources.instance import dagster_home, open_instance
from planforge.runtime.errors import InputError
from planforge.runtime.files import write_atomically
from planforge.store.documents import encode
from planforge.store.store import Store

_LOOPBACK = "127.0.0.1"
_SECONDS_TO_STOP = 30
LOCATION = "planforge"


def serve(project: ProjectSettings, port: int) -> int:
    """Run until interrupted, and return an exit status."""
    _require_free(port)
    store = Store(project.store)
    with dagster_home(store) as home, _sole_server(home):
        # The instance is opened first, or the server and the daemon would both create its tables.
        with open_instance(store) as instance:
            DagsterRunHistory(instance, project, UNPREFIXED, location=LOCATION).fail_orphaned_runs()
        return _serve(project, port, home, store.cache.folder / "workspace.yaml")


@contextmanager
def _sole_server(home: Path) -> Iterator[None]:
    """Two daemons on one instance would take each other's runs from its queue."""
    try:
        held = FileLock(home / "planforge-ui.lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another `planforge ui` is serving {home.resolve()}. Use that one or, for another project, "
            "unset DAGSTER_HOME. To see two projects in one UI, load each with a `key_prefix`."
        ) from None
    with held:
        yield


def _serve(project: ProjectSettings, port: int, home: Path, workspace: Path) -> int:
    location = {"module_name": "planforge.assets.definitions", "location_name": LOCATION}
    write_atomically(workspace, encode({"load_from": [{"python_module": location}]}))
    options = ["-w", workspace.name, "--host", _LOOPBACK, "--port", str(port)]
    command = [sys.executable, "-m", "dagster", "dev", *options]
    environment = {**os.environ, "DAGSTER_HOME": str(home), PATH_VARIABLE: str(project.path)}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # or the daemon would outlive a closed terminal
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    server = subprocess.Popen(
        command, env=environment, cwd=workspace.parent, stdout=sys.stderr, start_new_session=True
    )
    try:
        return int(server.wait() != 0)
    except KeyboardInterrupt:
        server.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            server.wait(_SECONDS_TO_STOP)
        return 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)


def _require_free(port: int) -> None:
    try:
        socket.create_server((_LOOPBACK, port)).close()
    except OSError as error:
        raise InputError(
            f"Port {port} cannot be used: {error.strerror}. Choose another with --port."
        ) from None
