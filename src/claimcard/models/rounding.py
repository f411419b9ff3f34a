"""Rounding in a 16-bit model: keeping it out of the logits, and measuring what is left."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

HALVES = (torch.float16, torch.bfloat16)
WEIGHTS_AT_ONCE = 2**22


def linear_in_float32(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """GPT-2's logits lie near −100, where bfloat16 moves in steps of 0.5. So the last product is done in float32.

    The weight is converted a part at a time, since an unembedding may take gigabytes.
    """
    states = states.to(weight.device, torch.promote_types(weight.dtype, torch.float32))
    parts = weight.split(max(WEIGHTS_AT_ONCE // weight.shape[1], 1))
    logits = torch.cat([nn.functional.linear(states, part.to(states.dtype)) for part in parts], -1)
    return logits if bias is None else logits + bias


def head_in_float32(layer: nn.Module | None) -> dict[nn.Module, Callable[..., Any]]:
    """An override for a model's last layer, if that is a plain linear one in 16 bits."""
    if type(layer) is not nn.Linear or layer._forward_pre_hooks:
        return {}
    weight = layer.weight
    if type(weight) is not nn.Parameter or weight.dtype not in HALVES or weight.is_meta:
        return {}
    return {layer: lambda _, states: linear_in_float32(states, weight, layer.bias)}


class InFloat32(TorchFunctionMode):
    """Runs a 16-bit model as its float32 copy would run. Each weight is converted only while it is used."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") == "__get__":  # An attribute, such as a shape or a dtype.
            value = func(*args)
            return _widened(value) if isinstance(value, torch.dtype) else value
        args, kwargs = tree_map(_widened, (args, kwargs or {}))
        return func(*args, **kwargs or {})


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in HALVES:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value


def without_tf32(undo: ExitStack, uses_cuda: bool) -> None:
    """Have float32 mean float32. TF32 keeps 10 bits, and PyTorch allows it in convolutions on a GPU by default."""
    try:
        precision = torch.get_float32_matmul_precision()
        convolutions_may = uses_cuda and torch.backends.cudnn.allow_tf32
    except RuntimeError:  # The user chose through PyTorch's newer settings, which cannot be mixed with these.
        backends: Any = torch.backends
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul):
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        return
    if precision != "highest":
        undo.callback(torch.set_float32_matmul_precision, precision)
        torch.set_float32_matmul_precision("highest")
    if convolutions_may:
        undo.callback(partial(setattr, torch.backends.cudnn, "allow_tf32", True))
        torch.backends.cudnn.allow_tf32 = False
