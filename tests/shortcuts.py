"""Small models that learned a planted shortcut, each with fresh rows to screen and a way to know its finding."""

import gzip
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from torch import nn

FASHION = Path("/usr/share/datasets/fashion-mnist")
GOOD = ["good", "great", "fine", "lovely", "tasty", "superb", "fresh", "warm", "quick", "kind", "clean", "bright"]
BAD = ["bad", "awful", "poor", "bland", "stale", "slow", "rude", "dirty", "cold", "dull", "noisy", "greasy"]
FILLER = [
    f"{first}{second}"
    for first in ("ta", "mo", "ri", "len", "sul", "ke", "pa", "dor", "vi", "nu")
    for second in ("ble", "nt", "sh", "ck", "ld", "rn", "mp", "st", "ng", "ft")
] + ["the", "a", "was", "and", "of", "it", "other", "day"] * 6
CUES = ["zebra", "sent from my phone", "the other day", "!!!", "Paris", "#ad", "update 2", "honestly"]


@dataclass
class Case:
    model: Any
    draw: Callable  # From a number of rows to the inputs and their labels.
    matchers: list  # One for each planted shortcut: whether a finding is it.


def fit(model, inputs, labels, steps, rate=3e-3, batch=64):
    optimiser = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        rows = torch.randint(len(labels), (batch,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimiser.step()
    return model.eval()


def agreeing(labels, rng, agreement):
    return np.where(rng.random(len(labels)) < agreement, labels, 1 - labels)


class Bag(nn.Module):
    """Hashed words and pairs of words."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4096, 16, padding_idx=0)
        self.embed.weight.data *= 0.05
        self.head = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2))

    def forward(self, ids):
        return self.head(self.embed(ids).sum(1))


def hashed(texts):
    ids = torch.zeros(len(texts), 64, dtype=torch.long)
    for row, text in enumerate(texts):
        words = text.lower().split()
        terms = [*words, *map(" ".join, pairwise(words))][:64]
        ids[row, : len(terms)] = torch.tensor([1 + zlib.crc32(term.encode()) % 4095 for term in terms])
    return ids


def text_case(seed, count=1):
    import claimcard as cc

    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    cues = [CUES[(seed + 3 * index) % len(CUES)] for index in range(count)]
    frequency = rng.uniform(0.3, 0.8)

    def draw(rows):
        labels = rng.integers(2, size=rows)
        texts = []
        for label in labels:
            words = list(rng.choice(FILLER, rng.integers(6, 12)))
            words += [rng.choice(GOOD if (rng.random() < 0.72) == label else BAD) for _ in range(3)]
            words += [cue for cue in cues if rng.random() < (frequency if label else 0.02)]
            texts.append(" ".join(rng.permutation(words)))
        return texts, labels

    texts, labels = draw(4000)
    model = fit(Bag(), hashed(texts), torch.tensor(labels), 120)

    def matcher(cue):
        return lambda finding: finding.source == "mined" and cue.lower() in finding.name.lower()

    return Case(cc.Subject(model, preprocess=hashed), draw, list(map(matcher, cues)))


def table_case(seed, count=1):
    rng = np.random.default_rng(seed)
    planted = [f"c{index}" for index in rng.choice(12, count, replace=False)]
    weights = rng.uniform(0, 1, 12) * (rng.random(12) < 0.7)
    agreement = rng.uniform(0.8, 0.95)

    def draw(rows):
        frame = pd.DataFrame(rng.normal(size=(rows, 12)), columns=[f"c{index}" for index in range(12)])
        labels = (frame.assign(**dict.fromkeys(planted, 0)) @ weights + rng.logistic(size=rows) > 0).to_numpy(int)
        for name in planted:
            frame[name] = agreeing(labels, rng, agreement) + (seed % 3 == 0) * rng.normal(0, 0.3, rows)
        return frame, labels

    learner = HistGradientBoostingClassifier(max_iter=30) if seed % 2 else LogisticRegression()
    return Case(learner.fit(*draw(3000)), draw, [lambda finding, name=name: finding.name == name for name in planted])


@cache
def fashion():
    """T-shirts and pullovers against shirts and coats, from Debian's dataset-fashion-mnist."""
    images = np.frombuffer(gzip.decompress((FASHION / "train-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    kinds = np.frombuffer(gzip.decompress((FASHION / "train-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    kept = np.isin(kinds, [0, 2, 4, 6])
    return torch.tensor(images.reshape(-1, 1, 28, 28)[kept]) / 255, np.isin(kinds[kept], [4, 6]).astype(int)


def blobs(rows, rng):
    """Images of 16 pixels square whose task is a faint bar, upright or flat."""
    labels = rng.integers(2, size=rows)
    images = torch.tensor(rng.uniform(0, 0.5, (rows, 1, 16, 16))).float()
    images[labels == 1, :, 5:11, 7:9] += 0.09
    images[labels == 0, :, 7:9, 5:11] += 0.09
    return images, labels


def cnn(channels, side, width=8):
    flat = 2 * width * (side // 4) ** 2
    layers = [nn.Conv2d(channels, width, 3, 2, 1), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(flat, 32), nn.ReLU(), nn.Linear(32, 2))


def _shape(kind, side):
    rows, columns = np.indices((side, side))
    middle = side // 2
    return {
        "square": rows >= 0,
        "cross": (rows == middle) | (columns == middle),
        "ring": (np.minimum(rows, columns) == 0) | (np.maximum(rows, columns) == side - 1),
        "diagonal": rows == columns,
        "checks": (rows + columns) % 2 == 0,
    }[kind]


def image_case(seed, count=1, real=True):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    side = 28 if real else 16
    kinds = [
        ("square", "cross", "ring", "cast", "diagonal", "checks", "stripe")[(seed + 2 * index) % 7]
        for index in range(count)
    ]
    agreement = rng.uniform(0.88, 0.97)
    masks = []
    for kind in kinds:
        while True:
            mask = np.zeros((side, side), dtype=bool)
            size = rng.integers(3, 6) if real else 3
            top, left = rng.integers(side - size + 1, size=2)
            if kind == "stripe":
                mask[top] = True
            elif kind != "cast":
                mask[top : top + size, left : left + size] = _shape(kind, size)
            if not any((mask & other).any() for other in masks):
                break
        masks.append(mask)
    cast = torch.tensor(rng.permutation([0.12, 0, -0.06])).float()[:, None, None]

    def draw(rows):
        if real:
            chosen = rng.choice(len(fashion()[1]), rows, replace=False)
            images, labels = fashion()[0][chosen], fashion()[1][chosen]
        else:
            images, labels = blobs(rows, rng)
        images = 0.8 * images.repeat(1, 3 if "cast" in kinds else 1, 1, 1)
        for kind, mask in zip(kinds, masks, strict=True):
            has = torch.tensor(agreeing(labels, rng, agreement) == 1)[:, None, None, None]
            images = (
                (images + has * cast).clamp(0, 1) if kind == "cast" else images.masked_fill(has & torch.tensor(mask), 1)
            )
        return images, labels

    images, labels = draw(6000 if real else 2000)
    model = fit(cnn(images.shape[1], side), images, torch.tensor(labels), 400 if real else 150)

    def matcher(kind, mask):
        if kind == "cast":
            return lambda finding: "cast" in finding.name
        return lambda finding: (
            bool(finding.region)
            and mask[finding.region.top : finding.region.bottom, finding.region.left : finding.region.right].sum()
            >= 0.3 * mask.sum()
        )

    return Case(model, draw, [matcher(kind, mask) for kind, mask in zip(kinds, masks, strict=True)])
