import base64
import html
import io
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image
from torch import nn

import claimcard as cc
from claimcard.evidence.card.excerpts import mark_differences
from claimcard.evidence.card.first_page import first_page
from claimcard.report import terminal
from claimcard.report.document import Document, Table

VALUES = ["<b>bad</b>", "=1+1 [red]$x^$"]
TAIL = " <script>alert(1)</script> [/bold] \x1b[2J " + "long" * 40


@pytest.fixture(scope="module")
def card():
    """A release audit of 12 layers, full of markup."""
    pair, texts, taste = zip(*tiny.taste_rows(40), strict=True)
    examples = cc.Examples(
        [text + TAIL for text in texts],
        [VALUES[value == "good"] for value in taste],
        pair=pair,
        by={"<i>": [VALUES[int(number) % 2] for number in pair]},
        name="{{7*7}}",
    )
    model = tiny.model("bert", max_position_embeddings=64, num_hidden_layers=12)
    return cc.audit(cc.Subject(model, tiny.tokenizer()), examples, decision="release")


@pytest.fixture(scope="module")
def saved(card, tmp_path_factory):
    """A fixture of the module is made before the one that blanks figures, so this page has its own."""
    card.save(folder := tmp_path_factory.mktemp("card"), figures=True)
    return folder


def test_text_stays_text_in_the_terminal(card):
    text = " ".join(card.details().split())
    assert (text.startswith(first_page(card).headline), card.summary in text) == (True, True)
    assert all(literal in text for literal in (*VALUES, "<script>alert(1)</script> [/bold] \\x1b[2J"))
    assert "\x1b" not in text


def test_text_stays_text_in_the_page_and_the_notebook(card, saved):
    for markup in ((saved / "report.html").read_text(), card._repr_html_()):
        assert not re.search("<script|<b>|<i>", markup)
        assert all(literal in html.unescape(markup) for literal in (*VALUES, "<script>alert(1)</script>", "{{7*7}}"))


def test_text_stays_text_in_markdown(card):
    from markdown_it import MarkdownIt

    rendered = MarkdownIt("commonmark").enable("table").render(card.to_markdown())
    assert not re.search("<script|<b>|<i>|<a ", rendered)
    assert all(literal in html.unescape(rendered) for literal in (*VALUES, "<script>alert(1)</script>", card.summary))


def test_every_figure_is_available_and_keeps_text_as_text(card):
    figures = card.figures()
    assert list(figures) == [
        "values",
        "groups",
        "sites",
        "map",
        "projection",
        "controls",
        "dose",
        "specificity",
        "rescue",
        "reachability",
    ]
    for figure in figures.values():
        assert isinstance(figure, Figure)
        figure.savefig(io.BytesIO())
    assert {f"<i> = {value}" for value in VALUES} <= {text.get_text() for text in figures["groups"].findobj(Text)}


def test_a_12_layer_report_is_small_and_every_figure_has_a_caption(card, saved):
    page = (saved / "report.html").read_text()
    assert (len(card.sites), len(page.encode()) < 3e6) == (12, True)
    assert page.count("<figure>") == page.count("<figcaption>") == 10


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("width", [390, 1280])
def test_the_report_in_a_browser(card, saved, width):
    faults, requests = [], []
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": width, "height": 800}
        )
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
        page.goto((saved / "report.html").as_uri())
        assert (faults, requests) == ([], [(saved / "report.html").as_uri()])
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.inner_text("h1") == first_page(card).headline
        # No figure is shrunk so far that its text cannot be read.
        assert min(page.eval_on_selector_all("figure img", "all => all.map(i => i.width / i.naturalWidth)")) > 0.8


@pytest.mark.draws
def test_the_report_is_rebuilt_from_the_card_alone(command, saved):
    Path("only").mkdir()
    for name in ("card.json", "card.date.json"):
        shutil.copy(saved / name, "only")
    assert command("report", "only", "--figures")[0] == 0
    assert Path("only/report.html").read_text() == (saved / "report.html").read_text()
    assert Path("only/report.md").read_text() == cc.load(saved).to_markdown()


def test_examples_can_be_left_out(command, saved):
    assert command("report", saved, "--no-examples")[0] == 2
    assert command("report", saved, "--no-examples", "--out", "bare")[0] == 0
    assert "alert(1)" in (saved / "card.json").read_text()
    assert [
        path.name for path in Path("bare").iterdir() if re.search(r"alert|at the \w+ was", path.read_text("latin-1"))
    ] == []
    assert not Path("bare/card.rows.json.gz").exists()


def test_the_difference_is_marked():
    assert mark_differences(["hours=25.4", "hours=54.3"])[0] == [("hours=", False), ("25.4", True)]
    assert mark_differences(["it was good.", "it was not bad."]) == [
        [("it was ", False), ("good", True), (".", False)],
        [("it was ", False), ("not bad", True), (".", False)],
    ]


def test_the_map_finds_a_corner_mark_and_the_card_shows_the_images():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten(), nn.Linear(162, 2))
    examples = cc.make_pairs(torch.rand(20, 1, 9, 9) / 2, cc.ImageChange("mark", 1 / 3))
    card = cc.audit(model, examples, ["0"], decision="sensitivity")
    effects = dict(zip(card.position_map.regions, card.position_map.effects[0], strict=True))
    assert (effects.pop("top left") > 0.5, len(effects), max(effects.values()) < 1e-4) == (True, 8, True)
    plain, with_mark = (Image.open(io.BytesIO(base64.b64decode(image))) for image in card.most_affected[0].images)
    assert plain.getpixel((0, 0)) <= 128 < with_mark.getpixel((0, 0))
    assert b"image/png" not in card.without_examples().files()["report.html"]


def test_in_a_causal_model_nothing_travels_before_the_difference():
    found = cc.audit(tiny.subject("gpt2"), tiny.taste_examples(16)).position_map
    first, last = (dict(zip(found.regions, found.effects[index], strict=True)) for index in (0, -1))
    assert (
        max(first["first token"], first["before"], last["the difference"])
        < 1e-3
        < min(first["the difference"], last["last token"])
    )


def test_a_long_site_name_stays_whole_in_the_terminal():
    name = "distilbert.transformer.layer.0@first"
    table = Table(["Site", "First", "Second"], [[name, "some words " * 5, "more words " * 5]])
    assert name in terminal.text(Document("Sites", [table]))
