"""Every check, in the card's order, with the lowest `decision` that runs it. To add a check, list it here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from claimcard.core import progress
from claimcard.evidence.card.findings import Figure, Finding, Profile, patterns
from claimcard.evidence.options import AuditOptions
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.checks import (
    addition,
    controls,
    coordinates,
    decoding,
    description_length,
    dose,
    illusion,
    joint_edits,
    mediation,
    minimal,
    monitoring,
    patch,
    privileged_unit,
    projection,
    random_subspaces,
    reachability,
    reconstruction,
    removal,
    replication,
    rescue,
    selective,
    specificity,
    stability,
    uniqueness,
)
from claimcard.network.runner import Runner


class Check(NamedTuple):
    """`decision` is None for a check that every audit runs."""

    run: Callable[[Runner, Experiment], Finding]
    decision: str | None


# The names are stored on cards.
CHECKS = {
    "projection": Check(projection.check, None),
    "shuffled_labels": Check(decoding.shuffled_labels, None),
    "control_task": Check(decoding.control_task, "record"),
    "nonlinear_probe": Check(decoding.nonlinear_probe, "record"),
    "description_length": Check(description_length.check, "record"),
    "input_alone": Check(decoding.input_alone, "record"),
    "stability": Check(stability.check, None),
    "monitoring": Check(monitoring.check, "monitor"),
    "across_seeds": Check(stability.across_seeds, "release"),
    "patch": Check(patch.check, None),
    "mediation": Check(mediation.check, None),
    "minimal": Check(minimal.check, None),
    "selective": Check(selective.check, None),
    "removal": Check(removal.check, "sensitivity"),
    "addition": Check(addition.check, "sensitivity"),
    "controls": Check(controls.check, None),
    "random_subspaces": Check(random_subspaces.check, "sensitivity"),
    "dose": Check(dose.check, "sensitivity"),
    "specificity": Check(specificity.check, "release"),
    "rescue": Check(rescue.check, "release"),
    "reachability": Check(reachability.check, "sensitivity"),
    "illusion": Check(illusion.check, "release"),
    "uniqueness": Check(uniqueness.second_subspace, "release"),
    "joint_edits": Check(joint_edits.check, "release"),
    "reconstruction": Check(reconstruction.check, "release"),
    "nonlinear_reader": Check(uniqueness.nonlinear_reader, "release"),
    "coordinates": Check(coordinates.check, "release"),
    "privileged_unit": Check(privileged_unit.check, "release"),
    "across_groups": Check(replication.across_groups, "release"),
    "across_checkpoints": Check(replication.across_checkpoints, "release"),
}


def needs_downstream_sites(names: Sequence[str]) -> bool:
    """Whether any of these checks needs sites downstream of the candidate's."""
    return "rescue" in names or "reconstruction" in names


def checks_for(options: AuditOptions) -> list[str]:
    """Effort follows the decision. Seeds and checkpoints that the user declared are always tested."""
    declared = {"across_seeds": options.seeds, "across_checkpoints": options.checkpoints}
    return [name for name, check in CHECKS.items() if options.decision_at_least(check.decision) or declared.get(name)]


def run_check(runner: Runner, experiment: Experiment, name: str) -> Finding:
    with progress.stage(f"Testing {experiment.site}: {name.replace('_', ' ')}"):
        finding = CHECKS[name].run(runner, experiment)
    return finding.model_copy(update={"test": name})


def run_checks(runner: Runner, experiment: Experiment, chosen: Sequence[str]) -> Profile:
    """Run the chosen checks and return the candidate's profile. The other checks are listed as not run."""
    findings = []
    for name, check in CHECKS.items():
        if name in chosen:
            findings.append(run_check(runner, experiment, name))
        else:
            needs: dict[str, Figure] = {"needs": check.decision}
            findings.append(Finding(test=name, status="not run", summary="This test was not requested.", figures=needs))

    subspace = experiment.subspace
    fitting = experiment.fitting
    is_supplied = experiment.is_user_supplied
    method = subspace.origin.method if subspace.origin else "supplied" if is_supplied else fitting.request.method
    # Only LEACE is invariant to a change of basis, and only if the activations' covariance has full rank.
    is_invariant = method == "leace" and not is_supplied and len(fitting.fitter().factors[1]) == subspace.width
    return Profile(
        site=str(experiment.site),
        method=method,
        rank=subspace.rank,
        fitted_on=None if is_supplied else len(fitting.split.fit),
        tested_on=len(set(experiment.held_out.swaps.rows)),
        depends_on_basis=not is_invariant,
        findings=findings,
        patterns=patterns(findings),
    )
