import json

import pytest
import tiny

import claimcard as cc


@pytest.fixture(scope="module")
def card():
    sites = ["transformer.h.0@last", "transformer.h.0@diff", "transformer.h.1@last"]
    return cc.audit(tiny.subject("gpt2"), tiny.taste_examples(), sites)


def test_a_card_reads_back_equal(card, tmp_path):
    card.save(tmp_path / "new")
    assert cc.load(tmp_path / "new") == cc.load(tmp_path / "new" / "card.json") == card
    stored = json.loads((tmp_path / "new" / "card.json").read_text())
    assert (stored["format"], stored["design"], stored["rows"]) == (3, "paired", 240)
    assert (stored["concept_values"], stored["outputs"]) == (["bad", "good"], list(tiny.ANSWERS))
    assert stored["input_effect"].keys() >= {"mean", "low", "high", "flip_rate"}
    assert [(site["name"], site["verdict"]) for site in stored["sites"]] == [(s.name, s.verdict) for s in card.sites]


def test_sites_are_found_by_text_site_or_a_bare_path(card):
    assert card.sites["transformer.h.1"] is card.sites[cc.Site("transformer.h.1", position="last")] is card.sites[2]
    assert "transformer.h.0@diff" in card.sites
    assert "transformer.h.2" not in card.sites
    with pytest.raises(KeyError, match="several sites"):
        card.sites["transformer.h.0"]


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format": 99}', "Upgrade"), ("{", "Cannot read"), ("[]", "not a card"), ('{"format": 1}', "damaged")],
)
def test_a_file_that_is_no_card_is_refused(tmp_path, content, message):
    (tmp_path / "card.json").write_text(content)
    with pytest.raises(cc.InputError, match=message):
        cc.load(tmp_path)


def test_the_most_affected_pair_is_the_one_that_moved_most(card):
    rows = tiny.taste_rows()
    logits = tiny.subject("gpt2").predict([text for _, text, _ in rows]).diff()[:, 0]
    most = int((logits[1::2] - logits[::2]).abs().argmax())
    assert card.most_affected[0].inputs == [rows[2 * most][1], rows[2 * most + 1][1]]
