"""What a predictor returned, as `[rows, outputs]`, and what those numbers mean. What is ambiguous is refused."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from torch import Tensor

from claimcard.core.arrays import Flags, Floats, to_floats
from claimcard.core.errors import InputError, listing
from claimcard.data.tables import is_frame

LARGEST_LOGIT = 100
MOST_LABELS = 20
SCORES = "Return the scores behind them, as predict_proba does, or one decision as True or False"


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
    if isinstance(value, Tensor):
        return to_floats(value) if value.is_floating_point() else value.cpu().numpy()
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


def decisions_from(labels: Any, scores: Scores, classes: Sequence[Any] = ()) -> Flags | None:
    """`[rows, outputs]`, from what a model's `predict` returned. None if that is scores again."""
    rows, count = scores.values.shape
    if labels.shape[:1] != (rows,) or labels.size not in (rows, rows * count):
        raise InputError(f"For {rows} inputs the model's predict returned {list(labels.shape)}. Return one each.")
    if not classes and labels.dtype.kind == "f" and not np.isin(labels, range(max(count, 2))).all():
        return None  # As with Keras.
    if labels.shape == (rows, count) and count > 1:  # A yes or a no for each label.
        return labels > 0
    labels = labels.reshape(rows)
    named = labels.dtype.kind in "USO" and scores.names
    classes = classes or (scores.names if named else None) or list(range(max(count, 2)))
    chosen = labels.astype(object)[:, None] == np.array(classes, dtype=object)
    if not chosen.any(1).all() or len(classes) != max(count, 2):
        raise InputError(
            f"The model's predict gives {listing(dict.fromkeys(labels.tolist()), 4)}, and its {count} score(s) are "
            f"for {listing(classes, 4)}. List a class for each score in classes_, or pass a function that returns "
            "the decision that you deploy, as in lambda rows: model.predict(rows) == 'approve'."
        )
    return chosen[:, -count:]
