"""What is known of a model and its inputs without running it again: its names, its sites and their shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.data.rows import Rows
from claimcard.model.outputs import OperatingPoint, Outputs, Prediction
from claimcard.model.subject import Subject
from claimcard.network import huggingface
from claimcard.network.default_sites import sites_after
from claimcard.network.edits import Run
from claimcard.network.engine.fast.prefix import has_a_prefix_to_share
from claimcard.network.engine.replies import ReplySession
from claimcard.network.engine.session import Session
from claimcard.network.inputs.truncation import truncation_of
from claimcard.network.inspection import nonlinearity_after
from claimcard.network.tracing.heads import attention_sites
from claimcard.network.tracing.hook_names import Sublayer, sublayers
from claimcard.network.tracing.hook_points import HookPoint, heads_side_by_side


class Anatomy:
    """A network's `ModelFacts` and its sites, from the trace that was taken when it was opened. Nothing here runs it.

    Attributes:
        inputs: The inputs as the model takes them, with their tokens and shapes.
        usual_sites: The default sites, if they were looked for.
    """

    fingerprint_of = "weights"

    def __init__(self, subject: Subject, session: Session, usual_sites: Sequence[Site]) -> None:
        self.subject = subject
        self.inputs = session.encoded
        self.trace = session.trace
        self.usual_sites = usual_sites
        self._session = session

    @property
    def weights(self) -> str:
        """A fingerprint of the weights."""
        return self._session.fingerprint

    @property
    def revision(self) -> str | None:
        return huggingface.revision_of(self.subject.module)

    @property
    def dtype(self) -> str:
        return str(self.inputs.dtype or torch.float32).removeprefix("torch.")

    @property
    def epsilon(self) -> float:
        return torch.finfo(self.inputs.dtype or torch.float32).eps

    @property
    def output_names(self) -> list[str] | None:
        return output_names(self.subject, self.inputs.inputs)

    def outputs(self, raw: Floats, point: OperatingPoint) -> Outputs:
        """How to read the unedited outputs, `[rows, outputs]`, as logits and decisions."""
        interface = self.subject.interface
        if interface.temperature and point.is_given:
            raise InputError(
                "Sampled replies cross a cut-off by chance. Have the judge return 1 or 0, and leave out threshold and "
                "top: the audit is then about how often it returns 1."
            )
        self._session.needs_own_decisions = not point.is_given
        return network_outputs(
            self.subject, self.inputs.inputs, Prediction(raw, non_answers=self._session.non_answers), point
        )

    @property
    def answer_lengths(self) -> Indices | None:
        """`[rows, answers]`, in tokens. None unless they differ between rows."""
        inputs = self.inputs
        if self.subject.interface.judge or not (inputs.inputs.has_answers and inputs.has_long_answers):
            return None
        lengths = np.array([[len(answer) for answer in inputs.answers_of(row)] for row in range(len(inputs))])
        return lengths if np.ptp(lengths, axis=0).any() else None

    def notes(self, outputs: Outputs, raw: Floats) -> Iterator[str]:
        """What a card should say of that reading."""
        interface = self.subject.interface
        if self._session.has_unusable_predict:
            yield "The model's predict does not take the inputs of its forward, so its decisions were not tested."
        if self.answer_lengths is not None:
            yield (
                "The answers differ in their number of tokens, and a shorter one is more likely whatever the text. So "
                "σ leaves out the spread that those lengths explain. Answers of one length make a sharper test."
            )
        yield from self._about_saved_truncation(len(raw))
        if interface.judge:
            config = self.inputs.generation_config
            how = f"by beam search with {config.num_beams} beams" if (config.num_beams or 1) > 1 else "greedily"
            if config.do_sample:
                how += ", although the model's generation config samples. To sample, give a temperature"
            if interface.temperature:
                how = (
                    f"at temperature {interface.temperature:g}, {interface.replies_per_input} times for each input "
                    "and with the same random numbers within a pair. Effects are those on the expected score"
                )
            yield (
                f"The output is the score that the judge {interface.judge.name!r} gives a reply, so this card is about "
                f"what that judge notices. Replies have up to {interface.generate} tokens, and were written {how}."
            )

    def _about_saved_truncation(self, rows: int) -> Iterator[str]:
        inputs = self.inputs
        truncation = truncation_of(inputs.interface) if inputs.tokens and inputs.inputs.is_text else None
        if truncation and (whole := np.count_nonzero(inputs.lengths[:rows] > truncation.max_length)):
            yield (
                f"The tokenizer was saved to truncate at {truncation.max_length} tokens. {whole:,} longer text(s) fit "
                f"the model and went in whole, as they do in transformers. If your deployment cuts them, pass "
                f"truncate={truncation.max_length} (--truncate)."
            )

    def replies(self, rows: Sequence[int]) -> list[str]:
        """What the unedited model wrote for these rows, if written replies are the outcome."""
        session = self._session
        return [session.unedited[row].text for row in rows] if isinstance(session, ReplySession) else []

    @property
    def predicts_next_token(self) -> bool:
        """Whether the outputs are some of a causal language model's logits, so that there are others to look at."""
        is_causal = huggingface.is_causal_lm(self.subject.module)
        return bool(self.inputs.tokens) and is_causal and not self.inputs.interface.score

    @property
    def engine(self) -> str:
        """The paths on which edits have been run so far."""
        return self._session.engine.description

    @property
    def dropped_fast_paths(self) -> dict[str, str]:
        """Each fast path that did not match plain hooks, with the reason."""
        return self._session.engine.refusals

    def at(self, site: Site) -> HookPoint:
        """A site's width, its number of positions and its layout."""
        return self._session.hook_point(site)

    def has_a_state_for_each_token(self, site: Site) -> bool:
        point = self.at(site)
        holds_no_text = site.path in self.inputs.decoder_paths | self.inputs.non_text_paths
        return point.is_sequence and point.positions == self.trace.tokens and not holds_no_text

    def sites_after(self, site: Site, known: Sequence[Site]) -> list[Site]:
        """A few sites between this one and the output. Those that are `known`, and the usual ones, come first."""
        return sites_after(self._session, site, [*known, *self.usual_sites])

    def rescue_sites(self, site: Site, known: Sequence[Site]) -> list[Site]:
        """The same, among those with real computation both before and after them."""
        return sites_after(self._session, site, [*known, *self.usual_sites], amid_computation=True)

    def attention_sites(self) -> list[Site]:
        return attention_sites(self.trace)

    def sublayers(self, needs_all: bool = True) -> list[Sublayer]:
        return sublayers(self.trace, needs_all)

    def heads_side_by_side(self, attention: Site) -> tuple[Site, int]:
        """The site that holds all the heads of an attention module, and the width of one."""
        return heads_side_by_side(self.trace, attention)

    def nonlinearity_after(self, site: Site) -> str | None:
        """The name of the activation function that reads a site directly, if one does."""
        return nonlinearity_after(self.trace, self.at(site))

    def share_of_a_pass(self, site: Site) -> float:
        """About how much of a forward pass an edit at this site repeats."""
        trace, point = self.trace, self.at(site)
        if not self._session.engine.fast_paths:
            return 1.0
        remaining_layers = 1 - point.time / trace.module_calls[0].end
        one_token = site.position == "last" and has_a_prefix_to_share(trace, [point])
        return remaining_layers / trace.length if one_token else remaining_layers

    def check(self, runs: Sequence[Run]) -> None:
        """Refuse edits that do not fit their sites, or whose subspace belongs to other weights."""
        self._session.check(runs, 1)

    def check_hook(self, site: Site, hook: str) -> None:
        """Refuse a site that is not at the hook where an autoencoder was trained."""
        self._session.check_hook(site, hook)

    def check_answers(self) -> None:
        if self.inputs.continued:
            check_has_an_outcome(self.subject, self.inputs.inputs)


def check_has_an_outcome(subject: Subject, inputs: Rows) -> None:
    """For a language model."""
    interface = subject.interface
    if len(subject.answers) < 2 and not (inputs.has_answers or interface.score or interface.judge):
        raise InputError(
            "A language model's audit compares at least two answers. Name them: --answer ' is' --answer ' are', or "
            "Subject(..., answers=(' is', ' are')). Or give each example its own, or have a judge score its replies."
        )


def network_outputs(subject: Subject, inputs: Rows, first: Prediction, point: OperatingPoint) -> Outputs:
    """How to read a network's outputs, from those on all the inputs."""
    is_a_probability = point.threshold is not None and 0 < point.threshold < 1
    if is_a_probability and subject.output_is_assumed and huggingface.has_unstated_scale(subject.module):
        raise InputError(
            "This model has one output, and does not state whether a sigmoid follows, as it does in a pipeline or a "
            "CrossEncoder. Say what the threshold is on: output='binary_logit' (--output binary_logit) for the "
            "probability, or output='value' for the raw score."
        )
    kind = subject.output or ("logits" if inputs.has_answers else None)
    outputs = Outputs.of(first.scores, kind, output_names(subject, inputs))
    return replace(outputs, non_answers=first.non_answers).at(point, first.scores)


def output_names(subject: Subject, inputs: Rows) -> list[str] | None:
    """A language model's answers, or the class names in a configuration."""
    if subject.interface.judge:
        return ["the judge's score"]
    answers = subject.answers
    if inputs.marks and inputs.has_answers:
        answers = inputs.marks[0].answers
        if any(marks.answers != answers for marks in inputs.marks):
            return [f"answer {number}" for number in range(1, len(answers) + 1)]
    if answers:
        return [str(answer) for answer in answers]
    labels = getattr(huggingface.config_of(subject.module), "id2label", None)
    return [str(labels[key]) for key in sorted(labels)] if labels else None
