"""Mapping TransformerLens hook names, such as `blocks.3.hook_resid_pre`, to sites.

An sae-lens autoencoder names its hook as TransformerLens does, or by a module path. Two sites are equivalent if they
hold the same tensor, as one block's output and the next block's input do.
"""

import re
from collections import defaultdict
from contextlib import suppress
from functools import partial

from torch import nn

from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.network.huggingface import pretrained_part
from claimcard.network.tracing.blocks import blocks_of
from claimcard.network.tracing.hook_points import HookPoint, find_hook_point
from claimcard.network.tracing.trace import ModuleCall, Trace, same_tensor

# The prefix of `Origin.model` for a subspace that is tied to a hook instead of weights. The hook's name follows.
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
    """Return the hook's name without its block, such as `hook_resid_pre`."""
    in_block = IN_BLOCK.fullmatch(name)
    part = in_block["part"] if in_block else name
    return ALIASES.get(part, part)


def check_hook(trace: Trace, point: HookPoint, hook: str) -> None:
    """Reject a site that is not at `hook`, which is a name, or two joined by ` or `, with an optional `/head=N`."""
    names, _, head = hook.partition("/head=")
    sites_per_name = (_hook_sites(trace, name) for name in names.split(" or "))
    candidates = []
    for site in next(filter(None, sites_per_name), []):
        with suppress(InputError):
            candidates.append(find_hook_point(trace, Site.parse(f"{site}/head={head}" if head else site)))
    if not candidates:
        raise InputError(
            f"This autoencoder was trained at {hook!r}, which cannot be found in this model. Check the model. If "
            f'{point.site.path!r} is that hook, declare it in the metadata of cfg.json: "hf_hook_name": '
            f'"{point.site.path}.{point.site.io}".'
        )
    if not any(
        candidate.info.identity == point.info.identity and candidate.layout == point.layout for candidate in candidates
    ):
        raise InputError(
            f"This autoencoder was trained at {hook!r}, which is {str(candidates[0].site)!r} in this model, and not "
            f"{str(point.site)!r}. Use that site, at any position."
        )


def _hook_sites(trace: Trace, name: str) -> list[Site]:
    """Return the sites that hold the hook's tensor, or an empty list if they are unknown."""
    if name in getattr(trace.module, "hook_dict", {}):  # A TransformerLens model.
        return [Site(name)]
    if named := _sites_by_path(trace, name):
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
    """Return both sites of the residual stream before a layer, since the tensor is copied between devices."""
    sites = []
    if layer > 0:
        sites.append(Site(blocks[layer - 1].path))
    if layer < len(blocks):
        sites.append(Site(blocks[layer].path, io="input"))
    return sites


def _sites_by_path(trace: Trace, name: str) -> list[Site]:
    """Return the sites of the module at this path, which may end in `.input` or `.output`."""
    inner = pretrained_part(trace.module)
    # Paths are relative to the Hugging Face model, which an adapter may have wrapped.
    modules = dict(inner.named_modules()) if inner else {}
    modules |= dict(trace.module.named_modules())
    path, _, side = name.rpartition(".")
    if name in modules or side not in ("input", "output"):
        path = name
        side = "output"
    site = partial(Site, io="input" if side == "input" else "output")
    return [site(module_call.path) for module_call in trace.calls_of(modules.get(path))]


def _main_blocks(trace: Trace) -> list[ModuleCall]:
    """Return the blocks that `blocks.N` indexes. Empty if there are several stacks, as in an encoder-decoder."""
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
        return [_contribution_site(trace, attention, adds_residual=_feeds(attention, reader))]
    if part == "hook_mlp_out":
        adds_residual = same_tensor(mlp.output, block.output)
        return [_contribution_site(trace, mlp, adds_residual)]
    if part == "attn.hook_z":
        heads = find_hook_point(trace, Site(attention.path, head=0))
        return [Site(heads.module_call.path, io="input" if heads.io == "input" else "output")]
    if part == "mlp.hook_pre" and layers:
        return [Site(layers[0].path)]
    if part == "mlp.hook_post" and layers:
        return [Site(layers[-1].path, io="input")]
    return []


def _contribution_site(trace: Trace, sublayer: ModuleCall, adds_residual: bool) -> Site:
    """Return the site of what a sublayer adds to the residual stream.

    Bloom's sublayers add the residual themselves (`adds_residual`), and Gemma 2 normalises their outputs first.
    """
    if adds_residual:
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
