"""Measure a default audit's cost, in plain batched passes over the same texts, and compare it with its forecast."""

import argparse
import itertools
import random
import re
import time
from collections import defaultdict
from unittest import mock

import torch
from workloads import timed

import claimcard as cc
from claimcard.core import progress

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT2 = "openai-community/gpt2"
MOST_TIMED_TOKENS = 24_000
COUNTRIES = "France Germany India Iraq Japan Mexico Nigeria Brazil Canada China Russia Syria".split()  # noqa: SIM905
THINGS = "film story play show book song drama comedy series album poem novel".split()  # noqa: SIM905
MOODS = "long short new old slow quiet strange simple local modern serious familiar ordinary dark".split()  # noqa: SIM905
PLACES = "door window table school river office garden station market bridge".split()  # noqa: SIM905
PEOPLE = "author teacher doctor driver farmer pilot singer lawyer guard painter student officer".split()  # noqa: SIM905
ENDS = ["", " today", " this year", " last week", " again", " at home", " for us", " in May", " so far", " after all"]


def reviews(rows):
    """Build pairs that differ in one of two countries. For 360 rows, build 30 sentences with twelve countries each."""
    countries = COUNTRIES if rows == 360 else ["Germany", "Iraq"]
    frames = list(
        itertools.product(["The", "This", "That", "One"], MOODS, THINGS, ["is", "was", "comes", "came"], ENDS)
    )
    frames = random.Random(0).sample(frames, rows // len(countries))
    texts = [
        f"{the} {mood} {thing} {verb} from {country}{end}."
        for the, mood, thing, verb, end in frames
        for country in countries
    ]
    return cc.Examples(texts, countries * len(frames), pair=[row // len(countries) for row in range(rows)])


def subjects(rows):
    """Build pairs with a singular and a plural subject."""
    frames = list(itertools.product(["", "Today ", "I think "], MOODS, PEOPLE, ["near", "by", "behind", "at"], PLACES))
    frames = random.Random(0).sample(frames, rows // 2)
    texts = [f"{lead}the {mood} {who}{s} {at} the {place}" for lead, mood, who, at, place in frames for s in ("", "s")]
    return cc.Examples(texts, ["one", "many"] * len(frames), pair=[row // 2 for row in range(rows)])


def instructed(rows, shared=100, own=30):
    """Build pairs with common instructions, and then words of their own that differ in one, at a random place.

    Each word is one GPT-2 token.
    """
    rng = random.Random(0)
    words = MOODS + THINGS + PLACES + PEOPLE
    instructions = ["Read", *rng.choices(words, k=shared - 1)]
    texts = []
    for _ in range(rows // 2):
        text, place = rng.choices(words, k=own - 1), rng.randrange(own)
        texts += [" ".join([*instructions, *text[:place], word, *text[place:]]) for word in ("he", "they")]
    return cc.Examples(texts, ["one", "many"] * (rows // 2), pair=[row // 2 for row in range(rows)])


@torch.no_grad()
def plain_pass(subject, texts):
    """Run equal-length batches of up to 128 rows. A language model computes only the last position's logits."""
    by_length = defaultdict(list)
    for ids in subject.tokenizer(texts)["input_ids"]:
        by_length[len(ids)].append(ids)
    options = {"logits_to_keep": 1, "use_cache": False} if subject.answers else {}
    for rows in by_length.values():
        for batch in torch.tensor(rows, device=subject.module.device).split(128):
            subject.module(batch, **options)


# Each case has a model, a maker of examples, and its default numbers of rows.
CASES = {
    "distilbert": (SST2, reviews, [360, 4000]),
    "gpt2": (GPT2, subjects, [4000]),
    "gpt2-countries": (GPT2, reviews, [360]),
    "gpt2-instructions": (GPT2, instructed, [200]),
}


def warm_up():
    """Audit a tiny network, so that importing SciPy and scikit-learn is not timed."""
    network = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    concept, pair = torch.arange(80) % 2, torch.arange(80) // 2
    cc.audit(network, cc.Examples(torch.column_stack([torch.randn(40)[pair], concept]), concept, pair=pair))


def compare(case, rows, device):
    model, make, _ = CASES[case]
    answers = {subjects: (" is", " are"), instructed: (" is", " are"), reviews: (" It", " I")}[make]
    subject = cc.Subject.load(model, device=device, answers=answers if model == GPT2 else None)
    examples = make(rows)
    timed_rows = MOST_TIMED_TOKENS // len(subject.tokenizer.encode(examples.inputs.items[0]))
    texts = examples.inputs.items[:timed_rows]  # The texts are shuffled, and time is linear in the rows.
    plain_pass(subject, texts[:16])
    before = timed(lambda: plain_pass(subject, texts))[0]

    said = []
    with (
        mock.patch.object(progress, "_print", lambda message: said.append((time.perf_counter(), message))),
        mock.patch("claimcard.workflows.audit.site_audit.ANNOUNCED_AFTER_SECONDS", 0),
    ):
        began = time.perf_counter()
        seconds, card = timed(lambda: cc.audit(subject, examples))
    after = timed(lambda: plain_pass(subject, texts))[0]  # Timing on both sides cancels a drift in the machine's speed.
    one = (before + after) / 2 * rows / len(texts)
    first_answer = next(moment for moment, message in said if message.startswith("Provisional")) - began
    forecasts = [found[1] for _, message in said if (found := re.search("should take roughly (.*)[.]", message))]
    print(
        f"{case}, {rows:,} rows, {card.verdict.value}: one plain pass {one:.1f} s; the provisional answer "
        f"{first_answer / one:.2f} passes; the card {seconds / one:.2f} passes, or {seconds:.0f} s "
        f"(forecast: {forecasts[0] if forecasts else 'none'}).",
        flush=True,
    )
    return card


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--rows", action="append", type=int)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    warm_up()
    for name in arguments.case or CASES:
        for count in arguments.rows or CASES[name][2]:
            compare(name, count, arguments.device)
