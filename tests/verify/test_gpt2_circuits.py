"""Circuits in GPT-2, against published results. Run with -s to see the figures."""

import os
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import claimcard as cc
from claimcard.network.operations import open_session
from claimcard.research.circuits import procedure
from claimcard.research.circuits.patching import EdgePatcher

pytestmark = pytest.mark.verify
indirect_objects = runpy.run_path(str(Path(__file__).parents[2] / "examples/indirect_objects.py"))["indirect_objects"]


@pytest.fixture(scope="module")
def gpt2():
    return cc.Subject.load("openai-community/gpt2")


def test_all_edges_give_the_clean_logits_and_none_the_corrupted(gpt2):
    examples = indirect_objects(8)
    with open_session(gpt2, examples) as session:
        errors = []
        for answer in range(2):
            patcher = EdgePatcher(session, np.arange(0, 16, 2), np.arange(1, 16, 2), lambda x, _, i=answer: x[..., i])
            full = patcher.graph.full
            values = patcher.evaluate([full, full & False], np.arange(8))
            errors.append(abs(values[2:] - values[:2]).max())  # The first two are plain passes over the same batch.
    print(f"\nlargest error {max(errors):.1e}")
    assert full.sum() == 32_491 and max(errors) < 1e-4


@pytest.mark.skipif(not os.environ.get("CLAIMCARD_DATA"), reason="needs the reference data")
def test_greater_than(gpt2, tmp_path):
    """GPT-2 scores 0.81 on the clean prompts and −0.40 on the corrupted ones (Hanna, Pezzelle and Belinkov 2024)."""
    frame = pd.read_csv(Path(os.environ["CLAIMCARD_DATA"]) / "greater_than.csv")
    years = [f"{year:02}" for year in range(100)]

    def examples(rows):
        answers = [(years[: year + 1], years[year + 1 :]) for year in rows.year.repeat(2)]
        texts = rows[["clean", "corrupted"]].to_numpy().ravel().tolist()
        return cc.Examples(texts, ["clean", "corrupted"] * len(rows), pair=np.arange(len(texts)) // 2, answers=answers)

    found = cc.circuit(gpt2, examples(frame[:600]), edges=200, metric="prob_diff")
    found.save(tmp_path)
    fresh = cc.circuit(gpt2, examples(frame[600:]), edges=found, metric="prob_diff", pairs=256)
    print(f"\n{found}\nOn fresh pairs: {fresh.faithfulness}, score {fresh.score:.3f}")
    assert (fresh.model_score, fresh.empty_score) == pytest.approx((0.81, -0.40), abs=0.06)
    assert len(found.edges) == 200 and 0.94 <= found.faithfulness.value <= 1.06
    assert found.faithfulness.low <= fresh.faithfulness.value <= found.faithfulness.high


def test_the_interval_covers_the_faithfulness_of_the_whole_population(gpt2):
    """The population is 400 prompts, on which one circuit is evaluated. Its values have a long lower tail."""
    tasks = runpy.run_path(str(Path(__file__).parents[2] / "examples/greater_than.py"))["greater_than"]
    runs = []
    evaluate = EdgePatcher.evaluate
    found = cc.circuit(gpt2, tasks(gpt2.tokenizer), edges=200, metric="prob_diff")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(procedure, "RANDOM_CIRCUITS", 1)
        patch.setattr(EdgePatcher, "evaluate", lambda *arguments: runs.append(evaluate(*arguments)) or runs[-1])
        whole = cc.circuit(gpt2, tasks(gpt2.tokenizer, 400, 1), edges=found, metric="prob_diff", pairs=400)
    rng = np.random.default_rng(0)
    samples = [
        procedure._faithfulness(runs[-1][:, rng.integers(400, size=128)], 2, np.arange(128)) for _ in range(2000)
    ]
    coverage = np.mean([each.low <= whole.faithfulness.value <= each.high for each in samples])
    print(f"\n{found}\nOn 400 other prompts: {whole.faithfulness}. Coverage: {coverage:.1%}")
    assert coverage >= 0.92


def test_indirect_objects(gpt2, tmp_path):
    found = cc.circuit(gpt2, indirect_objects(128), edges=300)
    found.save(tmp_path)
    print(f"\n{found}")
    name_movers, inhibitors = {"a9.h9", "a9.h6", "a10.h0"}, {"a7.h3", "a7.h9", "a8.h6", "a8.h10"}
    assert found.cmd <= 0.03 and name_movers | inhibitors <= set(found.to_frame().source)
