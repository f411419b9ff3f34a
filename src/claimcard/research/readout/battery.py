"""All the experiments on one model, for `claimcard geometry`."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from claimcard.core import progress
from claimcard.core.errors import InputError
from claimcard.core.files import read_text
from claimcard.data.columns import fold
from claimcard.model.subject import Subject
from claimcard.research.readout import experiments
from claimcard.research.readout.geometry import RepresentationGeometry
from claimcard.research.readout.hierarchy import Tree, category_hierarchy
from claimcard.research.readout.results import ConceptResult, GeometryReport

# MERGED: Reading word pairs, contexts and categories.


@dataclass(frozen=True)
class Contexts:
    """Texts that lead up to a word, for each of two concept values."""

    names: tuple[str, str]
    texts: tuple[list[str], list[str]]


def named_files(paths: Sequence[Path], suffixes: Sequence[str]) -> dict[str, Path]:
    """The files, and those in the folders, each under its name without the suffix or any brackets."""
    files: dict[str, Path] = {}
    for path in paths:
        found = sorted(file for file in path.iterdir() if file.suffix.lower() in suffixes) if path.is_dir() else [path]
        if not found:
            raise InputError(f"The folder {str(path)!r} has no {suffixes[0]} file. Check the path.")
        for file in found:
            if files.setdefault(file.stem.strip("[]"), file) != file:
                raise InputError(f"Two files are called {file.stem!r}, and their results would be mixed. Rename one.")
    return files


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """Two words on each line, parted by a tab, a comma, a semicolon, a bar or spaces."""
    pairs = []
    for number, line in enumerate(_composed(path).splitlines(), start=1):
        # Spaces part the words only where nothing else does, since a word may hold one.
        separator = r"[\t,;|]" if re.search(r"[\t,;|]", line) else r"\s+"
        cells = [cell.strip().strip('"') for cell in re.split(separator, line)]
        if words := list(filter(None, cells)):
            if len(words) != 2:
                raise InputError(f"Line {number} of {path.name} has {len(words)} word(s). Give each line one pair.")
            pairs.append((words[0], words[1]))
    if not pairs:
        raise InputError(f"{path.name} has no pairs. Give each line two words, parted by a tab.")
    return pairs


def read_contexts(path: Path) -> Contexts:
    """JSON Lines with `contexts0` and `contexts1`. A final `word0` or `word1` is removed from each context."""
    texts: tuple[list[str], list[str]] = ([], [])
    names = set()
    for number, line in enumerate(_composed(path).split("\n"), start=1):
        if not line.strip():
            continue
        record = _json(line, f"Line {number} of {path.name}")
        languages = fold(str(record.get("lang0", "first"))), fold(str(record.get("lang1", "second")))
        names.add(languages)
        for side in (0, 1):
            word = str(record.get(f"word{side}", ""))
            for text in _strings(record, f"contexts{side}", f"line {number} of {path.name}"):
                texts[side].append(text.rstrip().removesuffix(word).rstrip())
    if len(names) != 1:
        raise InputError(
            f"{path.name} must compare one pair of languages, and has {len(names)}. Split it, or fill it in."
        )
    return Contexts(names.pop(), texts)


def read_categories(path: Path) -> dict[str, list[str]]:
    """A JSON object from each category to its words."""
    content = _json(_composed(path), path.name)
    return {name: _strings(content, name, path.name) for name in content}


def _composed(path: Path) -> str:
    """A vocabulary holds é as one character, and some systems save it as two."""
    return unicodedata.normalize("NFC", read_text(path))


def _json(text: str, where: str) -> dict[str, Any]:
    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise InputError(f"{where} repeats a key. Join the two entries.")
        return dict(pairs)

    try:
        content = json.loads(text, object_pairs_hook=distinct)
    except json.JSONDecodeError as error:
        raise InputError(f"{where} is not JSON: {error}. Write one JSON object.") from error
    if not isinstance(content, dict):
        raise InputError(f"{where} is a JSON {type(content).__name__}. Write one JSON object.")
    return content


def _strings(record: dict[str, Any], key: str, where: str) -> list[str]:
    value = record.get(key)
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise InputError(f"In {where}, {key!r} is missing, or is no list of texts. Give it one.")
    return value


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
