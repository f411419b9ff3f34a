"""Category vectors and the hierarchy tests of Park, Choe, Jiang and Veitch (2024).

Whitened high-dimensional noise also passes their orthogonality tests. As a control, every statistic is therefore
recomputed with the unembedding's rows shuffled, and each category vector is scored on held-out words.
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

MIN_TOKENS = 10
TRAIN_FRACTION = 0.7
RANDOM_TOKENS = 1000

# Parent category -> child category -> words.
Tree: TypeAlias = Mapping[str, Mapping[str, Sequence[str]]]
ROOT_CATEGORY = "all of them"


def _word_token_ids(geometry: RepresentationGeometry, words: Iterable[str], prefix: str = " ") -> list[int]:
    """Return the ids of each word's single-token forms: lower case and capitalised, singular and plural."""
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


def _lda_vector(vectors: Floats) -> Floats:
    """Return the LDA direction Σ⁻¹μ of a category's vectors, scaled to the length of their mean projection on it."""
    mean = vectors.mean(0)
    covariance, _ = ledoit_wolf(vectors)  # Shrinkage is needed: there are often fewer words than dimensions.
    direction = np.linalg.solve(covariance, mean)
    return direction * (mean @ direction) / (direction @ direction)


def category_vector(geometry: RepresentationGeometry, tokens: Sequence[Token]) -> Tensor:
    """Estimate a category's vector: the measurement on which all of its tokens have about the same projection.

    The result can be used as a vertex in `categorical`.

    Args:
        geometry: The model's readout geometry.
        tokens: At least 10 members of the category, as ids or strings.

    Returns:
        The category vector, `[d]`.

    Raises:
        InputError: If there are too few tokens, or one is invalid.

    Examples:
        >>> module, tokenizer = language_model.module, language_model.tokenizer
        >>> geometry = cc.RepresentationGeometry.from_model(module, tokenizer, ridge=1e-4)
        >>> cc.category_vector(geometry, range(5, 20)).shape
        torch.Size([32])
    """
    if len(tokens) < MIN_TOKENS:
        raise InputError(f"A category needs at least {MIN_TOKENS} tokens, but got {len(tokens)}. Add words.")
    return geometry.unwhiten_measurement(_lda_vector(_whitened(geometry, tokens)))


def category_hierarchy(geometry: RepresentationGeometry, tree: Tree, seed: int = 0, prefix: str = " ") -> Hierarchy:
    """Score each category on held-out words, and test the four orthogonality relations that a hierarchy implies.

    Args:
        geometry: A geometry that has a tokenizer.
        tree: Maps each parent category to its children's words. Plurals and capitalised forms are added.
        seed: Random seed for the held-out split and the vocabulary shuffle.
        prefix: Prepended to every word, because most tokenizers include the leading space in the token.

    Returns:
        The category scores and cosines, with a shuffled-vocabulary control for each.

    Raises:
        InputError: If no category has 10 single-token words.

    Examples:
        >>> module, tokenizer = language_model.module, language_model.tokenizer
        >>> geometry = cc.RepresentationGeometry.from_model(module, tokenizer, ridge=1e-4)
        >>> food = ["soup", "pie", "rice", "tea", "cake"]
        >>> places = ["cafe", "diner", "inn", "bar", "home"]
        >>> cc.category_hierarchy(geometry, {"nouns": {"food": food, "places": places}}).too_small
        {'nouns: food': 5, 'nouns: places': 5}
    """
    all_categories, children_of = _categories(geometry, tree, prefix)
    too_small = {name: len(ids) for name, ids in all_categories.items() if len(ids) < MIN_TOKENS}
    tokens = {name: ids for name, ids in all_categories.items() if name not in too_small}
    if not tokens:
        raise InputError(f"No category has {MIN_TOKENS} single-token words. Add words.")

    rng = stream(seed, "hierarchy")
    splits = {name: np.split(rng.permutation(ids), [round(TRAIN_FRACTION * len(ids))]) for name, ids in tokens.items()}
    population = geometry.token_ids
    permuted_id = dict(zip(population, rng.permutation(population), strict=True))
    random_tokens = _whitened(geometry, rng.choice(population, RANDOM_TOKENS))

    def shuffled_rows(ids: Iterable[int]) -> Floats:
        return _whitened(geometry, [permuted_id.get(token, token) for token in ids])

    real = {}
    shuffled = {}
    scores = []
    for name, (fitted, held_out) in splits.items():
        members = _whitened(geometry, fitted)
        real[name] = _lda_vector(members)
        shuffled[name] = _lda_vector(shuffled_rows(fitted))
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
    controls = _orthogonality_cosines(shuffled, families)
    statements = []
    for name, cosines in _orthogonality_cosines(real, families).items():
        if cosines:
            statements.append(Statement(name=name, cosines=cosines, shuffled=controls[name]))
    return Hierarchy(categories=scores, statements=statements, too_small=too_small)


def _categories(
    geometry: RepresentationGeometry, tree: Tree, prefix: str
) -> tuple[dict[str, list[int]], dict[str, list[str]]]:
    """Return the token ids of every category (parents, children and root), and each parent's child names."""
    parents = {}
    children: dict[str, list[int]] = {}
    children_of = {}
    for parent, word_lists in tree.items():
        family = {f"{parent}: {name}": _word_token_ids(geometry, words, prefix) for name, words in word_lists.items()}
        parents[parent] = _union(family.values())
        children_of[parent] = list(family)
        if len(family) > 1:  # An only child has the same tokens as its parent.
            children |= family
    tokens = parents | children
    if len(tree) > 1:
        tokens[ROOT_CATEGORY] = _union(tokens.values())
    return tokens, children_of


def _union(token_lists: Iterable[list[int]]) -> list[int]:
    return sorted(set(chain.from_iterable(token_lists)))


def _mean_projection(vectors: Floats, category: Floats) -> float:
    return float((vectors @ category).mean() / (category @ category))


def _orthogonality_cosines(vectors: Mapping[str, Floats], families: Mapping[str, list[str]]) -> dict[str, list[float]]:
    """Return the cosines for the four orthogonality relations, and for a control that should not be orthogonal."""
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
            if ROOT_CATEGORY in vectors:
                two_steps.append(_cosine(parent - vectors[ROOT_CATEGORY], child - parent))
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
