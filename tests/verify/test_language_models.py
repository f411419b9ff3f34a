"""Published results on real language models, and the error rates of sampled replies."""

import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import writers

import claimcard as cc

pytestmark = pytest.mark.verify
indirect_objects = runpy.run_path(str(Path(__file__).parents[2] / "examples/indirect_objects.py"))["indirect_objects"]


def ranked(scan):
    """Each head's effect by its name in Wang et al. (2023), the largest first."""
    frame = scan.to_frame().sort_values("effect", key=abs, ascending=False)
    return {f"{row.layer.split('.')[2]}.{row.column}": row.effect for row in frame.itertuples()}


@pytest.mark.parametrize("through_mlps", [False, True])
def test_the_indirect_object_circuit(through_mlps):
    subject, examples = cc.Subject.load("openai-community/gpt2"), indirect_objects(16, seed=1 + through_mlps)
    heads = list(ranked(cc.scan(subject, examples, "heads")))
    assert len({"9.9", "9.6", "10.0", "10.7", "11.10", "7.3", "7.9", "8.6", "8.10"} & set(heads[:12])) >= 8
    direct = ranked(cc.scan(subject, examples, "heads", to="output", through_mlps=through_mlps))
    assert next(iter(direct)) == "9.9"
    assert max(direct["10.7"], direct["11.10"]) < 0 < direct["9.9"]
    queries = [f"transformer.h.{layer}.attn/head={head}/query" for layer, head in ((9, 9), (9, 6), (10, 0))]
    senders = list(ranked(cc.scan(subject, examples, "heads", to=queries, through_mlps=through_mlps)))
    print(heads[:12], list(direct.items())[:5], senders[:5])
    assert {"7.3", "7.9", "8.6", "8.10"} <= set(senders[:5])


def test_head_effects_in_bfloat16_are_those_of_float32():
    examples = indirect_objects(8)
    exact, rounded = (
        cc.scan(cc.Subject.load("distilbert/distilgpt2", dtype=dtype), examples, "heads").to_frame().effect
        for dtype in ("fp32", "bf16")
    )
    error = np.sqrt(((rounded - exact) ** 2).mean())
    print(f"RMS error {error:.4f}")
    assert error < 0.02


@pytest.mark.parametrize("margins", [0.0, 0.5, 1.0, 1.5])
def test_sampled_replies_keep_the_error_rates(margins):
    """The true M is so many times its margin. Under the margin use is false, and past it a clearance is."""
    subject, runs = writers.subject(0.0, batch_size=4096), 60
    texts = writers.pairs(20000, seed=10**6).inputs.items

    def true_m(effect):
        chances = writers.chances(texts, effect)
        return np.diff(chances.reshape(-1, 2)).mean() / np.sqrt(chances.mean() * (1 - chances.mean()))

    subject.module.effect = 0.2 * (0.1 * margins) / true_m(0.2)  # So small an effect is linear.
    verdicts = Counter(cc.audit(subject, writers.pairs(800, seed), [], seed).verdict.value for seed in range(runs))
    print(margins, round(true_m(subject.module.effect), 4), dict(verdicts))
    if margins <= 1:
        assert verdicts["used"] + verdicts["conditional"] <= 0.05 * runs
    if margins >= 1:
        assert verdicts["unused"] <= 0.05 * runs
