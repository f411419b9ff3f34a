"""Truncating texts as the deployment does. The tokenizer does the cutting, on its own side and by its own strategy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from claimcard.core.errors import InputError, first_line
from claimcard.model.interface import Interface
from claimcard.network import huggingface

# MERGED: What a language model holds besides the text: a PEFT adapter's virtual tokens, and an image encoder.


def virtual_tokens(module: nn.Module) -> int:
    """How many learned tokens come before the text, in prompt tuning, p-tuning or prefix tuning."""
    adapted = _adapted(module)
    if adapted is None or not adapted.active_peft_config.is_prompt_learning:
        return 0
    return adapted.active_peft_config.num_virtual_tokens


def non_text_paths(module: nn.Module) -> set[str]:
    """The modules whose positions are never the text's tokens, even where there are as many."""
    parts: set[nn.Module] = set()
    if virtual_tokens(module):
        parts.update(_adapted(module).prompt_encoder.modules())
    inner = huggingface.pretrained_part(module)
    if inner is not None and "pixel_values" in huggingface.parameters_of(module):
        image_encoder = inner.get_encoder(modality="image")
        if image_encoder is not inner:
            parts.update(image_encoder.modules())
    return {path for path, part in module.named_modules(remove_duplicate=False) if part in parts}


def _adapted(module: nn.Module) -> Any:
    """The PEFT model that `module` is or contains, or None. Needs no import of peft."""
    return next((part for part in module.modules() if hasattr(type(part), "active_peft_config")), None)


USUAL_STRATEGY = "longest_first"


@dataclass(frozen=True)
class Truncation:
    """A text of more than `longest_whole` tokens is cut to `max_length`. Both count the special tokens.

    The two are equal for the user's `truncate`. transformers itself ignores the length that a tokenizer was saved
    with, so that setting applies only to texts that the model could not take whole.
    """

    max_length: int
    longest_whole: int
    strategy: str


def token_limit(module: nn.Module, tokenizer: Any) -> int | None:
    """The most tokens of text that the model takes."""
    limit = huggingface.longest_text(module, tokenizer)
    return limit and limit - virtual_tokens(module)


def truncation_of(interface: Interface) -> Truncation | None:
    """The user's setting, or else the one that was saved with the tokenizer."""
    tokenizer = interface.load_tokenizer()
    # The backend's own setting is no guide: every call of the tokenizer overwrites it.
    saved = getattr(tokenizer, "init_kwargs", {})
    stated = saved.get("truncation") or saved.get("truncation_strategy")
    was_saved = bool(stated) and stated != "do_not_truncate"
    strategy = stated if was_saved and isinstance(stated, str) else USUAL_STRATEGY
    if interface.truncate:
        return Truncation(interface.truncate, interface.truncate, strategy)
    if huggingface.cross_encoder_activation(interface.module):
        length = huggingface.cross_encoder_length(interface.module, tokenizer)
        return Truncation(length, length, USUAL_STRATEGY)
    if was_saved and (limit := token_limit(interface.module, tokenizer)):
        return Truncation(min(saved.get("max_length") or limit, limit), limit, strategy)
    return None


def truncated(encode: Callable[..., Any], truncation: Truncation | None, is_pair: bool = False) -> tuple[Any, bool]:
    """One input's encoding, and whether it was cut. `encode` takes a tokenizer's arguments for truncation."""
    whole = encode()
    if truncation is None or _length(whole) <= truncation.longest_whole:
        return whole, False
    failure = f"An input of {_length(whole)} tokens cannot be truncated to {truncation.max_length}"
    remedy = "Give a larger truncate= (--truncate), or shorten the input."
    try:
        cut = encode(truncation=truncation.strategy if is_pair else True, max_length=truncation.max_length)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise InputError(f"{failure} ({first_line(error)}). {remedy}") from error
    if _length(cut) > truncation.max_length or all(cut.get("special_tokens_mask", [0])):
        raise InputError(f"{failure} with any of its text left. {remedy}")
    return cut, True


def _length(encoding: Any) -> int:
    return int(np.shape(encoding["input_ids"])[-1])
