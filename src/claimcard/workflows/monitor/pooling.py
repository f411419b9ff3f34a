"""Pooling a site's activations over the tokens of each input, from hooks alone.

Fitting, scoring and attaching all use these hooks, so they agree. Padding and special tokens are read from the
arguments of the forward pass, which may be the user's own.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core.errors import InputError
from claimcard.network.huggingface import forward_parameters, pretrained_part
from claimcard.network.state_guard import override_forward
from claimcard.network.tensors import Layout, first_tensor
from claimcard.workflows.monitor.records import Place, Pooling


class Pass:
    """What is known about the forward pass that is running.

    Attributes:
        continues: Whether the pass adds tokens to cached ones, as each step of generation does.
        generated: Within `generate`, the number of passes that have reached a place. Otherwise None.
    """

    def __init__(self, special_ids: Collection[int]) -> None:
        self._special = torch.tensor(sorted(special_ids), dtype=torch.long)
        self._ids: Tensor | None = None
        self._mask: Any = None
        self.continues = False
        self.generated: int | None = None
        self.calls: dict[Place, int] = {}

    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids = kwargs.get("input_ids", args[0] if args else None)
        is_ids = isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point()
        self._ids = ids if is_ids else None
        self._mask = kwargs.get("attention_mask")
        if self._mask is None and len(args) > 1:
            self._mask = dict(zip(forward_parameters(module), args, strict=False)).get("attention_mask")
        caches = [value for value in kwargs.values() if hasattr(value, "get_seq_length")]
        is_one_more_token = bool(self.generated) and self._ids is not None and self._ids.shape[1] == 1
        self.continues = is_one_more_token or any(cache.get_seq_length() for cache in caches)
        self.calls.clear()

    def generate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the model's own `generate`. Without a cache, nothing else tells its steps from new prompts."""
        self.generated = 0
        try:
            return original(*args, **kwargs)
        finally:
            self.generated = None

    def masks(self, states: Tensor, place: Place) -> tuple[Tensor, Tensor]:
        """Return two `[rows, positions]` masks: the real tokens, and those of them that are not special."""
        rows, positions = states.shape[:2]
        real = torch.ones(rows, positions, dtype=torch.bool, device=states.device)
        if not place.follows_text:
            return real, real
        tokens = positions if self._ids is None else self._ids.shape[1]
        if tokens + place.virtual * (not self.continues) != positions:
            return real, real
        real[:, : positions - tokens] = False
        if isinstance(self._mask, Tensor) and self._mask.ndim == 2:
            real[:, -tokens:] = self._mask[:, -tokens:].to(real)
        elif self._mask is not None and rows > 1 and not self.continues:
            raise InputError(
                "A monitor cannot tell padding from text in this attention mask. Pass a mask of shape [inputs, "
                "tokens], and generate with the default cache."
            )
        ordinary = real.clone()
        if self._ids is not None:
            self._special = self._special.to(self._ids.device)
            ordinary[:, -tokens:] &= ~torch.isin(self._ids, self._special).to(real)
        return real, ordinary if self.continues else torch.where(ordinary.any(1, keepdim=True), ordinary, real)


class Pool:
    """One pooling of a batch's activations, which can be extended by further tokens.

    Attributes:
        features: `[rows, d]`, for all the tokens so far.
    """

    def __init__(self, pooling: Pooling, states: Tensor, real: Tensor, ordinary: Tensor) -> None:
        self._pooling = pooling
        self._count = ordinary.sum(1, keepdim=True)
        if pooling == "mean":
            total = torch.where(ordinary[..., None], states, 0).sum(1, dtype=torch.float32)
            self.features = total / self._count.clamp_min(1)
        elif pooling == "max":
            self.features = states.masked_fill(~ordinary[..., None], -torch.inf).amax(1).float()
        else:
            rank = real.cumsum(1)
            chosen = real & (rank == (1 if pooling == "first" else rank[:, -1:]))
            self.features = states[torch.arange(len(states)), chosen.int().argmax(1)].float()

    def extend(self, states: Tensor, real: Tensor, ordinary: Tensor) -> None:
        new = Pool(self._pooling, states, real, ordinary)
        if self._pooling == "mean":
            self._count = self._count + new._count
            self.features = self.features + (new.features - self.features) * new._count / self._count
        elif self._pooling == "max":
            self.features = torch.maximum(self.features, new.features)
        elif self._pooling == "last":
            self.features = new.features


# Receives a place, its activations as [rows, positions, d], and the two masks of `Pass.masks`.
Visitor = Callable[[Place, Tensor, Tensor, Tensor], None]


@contextmanager
def watching(root: nn.Module, places: Sequence[Place], running: Pass, visit: Visitor) -> Iterator[None]:
    """Call `visit` at each place, in every forward pass of the model. No activation is changed."""

    def read(place: Place, value: Any) -> None:
        call = running.calls[place] = running.calls.get(place, -1) + 1
        activation = first_tensor(value)
        if activation is None or place.call not in (None, call):
            return
        activation = activation.dequantize() if activation.is_quantized else activation.detach()
        layout = Layout(place.batch_axis, place.feature_axis, slice(*place.features), is_map=False)
        states = layout.read(activation)
        visit(place, states, *running.masks(states, place))
        if running.generated is not None:
            running.generated += 1

    # `generate` bypasses an adapter's wrapper, and calls an encoder on its own.
    inner = pretrained_part(root)
    encoder = inner.get_encoder() if inner is not None and inner.config.is_encoder_decoder else None
    with ExitStack() as hooks:
        for entry in {part for part in (root, inner, encoder) if part is not None}:
            hooks.enter_context(entry.register_forward_pre_hook(running.begin, with_kwargs=True))
        if hasattr(inner, "generate"):
            hooks.enter_context(override_forward({inner: running.generate}, method="generate"))
        for place in places:
            module = root.get_submodule(place.path)
            if place.io == "input":
                handle = module.register_forward_pre_hook(
                    lambda _, args, kwargs, place=place: read(place, (args, kwargs)), with_kwargs=True
                )
            else:
                handle = module.register_forward_hook(lambda _, args, result, place=place: read(place, result))
            hooks.enter_context(handle)
        yield
