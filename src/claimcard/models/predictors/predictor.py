"""Finding out how to call something that is no PyTorch module."""

from collections.abc import Callable
from typing import Any

from torch import nn

from claimcard.core.errors import InputError

# In the order in which they are preferred.
METHODS = ("predict_proba", "decision_function", "predict")


class Predictor(nn.Module):
    """Stands where a `Subject` keeps its module. It has no layers and no weights, and is never traced.

    Attributes:
        call: From a batch to outputs.
        owner: The object whose method that is, or else the function itself.
        method: One of `METHODS`, or `function`.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        if isinstance(model, type):
            raise InputError(f"The model is the class {model.__name__}. Pass a fitted instance of it.")
        methods = [name for name in METHODS if callable(getattr(model, name, None))]
        if not (methods or callable(model)):
            raise InputError(
                f"The model is a {type(model).__name__}. Pass an nn.Module, something with predict_proba, or a "
                "function from a batch to outputs. For a name or a folder, use Subject.load(name)."
            )
        owner = model
        self.method = "function"
        if methods:
            self.method = methods[0]
        elif getattr(model, "__name__", None) in METHODS and hasattr(model, "__self__"):
            owner = model.__self__
            self.method = model.__name__
        # Past `nn.Module`'s own way of setting, which would adopt an owner that is a module.
        self.owner: Any
        vars(self)["owner"] = owner
        self.call: Callable[[Any], Any] = getattr(model, self.method) if methods else model

    @property
    def name(self) -> str:
        if steps := getattr(self.owner, "steps", None):
            return f"{type(self.owner).__name__} ending in {type(steps[-1][-1]).__name__}"
        name = getattr(self.owner, "__name__", type(self.owner).__name__)
        return "a function" if name == "<lambda>" else name

    @property
    def classes(self) -> list[str] | None:
        """The classes' names, if the model is one classifier that knows them."""
        classes = getattr(self.owner, "classes_", None)
        if classes is None or any(hasattr(each, "__len__") and not isinstance(each, str) for each in classes):
            return None
        return list(map(str, classes))

    @property
    def columns(self) -> list[str] | None:
        """The columns that the model was fitted on, if it knows their names."""
        names = getattr(self.owner, "feature_names_in_", None)
        return None if names is None else list(names)

    @property
    def is_estimator(self) -> bool:
        """Whether it follows scikit-learn's interface."""
        return hasattr(self.owner, "get_params")

    @property
    def is_regressor(self) -> bool:
        from sklearn.base import is_regressor

        has_tags = hasattr(self.owner, "__sklearn_tags__") or hasattr(self.owner, "_estimator_type")
        return self.is_estimator and has_tags and is_regressor(self.owner)

    @property
    def own_threshold(self) -> float | None:
        """The cut-off of scikit-learn's threshold classifiers, which their probabilities know nothing of."""
        last = self.owner.steps[-1][-1] if getattr(self.owner, "steps", None) else self.owner
        threshold = getattr(last, "best_threshold_", None)
        if type(last).__name__ == "FixedThresholdClassifier" and last.threshold != "auto":
            threshold = last.threshold
        return None if threshold is None else float(threshold)
