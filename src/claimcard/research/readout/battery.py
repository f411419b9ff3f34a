"""Run every readout experiment on one model, for the `claimcard geometry` command."""

from collections.abc import Mapping, Sequence
from typing import Any

from claimcard.core import progress
from claimcard.model.subject import Subject
from claimcard.research.readout import experiments
from claimcard.research.readout.geometry import RepresentationGeometry
from claimcard.research.readout.hierarchy import Tree, category_hierarchy
from claimcard.research.readout.results import ConceptResult, GeometryReport
from claimcard.research.readout.word_lists import Contexts

CONTRASTS = (("king", "queen"), ("king", "King"))
PROMPTS = (
    "Long live the",
    "The crown was placed on the head of the new",
    "The lion is often called the jungle's",
    "The game of chess ends when you trap the other side's",
    "When his father died, the prince became",
)


def run_experiments(
    subject: Subject,
    geometry: RepresentationGeometry,
    word_lists: Mapping[str, Sequence[tuple[str, str]]],
    contexts: Contexts | None = None,
    tree: Tree | None = None,
    prompts: Sequence[str] = PROMPTS,
    contrasts: Sequence[tuple[str, str]] = CONTRASTS,
    prefix: str = " ",
    seed: int = 0,
) -> GeometryReport:
    """`prefix` is prepended to every word, because most tokenizers include the leading space in the token."""
    usable_contrasts = geometry.usable_pairs((prefix + lo, prefix + hi) for lo, hi in contrasts)
    notes = [f"A contrast was excluded from the intervention. {reason}" for _, reason in usable_contrasts.dropped]
    prompt_states = experiments.readout_states(geometry, subject, prompts) if usable_contrasts.kept else None
    context_states = []
    for texts in contexts.texts if contexts else ():
        if empty := texts.count(""):
            notes.append(f"{empty} context(s) contained only the target word and were skipped.")
        context_states.append(experiments.readout_states(geometry, subject, [text for text in texts if text]))
    concepts = {}
    directions = {}
    with progress.stage("Testing directions"):
        for name, words in word_lists.items():
            kept, dropped = geometry.usable_pairs((prefix + lo, prefix + hi) for lo, hi in words)
            fields: dict[str, Any] = {}
            if kept:
                direction = directions[name] = geometry.concept_direction(kept)
                fields["dispersion"] = direction.dispersion
                if len(kept) > 1:
                    fields["leave_one_out"] = experiments.leave_one_out(geometry, direction, seed)
                if context_states:
                    low, high = context_states
                    fields["measurement"] = experiments.measure_contexts(direction, low, high)
                    fields["agreement"] = experiments.context_agreement(geometry, direction, low, high, seed)
                if prompt_states is not None:
                    fields["intervention"] = experiments.intervene(
                        geometry, direction, prompt_states, usable_contrasts.kept
                    )
            concepts[name] = ConceptResult(pairs=len(kept), dropped=[reason for _, reason in dropped], **fields)
            progress.advance(len(concepts) / len(word_lists))
    return GeometryReport(
        model=subject.name,
        fit=geometry.fit.model_dump(),
        seed=seed,
        concepts=concepts,
        orthogonality=experiments.orthogonality(geometry, directions, seed) if len(directions) > 1 else None,
        contexts=contexts.names if contexts else None,
        prompts=list(prompts),
        hierarchy=category_hierarchy(geometry, tree, seed, prefix) if tree else None,
        notes=notes,
    )
