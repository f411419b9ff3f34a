"""The two-regime lab: a nuisance feature that is decodable in both regimes, but used by the head in only one."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from scipy.stats import ortho_group
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import nn

from claimcard.core.arrays import Flags, Floats, to_floats
from claimcard.core.site import Site
from claimcard.core.stats import stream
from claimcard.model.subject import Subject
from claimcard.network.edits import Erase
from claimcard.network.subspace import Subspace

WIDTH = 6
RANDOM_DIRECTIONS = 256
SITES = {"input": Site("0", io="input"), "layer 1": Site("1"), "layer 2": Site("3")}


def _logistic_weights(states: Floats, positive: Flags, l2: float = 1e-3) -> tuple[Floats, float]:
    """Fit a logistic regression on standardised features, as is common in the probing literature.

    It minimises mean log loss + (l2 / 2)|w|². The weights and bias are returned in the original units of `states`.
    """
    scaler = StandardScaler().fit(states)
    model = LogisticRegression(C=1 / (l2 * len(states)), max_iter=2000).fit(scaler.transform(states), positive)
    weights = model.coef_[0] / scaler.scale_
    return weights, float(model.intercept_[0] - np.dot(weights, scaler.mean_))


@dataclass(frozen=True)
class Regime:
    """A training setting. `agreement` is how often the nuisance equals the target in the head's training data."""

    name: str
    agreement: float
    target_noise: float
    nuisance_noise: float
    head_l2: float


REGIMES = (Regime("independent", 0.5, 0.35, 0.35, 1e-3), Regime("shortcut", 0.98, 0.5, 0.15, 1e-2))


@dataclass(frozen=True)
class LayerResult:
    """Probe accuracies, and the mean absolute change of probability and the flip rate after erasing a direction."""

    target_probe: float
    nuisance_probe: float
    shuffled_probe: float
    target_change: float
    target_flips: float
    nuisance_change: float
    nuisance_flips: float
    random_median: float
    random_95th: float


@dataclass(frozen=True)
class LabResult:
    """The results for one regime.

    `rotation_error` is the largest change in a logit when the last layer is rotated and the head undoes the rotation.
    """

    regime: Regime
    accuracy: float
    layers: dict[str, LayerResult]
    rotation_error: float


def _draw(regime: Regime, rows: int, agreement: float, rng: np.random.Generator) -> tuple[Floats, Flags, Flags]:
    target = rng.random(rows) < 0.5
    nuisance = target == (rng.random(rows) < agreement)
    inputs = rng.normal(size=(rows, WIDTH)) * [regime.target_noise, regime.nuisance_noise, 0.8, 0.8, 0.8, 0.8]
    inputs[:, :2] += 2.0 * np.stack([target, nuisance], axis=1) - 1
    return inputs, target, nuisance


def _linear(matrix: Floats, bias: float = 0.0) -> nn.Linear:
    """Build the layer that computes `x @ matrix + bias`."""
    layer: nn.Linear = nn.utils.skip_init(nn.Linear, *matrix.shape, dtype=torch.float64)
    layer.load_state_dict(
        {"weight": torch.tensor(matrix.T), "bias": torch.full((matrix.shape[1],), bias, dtype=torch.float64)}
    )
    return layer


def run_lab(regime: Regime, seed: int) -> LabResult:
    rng = stream(seed, f"lab {regime.name}")
    first, second = (1.2 * np.linalg.qr(np.random.default_rng(n).normal(size=(WIDTH, WIDTH)))[0] for n in (1, 2))
    body = nn.Sequential(_linear(first), nn.Tanh(), _linear(second), nn.Tanh())
    inputs, target, _ = _draw(regime, 5000, regime.agreement, rng)
    weights, bias = _logistic_weights(to_floats(Subject(body).predict(inputs)), target, regime.head_l2)
    subject = Subject(nn.Sequential(*body, _linear(weights[:, None], bias)))

    fit_inputs, fit_target, fit_nuisance = _draw(regime, 4000, 0.5, rng)
    inputs, target, nuisance = _draw(regime, 3000, 0.5, rng)
    fit_states, states = (subject.capture(rows, SITES.values()) for rows in (fit_inputs, inputs))
    clean = to_floats(subject.predict(inputs))[:, 0]
    layers = {}
    for name, site in SITES.items():
        probes = [
            _logistic_weights(to_floats(fit_states[site]), labels)
            for labels in (fit_target, fit_nuisance, rng.permutation(fit_nuisance))
        ]
        accuracies = [
            float(((to_floats(states[site]) @ direction + offset > 0) == truth).mean())
            for (direction, offset), truth in zip(probes, (target, nuisance, rng.permutation(nuisance)), strict=True)
        ]
        directions = [probes[0][0], probes[1][0], *rng.normal(size=(RANDOM_DIRECTIONS, WIDTH))]
        edited = to_floats(subject.run(inputs, [Erase(site, Subspace.orthogonal(d)) for d in directions]))[..., 0]
        change = abs(expit(edited) - expit(clean)).mean(1)
        flips = ((edited > 0) != (clean > 0)).mean(1)
        removed = (change[0], flips[0], change[1], flips[1], *np.percentile(change[2:], [50, 95]))
        layers[name] = LayerResult(*accuracies, *map(float, removed))

    rotation = ortho_group.rvs(WIDTH, random_state=rng)
    rotated = Subject(nn.Sequential(*body, _linear(rotation), _linear(rotation.T @ weights[:, None], bias)))
    error = abs(to_floats(rotated.predict(inputs))[:, 0] - clean).max()
    return LabResult(regime, float(((clean > 0) == target).mean()), layers, float(error))
