"""Watching a model run on two and then three rows, to learn what runs when, and in what shape."""

import copy
import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from claimcard.core.errors import InputError
from claimcard.core.layout import first_tensor
from claimcard.data.dicts import joined_keys
from claimcard.models.calling import Call, blamed_on_the_model, map_tensors
from claimcard.models.huggingface import vocabulary_size
from claimcard.models.inputs.encoding import Encoded

BATCH_BYTES = 8 * 2**20
MOST_ROWS = 4096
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
DOUBTED_DEVICES = ("mps",)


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


@dataclass
class ModuleCall:
    """One call of a module. `parent` is the call that it ran within.

    `holds_shared` marks a call that contains a call of a module which runs again after this one has ended.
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


class Trace:
    """The calls of a model's modules, in the order in which they began."""

    def __init__(self, encoded: Encoded) -> None:
        self.encoded = encoded
        self.module = encoded.interface.module
        alike = np.flatnonzero(encoded.shapes == np.bincount(encoded.shapes).argmax())
        self.rows = np.resize(alike, 3)
        self.length = encoded.length(self.rows[0])
        small, large = (encoded.calls(self.rows[: 1 if encoded.one_at_a_time else size])[0] for size in (2, 3))
        with blamed_on_the_model():
            self.module_calls, self.nonlinearities, result = _watch(self.module, small)
            larger, _, again = _watch(self.module, large)
        self.tokens = small.tokens
        self.joined = joined_keys(small.kwargs)
        self._find_batch_axes(larger, small.size, large.size)
        self._check_repeats(small, self.gist(small, result), self.gist(large, again))
        # An argument that does not grow with the batch, such as CLIP's prompts, is shared by its rows.
        self.shared = {
            name
            for name, value in small.kwargs.items()
            if isinstance(value, Tensor) and small.size < large.size and value.shape == large.kwargs[name].shape
        }
        self.calls = Counter(id(module_call.module) for module_call in self.module_calls)
        self.sample, self.result = small, self.gist(small, result)
        self.budget = BATCH_BYTES * (32 if encoded.device.type != "cpu" else 1 if encoded.tokens else 2)
        self._mark_shared()
        # A language model's logits are kept for the last token alone, so they do not grow with the tokens.
        vocabulary = vocabulary_size(self.module)
        outputs = (
            module_call.output
            for module_call in self.module_calls
            if module_call.output and module_call.output.batch_axis is not None
        )
        self._sizes = [
            (seen.time, math.prod(seen.shape) / small.size) for seen in outputs if seen.shape[-1] != vocabulary
        ]

    def gist(self, call: Call, result: Any) -> Tensor | None:
        """What two passes must agree in: the scores, or for a model without a head its first tensor."""
        try:
            return call.scores(result, self.encoded.interface.score).detach()
        except InputError:
            return first_tensor(result)

    def tokens_per_batch(self, after: int = 0) -> int:
        """How many tokens (or rows, without texts) keep the largest activation after this time within the budget."""
        largest = max((size for time, size in self._sizes if time >= after), default=1) / self.length
        return max(int(self.budget / 4 / max(largest, BATCH_BYTES / 4 / MOST_ROWS / self.length)), 1)

    def _mark_shared(self) -> None:
        last_start = {id(module_call.module): module_call.start for module_call in self.module_calls}
        for module_call in self.module_calls:
            outer = module_call.parent
            while outer and outer.end < last_start[id(module_call.module)]:
                outer.holds_shared, outer = True, outer.parent

    def _find_batch_axes(self, larger: list[ModuleCall], small: int, large: int) -> None:
        twins = {(id(module_call.module), module_call.call): module_call for module_call in larger}
        for module_call in self.module_calls:
            # Other modules that fold the batch into an axis, as for windows, may put its rows in any order.
            takes_patches = bool(self.joined) and module_call.path in self.encoded.non_text_paths
            for io in ("input", "output"):
                seen, twin = (
                    getattr(module_call, io),
                    getattr(twins.get((id(module_call.module), module_call.call)), io, None),
                )
                if not (seen and twin and len(seen.shape) == len(twin.shape)):
                    continue
                if takes_patches and len(seen.shape) > 1 and seen.shape[0] * large == twin.shape[0] * small:
                    shape = (small, seen.shape[0] // small, *seen.shape[1:])
                    setattr(module_call, io, replace(seen, shape=shape, batch_axis=0, joined=True))
                else:
                    sizes = enumerate(zip(seen.shape, twin.shape, strict=True))
                    axis = next((axis for axis, size in sizes if size == (small, large)), None)
                    setattr(module_call, io, replace(seen, batch_axis=axis))

    def _check_repeats(self, call: Call, first: Tensor | None, second: Tensor | None) -> None:
        """Noise between runs would read as an effect, so a model whose output wanders is refused."""
        if first is None or second is None or first.shape[:1] != (call.size,) or not first.is_floating_point():
            return
        if not _close(first, second[: call.size], 1e-4):
            if not _close(first, self.gist(call, call.forward(self.module)), 1e-4):
                raise InputError(
                    "The model gives different outputs for the same input, even in evaluation mode. "
                    "Turn its randomness off: F.dropout, for one, needs training=self.training."
                )
            if not _close(first, second[: call.size], 0.1):
                raise InputError(
                    "The model's output for one input depends on the others in its batch. "
                    "Use running statistics in its batch normalisation, and mix no rows."
                )
            # In 16 bits a small difference is rounding. In more, rows affect one another, and so must run alone.
            self.encoded.one_at_a_time |= torch.finfo(self.encoded.dtype or torch.float32).bits > 16 and not _close(
                first, second[: call.size], 1e-3
            )
        if self.encoded.device.type in DOUBTED_DEVICES:
            args, kwargs = map_tensors(Tensor.cpu, (call.args, call.kwargs))
            on_cpu = self.gist(call, replace(call, args=args, kwargs=kwargs).forward(copy.deepcopy(self.module).cpu()))
            if not _close(first.cpu(), on_cpu, max(1e-3, 8 * torch.finfo(first.dtype).eps)):
                raise InputError(f"The model's output on {self.encoded.device} differs from the CPU's. Use the CPU.")


def _close(first: Tensor, second: Tensor | None, relative: float) -> bool:
    first = first.nan_to_num(0, 0, 0)
    return second is not None and bool((first - second.nan_to_num(0, 0, 0)).abs().max() <= relative * first.abs().max())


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


def _watch(root: nn.Module, call: Call) -> tuple[list[ModuleCall], dict[int, str], Any]:
    module_calls: list[ModuleCall] = []
    running: list[ModuleCall] = []
    counts: Counter[int] = Counter()
    identities = WeakIdKeyDictionary()
    hint: tuple[int, int] | None = None
    time = 0

    def see(module: nn.Module, io: str, value: Any) -> TensorInfo | None:
        nonlocal hint, time
        time += 1
        hint = _declared_features(module, io) or hint
        tensor = first_tensor(value)
        if tensor is None or not (tensor.is_floating_point() or tensor.is_quantized):
            return None
        return TensorInfo(tuple(tensor.shape), identities.setdefault(tensor, time), time, hint)

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        seen = see(module, "input", (args, kwargs))
        parent = running[-1] if running else None
        running.append(ModuleCall(paths[id(module)], module, counts[id(module)], parent, time, input=seen))
        module_calls.append(running[-1])
        counts[id(module)] += 1

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        module_call = running.pop()
        module_call.output, module_call.end = see(module, "output", result), time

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
