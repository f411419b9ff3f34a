"""Category vectors and the hierarchy tests of Park, Choe, Jiang and Veitch (2024).

Whitened noise in many dimensions passes their orthogonality tests too. So every figure here is made again with the
vocabulary's rows shuffled, and each vector is scored on words that it was not fitted to.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import TypeAlias

import numpy as np
import torch
from sklearn.covariance import ledoit_wolf
from torch import Tensor

from claimcard.core.arrays import Floats
from claimcard.core.errors import InputError
from claimcard.core.stats import stream
from claimcard.readout.geometry import RepresentationGeometry
from claimcard.readout.results import CategoryScore, Hierarchy, Statement
from claimcard.readout.vocabulary import Token

FEWEST_TOKENS = 10
FITTED_SHARE = 0.7
RANDOM_TOKENS = 1000

# For each parent, its children's words.
Tree: TypeAlias = Mapping[str, Mapping[str, Sequence[str]]]
EVERYTHING = "all of them"


def spellings(geometry: RepresentationGeometry, words: Iterable[str], prefix: str = " ") -> list[int]:
    """The tokens of the words, in lower case and capitalised, singular and plural, where each is one token."""
    stems = (form for word in words for form in (word.strip().lower(), word.strip().capitalize()))
    return geometry.vocabulary.usable(prefix + form for stem in stems for form in (stem, _plural(stem)))


def _plural(word: str) -> str:
    if word.endswith("y") and word[-2:-1] not in "aeiou":
        return word[:-1] + "ies"
    return word + ("es" if word.endswith(("s", "x", "ch", "sh")) else "s")


def _whitened(geometry: RepresentationGeometry, tokens: Iterable[Token]) -> Floats:
    return geometry.whiten_measurement(geometry.token_vectors(tokens) - geometry.mean).numpy()


def _estimate(vectors: Floats) -> Floats:
    mean = vectors.mean(0)
    direction = np.linalg.solve(ledoit_wolf(vectors)[0], mean)
    return direction * (mean @ direction) / (direction @ direction)


def category_vector(geometry: RepresentationGeometry, tokens: Sequence[Token]) -> Tensor:
    """The measurement on which a category's tokens all project alike. It can be a vertex for `categorical`."""
    if len(tokens) < FEWEST_TOKENS:
        raise InputError(f"A category needs {FEWEST_TOKENS} tokens, and this has {len(tokens)}. Add words.")
    return geometry.unwhiten_measurement(_estimate(_whitened(geometry, tokens)))


def category_hierarchy(geometry: RepresentationGeometry, tree: Tree, seed: int = 0, prefix: str = " ") -> Hierarchy:
    """Score each category on held-out words, and test the four statements of orthogonality."""
    found = {
        parent: {f"{parent}: {name}": spellings(geometry, words, prefix) for name, words in children.items()}
        for parent, children in tree.items()
    }
    tokens = {
        parent: sorted({token for ids in children.values() for token in ids}) for parent, children in found.items()
    }
    tokens |= {name: ids for children in found.values() if len(children) > 1 for name, ids in children.items()}
    if len(found) > 1:
        tokens[EVERYTHING] = sorted({token for ids in tokens.values() for token in ids})
    small = {name: len(ids) for name, ids in tokens.items() if len(ids) < FEWEST_TOKENS}
    tokens = {name: ids for name, ids in tokens.items() if name not in small}
    if not tokens:
        raise InputError(f"No category has {FEWEST_TOKENS} words that are one token each. Add words.")

    rng, population = stream(seed, "hierarchy"), geometry.token_ids
    splits = {name: np.split(rng.permutation(ids), [round(FITTED_SHARE * len(ids))]) for name, ids in tokens.items()}
    moved = dict(zip(population, rng.permutation(population), strict=True))
    random = _whitened(geometry, rng.choice(population, RANDOM_TOKENS))
    readers: list[Callable[[Iterable[int]], Floats]] = [
        lambda ids: _whitened(geometry, ids),
        lambda ids: _whitened(geometry, [moved.get(token, token) for token in ids]),
    ]
    real, shuffled = ({name: _estimate(read(fit)) for name, (fit, _) in splits.items()} for read in readers)

    def score(vectors: Floats, vector: Floats) -> float:
        return float((vectors @ vector).mean() / (vector @ vector))

    scores = [
        CategoryScore(
            name=name,
            tokens=len(tokens[name]),
            fitted=score(readers[0](fit), real[name]),
            held_out=score(readers[0](rest), real[name]),
            random=score(random, real[name]),
            shuffled_held_out=score(readers[1](rest), shuffled[name]),
        )
        for name, (fit, rest) in splits.items()
    ]
    families = {
        parent: [name for name in children if name in tokens] for parent, children in found.items() if parent in tokens
    }
    cosines, controls = (_cosines(vectors, families) for vectors in (real, shuffled))
    statements = [
        Statement(name=name, cosines=values, shuffled=controls[name]) for name, values in cosines.items() if values
    ]
    return Hierarchy(categories=scores, statements=statements, too_small=small)


def _cosines(v: Mapping[str, Floats], families: Mapping[str, list[str]]) -> dict[str, list[float]]:
    below = [(parent, child) for parent, children in families.items() for child in children]
    siblings = [(parent, v[a] - v[b]) for parent, children in families.items() for a, b in combinations(children, 2)]
    pairs = {
        "parent, and child − parent": [(v[p], v[c] - v[p]) for p, c in below],
        "parent, and a contrast of its children": [(v[p], contrast) for p, contrast in siblings],
        "a contrast of parents, and one of children": [
            (v[p] - v[q], c) for p, c in siblings for q in families if q != p
        ],
        "parent − grandparent, and child − parent": [
            (v[p] - v[EVERYTHING], v[c] - v[p]) for p, c in below if EVERYTHING in v
        ],
        "control: the wrong parent": [(v[q], v[c] - v[q]) for p, c in below for q in families if q != p],
    }
    return {
        name: [float(torch.cosine_similarity(torch.from_numpy(a), torch.from_numpy(b), 0)) for a, b in found]
        for name, found in pairs.items()
    }
