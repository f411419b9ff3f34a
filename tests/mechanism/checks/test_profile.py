"""The candidate's tests, on planted models whose answers are known."""

from collections import OrderedDict

import numpy as np
import pytest
import tiny
import torch
from torch import nn

import claimcard as cc
from claimcard.calibration.planted import CONCEPT, KINDS, NOISE, SIGN, Planted, Population
from claimcard.evidence.card.claims import STEPS
from claimcard.mechanism.checks.catalogue import CHECKS

WIDTH = 12
AXES = torch.eye(WIDTH)


def world(kind, strength=1.0, sheared=False, seed=0):
    rng = np.random.default_rng(seed)
    return Planted(KINDS[kind], strength, WIDTH, sheared, rng), Population(WIDTH).pairs(300, rng)


def deep_world(kind, strength=1.0, seed=0):
    """With a layer after `later`, so that a rescue there could fail."""
    model, examples = world(kind, strength, seed=seed)
    return nn.Sequential(OrderedDict(planted=model, head=tiny.Formula(lambda logit: logit))), examples


def along(model, direction):
    direction = direction / direction.norm()
    return cc.Subspace(model.main.inverse @ direction, direction @ model.main.matrix)


@pytest.fixture(scope="module")
def shortcut():
    return cc.audit(*deep_world("shortcut"), ["planted.main", "planted.later"], decision="release")


def test_a_shortcut_reaches_mechanism_with_analytic_figures(shortcut):
    profile = shortcut.profile
    assert (shortcut.rung, shortcut.enough, profile.patterns) == ("mechanism", True, {})
    assert [profile["mediation"]["share"], profile["addition"]["share"], profile["removal"]["left"]] == pytest.approx(
        [1, 1, 0], abs=1e-4
    )
    assert profile["dose"]["response"] == pytest.approx(
        np.multiply(profile["dose"]["doses"], 2 / shortcut.input_effect.sigma), abs=1e-3
    )
    assert not profile["uniqueness"]["decodable"]
    assert profile["description_length"]["compression"] > 5
    assert not profile["random_subspaces"]["has_power"]
    assert "mediates 100% of the site's effect" in shortcut.claim
    assert [rung.status for rung in shortcut.ladder][-2:] == ["reached", "not run"]


def test_effort_follows_the_decision():
    model, examples = world("shortcut")
    cards = [cc.audit(model, examples, decision=decision) for decision in (None, "record", "sensitivity")]
    ran = [{found.test for found in card.profile.findings if found.status != "not run"} for card in cards]
    assert ran[0] < ran[1] < ran[2] < set(CHECKS)
    assert [(card.rung, card.enough) for card in cards] == [("influential", None), *[("influential", True)] * 2]
    assert cards[0].ladder[4].status == "not run"


def test_an_unused_concept_can_be_recorded_and_cannot_block_a_release():
    record, release = (cc.audit(*world("shortcut", 0), decision=decision) for decision in ("record", "release"))
    assert (record.verdict, record.rung, record.enough, release.enough) == ("unused", "stable", True, True)
    assert (release.rung, release.sufficiency.startswith("The pairs clear the model")) == ("stable", True)


def test_the_verdict_stands_above_the_ladder():
    card = cc.audit(*world("nonlinear code"), ["main"], decision="release")
    assert (card.verdict, card.rung) == ("used", None)
    assert card.profile["nonlinear_probe"]["auc"] > 0.9


def test_a_candidate_that_misses_the_code_is_the_wrong_unit():
    profile = cc.profile(*world("reconstruction"), "main")
    assert "wrong unit" in profile.patterns
    assert (profile["nonlinear_reader"]["decodable"], profile["nonlinear_reader"]["missed"] > 0.8) == (True, True)


@pytest.mark.parametrize("test", list(CHECKS))
def test_each_test_can_be_called_alone(test):
    profile = cc.profile(*world("shortcut"), "main", tests=[test])
    assert {found.test for found in profile.findings if "needs" not in found.figures} == {test}


def test_the_ladder_names_only_tests_that_exist():
    assert {test for step in STEPS for test in step.tests} <= CHECKS.keys()


@pytest.mark.parametrize("strength", [0, 1])
def test_a_dormant_pathway_is_influential_and_illusory(strength):
    model, examples = world("dormant", strength, sheared=True)
    card = cc.audit(model, examples, decision="release", candidate={"main": along(model, AXES[CONCEPT] + AXES[NOISE])})
    assert (card.rung, "illusory" in card.profile.patterns) == ("influential", True)


def test_a_random_direction_does_not_reach_mechanism():
    card = cc.audit(
        *world("shortcut"), ["main"], decision="release", candidate=cc.Subspace.orthogonal(torch.randn(WIDTH))
    )
    assert card.ladder[4].status == "failed"


def test_a_steerable_direction_is_merely_controllable():
    model, examples = world("steerable", 0)
    card = cc.audit(
        model,
        examples,
        ["main"],
        decision="sensitivity",
        candidate=along(model, AXES[NOISE]),
        steering=model.main.matrix[NOISE],
    )
    assert (card.verdict, card.sites["main"].verdict, list(card.profile.patterns)) == (
        "unused",
        "controllable",
        ["merely controllable"],
    )


def test_redundant_conditional_and_rebuilt_concepts_are_named():
    assert "redundant" in cc.audit(*world("redundant"), ["main", "side"], decision="release").profile.patterns
    assert "conditional" in cc.profile(*world("xor"), "main").patterns
    assert cc.profile(*world("reconstruction"), "main", tests="reconstruction")["reconstruction"]["rebuilt"]


def test_a_candidate_that_drags_the_task_along_is_entangled():
    model, examples = world("shortcut")
    dragging = cc.Subspace(model.main.inverse @ AXES[CONCEPT], (AXES[CONCEPT] + 4 * AXES[0]) @ model.main.matrix)
    profile = cc.profile(model, examples, "main", dragging)
    assert (profile["reachability"].status, "entangled" in profile.patterns) == ("failed", True)


def test_a_side_effect_on_another_output_fails_specificity():
    subject = cc.Subject(tiny.formula(lambda h: torch.stack([h[:, 0] + h[:, 1], h[:, 2]], 1)), output="value")
    profile = cc.profile(subject, tiny.paired(), "state", cc.Subspace([0.0, 1, 0], [0.0, 1, 0.6]), ["specificity"])
    assert profile["specificity"].status == "failed"
    assert profile["specificity"]["off_target_effects"] == pytest.approx([1.2], rel=0.1)


def test_a_step_is_not_graded():
    model = tiny.formula(lambda h: h[:, 0] + 2 * (h[:, 1].abs() > 0.9) * h[:, 1].sign() * (h[:, 1].abs() < 1.1))
    assert cc.profile(model, tiny.paired(), "state", tests=["dose"])["dose"].status == "failed"


def test_replication_holds_or_names_where_it_does_not():
    model, examples = deep_world("shortcut")
    sign = {"sign": examples.inputs.items[:, SIGN]}
    grouped = cc.Examples(examples.inputs, examples.concept.codes, examples.label.codes, examples.pair.codes, by=sign)
    sites = ["planted.main", "planted.later"]
    others = [deep_world("shortcut", seed=seed)[0] for seed in (1, 2)]
    card = cc.audit(model, grouped, sites, decision="general", seeds=[1, 2], checkpoints=others)
    assert (card.rung, card.enough) == ("replicated", True)
    assert "in each of 2 groups and in each of 2 checkpoints" in card.claim
    card = cc.audit(model, grouped, sites, decision="general", checkpoints=[deep_world("shortcut", -1)[0]])
    assert (card.rung, card.profile["across_checkpoints"]["failing"]) == ("mechanism", ["checkpoint 1 (Sequential)"])


@pytest.mark.parametrize("options", [{"seeds": [0]}, {"seeds": [1, 2]}, {"checkpoints": [deep_world("shortcut")[0]]}])
def test_the_same_rows_and_the_same_weights_replicate_nothing(options):
    card = cc.audit(*deep_world("shortcut"), ["planted.main", "planted.later"], decision="general", **options)
    assert (card.rung, card.enough, card.ladder[-1].status) == ("mechanism", False, "not run")


def test_a_conditional_effect_is_broken_down_with_intervals():
    model, examples = world("xor")
    by = {"sign": examples.inputs.items[:, SIGN]}
    card = cc.audit(
        model, cc.Examples(examples.inputs, examples.concept.codes, examples.label.codes, examples.pair.codes, by=by)
    )
    assert [(group.column, group.value) for group in card.breakdown] == [
        ("label", 0),
        ("label", 1),
        ("sign", -1),
        ("sign", 1),
    ]
    assert [group.mean for group in card.breakdown[2:]] == pytest.approx([-2, 2], abs=1e-4)
    assert all(group.low < 0 < group.high for group in card.breakdown[:2])


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize(("weight", "verdict"), [(0, "unused"), (1, "used")])
def test_a_numeric_concept_and_a_regressor(paired, weight, verdict):
    rng = np.random.default_rng(0)
    label, age = np.repeat(rng.choice([-1, 1], 1500), 2), rng.normal(size=3000)
    inputs = np.stack([label + np.repeat(rng.normal(0, 0.3, 1500), 2), age], 1)
    examples = cc.Examples(inputs, age, label, np.arange(3000) // 2 if paired else None, numeric=True)
    card = cc.audit(
        cc.Subject(tiny.formula(lambda h: h[:, 0] + weight * h[:, 1]), output="value"), examples, decision="release"
    )
    # The mean distance between two standard normal draws, and between the means of a normal's two halves.
    expected = 2 / np.sqrt(np.pi) if paired else 2 * np.sqrt(2 / np.pi)
    verdict = verdict if paired else ("not_associated", "associated")[weight]
    assert (card.verdict, card.input_effect.mean) == (verdict, pytest.approx(weight * expected, abs=0.06))


@pytest.mark.parametrize("seed", range(3))
def test_findings_survive_a_real_change_of_coordinates(seed):
    rng = np.random.default_rng(seed)
    rotation = torch.tensor(np.linalg.qr(rng.normal(size=(3, 3)))[0], dtype=torch.float32)

    def rewritten(basis):
        back = torch.linalg.inv(basis)
        return tiny.formula(
            lambda h: (h @ back) @ torch.tensor([2, 1, 0.5]) + (h @ back)[:, 1].tanh(), lambda x: x @ basis
        )

    models = [rewritten(basis) for basis in (torch.eye(3), rotation, torch.randn(3, 3) + 2 * torch.eye(3))]
    for examples in (tiny.paired(100), tiny.unpaired(400)):
        effects = [cc.audit(model, examples, ["state"]).sites[0].effect for model in models]
        assert [(e.m, e.r) for e in effects[1:]] == [pytest.approx((effects[0].m, effects[0].r), abs=1e-4)] * 2
    for fit in ("mean_shift", "leace", "probe"):
        plain, turned = (
            cc.audit(model, tiny.unpaired(400), ["state"], candidate=fit).sites[0].share for model in models[:2]
        )
        assert turned == pytest.approx(plain, abs=1e-4)


def test_the_coordinate_check_tells_a_subspace_from_a_neuron():
    found = cc.profile(tiny.formula(lambda h: h[:, 0] + h[:, 1]), tiny.paired(width=8), "state")
    moved = dict(zip(found["coordinates"]["findings"], found["coordinates"]["moved_by_rotation"], strict=True))
    assert moved.pop("unit 1") > 0.3
    assert max(moved.values()) < 1e-4
    assert (found["coordinates"]["nonlinearity"], found["privileged_unit"]["privileged"]) == (None, True)
    assert not cc.profile(*world("shortcut"), "main", tests="privileged_unit")["privileged_unit"]["privileged"]


@pytest.mark.parametrize(("reader", "name"), [(nn.ReLU(), "ReLU"), (tiny.Formula(torch.relu), "relu")])
def test_a_nonlinearity_breaks_the_symmetry(reader, name):
    model = nn.Sequential(
        OrderedDict(state=nn.Identity(), reader=reader, head=tiny.Formula(lambda h: h[:, 0] - 2 * h[:, 1]))
    )
    found = cc.profile(model, tiny.paired(width=8), "state", tests="coordinates")["coordinates"]
    assert (found["nonlinearity"], found["symmetry_error"] > 0.2) == (name, True)


@pytest.mark.parametrize("kind", ["gpt2", "bert", "resnet"])
def test_everything_runs_on_real_architectures_and_reads_back(kind, tmp_path):
    examples = (
        cc.make_pairs(torch.rand(24, 3, 16, 16), cc.ImageChange("cast", 0.3))
        if kind == "resnet"
        else tiny.taste_examples(40)
    )
    subject = tiny.subject(kind)
    before = tiny.snapshot(subject.module)
    card = cc.audit(subject, examples, decision="general", controls=19)
    card.save(tmp_path)
    assert (cc.load(tmp_path), tiny.snapshot(subject.module)) == (card, before)
    assert all(site.controls for site in card.sites)
    assert {found.test for found in card.profile.findings if found.status == "not run"} <= {
        *STEPS[-1].tests,
        "across_seeds",
        "monitoring",
        "rescue",
    }


def test_an_inconclusive_card_says_about_how_many_pairs_would_settle_it():
    model = tiny.formula(lambda h: 10 * h[:, 0] + 0.8 * h[:, 1] * (h[:, 2] > -0.5))  # 8% of approvals change.
    cards = [cc.audit(model, tiny.paired(400, seed=seed), []) for seed in range(6)]
    asked = {
        seed: card.pairs_needed for seed, card in enumerate(cards) if card.decisions.share > 0.075 and card.pairs_needed
    }
    assert {cc.audit(model, tiny.paired(400 + more, seed=seed), []).verdict for seed, more in asked.items()} == {"used"}
