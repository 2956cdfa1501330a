"""Being asked to stop."""

import signal


def heed_interrupts() -> None:
    """Tidy up on SIGTERM as on Ctrl-C.

    A shell ignores SIGINT for whatever it starts with `&`. That cannot stand: after each run Dagster gives
    SIGTERM the handler of SIGINT, and its server stops in good order only on the latter.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
