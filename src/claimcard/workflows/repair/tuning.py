"""Low-rank fine-tuning that makes the members of each pair agree, and preserves other behaviour.

The loss has three terms. The first pulls each member's output towards its pair's mean. The second anchors that mean to
the original's, which is the output with the concept averaged out, and also fits any labels. The third anchors ordinary
rows to the original's outputs.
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
from claimcard.core.stats import stream
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.state_guard import evaluation_mode
from claimcard.network.tensors import loss_scores
from claimcard.workflows.repair.erasure import Directions
from claimcard.workflows.repair.layers import Deltas, Layer, outputs_with_gradients
from claimcard.workflows.repair.samples import Sample

SMALL_MODEL = 5_000_000  # Parameters. A larger model has only its later layers tuned, in smaller batches.
MAX_LAYERS = 40
SMALL_MODEL_BATCH, LARGE_MODEL_BATCH = 64, 24
MAX_MEMBERS = 6
LEARNING_RATE = 0.03
AGREEMENT_WEIGHT = 2.0
ANCHOR_WEIGHT_WITH_LABELS = 0.2


@dataclass(frozen=True)
class TuningOptions:
    rank: int
    steps: int
    keep_weight: float
    seed: int


class Adapter:
    """A low-rank update `up @ down` of one layer's weight, and a bias shift, scaled to that layer's activations."""

    def __init__(self, layer: Layer, rank: int, start: Tensor | None, generator: torch.Generator) -> None:
        matrix = layer.matrix
        self.layer = layer
        rank = min(rank, len(matrix), matrix[0].numel())
        self.width = matrix[0].numel()
        down = torch.randn(rank, self.width, generator=generator)
        if start is not None and not layer.is_convolution:
            # Initialise with the directions in which pairs differ, which the update has to detect.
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

    def hook(self, module: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        activations = arguments[0].to(self.up)
        bias = None if module.bias is None else self.bias
        if self.layer.is_convolution:
            return output + module._conv_forward(activations, self.matrix, bias).to(output)
        return output + functional.linear(activations @ self.down.T, self.scale * self.up, bias).to(output)


class TrainingSet:
    """A sample to draw training batches from, with the target scores of its rows."""

    def __init__(self, subject: Subject, sample: Sample, outputs: Outputs) -> None:
        self.sample = sample
        self.encoded = Encoded(subject.interface, sample.inputs)
        scores = loss_scores(outputs, torch.from_numpy(sample.raw)).numpy()
        self.target = torch.from_numpy(sample.pair_means(scores)).float()
        order = np.argsort(sample.pair, kind="stable")
        self.members = np.split(order, np.cumsum(np.bincount(sample.pair))[:-1])
        self.shapes = self.encoded.shapes[[rows[0] for rows in self.members]]
        # Weight labelled rows as if the concept were balanced within each label.
        self.weights = torch.ones(len(sample))
        if sample.truth is not None and sample.value is not None and outputs.kind != "value":
            self.weights = torch.from_numpy(_balancing_weights(sample.truth.astype(np.intp), sample.value)).float()

    def draw(self, count: int, rng: np.random.Generator) -> Indices:
        """Draw the rows of one batch. Rows of equal length share a forward pass, so at most two lengths are drawn."""
        lengths = rng.choice(self.shapes, 2)
        size = min(len(self.members[0]), MAX_MEMBERS)
        pairs = rng.permutation(np.flatnonzero(np.isin(self.shapes, lengths)))[: max(count // size, 1)]
        return np.concatenate([rng.permutation(self.members[pair])[:MAX_MEMBERS] for pair in pairs])


def _balancing_weights(label: Indices, value: Indices) -> Any:
    """Return row weights that balance the concept's values within each label, and preserve each label's total."""
    counts = np.zeros((label.max() + 1, value.max() + 1))
    np.add.at(counts, (label, value), 1)
    return (counts.sum(1) / np.maximum((counts > 0).sum(1), 1))[label] / counts[label, value]


def tuned_layers(subject: Subject, layers: Sequence[Layer]) -> list[Layer]:
    return list(layers if _is_small(subject) else layers[max(len(layers) // 2 - 1, len(layers) - MAX_LAYERS) :])


def _is_small(subject: Subject) -> bool:
    return sum(parameter.numel() for parameter in subject.module.parameters()) <= SMALL_MODEL


def tune(
    subject: Subject,
    layers: Sequence[Layer],
    starts: Sequence[Directions],
    pairs: Sequence[Sample],
    keep: Sample | None,
    outputs: Outputs,
    recipe: TuningOptions,
) -> Deltas:
    """Fine-tune adapters on the layers, and return the weight deltas. The model is not modified."""
    rng = stream(recipe.seed, "tuning")
    generator = torch.Generator().manual_seed(recipe.seed)
    start_at = {each.layer.path: each.basis for each in starts}
    adapters = [Adapter(layer, recipe.rank, start_at.get(layer.path), generator) for layer in layers]
    batch_size = SMALL_MODEL_BATCH if _is_small(subject) else LARGE_MODEL_BATCH
    # Updates to many layers add up, so each layer gets a smaller learning rate.
    rate = LEARNING_RATE / math.sqrt(len(adapters))
    down_weights = [each.down for each in adapters]
    up_weights = [tensor for each in adapters for tensor in (each.up, each.shift)]
    groups: list[dict[str, Any]] = [{"params": down_weights, "lr": LEARNING_RATE}, {"params": up_weights, "lr": rate}]
    optimiser = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: _rate_multiplier(step, recipe.steps))

    with evaluation_mode(subject.module):
        pair_sets = [TrainingSet(subject, sample, outputs) for sample in pairs]
        ordinary = TrainingSet(subject, keep, outputs) if keep else None
    spread = _spread(pair_sets)
    with ExitStack() as hooks, evaluation_mode(subject.module, grad=True), progress.stage("Tuning"):
        for adapter in adapters:
            hooks.enter_context(adapter.layer.module.register_forward_hook(adapter.hook))
        for step in range(recipe.steps):
            optimiser.zero_grad()
            for data in pair_sets:
                rows = data.draw(max(batch_size // len(pair_sets), batch_size // 2), rng)
                _pair_loss(data, rows, outputs, spread).backward()
            if ordinary:
                rows = ordinary.draw(batch_size // 2, rng)
                (recipe.keep_weight * _ordinary_loss(ordinary, rows, outputs, spread)).backward()
            torch.nn.utils.clip_grad_norm_([*down_weights, *up_weights], 1.0)
            optimiser.step()
            schedule.step()
            progress.advance((step + 1) / recipe.steps)

    deltas: dict[str, Tensor] = {}
    for adapter in adapters:
        deltas |= adapter.layer.deltas(adapter.matrix.detach(), adapter.bias.detach())
    return deltas


def _rate_multiplier(step: int, steps: int) -> float:
    """Return the learning rate multiplier: a short warm-up, then a linear decay to zero."""
    return min((step + 1) / (0.05 * steps + 1), 1 - step / steps)


def _spread(pair_sets: Sequence[TrainingSet]) -> Tensor:
    """Return the scale of the loss: the standard deviation of the scores with the concept averaged out."""
    spread = torch.cat([data.target for data in pair_sets]).std(0)
    return spread.clamp_min(max(0.2 * float(spread.mean()), 1e-6))


def _distance(scores: Tensor, target: Tensor, spread: Tensor, smooth: float) -> Tensor:
    """Return the smooth L1 loss, which is quadratic near zero and linear beyond, so that outliers do not dominate."""
    scaled = (scores - target.to(scores)) / spread.to(scores)
    return functional.smooth_l1_loss(scaled, torch.zeros_like(scaled), beta=smooth)


def _pair_loss(data: TrainingSet, rows: Indices, outputs: Outputs, spread: Tensor) -> Tensor:
    scores = loss_scores(outputs, outputs_with_gradients(data.encoded, rows))
    pair = data.sample.pair[rows]
    same_pair = torch.from_numpy(pair[:, None] == pair).to(scores)
    pair_means = same_pair @ scores / same_pair.sum(1, keepdim=True)
    disagreement = AGREEMENT_WEIGHT * _distance(scores, pair_means, spread, smooth=0.05)
    anchor = _distance(pair_means, data.target[rows], spread, smooth=1.0)
    if data.sample.truth is None:
        return disagreement + anchor
    return disagreement + ANCHOR_WEIGHT_WITH_LABELS * anchor + _label_loss(data, rows, scores, outputs, spread)


def _ordinary_loss(data: TrainingSet, rows: Indices, outputs: Outputs, spread: Tensor) -> Tensor:
    scores = loss_scores(outputs, outputs_with_gradients(data.encoded, rows))
    if data.sample.truth is not None:
        return _label_loss(data, rows, scores, outputs, spread)
    return _distance(scores, data.target[rows], spread, smooth=0.2)


def _label_loss(data: TrainingSet, rows: Indices, scores: Tensor, outputs: Outputs, spread: Tensor) -> Tensor:
    assert data.sample.truth is not None
    truth = torch.from_numpy(data.sample.truth[rows]).to(scores)
    if outputs.kind == "value":
        return _distance(scores, truth[:, None], spread, smooth=1.0)
    if outputs.exclusive:
        losses = functional.cross_entropy(scores, truth.long(), reduction="none")
    else:
        losses = functional.binary_cross_entropy_with_logits(scores[:, 0], truth, reduction="none")
    return (data.weights[rows].to(losses) * losses).mean()
