"""Handwritten digits with a colour cast that may be correlated with the label, and training of small classifiers."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from claimcard.data.examples import Examples

CASTS = ("cool", "warm")
TINT = torch.tensor([0.15, 0.0, -0.15]).view(3, 1, 1)
TRAINING_ROWS = 1297

Model = TypeVar("Model", bound=nn.Module)


def train_classifier(
    build: Callable[[], Model],
    draw: Callable[[], tuple[Tensor, Tensor]],
    steps: int,
    seed: int,
    learning_rate: float = 1e-2,
) -> Model:
    """Build a classifier, and train it on a new batch from `draw` at each step.

    Training is reproducible, and leaves the caller's random state unchanged.
    """
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        model = build()
        optimiser = torch.optim.AdamW(model.parameters(), lr=learning_rate, weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, learning_rate, total_steps=steps)
        for _ in range(steps):
            inputs, labels = draw()
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimiser.step()
            schedule.step()
    return model.eval()


@cache
def digits() -> tuple[Tensor, Tensor]:
    """Return the greyscale images, and as the label whether each digit is 5 or more."""
    data = load_digits()
    return torch.tensor(data.images / 16, dtype=torch.float32)[:, None], torch.tensor(data.target >= 5).long()


def _split(seed: int) -> tuple[Tensor, Tensor]:
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(digits()[0])))
    return order[:TRAINING_ROWS], order[TRAINING_ROWS:]


def tinted(images: Tensor, cast: Tensor) -> Tensor:
    return 0.2 + 0.6 * images + (2 * cast - 1).view(-1, 1, 1, 1) * TINT


def conv_block(channels: int, width: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, width, 3, stride, padding=1), nn.BatchNorm2d(width), nn.ReLU())


def _network() -> nn.Module:
    network = nn.Sequential()
    network.add_module("block1", conv_block(3, 16, 1))
    network.add_module("block2", conv_block(16, 32, 2))
    network.add_module("block3", conv_block(32, 32, 2))
    network.add_module("flatten", nn.Flatten())
    network.add_module("head", nn.Linear(128, 2))
    return network


def train_cnn(agreement: float, seed: int, steps: int = 400) -> nn.Module:
    """Train on casts that match the label with probability `agreement`. 0.5 is chance, and 0.98 is a shortcut."""
    images, labels = digits()
    rows = _split(seed)[0]
    agrees = torch.rand(len(labels), generator=torch.Generator().manual_seed(seed)) < agreement
    casts = torch.where(agrees, labels, 1 - labels)

    def draw() -> tuple[Tensor, Tensor]:
        batch = rows[torch.randint(len(rows), (64,))]
        return tinted(images[batch], casts[batch]), labels[batch]

    return train_classifier(_network, draw, steps, seed)


def cast_pairs(seed: int) -> Examples:
    """Return each held-out image under both casts."""
    images, labels = digits()
    rows = _split(seed)[1].repeat_interleave(2)
    casts = torch.arange(len(rows)) % 2
    return Examples(tinted(images[rows], casts), [CASTS[c] for c in casts], labels[rows], rows, name="colour cast")


def held_out_images(agreement: float, seed: int) -> Tensor:
    """Return the held-out images, with casts that match the label as often as in training."""
    images, labels = digits()
    rows = _split(seed)[1]
    agrees = torch.from_numpy(np.random.default_rng(seed).random(len(rows)) < agreement)
    return tinted(images[rows], torch.where(agrees, labels[rows], 1 - labels[rows]))
