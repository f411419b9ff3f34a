"""The adapter for scikit-learn estimators and pipelines, and for anything else with their methods."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags
from claimcard.core.errors import InputError, listing
from claimcard.data.tables import RESTARTING, DatasetTable, PandasTable, Table
from claimcard.model.adapters.base import Adapter
from claimcard.model.adapters.boosters import booster_adapter, placeholder_names
from claimcard.model.scores import Scores, decisions_from, inferred_kind, labels_of, scores_of

# In the order in which they are preferred.
METHODS = ("predict_proba", "decision_function", "predict")
# Where searches, calibrators, threshold classifiers and ensembles keep the estimator that gets their input.
WRAPPED = ("best_estimator_", "estimator_", "regressor_", "estimators_", "calibrated_classifiers_", "_preprocessor")


class EstimatorAdapter(Adapter):
    """Scores come from `predict_proba` or `decision_function`, and decisions from `predict`."""

    def __init__(self, model: Any, method: str | None = None) -> None:
        super().__init__(model)
        offered = [name for name in METHODS if callable(getattr(model, name, None))]
        final = _final_step(model)
        if hasattr(final, "response_method") and (hasattr(final, "threshold") or hasattr(final, "best_threshold_")):
            # scikit-learn's threshold classifiers, whose cut-off has a class and a scale of its own.
            offered = [final.response_method, *offered] if final.response_method in offered else offered
            self.includes_threshold = True
            self.positive = int(_positive_label(final) != self._classes[0])
        if getattr(final, "decision_function_shape", None) == "ovo" and len(self._classes) > 2:
            offered.remove("decision_function")  # It has a score for every two classes, and none for each.
        self.method = method or offered[0]
        self.takes_numpy = hasattr(model, "get_params")
        self.scores_are_final = self.method != "predict"

    @property
    def name(self) -> str:
        steps = getattr(self.model, "steps", None)
        return f"{super().name} ending in {type(steps[-1][-1]).__name__}" if steps else super().name

    @cached_property
    def _booster(self) -> Adapter | None:
        """The booster that gets the table as it is, if there is one."""
        booster = next(filter(None, map(booster_adapter, _first_steps(self.model))), None)
        if booster is None or self._fitted_names is None:
            return booster
        # An imputer or a feature selector before it may have added columns, dropped some, or taken their names.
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
                read = {at for title, each, _ in step.transformers_ if each != "drop" for at in inputs.get(title, ())}
                return {name for position, name in enumerate(names) if position not in read}
        return ()

    def spelling(self, title: str) -> str:
        return self._booster.spelling(title) if self._booster else title

    def categories(self, table: Table) -> dict[str, Sequence[Any]]:
        return self._booster.categories(table) if self._booster else self._encoder_categories(table)

    def _encoder_categories(self, table: Table) -> dict[str, Sequence[Any]]:
        """Encoders know their columns by position, among all that the model was fitted with."""
        names = self.columns if self.columns and table.has_names else table.names
        found = _encoded_categories(self.model, names)
        return {name: known for name, known in found.items() if name in table.names}

    def prepared(self, table: Table) -> Table:
        if self._booster:
            return self._booster.prepared(table)
        needs_pandas = isinstance(table, DatasetTable) and self.takes_numpy
        return PandasTable(table.to_pandas(), RESTARTING) if needs_pandas else table

    @cached_property
    def _type(self) -> str | None:
        """`classifier`, `regressor` or `outlier_detector`, where the model says so."""
        if hasattr(self.model, "__sklearn_tags__"):
            return self.model.__sklearn_tags__().estimator_type
        return getattr(self.model, "_estimator_type", None)

    @cached_property
    def _classes(self) -> list[Any]:
        """Empty if the model does not know them. With several targets, a list of classes for each."""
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
            # A table for each target. One column is enough for a yes or a no.
            values = np.hstack([part[:, 1:] if part.shape[1] == 2 else part for part in result])
            return Scores(values.astype(float), self._target_names(values.shape[1]))
        scores = scores_of(result, rows)
        if self.method == "decision_function" and len(classes) == 2 and scores.values.shape[1] == 1:
            # The second class leads by the margin, and the class that a threshold is about has the score.
            scores = scores._replace(values=scores.values * ([0, 1] if self.positive else [-1, 0]))
        if self._has_several_targets:
            return scores._replace(names=self._target_names(scores.values.shape[1]))
        return scores._replace(names=scores.names or list(map(str, classes)) or None)

    def _targets(self) -> list[tuple[int, Any]]:
        """The target and the class of each output."""
        kept = [classes[1:] if len(classes) == 2 else classes for classes in self._classes]
        return [(target, each) for target, classes in enumerate(kept) for each in classes]

    def _target_names(self, count: int) -> list[str] | None:
        if not self._has_several_targets or count == len(self._classes):
            return None
        return [f"{target}: {each}" for target, each in self._targets()]

    def _one_hot(self, result: Any, rows: int) -> Scores:
        """For a classifier that has no scores."""
        count = len(self._targets()) if self._has_several_targets else len(self._classes)
        names = self._target_names(count) if self._has_several_targets else list(map(str, self._classes))
        labels = labels_of(result, rows)
        if unlisted := [] if self._has_several_targets else [each for each in labels.flat if each not in self._classes]:
            raise InputError(
                f"The model's predict gives {str(unlisted[0])!r}, and its classes_ are {listing(self._classes, 4)}. "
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
            return np.stack([labels[:, target] == each for target, each in self._targets()], axis=1)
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
        # Each class is scored against the rest. The classes are still rivals if the model answers with one.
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
    """The estimator that makes the decision, inside any pipelines and searches."""
    if getattr(model, "steps", None):
        return _final_step(model.steps[-1][-1])
    return _final_step(model.best_estimator_) if hasattr(model, "best_estimator_") else model


def _positive_label(classifier: Any) -> Any:
    """A tuned classifier takes it from its scorer."""
    scorer = getattr(classifier, "_curve_scorer", None)
    return getattr(classifier, "pos_label", None) if scorer is None else scorer._get_pos_label()


def _first_steps(model: Any) -> Iterator[Any]:
    """The model, and the estimators inside it that get its input with the same values."""
    yield model
    for _, step in getattr(model, "steps", ()):
        yield from _first_steps(step)
        if step not in (None, "passthrough") and not type(step).__name__.endswith("Imputer"):
            return
    # Bagging and feature selectors give their estimators other columns.
    if not (hasattr(model, "estimators_features_") or hasattr(model, "get_support")):
        for inner in filter(lambda each: each is not None, map(getattr(model, "__dict__", {}).get, WRAPPED)):
            yield from _first_steps(inner[0] if isinstance(inner, list) else inner)
    if type(model).__name__ in ("FrozenEstimator", "_CalibratedClassifier"):
        yield from _first_steps(model.estimator)


def _encoded_categories(model: Any, names: list[Any]) -> dict[str, Sequence[Any]]:
    """What the encoders at the start of a model were fitted on. `names` are the columns that the model gets."""
    found: dict[str, Sequence[Any]] = {}
    for step in _first_steps(model):
        categories = getattr(step, "__dict__", {}).get("categories_")
        if categories is not None and len(categories) == len(names):
            found |= {name: known.tolist() for name, known in zip(names, categories, strict=True)}
        for title, transformer, _ in getattr(step, "transformers_", ()):
            positions = getattr(step, "_transformer_to_input_indices", {}).get(title, ())
            found |= _encoded_categories(transformer, [names[at] for at in positions if at < len(names)])
    return found
