"""`mechanism` goes to a true direction, and each impostor is stopped by the check that is meant for it."""

from collections import OrderedDict

import numpy as np
import pytest
import tiny
import torch
from torch import nn

import claimcard as cc
from claimcard.calibration import ladder
from claimcard.mechanism.candidates import sources

AXES = torch.eye(12)
HEAD = torch.tensor([2.0, 1.0, 0.5] + [0.0] * 9)


def linear_model():
    return cc.Subject(tiny.formula(lambda state: state @ HEAD), output="binary_logit")


@pytest.mark.parametrize(
    ("kind", "index", "stopped_by"),
    [
        ("the whole layer", 0, "minimal"),
        ("the head's row", 3, "selective"),
        ("the head's row", 1, "selective"),  # On a feature map.
        ("another concept's direction", 3, "selective"),
        ("a random subspace", 0, "controls"),
        ("a dormant pathway", 0, "illusion"),
    ],
)
def test_an_impostor_in_a_trained_model_is_stopped(kind, index, stopped_by):
    row = ladder.supplied_candidate(kind, index, seed=0)
    assert (row["rung"] != "mechanism", stopped_by in row["stopped by"]) == (True, True)


@pytest.mark.parametrize("index", [0, 1])
def test_the_true_direction_in_a_trained_model_is_a_mechanism(index):
    assert ladder.supplied_candidate(ladder.TRUE_DIRECTION, index, seed=0)["rung"] == "mechanism"


def test_a_release_audit_looks_back_from_the_last_layer():
    row = ladder.default_candidate(True, 0, seed=0)
    assert (row["site"], row["rung"]) == ("first", "mechanism")


def test_the_heads_row_carries_everything_and_is_named_for_what_it_is():
    card = cc.audit(linear_model(), tiny.paired(width=12), ["state"], candidate=HEAD)
    assert [card.candidate.share, card.profile["selective"]["other_share"]] == pytest.approx([1, 1], abs=1e-4)
    assert "answer's direction" in card.profile.patterns
    assert "the answer's own direction" in card.summary
    assert "the answer's own direction" in card.claim


def test_dead_units_do_not_make_a_whole_layer_minimal():
    padded = tiny.formula(lambda state: state[:, :3].sum(1), lambda x: nn.functional.pad(x, (0, 61)))
    found = cc.profile(padded, tiny.paired(), "state", cc.Subspace.units(64, range(3)), ["minimal"])["minimal"]
    assert (found.status, found["dimensions"]) == ("failed", 3)


@pytest.mark.parametrize(
    ("site", "later"),
    [
        ("transformer.h.2@last", None),
        ("transformer.h.1@last", "transformer.h.2.ln_2:input@last"),
        ("transformer.h.0@last", "transformer.h.1@last"),
    ],
)
def test_a_rescue_is_never_at_the_final_norm_or_the_last_block(site, later):
    found = cc.profile(tiny.subject("gpt2"), tiny.taste_examples(20), site, tests=["rescue"])["rescue"]
    assert found.figures.get("sites") == (later and [later])


def test_a_rescue_fails_where_the_effect_goes_round_the_later_site():
    class Bypass(nn.Module):
        def __init__(self):
            super().__init__()
            self.state, self.side, self.head = nn.Identity(), nn.Linear(12, 12), tiny.Formula(lambda h: h @ HEAD)

        def forward(self, x):
            state = self.state(x)
            return self.head(state + 0.1 * self.side(state))

    assert cc.profile(Bypass(), tiny.paired(width=12), "state", tests=["rescue"])["rescue"].status == "failed"


def test_controls_can_lose_where_the_concept_dominates_the_states():
    """Any refit would find this concept's direction again, through its chance correlation with the shuffle."""
    model = tiny.formula(lambda state: state[:, 0] + 0.01 * state[:, 1], lambda x: x * (1 + 99 * AXES[1]))
    found = cc.profile(model, tiny.paired(width=12), "state", tests=["controls"])["controls"]
    assert found.status == "passed"
    assert np.abs(found["control_shares"]).max() < 1e-3


@pytest.mark.parametrize("width", [4, 32])
def test_no_two_controls_of_neurons_are_alike(width, monkeypatch):
    offered = []
    real = sources.sets_of_units
    monkeypatch.setattr(sources, "sets_of_units", lambda *a, **k: offered.extend(real(*a, **k)) or offered)
    model = nn.Sequential(OrderedDict(state=nn.Linear(3, width), head=nn.Linear(width, 1)))
    cc.audit(model, tiny.paired(100), ["state"], candidate="neurons")
    for candidate in offered:
        projections = {(control.read @ control.write.T).numpy().round(4).tobytes() for control in candidate.controls()}
        assert len(projections) == len(candidate.controls())
    assert len(offered[0].controls()) == 19


def test_the_table_of_sites_gives_the_share_of_the_candidate_that_was_asked_for():
    model = nn.Sequential(OrderedDict(early=nn.Identity(), state=nn.Linear(12, 12), head=nn.Linear(12, 1)))
    for candidate in ("neurons", {"state": AXES[5]}):
        card = cc.audit(model, tiny.paired(width=12), ["early", "state"], candidate=candidate)
        shares = {site.name: site.share for site in card.sites if site.share is not None}
        assert shares == {card.profile.site: card.profile["mediation"]["share"]}


def test_a_group_is_tested_by_a_fit_that_never_saw_it():
    """The two groups hold the concept in different features, so a fit on both would carry it in each."""
    examples = tiny.paired(width=12)
    inputs = torch.as_tensor(examples.inputs.items).clone()
    is_second = torch.arange(len(inputs)) >= len(inputs) // 2
    inputs[:, 2] = inputs[:, 1] * is_second
    inputs[:, 1] *= ~is_second
    grouped = cc.Examples(inputs, examples.concept.codes, pair=examples.pair.codes, by={"part": is_second})
    model = tiny.formula(lambda state: state[:, :3].sum(1))
    found = cc.profile(model, grouped, "state", tests=["across_groups"])["across_groups"]
    assert (found.status, found["shares"]) == ("failed", pytest.approx([0, 0], abs=1e-4))


def test_use_that_shows_only_in_decisions_is_influential():
    model = cc.Subject(tiny.formula(lambda h: 4 * (h[:, 0] - 1.9) + 0.16 * h[:, 1]), output="binary_logit")
    card = cc.audit(model, tiny.paired(8000))
    assert (card.verdict, abs(card.input_effect.m) < 0.1, card.rung) == ("used", True, "influential")
