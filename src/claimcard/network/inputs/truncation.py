"""Token limits, and truncating texts as the deployment does, with the tokenizer's own side and strategy.

This module also finds the positions that are not text: a PEFT adapter's virtual tokens, and an image encoder's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from claimcard.core.errors import InputError, first_line
from claimcard.model.interface import Interface
from claimcard.network import huggingface

DEFAULT_STRATEGY = "longest_first"


def virtual_tokens(module: nn.Module) -> int:
    """Return the number of learned tokens that prompt tuning, p-tuning or prefix tuning puts before the text."""
    peft_model = _find_peft_model(module)
    if peft_model is None or not peft_model.active_peft_config.is_prompt_learning:
        return 0
    return peft_model.active_peft_config.num_virtual_tokens


def non_text_paths(module: nn.Module) -> set[str]:
    """Return the paths of modules whose positions are never the text's tokens, even if the counts match."""
    parts: set[nn.Module] = set()
    if virtual_tokens(module):
        parts.update(_find_peft_model(module).prompt_encoder.modules())
    inner = huggingface.pretrained_part(module)
    if inner is not None and "pixel_values" in huggingface.forward_parameters(module):
        image_encoder = inner.get_encoder(modality="image")
        if image_encoder is not inner:
            parts.update(image_encoder.modules())
    return {path for path, part in module.named_modules(remove_duplicate=False) if part in parts}


def _find_peft_model(module: nn.Module) -> Any:
    """Return the PEFT model that `module` is or contains, or None. Does not import peft."""
    return next((part for part in module.modules() if hasattr(type(part), "active_peft_config")), None)


@dataclass(frozen=True)
class Truncation:
    """A text of more than `max_untruncated` tokens is truncated to `max_length`. Both count special tokens.

    The two are equal when the user sets `truncate`. transformers ignores the length that a tokenizer was saved with, so
    that length applies only to texts that exceed the model's limit.
    """

    max_length: int
    max_untruncated: int
    strategy: str


def token_limit(module: nn.Module, tokenizer: Any) -> int | None:
    """Return the maximum number of text tokens that the model accepts."""
    limit = huggingface.max_input_length(module, tokenizer)
    return limit and limit - virtual_tokens(module)


def truncation_of(interface: Interface) -> Truncation | None:
    """Return the user's truncation setting, or else the one saved with the tokenizer."""
    tokenizer = interface.load_tokenizer()
    # The backend tokenizer's setting is unreliable, because every call overwrites it.
    saved = getattr(tokenizer, "init_kwargs", {})
    stated = saved.get("truncation") or saved.get("truncation_strategy")
    was_saved = bool(stated) and stated != "do_not_truncate"
    strategy = stated if was_saved and isinstance(stated, str) else DEFAULT_STRATEGY
    if interface.truncate:
        return Truncation(interface.truncate, interface.truncate, strategy)
    if huggingface.cross_encoder_activation(interface.module):
        length = huggingface.cross_encoder_length(interface.module, tokenizer)
        return Truncation(length, length, DEFAULT_STRATEGY)
    if was_saved and (limit := token_limit(interface.module, tokenizer)):
        return Truncation(min(saved.get("max_length") or limit, limit), limit, strategy)
    return None


def encode_with_truncation(
    encode: Callable[..., Any], truncation: Truncation | None, is_pair: bool = False
) -> tuple[Any, bool]:
    """Encode one input, and report whether it was truncated. `encode` accepts a tokenizer's truncation arguments."""
    full = encode()
    if truncation is None or _length(full) <= truncation.max_untruncated:
        return full, False
    failure = f"An input of {_length(full)} tokens cannot be truncated to {truncation.max_length}"
    remedy = "Give a larger truncate= (--truncate), or shorten the input."
    try:
        shortened = encode(truncation=truncation.strategy if is_pair else True, max_length=truncation.max_length)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise InputError(f"{failure} ({first_line(error)}). {remedy}") from error
    if _length(shortened) > truncation.max_length or all(shortened.get("special_tokens_mask", [0])):
        raise InputError(f"{failure} without removing all of its text. {remedy}")
    return shortened, True


def _length(encoding: Any) -> int:
    return int(np.shape(encoding["input_ids"])[-1])
