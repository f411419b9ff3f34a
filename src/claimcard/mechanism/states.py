"""The first pass through a network, which also reads its states at some sites."""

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
from claimcard.evidence.design import Setup, inputs_and_twins, ordered_examples
from claimcard.evidence.observed import Observed, check_finite, observed_from, usable_swaps
from claimcard.evidence.options import AuditOptions
from claimcard.model.binding import taken_by
from claimcard.model.interface import OnWorkers
from claimcard.model.subject import Subject, as_subject
from claimcard.network.anatomy import Anatomy
from claimcard.network.default_sites import default_sites
from claimcard.network.operations import opened
from claimcard.network.runner import ModuleRunner, Runner

# MERGED: How many pairs each step inside the model starts with, and may go on to. The swap in the input always takes all.


GROWTH = 4


@dataclass(frozen=True)
class Effort:
    """Sizes are in pairs, or without pairs in rows.

    Attributes:
        first_look: For a site. `most_pairs` is where its looks end, and None if they may take every pair.
        control_rows: For the positive control, at each of its looks.
        few: For whatever makes many runs, such as the matched controls. A candidate that was not chosen gets half.
        tested: The least and the most for the chosen candidate.
        mapped: For the map of positions.
    """

    first_look: int
    most_pairs: int | None
    control_rows: tuple[int, ...]
    few: int
    tested: tuple[int, int]
    mapped: int

    @classmethod
    def of(cls, options: AuditOptions, pairs: int | None, writes_replies: bool) -> "Effort":
        """`pairs` is None without any. A model is then cleared only if its sites are, so they may take every row."""
        for_release = options.calls_for("release")
        if writes_replies and not for_release:  # A reply takes dozens of passes.
            return cls(32, 128 if pairs else None, (16, 64), 8, (16, 64), 4)
        if pairs is None:
            return cls(4096 if for_release else 2048, None, (256,), 64, (512, 512) if for_release else (256, 256), 16)
        if for_release:
            return cls(512, None, (256,), 64, (256, 512), 16)
        # A further look is allowed where it stays a small part of the first pass.
        most_pairs = 2048 if pairs >= 16 * 1024 else 512
        few = 64 if options.calls_for("sensitivity") else 32
        return cls(128, most_pairs, (32, 192), few, (2 * few, 256), 6)

    def looks(self, available: int, least: int = 0) -> list[int]:
        """The sizes at which a site's intervals are looked at. They are fixed before any is seen."""
        sizes = [max(self.first_look, least)]
        last = min(available, max(self.most_pairs or available, sizes[0]))
        while sizes[-1] < last:
            sizes.append(GROWTH * sizes[-1])
        sizes[-1] = last
        # A look that leaves only a few out saves nothing, and would widen every interval.
        if 1.5 * last >= available:
            sizes[-1] = available
        return [size for size in sizes[:-1] if 1.5 * size < sizes[-1]] + sizes[-1:]


@dataclass(frozen=True, eq=False)
class SiteSetup(Setup):
    """The setup of an experiment inside a network."""

    model: Anatomy
    sites: tuple[Site, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class ObservedStates(Observed):
    """The first pass of an experiment inside a network. `effort` is how many pairs its later steps take."""

    model: Anatomy
    effort: Effort


@contextmanager
def connect(
    subject: Subject,
    examples: Examples,
    sites: Sequence[Site] | None,
    also: Sequence[Site] = (),
    needs_later_sites: bool = False,
    seed: int = 0,
    workers: OnWorkers | None = None,
) -> Iterator[tuple[Runner, SiteSetup]]:
    """A runner whose inputs are the examples, followed by their placebo twins if they have any.

    Args:
        sites: Those to study, or None for the model's default sites. Those in `also` join them.
        needs_later_sites: Whether to find the default sites in any case, as places to look downstream.
        seed: Sets the random numbers of sampled replies.
        workers: Those that share the first pass.
    """
    data, swaps = ordered_examples(as_subject(subject), examples, seed)
    with opened(subject, *inputs_and_twins(data.examples)) as session:
        usual = default_sites(session) if sites is None or needs_later_sites else []
        chosen = tuple(dict.fromkeys([*(usual if sites is None else sites), *also]))
        if not chosen:
            raise InputError("sites is empty. Name at least one, or leave it out for the default sites.")
        yield (
            ModuleRunner(session, data.fingerprint, workers),
            SiteSetup(Anatomy(subject, session, usual), data, swaps, chosen),
        )


def check_sites(subject: Subject, examples: Examples, sites: Sequence[Site]) -> None:
    """Refuse a site that the model lacks, from a few rows alone."""
    with opened(subject, taken_by(subject.interface, examples).inputs.take(np.arange(3))) as session:
        for site in sites:
            session.hook_point(site)


def observe_states(
    runner: Runner, setup: SiteSetup, options: AuditOptions, expected_passes: float = 0
) -> ObservedStates:
    """Run the examples once. With `expected_passes`, that pass also forecasts the time of a long audit."""
    swaps = usable_swaps(setup)
    rows = np.arange(len(setup.data.examples))
    writes_replies = setup.model.subject.interface.judge is not None
    with progress.stage("Reading states"), progress.forecast("This audit", 0 if writes_replies else expected_passes):
        captured = runner.capture(setup.sites, rows)
    with progress.stage("Writing replies"), progress.forecast("This audit", expected_passes):
        raw = to_floats(captured.outputs)
    for site in setup.sites:
        check_finite(captured[site].cpu().numpy(), rows, setup.data, f"The state at {str(site)!r}")
    observed = observed_from(runner, setup, options, swaps, raw, captured)
    return ObservedStates(
        **{field.name: getattr(observed, field.name) for field in fields(observed)}, effort=effort_for(setup, options)
    )


def with_states(runner: Runner, observed: ObservedStates, sites: Sequence[Site]) -> ObservedStates:
    """The same, with the states of further sites, read in one pass."""
    missing = [site for site in sites if site not in set(observed.captured)]
    if not missing:
        return observed
    more = runner.capture(missing, observed.rows)
    return replace(observed, captured=ChainMap(observed.captured, more))  # type: ignore[arg-type]


def effort_for(setup: SiteSetup, options: AuditOptions) -> Effort:
    pairs = setup.swaps.units if setup.data.examples.pair else None
    return Effort.of(options, pairs, writes_replies=bool(setup.model.subject.interface.judge))


# MERGED: About how much work an audit is, as a multiple of one pass over its examples.


REGIONS = 5  # About, in a map of positions.
SECOND_LOOKS = 0.5  # About, as a multiple of the first.


def expected_passes(setup: SiteSetup, effort: Effort, sweeps: int) -> float:
    """`sweeps` counts the runs that the checks of a candidate make, each on a small sample at one site."""
    rows = len(setup.data.examples)
    units = setup.swaps.units
    rows_of_a_unit = len(setup.swaps) / units

    def rows_of(pairs: float, part: float = 1.0) -> float:
        """`part` is the share of the groups that a step draws on."""
        return min(pairs * rows_of_a_unit, part * rows)

    # A sampled row is run once unedited, once more if its donor's whole state is needed, and then from each site.
    repeated = [setup.model.share_of_a_pass(site) for site in setup.sites]
    unedited = 1.0 + any(site.position in (None, "all") or is_span(site) for site in setup.sites)
    writes_replies = setup.model.subject.interface.judge is not None
    if writes_replies:  # Nothing is shared, and a donor writes beside its recipient.
        repeated = [2.0] * len(repeated)
        unedited = 0.0
    at_one_site = sum(repeated) / len(repeated)

    at_every_site = min(effort.control_rows[0], rows) + rows_of((1 + SECOND_LOOKS) * effort.first_look)
    at_every_site += rows_of(effort.few, 1 / 6) + rows_of(effort.few / 2, 1 / 2)
    work = at_every_site * (unedited + sum(repeated))
    work += rows_of(2 * effort.tested[0] + effort.few, 1.0) * (unedited + 2 * at_one_site)
    work += sweeps * rows_of(effort.few, 1 / 2) * at_one_site
    if setup.model.inputs.tokens and setup.data.examples.pair and not writes_replies:
        work += rows_of(effort.mapped) * REGIONS * len(repeated) / 2
    return 1 + work / rows


# MERGED: Keeping the examples that fit a subspace apart from those that test it. Groups are never divided.


@dataclass(frozen=True, eq=False)
class Split:
    """Rows to `fit` on, the `held_out` rows of other groups, and the places of a sample of their swaps to `test`."""

    fit: Indices
    held_out: Indices
    test: Indices


def split_in_half(observed: ObservedStates, seed: int, tested: int | None = None) -> Split:
    """So many pairs of the held-out half are `tested`, by default the most that a candidate gets."""
    half = split_groups(observed.targets.group, 2, stream(seed, "candidate split"), observed.targets.cells)
    return holding_out(observed, half == 1, tested or observed.effort.tested[1])


def split_again(observed: ObservedStates, split: Split, tested: int | None = None) -> Split:
    """Of the fitting half, two thirds of the groups to fit on, and a third to choose among the fits.

    A fitting half of one group both fits and chooses.
    """
    rng = observed.rng("inner split")
    chooses = split_groups(observed.targets.group[split.fit], 3, rng, observed.targets.cells[split.fit]) == 1
    choosing = split.fit[chooses] if chooses.any() else split.fit
    test = observed.sample(tested or observed.effort.tested[1], np.isin(observed.swaps.rows, choosing))
    return Split(split.fit[~chooses], choosing, test)


def holding_out(observed: ObservedStates, held_out: Flags, tested: int) -> Split:
    """The marked rows are held out, and all the others fit."""
    test = observed.sample(tested, held_out[observed.swaps.rows])
    return Split(np.flatnonzero(~held_out), np.flatnonzero(held_out), test)
