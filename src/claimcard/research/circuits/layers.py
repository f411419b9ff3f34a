"""The modules behind each node of the edge graph, found in a model's trace."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core.errors import InputError
from claimcard.core.site import HEAD_PARTS
from claimcard.network.huggingface import is_causal_lm
from claimcard.network.tracing.attention import attentions_of, contains_call, is_norm
from claimcard.network.tracing.blocks import blocks_of
from claimcard.network.tracing.heads import attention_sites
from claimcard.network.tracing.hook_points import find_hook_point
from claimcard.network.tracing.residual_stream import mlp_sites
from claimcard.network.tracing.trace import ModuleCall, Trace, same_tensor
from claimcard.research.circuits.graph import Graph


def unsupported(cause: str) -> InputError:
    return InputError(
        f"This model has no edge graph that claimcard can patch: {cause}. Circuits need a causal language model built "
        "like GPT-2, Pythia or Llama. For other models, use scan."
    )


def matrix_of(module: Any) -> Tensor:
    """Return a plain linear layer's weights as `[outputs, inputs]`, without copying them."""
    name = type(module).__name__
    if not ((type(module) is nn.Linear or name == "Conv1D") and module.weight.is_floating_point()):
        raise unsupported(f"one of its attention layers is a {name}, and not a plain linear layer. Merge any adapter")
    weight: Tensor = module.weight.detach()
    return weight.T if name == "Conv1D" else weight


@dataclass(frozen=True, eq=False)
class Part:
    """The queries, the keys or the values of one layer.

    Attributes:
        features: `[heads, size]`: each head's features in the output of `module`. Grouped heads have the same ones.
        is_grouped: Whether they do. The module's output is then widened, so that every head has its own.
    """

    module: Any
    features: Tensor
    is_grouped: bool

    @property
    def columns(self) -> Tensor:
        """Like `features`, in the widened output."""
        return torch.arange(self.features.numel()).view_as(self.features) if self.is_grouped else self.features

    def weights(self, heads: Any) -> Tensor:
        """`[heads, size, d]`."""
        return matrix_of(self.module)[self.features[heads]]

    def project(self, states: Tensor, heads: Any) -> Tensor:
        """Map each head's own input, `[heads, tokens, d]`, to `[heads, tokens, size]`."""
        values = states @ self.weights(heads).mT
        return values if self.module.bias is None else values + self.module.bias.detach()[self.features[heads]][:, None]


@dataclass(frozen=True, eq=False)
class Layer:
    """One block. `output` is the projection that mixes the heads."""

    attention: nn.Module
    attention_norm: nn.Module
    parts: list[Part]
    output: nn.Module
    mlp_norm: nn.Module
    mlp: nn.Module


def find_layers(trace: Trace) -> tuple[Graph, list[Layer], nn.Module]:
    """Return the graph, each block's modules, and the normalisation before the logits."""
    if not (is_causal_lm(trace.module) and trace.encoded.tokens) or trace.encoded.virtual:
        raise unsupported("it is not a Hugging Face causal language model that reads plain tokens")
    blocks, attentions = blocks_of(trace), attentions_of(trace)
    mlps = [find_hook_point(trace, site).module_call for site in mlp_sites(trace)]
    if not (blocks and len(blocks) == len(attentions) == len(mlps) == len({block.module for block in blocks})):
        raise unsupported("its blocks do not each have one attention and one MLP of their own")
    norms = [call for call in trace.module_calls if is_norm(call.module)]

    def norm_before(reader: ModuleCall) -> ModuleCall:
        for norm in norms:
            if same_tensor(norm.output, reader.input) and norm.end < reader.start:
                return norm
        raise unsupported(f"{reader.path!r} does not read the residual stream through one normalisation layer")

    layers = []
    parallel = set()
    known_features: dict[Hashable, Tensor] = {}
    for block, attention, site, mlp in zip(blocks, attentions, attention_sites(trace), mlps, strict=True):
        if not (attention.projection and contains_call(block, mlp) and attention.module_call.end < mlp.start):
            raise unsupported(f"{block.path!r} is not an attention followed by an MLP")
        heads = sum(product.matrices for product in attention.products.values())
        parts = []
        for name in HEAD_PARTS[:3]:
            reader = find_hook_point(trace, replace(site, head=0, part=name)).module_call
            key = name, heads, re.sub(r"\d+", "", reader.path), matrix_of(reader.module).shape
            if key not in known_features:  # Each slice takes a backward pass to find, and is the same in every block.
                points = [find_hook_point(trace, replace(site, head=head, part=name)) for head in range(heads)]
                known_features[key] = torch.stack(
                    [each.layout.features.start + torch.arange(each.width) for each in points]
                )
            features = known_features[key]
            parts.append(Part(reader.module, features, len(features.unique()) < features.numel()))
            attention_norm = norm_before(reader)
        if any(part.is_grouped for part in parts) and len({part.module for part in parts}) < len(parts):
            raise unsupported("its grouped keys and values come from a fused projection")
        mlp_norm = norm_before(mlp)
        parallel.add(same_tensor(attention_norm.input, mlp_norm.input))
        modules = attention_norm.module, parts, attention.projection.module, mlp_norm.module, mlp.module
        layers.append(Layer(attention.module_call.module, *modules))

    final = next((norm for norm in norms if same_tensor(norm.input, blocks[-1].output)), None)
    if final is None or len(parallel) > 1 or len({layer.parts[0].features.shape for layer in layers}) > 1:
        raise unsupported("its blocks differ from each other, or no normalisation follows the last")
    return Graph(len(layers), len(layers[0].parts[0].features), parallel.pop()), layers, final.module
