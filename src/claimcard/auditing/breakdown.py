"""The input effect within each label, and each value of the columns that the user named."""

import numpy as np

from claimcard.auditing.card import GroupEffect
from claimcard.causal.records import Effect
from claimcard.causal.study import Study
from claimcard.core.stats import Confidence


def breakdown(study: Study, effect: Effect) -> list[GroupEffect]:
    contrast = study.moves.names.index((effect.first, effect.second))
    output = study.outputs.tested.index(effect.output)
    found = []
    for column in study.columns():
        for code, value in enumerate(column.values):
            measured = study.input_effect_among(contrast, column.codes == code)
            if measured is None:
                found.append(GroupEffect(column=column.name, value=value))
                continue
            mean = Confidence(measured.degrees).signed(measured.values["mean"], np.sqrt(measured.variances["mean"]))
            found.append(
                GroupEffect(
                    column=column.name,
                    value=value,
                    samples=measured.samples,
                    mean=mean.value[output],
                    low=mean.low[output],
                    high=mean.high[output],
                    flip_rate=measured.flip_rate[output],
                )
            )
    return found
