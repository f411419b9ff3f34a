"""What changed between two cards."""

import math

from claimcard.card.card import ClaimCard
from claimcard.core.record import Record
from claimcard.measure.records import Effect

Interval = tuple[float, float, float]


class Change(Record):
    """A figure before and after, with the 95% interval of the difference.

    The interval treats the two audits as independent, so it is too wide where they share examples.
    """

    figure: str
    before: float
    after: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return not self.low <= 0 <= self.high


class Difference(Record):
    """`findings` has each verdict, rung or action that differs, and `warnings` each way in which the boundaries do."""

    findings: dict[str, tuple[str, str]]
    changes: list[Change]
    warnings: list[str]


def diff(before: ClaimCard, after: ClaimCard) -> Difference:
    """Compare two cards, such as those of a model before and after retraining."""
    old, new = _findings(before), _findings(after)
    findings = {name: (old[name], new[name]) for name in old if name in new and old[name] != new[name]}
    changes = _effects("input", before.input_effect, after.input_effect)
    if before.decisions and after.decisions:
        shares = ((found.share, found.low, found.high) for found in (before.decisions, after.decisions))
        changes.insert(0, _change("input: share of decisions at stake", *shares))
    later = {site.name: site for site in after.sites}
    for site in before.sites:
        if twin := later.get(site.name):
            changes.append(
                _change(f"{site.name}: AUC", *((s.probe.auc, s.probe.low, s.probe.high) for s in (site, twin)))
            )
            changes += _effects(site.name, site.effect, twin.effect)
    first, second = _boundary(before), _boundary(after)
    warnings = [
        f"The {name} changed, from {first[name]} to {second[name]}." for name in first if first[name] != second[name]
    ]
    return Difference(findings=findings, changes=changes, warnings=warnings)


def _findings(card: ClaimCard) -> dict[str, str]:
    named = {"verdict": card.verdict.value, "action": card.action.name, "rung": card.rung or "none"}
    return named | {f"{site.name}: verdict": site.verdict.value for site in card.sites}


def _boundary(card: ClaimCard) -> dict[str, object]:
    boundary = card.boundary
    return {
        "model": f"{boundary.model} (weights {boundary.weights})",
        "number type": boundary.dtype,
        "data": f"{card.rows:,} rows ({boundary.data})",
        "concept": f"{card.concept} {card.concept_values}",
        "outputs": f"{len(card.outputs)} {card.output_kind} {card.outputs[:8]}",
        "sites": [site.name for site in card.sites],
        "kind of edit": boundary.edit,
        "margins": str(card.margins),
        "operating point": card.decisions and (card.decisions.threshold, card.decisions.top),
        "decision": card.decision,
        "seed": boundary.seed,
    }


def _effects(place: str, before: Effect, after: Effect) -> list[Change]:
    """The largest R on each card, and the signed effect of a contrast that both hold."""
    found = [_change(f"{place}: R, in σ", *((e.logit.r.value, e.logit.r.low, e.logit.r.high) for e in (before, after)))]
    for old in before.decisive:
        for new in after.decisive:
            if (old.first, old.second, old.output) == (new.first, new.second, new.output):
                name = f"{place}: effect" + (f" on {old.output}, {old.first} → {old.second}" if before.others else "")
                return [*found, _change(name, (old.mean, old.low, old.high), (new.mean, new.low, new.high))]
    return found


def _change(figure: str, before: Interval, after: Interval) -> Change:
    (old, old_low, old_high), (new, new_low, new_high) = before, after
    low = new - old - math.hypot(new - new_low, old_high - old)
    return Change(
        figure=figure, before=old, after=new, low=low, high=new - old + math.hypot(new_high - new, old - old_low)
    )
