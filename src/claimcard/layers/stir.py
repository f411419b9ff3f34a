"""STIR (Nanda et al. 2022): does one model ignore the changes of input that another ignores?"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core import progress
from claimcard.core.errors import InputError, at_least
from claimcard.core.site import Site
from claimcard.core.stats import stream
from claimcard.data.rows import Rows
from claimcard.geometry.cka import cka
from claimcard.geometry.records import Measures, measures_beside_chance
from claimcard.geometry.targets import sampled
from claimcard.models.inspect.default_sites import default_sites
from claimcard.models.inspect.inverting import state_function
from claimcard.models.sessions import opened
from claimcard.models.subject import Subject, as_subject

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
    """Shared invariance: on inputs that one model cannot tell from the real ones, does the other see them alike too?

    Args:
        first: A module or a `Subject`.
        second: Another, which takes the same floating-point input.
        inputs: Real inputs.
        site: The first model's site. By default its last usual one.
        second_site: The second model's.
        steps: The number of steps of each inversion.
        rows: With more inputs than this, a random sample is used.
        seed: Chooses the sample, and the noise that the inversions start from.

    Returns:
        `second_given_first`, `first_given_second` and plain `cka`, each beside the same on the noise, and each
        inversion's residual.

    Raises:
        InputError: If the models prepare their inputs differently, or the states do not vary.

    Examples:
        >>> cc.stir(model, model, inputs, steps=100, rows=50)["second_given_first"].value > 0.9
        True
    """
    at_least(1, steps=steps, rows=rows)
    every = Rows.of(getattr(inputs, "inputs", inputs))
    kept, notes = sampled(len(every), rows, seed)
    with (
        opened(as_subject(first), every.take(kept), grad=True) as one,
        opened(as_subject(second), every.take(kept), grad=True) as other,
    ):
        real, ours = state_function(one, default_sites(one)[-1] if site is None else Site.parse(site))
        twin, theirs = state_function(
            other, default_sites(other)[-1] if second_site is None else Site.parse(second_site)
        )
        if real.shape != twin.shape or not torch.allclose(real, twin.to(real), atol=1e-2):
            raise InputError(
                "The two models prepare their inputs differently. Pass tensors that both take as they are."
            )
        standard_noise = torch.from_numpy(stream(seed, "noise").normal(size=real.shape)).to(real)
        noise = real.mean() + real.std() * standard_noise
        like_first, first_residual = _inverted(ours, real, noise, steps)
        like_second, second_residual = _inverted(theirs, real, noise, steps)
        found = {
            "second_given_first": cka(theirs(real), theirs(like_first)),
            "first_given_second": cka(ours(real), ours(like_second)),
            "cka": cka(ours(real), theirs(real)),
            "first_residual": first_residual,
            "second_residual": second_residual,
        }
        chance = {
            "second_given_first": cka(theirs(real), theirs(noise)),
            "first_given_second": cka(ours(real), ours(noise)),
            "cka": cka(ours(real), theirs(noise)),
        }
    if max(first_residual, second_residual) > LARGEST_RESIDUAL:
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
    aim = states(real)
    spread = (aim - aim.mean(0)).square().sum()
    if not spread:
        raise InputError("The states are the same for every input, so there is nothing to invert. Choose another site.")

    def squared_miss(guess: Tensor) -> Tensor:
        return (states(guess) - aim).square().sum() / spread

    inputs = noise.clone().requires_grad_()
    # A single pixel's gradient is tiny, and Adam's usual eps would drown it.
    optimiser = torch.optim.Adam([inputs], RATE * float(real.std()), eps=1e-20)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    with progress.stage("Inverting states"):
        for step in range(steps):
            optimiser.zero_grad()
            squared_miss(inputs).backward()
            optimiser.step()
            schedule.step()
            progress.advance((step + 1) / steps)
    return inputs.detach(), float(squared_miss(inputs.detach()).sqrt())
