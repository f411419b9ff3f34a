"""One pass of a language model, watched at its head."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core.blame import blamed_on_the_user
from claimcard.models.borrowing import borrowed, placement
from claimcard.models.results import logits_of, marked

TOKENS = 8


def head_input_and_logits(
    model: Any, head: nn.Module, watched: Callable[[nn.Module], bool]
) -> tuple[Tensor, Tensor, list[tuple[nn.Module, Tensor]]]:
    """On a few tokens: what the head is given, the model's logits, and the latest outputs of the watched modules."""
    given: list[Tensor] = []
    outputs: list[tuple[nn.Module, Tensor]] = []
    ids = torch.arange(1, TOKENS + 1, device=placement(model)[0])[None] % model.config.get_text_config().vocab_size
    with borrowed(model), ExitStack() as hooks:
        hooks.enter_context(head.register_forward_pre_hook(lambda _, args: given.append(args[0].clone())))
        for module in filter(watched, model.modules()):
            hooks.enter_context(
                module.register_forward_hook(lambda part, _, output: outputs.insert(0, (part, output.clone())))
            )
        with blamed_on_the_user("One pass through the model's head failed", "Check the model."):
            logits = logits_of(marked(model, model(ids)))
            return given[-1], logits, outputs
