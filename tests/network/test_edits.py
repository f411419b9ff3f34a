"""Each edit, against a plain hook on one input at a time."""

import pytest
import tiny
import torch
from torch.testing import assert_close

import claimcard as cc
from claimcard.network.inputs.tokens import align, differing_spans

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
SLICES = {"first": slice(0, 1), "last": slice(-1, None), 1: slice(1, 2), -2: slice(-2, -1), "all": slice(None)}


@pytest.mark.parametrize("kind", [*tiny.CAUSAL, "bert"])
@pytest.mark.parametrize("position", SLICES)
def test_erase_and_add_match_a_plain_hook(kind, position):
    subject, path, where = tiny.subject(kind), tiny.block(kind, 1), SLICES[position]
    site, basis, centre, vector = cc.Site(path, position=position), torch.randn(32, 2), *torch.randn(2, 32)
    projection = basis @ torch.linalg.pinv(basis)

    def erase(state):
        state[where] -= (state[where] - centre) @ projection
        return state

    def add(state):
        state[where] -= 1.5 * vector
        return state

    found = subject.run(tiny.TEXTS, [cc.Erase(site, cc.Subspace.orthogonal(basis, centre)), cc.Add(site, vector, -1.5)])
    expected = [[tiny.by_hand(subject, text, path, change)[1] for text in tiny.TEXTS] for change in (erase, add)]
    assert_close(found, torch.stack([torch.stack(rows) for rows in expected]), **CLOSE)


def test_a_patch_within_an_oblique_subspace_and_with_a_dose():
    read, write = torch.tensor([1.0, 1, 0]), torch.tensor([1.0, 0, 0])
    subject, rows = cc.Subject(tiny.formula(lambda h: h)), torch.tensor([[1.0, 2, 3], [5, 7, 9]])
    edits = [
        cc.Patch("state", donors=[1, 0], subspace=cc.Subspace(read, write)),
        cc.Patch("state", rows.flip(0), dose=0.5),
        cc.Add("state", rows, dose=[1, -1]),
    ]
    expected = [[[10, 2, 3], [-4, 7, 9]], [[3, 4.5, 6], [3, 4.5, 6]], [[2, 4, 6], [0, 0, 0]]]
    assert subject.run(rows, edits).tolist() == expected


def test_edits_act_together_in_order_and_a_rescue_restores():
    subject, early, late = tiny.subject("gpt2"), "transformer.h.0@all", "transformer.h.1@all"
    subspace, vector = cc.Subspace.orthogonal(torch.randn(32)), torch.randn(32)
    push, erase = cc.Add(early, subspace.write[:, 0], 5), cc.Erase(early, subspace)
    clean, erased, undone, rescued, partly, twice, double = subject.run(
        tiny.TEXTS,
        [
            (),
            erase,
            (push, erase),
            (push, cc.Rescue(late)),
            (push, cc.Rescue(late, subspace)),
            (cc.Add(late, vector), cc.Add(late, vector)),
            cc.Add(late, vector, 2),
        ],
    )
    assert_close(undone, erased, **CLOSE)
    assert_close(rescued, clean, **CLOSE)
    assert_close(twice, double, **CLOSE)
    assert (partly - clean).abs().max() > 0.01


def test_a_whole_feature_map_is_pooled_and_shifted_unless_all_is_asked():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.Flatten())
    images, first = torch.randn(4, 2, 3, 3), cc.Subspace.orthogonal([1.0, 0, 0])
    maps = model[0](images).detach()
    shifted, each = cc.Subject(model).run(images, [cc.Erase("0", first), cc.Erase("0@all", first)]).view(2, 4, 3, 3, 3)
    assert_close(shifted[:, 0], maps[:, 0] - maps[:, 0].mean((1, 2), keepdim=True))
    assert_close(each[:, 0], torch.zeros(4, 3, 3))
    assert_close(each[:, 1:], maps[:, 1:])


def test_captured_states_patch_back_without_effect():
    subject, images = tiny.subject("resnet"), tiny.inputs("resnet")
    site = subject.sites(images)[1]
    edits = [cc.Patch(site, subject.capture(images, [site], pool=pool)[site]) for pool in (True, False)]
    assert_close(subject.run(images, edits), subject.predict(images).expand(2, -1, -1), **CLOSE)


def test_donors_in_small_blocks_give_the_same_result():
    subject, images = tiny.subject("resnet", memory=1e-9), tiny.inputs("resnet")
    patched = subject.run(images, [cc.Patch(subject.sites(images)[0], donors=[3, 4, 0, 0, 1])])[0]
    assert_close(patched, subject.predict(images)[[3, 4, 0, 0, 1]], **CLOSE)


def test_gradients_reach_the_edit_and_not_the_model():
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(3, 1))
    vector, before = torch.zeros(3, requires_grad=True), tiny.snapshot(model)
    cc.Subject(model).run(torch.randn(4, 3), [cc.Add("0", vector, 2)], grad=True).sum().backward()
    assert_close(vector.grad, 8 * model[1].weight[0].detach())
    assert tiny.snapshot(model) == before


@pytest.mark.parametrize(
    ("members", "spans"),
    [
        ([(1, 2, 3), (1, 9, 3)], [(1, 2), (1, 2)]),
        ([(1, 2, 3), (1, 8, 9, 3)], [(1, 2), (1, 3)]),
        ([(1, 3, 4), (1, 9, 3, 4)], [(1, 2), (1, 3)]),
        ([(1, 2), (1, 2, 9)], [(1, 2), (1, 3)]),
        ([(1, 2, 3), (7, 2, 3), (1, 2, 9)], [(0, 3)] * 3),
    ],
)
def test_differing_spans(members, spans):
    assert differing_spans(members) == spans


def test_tokens_align_at_both_ends():
    assert align((1, 5, 6, 7, 3), (1, 9, 3)).tolist() == [0, 1, 1, 1, 2]
    assert align((1, 9, 3), (1, 5, 6, 7, 3)).tolist() == [0, 3, 4]
    assert align((1, 2), (1, 2, 9)).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (cc.Add("transformer.h.0", torch.zeros(5)), "32 features"),
        (cc.Add("transformer.h.0", torch.zeros(2, 32)), "2 rows, and 5"),
        (cc.Add("transformer.h.0@7", torch.zeros(32)), "out of range"),
        (cc.Add("transformer.h.9", torch.zeros(32)), "Did you mean"),
        (cc.Add("transformer.h.0@diff", torch.zeros(32)), "needs pairs"),
        (cc.Patch("transformer.h.0", donors=[0, 1, 2, 3, 9]), "donor 9"),
    ],
)
def test_edits_that_do_not_fit_are_refused(edit, message):
    with pytest.raises(cc.InputError, match=message):
        tiny.subject("gpt2").run(tiny.TEXTS, [edit])
