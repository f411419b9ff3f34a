"""Finding a site in a particular model."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from claimcard.core.errors import InputError, listing, suggestion
from claimcard.core.layout import Layout
from claimcard.core.site import Site
from claimcard.models.inputs.positions import virtual_positions
from claimcard.models.tracing.heads import before_heads_mix, head_size
from claimcard.models.tracing.trace import ModuleCall, TensorInfo, Trace


@dataclass(frozen=True, eq=False)
class HookPoint:
    """A site, resolved: the call to hook, how to read its activation, and its size on the traced rows.

    `positions` leaves out an adapter's virtual tokens.
    """

    site: Site
    module_call: ModuleCall
    io: str
    layout: Layout
    width: int
    positions: int
    time: int

    @property
    def seen(self) -> TensorInfo:
        seen: TensorInfo = getattr(self.module_call, self.io)
        return seen

    @property
    def shape(self) -> str:
        """The activation's shape on the traced rows, with n for their number."""
        sizes = enumerate(self.seen.shape)
        return f"[{', '.join('n' if axis == self.layout.batch_axis else str(size) for axis, size in sizes)}]"

    @property
    def is_sequence(self) -> bool:
        """Whether the activation holds a vector for each token or patch."""
        return len(self.seen.shape) == 3 and not self.layout.is_map


def find_hook_point(trace: Trace, site: Site) -> HookPoint:
    """Resolve a site, or say why it cannot be hooked."""
    module_call, io = _module_call(trace, site), str(site.io)
    if site.head is not None and io == "output":
        module_call, io = before_heads_mix(trace, module_call)
    seen: TensorInfo | None = getattr(module_call, io)
    if seen is None:
        raise InputError(f"The {io} of {site.path!r} is no floating-point tensor. Choose another site.")
    if seen.batch_axis is None:
        raise InputError(
            f"The {io} of {site.path!r} has the shape {list(seen.shape)} for two inputs, and no axis with one entry "
            "for each: it is shared, or split into windows or tokens. Choose the block around it."
        )
    axis = _feature_axis(site, seen, seen.batch_axis)
    width = 1 if axis is None else seen.shape[axis]
    positions = math.prod(seen.shape) // seen.shape[seen.batch_axis] // max(width, 1)
    positions -= virtual_positions(site, trace.encoded, positions, trace.tokens)
    features = slice(None)
    if site.head is not None:
        size = head_size(trace, module_call, site, width)
        features, width = slice(site.head * size, (site.head + 1) * size), size
    if site.neuron is not None:
        if site.neuron >= width:
            raise InputError(f"{site.path!r} has {width} features there. Choose a neuron from 0 to {width - 1}.")
        first = (features.start or 0) + site.neuron
        features, width = slice(first, first + 1), 1
    is_map = len(seen.shape) > 3 or (len(seen.shape) == 3 and axis == 1)
    layout = Layout(seen.batch_axis, axis, features, is_map, seen.joined)
    return HookPoint(site, module_call, io, layout, width, positions, seen.time)


def _module_call(trace: Trace, site: Site) -> ModuleCall:
    modules = dict(trace.module.named_modules(remove_duplicate=False))
    modules |= (
        {f"_orig_mod.{path}": part for path, part in modules.items()} if site.path.startswith("_orig_mod.") else {}
    )
    modules |= getattr(trace.module, "hook_dict", {})  # TransformerLens has other names for its hook points.
    if site.path not in modules:
        raise InputError(
            f"The model has no module {site.path!r}. {suggestion(site.path, filter(None, modules))} "
            "`claimcard sites MODEL` lists the usual sites."
        )
    module = modules[site.path]
    module_calls = [module_call for module_call in trace.module_calls if module_call.module is module]
    if not module_calls:
        inside = [f.path for f in trace.module_calls if any(f.module is child for child in module.children())]
        remedy = f"Choose one of its parts: {listing(inside)}." if inside else "Choose a module that the model calls."
        raise InputError(f"The module {site.path!r} never runs on these inputs. {remedy}")
    if (site.call is None and len(module_calls) > 1) or (site.call or 0) >= len(module_calls):
        raise InputError(
            f"The module {site.path!r} runs {len(module_calls)} time(s) in one pass. "
            f"Say which call you mean, from '{site.path}#0' to '{site.path}#{len(module_calls) - 1}'."
        )
    return module_calls[site.call or 0]


def _feature_axis(site: Site, seen: TensorInfo, batch_axis: int) -> int | None:
    rank = len(seen.shape)
    others = [axis for axis in range(rank) if axis != batch_axis]
    if site.axis is not None:
        if not -rank <= site.axis < rank or site.axis % rank == batch_axis:
            raise InputError(f"{str(site)!r} has the shape {list(seen.shape)}. Its feature axis is one of {others}.")
        return site.axis % rank
    if len(others) <= 1:
        return others[0] if others else None
    first, last = others[0], others[-1]
    if seen.hint:
        axis, width = seen.hint
        for candidate in (first, last) if axis == 1 else (last, first):
            if seen.shape[candidate] == width:
                return candidate
    return last if rank == 3 else first


def heads_side_by_side(trace: Trace, attention: Site) -> tuple[Site, int]:
    """The site that holds all the heads of an attention module, each in its own features, and the size of one."""
    point = find_hook_point(trace, replace(attention, head=0, neuron=None))
    call = point.module_call.call if trace.calls[id(point.module_call.module)] > 1 else None
    io: Literal["input", "output"] = "input" if point.io == "input" else "output"
    return Site(point.module_call.path, io=io, call=call, position=attention.position), point.width
