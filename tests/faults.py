"""A small project for each command that saves a result, and ways to stop a run at each file operation."""

import errno
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

MODELS = """import torch
def linear(gain):
    model = torch.nn.Linear(3, 1, bias=False)
    model.weight.data = torch.tensor([[3.0, gain, 0.0]])
    return model
def old(): return linear(0.0)
def new(): return linear(2.0)
def other(): return linear(4.0)
def failing(): raise RuntimeError("no model")
"""
COLUMNS = ["--input=a", "--input=b", "--input=c", "--concept=b", "--pair=pair"]
SUITE = (
    'data = "pairs.csv"\ninput = ["a", "b", "c"]\nconcept = "b"\npair = "pair"\nno-sites = true\nexpect = "unused"\n'
)
CI_FILES = ["--junit=ci/junit.xml", "--markdown=ci/summary.md"]
AUDIT = ["pairs.csv", *COLUMNS, "--no-sites"]
SCREEN = ["pairs.csv", *COLUMNS[:3], "--budget=6"]
REPAIR = ["pairs.csv", *COLUMNS, "--method=erase"]
# For each command: an earlier run, and a later one whose files differ in content and in their names.
RUNS = {
    "audit": (["audit", "models.py:old", *AUDIT, "--csv"], ["audit", "models.py:new", *AUDIT, "--no-examples"]),
    "gate": tuple(["audit", f"models.py:{name}", *AUDIT, "--fail-if=used", *CI_FILES] for name in ("old", "new")),
    "suite": (["audit", "old.toml", *CI_FILES], ["audit", "new.toml", *CI_FILES]),
    "screen": (["screen", "models.py:old", *SCREEN], ["screen", "models.py:other", *SCREEN]),
    "repair": (["repair", "models.py:new", *REPAIR], ["repair", "models.py:other", *REPAIR, "--decision-margin=0.001"]),
}


def write_project(pairs=300):
    Path("models.py").write_text(MODELS)
    lines = ["pair,a,b,c"]
    for pair, (a, c) in enumerate(np.random.default_rng(0).normal(size=(pairs, 2))):
        lines += [f"{pair},{a:.5f},{b},{c:.5f}" for b in (-1, 1)]
    Path("pairs.csv").write_text("\n".join(lines))
    for file, audits in {"old": {"a": "old", "b": "old"}, "new": {"a": "new", "c": "old"}}.items():
        entries = [f'[[audit]]\nname = "{name}"\nmodel = "models.py:{model}"\n' for name, model in audits.items()]
        Path(f"{file}.toml").write_text(SUITE + "".join(entries))


def visible(folder="out"):
    """What someone who opens the folder can read, by name."""
    found = {}
    for path in Path(folder).rglob("*"):
        name = path.relative_to(folder)
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
            found[name.as_posix()] = path.read_bytes()
    return found


_listeners = []
_CHANGES = {"open", "os.rename", "os.link", "os.symlink", "os.mkdir", "os.chmod", "os.remove", "os.rmdir"}


def _hear(event, arguments):
    if not (_listeners and event in _CHANGES) or isinstance(arguments[0], int):
        return
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    if "__pycache__" in str(arguments[0]) or arguments[0] == os.devnull:
        return
    listener = _listeners.pop()  # Its own file operations are not reported.
    try:
        listener(event)
    finally:
        _listeners.append(listener)


sys.addaudithook(_hear)


@contextmanager
def before_each_change(listener):
    """Call `listener` before each operation that changes a file or a folder, whichever code makes it."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


class FullDisk:
    """Fails the operation with this number and, if the disk `stays` full, every later one that is no removal."""

    def __init__(self, first, stays=True):
        self.first, self.stays, self.count = first, stays, 0

    def __call__(self, event):
        self.count += 1
        needs_space = event not in ("os.remove", "os.rmdir")
        if self.count == self.first or (self.stays and needs_space and self.count > self.first):
            raise OSError(errno.ENOSPC, "No space left on device")
