"""Files as each format version wrote them. They are never regenerated: every later release must open them whole."""

import json
import shutil
from pathlib import Path

import monitors
import pytest
import torch

import claimcard as cc
from claimcard.model.cache import Journal
from claimcard.model.endpoint.reply_cache import ReplyCache
from claimcard.workflows.gate.suites import read_suite
from claimcard.workflows.results import KINDS

HERE = Path(__file__).parent


def holds(loaded, stored):
    """Whether everything that was stored is still there."""
    if isinstance(stored, dict):
        return all(key in loaded and holds(loaded[key], value) for key, value in stored.items() if key != "format")
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(holds, loaded, stored))
    return loaded == stored


def test_card_format_1():
    card = cc.load(HERE / "card-1.json")
    assert (card.verdict, card.rung, card.input_effect.mean) == ("used", "mechanism", pytest.approx(2, abs=1e-4))
    printed = " ".join(str(card).split())
    assert (card.decisions, card.margins.decisions, "decisions were not tested" in printed) == (None, None, True)


def test_card_format_2():
    card = cc.load(HERE / "card-2.json")
    assert (card.verdict, card.margins.decisions, card.decisions.threshold) == ("conditional", 0.05, 0.4)
    assert card.found_group.traits[0].condition.startswith("input column 2")


def test_card_format_3():
    card = cc.load(HERE / "card-3.json")
    assert (card.verdict, card.units, len(card.error_changes)) == ("inconclusive", 300, 2)


def test_a_stored_verdict_names_the_rule_that_gave_it():
    assert [cc.load(HERE / f"card-{version}.json").rule for version in (1, 2, 3)] == [
        "scores",
        "smoothed",
        "exact counts",
    ]
    screens = [cc.load_result(HERE / f"results-{version}" / "screen.json") for version in (1, 2)]
    assert [(each.rule, "earlier rule" in str(each)) for each in screens] == [
        ("smoothed", True),
        ("exact counts", False),
    ]
    assert cc.load_result(HERE / "results-1" / "repair.json").after.rule == "smoothed"
    repairs = [cc.load_result(HERE / f"results-{version}" / "repair.json") for version in (1, 2, 3)]
    assert ["did not test every class" in " ".join(each.details().split()) for each in repairs] == [True, True, False]


@pytest.mark.parametrize("path", sorted(HERE.glob("results-[23]/*")), ids=lambda path: path.parent.name + path.stem)
def test_later_result_formats(path):
    result = cc.load_result(path)
    assert holds(result.model_dump(mode="json") | {"kind": result.kind}, json.loads(path.read_bytes()))


@pytest.mark.parametrize("folder", ["original-1", "original-2"])
def test_original_values(folder):
    examples = cc.Examples.from_file(HERE / folder / "pairs.jsonl", concept="sex", pair="pair")
    assert examples.original_values == {"0": "F", "1": "M"}


@pytest.mark.parametrize("path", sorted(HERE.glob("card-*.json")), ids=lambda path: path.stem)
def test_a_stored_card_opens_whole(path, tmp_path):
    card = cc.load(path)
    assert holds(card.model_dump(mode="json"), json.loads(path.read_bytes()))
    card.save(tmp_path)
    assert cc.load(tmp_path) == card


@pytest.mark.parametrize("kind", KINDS)
def test_result_format_1(kind, tmp_path):
    result = cc.load_result(path := HERE / "results-1" / f"{kind}.json")
    assert holds(result.model_dump(mode="json") | {"kind": result.kind}, json.loads(path.read_bytes()))
    result.save(tmp_path)
    assert cc.load_result(tmp_path / path.name) == result


def test_journal_format_1():
    tensor, remark = Journal(HERE / "journal-1").get("key")
    assert (tensor.tolist(), remark) == ([[1, 2]], ["a shared prefix"])


def test_suite_format_1():
    first, second = read_suite(HERE / "suite-1.toml")
    assert (first.data, first.answer, first.expect) == (HERE / "data.csv", (" a", " b"), ("unused",))
    assert first.options.margins.mean == 0.2
    assert (second.name, second.model) == ("gender in owner/second", "owner/second")


def test_pairs_with_every_cell_as_text():
    examples = cc.Examples.from_file(HERE / "pairs-text.jsonl", concept="sex", pair="pair")
    frame = examples.inputs.source.table.native
    assert frame.fillna(-1).to_dict("list") == {"age": [30, 30, -1, -1], "sex": [*"FMFM"], "member": [True] * 4}


def test_pairs_format_1():
    frame = cc.Examples.from_file(HERE / "pairs-1.jsonl", concept="sex", pair="pair").inputs.source.table.native
    assert (frame.index.tolist(), frame.age.dtype, list(frame.sex.cat.categories)) == ([*"aabb"], "int8", ["M", "F"])


def test_subspace_format_1():
    subspace = cc.Subspace.load(HERE / "subspace-1.safetensors")
    assert subspace.erase(torch.tensor([4.0, 5, 6])).tolist() == [-2, 5, 6]
    assert (subspace.origin.method, subspace.origin.site) == ("leace", "state@last")


def test_a_card_with_the_files_beside_it():
    """Subspace format 2, and format 1 of the date and of the rows."""
    card = cc.load(HERE / "beside-2")
    assert holds(card.model_dump(mode="json"), json.loads((HERE / "beside-2/card.json").read_bytes()))
    assert (card.date.year, len(card.to_frame("pairs")), card.values.errors.accuracy.value) == (2026, 40, 0.5)
    assert card.subspace.step.tolist() == pytest.approx([2, 0, 0])


def test_rows_format_2():
    card = cc.load(HERE / "beside-3")
    assert holds(card.model_dump(mode="json"), json.loads((HERE / "beside-3/card.json").read_bytes()))
    assert (card.per_row.unit, card.usage.calls) == ([row // 2 for row in range(80)], 150)


def test_replies_format_1(tmp_path):
    cache = ReplyCache(Path(shutil.copytree(HERE / "replies-1", tmp_path / "cache")))
    cache.load(["key", "absent"])
    assert {key: reply.text for key, reply in cache.replies.items()} == {"key": "Yes."}


def test_circuit_format_1():
    frame = cc.load_result(HERE / "results-1/circuit.json").to_frame(all_edges=True)
    assert set(frame.edge[frame.score.abs().nlargest(3).index]) == {"input->a0.h2<v>", "a0.h2->m2", "m2->logits"}


def test_monitor_format_1(tmp_path):
    for file in (HERE / "results-1/monitor.json", HERE / "monitor-1/monitor.safetensors"):
        shutil.copy(file, tmp_path)
    watch = cc.Monitor.load(tmp_path, monitors.MODEL)
    assert watch.score(torch.tensor([[0.0, 0], [3, 0]])).tolist() == pytest.approx([-1.589386, 0.967518], abs=1e-5)


def test_manifest_format_1(tmp_path):
    """It lists a scan's two files, which nothing else would mark as claimcard's."""
    shutil.copytree(HERE / "manifest-1", tmp_path, dirs_exist_ok=True)
    scan = cc.load_result(HERE / "results-1" / "scan.json")
    scan.save(tmp_path)
    assert cc.load_result(tmp_path) == scan


def test_a_card_replaces_one_that_was_saved_without_a_manifest(tmp_path):
    shutil.copytree(HERE / "beside-2", tmp_path, dirs_exist_ok=True)
    cc.load(HERE / "card-1.json").save(tmp_path)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"card.json", "report.html"}


def test_geometry_format_1():
    geometry = cc.RepresentationGeometry.load(HERE / "geometry-1.safetensors")
    assert geometry.metric.tolist() == [[1, 0], [0, 2.5]]
    assert geometry.concept_direction([("[PAD]", "[UNK]")]).intervention.tolist() == pytest.approx([-2, 0])
    assert geometry.logits([1, 1]).tolist() == [1, 0, 4, 1]
