"""Finding a model's repeated blocks, from the calls that a trace saw.

Blocks are the default sites. No list of architectures is needed: a block is a module with parts of its own, which
stands in a `ModuleList` or a `Sequential`.
"""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from claimcard.network import huggingface
from claimcard.network.tracing.trace import ModuleCall, Trace, same_tensor


def is_usable(module_call: ModuleCall) -> bool:
    """Whether the call has an output for each example."""
    return module_call.output is not None and module_call.output.batch_axis is not None


def _weights(module: nn.Module) -> int:
    """The number of parameters outside embeddings, which would outweigh a small model's layers."""
    count = 0
    for part in module.modules():
        if not isinstance(part, nn.Embedding):
            count += sum(parameter.numel() for parameter in part.parameters(recurse=False))
    return count


def blocks_of(trace: Trace) -> list[ModuleCall]:
    """The outermost repeated composite modules, with stages that only chain such blocks opened up."""
    listed: set[int] = set()
    for module in trace.module.modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            listed.update(id(child) for child in module if any(child.children()))
    children = defaultdict(list)
    for module_call in trace.module_calls[1:]:
        children[id(module_call.parent)].append(module_call)

    def outermost(parent: ModuleCall) -> list[ModuleCall]:
        found = []
        for child in children[id(parent)]:
            if id(child.module) in listed and is_usable(child):
                found.append(child)
            else:
                found += outermost(child)
        return found

    def opened(block: ModuleCall) -> Iterator[ModuleCall]:
        # A stage, as in a ResNet, holds blocks of one type and returns the last one's output as it is.
        inner = outermost(block)
        of_one_type = len({type(module_call.module) for module_call in inner}) == 1
        if of_one_type and same_tensor(inner[-1].output, block.output):
            for module_call in inner:
                yield from opened(module_call)
        else:
            yield block

    blocks: list[ModuleCall] = []
    for stage in outermost(trace.module_calls[0]):
        blocks.extend(block for block in opened(stage) if not _is_result(trace, block))
    if huggingface.pretrained_part(trace.module) is None:
        # In a custom model, what holds under a third of the weights is no trunk, and may be only its head.
        held = sum(map(_weights, {block.module for block in blocks}))
        if not held or 3 * held < _weights(trace.module):
            return []
    return blocks


def _is_result(trace: Trace, module_call: ModuleCall) -> bool:
    """Whether the call gives the model's scores, which are no state to audit."""
    result = trace.module_calls[0].output
    return result is not None and len(result.shape) <= 2 and same_tensor(module_call.output, result)
