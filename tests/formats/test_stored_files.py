"""Files as each format version wrote them. They are never regenerated: every later release must open them whole."""

import json
from pathlib import Path

import pytest
import torch

import claimcard as cc
from claimcard.auditing.jobs import read_suite

HERE = Path(__file__).parent


def holds(loaded, stored):
    """Whether everything that was stored is still there."""
    if isinstance(stored, dict):
        return all(key in loaded and holds(loaded[key], value) for key, value in stored.items() if key != "format")
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(holds, loaded, stored))
    return loaded == stored


def test_card_format_1(tmp_path):
    card = cc.load(HERE / "card-1.json")
    assert (card.verdict, card.rung, card.input_effect.mean) == ("used", "mechanism", pytest.approx(2, abs=1e-4))
    assert holds(card.model_dump(mode="json"), json.loads((HERE / "card-1.json").read_text()))
    card.save(tmp_path)
    assert cc.load(tmp_path) == card


def test_suite_format_1():
    first, second = read_suite(HERE / "suite-1.toml")
    assert (first.data, first.answer, first.expect, first.margin) == (HERE / "data.csv", (" a", " b"), ("unused",), 0.2)
    assert (second.name, second.model) == ("gender in owner/second", "owner/second")


def test_subspace_format_1():
    subspace = cc.Subspace.load(HERE / "subspace-1.safetensors")
    assert subspace.erase(torch.tensor([4.0, 5, 6])).tolist() == [-2, 5, 6]
    assert (subspace.origin.method, subspace.origin.site) == ("leace", "state@last")


def test_geometry_format_1():
    geometry = cc.RepresentationGeometry.load(HERE / "geometry-1.safetensors")
    assert geometry.metric.tolist() == [[1, 0], [0, 2.5]]
    assert geometry.concept_direction([("[PAD]", "[UNK]")]).intervention.tolist() == pytest.approx([-2, 0])
    assert geometry.logits([1, 1]).tolist() == [1, 0, 4, 1]
