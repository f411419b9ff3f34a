"""The adapters for LightGBM and XGBoost boosters. Neither library is imported unless the model comes from it."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags
from claimcard.core.errors import InputError
from claimcard.data.cells import value_key
from claimcard.data.tables import PandasTable, Table
from claimcard.model.adapters.base import Adapter
from claimcard.model.scores import Scores, inferred_kind


class _BoosterAdapter(Adapter):
    """A booster reads columns by position and categories by code, whatever their names."""

    method = "predict"
    needs_numpy = True
    scores_are_final = True
    declares_types = True

    def prepared(self, table: Table) -> Table:
        """Convert to a pandas frame in which each of the booster's categorical columns has the `category` dtype."""
        import pandas as pd

        if not table.has_names:
            return table
        prepared = table if isinstance(table, PandasTable) else table.renumbered()
        for position in [at for at, dtype in enumerate(prepared.dtypes) if dtype == np.dtype(object)]:
            column = prepared.column(position)
            if pd.api.types.infer_dtype(column) == "boolean":  # pandas stores booleans with missing values as objects.
                prepared = prepared.with_array(position, column.astype("boolean"))
        for name, known in self.categories(prepared).items():
            if prepared.dtypes[position := prepared.position(name)] != "category":
                codes, values = prepared.column(position).factorize(use_na_sentinel=False)
                # A value that the booster has not seen is still passed to it.
                dtype = pd.CategoricalDtype(list(dict.fromkeys([*known, *values.dropna().tolist()])))
                prepared = prepared.with_array(position, pd.Series(values).astype(dtype).take(codes))
        return prepared


def placeholder_names(count: int) -> list[str]:
    """Return the column names that LightGBM assigns to an unnamed array."""
    return [f"Column_{position}" for position in range(count)]


class LightGbmAdapter(_BoosterAdapter):
    @cached_property
    def columns(self) -> list[str] | None:
        names = self.model.feature_name()
        return None if names == placeholder_names(len(names)) else names

    def spelling(self, title: str) -> str:
        return title.replace(" ", "_")

    @cached_property
    def _description(self) -> dict[str, Any]:
        return self.model.dump_model(num_iteration=1)

    def categories(self, table: Table) -> dict[str, Sequence[Any]]:
        """Match LightGBM's category lists, which it stores in order but without column names, to the columns.

        A file's categories may be numbers, so dtypes do not identify those columns. Dynamic programming finds the
        order-preserving matching that leaves the fewest values outside what the booster saw in training.
        """
        lists = self.model.pandas_categorical
        if not (lists and table.has_names):
            return {}
        # Keyed by the number of lists used: the lowest cost, and up to two such matchings that recode differently.
        best: dict[int, tuple[int, dict[tuple[Any, ...], tuple[Any, ...]]]] = {0: (0, {(): ()})}
        for name, feature in zip(table.names, self.model.feature_name(), strict=False):
            earlier, best = best, {}
            options = _mismatch_counts(table.series(name), self._description["feature_infos"].get(feature), lists)
            for used, (cost, matchings) in earlier.items():
                for choice in options.keys() & {None, used}:
                    added, recodes = options[choice]
                    match = () if choice is None else ((name, choice),)
                    total, tied = best.get(used + len(match), (cost + added, {}))
                    if cost + added <= total:
                        tied = dict(tied) if cost + added == total else {}
                        tied |= {key + match * recodes: pairs + match for key, pairs in list(matchings.items())[:2]}
                        best[used + len(match)] = cost + added, tied
        if len(lists) not in best:
            return {}  # Too many columns hold text, which LightGBM itself rejects.
        first, *others = ([name for name, _ in pairs] for pairs in best[len(lists)][1].values())
        if others:
            raise InputError(
                f"LightGBM does not store which columns had the type `category`, and both {first} and {others[0]} fit. "
                "Pass a pandas data frame in which those columns have that type."
            )
        return dict(zip(first, lists, strict=True))

    def call(self, batch: Any) -> Any:
        return self.model.predict(batch)

    def kind(self, scores: Scores, decisions: Flags | None) -> str:
        objective, *_ = self._description.get("objective", "custom").split()
        if objective == "custom":
            return inferred_kind(scores)
        if objective == "multiclassova":  # The probabilities do not sum to 1, but the argmax is the class.
            return "logits"
        return "probabilities" if objective in ("binary", "cross_entropy", "multiclass") else "value"


def _mismatch_counts(column: Any, seen: Any, lists: list[list[Any]]) -> dict[int | None, tuple[int, bool]]:
    """For each possible category list, or None for numeric, return (unseen values, whether the list recodes any).

    `seen` has the range of the column's numbers or codes in training. It is empty if the booster never used the column.
    """
    low, high = (seen["min_value"], seen["max_value"]) if seen else (-np.inf, np.inf)
    is_numeric = column.dtype.kind in "biuf"
    may_be_codes = not seen or (low >= -1 and low % 1 == 0 == high % 1 and high < max(map(len, lists)))
    if is_numeric and not may_be_codes:
        return {None: (0, False)}
    values = column.dropna().unique().tolist()
    keys = list(map(value_key, values))
    options: dict[int | None, tuple[int, bool]] = {}
    if is_numeric:
        options[None] = sum(not low <= value <= high for value in values), False
    for index, known in enumerate(lists):
        if not (is_numeric and seen and high >= len(known)):
            code_of = {value_key(value): code for code, value in enumerate(known)}
            codes = [code_of.get(key, np.nan) for key in keys]
            options[index] = sum(not low <= code <= high for code in codes), codes != values
    return options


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
        # XGBoost stores categories from version 3.1. Earlier versions store only their codes.
        stored = self.model.get_categories(export_to_arrow=True) if hasattr(self.model, "get_categories") else None
        lists: list[Any] = (
            [known for _, known in stored.to_arrow()] if stored and not stored.empty() else [None] * len(kinds)
        )
        by_column = {}
        for position in categorical:
            name = table.names[position]
            if lists[position] is not None:
                by_column[name] = lists[position].to_pylist()
            elif table.series(name).dtype.kind not in "biuf" and table.series(name).dtype != "category":
                raise InputError(
                    f"The model reads {name!r} by category codes, and does not store which value has which code. "
                    "Pass a data frame or a Parquet file in which that column has the categories used in training."
                )
        return by_column

    def call(self, batch: Any) -> Any:
        import xgboost

        # `multi:softmax` predicts only the class, which is that of the largest margin.
        named = {"feature_names": self.model.feature_names, "feature_types": self.model.feature_types}
        matrix = xgboost.DMatrix(batch, enable_categorical=True, **({} if hasattr(batch, "columns") else named))
        return self.model.predict(matrix, output_margin=self._objective == "multi:softmax")

    def kind(self, scores: Scores, decisions: Flags | None) -> str:
        if self._objective in ("binary:logistic", "reg:logistic", "binary:hinge"):
            return "probabilities" if scores.values.shape[1] == 1 else "multilabel"
        kinds = {"multi:softprob": "probabilities", "multi:softmax": "logits", "binary:logitraw": "logits"}
        return kinds.get(self._objective, "value")


def booster_adapter(model: Any) -> Adapter | None:
    """Return the adapter for a booster, or for the one inside a LightGBM or XGBoost estimator. Otherwise None."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if "lightgbm" in libraries:
        booster = getattr(model, "booster_", model)
        return LightGbmAdapter(booster) if hasattr(booster, "dump_model") else None
    if "xgboost" in libraries:
        booster = vars(model).get("_Booster", model)
        return XgboostAdapter(booster) if hasattr(booster, "save_config") else None
    return None
