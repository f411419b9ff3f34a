"""The audit, from top to bottom."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import nn

from claimcard.auditing import context, sentences
from claimcard.auditing.card import Boundary, ClaimCard, SiteResult, Sites
from claimcard.auditing.decide import decide, decide_site
from claimcard.auditing.evidence import Setting, SiteEvidence
from claimcard.auditing.findings import Profile
from claimcard.auditing.gather import site_evidence
from claimcard.auditing.levels import Level, level
from claimcard.auditing.profile import controls
from claimcard.auditing.trial import Split, Trial, share
from claimcard.causal.paired import PairedStudy
from claimcard.causal.records import Margins
from claimcard.causal.study import Study
from claimcard.causal.unpaired import UnpairedStudy
from claimcard.core import progress
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.core.version import __version__
from claimcard.data.examples import Examples, canonical
from claimcard.models.defaults import default_sites
from claimcard.models.huggingface import revision_of
from claimcard.models.subject import Subject, as_subject, opened


def audit(
    model: nn.Module | Subject,
    examples: Examples,
    sites: Iterable[Site | str] | None = None,
    seed: int = 0,
    *,
    margins: Margins | None = None,
    candidate: str = "mean_shift",
) -> ClaimCard:
    """Is the concept only decodable, or does the model use it?

    Args:
        model: A module, or a `Subject` where it needs a tokenizer, answers or a declared kind of output.
        examples: With pair ids the paired procedure runs, and otherwise the unpaired one.
        sites: Where to probe and edit. By default the blocks' outputs, at the position that the head reads.
        seed: Sets every split, shuffle and donor.
        margins: The smallest effects that count as use.
        candidate: The fit to test at each site: `mean_shift`, `leace` or `probe`.
    """
    subject, margins = as_subject(model), margins or Margins()
    with studying(subject, examples, sites, margins, seed) as (study, data):
        # Does the concept matter at all? Then: through which sites, and can a probe read it there?
        swap = study.input_effect()
        setting = Setting(
            design=study.design,
            margins=margins,
            input_effect=study.bounds.effect(swap, study.total),
            output_varies=study.baseline.varies,
        )
        changes = study.site_changes()
        evidence = site_evidence(study, changes, setting)

        # How much of each site's effect does a subspace carry, fitted on one half and tested on the other?
        split = Split.of(study, seed)
        trials = [
            Trial(study, split, site, change.after, candidate)
            for site, change in zip(study.sites, changes, strict=True)
        ]
        with progress.stage("Patching candidates"):
            carried = trials[0].changes([trial.patch(trial.candidate) for trial in trials])
        evidence = [
            site.model_copy(update={"share": share(part, trial.whole)})
            for site, part, trial in zip(evidence, carried, trials, strict=True)
        ]
        trial = trials[_focus(evidence, margins)]
        with progress.stage("Running matched controls"):
            findings = [controls.run(trial)]

        ruling = decide(evidence, setting)
        strongest = changes[int(np.argmax([site.effect.r for site in evidence]))].after
        after = study.swapped if isinstance(study, PairedStudy) else strongest
        return ClaimCard(
            **dict(setting),
            **ruling._asdict(),
            summary=sentences.summary(ruling, evidence, setting, examples.concept.name, study.outputs.kind),
            next_step=sentences.next_step(ruling, setting),
            concept=examples.concept.name,
            concept_values=list(study.moves.names[0]) if examples.numeric else examples.concept.values,
            rows=len(examples),
            pairs=study.total if examples.pair else None,
            groups=len(np.unique(study.targets.group)),
            output_kind=study.outputs.kind,
            outputs=study.outputs.names,
            sites=Sites([SiteResult(**dict(site), **decide_site(site, setting)._asdict()) for site in evidence]),
            profile=Profile(
                site=str(trial.site),
                method=candidate,
                rank=trial.candidate.rank,
                fitted_on=len(split.fit),
                tested_on=len(np.unique(trial.moves.rows)),
                depends_on_basis=candidate != "leace" or len(trial.fitter.factors[1]) < trial.candidate.width,
                findings=findings,
            ),
            most_affected=context.most_affected(study, after, setting.input_effect.output),
            merged=examples.merged,
            notes=context.notes(study, setting, ruling.verdict),
            boundary=_boundary(subject, study, data),
            contrasts=study.bounds.contrasts(swap),
        )


@contextmanager
def studying(
    subject: Subject, examples: Examples, sites: Iterable[Site | str] | None, margins: Margins, seed: int
) -> Iterator[tuple[Study, str]]:
    """Borrow the model, and run it once on the examples. Gives the study, and a fingerprint of the data."""
    if not isinstance(examples, Examples):
        raise InputError(f"examples is a {type(examples).__name__}. Pass Examples(inputs, concept=...).")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"The seed is {seed!r}. Give a whole number, 0 or more.")
    design = PairedStudy if examples.pair else UnpairedStudy
    design.moves_of(examples)
    ordered, given_rows, data = canonical(examples)
    inputs, pair = ordered.inputs, ordered.pair.codes if ordered.pair else None
    if ordered.placebo and pair is not None:
        inputs, pair = inputs.followed_by(ordered.placebo), np.concatenate([pair, len(pair) + np.arange(len(pair))])
    with opened(subject, inputs, pair) as session:
        named = [sites] if isinstance(sites, Site | str) else default_sites(session) if sites is None else sites
        if not (chosen := list(dict.fromkeys(map(Site.parse, named)))):
            raise InputError("sites is empty. Name at least one, or leave it out for the default sites.")
        yield design(subject, session, ordered, given_rows, chosen, margins, int(seed)), data


def _focus(evidence: Sequence[SiteEvidence], margins: Margins) -> int:
    """Where the candidate's share is largest, among the sites that show use if there are any."""
    ranks = [(level(site.effect, margins) is Level.USE, site.share is not None, site.share or 0) for site in evidence]
    return ranks.index(max(ranks))


def _boundary(subject: Subject, study: Study, data: str) -> Boundary:
    return Boundary(
        model=subject.name,
        revision=revision_of(subject.module),
        weights=study.session.fingerprint,
        dtype=str(study.session.encoded.dtype or "float32").removeprefix("torch."),
        data=data,
        edit="paired patch" if study.design == "paired" else "within-label mean shift",
        seed=study.seed,
        claimcard=__version__,
    )
