import numpy as np
import pytest
import tiny
import torch

import claimcard as cc

EVERY = ["mean_shift", "leace", "probe", "pca", "das", "features", "neurons"]
ROTATION = torch.linalg.qr(torch.randn(12, 12, generator=torch.Generator().manual_seed(0))).Q


def planted(basis, weight=1.0):
    return tiny.formula(lambda state: (state @ basis.T)[:, :2] @ torch.tensor([[2.0], [weight]]), lambda x: x @ basis)


def test_one_neuron_is_named_where_it_carries_the_concept(tmp_path):
    card = cc.audit(planted(torch.eye(12)), tiny.paired(width=12), ["state"], candidate=["neurons", "pca"])
    found = card.comparison
    assert (found.smallest, found["neurons"].units, found["neurons"].miss) == (
        "neurons",
        "1",
        pytest.approx(0, abs=1e-5),
    )
    assert (card.profile.method, card.profile["controls"].status) == ("neurons", "passed")
    assert card.profile.fitted_on < card.rows / 2
    card.save(tmp_path)
    assert cc.load(tmp_path) == card
    assert all(
        found.summary in text
        for text in (" ".join(card.details().split()), card.to_markdown(), (tmp_path / "report.html").read_text())
    )


def test_in_a_rotated_basis_a_direction_beats_the_neurons():
    found = cc.audit(planted(ROTATION), tiny.paired(width=12), ["state"], candidate=EVERY).comparison
    assert [entry.source for entry in found.entries] == EVERY
    assert found[found.smallest].rank == 1 < found["neurons"].rank
    assert (found["das"].rank, found["das"].carries) == (1, True)


def test_nothing_is_named_where_the_concept_is_unused():
    card = cc.audit(
        planted(ROTATION, weight=0.0), tiny.paired(width=12), ["state"], candidate=["das", "neurons", "leace"]
    )
    assert (card.verdict, card.comparison.smallest) == ("unused", None)


def test_a_search_can_pass_its_control_with_one_logit():
    """The concept's step is nearly at right angles to what the head reads, so an illusion can push either way."""
    model = tiny.formula(lambda state: 2 * state[:, :1] + 0.3 * state[:, 1:2])
    found = cc.audit(model, tiny.paired(width=12), ["state"], candidate="das").comparison
    assert (found["das"].controls.status, found.smallest) == ("passed", "das")
    assert found["das"].controls.summary.endswith("only by an illusion.")


def test_supplied_subspaces_are_compared_and_a_source_is_refitted_for_replication():
    wrong, right = (cc.Subspace.orthogonal(ROTATION[index]) for index in (5, 1))
    model, examples = planted(ROTATION), tiny.paired(width=12)
    assert cc.audit(model, examples, ["state"], candidate=[wrong, right]).comparison.smallest == "supplied 2"
    card = cc.audit(planted(torch.eye(12)), examples, ["state"], candidate="neurons", decision="general", seeds=[1])
    assert card.profile["across_seeds"]["shares"] == pytest.approx([1])


def test_heads_as_candidates_and_neurons_as_sites():
    subject, examples, site = tiny.subject("gpt2"), tiny.taste_examples(), "transformer.h.2.attn.c_proj:input@last"
    found = cc.audit(subject, examples, [site], candidate="heads").comparison
    heads = [int(head) for head in found["heads"].units.split(",")]
    assert found.subspace.write.sum(1).nonzero()[:, 0].tolist() == sorted(8 * h + i for h in heads for i in range(8))
    with pytest.raises(cc.InputError, match="c_proj:input@last"):
        cc.audit(subject, examples, candidate="heads")
    states = subject.capture(examples, [site, f"{site}/neuron=5"])
    np.testing.assert_array_equal(states[f"{site}/neuron=5"], states[site][:, 5:6])
