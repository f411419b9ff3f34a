"""At each site: can a probe read the concept, and does changing it there move the output?

Sites are patched on a sample of the pairs, which grows only where an interval has not yet decided.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site, needs_equal_sizes
from claimcard.core.stats import shuffle_within
from claimcard.evidence.probes import Decoding, probe
from claimcard.evidence.records import Effect, Movement
from claimcard.evidence.targets import Targets
from claimcard.evidence.unpaired import input_contrasts, swapped_logits
from claimcard.mechanism import interventions
from claimcard.mechanism.fits import mean_weights
from claimcard.mechanism.interventions import changes_under, concept_edit, logits_under
from claimcard.mechanism.states import ObservedStates
from claimcard.network.edits import Add, Patch
from claimcard.network.runner import Runner

# MERGED: Could an edit at this site move the output at all? Otherwise a null there shows nothing.
# MERGED: The last layer's state at a middle token can decode perfectly, and be unable to reach the output.


class Control(NamedTuple):
    """How far an edit at a site can move the output, and whether a stranger's state takes it to the stranger's own."""

    movement: Movement
    gives_donors_output: bool


def control_rows(observed: ObservedStates, count: int | None = None) -> Indices:
    count = count or observed.effort.control_rows[-1]
    return np.sort(observed.rng("control rows").permutation(observed.rows)[:count])


def positive_controls(runner: Runner, observed: ObservedStates, sites: list[Site], look: int) -> dict[Site, Control]:
    looks = observed.effort.control_rows
    rows = control_rows(observed, looks[look])
    changes = donor_changes = random_donor_changes(runner, observed, sites, rows)
    if not observed.is_paired and observed.targets.label.max():
        changes = label_shift_changes(runner, observed, sites, rows)
    controls = {}
    for site, change, donor_change in zip(sites, changes, donor_changes, strict=True):
        movement = observed.baseline.movement(rows, change, len(observed.sites) * len(looks))
        controls[site] = Control(movement, gives_donors_output(observed, site, rows, donor_change))
    return controls


def needs_more_rows(observed: ObservedStates, movement: Movement) -> bool:
    """Whether more rows are there to be run, and are likely to show that the margin is passed."""
    margin = observed.bounds.margins.in_sigmas(movement.sigma)[1]
    return bool(movement.floor <= margin < movement.value) and movement.rows != len(control_rows(observed))


def random_donors(observed: ObservedStates, site: Site, rows: Indices) -> Indices:
    """Another of the rows for each. A whole site takes its donor among inputs of the same size."""
    sizes = observed.model.inputs.shapes[rows] if needs_equal_sizes(site) else np.zeros_like(rows)
    return rows[shuffle_within(sizes, observed.rng("donors"))]


def random_donor_changes(runner: Runner, observed: ObservedStates, sites: list[Site], rows: Indices) -> Floats:
    """`[sites, rows, outputs]`: the change when a stranger's state is put at each site."""
    edits = [Patch(site, donors=random_donors(observed, site, rows)) for site in sites]
    with progress.stage("Running the positive control"):
        changes = changes_under(runner, observed, edits, rows)
    return np.array([0 * change if observed.is_rounding(change) else change for change in changes])


def label_shift_changes(runner: Runner, observed: ObservedStates, sites: list[Site], rows: Indices) -> Floats:
    """Without pairs: the change when each state is shifted to another label, as the concept is to another value."""
    label = observed.targets.label
    labels = label.max() + 1
    weights = mean_weights(np.eye(labels)[label], observed.concept)
    other_label = (label[rows] + observed.rng("labels").integers(1, labels, len(rows))) % labels
    edits = []
    for site in sites:
        means = weights @ observed.states(site)
        edits.append(Add(site, means[other_label] - means[label[rows]]))
    with progress.stage("Running the positive control"):
        return changes_under(runner, observed, edits, rows)


def gives_donors_output(observed: ObservedStates, site: Site, rows: Indices, change: Floats) -> bool:
    """Whether the strangers' states moved the output, and all the way to the strangers' own."""
    rows_that_moved = (abs(change) > 10 * observed.rounding).any(1).sum()
    donors_logits = observed.logits[random_donors(observed, site, rows)]
    return bool(rows_that_moved >= 3) and observed.is_rounding(observed.logits[rows] + change - donors_logits)


PROBED_ROWS = (512, 4096, 16384)
AUC_WITHIN = 0.02
LEAST_IN_CONTRAST = 24
LEAST_OF_THE_SWAP = 0.5


@dataclass(frozen=True, eq=False)
class MeasuredSite:
    """A site's probe, and what changing the concept at the whole site does.

    Attributes:
        after: `[swaps, outputs]`, the logits after each swap is made here. NaN for the swaps that were not made.
        all_paths: Whether every path to the output passes here, so that a patch equals swapping the input.
    """

    site: Site
    probe: Decoding
    after: Floats
    effect: Effect
    positive_control: Movement
    all_paths: bool

    @property
    def is_made(self) -> Flags:
        return ~np.isnan(self.after[:, 0])


class Aim(NamedTuple):
    """What a sample of pairs is for.

    Attributes:
        is_decided: Whether an effect's intervals need no more pairs.
        shows_use: Whether they have decided that way.
        focus: If the swap in the input was not cleared, the swaps that its verdict rests on.
    """

    is_decided: Callable[[Effect], bool]
    shows_use: Callable[[Effect], bool]
    focus: Flags | None = None


def probe_and_patch(runner: Runner, observed: ObservedStates, aim: Aim) -> list[MeasuredSite]:
    sites = observed.sites
    swaps = observed.swaps
    controls = positive_controls(runner, observed, list(sites), look=0)
    looks = observed.effort.looks(swaps.units, _first_look(observed, aim.focus))
    after = {site: np.full((len(swaps), len(observed.sigma)), np.nan) for site in sites}
    found: dict[Site, tuple[Effect, bool]] = {}

    undecided = list(sites)
    made = np.zeros(len(swaps), dtype=bool)
    for size in looks:
        sample = observed.sample(size)
        wanted = sample
        if aim.focus is not None and not made.any():  # These tell who carries the swap, and enter no site's effect.
            wanted = np.union1d(sample, observed.sample(observed.effort.first_look, aim.focus))
        _make_swaps(runner, observed, {site: after[site] for site in undecided}, wanted[~made[wanted]])
        made[wanted] = True
        for site in undecided:
            found[site] = _effect(runner, observed, site, sample, after[site][sample], controls[site], len(looks))
        undecided = [
            site
            for site in undecided
            if not ((found[site][1] and observed.is_paired) or aim.is_decided(found[site][0]))
        ]
        if not undecided:
            break

    # The positive control gives a null its meaning. A site that the concept itself moves has passed it.
    doubted = [site for site in sites if needs_more_rows(observed, controls[site].movement)]
    if doubted := [site for site in doubted if not aim.shows_use(found[site][0])]:
        controls |= positive_controls(runner, observed, doubted, look=-1)

    measured_sites = []
    with progress.stage("Probing sites"):
        for index, site in enumerate(sites):
            effect, all_paths = found[site]
            logits = swapped_logits(observed) if all_paths and observed.is_paired else after[site]
            decoding = _probe(observed, site)
            measured_sites.append(MeasuredSite(site, decoding, logits, effect, controls[site].movement, all_paths))
            progress.advance((index + 1) / len(sites))
    return measured_sites


def _first_look(observed: ObservedStates, focus: Flags | None) -> int:
    """The fewest pairs that could clear a site.

    An effect that a few pairs carry may miss a sample altogether, and every site would then look quiet. The swap in
    the input is known for all the pairs, so a sample must be large enough to show that.
    """
    size = max(observed.effort.first_look, LEAST_IN_CONTRAST * len(observed.swaps.names))
    if focus is None or not observed.is_paired:
        return size
    changes = (swapped_logits(observed) - observed.logits[observed.swaps.rows]) / observed.sigma
    squares = (changes**2).sum(1)
    while size < observed.swaps.units and squares[observed.sample(size)].mean() < LEAST_OF_THE_SWAP * squares.mean():
        size *= 2
    return size


def _make_swaps(runner: Runner, observed: ObservedStates, after: dict[Site, Floats], items: Indices) -> None:
    if not len(items):
        return
    swaps = observed.swaps.take(items)
    with progress.stage("Patching sites"):
        patched = logits_under(runner, observed, [concept_edit(observed, site, swaps) for site in after], swaps.rows)
    for own, logits in zip(after.values(), patched, strict=True):
        own[items] = logits


def _effect(
    runner: Runner, observed: ObservedStates, site: Site, sample: Indices, after: Floats, control: Control, looks: int
) -> tuple[Effect, bool]:
    """A site's effect on a sample of the swaps, and whether all paths pass there."""
    swaps = observed.swaps.take(sample)
    bounds = replace(observed.bounds, names=[swaps.names[contrast] for contrast in swaps.by_contrast()], looks=looks)
    if not observed.is_paired:
        contrasts = interventions.shift_contrasts(runner, observed, site, swaps, after, observed.rows)
        return bounds.effect(contrasts, swaps.units), control.gives_donors_output
    if control.gives_donors_output and interventions.gives_partners_output(observed, site, swaps, after):
        # Such a patch is the swap itself, so it takes the swap's figures, on all the pairs and free of rounding.
        # This is the input effect again, and so no further test.
        return replace(observed.bounds, places=1).effect_of(input_contrasts(observed), observed.swaps.units), True
    return bounds.effect(interventions.patch_contrasts(runner, observed, site, swaps, after), swaps.units), False


def _probe(observed: ObservedStates, site: Site) -> Decoding:
    """On a sample of whole pairs. A probe whose interval is wide there, or that reads nothing, gets a larger one."""
    pair = observed.examples.pair
    unit = pair.codes if pair else observed.rows
    rank = observed.rng("probed rows").permutation(unit.max() + 1)[unit]
    sizes: Sequence[int] = [size for size in PROBED_ROWS if 1.5 * size < len(unit)]
    for size in sizes:
        rows = np.flatnonzero(rank < size * (unit.max() + 1) / len(unit))
        decoding = probe_on(observed, observed.states(site), rows)
        is_sure = decoding and decoding.decodable and decoding.auc - decoding.low < AUC_WITHIN
        if decoding and (is_sure or size == PROBED_ROWS[-1]):
            return decoding
    return probe(observed.states(site), observed.targets, observed.seed)


def probe_on(
    observed: ObservedStates, states: Floats, rows: Indices, kind: Callable[[Floats, Targets, int], Decoding] = probe
) -> Decoding | None:
    """A probe on some of the rows. None if they hold too few groups or concept values."""
    try:
        return kind(states[rows], observed.targets.take(rows), observed.seed)
    except InputError:
        return None
