"""A high-level causal model of a task, defined by plain functions of named variables."""

import inspect
from collections.abc import Callable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from claimcard.core.errors import InputError, first_line, listing, suggestion


class CausalModel:
    """A high-level causal model of a task. Each variable is a function of the variables that its parameters name.

    Args:
        **functions: A function for each variable. A name without a function is an input. `output` returns the
            correct answer: a model output's index or name, or a bool if there are two classes.

    Attributes:
        variables: All variable names, in topological order.
        inputs: The names that have no function.

    Raises:
        InputError: If there is no `output`, or the dependencies form a cycle.

    Examples:
        >>> causal = cc.CausalModel(same=lambda a, b: a == b, output=lambda same, c: same and c)
        >>> causal({"a": 1, "b": 2, "c": True}, fixed={"same": True})["output"]
        True
    """

    def __init__(self, **functions: Callable[..., Any]) -> None:
        if "output" not in functions or not all(map(callable, functions.values())):
            raise InputError("A causal model needs a function for each variable, and one of them must be named output.")
        self._functions = functions
        self._parents = {name: _required_parameters(function) for name, function in functions.items()}
        try:
            self.variables = list(TopologicalSorter(self._parents).static_order())
        except CycleError as error:
            raise InputError(
                f"The variables {listing(error.args[1])} depend on one another. Break the cycle."
            ) from error
        self.inputs = [name for name in self.variables if name not in functions]

    def __call__(self, values: Mapping[str, Any], fixed: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Compute every variable for one example, with those in `fixed` set by intervention."""
        fixed = fixed or {}
        setting = dict(values)
        self.check(fixed)
        if missing := [name for name in self.inputs if name not in values]:
            raise InputError(f"The causal model needs values for {listing(missing)}. Add them, or define them.")
        for name in self.variables:
            if name in fixed:
                setting[name] = fixed[name]
            elif name in self._functions:
                try:
                    setting[name] = self._functions[name](**{parent: setting[parent] for parent in self._parents[name]})
                except Exception as error:
                    raise InputError(
                        f"The function of {name!r} failed ({first_line(error)}). It is called on one example at a time."
                    ) from error
        return setting

    def check(self, names: Any) -> None:
        """Check that every name is a variable of this model.

        Args:
            names: The names to check.

        Raises:
            InputError: If a name is not a variable of this model.

        Examples:
            >>> cc.CausalModel(output=lambda a: a > 0).check(["a", "output"])
        """
        for name in names:
            if name not in self.variables:
                raise InputError(f"The causal model has no variable {name!r}. {suggestion(str(name), self.variables)}")


def _required_parameters(function: Callable[..., Any]) -> list[str]:
    """Return the parameters without defaults. Only these refer to variables."""
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]
