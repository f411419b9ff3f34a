"""The experiments, on unembeddings with planted structure and on noise."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import claimcard as cc
from claimcard.research.readout import word_lists

WIDTH, SIZE = 40, 3000
FIRST, SECOND, NOISE = ([(base + 2 * i, base + 2 * i + 1) for i in range(30)] for base in (0, 100, 200))
TREE = {
    parent: {
        child: [f"w{start + i}" for i in range(60)]
        for child, start in zip("xyz", range(base, base + 180, 60), strict=True)
    }
    for parent, base in (("a", 1000), ("b", 2000))
}


@pytest.fixture(scope="module")
def geometry():
    rng, axes = np.random.default_rng(0), np.eye(WIDTH)
    rows = rng.normal(size=(SIZE, WIDTH))
    for axis, pairs in enumerate((FIRST, SECOND)):
        for lo, hi in pairs:
            rows[hi] = rows[lo] + 6 * axes[axis] + 0.2 * rng.normal(size=WIDTH)
    for parent, base in enumerate((1000, 2000)):
        for child in range(3):
            rows[base + 60 * child :][:60] += 8 * axes[2 + parent] + 8 * axes[4 + 3 * parent + child]
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(SIZE)}, unk_token=f"w{SIZE - 1}"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token=f"w{SIZE - 1}")
    return cc.RepresentationGeometry((rows @ (axes + 0.5)).T, tokenizer=tokenizer)


def test_planted_pairs_beat_random_ones_and_noise_does_not(geometry):
    planted, noise = (cc.leave_one_out(geometry, geometry.concept_direction(pairs)) for pairs in (FIRST, NOISE))
    assert (planted.above_random, noise.above_random < 0.25) == (1, True)
    assert planted.random_percentiles[95] == pytest.approx(1.645 * 2**0.5, rel=0.1)


def test_independent_concepts_are_orthogonal_only_in_the_causal_metric(geometry):
    found = cc.orthogonality(
        geometry, {"a": geometry.concept_direction(FIRST), "b": geometry.concept_direction(SECOND)}
    )
    assert found.cosines["causal"][0][1] < 0.1 < 0.8 < found.cosines["Euclidean"][0][1] < found.cosines["random"][0][1]


def test_an_intervention_moves_its_target_and_little_else(geometry):
    direction, states = geometry.concept_direction(FIRST), torch.randn(3, WIDTH)
    target, other = cc.intervene(geometry, direction, states, [FIRST[0], SECOND[0]], doses=[0, 2]).changes.values()
    logits = geometry.logits(
        torch.stack([states[0], states[0] + 2 * direction.intervention / direction.whitened.norm()])
    )
    assert target == pytest.approx([0, float((logits[:, 1] - logits[:, 0]).diff())])
    assert abs(other[1]) < target[1] / 5


def test_contexts_recover_a_planted_intervention(geometry):
    first, second = geometry.concept_direction(FIRST), geometry.concept_direction(SECOND)
    low, high = geometry.unwhiten_intervention(torch.randn(2, 200, WIDTH))
    high = high + first.intervention
    assert cc.measure_contexts(first, low, high).auc > 0.99
    assert cc.measure_contexts(second, low, high).auc == pytest.approx(0.5, abs=0.15)
    assert cc.context_agreement(geometry, first, low, high).cosine > 0.95
    assert abs(cc.context_agreement(geometry, second, low, high).cosine) < 0.15


def test_planted_categories_hold_on_held_out_words_and_not_with_shuffled_rows(geometry):
    found = cc.category_hierarchy(geometry, TREE)
    assert len(found.categories) == 9
    for category in found.categories:
        assert (category.fitted, category.held_out) == (pytest.approx(1), pytest.approx(1, abs=0.15))
        assert category.shuffled_held_out < 0.5
    assert abs(np.mean(found.statements[0].cosines)) < 0.15 < -np.mean(found.statements[-1].cosines)
    vertices = torch.stack([cc.category_vector(geometry, words) for words in TREE["a"].values()])
    assert geometry.categorical(vertices, "measurement").is_simplex


@pytest.mark.parametrize("content", ["a\tb\nc d\te\n", '\ufeffa;b\r\n\r\n"c d"; e;\r\n', "a b\nc d,e"])
def test_pair_files_as_saved(tmp_path, content):
    (tmp_path / "p.txt").write_text(content, encoding="utf-8", newline="")
    assert word_lists.read_pairs(tmp_path / "p.txt") == [("a", "b"), ("c d", "e")]


def test_only_the_final_word_leaves_a_context(tmp_path):
    record = {"word0": "or", "word1": "oro", "contexts0": ["ro tricolor or"], "contexts1": ["o otro oro"]}
    (tmp_path / "c.jsonl").write_text(json.dumps(record))
    assert word_lists.read_contexts(tmp_path / "c.jsonl").texts == (["ro tricolor"], ["o otro"])


def test_the_command(command):
    tiny.model("gpt2", hidden_size=8).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    Path("$x$ <b>.txt").write_text("bad\tgood\nis\tare\nnot\tunknown\n")
    Path("place.txt").write_text("cafe\tinn\nbar\thome\n")
    Path("things.json").write_text(json.dumps({"one": tiny.WORDS[:12], "two": tiny.WORDS[12:]}))
    Path("c.jsonl").write_text(json.dumps({"contexts0": tiny.TEXTS[:2], "contexts1": tiny.TEXTS[2:]}))
    more = [
        "--contexts",
        "c.jsonl",
        "--categories",
        "things.json",
        "--contrast",
        "bad=good",
        "--prompt",
        "the soup was",
    ]
    status, printed, _ = command("geometry", "model", "$x$ <b>.txt", "place.txt", *more, "--out", "out")
    page, stored = Path("out/geometry.html").read_text(), json.loads(Path("out/geometry.json").read_text())
    assert (status, "$x$ <b>" in printed, page.count("<figure>"), "<b>" in page) == (0, True, 5, False)
    assert [(found["pairs"], len(found["dropped"])) for found in stored["concepts"].values()] == [(2, 1), (2, 0)]


def test_accents_and_the_case_of_a_language_change_no_word_list(tmp_path):
    (tmp_path / "pairs.txt").write_text("the\u0301\tte\u0301\n", encoding="utf-8")
    assert word_lists.read_pairs(tmp_path / "pairs.txt") == [("th\xe9", "t\xe9")]
    lines = (f'{{"lang0": "{name}", "contexts0": ["a"], "contexts1": ["b"]}}\n' for name in ("fr", " FR"))
    (tmp_path / "contexts.jsonl").write_text("".join(lines))
    assert word_lists.read_contexts(tmp_path / "contexts.jsonl").names == ("fr", "second")
