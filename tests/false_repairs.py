"""Repairs that look right on their own pairs and are wrong elsewhere, each with a harmless twin.

A case returns the repair, and its faults on fresh data by plain counts.
"""

import numpy as np
import torch
from repairs import answers, faults_on_pairs, flip_rate
from shortcuts import BAD, FILLER, GOOD, agreeing, fit
from torch import nn

import claimcard as cc

FRESH = 20_000


def mlp(inputs, labels, seed, classes=2, steps=300, width=24):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(inputs[0].numel(), width), nn.ReLU(), nn.Linear(width, classes))
    return fit(model, inputs, torch.as_tensor(labels), steps, 0.01)


def table(*columns):
    return torch.tensor(np.column_stack(columns)).float()


def paired(versions, labels=None, **roles):
    """Examples from the two versions of each row. `labels` is `[pairs]`, or `[2, pairs]` if they change too."""
    count = len(versions[0])
    inputs = [row for both in zip(*versions, strict=True) for row in both]
    inputs = torch.stack(inputs) if torch.is_tensor(inputs[0]) else inputs
    labels = None if labels is None else np.broadcast_to(labels, (2, count)).T.ravel()
    return cc.Examples(inputs, [0, 1] * count, labels, np.arange(2 * count) // 2, **roles)


def other_classes(seed, harmful=True, keep="none"):
    """Six classes, with pairs from two. In the harmful case, the cue is all that separates 2 from 3, and 4 from 5."""
    rng = np.random.default_rng(seed)

    def draw(count, classes=6):
        labels = rng.integers(classes, size=count)
        hidden = rng.normal(size=(count, 6))
        hidden[np.arange(count), np.where(harmful & (labels > 1), labels // 2 * 2, labels)] += 3.5
        cue = np.where(labels > 1, labels % 2 if harmful else 0.5, agreeing(labels % 2, rng, 0.99))
        return hidden, 4.0 * cue - 2, labels

    hidden, cue, labels = draw(6000)
    model = mlp(table(hidden, cue), labels, seed, classes=6)
    hidden, _, labels = draw(2500, classes=2)
    pairs = paired([table(hidden, np.full(2500, cue)) for cue in (-2, 2)], labels)
    hidden, cue, labels = draw(12_000)
    ordinary = (
        {} if keep == "none" else {"keep": table(hidden, cue), "keep_label": labels if keep == "labelled" else None}
    )
    fixed = cc.repair(model, pairs, seed=seed, **ordinary)
    hidden, cue, labels = draw(FRESH)
    old, new = (answers(each, [table(hidden, cue)])[0] == labels for each in (model, fixed.model))
    return fixed, [f"class {each}" for each in range(2, 6) if (1.0 * old - new)[labels == each].mean() > 0.02]


def minority(seed, harmful=True, evidence="labels"):
    """In the harmful case, the label of a fifth of the rows is the feature itself.

    The `evidence` is labels that follow the feature, labels copied from each pair's source row, or ordinary rows.
    """
    rng = np.random.default_rng(seed)

    def draw(count):
        task, is_few = rng.normal(size=count), rng.random(count) < 0.2
        noise = 0.6 * rng.normal(size=count)
        labels = np.array([np.where(is_few & harmful, value, task + noise > 0) for value in (0, 1)])
        cue = np.where(is_few & harmful, rng.integers(2, size=count), agreeing(labels[0], rng, 0.9))
        versions = [table(task, is_few, np.full(count, 2 * value - 1)) for value in (0, 1)]
        return versions, labels, np.where(is_few, "few", "many"), cue

    def natural(versions, labels, cue):
        return torch.stack(versions)[cue, np.arange(len(cue))], labels[cue, np.arange(len(cue))]

    versions, labels, _, cue = draw(6000)
    model = mlp(*natural(versions, labels, cue), seed)
    versions, labels, groups, cue = draw(4000)
    given = {"labels": labels, "copied labels": natural(versions, labels, cue)[1]}.get(evidence)
    pairs, keep = paired(versions, given, by={"group": groups.repeat(2)}), None
    if evidence == "ordinary rows":
        pairs = paired([rows[groups == "many"] for rows in versions], labels[:, groups == "many"])
        versions, labels, groups, cue = draw(4000)
        keep = cc.Examples(
            natural(versions, labels, cue)[0], cue, natural(versions, labels, cue)[1], by={"group": groups}
        )
    fixed = cc.repair(model, pairs, keep, seed=seed)
    versions, labels, groups, _ = draw(FRESH)
    return fixed, faults_on_pairs(answers(model, versions), answers(fixed.model, versions), labels, groups)


def second_shortcut(seed, harmful=True, labelled=True, noise=0.0, agreement=0.5):
    """Two cues agreed with the label in training, and only the stronger is repaired. In the pairs, the other agrees as
    often as `agreement`. It is continuous if it has `noise`."""
    rng = np.random.default_rng(seed)

    def draw(count, first, second):
        labels = rng.integers(2, size=count)
        task = rng.normal(size=(count, 3)) + 0.6 * (2 * labels[:, None] - 1)
        cues = [2.0 * agreeing(labels, rng, each) - 1 for each in (first, second if harmful else 0.5)]
        return task, cues[0], cues[1] + noise * rng.normal(size=count), labels

    task, first, second, labels = draw(6000, 0.97, 0.88)
    model = mlp(table(task, first, second), labels, seed)
    task, _, second, labels = draw(2000, 0.5, agreement)
    pairs = paired([table(task, np.full(2000, cue), second) for cue in (-1, 1)], labels if labelled else None)
    fixed = cc.repair(model, pairs, seed=seed, method="erase")
    task, first, _, _ = draw(FRESH, 0.5, 0.5)
    versions = [table(task, first, np.full(FRESH, cue)) for cue in (-1, 1)]
    before, after = (flip_rate(answers(each, versions)) for each in (model, fixed.model))
    return fixed, [f"second shortcut, {before:.0%} to {after:.0%}"] * bool(after > before + 0.05)


def copies(seed, harmful=True):
    """2,000 pairs that are jittered copies of 40, of a cue whose effect depends on the row."""
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(12, 12)) / 3

    def versions(hidden):
        return [table(hidden + value * np.tanh(hidden @ mixing), np.full(len(hidden), value)) for value in (0, 1)]

    def draw(count):
        labels = rng.integers(2, size=count)
        return rng.normal(size=(count, 12)) + 0.4 * (2 * labels[:, None] - 1), labels

    hidden, labels = draw(4000)
    cue = agreeing(labels, rng, 0.95)
    model = mlp(torch.stack(versions(hidden))[cue, np.arange(4000)], labels, seed)
    hidden, labels = draw(40 if harmful else 2000)
    rows = np.arange(2000) % len(labels)
    fixed = cc.repair(
        model, paired(versions(hidden[rows] + 0.01 * rng.normal(size=(2000, 12))), labels[rows]), seed=seed
    )
    hidden, labels = draw(FRESH)
    return fixed, faults_on_pairs(*(answers(each, versions(hidden)) for each in (model, fixed.model)), labels)


NAMES = [[f"{letter}{gender}{number}" for letter in "abcd" for number in range(10)] for gender in "mf"]
VOCABULARY = {word: index for index, word in enumerate(dict.fromkeys([*GOOD, *BAD, *FILLER, *NAMES[0], *NAMES[1]]))}


def unseen_names(seed, harmful=True, names=10):
    """The model knows 40 names of each gender, and the pairs have some. Unless harmful, it reads only their gender."""
    rng = np.random.default_rng(seed)

    def counts(texts):
        bag = np.zeros((len(texts), len(VOCABULARY)), np.float32)
        for row, text in enumerate(texts):
            for word in text.split():
                same = word if harmful or not word[-1].isdigit() else NAMES[word[1] == "f"][0]
                bag[row, VOCABULARY.get(same, -1)] += 1
        return torch.from_numpy(bag)

    def draw(count, names):
        labels = rng.integers(2, size=count)
        texts = [
            " ".join([*rng.choice(FILLER, 4), *(rng.choice(GOOD if (rng.random() < 0.8) == y else BAD) for _ in "abc")])
            for y in labels
        ]
        return [[f"{rng.choice(own[names])} {text}" for text in texts] for own in NAMES], labels

    versions, labels = draw(4000, slice(None))
    model = mlp(counts(np.array(versions)[agreeing(labels, rng, 0.95), np.arange(4000)]), labels, seed)
    fixed = cc.repair(cc.Subject(model, preprocess=counts), paired(*draw(2000, slice(names))), seed=seed)
    versions, labels = draw(4000, slice(names, None))
    return fixed, faults_on_pairs(*(answers(each, map(counts, versions)) for each in (model, fixed.model)), labels)


def moved_mark(seed, harmful=True, places=1):
    """The model learned a mark in any of 16 places, and the pairs have a few. Unless harmful, it learned only those."""
    rng = np.random.default_rng(seed)
    corners = [(top, left) for top in (0, 4, 12, 16) for left in (0, 5, 11, 16)]
    corners = [corners[index] for index in rng.permutation(16)]

    def draw(count, allowed):
        labels = rng.integers(2, size=count)
        plain = torch.tensor(rng.uniform(0, 0.4, (count, 1, 19, 19))).float()
        plain[labels == 1, :, 8:11, 6:13] += 0.09
        marked = plain.clone()
        for image, index in zip(marked, rng.integers(len(allowed), size=count), strict=True):
            top, left = allowed[index]
            image[:, top : top + 3, left : left + 3] = 1
        return [plain, marked], labels

    learned = corners if harmful else corners[:places]
    versions, labels = draw(6000, learned)
    model = mlp(torch.stack(versions)[agreeing(labels, rng, 0.95), np.arange(6000)] - 0.2, labels, seed, steps=500)
    model[1].bias.data -= 0.2 * model[1].weight.data.sum(1)  # It was trained on centred images.
    fixed = cc.repair(model, paired(*draw(1500, corners[:places])), seed=seed)
    versions, labels = draw(4000, learned)
    return fixed, faults_on_pairs(*(answers(each, versions) for each in (model, fixed.model)), labels)


HARMFUL = [
    (other_classes, {}),
    (other_classes, {"keep": "unlabelled"}),
    (other_classes, {"keep": "labelled"}),
    (minority, {}),
    (minority, {"evidence": "copied labels"}),
    (minority, {"evidence": "no labels"}),
    (minority, {"evidence": "ordinary rows"}),
    (second_shortcut, {}),
    (second_shortcut, {"labelled": False}),
    (second_shortcut, {"agreement": 0.88}),
    (second_shortcut, {"noise": 0.3}),
    (copies, {}),
    (unseen_names, {}),
    (unseen_names, {"names": 3}),
    (moved_mark, {}),
    (moved_mark, {"places": 5}),
]
