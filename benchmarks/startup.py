"""Time a gated audit of 3,000 table rows, relative to a bare script that fits the same model.

The bare script imports matplotlib, reads the table and fits the model. The audit is the whole command, which does the
same and then tests the model and saves its report. The two run alternately in new processes, and their medians are
compared. CPU time is reported as well as wall time, because it varies less on a busy machine.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

ROWS = 3_000
MODEL = """
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier


def build():
    people = pd.read_csv("people.csv")
    return HistGradientBoostingClassifier(random_state=0).fit(people.drop(columns="paid"), people.paid)
"""
BARE = ["-c", "import matplotlib.pyplot, model; model.build()"]
PAIRS = ["-m", "claimcard", "pairs", "people.csv", "--column=sex", "--out=pairs.csv"]
ROLES = ["--concept=sex", "--pair=pair", "--label=paid"]
AUDIT = ["-m", "claimcard", "audit", "model.py:build", "pairs.csv", *ROLES, "--fail-if=used"]
GATE_FAILED = 1


def people() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.integers(18, 80, ROWS), "years": rng.integers(8, 20, ROWS)})
    frame["sex"] = rng.integers(0, 2, ROWS)
    frame["hours"] = (rng.normal(35, 5, ROWS) + 3 * frame.sex).round(1)
    return frame.assign(paid=(frame.hours + frame.years + 4 * frame.sex + rng.normal(0, 3, ROWS) > 52).astype(int))


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def seconds_of(arguments: list[str], folder: Path, status: int = 0) -> tuple[float, float]:
    """Return the wall and CPU time of one Python process. It gets one thread, since idle threads use CPU time."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    wall, cpu = time.perf_counter(), children_cpu_seconds()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode != status:
        raise SystemExit(f"{' '.join(arguments)} exited with {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - wall, children_cpu_seconds() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        people().to_csv(folder / "people.csv", index=False)
        (folder / "model.py").write_text(MODEL)
        seconds_of(PAIRS, folder)
        rounds = [(seconds_of(BARE, folder), seconds_of(AUDIT, folder, GATE_FAILED)) for _ in range(repeats + 1)]

    bare, audit = np.median(rounds[1:], axis=0)  # The first round warms the bytecode and font caches.
    for clock, bare_seconds, audit_seconds in zip(("wall", "CPU"), bare, audit, strict=True):
        ratio = audit_seconds / bare_seconds
        print(f"{clock:>4}: bare script {bare_seconds:.2f} s, gated audit {audit_seconds:.2f} s, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
