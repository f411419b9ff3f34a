"""The table that some inputs were taken from. Only the model can tell which of its columns it takes."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property

from claimcard.core.errors import InputError
from claimcard.data.column_types import TypedColumns
from claimcard.data.tables import Table


@dataclass(frozen=True, eq=False)
class Source:
    """Loaded when it is first needed, which for a model of texts is never.

    Attributes:
        load: Gives every column that the model may have. The label and the ids are never among them.
        optional: The columns that also have a role, as the concept or a named group.
        withheld: The names of the label's and the ids' columns.
        on_request: The columns that only a model that names them is given, such as a CSV file's row numbers.
        is_from_a_file: Whether the titles may be spelled otherwise than the model's, and the container is ours.
        is_one_numeric_column: Whether the inputs are texts such as years, which a model without a tokenizer takes as
            numbers.
        text_problem: Why the column `text` or `image` is not the inputs, which a model that takes no table is told.
    """

    load: Callable[[], TypedColumns]
    optional: tuple[Hashable, ...] = ()
    withheld: tuple[Hashable, ...] = ()
    on_request: tuple[Hashable, ...] = ()
    is_from_a_file: bool = False
    is_one_numeric_column: bool = False
    text_problem: InputError | None = None

    @classmethod
    def of(cls, table: Table) -> "Source":
        return cls(lambda: TypedColumns(table))

    @cached_property
    def columns(self) -> TypedColumns:
        return self.load()

    @property
    def table(self) -> Table:
        return self.columns.table
