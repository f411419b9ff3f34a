"""Extract the linear head of a causal language model, and check that its logits are a linear readout of the final norm.

Inspection neither modifies nor runs the model. Only `verify=True` runs it, for one forward pass.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from claimcard.core.errors import InputError
from claimcard.core.record import Record
from claimcard.core.user_code import user_code_errors
from claimcard.network.forward import extract_logits, tag_tuple_result
from claimcard.network.huggingface import has_user_hooks, is_causal_lm, source_of
from claimcard.network.state_guard import evaluation_mode, fingerprint, placement

VERIFY_TOKENS = 8
# In transformers' implementation of these architectures, nothing lies between the final norm and the head or follows
# the head, unless the configuration enables it. A test confirms each one with a forward pass.
KNOWN_ARCHITECTURES = frozenset(
    {"bloom", "falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neo", "gpt_neox", "gptj", "granite", "llama"}
    | {"mistral", "mixtral", "olmo", "olmo2", "opt", "phi", "phi3", "qwen2", "qwen3", "stablelm", "starcoder2"}
)
SOFT_CAP_SETTINGS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap", "output_logits_soft_cap")
LOGIT_SCALE_SETTINGS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
FINAL_NORM_NAMES = ("ln_f", "norm", "final_layer_norm", "final_layernorm", "norm_f", "final_norm")
NONLINEAR_REMEDY = "Audits still work. To analyse the raw weights, pass the matrix to RepresentationGeometry."


class GeometryBasis(Record):
    """The model and site that a geometry's vectors belong to.

    This is only descriptive: vectors from two geometries must not be mixed, even if their bases are equal.

    Attributes:
        source: `tensor`, `from_model` or `from_bridge`.
        model: The model's name.
        site: The module whose output is the head's input, after the final norm with its gain and bias.
        normalisation: The class of the final norm.
        has_bias: Whether the head has a bias.
        weights: A fingerprint of the model's weights, which ties a concept's subspace to that model.
        verified: Whether a forward pass confirmed the readout.
    """

    source: str = "tensor"
    model: str | None = None
    site: str | None = None
    normalisation: str | None = None
    has_bias: bool = False
    weights: str | None = None
    verified: bool = False


def _trace_head(model: Any, head: nn.Module) -> tuple[Tensor, Tensor, list[tuple[nn.Module, Tensor]]]:
    """Run a few tokens, and return the head's input, the logits, and each norm with its output, most recent first."""
    head_inputs: list[Tensor] = []
    outputs: list[tuple[nn.Module, Tensor]] = []
    vocab_size = model.config.get_text_config().vocab_size
    ids = torch.arange(1, VERIFY_TOKENS + 1, device=placement(model)[0])[None] % vocab_size
    with evaluation_mode(model), ExitStack() as hooks:
        hooks.enter_context(head.register_forward_pre_hook(lambda _, args: head_inputs.append(args[0].clone())))
        for module in filter(_is_norm, model.modules()):
            hooks.enter_context(
                module.register_forward_hook(lambda part, _, output: outputs.insert(0, (part, output.clone())))
            )
        with user_code_errors("A forward pass through the model's head failed", "Check the model."):
            logits = extract_logits(tag_tuple_result(model, model(ids)))
            return head_inputs[-1], logits, outputs


@dataclass(frozen=True, eq=False)
class Readout:
    unembedding: Tensor
    bias: Tensor | None
    basis: GeometryBasis


def model_readout(model: Any, verify: bool) -> Readout:
    head, norm = _inspect(model, verify, lambda module: module)
    if verify:
        norm = _verify(model, head, head)
    site = next(name for name, module in model.named_modules() if module is norm)
    return _readout(
        head, norm, source="from_model", model=source_of(model), site=site, weights=fingerprint(model), verified=verify
    )


def bridge_readout(bridge: Any, verify: bool) -> Readout:
    if not any(kind.__name__ == "TransformerBridge" for kind in type(bridge).__mro__):
        raise InputError(
            f"A {type(bridge).__name__} is not a TransformerBridge. Use from_model for a Hugging Face model, or boot "
            'a bridge after `pip install ".[lens]"`.'
        )
    if bridge.compatibility_mode or bridge._weights_processed:
        raise InputError(
            "This bridge is in compatibility mode, or its weights were processed, which folds the norm into the head "
            "and centres it. Boot it again without compatibility mode or weight processing."
        )
    _check_configuration(bridge.cfg)
    model = bridge.original_model
    head, norm = _inspect(model, verify, lambda module: getattr(module, "original_component", None) or module)
    if bridge.W_U.shape != head.weight.T.shape or not torch.equal(bridge.W_U, head.weight.T):
        raise _nonlinear_error("the bridge's W_U is not the weight of its real head")
    parts = [
        *getattr(bridge, "ln_final", nn.Identity()).modules(),
        *getattr(bridge, "unembed", nn.Identity()).modules(),
    ]
    if any(has_user_hooks(part) for part in parts) and not verify:
        raise _unverified_error("the bridge has hooks on its final norm or its head")
    if verify:
        _verify(model, head, bridge.unembed.hook_in, norm)
    return _readout(head, norm, source="from_bridge", model=source_of(model), site="unembed.hook_in", verified=verify)


def _readout(head: nn.Linear, norm: nn.Module | None, **basis: Any) -> Readout:
    has_bias = head.bias is not None and bool(head.bias.any())
    geometry_basis = GeometryBasis(normalisation=type(norm).__name__, has_bias=has_bias, **basis)
    return Readout(head.weight.T, head.bias if has_bias else None, geometry_basis)


def _nonlinear_error(reason: str) -> InputError:
    return InputError(f"This model's logits are not a linear readout of its final norm: {reason}. {NONLINEAR_REMEDY}")


def _unverified_error(reason: str) -> InputError:
    return InputError(
        f"Inspection cannot confirm this model's readout: {reason}. Pass verify=True (--verify) to run one forward "
        "pass and compare its logits."
    )


def _is_norm(module: nn.Module) -> bool:
    return any(kind in type(module).__name__ for kind in ("LayerNorm", "RMSNorm"))


def _inspect(model: Any, verify: bool, unwrap: Callable[[Any], Any]) -> tuple[nn.Linear, nn.Module | None]:
    # BERT-style models have a language-model head, but are causal only if `is_decoder` is set.
    is_plain_decoder = hasattr(type(model), "base_model_prefix") and is_causal_lm(model)
    if not is_plain_decoder or not (
        model.config.model_type in KNOWN_ARCHITECTURES or getattr(model.config, "is_decoder", True)
    ):
        raise InputError(
            f"A {type(model).__name__} is not a raw causal decoder with its language-model head. Load the model with "
            "AutoModelForCausalLM, and merge or unwrap any adapter or wrapper."
        )
    _check_configuration(model.config.get_text_config())
    head = _checked_head(unwrap(model.get_output_embeddings()))
    decoder = getattr(model.base_model, "decoder", model.base_model)
    if getattr(decoder, "project_out", None) is not None:
        raise _nonlinear_error("a projection lies between the norm and the head")
    norm = _final_norm(decoder, unwrap)
    gain = getattr(norm, "weight", None)
    width = model.config.get_text_config().hidden_size if gain is None else len(gain)
    if head.weight.shape[1] != width:
        raise _nonlinear_error(f"the dimensions are mismatched (the head expects {head.weight.shape[1]} features)")
    if not verify:
        _check_plain_path(model, decoder, norm, head)
    return head, norm


def _final_norm(decoder: nn.Module, unwrap: Callable[[Any], Any]) -> nn.Module | None:
    for name in FINAL_NORM_NAMES:
        if getattr(decoder, name, None) is not None:
            return unwrap(getattr(decoder, name))
    return None


def _check_plain_path(model: Any, decoder: nn.Module, norm: nn.Module | None, head: nn.Linear) -> None:
    """Without a forward pass, require a known architecture with no custom forward method and no hooks."""
    if norm is None or not _is_norm(norm):
        raise _unverified_error("no final LayerNorm or RMSNorm was found, so it may be missing or folded")
    if model.config.model_type not in KNOWN_ARCHITECTURES:
        raise _unverified_error(f"the architecture {model.config.model_type!r} is not known to have a plain head")
    for part in (model, model.base_model, decoder):
        if "forward" in vars(part) or not type(part).forward.__module__.startswith("transformers.models."):
            raise _unverified_error(f"{type(part).__name__} has a custom forward, which may transform the output")
    if any(has_user_hooks(part) for part in (model, model.base_model, decoder, norm, head)):
        raise _unverified_error("hooks on the model, its norm or its head may transform the output")


def _check_configuration(config: Any) -> None:
    for name in SOFT_CAP_SETTINGS:
        if (getattr(config, name, None) or 0) > 0:
            raise _nonlinear_error(f"a soft cap is active ({name} = {getattr(config, name):g})")
    for name in LOGIT_SCALE_SETTINGS:
        if getattr(config, name, None) not in (None, 1):
            raise _nonlinear_error(f"an output transform scales the logits ({name} = {getattr(config, name):g})")


def _checked_head(head: Any) -> nn.Linear:
    if head is None:
        raise _nonlinear_error("it has no head")
    if parametrize.is_parametrized(head) or (isinstance(head, nn.Linear) and "weight" not in head._parameters):
        raise _nonlinear_error("the head is parametrised")
    weight = getattr(head, "weight", None)
    if isinstance(weight, Tensor) and (weight.is_meta or getattr(getattr(head, "_hf_hook", None), "offload", False)):
        raise InputError("The head's weights are on the meta device, or offloaded. Load the whole model into memory.")
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.element_size() < 2:
        raise _nonlinear_error("the head is quantised or is not a plain linear layer")
    # Under a device map, accelerate wraps `forward`, but only to move the input to the right device.
    forward = vars(head).get("_old_forward", head.forward) if "_hf_hook" in vars(head) else head.forward
    if not isinstance(head, nn.Linear) or getattr(forward, "__func__", None) is not nn.Linear.forward:
        raise _nonlinear_error("the head has a custom forward")
    if head.bias is not None and head.bias.shape != weight.shape[:1]:
        raise _nonlinear_error("the dimensions of the head's weight and bias are mismatched")
    return head


def _verify(model: Any, head: nn.Linear, head_entry: nn.Module, norm: nn.Module | None = None) -> nn.Module:
    """Check that the head applied to a norm's output reproduces the logits, and return that norm."""
    state, logits, norm_outputs = _trace_head(model, head_entry)
    for module, output in norm_outputs:
        if output.shape == state.shape and torch.equal(output, state):
            norm = module
            break
    if norm is None:
        raise _nonlinear_error(
            "the head does not read the output of a LayerNorm or RMSNorm, so another transform lies between them"
        )
    expected = nn.functional.linear(state, head.weight, head.bias).detach()
    rounding = 16 * torch.finfo(expected.dtype).eps * expected.abs().max()
    if logits.shape != expected.shape or not bool((logits - expected).abs().max() <= rounding):
        raise _nonlinear_error(
            "a forward pass produced different logits, so a custom output transform follows the head"
        )
    return norm
