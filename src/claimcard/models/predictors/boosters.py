"""The adapters for LightGBM and XGBoost boosters. Neither library is imported unless the model comes from it."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from claimcard.core.arrays import Flags
from claimcard.core.errors import InputError
from claimcard.data.tables import PandasTable, Table
from claimcard.models.predictors.adapter import Adapter
from claimcard.models.scores import Scores, inferred_kind


class _BoosterAdapter(Adapter):
    """A booster reads columns by position and categories by code, whatever their names."""

    method = "predict"
    takes_numpy = True

    def prepared(self, table: Table) -> Table:
        """As a pandas frame, in which each of the booster's categorical columns has the `category` type."""
        import pandas as pd

        if not table.has_names:
            return table
        prepared = table if isinstance(table, PandasTable) else PandasTable(table.to_pandas())
        for name, known in self.categories(prepared).items():
            column = prepared.native[name]
            if column.dtype != "category":
                # A value that the booster has not seen is still passed to it.
                categories = list(dict.fromkeys([*known, *column.dropna().tolist()]))
                typed = column.astype(
                    pd.CategoricalDtype(categories, ordered=self._is_ordered(prepared.position(name)))
                )
                prepared = prepared.with_array(prepared.position(name), typed)
        return prepared

    def _is_ordered(self, position: int) -> bool:
        return False


class LightGbmAdapter(_BoosterAdapter):
    @cached_property
    def columns(self) -> list[str] | None:
        names = self.model.feature_name()
        return None if names == [f"Column_{position}" for position in range(len(names))] else names

    def spelling(self, title: str) -> str:
        return title.replace(" ", "_")

    @cached_property
    def _unordered(self) -> list[int]:
        """The positions of the features that it splits by category. An ordered category is split as a number."""
        given = self.model.params.get("categorical_column") or self.model.params.get("categorical_feature") or []
        return [position for position in given if isinstance(position, int)]

    def _is_ordered(self, position: int) -> bool:
        return position not in self._unordered

    def categories(self, table: Table) -> dict[str, Sequence[Any]]:
        """LightGBM stores a list for each `category` column in turn, and not the columns' names."""
        lists = list(self.model.pandas_categorical or [])
        found = {}
        for position, name in enumerate(table.names):
            if not lists:
                break
            column = table.series(name)
            values = set(column.dropna().unique())
            is_numeric = column.dtype.kind in "biuf"
            has_numbers = not any(isinstance(value, str) for value in lists[0])
            # A column of numbers is an ordered category only if a list is left over that holds all its values.
            later = sum(other > position for other in self._unordered)
            is_ordered = has_numbers and len(lists) > later and bool(values) and values <= set(lists[0])
            if not is_numeric or position in self._unordered or is_ordered:
                found[name] = lists.pop(0)
        return found

    def call(self, batch: Any) -> Any:
        return self.model.predict(batch)

    def kind(self, scores: Scores, decisions: Flags | None) -> str:
        objective, *_ = self.model.dump_model(num_iteration=1).get("objective", "custom").split()
        if objective == "custom":
            return inferred_kind(scores)
        if objective == "multiclassova":  # Its probabilities do not sum to 1, and the largest is still the answer.
            return "logits"
        return "probabilities" if objective in ("binary", "cross_entropy", "multiclass") else "value"


class XgboostAdapter(_BoosterAdapter):
    @cached_property
    def columns(self) -> list[str] | None:
        return self.model.feature_names

    @cached_property
    def _objective(self) -> str:
        return json.loads(self.model.save_config())["learner"]["objective"]["name"]

    def categories(self, table: Table) -> dict[str, Sequence[Any]]:
        kinds = self.model.feature_types or ()
        categorical = [position for position, kind in enumerate(kinds) if kind == "c"]
        if not categorical or not table.has_names:
            return {}
        # Categories are stored from XGBoost 3.1 on. Before that, only their codes were.
        stored = self.model.get_categories(export_to_arrow=True) if hasattr(self.model, "get_categories") else None
        lists: list[Any] = (
            [known for _, known in stored.to_arrow()] if stored and not stored.empty() else [None] * len(kinds)
        )
        found = {}
        for position in categorical:
            name = table.names[position]
            if lists[position] is not None:
                found[name] = lists[position].to_pylist()
            elif table.series(name).dtype.kind not in "biuf" and table.series(name).dtype != "category":
                raise InputError(
                    f"The model reads {name!r} by category codes, and does not store which value has which code. "
                    "Pass a data frame or a Parquet file in which that column has the categories used in training."
                )
        return found

    def call(self, batch: Any) -> Any:
        import xgboost

        # `multi:softmax` predicts only the class, which is that of the largest margin.
        matrix = xgboost.DMatrix(batch, enable_categorical=True)
        return self.model.predict(matrix, output_margin=self._objective == "multi:softmax")

    def kind(self, scores: Scores, decisions: Flags | None) -> str:
        if self._objective in ("binary:logistic", "reg:logistic", "binary:hinge"):
            return "probabilities" if scores.values.shape[1] == 1 else "multilabel"
        kinds = {"multi:softprob": "probabilities", "multi:softmax": "logits", "binary:logitraw": "logits"}
        return kinds.get(self._objective, "value")

    @property
    def has_margins(self) -> bool:  # type: ignore[override]
        return self._objective == "binary:logitraw"


def booster_adapter(model: Any) -> Adapter | None:
    """For a booster, or for the one inside LightGBM's or XGBoost's scikit-learn estimator. Otherwise None."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if "lightgbm" in libraries:
        booster = getattr(model, "booster_", model)
        return LightGbmAdapter(booster) if hasattr(booster, "dump_model") else None
    if "xgboost" in libraries:
        booster = vars(model).get("_Booster", model)
        return XgboostAdapter(booster) if hasattr(booster, "save_config") else None
    return None
