"""Handwritten digits under a colour cast, which may or may not give the label away."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from claimcard.data.examples import Examples

# MERGED: Training small models, repeatably, without touching the caller's random state.


Model = TypeVar("Model", bound=nn.Module)


def trained(
    build: Callable[[], Model], draw: Callable[[], tuple[Tensor, Tensor]], steps: int, seed: int, rate: float = 1e-2
) -> Model:
    """Build a classifier, and train it on a fresh batch from `draw` at each step."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        model = build()
        optimiser = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps)
        for _ in range(steps):
            inputs, labels = draw()
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimiser.step()
            schedule.step()
    return model.eval()


CASTS = ("cool", "warm")
TINT = torch.tensor([0.15, 0.0, -0.15]).view(3, 1, 1)
TRAINING_ROWS = 1297


@cache
def digits() -> tuple[Tensor, Tensor]:
    """Grey images, and whether each digit is 5 or more."""
    data = load_digits()
    return torch.tensor(data.images / 16, dtype=torch.float32)[:, None], torch.tensor(data.target >= 5).long()


def _split(seed: int) -> tuple[Tensor, Tensor]:
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(digits()[0])))
    return order[:TRAINING_ROWS], order[TRAINING_ROWS:]


def tinted(images: Tensor, cast: Tensor) -> Tensor:
    return 0.2 + 0.6 * images + (2 * cast - 1).view(-1, 1, 1, 1) * TINT


def _network() -> nn.Module:
    def block(channels: int, width: int, stride: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(channels, width, 3, stride, padding=1), nn.BatchNorm2d(width), nn.ReLU())

    network = nn.Sequential()
    network.add_module("block1", block(3, 16, 1))
    network.add_module("block2", block(16, 32, 2))
    network.add_module("block3", block(32, 32, 2))
    network.add_module("flatten", nn.Flatten())
    network.add_module("head", nn.Linear(128, 2))
    return network


def train_cnn(agreement: float, seed: int, steps: int = 400) -> nn.Module:
    """Train on images whose cast agrees with the label this often: 0.5 tells nothing, and 0.98 is a shortcut."""
    images, labels = digits()
    rows = _split(seed)[0]
    agrees = torch.rand(len(labels), generator=torch.Generator().manual_seed(seed)) < agreement
    casts = torch.where(agrees, labels, 1 - labels)

    def draw() -> tuple[Tensor, Tensor]:
        batch = rows[torch.randint(len(rows), (64,))]
        return tinted(images[batch], casts[batch]), labels[batch]

    return trained(_network, draw, steps, seed)


def cast_pairs(seed: int) -> Examples:
    """Each image that training did not see, under both casts."""
    images, labels = digits()
    rows = _split(seed)[1].repeat_interleave(2)
    casts = torch.arange(len(rows)) % 2
    return Examples(tinted(images[rows], casts), [CASTS[c] for c in casts], labels[rows], rows, name="colour cast")


def ordinary_images(agreement: float, seed: int) -> Tensor:
    """The images that training did not see, under casts that agree with the label as often as they did there."""
    images, labels = digits()
    rows = _split(seed)[1]
    agrees = torch.from_numpy(np.random.default_rng(seed).random(len(rows)) < agreement)
    return tinted(images[rows], torch.where(agrees, labels[rows], 1 - labels[rows]))
