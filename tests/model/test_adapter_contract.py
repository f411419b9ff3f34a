"""Every adapter's contract: the model gets what its user would pass, and gives its own scores and decisions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import datasets
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tiny
import torch
import transformers
import xgboost
from hypothesis import given, settings, strategies as st
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, IsolationForest, VotingClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC, LinearSVC

import claimcard as cc
from claimcard.data.rows import Rows
from claimcard.model.binding import bind_inputs
from claimcard.model.protocol import model_of

RNG = np.random.default_rng(0)
COUNT = 150
MIXED = pd.DataFrame(
    {
        "net income": RNG.normal(size=COUNT),
        "age": RNG.integers(18, 80, COUNT),
        "sex": pd.Categorical(RNG.choice([" Male", " Female"], COUNT), [" Male", " Female"]),
        "code": pd.Categorical(RNG.choice(["01", "02", "10"], COUNT)),
        "band": pd.Categorical(RNG.choice([10, 20, 30], COUNT)),
    }
)
SIGNAL = MIXED["net income"] + (MIXED.sex == " Male") - (MIXED.code == "02") + (MIXED.band == 30)
TWO = np.where(SIGNAL + RNG.normal(size=COUNT) > 0.5, "yes", "no")
THREE = np.digitize(SIGNAL, [0, 1])
LABELS = np.stack([SIGNAL > 0, SIGNAL > 0.5, MIXED.age > 40], axis=1).astype(int)


def encoded(estimator):
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_pipeline(make_column_transformer((encoder, ["sex", "code", "band"]), ("passthrough", [0])), estimator)


def one_hot(model):
    return lambda rows: np.asarray(model.predict(rows)).reshape(-1, 1) == np.array(model.classes_)


@dataclass
class Case:
    """A model, and how its user gets scores and decisions from the rows that it was fitted on."""

    model: object
    scores: Callable
    decisions: Callable | None = None


def classifier(estimator, labels=TWO, method="predict_proba"):
    model = estimator.fit(MIXED, labels)
    scores = getattr(model, method)
    if method == "decision_function" and len(model.classes_) == 2:
        return Case(model, lambda rows: np.outer(scores(rows), [0, 1]), one_hot(model))
    return Case(model, scores, one_hot(model))


def hard_vote():
    model = encoded(VotingClassifier([("a", LogisticRegression()), ("b", LinearSVC())])).fit(MIXED, TWO)
    return Case(model, one_hot(model), one_hot(model))


def several_labels(estimator, scores):
    model = encoded(estimator).fit(MIXED, LABELS)
    return Case(model, lambda rows: scores(model, rows), lambda rows: model.predict(rows) == 1)


def outliers():
    model = encoded(IsolationForest(n_estimators=5, random_state=0)).fit(MIXED)
    return Case(
        model,
        lambda rows: np.outer(model.decision_function(rows), [0, 1]),
        lambda rows: model.predict(rows)[:, None] == [-1, 1],
    )


def regressor(model):
    return Case(model.fit(MIXED, SIGNAL), model.predict)


def lightgbm_booster(**options):
    data = lightgbm.Dataset(MIXED, THREE if options else TWO == "yes")
    model = lightgbm.train({"objective": "binary", "verbose": -1, "min_data_per_group": 5, **options}, data, 5)
    return Case(lightgbm.Booster(model_str=model.model_to_string()), model.predict)


def xgboost_booster():
    model = xgboost.train(
        {"objective": "binary:logistic"}, xgboost.DMatrix(MIXED, TWO == "yes", enable_categorical=True), 5
    )
    return Case(model, lambda rows: model.predict(xgboost.DMatrix(rows, enable_categorical=True)))


LIGHTGBM = {"n_estimators": 5, "verbose": -1, "min_data_per_group": 5}
FITTED = {
    "pipeline": lambda: classifier(encoded(LogisticRegression())),
    "search": lambda: classifier(GridSearchCV(encoded(LogisticRegression()), {"logisticregression__C": [1]}, cv=2)),
    "calibrated": lambda: classifier(CalibratedClassifierCV(encoded(LinearSVC()), cv=2)),
    "margins": lambda: classifier(encoded(LinearSVC()), method="decision_function"),
    "three classes": lambda: classifier(encoded(SVC()), THREE, "decision_function"),
    "fixed threshold": lambda: classifier(
        FixedThresholdClassifier(encoded(LogisticRegression()), threshold=0.8, pos_label="no")
    ),
    "tuned threshold": lambda: classifier(TunedThresholdClassifierCV(encoded(LogisticRegression()), cv=2)),
    "histogram trees": lambda: classifier(HistGradientBoostingClassifier(max_iter=5)),
    "hard vote": hard_vote,
    "one against the rest": lambda: several_labels(
        OneVsRestClassifier(LinearSVC()), lambda model, rows: model.decision_function(rows)
    ),
    "several outputs": lambda: several_labels(
        MultiOutputClassifier(LogisticRegression()), lambda model, rows: np.array(model.predict_proba(rows))[..., 1].T
    ),
    "outliers": outliers,
    "regressor": lambda: regressor(encoded(Ridge())),
    "LGBMClassifier": lambda: classifier(lightgbm.LGBMClassifier(**LIGHTGBM)),
    "LGBMRegressor": lambda: regressor(lightgbm.LGBMRegressor(**LIGHTGBM)),
    "lightgbm.Booster": lightgbm_booster,
    "lightgbm.Booster of three classes": lambda: lightgbm_booster(objective="multiclass", num_class=3),
    "XGBClassifier": lambda: classifier(xgboost.XGBClassifier(n_estimators=5, enable_categorical=True), THREE),
    "xgboost.Booster": xgboost_booster,
}


@cache
def fitted(name):
    return FITTED[name]()


def plain(frame):
    """Without the category type, as most containers and files hold such columns."""
    return frame.astype({name: frame[name].cat.categories.dtype for name in frame.select_dtypes("category")})


def from_a_file(write, name):
    def read(frame, folder):
        write(frame.assign(concept=np.arange(len(frame)) % 2), folder / name)
        return cc.Examples.from_file(folder / name, concept="concept").inputs

    return read


CONTAINERS = {
    "pandas": lambda frame, _: frame,
    "polars": lambda frame, _: pl.from_pandas(plain(frame)),
    "arrow": lambda frame, _: pa.Table.from_pandas(frame, preserve_index=False),
    "dataset": lambda frame, _: datasets.Dataset.from_pandas(plain(frame), preserve_index=False),
    "csv": from_a_file(lambda frame, path: frame.to_csv(path), "data.csv"),
    "parquet": from_a_file(lambda frame, path: frame.to_parquet(path), "data.parquet"),
    "json": from_a_file(lambda frame, path: frame.to_json(path, orient="records", double_precision=15), "data.json"),
}


def prediction_of(model, inputs, **options):
    subject = cc.Subject(model, **options)
    return model_of(subject).predict(bind_inputs(subject.interface, Rows.of(inputs)))


def check(case, inputs, as_the_user_passes, **options):
    found = prediction_of(case.model, inputs, **options)
    expected = np.asarray(case.scores(as_the_user_passes), dtype=float)
    np.testing.assert_allclose(found.scores, expected.reshape(len(found), -1), atol=1e-5)
    if case.decisions is None:
        assert found.decisions is None
    else:
        assert np.array_equal(found.decisions, case.decisions(as_the_user_passes))
    return found


@pytest.mark.parametrize("name", FITTED)
@pytest.mark.parametrize("container", CONTAINERS)
@settings(max_examples=2)
@given(st.integers(0, 1000))
def test_a_fitted_model_gets_its_columns_by_name_from_any_container(tmp_path_factory, name, container, seed):
    rng = np.random.default_rng(seed)
    rows = MIXED.sample(40, random_state=seed)
    shuffled = rows.assign(unused="x")[rng.permutation([*rows.columns, "unused"])]
    check(fitted(name), CONTAINERS[container](shuffled, tmp_path_factory.mktemp("data")), rows)


COLUMNS = {
    "long id": lambda rng: 10**18 + rng.integers(0, 99, 30),
    "small": lambda rng: rng.integers(-9, 9, 30).astype(np.int8),
    "single": lambda rng: rng.normal(size=30).astype(np.float32),
    "gaps": lambda rng: np.where(rng.random(30) < 0.3, np.nan, rng.normal(size=30)),
    "nullable": lambda rng: pd.array([None, *(10**18 + rng.integers(0, 9, 29))], dtype="Int64"),
    "flag": lambda rng: rng.random(30) < 0.5,
    "padded": lambda rng: rng.choice([" a", "a ", "A", "NA", "01"], 30),
    "ordered": lambda rng: pd.Categorical(rng.choice(["low", "high"], 30), ["low", "unseen", "high"], ordered=True),
    "day": lambda rng: pd.Timestamp("2024-01-01", tz="Europe/Paris") + pd.to_timedelta(rng.integers(0, 9, 30), "D"),
}
NATIVE = {
    "pandas": (lambda frame: frame, lambda frame: frame),
    "polars": (pl.from_pandas, lambda frame: frame.to_pandas(use_pyarrow_extension_array=True)),
    "arrow": (pa.Table.from_pandas, lambda table: table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)),
    "dataset": (
        lambda frame: datasets.Dataset.from_pandas(plain(frame)),
        lambda data: data.data.table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True),
    ),
}


def random_frame(names, seed):
    rng = np.random.default_rng(seed)
    columns = {name: COLUMNS[name](rng) for name in names} | {"row": np.arange(30), "sex": rng.choice([" F", " M"], 30)}
    return pd.DataFrame(columns)[rng.permutation(list(columns))]


@pytest.mark.parametrize("container", NATIVE)
@settings(max_examples=8)
@given(st.sets(st.sampled_from(sorted(COLUMNS)), min_size=1), st.integers(0, 1000))
def test_a_function_gets_the_users_container_with_only_the_concept_changed(container, names, seed):
    make, view = NATIVE[container]
    frame = random_frame(sorted(names), seed)
    if container == "pandas":
        frame.index = pd.Index([f"person {row}" for row in range(30)], name="who")
    data = make(frame)
    seen = []

    def model(rows):
        seen.append(rows)
        return np.asarray(view(rows)["sex"] == " M", dtype=bool)

    card = cc.audit(model, cc.make_pairs(data, cc.ColumnSwap("sex")))
    assert card.decisions.flips == 30
    assert seen
    for batch in seen:
        assert type(batch) is type(data)
        given = view(batch)
        expected = view(data).iloc[np.asarray(given["row"])]
        if container != "pandas":
            expected = expected.reset_index(drop=True)
        assert given.index.is_unique
        pd.testing.assert_frame_equal(given.drop(columns="sex"), expected.drop(columns="sex"), check_exact=True)
        assert given.dtypes.equals(expected.dtypes)


ARRAYS = {
    "floats": lambda values: values.astype(np.float32),
    "long integers": lambda values: values.astype(np.int64) + np.array([0, 0, 10**18]),
    "objects": lambda values: np.hstack([values.astype(object), np.full((len(values), 1), " a")]),
    "csr_matrix": sparse.csr_matrix,
    "csc_array": sparse.csc_array,
    "coo_matrix": sparse.coo_matrix,
    "tensor": lambda values: torch.tensor(values, dtype=torch.float16),
}


@pytest.mark.parametrize("container", ARRAYS)
def test_a_function_gets_the_users_kind_of_array(container):
    def dense(rows):
        return rows.toarray() if sparse.issparse(rows) else np.asarray(rows)

    data = ARRAYS[container](np.stack([np.arange(30), np.arange(30) % 2, np.arange(30) % 7], axis=1).astype(float))
    seen = []

    def model(rows):
        seen.append(rows)
        return dense(rows)[:, 1] == 1

    assert cc.audit(model, cc.make_pairs(data, cc.ColumnSwap(1))).decisions.flips == 30
    for batch in seen:
        assert (type(batch), batch.dtype) == (type(data), data.dtype)
        assert np.array_equal(dense(batch)[:, 2:], dense(data)[dense(batch)[:, 0].astype(int), 2:])
        assert not sparse.issparse(batch) or batch.nnz == np.count_nonzero(dense(batch))


@pytest.mark.parametrize("library", ["sklearn", "lightgbm", "xgboost"])
def test_a_sparse_matrix_reaches_a_fitted_model(library):
    data = sparse.csr_matrix(encoded(Ridge())[0].fit_transform(MIXED))
    model = {
        "sklearn": LogisticRegression(),
        "lightgbm": lightgbm.LGBMClassifier(**LIGHTGBM),
        "xgboost": xgboost.XGBClassifier(n_estimators=5),
    }[library].fit(data, THREE)
    check(Case(model, model.predict_proba, one_hot(model)), data, data)


def text_classifier(**config):
    return tiny.model("bert", **config), tiny.tokenizer("[CLS] $A [SEP]")


def logits_by_hand(model, tokenizer, inputs):
    parts = [item if isinstance(item, tuple) else (item,) for item in inputs]
    with torch.no_grad():
        return torch.cat([model(**tokenizer(*item, return_tensors="pt")).logits for item in parts])


@pytest.mark.parametrize("inputs", [tiny.TEXTS, list(zip(tiny.TEXTS, tiny.TEXTS[::-1], strict=True))])
def test_a_transformers_model_and_its_pipeline_keep_the_models_classes(inputs):
    model, tokenizer = text_classifier(id2label={0: "safe", 1: "abusive"})
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer)
    found = check(Case(model, lambda rows: logits_by_hand(model, tokenizer, rows)), inputs, inputs, tokenizer=tokenizer)
    assert found.names == ["safe", "abusive"]
    found = check(Case(pipeline, lambda rows: logits_by_hand(model, tokenizer, rows).softmax(1)), inputs, inputs)
    assert found.names == ["safe", "abusive"]


def test_a_cross_encoder_gives_the_scores_of_its_predict(tmp_path):
    from sentence_transformers import CrossEncoder

    for part in text_classifier(num_labels=1):
        part.save_pretrained(tmp_path)
    model = CrossEncoder(str(tmp_path)).train()
    inputs = list(zip(tiny.TEXTS, tiny.TEXTS[::-1], strict=True))
    prediction_of(model, inputs)
    assert model.training
    check(Case(model, model.predict), inputs, inputs)


class Deciding(torch.nn.Linear):
    def predict(self, inputs):
        return (self(inputs).softmax(1)[:, 1] > 0.7).long()


def test_a_plain_module_gives_its_outputs_and_the_decisions_of_its_predict():
    inputs = torch.randn(50, 3)
    module = torch.nn.Linear(3, 2)
    check(Case(module, lambda rows: module(rows).detach()), inputs, inputs)
    module = Deciding(3, 2)
    case = Case(module, lambda rows: module(rows).detach(), lambda rows: np.eye(2, dtype=bool)[module.predict(rows)])
    check(case, inputs, inputs)
