"""Interchange interventions: test an alignment between a model and a causal model, or train the model to realise it.

An interchange sets a variable to its value on a source input, in both models, and then compares their answers.
Interchange intervention training follows Geiger et al. (2022).
"""

import copy
from collections.abc import Mapping
from itertools import combinations
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from claimcard.core import progress
from claimcard.core.arrays import to_floats
from claimcard.core.errors import InputError, check_at_least
from claimcard.core.site import Site
from claimcard.core.stats import stream
from claimcard.model.subject import Subject, as_subject
from claimcard.network.operations import open_session
from claimcard.network.runner import ModuleRunner
from claimcard.network.subspace import Subspace
from claimcard.research.abstraction.causal_model import CausalModel
from claimcard.research.abstraction.results import InterchangeAccuracy
from claimcard.research.abstraction.task import VariableSites, measure_agreement, observe_task

Model = TypeVar("Model", bound=nn.Module | Subject)


def _parse_alignment(alignment: Mapping[str, Any], causal: CausalModel) -> VariableSites:
    """Parse an alignment. Variables at one site must not overwrite one another."""
    if not isinstance(alignment, Mapping) or not alignment:
        raise InputError("An alignment maps variables to sites, as in {'left': site, 'right': (site, subspace)}.")
    causal.check(alignment)
    places = {variable: _parse_location(variable, location) for variable, location in alignment.items()}
    for first, second in combinations(places, 2):
        site, subspace = places[first]
        other_site, other_subspace = places[second]
        if site == other_site and _overlap(subspace, other_subspace):
            raise InputError(f"{first!r} and {second!r} overlap at {str(site)!r}. Use a separate subspace for each.")
    return places


def _parse_location(variable: str, location: Any) -> tuple[Site, Subspace | None]:
    if isinstance(location, Subspace):
        if not (location.origin and location.origin.site):
            raise InputError(f"The subspace for {variable!r} records no site. Pass (site, subspace).")
        return Site.parse(location.origin.site), location
    if isinstance(location, tuple):
        site, subspace = location
        return Site.parse(site), subspace
    return Site.parse(location), None


def _overlap(first: Subspace | None, second: Subspace | None) -> bool:
    """Whether `first` reads more than half of some change that `second` writes. None means the whole site."""
    if first is None or second is None:
        return True
    if first.width != second.width or not (first.rank and second.rank):
        return False
    return bool(np.linalg.norm(to_floats(first.read).T @ to_floats(second.write), 2) > 0.5)


def _variable_sets(places: VariableSites) -> list[list[str]]:
    """Return the sets of variables to interchange: each one alone, and then all together."""
    sets = [[variable] for variable in places]
    if len(places) > 1:
        sets.append(list(places))
    return sets


def interchange_accuracy(
    model: nn.Module | Subject,
    causal: CausalModel,
    inputs: Any,
    values: Mapping[str, Any],
    alignment: Mapping[str, Any],
    *,
    interchanges: int = 1000,
    seed: int = 0,
) -> InterchangeAccuracy:
    """Test an alignment: each variable alone, and all at once with a source for each.

    Args:
        model: A module or a `Subject`, whose outputs are mutually exclusive classes.
        causal: The causal model of the task.
        inputs: The model's inputs. They should be held out from those used to find or train the alignment.
        values: For each of the causal model's inputs, its value in each example.
        alignment: For each variable: a site, a `(site, subspace)`, or a subspace that records its site.
        interchanges: The number of interchanges to sample for each test.
        seed: Random seed for the interchanges.

    Returns:
        How often the patched model returns the causal model's answer.

    Raises:
        InputError: If values are missing, two variables overlap, or the outputs are not mutually exclusive classes.

    Examples:
        >>> causal = cc.CausalModel(output=lambda a, scanner: a + 2 * scanner > 1)
        >>> values = {"a": inputs[:, 0], "scanner": scanner}
        >>> cc.interchange_accuracy(model, causal, inputs, values, {"output": "1"}).accuracy > 0.9
        True
    """
    check_at_least(1, interchanges=interchanges)
    subject = as_subject(model)
    places = _parse_alignment(alignment, causal)
    rng = stream(seed, "interchanges")
    agreements = []
    with open_session(subject, inputs) as session:
        task = observe_task(subject, session, causal, values)
        runner = ModuleRunner(session, data="")
        for variables in _variable_sets(places):
            batch = task.draw(variables, task.rows, interchanges, rng)
            agreements.append(measure_agreement(runner, task, batch, places))

    descriptions = {}
    for variable, (site, subspace) in places.items():
        descriptions[variable] = f"{site}, rank {subspace.rank}" if subspace else str(site)
    return InterchangeAccuracy(
        model=subject.name,
        alignment=descriptions,
        task_accuracy=task.is_right(task.unedited, task.answers).mean(),
        accuracy=min(agreement.accuracy for agreement in agreements),
        agreements=agreements,
    )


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

    Weights that do not require gradients are unchanged. Dropout is off, and running statistics are not updated.

    Args:
        model: A module or a `Subject`, whose outputs are mutually exclusive classes.
        causal: The causal model of the task.
        inputs: The inputs to train on.
        values: For each of the causal model's inputs, its value in each example.
        alignment: For each variable: a site, a `(site, subspace)`, or a subspace that records its site.
        steps: The number of Adam steps.
        batch_size: The number of interchanges in a step.
        rate: The initial learning rate, which decays linearly to 2% of this value.
        seed: Random seed for the interchanges.

    Returns:
        The trained copy: a `Subject` if `model` is one, and otherwise a module.

    Raises:
        InputError: If the alignment or values are invalid, no weight requires gradients, or the loss is not finite.

    Examples:
        >>> causal = cc.CausalModel(output=lambda a, scanner: a + 2 * scanner > 1)
        >>> values = {"a": inputs[:, 0], "scanner": scanner}
        >>> trained = cc.interchange_training(model, causal, inputs, values, {"output": "1"}, steps=5)
        >>> trained is model
        False
    """
    check_at_least(1, steps=steps, batch_size=batch_size)
    places = _parse_alignment(alignment, causal)
    rng = stream(seed, "interchange training")
    original = as_subject(model)
    # A fitted subspace is tied to the original weights, which training changes, so transfer it.
    for variable, (site, subspace) in places.items():
        places[variable] = site, subspace and subspace.transfer(site)
    student = original.sibling(copy.deepcopy(original.module))
    if not (weights := [weight for weight in student.module.parameters() if weight.requires_grad]):
        raise InputError("None of the model's weights requires gradients. Call requires_grad_() on those to train.")
    optimiser = torch.optim.Adam(weights, rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.02, steps)
    with open_session(student.configured(engine="plain"), inputs, grad=True) as session, progress.stage("Training"):
        task = observe_task(student, session, causal, values)
        sets = _variable_sets(places)
        # Opening a session freezes the weights, and a `Runner` keeps them frozen, so unfreeze them for training.
        session.learning = True
        for weight in weights:
            weight.requires_grad_()
        for step in range(steps):
            batch = task.draw(sets[step % len(sets)], task.rows, batch_size, rng)
            unedited, edited = session.run([(), batch.edits(places)], batch.rows)
            loss = task.loss(unedited, task.answers[batch.rows]) + task.loss(edited, batch.answers)
            if not loss.isfinite():
                raise InputError(f"The loss is NaN or infinite at step {step}. Lower the rate, and use fp32.")
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            progress.advance((step + 1) / steps)
    return student if isinstance(model, Subject) else student.module  # type: ignore[return-value]
