"""The manual's code runs, its commands parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import typer

import claimcard as cc
from claimcard.cli.main import app

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def blocks(name, kinds):
    return re.findall(rf"```(?:{kinds})\n(.*?)```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL)


def readers_own():
    """What the manual takes its reader to have."""
    site = torch.arange(400) % 2
    inputs = torch.column_stack([torch.randn(200, 3).repeat_interleave(2, 0), site])
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
    return {"model": model, "inputs": inputs, "site": site, "pair_id": torch.arange(400) // 2}


@pytest.mark.parametrize(
    ("name", "kinds"),
    [(name, "python") for name in sorted(PAGES) if blocks(name, "python")]
    + [pytest.param(name, "python|py", marks=pytest.mark.verify) for name in sorted(PAGES) if blocks(name, "py")],
)
def test_the_code_runs(name, kinds, tmp_path, monkeypatch):
    """A block marked `py` needs a download."""
    monkeypatch.chdir(tmp_path)
    names = readers_own()
    for code in blocks(name, kinds):
        exec(code, names)
    assert names["cc"] is cc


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


def test_the_reference_has_every_public_name():
    assert sorted(re.findall(r"::: claimcard\.(\w+)", PAGES["api.md"].read_text(encoding="utf-8"))) == cc.__all__
