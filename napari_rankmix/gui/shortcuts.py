"""The review shortcuts. Within their scope most keys are withheld from napari, whose own bindings delete layers."""

from collections.abc import Callable, Sequence
from functools import partial

from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtGui import QKeyEvent, QKeySequence
from qtpy.QtWidgets import QApplication, QDialog, QFormLayout, QKeySequenceEdit, QPushButton, QWidget

from napari_rankmix.gui.focus_scope import FocusScope
from napari_rankmix.gui.key_repeat import KeystrokeTracker
from napari_rankmix.gui.widgets import create_button, create_column, create_label, create_row, escape_tooltip
from napari_rankmix.workspace.preferences import load_key_bindings, rebind_key, save_preferences

NAPARI_KEYS = ("Ctrl+Q", "Ctrl+W", "Ctrl+O", "Ctrl+Shift+O", "Ctrl+,", "Ctrl+Shift+C", "Ctrl+Shift+P")
"""Passed on to napari, as are the Alt combinations that open menus, unless the reviewer has bound them."""
REPEATABLE_ACTIONS = ("zoom in", "zoom out", "next", "back")
"""The only actions that auto-repeat: a held key must never label a series of tiles."""
KEY_EVENT_TYPES = (QEvent.Type.KeyPress, QEvent.Type.KeyRelease, QEvent.Type.ShortcutOverride)
MODIFIER_KEYS = (Qt.Key.Key_Shift, Qt.Key.Key_Control, Qt.Key.Key_Alt, Qt.Key.Key_Meta)
KEY_ABBREVIATIONS = {"Return": "Enter", "Right": "→", "Left": "←", "Down": "↓", "Up": "↑"}


class ShortcutFilter(QObject):
    """An application-wide event filter that runs `actions`, by name, for key presses within `scope`."""

    def __init__(
        self,
        parent: QWidget,
        scope: FocusScope,
        slide_classes: Sequence[str],
        tile_classes: Sequence[str],
        actions: dict[str, Callable[[], object]],
        set_peeking: Callable[[bool], None],
    ) -> None:
        super().__init__(parent)
        self._parent_widget, self._set_peeking = parent, set_peeking
        self._slide_classes, self._tile_classes = slide_classes, tile_classes
        self._scope, self._tracker = scope, KeystrokeTracker()
        self._actions = actions | {"help": self._show_help}
        self._buttons: list[tuple[QPushButton, str, str]] = []
        self.reload_bindings()
        QApplication.instance().installEventFilter(self)

    def detach(self) -> None:
        """Remove the event filter from the application."""
        QApplication.instance().removeEventFilter(self)

    def reload_bindings(self) -> None:
        """Read the key bindings again, and update the buttons' captions."""
        self.bindings = load_key_bindings(self._slide_classes, self._tile_classes)
        self._action_by_key = {
            QKeySequence(key).toString(): action for action, binding in self.bindings.items() for key in binding.keys
        }
        for button, action, text in self._buttons:
            self.set_caption(button, action, text)

    def create_button(self, action: str, text: str) -> QPushButton:
        """Return a button that runs `action` and displays its key."""
        button = create_button("", lambda: self._actions[action]())
        self._buttons.append((button, action, text))
        self.set_caption(button, action, text)
        return button

    def format_key(self, action: str) -> str:
        """Return the first key of `action` as the platform spells it; empty if it has none."""
        keys = self.bindings[action].keys
        key = QKeySequence(keys[0]).toString(QKeySequence.SequenceFormat.NativeText) if keys else ""
        return KEY_ABBREVIATIONS.get(key, key)

    def set_caption(self, button: QPushButton, action: str, text: str) -> None:
        """Caption `button` with `text` and the key of `action`, whose description becomes the tooltip."""
        button.setText(f"{text} [{self.format_key(action)}]".replace(" []", "").strip().replace("&", "&&"))
        button.setToolTip(escape_tooltip(self.bindings[action].description))

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        event_type = event.type()
        if event_type == QEvent.Type.WindowDeactivate and watched is self._parent_widget:
            self._set_peeking(False)
        elif event_type == QEvent.Type.MouseButtonPress and isinstance(watched, QWidget):
            self._scope.handle_mouse_press(watched)
        elif event_type in KEY_EVENT_TYPES and isinstance(watched, QWidget):
            return self._handle_key(watched, event)
        return False

    def _handle_key(self, receiver: QWidget, event: QKeyEvent) -> bool:
        """Run the action of `event`, if any, and return whether the event is consumed."""
        key_sequences = _list_key_sequences(event)
        action = next((self._action_by_key[key] for key in key_sequences if key in self._action_by_key), None)
        is_for_napari = (
            key_sequences[0] in NAPARI_KEYS
            or event.key() in MODIFIER_KEYS
            or event.modifiers() & Qt.KeyboardModifier.AltModifier
        )
        has_focus = bool(action or not is_for_napari) and self._scope.has_focus(receiver)
        if event.type() == QEvent.Type.ShortcutOverride:
            if has_focus:
                event.accept()
            return has_focus
        # The focus at the first press decides: a held key, or Enter leaving a text field, does not follow the focus.
        keystroke, is_press = self._tracker.track_event(event, has_focus), event.type() == QEvent.Type.KeyPress
        if not keystroke.is_captured:
            return has_focus and is_press
        event.accept()
        if not self._parent_widget.isEnabled():
            return True
        if action == "peek":
            if is_press or not event.isAutoRepeat():
                self._set_peeking(is_press)
        elif action and is_press and (not keystroke.is_repeating or (has_focus and action in REPEATABLE_ACTIONS)):
            self._actions[action]()
        return True

    def _show_help(self) -> None:
        ShortcutDialog(self, self._parent_widget).show()


class ShortcutDialog(QDialog):
    """Lists the key bindings, and saves changes to the user's preferences."""

    def __init__(self, shortcuts: ShortcutFilter, parent: QWidget) -> None:
        super().__init__(parent)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setWindowTitle("Keys")
        self._shortcuts, self._edits, forms = shortcuts, {}, [QFormLayout(), QFormLayout()]
        for index, (action, binding) in enumerate(shortcuts.bindings.items()):
            edit = self._edits[action] = QKeySequenceEdit()
            edit.setMaximumSequenceLength(1)
            edit.setFixedWidth(110)
            edit.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
            edit.editingFinished.connect(partial(self._rebind_action, action))
            forms[2 * index >= len(shortcuts.bindings)].addRow(edit, create_label(binding.description, wrap=False))
        button_row = create_row(
            create_button("Restore the usual keys", self._restore_defaults), None, create_button("Close", self.close)
        )
        self.setLayout(
            create_column(create_label("Click a key, then press another to change it."), create_row(*forms), button_row)
        )
        self.layout().setContentsMargins(12, 12, 12, 12)
        self._refresh()

    def _refresh(self) -> None:
        self._shortcuts.reload_bindings()
        for action, edit in self._edits.items():
            edit.setKeySequence(QKeySequence("".join(self._shortcuts.bindings[action].keys[:1])))

    def _rebind_action(self, action: str) -> None:
        key = self._edits[action].keySequence().toString()
        if key and key not in self._shortcuts.bindings[action].keys[:1]:
            rebind_key(action, key)
            self._refresh()

    def _restore_defaults(self) -> None:
        save_preferences(keys={})
        self._refresh()


def _list_key_sequences(event: QKeyEvent) -> list[str]:
    """Return the key sequence of `event` with and without Shift, which some layouts need for digits or "?"."""
    modifiers = event.modifiers() & ~Qt.KeyboardModifier.KeypadModifier
    key = Qt.Key.Key_Return.value if event.key() == Qt.Key.Key_Enter else int(event.key())
    return [
        QKeySequence(candidate_modifiers.value | key).toString()
        for candidate_modifiers in (modifiers, modifiers & ~Qt.KeyboardModifier.ShiftModifier)
    ]
