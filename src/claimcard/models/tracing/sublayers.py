"""What writes to a transformer's residual stream: each block's attention, and its MLP."""

from dataclasses import dataclass

from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.models.tracing.attending import attentions_of, holds, mixes_features
from claimcard.models.tracing.blocks import blocks_of, is_usable
from claimcard.models.tracing.heads import attention_sites
from claimcard.models.tracing.hook_names import MLP_NAMES
from claimcard.models.tracing.hook_points import heads_side_by_side
from claimcard.models.tracing.trace import Trace
from claimcard.models.tracing.watching import ModuleCall, same_tensor


@dataclass(frozen=True, eq=False)
class Sublayer:
    """`site` holds all that it writes, and none of the stream itself."""

    site: Site
    module_call: ModuleCall
    is_mlp: bool


def sublayers(trace: Trace, needs_all: bool = True) -> list[Sublayer]:
    """In the order in which they run. With `needs_all`, a block that mixes tokens in another way is refused."""
    found = []
    for attention, site in zip(attentions_of(trace), attention_sites(trace), strict=True):
        found.append(Sublayer(heads_side_by_side(trace, site)[0], attention.module_call, is_mlp=False))
    attentions = [each.module_call for each in found]
    for block in blocks_of(trace):
        has_attention = any(holds(block, attention) for attention in attentions)
        if needs_all and not has_attention:
            raise InputError(
                f"{block.path!r} has no attention, so what it writes cannot be held fixed. Scan without to= (--to)."
            )
        if mlp := _mlp_of(trace, block, attentions, by_name=not has_attention):
            found.append(Sublayer(Site(mlp.path, call=trace.call_number(mlp)), mlp, is_mlp=True))
    return sorted(found, key=lambda each: each.module_call.end)


def _mlp_of(trace: Trace, block: ModuleCall, attentions: list[ModuleCall], by_name: bool) -> ModuleCall | None:
    """The block's last layer, or the module around it if that returns the layer's output as it is."""
    own = []
    for each in trace.module_calls:
        if holds(block, each) and is_usable(each) and not any(holds(attention, each) for attention in attentions):
            own.append(each)
    layers = [each for each in own if mixes_features(each.module)]
    named = [each for each in own if each.path.rpartition(".")[2] in MLP_NAMES]
    has_experts = any("expert" in name for name, _ in block.module.named_modules())
    if named and (by_name or has_experts or not layers):
        return named[0]
    if by_name or not layers:
        return None
    mlp = max(layers, key=lambda each: each.end)
    while mlp.parent and mlp.parent is not block and same_tensor(mlp.parent.output, mlp.output):
        mlp = mlp.parent
    return mlp
