"""Cross-validated probes, split by group and scored within labels."""

from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field
from scipy import special
from scipy.stats import rankdata

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.errors import InputError
from claimcard.core.stats import codes, means_by, ratio, split_groups, stream, within
from claimcard.evidence.targets import Targets, prepared, rounding_level
from claimcard.report.document import Blocks, Document, Paragraph, Table
from claimcard.report.result import NestedResult

# MERGED: The result of a probe.


class Decoding(NestedResult):
    """How well a probe reads a concept on held-out rows.

    Attributes:
        auc: With more than two concept values, that of the value best told from the rest.
        low, high: Its 95% interval.
        shuffled_auc: The same probe's AUC on shuffled concept values.
        probe: The kind of probe.
        penalty: The L2 penalty, as a multiple of the states' mean eigenvalue.
        examples: The number of rows.
        folds: The number of folds of the cross-validation.
    """

    kind: Literal["decoding"] = Field(default="decoding", exclude=True)
    auc: float
    low: float
    high: float
    shuffled_auc: float
    probe: str
    penalty: float
    examples: int
    folds: int

    @property
    def description(self) -> str:
        """The probe and its settings, in a line."""
        return (
            f"{self.probe}, L2 {self.penalty:g} × the mean eigenvalue, {self.examples:,} examples, {self.folds} folds"
        )

    @property
    def decodable(self) -> bool:
        """Whether the AUC is above 0.6, and its interval above chance."""
        return self.auc > 0.6 and self.low > 0.5

    def _document(self) -> Document:
        return _decoding_document(self)


def _decoding_document(found: Decoding) -> Document:
    answer = "Yes" if found.decodable else "Not clearly"
    row = [f"{found.auc:.2f}", f"{found.low:.2f} to {found.high:.2f}", f"{found.shuffled_auc:.2f}"]
    limit = "A probe shows that the activations encode the concept. Only an audit shows that the model uses it."
    blocks: Blocks = [
        f"{answer}: its AUC on held-out examples is {found.auc:.2f}, where 0.5 is chance and 1 is perfect.",
        Paragraph(limit, "callout"),
        Table(["AUC", "95% interval", "With the concept shuffled"], [row], 0, "Held-out examples"),
        Paragraph(f"The probe: {found.description}.", "note"),
    ]
    return Document("Can a probe read the concept?", blocks)


FOLDS = 5
PENALTIES = np.array([1e-6, 1e-4, 1e-2, 0.3, 10.0])


def linear_probe(
    states: Any, concept: Any, label: Any = None, group: Any = None, *, numeric: bool = False, seed: int = 0
) -> Decoding:
    """Can a linear readout tell the concept from the states, beyond what the label tells?

    Args:
        states: `[n, d]`.
        concept: Each row's concept value.
        label: Each row's task label. The probe is fitted and scored within labels.
        group: Pair ids or templates, so that related rows never straddle a split.
        numeric: Whether the concept is a quantity, and not a set of categories.
        seed: Chooses the folds and the shuffle.

    Returns:
        The held-out AUC with its interval, beside the same for a shuffled concept.

    Raises:
        InputError: If the concept has one value, the label fixes it, or all rows are in one group.

    Examples:
        >>> cc.linear_probe(inputs, scanner).auc
        1.0
    """
    return probe(*prepared(states, concept, label, group, numeric), seed)


def ridge(train: Floats, targets: Floats, test: Floats) -> Floats:
    """Predictions `[penalties, test rows, targets]` from one factorisation. Penalties scale the mean eigenvalue."""
    # With more features than rows, the dual form factors the smaller matrix, and its weights belong to the rows.
    is_dual = train.shape[1] > len(train)
    if is_dual:
        gram = train @ train.T
        right_side = targets
        test = test @ train.T
    else:
        gram = train.T @ train
        right_side = train.T @ targets
    eigenvalues, vectors = np.linalg.eigh(gram)
    penalised = np.maximum(eigenvalues, 0) + PENALTIES[:, None] * eigenvalues.mean()  # [penalties, eigenvalues]
    shrink = ratio(np.ones(1), penalised)
    weights = vectors @ (shrink[:, :, None] * (vectors.T @ right_side))
    return test @ weights


def probe(states: Floats, targets: Targets, seed: int, name: str = "ridge") -> Decoding:
    """Score ridge regression on the concept, and on the concept shuffled within labels."""
    folds = min(FOLDS, len(np.unique(targets.group)))
    if folds < 2:
        raise InputError("All the examples are in one group, so none can be held out. Use finer groups, or none.")
    fold = split_groups(targets.group, folds, stream(seed, "folds"), targets.cells)
    control = targets.shuffled(stream(seed, "shuffled probe"))
    both = np.hstack([targets.values, control.values])
    if np.linalg.norm(within(targets.label, states)) <= rounding_level(states):
        states = np.zeros_like(states)  # A probe would magnify rounding into a signal.
    predicted, truth = _out_of_fold(states, both, targets.label, fold)
    columns = targets.values.shape[1]  # The concept's come first, and then the control's.
    scores, penalty = _best_penalty(predicted[..., :columns], truth[:, :columns], fold)
    control_scores, _ = _best_penalty(predicted[..., columns:], truth[:, columns:], fold)
    auc, low, high = best_auc(scores, targets)
    shuffled_auc, _, _ = best_auc(control_scores, control)
    return Decoding(
        auc=auc,
        low=low,
        high=high,
        shuffled_auc=shuffled_auc,
        probe=name,
        penalty=PENALTIES[penalty],
        examples=len(states),
        folds=folds,
    )


def _out_of_fold(states: Floats, values: Floats, label: Indices, fold: Indices) -> tuple[Floats, Floats]:
    """Held-out predictions and their truth. Label means come from the training rows alone, so nothing leaks."""
    predicted = np.zeros((len(PENALTIES), *values.shape))
    truth = np.zeros_like(values)
    for index in range(fold.max() + 1):
        test = fold == index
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
    errors = ((predicted - truth) ** 2).sum(-1)  # [penalties, rows]
    chosen = np.array([errors[:, fold != index].sum(1).argmin() for index in range(fold.max() + 1)])
    return predicted[chosen[fold], np.arange(len(fold))], int(np.bincount(chosen).argmax())


def best_auc(scores: Floats, targets: Targets) -> tuple[float, float, float]:
    """The largest AUC among the columns of `scores`, with bounds that allow for that choice."""
    found = [auc_within(column, classes, targets) for column, classes in zip(scores.T, targets.classes.T, strict=True)]
    auc, error = np.array(found).T
    groups = len(np.unique(targets.group))
    # The largest of several AUCs is biased upward, so the lower bound takes a Bonferroni quantile of t.
    plain, strict = special.stdtrit(max(groups - 1, 1), [0.975, 1 - 0.025 / len(auc)])
    # A perfect score has no spread, yet mistakes on up to 3/groups of the examples could have gone unseen.
    low = min((auc - strict * error).max(), 1 - 1.5 / groups)
    high = (auc + plain * error).max()
    return float(auc.max()), float(max(low, 0)), float(min(high, 1))


class _Placements(NamedTuple):
    """The rows of one label, placed among those of the other class. Either kind of placement averages to the AUC.

    Attributes:
        beats: For each positive, the share of negatives that score lower.
        beaten: For each negative, the share of positives that score higher.
    """

    weight: float
    positives: Indices
    negatives: Indices
    beats: Floats
    beaten: Floats


def _placements(scores: Floats, positives: Indices, negatives: Indices) -> _Placements:
    # A row's rank among all, less its rank in its own class, counts the rows of the other class below it.
    ranks = rankdata(scores[np.concatenate([positives, negatives])])
    beats = (ranks[: len(positives)] - rankdata(scores[positives])) / len(negatives)
    beaten = 1 - (ranks[len(positives) :] - rankdata(scores[negatives])) / len(positives)
    weight = len(positives) * len(negatives) / len(ranks)
    return _Placements(weight, positives, negatives, beats, beaten)


def auc_within(scores: Floats, positive: Flags, targets: Targets) -> tuple[float, float]:
    """The AUC among rows that share a label, and its standard error over groups (DeLong's, clustered)."""
    by_label = np.argsort(targets.label, kind="stable")
    boundaries = np.cumsum(np.bincount(targets.label))[:-1]
    strata = []
    for rows in np.split(by_label, boundaries):
        positives = rows[positive[rows]]
        negatives = rows[~positive[rows]]
        if len(positives) and len(negatives):
            strata.append(_placements(scores, positives, negatives))
    if not strata:
        raise InputError("The label fixes the concept, so nothing can be told within labels. Leave the label out.")
    total_weight = sum(stratum.weight for stratum in strata)
    auc = sum(stratum.weight * stratum.beats.mean() for stratum in strata) / total_weight

    # The AUC's error is, to first order, the sum of each row's influence. Groups are independent, and rows are not.
    influence = np.zeros(len(scores))
    for weight, positives, negatives, beats, beaten in strata:
        influence[positives] = weight / total_weight * (beats - auc) / len(positives)
        influence[negatives] = weight / total_weight * (beaten - auc) / len(negatives)
    by_group = np.bincount(codes(targets.group), influence)
    if len(by_group) < 2:
        return float(auc), 0.5
    return float(auc), float(np.sqrt(len(by_group) * by_group.var(ddof=1)))


# MERGED: A probe that can read codes which no linear one can, such as a magnitude or an exclusive or.


MOST_ROWS = 2000
COMPONENTS = 16


def quadratic_probe(states: Floats, targets: Targets, seed: int) -> Decoding:
    """Ridge on the leading principal components, whitened, and on all their products."""
    parts = int(np.ceil(len(states) / MOST_ROWS))
    if 1 < parts <= len(np.unique(targets.group)) // 10:
        part = split_groups(targets.group, parts, stream(seed, "nonlinear probe"), targets.cells)
        rows = np.flatnonzero(part == 0)
        states, targets = states[rows], targets.take(rows)
    # The components use no concept value, so finding them on all the rows leaks nothing.
    left, sizes, _ = np.linalg.svd(states - states.mean(0), full_matrices=False)
    white = (left[:, sizes > 1e-5 * sizes[0]] * np.sqrt(len(states)))[:, :COMPONENTS]
    first, second = np.triu_indices(white.shape[1])
    features = np.hstack([np.zeros((len(states), 1)), white, white[:, first] * white[:, second]])
    return probe(features, targets, seed, f"quadratic ridge on {white.shape[1]} principal components")
