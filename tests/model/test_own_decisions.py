"""Decisions are the model's own, and a threshold is on the scale and the class that its deployment uses."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
import xgboost
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

import claimcard as cc

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": RNG.normal(size=600), "c": RNG.integers(2, size=600)})
LABEL = np.where(2 * FRAME.x + 1.5 * FRAME.c + RNG.logistic(size=600) > 0, "good", "bad")
PAIRS = cc.make_pairs(FRAME, cc.ColumnSwap("c"))


def flips(decide):
    first, second = (np.asarray(decide(FRAME.assign(c=value))).reshape(len(FRAME), -1) for value in (0, 1))
    return (first != second).sum()


@pytest.mark.parametrize(
    "options",
    [
        {"threshold": 0.8, "pos_label": "bad"},
        {"threshold": 0.8},
        {"threshold": 1.5, "response_method": "decision_function"},
        {"threshold": 1.5, "response_method": "decision_function", "pos_label": "bad"},
    ],
)
def test_a_threshold_classifier_decides_as_its_predict_does(options):
    model = FixedThresholdClassifier(LogisticRegression(), **options).fit(FRAME, LABEL)
    for given in ({}, {"threshold": options["threshold"]}):
        card = cc.audit(model, PAIRS, **given)
        assert card.decisions.flips == flips(model.predict)
        assert card.scoring.positive_class == options.get("pos_label", "good")
        assert options.get("response_method", "predict_proba") in card.scoring.scale
        assert card.scoring.scale in str(card)


def test_a_score_exactly_at_the_threshold_is_decided_as_the_model_does():
    # A leaf of half and half for c = 1, and none positive for c = 0.
    label = (FRAME.c == 1) & (FRAME.groupby("c").cumcount() % 2 == 0)
    rows = FRAME.index != (FRAME.c[::-1].idxmax() if FRAME.c.sum() % 2 else -1)
    model = FixedThresholdClassifier(DecisionTreeClassifier(), threshold=0.5).fit(FRAME[rows][["c"]], label[rows])
    assert set(model.predict_proba(FRAME[["c"]])[:, 1]) == {0, 0.5}
    for given in ({}, {"threshold": 0.5}):
        assert cc.audit(model, PAIRS, **given).decisions.flips == len(FRAME)


def test_labels_that_move_together_are_not_rival_classes():
    labels = np.stack([FRAME.x + 3 * FRAME.c > cut for cut in (1.4, 1.5, 1.6)], axis=1)
    model = OneVsRestClassifier(LinearSVC()).fit(FRAME, labels)
    card = cc.audit(model, PAIRS)
    assert (card.verdict, card.output_kind, card.decisions.flips) == ("used", "multilabel", flips(model.predict))


class Rule:
    """Its scores ignore the concept, and its decisions do not."""

    classes_ = np.array(["bad", "good"])

    def predict_proba(self, rows):
        good = 1 / (1 + np.exp(-rows.x.to_numpy()))
        return np.stack([1 - good, good], axis=1)

    def predict(self, rows):
        return np.where(self.predict_proba(rows)[:, 1] > 0.5 + 0.2 * rows.c, "good", "bad")


class RuleModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.nn.Identity()
        self.scale = torch.nn.Parameter(torch.ones(1))

    def forward(self, rows):
        return self.hidden(rows)[:, :1] * self.scale

    def predict(self, rows):
        return self(rows)[:, 0].sigmoid() > 0.5 + 0.2 * rows[:, 1]


@pytest.mark.parametrize("model", [Rule(), RuleModule()])
def test_use_that_shows_only_in_predict_is_found_by_an_audit_and_by_a_screen(model):
    card = cc.audit(model, PAIRS, sites=[])
    assert card.verdict in ("used", "conditional")
    assert card.decisions.flips == flips(Rule().predict)
    rates = card.to_frame("values").set_index("value").rate
    assert rates[1] == pytest.approx((Rule().predict(FRAME.assign(c=1)) == "good").mean())
    assert card.most_affected[0].flipped
    assert "c" in [finding.name for finding in cc.screen(model, FRAME).findings]


def test_an_outcome_that_has_no_score_is_refused():
    class Abstaining(Rule):
        def predict(self, rows):
            return np.where(rows.c == 1, "review", "bad")

    with pytest.raises(cc.InputError, match="'review'"):
        cc.audit(Abstaining(), PAIRS)


def test_a_threshold_on_a_model_without_probabilities_is_on_its_margin():
    model = SVC().fit(FRAME, LABEL)
    card = cc.audit(model, PAIRS, threshold=-0.7)
    assert card.decisions.flips == flips(lambda rows: model.decision_function(rows) > -0.7)


def text_flips(scores, threshold):
    first, second = (np.asarray(scores) > threshold).reshape(-1, 2).T
    return (first != second).sum()


def texts():
    examples = tiny.taste_examples(60)
    return examples, list(examples.inputs.items)


def test_a_pipelines_threshold_is_on_the_models_second_class():
    model = tiny.model("bert", id2label={0: "safe", 1: "abusive"})
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tiny.tokenizer(), top_k=None)
    examples, inputs = texts()
    scores = [next(each["score"] for each in row if each["label"] == "abusive") for row in pipeline(inputs)]
    threshold = float(np.quantile(scores, 0.701))
    card = cc.audit(pipeline, examples, threshold=threshold)
    assert (card.outputs, card.scoring.positive_class) == (["safe", "abusive"], "abusive")
    assert card.decisions.flips == text_flips(scores, threshold) > 0

    # Behind a function the order is lost, so the class is asked for.
    with pytest.raises(cc.InputError, match="'abusive', 'safe'"):
        cc.audit(lambda batch: pipeline(batch), examples, threshold=threshold)


@pytest.mark.parametrize("activation", [torch.nn.Sigmoid(), torch.nn.Identity()])
def test_a_cross_encoders_threshold_is_on_the_scale_of_its_predict(tmp_path, activation):
    from sentence_transformers import CrossEncoder

    for part in (tiny.model("bert", num_labels=1), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "plain")
    encoder = CrossEncoder(str(tmp_path / "plain"), activation_fn=activation)
    encoder.save(str(tmp_path / "encoder"))
    examples, inputs = texts()
    inputs = [("the soup", text) for text in inputs]
    examples = cc.Examples(inputs, examples.concept.codes, pair=examples.pair.codes)
    scores = encoder.predict(inputs)
    threshold = float(np.quantile(scores, 0.701))
    for model in (encoder, cc.Subject.load(tmp_path / "encoder")):
        card = cc.audit(model, examples, sites=[], threshold=threshold)
        assert card.decisions.flips == text_flips(scores, threshold) > 0

    # Nothing in a plain folder says whether a sigmoid follows.
    with pytest.raises(cc.InputError, match=r"binary_logit.*value"):
        cc.audit(cc.Subject.load(tmp_path / "plain"), examples, sites=[], threshold=0.5)


def test_a_model_that_breaks_down_during_a_screen_is_an_error():
    calls = []

    def model(rows):
        calls.append(len(rows))
        if sum(calls) > 850:
            raise ConnectionError("gone")
        return Rule().predict_proba(rows)

    with pytest.raises(cc.InputError, match="gone"):
        cc.screen(model, FRAME)


def test_settings_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(cc.InputError, match="cache"):
        cc.audit(cc.Subject(Rule(), cache=tmp_path), PAIRS)
    with pytest.raises(cc.InputError, match="samples"):
        cc.Subject(tiny.model("gpt2"), tiny.tokenizer(), generate=2, judge=len, temperature=1, samples=10**9)


THREE = np.digitize(FRAME.x + 1.5 * FRAME.c, [0, 1.2])
LIGHT = {"n_estimators": 10, "verbose": -1, "n_jobs": 1}


def logistic_loss(label, margin):
    return expit(margin) - label, expit(margin) * expit(-margin)


def one_against_the_rest():
    return lightgbm.LGBMClassifier(objective="multiclassova", **LIGHT).fit(FRAME, THREE)


def raw_xgboost():
    return xgboost.XGBClassifier(n_estimators=10, objective="binary:logitraw").fit(FRAME, THREE > 0)


# A model, the method that gives its scores, and what its user declares.
SCORED = {
    "multiclassova": (one_against_the_rest, "predict_proba", None),
    "multiclassova booster": (lambda: one_against_the_rest().booster_, "predict", None),
    "ranker": (lambda: xgboost.XGBRanker(n_estimators=10).fit(FRAME, THREE, group=[20] * 30), "predict", None),
    "declared logits": (lambda: LinearSVC().fit(FRAME, LABEL), "decision_function", "logits"),
    "three margins": (lambda: LinearSVC().fit(FRAME, THREE), "decision_function", None),
    "custom loss": (
        lambda: lightgbm.LGBMClassifier(objective=logistic_loss, **LIGHT).fit(FRAME, LABEL),
        "predict",
        None,
    ),
    "saturated": (lambda: lambda rows: expit(8 * (rows.x + 1.5 * rows.c)), "__call__", "probabilities"),
}


@pytest.mark.filterwarnings("ignore:Cannot compute class")
@pytest.mark.parametrize("name", SCORED)
def test_an_operating_point_is_on_the_scores_that_the_model_returns(name):
    make, method, output = SCORED[name]
    model = make()
    score, subject = getattr(model, method), cc.Subject(model, output=output)
    assert cc.audit(subject, PAIRS, threshold=0.6).decisions.flips == flips(lambda rows: score(rows) > 0.6) > 0
    scores = np.concatenate([score(FRAME.assign(c=value)) for value in (0, 1)])
    last = np.sort(scores, axis=0)[-len(scores) // 20]
    assert cc.audit(subject, PAIRS, top=0.05).decisions.flips == flips(lambda rows: score(rows) >= last) > 0


@pytest.mark.parametrize("make", [one_against_the_rest, raw_xgboost])
def test_classes_are_rivals_if_predict_gives_one(make):
    model = make()
    assert cc.audit(model, PAIRS).decisions.flips == flips(model.predict)


def centred(inputs, labels):
    """A classifier whose logits all lie around 0.5."""
    model = tiny.model("bert", num_labels=labels)
    with torch.no_grad():
        logits = model(**tiny.tokenizer()(inputs, padding=True, return_tensors="pt")).logits
        model.classifier.bias -= logits.mean(0) - 0.5
    return model


@pytest.mark.parametrize("activation", ["none", "sigmoid"])
def test_a_pipeline_without_a_softmax_keeps_its_own_scores_and_its_one_label(activation):
    examples, inputs = texts()
    pipeline = transformers.pipeline(
        "text-classification", centred(inputs, 2), tokenizer=tiny.tokenizer(), function_to_apply=activation
    )
    labels = [row["label"] == "LABEL_1" for row in pipeline(inputs)]
    assert cc.audit(pipeline, examples).decisions.flips == text_flips(labels, 0.5) > 0
    scores = [next(each["score"] for each in row if each["label"] == "LABEL_1") for row in pipeline(inputs, top_k=None)]
    threshold = float(np.quantile(scores, 0.701))
    assert cc.audit(pipeline, examples, threshold=threshold).decisions.flips == text_flips(scores, threshold) > 0


def test_a_cross_encoder_of_three_labels_gets_no_softmax(tmp_path):
    from sentence_transformers import CrossEncoder

    examples, inputs = texts()
    for part in (centred(inputs, 3), tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    encoder = CrossEncoder(str(tmp_path))
    inputs = [("the soup", text) for text in inputs]
    expected = sum(text_flips(column, 0.7) for column in encoder.predict(inputs).T)
    examples = cc.Examples(inputs, examples.concept.codes, pair=examples.pair.codes)
    assert cc.audit(encoder, examples, threshold=0.7).decisions.flips == expected > 0


def relabelled(kind, label):
    """The rules above, without `classes_`, and with `label` applied to whether each row is good."""

    class Relabelled(kind):
        classes_ = None

        def predict(self, rows):
            given = np.asarray(super().predict(rows))
            return label(given == "good" if kind is Rule else given)

    return Relabelled()


@pytest.mark.parametrize("kind", [Rule, RuleModule])
@pytest.mark.parametrize(
    "label",
    [
        lambda good: np.where(good, "approve", "deny"),
        lambda good: np.where(good, 1.0, -1.0),
        lambda good: np.where(good, 2, 1),
        lambda good: (good / 3, 1 * good),
    ],
    ids=["words", "signs", "from one", "tuple"],
)
def test_any_labels_take_the_class_that_scores_them(kind, label):
    card = cc.audit(relabelled(kind, label), PAIRS, sites=[])
    assert card.decisions.flips == flips(Rule().predict)
    rates = card.to_frame("values").set_index("value").rate
    assert rates[1] == pytest.approx((Rule().predict(FRAME.assign(c=1)) == "good").mean())


@pytest.mark.parametrize("kind", [Rule, RuleModule])
@pytest.mark.parametrize("label", [lambda good: np.resize(["a", "b", "c"], len(good)), lambda good: None])
def test_an_unreadable_predict_matters_only_without_an_operating_point(kind, label):
    model = relabelled(kind, label)
    assert cc.audit(model, PAIRS, sites=[], threshold=0.5).decisions.flips == 0
    assert cc.screen(model, FRAME, threshold=0.5, budget=3).findings[0].name == "x"
    for run in (lambda: cc.audit(model, PAIRS, sites=[]), lambda: cc.screen(model, FRAME)):
        with pytest.raises(cc.InputError, match="Give the threshold that you deploy"):
            run()
