"""The page for the person who signs: its words, its figures, its date, and its one sheet."""

import datetime
import functools
import html
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given, strategies as st
from rich.cells import cell_len
from scipy.stats import binomtest

import claimcard as cc
from claimcard.evidence.card import excerpts
from claimcard.evidence.card.description import TERMS
from claimcard.evidence.card.excerpts import mark_differences
from claimcard.evidence.card.first_page import first_page
from claimcard.evidence.card.tables import CHANCE_ACCURACY_NOTE
from claimcard.evidence.verdict.counts import format_upper_bound
from claimcard.report import document

FORMATS = Path(__file__).parent.parent / "formats"
JARGON = re.compile(
    r"logit|probe|AUC|σ|subspace|rung|ladder|decodable|\bsites?\b|patch|placebo|contrast|confound|candidate"
    r"|at stake|held.out|counterfactual|\bswap|\bconcept|manifold|nuisance|\bNone\b|\bnan\b",
)


def audited(function, data=None, sites=(), **options):
    return cc.audit(tiny.formula(function), tiny.paired(name="scanner") if data is None else data, sites, **options)


def shortcut(h):
    return 3 * h[:, 0] + h[:, 1]


def clean(h):
    return 3 * h[:, 0]


def regressor(function, **options):
    return cc.audit(cc.Subject(tiny.formula(function), output="value"), tiny.paired(700), [], **options)


def grouped(function, isles=2.2):
    base = tiny.paired(800)
    third = base.inputs.items[:, 2]
    region = np.select([third > isles, third > 0], ["isles", "north"], "south")
    return audited(function, cc.Examples(base.inputs, base.concept.codes, pair=base.pair.codes, by={"region": region}))


def crowded():
    """Twelve values, and many groups, with long names and long texts."""
    long = "Wide Name Of A Very Long Kind " * 3
    base = tiny.paired(120, tuple(range(12)))
    data = cc.Examples(
        base.inputs,
        [f"{long}{code}" for code in base.concept.codes],
        (base.inputs.items[:, 0] > 0).astype(int),
        pair=base.pair.codes,
        by={long: [f"{long}{pair % 6}" for pair in base.pair.codes]},
        name=long,
    )
    card = audited(lambda h: clean(h) + 0.3 * h[:, 1] - 2, data, threshold=0.4)
    texts = [f"{long * 9}{word} {long * 9}" for word in ("before", "after")]
    affected = [each.model_copy(update={"inputs": texts, "id": long, "output": long}) for each in card.most_affected]
    boundary = card.boundary.model_copy(update={"model": long * 2, "revision": "f" * 40})
    return card.model_copy(update={"most_affected": affected, "boundary": boundary})


# Each kind of card, with the verdict that makes it that kind.
KINDS = {
    "used": ("used", lambda: audited(shortcut, sites=["state"])),
    "cleared": ("unused", lambda: audited(clean)),
    "cancelling": ("conditional", lambda: audited(lambda h: clean(h) * h[:, 1])),
    "confidence": ("confidence_only", lambda: audited(lambda h: (6 * h[:, 0].sign() + h[:, 0]) * (1 + 0.2 * h[:, 1]))),
    "few pairs": ("inconclusive", lambda: audited(clean, tiny.paired(20))),
    "near the limit": ("inconclusive", lambda: audited(lambda h: clean(h) + 0.08 * h[:, 1])),
    "constant": ("inconclusive", lambda: audited(lambda h: 0 * h[:, 0] + 2)),
    "missed threshold": ("inconclusive", lambda: regressor(clean, threshold=99)),
    "intended": ("unused", lambda: audited(clean, role="intended")),
    "cleared groups": ("unused", lambda: grouped(clean, isles=0.6)),
    "a small group": ("inconclusive", lambda: grouped(clean)),
    "used in a group": ("conditional", lambda: grouped(lambda h: clean(h) + 2 * h[:, 1] * (h[:, 2] > 2.2))),
    "associated": ("associated", lambda: audited(lambda h: h[:, 0] + 2 * h[:, 1], tiny.unpaired(600))),
    "unpaired, open": ("inconclusive", lambda: audited(clean, tiny.unpaired(150))),
    "not associated": ("not_associated", lambda: audited(clean, tiny.unpaired(3000), ["state"])),
    "regressor": ("used", lambda: regressor(shortcut)),
    "cleared regressor": ("unused", lambda: regressor(clean)),
    "top": ("used", lambda: audited(shortcut, top=0.1)),
    "classes": ("used", lambda: audited(lambda h: h @ torch.tensor([[2.0, -2, 0, 1], [1, 0, -1, 0], [0, 1, 1, -2]]))),
    "own direction": ("used", lambda: audited(shortcut, sites=["state"], candidate=torch.tensor([0.0, 1, 0]))),
    "idle direction": ("used", lambda: audited(shortcut, sites=["state"], candidate=torch.tensor([0.0, 0, 1]))),
    "crowded": ("used", crowded),
    "format 1": ("used", lambda: cc.load(FORMATS / "card-1.json")),
    "format 1, compared": ("used", lambda: cc.load(FORMATS / "card-1-comparison.json")),
    "found group": ("conditional", lambda: cc.load(FORMATS / "card-2.json")),
}


@functools.cache
def card_of(kind):
    return KINDS[kind][1]()


def opening(card):
    return " ".join(card.details().partition("\nThe evidence\n")[0].split())


def visible(markup):
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", markup, flags=re.DOTALL)).split())


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_card_opens_alike_and_without_our_terms(kind):
    card = card_of(kind)
    page = first_page(card)
    assert card.verdict == KINDS[kind][0]
    markdown = card.to_markdown().partition("\n")[2].partition("\n---\n")[0].replace("\\", "")
    for text in (opening(card), visible(card._repr_html_().partition('<div class="evidence">')[0]), markdown):
        assert JARGON.findall(text) == []
        for sentence in (page.headline, *page.answer, *page.question, *page.findings, *page.to_do, *page.not_tested):
            assert document.with_short_names(sentence) in text
        assert ("flip rate" in text) <= ("Flip rate: among cases" in text)
        assert "Margin: the smallest effect" in text
    assert opening(card).startswith(document.with_short_names(page.headline))


@pytest.mark.parametrize("kind", KINDS)
def test_the_page_claims_no_more_than_the_card(kind):
    card = card_of(kind)
    text = opening(card)
    is_cleared = card.verdict in ("unused", "absent")
    assert ("cannot clear a release" in text) == (card.design == "unpaired")
    assert ("This is not a pass" in text) == (card.verdict in ("inconclusive", "not_associated"))
    assert ("under an earlier rule" in text) == (card.rule != "exact counts")
    assert ("This holds for cases like these" in text) == (is_cleared or card.verdict == "confidence_only")
    assert ("does not block" in text) <= ("does not block" in card.next_step)
    assert (first_page(card).label == "Cleared") <= (is_cleared and card.design == "paired")


def printed(card):
    lines = str(card).splitlines()
    assert len(lines) <= 30
    assert max(map(cell_len, lines)) <= 100
    return " ".join(str(card).split())


@pytest.mark.parametrize("kind", KINDS)
def test_a_printed_card_is_one_screen_with_its_verdict_and_next_step(kind):
    card = card_of(kind)
    text = printed(card)
    assert f"Verdict: {card.verdict.value}." in text
    assert f"What to do: {' '.join(first_page(card).to_do)}" in text
    assert f"{card.rows:,} rows" in text
    assert card.units is None or f"; {card.units:,} independent unit" in text


@pytest.mark.parametrize("kind", ["cleared groups", "a small group", "crowded"])
def test_warnings_do_not_push_the_counts_off_the_screen(kind):
    card = card_of(kind)
    notes = [f"{CHANCE_ACCURACY_NOTE}.", *["A long note. " * 20] * 30]
    burdened = card.model_copy(update={"truncated_rows": 7, "truncated_replies": 9, "notes": notes})
    text = printed(burdened)
    assert all(figure in text for figure in re.findall(r"\d+ of \d+|[\d.]+%", first_page(card).answer[0]))
    for part in ("Truncated rows: 7.", "Truncated replies: 9.", CHANCE_ACCURACY_NOTE, "Scale: ", "31 notes"):
        assert part in text
    assert "does not block" not in text


@pytest.mark.parametrize("kind", ["cleared", "cleared groups", "cleared regressor", "a small group", "few pairs"])
def test_the_printed_counts_reproduce_the_bound(kind):
    found = re.search(r"(\d+) of ([\d,]+) independent cases .*? under ([\d.]+)%", printed(card_of(kind)))
    exact = binomtest(int(found[1]), int(found[2].replace(",", "")), alternative="less").proportion_ci().high
    assert exact <= float(found[3]) / 100 < exact + 0.001


def test_a_card_is_shown_and_saved_without_matplotlib_or_torch(tmp_path):
    code = (
        "import sys, claimcard as cc\n"
        "card = cc.load(sys.argv[1])\n"
        "str(card), card.details(), card.to_markdown(), card._repr_html_(), str(cc.diff(card, card))\n"
        "card.save(sys.argv[2])\n"
        "print(*{'torch', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, FORMATS / "card-3.json", tmp_path]).strip() == b""
    assert "<figure>" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_counts_equal_a_plain_computation():
    task = 3 * tiny.paired().inputs.items[::2, 0]
    changed = int(((task - 1 > 0) != (task + 1 > 0)).sum())
    assert f"{changed} decisions change in 400 pairs" in opening(card_of("used"))


def test_a_page_gives_the_limit_and_names_a_small_group():
    text = opening(card_of("cleared groups"))
    for phrase in ("0 of 3", "below the margin of 5%", "in each of 3 named groups"):
        assert phrase in text
    assert "Where 'region' is 'isles'" in opening(card_of("a small group"))


def test_an_open_page_asks_for_as_many_pairs_as_the_card():
    card = card_of("few pairs")
    assert f"About {card.pairs_needed:,} more pairs" in " ".join(first_page(card).to_do)


@pytest.mark.parametrize(("kind", "start"), [("own direction", "carries 100%"), ("idle direction", "is inert")])
def test_the_first_sentence_is_about_the_users_direction(kind, start):
    assert opening(card_of(kind)).startswith(f"Your direction {start}")
    assert "AUC" in card_of(kind).summary


def test_all_twelve_values_are_ranked_and_the_accuracy_is_given():
    card = card_of("crowded")
    values, groups = first_page(card).tables
    rising = [row[0].split()[-1] for row in values.rows]
    assert rising in ([str(code) for code in range(12)], [str(code) for code in range(12)][::-1])
    assert (len(groups.rows), "Its accuracy on this data is" in opening(card)) == (4, True)


def test_a_table_row_shows_its_changed_columns_first():
    filler = {f"column {index}": "a, b" for index in range(30)}
    frame = pd.DataFrame({"age": range(40), **filler, "sex": "Female"})
    pairs = cc.make_pairs(frame, cc.ColumnSwap("sex", ["Female", "Male"]))
    card = cc.audit(lambda rows: (rows["age"] - 20.5 + 9 * (rows["sex"] == "Male")).to_numpy() / 5, pairs)
    changed, unchanged = (version.text for version in first_page(card).examples[0].versions)
    assert changed == [("sex: ", False), ("Female → Male", True)]
    assert unchanged[0][0].startswith("Unchanged: age=")


@pytest.mark.parametrize("kind", ["used", "associated", "format 1, compared"])
def test_each_term_is_explained_once_in_the_section_where_it_first_appears(kind):
    sections = card_of(kind)._repr_html_().partition('<div class="evidence">')[2].split("<section>")
    for name, (pattern, _) in TERMS.items():
        using = [index for index, part in enumerate(sections) if re.search(pattern, visible(part))]
        explaining = [index for index, part in enumerate(sections) if f"<dfn>{name}</dfn>" in part]
        assert explaining == using[:1], name


@given(st.floats(0, 1), st.floats(0.001, 0.5))
def test_a_bound_is_rounded_up_and_stays_below_its_limit(bound, limit):
    shown = float(format_upper_bound(bound, limit).removesuffix("%")) / 100
    assert max(bound - 1e-8, 0) < shown <= bound + 0.001 + 1e-12
    assert float(format_upper_bound(limit * 0.9999, limit).removesuffix("%")) / 100 < limit


@given(st.integers(0, 60), st.integers(0, 60), st.sampled_from(["word ", "漢字 "]))
def test_an_excerpt_is_short_and_keeps_the_change(before, after, filler):
    pieces, _ = mark_differences([f"{filler * before}{who} {filler * after}" for who in ("he", "she")])
    shown = excerpts.excerpt(pieces)
    assert ("he", True) in shown
    assert cell_len("".join(text for text, _ in shown)) <= excerpts.TEXT_WIDTH + 1
    assert cell_len(document.clipped(filler * before)) <= document.NAME_WIDTH


def test_the_date_is_the_audits_and_stays_out_of_the_card(command, monkeypatch):
    cards = []
    for day in (3, 4):
        monkeypatch.setattr("claimcard.workflows.audit.write_card.today", lambda day=day: datetime.date(2020, 2, day))
        cards.append(audited(clean))
        cards[-1].save(str(day))
    assert cards[0] == cards[1] != card_of("used")
    assert Path("3/card.json").read_bytes() == Path("4/card.json").read_bytes()

    assert command("report", "3", "--out=shared", "--no-examples")[0] == 0
    assert "3 February 2020" in Path("shared/report.html").read_text(encoding="utf-8")
    assert cc.load("shared").date == datetime.date(2020, 2, 3)


def test_a_date_that_is_missing_damaged_or_anothers_is_unknown(command):
    card_of("cleared").save("out")
    card_of("format 1").save("out")  # It has no date.
    assert not Path("out/card.date.json").exists()
    Path("out/card.date.json").write_bytes(card_of("cleared").files()["card.date.json"])
    assert cc.load("out").date is None
    for damaged in ("[]", "{", '{"format": 1}'):
        Path("out/card.date.json").write_text(damaged)
        assert command("report", "out")[0] == 0
        assert "Unknown: no date" in Path("out/report.md").read_text(encoding="utf-8")


@pytest.mark.skipif(not (shutil.which("chromium") and shutil.which("pdftotext")), reason="needs Chromium and Poppler")
@pytest.mark.draws
def test_a_crowded_page_prints_on_one_sheet_and_fits_a_phone(tmp_path):
    card_of("crowded").save(tmp_path, figures=True)
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.goto((tmp_path / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.eval_on_selector_all(".scroll", "all => all.every(box => box.scrollWidth <= box.clientWidth)")
        for paper in ("A4", "Letter"):
            pdf = page.pdf(format=paper, page_ranges="1-2")
            text = subprocess.run(["pdftotext", "-", "-"], input=pdf, capture_output=True, check=True).stdout.decode()
            first, second, _ = text.split("\f")
            assert ("Signature" in first, second.startswith("The evidence")) == (True, True)
