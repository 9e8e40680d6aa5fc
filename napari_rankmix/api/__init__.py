"""The Python interface. Each command of `rankmix` is a function here; see docs/commands.md."""

from napari_rankmix.api.cohorts import list_targets, reinstate_slides, set_target, withdraw_slides
from napari_rankmix.api.exports import export, report
from napari_rankmix.api.extraction import embed, pretrain, qc
from napari_rankmix.api.imports import import_annotations, import_features, import_histoqc, import_model, import_reviews
from napari_rankmix.api.job_control import cancel, jobs, resume, set_slurm
from napari_rankmix.api.prediction import predict
from napari_rankmix.api.projects import demo, fix_tissue, init, relink, remove, review, status, storage
from napari_rankmix.api.studies import compare, study
from napari_rankmix.api.training import ensemble, run_pipeline, train
from napari_rankmix.domain.errors import Cancelled, RankmixError

__all__ = [
    "Cancelled",
    "RankmixError",
    "cancel",
    "compare",
    "demo",
    "embed",
    "ensemble",
    "export",
    "fix_tissue",
    "import_annotations",
    "import_features",
    "import_histoqc",
    "import_model",
    "import_reviews",
    "init",
    "jobs",
    "list_targets",
    "predict",
    "pretrain",
    "qc",
    "reinstate_slides",
    "relink",
    "remove",
    "report",
    "resume",
    "review",
    "run_pipeline",
    "set_slurm",
    "set_target",
    "status",
    "storage",
    "study",
    "train",
    "withdraw_slides",
]
