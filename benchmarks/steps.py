"""Training steps on bags of 15,000 x 512, and ensemble training and voting, against reference implementations."""

import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torchmil.models import DSMIL as PeerDSMIL

from napari_rankmix.domain.recipes import EnsembleRecipe, TrainRecipe
from napari_rankmix.learning.device import create_worker_pool
from napari_rankmix.learning.ensemble_heads import EnsembleHeads
from napari_rankmix.learning.fold_model import create_backbone, select_pooled_rows
from napari_rankmix.learning.member_sampling import TilePool, sample_members
from napari_rankmix.learning.tile_context import TileContext
from napari_rankmix.learning.trainer import LabelledTiles, Trainer, TrainingBag

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import reference_models

rng = np.random.default_rng(0)
bags, targets = [torch.randn(15_000, 512), torch.randn(16_000, 512)], [torch.zeros(1), torch.ones(1)]


def time_training_step(title, model, compute_loss):
    optimizer, times = torch.optim.Adam(model.parameters(), fused=True), []
    for _ in range(9):
        start = time.perf_counter()
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    print(f"{title}: {1000 * median(times):.1f} ms", flush=True)


def compute_reference_loss(forward):
    """Return the RankMix loss with a full forward pass to rank each bag, a sort, and torch's dropout."""
    with torch.no_grad():
        first_bag, second_bag = (
            bag[forward(bag)[2][:, 0].argsort(descending=True)[:15_000].sort().values] for bag in bags
        )
    logits, max_scores, _ = forward(F.dropout(0.7 * first_bag + 0.3 * second_bag, 0.2))
    return sum(F.binary_cross_entropy_with_logits(output, torch.tensor([0.3])) for output in (logits, max_scores))


def make_empty_context(row_count):
    return TileContext(torch.full((row_count, 2), torch.nan), torch.zeros(row_count, 0))


def time_trainer_step(title, recipe):
    model = create_backbone(recipe, 512, 1)
    rows = [select_pooled_rows(bag[:, :1].numpy(), recipe.max_tiles) for bag in bags]
    training_bags = [
        TrainingBag(partial(bag.__getitem__, pooled_rows), target, make_empty_context(len(bag[pooled_rows])))
        for bag, pooled_rows, target in zip(bags, rows, targets, strict=True)
    ]
    trainer = Trainer(
        recipe,
        training_bags,
        training_bags,
        LabelledTiles(torch.zeros(0, 512), make_empty_context(0), torch.zeros(0, 1)),
        rng,
    )
    time_training_step(title, model, lambda: trainer.compute_step_loss(model, model, 0))


for name in ("frmil", "dsmil"):
    model = create_backbone(TrainRecipe(model=name), 512, 1)
    time_training_step(
        f"{name}, plain formulas",
        model,
        partial(compute_reference_loss, partial(getattr(reference_models, f"compute_{name}"), model)),
    )
    time_trainer_step(f"{name}, ours on whole bags", TrainRecipe.from_preset("paper", model=name))
    time_trainer_step(f"{name}, ours by default", TrainRecipe(model=name))
paper_model = nn.ModuleList([model, nn.Linear(512, 512), nn.Linear(512, 512)])
time_training_step(
    "dsmil, the paper's heavier form",
    paper_model,
    partial(
        compute_reference_loss,
        partial(reference_models.compute_dsmil, model, first=paper_model[1], value=paper_model[2]),
    ),
)
peer = PeerDSMIL((512,))
time_training_step(
    "torchmil's DSMIL, unmixed", peer, lambda: sum(peer.compute_loss(targets[0], bags[0][None])[1].values())
)

patient_indices = np.repeat(np.arange(48), 100)
pool, features = (
    TilePool(patient_indices, patient_indices, patient_indices % 2, patient_indices * 0, patient_indices.astype(str)),
    torch.rand(4800, 512),
)
samples = sample_members(pool, 2, EnsembleRecipe(), 0)


def train_fold_heads(_):
    heads = EnsembleHeads(512, 15, 2)
    heads.components.fit(features, torch.zeros(2, 0, 512))
    heads.fit(features, pool, samples, 10, np.random.default_rng(0), lambda fraction: None)
    return heads


start = time.perf_counter()
with create_worker_pool() as worker_pool:
    heads, *_ = worker_pool.map(train_fold_heads, range(5))
print(f"75 heads, ours: {time.perf_counter() - start:.1f} s")
start = time.perf_counter()
for sample in samples * 5:
    head = nn.Sequential(nn.Linear(512, 256), nn.ReLU(), nn.Dropout(0.5), nn.Linear(256, 2))
    optimizer = torch.optim.Adamax(head.parameters(), 1e-3)
    for batch in (batch for _ in range(10) for batch in rng.permutation(len(sample.train_indices)).reshape(-1, 24)):
        optimizer.zero_grad()
        F.cross_entropy(head(features[sample.train_indices[batch]]), torch.from_numpy(sample.labels[batch])).backward()
        optimizer.step()
print(f"75 heads, one after another: {time.perf_counter() - start:.1f} s")
slide_features = torch.rand(120_000, 512).half().numpy()
with create_worker_pool() as worker_pool:
    start = time.perf_counter()
    worker_pool.submit(heads.predict_classes, slide_features).result()
print(f"Votes on 120,000 tiles, one core: {time.perf_counter() - start:.2f} s")
