"""Does `mechanism` go to the true direction and to no impostor? And what does a share read on pure noise?"""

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
    network,
)
from claimcard.calibration.runs import Row
from claimcard.core.stats import stream
from claimcard.data.examples import Examples
from claimcard.evidence.card.claims import STEPS, climb, highest
from claimcard.mechanism.fits import fit_subspace
from claimcard.network.subspace import Subspace
from claimcard.workflows.audit.procedure import audit, profile

PAIRS = 300
MODELS_OF_EACH_KIND = 6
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
# The default candidate is owed `mechanism` where it carries this much of the concept, and this little of the rest.
CARRIED, LEAKED = 0.8, 0.25


def _model_for(index: int, is_constructed: bool, seed: int) -> tuple[str, Network]:
    turn, kind = divmod(index, len(ARCHITECTURES))
    name = list(ARCHITECTURES)[kind]
    return name, network(name, is_constructed, 1000 * seed + turn % MODELS_OF_EACH_KIND)


def given_candidate(kind: str, index: int, seed: int) -> Row:
    """The true direction or an impostor, in a constructed model. Impostors that fit any site take each in turn."""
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
        basis = _answers_direction(model, site, fresh_inputs(name, PAIRS, CONCEPT, rng)[0])
    elif kind == "another concept's direction":
        basis = fit_subspace(model, fresh_pairs(name, PAIRS, OTHER, rng), site).write
    else:
        basis = torch.tensor(rng.normal(size=(WIDTH, rng.choice([1, 2, 4, 8]))))
    found = profile(model, fresh_pairs(name, PAIRS, CONCEPT, rng), site, Subspace.orthogonal(basis), LADDER_TESTS)
    stopped_by = [test for test in LADDER_TESTS if found[test].status != "passed"]
    return {"kind": kind, "model": name, "site": site, "rung": highest(climb(found)), "stopped by": stopped_by}


def _answers_direction(model: Network, site: str, inputs: Tensor) -> Tensor:
    """The mean gradient of the logit difference. At the last block, that is the head's own row."""
    states = []
    with (
        model.get_submodule(site).register_forward_hook(lambda _, __, state: states.append(state)),
        torch.enable_grad(),
    ):
        (gradient,) = torch.autograd.grad(model(inputs).diff().sum(), states[0])
    return gradient.movedim(model.architecture.feature_axis, -1).reshape(-1, WIDTH).mean(0)


def default_candidate(is_constructed: bool, index: int, seed: int) -> Row:
    """A release audit, left to choose its site. Plain hooks on fresh data say whether any site deserves the rung."""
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
        "is owed": any(carried >= CARRIED and abs(leaked) <= LEAKED for carried, leaked in truth.values()),
        "true shares": truth[card.profile.site],
    }


@torch.no_grad()
def _true_shares(model: Network, site: str, inputs: Tensor) -> tuple[float, float]:
    """What the mean shift carries of the site's effect: between partners, and between inputs with the same value."""
    axis = model.architecture.feature_axis
    module = model.get_submodule(site)
    seen: list[Tensor] = []
    with module.register_forward_hook(lambda _, __, state: seen.append(state.movedim(axis, -1))):
        before = model(inputs).diff()
    (states,) = seen
    direction = nn.functional.normalize((states[1::2] - states[::2]).reshape(-1, WIDTH).mean(0), dim=0)

    def share(donors: Tensor) -> float:
        step = states[donors] - states
        if states.ndim == 4:  # A candidate shifts all the positions of a feature map alike.
            step = step.mean((1, 2), keepdim=True)
        edited = states + (step @ direction)[..., None] * direction
        with module.register_forward_hook(lambda *_: edited.movedim(-1, axis)):
            within = model(inputs).diff() - before
        whole = before[donors] - before
        return float((within * whole).sum() / whole.square().sum())

    rows = torch.arange(len(inputs))
    return share(rows ^ 1), share(rows.roll(2))


def share_of_noise(width: int, index: int, seed: int) -> Row:
    """Without pairs, a concept that is dealt at random. The head reads the direction in which states vary most."""
    rng = stream(seed, f"noise {width} {index}")
    spreads = torch.logspace(0, -1, width)
    head = nn.Linear(width, 1, bias=False, device="meta")
    head.weight = nn.Parameter(spreads[None])
    model = nn.Sequential(OrderedDict(state=nn.Identity(), head=head))
    inputs = torch.tensor(rng.normal(size=(400, width)), dtype=torch.float32) * spreads
    examples = Examples(inputs, rng.permutation(np.arange(400) % 2))
    found = audit(model, examples, ["state"], candidate=("mean_shift", "leace", "probe")[index % 3]).candidate
    assert found is not None
    return {"width": width, "share": found.share, "covered": found.low <= 0 <= found.high}
