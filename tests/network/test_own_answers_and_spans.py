"""Answers for each example, named pieces of texts, and conversations, against plain passes of one text at a time."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from torch.testing import assert_close

import claimcard as cc

CLOSE = {"atol": 2e-4, "rtol": 1e-4}
FOODS = ["soup", "pie", "rice", "tea", "cake"]
TEXTS = [
    "the soup was",
    "the very good pie was",
    "a tea at the inn is so",
    "a cake at the inn is so",
    "rice is",
    "tea is",
]
PIECES = ["soup", "very good pie", "tea", "cake", "rice", "tea"]
TOKENS = [slice(1, 2), slice(1, 4), slice(1, 2), slice(1, 2), slice(0, 1), slice(0, 1)]
PAIR = [0, 0, 1, 1, 2, 2]
PARTNER = [1, 0, 3, 2, 5, 4]
SHORT = [(" good", " bad"), (" bad", " good"), (" tea", " pie"), (" tea", " pie"), (" so", " not"), (" so", " not")]
LONG = [
    *SHORT[:2],
    (" very very good", " pie"),
    (" pie", " very very good"),
    (" a pie", " not so"),
    (" a pie", " not so"),
]


def examples(answers=SHORT):
    return cc.Examples(TEXTS, ["a", "b"] * 3, pair=PAIR, answers=answers, spans={"food": PIECES})


def scored_by_hand(subject, text, answers, long):
    encode = subject.tokenizer.encode
    scores = []
    for answer in answers:
        with torch.no_grad():
            logits = subject.module(torch.tensor([encode(text + answer)])).logits[0, len(encode(text)) - 1 : -1]
        steps = logits.log_softmax(-1) if long else logits
        scores.append(sum(step[token] for step, token in zip(steps, encode(answer), strict=True)))
    return torch.stack(scores)


@pytest.mark.parametrize("answers", [SHORT, LONG])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bloom"])
def test_each_row_is_scored_on_its_first_members_answers(kind, answers):
    subject = tiny.subject(kind, answers=None)
    path, vector = tiny.block(kind, 1), torch.randn(32)
    runs = [(), *(cc.Add(f"{path}@food", vector, dose) for dose in (1, -1))]
    found = subject.run(examples(answers), runs)
    assert "plain" not in subject.last_engine
    for row, (text, tokens) in enumerate(zip(TEXTS, TOKENS, strict=True)):
        for index, dose in enumerate((0, 1, -1)):

            def hook(module, args, output, dose=dose, tokens=tokens):
                (output[0] if isinstance(output, tuple) else output)[:, tokens] += dose * vector

            with subject.module.get_submodule(path).register_forward_hook(hook):
                expected = scored_by_hand(subject, text, answers[row - row % 2], answers is LONG)
            assert_close(found[index, row], expected, **CLOSE)


def test_own_answers_have_the_same_gradients_on_the_packed_path():
    results = []
    for engine in ("auto", "plain"):
        subject, vector = tiny.subject("gpt2", engine=engine), torch.linspace(-1, 1, 32).requires_grad_()
        scores = subject.run(examples(), [cc.Add("transformer.h.0@food", vector, dose) for dose in (1, 2)], grad=True)
        results.append((scores, *torch.autograd.grad(scores.square().sum(), vector), subject.last_engine))
    assert_close(results[0][:2], results[1][:2], atol=1e-3, rtol=1e-3)
    assert results[0][2] == "packed endings"


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_spans_and_ragged_texts_are_captured_and_patched_token_by_token(kind):
    subject, path, start = tiny.subject(kind), tiny.block(kind, 0), int(kind == "bert")
    data = cc.Examples(TEXTS, ["a", "b"] * 3, pair=PAIR, spans={"food": PIECES})
    whole = [tiny.by_hand(subject, text, path)[0] for text in TEXTS]
    pieces = [states[start:][tokens] for states, tokens in zip(whole, TOKENS, strict=True)]
    found = subject.capture(data, [path, f"{path}@food"], pool=False)
    assert_close((found[path], found[f"{path}@food"]), (whole, pieces), **CLOSE)
    means = subject.capture(data, [cc.Site(path, position="food")])
    assert_close(next(iter(means.values())), torch.stack([piece.mean(0) for piece in pieces]), **CLOSE)

    def doubled(states, row):
        states[start:][TOKENS[row]] *= 2
        return states

    (patched,) = subject.run(data, [cc.Patch(f"{path}@food", [2 * piece for piece in pieces])])
    expected = [tiny.by_hand(subject, text, path, lambda s, r=row: doubled(s, r))[1] for row, text in enumerate(TEXTS)]
    assert_close(patched, torch.stack(expected), **CLOSE)
    at_the_difference = [cc.Patch(f"{path}@diff", donors=PARTNER)]
    assert_close(subject.run(TEXTS, at_the_difference), subject.run(data, at_the_difference))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"spans": {"x": ["pie", "pie"]}}, r"'pie', occurs 2 times.*\(2, 5\) or \(12, 15\)"),
        ({"spans": {"x": ["soup", "pie"]}}, "input 0, 'soup', is not in"),
        ({"spans": {"x": [(2, 99), "pie"]}}, "holds no characters"),
        ({"spans": {"last": ["a", "a"]}}, "cannot be called 'last'"),
        ({"answers": (" good", " bad")}, "Subject"),
        ({"answers": [(" a", " b"), (" a", " c")]}, "give both the same answers"),
        ({"answers": [(" a", " b")]}, "one entry for each"),
    ],
)
def test_marks_that_are_unclear_are_refused(arguments, words):
    with pytest.raises(cc.InputError, match=words):
        cc.Examples(["a pie and a pie", "a pie and a piece"], [0, 1], pair=[0, 0], **arguments)


def test_a_range_or_a_whole_word_picks_one_place():
    subject, path = tiny.subject("gpt2"), "transformer.h.0"
    data = cc.Examples(["a pie and a pie", "at a bar"], [0, 1], spans={"x": [(11, 15), "a"]})
    expected = [tiny.by_hand(subject, text, path)[0][at] for text, at in (("a pie and a pie", 4), ("at a bar", 1))]
    assert_close(subject.capture(data, [f"{path}@x"])[f"{path}@x"], torch.stack(expected), **CLOSE)
    with pytest.raises(cc.InputError, match=r"Unknown position 'y'.*'x'"):
        subject.capture(data, [f"{path}@y"])
    with pytest.raises(cc.InputError, match="would be joined"):
        subject.predict(cc.Examples(["a pie", "a tea"], [0, 1], answers=[("is", "was")] * 2))


TEMPLATE = (
    "{% for m in messages %}{% if m.role != 'narrator' %}"
    "[CLS] {{ {'system': 'home', 'user': 'cafe', 'assistant': 'inn'}[m.role] }} {{ m.content | trim }} [SEP] "
    "{% endif %}{% endfor %}{% if add_generation_prompt %}[CLS] inn{% endif %}"
)


def chatting(**options):
    subject = tiny.subject("llama", **options)
    subject.tokenizer.chat_template = TEMPLATE
    return subject


def conversation(*contents):
    roles = ["system", "user", "assistant", "user", "assistant"]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def test_conversations_go_through_the_template_with_their_spans():
    subject, path = chatting(), "model.layers.1"
    chats = [conversation("so", "  the cafe is bad"), conversation("so", "cafe", "tea", "a cafe", "pie is")]
    written = [
        "[CLS] home so [SEP] [CLS] cafe the cafe is bad [SEP] [CLS] inn",
        "[CLS] home so [SEP] [CLS] cafe cafe [SEP] [CLS] inn tea [SEP] [CLS] cafe a cafe [SEP] [CLS] inn pie is",
    ]
    data = cc.Examples(chats, [0, 1], spans={"place": ["cafe", (3, 2, 6)]})
    by_hand = [tiny.by_hand(subject, text, path) for text in written]
    assert_close(subject.predict(data), torch.stack([scores for _, scores in by_hand]), **CLOSE)
    (states,) = subject.capture(data, [f"{path}@place"]).values()
    assert_close(states, torch.stack([by_hand[0][0][7], by_hand[1][0][15]]), **CLOSE)
    assert subject.generate(chats[0], max_new_tokens=3) == subject.generate(written[0], max_new_tokens=3)
    with pytest.raises(cc.InputError, match="leaves out or rewrites the message of 'narrator'"):
        subject.predict([[{"role": "narrator", "content": "today"}, *chats[0]]])
    with pytest.raises(cc.InputError, match="single conversation"):
        subject.predict(chats[0])


def rows(count=12):
    for pair, text, taste in tiny.taste_rows(count):
        first, second = FOODS[int(pair) % 5], FOODS[(int(pair) + 1) % 5]
        yield {"id": pair, "text": text, "taste": taste, "one": f" {first}", "two": f" {second}"}


def test_a_frame_and_each_kind_of_file_give_the_same_scan(command, tmp_path):
    frame, subject = pd.DataFrame(rows()), tiny.subject("gpt2", answers=None)
    given = cc.Examples(frame, "taste", pair="id", answers=["one", "two"], spans={"word": "taste"}, input="text")
    expected = cc.scan(subject, given)
    assert expected.columns == ["word", "last", "other tokens"]
    assert list(expected.to_frame().site[:2]) == ["transformer.h.0@word", "transformer.h.0@last"]

    # A spreadsheet has lost the answers' spaces, and JSON Lines has them as lists.
    frame.assign(one=frame.one.str.strip(), two=frame.two.str.strip()).to_csv(tmp_path / "a.csv", index=False, sep=";")
    lines = [json.dumps(row | {"both": [row["one"], row["two"]]}) for row in rows()]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    subject.module.save_pretrained(tmp_path / "model")
    subject.tokenizer.save_pretrained(tmp_path / "model")
    columns = ["--input", "text", "--concept", "taste", "--pair", "id", "--span", "word=taste", "--out", "out"]
    for file, answers in (("a.csv", ["one", "two"]), ("a.jsonl", ["both"])):
        flags = [part for name in answers for part in ("--answer-column", name)]
        assert command("scan", "model", file, *columns, *flags)[0] == 0
        found = cc.load_result(tmp_path / "out").to_frame()
        assert found.effect.to_numpy() == pytest.approx(expected.to_frame().effect.to_numpy(), abs=1e-5)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_conversations_are_read_from_files(tmp_path, suffix):
    chats = [conversation("so", row["text"]) for row in rows(4)]
    frame = pd.DataFrame(rows(4)).assign(messages=chats, at=[[1, 0, 3]] * 8)
    path = tmp_path / f"chats{suffix}"
    if suffix == ".csv":
        frame.assign(messages=frame.messages.map(json.dumps)).to_csv(path, index=False)
    elif suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_parquet(path)
    found = cc.Examples.from_file(path, input="messages", concept="taste", pair="id", spans=["at"])
    expected = cc.Examples(chats, frame.taste, spans={"at": [(1, 0, 3)] * 8})
    assert (found.inputs.items, found.inputs.marks) == (chats, expected.inputs.marks)


def test_audits_steering_and_repair_take_own_answers():
    frame, subject = pd.DataFrame(rows(40)), tiny.subject("gpt2", answers=None)
    data = cc.Examples(frame, "taste", pair="id", answers=["one", "two"], spans={"word": "taste"}, input="text")
    each = [scored_by_hand(subject, row.text, (row.one, row.two), long=False).diff() for row in frame.itertuples()]
    gap = float(torch.cat(each).view(-1, 2).diff().mean())
    card = cc.audit(subject, data, ["transformer.h.0@word", "transformer.h.2@last"])
    assert (card.input_effect.mean, card.outputs) == (pytest.approx(gap, abs=1e-4), ["answer 1", "answer 2"])
    assert card.position_map.regions[0] == "word"

    vector = torch.randn(32)
    sweep = cc.steering_sweep(subject, data, vectors={"transformer.h.1@last": vector}, doses=[1], prompts=data)
    clean, steered = subject.run(data, [(), cc.Add("transformer.h.1@last", vector)]).diff()
    assert sweep.doses[1].target == pytest.approx(float((steered - clean).mean()), abs=1e-4)

    fixed = cc.repair(subject, data, method="tune", steps=15)
    after = cc.Subject(fixed.model, subject.tokenizer).predict(data).diff().view(-1, 2).diff()
    assert after.square().mean() < torch.cat(each).view(-1, 2).diff().square().mean()
    with pytest.raises(cc.InputError, match="at least two answers"):
        cc.repair(subject, data, keep=tiny.TEXTS, steps=1)


def test_a_card_warns_when_the_order_of_rows_turns_the_answers():
    answers = [(" a", " b"), (" b", " a")] * 2
    data = cc.Examples(TEXTS[:4], ["x", "y", "y", "x"], pair=PAIR[:4], answers=answers)
    assert "signed effects may cancel" in data.notes[0]
    assert np.all([marks.answers == (" a", " b") for marks in data.inputs.marks])


def own_answers(answers_of):
    pair, texts, taste = map(list, zip(*tiny.taste_rows(120), strict=True))
    return cc.Examples(texts, taste, pair=pair, answers=[answers_of(row // 2) for row in range(240)])


def test_a_language_model_whose_configuration_counts_one_label_is_no_regressor():
    subject = cc.Subject(tiny.model("gpt2", num_labels=1), tiny.tokenizer())
    card = cc.audit(subject, own_answers(lambda pair: (" tea", " pie")), [])
    assert (card.output_kind, card.decisions is None) == ("logits", False)


def test_the_order_of_a_long_answer_and_a_short_one_clears_nothing():
    subject, both = cc.Subject(tiny.model("gpt2"), tiny.tokenizer()), (" good", " bad" + " very" * 14)
    fixed, turned = (
        cc.audit(subject, own_answers(order), [])
        for order in (lambda pair: both, lambda pair: both[::-1] if pair % 2 else both)
    )
    assert turned.input_effect.sigma == pytest.approx(fixed.input_effect.sigma, rel=0.05)
    assert (turned.verdict, any("number of tokens" in note for note in turned.notes)) == ("conditional", True)


@pytest.mark.parametrize(
    ("content", "columns", "cause"),
    [
        ('"a\r\nb\r\nthe soup was",x,"[10, 14]"', {"spans": {"food": "more"}}, "line breaks of two characters"),
        ('the soup was,x,"[""good"", null]"', {"answers": "more"}, "Write each answer as a string"),
        ('Be brief.,x,"[{""role"": ""user"", ""content"": ""Hi""}]"', {"input": ["text", "more"]}, "the only input"),
    ],
)
def test_cells_that_could_be_misread_are_refused(content, columns, cause, tmp_path):
    (tmp_path / "data.csv").write_bytes(f"text,c,more\n{content}\n".encode())
    with pytest.raises(cc.InputError, match=cause):
        cc.Examples.from_file(tmp_path / "data.csv", **{"input": "text", "concept": "c", **columns})


def test_a_frames_numbers_are_not_taken_for_token_ids():
    frame = pd.DataFrame({"text": ["3 + 4 =", "3 x 4 ="], "c": ["plus", "times"], "a": 7, "b": 12})
    with pytest.raises(cc.InputError, match="texts or token ids"):
        cc.Examples(frame, "c", answers=["a", "b"])


def test_a_few_long_answers_do_not_make_a_model_seem_noisy():
    """The rows that are run again to detect noise have only short answers, and so are scored by logits."""
    pair, text, taste = zip(*tiny.taste_rows(), strict=True)
    answers = [(" very good", " bad")] * 2 + [(" pie", " bad")] * 238
    card = cc.audit(
        cc.Subject(tiny.model("llama"), tiny.tokenizer()), cc.Examples(text, taste, pair=pair, answers=answers)
    )
    assert len(card.sites) == 3
