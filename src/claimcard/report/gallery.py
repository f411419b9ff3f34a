"""Which figures a card has, each with what it shows and what it cannot."""

from collections.abc import Iterator

from claimcard.card.card import ClaimCard
from claimcard.card.findings import Profile
from claimcard.core.result import Panel
from claimcard.report import figures, profile_figures
from claimcard.report.value_figures import value_panels

CAPTIONS = {
    "sites": "A probe shows that the concept can be read at a site, and the effect shows whether the model reads it "
    "there. Lines are 95% intervals. Neither says anything of sites that were not audited.",
    "map": "Each cell is the effect of patching one region at one site, so dark cells are where the concept's effect "
    "travels. It rests on a few pairs, has no intervals, and cannot show regions that act only together.",
    "projection": "Held-out examples at the candidate's site, with an arrow from each to its partner if it has "
    "one. Parallel arrows mean one shared direction. A picture shows where to look, and cannot show use.",
    "controls": "A good candidate lies at 100% with a small miss, far from its controls. That does not "
    "make it the only such subspace. A control that is nearer still loses if it carries other differences too.",
    "dose": "A mechanism responds in step with the dose. Outside the shaded range the edits are larger than real "
    "changes, and show nothing about real inputs.",
    "specificity": "Grey bars are what the edit moves beyond a real change of the concept. Side effects that were not "
    "listed are not excluded.",
    "rescue": "If restoring the candidate later brings the output back, the effect travels through it. This cannot "
    "show which parts in between carry it.",
    "reachability": "Curves that overlap mean that edited states lie as near real ones as real ones do. Nearness does "
    "not prove that some input would produce them.",
    "groups": "The effect of changing the concept in the input, with 95% intervals, in each group. It cannot show "
    "differences between groups that were not named.",
}


def panels(card: ClaimCard) -> Iterator[Panel]:
    yield from value_panels(card)
    if card.sites:
        yield Panel("sites", figures.sites_figure(card), CAPTIONS["sites"])
    if card.position_map:
        yield Panel("map", figures.map_figure(card.position_map), CAPTIONS["map"])
    if card.profile:
        yield from profile_panels(card.profile)
    if any(group.mean is not None for group in card.breakdown):
        yield Panel("groups", figures.groups_figure(card), CAPTIONS["groups"])


def profile_panels(profile: Profile) -> Iterator[Panel]:
    if "along" in profile["projection"].figures:
        yield Panel("projection", profile_figures.projection(profile["projection"]), CAPTIONS["projection"])
    for name in ("controls", "dose", "specificity", "rescue", "reachability"):
        if profile[name].status != "not run":
            yield Panel(name, getattr(profile_figures, name)(profile[name]), CAPTIONS[name])
