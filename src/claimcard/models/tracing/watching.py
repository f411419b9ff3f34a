"""One watched pass: every call of a module, with the tensors that went in and came out."""

from collections import Counter
from collections.abc import MutableMapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from claimcard.core.errors import InputError
from claimcard.core.layout import first_tensor
from claimcard.models.calling import Call

NONLINEARITIES = {
    "relu",
    "relu6",
    "leaky_relu",
    "elu",
    "gelu",
    "silu",
    "mish",
    "softplus",
    "tanh",
    "sigmoid",
    "hardswish",
}


@dataclass(frozen=True)
class TensorInfo:
    """A tensor that went into or came out of a module.

    Attributes:
        identity: The same for the same tensor object.
        time: Its place in the order of events.
        hint: The feature axis (1 or -1) and width of the nearest layer that declares them.
        batch_axis: The one axis that grew with the batch, and by the same amount. None if there is no such axis.
        joined: Whether the tensor has its examples' patches one after another, as `[patches, d]`. `shape` is then
            `[examples, patches of each, d]`.
    """

    shape: tuple[int, ...]
    identity: int
    time: int
    hint: tuple[int, int] | None
    batch_axis: int | None = None
    joined: bool = False


def same_tensor(first: TensorInfo | None, second: TensorInfo | None) -> bool:
    return first is not None and second is not None and first.identity == second.identity


@dataclass
class ModuleCall:
    """One call of a module. `parent` is the call that it ran within.

    `holds_shared` marks a call that contains a call of a module which runs again after this one has ended.
    `has_side_effects` marks one that adds to a dict among its arguments, as a layer does that shares its keys.
    """

    path: str
    module: nn.Module
    call: int
    parent: "ModuleCall | None"
    start: int
    end: int = 0
    input: TensorInfo | None = None
    output: TensorInfo | None = None
    holds_shared: bool = False
    has_side_effects: bool = False


def _declared_features(module: nn.Module, io: str) -> tuple[int, int] | None:
    side = "in" if io == "input" else "out"
    for axis, names in ((1, (f"{side}_channels", "num_features", "num_channels")), (-1, (f"{side}_features",))):
        for name in names:
            if isinstance(width := getattr(module, name, None), int) and not any(module.children()):
                return axis, width
    if isinstance(module, nn.Embedding):
        return -1, module.embedding_dim
    if isinstance(module, nn.RNNBase):
        return -1, module.hidden_size * (1 + module.bidirectional)
    one_axis = isinstance(module, nn.LayerNorm) and len(module.normalized_shape) == 1
    return (-1, module.normalized_shape[0]) if one_axis else None  # type: ignore[index, return-value]


def nonlinearity_name(function: Any) -> str | None:
    name = getattr(function, "__name__", "").rstrip("_")
    return name if name in NONLINEARITIES else None


class _Nonlinearities(TorchFunctionMode):
    """Notes which of the modules' tensors go into an activation function that no hook can see, such as `x.relu()`."""

    def __init__(self, identities: WeakIdKeyDictionary) -> None:
        super().__init__()
        self.identities = identities
        self.name_by_identity: dict[int, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = nonlinearity_name(func)
        if name and args and isinstance(args[0], Tensor) and args[0] in self.identities:
            self.name_by_identity[self.identities[args[0]]] = name
        return func(*args, **(kwargs or {}))


def watch(root: nn.Module, call: Call) -> tuple[list[ModuleCall], dict[int, str], Any]:
    """One pass: its calls, the nonlinearity that reads each tensor (by identity), and the model's result."""
    module_calls: list[ModuleCall] = []
    running: list[ModuleCall] = []
    dicts: list[list[tuple[Any, int]]] = []  # Those among each running call's arguments, with their sizes.
    counts: Counter[int] = Counter()
    identities = WeakIdKeyDictionary()
    hint: tuple[int, int] | None = None
    time = 0

    def describe(module: nn.Module, io: str, value: Any) -> TensorInfo | None:
        nonlocal hint, time
        time += 1
        hint = _declared_features(module, io) or hint
        tensor = first_tensor(value)
        if tensor is None or not (tensor.is_floating_point() or tensor.is_quantized):
            return None
        return TensorInfo(tuple(tensor.shape), identities.setdefault(tensor, time), time, hint)

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        info = describe(module, "input", (args, kwargs))
        parent = running[-1] if running else None
        running.append(ModuleCall(paths[id(module)], module, counts[id(module)], parent, time, input=info))
        module_calls.append(running[-1])
        dicts.append([(value, len(value)) for value in (*args, *kwargs.values()) if isinstance(value, MutableMapping)])
        counts[id(module)] += 1

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        module_call = running.pop()
        module_call.output = describe(module, "output", result)
        module_call.end = time
        module_call.has_side_effects = any(len(value) != size for value, size in dicts.pop())

    paths = {id(module): path for path, module in root.named_modules()}
    with ExitStack() as hooks, torch.no_grad():
        for module in root.modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise InputError("A TorchScript module takes no hooks. Pass the original nn.Module.")
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
        with _Nonlinearities(identities) as nonlinearities:
            result = call.forward(root)
    return module_calls, nonlinearities.name_by_identity, result
