"""Watching a model run on two and then three rows, to learn what runs when, and in what shape.

A module's place in `named_modules()` says nothing of when it runs, or how often. And the axis that holds the examples
shows only by growing with the batch. So both are observed, and nothing is assumed about the architecture.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from claimcard.core.errors import InputError, NoisyModelError
from claimcard.core.user_code import out_of_memory
from claimcard.data.datasets import joined_keys
from claimcard.network.devices import free_bytes
from claimcard.network.forward import Call, blamed_on_the_model, map_tensors
from claimcard.network.huggingface import vocabulary_size
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.precision import InFloat32, head_in_float32
from claimcard.network.state_guard import overriding
from claimcard.network.tensors import first_tensor

# MERGED: One watched pass: every call of a module, with the tensors that went in and came out.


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


BATCH_BYTES = 8 * 2**20
ACTIVATIONS_AT_ONCE = 64  # Room for a pass's own, and for the recorded ones of every layer.
MOST_ROWS = 4096
TOO_LARGE = "One input alone does not fit in memory. Use smaller inputs, or --dtype bf16."
FLOAT_BYTES = 4
DOUBTED_DEVICES = ("mps",)


class Trace:
    """The calls of a model's modules, in the order in which they began. The first is that of the model itself.

    Attributes:
        rows: The traced rows, which have the commonest shape. `length` is their number of tokens, or 1.
        sample: The smaller of the two traced passes, whose `result` later passes can be compared with.
        shared: The arguments that do not grow with the batch, such as CLIP's prompts.
        calls: How often each module ran, by its `id`.
        budget: The most bytes that one activation of a batch should take.
    """

    def __init__(self, encoded: Encoded) -> None:
        self.encoded = encoded
        self.module = encoded.interface.module
        commonest_shape = np.bincount(encoded.shapes).argmax()
        self.rows = np.resize(np.flatnonzero(encoded.shapes == commonest_shape), 3)
        self.length = encoded.length(self.rows[0])

        while True:
            try:
                self._survey()
                break
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                if encoded.one_at_a_time:
                    raise InputError(TOO_LARGE) from error
                encoded.one_at_a_time = True

    def _survey(self) -> None:
        small = self._first_rows(2)
        large = self._first_rows(3)
        with blamed_on_the_model():
            self.module_calls, self.nonlinearities, small_result = watch(self.module, small)
            calls_in_large, _, large_result = watch(self.module, large)
        self.tokens = small.tokens
        self.joined = joined_keys(small.kwargs)
        self._find_batch_axes(calls_in_large, small.size, large.size)
        self.sample = small
        self.result = self.comparable(small, small_result)
        self._check_repeats(small, self.result, self.comparable(large, large_result))

        self.shared = _shared_arguments(small, large)
        self.calls = Counter(id(module_call.module) for module_call in self.module_calls)
        self.budget = _batch_budget(self.encoded)
        self._mark_shared()
        self._sizes = self._output_sizes()
        self.precise_layers = self._precise_head()

    def precise(self) -> AbstractContextManager[None]:
        """Within this block, a 16-bit model computes its last layer in float32."""
        return overriding(self.precise_layers)

    def in_float32(self, call: Call) -> Tensor | None:
        """The scores that a 16-bit model's weights give when nothing is rounded to 16 bits. None if that cannot run."""
        try:
            with torch.no_grad(), InFloat32():
                return call.scores(call.forward(self.module), self.encoded.interface.score)
        except (InputError, RuntimeError, MemoryError):  # Its kernels may take 16 bits alone.
            return None

    def _precise_head(self) -> dict[nn.Module, Callable[..., Any]]:
        layers = [each.module for each in self.module_calls if any(True for _ in each.module.parameters(recurse=False))]
        head = head_in_float32(layers[-1]) if layers and self.calls[id(layers[-1])] == 1 else {}
        if head:
            try:
                with torch.no_grad(), overriding(head):
                    self.result = self.comparable(self.sample, self.sample.forward(self.module))
            except InputError:  # What follows that layer may need 16 bits.
                return {}
        return head

    def calls_of(self, module: nn.Module | None) -> list[ModuleCall]:
        return [module_call for module_call in self.module_calls if module_call.module is module]

    def call_number(self, module_call: ModuleCall) -> int | None:
        """The `call` of a site at this call: None if its module runs only once."""
        return module_call.call if self.calls[id(module_call.module)] > 1 else None

    def comparable(self, call: Call, result: Any) -> Tensor | None:
        """What two passes must agree in: the scores, or for a model without a head its first tensor."""
        try:
            return call.scores(result, self.encoded.interface.score).detach()
        except InputError:
            return first_tensor(result)

    def tokens_per_batch(self, after: int = 0) -> int:
        """How many tokens (or rows, without texts) keep the largest activation after this time within the budget."""
        largest_per_row = max((size for time, size in self._sizes if time >= after), default=1)
        # A floor on the size keeps a tiny model's batches to about `MOST_ROWS`.
        least_per_row = BATCH_BYTES / FLOAT_BYTES / MOST_ROWS
        numbers_per_token = max(largest_per_row, least_per_row) / self.length
        return max(int(self.budget / FLOAT_BYTES / numbers_per_token), 1)

    def _first_rows(self, count: int) -> Call:
        if self.encoded.one_at_a_time:
            count = 1
        return self.encoded.calls(self.rows[:count])[0]

    def _output_sizes(self) -> list[tuple[int, float]]:
        """The time of each output, and how many numbers it has for one row."""
        vocabulary = vocabulary_size(self.module)
        sizes = []
        for module_call in self.module_calls:
            output = module_call.output
            # A language model's logits are kept for the last token alone, so they do not grow with the tokens.
            if output and output.batch_axis is not None and output.shape[-1] != vocabulary:
                sizes.append((output.time, math.prod(output.shape) / self.sample.size))
        return sizes

    def _mark_shared(self) -> None:
        last_start = {id(module_call.module): module_call.start for module_call in self.module_calls}
        for module_call in self.module_calls:
            outer = module_call.parent
            while outer and outer.end < last_start[id(module_call.module)]:
                outer.holds_shared = True
                outer = outer.parent

    def _find_batch_axes(self, calls_in_large: list[ModuleCall], small: int, large: int) -> None:
        """Compare each tensor with its twin in the pass over `large` rows."""
        twins = {(id(module_call.module), module_call.call): module_call for module_call in calls_in_large}
        for module_call in self.module_calls:
            twin = twins.get((id(module_call.module), module_call.call))
            if twin is None:
                continue
            # Other modules that fold the batch into an axis, as for windows, may put its rows in any order.
            takes_patches = bool(self.joined) and module_call.path in self.encoded.non_text_paths
            module_call.input = _with_batch_axis(module_call.input, twin.input, small, large, takes_patches)
            module_call.output = _with_batch_axis(module_call.output, twin.output, small, large, takes_patches)

    def _check_repeats(self, call: Call, result: Tensor | None, larger_result: Tensor | None) -> None:
        """Noise between runs would read as an effect, so a model whose output wanders is refused."""
        if result is None or larger_result is None or self.encoded.interface.is_noisy:
            return
        if result.shape[:1] != (call.size,) or not result.is_floating_point():
            return
        same_rows = larger_result[: call.size]
        if not _close(result, same_rows, 1e-4):
            # The same pass again tells randomness from an effect of the batch.
            if not _close(result, self.comparable(call, call.forward(self.module)), 1e-4):
                raise NoisyModelError
            if not _close(result, same_rows, 0.1):
                raise InputError(
                    "The model's output for one input depends on the others in its batch. "
                    "Use running statistics in its batch normalisation, and mix no rows."
                )
            # In 16 bits a small difference is rounding. In more, rows affect one another, and so must run alone.
            bits = torch.finfo(self.encoded.dtype or torch.float32).bits
            if bits > 16 and not _close(result, same_rows, 1e-3):
                self.encoded.one_at_a_time = True
        if self.encoded.device.type in DOUBTED_DEVICES:
            self._check_against_cpu(call, result)

    def _check_against_cpu(self, call: Call, result: Tensor) -> None:
        args, kwargs = map_tensors(Tensor.cpu, (call.args, call.kwargs))
        cpu_model = copy.deepcopy(self.module).cpu()
        on_cpu = self.comparable(call, replace(call, args=args, kwargs=kwargs).forward(cpu_model))
        if not _close(result.cpu(), on_cpu, max(1e-3, 8 * torch.finfo(self.encoded.dtype or torch.float32).eps)):
            raise InputError(f"The model's output on {self.encoded.device} differs from the CPU's. Use the CPU.")


def _shared_arguments(small: Call, large: Call) -> set[str]:
    shared = set()
    for name, value in small.kwargs.items():
        if isinstance(value, Tensor) and small.size < large.size and value.shape == large.kwargs[name].shape:
            shared.add(name)
    return shared


def _batch_budget(encoded: Encoded) -> int:
    if encoded.device.type != "cpu":
        # A power of two, so that a little more or less free memory gives the same batches.
        share = max(free_bytes(encoded.device) // ACTIVATIONS_AT_ONCE, BATCH_BYTES)
        return min(1 << (share.bit_length() - 1), 128 * BATCH_BYTES)
    # A CPU is quickest on batches that stay near its caches.
    return BATCH_BYTES if encoded.tokens else 2 * BATCH_BYTES


def _with_batch_axis(
    info: TensorInfo | None, twin: TensorInfo | None, small: int, large: int, takes_patches: bool
) -> TensorInfo | None:
    """The batch axis is the first that has `small` entries here and `large` in the twin."""
    if not (info and twin and len(info.shape) == len(twin.shape)):
        return info
    if takes_patches and len(info.shape) > 1 and info.shape[0] * large == twin.shape[0] * small:
        shape = (small, info.shape[0] // small, *info.shape[1:])  # [examples, patches of each, d]
        return replace(info, shape=shape, batch_axis=0, joined=True)
    for axis, sizes in enumerate(zip(info.shape, twin.shape, strict=True)):
        if sizes == (small, large):
            return replace(info, batch_axis=axis)
    return info


def _close(first: Tensor, second: Tensor | None, relative: float) -> bool:
    first = first.nan_to_num(0, 0, 0)
    return second is not None and bool((first - second.nan_to_num(0, 0, 0)).abs().max() <= relative * first.abs().max())
