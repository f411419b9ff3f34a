"""Finding a model's repeated blocks, which are the default sites, from its trace.

No list of architectures is needed: a block is a module that has submodules and is an element of a `ModuleList` or a
`Sequential`.
"""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from claimcard.network import huggingface
from claimcard.network.tracing.trace import ModuleCall, Trace, same_tensor


def has_batched_output(module_call: ModuleCall) -> bool:
    """Whether the call's output has a batch axis."""
    return module_call.output is not None and module_call.output.batch_axis is not None


def _count_parameters(module: nn.Module) -> int:
    """Count the parameters outside embeddings, which would dominate the count in a small model."""
    count = 0
    for part in module.modules():
        if not isinstance(part, nn.Embedding):
            count += sum(parameter.numel() for parameter in part.parameters(recurse=False))
    return count


def blocks_of(trace: Trace) -> list[ModuleCall]:
    """Return the outermost repeated composite modules. A stage that only chains blocks is expanded into them."""
    container_children: set[int] = set()
    for module in trace.module.modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            container_children.update(id(child) for child in module if any(child.children()))
    children = defaultdict(list)
    for module_call in trace.module_calls[1:]:
        children[id(module_call.parent)].append(module_call)

    def outermost(parent: ModuleCall) -> list[ModuleCall]:
        nested = []
        for child in children[id(parent)]:
            if id(child.module) in container_children and has_batched_output(child):
                nested.append(child)
            else:
                nested += outermost(child)
        return nested

    def expand(block: ModuleCall) -> Iterator[ModuleCall]:
        # A stage, as in a ResNet, contains blocks of one type and returns the last one's output unchanged.
        inner = outermost(block)
        of_one_type = len({type(module_call.module) for module_call in inner}) == 1
        if of_one_type and same_tensor(inner[-1].output, block.output):
            for module_call in inner:
                yield from expand(module_call)
        else:
            yield block

    blocks: list[ModuleCall] = []
    for stage in outermost(trace.module_calls[0]):
        blocks.extend(block for block in expand(stage) if not _is_result(trace, block))
    if huggingface.pretrained_part(trace.module) is None:
        # In a custom model, blocks with under a third of the weights may be just the head, and not the backbone.
        block_parameters = sum(map(_count_parameters, {block.module for block in blocks}))
        if not block_parameters or 3 * block_parameters < _count_parameters(trace.module):
            return []
    return blocks


def _is_result(trace: Trace, module_call: ModuleCall) -> bool:
    """Whether the call returns the model's scores, which are not a hidden activation."""
    result = trace.module_calls[0].output
    return result is not None and len(result.shape) <= 2 and same_tensor(module_call.output, result)
