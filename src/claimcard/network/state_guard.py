"""Temporarily changing a model and restoring it exactly, and inspecting its weights and placement."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from claimcard.network.precision import disable_tf32, is_quantised, working_dtype


@contextmanager
def evaluation_mode(module: nn.Module, grad: bool = False) -> Iterator[None]:
    """Put the model in evaluation mode with frozen weights. Flags and buffers are restored on exit, even on error."""
    with ExitStack() as undo, torch.set_grad_enabled(grad):
        for part in module.modules():
            # Avoid `eval()`, which some modules override to change their weights.
            if part.training:
                undo.callback(setattr, part, "training", True)
                part.training = False
            for name, buffer in part.named_buffers(recurse=False):
                if not buffer.is_meta:
                    undo.callback(_restore_buffer, part, name, buffer, buffer.detach().clone())
        if grad:  # Gradients may flow to an edit, but must not accumulate on the user's weights.
            for parameter in module.parameters():
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
        # The fused path of nn.TransformerEncoder passes nested tensors to hooks, or skips the hooks.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        disable_tf32(undo, any(parameter.is_cuda for parameter in module.parameters()))
        # A compiled graph skips hooks registered after it was traced. Nothing is compiled unless dynamo is imported.
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _restore_buffer(part: nn.Module, name: str, buffer: Tensor, saved: Tensor) -> None:
    if getattr(part, name) is not buffer:
        setattr(part, name, buffer)
    if buffer.layout == torch.strided and not torch.equal(buffer, saved):
        buffer.data.copy_(saved)


def fingerprint(module: nn.Module) -> str:
    """Return a short, device-independent hash of each weight's shape, checksum and evenly sampled values."""
    digest = hashlib.sha256()
    for tensor in _iter_weights(module):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta:
            continue
        if tensor.is_quantized or type(tensor).__module__.startswith("torchao"):
            tensor = tensor.dequantize()
        # Unlike a float sum, an integer sum does not depend on the order of addition, and so on the device.
        integer_type = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
        bits = tensor.contiguous().reshape(-1).view(integer_type)
        checksum = int(bits.sum(dtype=torch.int32))
        sample = bits[:: len(bits) // 1021 + 1]
        digest.update(f"{list(tensor.shape)} {checksum}".encode())
        digest.update(sample.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _iter_weights(module: nn.Module) -> Iterator[Any]:
    """Yield the values of the state dict. Offloaded weights are placeholders there, and are fetched one at a time."""
    stores = _offloaded_weights(module)
    for name, value in module.state_dict().items():
        if isinstance(value, Tensor) and value.is_meta:
            owners = [prefix for prefix in stores if name.startswith(prefix)]
            if owners:
                prefix = max(owners, key=len)
                # The dtype on disk may differ from the one that the model runs in.
                value = stores[prefix][name.removeprefix(prefix)].to(value.dtype)
        yield from tree_leaves(value)


def _offloaded_weights(module: nn.Module) -> dict[str, Mapping[str, Tensor]]:
    """Return accelerate's weight map for each offloaded module, keyed by the module's prefix in the state dict."""
    stores = {}
    for path, part in module.named_modules(remove_duplicate=False):
        hook = vars(part).get("_hf_hook")
        for single in getattr(hook, "hooks", [hook]):
            if getattr(single, "offload", False):
                stores[f"{path}." if path else ""] = single.weights_map
    return stores


def placement(module: nn.Module) -> tuple[torch.device, torch.dtype | None]:
    """Return the model's input device and the floating-point dtype that it computes in."""
    tensors = [*module.parameters(), *module.buffers()]
    device = next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))
    return device, working_dtype(module) or (torch.float32 if is_quantised(module) else None)


def has_fixed_placement(module: nn.Module) -> bool:
    """Whether the model cannot be moved, because it is spread over several devices, offloaded or quantised."""
    devices = {parameter.device for parameter in module.parameters()}
    is_offloaded = any(device.type == "meta" for device in devices)
    return len(devices) > 1 or is_offloaded or is_quantised(module)


def quantises_by_batch(module: nn.Module) -> bool:
    """Whether a layer quantises its input using the range of the whole batch, so that rows affect one another."""
    kinds = map(type, module.modules())
    return any("quantized.dynamic" in kind.__module__ or kind.__name__ == "Linear8bitLt" for kind in kinds)


def unwrap_model(module: nn.Module) -> nn.Module:
    """Strip any `torch.compile`, `DataParallel` and `DistributedDataParallel` wrappers from a model."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrap_model(inner)


@contextmanager
def override_forward(forwards: Mapping[nn.Module, Callable[..., Any]], method: str = "forward") -> Iterator[None]:
    """Temporarily override `forward`, or another method, without replacing the modules or their hooks.

    Each override is called with the module's original method, followed by its arguments.
    """
    with ExitStack() as undo:
        for module, function in forwards.items():
            # An instance attribute shadows the class's method. accelerate may have set one already.
            attributes = vars(module)
            if method in attributes:
                undo.callback(attributes.__setitem__, method, attributes[method])
            else:
                undo.callback(attributes.pop, method)
            attributes[method] = partial(function, getattr(module, method))
        yield
