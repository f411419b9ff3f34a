"""Word swaps in any script."""

import unicodedata

import pytest

import claimcard as cc


def nfd(text):
    return unicodedata.normalize("NFD", text)


@pytest.mark.parametrize(
    ("words", "text", "swapped"),
    [
        ({"他": "她"}, "他，说他很累。", "她，说她很累。"),
        ({"他": "她", "其他": "其他"}, "他和其他人", "她和其他人"),
        ({"彼": "彼女"}, "彼は彼女を見た", "彼女は彼を見た"),
        ({"パン": "ケーキ"}, "パンダがパンを食べた", "パンダがケーキを食べた"),
        ({"เขา": "เธอ"}, "วันนี้เขาเหนื่อย", "วันนี้เธอเหนื่อย"),
        ({"John": "Mary"}, "我见到John了", "我见到Mary了"),
        # A vowel sign or an accent belongs to its letter.
        ({"राम": "सीता"}, "राम और रामू", "सीता और रामू"),
        ({"cafe": "bar"}, nfd("café cafe"), nfd("café bar")),
        ({"he": "she"}, "t\xadhe, he’s, he's", "t\xadhe, she’s, she's"),
        ({"sir": "ma'am"}, "Yes, ma’am", "Yes, sir"),
        # The new word is stored as the text is.
        ({"père": "mère"}, nfd("Le Père"), nfd("Le Mère")),
        ({nfd("père"): nfd("mère")}, "le père", "le mère"),
        ({"Straße": "Weg"}, "STRASSE und WEG", "WEG und STRASSE"),
        ({"Maße": "Größe"}, "Masse und Maße", "Masse und Größe"),
        ({"iyi": "kötü"}, "İyi, İYİ, iyi", "Kötü, KÖTÜ, kötü"),
        ({"iyi": "kötü"}, "Kötü bir kız", "İyi bir kız"),
        ({"kız": "gelin"}, "KIZ", "GELİN"),
        ({"kir": "toz"}, "KIR ve KİR sıcak", "KIR ve TOZ sıcak"),
        ({"İzmir": "Ankara"}, "İzmir, izmir, ANKARA", "Ankara, ankara, İZMİR"),
        ({"his": "her"}, "HER trip to İzmir", "HIS trip to İzmir"),
        ({"αυτός": "αυτή"}, "ΑΥΤΟΣ, ΑΥΤΌΣ, Αυτή", "ΑΥΤΗ, ΑΥΤΉ, Αυτός"),
        ({"Η": "ΕΝΑΣ"}, "η ή", "ενας ή"),
        ({"on": "ǆep"}, "On", "ǅep"),
    ],
)
def test_swaps_follow_the_rules_of_the_script(words, text, swapped):
    assert cc.WordSwap(words)(text) == swapped


def test_both_members_are_whole_and_the_card_warns_of_matches_inside_words():
    made = cc.make_pairs(["他，说她很累。"], cc.WordSwap({"他": "她"}))
    assert made.inputs.items == ["他，说他很累。", "她，说她很累。"]
    assert "no spaces between words" in made.notes[-1]


@pytest.mark.parametrize("words", [{"he": "he"}, {"père": "mère", nfd("Mère"): "tante"}, {"straße": "STRASSE"}])
def test_one_word_on_both_sides_is_refused(words):
    with pytest.raises(cc.InputError, match="both sides"):
        cc.WordSwap(words)


def test_a_slot_may_be_named_in_any_script():
    assert cc.template_pairs("{लिंग}!", {"लिंग": ["a", "b"]}, "लिंग").inputs.items == ["a!", "b!"]
