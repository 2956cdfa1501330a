"""Plain reasons and remedies for a worker that ended without an answer."""

import signal
import textwrap

from planforge.runtime.errors import CrashError, InputError, PlanforgeError
from planforge.targets import ssh
from planforge.targets.settings import Connection
from planforge.targets.shell import interpreter

CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
CANNOT_RUN = (126, 127)


def died(target: str, status: int, last_output: str, plugins: bool = False) -> PlanforgeError:
    """`status` is an exit status or a negated signal. Shells and containers report a signal as 128 + n."""
    number = -status if status < 0 else status - 128
    if number == signal.SIGKILL:
        reason = (
            "was killed (status 137), most likely because the device ran out of memory. Set a smaller "
            "workspace for this target, or stop other programs on the device."
        )
    elif number in CRASHES:
        suspect = (
            "TensorRT, CUDA or a plugin. Check that each plugin was compiled for this TensorRT"
            if plugins
            else "TensorRT or CUDA. Check that the model works at the least and greatest shapes that it "
            "was given"
        )
        return CrashError(
            f"The worker of target {target} crashed with {signal.Signals(number).name} in native code: "
            f"{suspect}, and that `planforge doctor` passes.{_quoted(last_output)}"
        )
    elif 0 < number < signal.NSIG:
        reason = f"was stopped by signal {number} ({signal.strsignal(number)}). Try again."
    else:
        reason = f"ended with status {status} before it answered."
    return PlanforgeError(f"The worker of target {target} {reason}{_quoted(last_output)}")


def ended(target: str, connection: Connection, status: int, stderr: str) -> PlanforgeError:
    """The error for an ssh, container or Python process that exited before the worker answered."""
    if connection.ssh and (status == ssh.FAILURE_STATUS or status < 0):
        return ssh.explain(connection.ssh, stderr)
    if status in CANNOT_RUN:
        return cannot_start(target, connection, stderr)
    return died(target, status, stderr)


def cannot_start(target: str, connection: Connection, reason: str) -> InputError:
    settings = "python and command_prefix" if connection.command_prefix else "python"
    return InputError(
        f"Target {target} cannot start {interpreter(connection)}. Check its {settings}: it needs "
        f"Python 3.8 or later.{_quoted(reason)}"
    )


def too_old(target: str, connection: Connection, version: str) -> InputError:
    return InputError(
        f"{interpreter(connection)} of target {target} is Python {version}, and the worker needs 3.8 or "
        "later. Set the target's python to a newer one. A Jetson needs JetPack 5 or later."
    )


def _quoted(text: str) -> str:
    return "\n" + textwrap.indent(text, "  | ") if text else ""
