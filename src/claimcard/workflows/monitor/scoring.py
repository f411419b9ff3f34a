"""Running a fitted monitor: on inputs, with a pass that stops at its site, or attached to the user's own passes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Flags, Floats, to_floats
from claimcard.core.errors import InputError
from claimcard.data.rows import Rows
from claimcard.evidence.alarms import LinearScorer, is_flagged
from claimcard.model.binding import inputs_and_pairs
from claimcard.model.cache import key_of
from claimcard.model.interface import Interface
from claimcard.model.subject import Subject, as_subject
from claimcard.network.forward import StopPass
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inputs.validation import SAMPLE_TEXT
from claimcard.network.state_guard import evaluation_mode, fingerprint
from claimcard.workflows.monitor.pooling import Pass, Pool, watching
from claimcard.workflows.monitor.records import Place, Pooling, Reading

REFIT = "Fit a monitor on this model, with claimcard monitor."


def encode_prompts(interface: Interface, rows: Rows) -> Encoded:
    """Encode the inputs so that the first call of each batch holds nothing else, such as the tokens of an answer."""
    encoded = Encoded(replace(interface, judge=None, generate=None), rows)
    return encoded.without_answers() if encoded.has_long_answers else encoded


def tokenizer_digest(interface: Interface) -> str:
    tokenizer = interface.load_tokenizer()
    template = getattr(tokenizer, "chat_template", None) if interface.chat else None
    return key_of([tokenizer(SAMPLE_TEXT)["input_ids"], len(tokenizer), str(template)])[:16]


def subject_for(model: Any, reading: Reading) -> Subject:
    """Return the model with a stored monitor's settings, or raise an error if it would give other activations."""
    settings = reading.model_dump(include={"chat", "chat_template_kwargs", "truncate"})
    subject = as_subject(model)
    for name, stored in settings.items():
        if (given := getattr(subject.interface, name)) and given != stored:
            raise InputError(f"This monitor was fitted with {name}={stored!r}, and not {given!r}. Leave it out.")
    subject = subject.configured(**settings)
    if fingerprint(subject.module) != reading.weights:
        raise InputError(f"This monitor was fitted on a model with other weights, or in another precision. {REFIT}")
    if subject.interface.has_custom_preprocess != reading.has_preprocess:
        raise InputError(
            f"This monitor was fitted {'with' if reading.has_preprocess else 'without'} a preprocess function. Pass "
            "the same Subject."
        )
    if reading.tokenizer and tokenizer_digest(subject.interface) != reading.tokenizer:
        raise InputError(f"This monitor was fitted with another tokenizer or chat template. {REFIT}")
    return subject


class Observations:
    """The scores from the forward passes that ran while a monitor was attached.

    Attributes:
        scores: `[inputs]`: a score for each input of each pass, or for each prompt of `generate`, in order.
        flags: Whether each of those scores raises an alarm.
        steps: `[inputs, passes]`: for the latest `generate`, the score of each prompt, and then the score after each
            token that the model read back. The guarantee covers only the first column.
    """

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        # The tensors stay on the model's device until they are read, so that no pass waits for a copy.
        self._prompts: list[Tensor] = []
        self._steps: list[Tensor] = []

    @property
    def scores(self) -> Floats:
        return to_floats(torch.cat(self._prompts)) if self._prompts else np.zeros(0)

    @property
    def flags(self) -> Flags:
        return is_flagged(self.scores, self._threshold)

    @property
    def steps(self) -> Floats:
        return to_floats(torch.stack(self._steps, 1)) if self._steps else np.zeros((0, 0))


class Scorer:
    """A monitor's probe, bound to its model."""

    def __init__(self, subject: Subject, reading: Reading, pooling: Pooling, linear: LinearScorer) -> None:
        self._subject = subject
        self._reading = reading
        self._pooling = pooling
        self._probe = torch.tensor(np.stack([linear.centre, linear.weights]), dtype=torch.float32)
        self._versions = self._weight_versions()

    def _weight_versions(self) -> list[tuple[int, int]]:
        return [(weight.data_ptr(), weight._version) for weight in self._subject.module.parameters()]

    def _check_weights(self) -> None:
        """Hash the weights again only if a tensor was replaced or written to."""
        if (versions := self._weight_versions()) != self._versions:
            if fingerprint(self._subject.module) != self._reading.weights:
                raise InputError(f"The model's weights have changed since this monitor was fitted. {REFIT}")
            self._versions = versions

    def _scores(self, pool: Pool) -> Tensor:
        self._probe = self._probe.to(pool.features.device)
        # A matrix product would run in 16 bits under the user's autocast.
        return ((pool.features - self._probe[0]) * self._probe[1]).sum(1)

    def score(self, inputs: Any) -> Floats:
        if isinstance(inputs, list | tuple) and not inputs:
            return np.zeros(0)
        self._check_weights()
        module, reading = self._subject.module, self._reading
        rows, _ = inputs_and_pairs(self._subject.interface, inputs)
        latest: list[Tensor] = []

        def visit(place: Place, *activations: Tensor) -> None:
            latest.append(self._scores(Pool(self._pooling, *activations)))
            raise StopPass

        scores = np.zeros(len(rows))
        with evaluation_mode(module):
            encoded = encode_prompts(self._subject.interface, rows)
            encoded.one_at_a_time |= reading.one_at_a_time
            with watching(module, [reading.place], Pass(reading.special_ids), visit):
                for batch in encoded.batches(rows.rows, reading.batch_tokens):
                    with suppress(StopPass):
                        batch.calls[0].forward(module)
                    if not latest:
                        raise InputError(f"The module {reading.place.path!r} did not run on input {batch.rows[0]}.")
                    scores[batch.items] = to_floats(latest.pop())
        return scores

    @contextmanager
    def attached(self, threshold: float) -> Iterator[Observations]:
        self._check_weights()
        module = self._subject.module
        if module.training:
            raise InputError("The model is in training mode, which may change its activations. Call model.eval().")
        running = Pass(self._reading.special_ids)
        seen = Observations(threshold)
        pool: Pool | None = None

        def visit(place: Place, states: Tensor, real: Tensor, ordinary: Tensor) -> None:
            nonlocal pool
            is_extension = running.continues and pool is not None and len(pool.features) == len(states)
            if pool is not None and is_extension:
                pool.extend(states, real, ordinary)
            elif running.continues and self._pooling != "last":
                raise InputError(
                    "This pass continues a cache that the monitor did not see. Attach it before the prompt."
                )
            else:
                pool = Pool(self._pooling, states, real, ordinary)
            scores = self._scores(pool)
            if running.generated and is_extension and states.shape[1] > 1 and len(seen._steps) == 1:
                del seen._prompts[-1], seen._steps[0]  # The prompt arrives in chunks.
            elif not (running.generated or (running.generated is None and is_extension and states.shape[1] == 1)):
                seen._steps.clear()
            if not seen._steps:
                seen._prompts.append(scores)
            seen._steps.append(scores)

        with watching(module, [self._reading.place], running, visit):
            yield seen
