"""Fit candidate repairs on the fitting groups: erasures first, and fine-tuning if they fall short."""

from collections.abc import Callable, Sequence

import numpy as np

from claimcard.core import progress
from claimcard.core.stats import stream
from claimcard.workflows.repair.erasure import (
    Directions,
    erasure_sites,
    fit_directions,
    fit_recalibration,
    is_logit_layer,
)
from claimcard.workflows.repair.layers import Deltas, Layer, is_small, sum_deltas, with_deltas
from claimcard.workflows.repair.result import Attempt
from claimcard.workflows.repair.samples import Sample
from claimcard.workflows.repair.task import class_losses, class_names, largest_loss, measure_tasks
from claimcard.workflows.repair.trials import LOSS_TOLERANCE, MAX_REMAINING, NEGLIGIBLE, SearchData, Trials
from claimcard.workflows.repair.tuning import TuningOptions, recipe_for, tune, tuned_layers

RANKS = (1, 2, 4, 8, 16, 32)
MAX_RECALIBRATED = 5
ROWS_FOR_DIRECTIONS = 600
TUNED_RANK = 8
CHECKS = 3  # The number of times that a fine-tuning is evaluated.
MAX_DOUBLINGS = 1.5  # Of a class's weight, at one check.
STRONGER = 6  # The factor on the agreement within pairs, in a second fine-tuning.
WANTED_GAIN = 3  # In tolerances.
SHIFT_STEP, MAX_SHIFT_STEPS = 0.02, 40  # The step is in standard deviations of the outputs.


def try_repairs(data: SearchData, method: str | None, steps: int, find_guards: Callable[[], list[Sample]]) -> Trials:
    """Fit and evaluate the candidates. `find_guards` returns the pairs of the shortcuts that the copy has gained."""
    trials = Trials(data)
    if trials.is_enough(trials.evaluate({}, name="no change", method="none", rank=0, size=0), NEGLIGIBLE):
        return trials
    subject, layers = data.subject, data.layers
    # A word's effect depends on its context, so erasing it from a text's pooled vector does not transfer to others.
    skips_erasure = method != "erase" and data.swapped and not is_small(subject)
    rng = stream(data.options.seed, "rows for directions")
    subsamples = [sample.at_most(ROWS_FOR_DIRECTIONS, rng) for sample in data.fitting]
    with progress.stage("Finding where the pairs differ"):
        sites = [] if skips_erasure else fit_directions(subject, erasure_sites(layers), subsamples)

    if method != "tune":
        with progress.stage("Trying erasures"):
            for index, site in enumerate(sites):
                _erase_at(trials, site)
                progress.advance((index + 1) / len(sites))
        if is_logit_layer(layers[-1], data.outputs):
            _recalibrate(trials, layers[-1], subsamples)
        _rebalance_all(trials, "erase")
    best = trials.best
    may_tune = method != "erase"
    if may_tune and not (trials.is_enough(best, NEGLIGIBLE) and best.loss <= trials.attempts[0].loss):
        _tune(trials, sites, steps)
        may_tune = False
    # A large model's screen is too costly to run twice.
    if is_small(subject) and len(trials.working) + may_tune > 1:
        with with_deltas(subject.module, trials.deltas[trials.best.name]):
            guards = find_guards()
        if not trials.apply_guards(guards) and may_tune:
            _tune(trials, sites, steps)
            trials.apply_guards(guards)
    return trials


def _tune(trials: Trials, sites: Sequence[Directions], steps: int) -> None:
    data = trials.data
    subject, layers = data.subject, data.layers
    tuned = tuned_layers(subject, layers)
    size = sum(TUNED_RANK * (len(layer.matrix) + layer.matrix[0].numel()) for layer in tuned)
    stops = sorted({-(-steps * check // CHECKS) for check in range(1, CHECKS + 1)})
    class_weights = np.ones(len(class_names(data.outputs)))
    pairs = [*data.fitting, *(fitting for fitting, _ in data.swapped)]

    def try_tuning(name: str, start: Deltas, keep_weight: float, strength: float) -> None:
        options = TuningOptions(
            TUNED_RANK, stops, strength, keep_weight, data.keep_has_concept, data.options.seed, class_weights
        )
        keep = data.keep[0] if data.keep else None
        with progress.stage("Tuning"):
            candidates = tune(subject, tuned, start, sites, pairs, keep, data.outputs, options)
            for stop, deltas in zip(stops, candidates, strict=True):
                title = name if stop == steps else f"{name}, for {stop} steps"
                attempt = trials.evaluate(deltas, name=title, method="tune", rank=TUNED_RANK, size=size)
                # Only a large model is worth stopping early, since the last steps still lower the remaining effect.
                if not is_small(subject) and trials.is_enough(attempt, 2 * NEGLIGIBLE):
                    return
                if stop < steps:
                    trials.discard(attempt)
                # A class whose loss the test could not bound gets more weight for its labels.
                class_weights[:] *= 2 ** np.clip(trials.class_losses[title] / data.tolerance + 0.5, 0, MAX_DOUBLINGS)

    keep_weight = 1.0 if data.keep_has_concept else recipe_for(subject).keep
    try_tuning(f"tune {len(tuned)} layer(s) at rank {TUNED_RANK}", {}, keep_weight, 1)
    # For a large model, a second run is worth its time only if the first is unlikely to pass the test.
    if not trials.best.is_sound or trials.best.remaining > (NEGLIGIBLE if is_small(subject) else 1):
        start = trials.best if trials.best.method == "erase" else trials.attempts[-1]
        # Ordinary rows that contain the concept oppose the pairs, so they get less weight unless the task suffered.
        keep_weight *= 2 if not start.is_sound else 0.1 if data.keep_has_concept else 1
        strength = STRONGER if start.remaining > NEGLIGIBLE else 1
        try_tuning(f"{start.name}, then tune further", trials.deltas[start.name], keep_weight, strength)
    _rebalance_all(trials, "tune")


def _rebalance_all(trials: Trials, method: str) -> None:
    for attempt in [each for each in trials.attempts if each.method == method]:
        if attempt.remaining <= MAX_REMAINING or attempt is trials.best:
            _rebalance(trials, attempt)


def _rebalance(trials: Trials, plain: Attempt) -> None:
    """Shift the last layer's bias, so that the class that gains least from a repair gains enough to show it."""
    data, last, samples = trials.data, trials.data.layers[-1], trials.data.fitting
    deltas, point = trials.deltas[plain.name], data.options.operating_point
    wanted = -WANTED_GAIN * data.tolerance
    has_labels = all(sample.truth is not None for sample in samples)
    if not (deltas and has_labels and is_logit_layer(last, data.outputs)) or point.is_given:
        return
    pairs = data.judged_pairs
    keep = data.keep[1:] if data.keep else []
    results = list(zip([*pairs, *keep], trials.outputs([*pairs, *keep], deltas), strict=True))
    step = SHIFT_STEP * float(np.std(results[0][1]))
    shift = np.zeros(len(data.outputs.names))
    history = []
    for _ in range(MAX_SHIFT_STEPS):
        shifted = [(sample, raw + shift) for sample, raw in results]
        tasks = measure_tasks(
            shifted[: len(pairs)], shifted[-1] if keep else None, data.keep_has_concept, data.outputs, point
        )
        losses = class_losses(tasks[: len(pairs)], data.outputs)
        history.append((max(losses.max(), wanted, *(largest_loss(tasks[-1:], 0) + wanted for _ in keep)), shift.copy()))
        if losses.max() <= wanted:
            break
        shift += step * (np.eye(len(shift))[losses.argmax()] if len(shift) > 1 else 2 * losses.argmax() - 1)
    _, shift = min(history, key=lambda entry: entry[0])
    if shift.any():
        deltas = sum_deltas(deltas, last.deltas(0 * last.matrix, last.matrix.new_tensor(shift)))
        fields = plain.model_dump(include={"method", "rank", "size"})
        attempt = trials.evaluate(deltas, name=f"{plain.name}, and rebalance", **fields)
        is_better = attempt.is_sound >= plain.is_sound and attempt.remaining <= max(plain.remaining, MAX_REMAINING)
        trials.discard(plain if is_better else attempt)


def _erase_at(trials: Trials, site: Directions) -> None:
    """Raise the rank until the concept is removed, the task is lost, or two ranks in a row bring no gain."""
    width = site.basis.shape[1]
    earlier = [trials.attempts[0].remaining] * 2
    for rank in sorted({min(rank, len(site.basis)) for rank in RANKS} - {width}):
        name = f"erase {rank} direction(s) before {site.layer.path or 'the layer'}"
        attempt = trials.evaluate(site.erasure(rank), name=name, method="erase", rank=rank, size=rank * width)
        breaks_task = not attempt.is_sound and attempt.loss > 1.5 * trials.attempts[0].loss
        is_stuck = attempt.remaining > 0.9 * earlier[-2]
        # Concepts have equal weight, so fewer directions than concepts are an arbitrary mix, and uninformative.
        is_informative = rank >= len(trials.data.fitting)
        if attempt.remaining <= NEGLIGIBLE or (is_informative and (breaks_task or is_stuck)):
            return
        earlier.append(attempt.remaining)


def _recalibrate(trials: Trials, last: Layer, samples: Sequence[Sample]) -> None:
    """Recalibrate the last layer after each erasure that nearly works, and retain the better of the two versions."""
    data = trials.data
    near = [other for other in trials.attempts if other.method == "erase" and other.remaining < 1]
    for plain in sorted(near, key=lambda other: (other.remaining > MAX_REMAINING, other.size))[:MAX_RECALIBRATED]:
        deltas = trials.deltas[plain.name]
        raws = trials.outputs(samples, deltas)
        with with_deltas(data.subject.module, deltas):
            deltas = sum_deltas(deltas, fit_recalibration(last, samples, raws, data.outputs))
        attempt = trials.evaluate(
            deltas, name=f"{plain.name}, and recalibrate", method="erase", rank=plain.rank, size=plain.size
        )
        # A few parameters fitted to labels are more reliable than a slightly worse loss on a small validation set.
        allowed = LOSS_TOLERANCE if samples[0].truth is not None else 0.98
        is_better = attempt.loss < allowed * plain.loss and attempt.is_sound >= plain.is_sound
        trials.discard(plain if is_better else attempt)
