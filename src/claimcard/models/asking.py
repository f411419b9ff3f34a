"""Asking a model, or any predictor, for its outputs on one set of inputs after another."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, to_floats
from claimcard.core.errors import InputError
from claimcard.core.journal import Journal, key_of
from claimcard.core.operating_point import OperatingPoint
from claimcard.core.outputs import NonAnswer, Outputs
from claimcard.core.version import __version__
from claimcard.data.inputs import Inputs
from claimcard.models.anatomy import check_has_an_outcome, output_names
from claimcard.models.inputs.encoding import Encoded
from claimcard.models.inputs.images import is_processor
from claimcard.models.inputs.truncation import truncation_of
from claimcard.models.predictor_anatomy import PredictorAnatomy
from claimcard.models.predictors.runner import PredictorRunner
from claimcard.models.running.score_table import ScoreTable
from claimcard.models.subject import Subject, is_predictor, opened

# From some batches of inputs to each one's raw outputs, computed anywhere.
Elsewhere: TypeAlias = Callable[[Iterable[Inputs]], Iterable[Floats]]
ROWS_IN_A_TASK = 64


class Reading(NamedTuple):
    """The raw outputs on some inputs, and by row those that may be no answer of a language model's."""

    raw: Floats
    non_answers: dict[int, NonAnswer]


def reading_of(subject: Subject, inputs: Inputs) -> Reading:
    if not _gives_answers(subject, inputs):
        return Reading(_finite(to_floats(subject.predict(inputs))), {})
    with opened(subject, inputs) as session:
        if subject.interface.judge:
            scores = session.run([()])
        else:
            table = ScoreTable(1, len(inputs))
            session.read((), inputs.rows, table=table)
            scores = table.scores
        return Reading(_finite(to_floats(scores[0])), session.non_answers)


def _gives_answers(subject: Subject, inputs: Inputs) -> bool:
    return bool(subject.answers or subject.interface.judge or inputs.has_answers) and not is_predictor(subject)


def alike_after_truncation(subject: Subject, members: Inputs) -> Flags:
    """For pairs whose members follow one another: whether truncation leaves both with the same tokens."""
    tokens = Encoded(subject.interface, members).tokens or []
    pairs = zip(tokens[::2], tokens[1::2], strict=True)
    return np.array([(first.is_cut or second.is_cut) and first.ids == second.ids for first, second in pairs])


def may_truncate(subject: Subject, inputs: Inputs) -> bool:
    interface = subject.interface
    has_own_preprocess = interface.preprocess is not None and not is_processor(interface.preprocess)
    if is_predictor(subject) or has_own_preprocess or not (inputs.is_text or interface.truncate):
        return False
    return truncation_of(interface) is not None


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
    raw, non_answers = reading_of(subject, inputs)
    kind = subject.output or ("logits" if inputs.has_answers else None)
    outputs = Outputs.of(raw, kind, output_names(subject, inputs))
    return raw, replace(outputs, stepped=bool(subject.interface.judge), non_answers=non_answers).at(point, raw)


class Asker:
    """Counts the rows that it is asked about, and keeps the answers in the subject's cache if it has one.

    `first` is the model's first pass, under which kept work is filed.

    Attributes:
        non_answers: By the digest of its input, each output that may be no answer of a language model's.
    """

    def __init__(self, subject: Subject, first: Floats, elsewhere: Elsewhere | None = None) -> None:
        self.subject = subject
        self.rows_run = len(first)
        self.non_answers: dict[bytes, NonAnswer] = {}
        self._elsewhere = elsewhere
        interface = subject.interface
        key = key_of([__version__, subject.name, first, interface.truncate, interface.generate])
        self._journal = Journal(Path(interface.cache) / key) if interface.cache else None

    def __call__(self, inputs: Inputs) -> Floats:
        self.rows_run += len(inputs)
        raw, non_answers = self._run(inputs) if self._journal is None else self._kept_or_run(self._journal, inputs)
        if non_answers:
            digests = inputs.digests()
            self.non_answers |= {digests[row]: each for row, each in non_answers.items()}
        return raw

    def close(self) -> None:
        if self._journal:
            self._journal.write()

    def _kept_or_run(self, journal: Journal, inputs: Inputs) -> Reading:
        key = key_of([b"".join(inputs.digests()), [marks.answers for marks in inputs.marks or ()]])
        if kept := journal.get(key):
            return Reading(to_floats(kept[0]), {row: NonAnswer(*each) for row, each in kept[1]})
        reading = self._run(inputs)
        journal.put(key, torch.from_numpy(reading.raw), list(reading.non_answers.items()))
        return reading

    def _run(self, inputs: Inputs) -> Reading:
        with progress.stage("One batch", silent=True):
            # Workers send back only the outputs, which do not show whether a language model has answered.
            if self._elsewhere is None or _gives_answers(self.subject, inputs):
                return reading_of(self.subject, inputs)
            parts = np.array_split(inputs.rows, math.ceil(len(inputs) / ROWS_IN_A_TASK))
            return Reading(_finite(np.concatenate(list(self._elsewhere(inputs.copied(rows) for rows in parts)))), {})


def _finite(raw: Floats) -> Floats:
    if bad := int((~np.isfinite(raw).all(1)).sum()):
        raise InputError(f"The model's output is NaN or infinite for {bad} input(s). Check them, and its weights.")
    return raw
