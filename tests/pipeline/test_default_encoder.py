"""The `resnet18-fast` preset, with a small ResNet's weights."""

import numpy as np
import pytest
import torch
from factories import FAST_TRAINING_OPTIONS
from PIL import Image, ImageFilter

from napari_rankmix import api
from napari_rankmix.domain.cohort import TEST_FOLD, Slide
from napari_rankmix.learning.encoder import Encoder, normalize_pixels
from napari_rankmix.learning.int8_resnet import measure_activation_ranges
from napari_rankmix.pipeline.extraction import encoders
from napari_rankmix.pipeline.extraction.embed import prepare_embedding
from napari_rankmix.pipeline.extraction.tile_source import TileSource
from napari_rankmix.pipeline.models.explain import Explainer
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project
from napari_rankmix.slides.quality import measure_tile
from napari_rankmix.slides.synthetic import draw_slide, write_slide

CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 112, 112, 3), np.uint8)
NEEDS_AVX2 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="int8 inference requires AVX2")


@pytest.fixture
def checkpoint(encoder):
    return encoders.find_checkpoint(f"resnet18-fast={encoder}")


@pytest.fixture
def _mock_weights_download(encoder, monkeypatch):
    weights = encoders.find_checkpoint(encoder).weights
    monkeypatch.setattr(encoders, "_download_weights", lambda *_: weights)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.02), pytest.param("int8", 0.1, marks=NEEDS_AVX2)]
)
def test_features_are_the_statistics_of_timms_first_three_stages(checkpoint, precision, tolerance):
    model, recipe = checkpoint.create_model().eval().requires_grad_(False), checkpoint.build_recipe()
    images = normalize_pixels(PIXELS, recipe, CPU)
    outputs = model.forward_intermediates(images, indices=[1, 2, 3], intermediates_only=True)
    expected = np.hstack([reduce(output.numpy(), axis=(2, 3)) for output in outputs for reduce in (np.mean, np.std)])
    if precision == "int8":
        recipe = recipe.with_updates(int8_ranges=measure_activation_ranges(model, images))
    features = Encoder(model, recipe, torch.bfloat16 if precision == "bfloat16" else torch.float32, CPU)(PIXELS)
    assert np.linalg.norm(features - expected) < tolerance * np.linalg.norm(expected)


def test_spatial_mean_of_feature_map_equals_features(checkpoint):
    features, feature_map = Encoder(
        checkpoint.create_model(), checkpoint.build_recipe(), torch.float32, CPU
    ).encode_with_feature_map(PIXELS)
    assert feature_map.shape == (3, 80, 7, 7)
    torch.testing.assert_close(feature_map.mean(dim=(2, 3)), features)


@pytest.mark.usefixtures("_mock_weights_download")
def test_new_project_defaults_to_resnet18_fast(cohort, tmp_path):
    api.init(tmp_path / "project", slides=cohort / "slides")
    recipe = prepare_embedding(Project(tmp_path / "project"), {}).recipe
    assert (recipe.encoder, recipe.pooling, recipe.tile_px, recipe.tile_um) == ("resnet18-fast", "stages", 112, 112)


@pytest.mark.usefixtures("_mock_weights_download")
def test_existing_project_keeps_its_encoder(cohort, tmp_path):
    api.init(tmp_path / "project", slides=cohort / "slides")
    project = Project(tmp_path / "project")
    project.set_current_bag_store(prepare_embedding(project, {"encoder": "resnet18"}))
    recipe = prepare_embedding(Project(project.directory), {"stain": "macenko"}).recipe
    assert (recipe.encoder, recipe.pooling) == ("resnet18", "model")


def test_grad_cam_explains_stage_features(cohort, checkpoint, tmp_path):
    api.init(tmp_path / "project", cohort / "labels.csv", cohort / "slides")
    api.embed(tmp_path / "project", encoder=checkpoint.name)
    api.train(tmp_path / "project", **FAST_TRAINING_OPTIONS)
    api.ensemble(tmp_path / "project", size=3, epochs=1)
    _, heatmap, _ = Explainer(RunOutputs.load(Project(tmp_path / "project"))).compute_grad_cam("s0", 0)
    assert heatmap.shape == (56, 56) and 0 <= heatmap.min() < heatmap.max() <= 1


@pytest.mark.parametrize("blur_px", [0, 0.8, 1.6])
def test_sharpness_agrees_with_full_resolution(checkpoint, tmp_path, blur_px):
    image = Image.fromarray(draw_slide(np.random.default_rng(0), 5, 4, False)[0])
    write_slide(tmp_path / "slide.tif", np.asarray(image.filter(ImageFilter.GaussianBlur(blur_px))))
    medians = []
    for recipe in (checkpoint.build_recipe(), checkpoint.build_recipe().with_updates(pooling="model", tile_px=224)):
        source = TileSource(tmp_path / "slide.tif", Slide("", "", TEST_FOLD), recipe)
        rows, pixels = source.read_tiles(range(len(source.tiles)))
        medians.append(
            np.median(source.create_quality(rows, np.stack([measure_tile(tile) for tile in pixels])).measures[:, 0])
        )
    assert medians[0] == pytest.approx(medians[1], abs=0.02)
