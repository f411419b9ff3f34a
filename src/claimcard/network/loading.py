"""Loading a Hugging Face model, its adapter and its preprocessors."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from claimcard.core import progress
from claimcard.core.errors import InputError, import_extra
from claimcard.core.files import read_text
from claimcard.network.devices import free_bytes
from claimcard.network.huggingface import (
    _cross_encoder_settings,
    is_classifier,
    origins_of,
)
from claimcard.network.model_files import (
    Origin,
    check_local_path,
    wrap_load_errors,
)
from claimcard.network.precision import HALF_DTYPES

MAX_WEIGHT_FRACTION = 0.8  # The fraction of free memory for weights. The rest is for activations.
AUTO_CLASSES = (
    "AutoModelForSequenceClassification",
    "AutoModelForImageClassification",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModelForSeq2SeqLM",
)
# The preprocessors that may be saved with a model, and the classes that load them.
COMPANIONS = {"tokenizer": "AutoTokenizer", "image processor": "AutoImageProcessor", "processor": "AutoProcessor"}
# Any one of these files shows that the companion was saved.
COMPANION_FILES = {
    "tokenizer": ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"),
    "image processor": ("preprocessor_config.json", "processor_config.json"),
    "processor": ("preprocessor_config.json", "processor_config.json"),
}


def load_model(
    name: str, dtype: torch.dtype | None, revision: str | None, trust_remote_code: bool, device: str = "cpu"
) -> nn.Module:
    """Load a model with its saved head directly onto the device, from safetensors only.

    transformers applies `dtype`, and keeps sensitive layers in float32. The model must not be cast afterwards.
    """
    remedy = "Give a Hugging Face name, a folder with config.json and safetensors weights, or file.py:function."
    if name.startswith("~"):
        name = os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    check_local_path(name)
    with wrap_load_errors("model", name, remedy, revision) as transformers:
        if adapter_file := transformers.utils.find_adapter_config_file(name, revision=revision):
            adapter = Origin.of_file(name, adapter_file)
            base = _load_base_model(adapter, Path(adapter_file), dtype, trust_remote_code, device)
            model = _load_adapter(base, name, adapter.commit)
            vars(model)["_claimcard_origins"] = (adapter, *origins_of(base))
            return model
        # A branch can be updated at any time, so all other files are read from the same commit as the first.
        origin = Origin.of_file(name, transformers.utils.cached_file(name, "config.json", revision=revision))
        options = {"revision": origin.commit or revision, "trust_remote_code": trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(name, **options)
        # The saved architecture has the right head. A model with remote code names an Auto class instead.
        saved_as = (config.architectures or [""])[0]
        remote = next((head for head in AUTO_CLASSES if head in (getattr(config, "auto_map", None) or {})), "AutoModel")
        loader = getattr(transformers, saved_as, None) or getattr(transformers, remote)
        model, report = loader.from_pretrained(
            name,
            dtype=dtype or _choose_dtype(loader, config, device, trust_remote_code),
            device_map=None if device == "cpu" else device,
            use_safetensors=True,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name!r} has no weights for {missing[0]!r}, so they would be randomly initialised. "
            "Save the trained model again with save_pretrained."
        )
    vars(model)["_claimcard_origins"] = (origin,)
    if is_classifier(model):
        vars(model)["_claimcard_cross_encoder"] = _cross_encoder_settings(origin)
    return model


def _choose_dtype(loader: Any, config: Any, device: str, trust_remote_code: bool) -> torch.dtype:
    """Choose float32, unless it does not fit in memory and the checkpoint was saved in 16 bits."""
    saved: Any = getattr(config, "dtype", None)
    if saved not in HALF_DTYPES:
        return torch.float32
    with torch.device("meta"):
        if hasattr(loader, "from_config"):
            meta_model = loader.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
        else:
            meta_model = loader(copy.deepcopy(config))
    needed = 4 * meta_model.num_parameters()
    if needed <= MAX_WEIGHT_FRACTION * free_bytes(device):
        return torch.float32
    progress.say(
        f"In float32 this model takes {needed / 2**30:.1f} GB, which does not fit. Loading it as saved: {saved}."
    )
    return saved


def _load_base_model(
    adapter: Origin, file: Path, dtype: torch.dtype | None, trust_remote_code: bool, device: str
) -> nn.Module:
    """Load an adapter's base model, at the revision in the adapter's configuration."""
    settings = json.loads(read_text(file))
    name = settings.get("base_model_name_or_path")
    if not name:
        raise InputError(f"The adapter {adapter.name!r} names no base model. Set base_model_name_or_path in {file}.")
    try:
        return load_model(name, dtype, settings.get("revision"), trust_remote_code, device)
    except InputError as error:
        raise InputError(f"The adapter {adapter.name!r} needs the base model that {file} names. {error}") from error


def _load_adapter(base: nn.Module, name: str, revision: str | None) -> nn.Module:
    """Load an adapter strictly. PEFT only warns about mismatched weights, and unpickles files without safetensors."""
    from transformers.utils import cached_file

    peft = import_extra("peft", "peft")
    saved = safetensors.torch.load_file(cached_file(name, "adapter_model.safetensors", revision=revision))
    model = peft.PeftModel.from_pretrained(base, name, revision=revision)
    # An adapter on the embeddings is saved with the full embedding weights, unless the user disabled that.
    expected_keys = (
        peft.get_peft_model_state_dict(model, save_embedding_layers=with_embeddings).keys()
        for with_embeddings in (False, True)
    )
    if saved.keys() not in expected_keys:
        raise InputError(
            f"The adapter {name!r} does not fit its saved base model: it may add a head or tokens. Build the model and "
            "its adapter in a function, and pass that as file.py:function."
        )
    return model


def has_companion(module: nn.Module, kind: str) -> bool:
    """Whether one of the `COMPANIONS` was saved with the model."""
    return any(origin.has_any_file(COMPANION_FILES[kind]) for origin in origins_of(module))


def load_companion(module: nn.Module, kind: str, trust_remote_code: bool = False) -> Any:
    """Load one of the `COMPANIONS` at the model's revision. An adapter's takes precedence over its base model's."""
    remedy = f"Pass Subject(module, {'tokenizer' if kind == 'tokenizer' else 'preprocess'}=...)."
    origins = origins_of(module)
    if not origins:
        raise InputError(f"These inputs need the model's {kind}, and it has none. {remedy}")
    origin = next((adapter for adapter in origins[:-1] if adapter.has_any_file(COMPANION_FILES[kind])), origins[-1])
    name = origin.name
    hint = f"Check that the model accepts this kind of input. {remedy}"
    with wrap_load_errors(f"{kind} of", name, hint) as transformers:
        loader = getattr(transformers, COMPANIONS[kind])
        companion = loader.from_pretrained(name, revision=origin.commit, trust_remote_code=trust_remote_code)
    # Without its files, a tokenizer loads with an empty vocabulary, and cannot distinguish texts.
    if kind == "tokenizer" and len(companion) <= len(companion.all_special_ids) + 1:
        raise InputError(f"{name!r} has no tokenizer files. Save the tokenizer in the same folder. {remedy}")
    return companion
