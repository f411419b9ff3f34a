"""A model and a causal model on the same examples: sampling interchanges, and scoring the model's answers to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import binomtest
from torch import Tensor, nn

from claimcard.core.arrays import Flags, Indices, to_floats
from claimcard.core.errors import InputError, listing
from claimcard.core.site import Site
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject
from claimcard.network.anatomy import output_names
from claimcard.network.edits import Patch, Run
from claimcard.network.engine.session import Session
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace
from claimcard.network.tensors import loss_scores
from claimcard.research.abstraction.causal_model import CausalModel
from claimcard.research.abstraction.results import Agreement

# Each variable's site and subspace. A subspace of None means the whole site.
VariableSites = dict[str, tuple[Site, Subspace | None]]


class Interchanges(NamedTuple):
    """Base rows, a source row for each variable, and the causal model's answer after each interchange."""

    rows: Indices
    sources: dict[str, Indices]
    answers: Indices

    def edits(self, places: VariableSites) -> Run:
        patches = []
        for variable, donors in self.sources.items():
            site, subspace = places[variable]
            patches.append(Patch(site, None, subspace, donors=donors))
        return tuple(patches)


@dataclass(frozen=True, eq=False)
class Task:
    """The outputs of the model and the causal model without any intervention.

    Attributes:
        settings: For each example, the value of every variable of the causal model.
        answers: `[examples]`, the causal model's answers, as class indices.
        unedited: `[examples, outputs]`, the model's raw outputs.
    """

    causal: CausalModel
    settings: list[dict[str, Any]]
    answers: Indices
    outputs: Outputs
    unedited: Tensor

    @property
    def rows(self) -> Indices:
        return np.arange(len(self.settings))

    def draw(self, variables: Sequence[str], pool: Indices, count: int, rng: np.random.Generator) -> Interchanges:
        """Sample `count` interchanges among the rows in `pool`. Base rows repeat only after all have been used."""
        rows = np.resize(rng.permutation(pool), count) if count > len(pool) else rng.choice(pool, count, False)
        sources = {variable: rng.choice(pool, count) for variable in variables}
        answers = []
        for item, row in enumerate(rows):
            source_values = {variable: self.settings[donors[item]][variable] for variable, donors in sources.items()}
            intervened = self.causal(self.settings[row], fixed=source_values)
            answers.append(_class_index(intervened["output"], self.outputs))
        return Interchanges(rows, sources, np.array(answers))

    def arbitrary(self, interchanges: Interchanges) -> Interchanges:
        """Return a control in which each answer is shifted to the next class, which no causal variable produces."""
        return interchanges._replace(answers=(interchanges.answers + 1) % _class_count(self.outputs))

    def logits(self, raw: Tensor) -> Tensor:
        """Return logits `[..., classes]`. A single logit is assigned to the second class, with 0 for the first."""
        scores = loss_scores(self.outputs, raw)
        return nn.functional.pad(scores, (_class_count(self.outputs) - scores.shape[-1], 0))

    def loss(self, raw: Tensor, answers: Indices | Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.logits(raw), torch.as_tensor(answers))

    def is_right(self, raw: Tensor, answers: Indices) -> Flags:
        return self.logits(raw).argmax(-1).numpy() == answers


def observe_task(subject: Subject, session: Session, causal: CausalModel, values: Mapping[str, Any]) -> Task:
    """Run both models once on every example."""
    settings = _causal_settings(causal, values, len(session.encoded))
    if session.encoded.continued and len(subject.answers) < 2 and not session.encoded.inputs.has_answers:
        raise InputError("A language model needs its possible answers. Pass Subject(..., answers=(' yes', ' no')).")
    with torch.no_grad():
        unedited = session.run([()])[0]
    outputs = Outputs.of(to_floats(unedited), subject.output, output_names(subject, session.encoded.inputs))
    if outputs.kind in ("value", "multilabel"):
        raise InputError(f"Interchange accuracy needs mutually exclusive classes, but the output is {outputs.kind}.")
    answers = np.array([_class_index(setting["output"], outputs) for setting in settings])
    return Task(causal, settings, answers, outputs, unedited)


def measure_agreement(runner: Runner, task: Task, interchanges: Interchanges, places: VariableSites) -> Agreement:
    """Measure how often the patched model returns the causal model's answer."""
    raw = runner.run([interchanges.edits(places)], interchanges.rows)[0]
    if not raw.isfinite().all():
        raise InputError("The model's output is NaN or infinite under an interchange. Check the model, and use fp32.")
    is_right = task.is_right(raw, interchanges.answers)
    changes_answer = interchanges.answers != task.answers[interchanges.rows]

    # A repeated base row is not independent evidence, so the interval counts distinct rows.
    distinct = len(set(interchanges.rows))
    low, high = binomtest(round(is_right.mean() * distinct), distinct).proportion_ci(method="wilson")
    return Agreement(
        variables=list(interchanges.sources),
        accuracy=is_right.mean(),
        low=low,
        high=high,
        unedited=task.is_right(task.unedited[interchanges.rows], interchanges.answers).mean(),
        when_changed=is_right[changes_answer].mean() if changes_answer.any() else None,
        interchanges=len(is_right),
    )


def _causal_settings(causal: CausalModel, values: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    columns = {}
    for name in causal.inputs:
        if name in values:
            # The user's functions receive plain Python values, not tensors.
            cells = values[name]
            columns[name] = cells.tolist() if hasattr(cells, "tolist") else list(cells)
    if mismatched := [name for name, cells in columns.items() if len(cells) != count]:
        raise InputError(f"{listing(mismatched)} must have a value for each of the {count} inputs. Add them.")
    settings = []
    for row in range(count):
        settings.append(causal({name: cells[row] for name, cells in columns.items()}))
    return settings


def _class_count(outputs: Outputs) -> int:
    return max(len(outputs.names), 2)


def _class_index(answer: Any, outputs: Outputs) -> int:
    """Return an answer's class index. An exact name match takes priority over one that ignores outer spaces."""
    stripped = [name.strip() for name in outputs.names]
    if isinstance(answer, str) and answer in outputs.names:
        return outputs.names.index(answer)
    if isinstance(answer, str) and answer.strip() in stripped:
        return stripped.index(answer.strip())
    if isinstance(answer, Integral | np.bool_) and 0 <= int(answer) < _class_count(outputs):
        return int(answer)
    raise InputError(f"The causal model's output is {answer!r}. Return an index, or one of {listing(stripped)}.")
