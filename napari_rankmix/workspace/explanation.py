"""Client of the explainer subprocess, which computes Grad-CAM heatmaps with torch."""

import json
import subprocess
from dataclasses import dataclass
from functools import partial

import numpy as np
from psygnal import Signal

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.jobs.launch import DETACHED_PROCESS_OPTIONS, build_module_command
from napari_rankmix.workspace.display_text import format_explanation
from napari_rankmix.workspace.session import Session


@dataclass(frozen=True, eq=False)
class GradCamResult:
    """The Grad-CAM `heatmap` of tile `key` for class `label`: square, in [0, 1], covering `box` in level-0 pixels."""

    key: ReviewKey
    label: str
    box: Box
    heatmap: np.ndarray


class ExplanationClient:
    """Requests heatmaps from the explainer process, which is started on first use."""

    changed = Signal()

    def __init__(self, session: Session) -> None:
        self._session = session
        self._process: subprocess.Popen[str] | None = None
        self._result: GradCamResult | None = None
        self._is_caption_shown = False
        session.message_posted.connect(self._on_message_posted)
        session.selection_changed.connect(self._clear_stale_caption)

    @property
    def result(self) -> GradCamResult | None:
        """The latest result, while its tile is the only one selected and an ensemble is visible."""
        session, result = self._session, self._result
        return result if result and session.selection == (result.key,) and session.run_outputs.ensemble else None

    def toggle(self) -> None:
        """Request the heatmap of the selected tile, or hide the one that is displayed."""
        session, run_outputs = self._session, self._session.run_outputs
        key = session.selection[0] if len(session.selection) == 1 else None
        row = session.loaded_slide.find_row(key.box) if session.loaded_slide and key and key.box else None
        if self.result:
            self._set_result(None)
        elif key is None or row is None or run_outputs.ensemble is None:
            session.message_posted.emit(
                "This needs one selected tile and an ensemble, and is not shown when blinded.", False
            )
        else:
            session.message_posted.emit("Asking the ensemble. The first answer takes a few seconds.", False)
            request = [run_outputs.ensemble.run.id, run_outputs.ensemble.id, key.slide_id, row]
            session.task_runner.submit("explanation", partial(self._request_heatmap, key, request), self._set_result)

    def close(self) -> None:
        """Kill the explainer process, if it was started."""
        if self._process:
            self._process.kill()
            self._process.wait()

    def _request_heatmap(self, key: ReviewKey, request: list[object]) -> GradCamResult:
        if self._process is None or self._process.poll() is not None:
            project = self._session.project
            command = build_module_command("explainer", project.directory, project.target.name)
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **DETACHED_PROCESS_OPTIONS
            )
        assert self._process.stdin and self._process.stdout and key.box
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise RankmixError("The helper process stopped. Try again.")
        response = json.loads(line)
        if "problem" in response:
            raise RankmixError(response["problem"])
        x, y, size = key.box
        margin = (size - response["side"]) // 2
        crop_box = Box(x + margin, y + margin, response["side"])
        heatmap = np.array(response["heat"])
        return GradCamResult(key, response["label"], crop_box, heatmap / (heatmap.max() or 1))

    def _set_result(self, result: GradCamResult | None) -> None:
        self._result = result
        caption = format_explanation(result.label, bool(result.heatmap.any())) if result else ""
        self._session.message_posted.emit(caption, False)
        self._is_caption_shown = result is not None
        self.changed.emit()
        self._clear_stale_caption()

    def _on_message_posted(self) -> None:
        self._is_caption_shown = False

    def _clear_stale_caption(self) -> None:
        """Clear the caption once its heatmap is no longer displayed."""
        if self._is_caption_shown and not self.result:
            self._session.message_posted.emit("", False)
