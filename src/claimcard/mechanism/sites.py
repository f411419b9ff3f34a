"""Probing and patching each site: is the concept decodable there, and does changing it change the output?

Sites are patched on a sample of the pairs, which grows only at sites whose result is still inconclusive.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices, to_floats
from claimcard.core.errors import InputError
from claimcard.core.linalg import Matrix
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

PROBED_ROWS = (512, 4096, 16384)
AUC_TOLERANCE = 0.02
MIN_PAIRS_PER_CONTRAST = 24
MIN_SAMPLED_EFFECT = 0.5  # A sample's mean squared input effect, relative to that of all the pairs.


class PositiveControl(NamedTuple):
    """How far an edit at a site can change the output, and whether a random donor's patch gives the donor's output.

    A null result is uninformative without this control. For example, the last layer's activations at a middle token can
    be perfectly decodable, and yet have no path to the output.
    """

    movement: Movement
    matches_donor_output: bool


def control_rows(observed: ObservedStates, count: int | None = None) -> Indices:
    count = count or observed.effort.control_rows[-1]
    return np.sort(observed.rng("control rows").permutation(observed.rows)[:count])


def run_positive_controls(
    runner: Runner, observed: ObservedStates, sites: list[Site], stage: int
) -> dict[Site, PositiveControl]:
    sample_sizes = observed.effort.control_rows
    rows = control_rows(observed, sample_sizes[stage])
    changes = donor_changes = random_donor_changes(runner, observed, sites, rows)
    if not observed.is_paired and observed.targets.label.max():
        changes = label_shift_changes(runner, observed, sites, rows)
    controls = {}
    for site, change, donor_change in zip(sites, changes, donor_changes, strict=True):
        movement = observed.baseline.movement(rows, change, len(observed.sites) * len(sample_sizes))
        controls[site] = PositiveControl(movement, matches_donor_output(observed, site, rows, donor_change))
    return controls


def needs_more_rows(observed: ObservedStates, movement: Movement) -> bool:
    """Whether a positive control has unused rows, and would probably exceed the margin with them."""
    margin = observed.bounds.margins.in_sigmas(movement.sigma)[1]
    return bool(movement.floor <= margin < movement.value) and movement.rows != len(control_rows(observed))


def random_donors(observed: ObservedStates, site: Site, rows: Indices) -> Indices:
    """Draw a donor for each row from the same rows. At an all-position site, the donor has the same input size."""
    sizes = observed.model.inputs.shapes[rows] if needs_equal_sizes(site) else np.zeros_like(rows)
    return rows[shuffle_within(sizes, observed.rng("donors"))]


def random_donor_changes(runner: Runner, observed: ObservedStates, sites: list[Site], rows: Indices) -> Floats:
    """`[sites, rows, outputs]`: the output change when each site is patched from a random donor."""
    edits = [Patch(site, donors=random_donors(observed, site, rows)) for site in sites]
    with progress.stage("Running the positive control"):
        changes = changes_under(runner, observed, edits, rows)
    return np.array([0 * change if observed.is_rounding(change) else change for change in changes])


def label_shift_changes(runner: Runner, observed: ObservedStates, sites: list[Site], rows: Indices) -> Floats:
    """Without pairs: the output change when the mean shift is made between task labels instead of concept values."""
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


def matches_donor_output(observed: ObservedStates, site: Site, rows: Indices, change: Floats) -> bool:
    """Whether patching from random donors changed the output, and reproduced the donors' own outputs."""
    changed_rows = (abs(change) > 10 * observed.rounding).any(1).sum()
    donors_logits = observed.logits[random_donors(observed, site, rows)]
    return bool(changed_rows >= 3) and observed.is_rounding(observed.logits[rows] + change - donors_logits)


@dataclass(frozen=True, eq=False)
class MeasuredSite:
    """A site's probe, and the effect of changing the concept at the whole site.

    Attributes:
        after: `[swaps, outputs]`, the logits after each swap is patched here. NaN for swaps outside the sample.
        all_paths: Whether every path to the output passes through the site, so that a patch equals the input swap.
    """

    site: Site
    probe: Decoding
    after: Floats
    effect: Effect
    positive_control: Movement
    all_paths: bool

    @property
    def is_patched(self) -> Flags:
        return ~np.isnan(self.after[:, 0])


class StoppingRule(NamedTuple):
    """The stopping rule for sampling pairs at a site.

    Attributes:
        is_decided: Whether an effect's intervals are conclusive, so that no more pairs are needed.
        shows_use: Whether the intervals show use.
        focus: If the input swap was not cleared, the swaps that its verdict is based on.
    """

    is_decided: Callable[[Effect], bool]
    shows_use: Callable[[Effect], bool]
    focus: Flags | None = None


def probe_and_patch(runner: Runner, observed: ObservedStates, aim: StoppingRule) -> list[MeasuredSite]:
    sites = observed.sites
    swaps = observed.swaps
    controls = run_positive_controls(runner, observed, list(sites), stage=0)
    sample_sizes = observed.effort.looks(swaps.units, _initial_sample_size(observed, aim.focus))
    after = {site: np.full((len(swaps), len(observed.sigma)), np.nan) for site in sites}
    results: dict[Site, tuple[Effect, bool]] = {}

    undecided = list(sites)
    is_sampled = np.zeros(len(swaps), dtype=bool)
    for size in sample_sizes:
        sample = observed.sample(size)
        wanted = sample
        # These swaps show which sites carry the input effect. They are not part of any site's own effect.
        if aim.focus is not None and not is_sampled.any():
            wanted = np.union1d(sample, observed.sample(observed.effort.initial_pairs, aim.focus))
        _patch_sites(runner, observed, {site: after[site] for site in undecided}, wanted[~is_sampled[wanted]])
        is_sampled[wanted] = True
        for site in undecided:
            results[site] = _site_effect(
                runner, observed, site, sample, after[site][sample], controls[site], len(sample_sizes)
            )
        undecided = [
            site
            for site in undecided
            if not ((results[site][1] and observed.is_paired) or aim.is_decided(results[site][0]))
        ]
        if not undecided:
            break

    # Only a null result needs the positive control. A site where the concept has an effect has already passed it.
    uncertain = [site for site in sites if needs_more_rows(observed, controls[site].movement)]
    if uncertain := [site for site in uncertain if not aim.shows_use(results[site][0])]:
        controls |= run_positive_controls(runner, observed, uncertain, stage=-1)

    measured_sites = []
    with progress.stage("Probing sites"):
        for index, site in enumerate(sites):
            effect, all_paths = results[site]
            logits = swapped_logits(observed) if all_paths and observed.is_paired else after[site]
            decoding = _probe_site(observed, site)
            measured_sites.append(MeasuredSite(site, decoding, logits, effect, controls[site].movement, all_paths))
            progress.advance((index + 1) / len(sites))
    return measured_sites


def _initial_sample_size(observed: ObservedStates, focus: Flags | None) -> int:
    """Return the smallest number of pairs that could clear a site.

    A sample can miss an effect that is concentrated in a few pairs, and every site would then appear to have none. The
    input effect is known for all pairs, so the sample is enlarged until it reflects that effect.
    """
    size = max(observed.effort.initial_pairs, MIN_PAIRS_PER_CONTRAST * len(observed.swaps.names))
    if focus is None or not observed.is_paired:
        return size
    changes = (swapped_logits(observed) - observed.logits[observed.swaps.rows]) / observed.share_unit
    squares = (changes**2).sum(1)
    while size < observed.swaps.units and squares[observed.sample(size)].mean() < MIN_SAMPLED_EFFECT * squares.mean():
        size *= 2
    return size


def _patch_sites(runner: Runner, observed: ObservedStates, after: dict[Site, Floats], items: Indices) -> None:
    if not len(items):
        return
    swaps = observed.swaps.take(items)
    with progress.stage("Patching sites"):
        patched = logits_under(runner, observed, [concept_edit(observed, site, swaps) for site in after], swaps.rows)
    for site_logits, logits in zip(after.values(), patched, strict=True):
        site_logits[items] = logits


def _site_effect(
    runner: Runner,
    observed: ObservedStates,
    site: Site,
    sample: Indices,
    after: Floats,
    control: PositiveControl,
    looks: int,
) -> tuple[Effect, bool]:
    """Return a site's effect on a sample of the swaps, and whether all paths pass through the site."""
    swaps = observed.swaps.take(sample)
    bounds = replace(observed.bounds, names=[swaps.names[contrast] for contrast in swaps.by_contrast()], looks=looks)
    if not observed.is_paired:
        contrasts = interventions.shift_contrasts(runner, observed, site, swaps, after, observed.rows)
        return bounds.effect(contrasts, swaps.units), control.matches_donor_output
    if control.matches_donor_output and interventions.matches_partner_output(observed, site, swaps, after):
        # This patch equals the input swap, so reuse the input effect, which covers all pairs and has no rounding error.
        # It is not an additional test, so it needs no correction for multiple sites.
        return replace(observed.bounds, places=1).effect_of(input_contrasts(observed), observed.swaps.units), True
    return bounds.effect(interventions.patch_contrasts(runner, observed, site, swaps, after), swaps.units), False


def _probe_site(observed: ObservedStates, site: Site) -> Decoding:
    """Probe a sample of whole pairs. The sample grows if the AUC's interval is wide or nothing is decodable."""
    pair = observed.examples.pair
    unit = pair.codes if pair else observed.rows
    rank = observed.rng("probed rows").permutation(unit.max() + 1)[unit]
    sizes: Sequence[int] = [size for size in PROBED_ROWS if 1.5 * size < len(unit)]
    for size in sizes:
        rows = np.flatnonzero(rank < size * (unit.max() + 1) / len(unit))
        decoding = probe_rows(observed, observed.captured[site], rows)
        is_precise = decoding and decoding.decodable and decoding.auc - decoding.low < AUC_TOLERANCE
        if decoding and (is_precise or size == PROBED_ROWS[-1]):
            return decoding
    return probe(observed.states(site), observed.targets, observed.seed)


def probe_rows(
    observed: ObservedStates, states: Matrix, rows: Indices, kind: Callable[[Floats, Targets, int], Decoding] = probe
) -> Decoding | None:
    """Run a probe on a subset of the rows. None if they contain too few groups or concept values."""
    try:
        return kind(to_floats(states[rows]), observed.targets.take(rows), observed.seed)
    except InputError:
        return None
