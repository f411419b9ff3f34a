"""A high-level account of a task, as plain functions of named variables."""

import inspect
from collections.abc import Callable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from claimcard.core.errors import InputError, first_line, listing, suggestion


class CausalModel:
    """Each keyword defines a variable, from the variables that its function's parameters name.

    `CausalModel(same=lambda a, b: a == b, output=lambda same, c: same and c)`. A name without a function is an input.
    `output` gives the right answer: an output's index or name, or true or false where there are two.
    """

    def __init__(self, **functions: Callable[..., Any]) -> None:
        if "output" not in functions or not all(map(callable, functions.values())):
            raise InputError("A causal model is a function for each variable, and one of them must be named output.")
        self._functions = functions
        self._parents = {
            name: [key for key, found in inspect.signature(function).parameters.items() if found.default is found.empty]
            for name, function in functions.items()
        }
        try:
            self.variables = list(TopologicalSorter(self._parents).static_order())
        except CycleError as error:
            raise InputError(
                f"The variables {listing(error.args[1])} depend on one another. Break the cycle."
            ) from error
        self.inputs = [name for name in self.variables if name not in functions]

    def __call__(self, values: Mapping[str, Any], fixed: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Every variable for one example, with those in `fixed` set by intervention."""
        fixed, found = fixed or {}, dict(values)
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
        """Refuse names that are no variables."""
        for name in names:
            if name not in self.variables:
                raise InputError(f"The causal model has no variable {name!r}. {suggestion(str(name), self.variables)}")
