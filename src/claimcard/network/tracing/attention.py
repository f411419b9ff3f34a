"""Detecting attention layers, and the projection that mixes each layer's heads, from one pass's tensor operations.

Names and configurations differ between architectures, but the arithmetic does not. Attention multiplies queries by keys
to get scores, applies a softmax to get weights, and multiplies the weights by values. That last step, or a
`scaled_dot_product_attention` that does all three, is called the *product* here. In its result, the heads' outputs are
still separate.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from claimcard.network.forward import Call
from claimcard.network.huggingface import config_of
from claimcard.network.tensors import first_tensor
from claimcard.network.tracing.trace import ModuleCall, Trace

MULTIPLICATIONS = ("matmul", "__matmul__", "bmm", "baddbmm", "einsum")
SOFTMAXES = ("softmax", "exp")  # A softmax may be written out by hand.
ADDITIONS = ("add", "add_", "__add__", "__radd__", "__iadd__")
LINEAR_MAPS = ("linear", "addmm")


@dataclass(frozen=True, eq=False)
class Product:
    """One attention product.

    Attributes:
        matrices: The number of `[queries, keys]` weight matrices. For one input there is one per head, or
            several if the tokens are split into chunks.
        key_size: The width of one head's queries and keys.
        value_size: The width of one head's values, and so of its output.
        sinks: The number of further columns in the softmax, which belong to no key. None if they are not the last.
    """

    matrices: int
    key_size: int
    value_size: int
    sinks: int | None = 0


@dataclass(frozen=True, eq=False)
class _Scores:
    key_size: int
    queries: Tensor
    keys: Tensor


@dataclass(frozen=True, eq=False)
class _Weights:
    scores: _Scores
    softmax: Tensor


class ProductWatcher(TorchFunctionMode):
    """Detects each product, and tracks its result until it reaches a layer or the residual stream.

    Args:
        on_product: Called with each product as it is found.
        nan_matrix: The indices of a product and of one of its matrices, whose result is set to NaN.

    Attributes:
        operands: The queries, keys and values of each product that exposes them.
    """

    def __init__(
        self, on_product: Callable[[Product], None] = lambda product: None, nan_matrix: tuple[int, int] | None = None
    ) -> None:
        super().__init__()
        self._on_product = on_product
        self._nan_matrix = nan_matrix
        self._count = 0
        self.operands: dict[Product, tuple[Tensor, ...]] = {}
        # Each tensor's role: `_Scores`, `_Weights`, or the set of products whose results it contains.
        self._roles = WeakIdKeyDictionary()

    def products_in(self, tensor: Tensor | None) -> frozenset[Product]:
        """Return the products whose results this tensor contains."""
        role = None if tensor is None else self._roles.get(tensor)
        return role if isinstance(role, frozenset) else frozenset()

    def forget(self, value: Any) -> None:
        for tensor in _tensors(value):
            self._roles.pop(tensor, None)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        operands = _tensors((args, kwargs))
        if name in MULTIPLICATIONS and (name != "einsum" or len(operands) == 2):
            return self._multiply(func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        if name == "scaled_dot_product_attention":
            # The result is [..., heads, queries, value size], with a [queries, value size] matrix for each head.
            named = dict(zip(("query", "key", "value"), args, strict=False)) | dict(kwargs or {})
            product = Product(result.shape[:-2].numel(), named["query"].shape[-1], result.shape[-1])
            self.operands[product] = named["query"], named["key"], named["value"]
            result = self._report(product, result)
            self._roles[result] = frozenset([product])
        elif name == "multi_head_attention_forward":
            # This call both attends and mixes the heads, so its result is not tracked.
            self._on_product(Product(0, 0, 0))
            self._count += 1
        elif name not in LINEAR_MAPS:
            self._propagate_role(name, operands, args[0] if name == "__setitem__" else result)
        return result

    def _multiply(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run a matrix product, which may be weights by values, or queries by keys."""
        left, right = _tensors((args, kwargs))[-2:]  # baddbmm takes a bias first.
        weights = next((side for side in (left, right) if isinstance(self._roles.get(side), _Weights)), None)
        learned = isinstance(left, nn.Parameter) or isinstance(right, nn.Parameter)
        if weights is None or learned or min(left.ndim, right.ndim) < 3:
            result = func(*args, **kwargs)
            if not learned and min(left.ndim, right.ndim) >= 3:
                self._roles[result] = _Scores(left.shape[-1], left, right)
            return result
        # The values are [..., keys, value size], or transposed if they are the left operand of a matmul.
        values = right if weights is left else left
        is_transposed = weights is right and func.__name__ != "einsum"
        value_size = values.shape[-2 if is_transposed else -1]
        scores, softmax = self._roles[weights].scores, self._roles[weights].softmax
        sinks = 0 if is_transposed else _count_sinks(softmax, weights)
        product = Product(weights.shape[:-2].numel(), scores.key_size, value_size, sinks)
        self.operands[product] = scores.queries, scores.keys, values
        used = self._report(product, weights)
        args, kwargs = tree_map(lambda part: used if part is weights else part, (args, kwargs))
        result = func(*args, **kwargs)
        self._roles[result] = frozenset([product])
        return result

    def _report(self, product: Product, matrices: Tensor) -> Tensor:
        """Report a product. Return `matrices`, `[..., rows, columns]`, with one set to NaN if that was requested."""
        self._on_product(product)
        self._count += 1
        if self._nan_matrix is None or self._nan_matrix[0] != self._count - 1:
            return matrices
        copy = matrices.clone()
        copy[torch.unravel_index(torch.tensor(self._nan_matrix[1]), matrices.shape[:-2])] = torch.nan
        return copy

    def _propagate_role(self, name: str, operands: list[Tensor], result: Any) -> None:
        """Propagate the operands' role to the result of any other operation, such as a transpose, a mask or a gate."""
        roles = [self._roles[operand] for operand in operands if operand in self._roles]
        results = [role for role in roles if isinstance(role, frozenset)]
        if results and name in ADDITIONS and len(results) < len(operands):
            self.forget(result)  # The heads' outputs were added to something else, such as the residual stream.
            return
        if not roles:
            return
        weights = [role for role in roles if isinstance(role, _Weights)]
        # The latest stage of attention takes precedence: results over weights, and weights over scores.
        role = frozenset().union(*results) if results else (weights or roles)[0]
        if isinstance(role, _Scores) and name in SOFTMAXES:
            role = _Weights(role, _tensors(result)[0].detach())
        for tensor in _tensors(result):
            if tensor.is_floating_point() or tensor.is_quantized:
                self._roles[tensor] = role


def _count_sinks(softmax: Tensor, weights: Tensor) -> int | None:
    """Return how many columns were dropped from the end of the softmax before it weighted the values."""
    keys = weights.shape[-1]
    if softmax.shape[:-1] != weights.shape[:-1] or softmax.shape[-1] <= keys:
        return 0
    is_prefix = torch.allclose(softmax[..., :keys].to(weights), weights, equal_nan=True)
    return softmax.shape[-1] - keys if is_prefix else None


@contextmanager
def unfused_attention(module: nn.Module) -> Iterator[None]:
    """Compute attention with plain PyTorch operations within this context, since a fused kernel hides them."""
    with ExitStack() as undo, sdpa_kernel(SDPBackend.MATH), torch.no_grad():
        for config in filter(None, map(config_of, module.modules())):
            implementation = vars(config).get("_attn_implementation_internal")
            if implementation not in (None, "eager", "sdpa"):
                undo.callback(setattr, config, "_attn_implementation_internal", implementation)
                config._attn_implementation_internal = "eager"
        yield


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


@dataclass(frozen=True, eq=False)
class Attention:
    """One traced attention layer.

    Attributes:
        module_call: The innermost call that contains both the products and the projection.
        products: The products, keyed by their index in `module_call`. There are several if heads or chunks are computed
            separately.
        projection: The layer that mixes the heads, or None if no single layer receives them.
        carriers: The calls, each with `input` or `output`, that the heads' outputs pass through before they are mixed.
    """

    module_call: ModuleCall
    products: dict[int, Product]
    projection: ModuleCall | None
    carriers: list[tuple[ModuleCall, str]]


_attention_cache: WeakKeyDictionary[Trace, list[Attention]] = WeakKeyDictionary()


def attentions_of(trace: Trace) -> list[Attention]:
    """Return the model's attention layers in execution order. The first call runs one pass, and caches the result."""
    if trace not in _attention_cache:
        _attention_cache[trace] = _AttentionWatcher(trace).attentions()
    return _attention_cache[trace]


def single_input_call(trace: Trace) -> Call:
    """Return a call on a single input, so that the batch axis cannot be mistaken for the head axis."""
    return trace.encoded.calls(trace.rows[:1])[0]


def contains_call(outer: ModuleCall, inner: ModuleCall) -> bool:
    """Whether `inner` is the call `outer`, or runs within it."""
    return outer.start <= inner.start <= outer.end


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower() and not any(module.children())


def bypass_norm(module: nn.Module, args: tuple[Any, ...], result: Any) -> Tensor | None:
    """A forward hook that makes a normalisation layer return its input."""
    same_shape = args and isinstance(args[0], Tensor) and isinstance(result, Tensor) and args[0].shape == result.shape
    return args[0].to(result) if same_shape else None


def mixes_features(module: nn.Module) -> bool:
    """Whether this is a linear layer or a convolution, possibly quantised or wrapped in an adapter."""
    if hasattr(module, "in_features"):
        return True
    weight = getattr(module, "weight", None)
    is_depthwise = getattr(module, "groups", 1) == getattr(module, "in_channels", 0)
    return isinstance(weight, Tensor) and weight.ndim >= 2 and not (is_depthwise or is_norm(module))


class _AttentionWatcher:
    """Records, for each product of one pass, the call that computed it and the calls that its result goes through."""

    def __init__(self, trace: Trace) -> None:
        self._module_calls = {(module_call.module, module_call.call): module_call for module_call in trace.module_calls}
        self._counts: Counter[nn.Module] = Counter()
        self._running: list[ModuleCall | None] = []  # None marks a call that is not in the trace, such as an expert's.
        self._layers_running = 0
        self._owners: dict[Product, ModuleCall] = {}
        self._readers: dict[Product, list[ModuleCall]] = defaultdict(list)
        self._carriers: dict[Product, list[tuple[ModuleCall, str]]] = defaultdict(list)
        self._watcher = ProductWatcher(self._record_owner)
        self._layers = {module for module in trace.module.modules() if mixes_features(module)}
        call = single_input_call(trace)
        with ExitStack() as hooks:
            for module in trace.module.modules():
                hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            with unfused_attention(trace.module), self._watcher:
                call.forward(trace.module)

    def attentions(self) -> list[Attention]:
        """Group the products into attention layers, by the layer that receives their results."""
        groups: dict[int, list[Product]] = defaultdict(list)
        for product, owner in self._owners.items():
            if not self._is_across_layers(product):
                groups[id(self._projection(product) or owner)].append(product)
        return [self._attention(products) for products in groups.values()]

    def _is_across_layers(self, product: Product) -> bool:
        """Whether each token attends to its own earlier layers. Such a product has a matrix per token, and no heads."""
        inputs = [reader.input for reader in self._readers[product]]
        fills_the_layer = any(info and len(info.shape) <= 3 and info.shape[-1] == product.value_size for info in inputs)
        return fills_the_layer and product.matrices > 1

    def _attention(self, products: list[Product]) -> Attention:
        projection = self._projection(products[0])
        parts = [self._owners[product] for product in products] + ([projection] if projection else [])
        # Ascend to the innermost call that contains all the parts.
        module_call = parts[0]
        while module_call.parent and not all(contains_call(module_call, part) for part in parts):
            module_call = module_call.parent
        within = [product for product, owner in self._owners.items() if contains_call(module_call, owner)]
        numbered = {within.index(product): product for product in products}
        carriers = [carrier for product in products for carrier in self._carriers[product]]
        return Attention(module_call, numbered, projection, carriers)

    def _projection(self, product: Product) -> ModuleCall | None:
        readers = self._readers[product]
        return readers[0] if len(readers) == 1 else None

    def _record_owner(self, product: Product) -> None:
        self._owners[product] = next(module_call for module_call in reversed(self._running) if module_call)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        module_call = self._module_calls.get((module, self._counts[module]))
        self._counts[module] += 1
        self._running.append(module_call)
        for product in self._watcher.products_in(first_tensor((args, kwargs))):
            if module_call:
                self._carriers[product].append((module_call, "input"))
            # Within an adapter, the input of one inner layer is only one of the paths that the heads take.
            if module_call and module in self._layers and not self._layers_running:
                self._readers[product].append(module_call)
        self._layers_running += module in self._layers

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        module_call = self._running.pop()
        if module in self._layers:
            self._layers_running -= 1
            self._watcher.forget(result)
        if module_call:
            for product in self._watcher.products_in(first_tensor(result)):
                self._carriers[product].append((module_call, "output"))
