"""Cards and screens for readers who may not see the data."""

import re
from typing import Any, TypeVar

from pydantic import BaseModel

from claimcard.core.privacy import HIDDEN, with_texts, without_mined_phrases, without_quotations
from claimcard.data.roles import JOINER

Result = TypeVar("Result", bound=BaseModel)  # The files of `ClaimCard` and `Screen` import this one.

_CONDITION = re.compile(r"""(.*?) is (missing$|at least |at most |['"])""", re.DOTALL)


def card_without_examples(card: Result) -> Result:
    """Concept values, labels, outputs and the values of `by` columns stay, since the findings are stated in them."""
    stored = card.model_dump(mode="json", exclude={"most_affected"})
    concept = stored["concept"]
    columns = {concept, *concept.split(JOINER), *(group["column"] for group in stored["breakdown"])}
    stored["merged"] = {name: spellings for name, spellings in stored["merged"].items() if name in columns}

    public = [*columns, *stored["concept_values"], *stored["outputs"], *(row["value"] for row in stored["breakdown"])]
    public += [proxy["column"] for proxy in stored["proxies"]]
    for merged in stored["merged"].values():
        public += [*merged, *(spelling for spellings in merged.values() for spelling in spellings)]
    stored["notes"] = [without_quotations(note, public) for note in stored["notes"]]

    # These are also repeated in sentences all over the card.
    changes = {}
    if (bare := without_mined_phrases(concept)) != concept:
        changes = {repr(concept): repr(bare), concept: bare}
    if found := stored["found_group"]:
        found["words"] = []
        changes |= {trait["condition"]: _without_its_value(trait["condition"], columns) for trait in found["traits"]}

    def changed(text: str) -> str:
        for old in sorted(changes, key=len, reverse=True):
            text = text.replace(old, changes[old])
        return text

    copy = type(card).model_validate(with_texts(stored, changed) | {"most_affected": []})
    return copy.model_copy(update={name: getattr(card, name) for name in ("subspace_file", "date")})


def _without_its_value(condition: str, public_columns: set[str]) -> str:
    """A condition on an input column keeps the column and the direction."""
    if not (parts := _CONDITION.match(condition)):
        return condition if condition.endswith(HIDDEN) else HIDDEN
    column, relation = parts.groups()
    if column in public_columns or relation == "missing":
        return condition
    return f"{column} is {relation if relation.startswith('at') else ''}{HIDDEN}"


def screen_without_examples(screen: Result) -> Result:
    """Mined phrases are numbered in the order of the ranking."""
    fields: dict[str, Any] = dict(screen)
    mined = [each.name for each in fields["suspects"]] + list(fields["not_tried"])
    mined = [name for name in mined if without_mined_phrases(name) != name]
    names = {name: f"mined {name.split()[1]} {number}" for number, name in enumerate(mined, start=1)}
    public = [each.name for each in fields["suspects"] if each.name not in names]

    suspects = []
    for suspect in fields["suspects"]:
        # A column with two values gives them to its suspect, and only the examples need them.
        values = suspect.values if suspect.source == "own" else ("one version", "the other")
        bare = {
            "name": names.get(suspect.name, suspect.name),
            "values": values,
            "reason": without_quotations(suspect.reason, values),
            **{
                name: [HIDDEN] * len(getattr(suspect, name))
                for name in ("used_values", "cleared_values", "open_values")
            },
            "alike": [names.get(name, name) for name in suspect.alike],
        }
        suspects.append(type(suspect)(**suspect.model_dump() | bare | {"examples": []}))
    not_tried = {names.get(name, name): without_quotations(reason) for name, reason in fields["not_tried"].items()}
    notes = [without_quotations(note, public) for note in fields["notes"]]
    step = "Screen without --no-examples to get the pairs and the mined phrases."
    return screen.model_copy(update={"suspects": suspects, "not_tried": not_tried, "notes": notes, "next_step": step})
