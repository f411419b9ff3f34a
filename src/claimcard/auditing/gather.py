"""Gathering the evidence at each site. A measurement is made only where a verdict can turn on it."""

from collections.abc import Sequence

from claimcard.auditing.evidence import USE, Setting, SiteEvidence
from claimcard.auditing.levels import Level, level
from claimcard.auditing.plan import Plan
from claimcard.auditing.swap import decide_swap
from claimcard.auditing.trial import Trial
from claimcard.causal.paired import PairedStudy
from claimcard.causal.shares import NO_EFFECT, share, size
from claimcard.causal.study import Study
from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats
from claimcard.core.edits import Add
from claimcard.core.stats import stream
from claimcard.geometry.nonlinear import quadratic_probe

OVERDOSE = 3.0
OVERDOSE_UNITS = 256


def site_evidence(
    study: Study, setting: Setting, plan: Plan, trials: Sequence[Trial], focus: Flags
) -> list[SiteEvidence]:
    """`focus` marks the moves that the model's verdict rests on."""
    changes = study.site_changes
    with progress.stage("Patching candidates"):
        carried = trials[0].changes([trial.patch(trial.candidate) for trial in trials])
    found, rows = [], study.control_rows()
    with progress.stage("Probing sites"):
        for trial, change, part in zip(trials, changes, carried, strict=True):
            site, trial.carried = trial.site, part
            steered = study.changes([Add(site, plan.steering[site])], rows)[0] if site in plan.steering else None
            found.append(
                SiteEvidence(
                    name=str(site),
                    width=study.session.tap(site).width,
                    probe=study.decoding(site),
                    effect=study.site_effect(site),
                    all_paths=change.all_paths,
                    reach=change.reach,
                    steering=None if steered is None else study.baseline.movement(rows, steered, len(trials)),
                    share=share(part, trial.whole) if size(trial.whole) > NO_EFFECT else None,
                    swap_share=_swap_share(study, change.after, focus),
                )
            )
            progress.advance(len(found) / len(trials))
    return found if decide_swap(setting).verdict in USE else _after_a_null(study, found, setting)


def _swap_share(study: Study, after: Floats, focus: Flags) -> float | None:
    if not isinstance(study, PairedStudy):
        return None
    before, sigma = study.baseline.logits[study.moves.rows[focus]], study.baseline.sigma[0]
    return share((after[focus] - before) / sigma, (study.swapped[focus] - before) / sigma)


def _after_a_null(study: Study, evidence: list[SiteEvidence], setting: Setting) -> list[SiteEvidence]:
    """Where nothing moved: is the concept there in a form that the probe missed, and do far larger edits matter?"""
    quiet = [index for index, site in enumerate(evidence) if level(site.effect, setting.margins) is Level.INSIDE]
    if not quiet:
        return evidence
    moves = study.moves.take(study.moves.sample(OVERDOSE_UNITS, stream(study.seed, "overdose")))
    with progress.stage("Trying larger doses"):
        overdoses = study.changes([study.edit(study.sites[index], moves, dose=OVERDOSE) for index in quiet], moves.rows)
    evidence = list(evidence)
    for index, overdose in zip(quiet, overdoses, strict=True):
        site = study.sites[index]
        placebo = study.placebo_edit(site, moves.rows, OVERDOSE)
        noise = None if placebo is None else study.changes([placebo], moves.rows)[0] / OVERDOSE
        more: dict[str, object] = {
            "overdose": study.baseline.movement(moves.rows, overdose / OVERDOSE, len(evidence), noise)
        }
        if not evidence[index].probe.decodable:
            more["nonlinear_probe"] = quadratic_probe(study.states(site), study.targets, study.seed)
            if isinstance(study, PairedStudy) and not study.examples.placebo:
                more["state_changes"] = study.state_changes(site)
        evidence[index] = evidence[index].model_copy(update=more)
    return evidence
