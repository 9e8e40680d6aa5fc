"""Accuracy under other feature recipes. Usage: recipes.py COHORT... [--only int8 ...]"""

import argparse
import shutil
from collections import defaultdict
from contextlib import nullcontext
from unittest.mock import patch

import torch
from mosaics import compute_metrics, create_project, print_table, read_truth

from napari_rankmix import api
from napari_rankmix.learning import encoder
from napari_rankmix.learning.device import select_inference_dtype
from napari_rankmix.learning.folded_resnet import create_float_kernel_factory

HAS_NATIVE_BFLOAT16 = select_inference_dtype(torch.device("cpu")) == torch.bfloat16
ALTERNATE_DTYPE_NAME = "float32" if HAS_NATIVE_BFLOAT16 else "bfloat16"
EMBED_OPTIONS = {
    "macenko": {"stain": "macenko"},
    "reinhard": {"stain": "reinhard"},
    "int8": {"int8": True},
    ALTERNATE_DTYPE_NAME: {},
}


def create_rounding_kernel_factory(device, dtype):
    """Emulate hardware bfloat16: round operands and results, and accumulate in float32."""

    def create_kernel(conv, relu):
        for parameter in conv.parameters():
            parameter.data = parameter.data.bfloat16().float()
        kernel = create_float_kernel_factory(device, dtype)(conv, relu)
        return lambda x, skip: kernel(x.bfloat16().float(), skip).bfloat16().float()

    return create_kernel


def patch_alternate_dtype(project):
    """Return a patch for the other dtype. The dtype is not part of the recipe, so the stored features are deleted."""
    shutil.rmtree(project.directory / "bags")
    if HAS_NATIVE_BFLOAT16:
        return patch.object(encoder, "select_inference_dtype", lambda _: torch.float32)
    return patch.object(encoder, "create_float_kernel_factory", create_rounding_kernel_factory)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cohorts", nargs="+")
parser.add_argument("--only", nargs="+", choices=EMBED_OPTIONS, default=list(EMBED_OPTIONS))
arguments, results = parser.parse_args(), defaultdict(list)
for cohort in arguments.cohorts:
    for name in ("default", *arguments.only):
        with create_project(cohort) as project:
            default_features = [
                torch.from_numpy(project.get_bag_store().map_features(slide_id)) for slide_id in project.slides
            ]
            with patch_alternate_dtype(project) if name == ALTERNATE_DTYPE_NAME else nullcontext():
                api.embed(project.directory, **EMBED_OPTIONS.get(name, {}))
            api.train(project.directory)
            features = [torch.from_numpy(project.get_bag_store().map_features(slide_id)) for slide_id in project.slides]
            cosine = torch.cosine_similarity(torch.cat(default_features).float(), torch.cat(features).float()).min()
            results[name].append(compute_metrics(project, read_truth(cohort)))
            print(f"{cohort}, {name}: {results[name][-1]}; least cosine to the default {cosine:.5f}", flush=True)
for name, rows in results.items():
    print_table(f"{name}: slide AUC, tile AUC, tile AP", rows)
