"""Recognising attention among the tensor operations that a model runs.

Attention multiplies queries by keys to get scores, turns those into weights with a softmax, and multiplies the weights
by values. That last step, or a `scaled_dot_product_attention` that does all three, is called the product here. Its
result holds each head's output apart.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from claimcard.models.huggingface import config_of

MULTIPLICATIONS = ("matmul", "__matmul__", "bmm", "baddbmm", "einsum")
SOFTMAXES = ("softmax", "exp")  # A softmax may be written out by hand.
ADDITIONS = ("add", "add_", "__add__", "__radd__", "__iadd__")
LINEAR_MAPS = ("linear", "addmm")


@dataclass(frozen=True, eq=False)
class Product:
    """One attention product.

    Attributes:
        matrices: How many `[queries, keys]` matrices of weights it has. For one input there is one for each head, or
            several where the tokens are split into chunks.
        key_size: The width of one head's queries and keys.
        value_size: The width of one head's values, and so of its output.
    """

    matrices: int
    key_size: int
    value_size: int


@dataclass(frozen=True, eq=False)
class _Scores:
    key_size: int
    queries: Tensor
    keys: Tensor


@dataclass(frozen=True, eq=False)
class _Weights:
    scores: _Scores


class ProductWatcher(TorchFunctionMode):
    """While it is active, finds each product, and follows its result until a layer or a residual stream takes it.

    Args:
        on_product: Called with each product as it is found.
        nan_matrix: The number of a product, counted from 0, and of one of its matrices, whose result is made NaN.

    Attributes:
        operands: The queries, keys and values of each product that showed them.
    """

    def __init__(
        self, on_product: Callable[[Product], None] = lambda product: None, nan_matrix: tuple[int, int] | None = None
    ) -> None:
        super().__init__()
        self._on_product = on_product
        self._nan_matrix = nan_matrix
        self._count = 0
        self.operands: dict[Product, tuple[Tensor, ...]] = {}
        # What each tensor holds: `_Scores`, `_Weights`, or the results of a set of products.
        self._roles = WeakIdKeyDictionary()

    def products_in(self, tensor: Tensor | None) -> frozenset[Product]:
        """The products whose results this tensor holds."""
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
            result = self._found(product, result)
            self._roles[result] = frozenset([product])
        elif name == "multi_head_attention_forward":
            # This one call attends and also mixes the heads, so its result is not followed.
            self._on_product(Product(0, 0, 0))
            self._count += 1
        elif name not in LINEAR_MAPS:
            self._pass_on(name, operands, args[0] if name == "__setitem__" else result)
        return result

    def _multiply(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A matrix product: weights by values, or perhaps queries by keys."""
        left, right = _tensors((args, kwargs))[-2:]  # baddbmm takes a bias first.
        weights = next((side for side in (left, right) if isinstance(self._roles.get(side), _Weights)), None)
        learned = isinstance(left, nn.Parameter) or isinstance(right, nn.Parameter)
        if weights is None or learned or min(left.ndim, right.ndim) < 3:
            result = func(*args, **kwargs)
            if not learned and min(left.ndim, right.ndim) >= 3:
                self._roles[result] = _Scores(left.shape[-1], left, right)
            return result
        # The values are [..., keys, value size], or transposed if they stand first in a matmul.
        values = right if weights is left else left
        is_transposed = weights is right and func.__name__ != "einsum"
        value_size = values.shape[-2 if is_transposed else -1]
        scores = self._roles[weights].scores
        product = Product(weights.shape[:-2].numel(), scores.key_size, value_size)
        self.operands[product] = scores.queries, scores.keys, values
        used = self._found(product, weights)
        args, kwargs = tree_map(lambda part: used if part is weights else part, (args, kwargs))
        result = func(*args, **kwargs)
        self._roles[result] = frozenset([product])
        return result

    def _found(self, product: Product, matrices: Tensor) -> Tensor:
        """Report a product. Gives `matrices`, `[..., rows, columns]`, with one made NaN if that was asked for."""
        self._on_product(product)
        self._count += 1
        if self._nan_matrix is None or self._nan_matrix[0] != self._count - 1:
            return matrices
        copy = matrices.clone()
        copy[torch.unravel_index(torch.tensor(self._nan_matrix[1]), matrices.shape[:-2])] = torch.nan
        return copy

    def _pass_on(self, name: str, operands: list[Tensor], result: Any) -> None:
        """Any other operation, such as a transpose, a mask or a gate, leaves its operands' role to its result."""
        roles = [self._roles[operand] for operand in operands if operand in self._roles]
        results = [role for role in roles if isinstance(role, frozenset)]
        if results and name in ADDITIONS and len(results) < len(operands):
            self.forget(result)  # The heads' outputs have joined something else, such as the residual stream.
            return
        if not roles:
            return
        weights = [role for role in roles if isinstance(role, _Weights)]
        # The furthest step of attention wins: results over weights, and weights over scores.
        role = frozenset().union(*results) if results else (weights or roles)[0]
        if isinstance(role, _Scores) and name in SOFTMAXES:
            role = _Weights(role)
        for tensor in _tensors(result):
            if tensor.is_floating_point() or tensor.is_quantized:
                self._roles[tensor] = role


@contextmanager
def visible_attention(module: nn.Module) -> Iterator[None]:
    """Within this block, attention is computed by PyTorch's plain operations, and not by a kernel that hides them."""
    with ExitStack() as undo, sdpa_kernel(SDPBackend.MATH), torch.no_grad():
        for config in filter(None, map(config_of, module.modules())):
            chosen = vars(config).get("_attn_implementation_internal")
            if chosen not in (None, "eager", "sdpa"):
                undo.callback(setattr, config, "_attn_implementation_internal", chosen)
                config._attn_implementation_internal = "eager"
        yield


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
