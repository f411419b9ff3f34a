"""Prompts for the greater-than task of Hanna, Liu and Variengien (2023), for GPT-2's tokenizer.

A clean prompt must be continued with a later year. Its corrupted version starts in year 01, so any year will do.
"""

import random

import claimcard as cc

EVENTS = "war siege reign journey famine dispute voyage alliance truce drought revolt project".split()  # noqa: SIM905
YEARS = [f"{year:02}" for year in range(100)]


def greater_than(tokenizer, pairs: int = 128, seed: int = 0) -> cc.Examples:
    def is_split_in_half(century: int, year: int) -> bool:
        return [len(token) for token in tokenizer.tokenize(f" {century}{year:02}")] == [3, 2]

    starts = [(century, year) for century in range(11, 18) for year in range(2, 99) if is_split_in_half(century, year)]
    starts = [(century, year) for century, year in starts if is_split_in_half(century, 1)]
    prompts = []
    answers = []
    cases = [(event, *start) for event in EVENTS for start in starts]
    for event, century, year in random.Random(seed).sample(cases, pairs):
        prompts += [
            f"The {event} lasted from the year {century}{start:02} to the year {century}" for start in (year, 1)
        ]
        answers += [(YEARS[: year + 1], YEARS[year + 1 :])] * 2
    ids = [row // 2 for row in range(2 * pairs)]
    return cc.Examples(prompts, ["clean", "corrupted"] * pairs, pair=ids, answers=answers, name="version")
