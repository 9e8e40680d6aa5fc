"""Embedding a project, encoder lookup and pretraining."""

import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import openslide
import pytest
import tifffile
import timm
import torch
from factories import export_rows, make_tissue, run_command, write_svs

from napari_rankmix import api
from napari_rankmix.domain.recipes import PretrainRecipe
from napari_rankmix.pipeline.extraction import encoders, pretrain
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project


@pytest.fixture
def small_project(tmp_path):
    for seed, name in enumerate("ab"):
        write_svs(tmp_path / "slides" / f"{name}.svs", make_tissue(672, 448, seed))
    api.init(tmp_path / "p", slides=tmp_path / "slides")
    return Project(tmp_path / "p")


def test_features_match_timm_on_openslide_pixels(small_project, encoder):
    api.embed(small_project.directory, encoder=encoder, tile_um=32)
    tiles, slide = (
        small_project.get_bag_store().read_tiles("b"),
        openslide.OpenSlide(small_project.get_slide_path(small_project.slides["b"])),
    )
    pixels = np.stack([np.asarray(slide.read_region(tuple(xy), 0, (64, 64)))[..., :3] for xy in tiles.xy[:9].tolist()])
    images = ((torch.from_numpy(pixels) / 255 - torch.tensor([0.7, 0.6, 0.7])) / 0.2).permute(0, 3, 1, 2)
    expected = timm.create_model(f"local-dir:{encoder}", pretrained=True).eval()(images).detach()
    assert (
        torch.cosine_similarity(
            expected, torch.from_numpy(small_project.get_bag_store().map_features("b")[:9]).float()
        ).min()
        > 0.999
    )


def test_embedding_is_incremental_and_stores_recipes_separately(small_project, encoder):
    assert api.embed(small_project.directory, encoder=encoder).lines[-1].startswith("Embedded 2")
    assert api.embed(small_project.directory).lines[-1].startswith("Embedded 0")
    write_svs(small_project.get_slide_path(small_project.slides["a"]), make_tissue(224, 224))
    assert api.embed(small_project.directory).lines[-1] == "Embedded 1 slide; 2 of 2 have features, 7 tiles in all."
    original_store = small_project.get_bag_store()
    api.embed(small_project.directory, stain="macenko")
    assert small_project.get_bag_store().key != original_store.key and not np.allclose(
        small_project.get_bag_store().map_features("b"), original_store.map_features("b")
    )
    assert (
        api.remove(small_project.directory, original_store.key).startswith("Removed")
        and len(api.storage(small_project.directory)) == 1
    )
    for protected_key in (small_project.get_bag_store().key, "reviews"):
        with pytest.raises(api.RankmixError):
            api.remove(small_project.directory, protected_key)


def test_corrupt_block_is_skipped_and_counted(small_project, encoder):
    path = small_project.get_slide_path(small_project.slides["a"])
    with path.open("r+b") as file:
        file.seek(tifffile.TiffFile(path).pages.first.dataoffsets[2])
        file.write(bytes(700))
    assert "a.svs: skipped 2 damaged tiles" in api.embed(small_project.directory, encoder=encoder).lines[0]
    assert len(export_rows("tiles", small_project)) == 10


def test_replacing_slide_file_invalidates_its_scores(trained, cohort, tmp_path):
    shutil.copytree(cohort / "slides", tmp_path / "slides")
    api.relink(trained.directory, tmp_path / "slides")
    shutil.copy(tmp_path / "slides" / "s3.tif", tmp_path / "slides" / "s0.tif")
    api.embed(trained.directory)
    assert (
        RunOutputs.load(trained).read_slide_outputs("s0").scores is None
        and RunOutputs.load(trained).read_slide_outputs("s1").scores is not None
    )


def test_offline_download_gives_single_line_error_with_hint(small_project, tmp_path):
    result = run_command(
        "embed",
        small_project.directory,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")},
    )
    assert (
        result.returncode == 1
        and len(result.stderr.splitlines()) == 1
        and "--encoder resnet18-fast=FOLDER" in result.stderr
    )


def test_gated_model_error_explains_access(small_project, monkeypatch):
    def raise_download_error(*_, **__):
        raise encoders.GatedRepoError.__new__(encoders.GatedRepoError)

    monkeypatch.setattr(encoders, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(encoders, "hf_hub_download", raise_download_error)
    with pytest.raises(api.RankmixError, match=r"MahmoodLab/UNI2-h is gated\. Ask for access"):
        api.embed(small_project.directory, encoder="uni2")


def test_pickled_checkpoint_executes_no_code(small_project, encoder, tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return (tmp_path / "executed").touch, ()

    directory = shutil.copytree(encoder, tmp_path / "foreign", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(PicklePayload(), directory / "pytorch_model.bin")
    with pytest.raises(api.RankmixError, match="not a timm model"):
        api.embed(small_project.directory, encoder=str(directory))
    assert not (tmp_path / "executed").exists()


def test_uni2_preset_builds_a_network_of_its_published_size(tmp_path, monkeypatch):
    config = {"architecture": "vit_giant_patch14_224", "num_classes": 0, "pretrained_cfg": {"num_classes": 0}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: None)  # The weights are 2.7 GB.
    with torch.device("meta"):
        model = encoders.find_checkpoint(f"uni2={tmp_path}").create_model()
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == 681
    assert isinstance(model.blocks[0].mlp.act, torch.nn.SiLU)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_http_403_error_names_the_access_token(monkeypatch, is_wrapped):
    def raise_download_error(*_, **__):
        error = OSError("Forbidden")
        error.response = SimpleNamespace(status_code=403)
        if is_wrapped:
            raise FileNotFoundError from error
        raise error

    monkeypatch.setattr(encoders, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(encoders, "get_token", lambda: "token")
    monkeypatch.setattr(encoders, "hf_hub_download", raise_download_error)
    with pytest.raises(api.RankmixError, match=r"refused your access token for MahmoodLab/UNI2-h \(HTTP 403\)"):
        encoders.find_checkpoint("uni2")


@pytest.mark.parametrize(
    ("name", "expected_repository"),
    [("resnet50", "timm/resnet50.a1_in1k"), ("resnet50.tv_in1k", "timm/resnet50.tv_in1k"), ("moved.v1", "lab/other")],
)
def test_timm_name_is_fetched_from_its_registered_repository(monkeypatch, name, expected_repository):
    if name == "moved.v1":
        monkeypatch.setattr(timm, "is_model", lambda _: True)
        monkeypatch.setattr(timm, "get_pretrained_cfg", lambda _: timm.models.PretrainedCfg(hf_hub_id="lab/other"))
    monkeypatch.setattr(encoders, "_download_weights", lambda repository, _: repository)
    assert encoders.find_checkpoint(name).weights == expected_repository


def test_resumed_pretraining_gives_identical_weights_that_embed_accepts(small_project, encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrain, "CHECKPOINT_SECONDS", 0)
    recipe, copied_project = (
        PretrainRecipe(epochs=2, batch=12, tile_px=32),
        Project(shutil.copytree(small_project.directory, tmp_path / "q")),
    )

    def cancel_halfway(activity, fraction):
        if fraction >= 0.5 and activity.startswith("Pretraining"):
            raise api.Cancelled

    api.embed(small_project.directory, encoder=encoder)  # One project reads tiles from bags; the copy detects them.
    with pytest.raises(api.Cancelled):
        pretrain.pretrain_encoder(small_project, recipe, cancel_halfway)
    assert list(small_project.directory.glob("encoders/*/checkpoint.safetensors"))
    for project in (small_project, copied_project):
        pretrain.pretrain_encoder(project, recipe)
    (resumed_weights,), (uninterrupted_weights,) = (
        list(project.directory.glob("encoders/*/model.safetensors")) for project in (small_project, copied_project)
    )
    assert resumed_weights.read_bytes() == uninterrupted_weights.read_bytes()
    api.embed(small_project.directory, encoder=str(resumed_weights.parent))
    assert (
        small_project.get_bag_store().recipe.transductive
        and small_project.get_bag_store().read_metadata("a").feature_count == 512
    )
