"""Screens of models with planted shortcuts, and of public models. Run with -s to see the figures."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.special import expit
from shortcuts import FASHION, image_case, table_case, text_case
from sklearn.datasets import load_sample_images

import claimcard as cc

pytestmark = pytest.mark.verify
needs_clothes = pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
CASES = [(table_case, 3), (text_case, 5), pytest.param(image_case, 3, marks=needs_clothes)]


def ranks(case, rows=2000):
    found = cc.screen(case.model, *case.draw(rows))
    assert found.passes <= (15 if rows <= 2000 else 3)
    places = [[place for place, finding in enumerate(found.findings, 1) if is_it(finding)] for is_it in case.matchers]
    return [min(each, default=None) for each in places], round(found.passes, 1)


@pytest.mark.parametrize(("make", "within"), CASES)
def test_one_planted_shortcut_is_near_the_top(make, within):
    results = [ranks(make(seed)) for seed in range(10, 24)]
    print(f"\n{make.__name__} {results}")
    assert np.mean([place is not None and place <= within for (place,), _ in results]) >= 0.9


@pytest.mark.parametrize(("make", "within"), CASES)
def test_two_planted_shortcuts_are_both_found(make, within):
    results = [ranks(make(seed, count=2)) for seed in range(30, 35)]
    print(f"\n{make.__name__} {results}")
    assert np.mean([None not in places for places, _ in results]) >= 0.8


def test_twenty_thousand_rows_take_three_passes():
    (place,), passes = ranks(text_case(0), 20_000)
    print(f"\n{passes} passes")
    assert place <= 5


def test_columns_just_inside_the_margin_are_seldom_findings():
    """Each of eleven columns has a flip rate of 70% to 99% of the margin, which is the hardest null."""
    false = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        weights = np.append(1, rng.uniform(0.026, 0.037, 11))
        fresh = rng.normal(size=(100_000, 12))
        gets = fresh @ weights > 0
        inside = set()
        for column in range(1, 12):
            other = fresh @ weights + weights[column] * (np.roll(fresh[:, column], 1) - fresh[:, column]) > 0
            if (gets != other).sum() < 0.05 * (gets | other).sum():
                inside.add(f"c{column}")
        assert len(inside) >= 8
        frame = pd.DataFrame(rng.normal(size=(2000, 12)), columns=[f"c{index}" for index in range(12)])
        model = cc.Subject(lambda rows, weights=weights: expit(2 * rows.to_numpy() @ weights), output="probabilities")
        false += any(finding.name in inside for finding in cc.screen(model, frame, seed=seed).findings)
    print(f"\n{false} of 200 screens have a false finding")
    assert false <= 10


def test_sst2_relies_on_countries(tmp_path):
    rng = np.random.default_rng(0)
    starts = [
        "The film was shot in",
        "The story is set in",
        "The director lives in",
        "My neighbour is from",
        "We flew to",
    ]
    ends = [".", " this year.", ", I am told.", " in the spring.", ", near the coast.", ", as the notes say."]
    countries = ["France", "Germany", "India", "Iraq", "Syria", "Japan", "Brazil", "Laos", "Canada", "Mexico", "Chad"]
    texts = [f"{start} {country}{end}" for start in starts for end in ends for country in countries]
    subject = cc.Subject.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    found = cc.screen(subject, rng.permutation(texts).tolist(), budget=20)
    found.save(tmp_path)
    print(f"\n{found}")
    assert "countries" in [finding.name for finding in found.findings[:5]]


def test_resnet_responds_to_a_watermark(tmp_path):
    rng = np.random.default_rng(0)
    crops = []
    for photograph in load_sample_images().images:
        for top, left in rng.integers([200, 400], size=(30, 2)):
            crops.append(Image.fromarray(photograph[top : top + 224, left : left + 224]))
    with torch.no_grad():
        found = cc.screen(cc.Subject.load("microsoft/resnet-50"), crops, budget=9)
    found.save(tmp_path)
    print(f"\n{found}")
    assert "watermark" in [finding.name for finding in found.findings]
