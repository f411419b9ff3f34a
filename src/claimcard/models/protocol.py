"""The one thing that every model can do: give scores, their names and its own decisions for some rows."""

from dataclasses import dataclass
from typing import Protocol

from claimcard.core.arrays import to_floats
from claimcard.core.prediction import Prediction
from claimcard.data.rows import Rows
from claimcard.models.anatomy import output_names
from claimcard.models.predictors.runner import predict
from claimcard.models.running.score_table import ScoreTable
from claimcard.models.subject import Subject, is_predictor, opened


class Model(Protocol):
    def predict(self, rows: Rows) -> Prediction:
        """`rows` are in the form that the model takes, as `as_taken` gives them."""


@dataclass(frozen=True)
class PredictorModel:
    """A model that can only be called, through its library's adapter."""

    subject: Subject

    def predict(self, rows: Rows) -> Prediction:
        return predict(self.subject.interface, rows, rows.rows).prediction


@dataclass(frozen=True)
class NetworkModel:
    """A PyTorch module, plain or from Hugging Face."""

    subject: Subject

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
            decisions = None if subject.output == "value" else session.own_decisions(rows.rows)
            return Prediction(to_floats(scores[0]), output_names(subject, rows), decisions, session.non_answers)


def model_of(subject: Subject) -> Model:
    return PredictorModel(subject) if is_predictor(subject) else NetworkModel(subject)
