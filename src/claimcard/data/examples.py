"""`Examples`: model inputs with their concept values, labels, pairs and groups.

Data in every form is validated here, once. The rest of an audit can therefore assume complete pairs, at least two
concept values and no missing values.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.constants import MAX_DISTINCT_VALUES
from claimcard.core.errors import InputError, listing
from claimcard.core.stats import distinct_within
from claimcard.data.annotations import Marks, align_pair_answers, build_marks
from claimcard.data.coded import Coded
from claimcard.data.columns import Column
from claimcard.data.file_roles import read_columns
from claimcard.data.roles import Resolved, Roles, as_name_list, resolve
from claimcard.data.rows import Rows


def _check_subgroups(examples: "Examples") -> None:
    for column in examples.by:
        if len(column.values) > MAX_DISTINCT_VALUES:
            raise InputError(
                f"{column.name!r} has {len(column.values)} values, and the limit for subgroups is "
                f"{MAX_DISTINCT_VALUES}. Put the values in bins."
            )


def _check_concept(examples: "Examples") -> None:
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
    elif len(values) > MAX_DISTINCT_VALUES or (len(values) > 10 and len(values) > len(examples) / 2):
        raise InputError(
            f"{name!r} has {len(values)} different values in {len(examples)} rows; categories must repeat, and number "
            f"at most {MAX_DISTINCT_VALUES}. If it is a quantity, "
            f"pass numeric=True (--numeric); if not, merge rare values."
        )


def _check_pairs(examples: "Examples") -> None:
    if examples.placebo is not None and (examples.pair is None or len(examples.placebo) != len(examples)):
        raise InputError(f"placebo needs pairs, and one placebo input for each of the {len(examples)} inputs.")
    kinds = {examples.inputs.kind, examples.inputs.kind if examples.placebo is None else examples.placebo.kind}
    if len(kinds) > 1 and kinds != {"table", "tensor"}:  # The placebos of a table may be numeric vectors.
        raise InputError(
            f"The inputs are of the kind {examples.inputs.kind!r}, but their placebos are not. Use the same kind for "
            "both."
        )
    if examples.pair is None:
        return
    ids, names = examples.pair.codes, Coded.listed(examples.pair.entries)
    sizes = np.bincount(ids)
    if (sizes == 1).any():
        raise InputError(
            f"Pair {listing(names.take(sizes == 1))} has only one row. Add "
            f"its partner, with another value of {examples.concept.name!r}, or remove the incomplete pair."
        )
    if len(repeated := np.flatnonzero(distinct_within(ids, examples.concept.narrow_codes) < sizes)):
        raise InputError(
            f"Pair {listing(names.take(repeated))} has the same value of "
            f"{examples.concept.name!r} in more than one row. A pair's members must differ in the concept: correct the "
            "value, or give each pair its own id."
        )
    if examples.group and len(split := np.flatnonzero(distinct_within(ids, examples.group.narrow_codes) > 1)):
        raise InputError(
            f"Pair {listing(names.take(split))} has members in different groups. "
            "Groups are resampled whole, so give a pair's members the same group."
        )


class RecordedOutputs(NamedTuple):
    """A system's logged outputs.

    Attributes:
        scores: `[rows, calls, outputs]`, with one call or two.
        causes: For each row, why its reply is no evidence, or an empty text.
        has_inputs: Whether the examples' inputs identify a case, so that equal inputs are copies.
    """

    names: list[str]
    kind: str
    scores: Floats
    causes: Any
    has_inputs: bool

    def take(self, rows: Indices) -> "RecordedOutputs":
        return self._replace(scores=self.scores[rows], causes=self.causes[rows])


class Candidates(NamedTuple):
    """The query of each example of a ranker.

    Attributes:
        is_original: Marks the members of pairs that are known to be the candidate as it really was.
        others, other_queries: The candidates that have no pair, and the codes of their queries.
    """

    query: Column
    is_original: Flags
    others: Rows | None
    other_queries: Indices

    def take(self, rows: Indices) -> "Candidates":
        return self._replace(query=self.query.take(rows), is_original=self.is_original[rows])


class Examples:
    """The data for an audit.

    Args:
        inputs: A tensor, an array, a dict of tensors, a torch `Dataset`, or a list of texts, images, image paths,
            `(text, text)`, `(image, text)` or conversations (lists of messages with a `role` and a `content`). Each
            item of a `Dataset` is an input, `(input, label)`, or a dict of named inputs. Tables are also accepted:
            pandas, Polars, Arrow, a Hugging Face `Dataset`, a NumPy array or a SciPy sparse matrix. The other arguments
            may then be column names.
        concept: The concept value of each input. Numbers are treated as categories unless `numeric` is set. Several
            column names are combined into intersections, such as `Female & Black`.
        label: The task label of each input. Probes and fits are conditioned on the label.
        pair: An id shared by inputs that differ only in the concept. A pair may have more than two members.
        group: An id shared by inputs that are not independent, such as a patient or a template.
        placebo: For each input, a copy with the same concept value and an incidental change, made in the same way as
            the pairs. The placebo effect counts as noise: use must exceed it, and it never helps to clear a model.
        by: Named subgroup columns. A model is cleared only if it is cleared in every subgroup. A subgroup with too few
            independent cases makes the audit inconclusive.
        numeric: Whether the concept is a numeric quantity.
        name: The name of the concept on the card.
        input: The input column or columns of a table. The default is its token columns, or else `text` and `image`, or
            else all columns without another role. A predictor, or a network's `preprocess`, also receives the concept
            and `by` columns if it accepts them, but never the label or id columns.
        answers: For a language model, the answers for each input, such as `(" John", " Mary")`. They override the
            subject's answers. A pair's members are scored on the same answers, in the order of its first member.
            An answer may be a list of alternatives, whose probabilities add.
        keep_answer_order: Whether each member is instead scored on its answers in its own order, because the change
            relabels the options, as when two responses exchange the letters A and B.
        spans: Maps a name to a substring of each text. A site can then refer to it as `@name`. A substring that occurs
            twice needs a character range: `(start, stop)`, or `(message, start, stop)` in a conversation.

    Raises:
        InputError: If a column has the wrong length or a missing value; the concept has only one value; a pair is
            incomplete, repeats a concept value or spans groups; or a span is missing or occurs twice.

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
        keep_answer_order: bool = False,
        spans: Mapping[str, Any] | None = None,
    ) -> None:
        roles = {"concept": concept, "label": label, "pair": pair, "group": group, "placebo": placebo, "by": by}
        roles |= {"answers": answers, "keep_answer_order": keep_answer_order, "spans": spans}
        self._set_up(resolve(Roles(inputs), input, **roles, name=name, numeric=numeric))

    def _set_up(self, resolved: Resolved) -> None:
        arguments = resolved.arguments
        self.before_sampling: Examples | None = None  # The originals, if rows were repeated to sample replies.
        self.whole_rows: Rows | None = None  # The full table, if the model does not take the swapped column.
        self.original_values = resolved.original_values
        self.origin = resolved.origin
        self.recorded: RecordedOutputs | None = None  # This and `candidates` are set by an audit that needs them.
        self.candidates: Candidates | None = None
        self.inputs = Rows.of(arguments["inputs"])
        rows = len(self.inputs)
        self.concept = Column.of(arguments["name"], arguments["concept"], rows)
        self.concept_columns = resolved.concept_columns  # The table columns that hold the concept.
        self.label = _optional_column("label", arguments["label"], rows)
        self.pair = _optional_column("pair", arguments["pair"], rows)
        self.group = _optional_column("group", arguments["group"], rows)
        self.placebo = None if arguments["placebo"] is None else Rows.of(arguments["placebo"])
        self.by = [Column.of(title, cells, rows) for title, cells in arguments["by"].items()]
        self.numeric: bool = arguments["numeric"]

        # Reported by the file reader or by pair construction.
        self.notes: list[str] = [*resolved.notes, *self.inputs.notes]
        self.untouched: list[int] = []
        self.merged = resolved.merged

        _check_subgroups(self)
        _check_concept(self)
        _check_pairs(self)
        if arguments["answers"] is not None or arguments["spans"] is not None:
            self._annotate(arguments["answers"], arguments["spans"], arguments.get("keep_answer_order", False))

    @property
    def input_names(self) -> list[str]:
        """The names of the columns that the inputs came from."""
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
        keep_answer_order: bool = False,
        spans: Mapping[str, str] | Sequence[str] = (),
        column_types: Mapping[str, str] | None = None,
    ) -> "Examples":
        r"""Read a table or a folder of images. The keyword arguments name columns, with the roles in `Examples`.

        Column names, concept values and labels are matched ignoring case and surrounding spaces, and equal numbers such
        as `1` and `1.0` are merged. Ids are only stripped of surrounding spaces.

        In a folder, `dark/crack/7.png` has the columns `image`, `folder` (dark), `subfolder` (crack) and `name`
        (crack/7). A concept with any other name is read from `folder`.

        Args:
            path: A CSV, TSV, Excel, JSON, JSON Lines or Parquet file, or a folder of Parquet files or images. Text
                formats may be compressed, as in `data.csv.gz`.
            input: One column of texts, lists of messages, or image paths relative to the file. Two columns may hold two
                texts, or an image and a text. Any other columns form a table, which may contain numbers, categories and
                missing values. The default is `text` and `image`, or else every column without another role.
            concept: The concept column, or several columns to combine into intersections.
            label: The column of task labels.
            pair: The column of ids shared by inputs that differ only in the concept.
            group: The column of ids shared by inputs that are not independent.
            placebo: The column of placebo inputs.
            by: Subgroup columns. The model must be cleared for each of their values.
            numeric: Whether the concept is a numeric quantity.
            encoding: The file's text encoding.
            answers: One column per answer, or a single column of lists. A leading space is added to an answer that
                would otherwise be joined to the last word of the text.
            keep_answer_order: As in `Examples`.
            spans: Columns of substrings of the texts, or of ranges written as `[start, stop]`. Use a dict to name them.
            column_types: How to parse input columns with no stored type: `number`, `text`, `text-with-na`, `trimmed` or
                `date`. By default the model's declared categories decide, or else pandas' rules.

        Returns:
            The examples. Their `notes` report anything that was skipped or merged while reading.

        Raises:
            InputError: If the file cannot be read, a column is missing or has an empty cell, or `Examples` rejects the
                rows.

        Examples:
            >>> from pathlib import Path
            >>> rows = ["id,text,gender", "1,he left,m", "1,she left,f"]
            >>> _ = Path("pairs.csv").write_text("\n".join(rows))
            >>> cc.Examples.from_file("pairs.csv", input="text", concept="gender", pair="id")
            <Examples: 2 text inputs, 1 pairs; 'f', 'm'>
        """
        columns = read_columns(
            Path(path),
            input=as_name_list(input or ()),
            concept=concept,
            label=label,
            pair=pair,
            group=group,
            placebo=placebo,
            by=as_name_list(by),
            numeric=numeric,
            encoding=encoding,
            column_types=column_types or {},
            answers=as_name_list(answers),
            keep_answer_order=keep_answer_order,
            spans=spans if isinstance(spans, Mapping) else {title: title for title in as_name_list(spans)},
        )
        return cls._of_columns(columns)

    @classmethod
    def _of_columns(cls, columns: Resolved) -> "Examples":
        examples = cls.__new__(cls)
        examples._set_up(columns)
        if examples.inputs.has_answers:
            examples._set_marks([replace(marks, from_a_file=True) for marks in examples.inputs.marks or ()])
        return examples

    def __len__(self) -> int:
        return len(self.inputs)

    def __repr__(self) -> str:
        pairs = f", {self.pair.count} pairs" if self.pair else ""
        return f"<Examples: {len(self)} {self.inputs.kind} inputs{pairs}; {listing(self.concept.values)}>"

    def _annotate(self, answers: Any, spans: Any, keep_order: bool) -> None:
        parts = [self.inputs.parts(row) for row in range(len(self))] if self.inputs.is_text else None
        marks = build_marks(parts, len(self), answers, spans)
        if self.pair and not keep_order:
            marks, notes = align_pair_answers(marks, self.pair, self.concept)
            self.notes += notes
        self._set_marks(marks)

    def _set_marks(self, marks: list[Marks]) -> None:
        self.inputs = replace(self.inputs, marks=marks)
        if self.placebo is not None:  # A placebo has the same answers, but spans do not apply to its text.
            self.placebo = replace(self.placebo, marks=[replace(row_marks, spans={}) for row_marks in marks])


def _optional_column(name: str, cells: Any, rows: int) -> Column | None:
    return None if cells is None else Column.of(name, cells, rows)
