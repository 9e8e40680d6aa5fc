"""The Grad-CAM subprocess, which keeps torch out of the viewer's process.

Each line on standard input is a JSON request, `[run id, ensemble id, slide id, tile row]`, and gets one JSON line on
standard output: `label`, `heat` (a 2-D heatmap) and `side` (its side in level-0 pixels), or `problem` (an error
message).
"""

import json
import sys
from functools import lru_cache

from napari_rankmix.domain.errors import format_error
from napari_rankmix.pipeline.models.explain import Explainer
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project


def main() -> None:
    """Serve requests for the project directory and optional target in `sys.argv[1:3]` until standard input closes."""

    @lru_cache(1)
    def load_explainer(run_id: str, ensemble_id: str) -> Explainer:
        # `ensemble_id` is only a cache key: a new ensemble of the same run needs a new explainer.
        return Explainer(RunOutputs.load(Project(*sys.argv[1:3]), run_id))

    for line in sys.stdin:
        run_id, ensemble_id, slide_id, row = json.loads(line)
        try:
            label, heatmap, side = load_explainer(run_id, ensemble_id).compute_grad_cam(slide_id, row)
            response = {"label": label, "heat": heatmap.astype(float).round(3).tolist(), "side": side}
        except Exception as error:  # One failed request must not terminate the process.
            response = {"problem": format_error(error)}
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    main()
