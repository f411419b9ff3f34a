"""Choosing the adapter for a model that can only be called."""

from typing import Any

from claimcard.core.arrays import is_torch
from claimcard.core.errors import InputError
from claimcard.models.predictors.adapter import Adapter
from claimcard.models.predictors.boosters import booster_adapter
from claimcard.models.predictors.estimators import METHODS, EstimatorAdapter
from claimcard.models.predictors.pipelines import pipeline_adapter


class Predictor:
    """A model that can only be called. A `Subject` holds it in place of a PyTorch module."""

    def __init__(self, model: Any) -> None:
        self.adapter = adapter_for(model)
        self.name = self.adapter.name


def is_network(model: Any) -> bool:
    """A CrossEncoder is a module too, but is deployed through its `predict`."""
    return is_torch(model, "torch.nn.Module") and pipeline_adapter(model) is None


def adapter_for(model: Any) -> Adapter:
    if isinstance(model, type):
        raise InputError(f"The model is the class {model.__name__}. Pass a fitted instance of it.")
    method = getattr(model, "__name__", None)
    if method in METHODS and hasattr(model, "__self__"):  # Such as `classifier.predict_proba`.
        return _of_object(model.__self__, method) or Adapter(model)
    if adapter := _of_object(model, None):
        return adapter
    if not callable(model):
        raise InputError(
            f"The model is a {type(model).__name__}. Pass an nn.Module, something with predict_proba, or a "
            "function from a batch to outputs. For a name or a folder, use Subject.load(name)."
        )
    return Adapter(model)


def _of_object(model: Any, method: str | None) -> Adapter | None:
    if adapter := pipeline_adapter(model):
        return adapter
    if not hasattr(model, "get_params") and (adapter := booster_adapter(model)):
        return adapter
    has_methods = any(callable(getattr(model, name, None)) for name in METHODS)
    return EstimatorAdapter(model, method) if has_methods else None
