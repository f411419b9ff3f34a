"""The settings in an sae-lens `cfg.json` that the autoencoder does not apply itself: older spellings, and records."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from claimcard.core.errors import InputError, listing

# Before version 6, sae-lens saved its whole training configuration. None of these settings changes the features.
RECORDS = """
    metadata sae_lens_*version neuronpedia_id model_* hook_* hf_hook_name dataset_* is_dataset_tokenized streaming
    context_size seqpos_slice prepend_bos exclude_special_tokens *cached_activations* reshape_activations
    dtype device act_store_device seed autocast* compile_* *_compilation_mode verbose resume from_pretrained_path
    *wandb* run_name n_checkpoints checkpoint_path n_eval_batches eval_* expansion_factor *_tokens tokens_per_buffer
    n_batches_in_buffer *batch_size* lr lr_* n_restart_cycles adam_* l1_* l0_* lp_norm *_loss_* noise_scale
    scale_sparsity_penalty_by_decoder_norm use_ghost_grads feature_sampling_* feature_reinit_scale dead_feature_*
    resample_batches finetuning_method b_dec_init_method decoder_*init* init_encoder_as_decoder_transpose
    normalize_sae_decoder jumprelu_* use_sparse_activations activation_fn activation_fn_str activation_fn_kwargs
"""
# Variants of the architecture that are not supported, and that are harmless when they are off.
SWITCHES = ("finetuning_scaling_factor", "signed", "skip_connection", "transcode")


def check_settings(settings: Mapping[str, Any]) -> None:
    """Refuse any setting that is not known to leave the features unchanged."""
    unknown = []
    for name, value in settings.items():
        is_off = value is None or (name in SWITCHES and value is False)
        if not (is_off or any(fnmatchcase(name, pattern) for pattern in RECORDS.split())):
            unknown.append(name)
    unknown += [f"activation_fn_kwargs.{name}" for name in settings.get("activation_fn_kwargs") or () if name != "k"]
    if unknown:
        raise InputError(
            f"cfg.json has {listing(unknown)}, which may change the autoencoder's features and cannot be applied. If a "
            'setting only describes the training, move it under "metadata".'
        )


def upgrade_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Convert settings from before sae-lens 6, where top-k was an activation function and normalisation a flag."""
    function = settings.get("activation_fn_str", settings.get("activation_fn", "relu"))
    if function == "topk":
        settings |= {"architecture": "topk", "k": (settings.get("activation_fn_kwargs") or {}).get("k")}
    elif function != "relu":
        raise InputError(f"This autoencoder's activation is {function!r}. Use one with ReLU or top-k.")
    if not isinstance(normalised := settings.get("normalize_activations", "none"), str):
        settings["normalize_activations"] = "expected_average_only_in" if normalised else "none"
    return settings
