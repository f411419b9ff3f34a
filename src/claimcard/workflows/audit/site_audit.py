"""The audit of a network: the input swap, followed by the steps at its sites. Start at `audit_with_sites`.

The input swap decides the verdict, so it uses every example and every contrast. The sites are more expensive: they use
a sample of a very large data set, and only the main contrasts of a concept with many values.
"""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError, suggestion
from claimcard.core.record import Value
from claimcard.core.stats import codes, distinct_within
from claimcard.data.examples import Examples
from claimcard.data.ordering import select_examples
from claimcard.evidence.card.card import ClaimCard, PositionMap
from claimcard.evidence.card.findings import Profile
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.observed import Observed
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.subgroups import discover_subgroup, subgroup_swaps
from claimcard.evidence.verdict.levels import MIN_SAMPLES_TO_CLEAR, Level, effect_level
from claimcard.evidence.verdict.rule import decide, decide_site, decide_swap, group_showing_use
from claimcard.evidence.verdict.sentences import provisional_summary
from claimcard.mechanism.candidates.request import parse_request
from claimcard.mechanism.candidates.sources import check_request
from claimcard.mechanism.checks.catalogue import CHECKS, checks_for, needs_downstream_sites, run_checks
from claimcard.mechanism.interventions import changes_under
from claimcard.mechanism.patching.cells import MapCell, position_cells
from claimcard.mechanism.selection import controls_at_each_site, select
from claimcard.mechanism.sites import probe_and_patch
from claimcard.mechanism.states import ObservedStates, check_sites, connect, effort_for, expected_passes, observe_states
from claimcard.model.interface import OnWorkers
from claimcard.model.subject import Subject, as_subject
from claimcard.network.edits import Add
from claimcard.network.runner import Runner
from claimcard.workflows.audit.behaviour import InputSwapResult, run_input_swap, swap_without_sites
from claimcard.workflows.audit.site_card import write_card
from claimcard.workflows.audit.site_evidence import site_evidence, steering_vectors, stopping_rule
from claimcard.workflows.audit.total_effect import TotalEffect

MAX_ROWS_WITH_STATES = 2**16  # With more examples than this, activations are captured only for a sample.
SAMPLED_ROWS = 2**14
MIN_ROWS_PER_STRATUM = 256

MAX_VALUES_IN_FULL = 3

IMAGE_PAIRS = 8

ANNOUNCED_AFTER_SECONDS = 2.0


def _is_large(examples: Examples) -> bool:
    return isinstance(examples, Examples) and len(examples) > MAX_ROWS_WITH_STATES


def _sample_for_sites(observed: Observed) -> Examples:
    """Sample whole pairs at random, with a minimum number for each concept value, label and named group."""
    examples = observed.examples.before_sampling or observed.examples
    count = len(examples)
    unit = examples.pair.codes if examples.pair else np.arange(count)
    rank = observed.rng("rows with states").permutation(unit.max() + 1)[unit]
    is_selected = rank < SAMPLED_ROWS * (unit.max() + 1) / count

    strata = [observed.targets.cells[:count], *(column.codes for column in examples.by)]
    for stratum in map(codes, strata):
        is_selected[_first_in_each_stratum(stratum, rank)] = True
    rows = np.flatnonzero(np.isin(unit, unit[is_selected]))
    return select_examples(examples, rows)


def _first_in_each_stratum(stratum: Indices, rank: Indices) -> Indices:
    order = np.lexsort((rank, stratum))
    index_in_stratum = np.arange(len(order)) - np.searchsorted(stratum[order], stratum[order])
    return order[index_in_stratum < MIN_ROWS_PER_STRATUM]


def _restrict_to_sample(total: TotalEffect, sample: ObservedStates) -> TotalEffect:
    """Return the evidence from all the examples, with its `focus` recomputed on the sample's swaps.

    An unnamed group may be visible only in the activations, so those are searched too unless the swap shows use.
    """
    evidence = total.evidence
    group = None if total.focus.all() or evidence.found_group else group_showing_use(evidence)
    focus = subgroup_swaps(sample, group)
    should_search = evidence.found_group is not None or not decide_swap(evidence).shows_use
    if sample.is_paired and should_search and (found := discover_subgroup(sample)):
        found_group, focus = found
        evidence = evidence.model_copy(update={"found_group": evidence.found_group or found_group})
    return replace(total, evidence=evidence, focus=focus)


def _restrict_to_main_contrasts(
    observed: ObservedStates, total: TotalEffect, links_every_value: bool
) -> tuple[ObservedStates, TotalEffect]:
    """With many concept values, retain only the swaps of the largest contrasts and of those that the card reports.

    With `links_every_value` (for a release decision, or without pairs), the largest contrasts are replaced by the
    smallest set that connects all the values.
    """
    names = observed.swaps.names
    values = list(dict.fromkeys(value for name in names for value in name))
    if len(values) <= MAX_VALUES_IN_FULL:
        return observed, total

    size = dict.fromkeys(names, 0.0)
    for contrast in total.contrasts:
        size[contrast.first, contrast.second] = max(size[contrast.first, contrast.second], contrast.r)
    selected = _spanning_contrasts(values, size) if links_every_value else _largest_contrasts(observed, size)

    # Always include the contrasts that the card reports.
    evidence = total.evidence
    reported: list[Any] = [evidence.input_effect, evidence.decisions, evidence.found_group]
    reported += [group.effect for group in evidence.named_groups]
    selected |= {frozenset((result.first, result.second)) for result in reported if result}

    is_selected = np.array([frozenset(name) in selected for name in names])[observed.swaps.contrast]
    if is_selected.all():
        return observed, total
    swaps = observed.swaps.without(~is_selected)
    note = (
        f"The sites were tested on {len(swaps.names)} of the {len(names)} contrasts between values: the largest"
        f"{' that link every value' * links_every_value}. The input swap was measured on all of them."
    )
    narrowed = replace(
        observed,
        swaps=swaps,
        bounds=replace(observed.bounds, names=swaps.names),
        model_notes=(*observed.model_notes, note),
    )
    return narrowed, replace(total, focus=total.focus[is_selected])


def _spanning_contrasts(values: list[Value], size: dict[tuple[Value, Value], float]) -> set[frozenset[Value]]:
    cost = np.zeros((len(values), len(values)))
    for (first, second), r in size.items():
        cost[values.index(first), values.index(second)] = 1 / (1 + r)
    ends = zip(*minimum_spanning_tree(cost).nonzero(), strict=True)
    return {frozenset((values[first], values[second])) for first, second in ends}


def _largest_contrasts(observed: ObservedStates, size: dict[tuple[Value, Value], float]) -> set[frozenset[Value]]:
    """Return the largest few contrasts, extended until they have enough pairs to clear a site."""
    swaps = observed.swaps
    pairs = dict(zip(swaps.names, distinct_within(swaps.contrast, swaps.unit), strict=True))
    selected = []
    for name in sorted(size, key=lambda name: -size[name]):
        selected.append(name)
        if len(selected) >= MAX_VALUES_IN_FULL and sum(pairs[name] for name in selected) >= MIN_SAMPLES_TO_CLEAR:
            break
    return set(map(frozenset, selected))


def position_map(runner: Runner, observed: ObservedStates, output: str) -> PositionMap | None:
    """Scan a few regions of the text or image for the card. None without pairs, or if no site has positions."""
    if not observed.is_paired:
        return None
    count = observed.effort.map_pairs if observed.model.inputs.tokens else IMAGE_PAIRS
    swaps = observed.swaps.take(observed.sample(count))
    cells = position_cells(observed, swaps, by_token=False)
    if not cells:
        return None
    active = [cell for cell in cells if not _precedes_difference(observed, swaps, cell)]
    with progress.stage("Mapping positions"):
        changes = changes_under(runner, observed, [cell.patch(swaps) for cell in active], swaps.rows) / observed.sigma
    sizes = np.sqrt((changes[..., observed.outputs.tested.index(output)] ** 2).mean(1))
    size_at = {(cell.row, cell.column): 0.0 for cell in cells}
    size_at |= {(cell.row, cell.column): float(size) for cell, size in zip(active, sizes, strict=True)}
    sites = list(dict.fromkeys(cell.row for cell in cells))
    regions = sorted({cell.column for cell in cells})
    effects = []
    for site in sites:
        effects.append([size_at.get((site, region)) for region in regions])
    return PositionMap(sites=sites, regions=[name for _, name in regions], effects=effects, pairs=swaps.units)


def _precedes_difference(observed: ObservedStates, swaps: Swaps, cell: MapCell) -> bool:
    """In a causal model, a pair's activations are equal before their first difference, so a patch has no effect."""
    is_causal = observed.model.predicts_next_token and observed.examples.inputs.is_text
    if not is_causal or cell.dose.ndim < 2:
        return False
    first_difference = observed.model.inputs.spans[swaps.rows, :1]
    return not (cell.dose * (np.arange(cell.dose.shape[1]) >= first_difference)).any()


def audit_with_sites(
    subject: Subject, examples: Examples, options: AuditOptions, workers: OnWorkers | None, always_announces: bool
) -> ClaimCard:
    request = parse_request(options.candidate, options.sites)
    steering = steering_vectors(options)
    checks = checks_for(options)
    supplied_sites = [*request.given, *steering]  # Audited in addition to the default or named sites.
    began = time.monotonic()

    def announce(swapped: InputSwapResult) -> None:
        if always_announces or time.monotonic() - began >= ANNOUNCED_AFTER_SECONDS:
            progress.say(
                provisional_summary(
                    swapped.total.evidence, swapped.observed.examples.concept.name, swapped.observed.outputs
                )
            )

    whole = None
    if _is_large(examples):
        check_sites(subject, examples, [*(options.sites or ()), *supplied_sites])
        whole = swap_without_sites(subject, examples, options, workers)
        announce(whole)
        examples = _sample_for_sites(whole.observed)

    needs_later_sites = needs_downstream_sites(checks)
    connection = connect(subject, examples, options.sites, supplied_sites, needs_later_sites, options.seed, workers)
    with connection as (runner, setup):
        # 0. Reject subspaces and vectors that do not match the model, before any expensive work.
        check_request(setup, request)
        setup.model.check([tuple(Add(site, vector) for site, vector in steering.items())])

        # 1. Run every example once, unedited.
        sweeps = options.control_count * (len(setup.sites) if options.controls else 1) + len(checks)
        observed = observe_states(runner, setup, options, expected_passes(setup, effort_for(setup, options), sweeps))

        # 2. Swap the concept in the input. Does that change the decisions or the output, overall or in any group?
        if whole is None:
            swapped = run_input_swap(runner, observed)
            total = swapped.total
            announce(swapped)
        else:
            swapped = whole
            total = _restrict_to_sample(whole.total, observed)
        links_every_value = options.decision_at_least("release") or not observed.is_paired
        observed, total = _restrict_to_main_contrasts(observed, total, links_every_value)

        # 3. At each site: can a probe decode the concept, and does activation patching change the output?
        measured_sites = probe_and_patch(runner, observed, stopping_rule(options.margins, total))
        at_sites = site_evidence(runner, observed, measured_sites, total, steering)

        # 4. The input swap decides the model's verdict. The sites show where and how the concept is used.
        ruling = decide(at_sites, total.evidence)
        site_rulings = [decide_site(site, at_sites, total.evidence) for site in at_sites]

        # 5. Choose a site and fit a subspace there on half of the groups, and patch it on the other half.
        show_use = [result.shows_use for result in site_rulings]
        selection = select(runner, observed, measured_sites, show_use, request, options, "rescue" in checks)

        # 6. Run the checks that the `decision` option requires on that candidate.
        findings = run_checks(runner, selection.chosen, checks)
        controls = controls_at_each_site(runner, selection, findings)

        # 7. Map which positions carry the effect.
        regions = None
        if _should_map_positions(observed, options):
            regions = position_map(runner, observed, total.evidence.input_effect.output)

    return write_card(
        swapped=swapped,
        observed=observed,
        options=options,
        total=total,
        ruling=ruling,
        measured_sites=measured_sites,
        at_sites=at_sites,
        site_rulings=site_rulings,
        selection=selection,
        profile=findings,
        controls=controls,
        regions=regions,
    )


def _should_map_positions(observed: ObservedStates, options: AuditOptions) -> bool:
    """A position map of images or of generated replies is too slow for a quick audit."""
    is_cheap = observed.model.inputs.tokens is not None and not observed.model.subject.interface.judge
    return is_cheap or options.decision_at_least("sensitivity")


def profile_candidate(
    model: Any, examples: Examples, candidate: Any, tests: Iterable[str] | None, options: AuditOptions
) -> Profile:
    """Run steps 1, 3, 5 and 6 of the audit at the single site that the options name."""
    checks = list(CHECKS) if tests is None else [tests] if isinstance(tests, str) else list(tests)
    for name in checks:
        if name not in CHECKS:
            raise InputError(f"There is no test {name!r}. {suggestion(name, CHECKS)}")
    request = parse_request(candidate, options.sites)
    if request.rivals:
        raise InputError(
            "profile accepts a closed-form fit or a Subspace. For other sources, use audit(candidate=...)."
        )
    needs_later_sites = needs_downstream_sites(checks)
    with connect(as_subject(model), examples, options.sites, (), needs_later_sites, options.seed) as (runner, setup):
        check_request(setup, request)
        observed = observe_states(runner, setup, options)
        sites = probe_and_patch(runner, observed, stopping_rule(options.margins))
        show_use = [effect_level(sites[0].effect, options.margins) is Level.USE]
        return run_checks(runner, select(runner, observed, sites, show_use, request, options).chosen, checks)
