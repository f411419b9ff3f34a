"""What both designs share: a model, its examples, and the unedited states and outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch

from claimcard.causal.bounds import Bounds
from claimcard.causal.effects import Baseline, Measured
from claimcard.causal.moves import Moves
from claimcard.causal.records import Decisions, Effect, Margins, Movement
from claimcard.causal.workload import passes
from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices, to_floats
from claimcard.core.edits import Edit, Patch, Run
from claimcard.core.errors import InputError
from claimcard.core.operating_point import OperatingPoint
from claimcard.core.outputs import Outputs
from claimcard.core.site import Site
from claimcard.core.stats import shuffle_within, stream
from claimcard.core.subspace import Subspace
from claimcard.data.columns import Column
from claimcard.data.examples import Examples, Ordered, distinct_within
from claimcard.data.limits import MOST_VALUES
from claimcard.geometry.fits import Fitter
from claimcard.geometry.probes import probe
from claimcard.geometry.records import Decoding
from claimcard.geometry.targets import Targets
from claimcard.models.huggingface import config_of
from claimcard.models.session import Session
from claimcard.models.subject import Subject

MOST_CONTRASTS = 50_000
CONTROL_ROWS = 256
SAME = 1e-3


@dataclass(frozen=True, eq=False)
class SiteChange:
    """What changing the concept at one site did: the logits after each move, and the positive control."""

    after: Floats
    measured: list[Measured]
    reach: Movement
    all_paths: bool = False


def targets_of(examples: Examples) -> Targets:
    """The concept to probe for. Pairs need no label, so one that follows the concept or hardly repeats is ignored."""
    label = examples.label.codes if examples.label else None
    if (
        examples.pair
        and label is not None
        and (label.max() >= MOST_VALUES or distinct_within(examples.pair.codes, label).max() > 1)
    ):
        label = None
    group = examples.group or examples.pair
    return Targets.of(examples.concept, label, group.codes if group else None, examples.numeric)


class Study(ABC):
    """A design says how the concept is changed at a site, and what stands for changing it in the input."""

    design: Literal["paired", "unpaired"]

    def __init__(
        self,
        subject: Subject,
        session: Session,
        data: Ordered,
        sites: Sequence[Site],
        margins: Margins,
        seed: int,
        sweeps: int | None,
        point: OperatingPoint,
    ) -> None:
        """With `sweeps`, the number of runs that tests will make, a long audit's time is forecast."""
        self.subject, self.session, self.sites, self.seed = subject, session, sites, seed
        examples, self.given_rows, self.fingerprint = data
        self.examples = examples
        self._decodings: dict[Site, Decoding] = {}
        self._fitter: dict[tuple[Site, bytes], Fitter] = {}
        self.targets, self.moves = targets_of(examples), self.moves_of(examples)
        self.identical_pairs = 0
        self._leave_out_moves()
        self.rows = np.arange(len(examples))
        if session.encoded.continued and len(subject.answers) < 2 and session.encoded.interface.score is None:
            raise InputError(
                "A language model's audit compares at least two answers. "
                "Name them: --answer ' is' --answer ' are', or Subject(..., answers=(' is', ' are'))."
            )
        scores: dict[int, torch.Tensor] = {}
        work = 0 if sweeps is None else passes(session, sites, len(self.moves), len(self.rows), sweeps)
        with progress.stage("Reading states"), progress.forecast("This audit", work):
            self._states = session.read(sites, self.rows, scores=scores)
        for site in sites:
            self._check_finite(self.states(site), self.rows, f"The state at {str(site)!r}")
        raw = to_floats(torch.stack([scores[row] for row in range(len(self.rows))]))
        self._check_finite(raw, self.rows, "The model's output")
        session.keep_work(self.fingerprint, raw, *(self._states[site].stacked(self.control_rows()) for site in sites))
        self.outputs = Outputs.of(raw, subject.output, output_names(subject)).at(point, raw)
        if (count := len(self.moves.names) * len(self.outputs.tested)) > MOST_CONTRASTS:
            raise InputError(
                f"These concept values and outputs make {count:,} contrasts, and the limit is {MOST_CONTRASTS:,}. "
                "Merge concept values, or choose outputs with Subject(module, score=function)."
            )
        # Two ways of computing one output differ by rounding, which grows with its size.
        rounding = max(2e-5, 2 * torch.finfo(session.encoded.dtype or torch.float32).eps) * abs(raw).max()
        self.baseline = Baseline(self.outputs, raw, self.targets.group)
        self._nothing = np.clip(rounding, SAME * self.baseline.sigma[0], 30 * SAME * self.baseline.sigma[0])
        self.bounds = Bounds(
            self.moves.names, self.outputs.tested, self.baseline.sigma[0], margins, len(sites), self._leading_outputs()
        )
        self.total = len(np.unique(self.moves.unit))
        self.groups = len(np.unique(self.targets.group[self.moves.rows]))

    def _leave_out_moves(self) -> None:  # noqa: B027 (only pairs can be empty of meaning)
        """Drop the moves that cannot show anything."""

    def _leading_outputs(self) -> Flags:
        """Of many classes, those whose answers change most, or else those that are given at all."""
        if not self.outputs.picks_one:
            return np.ones(len(self.outputs.tested), dtype=bool)
        answers = self.baseline.logits.argmax(1)
        counted = answers
        if self.design == "paired" and (flipped := answers[self.moves.rows] != answers[self.moves.towards]).any():
            counted = answers[self.moves.rows[flipped]]
        counts = np.bincount(counted, minlength=len(self.outputs.tested))
        return counts >= counts.max() / 2

    @staticmethod
    @abstractmethod
    def moves_of(examples: Examples) -> Moves:
        """The changes to try. Raises if there are too few examples."""

    @abstractmethod
    def edit(self, site: Site, moves: Moves, subspace: Subspace | None = None, dose: float | None = None) -> Edit:
        """The edit that makes these moves at a site, whole or within a subspace."""

    @abstractmethod
    def steps(self, site: Site, moves: Moves) -> Floats:
        """`[moves, d]`: how each move changes the site's state, averaged over its positions."""

    @abstractmethod
    def mean_steps(self, site: Site, rows: Indices, basis: Floats | None = None) -> Floats:
        """`[contrasts, d]`: the mean change of state from first value to second, on these rows and in this basis."""

    @abstractmethod
    def anchors(self, moves: Moves) -> Indices:
        """The row whose label and columns each move is counted under."""

    @abstractmethod
    def input_effect_among(self, contrast: int, among: Flags) -> Measured | None:
        """One contrast of T, on the marked rows. None if they are too few for an interval."""

    def decisions_among(self, among: Flags, families: int = 1) -> Decisions | None:
        """What the swap does to decisions on the marked rows. None without pairs, or without decisions."""
        return None

    @abstractmethod
    def _site_changes(self) -> list[SiteChange]: ...

    @cached_property
    def input_effect(self) -> list[Measured]:
        """T, the effect of the concept in the input."""
        everyone = np.ones(len(self.rows), dtype=bool)
        found = [self.input_effect_among(contrast, everyone) for contrast in range(len(self.moves.names))]
        return [measured for measured in found if measured]

    @cached_property
    def site_changes(self) -> list[SiteChange]:
        """The effect of changing the concept at each site."""
        return self._site_changes()

    def known_change(self, site: Site) -> SiteChange | None:
        return self.site_changes[self.sites.index(site)] if site in self.sites else None

    def site_effect(self, site: Site) -> Effect:
        return self.bounds.effect(self.site_changes[self.sites.index(site)].measured, self.total)

    def effect_of(self, moves: Moves, change: Floats) -> Effect | None:
        """The effect of some of the moves, over the contrasts that they hold twice in each direction."""
        after, measured, names = self.baseline.logits[moves.rows] + change, [], []
        for contrast, name in enumerate(moves.names):
            items = np.flatnonzero(moves.contrast == contrast)
            if np.bincount(moves.forward[items], minlength=2).min() >= 2:
                measured.append(self.baseline.of_contrast(moves.take(items), after[items]))
                names.append(name)
        return replace(self.bounds, names=names).effect(measured, len(np.unique(moves.unit))) if names else None

    def decoding(self, site: Site) -> Decoding:
        if site not in self._decodings:
            self._decodings[site] = probe(self.states(site), self.targets, self.seed)
        return self._decodings[site]

    def held_out_probe(
        self, states: Floats, rows: Indices, kind: Callable[[Floats, Targets, int], Decoding] = probe
    ) -> Decoding | None:
        """A probe on some of the rows. None if they hold too few groups or concept values."""
        try:
            return kind(states[rows], self.targets.take(rows), self.seed)
        except InputError:
            return None

    def columns(self) -> list[Column]:
        """The label, unless it has very many values or follows the concept, and the columns that the user named."""
        label = self.examples.label
        return (
            [label] if label and self.targets.label.max() and len(label.values) <= MOST_VALUES else []
        ) + self.examples.by

    def placebo_edit(self, site: Site, rows: Indices, dose: float | None = None) -> Edit | None:
        """The edit that makes these rows' placebo changes, where there are twins and they give a noise level.

        A twin differs elsewhere than a partner does, so it gives none for the differing span.
        """
        if not self.examples.placebo or site.position == "diff":
            return None
        return Patch(site, donors=rows + len(self.rows), dose=dose)

    def capture(self, sites: Sequence[Site]) -> None:
        """Read the states of further sites, in one pass."""
        if missing := [site for site in sites if site not in self._states]:
            self._states |= self.session.read(missing, self.rows)

    def states(self, site: Site) -> Floats:
        """`[n, d]`, averaged over the site's positions."""
        self.capture([site])
        return to_floats(self._states[site].stacked(self.rows)[:, 0])

    def fitter(self, site: Site, rows: Indices) -> Fitter:
        """The states of some rows, ready for fits. Only the latest are kept, since they are large."""
        if (key := (site, rows.tobytes())) not in self._fitter:
            self._fitter.clear()
            self._fitter[key] = Fitter(self.states(site)[rows], self.targets.take(rows).label)
        return self._fitter[key]

    def logits(self, runs: Sequence[Edit | Run], rows: Indices) -> Floats:
        """`[runs, rows, tested outputs]`."""
        raw = to_floats(self.session.run([run if isinstance(run, tuple) else (run,) for run in runs], rows))
        for scores in raw:
            self._check_finite(scores, rows, "The model's output under an edit")
        return self.outputs.logits(raw)

    def changes(self, runs: Sequence[Edit | Run], rows: Indices) -> Floats:
        """`[runs, rows, tested outputs]`: how far each run moves the logits."""
        return self.logits(runs, rows) - self.baseline.logits[rows]

    def control_rows(self) -> Indices:
        return np.sort(stream(self.seed, "control rows").permutation(self.rows)[:CONTROL_ROWS])

    def random_donors(self, site: Site, rows: Indices) -> Indices:
        """Another of the rows for each. A whole site takes its donor among inputs of the same size."""
        alike = self.session.encoded.shapes[rows] * (site.position in (None, "all"))
        return rows[shuffle_within(alike, stream(self.seed, "donors"))]

    def donor_changes(self, rows: Indices) -> Floats:
        """The positive control: for each site, the change when a random donor's state is put there."""
        with progress.stage("Running the positive control"):
            changes = self.changes([Patch(site, donors=self.random_donors(site, rows)) for site in self.sites], rows)
        return np.array([0 * change if self.is_nothing(change) else change for change in changes])

    def gives_donors_output(self, site: Site, rows: Indices, change: Floats) -> bool:
        """Whether the random donors' states moved the output, and all the way to the donors' own."""
        logits = self.baseline.logits
        informative = (abs(change) > 10 * self._nothing).any(1).sum() >= 3
        return bool(informative) and self.is_nothing(logits[rows] + change - logits[self.random_donors(site, rows)])

    def is_nothing(self, change: Floats) -> bool:
        return bool((abs(change) <= self._nothing).all())

    def _check_finite(self, values: Floats, rows: Indices, what: str) -> None:
        if len(bad := np.unique(rows[~np.isfinite(values).all(1)] % len(self.rows))):
            raise InputError(
                f"{what} is NaN or infinite for {len(bad)} input(s), first for input {self.given_rows[bad].min()} "
                "(counted from 0). Check those inputs and the model's weights, and use fp32 if it runs in fp16."
            )


def output_names(subject: Subject) -> list[str] | None:
    if subject.answers:
        return [str(answer) for answer in subject.answers]
    labels = getattr(config_of(subject.module), "id2label", None)
    return [str(labels[key]) for key in sorted(labels)] if labels else None
