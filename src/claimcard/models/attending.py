"""Watching one pass, to learn where a model attends and which layer then mixes each attention's heads."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from claimcard.core.layout import first_tensor
from claimcard.models.calling import Call
from claimcard.models.products import Product, ProductWatcher, visible_attention
from claimcard.models.survey import Firing, Survey


@dataclass(frozen=True, eq=False)
class Attention:
    """One attention layer, as it ran.

    Attributes:
        firing: The innermost call that holds both the products and the projection.
        products: One, or several if heads or chunks are computed apart. Each is keyed by its number within `firing`.
        projection: The layer that mixes the heads. None if no one layer takes them.
        carriers: The calls, each with `input` or `output`, where the heads' outputs pass before they are mixed.
    """

    firing: Firing
    products: dict[int, Product]
    projection: Firing | None
    carriers: list[tuple[Firing, str]]


_known: WeakKeyDictionary[Survey, list[Attention]] = WeakKeyDictionary()


def attentions_of(survey: Survey) -> list[Attention]:
    """The model's attention layers, in the order in which they run. It takes one pass, and only the first time."""
    if survey not in _known:
        _known[survey] = _Trace(survey).attentions()
    return _known[survey]


def lone_call(survey: Survey) -> Call:
    """A pass over one input, in which attention has no axis of examples to be mistaken for that of the heads."""
    return survey.encoded.calls(survey.rows[:1])[0]


def holds(outer: Firing, inner: Firing) -> bool:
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


class _Trace:
    """For each product of one pass: the call that computed it, and the calls that its result went through."""

    def __init__(self, survey: Survey) -> None:
        self._firings = {(firing.module, firing.call): firing for firing in survey.firings}
        self._counts: Counter[nn.Module] = Counter()
        self._running: list[Firing | None] = []  # None is a call that the survey did not see, such as an expert's.
        self._layers_running = 0
        self._owners: dict[Product, Firing] = {}
        self._takers: dict[Product, list[Firing]] = defaultdict(list)
        self._carriers: dict[Product, list[tuple[Firing, str]]] = defaultdict(list)
        self._watcher = ProductWatcher(self._note)
        self._layers = {module for module in survey.module.modules() if mixes_features(module)}
        call = lone_call(survey)
        with ExitStack() as hooks:
            for module in survey.module.modules():
                hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            with visible_attention(survey.module), self._watcher:
                call.forward(survey.module)

    def attentions(self) -> list[Attention]:
        """Products whose results go to the same layer are one attention."""
        groups: dict[int, list[Product]] = defaultdict(list)
        for product, owner in self._owners.items():
            if not self._is_across_layers(product):
                groups[id(self._projection(product) or owner)].append(product)
        return [self._attention(products) for products in groups.values()]

    def _is_across_layers(self, product: Product) -> bool:
        """Some models let each token attend to its own earlier layers. That has a matrix per token, and no heads."""
        inputs = [taker.input for taker in self._takers[product]]
        fills_the_layer = any(seen and len(seen.shape) <= 3 and seen.shape[-1] == product.value_size for seen in inputs)
        return fills_the_layer and product.matrices > 1

    def _attention(self, products: list[Product]) -> Attention:
        projection = self._projection(products[0])
        parts = [self._owners[product] for product in products] + ([projection] if projection else [])
        firing = parts[0]
        while firing.parent and not all(holds(firing, part) for part in parts):
            firing = firing.parent
        within = [product for product, owner in self._owners.items() if holds(firing, owner)]
        numbered = {within.index(product): product for product in products}
        carriers = [carrier for product in products for carrier in self._carriers[product]]
        return Attention(firing, numbered, projection, carriers)

    def _projection(self, product: Product) -> Firing | None:
        takers = self._takers[product]
        return takers[0] if len(takers) == 1 else None

    def _note(self, product: Product) -> None:
        self._owners[product] = next(firing for firing in reversed(self._running) if firing)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        firing = self._firings.get((module, self._counts[module]))
        self._counts[module] += 1
        self._running.append(firing)
        for product in self._watcher.products_in(first_tensor((args, kwargs))):
            if firing:
                self._carriers[product].append((firing, "input"))
            # Within an adapter, the input of one inner layer is only one of the paths that the heads take.
            if firing and module in self._layers and not self._layers_running:
                self._takers[product].append(firing)
        self._layers_running += module in self._layers

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        firing = self._running.pop()
        if module in self._layers:
            self._layers_running -= 1
            self._watcher.forget(result)
        if firing:
            for product in self._watcher.products_in(first_tensor(result)):
                self._carriers[product].append((firing, "output"))
