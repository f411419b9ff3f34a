"""The benchmark workloads: rank-one erasures at one site."""

import time
from dataclasses import dataclass

import torch

import claimcard as cc

TOKENS = 24


@dataclass(frozen=True)
class Workload:
    """`block` is the site's index among the model's blocks, and `position` a token index, or None for all."""

    model: str
    path: str
    block: int
    position: int | None
    width: int
    kind: str = "causal"

    def subject(self, device: str = "cpu") -> cc.Subject:
        return cc.Subject.load(self.model, device=device, answers=(" he", " she") if self.kind == "causal" else None)

    def inputs(self, rows: int | None = None) -> torch.Tensor:
        """Return inputs of equal length, so that no library spends time on padding."""
        generator = torch.Generator().manual_seed(0)
        if self.kind == "image":
            return torch.randn(rows or 8, 3, 224, 224, generator=generator)
        return torch.randint(1000, 20000, (rows or 32, TOKENS), generator=generator)

    def directions(self, count: int) -> torch.Tensor:
        directions = torch.randn(count, self.width, generator=torch.Generator().manual_seed(1))
        return directions / directions.norm(dim=1, keepdim=True)

    def edits(self, directions: torch.Tensor) -> list[cc.Erase]:
        site = cc.Site(self.path, position="all" if self.position is None else self.position)
        return [cc.Erase(site, cc.Subspace.orthogonal(direction)) for direction in directions]

    def erased(self, state: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
        """Apply the same edit in plain PyTorch, for the other libraries."""
        if self.kind == "image":
            return state - torch.einsum("nchw,c->nhw", state, direction)[:, None] * direction[:, None, None]
        where, state = slice(None) if self.position is None else self.position, state.clone()
        state[:, where] -= (state[:, where] @ direction)[..., None] * direction
        return state


WORKLOADS = {
    "gpt2-last": Workload("openai-community/gpt2", "transformer.h.5", 5, -1, 768),
    "smollm2-last": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.14", 14, -1, 576),
    "gpt2-13th": Workload("openai-community/gpt2", "transformer.h.5", 5, 12, 768),
    "distilbert": Workload(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "distilbert.transformer.layer.2",
        2,
        None,
        768,
        "encoder",
    ),
    "resnet-50": Workload("microsoft/resnet-50", "resnet.encoder.stages.2.layers.0", 7, None, 1024, "image"),
}


def timed(function):
    """Call a function, and return the elapsed seconds and its result."""
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result
