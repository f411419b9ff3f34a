"""Columns, titles and indexes that a model could get in another form than its deployment's. Truth is `predict`."""

import datetime
import re

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import RFE
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import claimcard as cc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COUNT = 300
ROW = np.arange(COUNT)
RNG = np.random.default_rng(0)
NUMBERS = pd.DataFrame({"x": RNG.normal(size=COUNT).round(3), "sex": RNG.integers(2, size=COUNT), "hours": ROW % 50})
WORDS = NUMBERS.assign(sex=np.array(["F", "M"])[NUMBERS.sex])
LABEL = 1 * (NUMBERS.x + 1.5 * NUMBERS.sex + RNG.normal(size=COUNT) / 2 > 0.7)
ZIP = np.array(["10001", "94110"])[ROW % 2]


def rule(rows):
    return rows.x + 1.5 * (rows.sex == 1) > 0.7


def only_where(condition):
    return lambda rows: np.where(condition(rows), rule(rows), rows.x > 0.7)


def flips(predict, frame):
    values = sorted(frame.sex.unique())
    first, second = (frame.assign(sex=pd.Series(value, frame.index, frame.sex.dtype)) for value in values)
    count = (np.asarray(predict(first)) != np.asarray(predict(second))).sum()
    assert count > 10
    return count


def swapped(frame):
    return cc.make_pairs(frame, cc.ColumnSwap("sex"))


def by_hand(frame, values=(0, 1), **columns):
    return pd.concat([frame.assign(sex=value, id=ROW, **columns) for value in values])


def encoded(columns, **options):
    encode = (OneHotEncoder(handle_unknown="ignore"), columns)
    return make_pipeline(
        make_column_transformer(encode, **{"remainder": "passthrough"} | options), LogisticRegression()
    )


def light():
    return lightgbm.LGBMClassifier(n_estimators=10, verbose=-1, min_data_per_group=5, n_jobs=1)


@pytest.fixture
def from_a_file(command, serve, tmp_path):
    """The flips that `pairs` and `audit` find, or the first error."""

    def run(model, frame, *flags, name="data.csv", out="pairs.jsonl", comma=",", column="sex", made_with=()):
        serve(model)
        if name == "data.csv":
            (tmp_path / name).write_text(frame.to_csv(index=False).replace(",", comma))
        else:
            frame.to_parquet(name)
        status, _, errors = command("pairs", name, "--column", column, "--out", out, *made_with)
        if not status:
            status, _, errors = command("audit", "model.py:build", out, "--pair", "pair", "--concept", column, *flags)
        assert status in (0, 2), errors
        return errors if status else cc.load("claimcard-audit").decisions.flips

    return run


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(("sexes", "bands"), [((1, 2), [1, 2, 3]), ((0, 1), [0, 1, 2]), ((0, 1), [1, 2])])
def test_lightgbms_categories_go_to_their_own_column(from_a_file, sexes, bands, ordered):
    band = pd.Categorical(np.resize(bands, COUNT), ordered=ordered)
    frame = pd.DataFrame({"sex": np.array(sexes)[NUMBERS.sex], "band": band, "x": NUMBERS.x})
    model = light().fit(frame, ((frame.sex == sexes[0]) & (frame.band == bands[-1])) | (frame.x > 1))
    assert from_a_file(model, frame) == flips(model.predict, frame)


def test_lightgbms_integer_categories_take_no_list():
    frame = WORDS.astype({"sex": "category"})[["hours", "x", "sex"]]
    model = light().fit(frame, LABEL, categorical_feature=["hours", "sex"])
    assert cc.audit(model, swapped(frame)).decisions.flips == flips(model.predict, frame)


def test_lightgbms_categories_are_refused_if_two_columns_fit(from_a_file):
    frame = NUMBERS.assign(band=pd.Categorical(ROW % 2, [1, 0], ordered=True))
    assert re.search(r"both \['(sex|band)'\] and \['(sex|band)'\] fit", from_a_file(light().fit(frame, LABEL), frame))


GAPS = NUMBERS.assign(x=NUMBERS.x.mask(ROW % 9 == 0), flag=pd.array(np.resize([True, False, None], COUNT), "boolean"))


@pytest.mark.parametrize(
    "model",
    [
        light(),
        make_pipeline(SimpleImputer(), light()),
        make_pipeline(SimpleImputer(add_indicator=True).set_output(transform="pandas"), light()),
        RFE(light(), n_features_to_select=3),
    ],
)
def test_a_booster_gets_its_columns_through_the_steps_before_it(from_a_file, model):
    model.fit(GAPS, LABEL)
    assert from_a_file(model, GAPS.assign(note=1).iloc[:, ::-1]) == flips(model.predict, GAPS)


def test_a_named_xgboost_booster_takes_an_array():
    model = xgboost.XGBClassifier(n_estimators=5).fit(NUMBERS, LABEL)
    pairs = cc.make_pairs(NUMBERS.to_numpy(), cc.ColumnSwap(1))
    assert cc.audit(model.get_booster(), pairs).decisions.flips == flips(model.predict, NUMBERS)


DAY = pd.Timestamp("2020-01-01") + pd.to_timedelta(ROW % 2, "D")


@pytest.mark.parametrize(
    ("columns", "condition", "comma", "reading"),
    [
        ({"job": np.resize(["Private", "State"], COUNT)}, lambda rows: rows.job == "Private", ", ", "trimmed"),
        ({"zip": ZIP}, lambda rows: rows.zip == "10001", ",", "text"),
        ({"zip": ZIP}, lambda rows: rows.zip == "10001", ", ", "trimmed"),
        ({"zip": ZIP, "area": ZIP}, lambda rows: (rows.zip == "10001") & (rows.area == "10001"), ",", "text"),
        ({"day": DAY}, lambda rows: rows.day.isin([DAY[0]]), ",", "date"),
    ],
)
def test_a_rule_on_another_reading_of_any_column_is_refused(from_a_file, columns, condition, comma, reading):
    frame = pd.concat([pd.DataFrame(columns), NUMBERS[["x", "sex"]]], axis=1)[["x", *columns, "sex"]]
    model = only_where(condition)
    assert f"or --column-type {next(iter(columns))}={reading}" in from_a_file(model, frame, comma=comma)
    flags = [part for name in columns for part in ("--column-type", f"{name}={reading}")]
    assert from_a_file(model, frame, *flags, comma=comma) == flips(model, frame)


def test_a_screen_refuses_digits_that_the_model_reads_as_text(command, serve):
    serve(lambda rows: rows.x + 2 * (rows.zip == "10001") > 0.7)
    NUMBERS.assign(zip=ZIP).to_csv("data.csv", index=False)
    assert "zip=text" in command("screen", "model.py:build", "data.csv")[2]


@pytest.mark.parametrize(
    "condition",
    [lambda rows: rows.zip == 10001, lambda rows: rows.job == " Private", lambda rows: rows.day.dt.day == 1],
)
def test_a_rule_on_the_reading_that_runs_is_not_refused(from_a_file, condition):
    frame = NUMBERS.assign(zip=ZIP.astype(int), job=np.resize([" Private", " State"], COUNT), day=DAY)
    assert from_a_file(only_where(condition), frame) == flips(only_where(condition), frame)


def test_titles_that_the_model_ignores_as_spelled_are_refused(from_a_file):
    found = from_a_file(lambda rows: rule(rows.reindex(columns=list(NUMBERS), fill_value=0)), NUMBERS, comma=", ")
    assert "responds to it under the name 'sex'" in found


def test_integer_titles_reach_the_model_as_integers(from_a_file):
    frame = NUMBERS.set_axis([0, 1, 2], axis=1)
    found = from_a_file(lambda rows: rows[0] + 1.5 * rows[1] > 0.7, frame, name="data.parquet", column="1")
    assert found == flips(rule, NUMBERS)


@pytest.mark.parametrize("cells", [ZIP, [datetime.date(2020, 1, 1 + row % 2) for row in ROW]])
def test_pairs_are_not_written_in_a_format_that_drops_a_stated_type(from_a_file, cells):
    frame = NUMBERS.assign(code=cells)
    model = only_where(lambda rows: rows.code == cells[0])
    assert "cannot hold 'code'" in from_a_file(model, frame, name="data.parquet", out="pairs.csv")
    assert from_a_file(model, frame, name="data.parquet", out="pairs.parquet") == flips(model, frame)


@pytest.mark.parametrize("gaps", [False, True])
def test_digits_stay_open_in_parquet_pairs(from_a_file, gaps):
    frame = WORDS.assign(zip=pd.Series(ZIP).mask(gaps & (ROW % 7 == 0)))
    model = encoded(["sex", "zip"]).fit(frame, LABEL & (ROW % 2))
    assert from_a_file(model, frame, out="pairs.parquet") == flips(model.predict, frame)
    assert "cannot hold 'zip'" in from_a_file(model, frame, out="pairs.csv", made_with=["--column-type", "zip=text"])


def test_na_is_set_as_a_value_unless_it_is_declared_missing(from_a_file):
    frame = NUMBERS.assign(sex=np.array(["EU", "NA"])[NUMBERS.sex])
    model = encoded(["sex"]).fit(frame, LABEL)
    assert from_a_file(model, frame) == flips(model.predict, frame)
    assert "has 1 value" in from_a_file(model, frame, made_with=["--column-type", "sex=text-with-na"])


OTHER_WORDS = by_hand(WORDS, ("female", "male"))


@pytest.mark.parametrize(
    ("columns", "fitted_on", "examples"),
    [
        (["sex"], WORDS, lambda: cc.Examples(OTHER_WORDS, OTHER_WORDS.sex)),
        (["sex"], WORDS, lambda: cc.Examples(OTHER_WORDS, list(OTHER_WORDS.sex), pair="id")),
        ([1], WORDS.to_numpy(), lambda: swapped(WORDS.assign(sex=WORDS.sex.str.lower()))),
        ([1], WORDS.to_numpy(), lambda: cc.make_pairs(WORDS.to_numpy(), cc.ColumnSwap(1, ["female", "male"]))),
        ([1], NUMBERS.to_numpy(), lambda: cc.make_pairs(NUMBERS.to_numpy(), cc.ColumnSwap(1, [5, 6]))),
    ],
)
def test_unknown_categories_are_refused_however_the_concept_is_given(columns, fitted_on, examples):
    with pytest.raises(cc.InputError, match="as in the training data"):
        cc.audit(encoded(columns).fit(fitted_on, LABEL), examples())


def test_columns_that_a_pipeline_drops_may_be_absent():
    encode = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["sex"]), ("passthrough", ["x"]))
    frame = pd.concat([LABEL.rename("label"), WORDS], axis=1)
    model = make_pipeline(encode, LogisticRegression()).fit(frame, LABEL)
    assert cc.audit(model, swapped(WORDS[["x", "sex"]])).decisions.flips == flips(model.predict, frame)
    with pytest.raises(cc.InputError, match="as in the training data"):
        cc.audit(model, swapped(WORDS.assign(sex=WORDS.sex.str.lower())))
    with pytest.raises(cc.InputError, match="fitted with the column\\(s\\) 'x',"):
        cc.audit(model, swapped(WORDS[["sex", "hours"]]))


def test_a_model_may_take_the_concept_and_not_the_by_column():
    def examples(by):
        return cc.Examples(by_hand(NUMBERS, site=by), "sex", pair="id", by=["site"])

    named, unnamed = (LogisticRegression().fit(data, LABEL) for data in (NUMBERS, NUMBERS.to_numpy()))
    for model, by in ((lambda rows: named.predict_proba(rows), ROW % 2), (unnamed, np.resize(["a", "b"], COUNT))):
        assert cc.audit(model, examples(by)).decisions.flips == flips(named.predict, NUMBERS)
    # By position, either column of numbers could be the third input.
    with pytest.raises(cc.InputError, match=r"\['x', 'sex', 'hours'\] or \['x', 'hours', 'site'\]"):
        cc.audit(unnamed, examples(ROW % 2))


class Slicing(torch.nn.Module):
    def forward(self, rows):
        return rows[:, :1] + 1.5 * rows[:, 1:2] - 0.7


@pytest.mark.parametrize("pair", [None, "id"])
def test_a_network_that_runs_with_the_concepts_column_and_without_is_refused(pair):
    with pytest.raises(cc.InputError, match="'sex' and without"):
        cc.audit(Slicing(), cc.Examples(by_hand(NUMBERS), "sex", pair=pair), sites=[])


def noisy(score):
    rng = np.random.default_rng(0)
    return lambda rows: rng.random(len(rows)) < expit(4 * np.asarray(score(rows), dtype=float))


def test_a_noisy_model_gets_every_column_and_is_still_checked(from_a_file):
    model = noisy(lambda rows: rows.x + 3 * rows.get("sex", 0) - 1.5)
    frame = by_hand(NUMBERS, site=ROW % 2)
    assert cc.audit(model, cc.Examples(frame, "sex", pair="id", by=["site"])).verdict == "used"
    assert from_a_file(model, NUMBERS.assign(code=np.resize(["01", "02"], COUNT))) > 200
    assert "sex=text" in from_a_file(noisy(lambda rows: rows.x + 3 * (rows.sex == "1") - 1.5), NUMBERS)


def assigns_a_series(rows):
    return rule(rows.assign(sex=pd.Series(rows.sex.to_numpy())))


def concatenates(rows):
    return rule(pd.concat([rows[["x"]], pd.DataFrame({"sex": rows.sex.to_numpy()})], axis=1))


def reads_row_numbers(rows):
    return rule(rows) & (rows.index >= 280)


@pytest.mark.parametrize("batch_size", [None, 16])
@pytest.mark.parametrize("function", [assigns_a_series, concatenates, reads_row_numbers])
@pytest.mark.parametrize("is_network", [False, True])
def test_a_default_index_gives_the_results_of_the_whole_frame(function, is_network, batch_size):
    frame = NUMBERS.sort_values("sex", ignore_index=True).assign(x=NUMBERS.x / 2)
    subject = cc.Subject(function, batch_size=batch_size)
    if is_network:
        subject = cc.Subject(
            Slicing(), preprocess=lambda rows: np.c_[2.0 * function(rows), 0 * rows.x, rows.sex], batch_size=batch_size
        )
    assert cc.audit(subject, swapped(frame), sites=[]).decisions.flips == flips(function, frame)


@pytest.mark.parametrize("function", [assigns_a_series, concatenates])
def test_code_that_counts_from_zero_works_on_files_and_in_a_screen(from_a_file, command, function):
    assert from_a_file(function, NUMBERS) == flips(rule, NUMBERS)
    assert cc.audit(function, cc.Examples(by_hand(NUMBERS), "sex", pair="id")).decisions.flips == flips(rule, NUMBERS)
    found, expected = (cc.screen(model, NUMBERS).suspects for model in (function, rule))
    assert [(each.name, each.flips) for each in found] == [(each.name, each.flips) for each in expected]


def test_an_index_that_cannot_be_served_is_refused(from_a_file):
    with pytest.raises(cc.InputError, match="both on the row's index"):
        cc.audit(lambda rows: assigns_a_series(rows) & (rows.index >= 100), swapped(NUMBERS))
    model = only_where(lambda rows: rows.index % 3 == 0)
    assert "Name the index" in from_a_file(model, NUMBERS, name="data.parquet")
    assert from_a_file(model, NUMBERS.rename_axis("row"), name="data.parquet") == flips(model, NUMBERS)
