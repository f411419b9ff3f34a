"""A kill or a full disk at each write of a command leaves the old result or the new one, and the user's files."""

import multiprocessing
import os
import resource
import shutil
import signal
from itertools import count
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from faults import RUNS, FullDisk, before_each_change, visible, write_project

from claimcard.cli.main import main
from claimcard.evidence.card.card import ClaimCard
from claimcard.report.result import Result

WORK = {
    "claimcard.workflows.gate.jobs.Job.run": lambda job, *_, **__: (job.model, job.name),
    "claimcard.workflows.screen.procedure.run_screen": lambda subject, *_: subject.name,
    "claimcard.workflows.repair.procedure.run_repair": lambda *arguments: arguments[-1].source,
}


@pytest.fixture(params=RUNS)
def rerun(request, command, monkeypatch):
    """The later run's arguments and status, both results, and a function that puts the earlier one back."""
    write_project()
    earlier, later = ([*arguments, "--out=out"] for arguments in RUNS[request.param])
    assert command(*earlier)[0] in (0, 1)
    for folder in [Path("out"), *(path for path in Path("out").iterdir() if path.is_dir() and path.name != "model")]:
        (folder / "notes.txt").write_text("mine")
    Path("ci").mkdir(exist_ok=True)
    for name in ("out", "ci"):
        shutil.copytree(name, f"earlier/{name}")

    def reset():
        for name in ("out", "ci"):
            shutil.rmtree(name, ignore_errors=True)
            shutil.copytree(f"earlier/{name}", name)

    old = visible()
    status = command(*later)[0]
    new = visible()
    assert status in (0, 1) and new != old
    reset()
    return later, status, old, new, reset


def reports_a_pass():
    files = visible("ci")
    return b"<system-out>" in files.get("junit.xml", b"") or b"passed\n" in files.get("summary.md", b"").split(b"|")[0]


def test_a_kill_before_each_file_operation(command, rerun):
    """A kill runs no more code, so it leaves what can be seen just before the operation."""
    later, _, old, new, _ = rerun
    seen = []
    with before_each_change(lambda _: seen.append(visible())):
        command(*later)
    switch = seen.index(new)
    assert seen == [old] * switch + [new] * (len(seen) - switch) and switch > 20


def remember(monkeypatch):
    """Do each audit, screen, repair and page only once, so that a run costs little more than its writes."""

    def remembering(function, key):
        results = {}

        def call(*arguments, **options):
            if (name := key(*arguments, **options)) not in results:
                results[name] = function(*arguments, **options)
            return results[name]

        return call

    monkeypatch.setattr("gc.collect", lambda: None)
    for name, key in WORK.items():
        monkeypatch.setattr(name, remembering(resolve_name(name), key))
    for kind in (ClaimCard, Result):
        monkeypatch.setattr(kind, "files", remembering(kind.files, lambda result, **_: result.model_dump_json()))


@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.verify)])
def test_a_full_disk_from_each_file_operation_on(command, rerun, monkeypatch, step):
    later, finished, old, new, reset = rerun
    remember(monkeypatch)
    command(*later)
    for first in count(1, step):
        reset()
        with before_each_change(disk := FullDisk(first)):
            status, _, said = command(*later)
        assert visible() in ([new] if status == finished else [old, new] if "--junit=ci/junit.xml" in later else [old])
        assert status == finished or (status, "No space left" in said, reports_a_pass()) == (2, True, False)
        if disk.count < first:
            break
    assert first > 30


def forked(arguments, prepare):
    def run():
        torch.set_num_threads(1)
        with prepare():
            main(arguments)

    (child := multiprocessing.get_context("fork").Process(target=run)).start()
    child.join()
    return child.exitcode


@pytest.mark.verify
def test_a_real_kill_before_each_file_operation(command, rerun, monkeypatch):
    later, finished, old, new, reset = rerun
    remember(monkeypatch)
    command(*later)
    for point in count(1):
        reset()
        operations = count(1)

        def kill(_, point=point, operations=operations):
            if next(operations) == point:
                os.kill(os.getpid(), signal.SIGKILL)

        status = forked(later, lambda: before_each_change(kill))
        assert visible() in (old, new)
        if status != -signal.SIGKILL:
            break
        assert (command(*later)[0], visible()) == (finished, new)
        assert not [path for path in Path("out").rglob(".*") if path.name != ".claimcard-manifest.json"]
    assert (status, point > 30) == (finished, True)


@pytest.mark.verify
def test_a_real_limit_on_the_size_of_files(rerun):
    later, finished, old, new, reset = rerun
    for size in sorted({0, *(len(content) - 1 for name, content in new.items() if old.get(name) != content)}):
        reset()

        def limited(size=size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
            return before_each_change(lambda _: None)

        assert forked(later, limited) not in (0, finished)
        assert (visible(), reports_a_pass()) == (old, False)
