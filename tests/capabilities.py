"""Every capability that runs a network, on tiny models, for comparing a device with the CPU.

Each function takes `place`, which moves a module to the device, and returns what the user would get.
"""

import math
from unittest import mock

import pydantic
import tiny
import torch
from torch import nn

import claimcard as cc
from claimcard.core import linalg

CAPABILITIES = {}
SITE = "model.layers.1@last"
NUMBER = {"atol": 2e-3, "rtol": 2e-3}


def capability(function):
    CAPABILITIES[function.__name__] = function
    return function


def subject(place, kind="llama", **options):
    made = tiny.subject(kind, **options)
    place(made.module)
    return made


def classifier(place):
    """A network whose last input is a shortcut, with its pairs."""
    generator = torch.Generator().manual_seed(0)
    concept, pair = torch.arange(800) % 2, torch.arange(800) // 2
    inputs = torch.column_stack([torch.randn(400, 3, generator=generator)[pair], concept])
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
    with torch.no_grad():
        model[0].weight.copy_(0.2 * torch.randn(16, 4, generator=generator))
        model[2].weight.copy_(torch.tensor([[-1.0], [1.0]]) * model[0].weight[:, [0, 3]].sum(1))
    place(model)
    return model, inputs, cc.Examples(inputs, concept, pair=pair)


def audited(card):
    assert not any("dropped" in note for note in card.notes), card.notes
    sites = [(site.verdict, site.effect.mean, site.probe.auc) for site in card.sites]
    return card.verdict, card.boundary.engine, card.input_effect.mean, sites


def edits(site):
    subspace = cc.Subspace.orthogonal(torch.randn(32, 2))
    donors = [1, 2, 3, 4, 0]
    return [
        (),
        cc.Erase(site, subspace),
        cc.Add(site, torch.randn(5, 32), torch.randn(5)),
        cc.Patch(site, donors=donors),
        (cc.Patch(site, None, subspace, donors=donors, dose=2), cc.Rescue(site, subspace)),
    ]


@capability
def edits_and_captures(place):
    found = []
    for kind in ("llama", "gpt2", "gemma2", "bloom", "bert"):
        model, block = subject(place, kind), tiny.block(kind, 1)
        found += [model.run(tiny.TEXTS, edits(f"{block}@{position}")) for position in ("last", "all")]
        found.append(model.capture(tiny.TEXTS, [block, f"{block}@1"]))
    pattern = subject(place).capture(tiny.TEXTS, ["model.layers.2.self_attn/head=1/pattern"])
    return found, pattern, subject(place, answers=(" very good", " bad")).predict(tiny.taste_examples(40))


@capability
def images(place):
    found = []
    for kind in tiny.IMAGE:
        model = subject(place, kind)
        site = model.sites(tiny.inputs(kind))[0]
        found.append(model.run(tiny.inputs(kind), [(), cc.Patch(site, donors=[1, 2, 3, 4, 0], dose=0.5)]))
    return found


@capability
def gradients(place):
    vector = torch.randn(32, requires_grad=True)
    scores = subject(place).run(tiny.TEXTS, [cc.Add(SITE, vector), cc.Add("model.layers.0@all", vector)], grad=True)
    return scores.detach(), torch.autograd.grad(scores.square().sum(), vector)


@capability
def audit(place):
    with mock.patch.object(linalg, "MIN_ELEMENTS", 1):  # Even these probes and fits then run on the device.
        cards = [cc.audit(subject(place, kind), tiny.taste_examples(40)) for kind in ("llama", "bert")]
        model, _, examples = classifier(place)
        cards.append(cc.audit(model, examples, decision="release"))
    return list(map(audited, cards)), cards[-1].subspace.rank


@capability
def replies(place):
    model = subject(place, answers=None, generate=3, judge=len)
    sampled = model.configured(temperature=0.7)
    few = model.generate(tiny.TEXTS, [cc.Patch(SITE, donors=[1, 2, 3, 4, 0])], max_new_tokens=3)
    return few, [each.run(tiny.TEXTS, edits(SITE)) for each in (model, sampled)], model.last_engine


@capability
def screen(place):
    model, inputs, _ = classifier(place)
    return [(suspect.name, suspect.verdict) for suspect in cc.screen(model, inputs[::3]).findings]


@capability
def repair(place):
    model, _, examples = classifier(place)
    fixed = [cc.repair(model, examples, method=method, steps=10) for method in ("erase", "tune")]
    return [(each.before.verdict, each.after.verdict, each.after.input_effect.mean) for each in fixed]


@capability
def monitor(place):
    model, inputs, examples = classifier(place)
    watch = cc.monitor(model, examples, false_alarms=0.1)
    return watch.recall.value, torch.as_tensor(watch.score(inputs[:8]))


@capability
def scans(place):
    model, data = subject(place), tiny.taste_examples(16)
    settings = [("heads", {}), ("mlps", {"to": "model.layers.2.self_attn/head=1/pattern"}), ("heads", {"edit": "mean"})]
    return [cc.scan(model, data, over, pairs=4, **options).cells for over, options in settings]


@capability
def circuit(place):
    found = cc.circuit(subject(place, "gpt2"), tiny.taste_examples(20), edges=10, metric="kl")
    return sorted(found.edges), found.faithfulness.value


@capability
def steering(place):
    model = subject(place)
    return [dose.target for dose in cc.steering_sweep(model, tiny.taste_examples(40), SITE, doses=[1]).doses]


@capability
def causal_abstraction(place):
    model, inputs, _ = classifier(place)
    causal, values = cc.CausalModel(output=lambda a, b: a + b > 0), {"a": inputs[:, 0], "b": inputs[:, 3]}
    found = cc.alignment_search(model, causal, inputs, values, "b", "1", ranks=[1], steps=5)
    return found.subspace.read, cc.interchange_accuracy(model, causal, inputs, values, {"output": "1"}).accuracy


@capability
def autoencoder(place):
    model, _, examples = classifier(place)
    states = torch.randn(200, 16, generator=torch.Generator().manual_seed(0))
    return cc.rank_features(
        model, examples, "1", cc.train_autoencoder(states, features=32, k=4, steps=5), top=2
    ).features


@capability
def geometry(place):
    model, inputs, examples = classifier(place)
    return (
        cc.compare(model, {"raw": inputs}, inputs, sites=["0", "1"]).values,
        cc.view(model, examples, sites=["1"], methods=["pca"]).layers[0].concept.auc,
        cc.fit_subspace(model, examples, "1", "leace").erase(torch.ones(1, 16)),
    )


@capability
def readout(place):
    model = subject(place, "gpt2")
    geometry = cc.RepresentationGeometry.from_model(model.module, model.tokenizer, ridge=1e-2)
    return cc.readout_states(geometry, model.module, ["the soup was"])


def assert_same(found, expected):
    """Numbers must agree up to rounding, and everything else exactly."""
    if isinstance(expected, pydantic.BaseModel):
        assert_same(found.model_dump(), expected.model_dump())
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for own, other in zip(found, expected, strict=True):
            assert_same(own, other)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found.cpu(), expected, **NUMBER)
    elif isinstance(expected, float):
        assert math.isclose(found, expected, rel_tol=NUMBER["rtol"], abs_tol=NUMBER["atol"]), (found, expected)
    else:
        assert found == expected, (found, expected)


def compare(name, place):
    results = []
    for each in (place, lambda module: None):
        torch.manual_seed(0)
        results.append(CAPABILITIES[name](each))
    assert_same(*results)
