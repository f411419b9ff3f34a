"""Watching one pass, to learn where a model attends and which layer then mixes each attention's heads.

Names and configurations differ from one architecture to the next, but the arithmetic of attention does not.
"""

from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from claimcard.core.layout import first_tensor
from claimcard.models.calling import Call
from claimcard.models.tracing.products import Product, ProductWatcher, visible_attention
from claimcard.models.tracing.trace import Trace
from claimcard.models.tracing.watching import ModuleCall


@dataclass(frozen=True, eq=False)
class Attention:
    """One attention layer, as it ran.

    Attributes:
        module_call: The innermost call that holds both the products and the projection.
        products: One, or several if heads or chunks are computed apart. Each is keyed by its number in `module_call`.
        projection: The layer that mixes the heads. None if no one layer takes them.
        carriers: The calls, each with `input` or `output`, where the heads' outputs pass before they are mixed.
    """

    module_call: ModuleCall
    products: dict[int, Product]
    projection: ModuleCall | None
    carriers: list[tuple[ModuleCall, str]]


_known: WeakKeyDictionary[Trace, list[Attention]] = WeakKeyDictionary()


def attentions_of(trace: Trace) -> list[Attention]:
    """The model's attention layers, in the order in which they run. It takes one pass, and only the first time."""
    if trace not in _known:
        _known[trace] = _AttentionWatcher(trace).attentions()
    return _known[trace]


def lone_call(trace: Trace) -> Call:
    """A pass over one input, in which attention has no axis of examples to be mistaken for that of the heads."""
    return trace.encoded.calls(trace.rows[:1])[0]


def holds(outer: ModuleCall, inner: ModuleCall) -> bool:
    """Whether one call is another, or runs within it."""
    return outer.start <= inner.start <= outer.end


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower() and not any(module.children())


def mixes_features(module: nn.Module) -> bool:
    """Whether this is a linear layer or a convolution, also a quantised one, or one that is wrapped in an adapter."""
    if hasattr(module, "in_features"):
        return True
    weight = getattr(module, "weight", None)
    is_depthwise = getattr(module, "groups", 1) == getattr(module, "in_channels", 0)
    return isinstance(weight, Tensor) and weight.ndim >= 2 and not (is_depthwise or is_norm(module))


class _AttentionWatcher:
    """For each product of one pass: the call that computed it, and the calls that its result went through."""

    def __init__(self, trace: Trace) -> None:
        self._module_calls = {(module_call.module, module_call.call): module_call for module_call in trace.module_calls}
        self._counts: Counter[nn.Module] = Counter()
        self._running: list[ModuleCall | None] = []  # None is a call that the trace did not see, such as an expert's.
        self._layers_running = 0
        self._owners: dict[Product, ModuleCall] = {}
        self._readers: dict[Product, list[ModuleCall]] = defaultdict(list)
        self._carriers: dict[Product, list[tuple[ModuleCall, str]]] = defaultdict(list)
        self._watcher = ProductWatcher(self._note)
        self._layers = {module for module in trace.module.modules() if mixes_features(module)}
        call = lone_call(trace)
        with ExitStack() as hooks:
            for module in trace.module.modules():
                hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            with visible_attention(trace.module), self._watcher:
                call.forward(trace.module)

    def attentions(self) -> list[Attention]:
        """Products whose results go to the same layer are one attention."""
        groups: dict[int, list[Product]] = defaultdict(list)
        for product, owner in self._owners.items():
            if not self._is_across_layers(product):
                groups[id(self._projection(product) or owner)].append(product)
        return [self._attention(products) for products in groups.values()]

    def _is_across_layers(self, product: Product) -> bool:
        """Some models let each token attend to its own earlier layers. That has a matrix per token, and no heads."""
        inputs = [reader.input for reader in self._readers[product]]
        fills_the_layer = any(info and len(info.shape) <= 3 and info.shape[-1] == product.value_size for info in inputs)
        return fills_the_layer and product.matrices > 1

    def _attention(self, products: list[Product]) -> Attention:
        projection = self._projection(products[0])
        parts = [self._owners[product] for product in products] + ([projection] if projection else [])
        # Climb to the innermost call that holds them all.
        module_call = parts[0]
        while module_call.parent and not all(holds(module_call, part) for part in parts):
            module_call = module_call.parent
        within = [product for product, owner in self._owners.items() if holds(module_call, owner)]
        numbered = {within.index(product): product for product in products}
        carriers = [carrier for product in products for carrier in self._carriers[product]]
        return Attention(module_call, numbered, projection, carriers)

    def _projection(self, product: Product) -> ModuleCall | None:
        readers = self._readers[product]
        return readers[0] if len(readers) == 1 else None

    def _note(self, product: Product) -> None:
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
