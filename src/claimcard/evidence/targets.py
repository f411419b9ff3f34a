"""The concept as a prediction target, and input validation for functions that accept activations."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices, is_tensor, to_floats
from claimcard.core.errors import InputError, first_line
from claimcard.core.linalg import Matrix, library_of
from claimcard.core.stats import codes, shuffle_within, stream
from claimcard.data.columns import Column


@dataclass(frozen=True, eq=False)
class Targets:
    """The concept, labels and groups, in the form that probes and subspace fits use.

    Attributes:
        values: `[n, k]`: the one-hot concept (one column if it is binary), or the numeric concept itself.
        classes: `[n, k]`: the positive rows for each column's AUC. For a numeric concept, its upper half.
    """

    values: Floats
    classes: Flags
    label: Indices
    group: Indices

    @classmethod
    def of(cls, concept: Column, label: Indices | None, group: Indices | None, numeric: bool = False) -> "Targets":
        count = len(concept.values)
        rows = len(concept.codes)
        if count < 2:
            raise InputError(f"{concept.name!r} has only one value. Add examples with another.")
        if numeric:
            if isinstance(concept.values[0], str):
                raise InputError(f"{concept.name!r} is declared numeric, but contains strings. Pass numbers.")
            values = np.array(concept.values, dtype=float)[concept.codes, None]
            middle = np.median(values)
            classes = values > middle
            if not classes.any():  # Over half of the rows hold the largest value.
                classes = values >= middle
        else:
            classes = concept.codes[:, None] == np.arange(1 if count == 2 else 0, count)
            values = classes.astype(float)
        label = np.zeros(rows, dtype=np.intp) if label is None else label
        return cls(values, classes, label, np.arange(rows) if group is None else group)

    @property
    def categories(self) -> Indices:
        """Each row's concept code. For a numeric concept, 0 in the lower half and 1 in the upper."""
        if self.classes.shape[1] == 1:
            return self.classes[:, 0].astype(np.intp)
        return self.classes.argmax(1)

    @property
    def cells(self) -> Indices:
        """Each row's combination of label and concept value, used to stratify splits."""
        return self.label * (self.categories.max() + 1) + self.categories

    def take(self, rows: Indices) -> "Targets":
        return Targets(self.values[rows], self.classes[rows], codes(self.label[rows]), self.group[rows])

    def shuffled(self, rng: np.random.Generator) -> "Targets":
        """Permute the concept within each label, which breaks only its association with the activations."""
        order = shuffle_within(self.label, rng)
        return replace(self, values=self.values[order], classes=self.classes[order])


def as_matrix(states: Any, name: str = "states") -> Floats:
    """Convert activations to a finite `[n, d]` array."""
    try:
        matrix = to_floats(states)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not numeric ({first_line(error)}). Pass a tensor or an array.") from error
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"{name} is {list(matrix.shape)}. It must be [n, d], with a row for each example.")
    if len(bad := np.flatnonzero(~np.isfinite(matrix).all(1))):
        raise InputError(f"{name} holds NaN or infinite values, first in row {bad[0]}. Find and fix their source.")
    return matrix


def prepare_probe_inputs(states: Any, concept: Any, label: Any, group: Any, numeric: bool) -> tuple[Floats, Targets]:
    """Check and convert the arguments that the public probes and fits share."""
    matrix = as_matrix(states)
    if label is not None:
        label = Column.of("label", label, len(matrix)).codes
    if group is not None:
        group = Column.of("group", group, len(matrix)).codes
    return matrix, Targets.of(Column.of("concept", concept, len(matrix)), label, group, numeric)


def rounding_level(states: Matrix) -> float:
    """Return the largest singular value that rounding error alone could produce in these activations."""
    dtype = (
        np.float32
        if ((states.float() if is_tensor(states) else states.astype(np.float32)) == states).all()
        else np.float64
    )
    # Noise of σ in each entry of an [n, d] matrix has singular values up to σ (√n + √d).
    size = float(library_of(states).linalg.norm(states)) / np.sqrt(np.prod(states.shape))
    return float(10 * np.finfo(dtype).eps * size * sum(np.sqrt(states.shape)))


def normalise_states(states: Any, name: str = "states") -> Floats:
    """Centre activations and scale them to a root mean square norm of 1. Raises an error if all rows are equal."""
    matrix = as_matrix(states, name)
    if not np.ptp(matrix, axis=0).any():
        raise InputError(f"The rows of {name} are all equal, so they have no geometry. Check the site and the inputs.")
    centred = matrix - matrix.mean(0)
    centred /= abs(centred).max()  # So that the squares can neither overflow nor underflow.
    return centred / np.sqrt((centred**2).sum(1).mean())


def label_codes(labels: Any, rows: int) -> Indices:
    column = Column.of("labels", labels, rows)
    if len(column.values) < 2:
        raise InputError("The labels have only one value. Add examples with another.")
    return column.codes


def subsample_with_note(count: int, most: int, seed: int) -> tuple[Indices, list[str]]:
    """Sample at most `most` rows, in their original order. Also returns a note if any rows were left out."""
    rows = np.sort(stream(seed, "sampled rows").permutation(count)[:most])
    if count <= most:
        return rows, []
    return rows, [f"A random {most:,} of the {count:,} examples were used."]
