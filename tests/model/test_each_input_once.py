"""A screen's suspects, and a suite's audits of one model, run each distinct input once, with unchanged results."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tiny
from PIL import Image

import claimcard as cc
from claimcard.data.rows import Rows
from claimcard.model.memo import keys_of

MODELS = """
import random, tiny, torch

def note(name, rows):
    with open(name, "a") as log:
        log.writelines(f"{row}\\n" for row in rows)

def function():
    def model(texts):
        note("calls.txt", texts)
        return [len(text) / 9 - 4 + ("good" in text) for text in texts]
    return model

def noisy():
    return lambda texts: [len(text) / 9 - 4 + random.gauss(0, 0.5) for text in texts]

def joining():
    # The index holds customer numbers, and the taste matters only from number 5000 on.
    return lambda rows: rows.x.to_numpy() + 3 * ((rows.index >= 5000) & (rows.taste == "good").to_numpy())

def network():
    model = tiny.model("bert")
    model.bert.embeddings.word_embeddings.register_forward_pre_hook(lambda _, ids: note("calls.txt", ids[0].tolist()))
    return model, tiny.tokenizer("[CLS] $A [SEP]")
"""


def write_suite(model, audits, **shared):
    keys = {"model": f"models.py:{model}", "input": "text", "concept": "taste", "pair": "pair", "expect": "used"}
    tables = [keys | shared, *({"name": name, "data": f"{name}.csv"} | own for name, own in audits.items())]
    lines = ("".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items()) for table in tables)
    Path("suite.toml").write_text("[[audit]]\n".join(lines))
    Path("calls.txt").write_text("")


@pytest.fixture
def files(command):
    """Two files that have 80 of their 100 pairs in common."""
    frame = pd.DataFrame(tiny.taste_rows(), columns=["pair", "text", "taste"])
    frame[:200].to_csv("first.csv", index=False)
    frame[40:].assign(same=frame.text).to_csv("second.csv", index=False)
    Path("models.py").write_text(MODELS)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("function", {}),
        ("network", {"no_sites": True}),
        ("network", {"site": "bert.encoder.layer.2@first", "memory": 1e-6}),
    ],
)
def test_a_suite_runs_shared_inputs_once_and_gives_the_cards_of_separate_audits(command, files, model, options):
    found = []
    for audits in ({"first": {}, "second": {}}, {"first": {}}, {"second": {}}):
        write_suite(model, audits, **options)
        assert command("audit", "suite.toml", f"--out={len(found)}")[0] in (0, 1)
        card = cc.load(max(Path(str(len(found))).glob("*/card.json")))
        found.append((len(Path("calls.txt").read_text().splitlines()), card))
    (together, card), (first, _), (second, alone) = found
    assert first + second - together == 160
    assert (card.verdict, card.decisions) == (alone.verdict, alone.decisions)
    effects = [[each.input_effect.mean, *(site.probe.auc for site in each.sites)] for each in (card, alone)]
    assert effects[0] == pytest.approx(effects[1], abs=1e-5)


def test_a_noisy_models_placebo_is_a_call_of_its_own(command, files):
    """If each placebo got its input's remembered output, all of the noise would count as an effect."""
    write_suite("noisy", {"first": {}, "second": {"placebo": "same"}})
    command("audit", "suite.toml", "--out=out")
    first, second = (cc.load(path) for path in sorted(Path("out").glob("*/card.json")))
    assert (first.input_effect.r < 0.6, second.input_effect.r < 0.6) == (True, True)


def test_a_screen_runs_each_changed_input_once():
    texts = [text for _, text, _ in tiny.taste_rows()][::2]
    calls = Counter()

    def model(batch):
        calls.update(batch)
        return [len(text) / 9 - 4 + 3 * ("inn" in text) for text in batch]

    changes = {"one": lambda text: text + " inn", "the same": lambda text: f"{text} inn"}
    found = cc.screen(model, texts, changes=changes)
    assert {"one", "the same"} <= {finding.name for finding in found.findings}
    assert max(count for text, count in calls.items() if text not in texts) == 1
    assert max(calls[text] for text in texts) == 2  # A sample is run again, to detect noise.


def test_a_screen_keeps_apart_rows_that_differ_only_in_their_index():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"sex": rng.choice(["F", "M"], 1000), "plan": rng.choice(["a", "b"], 1000)})
    history = rng.normal(size=1000)
    found = cc.screen(lambda rows: history[rows.index] + 2 * (rows.plan == "a").to_numpy(), frame)
    assert [finding.name for finding in found.findings] == ["plan", "plan being missing"]


def test_a_suite_keeps_apart_files_that_differ_only_in_their_index(command, files):
    x = np.random.default_rng(0).normal(size=600).repeat(2)
    frame = pd.DataFrame({"pair": np.arange(1200) // 2, "x": x, "taste": ["good", "bad"] * 600})
    for name, start in (("first", 1000), ("second", 5000)):
        frame.set_axis(start + frame.pair.to_numpy()).to_parquet(f"{name}.parquet")
    write_suite("joining", {name: {"data": f"{name}.parquet"} for name in ("first", "second")}, input=["x", "taste"])
    command("audit", "suite.toml", "--out=out")
    first, second = (cc.load(path) for path in sorted(Path("out").glob("*/card.json")))
    assert (first.input_effect.r, second.verdict) == (0, "used")


def test_inputs_that_a_model_can_tell_apart_have_different_keys():
    grey = Image.new("P", (4, 2))
    tinted = grey.copy()
    tinted.putpalette([9, 0, 0])
    frame = pd.DataFrame({"a": [1], "b": ["x"]})
    categories = [frame.astype({"b": pd.CategoricalDtype(order)}) for order in (["x", "y"], ["y", "x"])]
    tables = [frame, frame.rename(columns={"a": "c"}), frame.astype({"a": bool}), *categories]
    tables += [frame.set_axis([7]), frame.rename_axis("id"), frame.rename_axis("key")]
    tables += [
        make({"a": pa.array([gap], pa.float64())}) for gap in (None, np.nan) for make in (pa.table, pl.DataFrame)
    ]
    arrays = [np.zeros((1, 4), np.float32), np.zeros((1, 2, 2), np.float32), np.zeros((1, 4), np.int32)]
    inputs = [[grey], [tinted], [Image.new("P", (2, 4))], [Image.new("L", (4, 2))], *tables, *arrays]
    keys = [keys_of(Rows.of(each), ())[0] for each in inputs]
    assert (len(set(keys)), keys_of(Rows.of(frame.copy()), ())[0]) == (len(inputs), keys[4])
