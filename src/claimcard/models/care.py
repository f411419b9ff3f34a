"""Using a model, and leaving it exactly as it was found."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def borrowed(module: nn.Module, grad: bool = False) -> Iterator[None]:
    """Evaluation mode with frozen weights. Flags and buffers are put back on every way out."""
    with ExitStack() as undo, torch.set_grad_enabled(grad):
        for part in module.modules():
            # Not `eval()`, which some modules override to change their weights.
            if part.training:
                undo.callback(setattr, part, "training", True)
                part.training = False
            for name, buffer in part.named_buffers(recurse=False):
                if not buffer.is_meta:
                    undo.callback(_restore, part, name, buffer, buffer.detach().clone())
        for parameter in module.parameters() if grad else ():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        # The fused path of nn.TransformerEncoder hands nested tensors to hooks, or skips them.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


def _restore(part: nn.Module, name: str, buffer: Tensor, saved: Tensor) -> None:
    if getattr(part, name) is not buffer:
        setattr(part, name, buffer)
    if buffer.layout == torch.strided and not torch.equal(buffer, saved):
        buffer.data.copy_(saved)


def fingerprint(module: nn.Module) -> str:
    """A short name for the weights, the same on any device: each tensor's shape, checksum and a spread of values."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_meta:
            flat = (tensor.int_repr() if tensor.is_quantized else tensor).contiguous().reshape(-1)
            bits = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
            digest.update(f"{list(tensor.shape)} {int(bits.sum(dtype=torch.int32))}".encode())
            digest.update(bits[:: len(bits) // 1021 + 1].cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def placement(module: nn.Module) -> tuple[torch.device, torch.dtype | None]:
    """The device that the model's inputs go to, and its floating-point type."""
    tensors = [tensor for tensor in (*module.parameters(), *module.buffers()) if not tensor.is_meta]
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
    return (tensors[0].device if tensors else torch.device("cpu")), dtype
