"""How an audit ended, as a pipeline sees it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from claimcard.core.output_folder import PAGE
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.card.first_page import first_page
from claimcard.evidence.verdict.counts import at_most
from claimcard.report.document import (
    MISSING,
    Block,
    Case,
    CaseStatus,
    Document,
    Paragraph,
    Section,
    Table,
    with_short_names,
)

Status = Literal["passed", "failed", "error", "no gate"]


@dataclass(frozen=True)
class Outcome:
    """One audit of a run.

    Attributes:
        expected: The verdicts that pass, in words.
        card: None if the audit has no result, which is an error and never a pass.
        reason: Why it did not pass.
        report: Where its page was saved.
    """

    name: str
    status: Status
    expected: str = ""
    card: ClaimCard | None = None
    reason: str = ""
    report: str = ""


def judged(name: str, card: ClaimCard, expected: str, failure: str | None, report: str) -> Outcome:
    """An audit that finished. If nothing was expected of it, it has neither passed nor failed."""
    if failure:
        return Outcome(name, "failed", expected, card, failure, report)
    if not expected:
        return Outcome(name, "no gate", expected, card, "No verdict was set to fail (--fail-if).", report)
    return Outcome(name, "passed", expected, card, report=report)


# MERGED: The reports of a gated run, for a terminal, a page and a CI server, and of the difference between two cards.


TITLE_START = "claimcard: "
RESULTS = {"error": "ERROR", "failed": "FAILED", "no gate": "no gate", "passed": "passed"}  # The worst come first.
CASES: dict[str, CaseStatus] = {"error": "error", "failed": "failure", "no gate": "skipped", "passed": "passed"}
MOST_IN_DETAIL = 20  # GitHub cuts a comment off at 65,536 characters.


def run_summary(outcomes: Sequence[Outcome]) -> Document:
    """A row for each audit, and then the findings of those that did not pass. It shows no example."""
    ordered = sorted(outcomes, key=lambda outcome: list(RESULTS).index(outcome.status))
    # When a suite stops, all of its audits give the same reason.
    errors = dict.fromkeys(_last_line(outcome.reason) for outcome in ordered if outcome.status == "error")
    to_read = [outcome for outcome in ordered if outcome.status in ("failed", "no gate")]
    blocks: list[Block] = [outcome_table(ordered), *errors]
    for outcome in to_read[:MOST_IN_DETAIL]:
        title = f"{RESULTS[outcome.status]}: {outcome.name}"
        blocks.append(Section(title, [*_findings(outcome), f"Report: {outcome.report}"]))
    if len(to_read) > MOST_IN_DETAIL:
        blocks.append(f"For the other {len(to_read) - MOST_IN_DETAIL}, see index.html.")
    return Document(TITLE_START + _title(outcomes), blocks, cases=list(map(_case, outcomes)))


def suite_index(outcomes: Sequence[Outcome], folders: Sequence[str]) -> Document:
    """The page that links to each audit's report, in its folder."""
    sections = []
    for outcome, folder in zip(outcomes, folders, strict=True):
        model = Paragraph(f"Model: {outcome.card.boundary.model}", "note") if outcome.card else None
        title = f"{outcome.name}: {RESULTS[outcome.status]}"
        sections.append(Section(title, [*_findings(outcome), model], link=f"{folder}/{PAGE}"))
    passed = sum(outcome.status == "passed" for outcome in outcomes)
    title = f"{passed} of {len(outcomes)} audits gave their expected verdict"
    return Document(title, [outcome_table(outcomes), *sections])


def outcome_table(outcomes: Sequence[Outcome]) -> Table:
    rows = []
    for outcome in outcomes:
        card = outcome.card
        rate = MISSING
        if card and (found := card.decisions) and found.at_stake:
            rate = f"{found.share:.1%} of {found.at_stake:,} ({found.low:.1%} to {at_most(found.high)})"
        verdict = card.verdict.value if card else MISSING
        rows.append([RESULTS[outcome.status], outcome.name, outcome.expected or MISSING, verdict, rate])
    return Table(["Result", "Audit", "Expected", "Verdict", "Flip rate (95% interval)"], rows, left=4)


def _title(outcomes: Sequence[Outcome]) -> str:
    statuses = Counter(outcome.status for outcome in outcomes)
    if statuses["error"]:
        return "no result"
    if statuses["no gate"]:
        return "audited, with no gate set"
    noun = "audit" if len(outcomes) == 1 else "audits"
    if statuses["failed"]:
        return f"{statuses['failed']} of {len(outcomes)} {noun} failed"
    return f"{len(outcomes)} of {len(outcomes)} {noun} passed"


def _findings(outcome: Outcome) -> list[str]:
    assert outcome.card is not None
    page = first_page(outcome.card)
    found = " ".join(map(with_short_names, [page.headline, *page.answer, *page.warnings]))
    return [outcome.reason, found, f"What to do: {' '.join(page.to_do)}"]


def _case(outcome: Outcome) -> Case:
    lines = [outcome.reason]
    if card := outcome.card:
        lines += [f"Verdict: {card.verdict.value}", card.summary, card.next_step, f"Report: {outcome.report}"]
    return Case(outcome.name, CASES[outcome.status], _last_line(outcome.reason), "\n".join(filter(None, lines)))


def _last_line(reason: str) -> str:
    """That of a crash names the error."""
    return reason.rpartition("\n")[2]
