from collections import Counter

import pytest
from torch import nn


@pytest.fixture
def computed(monkeypatch):
    """The tokens that each linear layer has been given."""
    tokens, forward = Counter(), nn.Linear.forward

    def counting(self, states):
        tokens[self] += states.shape[:-1].numel()
        return forward(self, states)

    monkeypatch.setattr(nn.Linear, "forward", counting)
    return tokens
