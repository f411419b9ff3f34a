"""Low-rank tuning that makes the members of each pair agree, while other behaviour stays.

The loss has three parts. Members are drawn to the mean of their pair. That mean is held at the original's, which is
what the model says with the concept averaged out, and with labels is also drawn to the right answer. Ordinary rows are
held at the original's outputs.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.stats import means_by, stream
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.state_guard import borrowed
from claimcard.network.tensors import loss_scores
from claimcard.workflows.repair.erasure import Directions
from claimcard.workflows.repair.layers import Deltas, Layer, outputs_with_gradients
from claimcard.workflows.repair.samples import Sample

SMALL_MODEL = 5_000_000  # Parameters. A larger model has only its later layers tuned, in smaller batches.
MOST_LAYERS = 40
ROWS_IN_A_STEP = {True: 64, False: 24}
MOST_MEMBERS = 6
RATE = 0.03
AGREEMENT = 2.0
ANCHOR_BESIDE_LABELS = 0.2


@dataclass(frozen=True)
class Recipe:
    rank: int
    steps: int
    keep_weight: float
    seed: int


class Adapter:
    """A change of one layer's weight by `up @ down`, and of its bias, in units of that layer's own sizes."""

    def __init__(self, layer: Layer, rank: int, start: Tensor | None, generator: torch.Generator) -> None:
        matrix = layer.matrix
        self.layer = layer
        rank = min(rank, len(matrix), matrix[0].numel())
        self.width = matrix[0].numel()
        down = torch.randn(rank, self.width, generator=generator)
        if start is not None and not layer.is_convolution:
            # The directions in which pairs differ are what the change must read.
            known = min(len(start), -(-rank // 2))
            down[:known] = start[:known] * math.sqrt(self.width)
        self.down = down.to(matrix).requires_grad_()
        self.up = matrix.new_zeros(len(matrix), rank, requires_grad=True)
        self.shift = matrix.new_zeros(len(matrix), requires_grad=True)
        self.scale = layer.output_size / layer.input_size / math.sqrt(self.width * rank)

    @property
    def matrix(self) -> Tensor:
        return (self.scale * self.up @ self.down).reshape(self.layer.matrix.shape)

    @property
    def bias(self) -> Tensor:
        return self.layer.output_size * self.shift

    def hook(self, module: Any, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        state = given[0].to(self.up)
        bias = None if module.bias is None else self.bias
        if self.layer.is_convolution:
            return output + module._conv_forward(state, self.matrix, bias).to(output)
        return output + functional.linear(state @ self.down.T, self.scale * self.up, bias).to(output)


class Teacher:
    """One sample, ready to be drawn from, with the scores that its rows are held at."""

    def __init__(self, subject: Subject, sample: Sample, outputs: Outputs) -> None:
        self.sample = sample
        self.encoded = Encoded(subject.interface, sample.inputs)
        scores = loss_scores(outputs, torch.from_numpy(sample.raw)).numpy()
        self.target = torch.from_numpy(means_by(sample.pair, scores, sample.pair.max() + 1)[sample.pair]).float()
        order = np.argsort(sample.pair, kind="stable")
        self.members = np.split(order, np.cumsum(np.bincount(sample.pair))[:-1])
        self.shapes = self.encoded.shapes[[rows[0] for rows in self.members]]
        # Labelled rows count as if each label had as many of every concept value.
        self.weights = torch.ones(len(sample))
        if sample.truth is not None and sample.value is not None and outputs.kind != "value":
            self.weights = torch.from_numpy(balancing(sample.truth.astype(np.intp), sample.value)).float()

    def draw(self, count: int, rng: np.random.Generator) -> Indices:
        """Some members of pairs. Those of one length share a pass, so a step takes pairs of only two lengths."""
        lengths = rng.choice(self.shapes, 2)
        size = min(len(self.members[0]), MOST_MEMBERS)
        pairs = rng.permutation(np.flatnonzero(np.isin(self.shapes, lengths)))[: max(count // size, 1)]
        return np.concatenate([rng.permutation(self.members[pair])[:MOST_MEMBERS] for pair in pairs])


def balancing(label: Indices, value: Indices) -> Any:
    """Weights under which the concept's values are equally common within each label, which keeps its own weight."""
    counts = np.zeros((label.max() + 1, value.max() + 1))
    np.add.at(counts, (label, value), 1)
    return (counts.sum(1) / np.maximum((counts > 0).sum(1), 1))[label] / counts[label, value]


def tuned_layers(subject: Subject, layers: Sequence[Layer]) -> list[Layer]:
    return list(layers if _is_small(subject) else layers[max(len(layers) // 2 - 1, len(layers) - MOST_LAYERS) :])


def _is_small(subject: Subject) -> bool:
    return sum(parameter.numel() for parameter in subject.module.parameters()) <= SMALL_MODEL


def tune(
    subject: Subject,
    layers: Sequence[Layer],
    starts: Sequence[Directions],
    pairs: Sequence[Sample],
    keep: Sample | None,
    outputs: Outputs,
    recipe: Recipe,
) -> Deltas:
    """The change of weights. The model itself is left as it was."""
    rng = stream(recipe.seed, "tuning")
    generator = torch.Generator().manual_seed(recipe.seed)
    start_at = {each.layer.path: each.basis for each in starts}
    adapters = [Adapter(layer, recipe.rank, start_at.get(layer.path), generator) for layer in layers]
    count = ROWS_IN_A_STEP[_is_small(subject)]
    # Changes in many layers add up, so each takes smaller steps.
    rate = RATE / math.sqrt(len(adapters))
    readers = [each.down for each in adapters]
    writers = [tensor for each in adapters for tensor in (each.up, each.shift)]
    groups: list[dict[str, Any]] = [{"params": readers, "lr": RATE}, {"params": writers, "lr": rate}]
    optimiser = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: _share_of_rate(step, recipe.steps))

    with borrowed(subject.module):
        teachers = [Teacher(subject, sample, outputs) for sample in pairs]
        ordinary = Teacher(subject, keep, outputs) if keep else None
    spread = _spread(teachers)
    with ExitStack() as hooks, borrowed(subject.module, grad=True), progress.stage("Tuning"):
        for adapter in adapters:
            hooks.enter_context(adapter.layer.module.register_forward_hook(adapter.hook))
        for step in range(recipe.steps):
            optimiser.zero_grad()
            for teacher in teachers:
                rows = teacher.draw(max(count // len(teachers), count // 2), rng)
                _on_pairs(teacher, rows, outputs, spread).backward()
            if ordinary:
                (
                    recipe.keep_weight * _on_ordinary(ordinary, ordinary.draw(count // 2, rng), outputs, spread)
                ).backward()
            torch.nn.utils.clip_grad_norm_([*readers, *writers], 1.0)
            optimiser.step()
            schedule.step()
            progress.advance((step + 1) / recipe.steps)

    deltas: dict[str, Tensor] = {}
    for adapter in adapters:
        deltas |= adapter.layer.deltas(adapter.matrix.detach(), adapter.bias.detach())
    return deltas


def _share_of_rate(step: int, steps: int) -> float:
    """A short rise, and then a fall to nothing, so that the last steps settle."""
    return min((step + 1) / (0.05 * steps + 1), 1 - step / steps)


def _spread(teachers: Sequence[Teacher]) -> Tensor:
    """The unit of the loss: how far the scores vary once the concept is averaged out."""
    spread = torch.cat([teacher.target for teacher in teachers]).std(0)
    return spread.clamp_min(max(0.2 * float(spread.mean()), 1e-6))


def _distance(scores: Tensor, target: Tensor, spread: Tensor, smooth: float) -> Tensor:
    """Like a square near zero and like a plain distance beyond, so that a few far rows do not lead."""
    scaled = (scores - target.to(scores)) / spread.to(scores)
    return functional.smooth_l1_loss(scaled, torch.zeros_like(scaled), beta=smooth)


def _on_pairs(teacher: Teacher, rows: Indices, outputs: Outputs, spread: Tensor) -> Tensor:
    scores = loss_scores(outputs, outputs_with_gradients(teacher.encoded, rows))
    pair = teacher.sample.pair[rows]
    same_pair = torch.from_numpy(pair[:, None] == pair).to(scores)
    pair_means = same_pair @ scores / same_pair.sum(1, keepdim=True)
    disagreement = AGREEMENT * _distance(scores, pair_means, spread, smooth=0.05)
    anchor = _distance(pair_means, teacher.target[rows], spread, smooth=1.0)
    if teacher.sample.truth is None:
        return disagreement + anchor
    return disagreement + ANCHOR_BESIDE_LABELS * anchor + _on_labels(teacher, rows, scores, outputs, spread)


def _on_ordinary(teacher: Teacher, rows: Indices, outputs: Outputs, spread: Tensor) -> Tensor:
    scores = loss_scores(outputs, outputs_with_gradients(teacher.encoded, rows))
    if teacher.sample.truth is not None:
        return _on_labels(teacher, rows, scores, outputs, spread)
    return _distance(scores, teacher.target[rows], spread, smooth=0.2)


def _on_labels(teacher: Teacher, rows: Indices, scores: Tensor, outputs: Outputs, spread: Tensor) -> Tensor:
    assert teacher.sample.truth is not None
    truth = torch.from_numpy(teacher.sample.truth[rows]).to(scores)
    if outputs.kind == "value":
        return _distance(scores, truth[:, None], spread, smooth=1.0)
    if outputs.exclusive:
        losses = functional.cross_entropy(scores, truth.long(), reduction="none")
    else:
        losses = functional.binary_cross_entropy_with_logits(scores[:, 0], truth, reduction="none")
    return (teacher.weights[rows].to(losses) * losses).mean()
