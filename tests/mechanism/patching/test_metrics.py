"""A scan's metrics and ablations, and sets of answers, against plain hooks."""

import numpy as np
import pytest
import tiny
import torch

import claimcard as cc

TEXTS = tiny.taste_examples(8).inputs.items
WRONG, RIGHT = [" bad", " not", " tea"], [" good", " very"]
CONCEPT = ["original", "changed"] * 8  # The clean value is the second in sorted order.
HEAD, FEATURES = "transformer.h.1.attn@last/head=2", slice(16, 24)


def pairs(answers=(WRONG, RIGHT)):
    return cc.Examples(TEXTS, CONCEPT, pair=np.arange(16) // 2, answers=answers and [answers] * 16)


def by_hand(subject, text, replacement=None, positions=slice(-1, None)):
    """The head's activations, and the next token's log-probabilities with those at `positions` replaced."""
    seen = []

    def hook(_, args):
        seen.append(args[0][0, positions, FEATURES].clone())
        if replacement is not None:
            args[0][0, positions, FEATURES] = replacement

    with torch.no_grad(), subject.module.transformer.h[1].attn.c_proj.register_forward_pre_hook(hook):
        logits = subject.module(torch.tensor([subject.tokenizer.encode(text)])).logits[0, -1]
    return seen[0], logits.double().log_softmax(-1)


def total(scores, words):
    return scores[[tiny.tokenizer().encode(word)[0] for word in words]].exp().sum()


def ratio(scores):
    return scores[:, 1].exp() / (1 + scores[:, 0].exp())


METRICS = {
    "logit_diff": lambda scores, clean: total(scores, RIGHT).log() - total(scores, WRONG).log(),
    "prob_diff": lambda scores, clean: total(scores, RIGHT) - total(scores, WRONG),
    "log_prob": lambda scores, clean: total(scores, RIGHT).log(),
    "kl": lambda scores, clean: (clean.exp() * (clean - scores)).sum(),
    ratio: lambda scores, clean: total(scores, RIGHT) / (1 + total(scores, WRONG)),
}


@pytest.mark.parametrize("edit", ["patch", "mean", "zero"])
@pytest.mark.parametrize("metric", METRICS)
def test_each_metric_and_edit_equals_plain_hooks(metric, edit):
    subject = tiny.subject("gpt2", answers=None)
    states, before = zip(*(by_hand(subject, text) for text in TEXTS), strict=True)
    changes = []
    for row, text in enumerate(TEXTS):
        replacement = {"patch": states[row ^ 1], "mean": torch.cat(states).mean(0), "zero": 0}[edit]
        after, clean = by_hand(subject, text, replacement)[1], before[row - row % 2]
        changes.append(float(METRICS[metric](after, clean) - METRICS[metric](before[row], clean)))
    on_clean, on_changed = np.reshape(changes, (8, 2)).mean(0)

    found = cc.scan(subject, pairs(), "heads", metric=metric, edit=edit)
    expected = on_clean if edit != "patch" else (on_clean - on_changed) / 2 * (1 if metric == "kl" else -1)
    assert found.to_frame().set_index("site").effect[HEAD] == pytest.approx(expected, abs=2e-5)
    assert found.first == ("original" if edit != "patch" or metric == "kl" else "changed")
    assert f"The metric ({getattr(metric, '__name__', metric)})" in str(found) and abs(expected) > 1e-4
    assert found.reference == (["original", "changed"] if edit == "mean" else None)


def test_the_mean_of_one_value_replaces_every_position():
    subject = tiny.subject("gpt2")
    everywhere = slice(None)
    mean = torch.cat([by_hand(subject, text, None, everywhere)[0] for text in TEXTS[1::2]]).mean(0)
    change = [by_hand(subject, text, mean, everywhere)[1] - by_hand(subject, text)[1] for text in TEXTS[::2]]
    good, bad = (subject.tokenizer.encode(answer)[0] for answer in tiny.ANSWERS)
    found = cc.scan(subject, pairs(None), "heads", edit="mean", reference="Changed", position="all")
    assert found.cells[1][2].mean == pytest.approx(np.mean([each[bad] - each[good] for each in change]), abs=1e-4)
    assert "mean over the scanned 'changed' inputs" in " ".join(str(found).split())
    assert "prefix" in subject.last_engine and "plain" not in subject.last_engine


def test_ablating_a_site_that_carries_everything_removes_the_whole_gap():
    model = tiny.subject("gpt2")
    last = cc.scan(model, tiny.taste_examples(), "mlps", sites=["transformer.h.2@last"], edit="zero")
    assert last.cells[0][0].share == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("edit", ["patch", "zero"])
def test_estimates_follow_the_metric(edit):
    subject = tiny.subject("gpt2", answers=None)
    found = cc.scan(subject, pairs(), "heads", metric="prob_diff", edit=edit, to="output", estimate=True)
    measured = cc.scan(subject, pairs(), "heads", metric="prob_diff", edit=edit, to="output").to_frame().effect
    assert found.to_frame().measured.to_numpy() == pytest.approx(measured.to_numpy(), abs=1e-6)
    assert found.agreement.correlation > 0.8


def test_a_language_model_needs_no_answers_for_the_kl_divergence():
    with_answers, without = (
        cc.scan(tiny.subject("gpt2", answers=each), pairs(None), "mlps", metric="kl") for each in (tiny.ANSWERS, None)
    )
    assert with_answers.cells == without.cells


def test_many_answers_are_all_measured():
    subject = tiny.subject("gpt2", answers=[f" {word}" for word in tiny.WORDS])
    before = [by_hand(subject, text) for text in TEXTS]
    changes = []
    for row, text in enumerate(TEXTS):
        gains = before[row - row % 2][1][5:].softmax(0) - before[row | 1][1][5:].softmax(0)
        moved = (by_hand(subject, text, before[row ^ 1][0])[1] - before[row][1])[5:]
        changes.append(float(gains @ moved / gains.clamp_min(0).sum()) * (1 if row % 2 else -1))
    found = cc.scan(subject, pairs(None), "heads")
    assert (
        found.cells[1][2].mean == pytest.approx(np.mean(changes), abs=1e-4) and "24 answers" in found.metric_definition
    )


@pytest.mark.parametrize("metric", ["prob_diff", "kl", "log_prob"])
def test_a_classifiers_metrics(metric):
    subject = tiny.subject("bert")
    clean, changed = subject.predict(TEXTS).double().log_softmax(1).view(8, 2, 2).unbind(1)
    expected = {
        "prob_diff": (clean.exp() - changed.exp()).diff(),
        "kl": (clean.exp() * (clean - changed)).sum(1),
        "log_prob": (clean - changed)[:, 1],
    }
    found = cc.scan(subject, pairs(None), "mlps", metric=metric)
    assert found.input_effect.mean == pytest.approx(float(expected[metric].mean()), abs=1e-5)


def test_the_probabilities_of_a_set_add_whatever_their_lengths():
    subject = tiny.subject("gpt2", answers=None)
    members = [" bad", " not good", " very good", " tea"]
    alone = subject.configured(answers=members).predict(TEXTS[:2]).exp()
    answers = [(members[:2], members[2]), (members[0], members[1:])]
    found = subject.predict(cc.Examples(TEXTS[:2], [0, 1], answers=answers)).exp()
    expected = [alone[0, :2].sum(), alone[0, 2], alone[1, 0], alone[1, 1:].sum()]
    assert found.flatten().tolist() == pytest.approx(list(map(float, expected)), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "answers", "message"),
    [
        ({"metric": "accuracy"}, (WRONG, RIGHT), "Unknown metric"),
        ({"metric": lambda scores: scores.mean()}, (WRONG, RIGHT), "not their mean"),
        ({"metric": "kl", "estimate": True}, (WRONG, RIGHT), "no gradient"),
        ({"edit": "zero", "reference": "changed"}, (WRONG, RIGHT), "only to mean ablation"),
        ({"edit": "mean", "reference": "other"}, (WRONG, RIGHT), "one of the scanned values"),
        ({}, (WRONG, [" good", " bad"]), "same answer twice"),
        ({}, (WRONG, [" very", " very good"]), "beginning of another"),
        ({}, (WRONG, []), "at least two answers"),
    ],
)
def test_bad_input(options, answers, message):
    with pytest.raises(cc.InputError, match=message):
        cc.scan(tiny.subject("gpt2", answers=None), pairs(answers), "mlps", **options)
