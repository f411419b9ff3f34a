"""The first pass through a network, which captures activations at the audited sites.

This module also sets the sample sizes of the later steps, forecasts their cost, and splits the examples into fitting
and held-out rows.
"""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Flags, Indices, to_floats
from claimcard.core.errors import InputError
from claimcard.core.site import Site, is_span
from claimcard.core.stats import split_groups, stream
from claimcard.data.examples import Examples
from claimcard.evidence.comparisons import Swaps, stratified_order
from claimcard.evidence.design import Setup, inputs_and_placebos, ordered_examples, targets_of
from claimcard.evidence.observed import SAMPLING_STREAM, Observed, check_finite, interpret_outputs, usable_swaps
from claimcard.evidence.options import AuditOptions
from claimcard.model.binding import bind_examples
from claimcard.model.interface import OnWorkers
from claimcard.model.subject import Subject, as_subject
from claimcard.network.anatomy import NetworkFacts
from claimcard.network.default_sites import default_sites
from claimcard.network.devices import statistics_beside
from claimcard.network.operations import open_session
from claimcard.network.runner import ModuleRunner, Runner

MAX_KEPT_ROWS = 1024  # Later rows are sampled only if a site stays inconclusive.
SAMPLE_GROWTH = 4  # The factor by which a sample grows between interim analyses.

TYPICAL_REGIONS = 5  # The approximate number of regions in a position map.
CHECKS_PER_SITE = 4  # The approximate number of plain passes of one row that verify the fast paths.
FOLLOW_UP_COST = 0.5  # The approximate cost of later interim analyses, relative to the first.


@dataclass(frozen=True)
class Effort:
    """Sample sizes for the steps inside the model, in pairs (in rows without pairs). The input swap uses all pairs.

    Attributes:
        initial_pairs: For a site's first interim analysis.
        max_pairs: For a site's last analysis, or None if it may use every pair.
        control_rows: For each interim analysis of the positive control.
        check_pairs: For checks that need many runs, such as the matched controls. An unselected candidate gets half.
        candidate_pairs: The minimum and maximum for the selected candidate.
        map_pairs: For the position map.
    """

    initial_pairs: int
    max_pairs: int | None
    control_rows: tuple[int, ...]
    check_pairs: int
    candidate_pairs: tuple[int, int]
    map_pairs: int

    @classmethod
    def of(cls, options: AuditOptions, pairs: int | None, writes_replies: bool) -> "Effort":
        """`pairs` is None for unpaired data. Clearing a model then depends on its sites, which may use every row."""
        for_release = options.decision_at_least("release")
        if writes_replies and not for_release:  # Generating a reply takes dozens of forward passes.
            return cls(32, 128 if pairs else None, (16, 64), 8, (16, 64), 4)
        if pairs is None:
            return cls(4096 if for_release else 2048, None, (256,), 64, (512, 512) if for_release else (256, 256), 16)
        if for_release:
            return cls(512, None, (256,), 64, (256, 512), 16)
        # Allow another interim analysis if it costs only a small fraction of the first pass.
        max_pairs = 2048 if pairs >= 16 * 1024 else 512
        few = 64 if options.decision_at_least("sensitivity") else 32
        return cls(128, max_pairs, (32, 192), few, (2 * few, 256), 6)

    def looks(self, available: int, minimum: int = 0) -> list[int]:
        """Return the sample size of each interim analysis at a site. The sizes are fixed before any result is seen."""
        sizes = [max(self.initial_pairs, minimum)]
        last = min(available, max(self.max_pairs or available, sizes[0]))
        while sizes[-1] < last:
            sizes.append(SAMPLE_GROWTH * sizes[-1])
        sizes[-1] = last
        # An interim analysis of nearly all the pairs saves nothing, and its correction would widen every interval.
        if 1.5 * last >= available:
            sizes[-1] = available
        return [size for size in sizes[:-1] if 1.5 * size < sizes[-1]] + sizes[-1:]


@dataclass(frozen=True, eq=False)
class SiteSetup(Setup):
    """The setup of an experiment inside a network."""

    model: NetworkFacts
    sites: tuple[Site, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class ObservedStates(Observed):
    """The first pass of an experiment inside a network. `effort` holds the sample sizes of its later steps."""

    model: NetworkFacts
    effort: Effort


@contextmanager
def connect(
    subject: Subject,
    examples: Examples,
    sites: Sequence[Site] | None,
    extra_sites: Sequence[Site] = (),
    needs_later_sites: bool = False,
    seed: int = 0,
    workers: OnWorkers | None = None,
) -> Iterator[tuple[Runner, SiteSetup]]:
    """Open a runner whose inputs are the examples, followed by their placebos if there are any.

    Args:
        sites: The sites to study, or None for the model's default sites.
        extra_sites: Sites to study in addition.
        needs_later_sites: Whether to find the default sites even if `sites` is given, for use as downstream sites.
        seed: Seeds the sampling of replies.
        workers: The workers that share the passes.
    """
    data, swaps = ordered_examples(as_subject(subject), examples, seed)
    with (
        open_session(subject, *inputs_and_placebos(data.examples)) as session,
        statistics_beside(session.encoded.device),
    ):
        defaults = default_sites(session) if sites is None or needs_later_sites else []
        chosen = tuple(dict.fromkeys([*(defaults if sites is None else sites), *extra_sites]))
        if not chosen:
            raise InputError("sites is empty. Name at least one site, or omit it to use the default sites.")
        yield (
            ModuleRunner(session, data.fingerprint, workers),
            SiteSetup(NetworkFacts(subject, session, defaults), data, swaps, chosen),
        )


def check_sites(subject: Subject, examples: Examples, sites: Sequence[Site]) -> None:
    """Raise an error if the model lacks any of the sites. Only three rows are run."""
    with open_session(subject, bind_examples(subject.interface, examples).inputs.take(np.arange(3))) as session:
        for site in sites:
            session.hook_point(site)


def observe_states(
    runner: Runner, setup: SiteSetup, options: AuditOptions, expected_passes: float = 0
) -> ObservedStates:
    """Run the examples once and capture activations. With `expected_passes`, also forecast a long audit's duration."""
    swaps = usable_swaps(setup)
    rows = np.arange(len(setup.data.examples))
    writes_replies = setup.model.subject.interface.judge is not None
    runner.expect_edits(setup.sites, _rows_in_sampling_order(setup, swaps, options.seed))
    with (
        progress.stage("Capturing activations"),
        progress.forecast("This audit", 0 if writes_replies else expected_passes),
    ):
        captured = runner.capture(setup.sites, rows)
    with progress.stage("Generating replies"), progress.forecast("This audit", expected_passes):
        raw = to_floats(captured.outputs)
    for site in setup.sites:
        if not (states := captured[site]).isfinite().all():
            check_finite(states.cpu().numpy(), rows, setup.data, f"The activation at {str(site)!r}")
    observed = interpret_outputs(runner, setup, options, swaps, raw, captured)
    return ObservedStates(
        **{field.name: getattr(observed, field.name) for field in fields(observed)}, effort=effort_for(setup, options)
    )


def _rows_in_sampling_order(setup: SiteSetup, swaps: Swaps, seed: int) -> Indices:
    """Return the rows that the sites may sample, in the order of `Observed.sample`."""
    examples = setup.data.examples
    order = stratified_order(swaps, targets_of(examples).group, bool(examples.pair), stream(seed, SAMPLING_STREAM))
    rows = swaps.rows[np.argsort(order, kind="stable")]
    return rows[np.sort(np.unique(rows, return_index=True)[1])][:MAX_KEPT_ROWS]


def with_states(runner: Runner, observed: ObservedStates, sites: Sequence[Site]) -> ObservedStates:
    """Return `observed` with the activations of additional sites, captured in one pass."""
    missing = [site for site in sites if site not in set(observed.captured)]
    if not missing:
        return observed
    captured = runner.capture(missing, observed.rows)
    return replace(observed, captured=ChainMap(observed.captured, captured))  # type: ignore[arg-type]


def effort_for(setup: SiteSetup, options: AuditOptions) -> Effort:
    pairs = setup.swaps.units if setup.data.examples.pair else None
    return Effort.of(options, pairs, writes_replies=bool(setup.model.subject.interface.judge))


def expected_passes(setup: SiteSetup, effort: Effort, sweeps: int) -> float:
    """Estimate the cost of an audit, in passes over its examples.

    `sweeps` is the number of runs that a candidate's checks make, each on a small sample at one site.
    """
    rows = len(setup.data.examples)
    units = setup.swaps.units
    rows_per_unit = len(setup.swaps) / units

    def rows_of(pairs: float, fraction: float = 1.0) -> float:
        """`fraction` is the fraction of the groups that a step samples from."""
        return min(pairs * rows_per_unit, fraction * rows)

    # A sampled row is run once unedited, again if its donor's full activations are needed, and then from each site.
    site_costs = [setup.model.recomputed_fraction(site) for site in setup.sites]
    unedited = setup.model.rerun_fraction + any(site.position in (None, "all") or is_span(site) for site in setup.sites)
    writes_replies = setup.model.subject.interface.judge is not None
    if writes_replies:  # Every layer runs for each new token, and the earlier layers also run for its donor.
        site_costs = [1.25] * len(site_costs)
        unedited = 0.0
    # The site that is selected is usually a late one, and so cheap.
    at_one_site = float(np.mean(sorted(site_costs)[: (len(site_costs) + 1) // 2]))

    at_every_site = min(effort.control_rows[0], rows) + rows_of((1 + FOLLOW_UP_COST) * effort.initial_pairs)
    at_every_site += rows_of(effort.check_pairs, 1 / 6) + rows_of(effort.check_pairs / 2, 1 / 2)
    work = at_every_site * (unedited + sum(site_costs))
    work += rows_of(2 * effort.candidate_pairs[0] + effort.check_pairs) * (unedited + 2 * at_one_site)
    work += sweeps * rows_of(effort.check_pairs, 1 / 2) * at_one_site
    if setup.model.inputs.tokens and setup.data.examples.pair and not writes_replies:
        work += rows_of(effort.map_pairs) * TYPICAL_REGIONS * len(site_costs) / 2
        work += CHECKS_PER_SITE * len(site_costs) * setup.model.plain_row_cost
    return 1 + work / rows


@dataclass(frozen=True, eq=False)
class Split:
    """A split of the examples that never divides a group.

    Attributes:
        fit: The rows that a subspace is fitted on.
        held_out: The rows of the other groups.
        test: The indices of a sample of the held-out rows' swaps.
    """

    fit: Indices
    held_out: Indices
    test: Indices


def split_in_half(observed: ObservedStates, seed: int, tested: int | None = None) -> Split:
    """Split the groups in half, and sample `tested` held-out pairs (by default, the maximum for a candidate)."""
    half = split_groups(observed.targets.group, 2, stream(seed, "candidate split"), observed.targets.cells)
    return split_by_mask(observed, half == 1, tested or observed.effort.candidate_pairs[1])


def split_for_validation(observed: ObservedStates, split: Split, tested: int | None = None) -> Split:
    """Split the fitting half into two thirds of its groups for fitting, and a third for choosing among the fits.

    If the fitting half has only one group, that group is used for both.
    """
    rng = observed.rng("inner split")
    is_validation = split_groups(observed.targets.group[split.fit], 3, rng, observed.targets.cells[split.fit]) == 1
    validation = split.fit[is_validation] if is_validation.any() else split.fit
    test = observed.sample(tested or observed.effort.candidate_pairs[1], np.isin(observed.swaps.rows, validation))
    return Split(split.fit[~is_validation], validation, test)


def split_by_mask(observed: ObservedStates, held_out: Flags, tested: int) -> Split:
    """Return the split that holds out the marked rows and fits on all the others."""
    test = observed.sample(tested, held_out[observed.swaps.rows])
    return Split(np.flatnonzero(~held_out), np.flatnonzero(held_out), test)
