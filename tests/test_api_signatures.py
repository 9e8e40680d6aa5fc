"""The API functions declare, document and forward every parameter."""

import inspect
import re

import pytest

from napari_rankmix import api
from napari_rankmix.cli import training as training_commands
from napari_rankmix.cli.app import COMMANDS
from napari_rankmix.domain.recipes import EnsembleRecipe, FeatureRecipe, PretrainRecipe, SlurmSettings, TrainRecipe

JOB_PARAMETERS = {
    "project",
    "target",
    "name",
    "recipe",
    "models",
    "mixes",
    "seeds",
    "background",
    "slurm",
    "shard",
    "progress",
}
SETTINGS = {
    "train": set(TrainRecipe.model_fields) - {"target"},
    "compare": set(TrainRecipe.model_fields) - {"model", "mix", "target"},
    "ensemble": set(EnsembleRecipe.model_fields),
    "study": set(EnsembleRecipe.model_fields),
    "pretrain": set(PretrainRecipe.model_fields),
    "embed": {"encoder", "tile_px", "int8", *FeatureRecipe().get_tiling_options()},
}
TEXT_VALUES = {"model": "abmil", "mix": "none", "poor_from": "2", "stain": "macenko"}
TEXT_VALUES |= {"train_site": "A", "trunk": "other", "encoder": "other"}


def create_value(function, name):
    """Return a valid value for the parameter `name` that is not its default."""
    if name == "members":
        return "cnn" if function in (api.ensemble, api.study) else 2
    annotation = str(inspect.signature(function).parameters[name].annotation)
    values = {"int | None": 77, "float | None": 77.0 if name == "tile_um" else 0.07, "bool | None": False}
    return TEXT_VALUES.get(name) or values[annotation]


@pytest.mark.parametrize("name", SETTINGS)
def test_parameters_match_recipe_fields(name):
    assert set(inspect.signature(getattr(api, name)).parameters) - JOB_PARAMETERS == SETTINGS[name]


@pytest.mark.parametrize("name", SETTINGS)
def test_api_forwards_every_setting_to_the_job(name, monkeypatch):
    monkeypatch.setattr(
        inspect.getmodule(getattr(api, name)), "submit_job", lambda project, request, *_: request.steps[-1].options
    )
    function = getattr(api, name)
    for setting in SETTINGS[name]:
        value = create_value(function, setting)
        options = function("project", *["noise"] * (name == "study"), **{setting: value})
        assert options.get("recipe", options)[setting] == value


@pytest.mark.parametrize("name", [*SETTINGS, "qc", "run"])
def test_command_forwards_every_option_to_the_api(name, monkeypatch):
    function_name = "run_pipeline" if name == "run" else name
    calls, signature = [], inspect.signature(getattr(api, function_name))
    monkeypatch.setattr(
        api, function_name, lambda *args, **kwargs: calls.append(signature.bind(*args, **kwargs).arguments)
    )
    monkeypatch.setattr(training_commands, "print_job_status", lambda status: None)
    options = {option: object() for option in inspect.signature(COMMANDS[name]).parameters}
    COMMANDS[name](**options)
    assert options.items() <= calls[0].items()


@pytest.mark.parametrize("name", ["train", "ensemble", "compare", "study"])
def test_api_forwards_target_to_the_job(name, monkeypatch):
    monkeypatch.setattr(inspect.getmodule(getattr(api, name)), "submit_job", lambda project, request, *_: request)
    assert getattr(api, name)("project", *["noise"] * (name == "study"), target="msi").target == "msi"


def test_set_slurm_stores_every_setting(bags):
    expected = {"partition": "main", "account": "lab", "minutes": 7, "memory_gb": 3, "cpus": 2, "gpus": 1, "tasks": 5}
    assert expected.keys() == SlurmSettings.model_fields.keys()
    api.set_slurm(bags.directory, **expected)
    assert api.set_slurm(bags.directory).model_dump() == expected


@pytest.mark.parametrize("name", [name for name in api.__all__ if inspect.isfunction(getattr(api, name))])
def test_every_parameter_is_documented(name):
    function = getattr(api, name)
    entries = re.findall(r"^(\w+(?:, \w+)*) : ", inspect.getdoc(function), re.MULTILINE)
    documented_names = [name for entry in entries for name in entry.split(", ")]
    code = function.__code__  # `inspect.signature` would evaluate annotations that only type checkers import.
    assert sorted(documented_names) == sorted(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
