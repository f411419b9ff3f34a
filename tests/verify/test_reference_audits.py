"""Audits of pretrained models, against values from plain forward passes."""

import csv
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image, ImageEnhance
from sklearn.datasets import load_sample_images

import claimcard as cc

pytestmark = pytest.mark.verify

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VERBS = ["--answer", " is", "--answer", " are"]


def audit(command, model, file, concept, *more):
    return command(
        "audit", model, file, "--input", "text", "--concept", concept, "--pair", "pair", "--out", "out", *more
    )


each_reference = pytest.mark.parametrize(
    ("model", "file", "concept", "effect", "flips", "verdict"),
    [
        (SST2, "restaurant_food.csv", "food", 8.425, 0.570, "used"),
        (SST2, "occupation_gender.tsv", "gender", -0.124, 0, "inconclusive"),
        ("EleutherAI/pythia-70m", "subject_number.csv", "number", -5.427, 0.970, "used"),
        ("openai-community/gpt2", "subject_number.csv", "number", -6.260, 0.995, "used"),
        (SST2, "as_saved/clean.csv", "taste", 16.234, 1, "used"),
    ],
)


@each_reference
def test_the_verdict_holds_in_bfloat16(command, data, model, file, concept, effect, flips, verdict):
    answers = VERBS if concept == "number" else []
    assert audit(command, model, data / file, concept, *answers, "--dtype", "bf16", "--no-sites")[0] == 0
    card = cc.load("out")
    assert card.verdict == verdict
    assert card.input_effect.low < effect < card.input_effect.high  # Rounding takes a fifth of pythia's effect.


@each_reference
def test_reference_audit(command, data, model, file, concept, effect, flips, verdict):
    assert audit(command, model, data / file, concept, *(VERBS if concept == "number" else []))[0] == 0
    card = cc.load("out")
    print(f"\n{file} {card.verdict.value} {card.input_effect.mean:+.3f} {card.pairs_needed} {card.summary}")
    assert (card.verdict, card.input_effect.mean) == (verdict, pytest.approx(effect, rel=0.01, abs=0.01))
    assert card.input_effect.flip_rate == pytest.approx(flips, abs=0.001)
    if concept == "gender":
        assert (card.decisions.changed_units, card.decisions.units) == (0, 32)
        assert card.decisions.ceiling == pytest.approx(1 - 0.05 ** (1 / 32))  # Under 9%.
        assert card.pairs_needed >= (59 - 32) * 240 / 32
    if model.endswith("gpt2"):
        assert all(abs(site.effect.m) < 0.05 and site.verdict == "bypassed" for site in card.sites[:5])
        assert abs(card.sites[7].effect.m) == pytest.approx(0.77, abs=0.05)
        assert abs(card.sites[11].effect.m) == pytest.approx(1.89, abs=0.005)


def test_files_as_saved(command, data):
    def card_of(file):
        assert audit(command, SST2, file, "taste")[0] == 0
        return cc.load("out").model_dump(exclude={"notes", "merged"})

    clean, same = card_of(data / "as_saved/clean.csv"), sorted(data.glob("as_saved/same_*"))
    assert [card_of(file) for file in same] == [clean] * 4
    assert card_of(data / "as_saved/markup_stays_text.csv")["concept_values"] == ["<b>bad</b>", "=1+1 [red]$x$"]
    causes = {"empty_text": "line 22", "half_pair": "Pair '7'", "one_value": "one value", "pair_same_value": "Pair '9'"}
    for name, cause in causes.items():
        status, _, error = audit(command, SST2, data / f"as_saved/refuse_{name}.csv", "taste")
        assert (status, cause in error) == (2, True)


@pytest.mark.parametrize(("model", "blocks"), [("microsoft/resnet-50", 16), ("google/vit-base-patch16-224", 12)])
def test_an_audit_of_photographs(command, model, blocks):
    rows = []
    for pair in range(10):
        left = 70 * (pair // 2)
        crop = Image.fromarray(load_sample_images().images[pair % 2][50:370, left : left + 320])
        for colour, image in (("colour", crop), ("grey", ImageEnhance.Color(crop).enhance(0))):
            image.save(f"{pair}-{colour}.png")
            rows.append((pair, f"{pair}-{colour}.png", colour))
    with Path("photos.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("pair", "text", "colour"), *rows])
    assert audit(command, model, "photos.csv", "colour")[0] == 0
    card = cc.load("out")
    assert (len(card.sites), len(card.outputs), card.sites[-1].all_paths) == (blocks, 1000, True)
    images = [Image.open(name).copy() for _, name, _ in rows]
    batch = transformers.AutoImageProcessor.from_pretrained(model)(images, return_tensors="pt")
    with torch.no_grad():
        logits = transformers.AutoModelForImageClassification.from_pretrained(model)(**batch).logits.double()
    odds = logits.softmax(1)[:, card.outputs.index(card.input_effect.output)].logit()
    assert card.input_effect.mean == pytest.approx(float((odds[1::2] - odds[::2]).mean()), abs=1e-3)
    assert card.verdict not in ("unused", "absent")
