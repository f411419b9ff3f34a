"""Cross-validated probes, split by group and scored within labels."""

from typing import Any

import numpy as np
from scipy import special
from scipy.stats import rankdata

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.errors import InputError
from claimcard.core.stats import codes, means_by, ratio, split_groups, stream, within
from claimcard.geometry.records import Decoding
from claimcard.geometry.targets import Targets, prepared, rounding_level

FOLDS = 5
PENALTIES = np.array([1e-6, 1e-4, 1e-2, 0.3, 10.0])


def linear_probe(
    states: Any, concept: Any, label: Any = None, group: Any = None, *, numeric: bool = False, seed: int = 0
) -> Decoding:
    """Can a linear readout tell the concept from `states`, `[n, d]`, beyond what the label tells?

    Pass pair ids or templates as `group`, so that related rows never straddle a split.
    """
    return probe(*prepared(states, concept, label, group, numeric), seed)


def ridge(train: Floats, targets: Floats, test: Floats) -> Floats:
    """Predictions `[penalties, test rows, targets]` from one factorisation. Penalties scale the mean eigenvalue."""
    wide = train.shape[1] > len(train)
    eigenvalues, vectors = np.linalg.eigh(train @ train.T if wide else train.T @ train)
    fitted = vectors.T @ (targets if wide else train.T @ targets)
    shrink = ratio(np.ones(1), np.maximum(eigenvalues, 0) + PENALTIES[:, None] * eigenvalues.mean())
    weights = vectors @ (shrink[:, :, None] * fitted)
    return (test @ train.T if wide else test) @ weights


def probe(states: Floats, targets: Targets, seed: int, name: str = "ridge") -> Decoding:
    """Score ridge regression on the concept, and on the concept shuffled within labels."""
    folds = min(FOLDS, len(np.unique(targets.group)))
    if folds < 2:
        raise InputError("All the examples are in one group, so none can be held out. Use finer groups, or none.")
    fold = split_groups(targets.group, folds, stream(seed, "folds"), targets.cells)
    control = targets.shuffled(stream(seed, "shuffled probe"))
    both = np.hstack([targets.values, control.values])
    if np.linalg.norm(within(targets.label, states)) <= rounding_level(states):
        states = np.zeros_like(states)
    predicted, truth = _out_of_fold(states, both, targets.label, fold)
    real, shuffled = (
        _best_penalty(part, wanted, fold)
        for part, wanted in zip(np.split(predicted, 2, axis=-1), np.split(truth, 2, axis=-1), strict=True)
    )
    auc, low, high = best_auc(real[0], targets)
    return Decoding(
        auc=auc,
        low=low,
        high=high,
        shuffled_auc=best_auc(shuffled[0], control)[0],
        probe=name,
        penalty=PENALTIES[real[1]],
        examples=len(states),
        folds=folds,
    )


def _out_of_fold(states: Floats, values: Floats, label: Indices, fold: Indices) -> tuple[Floats, Floats]:
    """Held-out predictions and their truth. Label means come from the training rows alone, so nothing leaks."""
    predicted, truth = np.zeros((len(PENALTIES), *values.shape)), np.zeros_like(values)
    for test in (fold == index for index in range(fold.max() + 1)):
        known, truth[test] = _centred(values, label, test)
        seen, unseen = _centred(states, label, test)
        predicted[:, test] = ridge(seen, known, unseen)
        del seen, unseen  # Before the next fold's are made: they are as large as the states.
    return predicted, truth


def _centred(values: Floats, label: Indices, test: Flags) -> tuple[Floats, Floats]:
    """The training rows and the test rows, less the training rows' mean for their label."""
    train = values[~test]
    means = means_by(label[~test], train, label.max() + 1)
    for part, own in zip(np.array_split(train, 16), np.array_split(label[~test], 16), strict=True):
        part -= means[own]  # In parts, to make no further copy of the states.
    return train, values[test] - means[label[test]]


def _best_penalty(predicted: Floats, truth: Floats, fold: Indices) -> tuple[Floats, int]:
    """Each fold's predictions at the penalty that did best on the other folds, and the commonest such penalty."""
    errors = ((predicted - truth) ** 2).sum(-1)
    chosen = np.array([errors[:, fold != index].sum(1).argmin() for index in range(fold.max() + 1)])
    return predicted[chosen[fold], np.arange(len(fold))], int(np.bincount(chosen).argmax())


def best_auc(scores: Floats, targets: Targets) -> tuple[float, float, float]:
    """The largest AUC among the columns of `scores`, with bounds that allow for that choice."""
    found = [auc_within(column, classes, targets) for column, classes in zip(scores.T, targets.classes.T, strict=True)]
    auc, error = np.array(found).T
    groups = len(np.unique(targets.group))
    plain, strict = special.stdtrit(max(groups - 1, 1), [0.975, 1 - 0.025 / len(auc)])
    # A perfect score has no spread, yet mistakes on up to 3/groups of the examples could have gone unseen.
    low = min((auc - strict * error).max(), 1 - 1.5 / groups)
    return float(auc.max()), float(max(low, 0)), float(min((auc + plain * error).max(), 1))


def auc_within(scores: Floats, positive: Flags, targets: Targets) -> tuple[float, float]:
    """The AUC among rows that share a label, and its standard error over groups (DeLong's, clustered)."""
    parts = []
    for rows in np.split(np.argsort(targets.label, kind="stable"), np.cumsum(np.bincount(targets.label))[:-1]):
        ones, zeros = rows[positive[rows]], rows[~positive[rows]]
        if len(ones) and len(zeros):
            ranks = rankdata(scores[np.concatenate([ones, zeros])])
            beats = (ranks[: len(ones)] - rankdata(scores[ones])) / len(zeros)
            beaten = 1 - (ranks[len(ones) :] - rankdata(scores[zeros])) / len(ones)
            parts.append((len(ones) * len(zeros) / len(rows), ones, zeros, beats, beaten))
    if not parts:
        raise InputError("The label fixes the concept, so nothing can be told within labels. Leave the label out.")
    total = sum(part[0] for part in parts)
    auc = sum(weight * beats.mean() for weight, _, _, beats, _ in parts) / total
    influence = np.zeros(len(scores))
    for weight, ones, zeros, beats, beaten in parts:
        influence[ones] = weight / total * (beats - auc) / len(ones)
        influence[zeros] = weight / total * (beaten - auc) / len(zeros)
    by_group = np.bincount(codes(targets.group), influence)
    return float(auc), float(np.sqrt(len(by_group) * by_group.var(ddof=1))) if len(by_group) > 1 else 0.5
