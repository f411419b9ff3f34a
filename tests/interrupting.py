"""Stopping a command at a chosen batch of edits. A new process can import this, and not a test file."""

import os
import signal

import torch

from claimcard.cli.main import main
from claimcard.model import cache
from claimcard.network.engine.fast.engine import Engine


def counted(patch, stop_at=None, stop=None):
    calls, run = [], Engine.run

    def counting(*arguments):
        calls.append(1)
        if len(calls) == stop_at:
            stop()
        return run(*arguments)

    patch(Engine, "run", counting)
    return calls


def killed_at(batch, arguments, threads):
    torch.set_num_threads(threads)
    cache.MIN_WRITE_INTERVAL = cache.MAX_WRITE_INTERVAL = 0.002
    counted(setattr, batch, lambda: os.kill(os.getpid(), signal.SIGKILL))
    main([*arguments, f"--out=killed-{batch}"])
