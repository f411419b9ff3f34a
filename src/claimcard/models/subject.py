"""A model and how to call it."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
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
from claimcard.models.calling import Interface
from claimcard.models.care import borrowed, is_placed, placement, unwrapped
from claimcard.models.defaults import default_sites
from claimcard.models.encoding import Encoded
from claimcard.models.generation import generate
from claimcard.models.loading import load_function
from claimcard.models.samples import sample_inputs
from claimcard.models.session import Session

DTYPES = {name: getattr(torch, spellings[0]) for name, spellings in DTYPE_NAMES.items()}


class Subject:
    """Any `nn.Module`, ready to be captured and edited. The module is left exactly as it was found.

    Args:
        module: The model. It runs on its own device and in its own dtype.
        tokenizer: For texts. A Hugging Face model's own is loaded unless one is given.
        output: What the model returns: `logits`, `binary_logit`, `probabilities`, `multilabel` or `value`.
        answers: For a language model, the continuations (or token ids) to compare. Mind the leading space.
        preprocess: Turns a batch (a list of texts or of PIL images, or a tensor) into what the model takes.
        score: Turns what the model returns into `[examples, outputs]`.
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
        """Load a Hugging Face name, a folder, or `file.py:function`. `options` are those of `Subject`.

        The function takes no arguments, and returns a module, a `(module, tokenizer)` or a `Subject`. Hugging Face
        weights are read from safetensors only, and as float32 unless `dtype` says otherwise. The model goes to CUDA
        where there is one, unless `device` says otherwise: `auto` spreads it over the devices, through accelerate.
        """
        source = fspath(source)
        precision: Any = DTYPES.get(dtype, getattr(torch, dtype, dtype)) if isinstance(dtype, str) else dtype
        if precision is not None and precision not in DTYPES.values():
            raise InputError(f"Unknown dtype {dtype!r}. Use one of {listing(DTYPES)}.")
        if names_a_function(source):
            subject = cls._from_function(source, options)
        else:
            subject = cls(
                huggingface.load_model(
                    source, precision or torch.float32, revision, trust_remote_code, device == "auto"
                ),
                **options,
            )
        try:
            if device != "auto" and (device or not is_placed(subject.module)):
                subject.module.to(device or ("cuda" if torch.cuda.is_available() else None), precision)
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
        try:
            made = function()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Calling {source} failed ({first_line(error)}). It must take no arguments.") from error
        if isinstance(made, Subject):
            return made.configured(**options)
        return cls(*made, **options) if isinstance(made, tuple) else cls(made, **options)

    def configured(self, **options: Any) -> "Subject":
        """The same model, with those arguments of `Subject` replaced that are given and not empty."""
        settings = {**vars(self.interface), "output": self.output} | {
            key: value for key, value in options.items() if value or (value == 0 and value is not False)
        }
        trusted = settings.pop("trust_remote_code")
        other = Subject(**settings)
        other.name, other.interface.trust_remote_code = self.name, trusted
        return other

    def sibling(self, model: "nn.Module | Subject | str | PathLike[str]") -> "Subject":
        """Another checkpoint, given as a module or a name, that is called in the same way as this one."""
        if isinstance(model, Subject):
            return model
        sibling = copy.copy(self)
        if isinstance(model, nn.Module):
            other = Subject(model)
        else:
            device, dtype = placement(self.module)
            other = Subject.load(model, device=device, dtype=dtype, trust_remote_code=self.interface.trust_remote_code)
        sibling.module, sibling.name = other.module, other.name
        sibling.interface = replace(self.interface, module=other.module)
        return sibling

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
        """Continue a text with `edits` in force. Greedy unless `options`, which go to `generate`, say otherwise."""
        return generate(self.module, partial(opened, self), text, edits, max_new_tokens=max_new_tokens, **options)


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
