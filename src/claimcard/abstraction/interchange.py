"""Interchange interventions: does the model answer as the causal model does, when both take a variable from a
source?"""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
from torch import nn

from claimcard.abstraction.causal_model import CausalModel
from claimcard.abstraction.records import InterchangeAccuracy
from claimcard.abstraction.task import Places, measure_agreement, observe_task
from claimcard.core.arrays import to_floats
from claimcard.core.errors import InputError, at_least
from claimcard.core.site import Site
from claimcard.core.stats import stream
from claimcard.core.subspace import Subspace
from claimcard.models.runner import ModuleRunner
from claimcard.models.sessions import opened
from claimcard.models.subject import Subject, as_subject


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
