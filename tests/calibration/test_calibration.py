import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm

from claimcard.calibration import runs, suite, summary
from claimcard.calibration.deployed import DEPLOYMENTS, true_flip_rate
from claimcard.calibration.planted import KINDS, strength_for, truth


def test_the_shortcuts_truth_is_analytic():
    found = truth(KINDS["shortcut"], 0.5, False)
    sigma = np.sqrt(4 * 1.25 + 0.25 * (1 + 0.03))
    assert (found.mean, *found.scales["logit"]) == pytest.approx([1, 1 / sigma, 1 / sigma], rel=0.01)
    assert truth(KINDS["xor"], strength_for(KINDS["xor"], 2, False, "input", "logit"), False).scales["logit"][
        1
    ] == pytest.approx(0.4, rel=0.01)


def test_the_true_share_is_analytic():
    """With a normal score shifted by d, the flip rate is 1 − Φ(−t) / Φ(d − t)."""
    found = true_flip_rate(DEPLOYMENTS["rare positives"], 0.2)
    assert found == pytest.approx(1 - norm.cdf(-2.2) / norm.cdf(-2), rel=0.002)


@pytest.mark.parametrize("kind", [*KINDS, *DEPLOYMENTS])
def test_a_slice_of_the_confusion_table_has_no_error(kind):
    rows = [runs.confusion(kind, index, 500 if kind in KINDS else 2000, True, 0) for index in (0, 3, 6)]
    false_clearance, false_use, _ = summary.errors(rows)
    assert not any(false_use + false_clearance)
    assert all(row["wanted"] in (None, row["named"]) or row["answer"] == "inconclusive" for row in rows)


@pytest.mark.parametrize("name", runs.HARMS)
def test_a_known_harm_is_not_cleared(name):
    assert runs.known_harm(name, "few pairs", 0, 0)["answer"] != "clear"


def test_errors_are_counted_where_they_are():
    truths = [(2, 0), (0.2, 0), (1, 0), (0.2, 3)]
    rows = [{"multiple": m, "scores": s, "answer": a} for m, s in truths for a in summary.ANSWERS]
    assert [summary.rate(flags, interval=False) for flags in summary.errors(rows)] == ["1/3", "1/3", "1/3"]


def test_the_calibration_fails_a_rule_that_ignores_decisions(monkeypatch):
    monkeypatch.setattr("claimcard.evidence.swap_test.decided_rows", lambda *_: None)
    assert runs.at_decision_margin("rare positives", 2, 1, 0)["answer"] == "clear"
    monkeypatch.undo()
    assert runs.at_decision_margin("rare positives", 2, 1, 0)["answer"] != "clear"


@pytest.mark.verify
def test_the_command_writes_tables_and_curves(command):
    parts = [
        flag
        for part in ("assumptions", "regressors", "coverage", "ladder", "power", "sweeps")
        for flag in ("--part", part)
    ]
    status, printed, _ = command("calibrate", "--runs", 1, *parts, "--out", "out")
    assert (status, "Coverage of the 95% intervals" in printed) == (0, True)
    assert {path.name for path in Path("out").glob("[!.]*")} == {
        "calibration.json",
        "calibration.md",
        "power.png",
        "sweeps.png",
    }
    rows = json.loads(Path("out/calibration.json").read_text())["rows"]
    assert [row["rung"] == "mechanism" for row in rows["ladder"]] == [True, *[False] * 5]


@pytest.mark.verify
def test_the_full_calibration_meets_its_targets():
    results = suite.calibrate(64, set(suite.PARTS) - {"power", "sweeps"}, jobs=2)
    paired = results["paired"]
    assert np.less_equal([np.mean(flags) for flags in summary.errors(paired)[:2]], [0.005, 0.01]).all()
    for rows in summary.grouped(paired, lambda row: row["kind"]).values():
        assert np.mean(summary.errors(rows)[0] or 0) <= 0.02
    assert np.mean(summary.errors([row for row in paired if row["size"] == 2000])[2]) <= 0.1
    assert max(map(np.mean, summary.margin_errors(results["margin"]))) <= 0.05
    assert (
        max(np.mean([row["answer"] == answer for row in results["regressors"]]) for answer in ("use", "clear")) <= 0.05
    )
    found = summary.grouped(results["unnamed"], lambda row: row["planted"])
    assert np.mean([row["found"] for row in found[True]]) >= 0.8
    assert np.mean([row["found"] for row in found[False]]) <= 0.02
    assert {row["answer"] for row in results["unpaired"]} <= {"associated", "not_associated", "inconclusive"}
    for (kind, strong), rows in summary.grouped(results["assumptions"], lambda r: (r["kind"], r["strong"])).items():
        answers = [row["answer"] for row in rows]
        assert not {"use", "clear"}.intersection(answers)
        assert kind not in list(runs.VIOLATIONS)[:3] or not strong or answers.count("associated") >= 0.9 * len(rows)
    for rows in summary.grouped(results["coverage"], lambda row: (row["pairs"], row["groups"])).values():
        assert min(np.mean([row["covered"][name] for row in rows]) for name in rows[0]["covered"]) >= 0.92
    reached = {
        kind: np.mean([row["rung"] == "mechanism" for row in rows])
        for kind, rows in summary.grouped(results["ladder"], lambda row: row["kind"]).items()
    }
    assert reached.pop("the true direction") >= 0.9
    assert max(reached.values()) <= 0.02
    assert np.mean([row["rung"] == "mechanism" for row in results["default"] if row["is owed"]]) >= 0.8
