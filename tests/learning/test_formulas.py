"""Optimised operations compared with reference formulas, autograd, timm and scikit-learn."""

import copy

import numpy as np
import pytest
import reference_models
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from napari_rankmix.api.tensors import mix_bags, prototypes, remix
from napari_rankmix.domain.recipes import FeatureRecipe, PretrainRecipe
from napari_rankmix.learning import simclr
from napari_rankmix.learning.backbones import BACKBONES
from napari_rankmix.learning.dataset import RankOffset
from napari_rankmix.learning.encoder import Encoder, normalize_pixels
from napari_rankmix.learning.ensemble_heads import BATCH_SIZE, EnsembleHeads
from napari_rankmix.learning.grad_cam import compute_member_maps
from napari_rankmix.learning.int8_resnet import QuantizedTensor, _Int8Kernel, measure_activation_ranges
from napari_rankmix.learning.logistic import fit_logistic
from napari_rankmix.learning.mixing import select_top_rows
from napari_rankmix.learning.trainer import apply_dropout, compute_distillation_loss
from napari_rankmix.learning.winograd import WinogradKernel


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize(
    ("row_count", "feature_count", "output_count"), [(1, 16, 1), (2, 8, 1), (50, 22, 3), (49, 16, 2)]
)
def test_backbone_outputs_and_gradients_equal_the_reference_model(name, row_count, feature_count, output_count):
    model, bag = (
        BACKBONES[name](feature_count, output_count).double(),
        torch.randn(row_count, feature_count, dtype=torch.float64),
    )
    results = []
    for logits, critical_logits in (model(bag), getattr(reference_models, f"compute_{name}")(model, bag)[:2]):
        loss = logits.sin().sum() + critical_logits.cos().sum()
        results.append(
            [logits, critical_logits, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]
        )
    torch.testing.assert_close(*results)


def test_a_rejected_row_is_never_critical():
    model, bag = BACKBONES["dsmil"](4, 1), torch.randn(9, 4)
    scores, priority = model.score(bag).detach(), torch.zeros(9, 1)
    priority[scores.argmax()] = RankOffset.REJECTED
    torch.testing.assert_close(model(bag, priority)[1], scores.sort(dim=0).values[-2])


def test_rankmix_keeps_the_top_rows_in_their_order():
    assert select_top_rows(torch.tensor([0.1, 0.2, 0, 0.3, 0.15, 0.9, 0.7, 0.8]), 3).tolist() == [5, 6, 7]


@given(st.integers(1, 12), st.integers(1, 12), st.floats(0, 1), st.integers(0, 99))
def test_mixing_methods_equal_their_formulas(short_length, extra_length, weight, seed):
    rng = np.random.default_rng(seed)
    a, b = torch.tensor(rng.random((short_length, 3))), torch.tensor(rng.random((short_length + extra_length, 3)))

    def compute_contribution_of_b(method, aligned_a):
        return mix_bags(a, b, weight, method, lambda bag: bag[:, 0], rng) - (1 - weight) * aligned_a

    top_rows = sorted(sorted(range(len(b)), key=lambda row: -b[row, 0])[:short_length])
    assert torch.allclose(compute_contribution_of_b("rankmix", a), weight * b[top_rows])
    assert torch.allclose(compute_contribution_of_b("direct", torch.cat([a, torch.zeros(extra_length, 3)])), weight * b)
    assert torch.allclose(compute_contribution_of_b("duplicate", a.repeat(13, 1)[: len(b)]), weight * b)
    window = compute_contribution_of_b("shrink", a)
    assert any(torch.allclose(window, weight * b[start : start + short_length]) for start in range(extra_length + 1))


def test_random_mixing_shrinks_or_duplicates_with_equal_probability():
    a, b, rng = torch.rand(3, 2), torch.rand(7, 2), np.random.default_rng(0)
    candidates = [(a.repeat(3, 1)[:7] + b) / 2, *((a + b[start : start + 3]) / 2 for start in range(5))]
    counts = np.zeros(len(candidates))
    for _ in range(400):
        mixed = mix_bags(a, b, 0.5, "random", rng=rng)
        counts += [mixed.shape == expected.shape and torch.allclose(mixed, expected) for expected in candidates]
    assert counts.sum() == 400 and counts / 400 == pytest.approx([0.5, 0.1, 0.1, 0.1, 0.1, 0.1], abs=0.06)


@pytest.mark.parametrize("mode", ["append", "replace", "interpolate", "covary"])
def test_remix_uses_the_nearest_prototypes_of_the_other_bag(mode):
    rng, cluster_centers = np.random.default_rng(0), 100 * torch.eye(8)
    prototypes_a, prototypes_b = prototypes(cluster_centers, rng), prototypes(cluster_centers + 1, rng)
    mixed = remix(prototypes_a, prototypes_b, mode, rng)
    offsets = mixed - cluster_centers[mixed.argmax(dim=1)]
    assert (len(mixed) == 8) == (mode == "replace") and 0 <= offsets.min() <= offsets.max() <= 1
    assert offsets.any() != (mode == "covary"), "clusters of one row have zero covariance"


def test_dropout_zeroes_the_given_rate_and_preserves_the_mean():
    output = apply_dropout(torch.ones(500, 200), 0.2, np.random.default_rng(0))
    assert (output == 0).float().mean() == pytest.approx(0.2, abs=0.01) and output.mean() == pytest.approx(1, abs=0.01)


def test_distillation_loss_equals_the_bernoulli_kl_divergence():
    student, teacher = torch.randn(2, 9, 2)
    expected = torch.distributions.kl_divergence(*(torch.distributions.Bernoulli(logits=z) for z in (teacher, student)))
    torch.testing.assert_close(compute_distillation_loss(student, teacher), expected.mean())


def test_logistic_regression_matches_scikit_learn():
    rows = torch.randn(200, 5)
    targets = (rows[:, :1] + torch.randn(200, 1) > 0.5).float()
    weight, bias = fit_logistic(rows, targets, torch.full((200, 1), 1 / 200), 0.1)
    reference = LogisticRegression(C=1 / 20, tol=1e-8).fit(rows.double(), targets[:, 0])
    assert np.allclose(np.r_[weight[0], bias], np.r_[reference.coef_[0], reference.intercept_], atol=2e-3)


def test_batched_head_gradients_equal_autograd_for_each_member():
    heads = EnsembleHeads(6, 3, 2)
    heads.first.normal_()
    heads.second.normal_(0, 0.1)
    inputs = torch.randn(3, BATCH_SIZE, 7)
    labels = torch.randint(2, (3, BATCH_SIZE))
    weights = torch.rand(3, BATCH_SIZE)
    mask = torch.randint(2, (3, BATCH_SIZE, 256))
    heads.set_gradients(inputs, labels, weights, mask)
    for member in range(3):
        first, second = heads.first[member].clone().requires_grad_(), heads.second[member].clone().requires_grad_()
        logits = ((inputs[member] @ first).relu() * mask[member] * 2) @ second[:-1] + second[-1]
        (F.cross_entropy(logits, labels[member], reduction="none") * weights[member]).mean().backward()
        torch.testing.assert_close((heads.first.grad[member], heads.second.grad[member]), (first.grad, second.grad))


def test_grad_cam_equals_a_backward_pass_through_the_map():
    feature_map = torch.rand(6, 4, 4).requires_grad_()
    head = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.ReLU(), torch.nn.Linear(9, 2))
    logits = head(feature_map.mean(dim=(1, 2)))
    maps = []
    for label in (0, 1):
        (gradient,) = torch.autograd.grad(logits[label] - logits[1 - label], feature_map, retain_graph=True)
        expected = (gradient.mean(dim=(1, 2), keepdim=True) * feature_map).sum(dim=0).relu().detach()
        maps.append(compute_member_maps(feature_map.detach(), head, label)[0])
        torch.testing.assert_close(maps[-1], expected / expected.max().clamp_min(1e-12))
    assert (maps[0] + maps[1]).max() == 1


@given(st.integers(1, 3), st.integers(1, 19), st.integers(1, 19))
def test_winograd_equals_the_convolution(count, height, width):
    conv, x = torch.nn.Conv2d(5, 7, 3, padding=1).requires_grad_(False), torch.randn(count, 5, height, width)
    skip = torch.randn(count, 7, height, width)
    torch.testing.assert_close(WinogradKernel(conv, True)(x, skip), (conv(x) + skip).relu(), atol=2e-3, rtol=0)


NEEDS_AVX2 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="8 bits need AVX2")


@NEEDS_AVX2
@pytest.mark.parametrize("groups", [1, 4])
def test_8_bit_sums_do_not_overflow_with_or_without_vnni(groups):
    conv = torch.nn.Conv2d(16, 8, 3, padding=1, groups=groups, bias=False).requires_grad_(False)
    conv.weight.copy_(torch.randint(100, 128, conv.weight.shape))[:, 0, 0, 0] = 127
    values = torch.randint(200, 256, (2, 16, 5, 5), dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
    expected = conv(values.float())
    actual = _Int8Kernel(conv, True, float(expected.max()))(QuantizedTensor(values, 1.0, 0), None)
    assert (actual.values - expected / actual.scale).abs().max() <= 0.501


@pytest.mark.parametrize("precision", ["float32", "bfloat16", pytest.param("int8", marks=NEEDS_AVX2)])
def test_folded_encoder_agrees_with_timm(precision):
    model, recipe = timm.create_model("resnet18", num_classes=0, zero_init_last=False), FeatureRecipe(tile_px=72)
    pixels = np.random.default_rng(0).integers(0, 256, (8, 72, 72, 3), np.uint8)
    images = (
        (torch.from_numpy(pixels) / 255 - torch.tensor(recipe.mean)).div(torch.tensor(recipe.std)).permute(0, 3, 1, 2)
    )
    with torch.no_grad():
        model(images)
        expected = model.eval()(images)
    if precision == "int8":
        recipe = recipe.with_updates(
            int8_ranges=measure_activation_ranges(model, normalize_pixels(pixels, recipe, torch.device("cpu")))
        )
    actual = Encoder(model, recipe, torch.bfloat16 if precision == "bfloat16" else torch.float32)(pixels)
    min_similarity = {"float32": 0.99999, "bfloat16": 0.999, "int8": 0.99}[precision]
    assert torch.cosine_similarity(torch.from_numpy(actual), expected).min() > min_similarity


def test_cls_mean_pooling_concatenates_class_token_and_patch_mean():
    model = timm.models.VisionTransformer(32, 16, embed_dim=8, depth=1, num_heads=1, reg_tokens=4, num_classes=0).eval()
    recipe = FeatureRecipe(tile_px=32, pooling="cls+mean")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    tokens = model.forward_features(normalize_pixels(pixels, recipe, torch.device("cpu"))).detach()
    assert np.allclose(
        Encoder(model, recipe, torch.float32)(pixels),
        torch.cat([tokens[:, 0], tokens[:, 5:].mean(dim=1)], 1),
        atol=1e-5,
    )


def test_contrastive_loss_equals_the_nt_xent_formula():
    views = F.normalize(torch.randn(6, 4), dim=1)
    terms = [
        (views[i] @ views[(i + 3) % 6] / 0.5).exp() / sum((views[i] @ views[k] / 0.5).exp() for k in range(6) if k != i)
        for i in range(6)
    ]
    torch.testing.assert_close(simclr.compute_contrastive_loss(views, 0.5), -torch.stack(terms).log().mean())


def test_chunked_simclr_step_has_the_gradient_of_the_full_batch(monkeypatch):
    unchunked = simclr.SimCLR(PretrainRecipe(), 32).eval()
    pixels = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    chunked = copy.deepcopy(unchunked)
    for model, chunk_size in ((unchunked, 8), (chunked, 3)):
        monkeypatch.setattr(simclr, "MAX_CHUNK_VIEWS", chunk_size)
        torch.manual_seed(1)
        model.train_step(pixels)
    assert unchunked.trunk.conv1.weight.grad.abs().max() > 0
    torch.testing.assert_close(unchunked.trunk.conv1.weight.grad, chunked.trunk.conv1.weight.grad, atol=1e-6, rtol=1e-2)
