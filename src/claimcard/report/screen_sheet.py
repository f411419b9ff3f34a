"""What is said of a screen."""

from collections import defaultdict

from claimcard.card.evidence import RULE, Verdict
from claimcard.card.screens import Screen, Suspect
from claimcard.core.errors import listing
from claimcard.report.sheet import Exhibit, Sheet
from claimcard.report.tables import Table

LIMIT = (
    "A finding shows that the model relies on something, and not that it is wrong to: judge each by its examples. The "
    "chance that any finding here is false is at most 5%. What was not tried may still matter."
)


def screen(found: Screen) -> Sheet:
    findings = found.findings
    still_open = [suspect for suspect in found.suspects if suspect.verdict is Verdict.INCONCLUSIVE]
    cleared = [suspect for suspect in found.suspects if suspect.verdict is Verdict.UNUSED]
    lead = "The model was not shown to rely on anything that was tried."
    if findings:
        lead = f"The model relies on {len(findings)} of the things tried, and most on {findings[0].name}."
    lead += (
        f" Of {len(found.suspects)} suspects, it is cleared of {len(cleared)}, with {len(still_open)} open. That took "
        f"{found.passes:.1f} passes over the rows."
    )
    tables = []
    for title, suspects in (
        ("Relies on", findings),
        ("Open: neither shown nor cleared", still_open),
        ("Cleared", cleared),
    ):
        if suspects:
            tables.append((title, _table(found, suspects)))
    by_reason = defaultdict(list)
    for name, reason in found.not_tried.items():
        by_reason[reason].append(name)
    notes = [f"Not tried: {listing(names, 12)}. The reason: {reason}." for reason, names in by_reason.items()]
    notes[:0] = [_about_values(suspect) for suspect in still_open if suspect.cleared_values or suspect.open_values]
    if found.rule != RULE:
        notes.insert(
            0, f"These verdicts were given under an earlier rule ({found.rule!r}). Screen again to confirm them."
        )
    return Sheet(
        title=f"What {found.model} relies on",
        lead=lead,
        limit=LIMIT,
        tables=tables,
        notes=[_columns(found), *notes, *found.notes],
        exhibits=[_exhibit(rank, suspect) for rank, suspect in enumerate(findings, start=1)],
        next_step=found.next_step if findings else "",
    )


def _about_values(suspect: Suspect) -> str:
    cleared, total = len(suspect.cleared_values), len(suspect.cleared_values) + len(suspect.open_values)
    rest = f" Not cleared: {listing(suspect.open_values, 5)}." if cleared and suspect.open_values else ""
    return (
        f"Of the {total} values of {suspect.name} that were tried, {cleared or 'none'} had enough cases to clear.{rest}"
    )


def _table(found: Screen, suspects: list[Suspect]) -> Table:
    rows = []
    for suspect in suspects:
        effect = f"{suspect.share:.0%} ({100 * suspect.low:.0f} to {100 * suspect.high:.0f})"
        # Values are named where they stand out from the rest.
        are_few = 0 < len(suspect.used_values) <= max(len(suspect.cleared_values), 2)
        name = f"{suspect.name} ({listing(suspect.used_values, 2)})" if are_few else suspect.name
        rows.append([name, effect, f"{suspect.occurs:.0%}", f"{suspect.tested:,}"])
    return Table(["Suspect", "Decisions" if found.decides else "Output", "In your rows", "Pairs"], rows)


def _columns(found: Screen) -> str:
    effect = "“Output” is how far the output moves, as a share of its spread."
    if found.decides:
        effect = (
            "“Decisions” is the share that depends on the suspect, of the cases that get a decision either way. "
            "A suspect can also be used if it moves the scores far."
        )
    return f"{effect} Brackets hold 95% intervals. “In your rows” is the share that has the suspect, or varies in it."


def _exhibit(rank: int, suspect: Suspect) -> Exhibit:
    text = f"{suspect.change} That changed {suspect.flips:,} decisions in {suspect.tested:,} pairs."
    if suspect.used_values:
        text += f" Tested one by one, these values show use: {listing(suspect.used_values, 5)}."
    against = suspect.against_labels
    if against and not against.as_given:
        text += (
            f" Of {against.rows:,} rows that the model gets wrong, {against.changed:.0%} come right once it is changed."
        )
    elif against:
        verb = (
            "hurts"
            if against.changed > against.as_given
            else "helps"
            if against.changed < against.as_given
            else "is idle"
        )
        text += (
            f" It {verb} on the {against.rows:,} rows where it points away from the label: the model gets "
            f"{against.as_given:.0%} of them right, and {against.changed:.0%} once it is changed."
        )
    if suspect.alike:
        text += f" Inside, the model treats it like {', '.join(suspect.alike)}."
    return Exhibit(f"{rank}. {suspect.name}", text, suspect.values, suspect.examples)
