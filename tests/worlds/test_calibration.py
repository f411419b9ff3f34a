import json
from pathlib import Path

import numpy as np
import pytest

from claimcard.worlds.calibration import runs, suite, summary
from claimcard.worlds.kinds import KINDS
from claimcard.worlds.planted import strength_for, truth


def test_the_shortcuts_truth_is_analytic():
    found = truth(KINDS["shortcut"], 0.5, False)
    sigma = np.sqrt(4 * 1.25 + 0.25 * (1 + 0.03))
    assert (found.mean, *found.scales["logit"]) == pytest.approx([1, 1 / sigma, 1 / sigma], rel=0.01)
    assert truth(KINDS["xor"], strength_for(KINDS["xor"], 2, False, "input", "logit"), False).scales["logit"][
        1
    ] == pytest.approx(0.4, rel=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_a_slice_of_the_confusion_table_has_no_error(kind):
    rows = [runs.confusion(kind, index, 500, True, 0) for index in (0, 3, 6, 7)]
    false_use, false_clearance, _ = summary.errors([*rows, *summary.sites_of(rows)])
    assert not any(false_use + false_clearance)
    assert all(row["truth"] != "between" and row["wanted"] in (None, row["named"]) for row in rows)


def test_errors_are_counted_where_they_are():
    rows = [{"truth": t, "answer": a} for t in ("use", "null", "between") for a in ("use", "clear", "inconclusive")]
    assert [summary.rate(flags, interval=False) for flags in summary.errors(rows)] == ["1/3", "1/3", "2/6"]


def test_the_command_writes_tables_and_curves(command):
    parts = [
        flag for part in ("assumptions", "margin", "coverage", "ladder", "power", "sweeps") for flag in ("--part", part)
    ]
    status, printed, _ = command("calibrate", "--runs", 1, *parts, "--out", "out")
    assert (status, "Coverage of the 95% intervals" in printed) == (0, True)
    assert {path.name for path in Path("out").iterdir()} == {
        "calibration.json",
        "calibration.md",
        "power.png",
        "sweeps.png",
    }
    rows = json.loads(Path("out/calibration.json").read_text())["rows"]
    assert [row["rung"] == "mechanism" for row in rows["ladder"]] == [True, False]


@pytest.mark.verify
def test_the_full_calibration_meets_its_targets():
    results = suite.calibrate(96, ["paired", "unpaired", "margin", "coverage", "ladder"], jobs=2)
    paired, unpaired = results["paired"], results["unpaired"]
    for rows in (paired, summary.sites_of(paired)):
        assert max(map(np.mean, summary.errors(rows)[:2])) <= 0.01
    assert np.mean(summary.errors([row for row in paired if row["size"] == 2000])[2]) <= 0.05
    assert np.less_equal([np.mean(flags) for flags in summary.errors(unpaired)], [0.02, 0.02, 0.3]).all()
    for rows in summary.grouped(results["margin"], lambda row: row["scale"]).values():
        assert max(np.mean([row["answer"] == answer for row in rows]) for answer in ("use", "clear")) <= 0.05
    for rows in summary.grouped(results["coverage"], lambda row: (row["pairs"], row["groups"])).values():
        assert min(np.mean([row["covered"][name] for row in rows]) for name in ("mean", "M, logit", "R, logit")) >= 0.92
    reached = {
        kind: np.mean([row["rung"] == "mechanism" for row in rows])
        for kind, rows in summary.grouped(results["ladder"], lambda row: row["kind"]).items()
    }
    assert (reached["shortcut"] >= 0.9, reached["dormant"]) == (True, 0)
