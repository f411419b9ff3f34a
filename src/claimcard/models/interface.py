"""A model together with the settings for calling it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Protocol, TypeAlias

from claimcard.core import optional
from claimcard.core.arrays import is_torch
from claimcard.core.errors import InputError

USUAL_SAMPLES = 4


class ScoresReplies(Protocol):
    """A judge, with what a card calls it."""

    name: str

    def __call__(self, replies: Sequence[str]) -> list[float]: ...

    def truncates(self, reply: str) -> bool: ...


@dataclass
class Interface:
    """A model, and what it takes to call it. `Subject` documents the fields that the user sets.

    Attributes:
        module: A PyTorch module, or a `Predictor`.
        lender: For a further checkpoint, the first model, whose tokenizer or processor stands in if this one has none.
        is_noisy: Whether a network is known to give different outputs for the same input. Nothing in it is then probed.
        label_classes: The class of each label that the model's `predict` has given so far.
    """

    module: Any
    tokenizer: Any = None
    preprocess: Callable[[Any], Any] | None = None
    answers: tuple[str | int, ...] = ()
    score: Callable[[Any], Any] | None = None
    chat: bool = False
    batch_size: int | None = None
    engine: str = "auto"
    memory: float | None = None
    cache: str | PathLike[str] | None = None
    generate: int | None = None
    judge: ScoresReplies | None = None
    temperature: float = 0.0
    samples: int | None = None
    truncate: int | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    lender: Any = None
    is_noisy: bool = False
    label_classes: dict[Any, int] = field(default_factory=dict, compare=False)

    @property
    def is_predictor(self) -> bool:
        """Whether the model can only be called."""
        return not is_torch(self.module, "torch.nn.Module")

    @property
    def replies_per_input(self) -> int:
        # A second sample is needed to tell the concept's effect from chance.
        return max(self.samples or USUAL_SAMPLES, 2) if self.temperature else 1

    def reads_text(self) -> bool:
        if self.tokenizer is not None or self.preprocess is not None:
            return True
        return not self.is_predictor and optional.network_backend().is_pretrained(self.module)

    def load_tokenizer(self) -> Any:
        if self.tokenizer is None:
            self.tokenizer = getattr(self.preprocess, "tokenizer", None)
        if self.tokenizer is None:
            self.tokenizer = self.load_companion("tokenizer")
        return self.tokenizer

    def load_companion(self, what: str) -> Any:
        """The `tokenizer`, `image processor` or `processor` that was saved with the model."""
        if self.is_predictor:
            raise InputError(f"This model can only be called, so it has no {what}. It is given the inputs themselves.")
        return optional.network_backend().companion(self, what)


# A piece of work is a function of a worker's own model. The results come back in the order of the pieces.
Work: TypeAlias = Callable[[Interface], Any]
OnWorkers: TypeAlias = Callable[[Iterable[Work]], Iterable[Any]]


def is_processor(preprocess: Any) -> bool:
    """Whether this is a Hugging Face processor of both images and texts."""
    return hasattr(preprocess, "image_processor") and hasattr(preprocess, "tokenizer")
