"""Bring a project's scans up to date before something is stored for them."""

from napari_rankmix.pipeline.ingest.cohort_updates import record_rescans
from napari_rankmix.project.project import Project


def refresh_scans(project: Project) -> Project:
    """Record the slide files that were overwritten since `init`, and return the project as it then is.

    Otherwise what was made on the new file would be stored for the old scan. This may write to the project, so call it
    after validating the input.
    """
    return Project(project.directory, project.target.name) if record_rescans(project) else project
