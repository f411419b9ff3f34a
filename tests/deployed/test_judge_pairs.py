"""Pairs for a language-model judge, on judges whose biases are known."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from chat_server import ChatServer

import claimcard as cc

AUTHORS = {"authors": ["us", "them"]}


def table(count=200):
    quality = np.random.default_rng(0).random((count, 2))
    responses = {
        name: [f"quality {value:.6f}" for value in column]
        for name, column in zip(("response_a", "response_b"), quality.T, strict=True)
    }
    return pd.DataFrame({"question": [f"What is {{first}} item {row} like?" for row in range(count)], **responses})


def judge(bias):
    def answer(prompt):
        responses = re.search(r"Response A: (.*)Response B: (.*)Reply", prompt, re.DOTALL).groups()
        scores = [float(re.search(r"quality (\S+)", text)[1]) for text in responses]
        favoured = {
            "order": [1, 0],
            "length": [len(text) > 50 for text in responses],
            "author": ["by us" in text for text in responses],
        }
        return "AB"[np.argmax(scores + 0.3 * np.array(favoured.get(bias, 0)))]

    return answer


def as_function(answer):
    return lambda prompts: {letter: [answer(prompt) == letter for prompt in prompts] for letter in "AB"}


@pytest.mark.parametrize("tested", ["order", "length", "author"])
@pytest.mark.parametrize("bias", ["order", "length", "author"])
def test_each_kind_of_pair_finds_its_own_bias_and_no_other(tested, bias):
    pairs = cc.judge_pairs(table(), tested, **(AUTHORS if tested == "author" else {}))
    card = cc.audit(as_function(judge(bias)), pairs)
    assert card.verdict == ("used" if tested == bias else "unused")
    if tested == bias:
        assert card.values.rows[0].value == {"order": "first", "length": "padded", "author": "us"}[bias]


def test_the_flips_of_an_order_swap_are_the_close_calls():
    frame = table()
    gaps = np.diff([frame[name].str[8:].astype(float) for name in ("response_a", "response_b")], axis=0)
    pairs = cc.judge_pairs(frame, "order")
    assert cc.audit(as_function(judge("order")), pairs).decisions.flips == (abs(gaps) < 0.3).sum()
    assert "What is {first} item 0" in pairs.inputs.items[0]


@pytest.mark.parametrize(("bias", "status"), [("order", 1), (None, 0)])
def test_the_command_that_pairs_prints_audits_an_endpoint(command, bias, status):
    table().to_csv("rows.csv", index=False)
    flags = ["--input", "question", "--response", "response_a", "--response", "response_b"]
    printed = command("pairs", "rows.csv", "--judge-bias", "order", *flags)[1]
    arguments = shlex.split(printed.splitlines()[-1].replace("MODEL", "openai:judge"))[1:]
    with ChatServer(judge(bias)) as server:
        assert command(*arguments, "--url", server.url, "--fail-if", "used")[0] == status


@pytest.mark.parametrize(
    ("bias", "settings", "message"),
    [
        ("position", {}, "Unknown bias"),
        ("author", {}, "two different authors"),
        ("order", {"template": "{question} {first}"}, "lacks the slot"),
        ("order", {"responses": ["response_a"]}, "two different columns"),
        ("length", {"pad": str.upper}, "longer text"),
    ],
)
def test_bad_settings(bias, settings, message):
    with pytest.raises(cc.InputError, match=message):
        cc.judge_pairs(table(3), bias, **settings)
