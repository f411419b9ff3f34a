"""The fast paths give what plain hooks give."""

from functools import cache

import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.testing import assert_close

import claimcard as cc
from claimcard.network.default_sites import all_sites
from claimcard.network.engine.fast import kernels
from claimcard.network.operations import open_session

KINDS = ["gpt2", "neox", "llama", "gemma2", "bert", "vit", "resnet"]
CLOSE = {"atol": 1e-3, "rtol": 0}
PAIRS = [
    "the soup was good and so",
    "the soup was not bad and so",
    "a pie at the cafe is very good today and so",
    "a pie at the inn is very good today and so",
    "tea is bad",
    "cake is bad",
]


@cache
def world(kind, answers=tiny.ANSWERS):
    """A fast and a plain subject, inputs, and every site that has a state for each token or place."""
    options = {"answers": answers} if kind in tiny.CAUSAL else {}
    fast, plain = (tiny.subject(kind, engine=engine, **options) for engine in ("auto", "plain"))
    inputs = (
        torch.randn(6, 3, 16, 16) if kind in tiny.IMAGE else cc.Examples(PAIRS, [0, 1] * 3, pair=[0, 0, 1, 1, 2, 2])
    )
    with open_session(fast, inputs) as session:
        points = [session.hook_point(site) for site in all_sites(session.trace)]
    return (
        fast,
        plain,
        inputs,
        [
            (point.site.path, point.width)
            for point in points
            if point.positions > 1 and "." in point.site.path and point.site.call is None
        ],
    )


def make_edit(kind, site, width, leaves):
    def leaf(*shape):
        leaves.append(torch.randn(*shape, requires_grad=True))
        return leaves[-1]

    return {
        "erase": lambda: cc.Erase(site, cc.Subspace.orthogonal(leaf(width, 2), leaf(width))),
        "add": lambda: cc.Add(site, leaf(width), leaf(6)),
        "patch": lambda: cc.Patch(site, donors=torch.randperm(6), dose=leaf(())),
        "swap": lambda: cc.Patch(site, donors=torch.randperm(6)),
        "states": lambda: cc.Patch(site, leaf(6, width), cc.Subspace.orthogonal(leaf(width))),
        "rescue": lambda: cc.Rescue(site, cc.Subspace.orthogonal(leaf(width, 3))),
    }[kind]()


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=20)
@given(data=st.data(), count=st.integers(1, 9), grad=st.booleans(), seed=st.integers(0, 999))
def test_any_edits_give_the_logits_and_gradients_of_plain_hooks(kind, data, count, grad, seed):
    answers = data.draw(st.sampled_from([tiny.ANSWERS, (" very good", " bad"), None]))
    fast, plain, inputs, places = world(kind, answers if kind in tiny.CAUSAL else None)
    positions = [None, "all", "first", "last", 0, -1] + ([] if kind in tiny.IMAGE else ["diff", 1, -2])
    edits = st.tuples(
        st.sampled_from(["erase", "add", "patch", "swap", "states", "rescue"]),
        st.sampled_from(places),
        st.sampled_from(positions),
    )
    forms = data.draw(st.lists(st.lists(edits, min_size=1, max_size=2), min_size=1, max_size=2))
    torch.manual_seed(seed)
    leaves = []
    runs = [
        [make_edit(edit, cc.Site(path, position=at), width, leaves) for edit, (path, width), at in form]
        for form in forms * count
    ]
    found, expected = (subject.run(inputs, runs, grad=grad) for subject in (fast, plain))
    assert_close(found, expected, **CLOSE)
    shared = ("a shared prefix", *(["packed endings"] if grad else []))
    assert fast.last_engine in (shared if kind in tiny.CAUSAL else ("a resumed pass",))
    assert plain.last_engine == "plain hooks"
    if grad and leaves:
        weights = torch.randn_like(found)
        gradients = [
            torch.autograd.grad((scores * weights).sum(), leaves, retain_graph=True) for scores in (found, expected)
        ]
        assert_close(*gradients, atol=1e-3, rtol=1e-3)


def erasures(site, width, count):
    return [cc.Erase(site, cc.Subspace.orthogonal(torch.randn(width))) for _ in range(count)]


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "bloom", "albert"])
def test_many_edits_in_many_passes(kind, monkeypatch):
    monkeypatch.setattr("claimcard.network.tracing.trace.BATCH_BYTES", 2**16)
    fast, plain = (tiny.subject(kind, engine=engine) for engine in ("auto", "plain"))
    edits = erasures(fast.sites()[1], 32, 211)
    assert_close(fast.run(tiny.TEXTS, edits), plain.run(tiny.TEXTS, edits), **CLOSE)
    assert "plain" not in fast.last_engine


def test_work_before_the_site_and_before_the_token_is_not_repeated(monkeypatch):
    subject, tokens = tiny.subject("gpt2"), {0: 0, 1: 0, 2: 0}
    block = type(subject.module.transformer.h[0])
    forward = block.forward

    def counting(self, states, *args, **kwargs):
        tokens[self.attn.layer_idx] += states.shape[0] * states.shape[1]
        return forward(self, states, *args, **kwargs)

    monkeypatch.setattr(block, "forward", counting)
    subject.run(["the pie at the cafe was"] * 4, erasures("transformer.h.1@last", 32, 100))
    assert tokens[0] == tokens[1] == tokens[2] - 400 < 100


@pytest.mark.parametrize("kind", ["gpt2", "bert", "resnet"])
def test_the_quicker_kernels_match_and_leave_no_trace(kind, monkeypatch):
    monkeypatch.setattr(kernels, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(kernels, "MIN_CONVOLUTION_WEIGHTS", 1)
    fast, plain, inputs, places = world(kind)
    before, edits = tiny.snapshot(fast.module), erasures(*places[3], 5)
    with open_session(fast, inputs) as session:
        assert session.engine._kernels or not torch.backends.mkldnn.is_available()
    assert_close(fast.run(inputs, edits), plain.run(inputs, edits), **CLOSE)
    assert tiny.snapshot(fast.module) == before


def test_a_model_that_views_its_maps_still_resumes(monkeypatch):
    monkeypatch.setattr(kernels, "MIN_CONVOLUTION_WEIGHTS", 1)
    subject = cc.Subject(
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), tiny.Formula(lambda h: h.view(len(h), -1)))
    )
    assert subject.run(torch.randn(5, 3, 6, 6), erasures("1", 4, 3)).shape == (3, 5, 16)
    assert subject.last_engine == "a resumed pass"


def test_a_path_that_does_not_match_is_dropped_and_the_card_says_so():
    class Accumulating(nn.Module):
        def forward(self, x, total):
            total += x[:, 1]
            return 2 * x

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.state = Accumulating()

        def forward(self, x):
            total = torch.zeros(len(x))
            return self.state(x, total)[:, 0] + total

    card = cc.audit(Model(), tiny.paired(), ["state"])
    assert (card.verdict, card.sites[0].verdict, card.boundary.engine) == ("used", "bypassed", "plain hooks")
    assert any("differs from that of plain hooks" in note for note in card.notes)


def test_local_attention_by_index_is_caught():
    settings = {**tiny.TEXT, "hidden_size": 32, "num_layers": 2, "num_heads": 4, "window_size": 4}
    model = transformers.GPTNeoForCausalLM(
        transformers.GPTNeoConfig(**settings, attention_types=[[["global", "local"], 1]])
    )
    fast, plain = (cc.Subject(model, tiny.tokenizer(), answers=tiny.ANSWERS, engine=e) for e in ("auto", "plain"))
    edits = erasures("transformer.h.0@last", 32, 12)
    assert_close(fast.run(tiny.TEXTS, edits), plain.run(tiny.TEXTS, edits), **CLOSE)


def test_a_users_hook_keeps_its_meaning():
    fast, plain = (tiny.subject("gpt2", engine=engine) for engine in ("auto", "plain"))
    for subject in (fast, plain):
        for block in subject.module.transformer.h:
            block.register_forward_hook(
                lambda module, args, state: state + torch.arange(state.shape[1])[:, None] * torch.arange(32) / 99
            )
    edits = erasures("transformer.h.1@-2", 32, 6)
    assert_close(fast.run(tiny.TEXTS, edits), plain.run(tiny.TEXTS, edits), **CLOSE)
    assert fast.last_engine == "a resumed pass"


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_running_out_of_memory_halves_the_work_and_goes_on(engine):
    def limited(h):
        if len(h) > 10:
            raise torch.OutOfMemoryError("out of memory")
        return 2 * h

    rows, vectors = torch.randn(50, 3), torch.randn(30, 3)
    found = cc.Subject(tiny.formula(limited), engine=engine).run(rows, [cc.Add("state", vector) for vector in vectors])
    assert_close(found, 2 * (rows + vectors[:, None]))


def test_both_engines_give_one_verdict():
    fast, plain = (
        cc.audit(tiny.subject("llama", engine=engine), tiny.taste_examples()) for engine in ("auto", "plain")
    )
    assert [(s.verdict, pytest.approx(s.effect.m, abs=1e-3)) for s in fast.sites] == [
        (s.verdict, s.effect.m) for s in plain.sites
    ]


@pytest.mark.parametrize("kind", ["gpt2", "neox", "llama", "gemma2"])
def test_packed_endings_give_the_outputs_and_gradients_of_plain_hooks(kind):
    found = []
    for engine in ("auto", "plain"):
        subject, basis = tiny.subject(kind, engine=engine), torch.linspace(-1, 2, 32).requires_grad_()
        subspace, donors = cc.Subspace.orthogonal(basis), [1, 2, 3, 4, 0]
        edits = [
            cc.Patch(f"{tiny.block(kind, layer)}@{at}", None, subspace, donors=donors)
            for layer, at in enumerate(("1", "all", "last"))
        ]
        scores = subject.run(tiny.TEXTS, [*edits, tuple(edits[:2]), ()], grad=True)
        found.append((scores, *torch.autograd.grad(scores.square().sum(), basis), subject.last_engine))
    torch.testing.assert_close(found[0][:2], found[1][:2], atol=1e-4, rtol=1e-3)
    assert found[0][2] == "packed endings"
