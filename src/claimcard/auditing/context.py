"""What a reader needs beside the verdict: the examples that moved most, and the caveats that apply."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from claimcard.auditing.card import Affected, Boundary
from claimcard.auditing.evidence import USE, Setting, Verdict
from claimcard.causal.paired import PairedStudy
from claimcard.causal.study import Study
from claimcard.core.version import __version__
from claimcard.data.images import thumbnails
from claimcard.models.huggingface import revision_of

SHOWN = 5
UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\xa0\u200b\u202f\ufeff]")
SURE_LOGIT = np.log(99)


def boundary(study: Study) -> Boundary:
    return Boundary(
        model=study.subject.name,
        revision=revision_of(study.subject.module),
        weights=study.session.fingerprint,
        dtype=str(study.session.encoded.dtype or "float32").removeprefix("torch."),
        data=study.fingerprint,
        edit="paired patch" if study.design == "paired" else "within-label mean shift",
        engine=study.session.engine.description,
        seed=study.seed,
        claimcard=__version__,
    )


def most_affected(study: Study, output: str) -> list[Affected]:
    """The pairs whose swap changed an output most, or without pairs the rows that the strongest site's shift did."""
    if isinstance(study, PairedStudy):
        after = study.swapped
    else:
        after = study.site_changes[int(np.argmax([study.site_effect(site).r for site in study.sites]))].after
    moves, examples, column = study.moves, study.examples, study.outputs.tested.index(output)
    before = study.baseline.logits[moves.rows]
    flipped = (study.outputs.decisions(before) != study.outputs.decisions(after))[:, column]
    change = abs(after - before)[:, column] * (moves.forward if examples.pair else 1)
    found = []
    for item in np.argsort(-change, kind="stable")[: min(SHOWN, np.count_nonzero(change))]:
        row, towards = int(moves.rows[item]), int(moves.towards[item])
        members = [row, towards] if examples.pair else [row]
        shown: dict[str, Any] = {
            "inputs": [text for member in members if (text := examples.inputs.describe(member))],
            "images": [],
        }
        if examples.inputs.kind in ("image", "tensor", "image and text"):
            items = [examples.inputs.items[member] for member in members]
            shown["images"] = thumbnails([item[0] if isinstance(item, tuple) else item for item in items])
        if examples.pair:
            name, values = f"pair {examples.pair.at(row)}", (examples.concept.at(row), examples.concept.at(towards))
        else:
            first, second = moves.names[moves.contrast[item]]
            name, values = f"row {study.given_rows[row]}", (first, second) if moves.forward[item] else (second, first)
        logits = {"before": before[item, column], "after": after[item, column]}
        found.append(Affected(id=name, values=values, flipped=bool(flipped[item]), **shown, **logits))
    return found


def notes(study: Study, setting: Setting, verdict: Verdict) -> list[str]:
    return [*_about_data(study), *_about_sites(study), *_about_verdict(study, setting, verdict)]


def _about_data(study: Study) -> Iterator[str]:
    examples, moves = study.examples, study.moves
    yield from examples.notes
    for column, merged in examples.merged.items():
        for value, spellings in merged.items():
            yield f"In {column!r}, {', '.join(map(repr, spellings))} were read as {value!r}."
    if examples.label and len(examples.label.values) > 1 and not study.targets.label.max():
        yield "The label changes within pairs, or has very many values, so probes and fits were not adjusted for it."
    if examples.numeric:
        split = "Pairs run from the lower value to the higher" if examples.pair else "It was split at its median"
        yield f"The concept is a number. {split}, and a probe's AUC is for its upper half against its lower."
    if study.outputs.kind == "multilabel" and study.outputs.bounded:
        yield "The outputs all lie between 0 and 1, and were read as probabilities."
    if examples.placebo:
        yield "The mean square effect of the placebo twins was subtracted from R."
    if examples.inputs.is_text:
        texts = [examples.inputs.describe(row) or "" for row in range(len(examples))]
        if count := sum(bool(UNSEEN.search(text)) for text in texts):
            yield f"{count} text(s) hold no-break spaces or invisible characters, and went to the model as they are."
        if study.session.encoded.continued and (count := sum(text != text.rstrip() for text in texts)):
            yield f"{count} text(s) end in white space, which the model reads as a token before the answer."
    if examples.pair:
        tokens = study.session.encoded.tokens
        keys = [row.ids for row in tokens] if tokens and examples.inputs.is_text else examples.inputs.digests()
        if count := sum(keys[row] == keys[other] for row, other in zip(moves.rows, moves.towards, strict=True)) // 2:
            yield f"In {count} pair(s) the model gets the same input twice, which dilutes the effect."


def _about_sites(study: Study) -> Iterator[str]:
    encoded, moves = study.session.encoded, study.moves
    for way, reason in study.session.engine.refusals.items():
        yield f"The fast path {way!r} was dropped at some sites ({reason}). That costs time, and no accuracy."
    if study.examples.pair and any(site.position == "diff" for site in study.sites):
        lengths = np.diff(encoded.spans)[:, 0]
        if count := np.count_nonzero(lengths[moves.rows] != lengths[moves.towards]) // 2:
            yield f"In {count} pair(s) the differing spans have unequal lengths, and were matched from their ends."
    whole = [
        site
        for site, change in zip(study.sites, study.site_changes, strict=True)
        if site.position in (None, "all") and not change.all_paths
    ]
    if study.examples.pair and encoded.tokens and any(study.session.tap(site).is_sequence for site in whole):
        lengths = np.array([len(tokens.ids) for tokens in encoded.tokens])
        if count := np.count_nonzero(lengths[moves.rows] != lengths[moves.towards]) // 2:
            yield f"In {count} pair(s) the texts have unequal lengths, so whole sites were matched from both ends."
    for site in study.sites:
        if site.position is None and study.session.tap(site).layout.is_map:
            yield "Feature maps are averaged over positions for probes, and a candidate shifts all positions alike."
            break


def _about_verdict(study: Study, setting: Setting, verdict: Verdict) -> Iterator[str]:
    if verdict in USE or verdict is Verdict.INCONCLUSIVE:
        return
    if setting.design == "paired":
        yield f"Use on fewer than {3 / setting.input_effect.fewest:.1%} of inputs is not excluded."
    sure = (abs(study.baseline.logits) > SURE_LOGIT).all(1).mean()
    if study.outputs.kind != "value" and sure > 0.5:
        yield f"The model is over 99% sure of {sure:.0%} of the examples. Less clear ones could show a larger effect."
