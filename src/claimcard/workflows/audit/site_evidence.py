"""The evidence behind each site's verdict. An extra measurement is made only if it could change that verdict."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Flags
from claimcard.core.site import Site
from claimcard.evidence.measurements import SiteEvidence, Verdict
from claimcard.evidence.options import AuditOptions, Margins
from claimcard.evidence.probes import quadratic_probe
from claimcard.evidence.records import Movement, Share, bounded_share
from claimcard.evidence.unpaired import swapped_logits
from claimcard.evidence.verdict.levels import Level, effect_level
from claimcard.evidence.verdict.rule import decide_swap
from claimcard.mechanism.candidates.request import by_site
from claimcard.mechanism.interventions import changes_under, concept_edit, placebo_edit, state_changes
from claimcard.mechanism.sites import MeasuredSite, StoppingRule, control_rows
from claimcard.mechanism.states import ObservedStates
from claimcard.network.edits import Add
from claimcard.network.runner import Runner
from claimcard.network.tensors import finite_tensor
from claimcard.workflows.audit.total_effect import TotalEffect

OVERDOSE = 3.0


def steering_vectors(options: AuditOptions) -> dict[Site, Tensor]:
    if options.steering is None:
        return {}
    vectors = by_site(options.steering, options.sites, "steering")
    return {site: finite_tensor(vector, "steering").flatten() for site, vector in vectors.items()}


def stopping_rule(margins: Margins, total: TotalEffect | None = None) -> StoppingRule:
    """Return the stopping rule: sample pairs until a site's effect is conclusively above or below the margins."""
    is_cleared = total is None or decide_swap(total.evidence).verdict is Verdict.UNUSED
    return StoppingRule(
        is_decided=lambda effect: effect_level(effect, margins) is not Level.UNCLEAR,
        shows_use=lambda effect: effect_level(effect, margins) is Level.USE,
        focus=None if is_cleared or not total else total.focus,
    )


def site_evidence(
    runner: Runner,
    observed: ObservedStates,
    sites: Sequence[MeasuredSite],
    total: TotalEffect,
    steering: Mapping[Site, Tensor],
) -> list[SiteEvidence]:
    null_sites = []
    if not decide_swap(total.evidence).shows_use:
        null_sites = [
            measured_site.site
            for measured_site in sites
            if effect_level(measured_site.effect, total.evidence.margins) is Level.INSIDE
        ]
    overdoses = _overdose_effects(runner, observed, null_sites)

    evidence = []
    for measured in sites:
        site = measured.site
        # With no effect and nothing decodable, the concept may still be present in a form that the linear probe missed.
        seems_absent = site in null_sites and not measured.probe.decodable
        has_exact_pairs = observed.is_paired and observed.twins is None
        nonlinear = quadratic_probe(observed.states(site), observed.targets, observed.seed) if seems_absent else None
        carried = _swap_share(observed, measured, total.focus) if observed.is_paired else None
        evidence.append(
            SiteEvidence(
                name=str(site),
                width=observed.model.at(site).width,
                probe=measured.probe,
                effect=measured.effect,
                all_paths=measured.all_paths,
                reach=measured.positive_control,
                swap_share=carried.value if carried else None,
                swap_share_low=carried.low if carried else None,
                swap_share_high=carried.high if carried else None,
                steering=_steering_effect(runner, observed, site, steering[site]) if site in steering else None,
                overdose=overdoses.get(site),
                nonlinear_probe=nonlinear,
                state_changes=state_changes(runner, observed, site) if seems_absent and has_exact_pairs else None,
            )
        )
    return evidence


def _swap_share(observed: ObservedStates, measured: MeasuredSite, focus: Flags) -> Share:
    """Return the fraction of the input effect that a patch here reproduces, on the swaps behind the verdict."""
    focus = focus & measured.is_patched
    if not focus.any():
        return Share()
    before = observed.logits[observed.swaps.rows[focus]]
    patched = (measured.after[focus] - before) / observed.share_unit
    swapped = (swapped_logits(observed)[focus] - before) / observed.share_unit
    return bounded_share(patched, swapped, observed.targets.group[observed.swaps.rows[focus]])


def _steering_effect(runner: Runner, observed: ObservedStates, site: Site, vector: Tensor) -> Movement:
    rows = control_rows(observed)
    (change,) = changes_under(runner, observed, [Add(site, vector)], rows)
    return observed.baseline.movement(rows, change, len(observed.sites))


def _overdose_effects(runner: Runner, observed: ObservedStates, sites: Sequence[Site]) -> dict[Site, Movement]:
    """Measure three times the natural change, and divide its effect by three. It is large only off-manifold."""
    if not sites:
        return {}
    swaps = observed.swaps.take(observed.sample(observed.effort.candidate_pairs[0]))
    edits = [concept_edit(observed, site, swaps, dose=OVERDOSE) for site in sites]
    with progress.stage("Trying larger doses"):
        changes = changes_under(runner, observed, edits, swaps.rows) / OVERDOSE
    overdoses = {}
    for site, change in zip(sites, changes, strict=True):
        placebo = placebo_edit(observed, site, swaps.rows, OVERDOSE)
        noise = observed.baseline.sampling_noise_in(swaps, change)
        if placebo is not None:
            noise += (changes_under(runner, observed, [placebo], swaps.rows)[0] / OVERDOSE) ** 2
        overdoses[site] = observed.baseline.movement(swaps.rows, change, len(observed.sites), noise)
    return overdoses
