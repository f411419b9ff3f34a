"""Choosing the adapter for a model that can only be called."""

from typing import Any

from claimcard.core.errors import InputError
from claimcard.model.adapters.base import Adapter
from claimcard.model.adapters.boosters import booster_adapter
from claimcard.model.adapters.deployed import EndpointAdapter, RecordedAdapter
from claimcard.model.adapters.estimators import METHODS, EstimatorAdapter
from claimcard.model.adapters.pipelines import pipeline_adapter
from claimcard.model.endpoint.endpoint import Endpoint
from claimcard.model.recorded import Recorded


def adapter_for(model: Any) -> Adapter:
    if isinstance(model, type):
        raise InputError(f"The model is the class {model.__name__}. Pass a fitted instance of it.")
    if isinstance(model, Endpoint | Recorded):
        return EndpointAdapter(model) if isinstance(model, Endpoint) else RecordedAdapter(model)
    method = getattr(model, "__name__", None)
    if method in METHODS and hasattr(model, "__self__"):  # Such as `classifier.predict_proba`.
        return _library_adapter(model.__self__, method) or Adapter(model)
    if adapter := _library_adapter(model, None):
        return adapter
    if not callable(model):
        raise InputError(
            f"The model is a {type(model).__name__}. Pass an nn.Module, something with predict_proba, or a "
            "function from a batch to outputs. For a name or a folder, use Subject.load(name)."
        )
    return Adapter(model)


def _library_adapter(model: Any, method: str | None) -> Adapter | None:
    if adapter := pipeline_adapter(model):
        return adapter
    if not hasattr(model, "get_params") and (adapter := booster_adapter(model)):
        return adapter
    has_methods = any(callable(getattr(model, name, None)) for name in METHODS)
    return EstimatorAdapter(model, method) if has_methods else None
