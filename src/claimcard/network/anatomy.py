"""Metadata about a model and its inputs that needs no further forward pass: output names, sites and shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.data.annotations import Answers, members_of
from claimcard.data.rows import Rows
from claimcard.model.outputs import OperatingPoint, Outputs, Prediction
from claimcard.model.subject import Subject
from claimcard.network import huggingface
from claimcard.network.default_sites import sites_after
from claimcard.network.edits import Run
from claimcard.network.engine.fast.sharing import are_per_token, has_causal_cache
from claimcard.network.engine.replies import ReplySession
from claimcard.network.engine.session import Session
from claimcard.network.inputs.truncation import truncation_of
from claimcard.network.inspection import nonlinearity_after
from claimcard.network.tracing.heads import attention_sites
from claimcard.network.tracing.hook_points import HookPoint, concatenated_heads
from claimcard.network.tracing.residual_stream import Sublayer, mlp_sites, sublayers


class NetworkFacts:
    """A network's `ModelFacts` and sites, derived from its session's trace without running the network again.

    Attributes:
        inputs: The encoded inputs, with their tokens and shapes.
        default_sites: The default sites, if they were computed.
    """

    fingerprint_of = "weights"

    def __init__(self, subject: Subject, session: Session, default_sites: Sequence[Site]) -> None:
        self.subject = subject
        self.inputs = session.encoded
        self.trace = session.trace
        self.default_sites = default_sites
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

    def outputs(self, raw: Floats, point: OperatingPoint) -> Outputs:
        """Describe how the unedited outputs, `[rows, outputs]`, map to logits and decisions."""
        interface = self.subject.interface
        if interface.temperature and point.is_given:
            raise InputError(
                "Sampled replies can cross a threshold by chance. Make the judge return 1 or 0, and leave out "
                "threshold and top. The audit then measures how often the judge returns 1."
            )
        self._session.needs_own_decisions = not point.is_given
        return network_outputs(
            self.subject, self.inputs.inputs, Prediction(raw, non_answers=self._session.non_answers), point
        )

    @property
    def answer_lengths(self) -> Indices | None:
        """Each answer's number of tokens, `[rows, answers]`, or None if the lengths are the same in every row."""
        inputs = self.inputs
        has_own_long_answers = inputs.inputs.has_answers and inputs.has_long_answers
        if self.subject.interface.judge or not has_own_long_answers or inputs.answer_sets is not None:
            return None
        lengths = np.array([[len(answer) for answer in inputs.answers_of(row)] for row in range(len(inputs))])
        return lengths if np.ptp(lengths, axis=0).any() else None

    def notes(self, outputs: Outputs, raw: Floats) -> Iterator[str]:
        """Yield the card's notes on how the outputs were computed."""
        interface = self.subject.interface
        if self._session.has_unusable_predict:
            yield (
                "The model's predict method does not accept the same inputs as forward, so its decisions were not "
                "tested."
            )
        if self.answer_lengths is not None:
            yield (
                "The answers differ in their number of tokens, and shorter answers are more likely for any text, so σ "
                "excludes the variation due to length. Answers of equal length give a more sensitive test."
            )
        yield from self._truncation_notes(len(raw))
        yield from self.dropped_path_notes()
        if interface.judge:
            config = self.inputs.generation_config
            decoding = f"by beam search with {config.num_beams} beams" if (config.num_beams or 1) > 1 else "greedily"
            if config.do_sample:
                decoding += ", although the model's generation config samples. To sample, give a temperature"
            if interface.temperature:
                decoding = (
                    f"at temperature {interface.temperature:g}, {interface.replies_per_input} times for each input and "
                    "with the same random numbers within a pair. Effects refer to the expected score"
                )
            yield (
                f"The output is the score that the judge {interface.judge.name!r} gives a reply, so this card covers "
                f"only what that judge detects. Replies have up to {interface.generate} tokens, and were generated "
                f"{decoding}."
            )

    def _truncation_notes(self, rows: int) -> Iterator[str]:
        inputs = self.inputs
        truncation = truncation_of(inputs.interface) if inputs.tokens and inputs.inputs.is_text else None
        if truncation and (untruncated := np.count_nonzero(inputs.lengths[:rows] > truncation.max_length)):
            yield (
                f"The tokenizer was saved to truncate at {truncation.max_length} tokens. {untruncated:,} longer "
                "text(s) fit the model and were not truncated, as in transformers. If your deployment truncates them, "
                f"pass truncate={truncation.max_length} (--truncate)."
            )

    def replies(self, rows: Sequence[int]) -> list[str]:
        """Return the unedited model's replies for these rows, or an empty list if the outcome is not a reply."""
        session = self._session
        return [session.unedited[row].text for row in rows] if isinstance(session, ReplySession) else []

    @property
    def predicts_next_token(self) -> bool:
        """Whether the outputs are a subset of a causal language model's next-token logits."""
        is_causal = huggingface.is_causal_lm(self.subject.module)
        return bool(self.inputs.tokens) and is_causal and not self.inputs.interface.score

    @property
    def engine(self) -> str:
        """A description of the engine paths used for edits so far."""
        return self._session.engine.description

    def dropped_path_notes(self) -> Iterator[str]:
        """Yield a note on each fast path that has not matched plain hooks."""
        for path, reason in self._session.engine.refusals.items():
            yield f"The fast path {path!r} was dropped for some passes ({reason}). This affects speed but not accuracy."

    def at(self, site: Site) -> HookPoint:
        """Resolve a site to its hook point, which has its width, number of positions and layout."""
        return self._session.hook_point(site)

    def has_per_token_states(self, site: Site) -> bool:
        point = self.at(site)
        is_non_text = site.path in self.inputs.decoder_paths | self.inputs.non_text_paths
        return point.is_sequence and point.positions == self.trace.tokens and not is_non_text

    def sites_after(self, site: Site, known: Sequence[Site]) -> list[Site]:
        """Return a few sites between `site` and the output, preferring the `known` and default sites."""
        return sites_after(self._session, site, [*known, *self.default_sites])

    def rescue_sites(self, site: Site, known: Sequence[Site]) -> list[Site]:
        """Like `sites_after`, but only sites with non-trivial computation both before and after them."""
        return sites_after(self._session, site, [*known, *self.default_sites], require_computation=True)

    def attention_sites(self) -> list[Site]:
        return attention_sites(self.trace)

    def mlp_sites(self) -> list[Site]:
        return mlp_sites(self.trace)

    def sublayers(self) -> list[Sublayer]:
        return sublayers(self.trace)

    def concatenated_heads(self, attention: Site) -> tuple[Site, int]:
        """Return the site with an attention module's concatenated heads, and the width of one head."""
        return concatenated_heads(self.trace, attention)

    def nonlinearity_after(self, site: Site) -> str | None:
        """Return the name of the activation function applied directly to a site, if any."""
        return nonlinearity_after(self.trace, self.at(site))

    def recomputed_fraction(self, site: Site) -> float:
        """Estimate the fraction of a forward pass that an edit at this site must recompute."""
        trace, point = self.trace, self.at(site)
        if not self._session.engine.fast_paths:
            return 1.0
        remaining_layers = 1 - point.time / trace.module_calls[0].end
        one_token = site.position == "last" and has_causal_cache(trace) and are_per_token(trace, [point])
        if one_token:
            return remaining_layers / trace.length * self.plain_row_cost
        spared = trace.findings.get("one token")
        return max(remaining_layers - (spared.share_of(trace) if spared else 0), 0)

    @property
    def plain_row_cost(self) -> float:
        """The cost of running a row alone, relative to its cost in the first pass, where it may share prefixes."""
        sharing = self._session.engine.sharing
        return float(self.inputs.lengths.sum() / sharing.computed_tokens) if sharing.is_possible else 1.0

    @property
    def rerun_fraction(self) -> float:
        """Estimate the fraction of a row's first pass that is repeated whenever the row is edited."""
        engine = self._session.engine
        if engine.sharing.is_possible:
            return 1 - engine.sharing.kept_fraction
        return 0.0 if engine.kept.sites else 1.0

    def check(self, runs: Sequence[Run]) -> None:
        """Reject edits that do not fit their sites, or whose subspace was fitted on other weights."""
        self._session.check(runs, 1)

    def check_hook(self, site: Site, hook: str) -> None:
        """Reject a site that is not the hook point where an autoencoder was trained."""
        self._session.check_hook(site, hook)

    def check_answers(self) -> None:
        if self.inputs.continued:
            check_outcome_defined(self.subject, self.inputs.inputs)


def check_outcome_defined(subject: Subject, inputs: Rows) -> None:
    """Check that a language model has an outcome to measure: answers, a score function or a judge."""
    interface = subject.interface
    if len(subject.answers) < 2 and not (inputs.has_answers or interface.score or interface.judge):
        raise InputError(
            "Auditing a language model needs at least two answers: --answer ' is' --answer ' are', or Subject(..., "
            "answers=(' is', ' are')). Alternatively, give each example its own answers, or score replies with a "
            "judge."
        )


def network_outputs(subject: Subject, inputs: Rows, first: Prediction, point: OperatingPoint) -> Outputs:
    """Describe a network's outputs, given its prediction on all the inputs."""
    is_a_probability = point.threshold is not None and 0 < point.threshold < 1
    if is_a_probability and subject.output_is_assumed and huggingface.has_unstated_scale(subject.module):
        raise InputError(
            "This model has one output, and does not state whether a sigmoid follows, as it does in a pipeline or a "
            "CrossEncoder. Specify what the threshold applies to: output='binary_logit' (--output binary_logit) for "
            "the probability, or output='value' for the raw score."
        )
    kind = subject.output or ("logits" if inputs.has_answers else None)
    outputs = Outputs.of(first.scores, kind, output_names(subject, inputs))
    return replace(outputs, non_answers=first.non_answers).at(point, first.scores)


def output_names(subject: Subject, inputs: Rows) -> list[str] | None:
    """Return a language model's answers, or the class names in the model's configuration."""
    if subject.interface.judge:
        return ["the judge's score"]
    answers: Answers = subject.answers
    if inputs.marks and inputs.has_answers:
        answers = inputs.marks[0].answers
        if members_of(answers) != answers or any(marks.answers != answers for marks in inputs.marks):
            return [f"answer {number}" for number in range(1, len(answers) + 1)]
    if answers:
        return [str(answer) for answer in answers]
    labels = getattr(huggingface.config_of(subject.module), "id2label", None)
    return [str(labels[key]) for key in sorted(labels)] if labels else None
