"""Inputs, with what is known about each: its concept value, label, pair and group.

Whatever form the data came in, they are checked here once. So the rest of an audit can rely on whole pairs, on at least
two concept values, and on a value for every row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from claimcard.core.constants import MOST_VALUES
from claimcard.core.errors import InputError, listing
from claimcard.core.stats import distinct_within
from claimcard.data.annotations import Marks, marks_of, shared_within_pairs
from claimcard.data.columns import Column
from claimcard.data.file_roles import read_columns
from claimcard.data.roles import Resolved, Roles, listed, resolve
from claimcard.data.rows import Rows

# MERGED: What examples must satisfy before any model sees them.


class _Examples(Protocol):
    inputs: Rows
    placebo: Rows | None
    concept: Column
    pair: Column | None
    group: Column | None
    by: list[Column]
    numeric: bool

    def __len__(self) -> int: ...


def check_examples(examples: _Examples) -> None:
    _check_breakdowns(examples)
    _check_concept(examples)
    _check_pairs(examples)


def _check_breakdowns(examples: _Examples) -> None:
    for column in examples.by:
        if len(column.values) > MOST_VALUES:
            raise InputError(
                f"{column.name!r} has {len(column.values)} values, and an effect is broken down by at most "
                f"{MOST_VALUES}. Put them in bins."
            )


def _check_concept(examples: _Examples) -> None:
    name = examples.concept.name
    values = examples.concept.values
    if len(values) < 2:
        raise InputError(
            f"{name!r} has only one value, {values[0]!r}, in all {len(examples)} rows. "
            "Add examples with another value: an audit compares at least two."
        )
    if examples.numeric:
        if isinstance(values[0], str):
            raise InputError(f"{name!r} is declared numeric, but holds texts such as {values[0]!r}. Pass numbers.")
    elif len(values) > MOST_VALUES or (len(values) > 10 and len(values) > len(examples) / 2):
        raise InputError(
            f"{name!r} has {len(values)} different values in {len(examples)} rows; categories must repeat, and number "
            f"at most {MOST_VALUES}. If it is a quantity, pass numeric=True (--numeric); if not, merge rare values."
        )


def _check_pairs(examples: _Examples) -> None:
    if examples.placebo is not None and (examples.pair is None or len(examples.placebo) != len(examples)):
        raise InputError(f"placebo needs pairs, and one twin for each of the {len(examples)} inputs.")
    kinds = {examples.inputs.kind, examples.inputs.kind if examples.placebo is None else examples.placebo.kind}
    if len(kinds) > 1 and kinds != {"table", "tensor"}:  # Rows of numbers may be the twins of a table's.
        raise InputError(
            f"The inputs are of the kind {examples.inputs.kind!r}, and their placebo twins are not. Match them."
        )
    if examples.pair is None:
        return
    ids = examples.pair.codes
    sizes = np.bincount(ids)
    if (sizes == 1).any():
        raise InputError(
            f"Pair {listing(examples.pair.values[code] for code in np.flatnonzero(sizes == 1))} has only one row. "
            f"Add its partner, with another value of {examples.concept.name!r}, or remove the half pair."
        )
    if len(repeated := np.flatnonzero(distinct_within(ids, examples.concept.codes) < sizes)):
        raise InputError(
            f"Pair {listing(examples.pair.values[code] for code in repeated)} has the same value of "
            f"{examples.concept.name!r} in more than one row. A pair's members must differ in the concept: "
            "correct the value, or give each pair an id of its own."
        )
    if examples.group and len(split := np.flatnonzero(distinct_within(ids, examples.group.codes) > 1)):
        raise InputError(
            f"Pair {listing(examples.pair.values[code] for code in split)} has members in different groups. "
            "Groups are resampled whole, so give a pair's members the same group."
        )


class Examples:
    """The data of an audit.

    Args:
        inputs: A tensor, an array, a dict of tensors, a torch `Dataset`, or a list of texts, images, image paths,
            `(text, text)`, `(image, text)` or conversations, each a list of messages with a `role` and a `content`.
            A `Dataset`'s item is an input, `(input, label)`, or a dict of named inputs.
            Or a table: pandas, Polars, Arrow, a Hugging Face `Dataset`, a NumPy array or a SciPy sparse matrix. The
            other arguments may name a table's columns.
        concept: Each input's concept value. Numbers are categories unless `numeric` is set. The names of several
            columns give their intersections, such as `Female & Black`.
        label: Each input's task label. Probes and fits work within labels.
        pair: An id shared by inputs that differ only in the concept. A pair may have more than two members.
        group: An id shared by inputs that are not independent, such as a patient or a template.
        placebo: For each input, a twin that keeps the concept and changes an incidental detail, made the way the
            pairs were. The twins' effect is noise: use must show beyond it, and it never helps to clear a model.
        by: Named columns. A model is cleared only if it is cleared for each of their values. A value with too few
            independent cases leaves the audit inconclusive.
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
        given = {"concept": concept, "label": label, "pair": pair, "group": group, "placebo": placebo, "by": by}
        self._fill(resolve(Roles(inputs), input, **given, answers=answers, spans=spans, name=name, numeric=numeric))

    def _fill(self, resolved: Resolved) -> None:
        given = resolved.arguments
        self.before_sampling: Examples | None = None  # If the rows were repeated, to sample several replies to each.
        self.whole_rows: Rows | None = None  # The table, if the model does not take the column that its pairs change.
        self.original_values = resolved.original_values
        self.inputs = Rows.of(given["inputs"])
        rows = len(self.inputs)
        self.concept = Column.of(given["name"], given["concept"], rows)
        self.concept_columns = resolved.concept_columns  # Those of a table that hold the concept.
        self.label = _optional_column("label", given["label"], rows)
        self.pair = _optional_column("pair", given["pair"], rows)
        self.group = _optional_column("group", given["group"], rows)
        self.placebo = None if given["placebo"] is None else Rows.of(given["placebo"])
        self.by = [Column.of(title, cells, rows) for title, cells in given["by"].items()]
        self.numeric: bool = given["numeric"]

        # What a reader of files or a maker of pairs has to report.
        self.notes: list[str] = [*resolved.notes, *self.inputs.notes]
        self.untouched: list[int] = []
        self.merged = resolved.merged

        check_examples(self)
        if given["answers"] is not None or given["spans"] is not None:
            self._mark(given["answers"], given["spans"])

    @property
    def input_names(self) -> list[str]:
        """The columns that the inputs were taken from."""
        return list(self.inputs.names)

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
        column_types: Mapping[str, str] | None = None,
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
            column_types: How to read input columns whose type the file leaves open: `number`, `text`, `text-with-na`,
                `trimmed` or `date`. By default the model's declared categories decide, or else pandas' rules.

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
            input=listed(input or ()),
            concept=concept,
            label=label,
            pair=pair,
            group=group,
            placebo=placebo,
            by=listed(by),
            numeric=numeric,
            encoding=encoding,
            column_types=column_types or {},
            answers=listed(answers),
            spans=spans if isinstance(spans, Mapping) else {title: title for title in listed(spans)},
        )
        return cls._of_columns(columns)

    @classmethod
    def _of_columns(cls, columns: Resolved) -> "Examples":
        examples = cls.__new__(cls)
        examples._fill(columns)
        if examples.inputs.has_answers:
            examples._set_marks([replace(marks, from_a_file=True) for marks in examples.inputs.marks or ()])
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


def _optional_column(name: str, cells: Any, rows: int) -> Column | None:
    return None if cells is None else Column.of(name, cells, rows)
