"""Interchange intervention training (Geiger et al. 2022): make a copy of a model realise an alignment."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from claimcard.abstraction.causal_model import CausalModel
from claimcard.abstraction.interchange import Task, places_of, variable_sets
from claimcard.core import progress
from claimcard.core.errors import InputError, at_least
from claimcard.core.stats import stream
from claimcard.models.subject import Subject, as_subject, opened

Model = TypeVar("Model", bound=nn.Module | Subject)


def interchange_training(
    model: Model,
    causal: CausalModel,
    inputs: Any,
    values: Mapping[str, Any],
    alignment: Mapping[str, Any],
    *,
    steps: int = 1000,
    batch_size: int = 128,
    rate: float = 1e-3,
    seed: int = 0,
) -> Model:
    """Train a copy of the model on its task and on interchanges, and return it. The arguments are those of
    `interchange_accuracy`.

    Weights that do not require gradients stay as they are. Dropout is off, and running statistics are not updated.
    """
    at_least(1, steps=steps, batch_size=batch_size)
    places, rng, original = places_of(alignment, causal), stream(seed, "interchange training"), as_subject(model)
    places = {name: (site, part and part.transfer(site)) for name, (site, part) in places.items()}
    pupil = original.sibling(copy.deepcopy(original.module))
    if not (weights := [weight for weight in pupil.module.parameters() if weight.requires_grad]):
        raise InputError("None of the model's weights requires gradients. Call requires_grad_() on those to train.")
    optimiser = torch.optim.Adam(weights, rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.02, steps)
    with opened(pupil.configured(engine="plain"), inputs, grad=True) as session, progress.stage("Training"):
        task, sets = Task(pupil, session, causal, values), variable_sets(places)
        session.learning = True
        for weight in weights:
            weight.requires_grad_()
        for step in range(steps):
            draw = task.draw(sets[step % len(sets)], task.rows, batch_size, rng)
            unedited, edited = session.run([(), draw.edits(places)], draw.rows)
            loss = task.loss(unedited, task.answers[draw.rows]) + task.loss(edited, draw.answers)
            if not loss.isfinite():
                raise InputError(f"The loss is NaN or infinite at step {step}. Lower the rate, and use fp32.")
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            progress.advance((step + 1) / steps)
    return pupil if isinstance(model, Subject) else pupil.module  # type: ignore[return-value]
