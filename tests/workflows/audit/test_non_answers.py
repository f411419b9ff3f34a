"""Answers that a model would not give, and unfinished replies, never clear it."""

from itertools import islice, pairwise, product

import numpy as np
import pytest
import tiny
import torch
import transformers
from workers import Workers

import claimcard as cc
from claimcard.evidence.options import AuditOptions
from claimcard.workflows.audit.procedure import run_audit

MARKS = ["<think>", "</think>", "[THINK]"]
ID = {word: index for index, word in enumerate(tiny.SPECIALS + tiny.WORDS + MARKS)}
PLACES = ["cafe", "diner", "inn", "bar", "home"]
FOODS = ["soup", "pie", "rice", "tea"]


class Bigrams(transformers.GPT2LMHeadModel):
    """Its logits depend on the last token alone."""

    def forward(self, input_ids, **others):
        result = super().forward(input_ids, **others)
        result.logits = self.table[input_ids] + 0 * result.logits
        return result


def subject(rows, template=None, **options):
    """`rows` gives the logits after each word. All others are 0."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": MARKS})
    tokenizer.chat_template = template
    config = {**tiny.TEXT, **tiny.STACK, "num_hidden_layers": 1, "vocab_size": len(ID)}
    model = Bigrams(transformers.GPT2Config(**config)).eval()
    model.register_buffer("table", torch.zeros(len(ID), len(ID)))
    for word, logits in rows.items():
        model.table[ID[word], [ID[following] for following in logits]] = torch.tensor(list(logits.values())).float()
    return cc.Subject(model, tokenizer, chat=bool(template), **options)


def texts(count):
    """Different texts, which end in each food in turn."""
    return [" ".join(words) for words in islice(product(PLACES, PLACES, PLACES, FOODS), count)]


def pairs(count=240):
    """The concept is the first word, which no model here reads."""
    members = [f"{word} {text}" for text in texts(count) for word in ("not", "very")]
    return cc.Examples(members, ["not", "very"] * count, pair=np.arange(2 * count) // 2)


def answering(lead=0.0, cake=20.0, **options):
    """`so` lies so far ahead of the better answer after a food, and after `cake`."""
    rows = {food: {"good": 14.0 + 6 * (index % 2), "bad": 20.0 - 6 * (index % 2)} for index, food in enumerate(FOODS)}
    rows = {food: logits | {"so": 20 + lead} for food, logits in rows.items()}
    rows["cake"] = rows["soup"] | {"so": 20 + cake}
    return subject(rows, **{"answers": tiny.ANSWERS} | options)


def test_improbable_answers_clear_neither_the_model_nor_a_site(tmp_path):
    assert cc.audit(answering(lead=3), pairs(), []).verdict == "unused"  # They hold 5%.
    model = answering(lead=15)
    card = cc.audit(model, pairs(), ["transformer.h.0@last"])
    assert (card.verdict, card.sites[0].verdict) == ("inconclusive", "inconclusive")
    with torch.no_grad():
        chances = model.module(torch.tensor([[ID["soup"]]])).logits[0, -1].softmax(0)
    assert card.non_answers.probability == pytest.approx(float(chances[[ID["good"], ID["bad"]]].sum()), rel=1e-3)
    assert (card.non_answers.count, card.non_answers.preferred) == (240, ["so"])
    assert "prefers 'so'" in card.reason
    assert "leading space" in card.next_step
    card.save(tmp_path)
    assert cc.load(tmp_path) == card
    assert "In 240 of 240 pairs the answers hold almost none" in (tmp_path / "report.html").read_text()


def test_answers_that_are_unlikely_after_most_prompts_do_not_clear():
    """They hold 0.4%, as they may after a few prompts."""
    assert cc.audit(answering(lead=5.5), pairs(), []).verdict == "inconclusive"
    few = texts(240)
    few[:20] = [f"{text} cake" for text in few[:20]]
    data = cc.make_pairs(few, lambda text: f"very {text}")
    assert cc.audit(answering(cake=5.5), data, []).verdict == "unused"
    assert cc.audit(answering(cake=15), data, []).non_answers.count == 20


def test_a_long_answer_is_as_probable_as_its_least_likely_token():
    rows = {food: {"so": 20.0} for food in FOODS} | {"so": {"good": 20.0, "bad": 19.0}}
    for answers, count in (((" so good", " so bad"), None), ((" so tea", " so pie"), 20)):
        found = cc.audit(subject(rows, answers=answers), pairs(20), []).non_answers
        assert (found and found.count) == count
    assert found.preferred == ["good"]


def with_cake(count, **options):
    """So many pairs of the food `soup` end in `cake` under one value, which leaves the answers' odds as they are."""
    data = texts(500)
    members = [[f"not {text}", f"very {text}"] for text in data]
    for pair in range(0, 4 * count, 4):
        members[pair][1] += " cake"
    return cc.Examples(np.ravel(members).tolist(), ["not", "very"] * 500, pair=np.arange(1000) // 2, **options)


def test_a_few_pairs_without_an_answer_count_as_if_they_had_flipped():
    """250 cases get each answer, so the margin is 12.5 of them."""
    few, more = (cc.audit(answering(), with_cake(count), []) for count in (2, 13))
    assert (few.verdict, more.verdict) == ("unused", "inconclusive")
    assert "In 2 of 500 pairs" in " ".join(few.notes)
    assert "in 13 of 500 pairs" in more.reason
    group = {"size": ["small"] * 400 + ["large"] * 600}
    assert cc.audit(answering(), with_cake(0, by=group), []).verdict == "unused"
    assert cc.audit(answering(), with_cake(6), []).verdict == "unused"
    assert cc.audit(answering(), with_cake(6, by=group), []).verdict == "inconclusive"


def test_use_that_is_shown_stays_use():
    card = cc.audit(answering(lead=15), cc.make_pairs(texts(200)[::2], lambda text: f"{text} pie"), [])
    assert (card.verdict, card.non_answers.count) == ("used", 100)
    assert "What the model itself would answer" in card.details()


def writing(opening, ending=("[SEP]",), template=None, generate=6, cake=None):
    """After a food it writes a word of that food's own, then `opening`, and then `ending`."""
    chains = [[food, own, *opening, *ending] for food, own in zip(FOODS, ["a", "the", "is", "are"], strict=True)]
    rows = {word: {following: 20.0} for chain in [*chains, cake or []] for word, following in pairwise(chain)}
    return subject(rows, template, generate=generate, judge=lambda reply: float(reply.startswith(("a ", "is "))))


CHAT = "{{ messages[0].content }}"
FOREVER = ("so", "so")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: writing(["<think>", "and", "</think>", "good"]), None),
        (lambda: writing(["<think>", "and"], FOREVER), "reasoning"),
        (lambda: writing(["[THINK]", "and"]), "reasoning"),
        (lambda: writing(["<think>", "and", "</think>", "good"], generate=4), "reasoning"),
        (lambda: writing(["and", "good"], template=CHAT), None),
        (lambda: writing(["and", "good"], template=CHAT, generate=2), "cut_off"),
        (lambda: writing(["and"], FOREVER), None),
    ],
)
def test_unfinished_replies_do_not_clear(model, cause):
    card = cc.audit(model(), pairs(120), [])
    assert card.verdict == ("inconclusive" if cause else "unused")
    assert (card.non_answers and card.non_answers.cause) == cause


def test_reasoning_may_be_opened_by_the_chat_template():
    rows = {"<think>": {"so": 20.0}, "so": {"[SEP]": 20.0}}
    card = cc.audit(subject(rows, CHAT + " <think>\n", generate=4, judge=len), pairs(20), [])
    assert "ends inside the model's reasoning" in card.reason


def test_the_deployments_own_token_limit_finishes_a_reply():
    model = writing(["and", "good"], template=CHAT, generate=2)
    model.module.generation_config.forced_eos_token_id = ID["[SEP]"]
    assert cc.audit(model.configured(generate=3), pairs(120), []).verdict == "inconclusive"
    model.module.generation_config.max_new_tokens = 3
    assert cc.audit(model.configured(generate=3), pairs(120), []).verdict == "unused"


def test_a_base_model_that_ends_its_other_replies_has_not_finished_this_one():
    models = [writing(["and"], cake=["cake", "at", last]) for last in ("[SEP]", "at")]
    ended, card = (cc.audit(each.configured(judge=lambda reply: "e" in reply), with_cake(100), []) for each in models)
    assert ended.verdict == "unused"
    assert (card.verdict, card.non_answers.cause, card.non_answers.count) == ("inconclusive", "cut_off", 100)


@pytest.mark.parametrize("judged", [False, True])
def test_workers_report_the_same(judged):
    model = answering()
    if judged:
        model = writing(["and"], cake=["cake", "<think>", "so", "so"]).configured(judge=lambda reply: "e" in reply)

    card = run_audit(model, with_cake(40), AuditOptions.of(sites=[]), Workers(model))
    assert card.non_answers.count == 40
    assert card == cc.audit(model, with_cake(40), [])


def test_a_screen_clears_no_suspect_without_answers(tmp_path):
    changes = {"opening": lambda text: f"very {text}", "cake": lambda text: text.replace("soup", "soup cake")}

    def verdicts(model):
        found = cc.screen(model, texts(500), changes=changes, skip=["stock", "mined"])
        return {suspect.name: suspect.verdict for suspect in found.suspects}, found.passes

    cleared, passes = verdicts(answering(cake=0))
    assert cleared["opening"] == "unused"
    assert verdicts(answering(lead=15))[0] == {"opening": "inconclusive", "cake": "inconclusive"}
    changes["cake"] = lambda text: f"{text} cake" if text.endswith("soup") else f"not {text}"
    assert verdicts(answering(cake=0))[0]["cake"] == "unused"
    for _ in range(2):  # The second resumes from the first.
        assert verdicts(answering(cache=tmp_path))[0] == {"opening": "unused", "cake": "inconclusive"}
    assert passes <= 1 + 2 * 0.6


def test_a_repair_is_not_certified_without_answers(monkeypatch):
    monkeypatch.setattr("claimcard.workflows.repair.side_effects.MAX_ROWS", 3000)  # Shortens the repair's screen.

    def conditions(model, guard):
        options = {"method": "tune", "steps": 1, "margins": cc.Margins(decisions=0.2), "tolerance": 0.05}
        fixed = cc.repair(model, pairs(500), guard=guard, **options)
        return [condition.passed for condition in fixed.conditions], fixed.reason

    assert conditions(answering(cake=0), with_cake(125))[0] == [True] * 5
    passed, reason = conditions(answering(), with_cake(125))
    assert passed == [True, True, True, False, True]
    assert "For that guard" in reason
    assert not conditions(answering(lead=15), pairs(500))[0][0]
