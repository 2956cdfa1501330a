"""The command line. Commands translate and decide nothing."""

import sys

from planforge import NEEDS_LINUX

if sys.platform == "win32":  # before any module can ask for fcntl
    sys.exit(f"error: {NEEDS_LINUX}")
