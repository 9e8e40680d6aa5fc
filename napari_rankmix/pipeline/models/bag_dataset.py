"""The dataset of `SlideBag` objects for a snapshot's slides."""

from collections.abc import Iterable, Mapping
from functools import partial

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.results import SlideRecord, Snapshot
from napari_rankmix.domain.tile_labels import NO_TILE_LABELS, TileLabels
from napari_rankmix.learning.dataset import SlideBag
from napari_rankmix.project.bags import BagStore


class BagDataset:
    """Create and cache the `SlideBag` of each slide of `snapshot`.

    Features are memory-mapped on each access, so the operating system decides how many stay resident. Raise
    `RankmixError` if a bag in `store` is missing or differs from the snapshot's.
    """

    def __init__(self, store: BagStore, snapshot: Snapshot, tile_labels: Mapping[str, TileLabels]) -> None:
        self._store, self._classes, self._tile_labels = store, snapshot.classes, tile_labels
        self._bags: dict[str, SlideBag] = {}
        metadata_by_slide = store.read_all_metadata(record.slide_id for record in snapshot.cases)
        digests = {slide_id: metadata.compute_digest() for slide_id, metadata in metadata_by_slide.items()}
        if changed_ids := [record.slide_id for record in snapshot.cases if digests.get(record.slide_id) != record.bag]:
            raise RankmixError(
                f"The features of {format_truncated_list(changed_ids)} changed since this run began. "
                "Run rankmix train again."
            )
        self._tile_counts = {slide_id: metadata.tile_count for slide_id, metadata in metadata_by_slide.items()}

    def get_bag(self, record: SlideRecord) -> SlideBag:
        """Return the bag of `record`. Its label is None if it is unknown or conflicts with a tile review."""
        if record.slide_id not in self._bags:
            class_names, tiles = self._classes.names, self._store.read_tiles(record.slide_id)
            self._bags[record.slide_id] = SlideBag(
                record.patient_id,
                class_names.index(record.label) if record.label in class_names and not record.conflict else None,
                self._tile_counts[record.slide_id],
                partial(self._store.map_features, record.slide_id),
                tiles.find_neighbors() if tiles else None,
                self._tile_labels.get(record.slide_id, NO_TILE_LABELS),
                tiles,
            )
        return self._bags[record.slide_id]

    def get_labelled_bags(self, records: Iterable[SlideRecord]) -> list[SlideBag]:
        """Return the bags of `records` that have a slide label or at least one tile label."""
        return [bag for bag in map(self.get_bag, records) if bag.label is not None or len(bag.tile_labels)]
