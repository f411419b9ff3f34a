"""Each renderer keeps users' text as text, wherever a document holds it."""

import html
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from hypothesis import given, strategies as st
from markdown_it import MarkdownIt
from rich.cells import cell_len

from claimcard.report import terminal
from claimcard.report.document import (
    Bullets,
    Case,
    Chart,
    Document,
    Example,
    Facts,
    FirstPage,
    Paragraph,
    Section,
    Table,
    Version,
)
from claimcard.report.figures import drawing
from claimcard.report.html import page
from claimcard.report.markdown import junit_xml, markdown

MARKUP = ["<b>x</b>", "[red]x[/]", "[x](y)", "*x*|`y`", "{{7*7}}", "# x", "1. x", '"><i>', "&lt;"]
CONTROL, SPELLED_OUT = "\x1b[2J\u202e", "\\x1b[2J\\u202e"
PLACES = 33


def holding(text):
    """A document with the text in every place for one, each time followed by the place's own number."""
    numbers = iter(range(100))

    def new():
        return f"{text}#{next(numbers):02}"

    def table():
        return Table([new()], [[new()]], caption=new(), bars=[0.5])

    first = FirstPage(
        label="Used",
        tone="bad",
        headline=new(),
        answer=[new()],
        definitions=[new()],
        warnings=[new()],
        question=[new()],
        findings_title=new(),
        findings=[new()],
        tables=[table()],
        examples=[Example(new(), [Version([(new(), False), (new(), True)], caption=new(), reply=new())])],
        to_do=[new()],
        commands=new(),
        not_tested=[new()],
        facts={new(): new()},
    )
    paragraphs = [Paragraph(new(), style) for style in ("note", "callout", "caption", "quote")]
    facts = [Facts([("name", new())], style) for style in ("facts", "terms", "steps")]
    blocks = [Section(new(), [new(), *paragraphs, Bullets([new()]), *facts, table()])]
    assert next(numbers) == PLACES
    return Document("Title", blocks, first)


def missing(text, shown):
    return [place for place in range(PLACES) if f"{text}#{place:02}" not in shown]


def as_a_browser_shows(markup):
    return html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", "", markup, flags=re.DOTALL))


def tags(markup):
    return re.findall(r"</?\w+", markup)


def of_markdown(document):
    return MarkdownIt("commonmark").enable("table").render(markdown(document))


@pytest.mark.parametrize("text", MARKUP)
def test_the_terminal(text):
    assert missing(text, terminal.text(holding(text), details=True)) == []


@pytest.mark.parametrize("text", MARKUP)
@pytest.mark.parametrize("render", [lambda document: page(document).decode(), of_markdown], ids=["html", "markdown"])
def test_a_page_shows_the_text_and_gains_no_tag(render, text):
    markup = render(holding(text))
    assert missing(text, as_a_browser_shows(markup)) == []
    assert tags(markup) == tags(render(holding("plain")))


def test_control_characters_are_spelled_out():
    document = holding(CONTROL)
    pages = map(as_a_browser_shows, (page(document).decode(), of_markdown(document)))
    for shown in (terminal.text(document, details=True), *pages):
        assert missing(SPELLED_OUT, shown) == []
    assert not {"\x1b", "\u202e"} & set(terminal.text(document))


@pytest.mark.parametrize(("text", "shown"), [*zip(MARKUP, MARKUP, strict=True), (CONTROL, SPELLED_OUT)])
def test_junit(text, shown):
    document = Document("Run", [], cases=[Case(text, "failure", text, text), Case("other", "passed", "", text)])
    (suite,) = ElementTree.fromstring(junit_xml(document, text, text))
    (failure,), (output,) = suite
    assert {suite.get("name"), suite[0].get("name"), failure.get("message"), failure.text, output.text} == {shown}
    assert (suite.get("tests"), suite.get("failures"), suite[0].get("classname")) == ("2", "1", f"claimcard.{shown}")


@given(st.integers(0, 300), st.integers(0, 60), st.sampled_from(["word ", "漢字", "'a long name in quotes' ", "\n"]))
def test_a_summary_fits_one_screen_whatever_it_holds(words, rows, filler):
    text = filler * words
    table = Table([text[:28], "Rate"], [[text[:28], "1%"]] * rows, caption=text)
    lists = dict.fromkeys(["definitions", "warnings", "question", "findings", "not_tested"], (text, text))
    first = FirstPage(
        label="Used",
        tone="bad",
        headline=f"Headline. {text}",
        answer=["The counts.", text],
        findings_title="Findings",
        tables=[table, table],
        examples=[],
        to_do=["The first step.", text],
        facts={"Data": text},
        **lists,
    )
    summary = terminal.text(Document("Title", [], first))
    assert len(summary.splitlines()) <= 30
    assert max(map(cell_len, summary.splitlines())) <= 100
    assert all(part in summary for part in ("Headline.", "The counts.", "What to do: The first step."))


def test_a_chart_on_request_is_drawn_only_on_request():
    drawn = []

    def draw():
        with drawing(2, 2) as figure:
            drawn.append(figure)
        return figure

    document = Document("Title", [Chart("name", draw, "The caption", on_request=True)])
    assert (b"--figures" in page(document), terminal.text(document), drawn) == (True, "Title", [])
    assert (b"The caption" in page(document, figures=True), len(drawn)) == (True, 1)


def test_the_renderers_import_only_core():
    code = (
        "import sys, claimcard.report.result, claimcard.report.markdown\n"
        "print(*sorted({name.split('.')[1] for name in sys.modules if name.startswith('claimcard.')}))\n"
        "print(*{'torch', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["core", "report"]
