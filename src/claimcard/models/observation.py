"""What an audit needs of any model in order to judge it by its outputs. Everything here is NumPy."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Protocol

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.operating_point import OperatingPoint
from claimcard.core.outputs import Outputs
from claimcard.data.rows import Rows
from claimcard.models.subject import Subject

HALF_PRECISION = ("float16", "bfloat16")


class OutputRunner(Protocol):
    """A model with its inputs, run without edits. `rows` index those inputs, and may repeat."""

    def outputs(self, rows: Indices) -> Floats:
        """The raw outputs, `[rows, outputs]`."""

    def predict(self, inputs: Rows) -> Floats:
        """The raw outputs on other inputs of the same form."""

    def own_decisions(self, rows: Indices) -> Flags | None:
        """`[rows, outputs]`: what the model's own `predict` gives, if it has that method."""

    def in_float32(self, rows: Indices) -> Floats | None:
        """A 16-bit model's raw outputs when it computes in float32. None if it cannot."""


class ReceivedInputs(Protocol):
    """The inputs as the model receives them.

    Attributes:
        tokens: Each row's token `ids`, and whether it `is_cut`. None unless claimcard tokenizes the inputs.
        shapes: A number for each row, the same for rows of the same shape.
        continued: Whether the model is scored on what it would write next.
    """

    @property
    def tokens(self) -> Sequence[Any] | None: ...

    @property
    def tokenizer(self) -> Any: ...

    @property
    def shapes(self) -> Indices: ...

    @property
    def continued(self) -> bool: ...

    def digests(self, rows: Indices) -> list[Hashable]:
        """A hash of what the model receives for each row."""


class ModelFacts(Protocol):
    """What is known of a model and its inputs without running it again."""

    subject: Subject
    fingerprint_of: str

    @property
    def inputs(self) -> ReceivedInputs: ...

    @property
    def weights(self) -> str:
        """A fingerprint of the weights, or of the outputs, as `fingerprint_of` says."""

    @property
    def revision(self) -> str | None: ...

    @property
    def dtype(self) -> str:
        """The floating-point type that the model computes in, such as `float32`."""

    @property
    def epsilon(self) -> float:
        """The machine epsilon of that type."""

    @property
    def engine(self) -> str:
        """How the model has been run, for the card."""

    @property
    def answer_lengths(self) -> Indices | None:
        """`[rows, answers]`, in tokens. None unless they differ between rows."""

    def check_answers(self) -> None:
        """Refuse a language model that has no outcome to score."""

    def outputs(self, raw: Floats, point: OperatingPoint) -> Outputs:
        """How to read the unedited outputs, `[rows, outputs]`, as logits and decisions."""

    def notes(self, outputs: Outputs, raw: Floats) -> Iterator[str]:
        """What a card should say of that reading."""

    def replies(self, rows: Sequence[int]) -> list[str]:
        """What the unedited model wrote for these rows, if written replies are the outcome."""
