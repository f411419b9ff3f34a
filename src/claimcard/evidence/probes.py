"""Cross-validated linear and quadratic probes, split by group and scored within labels."""

from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field
from scipy import special
from scipy.stats import rankdata

from claimcard.core import linalg
from claimcard.core.arrays import Flags, Floats, Indices, to_floats
from claimcard.core.errors import InputError
from claimcard.core.linalg import Matrix
from claimcard.core.stats import codes, means_by, ratio, split_groups, stream, within
from claimcard.evidence.targets import Targets, prepare_probe_inputs, rounding_level
from claimcard.report.document import Blocks, Document, Paragraph, Table
from claimcard.report.result import NestedResult

FOLDS = 5
PENALTIES = np.array([1e-6, 1e-4, 1e-2, 0.3, 10.0])
QUADRATIC_MAX_ROWS = 2000
QUADRATIC_COMPONENTS = 16


class Decoding(NestedResult):
    """How well a probe decodes a concept on held-out rows.

    Attributes:
        auc: The held-out AUC. With more than two concept values, the best one-vs-rest AUC.
        low, high: The 95% interval of the AUC.
        shuffled_auc: The same probe's AUC on shuffled concept values.
        probe: The kind of probe.
        penalty: The L2 penalty, as a multiple of the activations' mean eigenvalue.
        examples: The number of rows.
        folds: The number of cross-validation folds.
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
        """A one-line description of the probe and its settings."""
        return (
            f"{self.probe}, L2 {self.penalty:g} × the mean eigenvalue, {self.examples:,} examples, {self.folds} folds"
        )

    @property
    def decodable(self) -> bool:
        """Whether the AUC is above 0.6 and its lower bound is above chance."""
        return self.auc > 0.6 and self.low > 0.5

    def _document(self) -> Document:
        answer = "Yes" if self.decodable else "Not clearly"
        row = [f"{self.auc:.2f}", f"{self.low:.2f} to {self.high:.2f}", f"{self.shuffled_auc:.2f}"]
        limit = "A probe shows that the activations encode the concept. Only an audit shows that the model uses it."
        blocks: Blocks = [
            f"{answer}: its AUC on held-out examples is {self.auc:.2f}, where 0.5 is chance and 1 is perfect.",
            Paragraph(limit, "callout"),
            Table(["AUC", "95% interval", "With the concept shuffled"], [row], 0, "Held-out examples"),
            Paragraph(f"The probe: {self.description}.", "note"),
        ]
        return Document("Can a probe decode the concept?", blocks)


def linear_probe(
    states: Any, concept: Any, label: Any = None, group: Any = None, *, numeric: bool = False, seed: int = 0
) -> Decoding:
    """Test whether a linear probe can predict the concept from activations, controlling for the label.

    Args:
        states: The activations, `[n, d]`.
        concept: Each row's concept value.
        label: Each row's task label. The probe is fitted and scored within labels.
        group: Pair ids or templates, so that related rows stay in the same fold.
        numeric: Whether the concept is numeric rather than categorical.
        seed: The seed for the folds and the shuffle.

    Returns:
        The held-out AUC with its interval, and the AUC for a shuffled concept.

    Raises:
        InputError: If the concept has one value, the label determines it, or all rows are in one group.

    Examples:
        >>> cc.linear_probe(inputs, scanner).auc
        1.0
    """
    return probe(*prepare_probe_inputs(states, concept, label, group, numeric), seed)


def ridge(train: Matrix, targets: Floats, test: Matrix) -> Floats:
    """Fit ridge regression at every penalty from one factorisation, and predict `[penalties, test rows, targets]`.

    The penalties are multiples of the mean eigenvalue.
    """
    train = linalg.placed(train)
    values = linalg.beside(train, targets)
    # With more features than rows, the dual form factorises the smaller matrix and has one weight per row.
    is_dual = train.shape[1] > len(train)
    eigenvalues, vectors = linalg.library_of(train).linalg.eigh(train @ train.T if is_dual else train.T @ train)
    eigenvalues = to_floats(eigenvalues)
    penalised = np.maximum(eigenvalues, 0) + PENALTIES[:, None] * eigenvalues.mean()  # [penalties, eigenvalues]
    shrink = linalg.beside(train, ratio(np.ones(1), penalised).T)
    projected = vectors.T @ (values if is_dual else train.T @ values)
    weights = vectors @ (shrink[:, :, None] * projected[:, None]).reshape(len(vectors), -1)
    predicted = linalg.beside(train, test) @ (train.T @ weights if is_dual else weights)
    return to_floats(predicted).reshape(len(test), len(PENALTIES), -1).swapaxes(0, 1)


def probe(states: Floats, targets: Targets, seed: int, name: str = "ridge") -> Decoding:
    """Cross-validate ridge regression on the concept, and on a control that is shuffled within labels."""
    folds = min(FOLDS, len(np.unique(targets.group)))
    if folds < 2:
        raise InputError("All the examples are in one group, so none can be held out. Use finer groups, or none.")
    fold = split_groups(targets.group, folds, stream(seed, "folds"), targets.cells)
    control = targets.shuffled(stream(seed, "shuffled probe"))
    both = np.hstack([targets.values, control.values])
    if np.linalg.norm(within(targets.label, states)) <= rounding_level(states):
        states = np.zeros_like(states)  # A probe would amplify rounding error into a signal.
    predicted, truth = _out_of_fold(states, both, targets.label, fold)
    columns = targets.values.shape[1]  # The concept's columns come first, then the control's.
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
    """Return out-of-fold predictions and targets. Label means use only the training rows, to avoid leakage."""
    predicted = np.zeros((len(PENALTIES), *values.shape))
    truth = np.zeros_like(values)
    for index in range(fold.max() + 1):
        test = fold == index
        train_values, truth[test] = _centred(values, label, test)
        train_states, test_states = _centred(states, label, test)
        predicted[:, test] = ridge(train_states, train_values, test_states)
        del train_states, test_states  # Free them before the next fold's copies are allocated.
    return predicted, truth


def _centred(values: Floats, label: Indices, test: Flags) -> tuple[Floats, Floats]:
    """Return the training and test rows, each minus the training mean of its label."""
    train = values[~test]
    means = means_by(label[~test], train, label.max() + 1)
    for chunk, chunk_labels in zip(np.array_split(train, 16), np.array_split(label[~test], 16), strict=True):
        chunk -= means[chunk_labels]  # In chunks, to avoid another copy of the activations.
    return train, values[test] - means[label[test]]


def _best_penalty(predicted: Floats, truth: Floats, fold: Indices) -> tuple[Floats, int]:
    """Return each fold's predictions at the best penalty on the other folds, and the most often chosen penalty."""
    errors = ((predicted - truth) ** 2).sum(-1)  # [penalties, rows]
    chosen = np.array([errors[:, fold != index].sum(1).argmin() for index in range(fold.max() + 1)])
    return predicted[chosen[fold], np.arange(len(fold))], int(np.bincount(chosen).argmax())


def best_auc(scores: Floats, targets: Targets) -> tuple[float, float, float]:
    """Return the largest AUC among the columns of `scores`, with bounds corrected for that selection."""
    aucs = [auc_within(column, classes, targets) for column, classes in zip(scores.T, targets.classes.T, strict=True)]
    auc, error = np.array(aucs).T
    groups = len(np.unique(targets.group))
    # The largest of several AUCs is biased upward, so the lower bound uses a Bonferroni-corrected t quantile.
    plain, strict = special.stdtrit(max(groups - 1, 1), [0.975, 1 - 0.025 / len(auc)])
    # A perfect AUC has zero variance, but by the rule of three an error rate of 3 / groups could go unobserved.
    low = min((auc - strict * error).max(), 1 - 1.5 / groups)
    high = (auc + plain * error).max()
    return float(auc.max()), float(max(low, 0)), float(min(high, 1))


class _Placements(NamedTuple):
    """DeLong's placement values for the rows of one label. The mean of either array is the AUC.

    Attributes:
        beats: For each positive, the fraction of negatives that score lower.
        beaten: For each negative, the fraction of positives that score higher.
    """

    weight: float
    positives: Indices
    negatives: Indices
    beats: Floats
    beaten: Floats


def _placements(scores: Floats, positives: Indices, negatives: Indices) -> _Placements:
    # A row's overall rank minus its rank within its class counts the rows of the other class below it.
    ranks = rankdata(scores[np.concatenate([positives, negatives])])
    beats = (ranks[: len(positives)] - rankdata(scores[positives])) / len(negatives)
    beaten = 1 - (ranks[len(positives) :] - rankdata(scores[negatives])) / len(positives)
    weight = len(positives) * len(negatives) / len(ranks)
    return _Placements(weight, positives, negatives, beats, beaten)


def auc_within(scores: Floats, positive: Flags, targets: Targets) -> tuple[float, float]:
    """Return the AUC within labels, and its standard error (DeLong's method, clustered by group)."""
    by_label = np.argsort(targets.label, kind="stable")
    boundaries = np.cumsum(np.bincount(targets.label))[:-1]
    strata = []
    for rows in np.split(by_label, boundaries):
        positives = rows[positive[rows]]
        negatives = rows[~positive[rows]]
        if len(positives) and len(negatives):
            strata.append(_placements(scores, positives, negatives))
    if not strata:
        raise InputError("The label determines the concept, so it cannot be probed within labels. Leave the label out.")
    total_weight = sum(stratum.weight for stratum in strata)
    auc = sum(stratum.weight * stratum.beats.mean() for stratum in strata) / total_weight

    # To first order, the AUC's error is the sum of the rows' influences. Only groups are independent.
    influence = np.zeros(len(scores))
    for weight, positives, negatives, beats, beaten in strata:
        influence[positives] = weight / total_weight * (beats - auc) / len(positives)
        influence[negatives] = weight / total_weight * (beaten - auc) / len(negatives)
    by_group = np.bincount(codes(targets.group), influence)
    if len(by_group) < 2:
        return float(auc), 0.5
    return float(auc), float(np.sqrt(len(by_group) * by_group.var(ddof=1)))


def quadratic_probe(states: Floats, targets: Targets, seed: int) -> Decoding:
    """Probe with ridge regression on the whitened leading principal components and their pairwise products.

    This decodes encodings that a linear probe cannot, such as a magnitude or an XOR.
    """
    parts = int(np.ceil(len(states) / QUADRATIC_MAX_ROWS))
    if 1 < parts <= len(np.unique(targets.group)) // 10:
        part = split_groups(targets.group, parts, stream(seed, "nonlinear probe"), targets.cells)
        rows = np.flatnonzero(part == 0)
        states, targets = states[rows], targets.take(rows)
    # PCA does not use the concept, so fitting it on all rows causes no leakage.
    left, singular_values, _ = linalg.svd(states - states.mean(0))
    whitened = (left[:, singular_values > 1e-5 * singular_values[0]] * np.sqrt(len(states)))[:, :QUADRATIC_COMPONENTS]
    first, second = np.triu_indices(whitened.shape[1])
    features = np.hstack([np.zeros((len(states), 1)), whitened, whitened[:, first] * whitened[:, second]])
    return probe(features, targets, seed, f"quadratic ridge on {whitened.shape[1]} principal components")
