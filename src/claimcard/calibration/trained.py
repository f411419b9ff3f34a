"""Small trained models. Their true effect is not planted, so it is measured on a large sample of pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.calibration.digits import digits, tinted, train_classifier, train_cnn
from claimcard.calibration.planted import Truth, true_effect
from claimcard.data.examples import Examples

TRUTH_PAIRS = 40_000
SYMBOLS = 8
LENGTH = 6
COLUMNS = 8

# Draws a number of inputs, and returns them under each concept value, with their labels.
Draw = Callable[[int, np.random.Generator], tuple[Tensor, Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class TrainedModel:
    model: nn.Module
    draw: Draw
    truth: Truth

    def pairs(self, count: int, rng: np.random.Generator) -> Examples:
        low, high, label = self.draw(count, rng)
        ids = torch.arange(count).repeat(2)
        return Examples(torch.cat([low, high]), torch.arange(2 * count) // count, label[ids], ids)


class Encoder(nn.Module):
    """A two-block transformer with mean pooling."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(SYMBOLS + 2, width)
        self.places = nn.Parameter(0.1 * torch.randn(LENGTH, width))
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(width, 2)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(ids) + self.places).mean(1))


def _digits(count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Draw digits with pixel noise, which makes the population infinite."""
    images, labels = digits()
    rows = torch.from_numpy(rng.integers(len(images), size=count))
    noisy = images[rows] + torch.tensor(rng.normal(0, 0.05, (count, 1, 8, 8)), dtype=torch.float32)
    return tinted(noisy, torch.zeros(count)), tinted(noisy, torch.ones(count)), labels[rows]


def _sequences(count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Draw symbols whose noisy sum determines the label. One marker token encodes the concept."""
    symbols = rng.integers(SYMBOLS, size=(count, LENGTH))
    marker = np.arange(LENGTH) == rng.integers(LENGTH, size=(count, 1))
    label = ((symbols - (SYMBOLS - 1) / 2) * ~marker).sum(1) + rng.normal(size=count) > 0
    low, high = (torch.from_numpy(np.where(marker, SYMBOLS + value, symbols)) for value in (0, 1))
    return low, high, torch.from_numpy(label).long()


def _census(count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Draw census-like columns, one of them mostly zero with a long tail. About a fifth of the labels are 1."""
    columns = rng.normal(size=(count, COLUMNS))
    columns[:, 1] = np.where(rng.random(count) < 0.1, rng.exponential(3, count), 0)
    columns[:, 2:5] = columns[:, 2:5] > 0.5
    score = 1.5 * columns[:, 0] + 2 * columns[:, 1] + 2 * columns[:, 2] - 3.5 + rng.logistic(size=count)
    low, high = (torch.tensor(np.column_stack([columns, np.full(count, value)])).float() for value in (0, 1))
    return low, high, torch.from_numpy(score > 0).long()


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(COLUMNS + 1, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 2))


def _train(build: Callable[[], nn.Module], draw_pairs: Draw, agreement: float, seed: int) -> nn.Module:
    rng = np.random.default_rng(seed)

    def draw() -> tuple[Tensor, Tensor]:
        low, high, label = draw_pairs(256, rng)
        concept = torch.from_numpy(rng.random(len(label)) < agreement) == label.bool()
        return torch.where(concept[:, None], high, low), label

    return train_classifier(build, draw, 300, seed)


TRAINED_MODELS: dict[str, tuple[Callable[[float, int], nn.Module], Draw]] = {
    "trained MLP": (partial(_train, _mlp, _census), _census),
    "trained CNN": (train_cnn, _digits),
    "trained transformer": (partial(_train, Encoder, _sequences), _sequences),
}


@cache
def trained_model(name: str, agreement: float, seed: int) -> TrainedModel:
    """Train a model on data in which the concept matches the label with probability `agreement`."""
    train, draw = TRAINED_MODELS[name]
    model = train(agreement, seed)
    *members, label = draw(TRUTH_PAIRS, np.random.default_rng(0))
    with torch.no_grad():
        low, high = (model(x).diff()[:, 0].double().numpy() for x in members)
    return TrainedModel(model, draw, true_effect(low, high, high, low, label=label.numpy() > 0))
