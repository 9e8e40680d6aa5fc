"""`heads` ensemble members: dense heads on stored features, trained and evaluated in batched matrix products."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from napari_rankmix.analysis.abstention import compute_balanced_accuracy
from napari_rankmix.learning.member_sampling import MemberSample, TilePool, compute_class_weights
from napari_rankmix.learning.pca_projection import PcaProjection

HIDDEN_SIZE = 256
BATCH_SIZE = 24
LEARNING_RATE = 1e-3
INFERENCE_CHUNK_ROWS = 128


class EnsembleHeads(nn.Module):
    """A two-layer classifier for each member, on a shared PCA projection of the features.

    `first` is (members, components + 1, hidden) and `second` is (members, hidden + 1, classes). The last row of each
    layer is its bias.
    """

    first: Tensor
    second: Tensor

    def __init__(self, feature_count: int, member_count: int, class_count: int) -> None:
        super().__init__()
        self.components = PcaProjection(feature_count, class_count)
        self.register_buffer("first", torch.zeros(member_count, self.components.inputs.shape[1] + 1, HIDDEN_SIZE))
        self.register_buffer("second", torch.zeros(member_count, HIDDEN_SIZE + 1, class_count))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> EnsembleHeads:
        """Build the heads from the arrays of a stored `state_dict`."""
        heads = cls(len(arrays["components.axes"]), len(arrays["second"]), arrays["second"].shape[2])
        heads.load_state_dict({name: torch.tensor(arrays[name]) for name in heads.state_dict()})
        return heads

    def forward(self, inputs: Tensor) -> Tensor:
        """Return (members, classes, n) logits of (n, components) `inputs`."""
        inputs_with_bias = _append_bias_column(inputs).T
        first, second = self.first.transpose(1, 2).flatten(0, 1), self.second.transpose(1, 2)
        hidden = (
            (first @ chunk).relu_().view(len(second), HIDDEN_SIZE, -1)
            for chunk in inputs_with_bias.split(INFERENCE_CHUNK_ROWS, dim=1)
        )
        return torch.cat([torch.baddbmm(second[..., -1:], second[..., :-1], chunk) for chunk in hidden], dim=2)

    def compute_tile_logits(self, features: Tensor) -> Tensor:
        """Return differentiable (members, classes) logits of one tile's unscaled (1, d) `features`."""
        inputs = self.components(features)[0]
        hidden = (inputs @ self.first[:, :-1] + self.first[:, -1:]).relu()
        return (hidden @ self.second[:, :-1] + self.second[:, -1:])[:, 0]

    def predict_classes(self, features: np.ndarray | Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return (members, m) uint8 class indices and an (m,) out-of-distribution mask for (m, d) `features`."""
        inputs, is_out_of_distribution = self.components.project_slide(features)
        return self(inputs).max(dim=1).indices.to(torch.uint8).numpy(), is_out_of_distribution

    def fit(
        self,
        features: Tensor,
        pool: TilePool,
        samples: Sequence[MemberSample],
        epoch_count: int,
        rng: np.random.Generator,
        report_progress: Callable[[float], None],
    ) -> None:
        """Train one member on each of `samples` with Adamax, and keep its epoch with the best validation accuracy.

        `features` (n, d) has a row for each tile of `pool`. `components` must be fitted first. `report_progress`
        receives the completed fraction before each epoch.
        """
        inputs_with_bias = _append_bias_column(self.components(features)[0])
        for layer in (self.first, self.second):
            glorot_bound = (6 / (layer.shape[1] - 1 + layer.shape[2])) ** 0.5
            layer[:, :-1] = torch.from_numpy(rng.uniform(-glorot_bound, glorot_bound, layer[:, :-1].shape))
        optimizer = torch.optim.Adamax([self.first, self.second], LEARNING_RATE)
        step_count = -(-max(len(sample.train_indices) for sample in samples) // BATCH_SIZE)
        class_weights = [compute_class_weights(sample, pool) for sample in samples]
        best_accuracies = np.full(len(samples), -1.0)
        best_first, best_second = self.first.clone(), self.second.clone()
        for epoch in range(epoch_count):
            report_progress(epoch / epoch_count)
            orders = [
                np.resize(rng.permutation(len(sample.train_indices)), (step_count, BATCH_SIZE)) for sample in samples
            ]
            indices = _stack_batches([sample.train_indices for sample in samples], orders)
            labels = _stack_batches([sample.labels for sample in samples], orders)
            weights = _stack_batches(class_weights, orders)
            for step in range(step_count):
                bits = rng.bit_generator.random_raw(len(samples) * BATCH_SIZE * HIDDEN_SIZE // 64).view(np.uint8)
                dropout_mask = torch.from_numpy(np.unpackbits(bits)).view(len(samples), BATCH_SIZE, HIDDEN_SIZE)
                self.set_gradients(inputs_with_bias[indices[step]], labels[step], weights[step], dropout_mask)
                optimizer.step()
            for member, sample in enumerate(samples):
                hidden = (inputs_with_bias[sample.validation_indices] @ self.first[member]).relu_()
                logits = torch.addmm(self.second[member, -1], hidden, self.second[member, :-1])
                predictions = logits.argmax(dim=1).numpy()
                accuracy = compute_balanced_accuracy(predictions, pool.labels[sample.validation_indices])
                if accuracy >= best_accuracies[member]:
                    best_accuracies[member] = accuracy
                    best_first[member], best_second[member] = self.first[member], self.second[member]
        self.first, self.second = best_first, best_second

    def set_gradients(self, inputs: Tensor, labels: Tensor, weights: Tensor, dropout_mask: Tensor) -> None:
        """Set each layer's `grad` to the gradient of each member's mean weighted cross-entropy.

        `inputs` is (members, batch, components + 1), `labels` and `weights` are (members, batch), and `dropout_mask` is
        (members, batch, hidden) for a rate of 0.5. The backward pass is explicit, because autograd's overhead exceeds
        the cost of these small products.
        """
        hidden = torch.bmm(inputs, self.first).relu_().mul_(dropout_mask.float())
        output_weights = 2 * self.second[:, :-1].transpose(1, 2).contiguous()
        logit_gradient = torch.baddbmm(self.second[:, -1, :, None], output_weights, hidden.transpose(1, 2)).softmax(
            dim=1
        )
        logit_gradient.scatter_add_(1, labels[:, None], logit_gradient.new_full(labels[:, None].shape, -1))
        logit_gradient.mul_(weights[:, None] / BATCH_SIZE)
        second_gradient = torch.cat(
            [2 * torch.bmm(logit_gradient, hidden), logit_gradient.sum(dim=2, keepdim=True)], dim=2
        )
        self.second.grad = second_gradient.transpose(1, 2)
        hidden_gradient = torch.bmm(logit_gradient.transpose(1, 2), output_weights).mul_(hidden.sign_())
        self.first.grad = torch.bmm(inputs.transpose(1, 2), hidden_gradient)


def _append_bias_column(inputs: Tensor) -> Tensor:
    return torch.cat([inputs, inputs.new_ones(len(inputs), 1)], dim=1)


def _stack_batches(arrays: Sequence[np.ndarray], orders: Sequence[np.ndarray]) -> Tensor:
    """Index each member's array with its (steps, batch) order, and stack the results to (steps, members, batch)."""
    return torch.from_numpy(np.stack([array[order] for array, order in zip(arrays, orders, strict=True)], axis=1))


def count_votes(predictions: np.ndarray, class_count: int) -> np.ndarray:
    """Return (m, classes) uint8 vote counts of the (members, m) class indices `predictions`."""
    return np.stack([(predictions == label).sum(axis=0, dtype=np.uint8) for label in range(class_count)], axis=1)
