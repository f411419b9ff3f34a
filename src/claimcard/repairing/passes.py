"""A plain pass over some rows, through which gradients may flow."""

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.models.inputs.encoding import Encoded


def outputs_with_gradients(encoded: Encoded, rows: Indices) -> Tensor:
    """`[rows, outputs]`. Rows of one length share a batch."""
    interface = encoded.interface
    batches = list(encoded.batches(rows, len(rows) * encoded.longest))
    outputs = []
    for batch in batches:
        answers = [call.scores(call.forward(interface.module), interface.score) for call in batch.calls]
        outputs.append(torch.cat(answers, dim=1))
    order = np.concatenate([batch.items for batch in batches]).argsort()
    return torch.cat(outputs)[order]
