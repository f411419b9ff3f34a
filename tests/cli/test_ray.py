"""Work on a real local Ray cluster equals the same work in one process."""

import json
import os
import re
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import pytest
import tiny

pytest.importorskip("ray")

HERE = Path(__file__).parent
SUITE = """
model = "models.py:build"
data = "data.csv"
input = "text"
concept = "taste"
pair = "pair"
answer = [" good", " bad"]
device = "cpu"
expect = "used"
""" + "".join(f'[[audit]]\nname = "seed {seed}"\nseed = {seed}\n' for seed in range(4))
MODELS = """
import itertools, os, pathlib, signal
import psutil, tiny
from claimcard.network.engine.fast.engine import Engine

def note(name, lines):
    with open(name, "a") as log:
        log.writelines(f"{line}\\n" for line in lines)

def build():
    note("loads.txt", [os.getpid()])
    family = [each.pid for each in psutil.Process(int(os.environ["TEST_PID"])).children(recursive=True)]
    sockets = [each for each in psutil.net_connections() if each.status == "LISTEN" and each.pid in family]
    note("listening.txt", {each.laddr.ip for each in sockets})
    run, calls = Engine.run, itertools.count()

    def mortal(*arguments):
        if next(calls) == 8:
            try:
                pathlib.Path("kill-one").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            except FileNotFoundError:
                pass
        return run(*arguments)

    Engine.run = mortal
    return tiny.model("gpt2"), tiny.tokenizer()
"""
ONE_AUDIT = """
import itertools, os, pathlib, signal, sys
import tiny
import claimcard as cc

def judge(reply):
    return len(reply)

def build():
    model, passes = tiny.model("gpt2"), itertools.count()
    forward = model.transformer.ln_f.forward

    def mortal(states):
        if "default_worker" in sys.argv[0]:
            with open("workers.txt", "a") as log:
                print(os.getpid(), file=log)
            try:
                if next(passes) == 12:
                    pathlib.Path("kill-one").unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
            except FileNotFoundError:
                pass
        return forward(states)

    model.transformer.ln_f.forward = mortal
    return cc.Subject(model, tiny.tokenizer(), batch_size=8)
"""


@pytest.fixture
def confined(tmp_path, monkeypatch):
    """Runs the command on one thread, like a worker, in processes that cannot reach past this machine."""
    monkeypatch.chdir(tmp_path)
    Path("models.py").write_text(MODELS)
    Path("suite.toml").write_text(SUITE)
    Path("data.csv").write_text("\n".join(map(",".join, [("pair", "text", "taste"), *tiny.taste_rows(60)])))
    paths = os.pathsep.join(map(str, [HERE / "loopback", HERE.parent, *filter(None, [os.getenv("PYTHONPATH")])]))
    settings = {"PYTHONPATH": paths, "REFUSED_LOG": str(tmp_path / "refused.txt"), "TEST_PID": str(os.getpid())}

    def run(*arguments, statuses=(0,)):
        environment = os.environ | settings | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            [sys.executable, "-m", "claimcard", *arguments],
            env=environment,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert done.returncode in statuses, done.stderr
        assert not Path("refused.txt").exists(), Path("refused.txt").read_text()
        return done.stderr

    return run


def cards(folder):
    return {path.parent.name: path.read_bytes() for path in Path(folder).glob("*/card.json")}


@pytest.mark.verify
def test_a_suite_on_two_workers_equals_the_local_one_although_a_worker_is_killed(confined):
    confined("audit", "suite.toml", "--out=here")
    Path("loads.txt").unlink()
    Path("kill-one").touch()
    confined("audit", "suite.toml", "--out=there", "--ray=local:2")
    loads = Path("loads.txt").read_text().split()
    assert (Path("kill-one").exists(), len(cards("here"))) == (False, 4)
    assert cards("there") == cards("here")
    assert 2 <= len(loads) == len(set(loads)) <= 3
    addresses = [ip_address(text.removeprefix("::ffff:")) for text in Path("listening.txt").read_text().split()]
    assert {address.is_loopback for address in addresses} == {True}, addresses


@pytest.mark.verify
def test_a_scan_and_a_calibration_on_two_workers_equal_the_local_ones(confined):
    scan = ["scan", "models.py:build", "data.csv", "--input=text", "--concept=taste", "--pair=pair", "--device=cpu"]
    scan += ["--answer= good", "--answer= bad", "--over=heads"]
    for arguments, name in ((scan, "scan.json"), (["calibrate", "--runs=1", "--part=paired"], "calibration.json")):
        confined(*arguments, "--out=here")
        confined(*arguments, "--out=there", "--ray=local:2")
        assert json.loads(Path("there", name).read_text()) == json.loads(Path("here", name).read_text())


@pytest.mark.verify
def test_a_model_that_exits_on_a_worker_is_reported_as_the_users(confined):
    Path("models.py").write_text("import sys\ndef build():\n    sys.exit(0)")
    said = confined("audit", "suite.toml", "--ray=local:1", statuses=(2, 3))
    assert ("models.py, line 3, in build" in said, "more memory" in said) == (True, False)


@pytest.mark.verify
def test_no_examples_holds_on_a_worker(confined):
    Path("models.py").write_text(
        "import sys\ndef model(batch):\n    print(batch, file=sys.stderr)\n    raise KeyError(batch)\n"
        "build = lambda: model"
    )
    Path("suite.toml").write_text("no-examples = true" + re.sub(r"(answer|device) = .*", "", SUITE))
    said = confined("audit", "suite.toml", "--ray=local:1", "--junit=junit.xml", statuses=(2,))
    assert ("KeyError" in said, "models.py, line 4, in model" in said) == (True, True)
    assert "at the cafe" not in said + Path("junit.xml").read_text()


def test_a_bad_number_of_workers_is_refused(command):
    status, _, said = command("calibrate", "--ray=local:two")
    assert (status, "local:N" in said) == (2, True)


@pytest.mark.verify
@pytest.mark.parametrize("outcome", [["--answer= good", "--answer= bad"], ["--generate=3", "--judge=models.py:judge"]])
def test_one_audit_on_two_workers_equals_the_local_card_although_a_worker_is_killed(confined, outcome):
    Path("models.py").write_text(ONE_AUDIT)
    audit = ["audit", "models.py:build", "data.csv", "--input=text", "--concept=taste", "--pair=pair", "--device=cpu"]
    confined(*audit, *outcome, "--out=here")
    Path("kill-one").touch()
    confined(*audit, *outcome, "--out=there", "--ray=local:2")
    assert not Path("kill-one").exists()
    assert len(set(Path("workers.txt").read_text().split())) >= 2
    assert Path("there/card.json").read_bytes() == Path("here/card.json").read_bytes()
