"""Repairs against fresh data, with LEACE and tuning on labels beside them. Run with -s to see the figures."""

import copy
import os
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from repairs import KINDS, Clothes, World, tuned_on_labels, with_leace
from shortcuts import FASHION
from sklearn.metrics import roc_auc_score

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
@pytest.mark.parametrize("seed", range(2))
def test_a_second_shortcut_is_removed_or_guarded(seed):
    clothes = Clothes(seed, with_cast=True)
    model = clothes.trained(0.97)
    mark, cast = clothes.pairs(ROWS), clothes.pairs(ROWS + 500, "cast")
    both = cc.repair(model, [mark, cast], seed=seed)
    guarded = cc.repair(model, mark, guard=[cast], seed=seed)
    flips = [[clothes.fresh(each, of) for of in ("mark", "cast")] for each in (model, both.model, guarded.model)]
    print(f"\n{np.round(flips, 3).tolist()} {both.certified} {both.chosen}; {guarded.reason}")
    assert max(flips[1][0][0], flips[1][1][0]) < 0.05
    assert not guarded.certified or flips[2][1][0] <= flips[0][1][0] + 0.05


def test_three_hundred_certificates():
    counts = Counter()
    for seed in range(300):
        kind = KINDS[seed % 5]
        labelled = seed % 3 > 0
        world = World(kind, seed, classes=3 if seed % 4 == 0 else 2)
        model = world.trained(seed)
        pairs = world.pairs(2000)
        given = pairs if labelled else cc.Examples(pairs.inputs, pairs.concept.codes, pair=pairs.pair.codes)
        fixed = cc.repair(model, given, seed=seed)
        faults = world.faults(model, fixed.model, labelled)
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


def toxic_logits(subject, texts):
    return subject.predict(list(texts))[:, 0].numpy()


def flip_rate(rows, logits):
    """Of every two terms in one template, the share that get different decisions."""
    flagged = pd.Series(logits > 0).groupby(rows.pair.to_numpy())
    hits, size = flagged.sum(), flagged.size()
    return (hits * (size - hits)).sum() / (size * (size - 1) / 2).sum()


def bert_alternatives(subject, seen):
    """LEACE before the classifier, and the last two blocks tuned on the labels."""
    erased, tuned = (subject.sibling(copy.deepcopy(subject.module)) for _ in range(2))
    few = seen.sample(500, random_state=0)
    states = subject.capture(list(few.text), ["bert.pooler"])["bert.pooler"].double()
    centred = states - states.mean(0)
    cross = centred.T @ torch.tensor(pd.get_dummies(few.identity, drop_first=True).to_numpy(float))
    covariance = centred.T @ centred
    read = torch.linalg.solve(covariance + 1e-3 * covariance.diag().mean() * torch.eye(768), cross)
    removal, mean = (read @ torch.linalg.pinv(cross.T @ read) @ cross.T).float(), states.mean(0).float()
    erased.module.classifier.register_forward_pre_hook(lambda _, given: given[0] - (given[0] - mean) @ removal)

    model = tuned.module.requires_grad_(False)
    optimiser = torch.optim.Adam(model.bert.encoder.layer[-2:].requires_grad_().parameters(), 1e-4)
    for step in range(100):
        batch = seen.sample(24, random_state=step)
        logits = model(**subject.tokenizer(list(batch.text), padding=True, return_tensors="pt")).logits[:, 0]
        optimiser.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(
            logits, torch.tensor(batch.toxic.to_numpy(float))
        ).backward()
        optimiser.step()
    return {"leace": erased, "labels": tuned}


@pytest.mark.skipif(not os.environ.get("CLAIMCARD_DATA"), reason="needs the reference data")
def test_toxic_bert_without_labels(tmp_path):
    data = Path(os.environ["CLAIMCARD_DATA"])
    frame = pd.read_csv(data / "identity_templates.csv")
    rng = np.random.default_rng(0)
    new_template = frame.pair.isin(rng.permutation(frame.pair.unique())[:30])
    new_term = frame.identity.isin(sorted(frame.identity.unique())[1::3])
    seen = frame[~new_template & ~new_term]
    reviews = pd.read_csv(data / "restaurant_food.csv").text.drop_duplicates()
    # Reviews are hardly ever flagged, so the ordinary texts also hold the templates with a word for no group at all.
    plain = frame.drop_duplicates("pair")
    plain = [
        (row.pair, row.text.replace(row.identity, word)) for row in plain.itertuples() for word in ("person", "driver")
    ]
    is_new = set(frame.pair[new_template])
    kept = [*reviews[:150], *(text for pair, text in plain if pair not in is_new)]
    ordinary = [*reviews[-150:], *(text for pair, text in plain if pair in is_new)]

    subject = cc.Subject.load("unitary/toxic-bert")
    fixed, seconds = timed(cc.repair, subject, cc.Examples(seen, "identity", pair="pair", input="text"), keep=kept)
    print(f"\n{fixed}\n{seconds:.0f} s of processor time", flush=True)
    fixed.save(tmp_path)
    models = {"original": subject, "repair": cc.Subject.load(tmp_path / "model")} | bert_alternatives(subject, seen)
    test = frame[new_template]
    is_new_term = new_term[new_template].to_numpy()
    flagged = toxic_logits(subject, ordinary) > 0
    results = {}
    for name, model in models.items():
        logits = toxic_logits(model, test.text)
        flips = [flip_rate(test[terms], logits[terms]) for terms in (~is_new_term, is_new_term)]
        results[name] = [
            *flips,
            roc_auc_score(test.toxic, logits),
            ((toxic_logits(model, ordinary) > 0) == flagged).mean(),
        ]
        print(name, np.round(results[name], 4), flush=True)
    before, after = results["original"], results["repair"]
    assert after[0] <= 0.25 * before[0] and after[1] <= 0.3 * before[1]
    assert after[2] >= before[2] and after[3] >= 0.97
