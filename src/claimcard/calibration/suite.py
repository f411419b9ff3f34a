"""The parts of a calibration, and their parallel execution."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

from joblib import Parallel, delayed

from claimcard.calibration import ladder, runs
from claimcard.calibration.deployed import DEPLOYMENTS, UNNAMED
from claimcard.calibration.planted import KINDS
from claimcard.calibration.runs import Row
from claimcard.calibration.trained import TRAINED_MODELS
from claimcard.core import progress
from claimcard.core.constants import CALIBRATION_PARTS
from claimcard.core.errors import InputError, suggestion
from claimcard.core.workers import workers

FORMAT = 3
MULTIPLES = (0, 0.5, 0.75, 1, 1.25, 1.5, 2, 3)
SIZES = (50, 100, 200, 500, 1000, 2000)
SIGNALS = (0, 0.1, 0.25, 0.5, 1, 2)
STRENGTHS = (0, 0.03, 0.1, 0.3, 0.6, 1.2)


def _parts(count: int) -> dict[str, tuple[Callable[..., Row], Iterable[tuple[Any, ...]]]]:
    """Return each part's run function and argument tuples, for `count` runs of each planted kind."""
    half = range(-(-count // 2))
    quarter = range(-(-count // 4))
    every_kind = (*KINDS, *DEPLOYMENTS, *TRAINED_MODELS)
    settings = [(signal, 0) for signal in SIGNALS] + [(1, strength) for strength in STRENGTHS[1:]]
    return {
        "paired": (
            runs.confusion,
            [(name, i, 2000 if i >= len(half) else 500, True) for name in every_kind for i in range(count)],
        ),
        "unpaired": (runs.confusion, product(KINDS, half, [2000], [False])),
        "assumptions": (runs.violated_assumption, product(runs.VIOLATIONS, (False, True), range(count))),
        "margin": (runs.at_decision_margin, product(DEPLOYMENTS, (1, 1.5), range(count))),
        "harm": (runs.known_harm, product(runs.HARMS, runs.VERSIONS, range(count))),
        "limits": (runs.out_of_scope_harm, product(runs.LIMITS, (500, 2000, 8000), range(count))),
        "noisy": (runs.noisy_model, product(runs.NOISES, (False, True), range(count))),
        "needed": (runs.with_pairs_needed, product(runs.SMALL_AUDITS, range(count))),
        "regressors": (runs.at_score_margin, product(("shortcut", "xor", "varied"), range(count))),
        "unnamed": (runs.unnamed_group, product((*UNNAMED, *TRAINED_MODELS), range(count))),
        "coverage": (
            runs.coverage,
            [(*size, i) for size in ((50, 1), (500, 1), (500, 20)) for i in range(count * 1000 // 96)],
        ),
        "ladder": (ladder.supplied_candidate, product((ladder.TRUE_DIRECTION, *ladder.IMPOSTORS), range(count))),
        "default": (ladder.default_candidate, product((True, False), range(count))),
        "noise": (ladder.share_of_noise, product((4, 64, 512), range(count))),
        "power": (runs.power, product(MULTIPLES, SIZES, quarter)),
        "sweeps": (runs.sweep, [(*setting, index) for setting in settings for index in range(-(-count // 16))]),
    }


PARTS = CALIBRATION_PARTS


def calibrate(
    count: int, parts: Iterable[str] = PARTS, seed: int = 0, jobs: int = 1, ray: str | None = None
) -> dict[str, list[Row]]:
    """Run the chosen parts and return their rows, which do not depend on the number of jobs or where they run."""
    known = _parts(count)
    results: dict[str, list[Row]] = {}
    for name in (chosen := list(parts)):
        if name not in known:
            raise InputError(f"There is no part {name!r}. {suggestion(name, known)}")
    with workers(ray, use_gpus=False) as pool:
        for name in chosen:
            function, argument_tuples = known[name]
            tasks = [(*arguments, seed) for arguments in argument_tuples]
            results[name] = []
            with progress.stage(f"Calibrating: {name}"):
                for row in pool.map(function, tasks) if ray else _map_locally(function, tasks, jobs):
                    results[name].append(row)
                    progress.advance(len(results[name]) / len(tasks))
    return results


def _map_locally(function: Callable[..., Row], tasks: Iterable[tuple[Any, ...]], jobs: int) -> Iterable[Row]:
    return Parallel(jobs, return_as="generator")(delayed(_run_silently)(function, arguments) for arguments in tasks)


def _run_silently(function: Callable[..., Row], arguments: tuple[Any, ...]) -> Row:
    """Run one task with progress muted, so that its progress is not reported as that of the whole part."""
    with progress.stage("One run", silent=True):
        return function(*arguments)
