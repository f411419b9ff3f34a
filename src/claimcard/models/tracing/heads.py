"""Where an attention module's heads lie side by side, and how wide each is.

Both come from watching the model compute (`attending.py`), and are confirmed by experiment (`nan_probes.py`).
"""

import re
from collections.abc import Hashable
from dataclasses import astuple
from weakref import WeakKeyDictionary

from torch import nn

from claimcard.core.errors import InputError, listing
from claimcard.core.site import Site
from claimcard.models.tracing.attending import Attention, attentions_of, holds, mixes_features
from claimcard.models.tracing.nan_probes import NanProbe, Place
from claimcard.models.tracing.trace import Trace
from claimcard.models.tracing.watching import ModuleCall, TensorInfo

# The sizes that were confirmed, since each head of each layer that is built alike asks for the same one.
_sizes: WeakKeyDictionary[Trace, dict[Hashable, int]] = WeakKeyDictionary()


def attention_sites(trace: Trace) -> list[Site]:
    """The attention modules, in the order in which they run."""
    sites = []
    for attention in attentions_of(trace):
        # One that holds other attentions has no call to itself, so its projection names it.
        names = _named_by(trace, attention) or [attention.projection or attention.module_call]
        sites.append(_site(trace, names[-1]))
    if not sites:
        raise InputError(
            "This model computes no softmax attention, so it has no heads that can be told apart. "
            "Use its sites or its neurons."
        )
    return sites


def before_heads_mix(trace: Trace, module_call: ModuleCall) -> tuple[ModuleCall, str]:
    """Heads are side by side only until the output projection, so that is where an attention module's are read."""
    attention = attention_named(trace, module_call)
    return _outputs(attention) if attention else (module_call, "output")


def attention_named(trace: Trace, module_call: ModuleCall) -> Attention | None:
    """The attention that this call is, or wraps, or is the output projection of."""
    for attention in attentions_of(trace):
        if module_call is attention.projection or any(module_call is named for named in _named_by(trace, attention)):
            return attention
    return None


def head_size(trace: Trace, module_call: ModuleCall, site: Site, width: int) -> int:
    """The width of one head among the `width` features of a site. `module_call` comes from `before_heads_mix`."""
    is_projection = any(module_call is attention.projection for attention in attentions_of(trace))
    io = "input" if is_projection else site.io
    known = _sizes.setdefault(trace, {})
    key = (_build_of(trace, module_call), io, width)
    if key not in known:
        known[key] = _confirmed_size(trace, (module_call, io), site, width)
    size = known[key]
    if (site.head or 0) >= width // size:
        raise InputError(f"{site.path!r} has {width // size} heads. Choose one from 0 to {width // size - 1}.")
    return size


def _build_of(trace: Trace, module_call: ModuleCall) -> Hashable:
    """The same for the output projections of attentions that have one class, one name and heads of one size."""
    for attention in attentions_of(trace):
        if module_call is attention.projection:
            products = [astuple(product) for product in attention.products.values()]
            return type(attention.module_call.module), re.sub(r"\d+", "", module_call.path), *products
    return id(module_call)


def _confirmed_size(trace: Trace, place: Place, site: Site, width: int) -> int:
    module_call, io = place
    attentions = attentions_of(trace)
    carried = [attention for attention in attentions if _carries(attention, place)]
    around = carried or [attention for attention in attentions if holds(attention.module_call, module_call)]
    # A place that carries the heads' outputs is probed from the products, and any other as an input to them.
    for attention in around:
        probe = NanProbe(trace, attention)
        size = probe.output_size(place, width) if carried else _input_size(probe, attention, place, width)
        if size:
            return size

    # No heads lie here. The rest finds the most helpful refusal.
    nearby = around or [attention for attention in attentions if holds(module_call, attention.module_call)]
    reachable = [attention for attention in nearby if _output_heads(NanProbe(trace, attention), attention)]
    if reachable:
        places = [_site(trace, *_outputs(attention)) for attention in reachable]
        raise InputError(
            f"The {io} of {site.path!r} is not one slice for each head: it may be fused, as when one layer computes "
            f"queries, keys and values, or be shared by the heads, or mix them. Take a head where its output lies "
            f"apart, at {listing(map(str, places))}."
        )
    if nearby:
        raise InputError(
            f"{site.path!r} has no heads that a hook can reach: its heads' outputs do not pass side by side into an "
            "output projection that runs as a module of its own. Use the whole site, without /head."
        )
    raise InputError(
        f"{site.path!r} is no part of a softmax attention, so it has no heads that can be told apart. "
        "Name an attention module, or one of its projections."
    )


def _input_size(probe: NanProbe, attention: Attention, place: Place, width: int) -> int | None:
    """The size of a head in queries, keys, values or a gate."""
    here = _info(place)
    outputs = _info(_outputs(attention))
    if here is None or outputs is None or here.time >= outputs.time:
        return None
    # In [examples, heads, tokens, size] the heads have an axis of their own, and are no slices of the features.
    if len(here.shape) > max(len(outputs.shape), 3):
        return None
    heads = _output_heads(probe, attention)
    if not heads:
        return None
    return probe.input_size(place, width, _outputs(attention), heads)


def _output_heads(probe: NanProbe, attention: Attention) -> int:
    """How many heads' outputs lie side by side before the projection. 0 if they do not."""
    place = _outputs(attention)
    info = _info(place)
    if info is None or not _carries(attention, place):
        return 0
    width = info.shape[-1]
    size = probe.output_size(place, width)
    return width // size if size else 0


def _named_by(trace: Trace, attention: Attention) -> list[ModuleCall]:
    """The calls that stand for this attention and no other: its own, and wrappers such as T5's, the outermost last."""
    own = attention.module_call
    if any(holds(own, other.module_call) for other in attentions_of(trace) if other is not attention):
        return []
    found = [own]
    while (outer := found[-1].parent) and outer.parent and _only_wraps(outer.module, own.module):
        found.append(outer)
    return found


def _only_wraps(outer: nn.Module, attention: nn.Module) -> bool:
    """Whether a module is called an attention, and adds no layer to this one. A block with an MLP is no wrapper."""
    name = type(outer).__name__.lower()
    added = set(outer.modules()) - set(attention.modules())
    return ("attention" in name or "attn" in name) and not any(map(mixes_features, added))


def _outputs(attention: Attention) -> Place:
    """Where the heads' outputs should lie side by side."""
    return (attention.projection, "input") if attention.projection else (attention.module_call, "output")


def _carries(attention: Attention, place: Place) -> bool:
    return any(module_call is place[0] and io == place[1] for module_call, io in attention.carriers)


def _info(place: Place) -> TensorInfo | None:
    module_call, io = place
    return module_call.input if io == "input" else module_call.output


def _site(trace: Trace, module_call: ModuleCall, io: str = "output") -> Site:
    call = trace.call_number(module_call)
    return Site(module_call.path, io="input" if io == "input" else "output", call=call)
