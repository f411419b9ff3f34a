"""A model and how to call it: the public door to capturing states, running edits and generating.

A `Subject` only holds settings. Each call borrows the model, opens a `Session` on the inputs, and gives the model back
as it was.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.arrays import Indices
from claimcard.core.choices import names_a_function
from claimcard.core.edits import Edit, Run, as_runs
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.data.examples import Examples
from claimcard.data.rows import Rows
from claimcard.models import huggingface
from claimcard.models.borrowing import borrowed, is_placed, placement, unwrapped
from claimcard.models.calling import Interface, blamed_on_the_user
from claimcard.models.devices import chosen_device, move
from claimcard.models.inputs.chat import checked_template_kwargs
from claimcard.models.inputs.encoding import Encoded
from claimcard.models.inputs.samples import sample_inputs
from claimcard.models.inspect.default_sites import default_sites
from claimcard.models.judging import Judge
from claimcard.models.loading.functions import load_function
from claimcard.models.loading.siblings import interface_of_sibling
from claimcard.models.precision import cast, dtype_named
from claimcard.models.predictors.predictor import Predictor, is_network
from claimcard.models.predictors.runner import NO_INSIDE, PredictorRunner
from claimcard.models.running import generation
from claimcard.models.running.replies import session_for
from claimcard.models.running.session import Session
from claimcard.models.settings import check_answers_given, check_settings, check_takes_answers
from claimcard.models.taking.binding import as_taken, taken_by


class Subject:
    """Any `nn.Module`, ready to be captured and edited. The module is left exactly as it was found.

    Args:
        module: The model. It runs on its own device and in its own dtype. It may also be a predictor: a scikit-learn
            estimator, a booster, a transformers pipeline, a CrossEncoder, or a function from a batch to outputs. A
            predictor can only be audited, screened and asked to `predict`.
        tokenizer: For texts. A Hugging Face model's own is loaded unless one is given.
        output: What the model returns: `logits`, `binary_logit`, `probabilities`, `multilabel` or `value`.
        answers: For a language model, the continuations (or token ids) to compare. Mind the leading space.
        preprocess: Turns a batch (a list of texts or of PIL images, a `DataFrame` or a tensor) into the model's input.
        score: Turns what the model returns into `[examples, outputs]`. Needed if it returns several sets of scores.
        chat: Whether to put each text in the tokenizer's chat template, as the user's turn.
        chat_template_kwargs: Further arguments of `apply_chat_template`, such as `enable_thinking` or `tools`. They
            turn `chat` on.
        truncate: The number of tokens that your deployment cuts longer texts to, as the tokenizer's `max_length`.
        batch_size: Rows in a batch. Chosen from the size of the activations unless given.
        engine: `auto` shares work between edits where that matches plain hooks. `plain` never does.
        memory: The budget for states, in GB. Past its share, they are kept in temporary files. 2 unless given.
        cache: A folder that keeps an audit's finished work, from which an interrupted one resumes.
        generate: To make written replies the outcome: the most tokens that a reply may have.
        judge: Scores a reply. It is a function from its text to a number, `file.py:function`, or the name of a text
            classifier, as `name:LABEL` if that has over two classes.
        temperature: Above 0, replies are sampled, and a pair's members get the same random numbers.
        samples: How many replies an audit or a scan samples for each input: 4 unless given, and at least 2.

    Attributes:
        last_engine: How the edits of the latest call were run.

    Raises:
        InputError: If `module` is no model, a setting is not valid, or a text classifier is given answers.

    Examples:
        >>> subject = cc.Subject(model, output="logits", batch_size=64)
        >>> subject.predict(inputs).shape
        torch.Size([400, 2])
    """

    def __init__(
        self,
        module: Any,
        tokenizer: Any = None,
        *,
        output: str | None = None,
        answers: Sequence[str | int] | None = None,
        preprocess: Callable[[Any], Any] | None = None,
        score: Callable[[Any], Tensor] | None = None,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        truncate: int | None = None,
        batch_size: int | None = None,
        engine: str = "auto",
        memory: float | None = None,
        cache: str | PathLike[str] | None = None,
        generate: int | None = None,
        judge: Callable[[str], Any] | str | None = None,
        temperature: float = 0.0,
        samples: int | None = None,
    ) -> None:
        if not is_network(module):
            module = Predictor(module)
        check_answers_given(answers)
        self.module = module = unwrapped(module)
        template_kwargs = checked_template_kwargs(chat_template_kwargs)
        self.interface = Interface(
            module,
            tokenizer,
            preprocess,
            tuple(answers or ()),
            score,
            chat=chat or bool(template_kwargs),
            chat_template_kwargs=template_kwargs,
            truncate=truncate,
            batch_size=batch_size,
            engine=engine,
            memory=memory,
            cache=cache,
            generate=generate,
            temperature=temperature,
            samples=samples,
        )
        check_settings(self.interface, output, judge)
        self.last_engine = ""
        self.output = output
        self.output_is_assumed = output is None
        if judge is not None:
            self.interface.judge = judge if isinstance(judge, Judge) else Judge(judge)
            self.output = "value"
        elif output is None and answers:
            self.output = "logits"
        elif output is None and not score:  # A configuration says nothing of what `score` returns.
            self.output = huggingface.declared_output(module)
        self.name = huggingface.source_of(module) or type(module).__name__
        if isinstance(module, Predictor):
            self.name = module.name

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
                `(module, tokenizer)`, a predictor or a `Subject`.
            device: CUDA where there is one, unless given. `auto` spreads the model over devices, through accelerate.
            dtype: `fp32`, `fp64`, `bf16` or `fp16`. Unless it is given, a name or folder loads as float32, or as it
                was saved if that would not fit. A function's model stays as it is.
                What transformers keeps in float32 stays so.
            revision: A branch, tag or commit of a Hugging Face name, for the model and its tokenizer or processor.
            trust_remote_code: Whether to run code that comes with the model.
            options: Those of `Subject`.

        Returns:
            The model as a `Subject`, named after its source.

        Raises:
            InputError: If the source cannot be found or loaded, or the device or dtype cannot be used.

        Examples:
            >>> language_model.module.save_pretrained("tiny")
            >>> cc.Subject.load("tiny", device="cpu", tokenizer=language_model.tokenizer)
            <Subject: tiny>
        """
        source = fspath(source)
        precision = dtype_named(dtype)
        if names_a_function(source):
            subject = cls._from_function(source, options)
            if isinstance(subject.module, Predictor) and (dtype or device not in (None, "cpu")):
                raise InputError(f"{source} gives no PyTorch module, so it has no device or dtype. Leave them out.")
            if precision is not None:
                cast(subject.module, precision)
            move(subject.module, device)
        else:
            module = huggingface.load_model(source, precision, revision, trust_remote_code, chosen_device(device))
            subject = cls(module, **options)

        # The name goes on the card, which should not show where a user keeps their files.
        subject.name = Path(source).name if Path(source).is_absolute() else source
        subject.interface.trust_remote_code = trust_remote_code
        if any(isinstance(answer, str) for answer in subject.answers):
            subject.interface.load_tokenizer()  # A missing tokenizer is refused now, and not in the middle of an audit.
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
        """The same model, called in another way.

        Args:
            options: Arguments of `Subject`. One that is None, False or empty keeps its present value.

        Returns:
            A new `Subject` that shares the module. This one is unchanged.

        Raises:
            InputError: If a setting is not valid.

        Examples:
            >>> language_model.configured(answers=[5, 6]).answers
            (5, 6)
        """
        settings: dict[str, Any] = vars(self.interface) | {"output": None if self.output_is_assumed else self.output}
        del settings["is_noisy"], settings["label_classes"]
        # Answers and a judge are two kinds of outcome, and the one that is given now takes the other's place.
        if options.get("judge"):
            settings |= {"answers": (), "output": None}
        elif options.get("answers") and self.interface.judge:
            settings |= {"generate": None, "judge": None, "temperature": 0.0, "samples": None, "output": None}
        for key, value in options.items():
            # A zero is passed on, so that `batch_size=0` is refused and not ignored.
            if value or (value == 0 and value is not False):
                settings[key] = value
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

        Returns:
            A `Subject` for that model. One that is loaded here gets this one's device and dtype.

        Raises:
            InputError: If the model cannot be loaded, or this one's answers or tokenizer do not fit it.

        Examples:
            >>> cc.Subject(model, output="value").sibling(torch.nn.Linear(4, 2)).output
            'value'
        """
        if isinstance(model, Subject):
            return model
        other = Subject(model) if isinstance(model, nn.Module) else self._load_alike(fspath(model))
        check_takes_answers(other.module, self.answers)
        sibling = copy.copy(self)
        sibling.module = other.module
        sibling.name = other.name
        sibling.interface = interface_of_sibling(self.interface, other.interface, other.name)
        return sibling

    def _load_alike(self, source: str) -> "Subject":
        """Load another model on this one's devices, and in its dtype."""
        device, dtype = placement(self.module)
        is_spread = bool(getattr(self.module, "hf_device_map", None)) or is_placed(self.module)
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
        """The sites that an audit uses by default: each block's output, at the position that the model's head reads.

        Args:
            inputs: The model is run on a few of these. Without them, an input is made up where that is possible.

        Returns:
            The sites, in the order in which they run.

        Raises:
            InputError: If the model has no layers to audit, or inputs are needed and not given.

        Examples:
            >>> [str(site) for site in cc.Subject(model).sites(inputs)]
            ['1']
        """
        _check_has_an_inside(self)
        with opened(self, sample_inputs(self.interface) if inputs is None else inputs) as session:
            return default_sites(session)

    def capture(
        self, inputs: Any, sites: Iterable[Site | str], *, pool: bool = True, edits: Iterable[Edit] = ()
    ) -> dict[Any, Any]:
        """Read the activations at some sites.

        Args:
            inputs: `Examples`, or any form of inputs that it takes.
            sites: Sites, or their text forms.
            pool: Whether to average over a site's positions, leaving out special tokens.
            edits: Edits that act together during the pass.

        Returns:
            Each site's states on the CPU, keyed as the sites were given: `[n, d]`, or `[n, positions, d]` unpooled.
            Unpooled texts that differ in their number of positions give a list, with `[positions, d]` for each.

        Raises:
            InputError: If a site is not in the model, or names a span that the inputs lack.

        Examples:
            >>> cc.Subject(model).capture(inputs, ["1"])["1"].shape
            torch.Size([400, 16])
        """
        if isinstance(sites, Site | str):
            sites = [sites]
        parsed = {given: Site.parse(given) for given in sites}
        (run,) = as_runs([edits])
        with opened(self, inputs, _pairs_in([run])) as session:
            states = session.capture(list(set(parsed.values())), pool=pool, under=run, ragged=True)
        return {given: states[site] for given, site in parsed.items()}

    def run(self, inputs: Any, edits: Iterable[Edit | Iterable[Edit]], *, grad: bool = False) -> Tensor:
        """Run the model once for each item of `edits`, as in activation patching or ablation.

        Args:
            inputs: `Examples`, or any form of inputs that it takes.
            edits: Each item is an edit, or a tuple of edits that act together. `()` is the unedited run. `@diff` takes
                its pairs from `Examples`, or else from a patch whose donors are each other's.
            grad: Whether to keep gradients to the edits' tensors.

        Returns:
            The outputs, `[len(edits), n, outputs]`. With answers they are the answers' logits, or their
            log-probabilities if any has several tokens. With a judge they are its scores of the replies.

        Raises:
            InputError: If an edit does not fit its site or the inputs, or the model fails on the inputs.

        Examples:
            >>> clean, pushed = cc.Subject(model).run(inputs, [(), cc.Add("1", torch.ones(16))])
            >>> pushed.shape
            torch.Size([400, 2])
        """
        runs = as_runs(edits)
        with opened(self, inputs, _pairs_in(runs), grad) as session:
            return session.run(runs)

    def predict(self, inputs: Any) -> Tensor:
        """Run the model without edits.

        Args:
            inputs: `Examples`, or any form of inputs that it takes.

        Returns:
            The outputs, `[n, outputs]`, as `run` gives them.

        Raises:
            InputError: If the model fails on the inputs, or its scores cannot be found in what it returns.

        Examples:
            >>> language_model.predict(sentences).shape  # A logit for each answer.
            torch.Size([80, 2])
        """
        if isinstance(self.module, Predictor):
            taken, _ = _as_taken(self, inputs)
            return PredictorRunner(self.interface, taken, self.output).predict(taken)
        return self.run(inputs, [()])[0]

    def generate(
        self, text: Any, edits: Iterable[Edit] = (), *, max_new_tokens: int | None = None, **options: Any
    ) -> Any:
        """Continue a prompt with edits in force, as in activation steering.

        Args:
            text: A prompt, or a list of them, or `Examples`. A prompt is a text, a list of messages, `(image, text)`,
                token ids, or with `chat` `(system, user)`.
            edits: A bare site covers every token, and `@last` the prompt's last and all new ones. An index or a span
                lies in the prompt alone. A donor is fed its recipient's new tokens, so that it has states for them.
            max_new_tokens: The most tokens to add. By default that of the model's generation config, or else 20.
            options: Passed to the model's own `generate`. They go before its generation config, which otherwise
                applies, except that nothing is sampled unless they ask for it.

        Returns:
            The continuation, or a list with one for each prompt. `num_return_sequences` gives a list for each prompt,
            and `return_dict_in_generate` the model's own result.

        Raises:
            InputError: If this is no Hugging Face causal language model, or an edit cannot act during generation.

        Examples:
            >>> push = cc.Add("transformer.h.0@last", torch.ones(language_model.module.config.n_embd), dose=2)
            >>> language_model.generate("the food was", [push], max_new_tokens=3)
            '...'
        """
        _check_has_an_inside(self)
        (run,) = as_runs([edits])
        open_session = partial(opened, self, pair=_pairs_in([run]))
        return generation.generate(self.module, open_session, text, run, max_new_tokens=max_new_tokens, **options)


def _pairs_in(runs: Sequence[Run]) -> Indices | None:
    """Each row's pair, if all the patches at `@diff` exchange the same two rows."""
    lists = [edit.donors for edit in chain(*runs) if edit.site.position == "diff" and edit.donors is not None]
    if not lists or any(not np.array_equal(donors, lists[0]) for donors in lists):
        return None
    donors = lists[0]
    rows = np.arange(len(donors))
    are_mutual = donors.max() < len(donors) and (donors[donors] == rows).all() and (donors != rows).all()
    return np.minimum(rows, donors) if are_mutual else None


def as_subject(model: Any, or_predictor: bool = False) -> Subject:
    subject = model if isinstance(model, Subject) else Subject(model)
    if not or_predictor:
        _check_has_an_inside(subject)
    return subject


def is_predictor(subject: Subject) -> bool:
    """Whether the model can only be called."""
    return isinstance(subject.module, Predictor)


def check_uses_cache(subject: Subject) -> None:
    """For an audit whose user asked for a cache."""
    if subject.interface.cache and is_predictor(subject):
        raise InputError(
            "An audit of a predictor cannot use a cache: nothing would show that the model had changed since its "
            "outputs were kept. Leave out cache= (--cache), or cache the outputs inside your own function."
        )


def _check_has_an_inside(subject: Subject) -> None:
    if is_predictor(subject):
        raise InputError(NO_INSIDE)


def _as_taken(subject: Subject, inputs: Any) -> tuple[Rows, Indices | None]:
    """Inputs or examples in the form that the model takes, with each row's pair if they have any."""
    if not isinstance(inputs, Examples):
        return as_taken(subject.interface, Rows.of(inputs)), None
    examples = taken_by(subject.interface, inputs)
    return examples.inputs, examples.pair.codes if examples.pair else None


@contextmanager
def opened(subject: Subject, inputs: Any, pair: Indices | None = None, grad: bool = False) -> Iterator[Session]:
    """Borrow the model, and make the inputs ready for it once."""
    _check_has_an_inside(subject)
    taken, own_pair = _as_taken(subject, inputs)
    if pair is not None and len(pair) != len(taken):
        pair = None  # They came from a patch with the wrong number of donors, which the session refuses.
    with borrowed(subject.module, grad):
        session = session_for(Encoded(subject.interface, taken, pair if own_pair is None else own_pair))
        try:
            yield session
        except KeyboardInterrupt:  # Finished work is kept, so that the audit can resume.
            session.close()
            raise
        session.close()
        subject.last_engine = session.engine.description
