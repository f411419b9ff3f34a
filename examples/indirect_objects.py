"""Sentences for the indirect-object task of Wang et al. (2023), with varying names and templates of several lengths.

In each pair the second clause names one person or the other, so the other one is the expected next word.
"""

import random

import claimcard as cc

NAMES = "John Mary Tom James Dan Amy Paul Sarah Mark Anna Kate David Lisa Peter Laura Alice".split()  # noqa: SIM905
PLACES = ["store", "park", "school", "office", "garden", "station"]
THINGS = ["drink", "book", "ring", "snack", "ball", "bag"]
# Each is cut where the second clause names its subject.
TEMPLATES = [
    ("When {} and {} went to the {place}, ", " gave a {thing} to"),
    ("Then, {} and {} had a lot of fun at the {place}. ", " gave a {thing} to"),
    ("After {} and {} got a {thing} at the {place}, ", " decided to give it to"),
    ("While {} and {} were working at the {place}, ", " gave a {thing} to"),
]


def indirect_objects(pairs: int = 32, seed: int = 0) -> cc.Examples:
    rng = random.Random(seed)
    prompts = []
    answers = []
    subjects = []
    for pair in range(pairs):
        receiver, giver = rng.sample(NAMES, 2)
        words = {"place": rng.choice(PLACES), "thing": rng.choice(THINGS)}
        opening, ending = TEMPLATES[pair % len(TEMPLATES)]
        opening = opening.format(*rng.sample([receiver, giver], 2), **words)
        for subject in (giver, receiver):
            prompts.append(opening + subject + ending.format(**words))
            answers.append((f" {receiver}", f" {giver}"))
            subjects.append((len(opening), len(opening) + len(subject)))  # The name occurs twice, so give its range.
    versions = ["clean", "corrupted"] * pairs
    ids = [row // 2 for row in range(2 * pairs)]
    return cc.Examples(prompts, versions, pair=ids, answers=answers, spans={"subject": subjects}, name="version")
