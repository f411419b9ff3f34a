"""Decide whether a card's verdict should fail a pipeline."""

from collections.abc import Iterable

from claimcard.core.errors import InputError, listing
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.measurements import OBSERVED, USE, Verdict

SITE_VERDICTS = (Verdict.BYPASSED, Verdict.CONTROLLABLE, Verdict.OFF_MANIFOLD)
INCONCLUSIVE_VERDICTS = (Verdict.INCONCLUSIVE, *OBSERVED)  # These show neither use nor its absence.


def parse_verdicts(names: Iterable[str]) -> set[Verdict]:
    """Parse verdict names, which may be comma-separated. `used` includes `conditional` and `redundant`."""
    verdicts: set[Verdict] = set()
    for joined in names:
        for part in joined.split(","):
            name = part.strip().lower().replace("-", "_")
            if name not in list(Verdict):
                raise InputError(f"Unknown verdict {name!r}. Use one of {listing((v.value for v in Verdict), 12)}.")
            verdicts.add(Verdict(name))
    if Verdict.USED in verdicts:
        verdicts.update(USE)
    return verdicts


def _with_association(forbidden: set[Verdict]) -> set[Verdict]:
    """Extend forbidden verdicts to audits without pairs.

    Forbidding either use or `associated` forbids both, and forbidding `inconclusive` forbids `not_associated`.
    """
    failing = set(forbidden)
    if forbidden.intersection(USE) or Verdict.ASSOCIATED in forbidden:
        failing.add(Verdict.ASSOCIATED)
    if Verdict.ASSOCIATED in forbidden:
        failing.update(USE)
    return failing | {Verdict.NOT_ASSOCIATED} if Verdict.INCONCLUSIVE in forbidden else failing


def describe_passing(forbidden: set[Verdict], allow_inconclusive: bool) -> str:
    """Describe the verdicts that `gate_failure` accepts. The result is empty if there is no gate."""
    if not forbidden:
        return ""
    failing = forbidden if allow_inconclusive else forbidden | {Verdict.INCONCLUSIVE}
    if Verdict.USED in failing:
        failing = failing - set(USE) | {Verdict.USED}
    return "not " + " or ".join(verdict.value for verdict in Verdict if verdict in failing)


def gate_failure(card: ClaimCard, forbidden: set[Verdict], allow_inconclusive: bool = False) -> str | None:
    """Return the reason that the card fails, or None if it passes. If nothing is forbidden, every card passes."""
    if card.verdict in _with_association(forbidden):
        return f"the verdict is {card.verdict.value}"
    if not card.sites and (untested := sorted(forbidden.intersection(SITE_VERDICTS))):
        return f"nothing was probed, so no site was tested for being {untested[0].value}"
    for site in card.sites:
        if site.verdict in forbidden and site.verdict in SITE_VERDICTS:
            return f"{site.name} is {site.verdict.value}"
    if forbidden and card.verdict in INCONCLUSIVE_VERDICTS and not allow_inconclusive:
        return f"the verdict is {card.verdict.value}, which passes only with --allow-inconclusive"
    return None


def expectation_failure(card: ClaimCard, expected: Iterable[str]) -> str | None:
    """Return the reason that the card lacks the expected verdict, or None if it has it.

    A site's verdict counts only if every expected verdict is a site verdict.
    """
    wanted = parse_verdicts(expected)
    if card.verdict in wanted:
        return None
    if (
        wanted <= set(SITE_VERDICTS)
        and card.verdict not in INCONCLUSIVE_VERDICTS
        and any(site.verdict in wanted for site in card.sites)
    ):
        return None
    return f"Expected {' or '.join(sorted(wanted))}, but the verdict is {card.verdict.value}."


def assert_verdict(card: ClaimCard, expected: str, *others: str) -> None:
    """Fail a test, with the whole card as the message, unless the verdict is one of these.

    Args:
        card: The result of an audit.
        expected: A verdict's name. `used` includes `conditional` and `redundant`. `inconclusive`, `associated` and
            `not_associated` pass only if they are named. If every name describes a site, such as `bypassed`, any of
            the card's sites can match.
        others: Further verdicts that pass.

    Raises:
        AssertionError: If the verdict is none of these.
        InputError: If a name is not a verdict.

    Examples:
        >>> cc.assert_verdict(cc.audit(model, examples), "used")
    """
    __tracebackhide__ = True
    if reason := expectation_failure(card, (expected, *others)):
        raise AssertionError(f"{reason}\n\n{card}")
