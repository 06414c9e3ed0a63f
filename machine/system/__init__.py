"""All that differs between operating systems, but for what the engine has in system.h."""

import os
import sys

from rowband.machine.errors import GeometryError
from rowband.machine.system.common import System
from rowband.machine.system.kernel_files import count

if sys.platform == "win32":
    from rowband.machine.system.windows import Windows as _This
elif sys.platform == "darwin":
    from rowband.machine.system.macos import MacOS as _This
else:
    from rowband.machine.system.linux import Linux as _This

system: System = _This()


def threads_from_environment() -> int | None:
    """ROWBAND_NUM_THREADS, else OMP_NUM_THREADS, which is not ours to reject."""
    own = os.environ.get("ROWBAND_NUM_THREADS", "").strip()
    if own and not count(own):
        raise GeometryError(f"ROWBAND_NUM_THREADS={own!r} must be a whole number of at least 1")
    return count(own or os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()) or None
