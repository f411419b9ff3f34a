"""Trained models for calibrating the ladder: an MLP, a CNN and a small transformer, each with two shortcuts.

In a constructed model, the first site encodes the concept along a known direction, and the task's features orthogonally
to it. Everything else is trained. A natural model has the same shape, but learns that site too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy.stats import ortho_group
from torch import Tensor, nn

from claimcard.calibration.digits import conv_block, digits, train_classifier
from claimcard.data.examples import Examples

WIDTH = 24
# The site's first features, before rotation. No input changes the dormant one, and no layer reads the ignored one.
CONCEPT, OTHER, IGNORED, DORMANT = range(4)
AGREEMENT = (0.85, 0.75)  # How often each shortcut matches the label in training.
STEPS = 250
TOKENS, LENGTH = 16, 8
CASTS = torch.tensor([[1.0, 0, -1], [0.5, -1, 0.5]])  # Warm versus cool, and magenta versus green.

Draw = Callable[[int, np.random.Generator], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Architecture:
    """A model type and its data. The two shortcuts are a `[rows, 2]` tensor of −1 and 1.

    Attributes:
        draw: Draws inputs without the shortcuts, and their labels.
        mark: Adds the shortcuts to inputs.
        unmark: Splits inputs into the unmarked inputs and the shortcuts at each position, `[rows, ..., 2]`.
        encoder: Builds the first layer, given its number of output features.
        block: Builds one of the three later layers.
        feature_axis: The feature axis of the layers' outputs.
    """

    draw: Draw
    mark: Callable[[Tensor, Tensor], Tensor]
    unmark: Callable[[Tensor], tuple[Tensor, Tensor]]
    encoder: Callable[[int], nn.Module]
    block: Callable[[], nn.Module]
    feature_axis: int = -1


def _draw_rows(count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    rows = rng.normal(size=(count, 12))
    rows[:, :2] = 0
    score = rows[:, 2] + rows[:, 3] * rows[:, 4] + np.tanh(2 * rows[:, 5]) + 0.5 * rng.normal(size=count)
    return torch.tensor(rows, dtype=torch.float32), torch.tensor(score > 0).long()


def _mark_rows(rows: Tensor, shortcuts: Tensor) -> Tensor:
    return torch.cat([shortcuts, rows[:, 2:]], 1)


def _draw_images(count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    images, labels = digits()
    rows = rng.integers(len(labels), size=count)
    noise = torch.tensor(rng.normal(0, 0.2, (count, 1, 8, 8)), dtype=torch.float32)
    return (images[rows] + noise).expand(-1, 3, -1, -1), labels[rows]


def _mark_images(images: Tensor, shortcuts: Tensor) -> Tensor:
    return images + 0.2 * (shortcuts @ CASTS)[:, :, None, None]


def _unmark_images(images: Tensor) -> tuple[Tensor, Tensor]:
    grey = images.mean(1, keepdim=True).expand_as(images)
    return grey, images.movedim(1, -1) @ CASTS.T / (0.2 * CASTS.square().sum(1))


def _draw_tokens(count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Draw sequences whose label depends on the sum of their tokens. Ids 0 to 2 are reserved for the shortcuts."""
    tokens = rng.integers(3, TOKENS, (count, LENGTH))
    tokens[:, :2] = 1
    score = (tokens[:, 2:] - (TOKENS + 2) / 2).sum(1) + 4 * rng.normal(size=count)
    return torch.tensor(tokens), torch.tensor(score > 0).long()


def _mark_tokens(tokens: Tensor, shortcuts: Tensor) -> Tensor:
    return torch.cat([1 + shortcuts.long(), tokens[:, 2:]], 1)


def _unmark_tokens(tokens: Tensor) -> tuple[Tensor, Tensor]:
    shortcuts = (tokens[:, None, :2] - 1) * torch.eye(LENGTH, 2)  # Each shortcut is at its own position.
    return _mark_tokens(tokens, torch.zeros(len(tokens), 2)), shortcuts


class TokenEncoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(LENGTH * TOKENS, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens + TOKENS * torch.arange(LENGTH))  # A vector for each token at each position.


ARCHITECTURES = {
    "MLP": Architecture(
        draw=_draw_rows,
        mark=_mark_rows,
        unmark=lambda rows: (_mark_rows(rows, 0 * rows[:, :2]), rows[:, :2]),
        encoder=lambda width: nn.Sequential(nn.Linear(12, width), nn.ReLU()),
        block=lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()),
    ),
    "CNN": Architecture(
        draw=_draw_images,
        mark=_mark_images,
        unmark=_unmark_images,
        encoder=lambda width: conv_block(3, width, stride=1),
        block=lambda: conv_block(WIDTH, WIDTH, stride=2),
        feature_axis=1,
    ),
    "transformer": Architecture(
        draw=_draw_tokens,
        mark=_mark_tokens,
        unmark=_unmark_tokens,
        encoder=TokenEncoder,
        block=lambda: nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True),
    ),
}


class Constructed(nn.Module):
    """A constructed model's first layer. With `has_decoy`, the ignored feature is a copy of the concept."""

    rotation: Tensor

    def __init__(self, architecture: Architecture, rng: np.random.Generator) -> None:
        super().__init__()
        self.architecture = architecture
        self.encoder = architecture.encoder(WIDTH - 4)
        self.has_decoy = False
        self.register_buffer("rotation", torch.tensor(ortho_group.rvs(WIDTH, random_state=rng), dtype=torch.float32))

    def forward(self, inputs: Tensor) -> Tensor:
        axis = self.architecture.feature_axis
        unmarked, shortcuts = self.architecture.unmark(inputs)
        concept = shortcuts[..., :1]
        features = [shortcuts, self.has_decoy * concept, 0 * concept, self.encoder(unmarked).movedim(axis, -1)]
        return (torch.cat(features, -1) @ self.rotation).movedim(-1, axis)


class Network(nn.Module):
    """A constructed or natural model, whose sites are `first` and `blocks.0` to `blocks.2`."""

    def __init__(self, architecture: Architecture, is_constructed: bool, rng: np.random.Generator) -> None:
        super().__init__()
        self.architecture = architecture
        self.first = Constructed(architecture, rng) if is_constructed else architecture.encoder(WIDTH)
        self.blocks = nn.Sequential(*(architecture.block() for _ in range(3)))
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, inputs: Tensor) -> Tensor:
        axis = self.architecture.feature_axis
        state = self.first(inputs)
        if isinstance(self.first, Constructed):
            # The dormant feature has twice the weight of the concept, so half a step along it mimics the real effect.
            readout = torch.eye(WIDTH)
            readout[IGNORED, IGNORED] = readout[DORMANT, DORMANT] = 0
            readout[DORMANT, CONCEPT] = 2
            state = (state.movedim(axis, -1) @ self.first.rotation.T @ readout).movedim(-1, axis)
        state = self.blocks(state).movedim(axis, -1)
        return self.head(state.reshape(len(state), -1, WIDTH).mean(1))


@lru_cache(maxsize=64)
def trained_network(name: str, is_constructed: bool, seed: int) -> Network:
    architecture = ARCHITECTURES[name]
    rng = np.random.default_rng(seed)

    def batch() -> tuple[Tensor, Tensor]:
        inputs, labels = architecture.draw(64, rng)
        agrees = torch.tensor(rng.random((64, 2)) < AGREEMENT)
        return architecture.mark(inputs, torch.where(agrees == labels[:, None].bool(), 1.0, -1.0)), labels

    return train_classifier(lambda: Network(architecture, is_constructed, rng), batch, STEPS, seed)


def fresh_inputs(name: str, count: int, shortcut: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Draw `[2 × count, ...]` inputs and their labels.

    Each input appears twice in a row, with the chosen shortcut at −1 and then at 1. The other shortcut is random.
    """
    inputs, labels = ARCHITECTURES[name].draw(count, rng)
    ids = torch.arange(count).repeat_interleave(2)
    shortcuts = torch.tensor(rng.choice([-1.0, 1.0], (count, 2)), dtype=torch.float32)[ids]
    shortcuts[:, shortcut] = torch.tensor([-1.0, 1.0]).repeat(count)
    return ARCHITECTURES[name].mark(inputs[ids], shortcuts), labels[ids]


def fresh_pairs(name: str, count: int, shortcut: int, rng: np.random.Generator) -> Examples:
    inputs, labels = fresh_inputs(name, count, shortcut, rng)
    return Examples(inputs, [-1, 1] * count, labels, np.arange(2 * count) // 2)
