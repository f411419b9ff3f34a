"""The one thing that every model can do: give scores, their names and its own decisions for some rows."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from claimcard.core.arrays import to_floats
from claimcard.core.errors import InputError
from claimcard.core.prediction import Prediction
from claimcard.data.rows import Rows
from claimcard.models.anatomy import output_names
from claimcard.models.predictors.runner import predict
from claimcard.models.running.score_table import ScoreTable
from claimcard.models.subject import Subject, is_predictor, opened

# What to do about the model's own decisions. Where they are `optional`, those that cannot be read are left out.
Deciding: TypeAlias = Literal["required", "optional", "skipped"]


class Model(Protocol):
    def predict(self, rows: Rows) -> Prediction:
        """`rows` are in the form that the model takes, as `as_taken` gives them."""


@dataclass(frozen=True)
class PredictorModel:
    """A model that can only be called, through its library's adapter."""

    subject: Subject
    decisions: Deciding

    def predict(self, rows: Rows) -> Prediction:
        called = predict(self.subject.interface, rows, rows.rows, decides=self.decisions != "skipped")
        if called.problem and self.decisions == "required":
            raise called.problem
        return called.prediction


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


def model_of(subject: Subject, decisions: Deciding = "optional") -> Model:
    return (PredictorModel if is_predictor(subject) else NetworkModel)(subject, decisions)
