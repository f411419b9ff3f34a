"""Erasing the directions in which a pair's members differ, at the input of a layer.

The erasure x → x − P(x − μ) is linear, so it folds into the layer: W → W − WP, and b → b + WPμ. At a convolution it
acts on the channels, alike at every place.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from claimcard.core.arrays import Indices
from claimcard.core.stats import means_by
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.state_guard import borrowed
from claimcard.workflows.repair.layers import Deltas, Layer, outputs_with_gradients
from claimcard.workflows.repair.samples import Sample

MOST_SITES = 6
MOST_RANK = 32
ROWS_AT_ONCE = 128
MOST_NUMBERS = 2**25  # Of one site's differences.


@dataclass(frozen=True, eq=False)
class Directions:
    """At one layer's input: the principal directions of the pairs' differences, `[rank, d]`, and the mean state."""

    layer: Layer
    basis: Tensor
    mean: Tensor

    def erasure(self, rank: int) -> Deltas:
        basis = self.basis[:rank].to(self.layer.matrix)
        matrix = self.layer.matrix
        removed = torch.einsum("oi...,ri,rj->oj...", matrix, basis, basis)
        bias = torch.einsum("oj...,j->o", removed, self.mean.to(matrix))
        return self.layer.deltas(-removed, bias)


def sites_among(layers: Sequence[Layer]) -> list[Layer]:
    """Where an erasure can work: the tokens of a pair need not line up, and a residual stream passes a layer by."""
    sites = [layer for layer in layers if layer.is_pooled or layer.is_convolution]
    if len(sites) <= MOST_SITES:
        return sites
    return [sites[index] for index in np.linspace(0, len(sites) - 1, MOST_SITES).round().astype(int)]


def directions_at(subject: Subject, sites: Sequence[Layer], samples: Sequence[Sample]) -> list[Directions]:
    """Each concept's differences weigh the same, whatever their size."""
    gathered = [_differences(subject, sites, sample) for sample in samples]
    found = []
    for site in sites:
        parts = [each[site.path] for each in gathered if site.path in each]
        if not parts:
            continue
        differences = torch.cat([part / part.norm().clamp_min(1e-30) for part, _ in parts])
        if differences.any():
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                _, strengths, directions = torch.svd_lowrank(
                    differences, q=min(MOST_RANK + 8, *differences.shape), niter=4
                )
            basis = directions.T[strengths > 1e-4 * strengths[0]][:MOST_RANK]
            found.append(Directions(site, basis, torch.stack([mean for _, mean in parts]).mean(0)))
    return found


def _differences(subject: Subject, sites: Sequence[Layer], sample: Sample) -> dict[str, tuple[Tensor, Tensor]]:
    """For each site: each state less the mean of its pair, `[states, d]`, and the mean of all."""
    encoded = Encoded(subject.interface, sample.inputs)
    pairs = sample.pair.max() + 1
    chunks = np.array_split(np.arange(pairs), min(-(-len(sample) // ROWS_AT_ONCE), pairs))
    differences: dict[str, list[Tensor]] = {site.path: [] for site in sites}
    means: dict[str, list[Tensor]] = {site.path: [] for site in sites}
    for chunk in chunks:
        rows = np.flatnonzero(np.isin(sample.pair, chunk))
        for path, states in _states(subject, encoded, sites, rows).items():
            for pair in chunk:
                members = [states.get(row) for row in rows[sample.pair[rows] == pair].tolist()]
                if all(state is not None and state.shape == members[0].shape for state in members):  # type: ignore[union-attr]
                    stacked = torch.stack(members)  # type: ignore[arg-type]
                    # A convolution has a state at every place.
                    centred = (stacked - stacked.mean(0)).movedim(1, -1).flatten(0, -2)
                    most = max(MOST_NUMBERS // (centred.shape[1] * pairs), 1)
                    largest = centred.norm(dim=1).topk(min(most, len(centred), 64)).indices
                    differences[path].append(centred[largest])
                    means[path].append(stacked.movedim(1, -1).flatten(0, -2).mean(0))
    return {path: (torch.cat(parts), torch.stack(means[path]).mean(0)) for path, parts in differences.items() if parts}


def _states(subject: Subject, encoded: Encoded, sites: Sequence[Layer], rows: Indices) -> dict[str, dict[int, Tensor]]:
    """Each site's input, for each of these rows."""
    states: dict[str, dict[int, Tensor]] = {site.path: {} for site in sites}
    latest: dict[str, Tensor] = {}

    def keeper(path: str) -> Any:
        return lambda _, given: latest.update({path: given[0].detach().float().cpu().clone()})

    with ExitStack() as hooks, borrowed(subject.module):
        for site in sites:
            hooks.enter_context(site.module.register_forward_pre_hook(keeper(site.path)))
        for items in encoded.batched(rows, ROWS_AT_ONCE * encoded.longest):
            outputs_with_gradients(encoded, rows[items])
            for path, batch in latest.items():
                if len(batch) == len(items):
                    states[path] |= dict(zip(rows[items].tolist(), batch, strict=True))
    return states


# MERGED: Setting the last layer's scale and bias again after an erasure.
# MERGED: An erasure puts the concept at its mean, where the model has seen no input, and that often tilts it towards one class.


def gives_the_logits(layer: Layer, outputs: Outputs) -> bool:
    is_a_classifier = outputs.kind != "value" and not outputs.bounded
    return (
        is_a_classifier
        and layer.is_pooled
        and layer.module.bias is not None
        and len(layer.matrix) == len(outputs.names)
    )


def recalibration(subject: Subject, last: Layer, samples: Sequence[Sample], outputs: Outputs) -> Deltas:
    """For the model as it now is. Without labels, it aims at the original's logits with the concept averaged out."""
    logits = [torch.from_numpy(sample.outputs_of(subject)) for sample in samples]
    log_scale = torch.zeros((), dtype=torch.float64, requires_grad=True)
    shift = torch.zeros(len(outputs.names), dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([log_scale, shift], max_iter=30, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        # Where the classes separate, the tanh and the small penalty keep the scores near their old size.
        total = 1e-3 * (log_scale**2 + shift.square().mean())
        for sample, own in zip(samples, logits, strict=True):
            total = total + _miss(log_scale.tanh().exp() * own + shift, sample, outputs)
        total.backward()
        return total

    with torch.enable_grad():
        optimiser.step(loss)
    growth = float(log_scale.detach().tanh().exp()) - 1
    bias = last.module.bias.detach().float()
    return last.deltas(growth * last.matrix, growth * bias + shift.detach().to(bias))


def _miss(logits: torch.Tensor, sample: Sample, outputs: Outputs) -> torch.Tensor:
    # A threshold was set on the original's scores, so those stay the aim even with labels.
    if sample.truth is None or outputs.point.is_given:
        averaged = torch.from_numpy(means_by(sample.pair, sample.raw, sample.pair.max() + 1)[sample.pair])
        target = averaged.softmax(1) if outputs.exclusive else averaged.sigmoid()
    elif outputs.exclusive:
        target = torch.from_numpy(np.eye(len(outputs.names))[sample.truth.astype(np.intp)])
    else:
        target = torch.from_numpy(sample.truth[:, None])
    measure = functional.cross_entropy if outputs.exclusive else functional.binary_cross_entropy_with_logits
    return measure(logits, target)
