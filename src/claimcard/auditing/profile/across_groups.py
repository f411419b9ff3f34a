"""Does the result hold in each declared group?"""

import numpy as np

from claimcard.auditing.findings import Finding, not_run
from claimcard.auditing.replicas import Replica, compare
from claimcard.auditing.trial import Trial

ORDER, DECISION = 70, "release"
FEWEST_UNITS = 4
MOST_GROUPS = 20


def run(trial: Trial) -> Finding:
    examples, moves = trial.study.examples, trial.moves
    columns = [
        *examples.by,
        *([examples.group] if examples.group and len(examples.group.values) <= MOST_GROUPS else []),
    ]
    if not columns:
        return not_run(f"No groups were declared. Name columns (--by), or give at most {MOST_GROUPS} groups.")
    # Each half is tested with the other's candidate, so that every group is tested on rows that were not fitted.
    other = Trial(trial.study, trial.split.mirrored(trial.study), trial.site, trial.plan)
    moves = moves.joined(other.moves)
    carried, whole = np.concatenate([trial.carried, other.carried]), np.concatenate([trial.whole, other.whole])
    replicas, thin = [], 0
    for column in columns:
        for code, value in enumerate(column.values):
            items = np.flatnonzero(column.codes[trial.study.anchors(moves)] == code)
            if len(np.unique(moves.unit[items])) < FEWEST_UNITS:
                thin += 1
            else:
                replicas.append(Replica.of(f"{column.name} = {value}", moves.take(items), carried[items], whole[items]))
    return compare(trial, replicas, "groups", f" {thin} more had too few examples to test." if thin else "")
