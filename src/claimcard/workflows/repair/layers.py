"""Weight edits for a repair: finding the editable layers, copying a model, and applying deltas."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core.errors import InputError, first_line
from claimcard.data.rows import Rows
from claimcard.model.subject import Subject
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.state_guard import has_fixed_placement

SMALL_MODEL = 5_000_000  # Parameters. A larger model has only its later layers tuned, on fewer rows.
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
Deltas = Mapping[str, Tensor]  # Maps a parameter's name to the tensor that is added to it.


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear or convolutional layer of the model.

    Attributes:
        is_pooled: Whether its input is one vector per example, rather than one per token or spatial position.
        input_size, output_size: The root mean squares of its input and output activations.
        positions: The number of tokens or spatial positions at which it ran, for one input.
    """

    path: str
    module: Any
    is_pooled: bool
    input_size: float
    output_size: float
    positions: float = 1

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.module, CONVOLUTIONS)

    @property
    def matrix(self) -> Tensor:
        """The weight, with the output dimension first. `Conv1D` layers, as in GPT-2, store it transposed."""
        weight = self.module.weight.detach().float()
        return weight.T if _is_transposed(self.module) else weight

    def deltas(self, matrix: Tensor, bias: Tensor) -> dict[str, Tensor]:
        prefix = f"{self.path}." if self.path else ""
        deltas = {f"{prefix}weight": matrix.T if _is_transposed(self.module) else matrix}
        return deltas if self.module.bias is None else deltas | {f"{prefix}bias": bias}


def _is_transposed(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"


def copy_subject(subject: Subject) -> Subject:
    """Return a copy of the subject with the same settings and its own weights."""
    module = subject.module
    if has_fixed_placement(module):
        raise InputError("A quantised, sharded or offloaded model cannot be repaired. Load it in full on one device.")
    if hasattr(module, "peft_config"):
        raise InputError("This model has an adapter. Merge it first, with merge_and_unload(), and repair the result.")
    try:
        module_copy = copy.deepcopy(module)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The model cannot be copied ({first_line(error)}). Reload it, and repair the reloaded model."
        ) from error
    subject_copy = copy.copy(subject)
    subject_copy.interface = replace(subject.interface, module=module_copy, cache=None)
    return subject_copy


def editable_layers(subject: Subject, inputs: Rows) -> list[Layer]:
    """Return the editable layers, in execution order. Layers with tied weights are excluded."""
    uses = Counter(id(parameter) for _, parameter in subject.module.named_parameters(remove_duplicate=False))
    layers: dict[str, Layer] = {}

    def make_hook(path: str) -> Any:
        def hook(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
            if arguments:
                sizes = [
                    max(float(tensor.detach().float().square().mean().sqrt()), 1e-12)
                    for tensor in (arguments[0], output)
                ]
                width = output.shape[1 if isinstance(module, CONVOLUTIONS) else -1]
                positions = max(output[0].numel() / width, 1)
                layers[path] = Layer(path, module, arguments[0].ndim == 2, sizes[0], sizes[1], positions)

        return hook

    with ExitStack() as hooks:
        for path, module in subject.module.named_modules():
            is_linear = isinstance(module, (nn.Linear, *CONVOLUTIONS)) or _is_transposed(module)
            weight = module._parameters.get("weight")
            if is_linear and weight is not None and uses[id(weight)] == 1 and getattr(module, "groups", 1) == 1:
                hooks.enter_context(module.register_forward_hook(make_hook(path)))
        subject.predict(inputs)
    if not layers:
        raise InputError("A repair changes linear or convolutional layers, but this model runs none.")
    return list(layers.values())


def is_small(subject: Subject) -> bool:
    return sum(parameter.numel() for parameter in subject.module.parameters()) <= SMALL_MODEL


def work_per_row(subject: Subject, layers: Sequence[Layer], inputs: Rows) -> float:
    """Estimate the multiplications in a forward pass on one of these inputs."""
    sample = inputs.take(inputs.rows[:: 1 + len(inputs) // 200])
    encoded = Encoded(subject.interface, sample)
    tokens = float(encoded.lengths.mean()) if encoded.tokens else None
    return sum(layer.module.weight.numel() * (1 if layer.is_pooled else tokens or layer.positions) for layer in layers)


@contextmanager
def with_deltas(module: nn.Module, deltas: Deltas) -> Iterator[None]:
    """Add the deltas to the weights within the block, and restore the exact weights afterwards."""
    before = {name: module.get_parameter(name).detach().clone() for name in deltas}
    add_deltas(module, deltas)
    try:
        yield
    finally:
        for name, weight in before.items():
            module.get_parameter(name).data.copy_(weight)


def add_deltas(module: nn.Module, deltas: Deltas) -> None:
    with torch.no_grad():
        for name, delta in deltas.items():
            parameter = module.get_parameter(name)
            parameter.copy_(parameter + delta.to(parameter.device))


def sum_deltas(first: Deltas, second: Deltas) -> Deltas:
    return {**first, **second} | {name: first[name] + second[name] for name in first.keys() & second.keys()}
