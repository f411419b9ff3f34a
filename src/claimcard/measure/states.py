"""The first pass through a network, which also reads its states at some sites."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import to_floats
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.data.examples import Examples
from claimcard.measure.connect import Setup, inputs_and_twins, ordered_examples
from claimcard.measure.effort import Effort
from claimcard.measure.observed import Observed, check_finite, observed_from, usable_swaps
from claimcard.models.anatomy import Anatomy
from claimcard.models.inspect.default_sites import default_sites
from claimcard.models.interface import OnWorkers
from claimcard.models.runner import ModuleRunner, Runner
from claimcard.models.sessions import opened
from claimcard.models.subject import Subject, as_subject
from claimcard.models.taking.binding import taken_by
from claimcard.options import AuditOptions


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
