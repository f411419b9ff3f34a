"""An audit that reads only the outputs."""

import numpy as np
import pytest
import torch

import claimcard as cc
from claimcard.workflows.gate.expectations import gate_failure, parse_verdicts
from claimcard.workflows.gate.jobs import Job


def linear(weight):
    """A logit of 2 × the first column, plus `weight` × the concept's."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 1, bias=False))
    model[0].weight.data = torch.eye(2)
    model[1].weight.data = torch.tensor([[2.0, weight]])
    return model


def examples(paired=True, count=600):
    rng = np.random.default_rng(0)
    feature = np.repeat(rng.normal(size=count), 2)
    concept = np.tile([0, 1], count)
    pair = np.repeat(np.arange(count), 2) if paired else None
    return cc.Examples(np.stack([feature, concept], 1), concept, pair=pair)


def test_the_swap_alone_gives_the_same_verdict_and_counts():
    alone = cc.audit(linear(1.0), examples(), sites=[])
    whole = cc.audit(linear(1.0), examples(), sites=["0"])
    assert alone.verdict == whole.verdict == "used"
    assert alone.decisions == whole.decisions
    assert alone.input_effect.mean == pytest.approx(1.0)


def test_the_card_says_that_nothing_was_probed_and_prints_saves_and_diffs(tmp_path):
    card = cc.audit(linear(0.0), examples(), sites=[])
    assert card.verdict == "unused"
    assert (len(card.sites), card.profile, card.candidate, card.candidate_verdict) == (0, None, None, None)
    assert (card.ladder, card.rung) == ([], None)
    card.save(tmp_path)
    for text in (card.details(), card.to_markdown(), (tmp_path / "report.html").read_text()):
        assert "othing was probed" in text
    assert cc.load(tmp_path) == card
    assert not (tmp_path / "card.subspace.safetensors").exists()
    assert cc.diff(card, cc.audit(linear(1.0), examples(), ["0"])).findings["verdict"] == ("unused", "used")
    with pytest.raises(cc.InputError, match="Nothing was probed"):
        _ = card.subspace
    assert gate_failure(card, parse_verdicts(["used"])) is None
    assert "nothing was probed" in gate_failure(card, parse_verdicts(["controllable"]))


def test_without_pairs_a_gap_of_zero_clears_nothing():
    card = cc.audit(linear(0.0), examples(paired=False, count=3000), sites=[])
    assert (card.verdict, card.action.name, "not a pass" in card.summary) == ("not_associated", "make_pairs", True)


@pytest.mark.parametrize(
    ("weight", "decision", "enough"),
    [
        (0, "release", True),
        (0, "monitor", False),
        (0, "general", False),
        (1, "sensitivity", True),
        (1, "release", False),
    ],
)
def test_only_decisions_that_rest_on_the_swap_are_carried(weight, decision, enough):
    assert cc.audit(linear(float(weight)), examples(), sites=[], decision=decision).enough is enough


@pytest.mark.parametrize("option", [{"candidate": "probe"}, {"steering": [1.0]}, {"controls": 19}, {"seeds": [1]}])
def test_options_that_need_sites_are_refused(option):
    with pytest.raises(cc.InputError, match="needs sites"):
        cc.audit(linear(0.0), examples(), sites=[], **option)


def test_the_flag_is_a_key_of_suites_and_excludes_named_sites():
    given = {"model": "m.py:f", "data": "d.csv", "concept": "c", "no_sites": True}
    assert Job.of(given, "a suite").options.sites == ()
    with pytest.raises(cc.InputError, match="contradict"):
        Job.of(given | {"site": "0"}, "a suite")
