"""Synthetic inspection images from four plants, one of which has a darker enclosure."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

SIZE = 24
DEFECTS = ["sound", "scratch", "pit", "stain"]
PLANTS = {"A": 0.60, "B": 0.55, "C": 0.65, "D": 0.45}  # the brightness of each enclosure
LIGHTS = ["even", "side"]


@dataclass(frozen=True)
class Parts:
    """Parts on the line. A part's `seed` fixes its pose, its defect's look and its grain."""

    defect: np.ndarray
    plant: np.ndarray
    light: np.ndarray
    enclosure: np.ndarray
    seed: int

    def at(self, enclosure) -> "Parts":
        """The same parts in another enclosure."""
        return replace(self, enclosure=np.broadcast_to(enclosure, self.defect.shape))


def draw(count, seed, dark_defect_rate=0.5, other_defect_rate=0.5, only_in_side_light=False) -> Parts:
    """Plant D's defect rate may differ from the others', perhaps only under one light."""
    rng = np.random.default_rng(seed)
    plant, light = rng.choice(list(PLANTS), count), rng.choice(LIGHTS, count)
    rate = np.where(plant == "D", dark_defect_rate, other_defect_rate)
    rate = np.where(only_in_side_light & (light == "even"), 0.5, rate)
    defect = (rng.random(count) < rate) * rng.integers(1, len(DEFECTS), count)
    return Parts(defect, plant, light, np.array([PLANTS[name] for name in plant]) + rng.normal(0, 0.02, count), seed)


def render(parts: Parts, shot=None) -> torch.Tensor:
    """`[n, 1, 24, 24]`. Each `shot` is another photograph of the same parts, with fresh sensor noise."""
    rng, count = np.random.default_rng([parts.seed, 1]), len(parts.defect)
    down, across = np.mgrid[:SIZE, :SIZE] - (SIZE - 1) / 2
    row, column, angle, depth = (
        rng.uniform(*ends, (count, 1, 1)) for ends in ((-3, 3), (-3, 3), (0, np.pi), (0.02, 0.3))
    )
    y, x = down - row, across - column
    along, aside = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    marks = [
        0 * x,
        np.exp(-(aside**2) / 0.6 - along**2 / 20),
        -np.exp(-(x**2 + y**2) / 2.5),
        -0.6 * np.exp(-(x**2 + y**2) / 16),
    ]
    surface = 0.6 + depth * np.choose(parts.defect[:, None, None], marks) + rng.normal(0, 0.04, x.shape)
    image = np.where(down**2 + across**2 < 81, surface, parts.enclosure[:, None, None])
    image = image + (parts.light == "side")[:, None, None] * 0.15 * across / SIZE
    if shot is not None:
        image = image + np.random.default_rng([parts.seed, 2, shot]).normal(0, 0.004, x.shape)
    return torch.tensor(image.clip(0, 1) * 255).round().float()[:, None] / 255


class Inspector(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = [(1, 12, 1), (12, 24, 2), (24, 24, 2), (24, 24, 2)]
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b, stride in sizes)
        )
        self.head = nn.Linear(24, len(DEFECTS))

    def forward(self, images):
        return self.head(self.blocks(images).mean((2, 3)))


def train(parts: Parts, seed=0, steps=600, enclosures=None) -> nn.Module:
    """With `enclosures`, each part is also re-rendered in one of them, and its logits must agree."""
    torch.manual_seed(seed)
    model, images, labels = Inspector(), render(parts), torch.tensor(parts.defect)
    twins = enclosures and render(parts.at(np.random.default_rng(seed).uniform(*enclosures, len(labels))))
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for _ in range(steps):
        rows = torch.randint(len(labels), (64,))
        logits = model(torch.cat([images[rows], twins[rows]]) if enclosures else images[rows]).view(
            -1, 64, len(DEFECTS)
        )
        loss = nn.functional.cross_entropy(logits[0], labels[rows]) + 8 * (logits - logits.mean(0)).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return model.eval()
