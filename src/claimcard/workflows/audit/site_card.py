"""Building the card of an audit with sites. Nothing here runs the model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.core.site import Site, is_span
from claimcard.evidence.card import claims
from claimcard.evidence.card.card import ClaimCard, PositionMap, SiteResult, digest_of
from claimcard.evidence.card.claims import decide_candidate, headline
from claimcard.evidence.card.findings import Finding, Profile
from claimcard.evidence.measurements import ModelEvidence, Ruling, SiteEvidence, Verdict
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.records import NO_EFFECT, effect_size
from claimcard.mechanism.interventions import have_equal_lengths
from claimcard.mechanism.selection import Selection, candidate_result, tested_subspace
from claimcard.mechanism.sites import MeasuredSite
from claimcard.mechanism.states import ObservedStates
from claimcard.network.subspace import subspace_to_bytes
from claimcard.workflows.audit.behaviour import InputSwapResult
from claimcard.workflows.audit.notes import notes
from claimcard.workflows.audit.total_effect import TotalEffect
from claimcard.workflows.audit.write_card import boundary_of, model_fields, most_affected


def write_card(
    *,
    swapped: InputSwapResult,
    observed: ObservedStates,
    total: TotalEffect,
    ruling: Ruling,
    measured_sites: Sequence[MeasuredSite],
    at_sites: Sequence[SiteEvidence],
    site_rulings: Sequence[Ruling],
    selection: Selection,
    controls: Mapping[Site, Finding],
    profile: Profile,
    regions: PositionMap | None,
    options: AuditOptions,
) -> ClaimCard:
    """`observed` and `total` cover only the rows and contrasts that were tested at the sites."""
    evidence = total.evidence
    description = swapped.description
    concept = observed.examples.concept.name
    sites = _site_results(at_sites, site_rulings, selection, controls)
    site_notes = list(_site_notes(observed, sites))
    shifted = None if observed.is_paired else _logits_under_strongest_shift(observed, measured_sites)
    shared = model_fields(observed, total, ruling, options, sites, site_notes, shifted)
    if len(observed.rows) < len(swapped.observed.rows):
        shared |= _fields_for_all_rows(swapped, observed, evidence, ruling, sites, site_notes)
    candidate = candidate_result(selection.chosen)
    (candidate_site,) = [site for site in sites if site.name == profile.site]
    candidate_verdict = decide_candidate(candidate, candidate_site, profile)
    if candidate.own:
        shared["summary"] = (
            f"{headline(candidate_verdict, candidate, candidate_site, profile, concept)} {shared['summary']}"
        )
    rungs = claims.climb_ladder(profile)
    enough, sufficiency = claims.sufficiency(rungs, options.decision, ruling.verdict, evidence, profile)
    subspace_file = subspace_to_bytes(tested_subspace(selection.chosen, profile.method, evidence.input_effect))
    return ClaimCard(
        **shared,
        **description._asdict(),
        candidate_verdict=candidate_verdict,
        candidate=candidate,
        subspace_file=subspace_file,
        subspace_digest=digest_of(subspace_file),
        claim=claims.claim(ruling.verdict, concept, evidence, profile, rungs, shared["boundary"]),
        rung=claims.highest_rung(rungs),
        enough=enough,
        sufficiency=sufficiency,
        ladder=rungs,
        profile=profile,
        comparison=selection.comparison,
        position_map=regions,
    )


def _fields_for_all_rows(
    swapped: InputSwapResult,
    sample: ObservedStates,
    evidence: ModelEvidence,
    ruling: Ruling,
    sites: list[SiteResult],
    site_notes: list[str],
) -> dict[str, Any]:
    """Return the fields that must describe all the examples, even though the sites were tested on a sample."""
    whole = swapped.observed
    boundary = boundary_of(sample, evidence.input_effect.output).model_copy(update={"data": whole.data.fingerprint})
    note = f"The sites were tested on a sample of {len(sample.rows):,} rows. The input swap used all the rows."
    fields: dict[str, Any] = {"rows": len(whole.rows) // whole.data.samples, "boundary": boundary}
    if whole.is_paired and evidence.found_group == swapped.total.evidence.found_group:
        fields["most_affected"] = most_affected(whole, evidence.input_effect.output, swapped.total.focus)
    return fields | {"notes": [*notes(sample, evidence, ruling, sites, whole, site_notes), note]}


def _site_results(
    evidence: Sequence[SiteEvidence], rulings: Sequence[Ruling], selection: Selection, controls: Mapping[Site, Finding]
) -> list[SiteResult]:
    """A site gets a share only if the requested candidate was tested there and the site has an effect."""
    patched = {str(experiment.site): experiment.held_out for experiment in selection.tested}
    results = []
    for site, ruling in zip(evidence, rulings, strict=True):
        fields = dict(site) | {"verdict": ruling.verdict, "reason": ruling.reason}
        fields |= {"controls": controls.get(Site.parse(site.name))}
        if site.name in patched and effect_size(patched[site.name].whole) > NO_EFFECT:
            fields |= patched[site.name].share.figures("share") | {"share_pairs": patched[site.name].swaps.units}
        results.append(SiteResult.model_validate(fields))
    return results


def _logits_under_strongest_shift(observed: ObservedStates, sites: Sequence[MeasuredSite]) -> Floats:
    """Without pairs: `[swaps, outputs]`, the logits after the mean shift at the site with the largest effect."""
    strongest = max(sites, key=lambda site: site.effect.r)
    return np.where(strongest.is_patched[:, None], strongest.after, observed.logits[observed.swaps.rows])


def _site_notes(observed: ObservedStates, results: Sequence[SiteResult]) -> Iterator[str]:
    model = observed.model
    inconclusive = [
        site for site in results if site.verdict is Verdict.INCONCLUSIVE and site.effect.total < observed.swaps.units
    ]
    if (
        inconclusive
        and observed.effort.max_pairs
        and any(site.effect.total >= observed.effort.max_pairs for site in inconclusive)
    ):
        yield (
            "Some sites are inconclusive on a sample of the pairs. To test them on all pairs, pass --decision release."
        )
    yield from (note for note in model.dropped_path_notes() if note not in observed.model_notes)
    if observed.is_paired and model.inputs.tokens:
        yield from _unequal_length_notes(observed, results)
    if any(site.position is None and model.at(site).layout.is_map for site in observed.sites):
        yield "Feature maps are averaged over positions for probes, and a candidate shifts all positions equally."


def _unequal_length_notes(observed: ObservedStates, results: Sequence[SiteResult]) -> Iterator[str]:
    unequal = np.count_nonzero(~have_equal_lengths(observed, observed.swaps)) // 2
    if not unequal:
        return
    if any(is_span(site) for site in observed.sites):
        yield f"In {unequal} pair(s) the texts have unequal lengths, so unequal spans were aligned from their ends."
    for site, result in zip(observed.sites, results, strict=True):
        if site.position in (None, "all") and observed.model.at(site).is_sequence and not result.all_paths:
            yield f"In {unequal} pair(s) the texts have unequal lengths, so whole sites were aligned from both ends."
            return
