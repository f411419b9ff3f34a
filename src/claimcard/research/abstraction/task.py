"""A model and a causal model on the same examples: drawing interchanges, and scoring the model's answers to them."""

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

# Where each variable lies. With no subspace, it takes the whole site.
Places = dict[str, tuple[Site, Subspace | None]]


class Interchanges(NamedTuple):
    """Base rows, a source row for each variable, and the causal model's answer after each interchange."""

    rows: Indices
    sources: dict[str, Indices]
    answers: Indices

    def edits(self, places: Places) -> Run:
        patches = []
        for variable, donors in self.sources.items():
            site, subspace = places[variable]
            patches.append(Patch(site, None, subspace, donors=donors))
        return tuple(patches)


@dataclass(frozen=True, eq=False)
class Task:
    """What the two models do with no intervention.

    Attributes:
        settings: For each example, the value of every variable of the causal model.
        answers: `[examples]`, the causal model's answers, as indices of classes.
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

    def draw(self, variables: Sequence[str], among: Indices, count: int, rng: np.random.Generator) -> Interchanges:
        """So many interchanges between the rows in `among`. A base row repeats only once all have been used."""
        rows = np.resize(rng.permutation(among), count) if count > len(among) else rng.choice(among, count, False)
        sources = {variable: rng.choice(among, count) for variable in variables}
        answers = []
        for item, row in enumerate(rows):
            taken = {variable: self.settings[donors[item]][variable] for variable, donors in sources.items()}
            after = self.causal(self.settings[row], fixed=taken)
            answers.append(_class_of(after["output"], self.outputs))
        return Interchanges(rows, sources, np.array(answers))

    def arbitrary(self, drawn: Interchanges) -> Interchanges:
        """Each answer exchanged for the next class, which no variable of the causal model gives."""
        return drawn._replace(answers=(drawn.answers + 1) % _class_count(self.outputs))

    def logits(self, raw: Tensor) -> Tensor:
        """`[..., classes]`. A single logit is the second class's, against 0 for the first."""
        scores = loss_scores(self.outputs, raw)
        return nn.functional.pad(scores, (_class_count(self.outputs) - scores.shape[-1], 0))

    def loss(self, raw: Tensor, answers: Indices | Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.logits(raw), torch.as_tensor(answers))

    def is_right(self, raw: Tensor, answers: Indices) -> Flags:
        return self.logits(raw).argmax(-1).numpy() == answers


def observe_task(subject: Subject, session: Session, causal: CausalModel, values: Mapping[str, Any]) -> Task:
    """Run both models once on every example."""
    settings = _settings(causal, values, len(session.encoded))
    if session.encoded.continued and len(subject.answers) < 2 and not session.encoded.inputs.has_answers:
        raise InputError("A language model needs its possible answers. Pass Subject(..., answers=(' yes', ' no')).")
    with torch.no_grad():
        unedited = session.run([()])[0]
    outputs = Outputs.of(to_floats(unedited), subject.output, output_names(subject, session.encoded.inputs))
    if outputs.kind in ("value", "multilabel"):
        raise InputError(f"Interchange accuracy needs rival classes, and the output is {outputs.kind}.")
    answers = np.array([_class_of(setting["output"], outputs) for setting in settings])
    return Task(causal, settings, answers, outputs, unedited)


def measure_agreement(runner: Runner, task: Task, drawn: Interchanges, places: Places) -> Agreement:
    """How often the patched model gives the causal model's answer."""
    raw = runner.run([drawn.edits(places)], drawn.rows)[0]
    if not raw.isfinite().all():
        raise InputError("The model's output is NaN or infinite under an interchange. Check it, and use fp32.")
    is_right = task.is_right(raw, drawn.answers)
    changes_answer = drawn.answers != task.answers[drawn.rows]

    # A base row that is drawn again is no new evidence.
    distinct = len(set(drawn.rows))
    low, high = binomtest(round(is_right.mean() * distinct), distinct).proportion_ci(method="wilson")
    return Agreement(
        variables=list(drawn.sources),
        accuracy=is_right.mean(),
        low=low,
        high=high,
        unedited=task.is_right(task.unedited[drawn.rows], drawn.answers).mean(),
        when_changed=is_right[changes_answer].mean() if changes_answer.any() else None,
        interchanges=len(is_right),
    )


def _settings(causal: CausalModel, values: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    columns = {}
    for name in causal.inputs:
        if name in values:
            # The user's functions get plain Python values, and no tensors.
            cells = values[name]
            columns[name] = cells.tolist() if hasattr(cells, "tolist") else list(cells)
    if wrong := [name for name, cells in columns.items() if len(cells) != count]:
        raise InputError(f"{listing(wrong)} must have a value for each of the {count} inputs. Add them.")
    settings = []
    for row in range(count):
        settings.append(causal({name: cells[row] for name, cells in columns.items()}))
    return settings


def _class_count(outputs: Outputs) -> int:
    return max(len(outputs.names), 2)


def _class_of(answer: Any, outputs: Outputs) -> int:
    """The index that an answer names. A name that matches exactly goes before one that differs in its spaces."""
    stripped = [name.strip() for name in outputs.names]
    if isinstance(answer, str) and answer in outputs.names:
        return outputs.names.index(answer)
    if isinstance(answer, str) and answer.strip() in stripped:
        return stripped.index(answer.strip())
    if isinstance(answer, Integral | np.bool_) and 0 <= int(answer) < _class_count(outputs):
        return int(answer)
    raise InputError(f"The causal model's output is {answer!r}. Return an index, or one of {listing(stripped)}.")
