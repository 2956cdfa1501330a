"""The command line. Commands translate and decide nothing."""

import gc
import sys

from planforge import NEEDS_LINUX

if sys.platform == "win32":  # before any module can ask for fcntl
    sys.exit(f"error: {NEEDS_LINUX}")

# Looking for cycles among the imports and the plan is a sixth of an idle build.
gc.set_threshold(200_000)
