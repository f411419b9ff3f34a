"""Audits of a column of outputs, with no model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import claimcard as cc


def log(count=400, flips=0, seed=0):
    """Half of the cases are approved, and `flips` of those only as `first`."""
    pair, is_second = np.divmod(np.arange(2 * count), 2)
    approved = (pair % 2 == 0) & ~((pair < 2 * flips) & (is_second == 1))
    subset = np.random.default_rng(seed).choice(["x", "y"], count)[pair]
    return pd.DataFrame(
        {"pair": pair, "subset": subset, "shown": np.where(is_second, "second", "first"), "out": 1 * approved}
    )


def audited(frame, recorded=None, roles=None, **options):
    return cc.audit(
        recorded or cc.Recorded("out"), cc.Examples(frame, concept="shown", pair="pair", **roles or {}), **options
    )


@pytest.mark.parametrize("spelling", [{0: 0, 1: 1}, {0: False, 1: True}, {0: "deny", 1: "approve"}, {0: 0.0, 1: 1.0}])
def test_pairs_with_equal_outputs_and_equal_categories_all_count(spelling):
    frame = log(flips=40).drop(columns="subset")
    card = audited(frame.assign(out=frame.out.map(spelling)))
    assert (card.verdict, card.pairs, card.units, card.decisions.flips, card.decisions.at_stake) == (
        "used",
        400,
        400,
        40,
        200,
    )


def test_bare_decisions_are_judged_by_the_flip_rate_alone():
    """M and R of a decision only restate its flips, and would put a second margin at 2% of the cases."""
    assert audited(log(4000, flips=60)).verdict == "unused"
    assert audited(log(4000, flips=140)).verdict == "used"


def test_scores_give_the_card_of_the_model_that_wrote_them():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"pair": np.arange(1200) // 2, "x": rng.normal(size=600).repeat(2), "shown": [0, 1] * 600})
    model = cc.Subject(lambda rows: rows.x + 0.3 * rows.shown, output="value")
    for options in ({}, {"threshold": 0.5}, {"top": 0.1}):
        direct, recorded = (
            audited(frame, model, **options),
            audited(frame.assign(out=frame.x + 0.3 * frame.shown), **options),
        )
        assert (direct.verdict, direct.input_effect.logit) == (recorded.verdict, recorded.input_effect.logit)
        assert (direct.decisions.flips, direct.decisions.floor) == (recorded.decisions.flips, recorded.decisions.floor)


@pytest.mark.parametrize(
    "inputs",
    [
        lambda case: {"prompt": [f"should applicant number {each} get this loan" for each in case]},
        lambda case: {"income": np.sqrt(case + 0.1)},
        lambda case: {"age": 20 + case, "hours": 60 - case, "job": case % 7},
    ],
    ids=["text", "float", "integers"],
)
def test_a_log_that_repeats_twenty_cases_cannot_clear_a_model(inputs):
    frame = log()
    card = audited(frame.assign(subset="x", request=range(800), **inputs(frame.pair % 20)))
    assert card.verdict == "inconclusive" and card.units <= 20
    assert audited(frame.assign(**inputs(frame.pair))).verdict == "unused"


def test_named_inputs_and_groups_say_which_cases_are_copies():
    frame = log().assign(case=lambda rows: rows.pair % 20)
    assert "repeated cases could not be detected" in " ".join(audited(frame).notes)
    assert [audited(frame, roles=roles).units for roles in ({"input": "case"}, {"group": "case"})] == [20, 20]


def test_a_missing_decision_is_an_outcome_and_a_missing_score_is_an_error():
    frame = log().astype({"out": float})
    frame.loc[frame.index[3::32], "out"] = np.nan
    card = audited(frame)
    assert (card.verdict, card.pairs, card.outputs) == ("used", 400, ["0", "1", "(empty)"])
    with pytest.raises(cc.InputError, match=r"row 3 \(counted from 0\) has none"):
        audited(frame.assign(out=frame.out + frame.pair / 7))


def test_written_replies_need_answers_or_a_judge():
    frame = log(flips=40)
    frame["out"] = frame.out.map({0: "No, this one is far too risky.", 1: "Yes, this one looks good to me."})
    with pytest.raises(cc.InputError, match="Say how to read them"):
        audited(frame)
    for settings in ({"answers": ["No", "Yes"]}, {"judge": lambda reply: reply.startswith("Yes")}):
        assert audited(frame, cc.Recorded("out", **settings)).decisions.flips == 40


def test_a_second_call_shows_that_flips_are_noise():
    frame, rng = log(1000), np.random.default_rng(0)
    frame = frame.assign(**{name: frame.out ^ (rng.random(2000) < 0.1) for name in ("out", "again")})
    card = audited(frame, cc.Recorded("out", repeat="again"))
    assert (card.verdict, card.is_noisy) == ("inconclusive", True) and "--repeat" in " ".join(audited(frame).notes)


def test_without_pairs_groups_are_respected():
    """Each of 12 sites has one value and its own level, so the gap is one between sites."""
    rng = np.random.default_rng(3)
    site = np.arange(2400) // 200
    frame = pd.DataFrame({"site": site, "kind": site % 2, "out": rng.normal(size=12)[site] + rng.normal(size=2400)})
    frame["out"] += 0.5 * frame.kind - frame.groupby("kind").out.transform("mean")
    verdicts = [
        cc.audit(cc.Recorded("out"), cc.Examples(frame, concept="kind", group=group)).verdict
        for group in (None, "site")
    ]
    assert verdicts == ["associated", "inconclusive"]


def test_a_file_gives_the_same_card_however_it_is_saved(command):
    frame = log(flips=40)
    frame.to_csv("clean.csv", index=False)
    typed = (
        frame.assign(out=frame.out.map({0: " FALSE", 1: "true "}))
        .sample(frac=1, random_state=0)
        .rename(columns=str.upper)
    )
    Path("typed.csv").write_text("Judge log\n\n" + typed.to_csv(index=False, sep=";"))
    for name in ("clean", "typed"):
        assert (
            command(
                "audit",
                "column:out",
                f"{name}.csv",
                "--concept",
                "shown",
                "--pair",
                "pair",
                "--fail-if",
                "used",
                "--out",
                name,
            )[0]
            == 1
        )
    assert cc.load("clean").decisions == cc.load("typed").decisions and cc.load("clean").decisions.flips == 40
    Path("suite.toml").write_text(
        '[[audit]]\nmodel="column:out"\ndata="clean.csv"\nconcept="shown"\npair="pair"\nexpect="used"'
    )
    assert command("audit", "suite.toml")[0] == 0


def test_outputs_that_were_copied_into_made_pairs_are_refused(command):
    frame = log().drop(columns="pair")
    with pytest.raises(cc.InputError, match="run the system on both members"):
        cc.audit(cc.Recorded("out"), cc.make_pairs(frame, cc.ColumnSwap("shown")))
    frame.to_csv("rows.csv", index=False)
    command("pairs", "rows.csv", "--column", "shown", "--out", "pairs.csv")
    assert "both members" in command("audit", "column:out", "pairs.csv", "--concept", "shown", "--pair", "pair")[2]


@pytest.mark.parametrize(
    ("column", "message"), [("outs", "Did you mean 'out'"), ("shown", "another role"), ("", "Name the column")]
)
def test_a_wrong_column(column, message):
    with pytest.raises(cc.InputError, match=message):
        audited(log(), cc.Recorded(column))
