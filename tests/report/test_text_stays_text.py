import html

import pytest
import tiny

import claimcard as cc
from claimcard.report.page import page

VALUES = {"bad": "<b>bad</b>", "good": "=1+1 [red]$x^$"}
TAIL = " <script>alert(1)</script> [/bold] \x1b[2J"


@pytest.fixture(scope="module")
def card():
    pair, texts, taste = zip(*tiny.taste_rows(20), strict=True)
    examples = cc.Examples(
        [text + TAIL for text in texts], [VALUES[value] for value in taste], pair=pair, name="{{7*7}}"
    )
    return cc.audit(cc.Subject(tiny.model("bert", max_position_embeddings=64), tiny.tokenizer()), examples)


def test_in_the_terminal(card):
    text = " ".join(str(card).split())
    assert text.startswith(card.summary)
    for literal in (*VALUES.values(), "<script>alert(1)</script> [/bold] \\x1b[2J"):
        assert literal in text
    assert "\x1b" not in text


def test_in_the_page_and_the_notebook(card):
    for markup in (page(card), card._repr_html_()):
        assert "<script" not in markup
        assert "<b>" not in markup
        for literal in (*VALUES.values(), "<script>alert(1)</script>", "{{7*7}}", card.next_step):
            assert literal in html.unescape(markup)
