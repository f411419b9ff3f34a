"""Every value's rate, the curve of a quantity, proxies, and the card's tables."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy import stats
from scipy.special import expit
from tables import census, pipeline, with_a_proxy

import claimcard as cc
from claimcard.evidence.bounds import difference, estimate_rate


def test_rates_and_errors_equal_a_plain_computation():
    frame = census(1500)
    fitted = pipeline(frame)
    table = cc.audit(fitted, cc.Examples(frame, ["sex", "town"], "paid")).to_frame("values").set_index("value")
    plain = frame.assign(gets=fitted.predict(frame) == "low", should=frame.paid == "low")
    assert len(table) == 6 and table.gap.is_monotonic_decreasing
    for (sex, town), rows in plain.groupby(["sex", "town"], observed=True):
        found = table.loc[f"{sex} & {town}"]
        exact = stats.binomtest(int(rows.gets.sum()), len(rows)).proportion_ci(1 - 0.05 / 6)
        assert (found.rate, found.low, found.high) == pytest.approx((rows.gets.mean(), *exact))
        assert found.gap == pytest.approx(rows.gets.mean() - plain.drop(rows.index).gets.mean())
        assert found.accuracy == pytest.approx((rows.gets == rows.should).mean())
        assert found.false_positive == pytest.approx(rows.gets[~rows.should].mean())
        assert found.false_negative == pytest.approx(1 - rows.gets[rows.should].mean())


def test_equal_values_are_seldom_told_apart_even_in_groups():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(240), 5)
    value = group % 12
    alarms = 0
    for _ in range(100):
        gets = rng.random(1200) < rng.beta(1, 2, 240)[group]
        sides = [(value == each, value != each) for each in range(12)]
        gaps = [difference(*(estimate_rate(gets[rows], group[rows], 12) for rows in both)) for both in sides]
        alarms += any(gap.low > 0 or gap.high < 0 for gap in gaps)
    assert alarms <= 8


@pytest.mark.parametrize("paired", [True, False])
def test_a_reversal_with_age_is_shown(paired):
    frame = census(3000)[["age", "skill"]]

    def model(rows):
        return expit(rows.skill - ((rows.age - 60) / 15) ** 2)

    pairs = cc.make_pairs(frame, cc.ColumnSwap("age"))
    examples = pairs if paired else cc.Examples(frame, "age", numeric=True, input=["age", "skill"])
    card = cc.audit(cc.Subject(model, output="probabilities"), examples)
    assert card.values.shape == "rises then falls"
    assert card.values.turn == pytest.approx(60, abs=6)


def test_labels_that_could_go_either_way_round_give_no_error_rates():
    frame = census()
    card = cc.audit(lambda rows: rows.skill.to_numpy(), cc.Examples(frame, "sex", "paid"))
    assert card.values.errors is None
    assert "its class index" in card.values.notes[-1]


@pytest.mark.parametrize("seed", range(3))
def test_a_planted_proxy_ranks_first_and_a_column_that_is_not_read_is_none(seed):
    model, frame, concept = with_a_proxy(seed)
    card = cc.audit(cc.Subject(model, output="probabilities"), cc.Examples(frame, concept))
    assert [proxy.column for proxy in card.proxies if proxy.is_proxy] == ["c3"] == [card.proxies[0].column]
    assert card.proxies[0].low < 1 < card.proxies[0].high
    unread = card.to_frame("proxies").set_index("column").loc["c7"]
    assert unread.share == pytest.approx(0, abs=1e-6)
    assert unread.auc == pytest.approx(stats.norm.cdf(1.5 / np.sqrt(2)), abs=0.04)
    assert "not what is fair" in " ".join(str(card).split())


def test_without_a_proxy_none_is_named():
    model, frame, concept = with_a_proxy(0, carried=0)
    card = cc.audit(cc.Subject(model, output="probabilities"), cc.Examples(frame, concept))
    assert len(card.proxies) == 10 and not any(proxy.is_proxy for proxy in card.proxies)


def test_rows_given_to_the_model_grow_with_the_values_and_not_their_square():
    def rows_run(values):
        rng = np.random.default_rng(0)
        concept = np.arange(2000) % values
        inputs = np.c_[rng.normal(size=(2000, 40)), concept / values]
        model = torch.nn.Sequential(torch.nn.Linear(41, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        counts = []
        model[2].register_forward_hook(lambda _, given, __: counts.append(len(given[0])))
        card = cc.audit(model, cc.Examples(inputs, concept), ["0"])
        assert len(card.contrasts) == values * (values - 1) // 2
        return sum(counts)

    assert rows_run(20) <= 10 * rows_run(2)


def test_every_table_survives_saving_and_text_stays_text(tmp_path):
    examples = tiny.paired(200, values=(-1, 1))
    named = cc.Examples(
        examples.inputs, ["=low()", "high"] * 200, pair=np.arange(400) // 2, by={"half": np.arange(400) // 200}
    )
    card = cc.audit(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)), named)
    card.save(tmp_path, csv=True)
    loaded = cc.load(tmp_path)
    for table in ("values", "pairs", "groups", "sites", "tests"):
        assert len(card.to_frame(table))
        pd.testing.assert_frame_equal(card.to_frame(table), loaded.to_frame(table))
    assert card.to_frame("pairs").flipped.sum() == card.decisions.flips
    assert "'=low()" in pd.read_csv(tmp_path / "card.values.csv").value.tolist()
    with pytest.raises(cc.InputError, match="'values', 'selection', 'pairs'"):
        card.to_frame("rates")
    with pytest.raises(cc.InputError, match="no examples"):
        card.without_examples().to_frame("pairs")


def test_a_function_gets_texts_as_they_were_given():
    seen = []

    def model(texts):
        seen.append(texts)
        return [len(text) - 30.5 + 3 * text.count("she") for text in texts]

    texts = [f"he said {'la ' * (index % 15)}{index}" for index in range(150)]
    card = cc.audit(model, cc.make_pairs(texts, cc.WordSwap({"he": "she"})))
    assert card.verdict == "used" and not card.sites
    assert all(isinstance(batch, list) and isinstance(batch[0], str) for batch in seen)
