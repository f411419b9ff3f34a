"""Where the hook that an autoencoder names, such as `blocks.3.hook_resid_pre`, lies in a model.

sae-lens names hooks as TransformerLens does, or by a module's path. Two sites are the same place if they hold the same
tensor, as one block's output and the next block's input do.
"""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from torch import nn

from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.network.huggingface import pretrained_part
from claimcard.network.tracing.attention import attentions_of, holds, mixes_features
from claimcard.network.tracing.blocks import blocks_of, is_usable
from claimcard.network.tracing.heads import attention_sites
from claimcard.network.tracing.hook_points import HookPoint, find_hook_point, heads_side_by_side
from claimcard.network.tracing.trace import ModuleCall, Trace, same_tensor

# Begins the `Origin.model` of a subspace that belongs to a hook, and not to known weights. The hook's name follows.
HOOK_ORIGIN = "hook "
IN_BLOCK = re.compile(r"blocks\.(?P<layer>\d+)\.(?P<part>.+)")
# TransformerLens has a second name for some hooks.
ALIASES = {
    "hook_in": "hook_resid_pre",
    "hook_out": "hook_resid_post",
    "ln2.hook_in": "hook_resid_mid",
    "hook_mlp_in": "hook_resid_mid",
    "attn.hook_out": "hook_attn_out",
    "mlp.hook_out": "hook_mlp_out",
    "embed.hook_out": "hook_embed",
}
RESIDUAL_STREAM = ("hook_resid_pre", "hook_resid_mid", "hook_resid_post", "hook_attn_in")
WRITTEN_TO_STREAM = ("hook_embed", "hook_pos_embed", "hook_attn_out", "hook_mlp_out", "attn.hook_result")
ATTENTION_NAMES = ("attn", "self_attn", "attention", "self_attention")
MLP_NAMES = ("mlp", "feed_forward", "ffn")


def hook_part(name: str) -> str:
    """The hook's name without its block, such as `hook_resid_pre`."""
    in_block = IN_BLOCK.fullmatch(name)
    part = in_block["part"] if in_block else name
    return ALIASES.get(part, part)


def check_hook(trace: Trace, point: HookPoint, hook: str) -> None:
    """Refuse a site that is not where this hook is. `hook` is a name, or two joined by ` or `, and any `/head=N`."""
    names, _, head = hook.partition("/head=")
    found = (_sites(trace, name) for name in names.split(" or "))
    places = []
    for site in next(filter(None, found), []):
        with suppress(InputError):
            places.append(find_hook_point(trace, Site.parse(f"{site}/head={head}" if head else site)))
    if not places:
        raise InputError(
            f"This autoencoder was trained at {hook!r}, which cannot be found in this model. Check the model. If "
            f'{point.site.path!r} is that place, say so in the metadata of cfg.json: "hf_hook_name": '
            f'"{point.site.path}.{point.site.io}".'
        )
    if not any(place.info.identity == point.info.identity and place.layout == point.layout for place in places):
        raise InputError(
            f"This autoencoder was trained at {hook!r}, which is {str(places[0].site)!r} in this model, and not "
            f"{str(point.site)!r}. Use that site, at any position."
        )


def _sites(trace: Trace, name: str) -> list[Site]:
    """The sites that hold the hook's tensor. Empty if they are not known."""
    if name in getattr(trace.module, "hook_dict", {}):  # The model is TransformerLens's own.
        return [Site(name)]
    if named := _by_path(trace, name):
        return named
    part = hook_part(name)
    if part == "hook_embed" and (inner := pretrained_part(trace.module)):
        return [Site(module_call.path) for module_call in trace.calls_of(inner.get_input_embeddings())]

    in_block = IN_BLOCK.fullmatch(name)
    blocks = _main_blocks(trace)
    if in_block is None or int(in_block["layer"]) >= len(blocks):
        return []
    layer = int(in_block["layer"])
    if part == "hook_resid_pre":
        return _between_blocks(blocks, layer)
    if part == "hook_resid_post":
        return _between_blocks(blocks, layer + 1)
    return _inside_block(trace, blocks[layer], part)


def _between_blocks(blocks: list[ModuleCall], layer: int) -> list[Site]:
    """The residual stream before a layer. Both sides are named, since between devices the tensor is copied."""
    sites = []
    if layer > 0:
        sites.append(Site(blocks[layer - 1].path))
    if layer < len(blocks):
        sites.append(Site(blocks[layer].path, io="input"))
    return sites


def _by_path(trace: Trace, name: str) -> list[Site]:
    """The module that has this path, which may end in `.input` or `.output`."""
    inner = pretrained_part(trace.module)
    # A path counts from the Hugging Face model, which an adapter may have wrapped.
    modules = dict(inner.named_modules()) if inner else {}
    modules |= dict(trace.module.named_modules())
    path, _, side = name.rpartition(".")
    if name in modules or side not in ("input", "output"):
        path = name
        side = "output"
    site = partial(Site, io="input" if side == "input" else "output")
    return [site(module_call.path) for module_call in trace.calls_of(modules.get(path))]


def _main_blocks(trace: Trace) -> list[ModuleCall]:
    """The blocks that `blocks.N` counts. Empty if there are two stacks to choose from, as in an encoder-decoder."""
    blocks = blocks_of(trace)
    text_blocks = [block for block in blocks if block.path not in trace.encoded.non_text_paths]
    stacks = defaultdict(list)
    for block in text_blocks or blocks:
        stacks[re.sub(r"\d+", "", block.path)].append(block)
    return next(iter(stacks.values())) if len(stacks) == 1 else []


def _inside_block(trace: Trace, block: ModuleCall, part: str) -> list[Site]:
    steps = _children(trace, block)
    attention = next((step for step in steps if step.path.rpartition(".")[2] in ATTENTION_NAMES), None)
    mlp = next((step for step in steps if step.path.rpartition(".")[2] in MLP_NAMES), None)
    if attention is None or mlp is None:
        return []
    # The MLP reads the residual stream, in most models through a normalisation.
    reader = next((step for step in steps if _feeds(step, mlp) and _is_norm(step.module)), mlp)
    layers = [step for step in _children(trace, mlp) if any(True for _ in step.module.parameters())]
    if part == "hook_resid_mid":
        return [Site(reader.path, io="input")]
    if part == "hook_attn_out":
        return [_written(trace, attention, holds_stream=_feeds(attention, reader))]
    if part == "hook_mlp_out":
        holds_stream = same_tensor(mlp.output, block.output)
        return [_written(trace, mlp, holds_stream)]
    if part == "attn.hook_z":
        heads = find_hook_point(trace, Site(attention.path, head=0))
        return [Site(heads.module_call.path, io="input" if heads.io == "input" else "output")]
    if part == "mlp.hook_pre" and layers:
        return [Site(layers[0].path)]
    if part == "mlp.hook_post" and layers:
        return [Site(layers[-1].path, io="input")]
    return []


def _written(trace: Trace, sublayer: ModuleCall, holds_stream: bool) -> Site:
    """What a sublayer adds to the residual stream.

    Bloom's sublayers do the adding themselves (`holds_stream`), and Gemma 2 normalises their outputs first.
    """
    if holds_stream:
        return Site(_children(trace, sublayer)[-1].path)
    assert sublayer.parent is not None
    followers = (step for step in _children(trace, sublayer.parent) if _feeds(sublayer, step))
    return Site(next((step for step in followers if _is_norm(step.module)), sublayer).path)


def _children(trace: Trace, parent: ModuleCall) -> list[ModuleCall]:
    return [module_call for module_call in trace.module_calls if module_call.parent is parent]


def _feeds(first: ModuleCall, second: ModuleCall) -> bool:
    return same_tensor(first.output, second.input)


def _is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


# MERGED: What writes to a transformer's residual stream: each block's attention, and its MLP.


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
