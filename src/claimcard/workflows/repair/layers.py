"""The layers whose weights a repair may change, and a copy of a model with changed weights."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError, first_line
from claimcard.data.rows import Rows
from claimcard.model.subject import Subject
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.state_guard import is_placed

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
Deltas = Mapping[str, Tensor]  # What is added to each parameter, by its name.


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear map of the model.

    Attributes:
        is_pooled: Whether it gets one vector for each example, and not one for each token or place.
        input_size, output_size: The root mean squares of what it gets and gives.
    """

    path: str
    module: Any
    is_pooled: bool
    input_size: float
    output_size: float

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.module, CONVOLUTIONS)

    @property
    def matrix(self) -> Tensor:
        """The weight with its outputs first. GPT-2 and its kin store theirs the other way round."""
        weight = self.module.weight.detach().float()
        return weight.T if _is_transposed(self.module) else weight

    def deltas(self, matrix: Tensor, bias: Tensor) -> dict[str, Tensor]:
        prefix = f"{self.path}." if self.path else ""
        deltas = {f"{prefix}weight": matrix.T if _is_transposed(self.module) else matrix}
        return deltas if self.module.bias is None else deltas | {f"{prefix}bias": bias}


def _is_transposed(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"


def copy_of(subject: Subject) -> Subject:
    """The same model and way of calling it, with weights of its own."""
    module = subject.module
    if is_placed(module):
        raise InputError("A repair writes plain weights, and this model is quantised or spread out. Load it whole.")
    if hasattr(module, "peft_config"):
        raise InputError("This model has an adapter. Merge it first, with merge_and_unload(), and repair the result.")
    try:
        twin = copy.deepcopy(module)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The model cannot be copied ({first_line(error)}). Load it afresh, and repair that."
        ) from error
    other = copy.copy(subject)
    other.interface = replace(subject.interface, module=twin, cache=None)
    return other


def layers_of(subject: Subject, inputs: Rows) -> list[Layer]:
    """In the order in which they run. A weight that is tied to another is left alone."""
    uses = Counter(id(parameter) for _, parameter in subject.module.named_parameters(remove_duplicate=False))
    found: dict[str, Layer] = {}

    def watcher(path: str) -> Any:
        def watch(module: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
            if given:
                sizes = [max(float(each.float().square().mean().sqrt()), 1e-12) for each in (given[0], output)]
                found[path] = Layer(path, module, given[0].ndim == 2, *sizes)

        return watch

    with ExitStack() as hooks:
        for path, module in subject.module.named_modules():
            is_a_map = isinstance(module, (nn.Linear, *CONVOLUTIONS)) or _is_transposed(module)
            weight = module._parameters.get("weight")
            if is_a_map and weight is not None and uses[id(weight)] == 1 and getattr(module, "groups", 1) == 1:
                hooks.enter_context(module.register_forward_hook(watcher(path)))
        subject.predict(inputs)
    if not found:
        raise InputError("A repair changes linear or convolutional layers, and this model runs none.")
    return list(found.values())


@contextmanager
def changed(module: nn.Module, deltas: Deltas) -> Iterator[None]:
    """The weights hold the change within this block, and are then exactly as they were."""
    before = {name: module.get_parameter(name).detach().clone() for name in deltas}
    add_to(module, deltas)
    try:
        yield
    finally:
        for name, weight in before.items():
            module.get_parameter(name).data.copy_(weight)


def add_to(module: nn.Module, deltas: Deltas) -> None:
    with torch.no_grad():
        for name, delta in deltas.items():
            parameter = module.get_parameter(name)
            parameter.copy_(parameter + delta.to(parameter.device))


def summed(first: Deltas, second: Deltas) -> Deltas:
    return {**first, **second} | {name: first[name] + second[name] for name in first.keys() & second.keys()}


# MERGED: A plain pass over some rows, through which gradients may flow.


def outputs_with_gradients(encoded: Encoded, rows: Indices) -> Tensor:
    """`[rows, outputs]`. Rows of one length share a batch."""
    interface = encoded.interface
    batches = list(encoded.batches(rows, len(rows) * encoded.longest))
    outputs = []
    for batch in batches:
        answers = [call.scores(call.forward(interface.module), interface.score) for call in batch.calls]
        outputs.append(torch.cat(answers, dim=1))
    order = np.concatenate([batch.items for batch in batches]).argsort()
    return torch.cat(outputs)[order]
