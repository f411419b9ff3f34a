"""Finding a model's repeated blocks, from the calls that a trace saw."""

from collections import defaultdict

from torch import nn

from claimcard.models import huggingface
from claimcard.models.tracing.trace import ModuleCall, Trace


def is_usable(module_call: ModuleCall) -> bool:
    """Whether the call has an output for each example."""
    return module_call.output is not None and module_call.output.batch_axis is not None


def _weights(module: nn.Module) -> int:
    parts = (part for part in module.modules() if not isinstance(part, nn.Embedding))
    return sum(parameter.numel() for part in parts for parameter in part.parameters(recurse=False))


def blocks_of(trace: Trace) -> list[ModuleCall]:
    """The outermost repeated composite modules, with stages that only chain such blocks opened up."""
    containers = (module for module in trace.module.modules() if isinstance(module, nn.ModuleList | nn.Sequential))
    listed = {id(child) for container in containers for child in container if any(child.children())}
    children = defaultdict(list)
    for module_call in trace.module_calls[1:]:
        children[id(module_call.parent)].append(module_call)

    def outermost(parent: ModuleCall) -> list[ModuleCall]:
        found = []
        for child in children[id(parent)]:
            found += [child] if id(child.module) in listed and is_usable(child) else outermost(child)
        return found

    def opened(block: ModuleCall) -> list[ModuleCall]:
        inner = outermost(block)
        alike = len({type(module_call.module) for module_call in inner}) == 1
        if alike and block.output and inner[-1].output and inner[-1].output.identity == block.output.identity:
            return [found for module_call in inner for found in opened(module_call)]
        return [block]

    blocks = [found for block in outermost(trace.module_calls[0]) for found in opened(block)]
    blocks = [block for block in blocks if not _is_result(trace, block)]
    if huggingface.pretrained_part(trace.module) is None:
        held = sum(map(_weights, {block.module for block in blocks}))
        return blocks if 3 * held >= _weights(trace.module) and held else []
    return blocks


def _is_result(trace: Trace, module_call: ModuleCall) -> bool:
    result = trace.module_calls[0].output
    return bool(
        result and module_call.output and module_call.output.identity == result.identity and len(result.shape) <= 2
    )
