"""Where a model really computes. Normalising, pooling or reading the answer off a state does not count."""

import math
import re
from enum import Enum

from torch import nn

from claimcard.models.tracing.trace import Trace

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
