"""The floating-point type that a model computes in, and changing it without spoiling the model."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core.choices import DTYPE_NAMES
from claimcard.core.errors import InputError, listing

DTYPES = {name: getattr(torch, spellings[0]) for name, spellings in DTYPE_NAMES.items()}


def dtype_named(name: str | torch.dtype | None) -> torch.dtype | None:
    """From a short name such as `bf16`, or PyTorch's own."""
    dtype: Any = name
    if isinstance(name, str):
        dtype = DTYPES.get(name, getattr(torch, name, name))
    if dtype is not None and dtype not in DTYPES.values():
        raise InputError(f"Unknown dtype {name!r}. Use one of {listing(DTYPES)}.")
    return dtype


def working_dtype(module: nn.Module) -> torch.dtype | None:
    """The type of the first ordinary weight. FP8 weights, their scales and layers kept in float32 do not count."""
    special = {id(tensor) for tensor in _kept_in_float32(module, torch.float16)}
    for part in filter(_holds_fp8, module.modules()):
        special.update(id(tensor) for tensor in _own_tensors(part))
    floats = [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
    ordinary = [tensor for tensor in floats if id(tensor) not in special]
    return next((tensor.dtype for tensor in ordinary or floats if tensor.element_size() > 1), None)


def cast(module: nn.Module, dtype: torch.dtype) -> None:
    """Change a built model's dtype. Unlike `module.to`, this spares complex tensors and what must stay in float32."""
    is_offloaded = any(parameter.is_meta for parameter in module.parameters())
    if is_offloaded or is_quantised(module) or any(map(_holds_packed_weights, module.modules())):
        if (working_dtype(module) or torch.float32) == dtype:
            return
        raise InputError(
            f"This model is {'offloaded' if is_offloaded else 'quantised'}, so its dtype cannot be changed once it is "
            "built. Leave out dtype (--dtype), and set it in the function that builds the model."
        )
    kept = {id(tensor) for tensor in _kept_in_float32(module, dtype)}
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(torch.float32 if id(tensor) in kept else dtype)


def is_quantised(module: nn.Module) -> bool:
    """Whether some layer was quantised by PyTorch or by bitsandbytes."""
    kinds = (type(part).__module__ for part in module.modules())
    return any(".quantized" in kind or kind.startswith("bitsandbytes") for kind in kinds)


def _kept_in_float32(module: nn.Module, dtype: torch.dtype) -> Iterator[Tensor]:
    """What transformers leaves in float32 when it loads in `dtype`: rotary frequencies, and layers that it lists."""
    models: list[Any] = [part for part in module.modules() if hasattr(type(part), "_get_dtype_plan")]
    for model in models:
        patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name.endswith("inv_freq") or any(re.search(pattern, name) for pattern in patterns):
                yield tensor


def _own_tensors(part: nn.Module) -> list[Tensor]:
    return [*part.parameters(recurse=False), *part.buffers(recurse=False)]


def _holds_packed_weights(part: nn.Module) -> bool:
    """Whether the module was quantised by transformers or by torchao, or to FP8."""
    by_torchao = any(type(tensor).__module__.startswith("torchao") for tensor in _own_tensors(part))
    return vars(part).get("is_quantized") is True or by_torchao or _holds_fp8(part)


def _holds_fp8(part: nn.Module) -> bool:
    return any(tensor.is_floating_point() and tensor.element_size() == 1 for tensor in _own_tensors(part))
