"""Digests name stored directories. The expected values were computed by the format 1 release."""

import pytest

from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.recipes import EnsembleRecipe, FeatureRecipe, PretrainRecipe, TrainRecipe
from napari_rankmix.domain.results import SlideRecord, Snapshot
from napari_rankmix.project.bags import BagMetadata

SLIDE_RECORD = SlideRecord(
    slide_id="患者", patient_id="p", fold=-1, label="tumor", original_label="", site="A", grade="1", bag="abc"
)
SNAPSHOT = Snapshot(
    features="f",
    classes=Classes(("normal", "tumor"), "normal"),
    cases=(SLIDE_RECORD,),
    tile_reviews={"s": "0 0 224 tumor\n"},
    annotations={"s": "d"},
    unscored={"t": "It has no features."},
)
NON_DEFAULT_RECIPE = FeatureRecipe(
    encoder='é"/x', tile_um=64, int8_ranges=(1e-7, 2.5, 1e16), imported_width=3, icc=True
)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (FeatureRecipe(encoder="resnet18", tile_px=224), "a5d93c683dd3"),
        (NON_DEFAULT_RECIPE, "c320fb4d00eb"),
        (TrainRecipe(), "99241061a202"),
        (TrainRecipe.from_preset("paper"), "656aca3c044e"),
        (EnsembleRecipe(), "ce3322223a52"),
        (EnsembleRecipe.from_preset("paper"), "bf0056e77607"),
        (PretrainRecipe(), "e316cdbca70d"),
        (SNAPSHOT, "0ecbfe52ddd2"),
        (BagMetadata("abc None auto", 10, 512, 224), "3d5e351205"),
        (BagMetadata("it's é\\ 0.5", 3, 4, 0, 2), "63d44792c5"),
    ],
)
def test_digest_equals_released_value(record, expected):
    assert record.compute_digest() == expected


def test_added_field_changes_digest_only_when_it_differs_from_its_default():
    class ExtendedRecipe(PretrainRecipe):
        momentum: float = 0.9

    assert ExtendedRecipe().compute_digest() == PretrainRecipe().compute_digest()
    assert ExtendedRecipe(momentum=0.5).compute_digest() != PretrainRecipe().compute_digest()
