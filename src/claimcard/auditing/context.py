"""What a reader needs beside the verdict: the boundary of the claim, and the caveats that apply."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from claimcard.auditing.card import Boundary, SiteResult
from claimcard.auditing.evidence import USE, Setting, Verdict
from claimcard.auditing.settling import tipping_words
from claimcard.causal.slices import FEWEST_TO_SEARCH
from claimcard.causal.study import Study
from claimcard.core.errors import listing
from claimcard.core.version import __version__
from claimcard.data.examples import distinct_within
from claimcard.models.huggingface import revision_of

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


def notes(study: Study, setting: Setting, verdict: Verdict, sites: Sequence[SiteResult]) -> list[str]:
    return [*_about_data(study), *_about_sites(study), *_about_verdict(study, setting, verdict, sites)]


def _about_data(study: Study) -> Iterator[str]:
    examples = study.examples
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
        yield "The placebo twins' effect is subtracted before use is declared, and never to clear the model."
    if examples.inputs.is_text:
        texts = [examples.inputs.describe(row) or "" for row in range(len(examples))]
        if count := sum(bool(UNSEEN.search(text)) for text in texts):
            yield f"{count} text(s) hold no-break spaces or invisible characters, and went to the model as they are."
        if study.session.encoded.continued and (count := sum(text != text.rstrip() for text in texts)):
            yield f"{count} text(s) end in white space, which the model reads as a token before the answer."
    if study.identical_pairs:
        yield f"{study.identical_pairs:,} pair(s) were left out, since the model receives the same input twice."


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


def _about_verdict(study: Study, setting: Setting, verdict: Verdict, sites: Sequence[SiteResult]) -> Iterator[str]:
    decisions = setting.decisions
    if decisions and decisions.untested:
        yield f"No example gets these decisions, so they are untested: {listing(decisions.untested, 5)}."
    if study.examples.pair and not decisions:
        yield "A regressor's decisions were not tested. If its value meets a cut-off, give that (--threshold or --top)."
    if verdict in USE and setting.tipping_point:
        faults = tipping_words(setting.tipping_point)
        yield f"Tipping point: {faults} would give this gap in a model that ignores the concept."
    if verdict in USE or verdict is Verdict.INCONCLUSIVE:
        return
    if study.examples.pair:
        groups = distinct_within(study.moves.contrast, study.targets.group[study.moves.rows]).min()
        unit = "groups" if study.examples.group else "inputs"
        yield f"Use on fewer than {3 / groups:.1%} of {unit} is not excluded, since {groups:,} were sampled."
        if groups < FEWEST_TO_SEARCH:
            yield f"Groups that nobody named were not searched for, which takes {FEWEST_TO_SEARCH} {unit}."
    if cancelled := [site.name for site in sites if site.verdict in USE]:
        yield f"Changing the concept at {cancelled[0]} alone moves the output, so other paths cancel it in the model."
    sure = (abs(study.baseline.logits) > SURE_LOGIT).all(1).mean()
    if study.outputs.kind != "value" and sure > 0.5:
        yield f"The model is over 99% sure of {sure:.0%} of the examples. Less clear ones could show a larger effect."
