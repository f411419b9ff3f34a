"""Whether a card should fail a pipeline."""

from collections.abc import Iterable

from claimcard.core.errors import InputError, listing
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.measurements import OBSERVED, USE, Verdict

OF_SITES = (Verdict.BYPASSED, Verdict.CONTROLLABLE, Verdict.OFF_MANIFOLD)
UNSETTLED = (Verdict.INCONCLUSIVE, *OBSERVED)  # These show neither use nor its absence.


def verdicts_named(names: Iterable[str]) -> set[Verdict]:
    """The verdicts in names that may be joined by commas. `used` takes in `conditional` and `redundant`."""
    found: set[Verdict] = set()
    for joined in names:
        for part in joined.split(","):
            name = part.strip().lower().replace("-", "_")
            if name not in list(Verdict):
                raise InputError(f"Unknown verdict {name!r}. Use one of {listing((v.value for v in Verdict), 12)}.")
            found.add(Verdict(name))
    if Verdict.USED in found:
        found.update(USE)
    return found


def _with_association(forbidden: set[Verdict]) -> set[Verdict]:
    """`associated` fails wherever `used` does and the reverse, and `not_associated` wherever `inconclusive` does."""
    failing = set(forbidden)
    if forbidden.intersection(USE) or Verdict.ASSOCIATED in forbidden:
        failing.add(Verdict.ASSOCIATED)
    if Verdict.ASSOCIATED in forbidden:
        failing.update(USE)
    return failing | {Verdict.NOT_ASSOCIATED} if Verdict.INCONCLUSIVE in forbidden else failing


def passing(forbidden: set[Verdict], allow_inconclusive: bool) -> str:
    """What `gate_failure` lets pass, in words. It is empty where there is no gate."""
    if not forbidden:
        return ""
    failing = forbidden if allow_inconclusive else forbidden | {Verdict.INCONCLUSIVE}
    if Verdict.USED in failing:
        failing = failing - set(USE) | {Verdict.USED}
    return "not " + " or ".join(verdict.value for verdict in Verdict if verdict in failing)


def gate_failure(card: ClaimCard, forbidden: set[Verdict], allow_inconclusive: bool = False) -> str | None:
    """Why the card fails, or None if it passes. With nothing forbidden there is no gate."""
    if card.verdict in _with_association(forbidden):
        return f"the verdict is {card.verdict.value}"
    if not card.sites and (untested := sorted(forbidden.intersection(OF_SITES))):
        return f"nothing was probed, so no site was tested for being {untested[0].value}"
    for site in card.sites:
        if site.verdict in forbidden and site.verdict in OF_SITES:
            return f"{site.name} is {site.verdict.value}"
    if forbidden and card.verdict in UNSETTLED and not allow_inconclusive:
        return f"the verdict is {card.verdict.value}, which passes only with --allow-inconclusive"
    return None


def unexpected(card: ClaimCard, expected: Iterable[str]) -> str | None:
    """Why the card is not as expected, or None if it is. A site's verdict never meets an expectation of the model."""
    wanted = verdicts_named(expected)
    if card.verdict in wanted:
        return None
    if wanted <= set(OF_SITES) and card.verdict not in UNSETTLED and any(site.verdict in wanted for site in card.sites):
        return None
    return f"Expected {' or '.join(sorted(wanted))}, and the verdict is {card.verdict.value}."


def assert_verdict(card: ClaimCard, expected: str, *others: str) -> None:
    """Fail a test, with the whole card as the message, unless the verdict is one of these.

    Args:
        card: The result of an audit.
        expected: A verdict's name. `used` takes in `conditional` and `redundant`, and `inconclusive`, `associated` and
            `not_associated` pass only if they are named. If every name describes a site, such as `bypassed`, any of
            the card's sites can match.
        others: Further verdicts that pass.

    Raises:
        AssertionError: If the verdict is none of these.
        InputError: If a name is no verdict.

    Examples:
        >>> cc.assert_verdict(cc.audit(model, examples), "used")
    """
    __tracebackhide__ = True
    if reason := unexpected(card, (expected, *others)):
        raise AssertionError(f"{reason}\n\n{card}")
