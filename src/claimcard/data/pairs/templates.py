"""Build pairs by filling the slots of templates."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import regex

from claimcard.core.constants import MIN_INDEPENDENT_UNITS
from claimcard.core.errors import InputError, listing
from claimcard.data.examples import Examples

SLOT = regex.compile(r"\{(\w+)\}")
MAX_PAIRS = 1_000_000


def template_pairs(
    templates: str | Sequence[str],
    slots: Mapping[str, Sequence[str] | Mapping[str, Sequence[str]]],
    concept: str,
    *,
    count: int = 500,
    placebo: str | None = None,
    seed: int = 0,
) -> Examples:
    """Make pairs by filling templates, so that the members of a pair differ only in the concept's slot.

    Args:
        templates: One or more texts, with slot names in braces.
        slots: The words for each slot. The concept's slot has one word per value, or a mapping from each value to
            aligned lists of words: `{"singular": ["cat", "dog"], "plural": ["cats", "dogs"]}`.
        concept: The name of the concept's slot.
        count: The maximum number of pairs. If there are more combinations, they are sampled without replacement.
        placebo: The slot whose word is changed to make each placebo.
        seed: The random seed for sampling combinations and placebo words.

    Returns:
        Paired examples. With ten or more templates, each template is a group. With fewer, the claim covers only these
            templates, and the effect is broken down by template.

    Raises:
        InputError: If a slot has no words, a template lacks the concept or placebo slot, or the concept has fewer than
            two values.

    Examples:
        >>> slots = {"job": ["nurse", "pilot", "judge"], "gender": ["he", "she"]}
        >>> cc.template_pairs("The {job} said that {gender} was late", slots, "gender")
        <Examples: 6 text inputs, 3 pairs; 'he', 'she'>
    """
    templates = _distinct([templates] if isinstance(templates, str) else templates)
    words: dict[str, Any] = {name: _distinct(options) for name, options in slots.items() if name != concept}
    entries = slots.get(concept, ())
    words_of_value = dict(entries) if isinstance(entries, Mapping) else {word: [word] for word in entries}
    _check_arguments(templates, slots, words_of_value, concept, placebo, count)

    # Each option for the concept's slot has one word per value, such as ("cat", "cats").
    words[concept] = list(zip(*words_of_value.values(), strict=True))
    slots_of_template = [_distinct(SLOT.findall(template)) for template in templates]
    combinations = [math.prod(len(words[name]) for name in names) for names in slots_of_template]

    rng = random.Random(seed)
    rows = []
    for pair, (index, combination) in enumerate(_sample(combinations, count, rng)):
        filling = _decode_combination(combination, slots_of_template[index], words)
        placebo_change = {}
        if placebo:
            other_words = [word for word in words[placebo] if word != filling[placebo]]
            placebo_change[placebo] = rng.choice(other_words)
        for value, word in zip(words_of_value, filling[concept], strict=True):
            member = filling | {concept: word}
            text = _fill(templates[index], member)
            placebo_text = _fill(templates[index], member | placebo_change)
            rows.append((text, placebo_text, value, pair, index + 1))
    texts, placebo_texts, values, pairs, template_numbers = zip(*rows, strict=True)

    # Resampling whole templates extends the claim to similar templates, but requires enough of them.
    grouped = len(templates) >= MIN_INDEPENDENT_UNITS
    examples = Examples(
        texts,
        values,
        pair=pairs,
        group=template_numbers if grouped else None,
        placebo=placebo_texts if placebo else None,
        by={"template": template_numbers} if 1 < len(templates) < MIN_INDEPENDENT_UNITS else None,
        name=concept,
    )
    if not grouped:
        examples.notes.append(f"The pairs come from {len(templates)} template(s), so the claim covers only those.")
    return examples


def _distinct(words: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(words))


def _decode_combination(combination: int, names: Sequence[str], words: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Decode a combination into a word per slot. It is a mixed-radix number, so combinations are never enumerated."""
    filling = {}
    for name in names:
        combination, digit = divmod(combination, len(words[name]))
        filling[name] = words[name][digit]
    return filling


def _fill(template: str, filling: Mapping[str, Any]) -> str:
    return SLOT.sub(lambda match: str(filling[match[1]]), template)


def _sample(sizes: Sequence[int], count: int, rng: random.Random) -> list[tuple[int, int]]:
    """Sample distinct (template, combination) choices, spread over the templates as evenly as their sizes allow."""
    chosen: list[tuple[int, int]] = []
    # Start with the smallest templates, so that the larger ones make up any shortfall.
    for done, template in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        quota = math.ceil((count - len(chosen)) / (len(sizes) - done))
        numbers: set[int] = set()
        if sizes[template] <= quota:
            numbers.update(range(sizes[template]))
        else:
            while len(numbers) < quota:  # `rng.sample` does not accept a range beyond 2**63.
                numbers.add(rng.randrange(sizes[template]))
        chosen += [(template, number) for number in numbers]
    return sorted(chosen)


def _check_arguments(
    templates: Sequence[str],
    slots: Mapping[str, Any],
    values: Mapping[str, Any],
    concept: str,
    placebo: str | None,
    count: int,
) -> None:
    if not templates or not 1 <= count <= MAX_PAIRS:
        raise InputError(f"Give at least one template, and a count from 1 to {MAX_PAIRS:,}.")
    for name, options in (*slots.items(), *values.items()):
        if isinstance(options, str) or not options:
            raise InputError(f"{name!r} has no list of words. Give one, such as ['nurse', 'pilot'].")
    if len(values) < 2 or len({len(options) for options in values.values()}) > 1:
        raise InputError(f"The slot {concept!r} needs at least two values, each with the same number of words.")
    if placebo and (placebo == concept or len(set(slots.get(placebo, ()))) < 2):
        raise InputError(
            f"The placebo slot {placebo!r} must differ from the concept's slot, and have at least two words."
        )
    for template in templates:
        used = set(SLOT.findall(template))
        if unknown := sorted(used - slots.keys()):
            raise InputError(f"The template {template!r} has the slot {listing(unknown)}. Give words for it.")
        if absent := sorted({concept, placebo or concept} - used):
            raise InputError(f"The template {template!r} lacks the slot {listing(absent)}. Add it, in braces.")
