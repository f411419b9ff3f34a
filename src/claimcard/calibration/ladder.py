"""Calibration runs for the ladder.

They check that the true direction reaches the `mechanism` rung and that no impostor does, and they measure a
candidate's share on pure noise.
"""

import copy
from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.calibration.constructed import (
    ARCHITECTURES,
    CONCEPT,
    DORMANT,
    IGNORED,
    OTHER,
    WIDTH,
    Constructed,
    Network,
    fresh_inputs,
    fresh_pairs,
    trained_network,
)
from claimcard.calibration.runs import Row
from claimcard.core.stats import stream
from claimcard.data.examples import Examples
from claimcard.evidence.card.claims import STEPS, climb_ladder, highest_rung
from claimcard.mechanism.fits import fit_subspace
from claimcard.network.subspace import Subspace
from claimcard.workflows.audit.procedure import audit, profile

PAIRS = 300
MODELS_PER_ARCHITECTURE = 6
SITES = ("first", "blocks.0", "blocks.1", "blocks.2")
TRUE_DIRECTION, DEFAULT = "the true direction", "the default candidate"
IMPOSTORS = (
    "the whole layer",
    "the head's row",
    "another concept's direction",
    "a random subspace",
    "a dormant pathway",
)
LADDER_TESTS = [test for step in STEPS[1:-1] for test in step.tests]
# The default candidate should reach `mechanism` if its true share of the concept's effect is at least the first value,
# and its share of the other features' effect is at most the second.
MIN_CONCEPT_SHARE, MAX_LEAKED_SHARE = 0.8, 0.25


def _model_for(index: int, is_constructed: bool, seed: int) -> tuple[str, Network]:
    repeat, architecture = divmod(index, len(ARCHITECTURES))
    name = list(ARCHITECTURES)[architecture]
    return name, trained_network(name, is_constructed, 1000 * seed + repeat % MODELS_PER_ARCHITECTURE)


def supplied_candidate(kind: str, index: int, seed: int) -> Row:
    """Profile the true direction or an impostor in a constructed model, cycling through the sites if possible."""
    rng = stream(seed, f"ladder {kind} {index}")
    name, model = _model_for(index, True, seed)
    model = copy.deepcopy(model)
    assert isinstance(model.first, Constructed)
    axes = model.first.rotation
    site = SITES[index % len(SITES)]
    if kind == TRUE_DIRECTION:
        site, basis = "first", axes[CONCEPT]
    elif kind == "a dormant pathway":
        model.first.has_decoy = True
        site, basis = "first", axes[IGNORED] + axes[DORMANT]
    elif kind == "the whole layer":
        basis = torch.eye(WIDTH)
    elif kind == "the head's row":
        basis = _output_direction(model, site, fresh_inputs(name, PAIRS, CONCEPT, rng)[0])
    elif kind == "another concept's direction":
        basis = fit_subspace(model, fresh_pairs(name, PAIRS, OTHER, rng), site).write
    else:
        basis = torch.tensor(rng.normal(size=(WIDTH, rng.choice([1, 2, 4, 8]))))
    results = profile(model, fresh_pairs(name, PAIRS, CONCEPT, rng), site, Subspace.orthogonal(basis), LADDER_TESTS)
    stopped_by = [test for test in LADDER_TESTS if results[test].status != "passed"]
    return {
        "kind": kind,
        "model": name,
        "site": site,
        "rung": highest_rung(climb_ladder(results)),
        "stopped by": stopped_by,
    }


def _output_direction(model: Network, site: str, inputs: Tensor) -> Tensor:
    """Return the mean gradient of the logit difference. At the last block, this is the head's weight direction."""
    states = []
    with (
        model.get_submodule(site).register_forward_hook(lambda _, __, state: states.append(state)),
        torch.enable_grad(),
    ):
        (gradient,) = torch.autograd.grad(model(inputs).diff().sum(), states[0])
    return gradient.movedim(model.architecture.feature_axis, -1).reshape(-1, WIDTH).mean(0)


def default_candidate(is_constructed: bool, index: int, seed: int) -> Row:
    """Run a release audit that selects its own site. Plain hooks on new data show if any site deserves the rung."""
    rng = stream(seed, f"ladder default {is_constructed} {index}")
    name, model = _model_for(index, is_constructed, seed)
    card = audit(model, fresh_pairs(name, PAIRS, CONCEPT, rng), SITES, decision="release")
    assert card.profile is not None
    inputs, _ = fresh_inputs(name, 1000, CONCEPT, rng)
    truth = {site: _true_shares(model, site, inputs) for site in SITES}
    return {
        "kind": f"{DEFAULT}, {'constructed' if is_constructed else 'natural'} models",
        "model": name,
        "site": card.profile.site,
        "rung": card.rung,
        "stopped by": [test for test in LADDER_TESTS if card.profile[test].status != "passed"],
        "is owed": any(
            concept_share >= MIN_CONCEPT_SHARE and abs(leaked_share) <= MAX_LEAKED_SHARE
            for concept_share, leaked_share in truth.values()
        ),
        "true shares": truth[card.profile.site],
    }


@torch.no_grad()
def _true_shares(model: Network, site: str, inputs: Tensor) -> tuple[float, float]:
    """Return the mean shift's share of the site's effect, within pairs and between inputs with the same value."""
    axis = model.architecture.feature_axis
    module = model.get_submodule(site)
    captured: list[Tensor] = []
    with module.register_forward_hook(lambda _, __, state: captured.append(state.movedim(axis, -1))):
        before = model(inputs).diff()
    (states,) = captured
    direction = nn.functional.normalize((states[1::2] - states[::2]).reshape(-1, WIDTH).mean(0), dim=0)

    def share(donors: Tensor) -> float:
        step = states[donors] - states
        if states.ndim == 4:  # A candidate shifts all positions of a feature map equally.
            step = step.mean((1, 2), keepdim=True)
        edited = states + (step @ direction)[..., None] * direction
        with module.register_forward_hook(lambda *_: edited.movedim(-1, axis)):
            subspace_effect = model(inputs).diff() - before
        total_effect = before[donors] - before
        return float((subspace_effect * total_effect).sum() / total_effect.square().sum())

    rows = torch.arange(len(inputs))
    return share(rows ^ 1), share(rows.roll(2))


def share_of_noise(width: int, index: int, seed: int) -> Row:
    """Audit a randomly assigned concept without pairs. The head weights the highest-variance features most."""
    rng = stream(seed, f"noise {width} {index}")
    scales = torch.logspace(0, -1, width)
    head = nn.Linear(width, 1, bias=False, device="meta")
    head.weight = nn.Parameter(scales[None])
    model = nn.Sequential(OrderedDict(state=nn.Identity(), head=head))
    inputs = torch.tensor(rng.normal(size=(400, width)), dtype=torch.float32) * scales
    examples = Examples(inputs, rng.permutation(np.arange(400) % 2))
    candidate = audit(model, examples, ["state"], candidate=("mean_shift", "leace", "probe")[index % 3]).candidate
    assert candidate is not None
    return {"width": width, "share": candidate.share, "covered": candidate.low <= 0 <= candidate.high}
