"""The report of a screen."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from claimcard.auditing.example_excerpts import excerpt, marked
from claimcard.card.evidence import RULE, Verdict
from claimcard.card.screens import Screen, ShownPair, Suspect
from claimcard.core.errors import listing
from claimcard.report.document import (
    Bullets,
    Document,
    Example,
    FirstPage,
    Section,
    Table,
    Version,
)
from claimcard.report.formatting import clipped, plural
from claimcard.verdict.counts import FLIP_RATE

MOST_ON_FIRST_PAGE = 8
NAME_WIDTH = 44
TITLES = {Verdict.USED: "Relies on", Verdict.INCONCLUSIVE: "Inconclusive", Verdict.UNUSED: "Cleared"}
LIMIT = (
    "A finding shows that the model relies on a feature, and not that it is wrong to: judge each by its examples. The "
    "probability that any finding here is false is at most 5%."
)


def _screen_document(found: Screen) -> Document:
    by_verdict = {verdict: [each for each in found.suspects if each.verdict is verdict] for verdict in TITLES}
    by_reason = defaultdict(list)
    for name, reason in found.not_tried.items():
        by_reason[reason].append(name)
    pooled = [each for each in by_verdict[Verdict.INCONCLUSIVE] if each.cleared_values or each.open_values]
    remarks = [
        *map(_about_values, pooled),
        *(f"Not tried: {listing(names, 12)}. The reason: {reason}." for reason, names in by_reason.items()),
        *found.notes,
    ]
    tables = [_table(found, suspects, TITLES[verdict]) for verdict, suspects in by_verdict.items()]
    blocks = [
        Section("The evidence", [*tables, Bullets(remarks)]),
        *(_finding(rank, suspect) for rank, suspect in enumerate(found.findings, start=1)),
    ]
    return Document(f"What {found.model} relies on", blocks, _first_page(found, by_verdict, len(remarks)))


def shown_pair(pair: ShownPair, captions: Sequence[str], is_short: bool = False) -> list[Version]:
    """Both versions, each with its caption and the model's output."""
    texts = marked(pair.texts)
    versions = []
    for index, outcome in enumerate(pair.outcomes):
        caption = f"{clipped(captions[index]) if is_short else captions[index]}: {outcome}"
        if pair.images:
            versions.append(Version(image=pair.images[index], caption=caption))
        else:
            versions.append(Version(excerpt(texts[index]) if is_short else texts[index], caption=caption))
    return versions


def _first_page(found: Screen, by_verdict: Mapping[Verdict, list[Suspect]], remarks: int) -> FirstPage:
    findings, inconclusive, cleared = by_verdict.values()
    headline = "The model was not shown to rely on any feature that was tested."
    if findings:
        first = clipped(findings[0].name, 70)
        headline = f"The model relies on {len(findings)} of the features tested, most of all on {first}."
    effect = "Output change: how far the output moves, in its standard deviations."
    if found.decides:
        effect = f"{FLIP_RATE} A large change in the scores also counts as use."
    first_step, _, commands = found.next_step.partition("\n")
    shown = findings or inconclusive
    caption = "Relies on" if findings else "Inconclusive"
    caption += f" (the first {MOST_ON_FIRST_PAGE} of {len(shown)})" if len(shown) > MOST_ON_FIRST_PAGE else ""
    table = _table(found, shown[:MOST_ON_FIRST_PAGE], caption, NAME_WIDTH)
    examples = [
        Example(f"Feature: {clipped(each.name, 70)}", shown_pair(pair, each.values, is_short=True))
        for each in findings[:2]
        for pair in each.examples[:1]
    ]
    skipped = [f"{plural(len(found.not_tried), 'feature')} listed in the evidence."] if found.not_tried else []
    earlier = f"These verdicts were given under an earlier rule ({found.rule!r}). Screen again to confirm them."
    return FirstPage(
        label="Reliance found" if findings else "No reliance found",
        tone="bad" if findings else "neutral",
        headline=headline,
        answer=[
            f"Features tested: {len(found.suspects)}. Used: {len(findings)}. Cleared: {len(cleared)}. "
            f"Inconclusive: {len(inconclusive)}.",
            LIMIT if findings else "This is not a pass for any feature that is inconclusive or was not tested.",
        ],
        definitions=[effect, "In your rows: the share of rows that has the feature, or varies in it."],
        warnings=[earlier] if found.rule != RULE else [],
        question=["Which features does the model rely on? Each was changed in your rows, with everything else fixed."],
        findings_title="Findings",
        findings=[],
        tables=[table] if shown else [],
        examples=examples,
        to_do=[first_step if findings else "Audit any attribute that matters for a release on its own pairs."],
        commands=commands if findings else "",
        not_tested=[
            *skipped,
            "Features that the screen did not propose, which may still matter.",
            "Cases unlike these, and what is fair or lawful.",
        ],
        facts={
            "Model": f"{clipped(found.model, 70)}.",
            "Data": f"{plural(found.rows, 'row')}. The screen took {found.passes:.1f} passes over the rows.",
        },
        notes=remarks,
    )


def _about_values(suspect: Suspect) -> str:
    cleared, total = len(suspect.cleared_values), len(suspect.cleared_values) + len(suspect.open_values)
    rest = f" Not cleared: {listing(suspect.open_values, 5)}." if cleared and suspect.open_values else ""
    return (
        f"Of the {total} values of {suspect.name} that were tried, {cleared or 'none'} had enough cases to clear.{rest}"
    )


def _table(found: Screen, suspects: list[Suspect], caption: str, name_width: int | None = None) -> Table:
    rows = []
    for suspect in suspects:
        effect = f"{suspect.share:.0%} ({100 * suspect.low:.0f} to {100 * suspect.high:.0f})"
        # Values are named where they stand out from the rest.
        are_few = 0 < len(suspect.used_values) <= max(len(suspect.cleared_values), 2)
        name = f"{suspect.name} ({listing(suspect.used_values, 2)})" if are_few else suspect.name
        name = clipped(name, name_width) if name_width else name
        rows.append([name, effect, f"{suspect.occurs:.0%}", f"{suspect.tested:,}"])
    header = ["Feature", f"{'Flip rate' if found.decides else 'Output change'} (95% interval)", "In your rows", "Pairs"]
    return Table(header, rows, caption=caption, bars=[suspect.share for suspect in suspects])


def _finding(rank: int, suspect: Suspect) -> Section:
    lines = [suspect.change, f"That changed {suspect.flips:,} decisions in {suspect.tested:,} pairs."]
    if suspect.used_values:
        lines.append(f"Tested one by one, these values show use: {listing(suspect.used_values, 5)}.")
    against = suspect.against_labels
    if against and not against.as_given:
        lines.append(f"Of {against.rows:,} misclassified rows, {against.changed:.0%} are correct after the change.")
    elif against:
        lines.append(
            f"On the {against.rows:,} rows where the feature points away from the label, the accuracy is "
            f"{against.as_given:.0%} as given, and {against.changed:.0%} after the change."
        )
    if suspect.alike:
        lines.append(f"It moves the activations in the same direction as {', '.join(suspect.alike)}.")
    examples = [Example("", shown_pair(pair, suspect.values)) for pair in suspect.examples]
    return Section(f"{rank}. {suspect.name}", [" ".join(lines), *examples])
