"""Texts that are too long, against the tokenizer's own truncation."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from tokenizers import processors
from torch.testing import assert_close

import claimcard as cc

LONG = "the soup was good " + "and so very " * 12 + "not bad"  # 42 tokens, and the models take 32.
TEXTS = ["the pie is", LONG, "a cake at the inn was not quite good today"]


def pair_tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def saved_to_truncate(folder, **truncation):
    pair_tokenizer().save_pretrained(folder)
    stored = json.loads((folder / "tokenizer.json").read_text())
    stored["truncation"] = {"direction": "Right", "strategy": "LongestFirst", "stride": 0} | truncation
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    return transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def plain(model, tokenizer, items, **options):
    parts = [[item] if isinstance(item, str) else item for item in items]
    return torch.cat([model(**tokenizer(*each, return_tensors="pt", **options)).logits for each in parts])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("items", [TEXTS, [(text, "a tea is so") for text in TEXTS]])
def test_texts_are_cut_as_the_tokenizer_cuts_them(side, items):
    model, tokenizer = tiny.model("bert"), pair_tokenizer()
    tokenizer.truncation_side = side
    found = cc.Subject(model, tokenizer, truncate=10).predict(items)
    assert_close(found, plain(model, tokenizer, items, truncation=True, max_length=10))


def test_a_tokenizer_that_was_saved_to_truncate_does_so_and_is_left_as_it_was(tmp_path):
    model = tiny.model("bert")
    tokenizer = saved_to_truncate(tmp_path, max_length=32, direction="Left", strategy="OnlySecond")
    before = tokenizer.backend_tokenizer.to_str()
    pairs = [("the tea is " * 7, text) for text in TEXTS]
    found = cc.Subject(model, tokenizer).predict(pairs)
    assert tokenizer.backend_tokenizer.to_str() == before
    assert_close(found, plain(model, tokenizer, pairs, truncation="only_second", max_length=32))
    with pytest.raises(cc.InputError, match="cannot be truncated to 32"):
        cc.Subject(model, tokenizer).predict([(LONG, "the tea")])


def test_a_shorter_saved_length_cuts_no_text_that_fits(tmp_path):
    model, tokenizer = tiny.model("bert"), saved_to_truncate(tmp_path, max_length=8)
    subject = cc.Subject(model, tokenizer)
    assert_close(subject.predict(TEXTS[::2]), plain(model, tokenizer, TEXTS[::2]))
    assert_close(subject.predict(TEXTS[:2]), plain(model, tokenizer, TEXTS[:2], truncation=True, max_length=8))
    with pytest.raises(cc.InputError, match="truncate=8 or truncate=32"):
        subject.predict(TEXTS)
    assert "saved to truncate at 8" in " ".join(cc.audit(subject, tiny.taste_examples(10), []).notes)


def test_answers_spans_and_replies_follow_a_prompt_that_is_cut_from_the_left():
    subject, path = tiny.subject("llama", truncate=6), "model.layers.1"
    subject.tokenizer.truncation_side = "left"
    kept = " ".join(LONG.split()[-6:])
    states, scores = tiny.by_hand(subject, kept, path)
    data = cc.Examples([LONG, LONG], [0, 1], spans={"word": ["not", "not"]})
    assert_close(subject.predict(data)[0], scores)
    assert_close(subject.capture(data, [f"{path}@word"])[f"{path}@word"][0], states[4])
    assert subject.generate(LONG, max_new_tokens=4) == tiny.subject("llama").generate(kept, max_new_tokens=4)
    with pytest.raises(cc.InputError, match="Truncation removes the span 'soup'"):
        subject.predict(cc.Examples([LONG, LONG], [0, 1], spans={"word": ["soup", "soup"]}))


@pytest.mark.parametrize(
    ("kind", "options", "inputs", "words"),
    [
        ("bert", {}, [LONG], "truncate=32"),
        ("bert", {"truncate": 40}, [LONG], "truncate=32"),
        ("gpt2", {"truncate": 32, "answers": (" very good", " bad")}, [LONG], "truncate=31"),
        ("bert", {"truncate": 2}, [LONG], "cannot be truncated"),
        ("bert", {"truncate": 1}, [LONG], "cannot be truncated"),
        ("bert", {"truncate": True}, [LONG], "number of tokens"),
        ("bert", {"truncate": 4}, torch.full((2, 6), 7), "applies only to texts"),
        ("bert", {"truncate": 4, "preprocess": list}, [LONG], "your own code"),
        ("masked", {"truncate": 8, "answers": ("good", "bad")}, [LONG + " [MASK]"], r"removes the \[MASK\]"),
    ],
)
def test_what_cannot_be_cut_is_refused(kind, options, inputs, words):
    with pytest.raises(cc.InputError, match=words):
        tiny.subject(kind, **options).predict(inputs)


def taste_frame(pairs, hidden):
    """The first pair is long after its word, and the next `hidden` pairs before it."""
    frame = pd.DataFrame(tiny.taste_rows(pairs), columns=["pair", "text", "taste"])
    frame.loc[:1, "text"] += " " + LONG
    frame.loc[2 : 1 + 2 * hidden, "text"] = LONG + " " + frame.text
    return frame


def test_a_suite_truncates_and_the_card_counts_the_rows(command, tmp_path):
    model, tokenizer, frame = tiny.model("bert"), pair_tokenizer(), taste_frame(20, hidden=2)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    frame.to_csv("data.csv", index=False)
    keys = 'model = "model"\ndata = "data.csv"\ninput = "text"\nconcept = "taste"\npair = "pair"\nno_sites = true'
    for value, status in (("true", 2), ("0", 2), ("16", 0)):
        audit = f'[[audit]]\n{keys}\ntruncate = {value}\nexpect = ["used", "conditional", "inconclusive"]'
        (tmp_path / "suite.toml").write_text(audit)
        assert command("audit", "suite.toml", "--out", "out")[0] == status
    card = cc.load(next(tmp_path.glob("out/*/card.json")))
    margins = plain(model, tokenizer, frame.text, truncation=True, max_length=16).diff().view(-1, 2)
    assert card.input_effect.mean == pytest.approx(np.delete(margins.diff().numpy(), [1, 2]).mean(), abs=1e-5)
    assert (card.truncated_rows, card.pairs) == (6, 18)
    assert "6 row(s) were truncated to 16 tokens" in " ".join(card.notes)


def test_a_change_that_truncation_removes_is_never_cleared():
    subject, frame = tiny.subject("bert", truncate=16), taste_frame(120, hidden=110)
    with pytest.raises(cc.InputError, match="truncation removes the difference"):
        cc.audit(subject, cc.Examples(frame.text, frame.taste, pair=frame.pair), [])
    texts = [f"{text} {LONG}" for _, text, _ in tiny.taste_rows(120)]
    changes = {"ending": lambda text: text + " today", "opening": lambda text: "today " + text}
    found = cc.screen(subject, texts, changes=changes, skip=["stock", "mined"])
    assert [suspect.name for suspect in found.suspects] == ["opening"]
    assert "truncation removes the change" in found.not_tried["ending"]


def test_a_reply_that_is_too_long_for_its_judge_is_cut_and_counted(tmp_path):
    judge, tokenizer = tiny.model("bert", max_position_embeddings=6), pair_tokenizer()
    judge.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    subject = cc.Subject(tiny.model("llama"), tiny.tokenizer(), generate=8, judge=str(tmp_path))
    data = tiny.taste_examples(10)
    replies = subject.generate(data, max_new_tokens=8)
    expected = plain(judge, tokenizer, replies, truncation=True, max_length=6).softmax(1)[:, 1]
    assert_close(subject.predict(data)[:, 0].float(), expected)
    assert cc.audit(subject, data, []).truncated_replies == sum(len(reply.split()) > 4 for reply in replies) > 0
