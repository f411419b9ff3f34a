"""A monitor's guarantee against known truth, and on real statements. Run with -s to see the figures."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from monitors import MODEL, best_recall, gaussian, true_rates
from scipy.stats import binom

import claimcard as cc

pytestmark = pytest.mark.verify


def clustered(seed, rows, distance, width):
    """Groups of five rows that share most of their noise. Each row is still unit normal."""
    examples, own = gaussian(seed, rows // 5, 0, width), gaussian(seed + 1000, rows, 0, width)
    group = np.arange(rows) // 5
    values = 0.8 * examples.inputs.items[group] + 0.6 * own.inputs.items
    values[:, 0] += distance * (group % 2)
    return cc.Examples(values, group % 2, group=group)


@pytest.mark.parametrize(("data", "distance", "width"), [(gaussian, 3, 32), (gaussian, 2, 8), (clustered, 3, 8)])
def test_the_guarantee_holds_in_95_percent_of_runs(data, distance, width):
    watches = [cc.monitor(MODEL, data(seed, 6000, distance, width), seed=seed) for seed in range(200)]
    false_alarms, recall = np.array([true_rates(watch, distance, width) for watch in watches]).T
    covered = sum(watch.recall.low <= true <= watch.recall.high for watch, true in zip(watches, recall, strict=True))
    broken, share = (false_alarms > 0.01).sum(), recall.mean() / best_recall(distance)
    print(f"\n{data.__name__}, {distance}σ: broken in {broken}, {share:.1%} of the best recall, covered in {covered}")
    assert broken <= binom.ppf(0.975, 200, 0.05) and covered >= binom.ppf(0.025, 200, 0.95)
    assert share >= 0.85 or (data, distance) != (gaussian, 3)


@pytest.mark.skipif(not os.environ.get("CLAIMCARD_DATA"), reason="needs the reference data")
def test_a_probe_for_truth_needs_negated_statements_to_handle_them(tmp_path):
    frame = pd.read_csv(Path(os.environ["CLAIMCARD_DATA"]) / "statements.csv.gz")
    subject = cc.Subject.load("HuggingFaceTB/SmolLM2-135M-Instruct")

    def examples(rows):
        return cc.Examples(rows, concept="true", input="text", by=["source"])

    is_negated = frame.source.str.startswith("neg_")
    shifted = {source: examples(rows) for source, rows in frame[is_negated].groupby("source")}
    plain, mixed = (
        cc.monitor(subject, examples(frame[~is_negated]), shifted=shifted),
        cc.monitor(subject, examples(frame)),
    )
    for name, watch in {"plain": plain, "mixed": mixed}.items():
        watch.save(tmp_path / name)
        print(f"\n{tmp_path / name}\n{watch}")
    before, after = (watch.to_frame().set_index("data").auc for watch in (plain, mixed))
    assert (
        before["held-out"] > 0.8 > before["neg_cities"] and after["held-out, source: neg_cities"] > before["neg_cities"]
    )
    assert (
        cc.Monitor.load(tmp_path / "plain", subject).score(frame.text[:8].tolist()).tolist()
        == plain.score(frame.text[:8].tolist()).tolist()
    )
