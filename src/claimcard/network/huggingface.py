"""Inspecting Hugging Face models.

These queries let the rest of the package treat any model as an `nn.Module`. Every query also works on a plain module.
"""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from claimcard.core.errors import InputError
from claimcard.network.model_files import (
    Origin,
)

CROSS_ENCODER_REMEDY = "Pass the CrossEncoder itself or, on the command line, a function that returns it."
CROSS_ATTENTION_KV = re.compile(
    r"(EncDecAttention|encoder_attn|cross_attn|crossattention\.self)\.(k|v|key|value)(_proj)?$"
)


def pretrained_part(module: nn.Module) -> Any:
    """Return the Hugging Face model that `module` is or contains, or None. Does not import transformers."""
    return next((part for part in module.modules() if hasattr(type(part), "base_model_prefix")), None)


def config_of(module: nn.Module) -> Any:
    """Return the configuration of a Hugging Face model or of a wrapper that exposes one, and otherwise None."""
    config = getattr(module, "config", None)
    return config if hasattr(config, "model_type") else None


def forward_parameters(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of the model's `forward` signature."""
    inner = pretrained_part(module) if config_of(module) else None
    return inspect.signature((inner or module).forward).parameters


def has_stock_forward(module: nn.Module) -> bool:
    """Whether the model's `forward` is defined by transformers, possibly behind a PEFT adapter."""
    model: Any = module
    if type(model).__module__.startswith("peft."):
        model = pretrained_part(model)
    return model is not None and type(model).forward.__module__.startswith("transformers.")


def is_classifier(module: nn.Module) -> bool:
    """Whether this is a Hugging Face model whose outputs are classes rather than vocabulary tokens."""
    names = (kind.__name__ for kind in type(pretrained_part(module)).__mro__)
    return config_of(module) is not None and any(re.search(r"For\w+Classification", name) for name in names)


def is_image_processor(preprocess: Any) -> bool:
    return hasattr(preprocess, "image_processor_type") or hasattr(preprocess, "do_resize")


def is_masked_lm(module: nn.Module) -> bool:
    return type(pretrained_part(module)).__name__.endswith("ForMaskedLM")


def is_causal_lm(module: nn.Module) -> bool:
    inner = pretrained_part(module)
    return bool(config_of(module) and inner and inner.can_generate() and not inner.config.is_encoder_decoder)


def decoder_prompt(module: nn.Module) -> tuple[int, ...]:
    """Return the decoder tokens that precede an encoder-decoder's answers. Empty for any other model."""
    inner = pretrained_part(module)
    if not (config_of(module) and inner and inner.can_generate() and inner.config.is_encoder_decoder):
        return ()

    def token_id(name: str) -> int | None:
        token = getattr(inner.generation_config, name, None)
        return getattr(inner.config, name, None) if token is None else token

    start = token_id("decoder_start_token_id")
    if start is None:
        raise InputError("This encoder-decoder has no decoder_start_token_id. Set it in the model's configuration.")
    forced = token_id("forced_bos_token_id")  # BART, for example, always generates this token first.
    return (start,) if forced is None else (start, forced)


def decoder_paths(module: nn.Module) -> set[str]:
    """Return the paths of an encoder-decoder's modules whose positions are the decoder's tokens."""
    inner = pretrained_part(module)
    decoder_only = {inner.get_output_embeddings(), *inner.get_decoder().modules()} - set(inner.get_encoder().modules())
    return {
        path for path, part in module.named_modules() if part in decoder_only and not CROSS_ATTENTION_KV.search(path)
    }


def matches_images_to_texts(module: nn.Module) -> bool:
    """Whether the model is like CLIP, with one tower for images and another for texts."""
    inner = pretrained_part(module)
    return bool(config_of(module)) and hasattr(inner, "get_text_features") and hasattr(inner, "get_image_features")


def declared_output(module: nn.Module) -> str | None:
    """Return the output kind that the model's configuration implies."""
    config = config_of(module)
    if config is None:
        return None
    inner = pretrained_part(module)
    if is_masked_lm(module) or (inner and inner.can_generate()):
        return "logits"  # The configuration may define labels anyway, as distilgpt2's does.
    problem = getattr(config, "problem_type", None)
    if activation := cross_encoder_activation(module):
        is_single = config.num_labels == 1
        kinds = {
            "Sigmoid": "binary_logit" if is_single else "multilabel",
            "Identity": "value" if is_single else "logits",
        }
        if activation not in kinds:
            raise InputError(f"This CrossEncoder applies {activation} to its scores. {CROSS_ENCODER_REMEDY}")
        return kinds[activation]
    if problem == "multi_label_classification":
        return "multilabel"
    if problem == "regression" or getattr(config, "num_labels", 2) == 1:  # One label means regression.
        return "value"
    return "logits"


def cross_encoder_activation(module: nn.Module) -> str | None:
    """Return the name of the activation in `CrossEncoder.predict`, if the model was saved as a CrossEncoder."""
    config = config_of(module)
    if not is_classifier(module):
        return None
    saved = vars(module).get("_claimcard_cross_encoder") or getattr(config, "sentence_transformers", None)
    path = (saved or {}).get("activation_fn") or getattr(config, "sbert_ce_default_activation_function", None)
    if path or not saved:
        return path and path.rpartition(".")[2]
    return "Sigmoid" if config.num_labels == 1 else "Identity"


def _cross_encoder_settings(origin: Origin) -> dict[str, Any]:
    """Read the settings that sentence-transformers saves with a CrossEncoder. Empty for any other model."""
    settings = origin.json_file("config_sentence_transformers.json")
    if settings.get("model_type") != "CrossEncoder":
        return {}
    if settings.get("default_prompt_name"):
        raise InputError(f"The CrossEncoder {origin.name!r} adds a prompt to its inputs. {CROSS_ENCODER_REMEDY}")
    return origin.json_file("sentence_bert_config.json") | settings


def cross_encoder_length(module: nn.Module, tokenizer: Any) -> int:
    """Return the number of tokens to which a CrossEncoder truncates its inputs."""
    stated = vars(module).get("_claimcard_cross_encoder", {}).get("max_seq_length") or tokenizer.model_max_length
    return min(stated, max_input_length(module, tokenizer) or stated)


def has_unstated_scale(module: nn.Module) -> bool:
    """Whether this is a single-output classifier that could be deployed with or without a sigmoid."""
    config = config_of(module)
    is_single = is_classifier(module) and config.num_labels == 1
    return is_single and config.problem_type is None and not cross_encoder_activation(module)


def max_input_length(module: nn.Module, tokenizer: Any) -> int | None:
    """Return the maximum number of tokens that the model accepts, if it has a limit."""
    inner = pretrained_part(module)
    limit = getattr(inner and inner.config.get_text_config(), "max_position_embeddings", None)
    if not limit or limit < 0:  # XLNet uses -1 for no limit.
        stated = getattr(tokenizer, "model_max_length", None)
        return stated if isinstance(stated, int) and stated < 10**6 else None
    # RoBERTa and related models number positions from the padding id plus one.
    tables = (part for name, part in inner.named_modules() if name.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return limit if padding is None else limit - padding - 1


def vocabulary_size(module: nn.Module) -> int | None:
    config = config_of(module)
    if config is None:
        return None
    return getattr(config.get_text_config(), "vocab_size", None)


def shares_keys_between_layers(module: nn.Module) -> bool:
    config = config_of(module)
    return bool(config and getattr(config.get_text_config(), "num_kv_shared_layers", 0))


def has_user_hooks(module: nn.Module) -> bool:
    """Whether a module has hooks besides those that transformers installs to collect its outputs."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return not all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def source_of(module: nn.Module) -> str | None:
    """Return the name or folder that the model was loaded from."""
    return getattr(pretrained_part(module), "name_or_path", None) or None


def origins_of(module: nn.Module) -> tuple[Origin, ...]:
    """Return the origins of the model's files: the adapter's first, if there is one, and then the base model's.

    The commit is known only for a model from `load_model`, because transformers does not record it.
    """
    if recorded := vars(module).get("_claimcard_origins"):
        return recorded
    name = source_of(module)
    return (Origin(name),) if name else ()


def revision_of(module: nn.Module) -> str | None:
    """Return the commit that the model was loaded from, if known."""
    origins = origins_of(module)
    return origins[0].commit if origins else None
