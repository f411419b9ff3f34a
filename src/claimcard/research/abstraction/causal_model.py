"""A high-level account of a task, as plain functions of named variables."""

import inspect
from collections.abc import Callable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from claimcard.core.errors import InputError, first_line, listing, suggestion


class CausalModel:
    """An account of a task: variables, each computed from those that its function's parameters name.

    Args:
        **functions: A function for each variable. A name without a function is an input. `output` gives the right
            answer: an output's index or name, or true or false where there are two.

    Attributes:
        variables: Every name, each after those that it depends on.
        inputs: The names that have no function.

    Raises:
        InputError: If there is no `output`, or the variables depend on one another in a circle.

    Examples:
        >>> causal = cc.CausalModel(same=lambda a, b: a == b, output=lambda same, c: same and c)
        >>> causal({"a": 1, "b": 2, "c": True}, fixed={"same": True})["output"]
        True
    """

    def __init__(self, **functions: Callable[..., Any]) -> None:
        if "output" not in functions or not all(map(callable, functions.values())):
            raise InputError("A causal model is a function for each variable, and one of them must be named output.")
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
        """Every variable for one example, with those in `fixed` set by intervention."""
        fixed = fixed or {}
        found = dict(values)
        self.check(fixed)
        if missing := [name for name in self.inputs if name not in values]:
            raise InputError(f"The causal model needs values for {listing(missing)}. Add them, or define them.")
        for name in self.variables:
            if name in fixed:
                found[name] = fixed[name]
            elif name in self._functions:
                try:
                    found[name] = self._functions[name](**{parent: found[parent] for parent in self._parents[name]})
                except Exception as error:
                    raise InputError(
                        f"The function of {name!r} failed ({first_line(error)}). It is given one example at a time."
                    ) from error
        return found

    def check(self, names: Any) -> None:
        """Refuse names that are no variables.

        Args:
            names: The names to look for.

        Raises:
            InputError: If one is no variable of this model.

        Examples:
            >>> cc.CausalModel(output=lambda a: a > 0).check(["a", "output"])
        """
        for name in names:
            if name not in self.variables:
                raise InputError(f"The causal model has no variable {name!r}. {suggestion(str(name), self.variables)}")


def _required_parameters(function: Callable[..., Any]) -> list[str]:
    """A parameter with a default is the function's own business, and names no variable."""
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]
