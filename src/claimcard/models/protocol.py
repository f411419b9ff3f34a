"""The one thing that every model can do: give scores, their names and its own decisions for some rows."""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from claimcard.core import optional
from claimcard.core.prediction import Prediction
from claimcard.data.rows import Rows
from claimcard.models.predictors.runner import predict
from claimcard.models.subject import Subject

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


def model_of(subject: Subject, decisions: Deciding = "optional") -> Model:
    if subject.is_predictor:
        return PredictorModel(subject, decisions)
    return optional.network_backend().NetworkModel(subject, decisions)
