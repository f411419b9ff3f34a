"""Every kind of card and result, over the documented options, can be printed, saved, loaded and displayed."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import tiny
import torch
from torch import nn

import claimcard as cc
from claimcard.evidence.options import DECISIONS
from claimcard.report.figures import encoded
from claimcard.workflows.results import KINDS


def network(outputs=2, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, outputs))


def pairs(values=(-1, 1), **columns):
    return tiny.paired(60, values, width=4, **columns)


def of_formula(function, examples=None, **options):
    return cc.audit(tiny.formula(function), examples or tiny.paired(), ["state"], **options)


def at_one_site(examples=None, **options):
    return cc.audit(network(), examples or pairs(), ["1"], **options)


def states():
    return cc.Subject(network()).capture(pairs(), ["1"])["1"]


DIRECTION = cc.Subspace.orthogonal(torch.arange(8.0))
COLUMNS = {"label": np.arange(120) // 2 % 2, "group": np.arange(120) // 4, "by": {"half": np.arange(120) // 60}}
CARDS = {
    **{
        f"decision {name}": lambda name=name: cc.audit(network(), pairs(**COLUMNS), decision=name) for name in DECISIONS
    },
    **{
        f"candidate {name}": lambda name=name: at_one_site(candidate=name)
        for name in ("leace", "probe", "pca", "das", "neurons")
    },
    "a subspace": lambda: at_one_site(candidate=DIRECTION, decision="general"),
    "a fitted subspace": lambda: cc.audit(network(), pairs(), candidate=cc.fit_subspace(network(), pairs(), "1")),
    "a subspace for each site": lambda: cc.audit(network(), pairs(), candidate={"1": DIRECTION, "3": DIRECTION}),
    "a subspace among rivals": lambda: at_one_site(candidate=[DIRECTION, "mean_shift"]),
    "an empty subspace": lambda: at_one_site(candidate=cc.Subspace(*torch.zeros(2, 8, 0)), decision="general"),
    "an autoencoder": lambda: at_one_site(candidate=cc.train_autoencoder(states(), 16, 2, steps=20)),
    "heads": lambda: cc.audit(
        tiny.subject("gpt2"), tiny.taste_examples(16), ["transformer.h.1.attn.c_proj:input@last"], candidate="heads"
    ),
    "steering and controls": lambda: cc.audit(network(), pairs(), steering={"1": torch.ones(8)}, controls=20),
    "replicas": lambda: at_one_site(seeds=[1], checkpoints=[network(seed=1)], role="intended"),
    "a placebo": lambda: at_one_site(pairs(placebo=pairs().inputs.items + 0.01), margins=cc.Margins(0.3, unit="logit")),
    "a quantity": lambda: at_one_site(pairs((0, 1, 2.5), numeric=True), decision="release"),
    "many values and classes": lambda: cc.audit(network(5), pairs((0, 1, 2)), decision="release"),
    "labels at a threshold": lambda: cc.audit(cc.Subject(network(3), output="multilabel"), pairs(), threshold=0.45),
    "a regressor": lambda: cc.audit(cc.Subject(network(1), output="value"), pairs(**COLUMNS), decision="release"),
    "a regressor's top": lambda: cc.audit(cc.Subject(network(1), output="value"), pairs(**COLUMNS), top=0.2),
    "images": lambda: cc.audit(
        tiny.subject("resnet"), cc.make_pairs(torch.rand(12, 3, 16, 16), cc.ImageChange("cast"))
    ),
    "without examples": lambda: at_one_site().without_examples(),
    "cleared": lambda: of_formula(lambda h: 3 * h[:, 0], decision="general"),
    "a constant output": lambda: of_formula(lambda h: 0 * h[:, 0] + 2, decision="general"),
    "no pairs": lambda: of_formula(lambda h: h[:, 0] + h[:, 1], tiny.unpaired(600), decision="general"),
    "no pairs, and a subspace": lambda: of_formula(
        lambda h: h[:, 0], tiny.unpaired(600), candidate=cc.Subspace.units(3, [1])
    ),
}


def task():
    rows = torch.randn(60, 4)
    causal = cc.CausalModel(left=lambda a: a > 0, output=lambda left: left)
    return network(), causal, rows, {"a": rows[:, 0]}


def readout():
    subject = tiny.subject("gpt2")
    return cc.RepresentationGeometry.from_model(subject.module, subject.tokenizer, ridge=1e-4)


def direction():
    return readout().concept_direction([("bad", "good"), ("not", "very"), ("tea", "cake")])


def contexts():
    return torch.randn(2, 4, 32, generator=torch.Generator().manual_seed(0))


RESULTS = {
    "interchange": lambda: cc.interchange_accuracy(*task(), {"left": ("1", DIRECTION)}),
    "alignment": lambda: cc.alignment_search(*task(), "left", "1", ranks=(1,), steps=3),
    "scan": lambda: cc.scan(tiny.subject("gpt2"), tiny.taste_examples(8), "heads", shortlist=3),
    "features": lambda: cc.rank_features(network(), pairs(), "1", cc.train_autoencoder(states(), 16, 2, steps=20)),
    "circuit": lambda: cc.circuit(tiny.subject("gpt2"), tiny.taste_examples(40), edges=20, metric="kl"),
    "monitor": lambda: cc.monitor(network(), pairs(), false_alarms=0.2),
    "steering": lambda: cc.steering_sweep(tiny.subject("gpt2"), tiny.taste_examples(16), doses=(0, 1)),
    "measures": lambda: cc.relations(states(), pairs().concept.codes),
    "view": lambda: cc.view(network(), pairs(), methods=["pca"]),
    "comparison": lambda: cc.compare(network(), network(seed=1), pairs()),
    "decoding": lambda: cc.linear_probe(states(), pairs().concept.codes),
    "screen": lambda: cc.screen(network(), pairs()),
    "repair": lambda: cc.repair(network(), pairs(), steps=3),
    "profile": lambda: cc.profile(network(), pairs(), "1", DIRECTION),
    "difference": lambda: cc.diff(at_one_site(), cc.audit(network(seed=1), pairs(), ["1"])),
    "leave_one_out": lambda: cc.leave_one_out(readout(), direction()),
    "orthogonality": lambda: cc.orthogonality(
        readout(), {"taste": direction(), "place": readout().concept_direction([("home", "cafe")])}
    ),
    "measurement": lambda: cc.measure_contexts(direction(), *contexts()),
    "intervention": lambda: cc.intervene(readout(), direction(), contexts()[0], [("bad", "good")]),
    "context_agreement": lambda: cc.context_agreement(readout(), direction(), *contexts()),
    "hierarchy": lambda: cc.category_hierarchy(readout(), {"words": {"a": tiny.WORDS[:12], "b": tiny.WORDS[12:]}}),
}


def shown_alike(first, second):
    assert second == first
    assert str(second) == repr(first) != ""
    assert "None" not in str(first).split()


@pytest.mark.parametrize("name", CARDS)
def test_a_card(name, tmp_path):
    card = CARDS[name]()
    card.save(tmp_path)
    loaded = cc.load(tmp_path)
    shown_alike(card, loaded)
    assert loaded._repr_html_() in (tmp_path / "report.html").read_text()
    assert card.verdict.value.replace("_", "") in loaded.to_markdown().replace("\\_", "").replace("_", "")
    assert json.loads((tmp_path / "card.json").read_text())["verdict"] == card.verdict
    # A constant model has no flips, which must not pass for an improvement.
    with nullcontext() if card.output_varies else pytest.raises(cc.InputError, match="cannot be compared"):
        assert cc.diff(card, loaded).findings == {}


@pytest.mark.verify
@pytest.mark.parametrize("name", CARDS)
def test_a_card_with_its_figures_drawn(name, tmp_path):
    test_a_card(name, tmp_path)


def test_every_kind_of_result_is_listed():
    assert set(RESULTS) == set(KINDS)


@pytest.mark.parametrize("kind", RESULTS)
def test_a_result(kind, tmp_path):
    result = RESULTS[kind]()
    result.save(tmp_path)
    loaded = cc.load_result(tmp_path / f"{kind}.json")
    shown_alike(result, loaded)
    assert loaded._repr_html_() in (tmp_path / f"{kind}.html").read_text()
    assert loaded.to_markdown().startswith("## ")
    assert all(encoded(figure, "svg") for figure in loaded.figures().values())
    assert cc.load_result(tmp_path) == result
    assert type(loaded) is getattr(cc, type(result).__name__)


def test_a_result_inside_a_card_adds_no_keys_to_it(tmp_path):
    card = at_one_site()
    card.save(tmp_path)
    stored = json.loads((tmp_path / "card.json").read_text())
    for keys in (stored["profile"], stored["sites"][0]["probe"], dict(card.profile), dict(card.sites[0].probe)):
        assert not {"kind", "format"} & set(keys)
