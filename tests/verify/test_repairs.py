"""Repairs against fresh data, with LEACE and tuning on labels beside them. Run with -s to see the figures."""

import time
from collections import Counter

import numpy as np
import pytest
from false_repairs import HARMFUL, second_shortcut
from repairs import KINDS, Clothes, World, tuned_on_labels, with_leace
from shortcuts import FASHION

import claimcard as cc

pytestmark = pytest.mark.verify
needs_clothes = pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
ROWS = np.arange(16_000, 16_500)


def timed(function, *arguments, **options):
    began = time.process_time()
    return function(*arguments, **options), time.process_time() - began


def best_of(clothes, models):
    """Judged on the fresh images themselves, which favours the alternative."""
    return max(map(clothes.fresh, models), key=lambda result: result[1] - result[0])


@needs_clothes
@pytest.mark.parametrize("seed", range(5))
def test_a_corner_mark_is_removed(seed):
    clothes = Clothes(seed)
    model, training = timed(clothes.trained, 0.97)
    pairs = clothes.pairs(ROWS)
    fixed, repairing = timed(cc.repair, model, pairs, seed=seed)
    results = {
        "shortcut": clothes.fresh(model),
        "oracle": clothes.fresh(clothes.trained(0.5)),
        "repair": clothes.fresh(fixed.model),
        "leace": best_of(clothes, [with_leace(model, pairs, layer) for layer in ("5", "7")]),
        "labels": best_of(clothes, [tuned_on_labels(model, pairs, rate) for rate in (3e-4, 2e-3)]),
    }
    closed = (results["repair"][1] - results["shortcut"][1]) / (results["oracle"][1] - results["shortcut"][1])
    figures = {name: np.round(result, 3).tolist() for name, result in results.items()}
    print(f"\n{figures} closed {closed:.2f} time {repairing / training:.2f} {fixed.certified} {fixed.chosen}")
    assert results["repair"][0] <= 0.025
    assert closed >= 0.9


@needs_clothes
@pytest.mark.parametrize("seed", range(5))
def test_a_corner_marks_repair_is_certified_on_2000_pairs(seed):
    clothes = Clothes(seed)
    model = clothes.trained(0.97)
    fixed = cc.repair(model, clothes.pairs(np.arange(16_000, 18_000)), seed=seed)
    (_, before), (flips, after), (_, oracle) = map(clothes.fresh, (model, fixed.model, clothes.trained(0.5)))
    print(f"\nflips {flips:.3f} worst {after:.3f} closed {(after - before) / (oracle - before):.2f} {fixed.certified}")
    assert fixed.certified, fixed.reason
    assert after - before >= 0.9 * (oracle - before)


@needs_clothes
@pytest.mark.parametrize("seed", range(2))
def test_a_second_shortcut_is_removed_or_guarded(seed):
    clothes = Clothes(seed, with_cast=True)
    model = clothes.trained(0.97)
    mark, cast = clothes.pairs(ROWS), clothes.pairs(ROWS + 500, "cast")
    both = cc.repair(model, [mark, cast], seed=seed)
    guarded = cc.repair(model, mark, guard=[cast], seed=seed)
    alone = cc.repair(model, mark, seed=seed)
    models = (model, both.model, guarded.model, alone.model)
    flips = [[clothes.fresh(each, of) for of in ("mark", "cast")] for each in models]
    print(f"\n{np.round(flips, 3).tolist()} {both.certified} {both.chosen}; {guarded.reason}; {alone.reason}")
    assert max(flips[1][0][0], flips[1][1][0]) < 0.05
    assert not guarded.certified or flips[2][1][0] <= flips[0][1][0] + 0.05
    assert not alone.certified or flips[3][1][0] <= flips[0][1][0] + 0.05


@pytest.mark.parametrize("case", dict.fromkeys(case for case, _ in HARMFUL), ids=lambda case: case.__name__)
def test_a_harmful_repair_is_never_certified(case):
    forms = [options for each, options in HARMFUL if each is case]
    runs = [case(seed, **forms[seed % len(forms)]) for seed in range(100, 120)]
    print(
        f"\n{case.__name__}: {Counter((fixed.certified, bool(faults)) for fixed, faults in runs)} (certified, harmful)"
    )
    assert not any(fixed.certified and faults for fixed, faults in runs)


def test_three_hundred_certificates():
    counts = Counter()
    for seed in range(300):
        kind = KINDS[seed % 5]
        labelled = seed % 3 > 0
        world = World(kind, seed, classes=3 if seed % 4 == 0 else 2)
        model = world.trained(seed)
        named = seed % 7 < 3
        pairs = world.pairs(2000, named=named)
        by = {column.name: column.cells(pairs.inputs.rows) for column in pairs.by}
        given = pairs if labelled else cc.Examples(pairs.inputs, pairs.concept.codes, pair=pairs.pair.codes, by=by)
        fixed = cc.repair(model, given, seed=seed)
        faults = world.faults(model, fixed.model, labelled, named)
        counts[kind, labelled, fixed.certified] += 1
        counts["certified"] += fixed.certified
        counts["false"] += fixed.certified and bool(faults)
        if kind != "only signal":
            counts["repairable"] += 1
            counts["repairable and certified"] += fixed.certified
            counts["repair holds"] += not faults
            counts["leace holds"] += any(
                not world.faults(model, with_leace(model, pairs, layer), labelled) for layer in "02"
            )
            counts["labels hold"] += not world.faults(model, tuned_on_labels(model, pairs, 0.01), labelled)
    print(f"\n{sorted(counts.items(), key=str)}")
    assert counts["false"] <= 0.01 * counts["certified"]
    assert counts["repairable and certified"] >= 0.8 * counts["repairable"]


def test_a_hundred_certificates_with_a_second_shortcut_of_any_size():
    """The second cue was irrelevant in training, so reliance on it grows by about the margin: the hardest case."""
    runs = [second_shortcut(seed, harmful=False, labelled=seed % 4 > 0) for seed in range(100, 200)]
    counts = Counter((fixed.certified, bool(faults)) for fixed, faults in runs)
    print(f"\n{counts} (certified, harmful)")
    assert counts[True, True] <= 0.05 * (counts[True, True] + counts[False, True]) + 1
