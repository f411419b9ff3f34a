"""Low-rank fine-tuning that makes the members of each pair agree, and preserves other behaviour.

The loss has three terms. The first pulls each member's output towards its pair's mean. The second anchors that mean to
the original's, which is the output with the concept averaged out, and also fits any labels. The third anchors ordinary
rows to the original's outputs.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices
from claimcard.core.stats import stream
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject
from claimcard.network.engine.fast.kernels import Kernels
from claimcard.network.state_guard import evaluation_mode, override_forward
from claimcard.network.tensors import loss_scores
from claimcard.workflows.repair.erasure import Directions
from claimcard.workflows.repair.layers import Deltas, Layer, is_small, sum_deltas, with_deltas
from claimcard.workflows.repair.passes import Passes
from claimcard.workflows.repair.samples import Sample

MAX_LAYERS = 40
MAX_WEIGHTS_TO_TUNE_ALL = 15_000_000
MAX_MEMBERS = 4
ANCHOR_WEIGHT_WITH_LABELS = 0.2
LABEL_WEIGHT_WITHOUT_CONCEPT = 0.05
AVERAGED_SHARE = 0.15  # A candidate is a moving average over about this share of the steps, which cancels their noise.


class Recipe(NamedTuple):
    """The hyperparameters for one size of model.

    Attributes:
        epochs: How often each batch is used, if batches are reused so that their frozen layers run only once.
        agreement, anchor: The weights of the agreement within pairs, and of the anchor of a pair without a label.
        keep: The weight of ordinary rows that do not contain the concept.
        anchor_smoothing: The distance from its anchor, in standard deviations, within which a pair's loss is quadratic.
        min_lead: The smallest distance of a pair's anchor from the cut-off, in logits.
    """

    steps: int
    batch: int
    keep_batch: int
    epochs: int
    learning_rate: float
    agreement: float
    anchor: float
    keep: float
    anchor_smoothing: float
    min_lead: float


SMALL_MODEL_RECIPE = Recipe(
    300, 64, 32, epochs=1, learning_rate=0.03, agreement=2, anchor=1, keep=3, anchor_smoothing=1, min_lead=0
)
MEDIUM_MODEL_RECIPE = Recipe(
    300, 16, 8, epochs=3, learning_rate=0.01, agreement=3, anchor=2, keep=3, anchor_smoothing=0.25, min_lead=1
)
# Only the later half of a large model is tuned, for fewer steps, so each step is larger.
LARGE_MODEL_RECIPE = MEDIUM_MODEL_RECIPE._replace(steps=180, keep_batch=4, learning_rate=0.03, anchor=1, keep=1)


@dataclass(frozen=True)
class TuningOptions:
    """The settings of one fine-tuning run.

    Attributes:
        stops: The numbers of steps after which the weights are offered as a candidate.
        strength: A factor on the agreement within pairs.
        class_weights: The weight of each class's labels. The caller may change them at each stop.
    """

    rank: int
    stops: Sequence[int]
    strength: float
    keep_weight: float
    keep_has_concept: bool
    seed: int
    class_weights: Floats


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
    def weights(self) -> list[Tensor]:
        return [self.down, self.up, self.shift]

    def copy(self) -> "Adapter":
        other = copy.copy(self)
        other.down, other.up, other.shift = (tensor.detach().clone() for tensor in self.weights)
        return other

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

    def __init__(
        self, subject: Subject, sample: Sample, outputs: Outputs, layers: Sequence[Layer], min_lead: float
    ) -> None:
        self.sample = sample
        self.passes = Passes(subject, sample.inputs, layers)
        scores = loss_scores(outputs, torch.from_numpy(sample.raw)).numpy()
        means = sample.pair_means(scores)
        self.target = torch.from_numpy(_away_from_boundary(means, outputs, min_lead)).float()
        order = np.argsort(sample.pair, kind="stable")
        self.members = np.split(order, np.cumsum(np.bincount(sample.pair))[:-1])
        self.is_labelled = np.zeros(len(sample), bool) if sample.truth is None else ~np.isnan(sample.truth)
        # Weight labelled rows as if the concept were balanced within each label.
        self.weights = torch.from_numpy(self.is_labelled).float()
        if sample.truth is not None and sample.value is not None and outputs.kind != "value":
            label, value = sample.truth[self.is_labelled].astype(np.intp), sample.value[self.is_labelled]
            self.weights[self.is_labelled] = torch.from_numpy(_balancing_weights(label, value)).float()

    def batches(self, size: int, distinct: int, rng: np.random.Generator) -> Iterator[Indices]:
        """Yield batches of about `size` rows without end. After `distinct` batches, the same ones are repeated."""
        pairs_per_batch = max(size // min(len(self.members[0]), MAX_MEMBERS), 1)
        lengths = self.passes.encoded.lengths[[rows[0] for rows in self.members]]
        batches: list[Indices] = []
        while len(batches) < distinct:
            pairs = rng.permutation(len(self.members))[: (distinct - len(batches)) * pairs_per_batch]
            pairs = pairs[np.argsort(lengths[pairs], kind="stable")]  # Similar lengths need little padding.
            for batch in np.array_split(pairs, math.ceil(len(pairs) / pairs_per_batch)):
                batches.append(np.concatenate([rng.permutation(self.members[pair])[:MAX_MEMBERS] for pair in batch]))
        while True:
            yield from (batches[index] for index in rng.permutation(len(batches)))


def _away_from_boundary(scores: Floats, outputs: Outputs, min_lead: float) -> Floats:
    """Move the targets that are close to a cut-off away from it, since there the smallest effect flips a decision."""
    if outputs.kind == "value" or (outputs.exclusive and not outputs.is_binary):
        return scores
    leads = outputs.leads(scores[:, 1:] - scores[:, :1] if outputs.is_binary else scores)
    shift = np.sign(leads) * np.maximum(min_lead - abs(leads), 0)
    return scores + shift * ([-0.5, 0.5] if outputs.is_binary else 1)


def _balancing_weights(label: Indices, value: Indices) -> Any:
    """Return row weights that balance the concept's values within each label, and preserve each label's total."""
    counts = np.zeros((label.max() + 1, value.max() + 1))
    np.add.at(counts, (label, value), 1)
    return (counts.sum(1) / np.maximum((counts > 0).sum(1), 1))[label] / counts[label, value]


def tuned_layers(subject: Subject, layers: Sequence[Layer]) -> list[Layer]:
    """Return all the layers, which generalises best, or the later half if those are too costly."""
    if recipe_for(subject) is not LARGE_MODEL_RECIPE:
        return list(layers)
    return list(layers[max(len(layers) // 2 - 1, len(layers) - MAX_LAYERS, 0) :])


def recipe_for(subject: Subject) -> Recipe:
    if is_small(subject):
        return SMALL_MODEL_RECIPE
    parts = [part for part in subject.module.modules() if not isinstance(part, torch.nn.Embedding)]
    weights = sum(parameter.numel() for part in parts for parameter in part.parameters(recurse=False))
    return MEDIUM_MODEL_RECIPE if weights <= MAX_WEIGHTS_TO_TUNE_ALL else LARGE_MODEL_RECIPE


def tune(
    subject: Subject,
    layers: Sequence[Layer],
    start: Deltas,
    directions: Sequence[Directions],
    pairs: Sequence[Sample],
    keep: Sample | None,
    outputs: Outputs,
    options: TuningOptions,
) -> Iterator[Deltas]:
    """Fine-tune adapters on the layers of the model plus `start`, and yield the total weight deltas at each stop.

    The model has its own weights and no hooks whenever this yields.
    """
    recipe = recipe_for(subject)
    recipe = recipe._replace(agreement=options.strength * recipe.agreement)
    rng = stream(options.seed, "tuning")
    generator = torch.Generator().manual_seed(options.seed)
    basis_at = {each.layer.path: each.basis for each in directions}
    adapters = [Adapter(layer, options.rank, basis_at.get(layer.path), generator) for layer in layers]
    # Updates to many layers add up, so each layer gets a smaller learning rate.
    rate = recipe.learning_rate / math.sqrt(len(adapters))
    down_weights = [each.down for each in adapters]
    up_weights = [tensor for each in adapters for tensor in (each.up, each.shift)]
    groups: list[dict[str, Any]] = [
        {"params": down_weights, "lr": recipe.learning_rate},
        {"params": up_weights, "lr": rate},
    ]
    optimiser = torch.optim.Adam(groups, foreach=True)
    weights = [tensor for each in adapters for tensor in each.weights]
    averaged = [each.copy() for each in adapters]
    averages = [tensor for each in averaged for tensor in each.weights]
    steps = options.stops[-1]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: _rate_multiplier(step, steps))

    with with_deltas(subject.module, start):
        sets = [TrainingSet(subject, sample, outputs, layers, recipe.min_lead) for sample in pairs]
        sets += [TrainingSet(subject, keep, outputs, layers, 0)] if keep else []
    size, distinct = recipe.batch, math.ceil(steps / recipe.epochs)
    sizes = [max(size // len(pairs), size // 2) if is_small(subject) else size] * len(pairs) + [recipe.keep_batch]
    batches = [data.batches(size, distinct, rng) for data, size in zip(sets, sizes, strict=False)]
    spread = _spread(sets[: len(pairs)])

    def take_step() -> None:
        optimiser.zero_grad()
        for data, rows in zip(sets, map(next, batches), strict=True):
            scores = loss_scores(outputs, data.passes.outputs(rows))
            if data.sample is keep:
                loss = options.keep_weight * _ordinary_loss(
                    data, rows, scores, outputs, spread, options.keep_has_concept
                )
            else:
                loss = _pair_loss(data, rows, scores, outputs, spread, recipe, options.class_weights)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        schedule.step()
        with torch.no_grad():
            for average, weight in zip(averages, weights, strict=True):
                average.lerp_(weight, min(1 / (AVERAGED_SHARE * schedule.last_epoch), 1))

    for first, last in pairwise([0, *options.stops]):
        with with_deltas(subject.module, start), evaluation_mode(subject.module, grad=True), ExitStack() as hooks:
            if not is_small(subject):
                hooks.enter_context(override_forward(Kernels(subject.module).forwards))
            for adapter in adapters:
                hooks.enter_context(adapter.layer.module.register_forward_hook(adapter.hook))
            for step in range(first, last):
                take_step()
                progress.advance((step + 1) / steps)
        deltas: dict[str, Tensor] = {}
        for adapter in averaged:
            deltas |= adapter.layer.deltas(adapter.matrix.detach(), adapter.bias.detach())
        yield sum_deltas(start, deltas)


def _rate_multiplier(step: int, steps: int) -> float:
    """Return the learning rate multiplier: a short warm-up, then a linear decay to zero."""
    return min((step + 1) / (0.05 * steps + 1), 1 - step / steps)


def _spread(pair_sets: Sequence[TrainingSet]) -> Tensor:
    """Return the scale of the loss: the standard deviation of the scores with the concept averaged out."""
    spread = torch.cat([data.target for data in pair_sets]).std(0)
    return spread.clamp_min(max(0.2 * float(spread.mean()), 1e-6))


def _distance(scores: Tensor, target: Tensor, spread: Tensor, smooth: float) -> Tensor:
    """Return each row's smooth L1 loss, which is linear away from zero, so that outliers do not dominate."""
    scaled = (scores - target.to(scores)) / spread.to(scores)
    return functional.smooth_l1_loss(scaled, torch.zeros_like(scaled), beta=smooth, reduction="none").mean(1)


def _pair_loss(
    data: TrainingSet,
    rows: Indices,
    scores: Tensor,
    outputs: Outputs,
    spread: Tensor,
    recipe: Recipe,
    class_weights: Floats,
) -> Tensor:
    pair = data.sample.pair[rows]
    same_pair = torch.from_numpy(pair[:, None] == pair).to(scores)
    pair_means = same_pair @ scores / same_pair.sum(1, keepdim=True)
    disagreement = recipe.agreement * _distance(scores, pair_means, spread, smooth=0.05)
    anchor_weights = torch.from_numpy(np.where(data.is_labelled[rows], ANCHOR_WEIGHT_WITH_LABELS, recipe.anchor)).to(
        scores
    )
    anchor = anchor_weights * _distance(pair_means, data.target[rows], spread, smooth=recipe.anchor_smoothing)
    labels = _label_loss(data, rows, scores, outputs, spread)
    if data.sample.truth is not None and outputs.kind != "value":
        labels = labels * torch.from_numpy(class_weights[np.nan_to_num(data.sample.truth[rows]).astype(np.intp)]).to(
            scores
        )
    return (disagreement + anchor + labels).mean()


def _ordinary_loss(
    data: TrainingSet, rows: Indices, scores: Tensor, outputs: Outputs, spread: Tensor, has_concept: bool
) -> Tensor:
    """Where the rows may contain the concept, the original's outputs do too, so labels are the better anchor."""
    labels = _label_loss(data, rows, scores, outputs, spread)
    if has_concept and data.sample.truth is not None:
        return labels.mean()
    return (_distance(scores, data.target[rows], spread, smooth=0.2) + LABEL_WEIGHT_WITHOUT_CONCEPT * labels).mean()


def _label_loss(data: TrainingSet, rows: Indices, scores: Tensor, outputs: Outputs, spread: Tensor) -> Tensor:
    """Return each row's loss on its label, which is 0 if it has none."""
    if data.sample.truth is None:
        return scores.new_zeros(len(rows))
    truth = torch.from_numpy(np.nan_to_num(data.sample.truth[rows])).to(scores)
    if outputs.kind == "value":
        losses = _distance(scores, truth[:, None], spread, smooth=1.0)
    elif outputs.exclusive:
        losses = functional.cross_entropy(scores, truth.long(), reduction="none")
    else:
        losses = functional.binary_cross_entropy_with_logits(scores[:, 0], truth, reduction="none")
    return data.weights[rows].to(losses) * losses
