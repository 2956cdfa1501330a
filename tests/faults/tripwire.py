"""Counts changes to files under a folder, across processes, and kills them all just before a chosen one.

Each worker runs this file's text, and `arm`, before its own program.
"""

import os
import signal
import sys

_CHANGES = {"os.rename", "os.remove", "os.symlink", "os.link", "os.mkdir", "os.rmdir", "os.chmod", "open"}


def arm(counter_file, root, fatal, victim):
    counter = os.open(counter_file, os.O_WRONLY | os.O_APPEND)

    def watch(event, arguments):
        if event not in _CHANGES or not any(str(each).startswith(root) for each in arguments[:2]):
            return
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        os.write(counter, b".")
        if os.fstat(counter).st_size == fatal:
            os.kill(victim, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
