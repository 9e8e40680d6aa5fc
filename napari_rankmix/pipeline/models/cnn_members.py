"""Training and inference of `cnn` ensemble members, which read slide pixels and not stored features."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.geometry import Box, Pixels, Tiles
from napari_rankmix.domain.recipes import PAPER_ENCODER, FeatureRecipe
from napari_rankmix.learning.cnn_member import CnnMember
from napari_rankmix.learning.device import create_worker_pool, select_device
from napari_rankmix.learning.member_sampling import MemberSample, TilePool
from napari_rankmix.pipeline.extraction.encoders import find_checkpoint
from napari_rankmix.pipeline.extraction.tile_source import TileSource
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Ensemble
from napari_rankmix.project.serialization import read_arrays, write_arrays
from napari_rankmix.slides.source import BACKGROUND_VALUE
from napari_rankmix.slides.tiling import read_tile

CPU_BATCH_SIZE = 8
DEVICE_BATCH_SIZE = 64
PREFETCH_BATCH_COUNT = 8
TILE_CACHE_BYTES = 1 << 30

type Classifier = Callable[[Pixels], np.ndarray]
"""Maps (n, height, width, 3) pixels to (n,) class indices."""


@dataclass(frozen=True)
class FoldSamples:
    """A fold's tile pool, the slide id for each of its slide indices, and each member's sample of it."""

    pool: TilePool
    slide_ids: Sequence[str]
    samples: Sequence[MemberSample]


class CnnMembers:
    """Create, train, load and run the `cnn` members of `ensemble`.

    `get_classifiers(fold)` and `read_tile(slide_id, row)` are cached per instance.
    """

    def __init__(self, project: Project, ensemble: Ensemble) -> None:
        self._project, self._ensemble = project, ensemble
        self._store = project.require_bag_store(ensemble.snapshot.features)
        self._get_source = lru_cache(64)(self._open_source)
        self.get_classifiers = lru_cache(1)(self._load_classifiers)
        self.read_tile = lru_cache(TILE_CACHE_BYTES // (3 * self.recipe.tile_px**2))(self._read_tile_uncached)

    @cached_property
    def recipe(self) -> FeatureRecipe:
        """The members' input settings: the trunk's preprocessing, the bags' tiling and the ensemble's `tile_px`."""
        ensemble_recipe, bag_recipe = self._ensemble.recipe, self._store.recipe
        return (
            find_checkpoint(self._encoder_name)
            .build_recipe()
            .with_updates(**bag_recipe.get_tiling_options())
            .with_updates(tile_px=ensemble_recipe.tile_px)
        )

    @property
    def _encoder_name(self) -> str:
        return self._ensemble.recipe.trunk or PAPER_ENCODER

    @cached_property
    def _trunk(self) -> Any:
        return find_checkpoint(self._encoder_name).create_model()

    def create_member(self) -> CnnMember:
        """Return an untrained member with the pretrained trunk."""
        return CnnMember(self._trunk, self.recipe, len(self._ensemble.snapshot.classes.names))

    def load_member(self, fold: int, member: int) -> CnnMember:
        """Return the stored member with index `member` of `fold`, in evaluation mode."""
        model = self.create_member()
        arrays = read_arrays(self._ensemble.get_member_weights_path(fold, member))
        model.load_state_dict({name: torch.tensor(arrays[name]) for name in model.state_dict()})
        return model.eval()

    def _load_classifiers(self, fold: int) -> list[Classifier]:
        return [
            self.load_member(*member_key).build_classifier() for member_key in self._ensemble.get_voting_members(fold)
        ]

    def train_member(
        self, fold: int, member: int, fold_samples: FoldSamples, report_progress: Callable[[float], None]
    ) -> None:
        """Train one member, and write its weights and its predictions on its validation tiles."""
        pool, sample, recipe = fold_samples.pool, fold_samples.samples[member], self._ensemble.recipe

        def read_pool_tiles(pool_indices: np.ndarray) -> Pixels:
            return np.stack(
                [
                    self.read_tile(fold_samples.slide_ids[pool.slide_indices[index]], int(pool.rows[index]))
                    for index in pool_indices
                ]
            )

        rng = np.random.default_rng([recipe.seed, fold, member, 1])
        torch.manual_seed(int(rng.integers(2**31)))
        model = self.create_member()
        model.fit(read_pool_tiles, pool, sample, recipe.epochs, rng, report_progress)
        classifier = model.build_classifier()
        validation_predictions = [
            classifier(read_pool_tiles(sample.validation_indices[start : start + CPU_BATCH_SIZE]))
            for start in range(0, len(sample.validation_indices), CPU_BATCH_SIZE)
        ]
        arrays = {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}
        write_arrays(
            self._ensemble.get_member_weights_path(fold, member),
            arrays | {"validated": np.concatenate([np.zeros(0, int), *validation_predictions])},
        )

    def predict_classes(
        self,
        slide_id: str,
        rows: np.ndarray,
        classifiers: Sequence[Classifier],
        report_progress: Callable[[float], None],
    ) -> np.ndarray:
        """Return each classifier's class index for `rows` of the slide's bag, with shape (members, rows)."""
        is_cpu = select_device().type == "cpu"
        batch_size = CPU_BATCH_SIZE if is_cpu else DEVICE_BATCH_SIZE

        def read_batch(start: int) -> Pixels:
            return np.stack(
                [self._read_tile_uncached(slide_id, row) for row in rows[start : start + batch_size].tolist()]
            )

        def classify_batch(pixels: Pixels) -> np.ndarray:
            return np.stack([classifier(pixels) for classifier in classifiers])

        batch_predictions, starts = [], range(0, len(rows), batch_size)
        with create_worker_pool() as pool:
            batches: Iterator[np.ndarray]
            if is_cpu:
                batches = pool.map(lambda start: classify_batch(read_batch(start)), starts)
            else:  # The pool only decodes, a bounded number of batches ahead, and this thread feeds the device.
                batches = map(classify_batch, pool.map(read_batch, starts, buffersize=PREFETCH_BATCH_COUNT))
            for predictions in batches:
                batch_predictions.append(predictions)
                report_progress(min(1, len(batch_predictions) * batch_size / len(rows)))
        return np.concatenate(batch_predictions, axis=1)

    def _open_source(self, slide_id: str) -> tuple[TileSource, Tiles]:
        slide, tiles = self._project.slides[slide_id], self._store.read_tiles(slide_id)
        if tiles is None:
            raise RankmixError(
                f"The features of {slide_id} have no coordinates, which members='cnn' requires. Use members='heads'."
            )
        return TileSource(self._project.get_slide_path(slide), slide, self.recipe), tiles

    def _read_tile_uncached(self, slide_id: str, row: int) -> Pixels:
        """Return (tile_px, tile_px, 3) pixels centred on the tile, `tile_um` wide if the recipe sets it."""
        source, tiles = self._get_source(slide_id)
        x, y, size = tiles.get_box(row)
        crop_size = round(self._ensemble.recipe.tile_um / source.mpp) if self._ensemble.recipe.tile_um else size
        margin, tile_px = (size - crop_size) // 2, self.recipe.tile_px
        pixels = read_tile(source.pyramid, Box(x + margin, y + margin, crop_size), tile_px)
        if pixels is None:
            return np.full((tile_px, tile_px, 3), BACKGROUND_VALUE, np.uint8)
        return source.normalize_stain(pixels)
