"""Category vectors and the hierarchy tests of Park, Choe, Jiang and Veitch (2024).

Whitened noise in many dimensions passes their orthogonality tests too. So every figure here is made again with the
vocabulary's rows shuffled, and each vector is scored on words that it was not fitted to.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, combinations
from typing import TypeAlias

import numpy as np
import torch
from sklearn.covariance import ledoit_wolf
from torch import Tensor

from claimcard.core.arrays import Floats
from claimcard.core.errors import InputError
from claimcard.core.stats import stream
from claimcard.research.readout.directions import Token
from claimcard.research.readout.geometry import RepresentationGeometry
from claimcard.research.readout.results import CategoryScore, Hierarchy, Statement

FEWEST_TOKENS = 10
FITTED_SHARE = 0.7
RANDOM_TOKENS = 1000

# For each parent, its children's words.
Tree: TypeAlias = Mapping[str, Mapping[str, Sequence[str]]]
EVERYTHING = "all of them"


def spellings(geometry: RepresentationGeometry, words: Iterable[str], prefix: str = " ") -> list[int]:
    """The tokens of the words, in lower case and capitalised, singular and plural, where each is one token."""
    forms = []
    for word in words:
        for stem in (word.strip().lower(), word.strip().capitalize()):
            forms += [prefix + stem, prefix + _plural(stem)]
    return geometry.vocabulary.usable(forms)


def _plural(word: str) -> str:
    if word.endswith("y") and word[-2:-1] not in "aeiou":
        return word[:-1] + "ies"
    return word + ("es" if word.endswith(("s", "x", "ch", "sh")) else "s")


def _whitened(geometry: RepresentationGeometry, tokens: Iterable[Token]) -> Floats:
    return geometry.whiten_measurement(geometry.token_vectors(tokens) - geometry.mean).numpy()


def _estimate(vectors: Floats) -> Floats:
    """The direction in which a category's vectors vary least beside their mean, as long as their mean projection."""
    mean = vectors.mean(0)
    covariance, _ = ledoit_wolf(vectors)  # Shrunk, since there are often fewer words than dimensions.
    direction = np.linalg.solve(covariance, mean)
    return direction * (mean @ direction) / (direction @ direction)


def category_vector(geometry: RepresentationGeometry, tokens: Sequence[Token]) -> Tensor:
    """The measurement on which a category's tokens all project alike. It can be a vertex for `categorical`.

    Args:
        geometry: The model's geometry.
        tokens: The category's members, 10 or more, as ids or strings.

    Returns:
        `[d]`.

    Raises:
        InputError: If there are too few, or one is no token.

    Examples:
        >>> module, tokenizer = language_model.module, language_model.tokenizer
        >>> geometry = cc.RepresentationGeometry.from_model(module, tokenizer, ridge=1e-4)
        >>> cc.category_vector(geometry, range(5, 20)).shape
        torch.Size([32])
    """
    if len(tokens) < FEWEST_TOKENS:
        raise InputError(f"A category needs {FEWEST_TOKENS} tokens, and this has {len(tokens)}. Add words.")
    return geometry.unwhiten_measurement(_estimate(_whitened(geometry, tokens)))


def category_hierarchy(geometry: RepresentationGeometry, tree: Tree, seed: int = 0, prefix: str = " ") -> Hierarchy:
    """Score each category on held-out words, and test the four statements of orthogonality.

    Args:
        geometry: One with a tokenizer.
        tree: For each parent, each child's words. Plurals and capitalised forms are added.
        seed: Chooses the held-out words, and the shuffle of the vocabulary.
        prefix: Goes before every word, since most tokenizers keep the space with it.

    Returns:
        Each category's scores and the cosines, beside the same with the vocabulary's rows shuffled.

    Raises:
        InputError: If no category has 10 words that are one token each.

    Examples:
        >>> module, tokenizer = language_model.module, language_model.tokenizer
        >>> geometry = cc.RepresentationGeometry.from_model(module, tokenizer, ridge=1e-4)
        >>> food = ["soup", "pie", "rice", "tea", "cake"]
        >>> places = ["cafe", "diner", "inn", "bar", "home"]
        >>> cc.category_hierarchy(geometry, {"nouns": {"food": food, "places": places}}).too_small
        {'nouns: food': 5, 'nouns: places': 5}
    """
    every_category, children_of = _categories(geometry, tree, prefix)
    too_small = {name: len(ids) for name, ids in every_category.items() if len(ids) < FEWEST_TOKENS}
    tokens = {name: ids for name, ids in every_category.items() if name not in too_small}
    if not tokens:
        raise InputError(f"No category has {FEWEST_TOKENS} words that are one token each. Add words.")

    rng = stream(seed, "hierarchy")
    splits = {name: np.split(rng.permutation(ids), [round(FITTED_SHARE * len(ids))]) for name, ids in tokens.items()}
    population = geometry.token_ids
    stand_in = dict(zip(population, rng.permutation(population), strict=True))
    random_tokens = _whitened(geometry, rng.choice(population, RANDOM_TOKENS))

    def shuffled_rows(ids: Iterable[int]) -> Floats:
        return _whitened(geometry, [stand_in.get(token, token) for token in ids])

    real = {}
    shuffled = {}
    scores = []
    for name, (fitted, held_out) in splits.items():
        members = _whitened(geometry, fitted)
        real[name] = _estimate(members)
        shuffled[name] = _estimate(shuffled_rows(fitted))
        score = CategoryScore(
            name=name,
            tokens=len(tokens[name]),
            fitted=_mean_projection(members, real[name]),
            held_out=_mean_projection(_whitened(geometry, held_out), real[name]),
            random=_mean_projection(random_tokens, real[name]),
            shuffled_held_out=_mean_projection(shuffled_rows(held_out), shuffled[name]),
        )
        scores.append(score)

    families = {}
    for parent, children in children_of.items():
        if parent in tokens:
            families[parent] = [child for child in children if child in tokens]
    controls = _cosines(shuffled, families)
    statements = []
    for name, cosines in _cosines(real, families).items():
        if cosines:
            statements.append(Statement(name=name, cosines=cosines, shuffled=controls[name]))
    return Hierarchy(categories=scores, statements=statements, too_small=too_small)


def _categories(
    geometry: RepresentationGeometry, tree: Tree, prefix: str
) -> tuple[dict[str, list[int]], dict[str, list[str]]]:
    """The tokens of each parent, each child and the root; and the names of each parent's children."""
    parents = {}
    children: dict[str, list[int]] = {}
    children_of = {}
    for parent, word_lists in tree.items():
        family = {f"{parent}: {name}": spellings(geometry, words, prefix) for name, words in word_lists.items()}
        parents[parent] = _union(family.values())
        children_of[parent] = list(family)
        if len(family) > 1:  # An only child is the same as its parent.
            children |= family
    tokens = parents | children
    if len(tree) > 1:
        tokens[EVERYTHING] = _union(tokens.values())
    return tokens, children_of


def _union(token_lists: Iterable[list[int]]) -> list[int]:
    return sorted(set(chain.from_iterable(token_lists)))


def _mean_projection(vectors: Floats, category: Floats) -> float:
    return float((vectors @ category).mean() / (category @ category))


def _cosines(vectors: Mapping[str, Floats], families: Mapping[str, list[str]]) -> dict[str, list[float]]:
    """Every case of the four statements of orthogonality, and of one that should fail."""
    with_step = []
    with_contrast = []
    two_contrasts = []
    two_steps = []
    wrong_parent = []
    for name, child_names in families.items():
        parent = vectors[name]
        children = [vectors[child] for child in child_names]
        other_parents = [vectors[other] for other in families if other != name]
        for child in children:
            with_step.append(_cosine(parent, child - parent))
            if EVERYTHING in vectors:
                two_steps.append(_cosine(parent - vectors[EVERYTHING], child - parent))
            wrong_parent += [_cosine(other, child - other) for other in other_parents]
        for child, sibling in combinations(children, 2):
            with_contrast.append(_cosine(parent, child - sibling))
            two_contrasts += [_cosine(parent - other, child - sibling) for other in other_parents]
    return {
        "parent, and child − parent": with_step,
        "parent, and a contrast of its children": with_contrast,
        "a contrast of parents, and one of children": two_contrasts,
        "parent − grandparent, and child − parent": two_steps,
        "control: the wrong parent": wrong_parent,
    }


def _cosine(first: Floats, second: Floats) -> float:
    return float(torch.cosine_similarity(torch.from_numpy(first), torch.from_numpy(second), 0))
