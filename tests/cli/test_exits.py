"""Exit statuses, whose error it is, and what a run does to an earlier run's files."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import claimcard as cc

MODELS = """import sys, torch, typer
class Net(torch.nn.Module):
    def __init__(self, gain, fault=lambda: None):
        super().__init__()
        self.state, self.gain, self.fault = torch.nn.Identity(), gain, fault
    def forward(self, x):
        self.fault()
        x = self.state(x)
        return 3 * x[:, 0] + self.gain * x[:, -1]
def clean(): return Net(0)
def shortcut(): return Net(2)
def talkative(): return Net(0, lambda: print("a pass" * 9999, flush=True))
def leave(): sys.exit()
def leaving(): return Net(0, leave)
def fail(): raise EOFError("no more")
def failing(): return Net(0, fail)
def change(text): raise KeyError("oops")
def quit_change(text): sys.exit(0)
"""
COLUMNS = ["data.csv", "--input=x", "--input=c", "--concept=c", "--pair=pair", "--site=state"]
SUITE = 'data = "data.csv"\ninput = ["x", "c"]\nconcept = "c"\npair = "pair"\nsite = "state"\nexpect = "unused"\n'


@pytest.fixture
def run(command):
    Path("models.py").write_text(MODELS)
    values = np.random.default_rng(0).normal(size=150)
    lines = ["pair,x,c"]
    for pair, value in enumerate(values):
        lines += [f"{pair},{value:.5f},0", f"{pair},{value:.5f},1"]
    Path("data.csv").write_text("\n".join(lines))
    return command


def audit(run, function, *flags):
    return run("audit", f"models.py:{function}", *COLUMNS, "--out=out", *flags)


def suite(run, **functions):
    entries = [f'[[audit]]\nname = "{name}"\nmodel = "models.py:{function}"\n' for name, function in functions.items()]
    Path("suite.toml").write_text(SUITE + "".join(entries))
    return run("audit", "suite.toml", "--out=out")


def files(pattern="*"):
    return {str(path): path.read_bytes() for path in Path("out").rglob(pattern) if path.is_file()}


@pytest.mark.parametrize(
    "error", [SystemExit(), SystemExit(1), EOFError(), BrokenPipeError(32, "pipe"), GeneratorExit()]
)
def test_whatever_escapes_is_a_crash(run, monkeypatch, error):
    def stop(*arguments, **options):
        raise error

    monkeypatch.setattr(cc.Subject, "load", stop)
    for arguments in (["audit", "models.py:clean", *COLUMNS], ["sites", "models.py:clean"]):
        status, _, said = run(*arguments)
        assert (status, "verdict" in said, "internal error" in said) == (3, True, False)


@pytest.mark.parametrize(
    ("function", "statuses", "place"),
    [("leaving", (2, 3), "line 13, in leave"), ("leave", (2, 3), "line 13, in leave"), ("failing", (2,), "line 15")],
)
def test_an_error_in_the_model_is_reported_as_the_users(run, function, statuses, place):
    status, _, said = audit(run, function)
    assert status in statuses
    assert f"models.py, {place}" in said.splitlines()[-1]
    assert "internal error" not in said


def test_our_own_error_is_not_blamed_on_the_user(run, monkeypatch):
    monkeypatch.setattr("claimcard.workflows.audit.behaviour.total_effect", None)
    status, _, said = audit(run, "clean")
    assert (status, "internal error" in said) == (3, True)


@pytest.mark.parametrize(("function", "line"), [("change", 17), ("quit_change", 18)])
def test_an_error_in_a_change_is_reported_as_the_users(run, function, line):
    status, _, said = run("pairs", "data.csv", "--input=x", f"--function=models.py:{function}")
    assert (status, said.count(f"models.py, line {line}")) == (2, 1)
    with pytest.raises(cc.InputError, match=r"SystemExit.*test_exits\.py, line"):
        cc.make_pairs(["a"], lambda text: sys.exit())


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        pytest.param(["audit", "models.py:talkative", *COLUMNS, "--fail-if=used"], 0, marks=pytest.mark.verify),
        (["--help"], 0),
        (["report", "gone"], 2),
    ],
)
def test_a_closed_pipe_changes_no_status(run, arguments, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "claimcard", *arguments], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == status


@pytest.mark.parametrize(("function", "status", "verdict"), [("shortcut", 1, "used"), ("talkative", 0, "unused")])
def test_a_closed_pipe_keeps_the_gates_status(run, monkeypatch, function, status, verdict):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert audit(run, function, "--fail-if=used")[0] == status
    assert cc.load("out").verdict == verdict


def test_a_failed_audit_leaves_the_earlier_result_as_it_was(run):
    audit(run, "clean")
    run("report", "out")
    before = files()
    assert audit(run, "clean", "--fail-if=guilty")[0] == 2
    assert files() == before
    for _ in range(2):
        assert audit(run, "failing")[0] == 2
    assert files() == before
    assert audit(run, "clean")[0] == 0
    assert files() == before


def test_a_failed_suite_leaves_the_earlier_result_as_it_was(run):
    assert suite(run, a="clean", b="clean")[0] == 0
    before = files("[!.]*.*l") | files("card.*")
    for function in ("leaving", "failing"):
        assert suite(run, a="shortcut", b=function)[0] in (2, 3)
        assert files("[!.]*.*l") | files("card.*") == before

    # A suite that finishes removes the audits that it no longer has, and nothing of the user's.
    Path("out/2-b/notes.txt").write_text("mine")
    cc.load("out/1-a").save("out/2024-by-hand")
    assert suite(run, c="clean")[0] == 0
    kept = [f"{folder}/{name}" for folder in ("1-c", "2024-by-hand") for name in cc.load("out/1-c").files()]
    assert set(files("[!.]*")) == {f"out/{name}" for name in (*kept, "2-b/notes.txt", "index.html")}


def test_a_new_card_replaces_the_earlier_markdown_but_not_the_users_own(run):
    audit(run, "clean")
    run("report", "out")
    earlier = cc.load("out")
    audit(run, "shortcut")
    assert Path("out/report.md").read_text(encoding="utf-8").startswith("## Audit of c: used")
    earlier.save("out")
    assert Path("out/report.md").read_text(encoding="utf-8") == earlier.to_markdown()
    Path("out/report.md").write_text("My notes")
    earlier.save("out")
    assert Path("out/report.md").read_text() == "My notes"


def test_a_calibration_removes_an_earlier_ones_figures(run, monkeypatch):
    monkeypatch.setattr("claimcard.calibration.suite.calibrate", lambda *arguments: {})
    Path("out").mkdir()
    Path("out/calibration.json").write_text('{"format": 2, "runs": 1, "seed": 0, "rows": {"power": []}}')
    Path("out/power.png").write_text("earlier")
    assert run("calibrate", "--out=out")[0] == 0
    assert sorted(files("[!.]*")) == ["out/calibration.json", "out/calibration.md"]


@pytest.mark.parametrize(
    ("out", "message"),
    [("data.csv", "'data.csv' is a file"), ("data.csv/in", "'data.csv' is a file"), ("x" * 300, "you may write to")],
)
def test_an_unwritable_folder_is_named_as_such(run, out, message):
    status, _, said = audit(run, "clean", f"--out={out}")
    assert (status, message in said, "space" in said) == (2, True, False)


def test_one_column_of_numbers_feeds_a_model_that_reads_no_text(run):
    Path("line.py").write_text(
        "import torch\ndef build():\n    torch.manual_seed(1)\n    return torch.nn.Sequential(torch.nn.Linear(1, 4), "
        "torch.nn.Linear(4, 2))"
    )
    lines = ["pair;age;old"]
    for pair in range(20):
        lines += [f"{pair};{pair},5;no", f"{pair};{pair + 30},5;yes"]
    Path("ages.csv").write_text("\n".join(lines))
    columns = ["ages.csv", "--input=age"]
    assert run("audit", "line.py:build", *columns, "--concept=old", "--pair=pair", "--out=out")[0] == 0
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Linear(4, 2))
    young, old = model(torch.tensor([[0.5], [30.5]])).diff().flatten().tolist()
    assert cc.load("out").input_effect.mean == pytest.approx(old - young, rel=1e-4)
    assert run("compare", "line.py:build", "line.py:build", *columns)[0] == 0


def test_from_python_the_model_decides_what_one_column_of_numbers_is(run):
    examples = cc.Examples.from_file("data.csv", input="x", concept="c")
    values = np.loadtxt("data.csv", delimiter=",", skiprows=1)[:, 1:2]
    np.testing.assert_allclose(cc.Subject(torch.nn.Identity()).predict(examples), values, rtol=1e-6)
    language_model = tiny.subject("gpt2")
    assert torch.equal(language_model.predict(examples), language_model.predict(examples.inputs.items))
