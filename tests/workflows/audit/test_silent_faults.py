"""Results that would be wrong in silence: a test that could not run, and an asymmetry that the patch itself makes."""

import numpy as np
import pytest
import tiny
import torch
from torch import nn

import claimcard as cc


class FailsBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, state, error):
        context.error = error
        return state.clone()

    @staticmethod
    def backward(context, gradient):
        raise context.error


def failing(error):
    return tiny.formula(lambda h: FailsBackward.apply(h, error)[:, :2].sum(1))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError()], ids=["GPU", "CPU"])
def test_running_out_of_memory_is_no_finding(error):
    with pytest.raises(cc.InputError, match="ran out of memory"):
        cc.profile(failing(error), tiny.paired(), "state", tests=["illusion"])
    with pytest.raises(cc.InputError, match="ran out of memory"):
        cc.audit(failing(error), tiny.paired(), ["state"], candidate="das")


def test_the_illusion_test_has_not_passed_without_gradients():
    found = cc.profile(failing(RuntimeError("not implemented")), tiny.paired(), "state", tests=["illusion"])
    assert found["illusion"].status == "not run"
    differentiable = tiny.formula(lambda h: h[:, :2].sum(1))
    assert cc.profile(differentiable, tiny.paired(), "state", tests=["illusion"])["illusion"].status == "passed"


class BagOfWords(nn.Module):
    """One path from each token to the output. A second one carries only the text's first word."""

    def __init__(self):
        super().__init__()
        self.words, self.opening = nn.Embedding(tiny.VOCABULARY, 4), nn.Embedding(tiny.VOCABULARY, 1)
        with torch.no_grad():
            self.words.weight[tiny.tokenizer().convert_tokens_to_ids("good")] = 3

    def forward(self, ids):
        return self.words(ids).amax(1).sum(1) + self.opening(ids[:, 0])[:, 0]


@pytest.mark.parametrize("site", ["words", "words@all", "words@diff"])
def test_inserted_words_show_no_redundancy(site):
    openings = np.random.default_rng(0).choice([word for word in tiny.WORDS if word != "good"], (60, 2))
    texts = [f"{first} {second}{inserted} was so" for first, second in openings for inserted in ("", " a good cake")]
    examples = cc.Examples(texts, ["plain", "with words"] * 60, pair=np.arange(120) // 2)
    card = cc.audit(cc.Subject(BagOfWords(), tiny.tokenizer(), output="value"), examples, [site])
    assert (card.verdict, card.sites[0].verdict) == ("used", "used")
