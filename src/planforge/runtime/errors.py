"""The errors that planforge raises. Each says what was found, what was expected and what to do.

They live in the runtime because it must stand alone; the other layers import them from here.
"""


class PlanforgeError(Exception):
    """A step could not do its job. The message is fit to show without a traceback."""

    exit_status = 1


class InputError(PlanforgeError, ValueError):
    """The call, the project file or an input that it names is wrong."""

    exit_status = 2


class TransientError(PlanforgeError):
    """A failure that says nothing about the step itself, such as a full disk."""


class UnreachableError(PlanforgeError):
    """A device did not answer, or stopped answering. The same request may work later."""


class BuildError(PlanforgeError):
    """TensorRT's builder gave up on a network."""


class ParseError(InputError):
    """TensorRT's parser refused a graph."""


class CrashError(PlanforgeError):
    """A worker's native code crashed."""
