"""The input effect within each label, and each value of the columns that the user named."""

from dataclasses import replace
from typing import Any

import numpy as np

from claimcard.auditing.evidence import GroupEffect
from claimcard.causal.records import Effect
from claimcard.causal.study import Study
from claimcard.core.arrays import Flags
from claimcard.core.stats import Confidence


def breakdown(study: Study, effect: Effect) -> list[GroupEffect]:
    named_groups = sum(len(column.values) for column in study.examples.by)
    found = []
    for column in study.columns():
        for code, value in enumerate(column.values):
            among = column.codes == code
            group = GroupEffect(column=column.name, value=value, **_headline_in(study, effect, among))
            if column in study.examples.by:
                evidence = {
                    "named": True,
                    "effect": _effect_in(study, among, named_groups),
                    "decisions": study.decisions_among(among, named_groups),
                }
                group = group.model_copy(update=evidence)
            found.append(group)
    return found


def _headline_in(study: Study, effect: Effect, among: Flags) -> dict[str, Any]:
    """The card's leading contrast and output, on some of the rows."""
    measured = study.input_effect_among(study.moves.names.index((effect.first, effect.second)), among)
    if measured is None:
        return {}
    output = study.outputs.tested.index(effect.output)
    mean = Confidence(measured.degrees).signed(measured.values["mean"], np.sqrt(measured.variances["mean"]))
    return {
        "samples": measured.samples,
        "mean": mean.value[output],
        "low": mean.low[output],
        "high": mean.high[output],
        "flip_rate": measured.flip_rate[output],
    }


def _effect_in(study: Study, among: Flags, groups: int) -> Effect | None:
    """Every contrast and output on some of the rows, with bounds that allow for the number of named groups."""
    contrasts = np.unique(study.moves.contrast[among[study.anchors(study.moves)]]).tolist()
    each = {study.moves.names[contrast]: study.input_effect_among(contrast, among) for contrast in contrasts}
    measured = {names: found for names, found in each.items() if found}
    if not measured:
        return None
    total = max(found.samples for found in measured.values())
    return replace(study.bounds, names=list(measured), places=groups).effect(list(measured.values()), total)
