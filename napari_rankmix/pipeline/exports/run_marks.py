"""The warnings that even an export without slide calls must carry."""

from napari_rankmix.domain.warnings import RunWarning, join_warnings
from napari_rankmix.pipeline.calls import list_run_warnings
from napari_rankmix.pipeline.run_outputs import RunOutputs

OUTDATED_WARNINGS = (RunWarning.METRICS_WITHDRAWN, RunWarning.STALE, RunWarning.PROVISIONAL)


def list_outdated_warnings(run_outputs: RunOutputs) -> list[RunWarning]:
    """Return the run's warnings that say that it was not trained on the current, complete cohort."""
    return [warning for warning in list_run_warnings(run_outputs) if warning in OUTDATED_WARNINGS]


def get_run_mark(run_outputs: RunOutputs) -> str:
    """Return `list_outdated_warnings` as the text of one cell or field; empty for an up-to-date run."""
    return join_warnings(list_outdated_warnings(run_outputs))
