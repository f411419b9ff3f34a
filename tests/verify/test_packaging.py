"""The wheel and a git URL each install outside the checkout and work there, first alone and then with PyTorch."""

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
FUNCTION = """
import claimcard as cc

def build():
    return cc.Subject(lambda rows: rows["age"] + 2 * rows["night"], output="binary_logit")
"""
GIT_URL = ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # Older releases of pip require a host.
LARGEST_CORE_BYTES = 650e6  # Without bytecode.


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_core_audits_a_table_and_the_torch_extra_adds_networks(source, tmp_path):
    def run(*arguments, status=0):
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr[-2000:]
        return done.stdout + done.stderr

    run(sys.executable, "-m", "venv", "env")
    pip, claimcard, package = tmp_path / "env/bin/pip", tmp_path / "env/bin/claimcard", GIT_URL
    if source == "wheel":
        run(pip, "wheel", "--no-deps", ROOT)
        (package,) = (wheel.as_uri() for wheel in tmp_path.glob("*.whl"))
    install = [pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt"]

    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "function.py").write_text(FUNCTION)
    rows = (f"{pair},{pair / 20},{night}" for pair in range(20) for night in (0, 1))
    (tmp_path / "data.csv").write_text("\n".join(["pair,age,night", *rows]))
    data = ["data.csv", "--input=age", "--input=night", "--concept=night", "--pair=pair"]

    def audited_effect(model):
        run(claimcard, "audit", model, *data, "--out=out")
        return json.loads((tmp_path / "out/card.json").read_text())["input_effect"]["mean"]

    run(*install, package)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    assert (packages / "claimcard/py.typed").is_file() and not (packages / "torch").exists()
    assert sum(path.stat().st_size for path in packages.rglob("*")) < LARGEST_CORE_BYTES
    assert audited_effect("function.py:build") == pytest.approx(2)
    assert 'pip install "claimcard[torch]"' in run(claimcard, "audit", "model.py:build", *data, status=2)
    assert 'pip install "claimcard[torch]"' in run(claimcard, "demo", status=2)

    run(*install, f"claimcard[torch] @ {package}")
    assert "used  unused" in run(claimcard, "demo")
    assert audited_effect("model.py:build") == pytest.approx(2)
    view = ["view", "model.py:build", *data, "--method=umap"]
    assert 'pip install "claimcard[umap]"' in run(claimcard, *view, status=2)
    assert 'pip install "claimcard[ray]"' in run(claimcard, "calibrate", "--ray=local", status=2)
