"""Choosing sites automatically.

The default sites are the blocks' outputs, at the position that the head reads. Downstream sites, as for a rescue, may
also need non-trivial computation around them. Normalisation, pooling and a linear head count as trivial.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import nn

from claimcard.core.errors import InputError, ModelError
from claimcard.core.site import Site
from claimcard.network import huggingface
from claimcard.network.edits import Add
from claimcard.network.engine.session import Session
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.tracing.blocks import blocks_of, has_batched_output
from claimcard.network.tracing.trace import ModuleCall, Trace, same_tensor

# Class names of layers that do no non-trivial computation.
TRIVIAL_LAYERS = re.compile("norm|dropout|droppath|identity|flatten|pool|reshape|permute|embedding", re.IGNORECASE)
LINEAR_LAYERS = re.compile("linear|conv", re.IGNORECASE)

# Submodules of `torch.nn.modules` whose layers complete the preceding layer, and whose layers are skipped.
TRAILING_FAMILIES = ("activation", "batchnorm", "instancenorm", "normalization")
SKIPPED_FAMILIES = ("pooling", "dropout", "flatten")
MAX_REPLY_SITES = 4


class Step(Enum):
    LINEAR = "linear"
    ACTIVATION = "activation"
    OTHER = "other"  # Attention, a recurrent layer, or a custom layer.


def computes_between(trace: Trace, start: int, end: int) -> bool:
    """Whether a layer mixes features between two time steps of the trace."""
    return any(step is not Step.ACTIVATION for step in _steps(trace, start, end))


def computes_after(trace: Trace, start: int) -> bool:
    """Whether more than a linear head lies between a time step of the trace and the output."""
    steps = _steps(trace, start, math.inf)
    while steps and steps[-1] is Step.ACTIVATION:  # A final sigmoid or softmax belongs to the head.
        steps.pop()
    return len(steps) > 1 or Step.OTHER in steps


def _steps(trace: Trace, start: int, end: float) -> list[Step]:
    parents = {id(call.parent) for call in trace.module_calls}
    # A functional activation is located by the time step of its input tensor.
    timed = [(time, Step.ACTIVATION) for time in trace.nonlinearities if start <= time < end]
    for call in trace.module_calls[1:]:
        is_a_layer = id(call) not in parents and not TRIVIAL_LAYERS.search(type(call.module).__name__)
        if is_a_layer and start <= call.start and call.end <= end:
            timed.append((call.start, _kind_of(call.module)))
    return [step for _, step in sorted(timed, key=lambda item: item[0])]


def _kind_of(layer: nn.Module) -> Step:
    if "activation" in type(layer).__module__ and not isinstance(layer, nn.MultiheadAttention):
        return Step.ACTIVATION
    return Step.LINEAR if LINEAR_LAYERS.search(type(layer).__name__) else Step.OTHER


def default_sites(session: Session) -> list[Site]:
    trace = session.trace
    sites = [trace.site_at(module_call) for module_call in blocks_of(trace) or _layers(trace)]
    if not _images_correspond(session.encoded):
        sites = [site for site in sites if not session.hook_point(site).layout.joined]
    if not sites and trace.module_calls[0].input:  # A model of one layer has only its input.
        return [Site("", io="input")]
    if not sites:
        names = [module_call.path for module_call in trace.module_calls[1:]]
        raise InputError(f"Found no layers to audit. Name sites (--site) among the modules that run: {names[:20]}.")

    stacks = _group_by_stack(session, sites)
    positions: dict[Site, Any] = {}
    for stack in stacks:
        # Answers may also be class indices, so any other model's position is measured.
        is_generative = huggingface.is_causal_lm(trace.module) or session.encoded.decoder
        predicts_next_token = is_generative and session.encoded.continued and stack is stacks[-1]
        position = "last" if predicts_next_token else _readout_position(session, stack[-1])
        positions |= dict.fromkeys(stack, position)
    if session.encoded.interface.judge:
        # Each edit needs a whole generated reply, so only a few evenly spaced blocks are used.
        sites = [chunk[-1] for chunk in np.array_split(np.array(sites), min(len(sites), MAX_REPLY_SITES))]
    return [replace(site, position=positions.get(site)) for site in sites]


def _group_by_stack(session: Session, sites: Sequence[Site]) -> list[list[Site]]:
    """Group the sequence sites by stack of blocks.

    Each stack, such as an encoder and a decoder, or an image tower and a text tower, has its own readout position.
    """
    is_hugging_face = huggingface.config_of(session.trace.module)
    stacks = defaultdict(list)
    for site in sites:
        if session.hook_point(site).is_sequence:
            # In Hugging Face models, the paths within a stack differ only in their digits.
            name = re.sub(r"\d+", "", site.path) if is_hugging_face else ""
            stacks[name].append(site)
    return list(stacks.values())


def all_sites(trace: Trace) -> list[Site]:
    """Return a site for every module call whose output has a batch axis."""
    return [trace.site_at(module_call) for module_call in trace.module_calls[1:] if has_batched_output(module_call)]


def sites_after(session: Session, site: Site, known: Sequence[Site], require_computation: bool = False) -> list[Site]:
    """Return a few sites downstream of `site`, excluding those with the same tensor or the model's result.

    With `require_computation`, a site needs non-trivial computation both between `site` and itself, and after itself.
    """
    trace = session.trace
    origin = session.hook_point(site)
    result = trace.module_calls[0].output

    def downstream(options: Iterable[Site]) -> list[Site]:
        selected = []
        for point in sorted(map(session.hook_point, dict.fromkeys(options)), key=lambda point: point.time):
            is_result = result is not None and point.info.shape == result.shape
            if point.time <= origin.time or same_tensor(point.info, origin.info) or is_result:
                continue
            if not require_computation or (
                computes_between(trace, origin.time, point.time) and computes_after(trace, point.time)
            ):
                selected.append(point.site)
        return selected

    sites = downstream(known) if trace.module_calls[1:] else []
    if not sites:
        # Fall back on any later module, keeping the position if its meaning is the same at every site.
        position = site.position if site.position in ("first", "last", "mask") else None
        residual_sites = downstream(_inputs_of_norms(trace, origin.info.shape)) if require_computation else []
        for other in residual_sites or downstream(all_sites(trace)):
            if session.hook_point(other).is_sequence:
                other = replace(other, position=position)
            sites.append(other)
    return list(dict.fromkeys(sites[:2] + sites[-1:]))  # The next two, and the last.


def _inputs_of_norms(trace: Trace, shape: tuple[int, ...]) -> list[Site]:
    """Return the inputs of normalisation layers, which are the residual stream within a block.

    A block's other sites lie on branches, which an effect can bypass.
    """
    sites = []
    for call in trace.module_calls[1:]:
        if (
            "norm" in type(call.module).__name__.lower()
            and has_batched_output(call)
            and call.input
            and call.input.shape == shape
        ):
            sites.append(trace.site_at(call, "input"))
    return sites


def _images_correspond(encoded: Encoded) -> bool:
    """Whether every row has an image of the same size as the rest of its pair, so that patches can be swapped."""
    shapes = [tokens.image_shape for tokens in encoded.tokens or ()]
    if not all(shapes):
        return False
    if encoded.pair is None or not shapes:
        return True
    return len(set(zip(encoded.pair, shapes, strict=True))) == len(set(encoded.pair))


def _layers(trace: Trace) -> list[ModuleCall]:
    """For a model without blocks, return each layer's last call, including its normalisation and activation."""
    parents = {id(module_call.parent) for module_call in trace.module_calls}
    layers: list[ModuleCall] = []
    latest_output = None  # The tensor's identity.
    for module_call in trace.module_calls[1:]:
        if id(module_call) in parents or not module_call.output or not has_batched_output(module_call):
            continue
        family = type(module_call.module).__module__.removeprefix("torch.nn.modules.")
        if family in TRAILING_FAMILIES and layers and module_call.input and module_call.input.identity == latest_output:
            layers[-1] = module_call
        elif family not in SKIPPED_FAMILIES:
            layers.append(module_call)
        latest_output = module_call.output.identity
    result = trace.module_calls[0].output
    if layers and result and layers[-1].output:
        same_size = torch.Size(layers[-1].output.shape).numel() == torch.Size(result.shape).numel()
        return layers[:-1] if same_size else layers
    return layers


def _readout_position(session: Session, last: Site) -> str | None:
    """Return the single position of the last block that reaches the output, if there is one.

    If the head reads one position, perturbing it changes the output as much as perturbing every position does.
    """
    if huggingface.is_masked_lm(session.trace.module):
        return "mask" if session.encoded.has_answers else None
    rows = session.trace.rows[:2]
    size = session.capture([last], rows, pool=False)[last].abs().mean()
    noise = size * torch.randn(session.hook_point(last).width, generator=torch.Generator().manual_seed(0))
    try:
        perturbations = [(Add(replace(last, position=position), noise),) for position in ("all", "first", "last")]
        clean, everywhere, at_first, at_last = session.run([(), *perturbations], rows)
    except ModelError:
        raise
    except InputError:  # A model without a head has activations to capture, but no readout position.
        return None
    full_effect = float((everywhere - clean).norm())
    missed_by_first = float((at_first - everywhere).norm())
    missed_by_last = float((at_last - everywhere).norm())
    if min(missed_by_first, missed_by_last) >= 1e-3 * full_effect:
        return None
    return "first" if missed_by_first <= missed_by_last else "last"
