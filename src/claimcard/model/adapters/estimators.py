"""The adapter for scikit-learn estimators and pipelines, and for anything else with their methods."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags
from claimcard.core.errors import InputError, listing
from claimcard.data.tables import DatasetTable, Table
from claimcard.model.adapters.base import Adapter
from claimcard.model.adapters.boosters import booster_adapter, placeholder_names
from claimcard.model.scores import Scores, decisions_from, inferred_kind, labels_of, scores_of

# In order of preference.
METHODS = ("predict_proba", "decision_function", "predict")
# Where searches, calibrators, threshold classifiers and ensembles store the estimator that receives their input.
INNER_ESTIMATOR_ATTRIBUTES = (
    "best_estimator_",
    "estimator_",
    "regressor_",
    "estimators_",
    "calibrated_classifiers_",
    "_preprocessor",
)


class EstimatorAdapter(Adapter):
    """Scores come from `predict_proba` or `decision_function`, and decisions from `predict`."""

    def __init__(self, model: Any, method: str | None = None) -> None:
        super().__init__(model)
        methods = [name for name in METHODS if callable(getattr(model, name, None))]
        final = _final_step(model)
        if hasattr(final, "response_method") and (hasattr(final, "threshold") or hasattr(final, "best_threshold_")):
            # scikit-learn's threshold classifiers define their own positive class and response method.
            methods = [final.response_method, *methods] if final.response_method in methods else methods
            self.includes_threshold = True
            self.positive = int(_positive_label(final) != self._classes[0])
        if getattr(final, "decision_function_shape", None) == "ovo" and len(self._classes) > 2:
            methods.remove("decision_function")  # It scores pairs of classes, not single classes.
        self.method = method or methods[0]
        self.needs_numpy = hasattr(model, "get_params")
        self.scores_are_final = self.method != "predict"

    @property
    def name(self) -> str:
        steps = getattr(self.model, "steps", None)
        return f"{super().name} ending in {type(steps[-1][-1]).__name__}" if steps else super().name

    @cached_property
    def _booster(self) -> Adapter | None:
        """The booster that receives the table unchanged, if there is one."""
        booster = next(filter(None, map(booster_adapter, _first_steps(self.model))), None)
        if booster is None or self._fitted_names is None:
            return booster
        # An earlier imputer or feature selector may have added columns, dropped some, or removed their names.
        names = list(map(booster.spelling, self._fitted_names))
        return booster if names == (booster.columns or placeholder_names(len(names))) else None

    @property
    def declares_types(self) -> bool:  # type: ignore[override]
        return self._booster is not None

    @property
    def _fitted_names(self) -> list[str] | None:
        names = getattr(self.model, "feature_names_in_", None)
        return None if names is None else list(names)

    @cached_property
    def columns(self) -> list[str] | None:
        return self._booster.columns if self._booster else self._fitted_names

    @cached_property
    def dropped_columns(self) -> Collection[str]:
        names = self.columns or []
        for step in _first_steps(self.model):
            if inputs := getattr(step, "_transformer_to_input_indices", None):
                used = {
                    index
                    for title, transformer, _ in step.transformers_
                    if transformer != "drop"
                    for index in inputs.get(title, ())
                }
                return {name for position, name in enumerate(names) if position not in used}
        return ()

    def spelling(self, title: str) -> str:
        return self._booster.spelling(title) if self._booster else title

    def categories(self, table: Table) -> dict[str, Sequence[Any]]:
        return self._booster.categories(table) if self._booster else self._encoder_categories(table)

    def _encoder_categories(self, table: Table) -> dict[str, Sequence[Any]]:
        """Return the encoders' categories. An encoder identifies columns by position among all the fitted columns."""
        names = self.columns if self.columns and table.has_names else table.names
        categories = _encoded_categories(self.model, names)
        return {name: known for name, known in categories.items() if name in table.names}

    def prepared(self, table: Table) -> Table:
        if self._booster:
            return self._booster.prepared(table)
        needs_pandas = isinstance(table, DatasetTable) and self.needs_numpy
        return table.renumbered() if needs_pandas else table

    @cached_property
    def _type(self) -> str | None:
        """`classifier`, `regressor` or `outlier_detector`, if the model declares it."""
        if hasattr(self.model, "__sklearn_tags__"):
            return self.model.__sklearn_tags__().estimator_type
        return getattr(self.model, "_estimator_type", None)

    @cached_property
    def _classes(self) -> list[Any]:
        """The model's classes, or an empty list if it has none. With several targets, a list for each target."""
        classes = getattr(self.model, "classes_", [-1, 1] if self._type == "outlier_detector" else None)
        return [] if classes is None else [each.tolist() if hasattr(each, "tolist") else each for each in classes]

    @property
    def _has_several_targets(self) -> bool:
        return bool(self._classes) and isinstance(self._classes[0], list)

    def call(self, batch: Any) -> Any:
        return getattr(self.model, self.method)(batch)

    def scores(self, result: Any, rows: int) -> Scores:
        classes = self._classes
        if self.method == "predict":
            return self._one_hot(result, rows) if classes else scores_of(result, rows)
        if isinstance(result, list) and all(np.shape(part)[:1] == (rows,) and np.ndim(part) == 2 for part in result):
            # One array per target. A binary target needs only its positive column.
            values = np.hstack([part[:, 1:] if part.shape[1] == 2 else part for part in result])
            return Scores(values.astype(float), self._target_names(values.shape[1]))
        scores = scores_of(result, rows)
        if self.method == "decision_function" and len(classes) == 2 and scores.values.shape[1] == 1:
            # Expand to two scores that differ by the margin. The class that a threshold applies to is non-zero.
            scores = scores._replace(values=scores.values * ([0, 1] if self.positive else [-1, 0]))
        if self._has_several_targets:
            return scores._replace(names=self._target_names(scores.values.shape[1]))
        return scores._replace(names=scores.names or list(map(str, classes)) or None)

    def _targets(self) -> list[tuple[int, Any]]:
        """Return the (target, class) of each output."""
        scored = [classes[1:] if len(classes) == 2 else classes for classes in self._classes]
        return [(target, label) for target, classes in enumerate(scored) for label in classes]

    def _target_names(self, count: int) -> list[str] | None:
        if not self._has_several_targets or count == len(self._classes):
            return None
        return [f"{target}: {label}" for target, label in self._targets()]

    def _one_hot(self, result: Any, rows: int) -> Scores:
        """Return one-hot scores for a classifier that only predicts labels."""
        count = len(self._targets()) if self._has_several_targets else len(self._classes)
        names = self._target_names(count) if self._has_several_targets else list(map(str, self._classes))
        labels = labels_of(result, rows)
        if unlisted := [] if self._has_several_targets else [each for each in labels.flat if each not in self._classes]:
            raise InputError(
                f"The model's predict returns {str(unlisted[0])!r}, but its classes_ are {listing(self._classes, 4)}. "
                "List every class there, or pass a function that returns one decision as True or False."
            )
        decisions = self._decisions_from(labels, Scores(np.zeros((rows, count)), names), {})
        assert decisions is not None
        return Scores(decisions.astype(float), names)

    @property
    def decides(self) -> bool:
        return callable(getattr(self.model, "predict", None)) and (self.method != "predict" or bool(self._classes))

    def labels(self, batch: Any, scores: Scores) -> Any:
        if self.method == "predict":
            return scores.values > 0
        return labels_of(self.model.predict(batch), len(scores.values))

    def decisions(self, labels: Any, scores: Scores, known: dict[Any, int]) -> Flags | None:
        return labels if self.method == "predict" else self._decisions_from(labels, scores, known)

    def _decisions_from(self, labels: Any, scores: Scores, known: dict[Any, int]) -> Flags | None:
        if self._has_several_targets:
            return np.stack([labels[:, target] == label for target, label in self._targets()], axis=1)
        count = scores.values.shape[1]
        names = scores.names if labels.dtype.kind in "USO" and count > 1 else None
        return decisions_from(labels, count, lambda: scores.values, known, self._classes or names or ())

    def kind(self, scores: Scores, decisions: Flags | None) -> str:
        values = scores.values
        final = _final_step(self.model)
        if self.method == "predict" and not self._classes:
            is_ranker = any(kind.__name__.endswith("Ranker") for kind in type(final).__mro__)
            return "value" if self._type == "regressor" or is_ranker else inferred_kind(scores)
        is_multilabel = self._has_several_targets or bool(getattr(final, "multilabel_", False))
        if is_multilabel or (values.shape[1] > 1 and decisions is not None and (decisions.sum(1) != 1).any()):
            return "multilabel"
        if self.method == "decision_function" or ((values < 0) | (values > 1)).any():
            return "logits"
        if values.shape[1] == 1 or np.allclose(values.sum(1), 1, atol=1e-3):
            return "probabilities"
        # One-vs-rest scores. The classes are still mutually exclusive if the model predicts a single one.
        return "multilabel" if decisions is None else "logits"

    @property
    def scale(self) -> str | None:
        if self.method == "predict" and self._classes:
            return "the class from predict, as 1 or 0"
        return {
            "predict_proba": "probabilities from predict_proba",
            "decision_function": "margins from decision_function",
        }.get(self.method)


def _final_step(model: Any) -> Any:
    """Return the estimator that makes the decision, unwrapping pipelines and searches."""
    if getattr(model, "steps", None):
        return _final_step(model.steps[-1][-1])
    return _final_step(model.best_estimator_) if hasattr(model, "best_estimator_") else model


def _positive_label(classifier: Any) -> Any:
    """Return a threshold classifier's positive label. A tuned classifier stores it in its scorer."""
    scorer = getattr(classifier, "_curve_scorer", None)
    return getattr(classifier, "pos_label", None) if scorer is None else scorer._get_pos_label()


def _first_steps(model: Any) -> Iterator[Any]:
    """Yield the model, and the nested estimators that receive its input with the values unchanged."""
    yield model
    for _, step in getattr(model, "steps", ()):
        yield from _first_steps(step)
        if step not in (None, "passthrough") and not type(step).__name__.endswith("Imputer"):
            return
    # Bagging and feature selectors pass a subset of the columns to their estimators.
    if not (hasattr(model, "estimators_features_") or hasattr(model, "get_support")):
        for name in INNER_ESTIMATOR_ATTRIBUTES:
            if (inner := getattr(model, "__dict__", {}).get(name)) is not None:
                yield from _first_steps(inner[0] if isinstance(inner, list) else inner)
    if type(model).__name__ in ("FrozenEstimator", "_CalibratedClassifier"):
        yield from _first_steps(model.estimator)


def _encoded_categories(model: Any, names: list[Any]) -> dict[str, Sequence[Any]]:
    """Return the fitted categories of the encoders at the start of a model, whose input columns are `names`."""
    by_column: dict[str, Sequence[Any]] = {}
    for step in _first_steps(model):
        categories = getattr(step, "__dict__", {}).get("categories_")
        if categories is not None and len(categories) == len(names):
            by_column |= {name: known.tolist() for name, known in zip(names, categories, strict=True)}
        for title, transformer, _ in getattr(step, "transformers_", ()):
            positions = getattr(step, "_transformer_to_input_indices", {}).get(title, ())
            by_column |= _encoded_categories(transformer, [names[index] for index in positions if index < len(names)])
    return by_column
