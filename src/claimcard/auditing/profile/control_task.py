"""Can the probe learn an arbitrary label for each type of input just as well (Hewitt and Liang 2019)?

It has no pass mark: a concept that is a property of words ties with its control task, and may be used all the same.
"""

from dataclasses import replace

import numpy as np

from claimcard.auditing.findings import Finding, measured, not_run
from claimcard.auditing.trial import Trial
from claimcard.core.stats import codes
from claimcard.geometry.probes import probe
from claimcard.models.features import input_features, token_types

ORDER, DECISION = 21, "record"
CLUSTERS = 32
FEWEST_TYPES = 4


def run(trial: Trial) -> Finding:
    study, targets = trial.study, trial.study.targets
    types, what = token_types(study.session.encoded, trial.site, study.rows), "words"
    if types is None:
        from sklearn.cluster import KMeans  # Slow to import, and most audits skip this.

        features = input_features(study.session.encoded, study.rows)
        clusters = min(CLUSTERS, len(np.unique(features, axis=0)))
        types, what = (
            KMeans(clusters, n_init=1, random_state=study.seed % 2**32).fit_predict(features),
            "input clusters",
        )
    types = codes(types)
    if types.max() + 1 < FEWEST_TYPES:
        return not_run(f"The inputs have fewer than {FEWEST_TYPES} types to give labels to.")
    # Each type takes the value of one row, spread evenly over the sorted values, so the frequencies are the real ones.
    by_value = np.lexsort(targets.values.T)[np.linspace(0, len(types) - 1, types.max() + 1).astype(int)]
    donors = trial.rng("control task").permutation(by_value)[types]
    task = replace(targets, values=targets.values[donors], classes=targets.classes[donors], label=0 * targets.label)
    found = probe(trial.states, task, study.seed)
    selectivity = trial.decoding.auc - found.auc
    return measured(
        f"Arbitrary labels on {types.max() + 1} {what} are read with AUC {found.auc:.2f}, so the selectivity is "
        f"{selectivity:+z.2f}; {found.description}.",
        auc=found.auc,
        selectivity=selectivity,
        types=types.max() + 1,
    )
