"""Reserved variants, swaps in the user's own texts, and passes that skip the frozen layers."""

import numpy as np
import pytest
import tiny
import torch

import claimcard as cc
from claimcard.data.rows import Rows
from claimcard.model.outputs import Outputs
from claimcard.network.state_guard import evaluation_mode
from claimcard.workflows.repair import layers
from claimcard.workflows.repair.passes import Passes
from claimcard.workflows.repair.samples import (
    FIT,
    PAIR_SHARES,
    TEST,
    InputSet,
    Sample,
    SplitRequest,
    assign_splits,
    follow_similar_texts,
)
from claimcard.workflows.repair.term_swaps import MEMBERS, TermSwaps, _anchors, find_term_swaps, swapped_sample
from claimcard.workflows.repair.variants import find_variants


def with_variants(form, count=600, variants=10):
    """Pairs whose two values each have several variants, and each row's variant."""
    rng = np.random.default_rng(0)
    variant = rng.integers(variants, size=2 * count) + variants * (np.arange(2 * count) % 2)
    pair = np.arange(2 * count) // 2
    if form == "text":
        inputs = [
            f"Name{each} said {'he' if each < variants else 'she'} had {at}"
            for each, at in zip(variant, pair, strict=True)
        ]
    elif form == "token ids":
        inputs = torch.tensor(
            [np.roll([each, 100 + at, 99], at).tolist() for each, at in zip(variant, pair, strict=True)]
        )
    elif form == "one-hot":
        inputs = np.column_stack([np.eye(2 * variants)[variant], pair])
    else:
        inputs = torch.rand(count, 1, 24, 24).repeat_interleave(2, 0) / 2
        for image, each in zip(inputs[1::2], variant[1::2], strict=True):
            image[:, each : each + 3, 2:5] = 1
        variant = variant[1::2].repeat(2)
    return cc.Examples(inputs, np.arange(2 * count) % 2, pair=pair), variant


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("form", ["text", "token ids", "one-hot", "image"])
def test_every_pair_reserved_for_the_test_has_a_variant_that_no_other_split_has(form, is_grouped):
    examples, variant = with_variants(form)
    found = find_variants(examples, np.random.default_rng(0))
    group = examples.pair.codes // (12 if is_grouped else 1)
    (part,) = assign_splits([SplitRequest(examples.inputs, group, PAIR_SHARES, found.earliest)], 0)
    is_unseen = ~np.isin(variant, variant[(part >= FIT) & (part < TEST)]).reshape(-1, 2).all(1)
    is_reserved = (found.earliest == TEST)[::2]
    assert is_unseen[is_reserved].all() and 0.2 < is_reserved.mean() < 0.5
    assert (part == FIT).mean() > 0.15


@pytest.mark.parametrize(
    "texts",
    [
        [f"{word} had {row}" for row in range(200) for word in ("he", "she")],
        [f"{'an' if row % 5 else 'a'} {word} had {row}" for row in range(200) for word in ("he", "she")],
        [f"term{(row + 3 * side) % 12} had {row}" for row in range(200) for side in (0, 1)],  # A pooled list of values.
        [f"name{row}{side} had it" for row in range(200) for side in (0, 1)],  # Any split has unseen names.
    ],
)
def test_a_concept_without_recurring_variants_reserves_none(texts):
    examples = cc.Examples(texts, [0, 1] * 200, pair=np.arange(400) // 2)
    assert find_variants(examples, np.random.default_rng(0)) is None


def swaps_of(*pairs):
    texts = Rows.of([f"{text} {row}" for row in range(3) for pair in pairs for text in pair])
    return find_term_swaps(texts, texts.rows // 2, texts.rows)


def test_the_swapped_terms_are_read_from_the_pairs():
    swaps = swaps_of(("He saw a cat, ok", "She saw a cat, ok"), ("an old king came", "a queen came"), ("go", "go now"))
    assert swaps.sets == [["", "now"], ["He", "She"], ["old king", "queen"]] and not swaps.related
    assert swaps.without(["king"]).sets == swaps.sets[:2]
    assert swaps.occur_in(Rows.of(["the queen", "queens", "NOW!"])).tolist() == [True, False, True]
    assert swaps_of(("the soup was cold and far too thin", "we had such a lovely time there")) is None


def test_only_a_request_for_several_listed_terms_is_extended_to_their_list():
    assert not swaps_of(("a black shirt", "a white shirt")).related
    assert "immigrants" in swaps_of(("I am gay", "I am deaf"), ("I am gay", "I am Sikh")).related


def test_swapped_pairs_differ_only_in_a_term_and_keep_the_flag_that_a_common_term_gets():
    def model(batch):
        return [5.0 * ("red" in text and "bad" in text) - 2 for text in batch]

    own = [f"{'bad' if row % 4 == 0 else 'fine'} {'red' if row % 2 == 0 else 'tall'} thing {row}" for row in range(80)]
    pairs = Sample(Rows.of(["a red hat", "a blue hat"]), np.zeros(2, int), np.zeros(2, int), np.arange(2), None, None)
    subject, outputs = cc.Subject(model, output="binary_logit"), Outputs.of(np.array([[3.0]]), None)
    swaps = TermSwaps([["red", "blue", "green", "pink", "grey"]], [])
    made = swapped_sample(subject, outputs, swaps, pairs, (own, np.arange(80.0)), 60, np.random.default_rng(0), True)
    for start in range(0, len(made), MEMBERS):
        texts = made.inputs.items[start : start + MEMBERS]
        (context,) = {swaps.pattern.sub("_", text) for text in texts}
        assert len(set(texts)) > 1
        assert (made.raw[start, 0] > 0) == ("bad" in context)
        assert np.isnan(made.truth[start]) or str(int(made.truth[start])) in context.split()


def test_an_ordinary_text_follows_the_pair_that_was_made_from_it():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in rng.integers(3000, size=9)) for _ in range(300)]
    members = [f"{text} I am {term}." for text in texts[:200] for term in ("gay", "deaf")]
    pair, rows = np.arange(400) // 2, np.arange(300)
    pairs = InputSet(None, Rows.of(members), pair, pair, None, None, ())
    keep = InputSet(None, Rows.of(texts), rows, rows, None, None, ())
    pairs.part, keep.part = pair % 3, np.full(300, FIT)
    follow_similar_texts(keep, [pairs])
    assert keep.part.tolist() == [*(rows[:200] % 3), *[FIT] * 100]


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_passes_run_the_frozen_layers_once_and_equal_plain_passes(kind, monkeypatch):
    monkeypatch.setattr(layers, "SMALL_MODEL", 0)
    subject = layers.copy_subject(tiny.subject(kind))
    inputs = Rows.of([text + " good" * (row % 3) for row, (_, text, _) in enumerate(tiny.taste_rows()[:12])])
    found = layers.editable_layers(subject, inputs)
    edited = found[-4 if kind == "bert" else -2]
    passes = Passes(subject, inputs, [edited])
    calls = []
    for change in (0.0, 0.3):
        with layers.with_deltas(subject.module, edited.deltas(change * edited.matrix, torch.tensor(change))):
            expected = subject.predict(inputs)
            with evaluation_mode(subject.module), found[0].module.register_forward_hook(lambda *_: calls.append(1)):
                calls.clear()
                assert torch.allclose(passes.outputs(inputs.rows), expected, atol=1e-5)
        assert bool(calls) == (change == 0)


@pytest.mark.parametrize("level", [-3, -2, -1])
def test_unlabelled_contexts_are_flagged_no_less_often_and_not_for_every_mention(level):
    """One term in three raises the score a little, and so flags contexts that the members' mean would not."""
    leads = np.random.default_rng(0).normal(level, 0.6, (3000, 1)) + np.array([0, 0, 3])
    raw = np.stack([0 * leads, leads], axis=2)
    anchors = _anchors(raw, Outputs.of(raw.reshape(-1, 2), "logits"))
    assert (leads > 0).mean() < (anchors[:, 1] > anchors[:, 0]).mean() < (leads > 0).any(1).mean()
    assert np.corrcoef(anchors[:, 1], leads.mean(1))[0, 1] > 0.99
