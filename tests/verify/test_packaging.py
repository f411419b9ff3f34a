"""The wheel and a git URL each install outside the checkout, with no extra, and work there."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.verify
ROOT = Path(__file__).parents[2]
MODEL = """
import torch

def build():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    for weight in model.parameters():
        torch.nn.init.ones_(weight)
    return model
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_and_an_audit(source, tmp_path):
    def run(*arguments, status=0):
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr[-2000:]
        return done.stdout + done.stderr

    run(sys.executable, "-m", "venv", "env")
    pip, claimcard, package = tmp_path / "env/bin/pip", tmp_path / "env/bin/claimcard", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", package)
    assert list(tmp_path.glob("env/lib/*/site-packages/claimcard/py.typed"))
    assert "used  unused" in run(claimcard, "demo")

    (tmp_path / "model.py").write_text(MODEL)
    rows = (f"{pair},{pair / 20},{night}" for pair in range(20) for night in (0, 1))
    (tmp_path / "data.csv").write_text("\n".join(["pair,age,night", *rows]))
    given = ["model.py:build", "data.csv", "--input=age", "--input=night", "--concept=night", "--pair=pair"]
    run(claimcard, "audit", *given, "--out=out")
    assert json.loads((tmp_path / "out/card.json").read_text())["input_effect"]["mean"] == pytest.approx(2)
    assert "pip install 'claimcard[umap]'" in run(claimcard, "view", *given, "--method=umap", status=2)
    assert "pip install 'claimcard[ray]'" in run(claimcard, "calibrate", "--ray=local", status=2)
