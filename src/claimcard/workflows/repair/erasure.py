"""Erase the directions in which a pair's members differ, at the input of a layer, and recalibrate the last layer.

The erasure x → x − P(x − μ) is affine, so it folds into the layer: W → W − WP, and b → b + WPμ. At a convolution it
acts on the channels, identically at every spatial position.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from claimcard.core.arrays import Floats, Indices
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.state_guard import evaluation_mode
from claimcard.workflows.repair.layers import Deltas, Layer
from claimcard.workflows.repair.samples import Sample

MAX_SITES = 6
MAX_RANK = 32
CHUNK_ROWS = 128
MAX_ELEMENTS = 2**25  # Tensor elements in one site's differences.


@dataclass(frozen=True, eq=False)
class Directions:
    """The principal directions of the pairs' differences, `[rank, d]`, and the mean activation, at a layer's input."""

    layer: Layer
    basis: Tensor
    mean: Tensor

    def erasure(self, rank: int) -> Deltas:
        basis = self.basis[:rank].to(self.layer.matrix)
        matrix = self.layer.matrix
        removed = torch.einsum("oi...,ri,rj->oj...", matrix, basis, basis)
        bias = torch.einsum("oj...,j->o", removed, self.mean.to(matrix))
        return self.layer.deltas(-removed, bias)


def erasure_sites(layers: Sequence[Layer]) -> list[Layer]:
    """Select layers for erasure. Per-token layers are skipped: tokens may not align, and the residual bypasses them."""
    sites = [layer for layer in layers if layer.is_pooled or layer.is_convolution]
    if len(sites) <= MAX_SITES:
        return sites
    return [sites[index] for index in np.linspace(0, len(sites) - 1, MAX_SITES).round().astype(int)]


def fit_directions(subject: Subject, sites: Sequence[Layer], samples: Sequence[Sample]) -> list[Directions]:
    """Fit the directions at each site. Each concept's differences are normalised, so concepts have equal weight."""
    per_concept = [_differences(subject, sites, sample) for sample in samples]
    fitted = []
    for site in sites:
        parts = [by_site[site.path] for by_site in per_concept if site.path in by_site]
        if not parts:
            continue
        differences = torch.cat([part / part.norm().clamp_min(1e-30) for part, _ in parts])
        if differences.any():
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                _, singular_values, directions = torch.svd_lowrank(
                    differences, q=min(MAX_RANK + 8, *differences.shape), niter=4
                )
            basis = directions.T[singular_values > 1e-4 * singular_values[0]][:MAX_RANK]
            fitted.append(Directions(site, basis, torch.stack([mean for _, mean in parts]).mean(0)))
    return fitted


def _differences(subject: Subject, sites: Sequence[Layer], sample: Sample) -> dict[str, tuple[Tensor, Tensor]]:
    """Return, for each site, the activations minus their pair's mean, `[activations, d]`, and the overall mean."""
    encoded = Encoded(subject.interface, sample.inputs)
    pairs = sample.pair.max() + 1
    chunks = np.array_split(np.arange(pairs), min(-(-len(sample) // CHUNK_ROWS), pairs))
    differences: dict[str, list[Tensor]] = {site.path: [] for site in sites}
    means: dict[str, list[Tensor]] = {site.path: [] for site in sites}
    for chunk in chunks:
        rows = np.flatnonzero(np.isin(sample.pair, chunk))
        for path, states in _capture_inputs(subject, encoded, sites, rows).items():
            for pair in chunk:
                members = [states.get(row) for row in rows[sample.pair[rows] == pair].tolist()]
                if all(state is not None and state.shape == members[0].shape for state in members):  # type: ignore[union-attr]
                    stacked = torch.stack(members)  # type: ignore[arg-type]
                    # A convolution has an activation vector at every spatial position.
                    centred = (stacked - stacked.mean(0)).movedim(1, -1).flatten(0, -2)
                    limit = max(MAX_ELEMENTS // (centred.shape[1] * pairs), 1)
                    largest = centred.norm(dim=1).topk(min(limit, len(centred), 64)).indices
                    differences[path].append(centred[largest])
                    means[path].append(stacked.movedim(1, -1).flatten(0, -2).mean(0))
    return {path: (torch.cat(parts), torch.stack(means[path]).mean(0)) for path, parts in differences.items() if parts}


def _capture_inputs(
    subject: Subject, encoded: Encoded, sites: Sequence[Layer], rows: Indices
) -> dict[str, dict[int, Tensor]]:
    """Capture the input of each site, for each of these rows."""
    states: dict[str, dict[int, Tensor]] = {site.path: {} for site in sites}
    latest: dict[str, Tensor] = {}

    def make_hook(path: str) -> Any:
        return lambda _, arguments: latest.update({path: arguments[0].detach().float().cpu().clone()})

    with ExitStack() as hooks, evaluation_mode(subject.module):
        for site in sites:
            hooks.enter_context(site.module.register_forward_pre_hook(make_hook(site.path)))
        for items in encoded.batched(rows, CHUNK_ROWS * encoded.longest):
            for call in encoded.calls(rows[items]):
                call.forward(subject.module)
            for path, batch in latest.items():
                if len(batch) == len(items):
                    states[path] |= dict(zip(rows[items].tolist(), batch, strict=True))
    return states


def is_logit_layer(layer: Layer, outputs: Outputs) -> bool:
    is_a_classifier = outputs.kind != "value" and not outputs.bounded
    return (
        is_a_classifier
        and layer.is_pooled
        and layer.module.bias is not None
        and len(layer.matrix) == len(outputs.names)
    )


def fit_recalibration(last: Layer, samples: Sequence[Sample], raws: Sequence[Floats], outputs: Outputs) -> Deltas:
    """Refit the last layer's scale and bias, for the model's current weights, which give the outputs `raws`.

    An erasure sets the concept to its mean, a value that the model never saw, which often biases it towards one class.
    Without labels, the target is the original's logits with the concept averaged out.
    """
    logits = list(map(torch.from_numpy, raws))
    log_scale = torch.zeros((), dtype=torch.float64, requires_grad=True)
    shift = torch.zeros(len(outputs.names), dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([log_scale, shift], max_iter=30, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        # If the classes are separable, the tanh and the small penalty keep the scores near their original scale.
        total = 1e-3 * (log_scale**2 + shift.square().mean())
        for sample, sample_logits in zip(samples, logits, strict=True):
            total = total + _calibration_loss(log_scale.tanh().exp() * sample_logits + shift, sample, outputs)
        total.backward()
        return total

    with torch.enable_grad():
        optimiser.step(loss)
    growth = float(log_scale.detach().tanh().exp()) - 1
    bias = last.module.bias.detach().float()
    return last.deltas(growth * last.matrix, growth * bias + shift.detach().to(bias))


def _calibration_loss(logits: torch.Tensor, sample: Sample, outputs: Outputs) -> torch.Tensor:
    # A threshold was chosen for the original's scores, so they remain the target even with labels.
    if sample.truth is None or outputs.point.is_given:
        averaged = torch.from_numpy(sample.pair_means(sample.raw))
        target = averaged.softmax(1) if outputs.exclusive else averaged.sigmoid()
    elif outputs.exclusive:
        target = torch.from_numpy(np.eye(len(outputs.names))[sample.truth.astype(np.intp)])
    else:
        target = torch.from_numpy(sample.truth[:, None])
    loss_function = functional.cross_entropy if outputs.exclusive else functional.binary_cross_entropy_with_logits
    return loss_function(logits, target)
