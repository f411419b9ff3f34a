"""Faster CPU implementations of a few standard layers, with the same arithmetic.

PyTorch sends float32 matrix products to MKL, which runs at half the speed of oneDNN on some processors. It also stores
feature maps in a layout that oneDNN must convert at every convolution. On a processor without 16-bit arithmetic, its
16-bit products are dozens of times slower than in float32.
"""

import math
from collections.abc import Callable, Container, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.network.precision import linear_in_float32

MIN_WEIGHTS = 2**16
MIN_CONVOLUTION_WEIGHTS = 2**12
MIN_ROWS = 8
MAX_ROWS_WITH_AVX2 = 256  # Without wider vectors, oneDNN gains only from its packed weights, in small products.
MAX_PACKED_BYTES = 2**30


class Kernels:
    """Replacement `forward` functions for a model's layers. Weights are packed for oneDNN lazily, within a budget."""

    def __init__(self, root: nn.Module, excluded: Container[nn.Module] = ()) -> None:
        self._packed: dict[Hashable, Tensor] = {}
        self._bytes_left = MAX_PACKED_BYTES
        prefers_mkl = torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX2"
        self._max_rows = MAX_ROWS_WITH_AVX2 if prefers_mkl else math.inf
        # After one block this large is freed, glibc retains that much memory for reuse. Otherwise it returns the
        # activations to the system after every layer, and the resulting page faults cost a fifth of the time.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        self.forwards: dict[nn.Module, Callable[..., Any]] = {}
        for module in root.modules():
            name = f"{type(module).__module__}.{type(module).__name__}"
            weight = vars(module)["_parameters"].get("weight")
            # Such a layer may recompute its weight on every call, as with pruning or offloading.
            if "forward" in vars(module) or module._forward_pre_hooks or module in excluded:
                continue
            if name == "transformers.activations.NewGELUActivation":
                self.forwards[module] = _gelu
            if type(weight) is not nn.Parameter or not weight.is_cpu:
                continue
            is_transposed = name == "transformers.pytorch_utils.Conv1D"
            is_float32 = weight.dtype == torch.float32
            if (is_transposed or type(module) is nn.Linear) and weight.numel() >= MIN_WEIGHTS:
                matrix = weight.detach().T if is_transposed else weight.detach()
                if is_float32:
                    self.forwards[module] = partial(self._linear, module, matrix)
                elif _lacks_arithmetic_for(weight.dtype):
                    self.forwards[module] = partial(_summed_in_float32, module, matrix)
            elif type(module) is nn.Conv2d and is_float32 and weight.numel() >= MIN_CONVOLUTION_WEIGHTS:
                self.forwards[module] = partial(self._convolution, module)

    def _linear(self, module: Any, weight: Tensor, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        if not MIN_ROWS <= input.numel() // weight.shape[1] < self._max_rows:
            return forward(input)
        output_fn = partial(self._product, module, weight, module.bias)
        gradient_fn = partial(self._product, (module, "transposed"), weight.T, None)
        return _FrozenLayer.apply(input, output_fn, gradient_fn) if input.requires_grad else output_fn(input)

    def _product(self, key: Hashable, weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
        weight = self._pack(key, weight, lambda: torch.ops.mkldnn._reorder_linear_weight(weight, 512))
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")

    def _convolution(self, module: Any, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        if input.requires_grad or input.ndim != 4 or module.padding_mode != "zeros" or isinstance(module.padding, str):
            return forward(input)
        shape = (module.padding, module.stride, module.dilation, module.groups)
        pack = partial(torch.ops.mkldnn._reorder_convolution_weight, module.weight.detach(), *shape, input.shape)
        weight = self._pack(module, module.weight, pack)
        input = input.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(input, weight, module.bias, *shape, "none", [], "")

    def _pack(self, key: Hashable, weight: Tensor, pack: Callable[[], Tensor]) -> Tensor:
        if key not in self._packed and weight.nbytes <= self._bytes_left:
            self._packed[key] = pack()
            self._bytes_left -= weight.nbytes
        return self._packed.get(key, weight)


def _gelu(forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Compute GPT-2's GELU, x (1 + tanh u) / 2, as x sigmoid(2u), which takes half the time on a CPU."""
    if input.requires_grad or not input.is_cpu or input.dtype != torch.float32:
        return nn.functional.gelu(input, approximate="tanh")
    slope = 2 * math.sqrt(2 / math.pi)
    twice_u = torch.addcmul(input.new_tensor(slope), input, input, value=0.044715 * slope).mul_(input)
    return twice_u.sigmoid_().mul_(input)


def _lacks_arithmetic_for(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()


def _summed_in_float32(module: Any, weight: Tensor, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Accumulate in float32 and round once, as a native 16-bit matrix product does."""
    return linear_in_float32(input, weight, module.bias).to(input.dtype)


class _FrozenLayer(torch.autograd.Function):
    """A layer with frozen weights, defined by one function for its output and one for its input's gradient."""

    @staticmethod
    def forward(
        context: Any, input: Tensor, output_fn: Callable[..., Tensor], gradient_fn: Callable[..., Tensor]
    ) -> Tensor:
        context.gradient_fn = gradient_fn
        return output_fn(input.detach()).clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.gradient_fn(gradient.contiguous()), None, None
