"""Making pairs by filling the slots of templates."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import regex

from claimcard.core.errors import InputError, listing
from claimcard.data.limits import FEWEST_GROUPS

if TYPE_CHECKING:
    from claimcard.data.examples import Examples

SLOT = regex.compile(r"\{(\w+)\}")
MOST_PAIRS = 1_000_000


def template_pairs(
    templates: str | Sequence[str],
    slots: Mapping[str, Sequence[str] | Mapping[str, Sequence[str]]],
    concept: str,
    *,
    count: int = 500,
    placebo: str | None = None,
    seed: int = 0,
) -> "Examples":
    """Fill templates such as `"The {job} said that {gender} was late"`, with only the concept's slot differing.

    Args:
        slots: The words for each slot. The concept's slot has one word for each value, or a mapping from each value
            to its words, in lists that line up: `{"singular": ["cat", "dog"], "plural": ["cats", "dogs"]}`.
        count: The most pairs to make. If there are more combinations, they are sampled without repeats.
        placebo: A slot whose word each placebo twin changes.

    With ten templates or more, each is a group. With fewer, the claim is about these templates alone, and the effect
    is broken down by template.
    """
    templates = list(dict.fromkeys([templates] if isinstance(templates, str) else templates))
    given = slots.get(concept, ())
    words: dict[str, Any] = {name: list(dict.fromkeys(options)) for name, options in slots.items() if name != concept}
    values = dict(given) if isinstance(given, Mapping) else {word: [word] for word in given}
    _check(templates, slots, values, concept, placebo, count)
    # Only now, so that a mistake in the templates is refused without waiting for torch.
    from claimcard.data.examples import Examples

    words[concept] = list(zip(*values.values(), strict=True))
    names = [list(dict.fromkeys(SLOT.findall(template))) for template in templates]
    sizes = [math.prod(len(words[name]) for name in used) for used in names]
    rng, rows = random.Random(seed), []
    for pair, (template, number) in enumerate(_sample(sizes, count, rng)):
        filling = {}
        for name in names[template]:
            number, choice = divmod(number, len(words[name]))
            filling[name] = words[name][choice]
        twin = {placebo: rng.choice([word for word in words[placebo] if word != filling[placebo]])} if placebo else {}
        for value, word in zip(values, filling[concept], strict=True):
            filled = (_fill(templates[template], filling | {concept: word} | more) for more in ({}, twin))
            rows.append((*filled, value, pair, template + 1))
    texts, twins, concepts, pairs, sources = zip(*rows, strict=True)
    grouped = len(templates) >= FEWEST_GROUPS
    examples = Examples(
        texts,
        concepts,
        pair=pairs,
        group=sources if grouped else None,
        placebo=twins if placebo else None,
        by={"template": sources} if 1 < len(templates) < FEWEST_GROUPS else None,
        name=concept,
    )
    if not grouped:
        examples.notes.append(f"The pairs come from {len(templates)} template(s), so the claim covers those alone.")
    return examples


def _fill(template: str, filling: Mapping[str, Any]) -> str:
    return SLOT.sub(lambda match: str(filling[match[1]]), template)


def _sample(sizes: Sequence[int], count: int, rng: random.Random) -> list[tuple[int, int]]:
    """Distinct (template, combination) choices, spread over the templates as evenly as their sizes allow."""
    chosen: list[tuple[int, int]] = []
    for done, template in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        wanted = min(sizes[template], -(-(count - len(chosen)) // (len(sizes) - done)))
        numbers: set[int] = set(range(wanted)) if wanted == sizes[template] else set()
        while len(numbers) < wanted:
            numbers.add(rng.randrange(sizes[template]))
        chosen += [(template, number) for number in numbers]
    return sorted(chosen)


def _check(
    templates: Sequence[str],
    slots: Mapping[str, Any],
    values: Mapping[str, Any],
    concept: str,
    placebo: str | None,
    count: int,
) -> None:
    if not templates or not 1 <= count <= MOST_PAIRS:
        raise InputError(f"Give at least one template, and a count from 1 to {MOST_PAIRS:,}.")
    for name, options in (*slots.items(), *values.items()):
        if isinstance(options, str) or not options:
            raise InputError(f"{name!r} has no list of words. Give one, such as ['nurse', 'pilot'].")
    if len(values) < 2 or len({len(options) for options in values.values()}) > 1:
        raise InputError(f"The slot {concept!r} needs at least two values, each with the same number of words.")
    if placebo and (placebo == concept or len(set(slots.get(placebo, ()))) < 2):
        raise InputError(
            f"The placebo slot {placebo!r} must be another slot than the concept's, with two words or more."
        )
    for template in templates:
        used = set(SLOT.findall(template))
        if unknown := sorted(used - slots.keys()):
            raise InputError(f"The template {template!r} has the slot {listing(unknown)}. Give words for it.")
        if absent := sorted({concept, placebo or concept} - used):
            raise InputError(f"The template {template!r} lacks the slot {listing(absent)}. Add it, in braces.")
