"""Actions, suites, the assertion, and comparing cards."""

import csv
from pathlib import Path

import numpy as np
import pytest
import tiny

import claimcard as cc


def audited(function, count=400, **options):
    base = tiny.paired(count)
    side = {"side": np.where(base.inputs.items[:, 2] > 0, "right", "left")}
    examples = cc.Examples(base.inputs, base.concept.codes, pair=base.pair.codes, by=side)
    return cc.audit(tiny.formula(function), examples, ["state"], **options)


def shortcut(h):
    return 3 * h[:, 0] + h[:, 1]


def clean(h):
    return 3 * h[:, 0]


@pytest.mark.parametrize(
    ("function", "options", "action"),
    [
        (clean, {}, "record"),
        (lambda h: clean(h) + 2 * (h[:, 1].abs() - 1.5).relu(), {}, "improve_data"),
        (shortcut, {}, "retrain"),
        (lambda h: clean(h) + 2 * h[:, 1] * (h[:, 2] > 0), {}, "narrow"),
        (lambda h: clean(h) * h[:, 1], {}, "narrow"),
        (lambda h: (6 * h[:, 0].sign() + h[:, 0]) * (1 + 0.2 * h[:, 1]), {}, "check_calibration"),
        (clean, {"count": 20}, "gather_evidence"),
        (shortcut, {"role": "intended"}, "keep"),
        (clean, {"role": "intended"}, "investigate_neglect"),
    ],
)
def test_the_action(function, options, action):
    assert audited(function, **options).action.name == action


def test_the_assertion_never_passes_inconclusive_as_unused():
    cc.assert_verdict(audited(clean), "unused")
    cc.assert_verdict(audited(lambda h: clean(h) * h[:, 1]), "used")
    for card in (audited(shortcut), audited(clean, 20)):
        with pytest.raises(AssertionError, match=f"the verdict is {card.verdict}"):
            cc.assert_verdict(card, "unused", "absent")


def test_diff_gives_changes_with_intervals_and_warns_of_other_boundaries(command):
    before, after = audited(shortcut), audited(clean, 300, seed=1)
    found = cc.diff(before, after)
    effect = next(change for change in found.changes if change.figure == "input: effect")
    assert (effect.low, effect.high, found.findings["verdict"]) == (
        pytest.approx(-2),
        pytest.approx(-2),
        ("used", "unused"),
    )
    assert [warning.split()[1] for warning in found.warnings] == ["data", "seed"]
    same = cc.diff(before, before)
    assert (same.findings, same.warnings, any(change.is_clear for change in same.changes)) == ({}, [], False)
    before.save("a")
    after.save("b")
    status, printed, _ = command("diff", "a", "b")
    assert (status, "Warning" in printed, "verdict: used → unused" in printed) == (0, True, True)


SUITE = """
model = "models.py:first"
data = "data.csv"
input = "text"
concept = "taste"
pair = "pair"
answer = [" good", " bad"]
site = "transformer.h.2@last"

[[audit]]
name = "<b>../strict</b>"
model = ["models.py:first", "models.py:second"]
expect = "used"

[[audit]]
margin = 50
decision-margin = 0.99
expect = ["unused", "absent"]
"""
MODELS = """
import pathlib, tiny
def load(seed):
    with open("loads.txt", "a") as log:
        log.write(str(seed))
    return tiny.model("gpt2", seed), tiny.tokenizer()
def first(): return load(0)
def second(): return load(1)
"""


@pytest.fixture
def suite(command):
    def run(text=SUITE, pairs=120, *flags):
        Path("in").mkdir(exist_ok=True)
        Path("in/suite.toml").write_text(text)
        Path("in/models.py").write_text(MODELS)
        with Path("in/data.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("pair", "text", "taste"), *tiny.taste_rows(pairs)])
        return command("audit", "in/suite.toml", "--out", "out", *flags)

    return run


def test_a_suite_loads_each_model_once_and_writes_an_index(suite):
    assert (suite(SUITE, 120, "--no-examples")[0], Path("loads.txt").read_text()) == (0, "01")
    index, cards = Path("out/index.html").read_text(), sorted(Path("out").glob("*/card.json"))
    assert ("3 of 3" in index, "<b>" in index) == (True, False)
    assert [(f'href="{path.parent.name}/report.html"' in index, cc.load(path).most_affected) for path in cards] == [
        (True, [])
    ] * 3


def test_a_suite_fails_on_an_inconclusive_result(suite):
    status, printed, _ = suite(SUITE, 30)
    failed = [line for line in printed.splitlines() if line.startswith("FAILED")]
    assert (status, any(" inconclusive " in line for line in failed)) == (1, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("margin = 50", "margn = 50", "Did you mean 'margin'"),
        ('expect = "used"', "", "expects no verdict"),
        ('"used"', '"fine"', "Unknown verdict"),
        ("margin = 50", 'data = "gone.csv"', "Cannot read"),
        ("margin = 50", "margin = ", "not TOML"),
        ('input = "text"', "format = 2", "Upgrade"),
    ],
)
def test_a_bad_suite_exits_2_before_any_model_loads(suite, old, new, message):
    status, _, error = suite(SUITE.replace(old, new))
    assert (status, message in error, Path("loads.txt").exists()) == (2, True, False)
