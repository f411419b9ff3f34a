"""The one contrast that a scan or a ranking is about: that with the largest input effect."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from claimcard.causal.designs import studying
from claimcard.causal.moves import Moves
from claimcard.causal.records import Margins
from claimcard.causal.study import Study
from claimcard.core.arrays import Flags, Floats
from claimcard.core.edits import Edit
from claimcard.core.errors import InputError, at_least
from claimcard.core.stats import Confidence, stream
from claimcard.data.examples import Examples
from claimcard.discovery.records import Cell
from claimcard.models.subject import Subject


class MainContrast:
    """`column` is the place of its output among those tested."""

    def __init__(self, study: Study) -> None:
        self.study, self.effect = study, study.bounds.effect(study.input_effect, study.total)
        self.column = study.outputs.tested.index(self.effect.output)

    def sample(self, pairs: int, among: Flags | bool = True) -> Moves:
        at_least(2, pairs=pairs)
        moves = self.study.moves
        own = moves.contrast == moves.names.index((self.effect.first, self.effect.second))
        if not (own & among).any():
            raise InputError("One half of the groups has no pair of this contrast. Add pairs, or use finer groups.")
        return moves.take(moves.sample(pairs, stream(self.study.seed, "scanned pairs"), own & among))

    def cells(self, edits: Sequence[Edit], moves: Moves) -> list[Cell]:
        return [self._cell(moves, after) for after in self.study.logits(edits, moves.rows)]

    def heading(self, moves: Moves) -> dict[str, Any]:
        """The fields that every `Contrasted` result has."""
        return {
            **self.effect.model_dump(include={"first", "second", "output"}),
            "model": self.study.subject.name,
            "pairs": len(moves) // 2,
            "input_effect": self._cell(moves, self.study.baseline.logits[moves.towards]),
        }

    def _cell(self, moves: Moves, after: Floats) -> Cell:
        measured = self.study.baseline.of_contrast(moves, after)
        mean = Confidence(measured.degrees).signed(measured.values["mean"], np.sqrt(measured.variances["mean"]))
        found, size = mean.at(self.column), np.sqrt(measured.values["logit square"][self.column])
        return Cell(mean=found.value, low=found.low, high=found.high, r=size)


@contextmanager
def main_contrast(subject: Subject, examples: Examples, sites: Any, seed: int) -> Iterator[MainContrast]:
    if isinstance(examples, Examples) and not examples.pair:
        raise InputError("Patching needs pairs. Pass pair ids (--pair), or make pairs with claimcard pairs.")
    with studying(subject, examples, sites, Margins(), seed) as study:
        yield MainContrast(study)
