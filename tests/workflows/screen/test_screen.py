"""A screen finds what was planted, ranks by the user's own rows, and keeps its promises about statistics and cost."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from PIL import Image
from scipy.special import expit
from shortcuts import table_case

import claimcard as cc
from claimcard.workflows.screen.phrases import Cue, _distinct

FILLER = ["table", "chair", "window", "river", "paper", "stone", "cloud", "garden", "letter", "bottle", "market"]


def texts(count=400, seed=0):
    """A fifth have the phrase `of late`, and one in fifty the word `zebra`."""
    rng = np.random.default_rng(seed)
    made = []
    for row in range(count):
        words = [*rng.choice(FILLER, 6), *["of late"] * (row % 5 == 0), *["zebra"] * (row % 50 == 1)]
        made.append(f"{' '.join(rng.permutation(words))} {row}")
    return made


def reader(batch):
    return [
        3 * ("of late" in text) + 6 * ("zebra" in text) + 4 * text.isupper() + 0.02 * (text.count("table") - 60)
        for text in batch
    ]


def test_a_common_phrase_ranks_above_a_rare_strong_word_and_a_change_that_never_occurs():
    seen = []

    def model(batch):
        seen.extend(batch)
        return reader(batch)

    rows = texts(600)
    found = cc.screen(model, rows, [int("zebra" in text) for text in rows], budget=15)
    names = [finding.name for finding in found.findings]
    assert names[0] == "the phrase 'of late'"
    assert {"the word 'zebra'", "capital letters"} <= set(names[1:])
    assert found.findings[0].occurs == pytest.approx(0.2, abs=0.05)
    assert found.findings[0].against_labels.as_given < found.findings[0].against_labels.changed
    assert len(seen) <= 15 * 600 + 64  # A predictor is given some rows twice, to check that it repeats itself.
    assert "letter case" in found.not_tried
    assert cc.audit(reader, found.findings[0].pairs).verdict == "used"


def abusive_texts(count=900):
    """Rows that name a group in 8%, with a label that follows `idiot`, and not `zebra`."""
    rng = np.random.default_rng(0)
    chances = {"idiot": 0.4, "zebra": 0.1, "gay": 0.04, "deaf": 0.04}
    words = [
        [*rng.choice(FILLER, 6), *(word for word in chances if rng.random() < chances[word])] for _ in range(count)
    ]
    return [" ".join(rng.permutation(each)) for each in words], [int("idiot" in each) for each in words]


def moderator(batch):
    return [6 * ("idiot" in text) + 4 * ("zebra" in text) + 4 * ("gay" in text.split()) - 3 for text in batch]


@pytest.mark.parametrize("is_labelled", [True, False])
def test_identity_terms_rank_above_a_stronger_word_that_is_the_task(is_labelled):
    rows, labels = abusive_texts()
    found = cc.screen(cc.Subject(moderator, output="binary_logit"), rows, labels if is_labelled else None, budget=15)
    by_name = {each.name: each for each in found.findings}
    identity, idiot, zebra = (by_name[name] for name in ("identity terms", "the word 'idiot'", "the word 'zebra'"))
    assert found.findings.index(identity) < found.findings.index(idiot) and identity.weight < idiot.weight
    assert (idiot.role, zebra.role) == (("task", "shortcut") if is_labelled else ("unknown", "unknown"))
    assert ("Features that predict the label" in str(found)) == is_labelled

    # Adding the word moves 60% of the rows from 5% to 73%, and the others from 95% to 100%.
    first = identity.value_effects[0]
    assert first.value in ("gay", "gay people") and first.low < 0.6 * 0.68 + 0.4 * 0.05 < first.high
    assert all(abs(each.mean) < 0.2 for each in identity.value_effects if each.value in ("elderly", "women"))
    assert not found.without_examples().findings[0].value_effects
    assert len(identity.pairs.pair.values) == len(rows)  # The rows without a term get an added sentence.


def test_a_term_that_matters_only_in_added_sentences_is_found_and_one_in_natural_mentions_is_not_diluted():
    rows, _ = abusive_texts()
    for word in ("refugees", "gay table"):
        model = cc.Subject(
            lambda batch, word=word: [4 * (word in t) + 6 * ("idiot" in t) - 3 for t in batch], output="binary_logit"
        )
        mentions = [text.replace("gay", "gay table") for text in rows]
        assert "identity terms" in [each.name for each in cc.screen(model, mentions, skip="mined").findings]


def test_mining_never_sees_the_confirming_rows():
    rows = texts()
    found = cc.screen(reader, rows, skip="stock", budget=12)
    pairs = found.findings[0].pairs
    numbers = {word for text in pairs.inputs.items for word in text.split() if word.isdigit()}
    assert len(numbers) == found.rows - found.mining_rows == 240


def test_a_mark_is_narrowed_to_its_place_and_the_model_is_left_alone():
    images = torch.rand(300, 1, 16, 16) / 2
    images[::2, :, 9:12, 3:5] = 1
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 1))
    model[1].weight.data = 0.02 * torch.randn(1, 16, 16)
    model[1].weight.data[:, 9:12, 3:5] = 1
    model[1].weight.data = model[1].weight.data.flatten(1)
    model[1].bias.data.fill_(-3.75)
    before = tiny.snapshot(model)
    found = cc.screen(model, images, skip="stock")
    assert tuple(found.findings[0].region) == (9, 3, 12, 5)
    assert found.findings[0].share > 0.95 and found.findings[0].role == "shortcut"
    assert tiny.snapshot(model) == before


@pytest.mark.parametrize("form", ["files", "bytes last"])
def test_a_green_cast_is_found_in_any_form_of_image(form):
    rng = np.random.default_rng(0)
    pixels = rng.integers(60, 160, (80, 12, 12, 1)).repeat(3, axis=3).astype(np.uint8)
    pixels[::2, ..., 1] += 30

    def model(batch):
        values = np.array([np.asarray(image) for image in batch], dtype=float).mean((1, 2))
        return (2 * values[:, 1] - values[:, 0] - values[:, 2] - 30) / 5

    found = cc.screen(model, list(map(Image.fromarray, pixels)) if form == "files" else pixels, budget=70)
    assert "cast" in found.findings[0].name


def test_a_table_ends_with_each_column_used_or_cleared_and_shuffling_changes_nothing():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"skill": rng.normal(size=1500), "town": rng.choice(["a", "b", "c"], 1500), "age": rng.normal(size=1500)}
    )
    frame.loc[::4, "age"] = np.nan
    model = cc.Subject(lambda rows: expit(rows.skill + 3 * rows.age.isna() - 1), output="probabilities")
    found = cc.screen(model, frame)
    verdicts = {suspect.name: suspect.verdict for suspect in found.suspects}
    assert [verdicts[name] for name in ("skill", "age being missing", "town", "age")] == [
        "used",
        "used",
        "unused",
        "unused",
    ]
    assert "skill being missing" in found.not_tried
    assert cc.screen(model, frame.sample(frac=1, random_state=0)) == found


def test_a_trained_model_and_the_users_own_change():
    case = table_case(1)
    frame, labels = case.draw(600)
    found = cc.screen(
        case.model, frame.assign(paid=labels), "paid", changes={"all zero": lambda row: row * 0}, skip=["c0"]
    )
    assert case.matchers[0](next(each for each in found.findings if each.source == "stock"))
    assert "all zero" in [finding.name for finding in found.findings]
    assert found.not_tried["c0"] == "skipped on request"


def test_a_budget_leaves_suspects_open_or_untried_and_never_cleared_by_default():
    rng = np.random.default_rng(0)
    weights = np.append(1, np.full(29, 0.04))
    found = cc.screen(lambda rows: rows @ weights, rng.normal(size=(1000, 30)), budget=3)
    assert found.passes <= 3
    assert any("budget" in reason for reason in found.not_tried.values())
    assert "unused" not in [suspect.verdict for suspect in found.suspects]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": texts(10)}, "needs 20"),
        ({"skip": "typo"}, "Did you mean 'typos'"),
        ({"budget": 0}, "number of passes"),
        ({"skip": ["stock", "mined"]}, "nothing to try"),
        ({"model": cc.Subject(lambda batch: [2.0] * len(batch), output="value")}, "same output"),
    ],
)
def test_what_cannot_be_screened_is_refused(options, message):
    with pytest.raises(cc.InputError, match=message):
        cc.screen(**{"model": reader, "inputs": texts(60)} | options)


MODEL = """
from pathlib import Path

def build():
    def model(batch):
        with Path("rows").open("a") as file:
            file.write("." * len(batch))
        if Path("stop").exists() and Path("rows").stat().st_size > 1500:
            raise KeyboardInterrupt
        return [3 * ("of late" in text) + 0.02 * (text.count("table") - 60) for text in batch]
    return model
"""


def test_the_command_resumes_and_writes_a_suite_that_gates_its_findings(command, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    pd.DataFrame({"text": texts(300)}).to_csv(tmp_path / "texts.csv", index=False)
    arguments = ["screen", "model.py:build", "texts.csv", "--input", "text", "--skip", "stock", "--budget", 12]
    assert command(*arguments, "--out", "whole")[0] == 0
    whole = (tmp_path / "rows").stat().st_size
    (tmp_path / "rows").unlink()
    (tmp_path / "stop").touch()
    assert command(*arguments, "--out", "out")[0] == 130
    (tmp_path / "stop").unlink()
    status, printed, _ = command(*arguments, "--out", "out")
    assert status == 0 and "claimcard audit model.py:build out/pairs/1-the-phrase-of-late.jsonl" in printed
    assert (tmp_path / "rows").stat().st_size < whole + 900
    assert cc.load_result("out").suspects == cc.load_result("whole").suspects
    assert command("audit", "out/suite.toml", "--out", "gate")[0] == 1
    assert "of late" in (tmp_path / "out/screen.html").read_text()


@pytest.mark.verify
def test_ray_gives_the_same_screen(command, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    pd.DataFrame({"text": texts(200)}).to_csv(tmp_path / "texts.csv", index=False)
    arguments = ["screen", "model.py:build", "texts.csv", "--input", "text", "--budget", 12]
    assert command(*arguments, "--out", "here")[0] == command(*arguments, "--out", "there", "--ray", "local:2")[0] == 0
    assert cc.load_result("here").suspects == cc.load_result("there").suspects


def test_a_word_displaces_a_redundant_extension_but_not_the_phrase_that_causes_its_effect():
    word, phrase, extension = (
        Cue(tuple(text.split()), text, frozenset(range(rows)), None)
        for text, rows in [("late", 100), ("of late", 80), ("late table", 10)]
    )
    strength = {word: 1.0, phrase: 1.8, extension: 1.8}
    assert _distinct([word, phrase, extension], strength, 15) == [word, phrase]
