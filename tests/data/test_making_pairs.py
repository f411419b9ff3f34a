from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from PIL import Image

import claimcard as cc

GENDER = cc.WordSwap([("he", "she"), ("him", "her"), ("his", "her"), ("John", "Mary")])


def texts(examples):
    return examples.inputs.batch(np.arange(len(examples)))


@pytest.mark.parametrize(
    ("text", "swapped"),
    [
        ("He said he's here, then HE left.", "She said she's here, then SHE left."),
        ("The shed; hehe; héhe", "The shed; hehe; héhe"),
        ("she met john and JOHN met Mary", "he met mary and MARY met John"),
    ],
)
def test_swaps_keep_case_and_word_boundaries(text, swapped):
    assert GENDER(text) == swapped


@given(st.lists(st.sampled_from(["he", "She", "HE", "the", "New York", "Oslo", "york", ",", "\n"])))
def test_swapping_twice_gives_the_text_back(words):
    swap = cc.WordSwap({"he": "she", "New York": "Oslo"})
    assert swap(swap(" ".join(words))) == " ".join(words)


def test_swapped_pairs_are_oriented_and_untouched_rows_are_reported():
    made = cc.make_pairs(["she ran", "it rained", "he saw her"], GENDER, label=["a", "b", "c"], placebo=str.upper)
    assert texts(made) == ["he ran", "she ran", "he saw him", "she saw her"]
    assert (made.concept.cells(range(4)), made.label.cells(range(4))) == (["he", "she"] * 2, ["a", "a", "c", "c"])
    assert (made.untouched, made.placebo.items[1]) == ([1], "SHE RAN")
    assert made.notes[0].startswith("1 of 3 inputs were not touched")
    assert len(made.notes) == 3


def test_a_function_may_work_in_place_and_the_card_counts_untouched_rows():
    inputs = torch.randn(30, 2)
    kept = inputs.clone()
    made = cc.make_pairs(inputs, lambda row: row.relu_())
    assert torch.equal(inputs, kept)
    assert made.untouched == (kept >= 0).all(1).nonzero().flatten().tolist()
    assert made.notes[0] in cc.audit(torch.nn.Linear(2, 1), made).notes


def test_image_changes():
    grey = torch.full((3, 10, 10), 0.5)
    assert cc.ImageChange("brightness", 0.5)(grey).unique().tolist() == [0.25]
    assert cc.ImageChange("cast", 0.25)(grey)[:, 0, 0].tolist() == [0.75, 0.5, 0.25]
    assert (cc.ImageChange("mark", 0.2)(grey)[0] == 1).nonzero().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    point = torch.zeros(1, 11, 11).index_put_(tuple(torch.tensor([[0], [5], [5]])), torch.ones(1))
    assert float(cc.ImageChange("blur", 1)(point).max()) == pytest.approx(1 / (2 * np.pi), rel=1e-3)
    assert cc.ImageChange("brightness", 0.5)(Image.new("L", (2, 3), 100)).getpixel((1, 2)) == 50
    with pytest.raises(cc.InputError, match="before normalising"):
        cc.ImageChange("blur")(grey - 1)


def test_templates_give_distinct_pairs_that_differ_only_in_the_concept():
    slots = {"number": {"one": ["cat", "dog"], "many": ["cats", "dogs"]}, "place": ["inn", "bar", "{x}"]}
    made = cc.template_pairs("The {number} at the {place}", slots, "number", placebo="place")
    assert len(set(texts(made))) == len(made) == 12
    assert [text.replace(" at", "s at") for text in texts(made)[::2]] == texts(made)[1::2]
    assert all(a.split()[:4] == b.split()[:4] and a != b for a, b in zip(texts(made), made.placebo.items, strict=True))
    huge = {"c": ["x", "y"], **{f"s{i}": list("abcdefghij") for i in range(30)}}
    assert len(cc.template_pairs("".join(f"{{{name}}}" for name in huge), huge, "c", count=7)) == 14


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cc.WordSwap({"he": "she", "She": "it"}), "both sides"),
        (lambda: cc.make_pairs(["it rained"], GENDER), "touches none"),
        (lambda: cc.make_pairs(["a"], lambda text: None), "returned nothing"),
        (lambda: cc.template_pairs("{a} {b}", {"a": ["x", "y"]}, "a"), "slot 'b'"),
        (lambda: cc.template_pairs("{b}", {"a": ["x", "y"], "b": ["z"]}, "a"), "lacks the slot 'a'"),
    ],
)
def test_bad_requests_name_the_cause(make, message):
    with pytest.raises(cc.InputError, match=message):
        make()


def test_the_command_swaps_words_and_keeps_the_other_columns(command):
    Path("in.csv").write_text("text,gender,y\nHe ran fast,m,1\nit rained,,0\nshe sat,f,0\n")
    status, printed, _ = command(
        "pairs", "in.csv", "--swap", "he=she", "--concept", "gender", "--placebo-swap", "ran=sat"
    )
    assert (status, "1 of 3 inputs were not touched" in printed) == (0, True)
    columns = {"input": "text", "concept": "gender", "pair": "pair", "label": "y", "placebo": "placebo"}
    made = cc.Examples.from_file("pairs.jsonl", **columns, by=["original gender"])
    assert (texts(made), made.placebo.items[3]) == (["He ran fast", "She ran fast", "he sat", "she sat"], "she ran")


def test_the_command_changes_images_fills_templates_and_runs_a_function(command):
    Image.new("RGB", (4, 4), (100, 100, 100)).save("a.png")
    Path("in.csv").write_text("text\na.png\n")
    Path("own.py").write_text("from PIL import ImageOps\ndef invert(image):\n    return ImageOps.invert(image)\n")
    columns = {"input": "text", "concept": "concept", "pair": "pair"}
    for flags, red in ((["--image", "brightness=0.5"], 50), (["--function", "own.py:invert"], 155)):
        assert command("pairs", "in.csv", *flags, "--out", "made/pairs.csv")[0] == 0
        paths = texts(cc.Examples.from_file("made/pairs.csv", **columns))
        assert [Image.open(path).copy().getpixel((0, 0))[0] for path in paths] == [100, red]
    assert command("pairs", "--template", "{job}: {concept}", "--slot", "job=a,b", "--slot", "concept=x,y")[0] == 0
    assert texts(cc.Examples.from_file("pairs.jsonl", **columns)) == ["a: x", "a: y", "b: x", "b: y"]


def test_text_that_a_spreadsheet_would_run_is_not_written_as_csv(command):
    Path("in.csv").write_text("text\n=SUM(he)\n")
    status, _, error = command("pairs", "in.csv", "--swap", "he=she", "--out", "pairs.csv")
    assert (status, ".jsonl" in error, Path("pairs.csv").exists()) == (2, True, False)
