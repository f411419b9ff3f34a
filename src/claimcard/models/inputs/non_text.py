"""What a language model holds besides the text: a PEFT adapter's virtual tokens, and an image encoder."""

from typing import Any

from torch import nn

from claimcard.models import huggingface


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
