"""Baselines: torchmil's models and a mean-pooling regression, on a project's features and folds."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from napari_rankmix.learning.device import create_worker_pool
from napari_rankmix.learning.scaling import Scaler


def compute_torchmil_auc(project, model_name, epochs=40):
    """Return the out-of-fold slide AUC of `predict_with_torchmil` on raw features."""
    slide_labels = [slide.label == "tumor" for slide in project.slides.values()]
    return roc_auc_score(slide_labels, predict_with_torchmil(project, model_name, epochs)[0])


def predict_with_torchmil(project, model_name, epochs=40, standardise=False):
    """Return out-of-fold slide scores and concatenated tile scores of torchmil's `abmil` or `dsmil`.

    Training uses batch size 1 and Adam at 2e-4. `standardise` scales features as the default recipe does. The tile
    scores are the model's instance predictions.
    """
    from torchmil.models import ABMIL, DSMIL

    slides = list(project.slides.values())
    bags = [torch.from_numpy(project.get_bag_store().map_features(slide.slide_id)) for slide in slides]
    targets, scores = torch.tensor([float(slide.label == "tumor") for slide in slides]), np.zeros(len(slides))
    tile_scores = [None] * len(slides)
    torch.manual_seed(0)
    shape = (bags[0].shape[1],)
    models = {
        fold: ABMIL(shape, gated=True) if model_name == "abmil" else DSMIL(shape)
        for fold in sorted({slide.fold for slide in slides})
    }

    def train_fold(fold):
        model, rng = models[fold], np.random.default_rng(fold)
        optimizer = torch.optim.Adam(model.parameters(), 2e-4, fused=True)
        train_indices = [index for index, slide in enumerate(slides) if slide.fold != fold]
        scaler = Scaler(shape[0])
        if standardise:
            scaler.fit(torch.cat([bags[index][:: len(bags[index]) // 256 + 1] for index in train_indices]))
        for index in np.concatenate([rng.permutation(train_indices) for _ in range(epochs)]):
            optimizer.zero_grad()
            sum(model.compute_loss(targets[index, None], scaler(bags[index])[None])[1].values()).backward()
            optimizer.step()
        with torch.no_grad():
            for index in set(range(len(slides))) - set(train_indices):
                slide_score, instance_scores = model.eval().predict(scaler(bags[index])[None], return_inst_pred=True)
                scores[index], tile_scores[index] = slide_score.item(), instance_scores.numpy().ravel()

    with create_worker_pool() as pool:
        list(pool.map(train_fold, models))
    return scores, np.concatenate(tile_scores)


def compute_mean_pooling_auc(project):
    """Return the out-of-fold macro AUC of a logistic regression on each bag's mean features."""
    slides = list(project.slides.values())
    means = np.array(
        [project.get_bag_store().map_features(slide.slide_id).mean(axis=0, dtype=float) for slide in slides]
    )
    labels, folds = np.array([slide.label for slide in slides]), np.array([slide.fold for slide in slides])
    class_names = np.unique(labels)
    scores = np.zeros((len(slides), len(class_names)))
    for fold in np.unique(folds):
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(
            means[folds != fold], labels[folds != fold]
        )
        scores[folds == fold] = model.predict_proba(means[folds == fold])
    return np.mean([roc_auc_score(labels == name, scores[:, index]) for index, name in enumerate(class_names)])
