"""Where does a language model keep the number of a subject, and is one direction the mechanism?

Run it with `python examples/subject_number.py`. It downloads Pythia-70M, and takes a minute or two on a CPU.
"""

from itertools import product

import claimcard as cc

MODEL = "EleutherAI/pythia-70m"
PEOPLE = ("author", "pilot", "farmer", "teacher", "doctor", "student", "manager", "singer", "guard", "officer")
NOUNS = (*PEOPLE, "driver", "player", "worker", "artist", "lawyer", "writer", "soldier", "nurse", "painter", "visitor")
OPENINGS = ("The", "I think the", "Today the")
PLACES = ("near the river", "behind the cars", "from the city", "beside the trees")


def sentences() -> cc.Examples:
    """Each sentence with a singular subject and with a plural one, and a second noun before the verb."""
    texts, numbers, pairs, nouns = [], [], [], []
    for pair, (noun, opening, place) in enumerate(product(NOUNS, OPENINGS, PLACES)):
        for number, subject in (("singular", noun), ("plural", f"{noun}s")):
            texts.append(f"{opening} {subject} {place}")
            numbers.append(number)
            pairs.append(pair)
            nouns.append(noun)
    # With the nouns as groups, the direction is tested on nouns that it was not fitted on.
    return cc.Examples(texts, numbers, pair=pairs, group=nouns, name="number")


def investigate() -> cc.ClaimCard:
    model = cc.Subject.load(MODEL, answers=(" is", " are"))
    at_the_subject = [f"gpt_neox.layers.{layer}@diff" for layer in range(4)]
    return cc.audit(model, sentences(), [*at_the_subject, "gpt_neox.layers.5@last"], decision="general")


if __name__ == "__main__":
    print(investigate())
