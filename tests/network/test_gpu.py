"""Every capability gives on a GPU what it gives on the CPU. Run these with `make test-gpu`."""

import os
import subprocess
import sys
from pathlib import Path

import capabilities
import pytest
import tiny
import torch

import claimcard as cc

# `make test-gpu` sets the variable, so that a missing GPU fails these tests instead of skipping them.
DEVICE = os.environ.get("CLAIMCARD_GPU") or ("cuda" if torch.cuda.is_available() else None)
needs_gpu = pytest.mark.skipif(DEVICE is None, reason="no GPU")


@needs_gpu
@pytest.mark.parametrize("name", capabilities.CAPABILITIES)
def test_a_capability_equals_the_cpus(name):
    capabilities.compare(name, lambda module: module.to(DEVICE))


@needs_gpu
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_an_audit_in_bfloat16_keeps_its_fast_paths_and_its_verdict(kind):
    there, here = tiny.subject(kind), tiny.subject(kind)
    there.module.to(DEVICE, torch.bfloat16)
    found, expected = (cc.audit(subject, tiny.taste_examples()) for subject in (there, here))
    assert (found.verdict, found.boundary.engine) == (expected.verdict, expected.boundary.engine)
    assert found.input_effect.mean == pytest.approx(expected.input_effect.mean, abs=0.05)


@pytest.mark.verify
def test_every_capability_runs_on_a_simulated_device_without_waiting_for_each_edit():
    """In a process of its own, since a device cannot be unregistered."""
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "simulated.py"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]
