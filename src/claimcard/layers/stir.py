"""STIR (Nanda et al. 2022): does one model ignore the changes of input that another ignores?"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core import progress
from claimcard.core.errors import InputError, at_least
from claimcard.core.site import Site
from claimcard.core.stats import stream
from claimcard.data.inputs import Inputs
from claimcard.geometry.cka import cka
from claimcard.geometry.records import Measures, measures_beside_chance
from claimcard.geometry.targets import sampled
from claimcard.models.inspect.default_sites import default_sites
from claimcard.models.inspect.inverting import state_function
from claimcard.models.subject import Subject, as_subject, opened

RATE = 0.2
LARGEST_RESIDUAL = 0.1
QUESTIONS = {
    "second_given_first": "On inputs that the first model cannot tell from the real ones, does the second see them "
    "alike too?",
    "first_given_second": "The same the other way round.",
    "cka": "Are their states alike on the real inputs?",
    "first_residual": "How far did the inversion of the first stay from its aim, as a share of the states' spread?",
    "second_residual": "The same for the second.",
}


def stir(
    first: nn.Module | Subject,
    second: nn.Module | Subject,
    inputs: Any,
    site: Site | str | None = None,
    second_site: Site | str | None = None,
    *,
    steps: int = 1000,
    rows: int = 200,
    seed: int = 0,
) -> Measures:
    """Shared invariance in both directions, with each inversion's residual. Chance is the noise that it starts from.

    Both models must take the same floating-point input. A site left out is the model's last default site.
    """
    at_least(1, steps=steps, rows=rows)
    every = Inputs.of(getattr(inputs, "inputs", inputs))
    kept, notes = sampled(len(every), rows, seed)
    with (
        opened(as_subject(first), every.subset(kept), grad=True) as one,
        opened(as_subject(second), every.subset(kept), grad=True) as other,
    ):
        (real, ours), (twin, theirs) = (
            state_function(session, default_sites(session)[-1] if place is None else Site.parse(place))
            for session, place in ((one, site), (other, second_site))
        )
        if real.shape != twin.shape or not torch.allclose(real, twin.to(real), atol=1e-2):
            raise InputError(
                "The two models prepare their inputs differently. Pass tensors that both take as they are."
            )
        noise = real.mean() + real.std() * torch.from_numpy(stream(seed, "noise").normal(size=real.shape)).to(real)
        (like_first, first_left), (like_second, second_left) = (
            _inverted(states, real, noise, steps) for states in (ours, theirs)
        )
        found = {
            "second_given_first": cka(theirs(real), theirs(like_first)),
            "first_given_second": cka(ours(real), ours(like_second)),
            "cka": cka(ours(real), theirs(real)),
            "first_residual": first_left,
            "second_residual": second_left,
        }
        chance = {
            "second_given_first": cka(theirs(real), theirs(noise)),
            "first_given_second": cka(ours(real), ours(noise)),
            "cka": cka(ours(real), theirs(noise)),
        }
    if max(first_left, second_left) > LARGEST_RESIDUAL:
        notes.append("An inversion did not reach its aim, which lowers STIR whatever the models share. Raise steps.")
    return measures_beside_chance(
        "Shared invariance (STIR)",
        "the same on the noise that the inversions start from",
        QUESTIONS,
        found,
        [chance],
        notes,
    )


def _inverted(states: Callable[[Tensor], Tensor], real: Tensor, noise: Tensor, steps: int) -> tuple[Tensor, float]:
    """Inputs with the real ones' states, and how far they miss."""
    aim, inputs = states(real), noise.clone().requires_grad_()
    if not (spread := (aim - aim.mean(0)).square().sum()):
        raise InputError("The states are the same for every input, so there is nothing to invert. Choose another site.")
    optimiser = torch.optim.Adam([inputs], RATE * float(real.std()), eps=1e-20)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    with progress.stage("Inverting states"):
        for step in range(steps):
            optimiser.zero_grad()
            ((states(inputs) - aim).square().sum() / spread).backward()
            optimiser.step()
            schedule.step()
            progress.advance((step + 1) / steps)
    return inputs.detach(), float(((states(inputs.detach()) - aim).square().sum() / spread).sqrt())
