"""The base class of predictor adapters, which is also the adapter for a plain function."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from claimcard.core.arrays import Flags
from claimcard.data.tables import Table
from claimcard.model.scores import Scores, inferred_kind, scores_of


class Adapter:
    """Adapts a function from a batch to outputs. A subclass overrides whatever its library declares.

    Attributes:
        method: The source of the scores, as shown on the card.
        accepts_tables: Whether to try a table when the inputs also have a text column.
        needs_numpy: Whether tensors are converted to NumPy arrays before the call.
        truncates: Whether the model has a tokenizer that `truncate` can be passed to.
        positive: With two classes, the index of the class that a threshold applies to.
        includes_threshold: Whether a score that equals the threshold gets the positive decision.
        scores_are_final: Whether no softmax or sigmoid follows the scores, so that a threshold applies to them
            directly.
        declares_types: Whether every column is either in `categories` or numeric.
    """

    method = "calls of the function"
    accepts_tables = True
    needs_numpy = False
    truncates = False
    positive = 1
    includes_threshold = False
    scores_are_final = False
    declares_types = False

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def name(self) -> str:
        name = getattr(self.model, "__name__", type(self.model).__name__)
        return "a function" if name == "<lambda>" else name

    @cached_property
    def columns(self) -> list[str] | None:
        """The names of the columns that the model was fitted on, in order, if it stores them."""
        return None

    @property
    def dropped_columns(self) -> Collection[str]:
        """The `columns` that the model drops without reading, and can run without."""
        return ()

    def categories(self, table: Table) -> dict[str, Sequence[Any]]:
        """Return the model's known values for each categorical column of a table that has its `columns`."""
        return {}

    def spelling(self, title: str) -> str:
        """Return a column name as the model's library stores it."""
        return title

    def prepared(self, table: Table) -> Table:
        """Return the table in a form that the library accepts, with the same values."""
        return table

    def call(self, batch: Any) -> Any:
        return self.model(batch)

    def truncating(self, length: int | None) -> "Adapter":
        """Return an adapter for the same model that truncates texts to `length` tokens."""
        return self

    def truncated_rows(self, texts: Sequence[Any]) -> int:
        return 0

    def scores(self, result: Any, rows: int) -> Scores:
        """Convert the result of `call` to `[rows, outputs]`."""
        return scores_of(result, rows)

    @property
    def decides(self) -> bool:
        """Whether the model makes decisions of its own, besides its scores."""
        return False

    def labels(self, batch: Any, scores: Scores) -> Any:
        """Return the model's own decisions as it reports them, `[rows, labels]`."""
        return None

    def decisions(self, labels: Any, scores: Scores, known: dict[Any, int]) -> Flags | None:
        """Convert the labels of all the batches to `[rows, outputs]`. `known` is as for `decisions_from`."""
        return None

    def kind(self, scores: Scores, decisions: Flags | None) -> str:
        """Return the kind of output, given the outputs on all the examples."""
        return inferred_kind(scores)

    @property
    def scale(self) -> str | None:
        """A description of the scores, if their kind is not enough."""
        return None
