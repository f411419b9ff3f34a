"""A network's outputs without edits. `predictors/runner.py` does the same for a model that can only be called."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

import numpy as np

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError
from claimcard.core.operating_point import OperatingPoint
from claimcard.core.outputs import Outputs
from claimcard.core.prediction import Prediction
from claimcard.data.rows import Rows
from claimcard.models.anatomy import Anatomy, check_has_an_outcome, network_outputs, output_names
from claimcard.models.borrowing import borrowed
from claimcard.models.inputs.encoding import Encoded
from claimcard.models.inputs.tokens import Tokens
from claimcard.models.inputs.truncation import truncation_of
from claimcard.models.interface import Interface, OnWorkers
from claimcard.models.observation import ModelFacts, OutputRunner
from claimcard.models.protocol import Deciding
from claimcard.models.runner import ModuleRunner
from claimcard.models.running.score_table import ScoreTable
from claimcard.models.sessions import opened
from claimcard.models.subject import Subject
from claimcard.models.sessions import capture, generate, run, sites
from claimcard.core.subspace import Subspace, subspace_from_bytes

# What `Subject` and the other PyTorch-free layers call, through `core.optional.network_backend`.
__all__ = ['NetworkModel', 'Subspace', 'assumed_output', 'capture', 'companion', 'connected', 'first_pass', 'generate', 'is_pretrained', 'name_of', 'place', 'pretrained', 'run', 'set_up', 'sibling', 'sites', 'subspace_from_bytes', 'tokens_of', 'trial_outputs', 'truncates']


@dataclass(frozen=True)
class NetworkModel:
    """A PyTorch module, plain or from Hugging Face."""

    subject: Subject
    decisions: Deciding

    def predict(self, rows: Rows) -> Prediction:
        subject = self.subject
        with opened(subject, rows) as session:
            if (subject.answers or rows.has_answers) and not subject.interface.judge:
                # This pass also finds the rows on which the answers hold next to no probability.
                table = ScoreTable(1, len(rows))
                session.read((), rows.rows, table=table)
                scores = table.scores
            else:
                scores = session.run([()])
            session.needs_own_decisions = self.decisions != "skipped" and subject.output != "value"
            decisions = None
            with nullcontext() if self.decisions == "required" else suppress(InputError):
                decisions = session.own_decisions(rows.rows)
            return Prediction(to_floats(scores[0]), output_names(subject, rows), decisions, session.non_answers)


@contextmanager
def connected(
    subject: Subject, inputs: Rows, pair: Indices | None, fingerprint: str, workers: OnWorkers | None
) -> Iterator[tuple[OutputRunner, ModelFacts]]:
    """The network, borrowed for an audit without sites. `fingerprint` is that of the examples."""
    with opened(subject, inputs, pair) as session:
        yield ModuleRunner(session, fingerprint, workers), Anatomy(subject, session, ())


def first_pass(subject: Subject, inputs: Rows, point: OperatingPoint) -> tuple[Prediction, Outputs]:
    """The prediction for the inputs of a screen or a repair, and how to read it."""
    if subject.interface.temperature:
        raise InputError("Sampled replies differ by chance, which only an audit allows for. Leave out the temperature.")
    if hasattr(subject.module, "lm_head"):
        check_has_an_outcome(subject, inputs)
    first = NetworkModel(subject, "skipped" if point.is_given else "required").predict(inputs).checked()
    return first, network_outputs(subject, inputs, first, point)


def trial_outputs(interface: Interface, inputs: Rows, batch_size: int) -> Floats:
    """The scores from plain forward passes, without a trace. They show whether the network takes such inputs."""
    with borrowed(interface.module):
        encoded = Encoded(interface, inputs)
        starts = range(0, len(inputs), batch_size)
        calls = [encoded.calls(inputs.rows[start : start + batch_size])[0] for start in starts]
        scores = [call.scores(call.forward(interface.module), interface.score) for call in calls]
        return np.concatenate(list(map(to_floats, scores)))


def truncates(subject: Subject) -> bool:
    """Whether the user or the tokenizer's saved settings ask for truncation."""
    return truncation_of(subject.interface) is not None


def tokens_of(subject: Subject, inputs: Rows) -> list[Tokens]:
    """Empty if the inputs have no tokens that claimcard can see."""
    return Encoded(subject.interface, inputs).tokens or []
