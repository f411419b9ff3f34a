"""Any model that is not a network is audited without PyTorch, and asking for a network says how to install it."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import claimcard as cc

HERE = Path(__file__).parent
INSTALL = 'Run: pip install "claimcard[torch]"'
with_and_without_torch = pytest.mark.parametrize("mode", ["hidden", "installed"])


def result_of(program, mode, folder):
    """Run a program of `user_programs.py` in a new process, which must not import PyTorch."""
    command = [sys.executable, HERE / "user_programs.py", mode, program]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    written = json.loads((folder / "result.json").read_text())
    assert written["imported"] == []
    return written["result"]


@with_and_without_torch
def test_the_library_makes_pairs_and_audits_screens_and_compares(mode, tmp_path):
    result = result_of("library", mode, tmp_path)
    effects = {"function": 2, "swapped words": 3, "templates": 3}
    effects |= dict.fromkeys(["sklearn", "array", "rows"], result["coefficient"])
    for name, effect in effects.items():
        assert result[name] == {"verdict": "used", "effect": pytest.approx(effect), "page": True}, name
    assert result["fair"] == {"verdict": "unused", "effect": 0, "page": True}
    assert [result[name]["verdict"] for name in ("lightgbm", "xgboost", "images")] == ["used"] * 3
    assert result["unpaired"]["verdict"] == "associated"
    assert sorted(result["screen of table"]) == ["hours", "sex"]
    assert "gendered words" in result["screen of texts"]
    assert "brightness" in result["screen of images"]
    assert "unused → used" in result["difference"]


@with_and_without_torch
def test_the_command_makes_pairs_and_audits_gates_screens_and_compares(mode, tmp_path):
    result = result_of("command", mode, tmp_path)
    failures = {name: (run["status"], run["errors"]) for name, run in result.items() if run["status"]}
    assert {name: status for name, (status, _) in failures.items()} == {"failed gate": 1, "screen's suite": 1}, failures
    verdicts = {"biased": "used", "fair": "unused", "unpaired": "associated", "texts": "used", "rebuilt": "used"}
    assert {folder: cc.load(tmp_path / folder).verdict for folder in verdicts} == verdicts
    assert cc.load(tmp_path / "biased").input_effect.mean == pytest.approx(2)
    assert sorted(finding.name for finding in cc.load_result(tmp_path / "screen").findings) == ["hours", "sex"]
    assert "unused → used" in result["diff"]["output"]
    assert "<failure" in (tmp_path / "junit.xml").read_text()
    assert (tmp_path / "suite/index.html").is_file() and (tmp_path / "rebuilt/report.html").is_file()


def test_stored_results_of_networks_open_without_torch(tmp_path):
    result = result_of("stored", "hidden", tmp_path)
    assert [result[f"card-{version}.json"] for version in (1, 2, 3)] == ["used", "conditional", "inconclusive"]
    assert result["results"] == len(list(HERE.parent.glob("formats/results-*/*.json")))
    assert cc.load(tmp_path / "copy").subspace_file == cc.load(HERE.parent / "formats/beside-2").subspace_file


def test_asking_for_a_network_gives_one_line_with_the_install_command(tmp_path):
    result = result_of("refusals", "hidden", tmp_path)
    for name, message in result["calls"].items():
        assert message and message.endswith(INSTALL) and "\n" not in message, name
    for line, run in result["commands"].items():
        assert (run["status"], run["errors"].count("\n"), INSTALL in run["errors"]) == (2, 1, True), (line, run)
    assert result["names"] == cc.__all__
    assert result["prediction"] == "ndarray"


def test_only_extras_depend_on_torch():
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert not [name for name in project["dependencies"] if name.startswith(("torch", "transformers", "accelerate"))]
    assert all("claimcard[torch]" in extras[name] for name in ("accelerate", "lens", "peft", "umap"))


@pytest.mark.parametrize("container", [np.array, pd.DataFrame])
def test_a_change_that_is_written_for_tensors_gets_tensors(container):
    def flip(row):
        flipped = row.clone()
        flipped[1] = 1
        return flipped

    inputs = container(np.column_stack([np.arange(20.0), np.zeros(20)]))
    pairs = cc.make_pairs(inputs, flip)
    assert np.asarray(pairs.inputs.batch(np.arange(4))).tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    with pytest.raises(cc.InputError, match=r"'numpy\.ndarray' object has no attribute 'clon'"):
        cc.make_pairs(inputs, lambda row: row.clon())


def test_a_predictor_predicts_a_tensor_where_torch_is_installed():
    outputs = cc.Subject(lambda rows: rows.sum(1), output="value").predict(np.ones((2, 3)))
    assert torch.equal(outputs, torch.full((2, 1), 3.0, dtype=torch.float64))
