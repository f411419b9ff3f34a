"""Finding the linear head of a causal language model, or the reason why its logits are not such a readout.

Inspection changes nothing, and runs nothing. Only `verify` runs the model, once.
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
from claimcard.core.user_code import blamed_on_the_user
from claimcard.network.forward import logits_of, marked
from claimcard.network.huggingface import is_causal_lm, source_of, users_hooks
from claimcard.network.state_guard import borrowed, fingerprint, placement

# MERGED: Where a geometry's vectors live.


class GeometryBasis(Record):
    """A description, and no permission to mix vectors from two geometries that happen to share it.

    Attributes:
        source: `tensor`, `from_model` or `from_bridge`.
        model: The model's name.
        site: The module whose output the head reads, after the final norm with its gain and bias.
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


# MERGED: One pass of a language model, watched at its head.


TOKENS = 8


def head_input_and_logits(
    model: Any, head: nn.Module, watched: Callable[[nn.Module], bool]
) -> tuple[Tensor, Tensor, list[tuple[nn.Module, Tensor]]]:
    """On a few tokens: what the head is given, the model's logits, and the latest outputs of the watched modules."""
    given: list[Tensor] = []
    outputs: list[tuple[nn.Module, Tensor]] = []
    ids = torch.arange(1, TOKENS + 1, device=placement(model)[0])[None] % model.config.get_text_config().vocab_size
    with borrowed(model), ExitStack() as hooks:
        hooks.enter_context(head.register_forward_pre_hook(lambda _, args: given.append(args[0].clone())))
        for module in filter(watched, model.modules()):
            hooks.enter_context(
                module.register_forward_hook(lambda part, _, output: outputs.insert(0, (part, output.clone())))
            )
        with blamed_on_the_user("One pass through the model's head failed", "Check the model."):
            logits = logits_of(marked(model, model(ids)))
            return given[-1], logits, outputs


# In transformers' own code for these, the final norm's output goes straight to the head, and its logits straight out,
# unless the configuration says otherwise. A test confirms each with a forward pass.
KNOWN = frozenset(
    {"bloom", "falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neo", "gpt_neox", "gptj", "granite", "llama"}
    | {"mistral", "mixtral", "olmo", "olmo2", "opt", "phi", "phi3", "qwen2", "qwen3", "stablelm", "starcoder2"}
)
SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap", "output_logits_soft_cap")
SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
NORMS = ("ln_f", "norm", "final_layer_norm", "final_layernorm", "norm_f", "final_norm")
INSTEAD = "Audits work on it all the same. For its raw weights' geometry, pass the matrix to RepresentationGeometry."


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
            f"A {type(bridge).__name__} is no TransformerBridge. Use from_model for a Hugging Face model, or boot a "
            'bridge after `pip install ".[lens]"`.'
        )
    if bridge.compatibility_mode or bridge._weights_processed:
        raise InputError(
            "This bridge is in compatibility mode, or its weights were processed, which folds the norm into the head "
            "and centres it. Boot it again, and do neither."
        )
    _check_configuration(bridge.cfg)
    model = bridge.original_model
    head, norm = _inspect(model, verify, lambda module: getattr(module, "original_component", None) or module)
    if bridge.W_U.shape != head.weight.T.shape or not torch.equal(bridge.W_U, head.weight.T):
        raise _refusal("the bridge's W_U is not the weight of its real head")
    parts = [
        *getattr(bridge, "ln_final", nn.Identity()).modules(),
        *getattr(bridge, "unembed", nn.Identity()).modules(),
    ]
    if any(users_hooks(part) for part in parts) and not verify:
        raise _unsure("the bridge has hooks on its final norm or its head")
    if verify:
        _verify(model, head, bridge.unembed.hook_in, norm)
    return _readout(head, norm, source="from_bridge", model=source_of(model), site="unembed.hook_in", verified=verify)


def _readout(head: nn.Linear, norm: nn.Module | None, **basis: Any) -> Readout:
    has_bias = head.bias is not None and bool(head.bias.any())
    described = GeometryBasis(normalisation=type(norm).__name__, has_bias=has_bias, **basis)
    return Readout(head.weight.T, head.bias if has_bias else None, described)


def _refusal(reason: str) -> InputError:
    return InputError(f"This model's logits are not a linear readout of its final norm: {reason}. {INSTEAD}")


def _unsure(reason: str) -> InputError:
    return InputError(
        f"Inspection cannot establish this model's readout: {reason}. Pass verify=True (--verify) to run one forward "
        "pass and compare its logits."
    )


def _is_norm(module: nn.Module) -> bool:
    return any(kind in type(module).__name__ for kind in ("LayerNorm", "RMSNorm"))


def _inspect(model: Any, verify: bool, unwrap: Callable[[Any], Any]) -> tuple[nn.Linear, nn.Module | None]:
    # BERT's kin have a language-model head that is causal only when their configuration says so.
    raw = hasattr(type(model), "base_model_prefix") and is_causal_lm(model)
    if not raw or not (model.config.model_type in KNOWN or getattr(model.config, "is_decoder", True)):
        raise InputError(
            f"A {type(model).__name__} is not a raw causal decoder with its language-model head. Load the model with "
            "AutoModelForCausalLM, and merge or unwrap any adapter or wrapper."
        )
    _check_configuration(model.config.get_text_config())
    head = _checked_head(unwrap(model.get_output_embeddings()))
    decoder = getattr(model.base_model, "decoder", model.base_model)
    if getattr(decoder, "project_out", None) is not None:
        raise _refusal("a projection lies between the norm and the head")
    norm = _final_norm(decoder, unwrap)
    gain = getattr(norm, "weight", None)
    width = model.config.get_text_config().hidden_size if gain is None else len(gain)
    if head.weight.shape[1] != width:
        raise _refusal(f"the dimensions are mismatched, since the head reads {head.weight.shape[1]} features")
    if not verify:
        _check_plain_path(model, decoder, norm, head)
    return head, norm


def _final_norm(decoder: nn.Module, unwrap: Callable[[Any], Any]) -> nn.Module | None:
    for name in NORMS:
        if getattr(decoder, name, None) is not None:
            return unwrap(getattr(decoder, name))
    return None


def _check_plain_path(model: Any, decoder: nn.Module, norm: nn.Module | None, head: nn.Linear) -> None:
    """With no forward pass to go by, only known code with no hooks can be trusted to go from the norm to the head."""
    if norm is None or not _is_norm(norm):
        raise _unsure("no final LayerNorm or RMSNorm was found, so it may be missing or folded")
    if model.config.model_type not in KNOWN:
        raise _unsure(f"the architecture {model.config.model_type!r} is not among those known to have a plain head")
    for part in (model, model.base_model, decoder):
        if "forward" in vars(part) or not type(part).forward.__module__.startswith("transformers.models."):
            raise _unsure(f"{type(part).__name__} has a custom forward, which may transform the output")
    if any(users_hooks(part) for part in (model, model.base_model, decoder, norm, head)):
        raise _unsure("hooks on the model, its norm or its head may transform the output")


def _check_configuration(config: Any) -> None:
    for name in SOFT_CAPS:
        if (getattr(config, name, None) or 0) > 0:
            raise _refusal(f"a soft cap is active ({name} = {getattr(config, name):g})")
    for name in SCALES:
        if getattr(config, name, None) not in (None, 1):
            raise _refusal(f"an output transform scales the logits ({name} = {getattr(config, name):g})")


def _checked_head(head: Any) -> nn.Linear:
    if head is None:
        raise _refusal("it has no head")
    if parametrize.is_parametrized(head) or (isinstance(head, nn.Linear) and "weight" not in head._parameters):
        raise _refusal("the head is parametrised")
    weight = getattr(head, "weight", None)
    if isinstance(weight, Tensor) and (weight.is_meta or getattr(getattr(head, "_hf_hook", None), "offload", False)):
        raise InputError("The head's weights are on the meta device, or offloaded. Load the model whole into memory.")
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.element_size() < 2:
        raise _refusal("the head is quantised, or is no plain linear layer")
    # Under a device map, accelerate wraps the forward only to move its input.
    forward = vars(head).get("_old_forward", head.forward) if "_hf_hook" in vars(head) else head.forward
    if not isinstance(head, nn.Linear) or getattr(forward, "__func__", None) is not nn.Linear.forward:
        raise _refusal("the head has a custom forward")
    if head.bias is not None and head.bias.shape != weight.shape[:1]:
        raise _refusal("the dimensions of the head's weight and bias are mismatched")
    return head


def _verify(model: Any, head: nn.Linear, reader: nn.Module, norm: nn.Module | None = None) -> nn.Module:
    """The norm whose output the head reads, once the logits have been reproduced from that output."""
    state, logits, normed = head_input_and_logits(model, reader, _is_norm)
    for module, output in normed:
        if output.shape == state.shape and torch.equal(output, state):
            norm = module
            break
    if norm is None:
        raise _refusal(
            "the head does not read the output of a LayerNorm or RMSNorm, so a projection or transform lies between"
        )
    expected = nn.functional.linear(state, head.weight, head.bias).detach()
    rounding = 16 * torch.finfo(expected.dtype).eps * expected.abs().max()
    if logits.shape != expected.shape or not bool((logits - expected).abs().max() <= rounding):
        raise _refusal("a forward pass gave other logits, so a custom output transform follows the head")
    return norm
