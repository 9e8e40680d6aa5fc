"""Grad-CAM heatmaps for an ensemble's vote on one tile."""

import numpy as np
import torch
import torch.nn.functional as F

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.learning.encoder import Encoder
from napari_rankmix.learning.ensemble_heads import EnsembleHeads
from napari_rankmix.learning.grad_cam import compute_member_maps
from napari_rankmix.pipeline.extraction.encoders import load_model
from napari_rankmix.pipeline.extraction.tile_source import TileSource
from napari_rankmix.pipeline.models.cnn_members import CnnMembers
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.serialization import read_arrays

HEATMAP_SHAPE = (56, 56)


class Explainer:
    """Compute Grad-CAM heatmaps, caching networks between calls. Errors are worded for the window."""

    def __init__(self, run_outputs: RunOutputs) -> None:
        if run_outputs.ensemble is None or run_outputs.bag_store is None:
            raise RankmixError("There is no ensemble to explain yet. Retrain first.")
        self._run_outputs = run_outputs
        self._ensemble = run_outputs.ensemble
        self._recipe = run_outputs.bag_store.recipe
        self._cnn = CnnMembers(run_outputs.project, self._ensemble) if self._ensemble.recipe.members == "cnn" else None
        self._encoder = None if self._cnn else Encoder(load_model(self._recipe), self._recipe)
        self._networks: dict[tuple[int, int], tuple[Encoder, torch.nn.Module]] = {}

    def compute_grad_cam(self, slide_id: str, row: int) -> tuple[str, np.ndarray, int]:
        """Explain the vote on `row` of the slide's bag.

        Return the voted class name, the members' mean heatmap (`HEATMAP_SHAPE`, values in [0, 1]), and the side in
        level-0 pixels of the square that it covers, which is centred on the tile.
        """
        outputs, project = self._run_outputs.read_slide_outputs(slide_id), self._run_outputs.project
        if outputs.tiles is None or outputs.votes is None:
            raise RankmixError(f"{slide_id} has no votes to explain. Retrain to include it.")
        class_index = int(outputs.votes.counts[row].argmax())
        member_keys = self._ensemble.get_voting_members(self._run_outputs.records[slide_id].fold)
        source = TileSource(project.get_slide_path(project.slides[slide_id]), project.slides[slide_id], self._recipe)
        if self._cnn:
            pixels = self._cnn.read_tile(slide_id, row)[None]
            self._networks = {
                member_key: self._networks.get(member_key) or self._cnn.load_member(*member_key).build_inference_model()
                for member_key in member_keys
            }
            member_maps = [
                compute_member_maps(encoder.encode_with_feature_map(pixels)[1][0].clone(), head, class_index)[0].cpu()
                for encoder, head in self._networks.values()
            ]
        else:
            feature_map = self._compute_feature_map(source.normalize_stain(source.read_tiles([row], outputs.tiles)[1]))
            heads_by_fold = {
                fold: EnsembleHeads.from_arrays(read_arrays(self._ensemble.get_weights_path(fold)))
                for fold in {fold for fold, _ in member_keys}
            }
            maps_by_fold = {
                fold: compute_member_maps(feature_map, fold_heads.compute_tile_logits, class_index)
                for fold, fold_heads in heads_by_fold.items()
            }
            member_maps = [maps_by_fold[fold][member] for fold, member in member_keys]
        mean_map = torch.stack(member_maps).mean(dim=0)
        heatmap = F.interpolate(mean_map[None, None], size=HEATMAP_SHAPE, mode="bilinear")[0, 0]
        crop_um = self._ensemble.recipe.tile_um if self._cnn else None
        return (
            self._run_outputs.classes.names[class_index],
            heatmap.numpy(),
            round(crop_um / source.mpp) if crop_um else outputs.tiles.size,
        )

    def _compute_feature_map(self, pixels: np.ndarray) -> torch.Tensor:
        """Return the encoder's (channels, height, width) feature map for a batch of one tile."""
        assert self._encoder is not None
        pooled, feature_map = (output[0].cpu().clone() for output in self._encoder.encode_with_feature_map(pixels))
        if feature_map.ndim != 3 or len(feature_map) != len(pooled):
            raise RankmixError(
                f"Grad-CAM needs a convolutional encoder, and {self._recipe.encoder} is not one. Use cnn members."
            )
        return feature_map
