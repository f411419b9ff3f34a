"""Comparing candidates at one site: fit on some groups, choose on others, and report on the held-out half."""

from dataclasses import replace
from typing import NamedTuple

from claimcard.auditing.findings import Comparison, Entry
from claimcard.auditing.profiling import run_test
from claimcard.auditing.trial import Trial
from claimcard.causal.shares import CARRIES, NO_EFFECT, miss, share, size
from claimcard.causal.split import Split
from claimcard.core.stored import StoredSubspace
from claimcard.core.subspace import Subspace


class Runner(NamedTuple):
    """A source's candidate on the held-out half, and how it did on the rows that choose."""

    name: str
    trial: Trial
    qualifies: bool
    miss: float

    @property
    def order(self) -> tuple[bool, int, float]:
        return not self.qualifies, self.trial.candidate.rank * self.qualifies, self.miss


def contest(lead: Trial) -> tuple[Comparison, Trial]:
    """The comparison, and the trial of the candidate that was chosen."""
    inner = Trial(lead.study, lead.split.inner(lead.study), lead.site, lead.plan)
    runners, supplied = [], 0
    for source in lead.plan.rivals:
        supplied += isinstance(source, Subspace)
        runners.append(_runner(lead, inner, source, source if isinstance(source, str) else f"supplied {supplied}"))
    chosen, entries = min(runners, key=lambda runner: runner.order), list(map(_entry, runners))
    entry = entries[runners.index(chosen)]
    confirmed = chosen.qualifies and entry.carries and entry.controls.status == "passed"
    unit = f"{entry.source}, rank {entry.rank}" + (f" ({entry.units})" if entry.units else "")
    if confirmed:
        summary = f"The smallest unit that carries the effect and beats its controls is {unit}."
    elif size(lead.whole) <= NO_EFFECT:
        summary = "The site has no effect for any unit to carry."
    elif chosen.qualifies:
        summary = f"No unit is named: {unit}, was chosen, and did not hold on the held-out half."
    else:
        summary = f"No candidate both carries the effect and beats its controls. The nearest is {unit}."
    stored = StoredSubspace.of(chosen.trial.candidate, entry.source, lead.study.session.fingerprint, lead.site)
    smallest = entry.source if confirmed else None
    return Comparison(
        site=str(lead.site), entries=entries, smallest=smallest, summary=summary, stored=stored
    ), chosen.trial


def _runner(lead: Trial, inner: Trial, source: str | Subspace, name: str) -> Runner:
    """The source's smallest offer that carries the effect on the choosing rows, or else its nearest."""
    study, site = lead.study, lead.site
    offers = inner.offers(source) or [inner.nothing]
    misses = [miss(change, inner.whole[inner.few]) for change in inner.patched([offer.subspace for offer in offers])]
    best = next((index for index, found in enumerate(misses) if found <= CARRIES), misses.index(min(misses)))
    plan = replace(lead.plan, rank=offers[best].subspace.rank)
    plan = replace(plan, method=source, given={}) if isinstance(source, str) else replace(plan, given={site: source})
    choosing = Trial(study, inner.split, site, plan, offers[best])
    choosing.whole = inner.whole
    qualifies = misses[best] <= CARRIES and run_test("controls", choosing).status == "passed"
    reporting = Trial(study, Split(inner.split.fit, lead.split.held_out, lead.split.test), site, plan, offers[best])
    reporting.site_shows_use = lead.site_shows_use
    return Runner(name, reporting, qualifies, misses[best])


def _entry(runner: Runner) -> Entry:
    trial = runner.trial
    return Entry(
        source=runner.name,
        rank=trial.candidate.rank,
        units=trial.offer.units,
        choosing_miss=runner.miss,
        share=share(trial.carried, trial.whole),
        miss=miss(trial.carried, trial.whole),
        carries=miss(trial.carried, trial.whole) <= CARRIES,
        controls=run_test("controls", trial),
    )
