"""Redacting cards and screens for readers who are not allowed to see the data."""

import re
from typing import Any, TypeVar

from pydantic import BaseModel

from claimcard.core.privacy import HIDDEN, map_strings, without_mined_phrases, without_quotations
from claimcard.data.roles import INTERSECTION_SEPARATOR

Result = TypeVar("Result", bound=BaseModel)  # The modules of `ClaimCard` and `Screen` import this one.

_CONDITION = re.compile(r"""(.*?) is (missing$|at least |at most |['"])""", re.DOTALL)


def card_without_examples(card: Result) -> Result:
    """Redact a card. Concept values, labels, outputs and `by` values are retained, as the findings refer to them."""
    stored = card.model_dump(mode="json", exclude={"most_affected"})
    concept = stored["concept"]
    columns = {concept, *concept.split(INTERSECTION_SEPARATOR), *(group["column"] for group in stored["breakdown"])}
    stored["merged"] = {name: spellings for name, spellings in stored["merged"].items() if name in columns}

    public = [*columns, *stored["concept_values"], *stored["outputs"], *(row["value"] for row in stored["breakdown"])]
    public += [stored["ranking"]["within"]] if stored["ranking"] else []
    public += [proxy["column"] for proxy in stored["proxies"]]
    for merged in stored["merged"].values():
        public += [*merged, *(spelling for spellings in merged.values() for spelling in spellings)]
    stored["notes"] = [without_quotations(note, public) for note in stored["notes"]]

    # A mined phrase and the subgroup conditions also appear in sentences throughout the card.
    replacements = {}
    if (redacted := without_mined_phrases(concept)) != concept:
        replacements = {repr(concept): repr(redacted), concept: redacted}
    if subgroup := stored["found_group"]:
        subgroup["words"] = []
        replacements |= {
            trait["condition"]: _redact_condition(trait["condition"], columns) for trait in subgroup["traits"]
        }

    def redact(text: str) -> str:
        for old in sorted(replacements, key=len, reverse=True):
            text = text.replace(old, replacements[old])
        return text

    copy = type(card).model_validate(map_strings(stored, redact) | {"most_affected": []})
    return copy.model_copy(update={name: getattr(card, name) for name in ("subspace_file", "date")})


def _redact_condition(condition: str, public_columns: set[str]) -> str:
    """Hide the value in a condition on an input column, retaining the column and the direction."""
    if not (parts := _CONDITION.match(condition)):
        return condition if condition.endswith(HIDDEN) else HIDDEN
    column, relation = parts.groups()
    if column in public_columns or relation == "missing":
        return condition
    return f"{column} is {relation if relation.startswith('at') else ''}{HIDDEN}"


def screen_without_examples(screen: Result) -> Result:
    """Redact a screen. Mined phrases are replaced by numbers, in ranking order."""
    fields: dict[str, Any] = dict(screen)
    mined = [entry.name for entry in fields["suspects"]] + list(fields["not_tried"])
    mined = [name for name in mined if without_mined_phrases(name) != name]
    names = {name: f"mined {name.split()[1]} {number}" for number, name in enumerate(mined, start=1)}
    public = [entry.name for entry in fields["suspects"] if entry.name not in names]

    suspects = []
    for suspect in fields["suspects"]:
        # A binary column's values are stored on its suspect, but only the examples need them.
        values = suspect.values if suspect.source == "own" else ("one version", "the other")
        redacted = {
            "name": names.get(suspect.name, suspect.name),
            "values": values,
            "reason": without_quotations(suspect.reason, values),
            **{
                name: [HIDDEN] * len(getattr(suspect, name))
                for name in ("used_values", "cleared_values", "open_values")
            },
            "alike": [names.get(name, name) for name in suspect.alike],
        }
        suspects.append(
            type(suspect)(**suspect.model_dump() | redacted | {"examples": [], "value_effects": [], "outcomes": None})
        )
    not_tried = {names.get(name, name): without_quotations(reason) for name, reason in fields["not_tried"].items()}
    notes = [without_quotations(note, public) for note in fields["notes"]]
    step = "Screen without --no-examples to get the pairs and the mined phrases."
    return screen.model_copy(update={"suspects": suspects, "not_tried": not_tried, "notes": notes, "next_step": step})
