"""`Subject`: a model and the settings for calling it. It delegates each job to another module.

`interface.py` validates the settings, and `runner.py` calls predictors. `network/backend.py` loads networks, and
handles activations, edits and generation.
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
from claimcard.model.endpoint.endpoint import Endpoint
from claimcard.model.interface import Interface, check_answers_argument, check_settings
from claimcard.model.runner import Predictor, PredictorRunner, endpoint_of, is_network


class Subject:
    """A model and the settings for calling it. The model is never left modified.

    Args:
        module: An `nn.Module`, which runs on its own device and in its own dtype. Or a predictor: a scikit-learn
            estimator, a booster, a transformers pipeline, a CrossEncoder, an `Endpoint`, or a function from a batch
            to outputs. A predictor supports only audits, screens and `predict`, none of which needs PyTorch.
        tokenizer: The tokenizer for text inputs. By default, a Hugging Face model's own is loaded.
        output: What the model returns: `logits`, `binary_logit`, `probabilities`, `multilabel` or `value`.
        answers: For a language model, the continuations (or token ids) to compare. Include any leading space.
        preprocess: Turns a batch (a list of texts or of PIL images, a `DataFrame` or a tensor) into the model's input.
        score: Turns what the model returns into `[examples, outputs]`. Needed if it returns several sets of scores.
        chat: Whether to wrap each text in the tokenizer's chat template, as the user's turn.
        chat_template_kwargs: Extra arguments for `apply_chat_template`, such as `enable_thinking` or `tools`. They
            imply `chat=True`.
        truncate: The number of tokens that your deployment truncates texts to (the tokenizer's `max_length`).
        batch_size: The number of rows in a batch. By default it is chosen from the size of the activations.
        engine: `auto` shares computation between edits where the result matches plain hooks. `plain` never does.
        memory: The memory budget for activations, in GB (default 2, or up to half of a GPU's free memory). Those that
            exceed their share of it are recomputed, or stored in temporary files.
        cache: A folder that stores an audit's completed work, so that an interrupted audit can resume.
        generate: The maximum number of tokens in a reply. Setting it makes generated replies the outcome.
        judge: Scores a reply. It is a function from the text to a number, `file.py:function`, or the name of a text
            classifier, written as `name:LABEL` if it has more than two classes.
        temperature: If above 0, replies are sampled, with the same random numbers for both members of a pair.
        samples: The number of replies that an audit or a scan samples per input (default 4, minimum 2).

    Attributes:
        last_engine: How the edits in the most recent call were run.

    Raises:
        InputError: If `module` is not a model, a setting is invalid, or a text classifier is given answers.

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
        if cache and isinstance(module, Predictor) and isinstance(endpoint := module.adapter.model, Endpoint):
            module, cache = Predictor(endpoint._with_cache(cache)), None
        check_answers_argument(answers)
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
        if endpoint_of(self.interface) and (answers or judge or score or output or generate or temperature):
            raise InputError("An Endpoint has its own answers, judge and generation settings. Give them to it instead.")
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
        """Load a model from a Hugging Face name, a folder or `file.py:function`. Weights must be safetensors.

        Args:
            source: The name, folder or function. A function takes no arguments, and returns a module, a
                `(module, tokenizer)`, a predictor or a `Subject`.
            device: Defaults to CUDA if it is available. `auto` spreads the model over devices, using accelerate.
            dtype: `fp32`, `fp64`, `bf16` or `fp16`. By default, a name or folder loads as float32, or in its saved
                dtype if float32 would not fit, and a function's model is not converted. Modules that transformers keeps
                in float32 stay in float32.
            revision: A branch, tag or commit of a Hugging Face name, for the model and its tokenizer or processor.
            trust_remote_code: Whether to run code that comes with the model.
            options: Arguments of `Subject`.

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
                raise InputError(
                    f"{source} does not return a PyTorch module, so device and dtype do not apply. Leave them out."
                )

        # The name appears on the card, which should not reveal the user's absolute paths.
        subject.name = Path(source).name if Path(source).is_absolute() else source
        subject.interface.trust_remote_code = trust_remote_code
        if any(isinstance(answer, str) for answer in subject.answers):
            subject.interface.load_tokenizer()  # Fail on a missing tokenizer before an audit starts.
        return subject

    def configured(self, **options: Any) -> "Subject":
        """Return the same model with different settings.

        Args:
            options: Arguments of `Subject`. One that is None, False or empty keeps its current value.

        Returns:
            A new `Subject` that shares the module. This one is unchanged.

        Raises:
            InputError: If a setting is invalid.

        Examples:
            >>> language_model.configured(answers=[5, 6]).answers
            (5, 6)
        """
        settings: dict[str, Any] = vars(self.interface) | {"output": None if self.output_is_assumed else self.output}
        del settings["is_noisy"], settings["label_classes"], settings["workspace"]
        # Answers and a judge are alternative outcomes, so setting one clears the other.
        if options.get("judge"):
            settings |= {"answers": (), "output": None}
        elif options.get("answers") and self.interface.judge:
            settings |= {"generate": None, "judge": None, "temperature": 0.0, "samples": None, "output": None}
        for key, value in options.items():
            # Zero is passed on, so that `batch_size=0` raises an error instead of being ignored.
            if value or (value == 0 and value is not False):
                settings[key] = value
        trusted = settings.pop("trust_remote_code")
        fallback_module = settings.pop("fallback_module")
        other = Subject(**settings)
        other.name = self.name
        other.interface.trust_remote_code = trusted
        other.interface.fallback_module = fallback_module
        return other

    def sibling(self, model: Any) -> "Subject":
        """Wrap another checkpoint with this subject's settings, but its own tokenizer or image processor.

        Args:
            model: A module, or any source that `load` accepts. If it was saved without a tokenizer or processor, it
                uses this subject's. A `Subject` is returned unchanged.

        Returns:
            A `Subject` for that model. A model that is loaded here gets this subject's device and dtype.

        Raises:
            InputError: If the model cannot be loaded, or is incompatible with this subject's answers or tokenizer.

        Examples:
            >>> cc.Subject(model, output="value").sibling(torch.nn.Linear(4, 2)).output
            'value'
        """
        if isinstance(model, Subject):
            return model
        _check_is_network(self)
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
        """List the sites that an audit uses by default: each block's output, at the position that the head reads.

        Args:
            inputs: The model is run on a few of these. If omitted, a dummy input is built where possible.

        Returns:
            The sites, in execution order.

        Raises:
            InputError: If the model has no layers to audit, or inputs are needed and not given.

        Examples:
            >>> [str(site) for site in cc.Subject(model).sites(inputs)]
            ['1']
        """
        _check_is_network(self)
        return optional.network_backend().sites(self, inputs)

    def capture(
        self, inputs: Any, sites: Iterable[Site | str], *, pool: bool = True, edits: Iterable[Any] = ()
    ) -> dict[Any, Any]:
        """Capture the activations at the given sites.

        Args:
            inputs: `Examples`, or inputs in any form that `Examples` accepts.
            sites: Sites, or their text forms.
            pool: Whether to average over a site's positions, excluding special tokens.
            edits: Edits that are applied together during the forward pass.

        Returns:
            Each site's activations on the CPU, keyed as the sites were given: `[n, d]`, or `[n, positions, d]` without
            pooling. If unpooled texts differ in length, the value is a list of `[positions, d]` tensors.

        Raises:
            InputError: If a site is not in the model, or names a span that the inputs lack.

        Examples:
            >>> cc.Subject(model).capture(inputs, ["1"])["1"].shape
            torch.Size([400, 16])
        """
        _check_is_network(self)
        return optional.network_backend().capture(self, inputs, sites, pool, edits)

    def run(self, inputs: Any, edits: Iterable[Any], *, grad: bool = False) -> Any:
        """Run the model once for each item of `edits`, as in activation patching or ablation.

        Args:
            inputs: `Examples`, or inputs in any form that `Examples` accepts.
            edits: Each item is an edit, or a tuple of edits to apply together. `()` is the unedited run. `@diff` takes
                its pairs from `Examples`, or else from a patch in which rows are each other's donors.
            grad: Whether to track gradients with respect to the edits' tensors.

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
        _check_is_network(self)
        return optional.network_backend().run(self, inputs, edits, grad)

    def predict(self, inputs: Any) -> Any:
        """Run the model without edits.

        Args:
            inputs: `Examples`, or inputs in any form that `Examples` accepts.

        Returns:
            The outputs, `[n, outputs]`, as for `run`: a tensor, or a NumPy array if PyTorch is not installed.

        Raises:
            InputError: If the model fails on the inputs, or its scores cannot be found in what it returns.

        Examples:
            >>> language_model.predict(sentences).shape  # A logit for each answer.
            torch.Size([80, 2])
        """
        if self.is_predictor:
            rows, _ = inputs_and_pairs(self.interface, inputs)
            scores = PredictorRunner(self.interface, rows, self.output).predict(rows)
            return optional.torch().from_numpy(scores) if optional.has_torch() else scores
        return self.run(inputs, [()])[0]

    def generate(
        self, text: Any, edits: Iterable[Any] = (), *, max_new_tokens: int | None = None, **options: Any
    ) -> Any:
        """Continue a prompt with edits applied, as in activation steering.

        Args:
            text: A prompt, or a list of them, or `Examples`. A prompt is a text, a list of messages, `(image, text)`,
                token ids, or with `chat` `(system, user)`.
            edits: A site without a position covers every token, and `@last` covers the prompt's last token and all new
                ones. An index or a span refers only to the prompt. A donor is fed its recipient's new tokens, so that
                it has activations for them.
            max_new_tokens: The maximum number of tokens to add. Defaults to the model's generation config, or else 20.
            options: Passed to the model's own `generate`. They override its generation config, which otherwise applies,
                except that sampling is off unless they enable it.

        Returns:
            The continuation, or a list with one per prompt. With `num_return_sequences`, each prompt has a list. With
            `return_dict_in_generate`, the model's own result is returned.

        Raises:
            InputError: If the model is not a Hugging Face causal language model, or an edit cannot be applied during
                generation.

        Examples:
            >>> push = cc.Add("transformer.h.0@last", torch.ones(language_model.module.config.n_embd), dose=2)
            >>> language_model.generate("the food was", [push], max_new_tokens=3)
            '...'
        """
        _check_is_network(self)
        return optional.network_backend().generate(self, text, edits, max_new_tokens, options)


def as_subject(model: Any, or_predictor: bool = False) -> Subject:
    subject = model if isinstance(model, Subject) else Subject(model)
    if not or_predictor:
        _check_is_network(subject)
    return subject


def check_uses_cache(subject: Subject) -> None:
    """Raise an error if the user requested a cache for an audit that cannot use one."""
    if subject.interface.cache and subject.is_predictor:
        raise InputError(
            "An audit of a predictor cannot use a cache, because a change to the model could not be detected. Leave "
            "out cache= (--cache), or cache the outputs inside your own function."
        )


def _check_is_network(subject: Subject) -> None:
    if subject.is_predictor:
        raise InputError(
            "This model can only be called, so it has no sites to capture, edit, scan or probe. cc.audit(model, "
            "examples) tests its outputs. For anything else, pass a PyTorch module."
        )
