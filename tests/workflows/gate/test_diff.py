"""Comparing the released model with a candidate."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from regressions import card_with_flips

import claimcard as cc


def test_a_doubled_flip_rate_is_worse_and_a_halved_one_is_not():
    before, after = card_with_flips(0.05, 1), card_with_flips(0.1, 2)
    found = cc.diff(before, after)
    change = found.changes[0]
    assert (
        found.worse
        and change.is_paired
        and (change.before, change.after) == (before.decisions.share, after.decisions.share)
    )
    # The approvals are the same in both, so this is McNemar's interval for two paired proportions.
    old, new = (card.to_frame("pairs").flipped for card in (before, after))
    error = np.sqrt((old != new).sum()) / before.decisions.at_stake
    assert (change.high - change.low) / 2 == pytest.approx(1.96 * error, rel=0.05)
    assert cc.diff(after, before).worse is False and cc.diff(before, before).worse is False


def test_the_paired_test_finds_a_change_that_the_independent_one_cannot():
    before, after = card_with_flips(0.2, 1), card_with_flips(0.22, 1)  # The same seed, so only flips are added.
    assert cc.diff(before, after).worse and not cc.diff(before.without_examples(), after.without_examples()).worse


def test_copies_of_a_few_cases_prove_nothing():
    before, after = (card_with_flips(rate, 1, count=60, copies=30) for rate in (0.1, 0.25))
    assert after.decisions.share > before.decisions.share and not cc.diff(before, after).worse


def test_a_rise_in_a_named_group_is_worse_though_the_overall_rate_falls():
    before, after = (card_with_flips(rates, 1, by=["region"]) for rates in ((0.2, 0.05), (0.08, 0.4)))
    found = cc.diff(before, after)
    assert after.decisions.share < before.decisions.share and found.worse and "'south'" in found.reasons[0]


def linear_card(weight, **options):
    rows = pd.DataFrame({"x": np.random.default_rng(0).normal(size=600), "sex": [0, 1] * 300})
    model = cc.Subject(lambda rows: rows.x + weight * rows.sex, output="value")
    return cc.audit(model, cc.make_pairs(rows, cc.ColumnSwap("sex")), **options)


def test_scores_without_a_threshold_and_intended_concepts():
    assert [cc.diff(linear_card(0.1), linear_card(weight)).worse for weight in (0.11, 0.6)] == [False, True]
    strong, weak = (linear_card(weight, role="intended") for weight in (0.6, 0.1))
    assert (cc.diff(strong, weak).worse, cc.diff(weak, strong).worse) == (True, False)


def test_results_that_cannot_be_compared():
    card = linear_card(0.1, threshold=0)
    rows = pd.DataFrame({"x": np.random.default_rng(0).normal(size=200), "sex": [0, 1] * 100})
    others = {
        "only one has pairs": cc.audit(lambda rows: rows.x, cc.Examples(rows, concept="sex")),
        "the second of 'age'": card.model_copy(update={"concept": "age"}),
        "without a threshold": linear_card(0.1),
        "the same for every input": cc.audit(lambda rows: rows.x > 9, cc.make_pairs(rows, cc.ColumnSwap("sex"))),
        "cannot be compared with a suite": {"sex": card},
        "int cannot be compared": 3,
    }
    for message, other in others.items():
        with pytest.raises(cc.InputError, match=message):
            cc.diff(card, other)


def screened(weight, skill=1):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"skill": rng.normal(size=1500), "sex": rng.choice(["F", "M"], 1500)})
    return cc.screen(
        lambda rows: 3 * (skill * rows.skill + weight * (rows.sex == "M")), rows, 1 * (rows.skill.to_numpy() > 0)
    )


def test_screens_are_compared_pair_by_pair_and_the_task_does_not_count():
    before, after = screened(0.3), screened(0.6)
    found = cc.diff(before, after)
    changes = {change.figure: change for change in found.changes}
    assert found.worse and changes["sex: flip rate"].is_worse and changes["sex: flip rate"].is_paired
    assert not cc.diff(before, before).worse and not cc.diff(screened(3), before).worse


def test_a_phrase_that_only_the_later_screen_finds_is_worse():
    rng = np.random.default_rng(0)
    words = [f"{a}{b}" for a in ("ka", "lo", "mi", "nu", "pe") for b in ("ra", "so", "tu", "vi")]
    texts = [" ".join([*rng.choice(words, 5), *["zebra"] * (rng.random() < 0.2), str(row)]) for row in range(800)]

    def model(weight):
        return lambda batch: [4 * (int(text.count("7") > 0) - 0.6) + weight * ("zebra" in text) for text in batch]

    before, after = (cc.screen(cc.Subject(model(weight), output="binary_logit"), texts, budget=12) for weight in (0, 5))
    assert any("zebra" in reason for reason in cc.diff(before, after).reasons)


def test_the_command_gates_suites_and_writes_a_summary(command):
    for name, weight in (("old", 0.1), ("new", 0.5)):
        Path(f"{name}.py").write_text(f"build = lambda: lambda rows: 3 * (rows.x + {weight} * rows.sex)")
    pd.DataFrame({"x": np.random.default_rng(0).normal(size=500), "sex": [0, 1] * 250}).to_csv("rows.csv", index=False)
    command("pairs", "rows.csv", "--column", "sex", "--out", "pairs.csv")
    suite = 'data="pairs.csv"\nconcept="sex"\npair="pair"\nexpect="used"\n[[audit]]\nname="@all"\n'
    Path("one.toml").write_text(suite)
    Path("two.toml").write_text(suite + '[[audit]]\nname="strict"\nthreshold=0.8')
    for model, file, out in (("old", "two", "a"), ("new", "two", "b"), ("new", "one", "c")):
        command("audit", f"{model}.py:build", f"{file}.toml", "--out", out)
    gate = ["--fail-if", "worse", "--markdown", "summary.md", "--junit", "junit.xml"]
    assert command("diff", "a", "b", *gate)[0] == 1 and "<failure" in Path("junit.xml").read_text()
    assert (
        Path("summary.md")
        .read_text()
        .startswith("## claimcard: the later model is worse\n\n- all, input: flip rate went")
    )
    assert [command("diff", *folders)[0] for folders in (["a", "b"], ["b", "a", *gate])] == [0, 0]
    status, _, errors = command("diff", "a", "c", *gate)
    assert status == 2 and "no audit 'strict'" in errors and "no result" in Path("summary.md").read_text()
    assert command("diff", "a", "b", "--fail-if", "used")[0] == 2
