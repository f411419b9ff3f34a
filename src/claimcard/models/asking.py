"""Asking a model, or any predictor, for its outputs on one set of inputs after another."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch

from claimcard.core import progress
from claimcard.core.arrays import Floats, to_floats
from claimcard.core.errors import InputError
from claimcard.core.journal import Journal, key_of
from claimcard.core.operating_point import OperatingPoint
from claimcard.core.outputs import Outputs
from claimcard.core.version import __version__
from claimcard.data.inputs import Inputs
from claimcard.models.anatomy import check_has_an_outcome, output_names
from claimcard.models.predictor_anatomy import PredictorAnatomy
from claimcard.models.predictors.runner import PredictorRunner
from claimcard.models.subject import Subject, is_predictor

# From some batches of inputs to each one's raw outputs, computed anywhere.
Elsewhere: TypeAlias = Callable[[Iterable[Inputs]], Iterable[Floats]]
ROWS_IN_A_TASK = 64


def first_pass(subject: Subject, inputs: Inputs, point: OperatingPoint) -> tuple[Floats, Outputs]:
    """The raw outputs on inputs that are in the model's own form, and how to read them."""
    if is_predictor(subject):
        runner = PredictorRunner(subject.interface, inputs, subject.output)
        raw = _finite(to_floats(runner.run([()], inputs.rows)[0]))
        return raw, PredictorAnatomy(subject, runner, inputs, None).outputs(raw, point)
    if subject.interface.temperature:
        raise InputError("Sampled replies differ by chance, which only an audit allows for. Leave out the temperature.")
    if hasattr(subject.module, "lm_head"):
        check_has_an_outcome(subject, inputs)
    raw = _finite(to_floats(subject.predict(inputs)))
    kind = subject.output or ("logits" if inputs.has_answers else None)
    outputs = Outputs.of(raw, kind, output_names(subject, inputs))
    return raw, replace(outputs, stepped=bool(subject.interface.judge)).at(point, raw)


class Asker:
    """Counts the rows that it is asked about, and keeps the answers in the subject's cache if it has one.

    `first` is the model's first pass, under which kept work is filed.
    """

    def __init__(self, subject: Subject, first: Floats, elsewhere: Elsewhere | None = None) -> None:
        self.subject = subject
        self.rows_run = len(first)
        self._elsewhere = elsewhere
        cache = subject.interface.cache
        self._journal = Journal(Path(cache) / key_of([__version__, subject.name, first])) if cache else None

    def __call__(self, inputs: Inputs) -> Floats:
        self.rows_run += len(inputs)
        if self._journal is None:
            return self._run(inputs)
        key = key_of([b"".join(inputs.digests()), [marks.answers for marks in inputs.marks or ()]])
        if kept := self._journal.get(key):
            return to_floats(kept[0])
        raw = self._run(inputs)
        self._journal.put(key, torch.from_numpy(raw), None)
        return raw

    def close(self) -> None:
        if self._journal:
            self._journal.write()

    def _run(self, inputs: Inputs) -> Floats:
        with progress.stage("One batch", silent=True):
            if self._elsewhere is None:
                return _finite(to_floats(self.subject.predict(inputs)))
            parts = np.array_split(inputs.rows, math.ceil(len(inputs) / ROWS_IN_A_TASK))
            return _finite(np.concatenate(list(self._elsewhere(inputs.copied(rows) for rows in parts))))


def _finite(raw: Floats) -> Floats:
    if bad := int((~np.isfinite(raw).all(1)).sum()):
        raise InputError(f"The model's output is NaN or infinite for {bad} input(s). Check them, and its weights.")
    return raw
