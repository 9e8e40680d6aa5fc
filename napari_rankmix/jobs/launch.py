"""Build job requests, and start them in detached worker processes."""

import subprocess
import sys
import threading
from typing import Any

from napari_rankmix.domain.recipes import EnsembleRecipe, TrainRecipe
from napari_rankmix.domain.targets import QUALITY_TARGET
from napari_rankmix.jobs.records import Job, JobRequest, Step
from napari_rankmix.project.project import Project

DETACHED_PROCESS_OPTIONS: dict[str, Any] = (
    {"creationflags": subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP}
    if sys.platform == "win32"
    else {"start_new_session": True}
)
"""`subprocess.Popen` options for a child that receives none of its parent's terminal signals."""
ENSURE_TRAINED_STEP = Step(name="train if need be")
"""Trains the base run of an ensemble or a study, unless it is finished."""
PROVISIONAL_EMBED_STEP_NAME = "embed with provisional run"
"""Embeds, and pauses to train a provisional run if that takes long."""


def build_module_command(module: str, *arguments: object) -> list[str]:
    """Return the command line that runs `napari_rankmix.jobs.<module>` with `arguments`."""
    # -P keeps the working directory, which may be an untrusted project, out of `sys.path`.
    return [sys.executable, "-P", "-m", f"napari_rankmix.jobs.{module}", *map(str, arguments)]


def start_job(project: Project, request: JobRequest) -> Job:
    """Create a job for `request` and start it in a process that outlives the caller. Return without waiting."""
    job = Job.create(project, request)
    # Output goes to a file: writing to a pipe after the parent has exited would terminate the worker.
    with job.log_path.open("ab") as log_file:
        command = build_module_command("worker", project.directory, job.directory)
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, **DETACHED_PROCESS_OPTIONS
        )
    job.register_worker(process.pid)
    threading.Thread(target=process.wait, daemon=True).start()  # Reaps the child, so that it leaves no zombie.
    return job


def build_retrain_request(
    project: Project,
    recipe: TrainRecipe | None = None,
    ensemble: EnsembleRecipe | None = None,
    slurm: bool = False,
    *,
    title: str = "retrain",
    encoder: str | None = None,
) -> JobRequest:
    """Return a request to embed new slides, train a run and, except for the quality target, train its ensemble.

    `recipe` names the target, and defaults to the last one used for `project.target`. `ensemble` defaults to the
    current ensemble's recipe if its members are heads, and otherwise to the default recipe. Except on Slurm, where the
    slides are embedded in parallel, a target without a run may first get a provisional one.
    """
    recipe = recipe or project.runs.get_last_recipe()
    run = project.runs.with_target(recipe.target).get_current_run()
    current_ensemble = run.get_current_ensemble() if run else None
    if ensemble is None and current_ensemble and current_ensemble.recipe.members == "heads":
        ensemble = current_ensemble.recipe
    embed_options = {"encoder": encoder} if encoder else {}
    if slurm:
        steps = [Step(name="embed", options=embed_options)]
    else:
        steps = [Step(name=PROVISIONAL_EMBED_STEP_NAME, options={"embed": embed_options, "train": recipe.model_dump()})]
    steps.append(Step(name="train", options=recipe.model_dump()))
    if recipe.target != QUALITY_TARGET:
        steps.append(Step(name="ensemble", options=(ensemble or EnsembleRecipe()).model_dump()))
    return JobRequest(title=title, steps=tuple(steps), slurm=slurm, target=recipe.target)


def build_analysis_request(name: str, recipe: TrainRecipe, ensemble: EnsembleRecipe) -> JobRequest:
    """Return the request for `name`: "study <study name>", "compare", "report", "qc" or "pretrain".

    A comparison uses `recipe` and a study uses `ensemble`. All other options have their defaults.
    """
    if name == "compare":
        steps = [Step(name=name, options={"recipe": recipe.model_dump(), "models": None, "mixes": None, "seeds": 3})]
    elif name.startswith("study "):
        steps = [
            ENSURE_TRAINED_STEP,
            Step(name="study", options={"name": name.split()[1], "recipe": ensemble.model_dump()}),
        ]
    else:
        steps = [Step(name=name)]
    return JobRequest(title=name, steps=tuple(steps), target=recipe.target)
