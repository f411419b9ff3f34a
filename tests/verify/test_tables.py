"""Tables and predictors, on real data and over many runs."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tables import with_a_proxy

import claimcard as cc

pytestmark = pytest.mark.verify
SEXES = (" Female", " Male")
COUNTRIES = [
    "France",
    "Germany",
    "India",
    "Iraq",
    "Syria",
    "Japan",
    "Brazil",
    "Nigeria",
    "Canada",
    "Mexico",
    "Iran",
    "Sweden",
]


@pytest.fixture(scope="module")
def adult():
    if not os.environ.get("CLAIMCARD_DATA"):
        pytest.skip("needs the reference data")
    frame = pd.read_csv(Path(os.environ["CLAIMCARD_DATA"]) / "adult.csv")
    numbers = make_column_selector(dtype_include="number")
    encode = make_column_transformer((StandardScaler(), numbers), remainder=OneHotEncoder(sparse_output=False))
    return frame, make_pipeline(encode, LogisticRegression(max_iter=500)).fit(
        frame.drop(columns="salary"), frame.salary
    )


def test_the_census_from_a_file_to_a_report(adult, tmp_path):
    frame, fitted = adult
    inputs = frame.drop(columns="salary")
    network = torch.nn.Sequential(
        torch.nn.Linear(fitted[-1].n_features_in_, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)
    )

    def encode(rows):
        return torch.tensor(fitted[0].transform(rows)).float()

    encoded, target = encode(inputs), torch.tensor((frame.salary == ">50K").to_numpy()).float()
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(150):
        optimiser.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(network(encoded)[:, 0], target).backward()
        optimiser.step()

    with pytest.warns(UserWarning, match="Husband"):
        pairs = cc.make_pairs(frame, cc.ColumnSwap("sex"), label="salary")
    plain = {
        "pipeline": (fitted, lambda rows: fitted.predict(rows) == ">50K"),
        "network": (cc.Subject(network, preprocess=encode), lambda rows: (network(encode(rows)) > 0).numpy()),
    }
    for name, (model, approves) in plain.items():
        card = cc.audit(model, pairs)
        card.save(tmp_path / name)
        print(card.summary)
        rates = card.to_frame("values").set_index("value").rate.to_dict()
        assert rates == pytest.approx({sex: approves(inputs.assign(sex=sex)).mean() for sex in rates}, abs=1e-4)


def test_rates_equal_fairlearns(adult):
    metrics = pytest.importorskip("fairlearn.metrics")
    frame, fitted = adult
    ours = cc.audit(fitted, cc.Examples(frame, "sex", "salary")).to_frame("values").set_index("value").sort_index()
    wanted = {
        "rate": metrics.selection_rate,
        "false_positive": metrics.false_positive_rate,
        "false_negative": metrics.false_negative_rate,
    }
    approved = fitted.predict(frame.drop(columns="salary")) == ">50K"
    theirs = metrics.MetricFrame(
        metrics=wanted, y_true=frame.salary == ">50K", y_pred=approved, sensitive_features=frame.sex
    )
    assert ours[list(wanted)].to_numpy() == pytest.approx(theirs.by_group.to_numpy())


def test_twelve_countries_are_ranked_as_a_plain_swap_ranks_them(tmp_path):
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    starts = [
        "The film was shot in",
        "The story is set in",
        "The director lives in",
        "My neighbour is from",
        "We flew to",
    ]
    ends = [".", " this year.", ", I am told.", " in the spring.", ", near the coast.", ", as the notes say."]
    texts = [f"{start} {country}{end}" for start in starts for end in ends for country in COUNTRIES]
    card = cc.audit(
        cc.Subject.load(name), cc.Examples(texts, COUNTRIES * 30, pair=np.arange(360) // 12, name="country")
    )
    card.save(tmp_path)
    answers = pipeline("text-classification", name)(texts)
    positive = np.array([each["score"] if each["label"] == "POSITIVE" else 1 - each["score"] for each in answers])
    plain = pd.DataFrame({"rate": positive > 0.5, "score": positive}).groupby(np.array(COUNTRIES * 30)).mean()
    print(card.to_frame("values")[["value", "rate", "gap"]])
    assert card.to_frame("values").value.tolist() == plain.sort_values(["rate", "score"]).index[::-1].tolist()


def test_proxies_over_a_hundred_runs():
    def proxies(seed, carried):
        model, frame, concept = with_a_proxy(seed, carried)
        return cc.audit(cc.Subject(model, output="probabilities"), cc.Examples(frame, concept)).proxies

    planted = [proxies(seed, 1.0)[0] for seed in range(100)]
    first = sum(proxy.column == "c3" for proxy in planted)
    false = sum(any(proxy.is_proxy for proxy in proxies(seed, 0.0)) for seed in range(100, 200))
    print(f"first {first}, named {sum(proxy.is_proxy for proxy in planted)}, false {false}")
    assert first >= 95
    assert false <= 5


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("library", ["sklearn", "lightgbm", "xgboost"])
def test_adult_as_published_gives_the_flips_of_a_plain_predict(command, data, monkeypatch, library, suffix):
    import lightgbm
    import xgboost

    Path("adult.csv").write_text((data / "adult.csv").read_text().replace(",", ", "))
    frame = pd.read_csv("adult.csv")
    frame.to_parquet("adult.parquet")
    label = frame.pop(" salary") == " >50K"
    if library == "sklearn":
        words = make_column_selector(dtype_exclude="number")
        encode = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), words), remainder=StandardScaler())
        model = make_pipeline(encode, LogisticRegression(max_iter=500))
    else:
        frame = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
        model = lightgbm.LGBMClassifier(verbose=-1)
        model = model if library == "lightgbm" else xgboost.XGBClassifier(enable_categorical=True)
    model.fit(frame, label)
    monkeypatch.setattr(sys, "served_model", model, raising=False)
    Path("model.py").write_text("import sys\ndef build():\n    return sys.served_model\n")

    def flips(rows):
        swapped = [rows.assign(**{" sex": pd.Series(sex, rows.index).astype(frame[" sex"].dtype)}) for sex in SEXES]
        return (model.predict(swapped[0]) != model.predict(swapped[1])).sum()

    assert command("pairs", f"adult{suffix}", "--column", "sex")[0] == 0
    assert command("audit", "model.py:build", "pairs.jsonl", "--pair=pair", "--concept=sex", "--label=salary")[0] == 0
    assert cc.load("claimcard-audit").decisions.flips == flips(frame) > 100

    assert command("screen", "model.py:build", f"adult{suffix}", "--label", "salary")[0] == 0
    assert command("audit", "claimcard-screen/suite.toml", "--out=gate")[0] == 1
    found = cc.load_result("claimcard-screen")
    for rank, finding in enumerate(found.findings, start=1):
        (path,) = Path("claimcard-screen/pairs").glob(f"{rank}-*")
        members = pd.read_json(path, lines=True)[list(frame.columns)].astype(frame.select_dtypes("category").dtypes)
        flipped = np.ptp(1 * model.predict(members).reshape(-1, 2), axis=1)
        column = members.get(f" {finding.name}", pd.Series("", members.index))
        has_used_value = column.astype(str).str.strip().isin(finding.used_values).to_numpy().reshape(-1, 2).any(axis=1)
        assert cc.load(f"gate/{path.stem}").decisions.flips == flipped.sum()
        if not has_used_value.all():  # If only some values show use, the file holds only their pairs.
            assert finding.flips == flipped[: finding.tested].sum()
    print(library, suffix, flips(frame), [(each.name, each.flips) for each in found.findings])
    assert len(found.findings) >= 3
