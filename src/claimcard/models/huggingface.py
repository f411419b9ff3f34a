"""What a Hugging Face model says about itself, and loading one."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from claimcard.core.errors import InputError, first_line

HEADS = (
    "AutoModelForSequenceClassification",
    "AutoModelForImageClassification",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModelForSeq2SeqLM",
)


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
    limit = getattr(getattr(inner, "config", None), "max_position_embeddings", None)
    if not limit:
        stated = getattr(tokenizer, "model_max_length", None)
        return stated if isinstance(stated, int) and stated < 10**6 else None
    # RoBERTa and its kin number positions from just past the padding id.
    tables = (part for name, part in inner.named_modules() if name.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return limit if padding is None else limit - padding - 1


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


def load_model(name: str, dtype: torch.dtype, revision: str | None, trust_remote_code: bool) -> nn.Module:
    """The model with the head that it was saved with, from safetensors only."""
    remedy = "Give a Hugging Face name, a folder with config.json and safetensors weights, or file.py:function."
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    with _loading("model", name, remedy) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, **options)
        saved_as = (config.architectures or [""])[0]
        remote = next((head for head in HEADS if head in (getattr(config, "auto_map", None) or {})), "AutoModel")
        loader = getattr(transformers, saved_as, None) or getattr(transformers, remote)
        model, report = loader.from_pretrained(
            name, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name!r} has no weights for {missing[0]!r}, so that part would be random. "
            "Save the trained model again with save_pretrained."
        )
    return model


def load_companion(module: nn.Module, what: str, trust_remote_code: bool = False) -> Any:
    """The `tokenizer` or `image processor` that was saved with the model."""
    remedy = f"Pass Subject(module, {'tokenizer' if what == 'tokenizer' else 'preprocess'}=...)."
    name = source_of(module)
    if name is None:
        raise InputError(f"These inputs need the model's {what}, and it has none. {remedy}")
    with _loading(f"{what} of", name, f"Check that the model takes this kind of input. {remedy}") as transformers:
        loader = transformers.AutoTokenizer if what == "tokenizer" else transformers.AutoImageProcessor
        companion = loader.from_pretrained(name, revision=revision_of(module), trust_remote_code=trust_remote_code)
    # Without its files, a tokenizer is built with an empty vocabulary, and reads every text alike.
    if what == "tokenizer" and len(companion) <= len(companion.all_special_ids) + 1:
        raise InputError(f"{name!r} has no tokenizer files. Save the tokenizer in the same folder. {remedy}")
    return companion
