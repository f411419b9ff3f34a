"""Measure how time and peak memory grow with the numbers of edits and examples. Each size runs in its own process."""

import multiprocessing
import resource

from workloads import WORKLOADS, timed


def measure(edits, rows):
    work = WORKLOADS["gpt2-last"]
    subject, inputs, made = work.subject(), work.inputs(rows), work.edits(work.directions(edits))
    return timed(lambda: subject.run(inputs, made))[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        sizes = [(64, 56), (640, 56), (64, 560)]
        results = [pool.apply(measure, size) for size in sizes]
    for (edits, rows), (seconds, peak) in zip(sizes, results, strict=True):
        print(
            f"{edits:4} edits of {rows:3} prompts: {seconds:5.1f} s ({seconds / results[0][0]:.1f} times), "
            f"peak {peak:,.0f} MB"
        )
