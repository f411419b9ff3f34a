"""Inputs, with what is known about each: its concept value, label, pair and group.

Whatever form the data came in, they are checked here once. So the rest of an audit can rely on whole pairs, on at least
two concept values, and on a value for every row.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from claimcard.core.errors import InputError, listing
from claimcard.data.columns import Column
from claimcard.data.frames import (
    JOINER,
    combined,
    copies_of,
    frame_cells,
    frame_columns,
    frame_inputs,
    frame_source,
    input_columns,
)
from claimcard.data.inputs import Inputs
from claimcard.data.marks import Marks, marks_of, shared_within_pairs
from claimcard.data.numbers import read_numbers
from claimcard.data.reading import FileColumns, read_columns
from claimcard.data.table import Table
from claimcard.data.validity import check_examples


class Examples:
    """The data of an audit.

    Args:
        inputs: A tensor, an array, a dict of tensors, a torch `Dataset`, or a list of texts, images, image paths,
            `(text, text)`, `(image, text)` or conversations, each a list of messages with a `role` and a `content`.
            A `Dataset`'s item is an input, `(input, label)`, or a dict of named inputs.
            With a pandas `DataFrame` or a Hugging Face `Dataset`, the other arguments may name its columns.
        concept: Each input's concept value. Numbers are categories unless `numeric` is set. The names of several
            columns give their intersections, such as `Female & Black`.
        label: Each input's task label. Probes and fits work within labels.
        pair: An id shared by inputs that differ only in the concept. A pair may have more than two members.
        group: An id shared by inputs that are not independent, such as a patient or a template.
        placebo: For each input, a twin that keeps the concept and changes an incidental detail, made the way the
            pairs were. The twins' effect is noise: use must show beyond it, and it never helps to clear a model.
        by: Named columns. A model is cleared only if it is cleared for each of their values that has enough cases.
        numeric: Whether the concept is a quantity.
        name: What the card calls the concept.
        input: A frame's input column, or several. By default its tokens, or else its columns `text` and `image`, or
            else all that have no other role. A predictor, or a network's `preprocess`, also gets the concept's column
            and those of `by` if it takes them, and never the label's or an id's.
        answers: For a language model, each input's own answers, such as `(" John", " Mary")`. They take the place of
            the subject's. A pair's members are scored on the same answers, in the order that its first member gives.
        spans: For each name, a piece of each text, which `@name` then stands for in a site. A piece that occurs twice
            needs its range of characters: `(start, stop)`, or in a conversation `(message, start, stop)`.

    Raises:
        InputError: If a column has the wrong length or a missing value, the concept has only one value, or a pair is
            incomplete, repeats a concept value or spans groups, or a span is missing or occurs twice.

    Examples:
        >>> cc.Examples(["he left", "she left", "he won", "she won"], ["m", "f", "m", "f"], pair=[0, 0, 1, 1])
        <Examples: 4 text inputs, 2 pairs; 'f', 'm'>
    """

    def __init__(
        self,
        inputs: Any,
        concept: Any,
        label: Any = None,
        pair: Any = None,
        group: Any = None,
        *,
        placebo: Any = None,
        by: Mapping[str, Any] | Sequence[str] | None = None,
        numeric: bool = False,
        name: str = "concept",
        input: str | Sequence[str] | None = None,
        answers: Any = None,
        spans: Mapping[str, Any] | None = None,
    ) -> None:
        self.before_sampling: Examples | None = None  # If the rows were repeated, to sample several replies to each.
        self.input_names: list[str] = []
        self.concept_columns: list[str] = []  # The table's columns that hold the concept. Several are intersected.
        self.whole_rows: Inputs | None = None  # The table, if the model does not take the column that its pairs change.
        if frame_columns(inputs) is not None:
            # Each role that names a column is replaced by that column's cells.
            frame = inputs
            self.concept_columns = _named_columns(frame, concept)
            if self.concept_columns and name == "concept":
                name = JOINER.join(self.concept_columns)
            if len(self.concept_columns) > 1:
                parts = [Column.of(title, frame_cells(frame, title), len(frame)) for title in self.concept_columns]
                concept = combined([part.cells(np.arange(len(frame))) for part in parts])
            elif self.concept_columns:
                (concept,) = self.concept_columns
            elif name == "concept" and isinstance(getattr(concept, "name", None), str):
                name = concept.name  # A column that was given apart.
            if not isinstance(by, Mapping):
                by = {title: title for title in _listed(by or ())}
            optional = [role for role in (*self.concept_columns, *by.values()) if isinstance(role, str)]
            # One row's answers are never a single text, so texts here can only name columns.
            are_names = isinstance(answers, str | list | tuple) and all(isinstance(each, str) for each in answers)
            answer_columns = _listed(answers) if are_names else []
            marked = [*answer_columns, *(spans.values() if isinstance(spans, Mapping) else ())]
            withheld = [role for role in (label, pair, group, placebo, *marked) if isinstance(role, str)]
            for title in (*optional, *withheld):
                frame_cells(frame, title)  # A mistyped name is refused before it could leave a label among the inputs.
            copies = copies_of(frame, label)
            cells = frame_inputs(frame, input, [*optional, *withheld])
            inputs = Inputs.of_columns(cells, frame_source(frame, input, optional, [*withheld, *copies]))
            if inputs.kind == "frame" and input is None and inputs.source:
                inputs = Inputs.of_columns(cells.drop(columns=copies, errors="ignore"), inputs.source)
            self.input_names = list(map(str, input_columns(frame, input, [*optional, *withheld])))
            roles = [concept, label, pair, group, placebo, *by.values()]
            concept, label, pair, group, placebo, *by_cells = (_cells_of(frame, role) for role in roles)
            by = dict(zip(by, by_cells, strict=True))
            if answer_columns:
                answers = _answers_in(frame, answer_columns, inputs.is_text)
            if isinstance(spans, Mapping):
                spans = {title: _cells_of(frame, pieces) for title, pieces in spans.items()}
        elif input is not None or not isinstance(by or {}, Mapping):
            raise InputError(
                "Only a DataFrame or a Hugging Face Dataset has columns to name. Pass the values themselves."
            )

        self.inputs = Inputs.of(inputs)
        rows = len(self.inputs)
        self.concept = Column.of(name, concept, rows)
        self.label = _optional_column("label", label, rows)
        self.pair = _optional_column("pair", pair, rows)
        self.group = _optional_column("group", group, rows)
        self.placebo = None if placebo is None else Inputs.of(placebo)
        self.by: list[Column] = []
        if isinstance(by, Mapping):
            self.by = [Column.of(title, cells, rows) for title, cells in by.items()]
        self.numeric = numeric

        # What a reader of files or a maker of pairs has to report.
        self.notes: list[str] = list(self.inputs.notes)
        self.untouched: list[int] = []
        self.merged: dict[str, dict[str, list[str]]] = {}
        self._number_table: Table | None = None

        check_examples(self)
        if answers is not None or spans is not None:
            self._mark(answers, spans)

    @classmethod
    def from_file(
        cls,
        path: str | PathLike[str],
        *,
        input: str | Sequence[str] | None = None,
        concept: str | Sequence[str],
        label: str | None = None,
        pair: str | None = None,
        group: str | None = None,
        placebo: str | None = None,
        by: Sequence[str] = (),
        numeric: bool = False,
        encoding: str = "utf-8",
        answers: str | Sequence[str] = (),
        spans: Mapping[str, str] | Sequence[str] = (),
    ) -> "Examples":
        r"""Read a table, or a folder of images. The keywords name its columns, and have the roles of `Examples`.

        Headers, concept values and labels are matched without regard to case or surrounding spaces, and equal numbers
        such as `1` and `1.0` are one value. Ids are only trimmed.

        In a folder, `dark/crack/7.png` has the columns `image`, `folder` (dark), `subfolder` (crack) and `name`
        (crack/7). A concept of any other name is the `folder`.

        Args:
            path: A CSV, TSV, Excel, JSON, JSON Lines or Parquet file, or a folder of Parquet files or of images. A
                table of text may be compressed, as in `data.csv.gz`.
            input: One column of texts, of lists of messages, or of paths of images relative to the file. Two may hold a
                pair of texts, or an image and a text. Any others are a table, with numbers, categories and missing
                cells. By default `text` and `image`, or else every column that has no other role.
            concept: The column of the concept's values, or several for their intersections.
            label: The column of the task's labels.
            pair: The column of ids shared by inputs that differ only in the concept.
            group: The column of ids shared by inputs that are not independent.
            placebo: The column of the placebo twins.
            by: Columns for each of whose values the model must be cleared.
            numeric: Whether the concept is a quantity.
            encoding: The file's text encoding.
            answers: A column for each answer, or one column of lists. An answer gets a space before it where it would
                otherwise be glued to the text's last word.
            spans: Columns that hold pieces of the texts, or their ranges as `[start, stop]`. A dict gives them names.

        Returns:
            The examples, whose `notes` say what was skipped or merged in reading them.

        Raises:
            InputError: If the file cannot be read, a column is missing or has an empty cell, or `Examples` refuses
                the rows.

        Examples:
            >>> from pathlib import Path
            >>> rows = ["id,text,gender", "1,he left,m", "1,she left,f"]
            >>> _ = Path("pairs.csv").write_text("\n".join(rows))
            >>> cc.Examples.from_file("pairs.csv", input="text", concept="gender", pair="id")
            <Examples: 2 text inputs, 1 pairs; 'f', 'm'>
        """
        columns = read_columns(
            Path(path),
            input=_listed(input or ()),
            concept=concept,
            label=label,
            pair=pair,
            group=group,
            placebo=placebo,
            by=_listed(by),
            numeric=numeric,
            encoding=encoding,
            answers=_listed(answers),
            spans=spans if isinstance(spans, Mapping) else {title: title for title in _listed(spans)},
        )
        return cls._of_columns(columns)

    @classmethod
    def _of_columns(cls, columns: FileColumns) -> "Examples":
        inputs = Inputs.of_columns(columns.arguments["inputs"], columns.source)
        arguments: dict[str, Any] = columns.arguments | {"inputs": inputs}
        examples = cls(**arguments)
        if examples.inputs.has_answers:
            examples._set_marks([replace(marks, from_a_file=True) for marks in examples.inputs.marks or ()])
        examples.concept_columns = columns.concept_columns
        examples.notes = [*columns.notes, *examples.notes]
        examples.merged = columns.merged
        examples.input_names = columns.input_names
        examples._number_table = columns.number_table
        return examples

    def __len__(self) -> int:
        return len(self.inputs)

    def __repr__(self) -> str:
        pairs = f", {len(self.pair.values)} pairs" if self.pair else ""
        return f"<Examples: {len(self)} {self.inputs.kind} inputs{pairs}; {listing(self.concept.values)}>"

    def _mark(self, answers: Any, spans: Any) -> None:
        parts = [self.inputs.parts(row) for row in range(len(self))] if self.inputs.is_text else None
        marks = marks_of(parts, len(self), answers, spans)
        if self.pair:
            marks, notes = shared_within_pairs(marks, self.pair, self.concept)
            self.notes += notes
        self._set_marks(marks)

    def _set_marks(self, marks: list[Marks]) -> None:
        self.inputs = replace(self.inputs, marks=marks)
        if self.placebo is not None:  # A twin is scored on the same answers, and its text is another.
            self.placebo = replace(self.placebo, marks=[replace(own, spans={}) for own in marks])


def as_numbers(examples: Examples) -> Examples:
    """For a model that reads no text. One column of numbers from a file becomes `[rows, 1]`, and all else stays."""
    table = examples._number_table
    if table is None:
        return examples
    values = read_numbers(table, table.header)
    numbers = copy.copy(examples)
    numbers.inputs = Inputs.of(values[:, :1])
    numbers.placebo = None if examples.placebo is None else Inputs.of(values[:, 1:])
    numbers._number_table = None
    return numbers


def _listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _named_columns(frame: Any, concept: Any) -> list[str]:
    """A role's columns, if it is given by name. A list with a cell for each row holds values, and no names."""
    if isinstance(concept, str):
        return [concept]
    is_short_list = isinstance(concept, list | tuple) and 0 < len(concept) < len(frame)
    known = frame_columns(frame) or []
    return list(concept) if is_short_list and all(isinstance(c, str) for c in concept) and concept[0] in known else []


def _answers_in(frame: Any, columns: Sequence[str], follow_texts: bool) -> list[Any]:
    """From a column for each answer, or from one column that holds lists."""
    cells = [frame_cells(frame, title) for title in columns]
    for title, column in zip(columns, cells, strict=True):
        if follow_texts and any(isinstance(cell, Integral) for cell in column):
            raise InputError(
                f"The answers in {title!r} are numbers, which could be texts or token ids. Make them texts, such as "
                "' 7', or pass token ids as a list, as in answers=[(7, 12), ...]."
            )
    return cells[0] if len(cells) == 1 else list(zip(*cells, strict=True))


def _cells_of(frame: Any, role: Any) -> Any:
    return frame_cells(frame, role) if isinstance(role, str) else role


def _optional_column(name: str, cells: Any, rows: int) -> Column | None:
    return None if cells is None else Column.of(name, cells, rows)
