"""Encoder checkpoint lookup, download and loading. No checkpoint code runs: weights load as plain tensors."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # Read when huggingface_hub is first imported.

import torch
from huggingface_hub import get_token, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RemoteEntryNotFoundError, RepositoryNotFoundError

from napari_rankmix.domain.errors import RankmixError, format_error
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.presets import Preset, load_presets
from napari_rankmix.domain.recipes import FeatureRecipe

SIMCLR_TAG = "rankmix-simclr"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Checkpoint:
    """A weights file in a timm model directory, and the preset that configures the model."""

    name: str
    weights: Path
    preset: Preset

    @property
    def config(self) -> dict[str, Any]:
        """The parsed `config.json` beside the weights."""
        return json.loads(self.weights.with_name("config.json").read_bytes())

    def build_recipe(self) -> FeatureRecipe:
        """Return the default feature recipe for this encoder, including the SHA-256 of its weights."""
        pretrained_config = self.config.get("pretrained_cfg", self.config)
        with self.weights.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        default_px, training_px = FeatureRecipe().tile_px, pretrained_config.get("input_size", [0])[-1]
        uses_training_size = pretrained_config.get("fixed_input_size") or 0 < training_px < default_px
        input_px = self.preset.arguments.get("img_size") or (training_px if uses_training_size else default_px)
        return FeatureRecipe.from_options(
            encoder=self.name,
            weights_sha256=digest,
            licence=self.preset.licence or pretrained_config.get("license") or "not stated",
            pooling=self.preset.pooling,
            mean=self.preset.mean or pretrained_config.get("mean"),
            std=self.preset.std or pretrained_config.get("std"),
            tile_px=self.preset.tile_px or input_px,
            transductive=pretrained_config.get("tag") == SIMCLR_TAG,
        )

    def create_model(self) -> Any:
        """Load the timm model without a classifier head, or raise `RankmixError`."""
        import timm  # Deferred: the import takes seconds, and work on stored features does not need it.

        arguments = dict(self.preset.arguments)
        if self.preset.swiglu:
            arguments |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
        try:
            return timm.create_model(f"local-dir:{self.weights.parent}", pretrained=True, num_classes=0, **arguments)
        except Exception as error:  # timm raises arbitrary exception types for an incompatible or corrupt checkpoint.
            raise RankmixError(
                f"Encoder {self.name} is not a timm model ({format_error(error)[:200]}). Choose another encoder."
            ) from error


def find_checkpoint(name: str) -> Checkpoint:
    """Resolve `name`: a preset, a timm model name, a Hugging Face repository or a directory.

    Only uncached files are downloaded. `preset=DIRECTORY` combines a preset's settings with local weights.
    """
    presets = load_presets()
    preset_name, _, location = name.partition("=")
    if not (location and preset_name in presets):
        preset_name, location = name, name
    hub_name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    preset = presets.get(preset_name) or next(
        (candidate for candidate in presets.values() if candidate.hub == hub_name), None
    )
    directory = Path(location).expanduser()
    if name not in presets and directory.is_dir():
        weights = next((directory / file_name for file_name in WEIGHT_FILES if (directory / file_name).exists()), None)
        if weights is None or not (directory / "config.json").exists():
            raise RankmixError(f"{directory} is not a timm model: expected config.json and {WEIGHT_FILES[0]}.")
        resolved_name = f"{preset_name}={directory.resolve()}" if preset else str(directory.resolve())
        return Checkpoint(resolved_name, directory.resolve() / weights.name, preset or Preset(hub=""))
    if preset is None:
        import timm

        try:
            pretrained_config = timm.get_pretrained_cfg(hub_name) if timm.is_model(hub_name) else None
        except RuntimeError:  # A tag that this release of timm does not list may still be on the hub.
            pretrained_config = None
        if "/" not in hub_name and not timm.is_model(hub_name):
            raise RankmixError(
                f"There is no encoder {name}: expected a timm model name, a directory, "
                f"or one of {format_truncated_list(presets, 9)}."
            )
        preset = Preset(
            hub=hub_name
            if "/" in hub_name
            else (pretrained_config and pretrained_config.hf_hub_id) or f"timm/{hub_name}"
        )
    preset_prefix = next((f"{key}=" for key, value in presets.items() if value is preset), "")
    return Checkpoint(name, _download_weights(preset.hub, preset_prefix), preset)


def load_model(recipe: FeatureRecipe) -> Any:
    """Load the model of `recipe`. Raise `RankmixError` if its features were imported or its weights have changed."""
    if recipe.imported_width:
        raise RankmixError(
            f"Cannot encode tiles: the features (encoder={recipe.encoder!r}) were imported from another tool. "
            "Run rankmix embed."
        )
    checkpoint = find_checkpoint(recipe.encoder)
    if checkpoint.build_recipe().weights_sha256 != recipe.weights_sha256:
        raise RankmixError(f"The weights of {recipe.encoder} have changed. Embed again with --encoder, then retrain.")
    return checkpoint.create_model()


def _download_weights(repository: str, preset_prefix: str) -> Path:
    try:
        for file_name in WEIGHT_FILES:
            cached_path = try_to_load_from_cache(repository, file_name)
            if isinstance(cached_path, str) and Path(cached_path).with_name("config.json").exists():
                return Path(cached_path)
        revision = Path(hf_hub_download(repository, "config.json")).parent.name
        try:
            return Path(hf_hub_download(repository, WEIGHT_FILES[0], revision=revision))
        except RemoteEntryNotFoundError:
            return Path(hf_hub_download(repository, WEIGHT_FILES[1], revision=revision))
    except GatedRepoError:
        raise RankmixError(
            f"{repository} is gated. Ask for access on its Hugging Face page, then log in with `hf auth login`."
        ) from None
    except Exception as error:  # The hub's client raises hub, HTTP and OS errors.
        # The client wraps some HTTP errors. Without a token, 401 only means that the repository is not public.
        responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        status_code = next((response.status_code for response in responses if response is not None), None)
        if status_code in (401, 403) and get_token():
            raise RankmixError(
                f"Hugging Face refused your access token for {repository} (HTTP {status_code}). Check the name, and "
                "run `hf auth login` with a token that may read gated repositories."
            ) from error
        if isinstance(error, RepositoryNotFoundError | RemoteEntryNotFoundError | HFValidationError):
            raise RankmixError(
                f"{repository} is neither a directory nor a timm model on Hugging Face. Check the encoder name."
            ) from None
        raise RankmixError(
            f"The encoder {repository} could not be downloaded. Connect to the network, or fetch it elsewhere with "
            f"`hf download {repository} --local-dir FOLDER` and give --encoder {preset_prefix}FOLDER."
        ) from error
