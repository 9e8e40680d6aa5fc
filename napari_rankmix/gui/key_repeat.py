"""Discrimination of new key presses from the auto-repeat of a held key."""

import time
from dataclasses import dataclass

from qtpy.QtCore import QEvent, Qt
from qtpy.QtGui import QKeyEvent

MAX_RELEASE_GAP_MS = 20
"""X11 and remote desktops repeat a key as release and press pairs, which Qt does not always flag as auto-repeat.
A finger takes at least twice this long to press a key again."""
MAX_REPEAT_DELAY_MS = 1000
"""After this long without an event, a key whose release was never delivered counts as released."""


@dataclass
class Keystroke:
    """One physical press of a key, with its repeats and its release."""

    is_captured: bool
    """Whether the review shortcuts had the focus when it began."""
    is_repeating: bool = False
    is_down: bool = True
    last_event_ms: float = 0


class KeystrokeTracker:
    """Assigns key events to keystrokes."""

    def __init__(self) -> None:
        self._keystrokes: dict[int, Keystroke] = {}

    def track_event(self, event: QKeyEvent, has_focus: bool) -> Keystroke:
        """Return the keystroke of a KeyPress or KeyRelease `event`; a new one is captured if `has_focus`.

        A press that Qt propagates to a parent widget belongs to the keystroke of its first delivery.
        """
        # The platform's timestamp is immune to a busy UI thread. Synthesized events have none.
        time_ms = event.timestamp() or 1000 * time.monotonic()
        keystroke, is_press = self._keystrokes.get(event.key()), event.type() == QEvent.Type.KeyPress
        if keystroke is None or (is_press and not _is_repeat(keystroke, event, time_ms)):
            keystroke = self._keystrokes[event.key()] = Keystroke(has_focus, is_repeating=event.isAutoRepeat())
        elif is_press:
            keystroke.is_repeating = True
        keystroke.is_down, keystroke.last_event_ms = is_press, time_ms
        return keystroke


def _is_repeat(keystroke: Keystroke, event: QKeyEvent, time_ms: float) -> bool:
    # macOS delivers no release while Command, which Qt calls Control, is held.
    is_held = keystroke.is_down and not event.modifiers() & Qt.KeyboardModifier.ControlModifier
    max_gap_ms = MAX_REPEAT_DELAY_MS if is_held else MAX_RELEASE_GAP_MS
    return event.isAutoRepeat() or 0 <= time_ms - keystroke.last_event_ms <= max_gap_ms
