"""What any model gives for some rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Floats
from claimcard.core.errors import InputError
from claimcard.core.outputs import NonAnswer, Outputs


@dataclass(frozen=True, eq=False)
class Prediction:
    """Scores, their names, and the model's own decisions.

    Attributes:
        scores: `[..., outputs]`, exactly as the model gives them.
        names: One for each output, if the model has any.
        decisions: `[..., outputs]`: the class or the labels that the model's own `predict` gives, if it has one.
        non_answers: By row, the outputs that may be no answer of a language model's. Taking rows leaves them out.
    """

    scores: Floats
    names: list[str] | None = None
    decisions: Flags | None = None
    non_answers: Mapping[int, NonAnswer] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> "Prediction":
        return Prediction(self.scores[rows], self.names, None if self.decisions is None else self.decisions[rows])

    def checked(self) -> "Prediction":
        """The same prediction, unless a score is NaN or infinite."""
        if bad := int((~np.isfinite(self.scores).all(1)).sum()):
            raise InputError(f"The model's output is NaN or infinite for {bad} input(s). Check them, and its weights.")
        return self

    def read(self, outputs: Outputs) -> tuple[Floats, Flags]:
        """The logits, and the decisions that each row gets."""
        return outputs.logits(self.scores), outputs.decided(self.scores, self.decisions)

    @classmethod
    def joined(cls, parts: Sequence["Prediction"]) -> "Prediction":
        """The rows of one part after another."""
        decisions = [part.decisions for part in parts if part.decisions is not None]
        scores = np.concatenate([part.scores for part in parts])
        starts = np.cumsum([0, *map(len, parts)]).tolist()
        non_answers = {
            start + row: each
            for start, part in zip(starts, parts, strict=False)
            for row, each in part.non_answers.items()
        }
        return cls(scores, parts[0].names, np.concatenate(decisions) if decisions else None, non_answers)
