"""A lower bound on an edit's time: only the required matrix products of the linear and convolution layers.

The products are timed with PyTorch's default routines and with the fastest available ones.
"""

from collections import Counter
from functools import partial

import numpy as np
import torch
from torch import nn
from workloads import TOKENS, timed

TOKENS_AT_ONCE, IMAGES_AT_ONCE = 1536, 16


def _layers(work, model, inputs):
    """List each matrix product of one pass as (layer, input shape, whether it comes after the site)."""
    found, passed = [], []
    handles = [model.get_submodule(work.path).register_forward_hook(lambda *_: passed.append(True))]
    for layer in model.modules():
        if (
            isinstance(layer, nn.Linear | nn.Conv2d) or hasattr(layer, "nf")
        ) and layer is not model.get_output_embeddings():
            handles.append(
                layer.register_forward_pre_hook(
                    lambda layer, args: found.append((layer, args[0].shape[1:], bool(passed)))
                )
            )
    model(inputs[:1])
    for handle in handles:
        handle.remove()
    return found


def _read_at_one_token(work, model):
    """Return the layers needed at only one token: an encoder's last block, except its keys and values."""
    if work.kind != "encoder":
        return set()
    last = model.get_submodule(work.path.rpartition(".")[0])[-1]
    return {layer for name, layer in last.named_modules() if not name.endswith(("k_lin", "v_lin"))}


def _seconds_each(weight_shape, settings, input_shape, device):
    """Return the seconds per token or image, with PyTorch's routine and with the fastest."""
    weight, mkldnn = torch.randn(weight_shape, device=device), torch.ops.mkldnn
    if settings:
        padding, stride = settings
        rows = torch.randn(IMAGES_AT_ONCE, *input_shape, device=device).contiguous(memory_format=torch.channels_last)
        routines = [partial(nn.functional.conv2d, rows, weight, None, stride, padding)]
        if device == "cpu":
            packed = mkldnn._reorder_convolution_weight(weight, padding, stride, (1, 1), 1, rows.shape)
            routines.append(
                partial(mkldnn._convolution_pointwise, rows, packed, None, padding, stride, (1, 1), 1, "none", [], "")
            )
    else:
        rows = torch.randn(TOKENS_AT_ONCE, weight_shape[1], device=device)
        routines = [partial(nn.functional.linear, rows, weight)]
        if device == "cpu":
            packed = mkldnn._reorder_linear_weight(weight, TOKENS_AT_ONCE)
            routines.append(partial(mkldnn._linear_pointwise, rows, packed, None, "none", [], ""))
    seconds = [sorted(timed(routine)[0] for _ in range(7))[3] / len(rows) for routine in routines]
    return np.array([seconds[0], min(seconds)])


def limit(work, model, inputs, edits, device):
    """Time the products of one unedited pass, plus those after the site on the tokens that each edit can change."""
    changed = TOKENS - (work.position or 0) % TOKENS if work.kind == "causal" else TOKENS
    counts = Counter()
    spared = _read_at_one_token(work, model)
    for layer, shape, after in _layers(work, model, inputs):
        per_token = len(shape) == 2 and layer not in spared
        uses = len(inputs) * ((TOKENS if per_token else 1) + after * edits * (changed if per_token else 1))
        if isinstance(layer, nn.Conv2d):
            counts[layer.weight.shape, (layer.padding, layer.stride), shape] += uses
        else:
            counts[(layer.weight.numel() // shape[-1], shape[-1]), None, None] += uses
    return sum(uses * _seconds_each(*product, device) for product, uses in counts.items())
