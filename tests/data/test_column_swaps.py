"""Pairs from a table's columns, in Python and from files."""

import numpy as np
import pandas as pd
import pytest
import torch
from tables import census, pipeline

import claimcard as cc

MARRIED = {"role": ["Wife", "Husband"]}


def members(pairs):
    return pairs.inputs.items.native


def test_each_row_gets_each_value_and_keeps_its_other_columns_and_types():
    frame = census(50).assign(skill=lambda rows: rows.skill.mask(rows.index % 7 == 0))
    pairs = cc.make_pairs(frame, cc.ColumnSwap("town"), label="paid", by=["sex"])
    made = members(pairs)
    assert made.town.tolist() == ["east", "north", "south"] * 50
    assert made.dtypes.equals(frame.drop(columns="paid").dtypes)
    pd.testing.assert_frame_equal(made.drop(columns="town")[::3], frame.drop(columns=["town", "paid"]))
    assert pairs.concept.name == "town"
    assert pairs.label.cells(np.arange(0, 150, 3)) == frame.paid.tolist()


def test_a_dependent_column_moves_with_the_swap_and_otherwise_there_is_a_warning():
    frame = census()
    with pytest.warns(UserWarning, match="sex is 'Female' and role is 'Husband'"):
        careless = cc.make_pairs(frame, cc.ColumnSwap("sex"))
    assert "almost never occur" in careless.notes[0]
    pairs = cc.make_pairs(frame, cc.ColumnSwap("sex", ["Female", "Male"], along=MARRIED))
    combinations = set(zip(members(pairs).sex, members(pairs).role, strict=True))
    assert combinations == {("Female", "Wife"), ("Male", "Husband"), ("Female", "Single"), ("Male", "Single")}
    assert pairs.notes == []


def test_a_quantity_gets_a_grid_over_its_range_and_a_fraction_is_not_rounded():
    frame = census()
    ages = cc.make_pairs(frame, cc.ColumnSwap("age")).concept.values
    assert len(ages) == 9 and ages[0] <= 19 and ages[-1] >= 78
    assert members(cc.make_pairs(frame, cc.ColumnSwap("age", [20.5, 30]))).age[:2].tolist() == [20.5, 30]
    small = frame.astype({"age": "int8"})
    assert members(cc.make_pairs(small, cc.ColumnSwap("age", [20, 300]))).age[:2].tolist() == [20, 300]


def test_several_swaps_give_their_intersections():
    swaps = [cc.ColumnSwap("sex", ["Female", "Male"], along=MARRIED), cc.ColumnSwap("town", ["north", "south"])]
    pairs = cc.make_pairs(census(20), swaps)
    assert pairs.concept.values == ["Female & north", "Female & south", "Male & north", "Male & south"]
    assert pairs.concept.name == "sex & town"


def test_a_value_that_the_data_lacks_is_set_with_a_warning():
    with pytest.warns(UserWarning, match="'town' is never 'west'"):
        pairs = cc.make_pairs(census(20), cc.ColumnSwap("town", ["east", "west"]))
    assert members(pairs).town[:2].tolist() == ["east", "west"]


def test_an_array_is_swapped_by_place():
    pairs = cc.make_pairs(np.array([[0.5, 1.0], [2.5, 0.0]]), cc.ColumnSwap(1))
    assert pairs.inputs.items.tolist() == [[0.5, 0], [0.5, 1], [2.5, 0], [2.5, 1]]


def test_a_function_gets_a_row_with_its_names():
    frame = census(30).drop(columns="paid")

    def older(row):
        row["age"] += 10 * (row["sex"] == "Male")
        return row

    pairs = cc.make_pairs(frame, older, placebo=cc.ColumnSwap("town"))
    assert pairs.untouched == np.flatnonzero(frame.sex == "Female").tolist()
    assert set(np.diff(members(pairs).age.to_numpy().reshape(-1, 2)).ravel()) == {10}
    assert (pairs.placebo.items.native.town != members(pairs).town).all()


@pytest.mark.parametrize(
    ("swap", "message"),
    [
        (lambda: cc.ColumnSwap("sexe"), "no column 'sexe'.*'sex'"),
        (lambda: cc.ColumnSwap("sex", ["female", "Male"]), "never has the value 'female'"),
        (lambda: cc.ColumnSwap("age", ["20", "30"]), "holds numbers"),
        (lambda: cc.ColumnSwap("sex", ["Male", "Male"]), "each once"),
        (lambda: cc.ColumnSwap("sex", along=MARRIED), "which entry"),
        (lambda: [cc.ColumnSwap("sex"), cc.ColumnSwap("sex")], "twice"),
    ],
)
def test_a_doubtful_swap_is_refused(swap, message):
    with pytest.raises(cc.InputError, match=message):
        cc.make_pairs(census(40), swap())


def test_a_pipeline_and_a_network_see_the_same_rows():
    frame = census()
    pairs = cc.make_pairs(frame, cc.ColumnSwap("sex", ["Female", "Male"], along=MARRIED), label="paid")
    fitted = pipeline(frame)
    network = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(6, 1)).double()
    network[1].weight.data = torch.tensor(fitted[-1].coef_)
    network[1].bias.data = torch.tensor(fitted[-1].intercept_)
    subject = cc.Subject(network, preprocess=lambda rows: torch.tensor(fitted[0].transform(rows)))
    low = [(fitted.predict(frame.assign(sex=sex)) == "low").sum() for sex in ("Female", "Male")]
    for card in (cc.audit(fitted, pairs), cc.audit(subject, pairs, ["0"])):
        assert card.verdict == "used"
        assert card.decisions.flips == low[0] - low[1]


@pytest.mark.parametrize("saved", ["clean", "semicolons", "untidy"])
def test_a_file_keeps_its_types_and_its_missing_cells(tmp_path, saved):
    frame = census(200).assign(skill=lambda rows: rows.skill.mask(rows.index % 9 == 0))
    path = tmp_path / "people.csv"
    if saved == "semicolons":
        frame.to_csv(path, sep=";", decimal=",", index=False, na_rep="NA")
    elif saved == "untidy":
        path.write_text("Census\n\n" + frame.rename(columns=str.title).to_csv(index=False))
    else:
        frame.to_csv(path, index=False)
    examples = cc.Examples.from_file(path, concept="sex", label="paid")
    assert any("23 in" in note for note in examples.notes)
    fitted = pipeline(frame)
    rates = cc.audit(fitted, examples).to_frame("values").set_index("value").rate
    expected = pd.Series(fitted.predict(frame) == "low").groupby(frame.sex).mean()
    assert rates.to_dict() == pytest.approx(expected.to_dict())


def test_the_commands_go_from_a_file_to_tables_of_results(command, tmp_path):
    frame = census()
    frame.to_csv(tmp_path / "people.csv", index=False)
    (tmp_path / "model.py").write_text("from tables import *\ndef build():\n    return pipeline(census())\n")
    status, out, _ = command("pairs", "people.csv", "--column", "SEX=female,male", "--along", "role=Wife,Husband")
    assert status == 0 and "800 pairs" in out and "--pair pair --concept sex" in out
    arguments = ["model.py:build", "pairs.jsonl", "--pair", "pair", "--concept", "sex", "--label", "paid"]
    assert command("audit", *arguments, "--csv", "--out", "out", "--fail-if", "used")[0] == 1
    rates = pd.read_csv(tmp_path / "out/card.values.csv").set_index("value").rate
    for sex in ("Female", "Male"):
        assert rates[sex] == pytest.approx((pipeline(frame).predict(frame.assign(sex=sex)) == "low").mean())
    assert len(pd.read_csv(tmp_path / "out/card.pairs.csv")) == 800
    # A card without examples takes the earlier card's rows with it.
    assert command("audit", *arguments, "--no-examples", "--out", "out")[0] == 0
    assert not list((tmp_path / "out").glob("card.pairs*")) + list((tmp_path / "out").glob("card.rows*"))
