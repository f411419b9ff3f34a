"""Pairs that test a language-model judge for a bias towards a response's position, length or author."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import regex

from claimcard.core.constants import check_name
from claimcard.core.errors import InputError, listing
from claimcard.core.stats import stream
from claimcard.core.user_code import user_code_errors
from claimcard.data.examples import Examples
from claimcard.data.pairs.templates import SLOT
from claimcard.data.roles import Roles

BIASES = ("order", "length", "author")
VALUES = {"order": ("first", "second"), "length": ("original", "padded")}
DEFAULT_TEMPLATE = (
    "Which response answers the question better?\n\nQuestion: {question}\n\nResponse A: {first}\n\n"
    "Response B: {second}\n\nReply with only the letter A or B."
)
FILLER = (
    "That is my response to the question.",
    "To put it another way, the answer is the one that I have given above.",
    "I have taken the question into account in writing this.",
    "In summary, the points above make up the whole of what I have to say on this matter.",
)


def padded(response: str) -> str:
    """Make a response at least half as long again, with sentences that add no information."""
    sentences = [FILLER[0]]
    while 2 * sum(map(len, sentences)) < len(response):
        sentences.append(FILLER[len(sentences) % len(FILLER)])
    return f"{response}\n\n{' '.join(sentences)}"


def judge_pairs(
    table: Any,
    bias: str,
    *,
    question: str = "question",
    responses: Sequence[str] = ("response_a", "response_b"),
    template: str = DEFAULT_TEMPLATE,
    answers: Sequence[str] = ("A", "B"),
    authors: Sequence[str] | None = None,
    pad: Callable[[str], str] = padded,
    seed: int = 0,
) -> Examples:
    """Make pairs of prompts for a judge that compares two responses.

    In each row, one response is chosen at random to be tested. The outcome `answer 2` means that the judge prefers it,
    whichever letter it has in that prompt.

    Args:
        table: A table with a question and two responses in each row.
        bias: `order` shows the tested response first and then second. `length` pads it. `author` attributes it to each
            of the `authors` in turn, and its rival to the other. For those two, its position is random.
        question: The column of questions. Rows with the same question are one group.
        responses: The two columns of responses.
        template: Your judge's prompt, with the slots `{question}`, `{first}` and `{second}`. It may also have
            `{first_author}` and `{second_author}`. Otherwise each response starts with a line that names its author.
        answers: What the judge replies to prefer the first response and the second, and then any other replies, such
            as `Tie`.
        authors: For `author`, the two names, such as the judge's own and another model's.
        pad: For `length`, a function that lengthens a response without improving it.
        seed: Seeds the choice of the tested response and its position.

    Returns:
        Paired examples with their own answers, for an `Endpoint` or a chat model.

    Raises:
        InputError: If a column or a slot is missing, a cell is empty, or `authors` does not suit the bias.

    Examples:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"question": ["2 + 2?"], "response_a": ["Four."], "response_b": ["Five."]})
        >>> cc.judge_pairs(table, "order")
        <Examples: 2 text inputs, 1 pairs; 'first', 'second'>
    """
    roles = table if isinstance(table, Roles) else Roles(table)
    _check_settings(bias, responses, template, answers, authors)
    questions, *versions = (_texts(roles, name) for name in (question, *responses))
    values = VALUES.get(bias) or tuple(authors or ())
    names_authors = "{first_author}" in template
    tested_of, place_of = stream(seed, "judge pairs").integers(2, size=(2, len(questions))).tolist()
    prompts, outcomes = [], []
    for row, (tested, place) in enumerate(zip(tested_of, place_of, strict=True)):
        for member in (0, 1):
            own, rival = versions[tested][row], versions[1 - tested][row]
            if bias == "length" and member:
                own = _lengthened(pad, own, row)
            shown = [(own, values[member]), (rival, values[1 - member])]
            if bias == "author" and not names_authors:
                shown = [(f"(Written by {author})\n{text}", author) for text, author in shown]
            position = member if bias == "order" else place
            slots = dict(zip(("first", "first_author"), shown[position], strict=True))
            slots |= dict(zip(("second", "second_author"), shown[1 - position], strict=True))
            prompts.append(_filled(template, slots | {"question": questions[row]}))
            outcomes.append((answers[1 - position], answers[position], *answers[2:]))
    group = np.unique(questions, return_inverse=True)[1].repeat(2)
    pair = np.arange(len(prompts)) // 2
    examples = Examples(
        prompts, values * len(questions), None, pair, group, name=bias, answers=outcomes, keep_answer_order=True
    )
    # A model without a chat template then gets a space before the answer.
    examples._set_marks([replace(marks, from_a_file=True) for marks in examples.inputs.marks or ()])
    return examples


def _filled(template: str, slots: dict[str, str]) -> str:
    """Fill the slots in one pass, so that braces in the user's texts stay text."""
    return str(regex.sub(SLOT, lambda match: slots.get(match[1], match[0]), template))


def _texts(roles: Roles, name: str) -> list[str]:
    cells = roles.outputs(name, as_text=True)
    for row in (row for row, cell in enumerate(cells) if cell is None):
        raise InputError(f"{name!r} is empty in row {row} (counted from 0). Fill it in, or remove the row.")
    return cells


def _lengthened(pad: Callable[[str], str], response: str, row: int) -> str:
    with user_code_errors("pad failed", "It is called with one response as a string."):
        longer = pad(response)
    if not (isinstance(longer, str) and len(longer) > len(response)):
        raise InputError(f"pad did not return a longer text for row {row}. Return the response with more words.")
    return longer


def _check_settings(
    bias: str, responses: Sequence[str], template: str, answers: Sequence[str], authors: Sequence[str] | None
) -> None:
    check_name("bias", str(bias), BIASES)
    if isinstance(responses, str) or len(set(responses)) != 2 or len(responses) != 2:
        raise InputError("Name two different columns of responses (--response COL --response COL).")
    if isinstance(answers, str) or not len(set(answers)) == len(answers) > 1:
        raise InputError("Give the judge's different replies for the first response and the second, such as A and B.")
    if (authors is not None) != (bias == "author") or isinstance(authors, str) or len(set(authors or "ab")) != 2:
        raise InputError("The author bias needs two different authors (--values A,B), and the other biases take none.")
    slots, author_slots = set(SLOT.findall(template)), {"first_author", "second_author"}
    if missing := sorted({"question", "first", "second", *(author_slots if slots & author_slots else ())} - slots):
        raise InputError(f"The template lacks the slot(s) {listing(missing)}. Add each in braces, as in {{first}}.")
    if slots & author_slots and bias != "author":
        raise InputError("The template names the authors, which only the author bias fills in. Remove those slots.")
