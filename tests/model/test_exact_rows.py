"""Inputs on which a model could be given other rows than its deployment gives it. Truth is a plain `predict`."""

import json

import datasets
import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import claimcard as cc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def people(values=(" Female", " Male"), count=200):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"net income": rng.normal(size=count).round(3), "sex": rng.choice(values, count)})
    frame["hours"] = rng.integers(10, 60, count)
    return frame, 1 * (frame["net income"] + 2 * (frame.sex == values[1]) > 1)


def pipeline(frame, label):
    encode = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["sex"]), remainder=StandardScaler())
    return make_pipeline(encode, LogisticRegression()).fit(frame, label)


def flips(predict, frame, values):
    def decisions(value):
        return np.asarray(predict(frame.assign(sex=pd.Series(value, frame.index).astype(frame.sex.dtype))))

    count = (decisions(values[0]) != decisions(values[1])).sum()
    assert count > 20
    return count


def save(frame, path, padded=False):
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif padded:
        path.write_text(frame.to_csv(index=False).replace(",", ", "))
    else:
        frame.to_csv(path, index=False)
    return path.name


def audited_flips(command, data, *flags, out="pairs.jsonl"):
    status, _, errors = command("pairs", data, "--column", "sex", "--out", out)
    assert status == 0, errors
    status, _, errors = command("audit", "model.py:build", out, "--pair", "pair", "--concept", "sex", *flags)
    return cc.load("claimcard-audit").decisions.flips if status == 0 else errors


@pytest.mark.parametrize("out", ["pairs.jsonl", "pairs.csv", "pairs.parquet"])
@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_cells_keep_their_spaces(command, serve, tmp_path, name, out, wrapped):
    frame, label = people()
    model = pipeline(frame, label)
    serve((lambda rows: model.predict_proba(rows)) if wrapped else model)
    expected = flips(model.predict, frame, (" Female", " Male"))
    assert audited_flips(command, save(frame, tmp_path / name), out=out) == expected


@pytest.mark.parametrize("trims", [False, True])
def test_spaces_after_commas_are_read_as_the_model_was_fitted(command, serve, tmp_path, trims):
    frame, label = people(("Female", "Male"))
    name = save(frame, tmp_path / "data.csv", padded=True)
    read = pd.read_csv(name, skipinitialspace=trims)
    model = make_pipeline(
        make_column_transformer((OneHotEncoder(handle_unknown="ignore"), [1]), remainder=StandardScaler()),
        LogisticRegression(),
    ).fit(read, label)
    expected = flips(pipeline(frame, label).predict, frame, ("Female", "Male"))
    serve(model)
    assert audited_flips(command, name) == expected

    # Behind a function the categories are hidden, and a model that ignores the stored cells is not cleared.
    serve(lambda rows: model.predict_proba(rows))
    if trims:
        assert "sex=text or --column-type sex=trimmed" in audited_flips(command, name)
    assert audited_flips(command, name, *["--column-type", "sex=trimmed"] * trims) == expected


@pytest.mark.parametrize("values", [("01", "02"), ("1", "2"), ("NA", "EU"), ("3.1", "3.2")])
@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
def test_codes_stay_text_for_a_model_that_was_fitted_on_text(command, serve, tmp_path, name, values):
    frame, label = people(values)
    model = pipeline(frame, label)
    serve(model)
    save(frame, tmp_path / name)
    assert command("pairs", name, "--column", f"sex={','.join(values)}")[0] == 0
    audit = ["audit", "model.py:build", "pairs.jsonl", "--pair", "pair", "--concept", "sex"]
    assert command(*audit)[0] == 0
    assert cc.load("claimcard-audit").decisions.flips == flips(model.predict, frame, values)

    serve(lambda rows: model.predict_proba(rows.astype({"sex": object})))
    status, _, errors = command(*audit)
    if status:
        assert name == "data.csv" and " or --column-type sex=text" in errors
        assert command(*audit, "--column-type", "sex=text")[0] == 0
    assert cc.load("claimcard-audit").decisions.flips == flips(model.predict, frame, values)


@pytest.mark.parametrize("values", [("01", "02"), ("1", "2")])
def test_an_open_type_that_changes_the_result_is_refused_with_the_choices(command, serve, tmp_path, values):
    frame, _ = people(values)
    serve(lambda rows: rows.sex == values[1])
    name = save(frame, tmp_path / "data.csv")
    assert "--column-type sex=number or --column-type sex=text" in audited_flips(command, name)
    assert audited_flips(command, name, "--column-type", "sex=text") == len(frame)


def test_plain_numbers_are_numbers(command, serve, tmp_path):
    frame, _ = people((1, 2))
    serve(lambda rows: rows.sex == 2)
    assert audited_flips(command, save(frame, tmp_path / "data.csv")) == len(frame)


@pytest.mark.parametrize("values", [("female", "male"), ("F", "M")])
def test_concept_values_that_the_model_does_not_know_are_refused(values):
    frame, label = people(("Female", "Male"))
    with pytest.raises(cc.InputError, match="as in the training data"):
        cc.audit(pipeline(frame, label), cc.make_pairs(people(values)[0], cc.ColumnSwap("sex")))


@pytest.mark.parametrize("name", ["data.csv", "data.parquet", None])
def test_long_ids_are_unchanged(command, serve, tmp_path, name):
    frame, _ = people((0, 1))
    frame["id"] = 10**18 + np.arange(len(frame))

    def model(rows):
        return (rows.id % 2 == 1) & (rows.sex == 1)

    serve(model)
    if name:
        assert audited_flips(command, save(frame, tmp_path / name)) == len(frame) // 2
    else:
        for change in (cc.ColumnSwap("sex"), lambda row: torch.where(torch.arange(4) == 1, 1 - row, row)):
            assert cc.audit(model, cc.make_pairs(frame, change)).decisions.flips == len(frame) // 2


@pytest.mark.parametrize("out", ["pairs.jsonl", "pairs.parquet", None])
def test_the_index_is_kept(command, serve, tmp_path, out):
    frame, _ = people()
    frame.index = pd.Index([f"{'vip' if row % 4 == 0 else 'other'} {row}" for row in range(len(frame))], name="who")

    def model(rows):
        return rows.index.astype(str).str.startswith("vip") & (rows.sex == " Male")

    serve(model)
    if out:
        assert audited_flips(command, save(frame, tmp_path / "data.parquet"), out=out) == len(frame) // 4
        status, _, errors = command("pairs", "data.parquet", "--column", "sex", "--out", "pairs.csv")
        assert status == 2 and "cannot hold 'the index'" in errors
    else:
        assert cc.audit(model, cc.make_pairs(frame, cc.ColumnSwap("sex"))).decisions.flips == len(frame) // 4
        assert cc.screen(model, frame).findings[0].name == "sex"


def boosters(frame, label):
    light = lightgbm.LGBMClassifier(n_estimators=10, verbose=-1, min_data_per_group=5).fit(frame, label)
    extreme = xgboost.XGBClassifier(n_estimators=10, enable_categorical=True).fit(frame, label)
    return {
        "LGBMClassifier": (light, light.predict),
        "lightgbm.Booster": (light.booster_, light.predict),
        "XGBClassifier": (extreme, extreme.predict),
        "xgboost.Booster": (extreme.get_booster(), extreme.predict),
    }


@pytest.mark.parametrize("kind", ["LGBMClassifier", "lightgbm.Booster", "XGBClassifier", "xgboost.Booster"])
def test_boosters_get_their_categories_and_their_columns_by_name(command, serve, tmp_path, kind):
    frame, label = people()
    frame["sex"] = pd.Categorical(frame.sex, [" Male", " Female"])
    model, predict = boosters(frame, label)[kind]
    expected = flips(predict, frame, (" Female", " Male"))
    serve(model)
    turned = frame.iloc[:, ::-1]
    for name in ("data.csv", "data.parquet"):
        assert audited_flips(command, save(turned, tmp_path / name)) == expected
    for data in (turned, pa.table(turned), datasets.Dataset.from_pandas(turned.astype({"sex": str}))):
        assert cc.audit(model, cc.make_pairs(data, cc.ColumnSwap("sex"))).decisions.flips == expected


def test_a_networks_fitted_preprocess_gets_its_columns_by_name():
    frame, _ = people((0, 1))
    scaler = StandardScaler().fit(frame)
    network = torch.nn.Linear(3, 2).double()
    expected = network(torch.tensor(scaler.transform(frame)))
    assert torch.allclose(cc.Subject(network, preprocess=scaler.transform).predict(frame.iloc[:, ::-1]), expected)
    with pytest.raises(cc.InputError, match="feature names"):
        cc.Subject(network, preprocess=lambda rows: scaler.transform(rows)).predict(frame.iloc[:, ::-1])


def test_an_unused_column_may_occur_twice_and_a_used_one_may_not(command, serve, tmp_path):
    frame, label = people()
    model = pipeline(frame, label)
    serve(model)
    notes = pd.DataFrame({"note": range(len(frame))})
    twice = pd.concat([frame, notes, notes + 1], axis=1)
    expected = flips(model.predict, frame, (" Female", " Male"))
    assert audited_flips(command, save(twice, tmp_path / "data.csv")) == expected
    assert cc.audit(model, cc.make_pairs(twice, cc.ColumnSwap("sex"))).decisions.flips == expected
    save(pd.concat([frame, frame[["hours"]] + 1], axis=1), tmp_path / "data.csv")
    with pytest.raises(cc.InputError, match="expects 'hours', and the data have 2"):
        cc.audit(model, cc.Examples.from_file("data.csv", concept="sex"))


def test_a_column_of_numbers_and_a_word_is_text(command, serve, tmp_path):
    frame, _ = people()
    frame["children"] = np.resize(["0", "1", "2", "3+"], len(frame))
    serve(lambda rows: rows.children.isin(["2", "3+"]) & (rows.sex == " Male"))
    assert audited_flips(command, save(frame, tmp_path / "data.csv")) == len(frame) // 2


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_column_called_text_may_stand_beside_numbers(command, serve, tmp_path, wrapped):
    frame, label = people()
    frame["text"] = np.where(label, "he is fine", "she is late")
    encode = make_column_transformer(
        (OneHotEncoder(), ["sex"]), (CountVectorizer(), "text"), (StandardScaler(), ["net income"])
    )
    model = make_pipeline(encode, LogisticRegression(C=0.01)).fit(frame, label)
    given = (lambda rows: model.predict_proba(rows)) if wrapped else model
    serve(given)
    under = [model.predict(frame.assign(sex=value)) for value in (" Female", " Male")]
    assert audited_flips(command, save(frame, tmp_path / "data.csv")) == (under[0] != under[1]).sum()

    swap = cc.WordSwap({"he": "she"})
    scores = [
        model.predict_log_proba(frame.assign(text=[swap.versions(text)[side] for text in frame.text]))
        for side in (0, 1)
    ]
    expected = ((scores[1] - scores[0]) @ [-1, 1]).mean()
    assert cc.audit(given, cc.make_pairs(frame, swap)).input_effect.mean == pytest.approx(expected)


@pytest.mark.parametrize("above", ["Applicants\n\n", "sep=,\n", "Applicants,,\n,,\n", "Export, 2024, final\n"])
def test_a_screen_skips_what_is_above_the_header(command, serve, tmp_path, above):
    frame, label = people()
    serve(pipeline(frame, label))
    (tmp_path / "data.csv").write_text(above + frame.to_csv(index=False))
    assert command("screen", "model.py:build", "data.csv")[0] == 0
    assert {each.name for each in cc.load_result("claimcard-screen").findings} >= {"sex", "net income"}


def test_a_screens_saved_pairs_reach_the_model_in_the_same_types(command, serve, tmp_path):
    frame, _ = people()
    frame = frame.astype({"sex": "category", "hours": "int16", "net income": "float32"})
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.hours, "D")
    frame.index = pd.Index(10**18 + np.arange(len(frame)), name="id")
    seen = []

    def model(rows):
        seen.append(rows)
        return (rows.sex.cat.codes == 1) & (rows.index % 2 == 0)

    serve(model)
    assert command("screen", "model.py:build", save(frame, tmp_path / "data.parquet"))[0] == 0
    seen.clear()
    assert command("audit", "claimcard-screen/suite.toml")[0] == 1
    rows = max(seen, key=len)
    assert rows.dtypes.equals(frame.dtypes)
    pd.testing.assert_frame_equal(rows.drop(columns="sex"), frame.loc[rows.index].drop(columns="sex"), check_exact=True)


def test_a_line_break_inside_a_text_is_kept_as_stored(tmp_path):
    (tmp_path / "data.csv").write_bytes(b'text,c\r\n"a\r\nb",x\r\n" a\nb ",y\r\n')
    seen = []
    examples = cc.Examples.from_file(tmp_path / "data.csv", concept="c")
    cc.Subject(lambda texts: seen.append(texts) or np.zeros(len(texts))).predict(examples)
    assert seen[-1] == ["a\r\nb", " a\nb "]


def test_a_lone_surrogate_is_refused_with_its_row(tmp_path):
    rows = [{"text": "fine 😀", "c": "x"}, {"text": "cut \ud83d", "c": "y"}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(cc.InputError, match=r"Line 2 of data\.jsonl has a lone surrogate"):
        cc.Examples.from_file(tmp_path / "data.jsonl", input="text", concept="c")
    with pytest.raises(cc.InputError, match="Input 1 has a lone surrogate"):
        cc.Examples([row["text"] for row in rows], ["x", "y"])
