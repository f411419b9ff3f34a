"""What is done around Ray, with a stand-in for it."""

import copy
import ntpath
import os
import posixpath
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import claimcard as cc
from claimcard.core import workers


@pytest.mark.parametrize("system", [ntpath, posixpath])
def test_ray_starts_in_a_home_of_its_own_and_its_workers_get_the_real_one(tmp_path, monkeypatch, system):
    real, own, seen = str(tmp_path / "real"), tmp_path / "own", {}
    own.mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, real)

    def init(address, runtime_env, **options):
        seen["ray"] = system.expanduser("~")
        with monkeypatch.context() as worker:
            for name, value in runtime_env["env_vars"].items():
                worker.setenv(name, value)
            seen["worker"] = system.expanduser("~")

    workers._start(SimpleNamespace(init=init), 1, str(own))
    assert seen == {"ray": str(own), "worker": real}
    assert (own / "ray_bootstrap_config.yaml").exists()
    assert os.environ["HOME"] == os.environ["USERPROFILE"] == real


def on_a_worker(function):
    """As with Ray, a copy comes back, which has no traceback and no cause."""
    result = workers._task(Path.cwd(), function, ())
    return copy.deepcopy(result)


def test_a_workers_error_comes_back_with_its_place():
    def blamed():
        cc.make_pairs(["a"], lambda text: 1 / 0)

    assert isinstance(on_a_worker(blamed), cc.InputError)
    assert "test_workers.py, line" in str(on_a_worker(blamed))
    try:
        crash = on_a_worker(lambda: sys.exit(0))
    except SystemExit:
        pytest.fail("The worker would have died.")
    assert not isinstance(crash, cc.InputError)
    assert "test_workers.py, line" in str(crash).splitlines()[-1]
