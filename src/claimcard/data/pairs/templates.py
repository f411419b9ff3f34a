"""Making pairs by filling the slots of templates."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import regex

from claimcard.core.constants import FEWEST_GROUPS
from claimcard.core.errors import InputError, listing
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
) -> Examples:
    """Make pairs by filling templates, with only the concept's slot differing.

    Args:
        templates: One text or several, with each slot's name in braces.
        slots: The words for each slot. The concept's slot has one word for each value, or a mapping from each value
            to its words, in lists that line up: `{"singular": ["cat", "dog"], "plural": ["cats", "dogs"]}`.
        concept: The name of the concept's slot.
        count: The most pairs to make. If there are more combinations, they are sampled without repeats.
        placebo: A slot whose word each placebo twin changes.
        seed: For the sample, and for the twins' words.

    Returns:
        Paired examples. With ten templates or more, each is a group. With fewer, the claim is about these templates
        alone, and the effect is broken down by template.

    Raises:
        InputError: If a slot has no words, a template lacks the concept's or the placebo's slot, or the concept has
            fewer than two values.

    Examples:
        >>> slots = {"job": ["nurse", "pilot", "judge"], "gender": ["he", "she"]}
        >>> cc.template_pairs("The {job} said that {gender} was late", slots, "gender")
        <Examples: 6 text inputs, 3 pairs; 'he', 'she'>
    """
    templates = _distinct([templates] if isinstance(templates, str) else templates)
    words: dict[str, Any] = {name: _distinct(options) for name, options in slots.items() if name != concept}
    given = slots.get(concept, ())
    words_of_value = dict(given) if isinstance(given, Mapping) else {word: [word] for word in given}
    _check(templates, slots, words_of_value, concept, placebo, count)

    # One choice for the concept's slot holds a word for each value, such as ("cat", "cats").
    words[concept] = list(zip(*words_of_value.values(), strict=True))
    slots_of_template = [_distinct(SLOT.findall(template)) for template in templates]
    combinations = []
    for names in slots_of_template:
        combinations.append(math.prod(len(words[name]) for name in names))

    rng = random.Random(seed)
    rows = []
    for pair, (index, combination) in enumerate(_sample(combinations, count, rng)):
        filling = _filling(combination, slots_of_template[index], words)
        placebo_change = {}
        if placebo:
            other_words = [word for word in words[placebo] if word != filling[placebo]]
            placebo_change[placebo] = rng.choice(other_words)
        for value, word in zip(words_of_value, filling[concept], strict=True):
            member = filling | {concept: word}
            text = _fill(templates[index], member)
            twin = _fill(templates[index], member | placebo_change)
            rows.append((text, twin, value, pair, index + 1))
    texts, twins, values, pairs, template_numbers = zip(*rows, strict=True)

    # Resampling whole templates extends the claim to others like them, but needs enough to resample.
    grouped = len(templates) >= FEWEST_GROUPS
    examples = Examples(
        texts,
        values,
        pair=pairs,
        group=template_numbers if grouped else None,
        placebo=twins if placebo else None,
        by={"template": template_numbers} if 1 < len(templates) < FEWEST_GROUPS else None,
        name=concept,
    )
    if not grouped:
        examples.notes.append(f"The pairs come from {len(templates)} template(s), so the claim covers those alone.")
    return examples


def _distinct(words: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(words))


def _filling(combination: int, names: Sequence[str], words: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Each slot's word. A combination is a number with one digit for each slot, so they need never all be listed."""
    filling = {}
    for name in names:
        combination, digit = divmod(combination, len(words[name]))
        filling[name] = words[name][digit]
    return filling


def _fill(template: str, filling: Mapping[str, Any]) -> str:
    return SLOT.sub(lambda match: str(filling[match[1]]), template)


def _sample(sizes: Sequence[int], count: int, rng: random.Random) -> list[tuple[int, int]]:
    """Distinct (template, combination) choices, spread over the templates as evenly as their sizes allow."""
    chosen: list[tuple[int, int]] = []
    # The smallest go first, so that what they cannot supply falls to the larger ones.
    for done, template in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        fair_share = math.ceil((count - len(chosen)) / (len(sizes) - done))
        numbers: set[int] = set()
        if sizes[template] <= fair_share:
            numbers.update(range(sizes[template]))
        else:
            while len(numbers) < fair_share:  # `rng.sample` cannot take a range beyond 2**63.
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
