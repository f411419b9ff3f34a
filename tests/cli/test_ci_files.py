"""JUnit XML and the Markdown summary: what a CI server is told, however a run ends."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

import claimcard as cc

MODELS = """import shutil, sys, torch
class Net(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain
    def forward(self, x):
        return 3 * x[:, 0] + self.gain * x[:, 1]
def clean(): return Net(0)
def shortcut(): return Net(2)
def failing(): raise EOFError("no \\x00\\x1b more ]]>")
def leaving(): sys.exit(0)
def interrupted(): raise KeyboardInterrupt
def watched():
    shutil.copy("ci/junit.xml", "meanwhile.xml")
    shutil.copy("ci/summary.md", "meanwhile.md")
    return Net(0)
"""
COLUMNS = ["data.csv", "--input=x", "--input=c", "--concept=c", "--pair=pair", "--no-sites"]
SUITE = 'data = "data.csv"\ninput = ["x", "c"]\nconcept = "c"\npair = "pair"\nno-sites = true\nexpect = "unused"\n'
FILES = ["--junit=ci/junit.xml", "--markdown=ci/summary.md"]


@pytest.fixture
def run(command, monkeypatch):
    Path("models.py").write_text(MODELS)
    lines = ["pair,x,c"]
    for pair, value in enumerate(np.random.default_rng(0).normal(size=150)):
        lines += [f"{pair},{value:.5f},0", f"{pair},{value:.5f},1"]
    Path("data.csv").write_text("\n".join(lines))
    return command


def audit(run, function, *flags):
    return run("audit", f"models.py:{function}", *COLUMNS, *FILES, *flags)[0]


def suite(run, functions):
    entries = [f'[[audit]]\nname = "{name}"\nmodel = "models.py:{function}"\n' for name, function in functions.items()]
    Path("suite.toml").write_text(SUITE + "".join(entries))
    return run("audit", "suite.toml", *FILES)[0]


def results(path="ci/junit.xml"):
    """Each case's result, once the totals are seen to agree with the cases."""
    root = ElementTree.parse(path).getroot()
    found = {case.get("name"): case[0].tag.replace("system-out", "passed") for case in root.iter("testcase")}
    tags = list(found.values())
    for element in (root, root[0]):
        totals = [int(element.get(name)) for name in ("tests", "failures", "errors")]
        assert totals == [len(tags), tags.count("failure"), tags.count("error")]
    return found


def summary():
    return Path("ci/summary.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("function", "flags", "status", "result", "title"),
    [
        ("clean", ["--fail-if=used"], 0, "passed", "1 of 1 audit passed"),
        ("shortcut", ["--fail-if=used"], 1, "failure", "1 of 1 audit failed"),
        ("shortcut", [], 0, "skipped", "no gate set"),
    ],
)
def test_one_audit(run, function, flags, status, result, title):
    assert audit(run, function, *flags) == status
    assert results() == {f"c in models.py:{function}": result}
    assert title in summary().splitlines()[0]


def test_a_suite_has_a_case_for_each_audit_and_text_stays_text(run):
    assert suite(run, {"fine": "clean", r"<b>|@me \u0001\uFFFE ]]>": "shortcut"}) == 1
    assert results() == {"fine": "passed", r"<b>|@me \x01\ufffe ]]>": "failure"}
    rendered = MarkdownIt("commonmark").enable("table").render(summary())
    assert (rendered.count("<td>"), "<b>" in rendered) == (10, False)
    assert summary().index("FAILED") < summary().index("passed")
    assert "The model uses 'c'." in summary()


@pytest.mark.parametrize(("function", "statuses"), [("failing", [2]), ("leaving", [2, 3]), ("interrupted", [130])])
def test_a_suite_that_stops_leaves_errors_and_no_pass(run, function, statuses):
    assert suite(run, {"a": "clean"}) == 0
    assert suite(run, {"a": "clean", "b": function}) in statuses
    assert results() == {"a": "error", "b": "error"}
    assert ("no result" in summary(), "passed" in summary()) == (True, False)
    assert ("the audit 'b'" in Path("ci/junit.xml").read_text()) == (function != "interrupted")


def test_refused_input_and_a_crash_are_errors(run, monkeypatch):
    for flags, status in ((["--fail-if=used"], 0), (["--label=gone"], 2), (["--fail-if=used"], 0)):
        assert audit(run, "clean", *flags) == status
        assert list(results().values()) == ["error" if status else "passed"]
    monkeypatch.setattr(cc.Subject, "load", None)
    assert (audit(run, "clean"), list(results().values())) == (3, ["error"])


def test_a_run_that_is_killed_would_leave_no_pass(run):
    assert suite(run, {"a": "clean"}) == suite(run, {"a": "watched"}) == 0
    assert results("meanwhile.xml") == {"a": "error"}
    assert "passed" not in Path("meanwhile.md").read_text(encoding="utf-8")


def test_another_file_is_never_replaced_and_a_step_summary_is(run):
    data = Path("data.csv").read_bytes()
    for flags in (["--junit", "data.csv"], ["--markdown", "."], ["--junit=same", "--markdown=same"]):
        assert run("audit", "models.py:clean", *COLUMNS, *flags)[0] == 2
    assert Path("data.csv").read_bytes() == data
    Path("step_summary_1").touch()
    assert run("audit", "models.py:clean", *COLUMNS, "--fail-if=used", "--markdown=step_summary_1")[0] == 0
    assert "1 of 1 audit passed" in Path("step_summary_1").read_text(encoding="utf-8")


def test_the_files_are_written_without_waiting_for_torch():
    code = "import sys, claimcard.report.markdown, claimcard.workflows.gate.outcomes; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
