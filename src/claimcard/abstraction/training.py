"""Interchange intervention training (Geiger et al. 2022): make a copy of a model realise an alignment."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from claimcard.abstraction.causal_model import CausalModel
from claimcard.abstraction.interchange import places_of, variable_sets
from claimcard.abstraction.task import observe_task
from claimcard.core import progress
from claimcard.core.errors import InputError, at_least
from claimcard.core.stats import stream
from claimcard.models.sessions import opened
from claimcard.models.subject import Subject, as_subject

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
    """Train a copy of the model on its task and on interchanges.

    Weights that do not require gradients stay as they are. Dropout is off, and running statistics are not updated.

    Args:
        model: A module or a `Subject`, whose outputs are rival classes.
        causal: The account of the task.
        inputs: The inputs to train on.
        values: For each of the causal model's inputs, its value in each example.
        alignment: For each variable: a site, a `(site, subspace)`, or a subspace that records its site.
        steps: The number of steps of Adam.
        batch_size: The number of interchanges in a step.
        rate: The first learning rate, which falls to a fiftieth.
        seed: Chooses the interchanges.

    Returns:
        The trained copy: a `Subject` if you gave one, and otherwise a module.

    Raises:
        InputError: If the alignment or the values do not fit, no weight requires gradients, or the loss is not finite.

    Examples:
        >>> causal = cc.CausalModel(output=lambda a, scanner: a + 2 * scanner > 1)
        >>> values = {"a": inputs[:, 0], "scanner": scanner}
        >>> trained = cc.interchange_training(model, causal, inputs, values, {"output": "1"}, steps=5)
        >>> trained is model
        False
    """
    at_least(1, steps=steps, batch_size=batch_size)
    places = places_of(alignment, causal)
    rng = stream(seed, "interchange training")
    original = as_subject(model)
    # A fitted subspace belongs to the original's weights, and those are about to change.
    for variable, (site, subspace) in places.items():
        places[variable] = site, subspace and subspace.transfer(site)
    pupil = original.sibling(copy.deepcopy(original.module))
    if not (weights := [weight for weight in pupil.module.parameters() if weight.requires_grad]):
        raise InputError("None of the model's weights requires gradients. Call requires_grad_() on those to train.")
    optimiser = torch.optim.Adam(weights, rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.02, steps)
    with opened(pupil.configured(engine="plain"), inputs, grad=True) as session, progress.stage("Training"):
        task = observe_task(pupil, session, causal, values)
        sets = variable_sets(places)
        # A borrowed model is frozen, and a `Runner` keeps it so. Only here do gradients reach the weights.
        session.learning = True
        for weight in weights:
            weight.requires_grad_()
        for step in range(steps):
            drawn = task.draw(sets[step % len(sets)], task.rows, batch_size, rng)
            unedited, edited = session.run([(), drawn.edits(places)], drawn.rows)
            loss = task.loss(unedited, task.answers[drawn.rows]) + task.loss(edited, drawn.answers)
            if not loss.isfinite():
                raise InputError(f"The loss is NaN or infinite at step {step}. Lower the rate, and use fp32.")
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            progress.advance((step + 1) / steps)
    return pupil if isinstance(model, Subject) else pupil.module  # type: ignore[return-value]
