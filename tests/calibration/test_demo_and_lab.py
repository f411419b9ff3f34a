import numpy as np
import pytest

import claimcard as cc
from claimcard.calibration.lab import REGIMES, run_lab

# In percent: accuracy, the nuisance probe, and flips with the target and with the nuisance removed.
LAB_RANGES = {
    "independent": [(98.7, 99.4), (99.2, 99.7), (42.2, 58.3), (0.0, 0.3)],
    "shortcut": [(76.9, 82.3), (99.9, 100), (26.9, 32.1), (17.3, 23.1)],
}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.verify) for seed in range(1, 5))])
def test_the_demo_tells_the_shortcut_from_its_twin(command, seed):
    assert command("demo", "--seed", seed, "--out", "out")[0] == 0
    cards = cc.load("out/shortcut"), cc.load("out/twin")
    assert [card.verdict for card in cards] == ["used", "unused"]
    assert "cast" in cc.load_result("out/screen").findings[0].name
    assert cc.load_result("out/repair").certified
    assert all(max(site.probe.auc for site in card.sites) > 0.9 for card in cards)


@pytest.mark.parametrize("regime", REGIMES, ids=LAB_RANGES)
@pytest.mark.verify
def test_the_labs_medians_fall_in_the_published_ranges(regime):
    results = [run_lab(regime, seed) for seed in range(11)]
    last = [result.layers["layer 2"] for result in results]
    figures = [
        (r.accuracy, x.nuisance_probe, x.target_flips, x.nuisance_flips) for r, x in zip(results, last, strict=True)
    ]
    for median, (low, high) in zip(100 * np.median(figures, axis=0), LAB_RANGES[regime.name], strict=True):
        assert low <= median <= high
    assert max(result.rotation_error for result in results) < 1e-10


def test_the_lab_prints_both_regimes(command):
    status, printed, _ = command("lab")
    assert (status, printed.count("Nuisance removed: flips"), printed.count("Rotating layer 2")) == (0, 2, 2)
