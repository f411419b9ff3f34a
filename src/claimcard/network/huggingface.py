"""Inspecting Hugging Face models, loading them, and explaining why a load failed.

Code that is specific to transformers lives here, so that the rest of the package can treat any model as an `nn.Module`.
Every query also works on a plain module.
"""

import copy
import inspect
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from claimcard.core import progress
from claimcard.core.errors import InputError, ModelError, first_line, import_extra, listing, torch_required
from claimcard.core.files import read_text
from claimcard.network.devices import free_bytes
from claimcard.network.precision import HALF_DTYPES

CONFIG_FILES = ("config.json", "adapter_config.json")

MAX_WEIGHT_FRACTION = 0.8  # The fraction of free memory for weights. The rest is for activations.
AUTO_CLASSES = (
    "AutoModelForSequenceClassification",
    "AutoModelForImageClassification",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModelForSeq2SeqLM",
)
CROSS_ENCODER_REMEDY = "Pass the CrossEncoder itself or, on the command line, a function that returns it."
CROSS_ATTENTION_KV = re.compile(
    r"(EncDecAttention|encoder_attn|cross_attn|crossattention\.self)\.(k|v|key|value)(_proj)?$"
)
# The preprocessors that may be saved with a model, and the classes that load them.
COMPANIONS = {"tokenizer": "AutoTokenizer", "image processor": "AutoImageProcessor", "processor": "AutoProcessor"}
# Any one of these files shows that the companion was saved.
COMPANION_FILES = {
    "tokenizer": ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"),
    "image processor": ("preprocessor_config.json", "processor_config.json"),
    "processor": ("preprocessor_config.json", "processor_config.json"),
}


@dataclass(frozen=True)
class Origin:
    """The source of a model's files: a Hugging Face name with the commit that was loaded, or a folder."""

    name: str
    commit: str | None = None

    @classmethod
    def of_file(cls, name: str, file: str | None) -> "Origin":
        """Create an origin from a downloaded file, whose path in the download cache contains the commit."""
        from transformers.utils import extract_commit_hash

        return cls(name, extract_commit_hash(file, None))

    def json_file(self, name: str) -> dict[str, Any]:
        """Read one of the model's JSON files. Return an empty dict if it does not exist."""
        from transformers.utils import cached_file

        options = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        with _wrap_load_errors(f"{name} of", self.name, "Save the model again."):
            path = cached_file(self.name, name, revision=self.commit, **options)
            return json.loads(Path(path).read_bytes()) if path else {}

    def has_any_file(self, files: Iterable[str]) -> bool:
        from transformers.utils import cached_file

        # The folder that the model was loaded from may have been deleted since.
        if _is_path(self.name) and not Path(self.name).is_dir():
            return False
        with _wrap_load_errors("files of", self.name, "Pass a Subject that has its tokenizer or its preprocess."):
            options = {"revision": self.commit, "_raise_exceptions_for_missing_entries": False}
            return any(cached_file(self.name, file, **options) for file in files)


def _check_local_path(name: str) -> None:
    """Reject a path that contains no model. The loaders would misreport it as a bad Hugging Face name."""
    path = Path(name)
    if path.is_file():
        raise InputError(
            f"{name!r} is a file. Give the folder that contains config.json and the safetensors weights. For a custom "
            "model, write a function that builds it, and pass that as file.py:function."
        )
    if path.is_dir() and not _contains_model(path):
        inside = [str(child) for child in sorted(path.iterdir()) if _contains_model(child)]
        remedy = f"Did you mean {listing(inside)}?" if inside else "Save a model there with save_pretrained."
        raise InputError(f"The folder {name!r} has no config.json, so it contains no model. {remedy}")
    if not path.is_dir() and _is_path(name):
        remedy = (
            _suggest_folders(path) or "Give a Hugging Face name, the path of a model's folder, or file.py:function."
        )
        raise InputError(f"The folder {name!r} does not exist. {remedy}")


@contextmanager
def _wrap_load_errors(what: str, name: str, remedy: str, revision: str | None = None) -> Iterator[Any]:
    """Yield the transformers module, and convert any error from its loaders into a message that names the cause."""
    with torch_required():
        import transformers

    had_progress_bars = transformers.logging.is_progress_bar_enabled()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except SystemExit as error:
        raise ModelError(f"The code of {name!r} called sys.exit({error.code!r}). Remove that call.") from error
    except Exception as error:  # The loaders raise many unrelated types for a wrong name or a damaged file.
        message = _hub_error_message(error, name, revision)
        raise InputError(message or f"Cannot load the {what} {name!r} ({first_line(error)}). {remedy}") from error
    finally:
        if had_progress_bars:
            transformers.logging.enable_progress_bar()


def _hub_error_message(error: BaseException | None, name: str, revision: str | None) -> str | None:
    """Explain a Hub error, or return None. transformers wraps these in an OSError, so the causes are searched."""
    from huggingface_hub import errors

    while error is not None:
        if isinstance(error, errors.GatedRepoError):
            return (
                f"The model {name!r} is gated: its owners must grant you access. Ask for it at "
                f"https://huggingface.co/{name}, and log in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"The model {name!r} has no revision {revision!r}. Give one of its branches, tags or commits."
        hint = _suggest_folders(Path(name)) or "Check the spelling."
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                f"The folder {name!r} does not exist, and Hugging Face has no model of that name. {hint} "
                "For a private model, log in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.LocalEntryNotFoundError):
            wanted = f"that name at revision {revision!r}" if revision else "that name"
            return (
                f"The folder {name!r} does not exist, and no model of {wanted} has been downloaded. {hint} If it is "
                "a Hugging Face name, the Hub could not be reached: check the connection, and HF_HUB_OFFLINE."
            )
        if isinstance(error, errors.HfHubHTTPError):
            return f"The folder {name!r} does not exist, and the Hub refused that name ({first_line(error)}). {hint}"
        error = error.__cause__
    return None


def _is_path(name: str) -> bool:
    """Whether `name` is invalid as a Hugging Face name, which has the form `model` or `owner/model`."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except HFValidationError:
        return True
    return False


def _contains_model(folder: Path) -> bool:
    return any(os.access(folder / file, os.F_OK) for file in CONFIG_FILES)


def _suggest_folders(path: Path) -> str:
    """Suggest folders spelled like the first missing component of the path. Empty if there are none."""
    missing = next((part for part in (*reversed(path.parents), path) if not os.access(part, os.F_OK)), path)
    folders = [folder.name for folder in missing.parent.glob("*/")]
    rest = path.relative_to(missing)
    close = [str(missing.parent / name / rest) for name in get_close_matches(missing.name, folders)]
    return f"Did you mean {listing(close)}?" if close else ""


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


def load_model(
    name: str, dtype: torch.dtype | None, revision: str | None, trust_remote_code: bool, device: str = "cpu"
) -> nn.Module:
    """Load a model with its saved head directly onto the device, from safetensors only.

    transformers applies `dtype`, and keeps sensitive layers in float32. The model must not be cast afterwards.
    """
    remedy = "Give a Hugging Face name, a folder with config.json and safetensors weights, or file.py:function."
    if name.startswith("~"):
        name = os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    _check_local_path(name)
    with _wrap_load_errors("model", name, remedy, revision) as transformers:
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
    with _wrap_load_errors(f"{kind} of", name, hint) as transformers:
        loader = getattr(transformers, COMPANIONS[kind])
        companion = loader.from_pretrained(name, revision=origin.commit, trust_remote_code=trust_remote_code)
    # Without its files, a tokenizer loads with an empty vocabulary, and cannot distinguish texts.
    if kind == "tokenizer" and len(companion) <= len(companion.all_special_ids) + 1:
        raise InputError(f"{name!r} has no tokenizer files. Save the tokenizer in the same folder. {remedy}")
    return companion
