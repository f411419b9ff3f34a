"""Fitting a monitor, and measuring it on held-out and shifted data."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices, to_floats
from claimcard.core.errors import InputError, check_at_least, listing
from claimcard.core.files import read_array
from claimcard.core.site import Site
from claimcard.core.stats import stream
from claimcard.data.columns import fold
from claimcard.data.examples import Examples
from claimcard.data.ordering import Ordered, canonical_order
from claimcard.data.rows import Rows
from claimcard.data.units import independent_units
from claimcard.evidence import alarms
from claimcard.evidence.alarms import LinearScorer, Parts, Rate
from claimcard.mechanism.candidates.request import as_subspace
from claimcard.model.binding import bind_examples
from claimcard.model.subject import Subject, as_subject
from claimcard.network.edits import Erase
from claimcard.network.engine.session import Session
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inspection import input_features
from claimcard.network.state_guard import evaluation_mode
from claimcard.network.subspace import Subspace
from claimcard.workflows.monitor.features import Features, Option, capture_features, options_at
from claimcard.workflows.monitor.records import HELD_OUT, Evaluation, Mistake, Performance, Reading
from claimcard.workflows.monitor.result import Monitor
from claimcard.workflows.monitor.scoring import Scorer, encode_prompts, tokenizer_digest

FINALISTS = 3
MISTAKES = 3  # Of each kind, in each set.
MAX_TEXT_CHARS = 400
CURVE_RATES = np.geomspace(1e-3, 1, 46)


def monitor(
    model: Any,
    examples: Examples,
    sites: Iterable[Site | str] | Site | str | None = None,
    *,
    false_alarms: float = alarms.DEFAULT_FALSE_ALARMS,
    shifted: Mapping[str, Examples] | None = None,
    probe: Any = None,
    seed: int = 0,
) -> Monitor:
    """Fit a linear probe that flags a concept, with a guaranteed rate of false alarms.

    One part of the examples chooses the site, the pooling and the penalty. A second sets the threshold, and a third
    measures the recall. Pairs, groups and duplicates stay together. A monitor shows that the activations
    reveal the concept, and not that the model uses it.

    Args:
        model: A module or a `Subject`.
        examples: Examples of a concept with two values. The second value in sorted order is the one to flag. Each
            subgroup of `by` is also measured separately.
        sites: The sites to choose among. By default, every block. `@first`, `@last` or `@all` (the mean) fixes the
            pooling over tokens.
        false_alarms: The largest share of negatives that may be flagged. With 95% confidence, it holds on new data
            from the same source as the examples.
        shifted: Named examples from other sources, each of which is measured separately.
        probe: Your own probe, to assess in place of a fitted one: a vector, a fitted linear scikit-learn model or
            pipeline, or a rank-one `Subspace`. It needs one site, and must not have been trained on these examples.
        seed: Seeds the split.

    Returns:
        The monitor, with its recall and false-alarm rate on each set.

    Raises:
        InputError: If the concept does not have two values, or there are too few independent negatives. A rate of 1%
            needs 299 for the threshold alone.

    Examples:
        >>> watch = cc.monitor(model, examples, false_alarms=0.05)
        >>> watch.recall.low > 0.5, watch.flag(inputs[:2]).tolist()
        (True, [False, True])
    """
    subject = as_subject(model)
    check_at_least(0, seed=seed)
    if isinstance(false_alarms, bool) or not (isinstance(false_alarms, Real) and 0 < false_alarms < 1):
        raise InputError(f"false_alarms is {false_alarms!r}. Give a share between 0 and 1, such as 0.01 for 1%.")
    rate = float(false_alarms)
    own = None if probe is None else _own_subspace(probe)
    named = _named_sites(sites, own)
    main, *others = sets = list(_sets(subject, examples, {} if shifted is None else shifted))
    alarms.check_enough(main.positive, main.groups, rate)

    inputs = reduce(Rows.followed_by, [each.data.examples.inputs for each in sets])
    with evaluation_mode(subject.module):
        session = Session(encode_prompts(subject.interface, inputs))
        options = options_at(session, named, is_own_probe=own is not None)
        if own and named:
            session.check([(Erase(named[0], own),)], 1)
        special_ids = sorted(token for token in _special_ids(session.encoded) if token is not None)
        with progress.stage("Capturing activations"), progress.forecast("This monitor", 1.5):
            features = capture_features(session, options, special_ids)
            baselines = _baseline_features(subject, inputs, session, features)

    # A projection of the last site stands in for the model's output, which confirms that near duplicates are alike.
    last = features.of(options[-1])
    summary = last @ stream(seed, "duplicates").normal(size=(last.shape[1], 1))
    positive = np.concatenate([each.positive for each in sets])
    units = np.concatenate([each.units(summary[each.rows]) + each.rows[0] for each in sets])
    parts = alarms.split_parts(main.positive, units[main.rows], rate, seed)
    task = _Task(positive, units, parts, alarms.folds_of(positive[parts.fit], units[parts.fit], seed), rate)

    option, linear = task.choose(features, options) if own is None else (options[0], _own_scorer(own))
    scores = task.scored(linear(features.of(option)))
    rivals = {name: task.scored(task.fit(values)[0](values)) for name, values in baselines.items()}

    evaluations = [task.evaluate(HELD_OUT, main, parts.test, scores, rivals)]
    for column in main.data.examples.by:
        for code, value in enumerate(column.values):
            rows = parts.test[column.codes[parts.test] == code]
            if len(rows) and 0 < positive[rows].mean() < 1:
                evaluations.append(task.evaluate(f"{HELD_OUT}, {column.name}: {value}", main, rows, scores, rivals))
    digests = inputs.digests()
    used = {digests[row] for row in np.append(parts.fit, parts.threshold)}
    for other in others:
        rows = other.rows[[digests[row] not in used for row in other.rows]]
        if len(np.unique(positive[rows])) < 2:
            raise InputError(
                f"The shifted set {other.name!r} repeats the examples that the monitor was fitted on. Give it new rows "
                "with both values."
            )
        evaluations.append(task.evaluate(other.name, other, rows, scores, rivals, len(other.rows) - len(rows)))

    interface = subject.interface
    reading = Reading(
        place=option.place,
        weights=session.fingerprint,
        tokenizer=tokenizer_digest(interface) if inputs.is_text and session.encoded.tokens else None,
        chat=interface.chat,
        chat_template_kwargs=dict(interface.chat_template_kwargs),
        truncate=interface.truncate,
        has_preprocess=interface.has_custom_preprocess,
        special_ids=special_ids,
        batch_tokens=session.trace.tokens_per_batch(),
        one_at_a_time=session.encoded.one_at_a_time,
    )
    concept = main.data.examples.concept
    return Monitor._of(
        linear,
        Scorer(subject, reading, option.pooling, linear),
        model=subject.name,
        data=main.data.fingerprint,
        concept=concept.name,
        negative=concept.values[0],
        positive=concept.values[1],
        site=str(option.site),
        pooling=option.pooling,
        penalty=linear.penalty,
        options=len(options),
        threshold=scores.threshold,
        false_alarm_limit=rate,
        fitted_rows=len(parts.fit),
        threshold_units=len(np.unique(units[parts.threshold])),
        seed=seed,
        evaluations=evaluations,
        reading=reading,
        notes=list(dict.fromkeys(note for each in sets for note in each.data.examples.notes)),
    )


@dataclass(frozen=True, eq=False)
class _Set:
    """One set of examples. `rows` are its indices among the rows of all the sets."""

    name: str
    data: Ordered
    positive: Flags
    rows: Indices

    @property
    def groups(self) -> Indices:
        column = self.data.examples.group or self.data.examples.pair
        return column.codes if column else np.arange(len(self.rows))

    def units(self, scores: Floats) -> Indices:
        examples = self.data.examples
        pair = examples.pair.codes if examples.pair else np.arange(len(self.rows))
        return independent_units(examples.inputs, pair, self.groups, scores)


def _sets(subject: Subject, examples: Examples, shifted: Mapping[str, Examples]) -> Iterator[_Set]:
    if not isinstance(shifted, Mapping) or HELD_OUT in shifted:
        raise InputError(f"shifted must map names other than {HELD_OUT!r} to examples, as in {{'negated': other}}.")
    start = 0
    for name, each in [(HELD_OUT, examples), *shifted.items()]:
        if not isinstance(each, Examples):
            raise InputError(f"The {name} data is a {type(each).__name__}. Pass Examples(inputs, concept=...).")
        concept = each.concept
        if each.numeric or len(concept.values) != 2:
            raise InputError(
                f"A monitor needs a concept with two values, and {concept.name!r} has {listing(concept.values)}. Merge "
                "them into the value to flag and the rest."
            )
        expected, given = ([_spelling(value) for value in one.concept.values] for one in (examples, each))
        if sorted(expected) != sorted(given):
            raise InputError(
                f"The shifted set {name!r} has the values {listing(concept.values)}, and the examples have "
                f"{listing(examples.concept.values)}. Use the same two values."
            )
        data = canonical_order(bind_examples(subject.interface, each))
        is_positive = data.examples.concept.codes == given.index(expected[1])
        yield _Set(str(name), data, is_positive, start + np.arange(len(each)))
        start += len(each)


def _spelling(value: Any) -> str:
    return f"{float(value):g}" if isinstance(value, Real) else fold(value)


def _own_subspace(probe: Any) -> Subspace:
    if isinstance(probe, Path):
        probe = read_array(probe) if probe.suffix.lower() == ".npy" else Subspace.load(probe)
    subspace = as_subspace(probe)
    if subspace.rank != 1:
        raise InputError(f"The probe has {subspace.rank} directions. Pass a probe with one score for each input.")
    return subspace


def _own_scorer(subspace: Subspace) -> LinearScorer:
    return LinearScorer(to_floats(subspace.centre), to_floats(subspace.read)[:, 0])


def _named_sites(sites: Any, own: Subspace | None) -> list[Site] | None:
    if sites is None and own and own.origin:
        sites = own.origin.site
    named = None if sites is None else list(map(Site.parse, [sites] if isinstance(sites, Site | str) else sites))
    if own and len(named or ()) != 1:
        raise InputError("Your probe belongs to one site. Name only that site (--site), as in 'transformer.h.5@last'.")
    if named == []:
        raise InputError("sites is empty. Name at least one site, or omit it to use the default sites.")
    return named


def _special_ids(encoded: Encoded) -> set[int | None]:
    return encoded.special_ids if encoded.tokens or encoded.inputs.is_text else set()


def _baseline_features(subject: Subject, inputs: Rows, session: Session, features: Features) -> dict[str, Floats]:
    encoded = session.encoded
    outputs = features.outputs
    if encoded.reads_vocabulary:  # The answers are too long to share the pass that captured the activations.
        outputs = to_floats(Session(Encoded(subject.interface, inputs)).run([()])[0])
    baselines = {"input": input_features(encoded, encoded.inputs.rows), "output": outputs}
    return {name: values for name, values in baselines.items() if values is not None and np.isfinite(values).all()}


class _Scores(NamedTuple):
    values: Floats
    threshold: float


@dataclass(frozen=True, eq=False)
class _Task:
    """The rows of all the sets, the main set's parts, and the cross-validation fold of each fitting row."""

    positive: Flags
    units: Indices
    parts: Parts
    fold: Indices
    rate: float

    def fit(self, features: Floats) -> tuple[LinearScorer, tuple[float, float]]:
        return alarms.fit_scorer(features[self.parts.fit], self.positive[self.parts.fit], self.fold, self.rate)

    def choose(self, features: Features, options: Sequence[Option]) -> tuple[Option, LinearScorer]:
        """Screen all the options quickly, and then cross-validate the best few."""
        merits = dict.fromkeys(options, (0.0, 0.0))
        with progress.stage("Comparing sites"):
            for index, option in enumerate(options if len(options) > FINALISTS else ()):
                fitting = features.of(option, self.parts.fit)
                merits[option] = alarms.screening_merit(fitting, self.positive[self.parts.fit], self.fold, self.rate)
                progress.advance((index + 1) / len(options))
        with progress.stage("Fitting probes"):
            finalists = sorted(options, key=merits.__getitem__, reverse=True)[:FINALISTS]
            fits = {option: self.fit(features.of(option)) for option in finalists}
        best = max(fits, key=lambda option: fits[option][1])
        return best, fits[best][0]

    def scored(self, scores: Floats) -> _Scores:
        return _Scores(scores, alarms.guaranteed_threshold(scores, self.positive, self.units, self.parts, self.rate))

    def performance(self, rows: Indices, scores: _Scores) -> Performance:
        from sklearn.metrics import roc_auc_score, roc_curve  # Slow to import.

        truth, values = self.positive[rows], scores.values[rows]
        recall, false_alarms = (Rate.of(values[of] > scores.threshold, self.units[rows[of]]) for of in (truth, ~truth))
        rates, recalls, _ = roc_curve(truth, values, drop_intermediate=False)
        curve = zip(
            CURVE_RATES.round(5), recalls[np.searchsorted(rates, CURVE_RATES, "right") - 1].round(4), strict=True
        )
        return Performance(
            recall=recall, false_alarms=false_alarms, auc=roc_auc_score(truth, values), curve=list(curve)
        )

    def evaluate(
        self, name: str, source: _Set, rows: Indices, scores: _Scores, rivals: Mapping[str, _Scores], overlap: int = 0
    ) -> Evaluation:
        performance = self.performance(rows, scores)
        is_flagged = scores.values > scores.threshold
        negatives = rows[~self.positive[rows]]
        bound = alarms.false_alarm_bound(is_flagged[negatives], self.units[negatives])
        holds = True if name == HELD_OUT or bound <= self.rate else None
        wrong = rows[is_flagged[rows] != self.positive[rows]]
        wrong = wrong[np.argsort(-abs(scores.values[wrong] - scores.threshold), kind="stable")]
        mistakes = []
        for row in [*wrong[self.positive[wrong]][:MISTAKES], *wrong[~self.positive[wrong]][:MISTAKES]]:
            own_row = row - source.rows[0]
            text = source.data.examples.inputs.describe(own_row)
            mistakes.append(
                Mistake(
                    row=source.data.given_rows[own_row],
                    is_positive=bool(self.positive[row]),
                    score=scores.values[row],
                    text=text and text[:MAX_TEXT_CHARS],
                )
            )
        return Evaluation(
            **dict(performance),
            data=name,
            false_alarm_bound=bound,
            holds=False if performance.false_alarms.low > self.rate else holds,
            overlap=overlap,
            baselines={rival: self.performance(rows, values) for rival, values in rivals.items()},
            mistakes=mistakes,
        )
