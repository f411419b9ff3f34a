"""The metrics of a patching experiment: one number for each run of each swap, differentiable in the edits."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.constants import METRICS
from claimcard.core.errors import InputError, listing
from claimcard.core.user_code import user_code_errors
from claimcard.evidence.comparisons import Swaps
from claimcard.mechanism.states import ObservedStates
from claimcard.model.outputs import PROBABILITY_CLIP
from claimcard.network.edits import Run
from claimcard.network.runner import Captured, Runner

MetricChoice: TypeAlias = str | Callable[[Tensor], Any]
TINY = torch.finfo(torch.float32).tiny


def check_metric(choice: Any) -> None:
    if not (callable(choice) or (isinstance(choice, str) and choice in METRICS)):
        raise InputError(f"Unknown metric {choice!r:.40}. Use one of {listing(METRICS)}, or pass a function.")


class Metric:
    """A metric on some swaps. Each swap's clean input is the member of its pair with the first concept value.

    With more than two answers or classes, no single one is the outcome. The differences are then taken between those
    that gain probability from a pair's clean input to its partner, and those that lose it.

    Args:
        output: The index of the tested output, if the model's outputs are not rival classes.
        has_answers: False if the subject's answers are placeholders, so that a function receives every token.
    """

    def __init__(
        self,
        choice: MetricChoice,
        runner: Runner,
        observed: ObservedStates,
        swaps: Swaps,
        output: int,
        has_answers: bool = True,
    ) -> None:
        self.name = choice if isinstance(choice, str) else getattr(choice, "__name__", "function")
        self._choice = choice
        self._runner = runner
        self._observed = observed
        self._swaps = swaps
        self._output = output
        self._outputs = outputs = observed.outputs
        self._encoded = encoded = observed.model.inputs
        if choice in METRICS[1:] and not (outputs.exclusive or outputs.kind in ("binary_logit", "probabilities")):
            raise InputError(
                f"The metric {choice!r} needs a distribution over classes or tokens, and this model's outputs are of "
                f"the kind {outputs.kind!r}. Use the default metric, or pass a function."
            )

        self._has_tokens = bool(encoded.answers_of(0)) and not encoded.interface.score
        self._reads_every_token = self._has_tokens and (choice == "kl" or not has_answers)
        # The logits of single tokens must be normalised over the vocabulary. Longer answers already are.
        needs_normalising = self._has_tokens and choice != "logit_diff" and not encoded.has_long_answers
        self.needs_vocabulary = self._reads_every_token or needs_normalising
        self._has_many = outputs.exclusive and not outputs.is_binary

        self._clean_rows = np.where(swaps.forward, swaps.rows, swaps.towards)
        if self._has_many:
            partners = np.where(swaps.forward, swaps.towards, swaps.rows)
            probabilities = torch.from_numpy(expit(observed.logits))
            self._favourites = probabilities[self._clean_rows].argmax(1)
            self._gains = probabilities[partners] - probabilities[self._clean_rows]  # [swaps, outputs]
        if choice == "kl":
            rows, self._clean_index = np.unique(self._clean_rows, return_inverse=True)
            self._clean = self._log_probabilities(runner.run([()], rows, vocabulary=self.needs_vocabulary)[0], rows)

    @property
    def is_tested_output(self) -> bool:
        """Whether this is the quantity that an audit tests, which is known for every row."""
        return self._choice == "logit_diff" and not self._has_many

    @property
    def definition(self) -> str:
        """A noun phrase that defines the metric."""
        names = [repr(name.strip()) for name in self._outputs.names]
        count = f"{len(names)} {'answers' if self._has_tokens else 'classes'}"
        if callable(self._choice):
            return f"the result of the function {self.name!r}"
        if self._choice == "kl":
            over = "the whole vocabulary" if self._has_tokens else "the classes"
            return f"the KL divergence from the clean input's output, over {over}"
        if self._has_many:
            sides = f"between those of the {count} that gain probability in each pair and those that lose it"
            return {
                "logit_diff": f"the logit difference {sides}, each weighted by its change",
                "prob_diff": f"the probability difference {sides}",
                "log_prob": f"the log-probability of the likeliest of the {count} on the clean input",
            }[self._choice]
        wrong, right = names if self._outputs.is_binary else ("the negative class", "the positive class")
        if self._choice == "logit_diff" and not self._outputs.is_binary:
            among = f", which changes most among the {len(names)} outputs" * (len(names) > 1)
            return f"the {'value' if self._outputs.kind == 'value' else 'logit'} of {names[self._output]}{among}"
        return {
            "logit_diff": f"the logit difference, {right} minus {wrong}",
            "prob_diff": f"the probability difference, {right} minus {wrong}",
            "log_prob": f"the log-probability of {right}",
        }[self._choice]

    def unedited(self) -> Tensor:
        """Return `[swaps]`: the metric of each swap's row without edits."""
        captured = self._observed.captured
        if self.needs_vocabulary or not isinstance(captured, Captured):
            return self.under([()])[0]
        return self.of_scores(captured.outputs[self._swaps.rows][None], np.arange(len(self._swaps)))[0]

    def under(self, runs: Sequence[Run], items: Indices | None = None) -> Tensor:
        """Return `[runs, swaps]`: the metric under each run's edits, for all the swaps or for `items` of them."""
        chosen = np.arange(len(self._swaps)) if items is None else items
        rows = self._swaps.rows[chosen]
        if self.needs_vocabulary:  # Reduce each batch at once, since every run's logits would not fit in memory.
            values = self._runner.run(
                runs, rows, vocabulary=True, reduce=lambda raw, batch: self.of_scores(raw, chosen[batch])[..., None]
            )[..., 0]
        else:
            values = self.of_scores(self._runner.run(runs, rows), chosen)
        if not values.isfinite().all():
            raise InputError(
                f"The metric {self.name!r} is NaN or infinite under an edit. Check the metric and the model's weights, "
                "and use fp32 if the model runs in fp16."
            )
        return values

    def of_scores(self, raw: Tensor, items: Indices) -> Tensor:
        """Reduce `[runs, items, outputs]` to `[runs, items]`."""
        outputs, rows = self._outputs, self._swaps.rows[items]
        if callable(self._choice):
            scores = self._log_probabilities(raw, rows) if self._has_tokens else raw
            return torch.stack([_call(self._choice, each) for each in scores]).double()
        if self._choice == "logit_diff" and not outputs.exclusive:
            return (raw.double().logit(PROBABILITY_CLIP) if outputs.bounded else raw.double())[..., self._output]

        scores = self._log_probabilities(raw, rows)
        if self._choice == "kl":
            clean = self._clean[self._clean_index[items]].to(scores)
            return torch.where(clean > -torch.inf, clean.exp() * (clean - scores), 0).sum(-1).double()
        scores = scores.double()
        gains = self._gains[items].to(scores) if self._has_many else scores.new_tensor([-1.0, 1.0])
        if self._choice == "logit_diff":
            return (scores * gains).sum(-1) / (gains.abs().sum(-1) / 2).clamp_min(TINY)
        if self._choice == "prob_diff":
            return (scores.exp() * gains.sign()).sum(-1)
        return scores[:, np.arange(len(items)), self._favourites[items]] if self._has_many else scores[..., 1]

    def _log_probabilities(self, raw: Tensor, rows: Indices) -> Tensor:
        """Convert `[..., rows, outputs]`. For a logit difference, they may all be shifted by a constant."""
        outputs = self._outputs
        if self.needs_vocabulary:
            scores = raw.log_softmax(-1)
            if self._reads_every_token:
                return scores
            ids = torch.tensor([self._encoded.answers_of(row) for row in rows], device=raw.device)[..., 0]
            return self._encoded.by_answer(scores.gather(-1, ids.expand(*raw.shape[:-1], -1)), rows)
        if self._has_tokens:
            return raw
        raw = raw.double()
        if outputs.bounded:
            return (raw if outputs.exclusive else torch.cat([1 - raw, raw], -1)).clamp_min(TINY).log()
        return (raw if outputs.exclusive else torch.cat([0 * raw, raw], -1)).log_softmax(-1)


def _call(function: Callable[[Tensor], Any], scores: Tensor) -> Tensor:
    with user_code_errors("The metric failed", "It is called with a tensor of scores, [inputs, outputs]."):
        values = torch.as_tensor(function(scores.clone()))
    if values.shape not in ((len(scores),), (len(scores), 1)):
        raise InputError(
            f"For {len(scores)} inputs the metric returned the shape {list(values.shape)}. Return one number for each "
            "input, and not their mean."
        )
    return values.reshape(-1)
