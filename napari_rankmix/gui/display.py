"""Detection of a missing display or Qt library, on which Qt would abort the process."""

import os
import sys
from ctypes.util import find_library
from importlib.util import find_spec

from napari_rankmix.domain.errors import DisplayUnavailableError


def require_display() -> None:
    """Raise `DisplayUnavailableError` unless a display, Qt's system libraries and a Qt binding are available."""
    if sys.platform == "linux" and not os.environ.get("QT_QPA_PLATFORM") and not os.environ.get("WAYLAND_DISPLAY"):
        if not os.environ.get("DISPLAY"):
            raise DisplayUnavailableError(
                "There is no display (DISPLAY is unset). Run rankmix review on a machine with a screen."
            )
        if missing_libraries := [name for name in ("EGL", "xcb-cursor", "xkbcommon-x11") if not find_library(name)]:
            raise DisplayUnavailableError(
                f"Missing system library lib{missing_libraries[0]}. On Debian or Ubuntu, run scripts/qt-libraries."
            )
    if not any(find_spec(binding) for binding in ("PyQt6", "PySide6")):
        raise DisplayUnavailableError(
            "No Qt binding (PyQt6 or PySide6) is installed. Install napari-rankmix with its qt extra."
        )
