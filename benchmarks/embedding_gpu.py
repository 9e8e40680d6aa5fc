"""From slide files to stored features on a GPU, beside a DataLoader of OpenSlide readers with autocast.

Usage: embedding_gpu.py SLIDE_DIRECTORY ENCODER [--slides N] [--skip PART...]

ENCODER is any value of `--encoder`, or `random-uni2` for random weights in UNI2's architecture. The loop is favoured:
it is given the tile coordinates, measures no quality, and keeps one DataLoader for all the slides.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import openslide
import timm
import torch
from safetensors.torch import save_file
from torchvision import transforms

from napari_rankmix import api
from napari_rankmix.domain.presets import load_presets
from napari_rankmix.learning.device import select_device
from napari_rankmix.learning.encoder import Encoder
from napari_rankmix.pipeline.extraction import backends
from napari_rankmix.pipeline.extraction.decoding import Decoder
from napari_rankmix.pipeline.extraction.embed import embed_slides, prepare_embedding
from napari_rankmix.pipeline.extraction.encoders import load_model
from napari_rankmix.pipeline.extraction.tile_source import TileSource
from napari_rankmix.project.project import Project

LOADER_WORKER_COUNT, LOADER_BATCH_SIZE = 16, 128
COSINE_TILE_COUNT = 32


def write_random_uni2(directory):
    """Write a checkpoint of UNI2's architecture, and return the value for `--encoder`."""
    arguments = load_presets()["uni2"].arguments | {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    with select_device():
        model = timm.create_model("vit_giant_patch14_224", num_classes=0, **arguments)
    # At their initial 1e-5 the layer scales would hide every block's rounding error from the cosine.
    weights = {name: value.fill_(0.3) if "gamma" in name else value for name, value in model.state_dict().items()}
    directory.mkdir()
    save_file(weights, directory / "model.safetensors")
    config = {
        "architecture": "vit_giant_patch14_224",
        "num_classes": 0,
        "pretrained_cfg": {"input_size": [3, 224, 224]},
    }
    (directory / "config.json").write_text(json.dumps(config))
    return f"uni2={directory}"


class ThreadDecoder(Decoder):
    """An in-process replacement for `DecoderProcess`, to measure the cost of GIL contention."""

    def decode_batch(self, task, buffer):
        rows, pixels = super().decode_batch(task)
        buffer[: len(rows)] = pixels
        return rows

    def kill(self):
        pass

    close = kill


def time_embedding(project, store):
    """Return the seconds of `embed` without loading the checkpoint, and the seconds of that loading."""
    for path in store.directory.glob("*.safetensors"):
        path.unlink()
    start = time.perf_counter()
    model = load_model(store.recipe)
    load_end = time.perf_counter()
    with patch.object(backends, "load_model", lambda _: model):
        embed_slides(project, store)
    return time.perf_counter() - load_end, load_end - start


class OpenSlideTiles(torch.utils.data.Dataset):
    """The tiles of `store` as normalized tensors, each read with `read_region`."""

    def __init__(self, project, store):
        recipe, self.slides = store.recipe, {}
        self.boxes = [
            (project.get_slide_path(slide), *box)
            for slide in project.slides.values()
            for box in store.read_tiles(slide.slide_id).get_boxes().tolist()
        ]
        self.tile_px = recipe.tile_px
        self.transform = transforms.Compose(
            [transforms.Resize(recipe.tile_px), transforms.ToTensor(), transforms.Normalize(recipe.mean, recipe.std)]
        )

    def __len__(self):
        return len(self.boxes)

    def __getitem__(self, index):
        path, x, y, size = self.boxes[index]
        if path not in self.slides:
            self.slides = {path: openslide.OpenSlide(path)}
        slide = self.slides[path]
        level = slide.get_best_level_for_downsample(size / self.tile_px * 1.03)
        side = round(size / slide.level_downsamples[level])
        return self.transform(slide.read_region((x, y), level, (side, side)).convert("RGB"))


@torch.inference_mode()
def time_loader_loop(project, store, model, output_path):
    """Return the seconds that a DataLoader with autocast takes to encode and save every tile."""
    start, device = time.perf_counter(), select_device()
    model.to(device, memory_format=torch.channels_last)
    loader = torch.utils.data.DataLoader(
        OpenSlideTiles(project, store),
        LOADER_BATCH_SIZE,
        num_workers=LOADER_WORKER_COUNT,
        pin_memory=True,
        multiprocessing_context="fork",
    )
    with torch.autocast(device.type, torch.float16):
        features = [model(images.to(device, non_blocking=True)).half().cpu() for images in loader]
    np.save(output_path, torch.cat(features).numpy())
    return time.perf_counter() - start


def measure_encoder_rate(encoder, batch_size, seconds=3):
    """Return tiles per second on random bytes that are already on the device."""
    shape = batch_size, encoder.recipe.tile_px, encoder.recipe.tile_px, 3
    pixels = torch.randint(256, shape, dtype=torch.uint8, device=encoder.device)
    encoder.encode_tensor(pixels).cpu()
    start, batch_count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        features = encoder.encode_tensor(pixels)
        batch_count += 1
    features.cpu()
    return batch_count * batch_size / (time.perf_counter() - start)


def compute_min_cosine(project, store, model):
    """Return the minimum cosine similarity of the last slide's stored features to float32 features from the CPU."""
    *_, slide = project.slides.values()
    features = store.map_features(slide.slide_id)
    source = TileSource(project.get_slide_path(slide), slide, store.recipe)
    rows, pixels = source.read_tiles(
        range(0, len(features), max(1, len(features) // COSINE_TILE_COUNT)), store.read_tiles(slide.slide_id)
    )
    expected = Encoder(model, store.recipe, torch.float32, torch.device("cpu"))(source.normalize_stain(pixels))
    return torch.cosine_similarity(torch.from_numpy(expected), torch.from_numpy(features[rows]).float()).min()


def run_benchmark(arguments, temporary_directory):
    (temporary_directory / "slides").mkdir()
    for path in sorted(arguments.slide_directory.iterdir())[: arguments.slides]:
        (temporary_directory / "slides" / path.name).symlink_to(path.resolve())
    api.init(temporary_directory / "project", slides=temporary_directory / "slides")
    project = Project(temporary_directory / "project")
    name = write_random_uni2(temporary_directory / "uni2") if arguments.encoder == "random-uni2" else arguments.encoder
    store = prepare_embedding(project, {"encoder": name, "stain": arguments.stain})
    seconds, load_seconds = time_embedding(project, store)
    tile_count = sum(metadata.tile_count for metadata in store.read_all_metadata(project.slides).values())
    print(f"{arguments.encoder}: {len(project.slides)} slides, {tile_count:,} tiles. Rates are tiles per second.")
    print(f"  ours: {tile_count / seconds:.0f} ({seconds:.1f} s, after {load_seconds:.1f} s to load the checkpoint)")
    model = load_model(store.recipe).eval()
    print(f"  least cosine to float32 on the CPU: {compute_min_cosine(project, store, model):.6f}")
    if "loop" not in arguments.skip:
        seconds = time_loader_loop(project, store, model, temporary_directory / "features.npy")
        print(f"  DataLoader loop: {tile_count / seconds:.0f} ({seconds:.1f} s)")
    if "alone" not in arguments.skip:
        encoder = Encoder(model, store.recipe)
        for batch_size in (64, 256):
            print(f"  encoder alone, batches of {batch_size}: {measure_encoder_rate(encoder, batch_size):.0f}")
    if "threads" not in arguments.skip:
        with patch.object(backends, "DecoderProcess", ThreadDecoder):
            print(f"  ours with decoder threads: {tile_count / time_embedding(project, store)[0]:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide_directory", type=Path)
    parser.add_argument("encoder")
    parser.add_argument("--slides", type=int)
    parser.add_argument("--stain")
    parser.add_argument("--skip", nargs="+", choices=["loop", "alone", "threads"], default=[])
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(parser.parse_args(), Path(directory))
