"""Converting a predictor's result to `[rows, outputs]` and inferring its kind. Ambiguous results raise an error."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from claimcard.core.arrays import Flags, Floats, is_tensor, slices, to_floats, to_numpy
from claimcard.core.errors import InputError, listing
from claimcard.data.coded import Coded
from claimcard.data.tables import is_frame

MAX_LOGIT = 100
MAX_LABELS = 20
SCORES_REMEDY = "Return the underlying scores, as predict_proba does, or one decision as True or False"
DECISION_REMEDY = (
    "Give the threshold that you deploy, or pass a function that returns the deployed decision, as in "
    "lambda rows: model.predict(rows) == 'approve'"
)


class Scores(NamedTuple):
    """Scores as `[rows, outputs]`, with the outputs' names if the model provided them.

    Attributes:
        is_boolean: Whether the model returned True and False.
        is_ordered: Whether the names are in the model's own order. A list of labels that is sorted by score is not.
    """

    values: Floats
    names: list[str] | None = None
    is_boolean: bool = False
    is_ordered: bool = True


def scores_of(result: Any, rows: int) -> Scores:
    is_ordered = True
    if isinstance(result, list | tuple) and result and _is_named(result[0]):
        is_ordered = isinstance(result[0], Mapping) and len({tuple(row) for row in result}) == 1
        result = _columns_by_name([_named_scores(row) for row in result], is_ordered)

    names = None
    if is_frame(result):
        names = list(map(str, result.columns))
        result = result.to_numpy()
    elif isinstance(result, Mapping):
        names = list(map(str, result))
        columns = [array_of(column) for column in result.values()]
        if not columns or any(column.shape != (rows,) or column.dtype.kind not in "biuf" for column in columns):
            raise InputError(
                f"The model returns {listing(result)}, which do not each hold one number per input. Specify which to "
                "measure, as in Subject(model, score=lambda result: result[name])."
            )
        result = np.stack(columns, axis=1)

    values = array_of(result)
    if values.dtype.kind in "US":
        raise InputError(
            f"The model returns labels, such as {str(values.flat[0])!r:.40}. {SCORES_REMEDY}: "
            f"lambda rows: model.predict(rows) == {str(values.flat[0])!r:.40}."
        )
    if values.dtype.kind not in "biuf":
        raise InputError(f"The model returns a {type(result).__name__}. Return numbers, [examples, outputs].")
    if values.shape[:1] != (rows,) or sum(size > 1 for size in values.shape[1:]) > 1 or not values.size:
        raise InputError(
            f"For {rows} inputs the model returned shape {list(values.shape)}, not [examples, outputs]. It is given a "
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
            "The model returns several arrays of different sizes. Specify which to measure, as in Subject(model, "
            "score=lambda result: result[0])."
        ) from error


def _is_named(row: Any) -> bool:
    return isinstance(row, Mapping) or (isinstance(row, list) and bool(row) and isinstance(row[0], Mapping))


def _named_scores(row: Any) -> dict[str, float]:
    """Parse one input's `{name: score}`, or a text pipeline's list of `{"label": name, "score": score}`."""
    if isinstance(row, list) and len(row) > 1 and all(entry.keys() >= {"label", "score"} for entry in row):
        return {str(entry["label"]): entry["score"] for entry in row}
    if isinstance(row, Mapping) and "label" not in row and all(isinstance(score, Real) for score in row.values()):
        return {str(name): score for name, score in row.items()}
    raise InputError(
        f"For one input the model returns {row!r:.80}, which is not a score for every class. Return all the scores "
        "(for a transformers pipeline, pass top_k=None), or specify what to measure with Subject(model, "
        "score=function)."
    )


def _columns_by_name(rows: list[dict[str, float]], is_ordered: bool) -> dict[str, list[float]]:
    if any(row.keys() != rows[0].keys() for row in rows):
        raise InputError("The model scores different classes for different inputs. Return a score for every class.")
    return {name: [row[name] for row in rows] for name in (rows[0] if is_ordered else sorted(rows[0]))}


def inferred_kind(scores: Scores) -> str:
    """Infer an undeclared kind of output from the outputs on all the examples."""
    values = scores.values
    count = values.shape[1]
    bounded = bool(((values >= 0) & (values <= 1)).all())
    sums_to_one = np.allclose(values.sum(1), 1, atol=1e-3)
    if scores.is_boolean:
        return "probabilities" if count == 1 or sums_to_one else "multilabel"
    if count > 1 and bounded and sums_to_one:
        return "probabilities"

    distinct = np.unique(values)
    if count == 1 and 1 < len(distinct) <= MAX_LABELS and (distinct == distinct.round()).all():
        raise InputError(
            f"The model returns only {listing(map(int, distinct))}, which may be labels. {SCORES_REMEDY}. If they are "
            "quantities, declare Subject(model, output='value') or --output value."
        )
    if bounded:
        raise _ambiguous_kind_error("lie between 0 and 1", "multilabel" if count > 1 else "probabilities")
    # Prices or ages that were treated as logits would saturate the probabilities, and hide any effect.
    if abs(values).max() > MAX_LOGIT or (values >= 0).all() or (count == 1 and (values < 0).all()):
        raise _ambiguous_kind_error(f"lie between {values.min():.3g} and {values.max():.3g}", "value")
    return "logits"


def _ambiguous_kind_error(observation: str, likely: str) -> InputError:
    others = ", ".join(kind for kind in ("probabilities", "logits", "multilabel", "value") if kind != likely)
    return InputError(
        f"All of the model's outputs {observation}, so their kind cannot be inferred. Declare it: Subject(model, "
        f"output={likely!r}) or --output {likely} (or {others})."
    )


def labels_of(result: Any, rows: int) -> np.ndarray[Any, Any]:
    """Convert the result of `predict` to `[rows, labels]`. Of several arrays, use the first that may be labels."""
    parts = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple) else ()
    arrays = [array for array in map(array_of, parts) if array.shape[:1] == (rows,)]
    arrays.sort(key=lambda array: (array.dtype.kind == "f", _has_fractions(array)))
    labels = arrays[0] if arrays else array_of(result)
    if labels.shape[:1] != (rows,) or not (labels.dtype != object or isinstance(labels.flat[0], Hashable)):
        raise InputError(f"For {rows} inputs the model's predict does not return one label each. {DECISION_REMEDY}.")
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
    """Convert labels to boolean decisions, `[rows, count]`. Return None if the labels are really scores.

    Args:
        count: The number of outputs. A single output implies two classes, negative and positive.
        scores: Returns the outputs for the same rows, which identify the class of a label such as "deny" or -1.
        known: The class index of each label seen so far. It is updated in place, so that all calls agree.
        classes: The model's classes, if it lists them.
    """
    width = max(count, 2)
    may_be_scores = labels.dtype.kind == "f" and not (classes and np.isin(labels, classes).all())
    if may_be_scores and (_has_fractions(labels) or (not classes and len(np.unique(labels)) > width)):
        return None  # Keras's `predict`, for example, returns scores.
    if labels.shape[1] == count > 1 and labels.dtype.kind in "biuf":  # Multilabel indicators.
        return labels > 0
    cells = Coded.joined([Coded.of(labels[part, 0].tolist()) for part in slices(len(labels))])
    seen = list(dict.fromkeys([*known, *cells.entries.tolist()]))
    listed = list(classes or range(width))
    is_listed = [label in listed for label in seen]
    # A string that is not one of the model's classes is an extra outcome, such as "review".
    has_more = len(seen) > width or (labels.dtype.kind in "USO" and any(is_listed) and not all(is_listed))
    if has_more or len(listed) != width or labels.shape[1] > 1:
        raise InputError(
            f"The model's predict returns {listing(dict.fromkeys(labels.ravel().tolist()), 4)}, but its {count} "
            f"score(s) are for {listing(listed, 4)}. {DECISION_REMEDY}."
        )
    if all(is_listed):
        known |= {label: listed.index(label) for label in seen}
    elif new := seen[len(known) :]:
        values = scores()
        if count == 1:
            values = np.hstack([0 * values + 0.5 * ((values >= 0) & (values <= 1)).all(), values])
        # Assign each new label to the unassigned class with the highest mean score on its rows.
        free = [index for index in range(width) if index not in known.values()]
        means = [values[labels[:, 0] == label][:, free].mean(0) for label in new]
        _, chosen = linear_sum_assignment(np.nan_to_num(means), maximize=True)
        known |= {label: free[position] for label, position in zip(new, chosen, strict=True)}
    return (np.array([known[cell] for cell in cells.entries])[:, None] == np.arange(width))[cells.codes, -count:]
