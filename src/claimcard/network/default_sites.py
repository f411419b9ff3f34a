"""Choosing sites when the user names none: the blocks' outputs, at the position that the head reads."""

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
from claimcard.network.tracing.blocks import blocks_of, is_usable
from claimcard.network.tracing.trace import ModuleCall, Trace, same_tensor

# MERGED: Where a model really computes. Normalising, pooling or reading the answer off a state does not count.


TIDYING = re.compile("norm|dropout|droppath|identity|flatten|pool|reshape|permute|embedding", re.IGNORECASE)
LINEAR = re.compile("linear|conv", re.IGNORECASE)


class Step(Enum):
    LINEAR = "linear"
    ACTIVATION = "activation"
    OTHER = "other"  # Attention, a recurrence, or the user's own layer.


def computes_between(trace: Trace, start: int, end: int) -> bool:
    """Whether some layer mixes features between two times of the trace."""
    return any(step is not Step.ACTIVATION for step in _steps(trace, start, end))


def computes_after(trace: Trace, start: int) -> bool:
    """Whether more than a linear head lies between a time of the trace and the output."""
    steps = _steps(trace, start, math.inf)
    while steps and steps[-1] is Step.ACTIVATION:  # A final sigmoid or softmax belongs to the head.
        steps.pop()
    return len(steps) > 1 or Step.OTHER in steps


def _steps(trace: Trace, start: int, end: float) -> list[Step]:
    parents = {id(call.parent) for call in trace.module_calls}
    # An activation that is called as a function is known by the time of the tensor that it read.
    timed = [(time, Step.ACTIVATION) for time in trace.nonlinearities if start <= time < end]
    for call in trace.module_calls[1:]:
        is_a_layer = id(call) not in parents and not TIDYING.search(type(call.module).__name__)
        if is_a_layer and start <= call.start and call.end <= end:
            timed.append((call.start, _kind_of(call.module)))
    return [step for _, step in sorted(timed, key=lambda item: item[0])]


def _kind_of(layer: nn.Module) -> Step:
    if "activation" in type(layer).__module__ and not isinstance(layer, nn.MultiheadAttention):
        return Step.ACTIVATION
    return Step.LINEAR if LINEAR.search(type(layer).__name__) else Step.OTHER


FINISHERS = ("activation", "batchnorm", "instancenorm", "normalization")
RESHAPERS = ("pooling", "dropout", "flatten")
SITES_FOR_REPLIES = 4


def default_sites(session: Session) -> list[Site]:
    trace = session.trace
    sites = [_site(trace, module_call) for module_call in blocks_of(trace) or _layers(trace)]
    if not _images_correspond(session.encoded):
        sites = [site for site in sites if not session.hook_point(site).layout.joined]
    if not sites and trace.module_calls[0].input:  # A model of one layer has only its input.
        return [Site("", io="input")]
    if not sites:
        names = [module_call.path for module_call in trace.module_calls[1:]]
        raise InputError(f"Found no layers to audit. Name sites (--site) among the modules that run: {names[:20]}.")

    stacks = _stacks(session, sites)
    positions: dict[Site, Any] = {}
    for stack in stacks:
        predicts_next_token = session.encoded.continued and stack is stacks[-1]
        position = "last" if predicts_next_token else _position_read(session, stack[-1])
        positions |= dict.fromkeys(stack, position)
    if session.encoded.interface.judge:
        # Each edit costs a whole reply, so only the ends of a few equal stretches of blocks are tried.
        sites = [stretch[-1] for stretch in np.array_split(np.array(sites), min(len(sites), SITES_FOR_REPLIES))]
    return [replace(site, position=positions.get(site)) for site in sites]


def _stacks(session: Session, sites: Sequence[Site]) -> list[list[Site]]:
    """The sites that have positions, by stack of blocks.

    An encoder and its decoder, or a tower for images and one for texts, are each read at a position of their own.
    """
    is_hugging_face = huggingface.config_of(session.trace.module)
    stacks = defaultdict(list)
    for site in sites:
        if session.hook_point(site).is_sequence:
            # In those models, the paths of one stack differ only in their numbers.
            name = re.sub(r"\d+", "", site.path) if is_hugging_face else ""
            stacks[name].append(site)
    return list(stacks.values())


def every_site(trace: Trace) -> list[Site]:
    """The output of every call that has one for each example."""
    return [_site(trace, module_call) for module_call in trace.module_calls[1:] if is_usable(module_call)]


def sites_after(session: Session, site: Site, known: Sequence[Site], amid_computation: bool = False) -> list[Site]:
    """A few sites that run after this one, and hold neither the same tensor nor the model's result.

    With `amid_computation`, only those that have real computation between this site and them, and after them.
    """
    trace = session.trace
    here = session.hook_point(site)
    result = trace.module_calls[0].output

    def later(options: Iterable[Site]) -> list[Site]:
        found = []
        for point in sorted(map(session.hook_point, dict.fromkeys(options)), key=lambda point: point.time):
            is_result = result is not None and point.info.shape == result.shape
            if point.time <= here.time or same_tensor(point.info, here.info) or is_result:
                continue
            if not amid_computation or (
                computes_between(trace, here.time, point.time) and computes_after(trace, point.time)
            ):
                found.append(point.site)
        return found

    found = later(known) if trace.module_calls[1:] else []
    if not found:
        # Any later module will do, at this site's position if that means the same everywhere.
        position = site.position if site.position in ("first", "last", "mask") else None
        on_the_stream = later(_inputs_of_norms(trace, here.info.shape)) if amid_computation else []
        for other in on_the_stream or later(every_site(trace)):
            if session.hook_point(other).is_sequence:
                other = replace(other, position=position)
            found.append(other)
    return list(dict.fromkeys(found[:2] + found[-1:]))  # The next two, and the last.


def _inputs_of_norms(trace: Trace, shape: tuple[int, ...]) -> list[Site]:
    """Within a block these are the residual stream. Its other sites are on branches, which an effect can go round."""
    sites = []
    for call in trace.module_calls[1:]:
        if (
            "norm" in type(call.module).__name__.lower()
            and is_usable(call)
            and call.input
            and call.input.shape == shape
        ):
            sites.append(replace(_site(trace, call), io="input"))
    return sites


def _images_correspond(encoded: Encoded) -> bool:
    """Whether every row has an image, of the same size as its partners', so that their patches can be exchanged."""
    shapes = [tokens.image_shape for tokens in encoded.tokens or ()]
    if not all(shapes):
        return False
    if encoded.pair is None or not shapes:
        return True
    return len(set(zip(encoded.pair, shapes, strict=True))) == len(set(encoded.pair))


def _site(trace: Trace, module_call: ModuleCall) -> Site:
    return Site(module_call.path, call=trace.call_number(module_call))


def _layers(trace: Trace) -> list[ModuleCall]:
    """In a model without blocks: each layer, after the normalisation and activation that finish it."""
    parents = {id(module_call.parent) for module_call in trace.module_calls}
    layers: list[ModuleCall] = []
    flowing = None  # The identity of the latest output.
    for module_call in trace.module_calls[1:]:
        if id(module_call) in parents or not module_call.output or not is_usable(module_call):
            continue
        family = type(module_call.module).__module__.removeprefix("torch.nn.modules.")
        if family in FINISHERS and layers and module_call.input and module_call.input.identity == flowing:
            layers[-1] = module_call
        elif family not in RESHAPERS:
            layers.append(module_call)
        flowing = module_call.output.identity
    result = trace.module_calls[0].output
    if layers and result and layers[-1].output:
        same_size = torch.Size(layers[-1].output.shape).numel() == torch.Size(result.shape).numel()
        return layers[:-1] if same_size else layers
    return layers


def _position_read(session: Session, last: Site) -> str | None:
    """The one position of the last block that reaches the output, if there is one.

    If the head reads only one, a push there changes the output just as a push at every position does.
    """
    if huggingface.is_masked_lm(session.trace.module):
        return "mask" if session.encoded.has_answers else None
    rows = session.trace.rows[:2]
    size = session.capture([last], rows, pool=False)[last].abs().mean()
    push = size * torch.randn(session.hook_point(last).width, generator=torch.Generator().manual_seed(0))
    try:
        pushes = [(Add(replace(last, position=position), push),) for position in ("all", "first", "last")]
        clean, everywhere, at_first, at_last = session.run([(), *pushes], rows)
    except ModelError:
        raise
    except InputError:  # A model without a head has states to capture, and no position that is read.
        return None
    whole_effect = float((everywhere - clean).norm())
    missed_by_first = float((at_first - everywhere).norm())
    missed_by_last = float((at_last - everywhere).norm())
    if min(missed_by_first, missed_by_last) >= 1e-3 * whole_effect:
        return None
    return "first" if missed_by_first <= missed_by_last else "last"
