"""`Subject`: a model and how to call it. It holds settings, and passes each job to the module that does it.

| Job | Module |
|---|---|
| Validating the settings | `settings.py` |
| Calling a predictor | `predictors/runner.py` |
| Loading and setting up a network | `network_setup.py` |
| Activations, edits and generation | `sessions.py` |
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from claimcard.core import optional
from claimcard.core.constants import names_a_function
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.core.user_code import model_from_function
from claimcard.model.binding import inputs_and_pairs
from claimcard.model.interface import Interface, check_answers_given, check_settings
from claimcard.model.runner import Predictor, PredictorRunner, is_network


class Subject:
    """A model and how to call it. The model is left exactly as it was found.

    Args:
        module: An `nn.Module`, which runs on its own device and in its own dtype. Or a predictor: a scikit-learn
            estimator, a booster, a transformers pipeline, a CrossEncoder, or a function from a batch to outputs. A
            predictor can only be audited, screened and asked to `predict`, and none of that needs PyTorch.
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
        score: Callable[[Any], Any] | None = None,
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
        if not (is_network(module) or isinstance(module, Predictor)):
            module = Predictor(module)
        check_answers_given(answers)
        self.interface = Interface(
            module,
            tokenizer,
            preprocess,
            tuple(answers or ()),
            score,
            chat=chat or bool(chat_template_kwargs),
            chat_template_kwargs={} if chat_template_kwargs is None else chat_template_kwargs,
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
        self.output_is_assumed = output is None
        if self.is_predictor:
            self.name: str = module.name
            self.output = output
        else:
            self.interface = optional.network_backend().set_up(self.interface, judge)
            self.name = optional.network_backend().name_of(self.module)
            self.output = output or optional.network_backend().assumed_output(self.interface)

    @classmethod
    def load(
        cls,
        source: str | PathLike[str],
        *,
        device: Any = None,
        dtype: Any = None,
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
        if not names_a_function(source):
            subject = cls(
                optional.network_backend().pretrained(source, device, dtype, revision, trust_remote_code), **options
            )
        else:
            model, *rest = model_from_function(source)
            subject = model.configured(**options) if isinstance(model, Subject) else cls(model, *rest, **options)
            if not subject.is_predictor:
                optional.network_backend().place(subject.module, device, dtype)
            elif dtype or device not in (None, "cpu"):
                raise InputError(f"{source} gives no PyTorch module, so it has no device or dtype. Leave them out.")

        # The name goes on the card, which should not show where a user keeps their files.
        subject.name = Path(source).name if Path(source).is_absolute() else source
        subject.interface.trust_remote_code = trust_remote_code
        if any(isinstance(answer, str) for answer in subject.answers):
            subject.interface.load_tokenizer()  # A missing tokenizer is refused now, and not in the middle of an audit.
        return subject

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

    def sibling(self, model: Any) -> "Subject":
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
        _check_is_a_network(self)
        return optional.network_backend().sibling(self, model)

    @property
    def module(self) -> Any:
        return self.interface.module

    @property
    def is_predictor(self) -> bool:
        """Whether the model can only be called, and so has no sites."""
        return self.interface.is_predictor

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
        _check_is_a_network(self)
        return optional.network_backend().sites(self, inputs)

    def capture(
        self, inputs: Any, sites: Iterable[Site | str], *, pool: bool = True, edits: Iterable[Any] = ()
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
        _check_is_a_network(self)
        return optional.network_backend().capture(self, inputs, sites, pool, edits)

    def run(self, inputs: Any, edits: Iterable[Any], *, grad: bool = False) -> Any:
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
        _check_is_a_network(self)
        return optional.network_backend().run(self, inputs, edits, grad)

    def predict(self, inputs: Any) -> Any:
        """Run the model without edits.

        Args:
            inputs: `Examples`, or any form of inputs that it takes.

        Returns:
            The outputs, `[n, outputs]`, as `run` gives them: a tensor, or a NumPy array if PyTorch is not installed.

        Raises:
            InputError: If the model fails on the inputs, or its scores cannot be found in what it returns.

        Examples:
            >>> language_model.predict(sentences).shape  # A logit for each answer.
            torch.Size([80, 2])
        """
        if self.is_predictor:
            taken, _ = inputs_and_pairs(self.interface, inputs)
            scores = PredictorRunner(self.interface, taken, self.output).predict(taken)
            return optional.torch().from_numpy(scores) if optional.has_torch() else scores
        return self.run(inputs, [()])[0]

    def generate(
        self, text: Any, edits: Iterable[Any] = (), *, max_new_tokens: int | None = None, **options: Any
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
        _check_is_a_network(self)
        return optional.network_backend().generate(self, text, edits, max_new_tokens, options)


def as_subject(model: Any, or_predictor: bool = False) -> Subject:
    subject = model if isinstance(model, Subject) else Subject(model)
    if not or_predictor:
        _check_is_a_network(subject)
    return subject


def check_uses_cache(subject: Subject) -> None:
    """For an audit whose user asked for a cache."""
    if subject.interface.cache and subject.is_predictor:
        raise InputError(
            "An audit of a predictor cannot use a cache: nothing would show that the model had changed since its "
            "outputs were kept. Leave out cache= (--cache), or cache the outputs inside your own function."
        )


def _check_is_a_network(subject: Subject) -> None:
    if subject.is_predictor:
        raise InputError(
            "This model can only be called, so it has no sites to capture, edit, scan or probe. "
            "cc.audit(model, examples) judges it by its outputs. For anything else, pass a PyTorch module."
        )
