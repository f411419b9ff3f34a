"""The user's own direction: how it is read, what the card says of it, and the subspace that the card keeps."""

import numpy as np
import pytest
import tiny
import torch
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, StandardScaler

import claimcard as cc
from claimcard.mechanism.candidates.request import as_subspace

MODEL = cc.Subject(tiny.formula(lambda state: 2 * state[:, 0] + state[:, 1]), output="binary_logit")
EXAMPLES = tiny.paired(width=6, name="truth")
STATES = np.asarray(EXAMPLES.inputs.items, dtype=float) * [1, 3, 0.1, 10, 1, 1]
CONCEPT = EXAMPLES.concept.codes


def audited(candidate, **options):
    return cc.audit(MODEL, EXAMPLES, ["state"], candidate=candidate, **options)


@pytest.mark.parametrize(
    ("vector", "verdict", "share"),
    [
        ([0, 1, 0, 0, 0, 0], "carries", 1),
        (np.array([0, 1, 0, 2**0.5, 0, 0]), "partial", 1 / 3),
        (torch.tensor([0, 1, 0, 3.0, 0, 0]), "inert", 0.1),
        ((0, 0, 0, 0, 1, 0), "inert", 0),
        ([-1, 1, 0, 0, 0, 0], "inconclusive", -0.5),
    ],
)
def test_the_first_sentence_is_about_the_direction(vector, verdict, share):
    card = audited(vector)
    assert (card.verdict, card.candidate_verdict) == ("used", verdict)
    assert card.candidate.share == pytest.approx(share, abs=1e-4)
    first, rest = card.summary.split(". ", 1)
    assert (verdict in first, "direction" in first, "The model uses 'truth'" in rest) == (True, True, True)


def test_no_rung_rests_on_our_probe():
    card = audited([0, 0, 0, 0, 1, 0], decision="release")
    assert (card.sites["state"].probe.auc, card.candidate.auc, card.rung) == (1, pytest.approx(0.5), None)


def test_a_direction_that_decodes_perfectly_can_be_inert():
    model = tiny.formula(lambda state: 2 * state[:, 0] + state[:, 1], lambda x: torch.cat([x, x[:, 1:2]], 1))
    card = cc.audit(model, EXAMPLES, ["state"], candidate=torch.eye(7)[6])
    assert (card.candidate.auc, card.candidate_verdict, card.rung) == (1, "inert", "stable")


def test_in_a_model_that_ignores_the_concept_nothing_carries_it():
    model = tiny.formula(lambda state: 2 * state[:, 0] + 0.005 * state[:, 1])
    card = cc.audit(model, EXAMPLES, ["state"], candidate=torch.eye(6)[1])
    assert (card.verdict, card.candidate_verdict) == ("unused", "inert")


def test_a_scaler_is_undone():
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(STATES, CONCEPT)
    coef, scale = pipeline[-1].coef_[0], pipeline[0].scale_
    found = as_subspace(pipeline)
    np.testing.assert_allclose(
        found.write @ found.read.T, np.outer(coef * scale, coef / scale) / (coef @ coef), atol=1e-6
    )


@pytest.mark.parametrize(
    "probe",
    [
        LogisticRegression(),
        make_pipeline(MinMaxScaler(), PCA(5), LogisticRegression()),
        GridSearchCV(make_pipeline(StandardScaler(), LogisticRegression()), {"logisticregression__C": [1]}, cv=2),
    ],
)
def test_a_patch_gives_the_probe_its_donors_score(probe):
    found = as_subspace(probe.fit(STATES, CONCEPT))
    patched = STATES + (STATES[::-1] - STATES) @ found.read.numpy() @ found.write.numpy().T
    np.testing.assert_allclose(probe.decision_function(patched), probe.decision_function(STATES[::-1]), atol=1e-4)


def test_a_softmax_over_three_values_has_two_directions():
    assert as_subspace(LogisticRegression().fit(STATES, np.arange(len(STATES)) % 3)).rank == 2


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        (LogisticRegression(), "not fitted"),
        (RandomForestClassifier(2).fit(STATES, CONCEPT), "not linear"),
        (make_pipeline(Normalizer(), LogisticRegression()).fit(STATES, CONCEPT), "Normalizer is not linear"),
        (np.ones((2, 6)), "its rows or its columns"),
        (np.zeros(6), "all zeros"),
        (np.ones(5), "6"),
        ([0, float("nan"), 0, 0, 0, 0], "NaN|finite"),
    ],
)
def test_what_has_no_one_direction_is_refused(candidate, message):
    with pytest.raises(cc.InputError, match=message):
        audited(candidate)


def test_the_card_keeps_its_subspace_with_the_natural_step(tmp_path):
    card = cc.audit(MODEL, EXAMPLES, ["state"])
    card.save(tmp_path)
    loaded = cc.load(tmp_path)
    assert loaded == card == cc.audit(MODEL, EXAMPLES, ["state"])
    assert loaded.subspace.step.tolist() == pytest.approx([0, 2, 0, 0, 0, 0], abs=1e-5)

    partners = np.arange(len(EXAMPLES)) ^ 1
    edits = [cc.Erase("state", loaded.subspace), cc.Add("state", loaded.subspace)]
    plain, erased, added, patched = MODEL.run(
        EXAMPLES, [(), *edits, cc.Patch("state", subspace=loaded.subspace, donors=partners)]
    )
    torch.testing.assert_close(erased[::2], erased[1::2])
    torch.testing.assert_close(added[::2], plain[1::2])
    torch.testing.assert_close(patched, plain[partners])


def test_a_card_never_takes_another_cards_subspace(tmp_path):
    audited([0, 1, 0, 0, 0, 0]).save(tmp_path / "first")
    audited([0, 0, 1, 0, 0, 0]).save(tmp_path / "second")
    (tmp_path / "second" / "card.json").replace(tmp_path / "first" / "card.json")
    card = cc.load(tmp_path / "first")
    assert card.candidate_verdict == "inert"
    with pytest.raises(cc.InputError, match="beside card"):
        _ = card.subspace


def test_steering_by_a_cards_subspace_adds_the_mean_step():
    subject, examples, site = tiny.subject("gpt2"), tiny.taste_examples(20), "transformer.h.1@last"
    card = cc.audit(subject, examples, [site])
    states = subject.capture(examples, [site])[site]
    direction = card.subspace.write[:, 0].float()
    step = (states[1::2] - states[::2]).mean(0) @ direction * direction
    ids = torch.tensor([[5, 7, 12]])
    logits = []
    for vectors in (card.subspace, {site: card.subspace}, {site: step}):
        with cc.steer(subject, vectors), torch.no_grad():
            logits.append(subject.module(ids).logits)
    torch.testing.assert_close(logits[:2], [logits[2]] * 2, atol=1e-4, rtol=0)
    with pytest.raises(cc.InputError, match="other weights"), cc.steer(tiny.subject("gpt2", 1), card.subspace):
        pass
    with pytest.raises(cc.InputError, match="another basis"), cc.steer(subject, {"transformer.h.0": card.subspace}):
        pass


def test_the_command_takes_a_saved_vector(command, tmp_path):
    subject = tiny.subject("gpt2")
    subject.module.save_pretrained("model")
    subject.tokenizer.save_pretrained("model")
    rows = [("pair", "text", "taste"), *tiny.taste_rows(12)]
    (tmp_path / "data.csv").write_text("\n".join(map(",".join, rows)))
    np.save("direction.npy", np.arange(32.0))
    columns = ["--input=text", "--concept=taste", "--pair=pair", "--answer= good", "--answer= bad"]
    options = ["--site=transformer.h.1@last", "--candidate=direction.npy", "--out=out"]
    assert command("audit", "model", "data.csv", *columns, *options)[0] == 0
    assert cc.load("out").subspace.write[:, 0].tolist() == pytest.approx(np.arange(32) / np.linalg.norm(np.arange(32)))


def test_a_direction_that_misses_each_pairs_effect_does_not_carry_it():
    """The concept moves one feature by a constant, and another by a random amount of mean zero."""
    model = tiny.formula(
        lambda state: state.sum(1), lambda x: torch.stack([x[:, 0], x[:, 1], 0.75 * x[:, 1] * x[:, 2]], 1)
    )
    card = cc.audit(model, EXAMPLES, ["state"], candidate=[np.eye(3)[1], "mean_shift"])
    assert (card.candidate.share, card.candidate.miss) == pytest.approx((0.64, 0.6), abs=0.06)
    assert (card.candidate_verdict, card.profile["mediation"].status) == ("partial", "failed")
    assert not any(entry.carries for entry in card.comparison.entries)


def test_improbable_classes_do_not_dilute_a_share():
    def logits(left, right):
        likely = left[:, :1] + 0.85 * left[:, 1:2] + 0.15 * right[:, 1:2]
        return torch.cat([likely, -likely, -30 + (likely.abs() + 5 * right[:, 1:2]).expand(-1, 98)], 1)

    card = cc.audit(tiny.Branches(logits), EXAMPLES, ["left"])
    assert card.sites["left"].swap_share == pytest.approx(0.85, abs=0.005)


def test_class_indices_as_answers_leave_the_default_sites_at_the_class_token():
    subject = cc.Subject(tiny.model("vit", num_labels=5), answers=(0, 1))
    assert {site.position for site in subject.sites(tiny.inputs("vit"))} == {"first"}
