"""The sentences that say what a certificate covers, and what it does not."""

from collections.abc import Sequence

from claimcard.core.errors import listing
from claimcard.report.document import plural
from claimcard.workflows.repair.preparation import Concept, RepairData
from claimcard.workflows.repair.side_effects import SideEffects
from claimcard.workflows.repair.task import ORDINARY, Task

MAX_LISTED = 100


def describe_coverage(
    data: RepairData, tasks: Sequence[Task], effects: SideEffects, tolerance: float
) -> tuple[list[str], list[str]]:
    """Return what the conditions test, and what they leave out. The first few of the latter apply to every repair."""
    covered = [_describe_concept(concept) for concept in data.concepts]
    outside = [
        "Values and variants of the attribute other than those in the pairs, and inputs unlike these.",
        "Shortcuts that a screen does not propose, or that do not occur in these inputs.",
        "Whether the attribute can still be decoded from the model's activations.",
    ]

    parts = {part: scores.title for task in tasks for part, scores in task.parts.items()}
    measures = " and ".join(dict.fromkeys(f"the {task.measure} on {task.source}" for task in tasks))
    named = [title for part, title in parts.items() if part.kind != "overall"]
    within = f", overall and in {_shortened(named)}" if named else ""
    covered.append(f"The task, within {100 * tolerance:g} points: {measures}{within}.")
    of_pairs = [task for task in tasks if task.source != ORDINARY]
    for concept, task in zip(data.concepts, of_pairs, strict=True):
        if unpaired := [title for part, title in parts.items() if not (part in task.parts and task.parts[part].units)]:
            outside.append(f"The effect of {concept.name!r} in {_shortened(unpaired)}, for lack of test pairs there.")
    if not all(task.is_labelled for task in of_pairs):
        outside.append("Accuracy where the attribute changed the original's answer. That needs pairs with labels.")
    if data.keep is None:
        outside.append("Ordinary inputs, since none were given as keep.")
    elif data.mentions.any():
        outside.append(f"The {plural(data.mentions.sum(), 'ordinary row')} with a swapped term, which may change.")
    if not any(part.kind == "group" for part in parts):
        outside.append("Accuracy within groups of people or cases, since none were named with by.")
    if data.original.answers or data.concepts[0].examples.inputs.has_answers:
        outside.append("Anything that the language model writes, other than these answers.")

    if data.guards:
        covered.append(f"Growth in reliance on the guards {listing(each.concept.name for each, _ in data.guards)}.")
    if effects.tested:
        covered.append(f"Growth in reliance on shortcuts among {_shortened(sorted(effects.tested))}.")
        outside.append(
            "Growth in reliance on words, image regions and quantities, unless labels show them to be wrong."
        )
    if effects.not_tried:
        outside.append(f"Features that the screen could not test: {_shortened(sorted(effects.not_tried))}.")
    outside += [f"A screen of one set of inputs, which failed ({error.rstrip('.')})." for error in effects.errors]
    return covered, outside


def _shortened(items: Sequence[str]) -> str:
    rest = f"; and {len(items) - MAX_LISTED:,} more" if len(items) > MAX_LISTED else ""
    return "; ".join(items[:MAX_LISTED]) + rest


def _describe_concept(concept: Concept) -> str:
    values = concept.examples.concept.values
    sentence = f"The effect of {concept.name!r}, between its {len(values)} values: {listing(values, MAX_LISTED)}."
    terms = concept.terms.given if concept.terms else []
    if len(terms) > len(values):
        sentence += f" They stand for these {len(terms)} terms, which are cleared together, not one by one: "
        sentence += f"{listing(terms, MAX_LISTED)}."
    return sentence
