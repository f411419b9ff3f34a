"""Finding a model's repeated blocks, from the calls that a survey saw."""

from collections import defaultdict

from torch import nn

from claimcard.models import huggingface
from claimcard.models.survey import Firing, Survey


def is_usable(firing: Firing) -> bool:
    """Whether the call has an output for each example."""
    return firing.output is not None and firing.output.batch_axis is not None


def _weights(module: nn.Module) -> int:
    parts = (part for part in module.modules() if not isinstance(part, nn.Embedding))
    return sum(parameter.numel() for part in parts for parameter in part.parameters(recurse=False))


def blocks_of(survey: Survey) -> list[Firing]:
    """The outermost repeated composite modules, with stages that only chain such blocks opened up."""
    containers = (module for module in survey.module.modules() if isinstance(module, nn.ModuleList | nn.Sequential))
    listed = {id(child) for container in containers for child in container if any(child.children())}
    children = defaultdict(list)
    for firing in survey.firings[1:]:
        children[id(firing.parent)].append(firing)

    def outermost(parent: Firing) -> list[Firing]:
        found = []
        for child in children[id(parent)]:
            found += [child] if id(child.module) in listed and is_usable(child) else outermost(child)
        return found

    def opened(block: Firing) -> list[Firing]:
        inner = outermost(block)
        alike = len({type(firing.module) for firing in inner}) == 1
        if alike and block.output and inner[-1].output and inner[-1].output.identity == block.output.identity:
            return [found for firing in inner for found in opened(firing)]
        return [block]

    blocks = [found for block in outermost(survey.firings[0]) for found in opened(block)]
    blocks = [block for block in blocks if not _is_result(survey, block)]
    if huggingface.pretrained_part(survey.module) is None:
        held = sum(map(_weights, {block.module for block in blocks}))
        return blocks if 3 * held >= _weights(survey.module) and held else []
    return blocks


def _is_result(survey: Survey, firing: Firing) -> bool:
    result = survey.firings[0].output
    return bool(result and firing.output and firing.output.identity == result.identity and len(result.shape) <= 2)
