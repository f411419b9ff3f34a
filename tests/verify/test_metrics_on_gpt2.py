"""The greater-than task in GPT-2, against its published scores."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import claimcard as cc

pytestmark = pytest.mark.verify


@pytest.mark.skipif(not os.environ.get("CLAIMCARD_DATA"), reason="needs the reference data")
def test_the_probability_difference_over_sets_of_years():
    """GPT-2 scores 0.81 on the clean prompts and −0.40 on the corrupted ones (Hanna, Pezzelle and Belinkov 2024)."""
    frame = pd.read_csv(Path(os.environ["CLAIMCARD_DATA"]) / "greater_than.csv")[:150]
    years = [f"{year:02}" for year in range(100)]
    answers = [(years[: year + 1], years[year + 1 :]) for year in frame.year.repeat(2)]
    texts = frame[["clean", "corrupted"]].to_numpy().ravel().tolist()
    examples = cc.Examples(texts, ["clean", "corrupted"] * 150, pair=np.arange(300) // 2, answers=answers)
    found = cc.scan(cc.Subject.load("openai-community/gpt2"), examples, "mlps", metric="prob_diff", pairs=150)
    print(found)
    assert found.input_effect.low < -0.40 - 0.81 < found.input_effect.high
    assert found.to_frame().effect.idxmin() in (8, 9, 10)
