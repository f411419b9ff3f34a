"""What a Hugging Face model says about itself, and loading one."""

import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from claimcard.core.errors import InputError, extra, first_line
from claimcard.core.files import read_text

HEADS = (
    "AutoModelForSequenceClassification",
    "AutoModelForImageClassification",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModelForSeq2SeqLM",
)
CROSS_KEYS = re.compile(r"(EncDecAttention|encoder_attn|cross_attn|crossattention\.self)\.(k|v|key|value)(_proj)?$")
COMPANIONS = {"tokenizer": "AutoTokenizer", "image processor": "AutoImageProcessor", "processor": "AutoProcessor"}


def pretrained_part(module: nn.Module) -> Any:
    """The Hugging Face model that `module` is or contains, or None. Needs no import of transformers."""
    return next((part for part in module.modules() if hasattr(type(part), "base_model_prefix")), None)


def config_of(module: nn.Module) -> Any:
    """The configuration of a Hugging Face model, or of a wrapper that passes for one. Otherwise None."""
    config = getattr(module, "config", None)
    return config if hasattr(config, "model_type") else None


def parameters_of(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    """What the model's `forward` takes."""
    inner = pretrained_part(module) if config_of(module) else None
    return inspect.signature((inner or module).forward).parameters


def is_masked_lm(module: nn.Module) -> bool:
    return type(pretrained_part(module)).__name__.endswith("ForMaskedLM")


def is_causal_lm(module: nn.Module) -> bool:
    inner = pretrained_part(module)
    return bool(config_of(module) and inner and inner.can_generate() and not inner.config.is_encoder_decoder)


def decoder_prompt(module: nn.Module) -> tuple[int, ...]:
    """The tokens that an encoder-decoder's answers follow. Empty for any other model."""
    inner = pretrained_part(module)
    if not (config_of(module) and inner and inner.can_generate() and inner.config.is_encoder_decoder):
        return ()

    def stated(name: str) -> int | None:
        values = (getattr(holder, name, None) for holder in (inner.generation_config, inner.config))
        return next((value for value in values if value is not None), None)

    if stated("decoder_start_token_id") is None:
        raise InputError("This encoder-decoder states no decoder_start_token_id. Set it in the model's configuration.")
    return tuple(
        token for name in ("decoder_start_token_id", "forced_bos_token_id") if (token := stated(name)) is not None
    )


def decoder_paths(module: nn.Module) -> set[str]:
    """The modules of an encoder-decoder whose positions are the decoder's own tokens."""
    inner = pretrained_part(module)
    own = {inner.get_output_embeddings(), *inner.get_decoder().modules()} - set(inner.get_encoder().modules())
    return {path for path, part in module.named_modules() if part in own and not CROSS_KEYS.search(path)}


def matches_images_to_texts(module: nn.Module) -> bool:
    """Whether the model is like CLIP, with one tower for images and another for texts."""
    inner = pretrained_part(module)
    return bool(config_of(module)) and hasattr(inner, "get_text_features") and hasattr(inner, "get_image_features")


def declared_output(module: nn.Module) -> str | None:
    """The kind of output that the configuration states."""
    config = config_of(module)
    if config is None:
        return None
    problem = getattr(config, "problem_type", None)
    if problem == "multi_label_classification":
        return "multilabel"
    return "value" if problem == "regression" or getattr(config, "num_labels", 2) == 1 else "logits"


def longest_text(module: nn.Module, tokenizer: Any) -> int | None:
    """The most tokens that the model takes."""
    inner = pretrained_part(module)
    limit = getattr(inner and inner.config.get_text_config(), "max_position_embeddings", None)
    if not limit:
        stated = getattr(tokenizer, "model_max_length", None)
        return stated if isinstance(stated, int) and stated < 10**6 else None
    # RoBERTa and its kin number positions from just past the padding id.
    tables = (part for name, part in inner.named_modules() if name.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return limit if padding is None else limit - padding - 1


def vocabulary_size(module: nn.Module) -> int | None:
    return getattr((config := config_of(module)) and config.get_text_config(), "vocab_size", None)


def users_hooks(module: nn.Module) -> bool:
    """Whether a module has hooks besides those that transformers installs to collect its outputs."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return not all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def source_of(module: nn.Module) -> str | None:
    """The name or folder that the model was loaded from."""
    return getattr(pretrained_part(module), "name_or_path", None) or None


def revision_of(module: nn.Module) -> str | None:
    return getattr(config_of(module), "_commit_hash", None)


@contextmanager
def _loading(what: str, name: str, remedy: str) -> Iterator[Any]:
    import transformers

    bars = transformers.logging.is_progress_bar_enabled()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:  # The loaders raise a dozen unrelated types for a wrong name or a damaged file.
        raise InputError(f"Cannot load the {what} {name!r} ({first_line(error)}). {remedy}") from error
    finally:
        if bars:
            transformers.logging.enable_progress_bar()


def load_model(
    name: str, dtype: torch.dtype, revision: str | None, trust_remote_code: bool, spread: bool = False
) -> nn.Module:
    """The model with the head that it was saved with, from safetensors only."""
    remedy = "Give a Hugging Face name, a folder with config.json and safetensors weights, or file.py:function."
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    if spread:
        extra("accelerate", "accelerate")
    with _loading("model", name, remedy) as transformers:
        if adapter := transformers.utils.find_adapter_config_file(name, revision=revision):
            base = json.loads(read_text(Path(adapter)))["base_model_name_or_path"]
            return _with_adapter(load_model(base, dtype, None, trust_remote_code, spread), name, revision)
        config = transformers.AutoConfig.from_pretrained(name, **options)
        saved_as = (config.architectures or [""])[0]
        remote = next((head for head in HEADS if head in (getattr(config, "auto_map", None) or {})), "AutoModel")
        loader = getattr(transformers, saved_as, None) or getattr(transformers, remote)
        model, report = loader.from_pretrained(
            name,
            dtype=dtype,
            device_map="auto" if spread else None,
            use_safetensors=True,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name!r} has no weights for {missing[0]!r}, so that part would be random. "
            "Save the trained model again with save_pretrained."
        )
    return model


def _with_adapter(base: nn.Module, name: str, revision: str | None) -> nn.Module:
    """PEFT itself only warns of weights that do not fit, and would unpickle an adapter that has no safetensors."""
    from transformers.utils import cached_file

    peft = extra("peft", "peft")
    saved = safetensors.torch.load_file(cached_file(name, "adapter_model.safetensors", revision=revision))
    model = peft.PeftModel.from_pretrained(base, name, revision=revision)
    if saved.keys() != peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys():
        raise InputError(
            f"The adapter {name!r} does not fit its base model as that was saved: it may add a head or tokens. "
            "Build the two in a function of your own, and name it as file.py:function."
        )
    return model


def load_companion(module: nn.Module, what: str, trust_remote_code: bool = False) -> Any:
    """One of the `COMPANIONS` that were saved with the model."""
    remedy = f"Pass Subject(module, {'tokenizer' if what == 'tokenizer' else 'preprocess'}=...)."
    name = source_of(module)
    if name is None:
        raise InputError(f"These inputs need the model's {what}, and it has none. {remedy}")
    with _loading(f"{what} of", name, f"Check that the model takes this kind of input. {remedy}") as transformers:
        loader = getattr(transformers, COMPANIONS[what])
        companion = loader.from_pretrained(name, revision=revision_of(module), trust_remote_code=trust_remote_code)
    # Without its files, a tokenizer is built with an empty vocabulary, and reads every text alike.
    if what == "tokenizer" and len(companion) <= len(companion.all_special_ids) + 1:
        raise InputError(f"{name!r} has no tokenizer files. Save the tokenizer in the same folder. {remedy}")
    return companion
