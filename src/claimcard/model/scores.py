"""What a predictor returned, as `[rows, outputs]`, and what those numbers mean. What is ambiguous is refused."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from claimcard.core.arrays import Flags, Floats, is_tensor, to_floats, to_numpy
from claimcard.core.errors import InputError, listing
from claimcard.data.tables import is_frame

LARGEST_LOGIT = 100
MOST_LABELS = 20
SCORES = "Return the scores behind them, as predict_proba does, or one decision as True or False"
OWN_DECISION = (
    "Give the threshold that you deploy, or pass a function that returns the deployed decision, as in "
    "lambda rows: model.predict(rows) == 'approve'"
)


class Scores(NamedTuple):
    """`[rows, outputs]`, and the outputs' names if they came with any.

    Attributes:
        are_truths: Whether they were True and False.
        is_ordered: Whether the names' order is the model's own. A list of labels is sorted by score, and has none.
    """

    values: Floats
    names: list[str] | None = None
    are_truths: bool = False
    is_ordered: bool = True


def scores_of(result: Any, rows: int) -> Scores:
    is_ordered = True
    if isinstance(result, list | tuple) and result and _is_named(result[0]):
        is_ordered = isinstance(result[0], Mapping) and len({tuple(row) for row in result}) == 1
        result = _by_name([_named_scores(row) for row in result], is_ordered)

    names = None
    if is_frame(result):
        names = list(map(str, result.columns))
        result = result.to_numpy()
    elif isinstance(result, Mapping):
        names = list(map(str, result))
        columns = [array_of(column) for column in result.values()]
        if not columns or any(column.shape != (rows,) or column.dtype.kind not in "biuf" for column in columns):
            raise InputError(
                f"The model returns {listing(result)}, which are not one number each for every input. Say which to "
                "measure, as in Subject(model, score=lambda result: result[name])."
            )
        result = np.stack(columns, axis=1)

    values = array_of(result)
    if values.dtype.kind in "US":
        raise InputError(
            f"The model returns labels, such as {str(values.flat[0])!r:.40}. {SCORES}: "
            f"lambda rows: model.predict(rows) == {str(values.flat[0])!r:.40}."
        )
    if values.dtype.kind not in "biuf":
        raise InputError(f"The model returns a {type(result).__name__}. Return numbers, [examples, outputs].")
    if values.shape[:1] != (rows,) or sum(size > 1 for size in values.shape[1:]) > 1 or not values.size:
        raise InputError(
            f"For {rows} inputs the model returned {list(values.shape)}, and not [examples, outputs]. It is given a "
            "whole batch at once. Return a row for each input, or pass Subject(model, score=function)."
        )
    return Scores(values.reshape(rows, -1).astype(float), names, values.dtype.kind == "b", is_ordered)


def array_of(value: Any) -> np.ndarray[Any, Any]:
    if is_tensor(value):
        return to_floats(value) if value.is_floating_point() else to_numpy(value)
    if sparse.issparse(value):
        return value.toarray()
    try:
        array = np.asarray(value)
        return np.array(array.tolist()) if array.dtype == object else array
    except ValueError as error:
        raise InputError(
            "The model returns several things of different sizes. Say which to measure, as in "
            "Subject(model, score=lambda result: result[0])."
        ) from error


def _is_named(row: Any) -> bool:
    return isinstance(row, Mapping) or (isinstance(row, list) and bool(row) and isinstance(row[0], Mapping))


def _named_scores(row: Any) -> dict[str, float]:
    """One input's `{name: score}`, or its list of `{"label": name, "score": score}`, as a text pipeline gives."""
    if isinstance(row, list) and len(row) > 1 and all(entry.keys() >= {"label", "score"} for entry in row):
        return {str(entry["label"]): entry["score"] for entry in row}
    if isinstance(row, Mapping) and "label" not in row and all(isinstance(score, Real) for score in row.values()):
        return {str(name): score for name, score in row.items()}
    raise InputError(
        f"For an input the model returns {row!r:.80}, which is not a score for every class. Return those (for a "
        "transformers pipeline, pass top_k=None), or say what to measure with Subject(model, score=function)."
    )


def _by_name(rows: list[dict[str, float]], is_ordered: bool) -> dict[str, list[float]]:
    if any(row.keys() != rows[0].keys() for row in rows):
        raise InputError("The model scores other classes for some inputs than for others. Return a score for each.")
    return {name: [row[name] for row in rows] for name in (rows[0] if is_ordered else sorted(rows[0]))}


def inferred_kind(scores: Scores) -> str:
    """The kind of output that nobody declared, from the outputs on all the examples."""
    values = scores.values
    count = values.shape[1]
    bounded = bool(((values >= 0) & (values <= 1)).all())
    sums_to_one = np.allclose(values.sum(1), 1, atol=1e-3)
    if scores.are_truths:
        return "probabilities" if count == 1 or sums_to_one else "multilabel"
    if count > 1 and bounded and sums_to_one:
        return "probabilities"

    distinct = np.unique(values)
    if count == 1 and 1 < len(distinct) <= MOST_LABELS and (distinct == distinct.round()).all():
        raise InputError(
            f"The model returns only {listing(map(int, distinct))}, which may be labels. {SCORES}. If they are "
            "amounts, say so: Subject(model, output='value') or --output value."
        )
    if bounded:
        raise _undeclared("lie between 0 and 1", "multilabel" if count > 1 else "probabilities")
    # Prices or ages that were read as logits would all look like certainty, and hide any effect.
    if abs(values).max() > LARGEST_LOGIT or (values >= 0).all() or (count == 1 and (values < 0).all()):
        raise _undeclared(f"lie between {values.min():.3g} and {values.max():.3g}", "value")
    return "logits"


def _undeclared(found: str, likely: str) -> InputError:
    others = ", ".join(kind for kind in ("probabilities", "logits", "multilabel", "value") if kind != likely)
    return InputError(
        f"All of the model's outputs {found}, which does not tell what they are. Say so: "
        f"Subject(model, output={likely!r}) or --output {likely} (or {others})."
    )


def labels_of(result: Any, rows: int) -> np.ndarray[Any, Any]:
    """`[rows, labels]`, from what a model's `predict` returned. Of several arrays, the first that may be labels."""
    parts = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple) else ()
    arrays = [array for array in map(array_of, parts) if array.shape[:1] == (rows,)]
    arrays.sort(key=lambda array: (array.dtype.kind == "f", _has_fractions(array)))
    labels = arrays[0] if arrays else array_of(result)
    if labels.shape[:1] != (rows,) or not (labels.dtype != object or isinstance(labels.flat[0], Hashable)):
        raise InputError(f"For {rows} inputs the model's predict does not return one label each. {OWN_DECISION}.")
    return labels.reshape(rows, -1)


def _has_fractions(labels: np.ndarray[Any, Any]) -> bool:
    return labels.dtype.kind == "f" and bool((labels != labels.round()).any())


def decisions_from(
    labels: np.ndarray[Any, Any],
    count: int,
    scores: Callable[[], Floats],
    known: dict[Any, int],
    classes: Sequence[Any] = (),
) -> Flags | None:
    """`[rows, count]`, from `labels_of`. None if those are scores again.

    Args:
        count: The number of outputs. One output has the classes no and yes.
        scores: Gives the outputs for the same rows, which tell the class of a label such as "deny" or -1.
        known: The class of each label that the model has given so far. New labels are added, so all calls agree.
        classes: The model's own, if it lists them.
    """
    width = max(count, 2)
    may_be_scores = labels.dtype.kind == "f" and not (classes and np.isin(labels, classes).all())
    if may_be_scores and (_has_fractions(labels) or (not classes and len(np.unique(labels)) > width)):
        return None  # As with Keras.
    if labels.shape[1] == count > 1 and labels.dtype.kind in "biuf":  # A yes or a no for each label.
        return labels > 0
    cells = labels[:, 0].tolist()
    given = list(dict.fromkeys([*known, *cells]))
    listed = list(classes or range(width))
    is_listed = [label in listed for label in given]
    # A word beside the model's own classes is a further outcome, such as "review".
    has_more = len(given) > width or (labels.dtype.kind in "USO" and any(is_listed) and not all(is_listed))
    if has_more or len(listed) != width or labels.shape[1] > 1:
        raise InputError(
            f"The model's predict gives {listing(dict.fromkeys(labels.ravel().tolist()), 4)}, and its {count} "
            f"score(s) are for {listing(listed, 4)}. {OWN_DECISION}."
        )
    if all(is_listed):
        known |= {label: listed.index(label) for label in given}
    elif new := given[len(known) :]:
        values = scores()
        if count == 1:
            values = np.hstack([0 * values + 0.5 * ((values >= 0) & (values <= 1)).all(), values])
        # Each new label takes the free class that its rows score highest.
        free = [each for each in range(width) if each not in known.values()]
        means = [values[labels[:, 0] == label][:, free].mean(0) for label in new]
        _, chosen = linear_sum_assignment(np.nan_to_num(means), maximize=True)
        known |= {label: free[place] for label, place in zip(new, chosen, strict=True)}
    return (np.array([known[cell] for cell in cells])[:, None] == np.arange(width))[:, -count:]
