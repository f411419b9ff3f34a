"""At each site: can a probe read the concept, and does changing it there move the output?"""

from collections.abc import Callable
from dataclasses import dataclass

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.geometry.probes import probe
from claimcard.geometry.records import Decoding
from claimcard.geometry.targets import Targets
from claimcard.measure import paired, unpaired
from claimcard.measure.input_effect import input_contrasts, swapped_logits
from claimcard.measure.interventions import concept_edit, logits_under
from claimcard.measure.observed import Observed
from claimcard.measure.positive_control import (
    control_rows,
    gives_donors_output,
    label_shift_changes,
    random_donor_changes,
)
from claimcard.measure.records import Effect, Movement
from claimcard.models.runner import Runner


@dataclass(frozen=True, eq=False)
class MeasuredSite:
    """A site's probe, and what changing the concept at the whole site does.

    Attributes:
        after: `[swaps, outputs]`, the logits after each swap is made here.
        all_paths: Whether every path to the output passes here, so that a patch equals swapping the input.
    """

    site: Site
    probe: Decoding
    after: Floats
    effect: Effect
    positive_control: Movement
    all_paths: bool


def probe_and_patch(runner: Runner, observed: Observed) -> list[MeasuredSite]:
    swaps = observed.swaps
    sites = observed.sites
    rows = control_rows(observed)
    donor_changes = random_donor_changes(runner, observed, rows)
    control_changes = donor_changes
    if not observed.is_paired and observed.targets.label.max():
        control_changes = label_shift_changes(runner, observed, rows)
    with progress.stage("Patching sites"):
        patched = logits_under(runner, observed, [concept_edit(observed, site, swaps) for site in sites], swaps.rows)

    measured_sites = []
    with progress.stage("Probing sites"):
        for index, site in enumerate(sites):
            after = patched[index]
            all_paths = gives_donors_output(observed, site, rows, donor_changes[index])
            if not observed.is_paired:
                contrasts = unpaired.shift_contrasts(runner, observed, site, swaps, after, observed.rows)
            elif all_paths and paired.gives_partners_output(observed, site, after):
                # Such a patch is the swap itself, so it takes the swap's figures, free of rounding.
                after = swapped_logits(observed)
                contrasts = list(input_contrasts(observed).values())
            else:
                all_paths = False
                contrasts = paired.patch_contrasts(runner, observed, site, after)
            measured_sites.append(
                MeasuredSite(
                    site=site,
                    probe=probe(observed.states(site), observed.targets, observed.seed),
                    after=after,
                    effect=observed.bounds.effect(contrasts, swaps.units),
                    positive_control=observed.baseline.movement(rows, control_changes[index], len(sites)),
                    all_paths=all_paths,
                )
            )
            progress.advance((index + 1) / len(sites))
    return measured_sites


def probe_on(
    observed: Observed, states: Floats, rows: Indices, kind: Callable[[Floats, Targets, int], Decoding] = probe
) -> Decoding | None:
    """A probe on some of the rows. None if they hold too few groups or concept values."""
    try:
        return kind(states[rows], observed.targets.take(rows), observed.seed)
    except InputError:
        return None
