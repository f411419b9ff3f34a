"""Interchange interventions: does the model answer as the causal model does, when both take a variable from a
source?"""

import copy
from collections.abc import Mapping
from itertools import combinations
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from claimcard.core import progress
from claimcard.core.arrays import to_floats
from claimcard.core.errors import InputError, at_least
from claimcard.core.site import Site
from claimcard.core.stats import stream
from claimcard.model.subject import Subject, as_subject
from claimcard.network.operations import opened
from claimcard.network.runner import ModuleRunner
from claimcard.network.subspace import Subspace
from claimcard.research.abstraction.causal_model import CausalModel
from claimcard.research.abstraction.results import InterchangeAccuracy
from claimcard.research.abstraction.task import Places, measure_agreement, observe_task


def places_of(alignment: Mapping[str, Any], causal: CausalModel) -> Places:
    """Read an alignment. Variables at one site must not overwrite one another."""
    if not isinstance(alignment, Mapping) or not alignment:
        raise InputError("An alignment maps variables to places, as in {'left': site, 'right': (site, subspace)}.")
    causal.check(alignment)
    places = {variable: _place(variable, given) for variable, given in alignment.items()}
    for first, second in combinations(places, 2):
        site, subspace = places[first]
        other_site, other_subspace = places[second]
        if site == other_site and _overlap(subspace, other_subspace):
            raise InputError(f"{first!r} and {second!r} overlap at {str(site)!r}. Give each a subspace of its own.")
    return places


def _place(variable: str, given: Any) -> tuple[Site, Subspace | None]:
    if isinstance(given, Subspace):
        if not (given.origin and given.origin.site):
            raise InputError(f"The subspace for {variable!r} records no site. Pass (site, subspace).")
        return Site.parse(given.origin.site), given
    if isinstance(given, tuple):
        site, subspace = given
        return Site.parse(site), subspace
    return Site.parse(given), None


def _overlap(one: Subspace | None, other: Subspace | None) -> bool:
    """Whether `one` reads over half of some change that `other` writes. None is the whole site."""
    if one is None or other is None:
        return True
    if one.width != other.width or not (one.rank and other.rank):
        return False
    return bool(np.linalg.norm(to_floats(one.read).T @ to_floats(other.write), 2) > 0.5)


def variable_sets(places: Places) -> list[list[str]]:
    """Each variable alone, and then all together."""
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
        model: A module or a `Subject`, whose outputs are rival classes.
        causal: The account of the task.
        inputs: The model's inputs. Use others than those that the alignment was found or trained on.
        values: For each of the causal model's inputs, its value in each example.
        alignment: For each variable: a site, a `(site, subspace)`, or a subspace that records its site.
        interchanges: How many to draw for each test.
        seed: Chooses them.

    Returns:
        How often the patched model gives the causal model's answer.

    Raises:
        InputError: If values are missing, two variables overlap, or the outputs are not rival classes.

    Examples:
        >>> causal = cc.CausalModel(output=lambda a, scanner: a + 2 * scanner > 1)
        >>> values = {"a": inputs[:, 0], "scanner": scanner}
        >>> cc.interchange_accuracy(model, causal, inputs, values, {"output": "1"}).accuracy > 0.9
        True
    """
    at_least(1, interchanges=interchanges)
    subject = as_subject(model)
    places = places_of(alignment, causal)
    rng = stream(seed, "interchanges")
    agreements = []
    with opened(subject, inputs) as session:
        task = observe_task(subject, session, causal, values)
        runner = ModuleRunner(session, data="")
        for variables in variable_sets(places):
            drawn = task.draw(variables, task.rows, interchanges, rng)
            agreements.append(measure_agreement(runner, task, drawn, places))

    in_words = {}
    for variable, (site, subspace) in places.items():
        in_words[variable] = f"{site}, rank {subspace.rank}" if subspace else str(site)
    return InterchangeAccuracy(
        model=subject.name,
        alignment=in_words,
        task_accuracy=task.is_right(task.unedited, task.answers).mean(),
        accuracy=min(agreement.accuracy for agreement in agreements),
        agreements=agreements,
    )


# MERGED: Interchange intervention training (Geiger et al. 2022): make a copy of a model realise an alignment.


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
