"""A model with the settings for calling it, and the validation of those settings."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral, Real
from os import PathLike
from typing import Any, Protocol, TypeAlias

from claimcard.core import optional
from claimcard.core.arrays import is_torch
from claimcard.core.constants import ENGINES
from claimcard.core.errors import InputError, listing
from claimcard.model.memo import Memo
from claimcard.model.outputs import OUTPUT_KINDS

DEFAULT_SAMPLES = 4
MAX_SAMPLES = 1000


class ReplyJudge(Protocol):
    """Scores generated replies. `name` identifies the judge on a card."""

    name: str

    def __call__(self, replies: Sequence[str]) -> list[float]: ...

    def truncates(self, reply: str) -> bool: ...


@dataclass
class Interface:
    """A model and the settings for calling it. `Subject` documents the fields that the user sets.

    Attributes:
        module: A PyTorch module, or a `Predictor`.
        fallback_module: For a sibling checkpoint, the original model, whose tokenizer or processor is the fallback.
        is_noisy: Whether a network is known to return different outputs for the same input. If so, its activations are
            not analysed.
        label_classes: The class index of each label that the model's `predict` has returned so far.
        workspace: What may be reused between calls, while the model is known not to change.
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
    judge: ReplyJudge | None = None
    temperature: float = 0.0
    samples: int | None = None
    truncate: int | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    fallback_module: Any = None
    is_noisy: bool = False
    label_classes: dict[Any, int] = field(default_factory=dict, compare=False)
    workspace: "Workspace | None" = field(default=None, compare=False)

    @property
    def is_predictor(self) -> bool:
        """Whether the model can only be called."""
        return not is_torch(self.module, "torch.nn.Module")

    @property
    def has_custom_preprocess(self) -> bool:
        """Whether the user's own code, and not a Hugging Face processor, prepares the inputs."""
        return self.preprocess is not None and not is_processor(self.preprocess)

    @property
    def replies_per_input(self) -> int:
        # At least two samples are needed to separate the concept's effect from sampling noise.
        return max(self.samples or DEFAULT_SAMPLES, 2) if self.temperature else 1

    @property
    def memo(self) -> Memo | None:
        """The results of the earlier audits of this model in a suite, if any."""
        return self.workspace.memo if self.workspace and self.workspace.interface is self else None

    @property
    def call_settings(self) -> list[Any]:
        """The settings that can change a result, and that may differ between the audits of one loaded model."""
        generation = self.generate, self.temperature
        return [self.answers, self.chat, self.chat_template_kwargs, self.truncate, self.engine, *generation]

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
        """Load the `tokenizer`, `image processor` or `processor` that was saved with the model."""
        if self.is_predictor:
            raise InputError(f"This model can only be called, so it has no {what}. It receives the raw inputs.")
        return optional.network_backend().companion(self, what)


@dataclass(eq=False)
class Workspace:
    """What is reused between the calls of one audit or screen, during which the model does not change.

    Attributes:
        interface: The interface that it is valid for. A copy with another model or other settings must ignore it.
        trace: A network's trace.
        memo: The results of earlier audits of the same model, in a suite.
    """

    interface: Interface
    trace: Any = None
    memo: Memo | None = None


@contextmanager
def with_workspace(interface: Interface, memo: Memo | None = None) -> Iterator[None]:
    """Give the interface a workspace inside this block, unless it has one already."""
    before = interface.workspace
    if not (before and before.interface is interface):
        interface.workspace = Workspace(interface, memo=memo)
    try:
        yield
    finally:
        interface.workspace = before


Work: TypeAlias = Callable[..., Any]


class OnWorkers(Protocol):
    """Runs tasks in `count` worker processes, each of which has its own copy of the model."""

    @property
    def count(self) -> int: ...

    def __call__(self, tasks: Iterable[Work], state: Any = None) -> Iterable[Any]:
        """Return the results in order. A task is called with the worker's `Interface`, or its copy of a `state`."""

    def share(self, build: Callable[[Interface], Any]) -> Any:
        """Return a state, which a worker builds once from its `Interface`. `build` is sent only once."""


def is_processor(preprocess: Any) -> bool:
    """Whether this is a Hugging Face processor for both images and texts."""
    return hasattr(preprocess, "image_processor") and hasattr(preprocess, "tokenizer")


def check_answers_argument(answers: Any) -> None:
    if isinstance(answers, str) or not all(isinstance(answer, str | int) and answer != "" for answer in answers or ()):
        raise InputError(
            f"answers is {answers!r:.80}. Pass several texts or token ids, such as (' is', ' are'). Pass per-example "
            "answers to Examples."
        )


def check_settings(interface: Interface, output: str | None, judge: Any) -> None:
    is_for_language = interface.tokenizer is not None or interface.answers or interface.chat
    if interface.is_predictor and is_for_language:
        raise InputError(
            "tokenizer, answers and chat apply only to a PyTorch language model. This model receives raw texts, so "
            "leave them out."
        )
    if interface.truncate is not None or interface.chat_template_kwargs:
        _check_tokenizer_settings(interface)
    if output not in (None, *OUTPUT_KINDS):
        raise InputError(f"Unknown output kind {output!r}. Use one of {listing(OUTPUT_KINDS)}.")
    if interface.batch_size is not None and interface.batch_size < 1:
        raise InputError(f"batch_size is {interface.batch_size}. Give 1 or more.")
    if interface.engine not in ENGINES:
        raise InputError(f"Unknown engine {interface.engine!r}. Use 'auto' or 'plain'.")
    if interface.memory is not None and not (isinstance(interface.memory, Real) and 0 < interface.memory < math.inf):
        raise InputError(f"memory is {interface.memory!r}. Give a positive number of gigabytes.")
    if judge is not None or interface.generate is not None or interface.temperature or interface.samples is not None:
        _check_generation(interface, output, judge)


def _check_tokenizer_settings(interface: Interface) -> None:
    length = interface.truncate
    if length is not None and (not isinstance(length, Integral) or isinstance(length, bool) or length < 1):
        raise InputError(f"truncate is {length!r}. Give the number of tokens to keep, such as 512.")
    can_truncate = interface.is_predictor and interface.module.adapter.truncates and length
    if interface.has_custom_preprocess or (interface.is_predictor and not can_truncate):
        name = "chat_template_kwargs" if length is None else "truncate"
        raise InputError(
            f"{name} is passed to a tokenizer, and here your own code prepares the inputs. Apply it in that code, and "
            f"leave out {name}."
        )


def _check_generation(interface: Interface, output: str | None, judge: Any) -> None:
    if not (callable(judge) or (isinstance(judge, str) and judge)):
        raise InputError("Generated replies need a judge (--judge): a function of the reply, or a classifier's name.")
    if not isinstance(interface.generate, Integral) or isinstance(interface.generate, bool) or interface.generate < 1:
        raise InputError("Set the maximum number of tokens in a reply, as in generate=32 (--generate 32).")
    if interface.is_predictor:
        raise InputError("Only a Hugging Face causal language model can generate. Leave out generate and judge.")
    if interface.answers or interface.score or output not in (None, "value"):
        raise InputError("With a judge, the outcome is the judge's numeric score. Leave out answers, score and output.")
    if not (isinstance(interface.temperature, Real) and 0 <= interface.temperature < math.inf):
        raise InputError(f"temperature is {interface.temperature!r}. Give 0 for greedy replies, or more to sample.")
    if interface.samples is not None and not interface.temperature:
        raise InputError("Greedy replies are the same each time. Give a temperature, or leave out samples.")
    samples = interface.samples
    if samples is not None and not (isinstance(samples, Integral) and 2 <= samples <= MAX_SAMPLES):
        raise InputError(
            f"samples is {samples!r}. Give 2 or more, to estimate sampling noise, and at most {MAX_SAMPLES:,}."
        )
