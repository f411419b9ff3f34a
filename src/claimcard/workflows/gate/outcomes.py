"""The outcomes of gated audits, and their reports for the terminal, the web page and CI servers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from claimcard.core.saved_files import PAGE
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.card.first_page import first_page
from claimcard.evidence.verdict.counts import format_upper_bound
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
from claimcard.workflows.monitor.description import headline, warnings
from claimcard.workflows.monitor.result import PAGE as MONITOR_PAGE, Monitor

Status = Literal["passed", "failed", "error", "no gate"]
TITLE_PREFIX = "claimcard: "
STATUS_LABELS = {"error": "ERROR", "failed": "FAILED", "no gate": "no gate", "passed": "passed"}  # Most severe first.
CASE_STATUSES: dict[str, CaseStatus] = {"error": "error", "failed": "failure", "no gate": "skipped", "passed": "passed"}
MAX_DETAILED_AUDITS = 20  # GitHub truncates comments at 65,536 characters.


@dataclass(frozen=True)
class Outcome:
    """The outcome of one audit in a run.

    Attributes:
        expected: A description of the verdicts that pass.
        card: None if the audit has no result, which is an error and never a pass.
        watch: A monitor, which takes the place of the card.
        reason: Why the audit did not pass.
        report: The path of the audit's HTML report.
    """

    name: str
    status: Status
    expected: str = ""
    card: ClaimCard | None = None
    reason: str = ""
    report: str = ""
    watch: Monitor | None = None


def completed_outcome(name: str, card: ClaimCard, expected: str, failure: str | None, report: str) -> Outcome:
    """Return the outcome of a completed audit. Without an expected verdict, it neither passes nor fails."""
    if failure:
        return Outcome(name, "failed", expected, card, failure, report)
    if not expected:
        return Outcome(name, "no gate", expected, card, "No failing verdict was specified (--fail-if).", report)
    return Outcome(name, "passed", expected, card, report=report)


def run_summary(outcomes: Sequence[Outcome]) -> Document:
    """Summarise a run: a row per audit, then the findings of those that did not pass. No examples are included."""
    ordered = sorted(outcomes, key=lambda outcome: list(STATUS_LABELS).index(outcome.status))
    # When a suite aborts, all of its audits have the same reason, so remove duplicates.
    errors = dict.fromkeys(_last_line(outcome.reason) for outcome in ordered if outcome.status == "error")
    needs_attention = [outcome for outcome in ordered if outcome.status in ("failed", "no gate")]
    blocks: list[Block] = [outcome_table(ordered), *errors]
    for outcome in needs_attention[:MAX_DETAILED_AUDITS]:
        title = f"{STATUS_LABELS[outcome.status]}: {outcome.name}"
        blocks.append(Section(title, [*_findings(outcome), f"Report: {outcome.report}"]))
    if len(needs_attention) > MAX_DETAILED_AUDITS:
        blocks.append(f"For the other {len(needs_attention) - MAX_DETAILED_AUDITS}, see index.html.")
    return Document(TITLE_PREFIX + _title(outcomes), blocks, cases=list(map(_case, outcomes)))


def suite_index(outcomes: Sequence[Outcome], folders: Sequence[str]) -> Document:
    """Build the index page, which links to the report in each audit's folder."""
    sections = []
    for outcome, folder in zip(outcomes, folders, strict=True):
        model = Paragraph(f"Model: {outcome.card.boundary.model}", "note") if outcome.card else None
        title = f"{outcome.name}: {STATUS_LABELS[outcome.status]}"
        sections.append(
            Section(title, [*_findings(outcome), model], link=f"{folder}/{MONITOR_PAGE if outcome.watch else PAGE}")
        )
    passed = sum(outcome.status == "passed" for outcome in outcomes)
    title = f"{passed} of {len(outcomes)} audits gave their expected verdict"
    if any(outcome.watch for outcome in outcomes):
        title = f"{passed} of {len(outcomes)} audits and monitors passed"
    return Document(title, [outcome_table(outcomes), *sections])


def outcome_table(outcomes: Sequence[Outcome]) -> Table:
    rows = []
    for outcome in outcomes:
        card = outcome.card
        rate = MISSING
        if card and (decisions := card.decisions) and decisions.at_stake:
            rate = (
                f"{decisions.share:.1%} of {decisions.at_stake:,} ({decisions.low:.1%} to "
                f"{format_upper_bound(decisions.high)})"
            )
        verdict = card.verdict.value if card else MISSING
        if watch := outcome.watch:
            verdict = f"held-out recall {watch.recall.value:.1%}"
        rows.append([STATUS_LABELS[outcome.status], outcome.name, outcome.expected or MISSING, verdict, rate])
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
    if outcome.watch:
        return [outcome.reason, headline(outcome.watch), *warnings(outcome.watch)]
    assert outcome.card is not None
    page = first_page(outcome.card)
    summary = " ".join(map(with_short_names, [page.headline, *page.answer, *page.warnings]))
    return [outcome.reason, summary, f"What to do: {' '.join(page.to_do)}"]


def _case(outcome: Outcome) -> Case:
    lines = [outcome.reason]
    if card := outcome.card:
        lines += [f"Verdict: {card.verdict.value}", card.summary, card.next_step, f"Report: {outcome.report}"]
    if outcome.watch:
        lines = [*_findings(outcome), f"Report: {outcome.report}"]
    return Case(outcome.name, CASE_STATUSES[outcome.status], _last_line(outcome.reason), "\n".join(filter(None, lines)))


def _last_line(reason: str) -> str:
    """Return the last line of a reason. For a traceback, this is the line that names the error."""
    return reason.rpartition("\n")[2]
