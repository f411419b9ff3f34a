"""All the experiments on one model, for `claimcard geometry`."""

from collections.abc import Mapping, Sequence
from typing import Any

from claimcard.core import progress
from claimcard.models.subject import Subject
from claimcard.readout import experiments
from claimcard.readout.geometry import RepresentationGeometry
from claimcard.readout.hierarchy import Tree, category_hierarchy
from claimcard.readout.results import ConceptResult, GeometryReport
from claimcard.readout.word_lists import Contexts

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
    """`prefix` goes before every word, since most tokenizers keep the space with it."""
    followed = geometry.usable_pairs((prefix + lo, prefix + hi) for lo, hi in contrasts)
    notes = [f"A contrast was left out of the intervention. {reason}" for _, reason in followed.dropped]
    prompted = experiments.readout_states(geometry, subject, prompts) if followed.kept else None
    sides = []
    for texts in contexts.texts if contexts else ():
        if empty := texts.count(""):
            notes.append(f"{empty} context(s) held nothing but the word itself, and were left out.")
        sides.append(experiments.readout_states(geometry, subject, [text for text in texts if text]))
    concepts = {}
    directions = {}
    with progress.stage("Testing directions"):
        for name, words in word_lists.items():
            kept, dropped = geometry.usable_pairs((prefix + lo, prefix + hi) for lo, hi in words)
            found: dict[str, Any] = {}
            if kept:
                direction = directions[name] = geometry.concept_direction(kept)
                found["dispersion"] = direction.dispersion
                if len(kept) > 1:
                    found["leave_one_out"] = experiments.leave_one_out(geometry, direction, seed)
                if sides:
                    low, high = sides
                    found["measurement"] = experiments.measure_contexts(direction, low, high)
                    found["agreement"] = experiments.context_agreement(geometry, direction, low, high, seed)
                if prompted is not None:
                    found["intervention"] = experiments.intervene(geometry, direction, prompted, followed.kept)
            concepts[name] = ConceptResult(pairs=len(kept), dropped=[reason for _, reason in dropped], **found)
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
