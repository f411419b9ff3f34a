"""A tiny model of any family in transformers, and a way to silence one attention head with no help from the library."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
# Each small value, with the names that the families' configurations have for it.
SMALL = [
    (64, "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size"),
    (32, "hidden_size d_model n_embd dim emb_dim embedding_size image_size input_embedding_size"),
    (48, "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size d_inner dff"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (4, "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"),
    (2, "num_key_value_heads num_experts_per_tok moe_topk linear_num_key_heads"),
    (8, "head_dim d_kv d_head global_head_dim patch_size linear_key_head_dim linear_value_head_dim"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim linear_num_value_heads"),
    (1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups bos_token_id decoder_start_token_id"),
    (8, "mamba_d_state ssm_state_size mamba_chunk_size chunk_size hidden_size_per_layer_input"),
    (0, "pad_token_id num_kv_shared_layers"),
    (2, "eos_token_id"),
]
# Latent attention gets a size of its own for each part, so that none can be taken for another.
LATENT = {"kv_lora_rank": 20, "q_lora_rank": 24, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 8}
CHANGES = {
    "bamba": {"mamba_n_heads": 4, "mamba_d_head": 16, "attn_layer_indices": [1, 3]},
    "cvt": {"embed_dim": [16, 16, 16], "num_heads": [2, 2, 2], "depth": [1, 2, 3]},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_moe": {"moe_k": 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_head": 16, "layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "num_experts_per_token": 2,
        "linear_num_heads": 4,
        "linear_head_dim": 8,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "pvt": {"num_attention_heads": [2, 2, 2, 2]},
    "pvt_v2": {"num_attention_heads": [2, 2, 2, 2]},
    "segformer": {"num_attention_heads": [2, 2, 2, 2]},
}


def small_settings(config):
    settings = {}
    present = vars(config)
    for value, names in SMALL:
        for name in names.split():
            if name in present and (present[name] is None or type(present[name]) is int):
                settings[name] = value
    if present.get("kv_lora_rank"):
        settings |= {name: size for name, size in LATENT.items() if name in present}
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    for name in config.sub_configs:
        inner = present.get(name)
        if inner is not None:
            settings[name] = small_settings(inner)
            if inner.model_type:
                settings[name]["model_type"] = inner.model_type
    return settings


def model(task, family, attention, **changes):
    """A random model whose every weight matters. None if this transformers lacks the family or that attention."""
    if family not in TASKS[task]:
        return None
    names = TASKS[task][family]
    cls = getattr(transformers, names if isinstance(names, str) else names[0])
    if attention == "sdpa" and not cls._supports_sdpa:
        return None
    config = cls.config_class(**{**small_settings(cls.config_class()), **CHANGES.get(family, {}), **changes})
    with torch.device("meta"):
        assert sum(weight.numel() for weight in cls(config).parameters()) < 5e7, "This family needs smaller settings."
    torch.manual_seed(0)
    built = cls._from_config(config, attn_implementation=attention, dtype=torch.float32).eval()
    for weight in built.parameters():
        if weight.ndim >= 2:
            nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    return built


@contextmanager
def silenced(attention, head, call=None):
    """In one attention module, one head attends to nothing. Gives a list that receives the number of heads.

    For a single input, both the attention weights and the result of sdpa are `[..., heads, queries, something]`.
    """
    counts = []
    calls = []
    running = []

    def silencing(function):
        def silent(*args, **kwargs):
            result = function(*args, **kwargs)
            if running and result.ndim >= 3 and len(calls) - 1 == (call or 0):
                counts.append(result.shape[-3])
                result[..., head, :, :] = 0
            return result

        return silent

    with ExitStack() as undo:
        undo.enter_context(attention.register_forward_pre_hook(lambda *_: calls.append(1) or running.append(1)))
        undo.enter_context(attention.register_forward_hook(lambda *_: running.clear()))
        for owner, name in [(nn.functional, "softmax"), (nn.functional, "scaled_dot_product_attention")]:
            undo.enter_context(mock.patch.object(owner, name, silencing(getattr(owner, name))))
        undo.enter_context(mock.patch.object(torch, "softmax", silencing(torch.softmax)))
        yield counts
