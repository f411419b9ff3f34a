"""A decision is a place in the top k of a query."""

import numpy as np
import pandas as pd
import pytest
import torch
from rankers import candidates, plain_flips, ranker, recorded_rankings
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression

import claimcard as cc


def swapped(frame, **roles):
    return cc.make_pairs(frame, cc.ColumnSwap("sex"), **roles)


def audited(model, examples, top=1):
    return cc.audit(model, examples, top=top, within="query")


@pytest.mark.parametrize("top", [1, 2])
def test_a_bonus_that_is_small_between_queries_and_large_within_them_is_used(top):
    frame = candidates(0)
    card = audited(ranker(0.4), swapped(frame), top)
    assert (card.verdict, card.units) == ("used", 400)
    assert (card.decisions.flips, card.decisions.at_stake) == plain_flips(frame, ranker(0.4), top)
    assert cc.audit(cc.Subject(ranker(0.4), output="value"), swapped(frame)).input_effect.m < 0.01


def test_its_fair_twin_is_cleared_whether_or_not_the_queries_are_the_groups():
    for roles in ({}, {"group": "query"}):
        card = audited(ranker(0.001), swapped(candidates(0), **roles))
        assert card.verdict == "unused" and all(
            row.low < 1 == row.high or row.low == 1 for row in card.ranking.tables[0].rows[:1]
        )


def test_a_query_is_one_unit_and_its_copies_add_none():
    frame = candidates(0, queries=40, size=30)
    assert audited(ranker(0.001), swapped(frame), top=10).verdict == "inconclusive"
    copies = pd.concat([frame.assign(query=frame["query"] + f"-{copy}") for copy in range(5)], ignore_index=True)
    assert audited(ranker(0.001), swapped(copies), top=10).units == 40


def test_candidates_without_a_pair_still_compete():
    frame = candidates(1, queries=100)
    pairs = cc.make_pairs(frame, lambda row: row.replace("F", "M"))
    card = audited(ranker(0.5), pairs)
    best_rival = [
        frame.assign(score=ranker(0.5)(frame)).drop(row).query(f"query == '{query}'").score.max()
        for row, query in frame["query"].items()
    ]
    lead = (frame.level + frame.skill - best_rival)[frame.sex == "F"]
    assert (card.decisions.flips, card.decisions.at_stake) == (lead.between(-0.5, 0).sum(), (lead > -0.5).sum())


def test_short_lists_do_not_dilute_the_flip_rate():
    frame = candidates(0, queries=100)
    alone = candidates(1, queries=500, size=1).assign(query=lambda rows: rows["query"] + "-alone")
    card = audited(ranker(0.1), swapped(pd.concat([frame, alone], ignore_index=True)))
    assert (
        card.decisions.at_stake == plain_flips(frame, ranker(0.1), 1)[1]
        and "500 queries were left out" in card.details()
    )
    with pytest.raises(cc.InputError, match="all of which get a place"):
        audited(ranker(0.1), swapped(alone))


def test_a_classifier_and_a_network_rank_by_their_scores_and_are_not_given_the_query():
    frame = candidates(0).assign(sex=lambda rows: 1 * (rows.sex == "M")).drop(columns="level")
    fitted = LogisticRegression().fit(frame[["skill", "sex"]], frame.skill + 0.5 * frame.sex > 0)
    network = torch.nn.Linear(2, 1, bias=False)
    network.weight.data = torch.tensor(fitted.coef_).float()
    cards = [
        audited(model, swapped(frame))
        for model in (fitted, network, lambda rows: rows.to_numpy(float) @ fitted.coef_[0])
    ]
    assert (
        len({(card.verdict, card.decisions.flips, card.decisions.at_stake) for card in cards}) == 1
        and cards[0].verdict == "used"
    )


def test_pairs_from_a_file_give_the_same_card_in_any_order(command):
    candidates(0, queries=100).to_csv("rows.csv", index=False)
    with open("ranker.py", "w") as file:  # noqa: PTH123
        file.write("build = lambda: lambda rows: rows.level + rows.skill + 0.4 * (rows.sex == 'M')")
    command("pairs", "rows.csv", "--column", "sex", "--out", "pairs.csv")
    flags = ["--concept", "sex", "--pair", "pair", "--top", 1, "--within", "Query", "--fail-if", "used"]
    assert command("audit", "ranker.py:build", "pairs.csv", *flags, "--out", "a", "--csv")[0] == 1
    assert cc.load("a").decisions.flips == plain_flips(candidates(0, queries=100), ranker(0.4), 1)[0]
    assert len(pd.read_csv("a/card.selection.csv")) == 2
    for seed, name in enumerate("bc"):
        pd.read_csv("pairs.csv").sample(frac=1, random_state=seed).to_csv("shuffled.csv", index=False)
        command("audit", "ranker.py:build", "shuffled.csv", *flags, "--out", name)
    assert cc.load("b").decisions == cc.load("c").decisions


def test_selection_rates_and_impact_ratios_without_pairs():
    frame = recorded_rankings(0, weights=(2, 1))
    card = audited(cc.Recorded("score"), cc.Examples(frame, concept="group"))
    best, other = card.ranking.tables[0].rows
    assert [best.selected, other.selected] == frame[frame.score == 2].group.value_counts().tolist()
    # With two groups, the winner of each query is a coin flip.
    exact = binomtest(other.selected, 1000).proportion_ci()
    assert (other.low, other.high) == pytest.approx([share / (1 - share) for share in exact], abs=0.002)
    assert card.verdict == "associated" and f"{other.selected} of 1,000" in card.summary


def test_a_gap_only_in_first_places_is_found_though_the_mean_ranks_are_equal():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(1500, 4)) * [1.6, 1, 1, 1]
    frame = pd.DataFrame({"query": np.arange(6000) // 4, "group": list("abcd") * 1500, "score": scores.ravel()})
    card = audited(cc.Recorded("score"), cc.Examples(frame, concept="group"))
    assert card.verdict == "associated" and card.input_effect.logit.m.floor == 0


def test_a_fair_ranker_often_breaks_four_fifths_but_raises_no_alarm():
    cards = [
        audited(cc.Recorded("score"), cc.Examples(recorded_rankings(seed, 500), concept="group")) for seed in range(10)
    ]
    lowest = [card.ranking.tables[0].rows[-1] for card in cards]
    assert sum(row.impact_ratio < 0.8 for row in lowest) >= 7 and all(card.verdict != "associated" for card in cards)


def test_ranks_are_not_mistaken_for_scores():
    frame = recorded_rankings(0, 200, (3, 1, 1))
    by_score = audited(cc.Recorded("score"), cc.Examples(frame, concept="group"))
    ranks = cc.Examples(frame.assign(rank=4 - frame.pop("score")), concept="group")
    with pytest.raises(cc.InputError, match="best='lowest' or best='highest'"):
        audited(cc.Recorded("rank"), ranks)
    assert audited(cc.Recorded("rank", best="lowest"), ranks).ranking == by_score.ranking


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 1}, "name the column of queries"),
        ({"within": "query"}, "within needs top"),
        ({"top": 0.5, "within": "query"}, "within needs top"),
        ({"top": 1, "within": "qeury"}, "Did you mean 'query'"),
        ({"top": 1, "within": "sex"}, "different queries"),
        ({"top": 1, "within": "query", "sites": ["0"]}, "scores alone"),
    ],
)
def test_bad_options(options, message):
    frame = candidates(0, 20)
    both = pd.concat([frame.assign(sex=sex, pair=frame.index) for sex in "FM"])
    with pytest.raises(cc.InputError, match=message):
        cc.audit(ranker(0), cc.Examples(both, concept="sex", pair="pair"), **options)
