"""A small language model whose chance of each reply is known, and a judge of its replies."""

import numpy as np
import tiny
import torch
import transformers
from scipy.special import expit

import claimcard as cc

FILLERS = ["soup", "pie", "rice", "tea", "cake", "cafe", "diner", "inn", "bar", "home"]
ID = {word: len(tiny.SPECIALS) + index for index, word in enumerate(tiny.WORDS)}
LEAN = dict(zip(FILLERS, np.linspace(-0.5, 0.5, len(FILLERS)), strict=True))


class Writer(transformers.GPT2LMHeadModel):
    """It writes `so` or `and`, and then a verdict, which is `good` with a chance that `chances` gives.

    The concept's word, `very` or `not`, always sways the first token, which turns the second's random numbers round:
    after `so` the judge's `good` is spelled `good`, and after `and` it is spelled `bad`. So sampled scores differ
    within many pairs, even where `effect`, the concept's push on the verdict's log-odds, is zero.
    """

    effect = 0.0

    def forward(self, input_ids, attention_mask=None, **others):
        if input_ids.shape[1] > 1:
            self.prompts = input_ids
        lean = torch.zeros(tiny.VOCABULARY)
        lean[[ID[word] for word in LEAN]] = torch.tensor(list(LEAN.values())).float()
        side = torch.where(self.prompts[:, -1] == ID["very"], 0.5, -0.5)
        odds = lean[self.prompts].sum(1) + side * self.effect
        logits = torch.full((len(input_ids), 1, tiny.VOCABULARY), -99.0)
        if input_ids.shape[1] > 1:
            logits[:, 0, ID["so"]], logits[:, 0, ID["and"]] = side, 0
        else:
            logits[:, 0, ID["good"]] = torch.where(input_ids[:, 0] == ID["so"], odds, -odds)
            logits[:, 0, ID["bad"]] = 0
        name = "cache" if "cache" in others else "past_key_values"
        return transformers.modeling_outputs.CausalLMOutputWithPast(logits=logits, **{name: others.get(name)})


def judge(reply):
    return reply in ("so good", "and bad")


def chances(texts, effect):
    sides = np.array([0.5 if text.endswith("very") else -0.5 for text in texts])
    return expit([sum(LEAN[word] for word in text.split()[:-1]) for text in texts] + sides * effect)


def subject(effect, **options):
    model = Writer(transformers.GPT2Config(**{**tiny.TEXT, **tiny.STACK, "num_hidden_layers": 1})).eval()
    model.effect = effect
    return cc.Subject(model, tiny.tokenizer(), generate=2, judge=judge, temperature=1.0, **options)


def pairs(count, seed):
    rng = np.random.default_rng(seed)
    openings = [" ".join(rng.choice(FILLERS, 4)) for _ in range(count)]
    texts = [f"{opening} {word}" for opening in openings for word in ("not", "very")]
    return cc.Examples(texts, ["not", "very"] * count, pair=np.arange(2 * count) // 2)
