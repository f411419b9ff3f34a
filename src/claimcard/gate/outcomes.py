"""How an audit ended, as a pipeline sees it."""

from dataclasses import dataclass
from typing import Literal

from claimcard.card.card import ClaimCard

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
