"""Measure how an audit's time and memory grow with the rows of a table. Each size runs in its own process."""

import multiprocessing
import resource

import torch
from torch import nn
from workloads import timed

import claimcard as cc

WIDTH, LAYERS, BUDGET_GB = 768, 6, 1


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(pairs):
    """Return the seconds, and the memory beyond that of a 20-pair audit, which includes the model and libraries."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH if index else 16, WIDTH), nn.ReLU()) for index in range(LAYERS))
    subject = cc.Subject(nn.Sequential(*blocks, nn.Linear(WIDTH, 2)), memory=BUDGET_GB)

    def audit(count):
        concept, pair = torch.arange(2 * count) % 2, torch.arange(2 * count) // 2
        inputs = torch.column_stack([torch.randn(count, 15)[pair], 2 * concept])
        return cc.audit(subject, cc.Examples(inputs, concept, pair=pair))

    audit(20)
    before = peak_mb()
    return timed(lambda: audit(pairs))[0], peak_mb() - before


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for pairs in (2_000, 20_000, 500_000):
            seconds, memory = pool.apply(measure, (pairs,))
            print(
                f"{2 * pairs:9,} rows: {seconds:5.1f} s, {memory:,.0f} MB of a budget of {BUDGET_GB * 1024:,}",
                flush=True,
            )
