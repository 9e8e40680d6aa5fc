"""The clock of a file system, which may differ from the local clock."""

import os
import tempfile
import time
from pathlib import Path


def get_filesystem_time(directory: Path) -> float:
    """Return the current Unix time by the clock that sets mtimes in `directory`; local time if it is not writable."""
    try:
        with tempfile.TemporaryFile(dir=directory) as probe:
            return os.fstat(probe.fileno()).st_mtime
    except OSError:
        return time.time()
