"""`Recorded`: outputs that already exist in a column of the examples' table, in place of a model."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from claimcard.core.constants import MAX_DISTINCT_VALUES, check_name
from claimcard.core.errors import InputError, listing
from claimcard.data.columns import fold, merge_spellings
from claimcard.data.examples import Examples, RecordedOutputs
from claimcard.data.file_table import DEFAULT_INPUTS
from claimcard.data.rows import Rows
from claimcard.data.tables import PandasTable, Table
from claimcard.model.outputs import EMPTY, OperatingPoint, Prediction
from claimcard.model.replies import Reply, ReplyReader
from claimcard.model.scores import MAX_LABELS

MAX_STRAY_SHARE = 0.01
MAX_CLASS_WORDS = 4  # A longer cell is a text, and not a category.
RANK_WORDS = ("rank", "position", "place")


class Recorded:
    """A system's logged outputs, to audit without calling it.

    Texts and the numbers 0 and 1 are decisions. Other numbers are scores, except that in pairs a few whole numbers are
    classes. An empty cell among decisions is an outcome of its own.

    Args:
        column: The column of the examples' table that holds the outputs.
        answers: If the column holds written replies, the possible answers.
        judge: An alternative to `answers`: a function that scores a reply, as for `Endpoint`.
        output: `value` to read the numbers as scores, or `probabilities` for those of a positive class.
        best: `lowest` if the lowest number is the best, as with ranks, or `highest`. A column that is named like a
            rank needs it for `top`.
        repeat: A column with the output of a second call on the same input. Without it, a sampling system's random
            variation counts as flips.

    Raises:
        InputError: If a setting is invalid.

    Examples:
        >>> import pandas as pd
        >>> log = pd.DataFrame({"pair": np.arange(200) // 2, "shown": ["first", "second"] * 100, "won": [1, 0] * 100})
        >>> cc.audit(cc.Recorded("won"), cc.Examples(log, concept="shown", pair="pair")).verdict.value
        'used'
    """

    def __init__(
        self,
        column: str,
        *,
        answers: Sequence[str] | None = None,
        judge: Callable[[str], Any] | str | None = None,
        output: str | None = None,
        best: str | None = None,
        repeat: str | None = None,
    ) -> None:
        if not (isinstance(column, str) and column.strip()):
            raise InputError(f"The column is {column!r:.40}. Name the column of outputs, as in column:NAME.")
        check_name("kind of recorded output", output, ("value", "probabilities"))
        check_name("best score", best, ("highest", "lowest"))
        if repeat is not None and fold(str(repeat)) == fold(column):
            raise InputError("repeat names the column of outputs itself. Name the column of a second call.")
        self.column = column
        self._reader = ReplyReader(answers, judge) if answers or judge else None
        self._output, self._best, self._repeat = output, best, repeat

    def __repr__(self) -> str:
        return f"<Recorded: {self.column}>"

    def _attach(self, examples: Examples, point: OperatingPoint, output: str | None) -> Examples:
        """Return the examples with their recorded outputs, and with the columns that identify a case as the inputs."""
        origin = examples.origin
        if origin is None or origin.rows is not None or examples.original_values:
            raise InputError(
                "Recorded outputs must be a column of the examples' own table, with the system's output for every row. "
                "If you made pairs, run the system on both members, and add that column."
            )
        if examples.placebo:
            raise InputError("A placebo needs a model to call. Name a second call's outputs with repeat= (--repeat).")
        names = [self.column, *filter(None, [self._repeat])]
        for name in (name for name in names if origin.roles.has_role(name)):
            raise InputError(f"The column {name!r} has another role already. Name the column of the system's outputs.")
        cells = [cell for name in names for cell in origin.roles.outputs(name, as_text=self._reader is not None)]
        prediction, kind, notes = self._read(cells, examples, point, output or self._output)

        attached = copy.copy(examples)
        cases = _identifying_inputs(examples, names)
        count = len(examples)
        concept = examples.concept
        attached.inputs = cases or Rows.of_table(_table({concept.name: concept.cells(examples.inputs.rows)}))
        attached.notes = [note for note in examples.notes if note not in examples.inputs.notes] + notes
        attached.recorded = RecordedOutputs(
            prediction.names or [self.column],
            kind,
            prediction.scores.reshape(len(names), count, -1).swapaxes(0, 1),
            np.array([each.cause if (each := prediction.non_answers.get(row)) else "" for row in range(count)]),
            has_inputs=cases is not None,
        )
        if examples.pair:
            attached.notes += self._pair_notes(attached, cases)
        return attached

    def _read(
        self, cells: list[Any], examples: Examples, point: OperatingPoint, output: str | None
    ) -> tuple[Prediction, str, list[str]]:
        """Return the outputs, their kind, and notes on how they were read."""
        if self._reader:
            return self._reader.read([Reply(text=cell or "") for cell in cells]), self._reader.kind, []
        numbers = [cell for cell in cells if isinstance(cell, float)]
        distinct = set(numbers)
        are_codes = len(distinct) <= MAX_LABELS and all(number.is_integer() for number in distinct)
        is_score = output or point.is_given or not are_codes
        if not numbers and (output or point.is_given):
            raise InputError(f"{self.column!r} holds decisions, not scores. Leave out threshold, top and output.")
        if not (numbers and is_score) and (examples.pair or len(distinct) <= 2 or len(numbers) < len(cells)):
            self._check_stray_cells(cells, len(numbers))
            note = (
                f"The numbers in {self.column!r} were read as classes. For scores, declare output='value' (--output)."
            )
            return self._classes(cells), "probabilities", [note] * (len(distinct) > 2)
        for row, cell in enumerate(cells):
            if not (isinstance(cell, float) and math.isfinite(cell)):
                raise InputError(
                    f"{self.column!r} holds scores, but row {row % len(examples)} (counted from 0) has "
                    f"{'none' if cell is None else repr(cell)[:40]}. Fill in the score that your system then uses, or "
                    "audit a column of its decisions."
                )
        if self._best is None and point.top and any(word in fold(self.column) for word in RANK_WORDS) and are_codes:
            raise InputError(
                f"{self.column!r} may hold ranks, of which the lowest is the best. Give best='lowest' or "
                "best='highest' (--best)."
            )
        if self._best == "lowest" and (point.threshold is not None or output == "probabilities"):
            raise InputError("best='lowest' applies to a ranking. With a threshold or probabilities, leave it out.")
        if self._best == "lowest":
            return Prediction(-np.array(numbers)[:, None], [f"−{self.column}"]), "value", []
        return Prediction(np.array(numbers)[:, None]), output or "value", []

    def _check_stray_cells(self, cells: list[Any], numbers: int) -> None:
        """Refuse a rare word among numbered classes, which may be a class, but also an error such as #DIV/0!."""
        strays = [cell for cell in cells if cell is not None and not (isinstance(cell, float) and math.isfinite(cell))]
        for cell, count in Counter(strays).items():
            if 2 * numbers > len(cells) and count <= max(1, MAX_STRAY_SHARE * len(cells)):
                raise InputError(
                    f"{self.column!r} holds numbers, but {count} of its cells hold {cell!r:.40}. Correct them, or list "
                    "the possible outputs with answers= (--answer), so that any other counts as unparseable."
                )

    def _classes(self, cells: list[Any]) -> Prediction:
        texts = merge_spellings(
            [EMPTY if cell is None else f"{cell:g}" if isinstance(cell, float) else cell for cell in cells]
        )
        names = sorted(set(texts), key=lambda name: (name == EMPTY, fold(name)))
        if len(names) > MAX_DISTINCT_VALUES or np.median([len(name.split()) for name in names]) > MAX_CLASS_WORDS:
            raise InputError(
                f"{self.column!r} holds written replies, or over {MAX_DISTINCT_VALUES} classes. Say how to read them, "
                "with answers= (--answer) or judge= (--judge)."
            )
        return Prediction(1.0 * (np.array(texts)[:, None] == names), names)

    def _pair_notes(self, examples: Examples, cases: Rows | None) -> list[str]:
        assert examples.pair is not None and examples.recorded is not None
        notes = []
        if cases is None:
            notes.append(
                "No column identifies a case, so repeated cases could not be detected. Name the inputs (--input), or "
                "give copies one group (--group)."
            )
        scores = examples.recorded.scores[:, 0]
        first = np.unique(examples.pair.codes, return_index=True)[1][examples.pair.codes]
        if (scores == scores[first]).all():
            notes.append("Every pair's members have the same output. Check that each member was run separately.")
        elif self._repeat is None:
            notes.append(
                "Each output was recorded once, so any random variation counts as a change. If the system samples, "
                "record a second call, and name its column (--repeat)."
            )
        return notes


def _table(columns: Any) -> Table:
    import pandas as pd

    return PandasTable(pd.DataFrame(columns))


def _identifying_inputs(examples: Examples, outputs: Sequence[str]) -> Rows | None:
    """Return the inputs, if equal rows of them are copies of one case. Equal rows of a few categories are not."""
    inputs, origin = examples.inputs, examples.origin
    assert origin is not None
    excluded = set(map(fold, outputs))
    if origin.has_named_inputs and excluded & set(map(fold, inputs.names)):
        raise InputError(
            f"The inputs include the recorded column {listing(outputs)}. Leave it out of input= (--input)."
        )
    names = set(map(fold, inputs.names))
    if inputs.kind != "table" and (origin.has_named_inputs or names <= set(DEFAULT_INPUTS) - excluded):
        return inputs
    source = inputs.source
    assert source is not None
    table = source.table.without([name for name in source.table.names if fold(str(name)) in excluded])
    if origin.has_named_inputs:
        return Rows.of_table(table)
    frame = table.without(source.on_request).to_pandas()
    concept = [name for name in frame if fold(str(name)) in map(fold, examples.concept_columns)]
    cells = {name: list(map(str, column)) for name, column in frame.drop(columns=concept).items()}
    # A request id or a time would hide the copies. Such a column has no repeats, even within a pair.
    texts = [name for name, column in cells.items() if np.median([len(c.split()) for c in column]) > MAX_CLASS_WORDS]
    shared = [name for name, column in cells.items() if len(set(column)) < len(column)]
    collision = math.prod(sum(n * n for n in Counter(cells[name]).values()) / len(frame) ** 2 for name in shared)
    is_precise = any(frame[name].dtype.kind == "f" and (frame[name].dropna() % 0.5).any() for name in shared)
    # The columns identify a case if, were they independent, few rows would have a twin by chance.
    chosen = texts or (shared if is_precise or collision * len(frame) < 2.5 else [])
    return Rows.of_table(_table(frame[[*chosen, *concept]].reset_index(drop=True))) if chosen else None
