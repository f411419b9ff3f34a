"""Tracing a model on two rows and then three, to record the order of its module calls and their tensors' shapes.

A module's order in `named_modules()` does not show when or how often it runs, and the batch axis can be identified only
because it grows with the batch. Both are therefore observed, with no assumptions about the architecture.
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

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError, NoisyModelError
from claimcard.core.site import Site
from claimcard.core.user_code import out_of_memory
from claimcard.data.datasets import joined_keys
from claimcard.network.devices import free_bytes
from claimcard.network.forward import Call, map_tensors, wrap_model_errors
from claimcard.network.huggingface import vocabulary_size
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.precision import Float32Mode, head_in_float32
from claimcard.network.state_guard import override_forward
from claimcard.network.tensors import first_tensor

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

BATCH_BYTES = 8 * 2**20
MAX_LIVE_ACTIVATIONS = 64  # Leaves room for a pass's own activations, and the recorded ones of every layer.
MAX_BATCH_ROWS = 4096
INPUT_TOO_LARGE_MESSAGE = "One input alone does not fit in memory. Use smaller inputs, or --dtype bf16."
FLOAT_BYTES = 4
CPU_CHECKED_DEVICES = ("mps",)  # Results on these devices are checked against the CPU's.


@dataclass(frozen=True)
class TensorInfo:
    """An input or output tensor of a module.

    Attributes:
        identity: An id that is equal for the same tensor object.
        time: The tensor's time step in the trace.
        hint: The feature axis (1 or -1) and width of the nearest layer that declares them.
        batch_axis: The axis whose size tracks the batch size, or None if there is no such axis.
        joined: Whether the examples' patches are concatenated, as `[patches, d]`. `shape` is then
            `[examples, patches per example, d]`.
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
    """One call of a module.

    Attributes:
        parent: The enclosing call.
        contains_shared_module: Whether the call contains a call of a module that runs again after this call has ended.
        has_side_effects: Whether the call adds to a dict argument, as a layer that shares its keys does.
    """

    path: str
    module: nn.Module
    call: int
    parent: "ModuleCall | None"
    start: int
    end: int = 0
    input: TensorInfo | None = None
    output: TensorInfo | None = None
    contains_shared_module: bool = False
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


class _NonlinearityWatcher(TorchFunctionMode):
    """Records the module tensors passed to functional activations, such as `x.relu()`, which hooks cannot see."""

    def __init__(self, identities: WeakIdKeyDictionary) -> None:
        super().__init__()
        self.identities = identities
        self.name_by_identity: dict[int, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = nonlinearity_name(func)
        if name and args and isinstance(args[0], Tensor) and args[0] in self.identities:
            self.name_by_identity[self.identities[args[0]]] = name
        return func(*args, **(kwargs or {}))


def _trace_pass(root: nn.Module, call: Call) -> tuple[list[ModuleCall], dict[int, str], Any]:
    """Run one pass. Return its module calls, the nonlinearity applied to each tensor (by identity), and the result."""
    module_calls: list[ModuleCall] = []
    running: list[ModuleCall] = []
    dicts: list[list[tuple[Any, int]]] = []  # The dict arguments of each running call, with their sizes.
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
                raise InputError("A TorchScript module does not support hooks. Pass the original nn.Module.")
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
        with _NonlinearityWatcher(identities) as nonlinearities:
            result = call.forward(root)
    return module_calls, nonlinearities.name_by_identity, result


class Trace:
    """The calls of a model's modules, ordered by start time. The first is the call of the model itself.

    Attributes:
        rows: The traced rows, which have the commonest shape. `length` is their number of tokens, or 1.
        sample: The smaller of the two traced passes. Its `result` is the reference for later passes.
        shared: The arguments that do not grow with the batch, such as CLIP's prompts.
        calls: The number of calls of each module, keyed by its `id`.
        findings: What the engine has verified about the model. Copies of a trace share them.
        budget: The target maximum size of one activation of a batch, in bytes.
    """

    def __init__(self, encoded: Encoded) -> None:
        self.encoded = encoded
        self.module = encoded.interface.module
        self.rows = _typical_rows(encoded)
        self.findings: dict[str, Any] = {}
        self.length = encoded.length(self.rows[0])

        while True:
            try:
                self._record()
                break
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                if encoded.one_at_a_time:
                    raise InputError(INPUT_TOO_LARGE_MESSAGE) from error
                encoded.one_at_a_time = True

    @classmethod
    def of(cls, encoded: Encoded) -> "Trace":
        """Trace the model, or reuse the trace in its workspace if that was made on the same kind of text."""
        workspace = encoded.interface.workspace
        if not (workspace and workspace.interface is encoded.interface and encoded.inputs.is_text and encoded.tokens):
            return cls(encoded)
        earlier: Trace | None = workspace.trace
        if earlier is None:
            workspace.trace = trace = cls(encoded)
            return trace
        if _form(earlier.encoded) != _form(encoded):
            return cls(encoded)
        trace = copy.copy(earlier)
        trace.encoded = encoded
        trace.rows = _typical_rows(encoded)
        encoded.one_at_a_time = earlier.encoded.one_at_a_time
        return trace

    def _record(self) -> None:
        small = self._first_rows(2)
        large = self._first_rows(3)
        with wrap_model_errors():
            self.module_calls, self.nonlinearities, small_result = _trace_pass(self.module, small)
            calls_in_large, _, large_result = _trace_pass(self.module, large)
        self.tokens = small.tokens
        self.joined = joined_keys(small.kwargs)
        self._find_batch_axes(calls_in_large, small.size, large.size)
        self.sample = small
        self.result = self.comparable(small, small_result)
        self._check_deterministic(small, self.result, self.comparable(large, large_result))

        self.shared = _shared_arguments(small, large)
        self.calls = Counter(id(module_call.module) for module_call in self.module_calls)
        self.budget = _batch_budget(self.encoded)
        self._mark_shared()
        self._sizes = self._output_sizes()
        self.float32_overrides = self._float32_head()

    def precise(self) -> AbstractContextManager[None]:
        """Return a context in which a 16-bit model computes its last layer in float32."""
        return override_forward(self.float32_overrides)

    def in_float32(self, call: Call) -> Tensor | None:
        """Return a 16-bit model's scores when it computes in float32, or None if it cannot run that way."""
        try:
            with torch.no_grad(), Float32Mode():
                return call.scores(call.forward(self.module), self.encoded.interface.score)
        except (InputError, RuntimeError, MemoryError):  # Its kernels may support only 16-bit inputs.
            return None

    def _float32_head(self) -> dict[nn.Module, Callable[..., Any]]:
        layers = [call.module for call in self.module_calls if any(True for _ in call.module.parameters(recurse=False))]
        head = head_in_float32(layers[-1]) if layers and self.calls[id(layers[-1])] == 1 else {}
        if head:
            try:
                with torch.no_grad(), override_forward(head):
                    self.result = self.comparable(self.sample, self.sample.forward(self.module))
            except InputError:  # The operations after that layer may need 16-bit inputs.
                return {}
        return head

    def calls_of(self, module: nn.Module | None) -> list[ModuleCall]:
        return [module_call for module_call in self.module_calls if module_call.module is module]

    def call_number(self, module_call: ModuleCall) -> int | None:
        """Return the `call` index for a site at this call, or None if its module runs only once."""
        return module_call.call if self.calls[id(module_call.module)] > 1 else None

    def site_at(self, module_call: ModuleCall, io: str = "output") -> Site:
        """Return the site at a call's input or output."""
        return Site(module_call.path, io="input" if io == "input" else "output", call=self.call_number(module_call))

    def comparable(self, call: Call, result: Any) -> Tensor | None:
        """Return the tensor used to compare two passes: the scores, or the first tensor if the model has no head."""
        try:
            return call.scores(result, self.encoded.interface.score).detach()
        except InputError:
            return first_tensor(result)

    def tokens_per_batch(self, after: int = 0) -> int:
        """Return how many tokens (or non-text rows) keep every activation from time `after` on within the budget."""
        largest_per_row = max((size for time, size in self._sizes if time >= after), default=1)
        # A lower bound on the size limits a tiny model's batches to about `MAX_BATCH_ROWS`.
        min_per_row = BATCH_BYTES / FLOAT_BYTES / MAX_BATCH_ROWS
        elements_per_token = max(largest_per_row, min_per_row) / self.length
        return max(int(self.budget / FLOAT_BYTES / elements_per_token), 1)

    def _first_rows(self, count: int) -> Call:
        if self.encoded.one_at_a_time:
            count = 1
        return self.encoded.calls(self.rows[:count])[0]

    def _output_sizes(self) -> list[tuple[int, float]]:
        """Return each output's time step and its number of elements per row."""
        vocabulary = vocabulary_size(self.module)
        sizes = []
        for module_call in self.module_calls:
            output = module_call.output
            # A language model's logits are computed only for the last token, so they do not grow with the length.
            if output and output.batch_axis is not None and output.shape[-1] != vocabulary:
                sizes.append((output.time, math.prod(output.shape) / self.sample.size))
        return sizes

    def _mark_shared(self) -> None:
        last_start = {id(module_call.module): module_call.start for module_call in self.module_calls}
        for module_call in self.module_calls:
            outer = module_call.parent
            while outer and outer.end < last_start[id(module_call.module)]:
                outer.contains_shared_module = True
                outer = outer.parent

    def _find_batch_axes(self, calls_in_large: list[ModuleCall], small: int, large: int) -> None:
        """Compare each tensor with its counterpart in the pass over `large` rows."""
        twins = {(id(module_call.module), module_call.call): module_call for module_call in calls_in_large}
        for module_call in self.module_calls:
            twin = twins.get((id(module_call.module), module_call.call))
            if twin is None:
                continue
            # Other modules that fold the batch into an axis, as windowed attention does, may reorder its rows.
            has_patches = bool(self.joined) and module_call.path in self.encoded.non_text_paths
            module_call.input = _with_batch_axis(module_call.input, twin.input, small, large, has_patches)
            module_call.output = _with_batch_axis(module_call.output, twin.output, small, large, has_patches)

    def _check_deterministic(self, call: Call, result: Tensor | None, larger_result: Tensor | None) -> None:
        """Reject a model whose output is random or depends on the batch, since noise would look like an effect."""
        if result is None or larger_result is None or self.encoded.interface.is_noisy:
            return
        if result.shape[:1] != (call.size,) or not result.is_floating_point():
            return
        same_rows = larger_result[: call.size]
        if not _is_close(result, same_rows, 1e-4):
            # Repeating the pass distinguishes randomness from a dependence on the batch.
            if not _is_close(result, self.comparable(call, call.forward(self.module)), 1e-4):
                raise NoisyModelError
            if not _is_close(result, same_rows, 0.1):
                raise InputError(
                    "The model's output for one input depends on the others in its batch. "
                    "Use running statistics in its batch normalisation, and avoid layers that mix rows."
                )
            # In 16 bits a small difference is rounding error. At higher precision, rows interact and must run singly.
            bits = torch.finfo(self.encoded.dtype or torch.float32).bits
            if bits > 16 and not _is_close(result, same_rows, 1e-3):
                self.encoded.one_at_a_time = True
        if self.encoded.device.type in CPU_CHECKED_DEVICES:
            self._check_against_cpu(call, result)

    def _check_against_cpu(self, call: Call, result: Tensor) -> None:
        args, kwargs = map_tensors(Tensor.cpu, (call.args, call.kwargs))
        cpu_model = copy.deepcopy(self.module).cpu()
        on_cpu = self.comparable(call, replace(call, args=args, kwargs=kwargs).forward(cpu_model))
        if not _is_close(result.cpu(), on_cpu, max(1e-3, 8 * torch.finfo(self.encoded.dtype or torch.float32).eps)):
            raise InputError(f"The model's output on {self.encoded.device} differs from the CPU's. Use the CPU.")


def _typical_rows(encoded: Encoded) -> Indices:
    return np.resize(np.flatnonzero(encoded.shapes == np.bincount(encoded.shapes).argmax()), 3)


def _form(encoded: Encoded) -> tuple[Any, ...]:
    """Return what determines the model's arguments and outputs, other than the tokens."""
    return encoded.inputs.kind, encoded.has_answers, encoded.reads_vocabulary, encoded.has_long_answers


def _shared_arguments(small: Call, large: Call) -> set[str]:
    shared = set()
    for name, value in small.kwargs.items():
        if isinstance(value, Tensor) and small.size < large.size and value.shape == large.kwargs[name].shape:
            shared.add(name)
    return shared


def _batch_budget(encoded: Encoded) -> int:
    if encoded.device.type != "cpu":
        # Round to a power of two, so that small changes in free memory do not change the batches.
        share = max(free_bytes(encoded.device) // MAX_LIVE_ACTIVATIONS, BATCH_BYTES)
        return min(1 << (share.bit_length() - 1), 128 * BATCH_BYTES)
    # A CPU is fastest on batches that roughly fit its caches.
    return BATCH_BYTES if encoded.tokens else 2 * BATCH_BYTES


def _with_batch_axis(
    info: TensorInfo | None, twin: TensorInfo | None, small: int, large: int, has_patches: bool
) -> TensorInfo | None:
    """Set the batch axis: the first axis with size `small` in `info` and size `large` in `twin`."""
    if not (info and twin and len(info.shape) == len(twin.shape)):
        return info
    if has_patches and len(info.shape) > 1 and info.shape[0] * large == twin.shape[0] * small:
        shape = (small, info.shape[0] // small, *info.shape[1:])  # [examples, patches per example, d]
        return replace(info, shape=shape, batch_axis=0, joined=True)
    for axis, sizes in enumerate(zip(info.shape, twin.shape, strict=True)):
        if sizes == (small, large):
            return replace(info, batch_axis=axis)
    return info


def _is_close(first: Tensor, second: Tensor | None, relative: float) -> bool:
    first = first.nan_to_num(0, 0, 0)
    return second is not None and bool((first - second.nan_to_num(0, 0, 0)).abs().max() <= relative * first.abs().max())
