"""A repair ships plain weights, and its certificate refuses each way of being wrong."""

import json
import shlex
from functools import cache

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from repairs import World
from safetensors.torch import load_file
from torch import nn

import claimcard as cc
from claimcard.data.rows import Rows
from claimcard.workflows.repair.erasure import Directions
from claimcard.workflows.repair.layers import Layer, with_deltas
from claimcard.workflows.repair.samples import PAIR_SHARES, SplitRequest, assign_splits


@cache
def repaired(kind, count=2500, labelled=True):
    world = World(kind, 1)
    model = world.trained(1)
    before = tiny.snapshot(model)
    fixed = cc.repair(model, world.pairs(count, labelled), steps=150)
    assert tiny.snapshot(model) == before
    return world, model, fixed


@pytest.mark.parametrize(("kind", "labelled", "method"), [("additive", True, "erase 1"), ("scaling", False, "tune")])
def test_a_certificate_holds_on_fresh_data(kind, labelled, method):
    world, model, fixed = repaired(kind, labelled=labelled)
    assert fixed.certified and fixed.chosen.startswith(method)
    assert (fixed.before.verdict, fixed.after.verdict) == ("used", "unused")
    assert world.faults(model, fixed.model, labelled) == [] != world.faults(model, model, labelled)
    assert cc.audit(fixed.subject, fixed.test_pairs[0], []).decisions == fixed.after.decisions


def test_the_saved_weights_load_without_us_and_are_those_that_were_certified(tmp_path):
    world, _, fixed = repaired("additive", labelled=True)
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in fixed.model.modules())
    fixed.save(tmp_path)
    fresh = world.trained(2)
    fresh.load_state_dict(load_file(tmp_path / "model/model.safetensors"))
    stored = json.loads((tmp_path / "model/certificate.json").read_text())
    assert stored["certified"] and cc.audit(fresh, world.pairs(50), []).boundary.weights == stored["weights"]
    assert cc.load_result(tmp_path) == fixed

    # The cards share their pairs, so their difference is paired.
    changes = {
        change.figure: change for change in cc.diff(cc.load(tmp_path / "before"), cc.load(tmp_path / "after")).changes
    }
    assert changes["accuracy"].is_paired and changes["input: share of decisions at stake"].is_paired
    assert changes["input: share of decisions at stake"].high < -0.1


def test_a_folder_called_model_that_is_not_ours_is_kept(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights.bin").write_text("mine")
    with pytest.raises(cc.InputError, match="no earlier repair"):
        repaired("additive", labelled=True)[2].save(tmp_path)
    assert (tmp_path / "model/weights.bin").read_text() == "mine"


@pytest.mark.parametrize(("labelled", "cause"), [(True, "better than guessing"), (False, "cannot be tested")])
def test_a_model_that_knows_only_the_concept_is_not_certified(labelled, cause):
    *_, fixed = repaired("only signal", labelled=labelled)
    assert not fixed.certified and cause in fixed.reason
    assert any("better than guessing" in note for note in fixed.after.notes) == labelled
    assert ("better than guessing" in " ".join(str(fixed.after).split())) == labelled


def test_too_few_pairs_are_never_a_certificate():
    *_, fixed = repaired("additive", count=100)
    assert not fixed.certified and fixed.after.verdict == "inconclusive"


def two_cues(of, count=1200, seed=0):
    rng = np.random.default_rng(seed)
    rows = np.c_[rng.normal(size=count), rng.choice([-1.0, 1.0], (count, 2))].repeat(2, axis=0)
    rows[:, of] = np.tile([-1, 1], count)
    return cc.Examples(rows, rows[:, of], (rows[:, 0] > 0).astype(int), np.arange(2 * count) // 2, name=f"cue {of}")


def linear(*weights):
    model = nn.Linear(len(weights), 1)
    model.weight.data = torch.tensor([weights])
    model.bias.data.zero_()
    return model


def test_a_guard_that_grows_withholds_the_certificate_and_both_can_be_removed():
    """While the first cue outweighs all else, the second flips next to nothing."""
    model = linear(1.0, 4.0, 0.6)
    guarded = cc.repair(model, two_cues(1), guard=[two_cues(2, seed=1)], method="erase")
    assert not guarded.certified
    failed = [condition.name for condition in guarded.conditions if not condition.passed]
    assert failed == ["'cue 2' has not grown", "No other shortcut grows"]
    unguarded = cc.repair(model, two_cues(1), method="erase")
    assert not unguarded.certified and "now relies more on input column 2" in unguarded.reason
    allowed = cc.repair(model, two_cues(1), method="erase", allow=["Input column 2", "colum 7"])
    assert allowed.certified and any("no feature called 'colum 7'" in note for note in allowed.notes)
    both = cc.repair(model, [two_cues(1), two_cues(2, seed=1)], method="erase")
    assert both.certified
    assert both.model.weight[0, 1:].tolist() == pytest.approx([0, 0], abs=1e-4)


def test_a_regressor_and_a_concept_of_many_values():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(size=1600), "shop": rng.integers(4, size=1600)})
    pairs = cc.make_pairs(frame, cc.ColumnSwap("shop"))
    fixed = cc.repair(cc.Subject(linear(2.0, 1.0), output="value"), pairs)
    assert fixed.certified
    assert fixed.model(torch.tensor([[1.0, 0.0]])).item() == pytest.approx(2 + 1.5, abs=1e-4)


@pytest.mark.parametrize(("module", "shape"), [(nn.Linear(5, 3), (7, 5)), (nn.Conv2d(5, 3, 3), (7, 5, 6, 6))])
def test_an_erasure_folds_exactly(module, shape):
    states, mean = torch.randn(shape), torch.randn(5)
    basis = torch.linalg.qr(torch.randn(5, 2)).Q.T
    last = states.movedim(1, -1)
    expected = module((last - (last - mean) @ basis.T @ basis).movedim(-1, 1))
    with with_deltas(module, Directions(Layer("", module, True, 1, 1), basis, mean).erasure(2)):
        assert torch.allclose(module(states), expected, atol=1e-5)


def test_an_input_that_two_sets_share_lies_in_one_part():
    texts = [f"text {index}" for index in range(200)]
    sets = [SplitRequest(Rows.of(rows), np.arange(200) // 2, PAIR_SHARES) for rows in (texts, texts[::-1])]
    first, second = assign_splits(sets, 0)
    assert first.tolist() == second[::-1].tolist()
    assert np.bincount(first).tolist() == [84, 28, 88]


@pytest.mark.parametrize(
    ("kind", "answers"),
    [pytest.param("bert", [], marks=pytest.mark.verify), ("gpt2", ["--answer", " bad", "--answer", " good"])],
)
def test_the_command_exports_a_pretrained_model_with_its_suite(command, tmp_path, kind, answers):
    subject = tiny.subject(kind)
    subject.module.save_pretrained("source")
    subject.tokenizer.save_pretrained("source")
    pd.DataFrame(tiny.taste_rows(), columns=["pair", "text", "taste"]).to_csv("pairs.csv", index=False)
    pd.DataFrame({"text": [f"the {food} is {word}" for food in tiny.WORDS[:8] for word in tiny.WORDS[:5]]}).to_csv(
        "keep.csv"
    )
    arguments = ["pairs.csv", "--input", "text", "--concept", "taste", "--pair", "pair", *answers]
    status, printed, _ = command("repair", "source", *arguments, "--keep", "keep.csv", "--steps", 10, "--out", "out")
    assert status == 1 and "Not certified" in printed  # 120 pairs are too few.
    fixed = cc.load_result("out")
    assert fixed.after.input_effect.r < fixed.before.input_effect.r
    loaded = type(subject.module).from_pretrained("out/model")
    assert loaded.state_dict().keys() == subject.module.state_dict().keys()
    assert transformers.AutoTokenizer.from_pretrained("out/model").encode("good") == subject.tokenizer.encode("good")
    assert command("audit", "out/suite.toml", "--out", "gate")[0] == 1
    (again,) = (tmp_path / "gate").glob("*/card.json")
    assert cc.load(again).input_effect.mean == pytest.approx(fixed.after.input_effect.mean, abs=1e-4)
    assert command("repair", "out/model", *arguments, "--out", "out")[0] == 2


NET = """
import torch

def build():
    model = torch.nn.Linear(3, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, 4.0, 0.0]])
    return model
"""


def test_a_plain_module_gets_a_suite_that_loads_the_repaired_weights(command, tmp_path):
    (tmp_path / "net.py").write_text(NET)
    pairs = two_cues(1)
    frame = pd.DataFrame(np.asarray(pairs.inputs.items), columns=["a", "b", "c"])
    frame.assign(pair=pairs.pair.codes, label=pairs.label.codes).to_csv("pairs.csv", index=False)
    arguments = ["--concept", "b", "--pair", "pair", "--label", "label", "--out", "out"]
    assert command("repair", "net.py:build", "pairs.csv", *arguments)[::2] == (0, "")
    assert command("audit", "out/suite.toml", "--out", "gate")[0] == 0


SCREENED = """
import torch

def build():
    model = torch.nn.Linear(3, 1, bias=False)
    model.weight.data = torch.tensor([[3.0, 0.0, 2.0]])
    return model
"""


def test_a_screens_finding_goes_to_a_repair_and_its_model_to_the_gate(command, tmp_path):
    (tmp_path / "net.py").write_text(SCREENED)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"skill": rng.normal(size=2500), "age": rng.normal(size=2500), "Sex": rng.choice([-1, 1], 2500)}
    )
    frame.assign(hired=1 * (frame.skill > 0)).to_csv("people.csv", index=False)
    _, printed, _ = command("screen", "net.py:build", "people.csv", "--label", "hired", "--out", "screen")
    assert [(each.name, each.role) for each in cc.load_result("screen").findings] == [
        ("Sex", "shortcut"),
        ("skill", "task"),
    ]

    status, _, error = command("repair", "net.py:build", "screen")
    assert status == 2 and "--finding: 'Sex', 'skill'" in error
    assert "Did you mean 'skill'" in command("repair", "net.py:build", "screen", "--finding", "skil")[2]
    (line,) = [line for line in printed.splitlines() if "claimcard repair" in line]
    status, printed, _ = command(*shlex.split(line)[1:])
    assert status == 0 and "On the ordinary rows, the accuracy is" in cc.load_result("claimcard-repair").reason
    assert command(*shlex.split(printed.splitlines()[-1])[1:])[0] == 0
    assert command("audit", "net.py:build", "claimcard-repair/suite.toml", "--out", "original")[0] == 1
    stored = json.loads((tmp_path / "claimcard-repair/model/certificate.json").read_text())
    assert stored["concepts"] == ["Sex"]
    assert "'-1', '1'" in stored["covers"][0] and stored["not_covered"] and stored["format"] == 2


def test_only_the_ordinary_rows_may_have_labels(command, tmp_path):
    (tmp_path / "net.py").write_text(NET)
    pairs = two_cues(1)
    frame = pd.DataFrame(np.asarray(pairs.inputs.items), columns=["a", "b", "c"])
    frame.assign(pair=pairs.pair.codes).to_csv("pairs.csv", index=False)
    frame.assign(a=frame.a + 0.001, b=0.0, Label=pairs.label.codes, note="x")[::2].to_csv("keep.csv", index=False)
    arguments = ["repair", "net.py:build", "pairs.csv", "--concept", "b", "--pair", "pair", "--keep", "keep.csv"]
    arguments += ["--input", "a", "--input", "b", "--input", "c", "--method", "erase", "--out", "out"]
    command(*arguments, "--label", "label")
    assert "On the ordinary rows, the accuracy is" in cc.load_result("out").reason
    assert "do not name one of the model's classes" in command(*arguments, "--keep-label", "note")[2]
    assert "'lable'" in command(*arguments, "--label", "lable")[2]


def test_a_repair_whose_logits_look_like_probabilities_is_still_audited():
    model = linear(0.0, 4.0, 0.01)
    model.bias.data.fill_(0.5)
    pairs = two_cues(1)
    fixed = cc.repair(model, cc.Examples(pairs.inputs, pairs.concept.codes, pair=pairs.pair.codes), method="erase")
    assert 0 < fixed.model(torch.zeros(1, 3)).item() < 1 and not fixed.certified


def test_what_cannot_be_repaired_is_refused():
    with pytest.raises(cc.InputError, match="can only be called"):
        cc.repair(lambda rows: rows[:, 0], two_cues(1))
    with pytest.raises(cc.InputError, match="needs pairs"):
        cc.repair(linear(1.0, 1.0, 1.0), tiny.unpaired(100))
    with pytest.raises(cc.InputError, match="needs 20"):
        cc.repair(linear(1.0, 1.0, 1.0), two_cues(1, count=10))
