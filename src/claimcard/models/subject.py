"""A model and how to call it."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core.arrays import Indices
from claimcard.core.choices import DTYPE_NAMES, ENGINES, names_a_function
from claimcard.core.edits import Edit, as_runs
from claimcard.core.errors import InputError, first_line, listing
from claimcard.core.outputs import OUTPUT_KINDS
from claimcard.core.site import Site
from claimcard.data.examples import Examples, as_numbers
from claimcard.data.inputs import Inputs
from claimcard.models import huggingface
from claimcard.models.borrowing import borrowed, is_placed, placement, unwrapped
from claimcard.models.calling import Interface, blamed_on_the_user
from claimcard.models.inputs.encoding import Encoded
from claimcard.models.inputs.samples import sample_inputs
from claimcard.models.inspect.default_sites import default_sites
from claimcard.models.loading.functions import load_function
from claimcard.models.loading.siblings import interface_of_sibling
from claimcard.models.precision import cast
from claimcard.models.running.generation import generate
from claimcard.models.running.session import Session

DTYPES = {name: getattr(torch, spellings[0]) for name, spellings in DTYPE_NAMES.items()}


class Subject:
    """Any `nn.Module`, ready to be captured and edited. The module is left exactly as it was found.

    Args:
        module: The model. It runs on its own device and in its own dtype.
        tokenizer: For texts. A Hugging Face model's own is loaded unless one is given.
        output: What the model returns: `logits`, `binary_logit`, `probabilities`, `multilabel` or `value`.
        answers: For a language model, the continuations (or token ids) to compare. Mind the leading space.
        preprocess: Turns a batch (a list of texts or of PIL images, or a tensor) into what the model takes.
        score: Turns what the model returns into `[examples, outputs]`. Needed if it returns several sets of scores.
        chat: Whether to put each text in the tokenizer's chat template, as the user's turn.
        batch_size: Rows in a batch. Chosen from the size of the activations unless given.
        engine: `auto` shares work between edits where that matches plain hooks. `plain` never does.
        memory: The budget for states, in GB. Past its share, they are kept in temporary files. 2 unless given.
        cache: A folder that keeps an audit's finished work, from which an interrupted one resumes.

    Attributes:
        last_engine: How the edits of the latest call were run.
    """

    def __init__(
        self,
        module: nn.Module,
        tokenizer: Any = None,
        *,
        output: str | None = None,
        answers: Sequence[str | int] | None = None,
        preprocess: Callable[[Any], Any] | None = None,
        score: Callable[[Any], Tensor] | None = None,
        chat: bool = False,
        batch_size: int | None = None,
        engine: str = "auto",
        memory: float | None = None,
        cache: str | PathLike[str] | None = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"The model is a {type(module).__name__}. Pass an nn.Module, or use Subject.load(name).")
        if output not in (None, *OUTPUT_KINDS):
            raise InputError(f"Unknown output kind {output!r}. Use one of {listing(OUTPUT_KINDS)}.")
        if isinstance(answers, str) or not all(isinstance(a, str | int) and a != "" for a in answers or ()):
            raise InputError(f"answers is {answers!r}. Pass several texts or token ids, such as (' is', ' are').")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size is {batch_size}. Give 1 or more.")
        if engine not in ENGINES:
            raise InputError(f"Unknown engine {engine!r}. Use 'auto' or 'plain'.")
        if memory is not None and not (isinstance(memory, Real) and 0 < memory < math.inf):
            raise InputError(f"memory is {memory!r}. Give a positive number of gigabytes.")
        self.module = module = unwrapped(module)
        _check_takes_answers(module, answers or ())
        self.last_engine = ""
        self.output = output or ("logits" if answers else None if score else huggingface.declared_output(module))
        self.name = huggingface.source_of(module) or type(module).__name__
        self.interface = Interface(
            module, tokenizer, preprocess, tuple(answers or ()), score, chat, batch_size, engine, memory, cache
        )

    @classmethod
    def load(
        cls,
        source: str | PathLike[str],
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        **options: Any,
    ) -> "Subject":
        """Load a Hugging Face name, a folder, or `file.py:function`. Weights are read from safetensors only.

        Args:
            source: The name, folder or function. A function takes no arguments, and returns a module, a
                `(module, tokenizer)` or a `Subject`.
            device: CUDA where there is one, unless given. `auto` spreads the model over devices, through accelerate.
            dtype: `fp32`, `fp64`, `bf16` or `fp16`. Unless it is given, a name or folder loads as float32, and a
                function's model stays as it is. What transformers keeps in float32 stays so.
            revision: A branch, tag or commit of a Hugging Face name, for the model and its tokenizer or processor.
            trust_remote_code: Whether to run code that comes with the model.
            options: Those of `Subject`.
        """
        source = fspath(source)
        precision: Any = DTYPES.get(dtype, getattr(torch, dtype, dtype)) if isinstance(dtype, str) else dtype
        if precision is not None and precision not in DTYPES.values():
            raise InputError(f"Unknown dtype {dtype!r}. Use one of {listing(DTYPES)}.")
        if names_a_function(source):
            subject = cls._from_function(source, options)
            if precision is not None:
                cast(subject.module, precision)
        else:
            subject = cls(
                huggingface.load_model(
                    source, precision or torch.float32, revision, trust_remote_code, device == "auto"
                ),
                **options,
            )
        try:
            if device != "auto" and (device or not is_placed(subject.module)):
                subject.module.to(device or ("cuda" if torch.cuda.is_available() else None))
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"Cannot use the device {device!r} ({first_line(error)}). Try 'cpu'.") from error
        subject.name = Path(source).name if Path(source).is_absolute() else source
        subject.interface.trust_remote_code = trust_remote_code
        if any(isinstance(answer, str) for answer in subject.answers):
            subject.interface.load_tokenizer()
        return subject

    @classmethod
    def _from_function(cls, source: str, options: dict[str, Any]) -> "Subject":
        function = load_function(source)
        with blamed_on_the_user(f"Calling {source} failed", "It must take no arguments. Call it alone to see where."):
            made = function()
        if isinstance(made, Subject):
            return made.configured(**options)
        return cls(*made, **options) if isinstance(made, tuple) else cls(made, **options)

    def configured(self, **options: Any) -> "Subject":
        """The same model, with those arguments of `Subject` replaced that are given and not empty."""
        settings = {**vars(self.interface), "output": self.output} | {
            key: value for key, value in options.items() if value or (value == 0 and value is not False)
        }
        trusted = settings.pop("trust_remote_code")
        lender = settings.pop("lender")
        other = Subject(**settings)
        other.name = self.name
        other.interface.trust_remote_code = trusted
        other.interface.lender = lender
        return other

    def sibling(self, model: "nn.Module | Subject | str | PathLike[str]") -> "Subject":
        """Another checkpoint, called in the same way as this one, but with its own tokenizer or image processor.

        Args:
            model: A module, or what `load` takes. If it was saved without a tokenizer or processor, it gets this
                one's. A `Subject` is returned as it is.
        """
        if isinstance(model, Subject):
            return model
        other = Subject(model) if isinstance(model, nn.Module) else self._load_alike(fspath(model))
        _check_takes_answers(other.module, self.answers)
        sibling = copy.copy(self)
        sibling.module = other.module
        sibling.name = other.name
        sibling.interface = interface_of_sibling(self.interface, other.interface, other.name)
        return sibling

    def _load_alike(self, source: str) -> "Subject":
        """Load another model on this one's devices, and in its dtype."""
        device, dtype = placement(self.module)
        is_spread = len(set(getattr(self.module, "hf_device_map", {}).values())) > 1
        trusted = self.interface.trust_remote_code
        if not names_a_function(source):
            return Subject.load(source, device="auto" if is_spread else device, dtype=dtype, trust_remote_code=trusted)
        other = Subject.load(source, device="auto" if is_placed(self.module) else device, trust_remote_code=trusted)
        # A function may have given its layers several dtypes on purpose, which a needless cast would undo.
        if dtype is not None and placement(other.module)[1] != dtype:
            cast(other.module, dtype)
        return other

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that was given, or else the model's own."""
        return self.interface.load_tokenizer()

    @property
    def answers(self) -> tuple[str | int, ...]:
        return self.interface.answers

    def __repr__(self) -> str:
        return f"<Subject: {self.name}>"

    def sites(self, inputs: Any = None) -> list[Site]:
        """The default sites, found by running the model on a few of these inputs, or on a made-up one."""
        with opened(self, sample_inputs(self.interface) if inputs is None else inputs) as session:
            return default_sites(session)

    def capture(
        self, inputs: Any, sites: Iterable[Site | str], *, pool: bool = True, edits: Iterable[Edit] = ()
    ) -> dict[Any, Tensor]:
        """Each site's states as `[n, d]`, keyed as the sites were given.

        Several positions are averaged, leaving out special tokens. `pool=False` gives `[n, positions, d]`.
        `edits` act together during the pass.
        """
        named = {site: Site.parse(site) for site in ([sites] if isinstance(sites, Site | str) else sites)}
        with opened(self, inputs) as session:
            states = session.capture(list(set(named.values())), pool=pool, under=as_runs([edits])[0])
        return {given: states[site] for given, site in named.items()}

    def run(self, inputs: Any, edits: Iterable[Edit | Iterable[Edit]], *, grad: bool = False) -> Tensor:
        """The outputs under each item of `edits`, as `[len(edits), n, outputs]`.

        An item is an edit, or a tuple of edits that act together; `()` is the unedited run. With answers, the outputs
        are their logits, or their log-probabilities if any has several tokens. `grad=True` keeps gradients to the
        edits' tensors.
        """
        runs = as_runs(edits)
        with opened(self, inputs, grad=grad) as session:
            return session.run(runs)

    def predict(self, inputs: Any) -> Tensor:
        """The unedited outputs, as `[n, outputs]`."""
        return self.run(inputs, [()])[0]

    def generate(self, text: Any, edits: Iterable[Edit] = (), *, max_new_tokens: int = 20, **options: Any) -> Any:
        """Continue a prompt, or each of a list, with `edits` (`Erase`, `Add`) in force.

        A prompt is a text, `(image, text)`, token ids, or with `chat` `(system, user)`. A bare site covers every token,
        `@last` the prompt's last and all new ones, and an index one token of the prompt. It is greedy unless `options`
        say otherwise. `num_return_sequences` gives a list for each prompt, and `return_dict_in_generate` the model's
        own result.
        """
        return generate(self.module, partial(opened, self), text, edits, max_new_tokens=max_new_tokens, **options)


def _check_takes_answers(module: nn.Module, answers: Sequence[str | int]) -> None:
    """A classifier has no next token. Only one that reads no text can take numbers, which pick some of its classes."""
    if not answers or not huggingface.is_classifier(module):
        return
    config = huggingface.config_of(module)
    picks_classes = all(isinstance(answer, int) and 0 <= answer < config.num_labels for answer in answers)
    if picks_classes and "input_ids" not in huggingface.parameters_of(module):
        return
    raise InputError(
        f"This model is a classifier, whose outputs are its classes ({listing(config.id2label.values())}). Answers "
        "are the words that a language model might write next. Leave out the answers (--answer)."
    )


def as_subject(model: "nn.Module | Subject") -> Subject:
    return model if isinstance(model, Subject) else Subject(model)


@contextmanager
def opened(subject: Subject, inputs: Any, pair: Indices | None = None, grad: bool = False) -> Iterator[Session]:
    """Borrow the model, and make the inputs ready for it once."""
    if isinstance(inputs, Examples):
        inputs = inputs if subject.interface.reads_text() else as_numbers(inputs)
        inputs, pair = inputs.inputs, inputs.pair.codes if inputs.pair else None
    with borrowed(subject.module, grad):
        session = Session(Encoded(subject.interface, Inputs.of(inputs), pair))
        try:
            yield session
        except KeyboardInterrupt:
            session.close()
            raise
        session.close()
        subject.last_engine = session.engine.description
