"""SimCLR: contrastive pretraining of a ResNet18 on two augmented views of each tile."""

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import v2

from napari_rankmix.domain.recipes import PretrainRecipe
from napari_rankmix.learning.device import select_device

PROJECTION_SIZE = 256
MAX_CHUNK_VIEWS = 64
"""The maximum number of views in one backward pass, which bounds memory use at any batch size."""
MEAN, STD = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)


def compute_contrastive_loss(projections: Tensor, temperature: float) -> Tensor:
    """Return the NT-Xent loss of (2n, k) `projections`, whose rows i and i + n are the two views of one tile."""
    normalized = F.normalize(projections, dim=1)
    logits = (normalized @ normalized.T / temperature).fill_diagonal_(-torch.inf)
    return F.cross_entropy(logits, torch.arange(len(normalized), device=normalized.device).roll(len(normalized) // 2))


class SimCLR(nn.Module):
    """A randomly initialised ResNet18 with a projection head and its optimiser, for views of `side_px` pixels."""

    def __init__(self, recipe: PretrainRecipe, side_px: int) -> None:
        super().__init__()
        torch.manual_seed(recipe.seed)
        self._temperature = recipe.temperature
        self.trunk = timm.create_model("resnet18", num_classes=0)
        self.project = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, PROJECTION_SIZE))
        self.to(select_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = torch.optim.Adam(self.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay)
        self._augment = v2.Compose(
            [
                v2.RandomResizedCrop(side_px),
                v2.RandomHorizontalFlip(),
                v2.RandomVerticalFlip(),
                v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(side_px // 20 * 2 + 1)], 0.5),
            ]
        )

    def forward(self, views: Tensor) -> Tensor:
        """Map (n, RGB, rows, columns) bytes to (n, `PROJECTION_SIZE`) projections."""
        return self.project(self.trunk((views / 127.5 - 1).contiguous(memory_format=torch.channels_last)))

    def train_step(self, pixels: np.ndarray) -> float:
        """Take one optimiser step on (n, rows, columns, RGB) bytes, and return the loss."""
        tiles = torch.from_numpy(pixels).to(select_device()).permute(0, 3, 1, 2)
        views = torch.stack([self._augment(tile) for _ in range(2) for tile in tiles])
        chunks = views.tensor_split(-(-len(views) // MAX_CHUNK_VIEWS))
        self.optimizer.zero_grad()
        with torch.set_grad_enabled(len(chunks) == 1):
            projections = torch.cat([self(chunk) for chunk in chunks])
        loss = compute_contrastive_loss(projections.requires_grad_(), self._temperature)
        loss.backward()
        if len(chunks) > 1 and projections.grad is not None:
            for chunk, gradient in zip(chunks, projections.grad.tensor_split(len(chunks)), strict=True):
                self(chunk).backward(gradient)
        self.optimizer.step()
        return loss.item()

    def get_checkpoint(self) -> dict[str, np.ndarray]:
        """Return the weights and Adam's state as arrays, for a safetensors file."""
        moments = {
            f"adam/{index}/{name}": value
            for index, parameter_state in self.optimizer.state_dict()["state"].items()
            for name, value in parameter_state.items()
        }
        return {name: tensor.cpu().numpy() for name, tensor in (self.state_dict() | moments).items()}

    def load_checkpoint(self, arrays: dict[str, np.ndarray]) -> None:
        """Restore the weights and Adam's state from the result of `get_checkpoint`."""
        self.load_state_dict({name: torch.tensor(arrays[name]) for name in self.state_dict()})
        state = {
            index: {name: torch.tensor(arrays[f"adam/{index}/{name}"]) for name in ("step", "exp_avg", "exp_avg_sq")}
            for index, _ in enumerate(self.parameters())
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
