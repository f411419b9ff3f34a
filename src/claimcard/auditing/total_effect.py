"""The first step of an audit: what changing the concept in the input does, overall and in groups."""

from collections.abc import Iterator

import numpy as np

from claimcard.auditing.breakdown import breakdown
from claimcard.auditing.evidence import USE, FoundGroup, GroupEffect, Setting
from claimcard.auditing.levels import Level, beyond, level, shows_use
from claimcard.auditing.stakes import used_stake
from claimcard.auditing.swap import MILD_CORRELATION, MILD_LABEL_NOISE, decide_swap, groups_at, using_group
from claimcard.causal.paired import PairedStudy
from claimcard.causal.records import ContrastEffect, TippingPoint
from claimcard.causal.slices import Slice, Suspect, best_slice, suspect_of
from claimcard.causal.study import Study
from claimcard.causal.tipping import tipping_point
from claimcard.causal.unpaired import UnpairedStudy, categories
from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats
from claimcard.data.traits import column_traits, word_traits


def total_effect(study: Study) -> tuple[Setting, Flags]:
    """The evidence on the model as a whole, and the moves that its verdict rests on: a group's, or else all."""
    effect = study.bounds.effect(study.input_effect, study.total)
    setting = Setting(
        design=study.design,
        margins=study.bounds.margins,
        input_effect=effect,
        output_varies=study.baseline.varies,
        groups=study.groups,
        breakdown=breakdown(study, effect),
        decisions=study.decisions_among(np.ones(len(study.rows), dtype=bool)),
    )
    focus = _rows_of(study, None if _whole_shows_use(setting) else using_group(setting))[study.anchors(study.moves)]
    if isinstance(study, UnpairedStudy):
        return setting.model_copy(update={"tipping_point": _tipping_point(study, setting)}), focus
    assert isinstance(study, PairedStudy)
    if decide_swap(setting).verdict not in USE and (found := _unnamed_group(study)):
        return setting.model_copy(update={"found_group": found[0]}), found[1]
    return setting, focus


def _whole_shows_use(setting: Setting) -> bool:
    stakes = [*setting.decisions.contrasts, *setting.decisions.classes] if setting.decisions else []
    return level(setting.input_effect, setting.margins) is Level.USE or bool(used_stake(stakes, setting.margins))


def _rows_of(study: Study, group: GroupEffect | None) -> Flags:
    """The rows of a named group, or all of them."""
    if group is None:
        return np.ones(len(study.rows), dtype=bool)
    (column,) = (column for column in study.examples.by if column.name == group.column)
    return column.codes == column.values.index(group.value)


def _unnamed_group(study: PairedStudy) -> tuple[FoundGroup, Flags] | None:
    """A group that the search confirms, and its moves."""
    margins, pairs = study.bounds.margins, study.moves.take(np.flatnonzero(study.moves.forward))
    suspect = suspect_of(study.baseline, study.placebo, pairs, study.targets.group, margins, study.seed)
    if suspect is None:
        return None
    with progress.stage("Searching for groups"):
        found = best_slice(suspect, dict(_features(study, suspect)), study.baseline, margins, study.seed)
    if not (found and found.is_confirmed(*margins.in_sigmas(study.baseline.sigma[0, suspect.output]))):
        return None
    moves = np.isin(study.moves.unit, suspect.pairs.unit[found.members])
    return _described(study, suspect, found), moves


def _features(study: Study, suspect: Suspect) -> Iterator[tuple[str, Floats]]:
    """A table's own columns, and the states at the first, middle and last site.

    Each is the mean of a pair's members. Their difference would only repeat the change that is to be predicted.
    """
    rows, partners = suspect.pairs.rows, suspect.pairs.towards
    if (table := study.examples.inputs.table(study.rows)) is not None and np.isfinite(table).all():
        yield "input", (table[rows] + table[partners]) / 2
    for site in dict.fromkeys([*study.sites[:1], *study.sites[len(study.sites) // 2 :][:1], *study.sites[-1:]]):
        states = study.states(site)
        yield str(site), (states[rows] + states[partners]) / 2


def _described(study: Study, suspect: Suspect, found: Slice) -> FoundGroup:
    pairs, held_out = suspect.pairs, found.members & ~suspect.searched
    first, second = study.baseline.logits[pairs.rows], study.baseline.logits[pairs.towards]
    change = (second - first)[:, suspect.output]
    flipped = (study.outputs.decisions(first) != study.outputs.decisions(second))[:, suspect.output]
    values, output = pairs.names[pairs.contrast[0]], study.outputs.tested[suspect.output]
    return FoundGroup(
        source=found.source,
        first=values[0],
        second=values[1],
        output=output,
        share=found.members.mean(),
        pairs=held_out.sum(),
        flips=flipped[held_out].sum(),
        mean=change[held_out].mean(),
        elsewhere=change[~found.members].sum() / max((~found.members).sum(), 1),
        effect=found.effect,
        traits=column_traits(study.examples, pairs.rows, found.members),
        words=word_traits(study.examples, pairs.rows, found.members),
    )


def _tipping_point(study: UnpairedStudy, setting: Setting) -> TippingPoint | None:
    """Of the contrasts that pass a margin, that of the one which is hardest to explain away."""
    margins = setting.margins
    for wanted in (Level.USE, Level.CONFIDENCE):
        parts = [(group.effect, _rows_of(study, group)) for group in groups_at(wanted, setting) if group.effect]
        if level(setting.input_effect, margins) is wanted:
            parts = [(setting.input_effect, _rows_of(study, None))]
        points = [
            _tipping_among(study, contrast, among)
            for effect, among in parts
            for contrast in effect.decisive
            if shows_use(contrast, margins)
            or (wanted is Level.CONFIDENCE and beyond(contrast.logit, contrast, margins))
        ]
        if points:
            return max(points, key=_robustness)
    return None


def _tipping_among(study: UnpairedStudy, contrast: ContrastEffect, among: Flags) -> TippingPoint:
    values, label = categories(study.examples)[1], study.targets.label
    is_first, is_second = (
        among & (study.concept == values.index(value)) for value in (contrast.first, contrast.second)
    )
    shared_labels = np.intersect1d(label[is_first], label[is_second])
    rows = np.flatnonzero((is_first | is_second) & np.isin(label, shared_labels))
    output = study.baseline.logits[rows, study.outputs.tested.index(contrast.output)]
    return tipping_point(contrast, output, is_second[rows], study.targets.take(rows))


def _robustness(point: TippingPoint) -> float:
    """How many times larger than a mild fault the least explanation is."""
    noise = np.inf if point.label_noise is None else point.label_noise
    return min(point.correlation / MILD_CORRELATION, noise / MILD_LABEL_NOISE)
