"""A run's outcomes as Markdown, short enough for a pull request or a CI job's summary."""

from collections import Counter
from collections.abc import Iterator, Sequence

from claimcard.gate.outcomes import Outcome
from claimcard.report import markdown
from claimcard.report.signing.first_page import first_page
from claimcard.report.tables import Table
from claimcard.verdict.counts import at_most

OPENING = "## claimcard: "
RESULTS = {"error": "ERROR", "failed": "FAILED", "no gate": "no gate", "passed": "passed"}  # The worst come first.
MOST_IN_DETAIL = 20  # GitHub cuts a comment off at 65,536 characters.


def summary_markdown(outcomes: Sequence[Outcome]) -> str:
    """A row for each audit, and then what those that did not pass found. It shows no example."""
    ordered = sorted(outcomes, key=lambda outcome: list(RESULTS).index(outcome.status))
    header = ["Result", "Audit", "Expected", "Verdict", "Decisions that depend on it (95% interval)"]
    parts = [f"{OPENING}{_title(outcomes)}\n", markdown.table(Table(header, list(map(_row, ordered))))]

    # When a suite stops, all of its audits give the one reason.
    for reason in dict.fromkeys(outcome.reason for outcome in ordered if outcome.status == "error"):
        parts.append(markdown.paragraph(reason.rpartition("\n")[2]))
    to_read = [outcome for outcome in ordered if outcome.status in ("failed", "no gate")]
    for outcome in to_read[:MOST_IN_DETAIL]:
        parts += _details(outcome)
    if len(to_read) > MOST_IN_DETAIL:
        parts.append(f"For the other {len(to_read) - MOST_IN_DETAIL}, see index.html.\n")
    return "\n".join(parts)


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


def _row(outcome: Outcome) -> list[str]:
    card = outcome.card
    verdict = card.verdict.value if card else "–"
    share = "–"
    if card and (found := card.decisions) and found.at_stake:
        share = f"{found.share:.1%} of {found.at_stake:,} ({found.low:.1%} to {at_most(found.high)})"
    return [RESULTS[outcome.status], outcome.name, outcome.expected or "–", verdict, share]


def _details(outcome: Outcome) -> Iterator[str]:
    assert outcome.card is not None
    page = first_page(outcome.card)
    yield f"### {RESULTS[outcome.status]}: {markdown.escape(outcome.name)}\n"
    yield markdown.escape(" ".join([outcome.reason, page.headline, *page.answer])) + "\n"
    yield f"**What to do.** {markdown.escape(' '.join(page.to_do))}\n"
    yield f"Report: {markdown.escape(outcome.report)}\n"
