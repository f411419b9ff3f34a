"""Interchange interventions: does the model answer as the causal model does, when both take a variable from a
source?"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import binomtest
from torch import Tensor, nn

from claimcard.abstraction.causal_model import CausalModel
from claimcard.core.arrays import Indices, to_floats
from claimcard.core.edits import Patch, Run
from claimcard.core.errors import InputError, at_least, listing
from claimcard.core.outputs import Outputs
from claimcard.core.site import Site
from claimcard.core.stats import stream
from claimcard.core.subspace import Subspace
from claimcard.models.anatomy import output_names
from claimcard.models.running.session import Session
from claimcard.models.subject import Subject, as_subject, opened
from claimcard.patching.records import Agreement, InterchangeAccuracy

Places = dict[str, tuple[Site, Subspace | None]]


class Draw(NamedTuple):
    """Base rows, a source row for each variable, and the causal model's answer after the interchange."""

    rows: Indices
    sources: dict[str, Indices]
    answers: Indices

    def edits(self, places: Places) -> Run:
        return tuple(Patch(places[name][0], None, places[name][1], donors=rows) for name, rows in self.sources.items())


class Task:
    """A model and a causal model, on the same examples."""

    def __init__(self, subject: Subject, session: Session, causal: CausalModel, values: Mapping[str, Any]) -> None:
        self.session, self.causal, self.rows = session, causal, np.arange(len(session.encoded))
        columns = {name: values[name] for name in causal.inputs if name in values}
        columns = {name: cells.tolist() if hasattr(cells, "tolist") else list(cells) for name, cells in columns.items()}
        if wrong := [name for name, cells in columns.items() if len(cells) != len(self.rows)]:
            raise InputError(f"{listing(wrong)} must have a value for each of the {len(self.rows)} inputs. Add them.")
        self.settings = [causal({name: cells[row] for name, cells in columns.items()}) for row in self.rows]
        if session.encoded.continued and len(subject.answers) < 2:
            raise InputError("A language model needs its possible answers. Pass Subject(..., answers=(' yes', ' no')).")
        with torch.no_grad():
            self.raw = session.run([()])[0]
        self.outputs = Outputs.of(to_floats(self.raw), subject.output, output_names(subject))
        if self.outputs.kind in ("value", "multilabel"):
            raise InputError(f"Interchange accuracy needs rival classes, and the output is {self.outputs.kind}.")
        self.classes = max(len(self.outputs.names), 2)
        self.answers = np.array([self._index(setting["output"]) for setting in self.settings])

    def _index(self, answer: Any) -> int:
        names = [name.strip() for name in self.outputs.names]
        if isinstance(answer, str) and answer in self.outputs.names:
            return self.outputs.names.index(answer)
        if isinstance(answer, str) and answer.strip() in names:
            return names.index(answer.strip())
        if isinstance(answer, Integral | np.bool_) and 0 <= int(answer) < self.classes:
            return int(answer)
        raise InputError(f"The causal model's output is {answer!r}. Return an index, or one of {listing(names)}.")

    def draw(self, variables: Sequence[str], among: Indices, count: int, rng: np.random.Generator) -> Draw:
        rows = np.resize(rng.permutation(among), count) if count > len(among) else rng.choice(among, count, False)
        sources = {name: rng.choice(among, count) for name in variables}
        fixed = ({name: self.settings[given[item]][name] for name, given in sources.items()} for item in range(count))
        after = (self.causal(self.settings[row], values) for row, values in zip(rows, fixed, strict=True))
        return Draw(rows, sources, np.array([self._index(setting["output"]) for setting in after]))

    def scores(self, raw: Tensor) -> Tensor:
        """`[..., classes]`, as logits."""
        scores = self.outputs.scores(raw)
        return nn.functional.pad(scores, (self.classes - scores.shape[-1], 0))

    def loss(self, raw: Tensor, answers: Indices) -> Tensor:
        return nn.functional.cross_entropy(self.scores(raw), torch.from_numpy(answers))

    def agreement(self, draw: Draw, places: Places) -> Agreement:
        raw = self.session.run([draw.edits(places)], draw.rows)[0]
        if not raw.isfinite().all():
            raise InputError("The model's output is NaN or infinite under an interchange. Check it, and use fp32.")
        right, unedited = (self.scores(part).argmax(-1).numpy() == draw.answers for part in (raw, self.raw[draw.rows]))
        # A base row that is drawn again is no new evidence.
        distinct, changed = len(set(draw.rows)), draw.answers != self.answers[draw.rows]
        low, high = binomtest(round(right.mean() * distinct), distinct).proportion_ci(method="wilson")
        return Agreement(
            variables=list(draw.sources),
            accuracy=right.mean(),
            low=low,
            high=high,
            unedited=unedited.mean(),
            when_changed=right[changed].mean() if changed.any() else None,
            interchanges=len(right),
        )


def places_of(alignment: Mapping[str, Any], causal: CausalModel) -> Places:
    """Read an alignment. Variables at one site must not overwrite one another."""
    if not isinstance(alignment, Mapping) or not alignment:
        raise InputError("An alignment maps variables to places, as in {'left': site, 'right': (site, subspace)}.")
    causal.check(alignment)
    places: Places = {}
    for name, place in alignment.items():
        if isinstance(place, Subspace):
            if not (place.origin and place.origin.site):
                raise InputError(f"The subspace for {name!r} records no site. Pass (site, subspace).")
            place = place.origin.site, place
        site, subspace = place if isinstance(place, tuple) else (place, None)
        places[name] = Site.parse(site), subspace
    for (first, (site, one)), (second, (other_site, other)) in combinations(places.items(), 2):
        if site == other_site and (one is None or other is None or _overlap(one, other) > 0.5):
            raise InputError(f"{first!r} and {second!r} overlap at {str(site)!r}. Give each a subspace of its own.")
    return places


def _overlap(one: Subspace, other: Subspace) -> float:
    shared = one.width == other.width and one.rank and other.rank
    return float(np.linalg.norm(to_floats(one.read).T @ to_floats(other.write), 2)) if shared else 0.0


def variable_sets(places: Places) -> list[list[str]]:
    """Each variable alone, and then all together."""
    return [[name] for name in places] + [list(places)] * (len(places) > 1)


def interchange_accuracy(
    model: nn.Module | Subject,
    causal: CausalModel,
    inputs: Any,
    values: Mapping[str, Any],
    alignment: Mapping[str, Any],
    *,
    interchanges: int = 1000,
    seed: int = 0,
) -> InterchangeAccuracy:
    """Test an alignment: each variable alone, and all at once with a source for each.

    Args:
        inputs: The model's inputs. Use others than those that the alignment was found or trained on.
        values: For each of the causal model's inputs, its value in each example.
        alignment: For each variable: a site, a `(site, subspace)`, or a subspace that records its site.
    """
    at_least(1, interchanges=interchanges)
    subject, places, rng = as_subject(model), places_of(alignment, causal), stream(seed, "interchanges")
    with opened(subject, inputs) as session:
        task = Task(subject, session, causal, values)
        found = [
            task.agreement(task.draw(names, task.rows, interchanges, rng), places) for names in variable_sets(places)
        ]
    return InterchangeAccuracy(
        model=subject.name,
        alignment={name: f"{site}, rank {part.rank}" if part else str(site) for name, (site, part) in places.items()},
        task_accuracy=(task.scores(task.raw).argmax(-1).numpy() == task.answers).mean(),
        accuracy=min(agreement.accuracy for agreement in found),
        agreements=found,
    )
