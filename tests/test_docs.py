"""The manual's code runs, its commands parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import typer

import claimcard as cc
from claimcard.cli.main import app
from claimcard.mechanism.candidates.sources import SOURCES, Source
from claimcard.mechanism.checks.catalogue import CHECKS, Check

ROOT = Path(__file__).parent.parent
PAGES = {page.relative_to(ROOT).as_posix(): page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]}
ARCHITECTURE = "docs/explanation/architecture.md"


def blocks(name, kinds):
    return re.findall(rf"```(?:{kinds})\n(.*?)```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL)


def readers_own():
    """What the manual takes its reader to have."""
    scanner = torch.arange(400) % 2
    inputs = torch.column_stack([torch.randn(200, 3).repeat_interleave(2, 0), scanner])
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
    patient = torch.arange(400) // 2
    return {"model": model, "inputs": inputs, "scanner": scanner, "patient": patient, "pair_id": patient}


@pytest.mark.parametrize(
    ("name", "kinds"),
    [(name, "python") for name in sorted(PAGES) if blocks(name, "python") and name != ARCHITECTURE]
    + [pytest.param(name, "python|py", marks=pytest.mark.verify) for name in sorted(PAGES) if blocks(name, "py")],
)
def test_the_code_runs(name, kinds, tmp_path, monkeypatch):
    """A block marked `py` needs a download."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    names = readers_own()
    for code in blocks(name, kinds):
        exec(code, names)
    assert names["cc"] is cc


def test_the_result_check_and_source_that_the_architecture_adds_work(monkeypatch):
    """In a linear model the opposite edit mirrors the effect, and every pair's step lies along one direction."""
    added = {}
    for code in blocks(ARCHITECTURE, "python"):
        exec(code, added)
    assert "| layer | 25% |" in added["Sparsity"](zeros={"layer": 0.25}).to_markdown()
    monkeypatch.setitem(CHECKS, "reversal", Check(added["check"], None))
    monkeypatch.setitem(SOURCES, "main_step", Source(added["main_step"]))
    monkeypatch.setattr("claimcard.evidence.options.CANDIDATE_SOURCES", tuple(SOURCES))

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
    examples = cc.make_pairs(torch.randn(60, 4), lambda row: row + torch.tensor([0, 0, 0, 2.0]))
    card = cc.audit(model, examples, ["0"], candidate="main_step")
    assert card.profile.method == "main_step"
    assert card.profile["reversal"]["mirrored"] == pytest.approx(1, abs=1e-3)
    assert card.comparison.entries[0].share == pytest.approx(1, abs=1e-3)


def test_the_commands_parse():
    lines = [line for name in PAGES for block in blocks(name, "sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("claimcard ")]
    for name, *arguments in commands:
        assert typer.main.get_command(app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize("name", sorted(PAGES))
def test_links_lead_somewhere(name):
    text = re.sub(r"```.*?```", "", PAGES[name].read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([^)#]+)", PAGES["docs/index.md"].read_text(encoding="utf-8"))
    pages = {name.removeprefix("docs/") for name in PAGES if name.startswith("docs/")}
    assert pages - set(listed) == {"index.md"}


def test_the_reference_has_every_public_name():
    reference = PAGES["docs/reference/api.md"].read_text(encoding="utf-8")
    assert sorted(re.findall(r"::: claimcard\.(\w+)", reference)) == cc.__all__
