"""Training small models, repeatably, without touching the caller's random state."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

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
