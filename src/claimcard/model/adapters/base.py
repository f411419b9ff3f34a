"""What an adapter tells of a model that can only be called. The base class is the adapter for a plain function."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from claimcard.core.arrays import Flags
from claimcard.data.tables import Table
from claimcard.model.scores import Scores, inferred_kind, scores_of


class Adapter:
    """A function from a batch to outputs. A subclass overrides what its library declares.

    Attributes:
        method: What gives the scores, for the card.
        takes_tables: Whether a table may be tried where the inputs also have a column of texts.
        takes_numpy: Whether a tensor is passed as a NumPy array.
        truncates: Whether it has a tokenizer that `truncate` can be passed to.
        positive: Of two classes, the one that a threshold is about.
        includes_threshold: Whether a score that equals the threshold gets the positive decision.
        scores_are_final: Whether no softmax or sigmoid follows the scores, so that a threshold is on them as they are.
        declares_types: Whether every column is either one of its `categories` or a number.
    """

    method = "calls of the function"
    takes_tables = True
    takes_numpy = False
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
        """The columns that the model was fitted on, in order, if it knows their names."""
        return None

    @property
    def dropped_columns(self) -> Collection[str]:
        """Those of its `columns` that it drops unread, and runs without."""
        return ()

    def categories(self, table: Table) -> dict[str, Sequence[Any]]:
        """The values that the model knows in each categorical column of a table that has its `columns`."""
        return {}

    def spelling(self, title: str) -> str:
        """A column's title as the model's library stores it."""
        return title

    def prepared(self, table: Table) -> Table:
        """The table in a form that the library takes, with the same values."""
        return table

    def call(self, batch: Any) -> Any:
        return self.model(batch)

    def truncating(self, length: int | None) -> "Adapter":
        """The same model, with its texts cut to so many tokens."""
        return self

    def truncated_rows(self, texts: Sequence[Any]) -> int:
        return 0

    def scores(self, result: Any, rows: int) -> Scores:
        """What `call` returned, as `[rows, outputs]`."""
        return scores_of(result, rows)

    @property
    def decides(self) -> bool:
        """Whether the model makes decisions of its own, besides its scores."""
        return False

    def labels(self, batch: Any, scores: Scores) -> Any:
        """`[rows, labels]`: those decisions, as the model gives them."""
        return None

    def decisions(self, labels: Any, scores: Scores, known: dict[Any, int]) -> Flags | None:
        """`[rows, outputs]`, from the labels of all the batches. `known` is as for `decisions_from`."""
        return None

    def kind(self, scores: Scores, decisions: Flags | None) -> str:
        """The kind of output, from the outputs on all the examples."""
        return inferred_kind(scores)

    @property
    def scale(self) -> str | None:
        """What the scores are, in words, if their kind does not say it."""
        return None
