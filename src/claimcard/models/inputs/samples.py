"""A made-up input, for looking at a model when the user gives none."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import nn

from claimcard.core.errors import InputError
from claimcard.models import huggingface
from claimcard.models.interface import Interface

TEXT = "The quick brown fox jumps over the lazy dog"


def sample_inputs(interface: Interface, shape: Sequence[int] | None = None) -> Any:
    """One input of the kind that the model takes, or of the given shape."""
    module = interface.module
    takes = huggingface.parameters_of(module)
    first = next((part for part in module.modules() if list(part.parameters(recurse=False))), None)
    if shape is None and (interface.tokenizer is not None or "input_ids" in takes):
        mask = f" {interface.load_tokenizer().mask_token}" if huggingface.is_masked_lm(module) else ""
        return [TEXT + mask]
    if shape is None and ("pixel_values" in takes or interface.preprocess):
        return [Image.effect_mandelbrot((224, 224), (-2, -1.5, 1, 1.5), 100).convert("RGB")]
    if isinstance(first, nn.Embedding):
        return torch.arange(shape[0] if shape else 8)[None] % first.num_embeddings
    if shape is None and isinstance(first, nn.Linear):
        shape = [first.in_features]
    if shape is None and isinstance(first, nn.Conv2d):
        shape = [first.in_channels, 32, 32]
    if shape is None:
        raise InputError("Cannot tell what inputs this model takes. Give one input's shape, such as --shape 3,32,32.")
    return torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
