"""Setting the last layer's scale and bias again after an erasure.

An erasure puts the concept at its mean, where the model has seen no input, and that often tilts it towards one class.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from claimcard.core.outputs import Outputs
from claimcard.core.stats import means_by
from claimcard.models.subject import Subject
from claimcard.repairing.layers import Deltas, Layer
from claimcard.repairing.samples import Sample


def gives_the_logits(layer: Layer, outputs: Outputs) -> bool:
    is_a_classifier = outputs.kind != "value" and not outputs.bounded
    return (
        is_a_classifier
        and layer.is_pooled
        and layer.module.bias is not None
        and len(layer.matrix) == len(outputs.names)
    )


def recalibration(subject: Subject, last: Layer, samples: Sequence[Sample], outputs: Outputs) -> Deltas:
    """For the model as it now is. Without labels, it aims at the original's logits with the concept averaged out."""
    logits = [torch.from_numpy(sample.outputs_of(subject)) for sample in samples]
    log_scale = torch.zeros((), dtype=torch.float64, requires_grad=True)
    shift = torch.zeros(len(outputs.names), dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([log_scale, shift], max_iter=30, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        # Where the classes separate, the tanh and the small penalty keep the scores near their old size.
        total = 1e-3 * (log_scale**2 + shift.square().mean())
        for sample, own in zip(samples, logits, strict=True):
            total = total + _miss(log_scale.tanh().exp() * own + shift, sample, outputs)
        total.backward()
        return total

    with torch.enable_grad():
        optimiser.step(loss)
    growth = float(log_scale.detach().tanh().exp()) - 1
    bias = last.module.bias.detach().float()
    return last.deltas(growth * last.matrix, growth * bias + shift.detach().to(bias))


def _miss(logits: torch.Tensor, sample: Sample, outputs: Outputs) -> torch.Tensor:
    # A threshold was set on the original's scores, so those stay the aim even with labels.
    if sample.truth is None or outputs.point.is_given:
        averaged = torch.from_numpy(means_by(sample.pair, sample.raw, sample.pair.max() + 1)[sample.pair])
        target = averaged.softmax(1) if outputs.exclusive else averaged.sigmoid()
    elif outputs.exclusive:
        target = torch.from_numpy(np.eye(len(outputs.names))[sample.truth.astype(np.intp)])
    else:
        target = torch.from_numpy(sample.truth[:, None])
    measure = functional.cross_entropy if outputs.exclusive else functional.binary_cross_entropy_with_logits
    return measure(logits, target)
