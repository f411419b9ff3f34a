"""Interrupted audits, full disks, the memory budget and the forecast."""

import errno
import multiprocessing
import signal
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from interrupting import counted, killed_at
from safetensors.torch import load_file

import claimcard as cc
from claimcard.core import progress
from claimcard.model import cache
from claimcard.network.engine import capture

AUDIT = ["audit", "model", "data.csv", "--input=text", "--concept=taste", "--pair=pair", "--device=cpu"]
AUDIT += ["--answer= good", "--answer= bad", "--decision=sensitivity"]


@pytest.fixture
def batches(command, monkeypatch):
    """Lays out a model and its data. Gives a list that grows with each batch of edits that is really run."""
    tiny.model("gpt2").save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    Path("data.csv").write_text("\n".join(map(",".join, [("pair", "text", "taste"), *tiny.taste_rows(40)])))
    monkeypatch.setattr(cache, "MIN_WRITE_INTERVAL", 0.05)
    return counted(monkeypatch.setattr)


@pytest.mark.parametrize(
    ("kills", "decision"), [(1, "sensitivity"), pytest.param(10, "release", marks=pytest.mark.verify)]
)
def test_a_killed_audit_resumes_to_the_same_card(command, batches, kills, decision):
    audit = [*AUDIT, f"--decision={decision}"]  # A release audit has enough batches for ten kills.
    command(*audit, "--out=whole")
    total = len(batches)
    for batch in np.random.default_rng(0).choice(range(5, total), kills, replace=False):
        arguments = (batch, audit, torch.get_num_threads())
        (child := multiprocessing.get_context("spawn").Process(target=killed_at, args=arguments)).start()
        child.join()
        batches.clear()
        status, _, said = command(*audit, f"--out=killed-{batch}")
        assert (child.exitcode, status, "Resuming" in said, len(batches) < total) == (-signal.SIGKILL, 0, True, True)
        assert Path(f"killed-{batch}/card.json").read_bytes() == Path("whole/card.json").read_bytes()
        assert {path.name for path in Path(f"killed-{batch}").iterdir()} == {
            path.name for path in Path("whole").iterdir()
        }


def test_ctrl_c_keeps_the_earlier_card_and_all_finished_work(command, batches, monkeypatch):
    command(*AUDIT)
    total, before = len(batches), Path("claimcard-audit/card.json").read_bytes()
    with monkeypatch.context() as patch:
        counted(patch.setattr, total // 2, lambda: signal.default_int_handler(signal.SIGINT, None))
        status, _, said = command(*AUDIT)
    assert (status, "again to resume" in said) == (130, True)
    assert Path("claimcard-audit/card.json").read_bytes() == before
    batches.clear()
    assert (command(*AUDIT)[0], len(batches) <= total - total // 2 + 1) == (0, True)
    assert Path("claimcard-audit/card.json").read_bytes() == before


def test_a_full_disk_loses_no_earlier_result(command, batches, monkeypatch):
    command(*AUDIT)
    before = {path: path.read_bytes() for path in Path("claimcard-audit").iterdir()}

    def full(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    status, _, said = command(*AUDIT, "--seed=1")
    assert (status, "No space left" in said.splitlines()[-1]) == (2, True)
    assert {path: path.read_bytes() for path in Path("claimcard-audit").rglob("*") if path.is_file()} == before


def test_kept_work_serves_only_the_same_model_data_and_settings(tmp_path):
    def card(gain=1, count=40, cache=tmp_path, **options):
        model = tiny.formula(lambda state: state[:, :1] + gain * state[:, 1:2])
        return cc.audit(cc.Subject(model, cache=cache), tiny.paired(count), **options)

    first = card()
    for change in ({"gain": 0}, {"count": 41}, {"seed": 1}, {"candidate": "leace"}, {"decision": "release"}):
        assert card(**change) == card(**change, cache=None) != first
    files = list(tmp_path.rglob("*.safetensors"))
    assert all(load_file(path) for path in files)
    for path in files:
        path.write_bytes(path.read_bytes()[:-9])
    assert card() == first


def test_states_past_the_budget_go_to_disk_and_change_nothing(monkeypatch):
    written, append = [], capture.DiskStateStore.append
    monkeypatch.setattr(capture.DiskStateStore, "append", lambda *arguments: written.append(append(*arguments)))
    sites = ["transformer.h.0", "transformer.h.1@last"]
    roomy = cc.audit(tiny.subject("gpt2"), tiny.taste_examples(40), sites)
    assert not written
    tight = cc.audit(tiny.subject("gpt2", memory=5e-5), tiny.taste_examples(40), sites)
    assert written
    for ours, theirs in zip(tight.sites, roomy.sites, strict=True):
        assert (ours.verdict, ours.probe) == (theirs.verdict, theirs.probe)
        assert (ours.effect.mean, ours.share) == pytest.approx((theirs.effect.mean, theirs.share), abs=1e-4)


def test_long_work_is_forecast_from_its_pace(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with progress.stage("Reading"), progress.forecast("This audit", 20):
        clock[0] = 6  # The first batch also reads the weights in.
        progress.advance(0.1)
        clock[0] = 9
        progress.advance(0.2)
        progress.advance(0.3)
    assert capsys.readouterr().err == "This audit should take roughly 10 minutes.\n"
