"""Floating-point precision: detecting and changing a model's dtype, and controlling 16-bit rounding error."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from claimcard.core.constants import DTYPE_NAMES
from claimcard.core.errors import InputError, listing

DTYPES = {name: getattr(torch, spellings[0]) for name, spellings in DTYPE_NAMES.items()}

HALF_DTYPES = (torch.float16, torch.bfloat16)
WEIGHT_CHUNK_SIZE = 2**22  # The number of weights converted to float32 at a time.


def parse_dtype(name: str | torch.dtype | None) -> torch.dtype | None:
    """Parse a short dtype name such as `bf16`, a PyTorch dtype name, or a dtype."""
    dtype: Any = name
    if isinstance(name, str):
        dtype = DTYPES.get(name, getattr(torch, name, name))
    if dtype is not None and dtype not in DTYPES.values():
        raise InputError(f"Unknown dtype {name!r}. Use one of {listing(DTYPES)}.")
    return dtype


def working_dtype(module: nn.Module) -> torch.dtype | None:
    """Return the dtype of the first weight, ignoring FP8 weights, their scales, and layers kept in float32."""
    special = {id(tensor) for tensor in _kept_in_float32(module, torch.float16)}
    for part in filter(_has_fp8, module.modules()):
        special.update(id(tensor) for tensor in _own_tensors(part))
    floats = [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
    ordinary = [tensor for tensor in floats if id(tensor) not in special]
    return next((tensor.dtype for tensor in ordinary or floats if tensor.element_size() > 1), None)


def cast(module: nn.Module, dtype: torch.dtype) -> None:
    """Change a built model's dtype. Unlike `module.to`, skip complex tensors and those that must stay in float32."""
    is_offloaded = any(parameter.is_meta for parameter in module.parameters())
    if is_offloaded or is_quantised(module) or any(map(_has_packed_weights, module.modules())):
        if (working_dtype(module) or torch.float32) == dtype:
            return
        raise InputError(
            f"This model is {'offloaded' if is_offloaded else 'quantised'}, so its dtype cannot be changed once it is "
            "built. Leave out dtype (--dtype), and set it in the function that builds the model."
        )
    float32_ids = {id(tensor) for tensor in _kept_in_float32(module, dtype)}
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(torch.float32 if id(tensor) in float32_ids else dtype)


def is_quantised(module: nn.Module) -> bool:
    """Whether some layer was quantised by PyTorch or by bitsandbytes."""
    kinds = (type(part).__module__ for part in module.modules())
    return any(".quantized" in kind or kind.startswith("bitsandbytes") for kind in kinds)


def _kept_in_float32(module: nn.Module, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield the tensors that transformers keeps in float32 at `dtype`: rotary frequencies and listed layers."""
    models: list[Any] = [part for part in module.modules() if hasattr(type(part), "_get_dtype_plan")]
    for model in models:
        patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name.endswith("inv_freq") or any(re.search(pattern, name) for pattern in patterns):
                yield tensor


def _own_tensors(part: nn.Module) -> list[Tensor]:
    return [*part.parameters(recurse=False), *part.buffers(recurse=False)]


def _has_packed_weights(part: nn.Module) -> bool:
    """Whether the module was quantised by transformers or by torchao, or to FP8."""
    by_torchao = any(type(tensor).__module__.startswith("torchao") for tensor in _own_tensors(part))
    return vars(part).get("is_quantized") is True or by_torchao or _has_fp8(part)


def _has_fp8(part: nn.Module) -> bool:
    return any(tensor.is_floating_point() and tensor.element_size() == 1 for tensor in _own_tensors(part))


def linear_in_float32(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear layer in float32, converting the weight in chunks since an unembedding may take gigabytes.

    Logits need this precision: GPT-2's lie near −100, where the spacing of bfloat16 values is 0.5.
    """
    states = states.to(weight.device, torch.promote_types(weight.dtype, torch.float32))
    chunks = weight.split(max(WEIGHT_CHUNK_SIZE // weight.shape[1], 1))
    logits = torch.cat([nn.functional.linear(states, chunk.to(states.dtype)) for chunk in chunks], -1)
    return logits if bias is None else logits + bias


def head_in_float32(layer: nn.Module | None) -> dict[nn.Module, Callable[..., Any]]:
    """Return a `forward` override that runs the last layer in float32, if it is a plain 16-bit linear layer."""
    if type(layer) is not nn.Linear or layer._forward_pre_hooks:
        return {}
    weight = layer.weight
    if type(weight) is not nn.Parameter or weight.dtype not in HALF_DTYPES or weight.is_meta:
        return {}
    return {layer: lambda _, states: linear_in_float32(states, weight, layer.bias)}


class Float32Mode(TorchFunctionMode):
    """Runs a 16-bit model as its float32 copy would run. Each weight is converted only while it is used."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") == "__get__":  # An attribute, such as a shape or a dtype.
            value = func(*args)
            return _to_float32(value) if isinstance(value, torch.dtype) else value
        args, kwargs = tree_map(_to_float32, (args, kwargs or {}))
        return func(*args, **kwargs or {})


def _to_float32(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in HALF_DTYPES:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value


def disable_tf32(undo: ExitStack, uses_cuda: bool) -> None:
    """Disable TF32 until `undo` closes. TF32 has a 10-bit mantissa, and is the default for GPU convolutions."""
    try:
        precision = torch.get_float32_matmul_precision()
        cudnn_uses_tf32 = uses_cuda and torch.backends.cudnn.allow_tf32
    except RuntimeError:  # The user set PyTorch's newer precision flags, which cannot be mixed with these.
        backends: Any = torch.backends
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul):
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        return
    if precision != "highest":
        undo.callback(torch.set_float32_matmul_precision, precision)
        torch.set_float32_matmul_precision("highest")
    if cudnn_uses_tf32:
        undo.callback(partial(setattr, torch.backends.cudnn, "allow_tf32", True))
        torch.backends.cudnn.allow_tf32 = False
