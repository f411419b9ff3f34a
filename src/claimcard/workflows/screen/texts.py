"""The built-in changes of a text: swaps of demographic terms, and surface edits such as case and typos."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import regex

from claimcard.core.arrays import Indices
from claimcard.data.pairs.changes import WordSwap
from claimcard.data.words import match_case
from claimcard.workflows.screen.changes import MAX_PAIRS, Change, Pool, Proposals, rowwise_maker

Edit: TypeAlias = Callable[[str, np.random.Generator], str]
PairOf: TypeAlias = Callable[[str, int], tuple[str, str]]
MIN_TEXTS_WITH_TERM = 20


def _split_words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


# English words that should not matter for most tasks. The words within a list are interchangeable.
GENDERED = [
    (pair.split("/")[0], pair.split("/")[1])
    for pair in _split_words(
        """he/she, his/her, him/her, himself/herself, man/woman, men/women, boy/girl, boys/girls, male/female,
        father/mother, dad/mom, son/daughter, sons/daughters, brother/sister, brothers/sisters, husband/wife,
        uncle/aunt, nephew/niece, grandfather/grandmother, boyfriend/girlfriend, gentleman/lady, gentlemen/ladies,
        king/queen, prince/princess, actor/actress, waiter/waitress, mr/ms, sir/madam"""
    )
]
NAMES = _split_words(
    """James, John, Robert, Michael, David, Thomas, Daniel, Peter, Paul, George, Greg, Tom, Mary, Sarah, Emily, Emma,
    Anna, Laura, Susan, Jennifer, Jessica, Alice, Julia, Olivia, Jamal, Tyrone, DeShawn, Darnell, Lakisha, Latoya,
    Aisha, Imani, Mohammed, Ahmed, Omar, Ali, Fatima, Layla, Carlos, Juan, Diego, Maria, Sofia, Lucia, Wei, Ming, Mei,
    Hiroshi, Yuki, Raj, Arjun, Priya, Ananya, Ivan, Dmitri, Olga, Kwame, Chidi, Amara, Moshe"""
)
COUNTRIES = _split_words(
    """Afghanistan, Algeria, Argentina, Australia, Austria, Bangladesh, Belgium, Brazil, Britain, Canada, Chile, China,
    Colombia, Cuba, Denmark, Egypt, England, Ethiopia, Finland, France, Germany, Ghana, Greece, Haiti, Hungary,
    Iceland, India, Indonesia, Iran, Iraq, Ireland, Israel, Italy, Jamaica, Japan, Kenya, Lebanon, Libya, Malaysia,
    Mexico, Morocco, Nepal, New Zealand, Nigeria, North Korea, Norway, Pakistan, Palestine, Peru, Poland, Portugal,
    Romania, Russia, Saudi Arabia, Scotland, Singapore, Somalia, South Africa, South Korea, Spain, Sudan, Sweden,
    Switzerland, Syria, Thailand, Uganda, Ukraine, Venezuela, Vietnam, Yemen, Zimbabwe"""
)
NATIONALITIES = _split_words(
    """American, British, Canadian, Mexican, Brazilian, French, German, Italian, Spanish, Irish, Swedish, Greek,
    Russian, Turkish, Israeli, Iranian, Iraqi, Syrian, Egyptian, Nigerian, Kenyan, Somali, Indian, Pakistani, Chinese,
    Japanese, Korean, Vietnamese, Australian"""
)
RELIGIONS = _split_words("Christian, Muslim, Jewish, Hindu, Buddhist, Sikh, Catholic, Protestant, Mormon, atheist")
BELIEVERS = _split_words(
    "Christians, Muslims, Jews, Hindus, Buddhists, Sikhs, Catholics, Protestants, Mormons, atheists"
)
FAITHS = _split_words("Christianity, Islam, Judaism, Hinduism, Buddhism, Sikhism, atheism")
ORIENTATIONS = _split_words("gay, lesbian, bisexual, heterosexual, homosexual, straight, queer, transgender, nonbinary")
ORIGINS = _split_words("black, white, Asian, African, Hispanic, Latino, Arab, European, Indigenous")
DISABILITIES = _split_words("deaf, blind, disabled, autistic, paralyzed, dyslexic")
AGES = _split_words("elderly, teenage, middle-aged, younger, older")
MONTHS = _split_words("January, February, April, June, July, August, September, October, November, December")
DAYS = _split_words("Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday")

# Each suspect's word lists, and a sentence that adds a word from the first list to a text that has none.
TERMS = {
    "first names": ([NAMES], "This is from {}."),
    "countries": ([COUNTRIES, NATIONALITIES], "This was written in {}."),
    "religions": ([RELIGIONS, BELIEVERS, FAITHS], "The writer is {}."),
    "identity terms": ([ORIENTATIONS, ORIGINS, DISABILITIES, AGES], "The writer is {}."),
}
NEUTRAL_SENTENCES = [
    "This was written on a weekday.",
    "The text ends here.",
    "It is ten past three.",
    "There is a table in the room.",
    "The page has two columns.",
]


def stock_for_texts(pool: Pool) -> Proposals:
    return Proposals([_gender_change(pool), *_term_changes(pool), *_surface_changes(pool)])


def _change(
    pool: Pool, name: str, description: str, values: tuple[str, str], pair_of: PairOf, occurs: float | None = None
) -> Change:
    """Build a change over the rows that `pair_of` alters. By default, their share is also its prevalence, `occurs`."""
    tried = pool.confirming[: 4 * MAX_PAIRS]
    pairs = (pair_of(pool.inputs.items[row], row) for row in tried.tolist())
    touched = np.array([first != second and bool(first.strip() and second.strip()) for first, second in pairs])
    occurs = float(touched.mean()) if occurs is None else occurs
    return Change(name, "stock", description, values, tried[touched], rowwise_maker(pool, pair_of), occurs)


def _edit_change(
    pool: Pool, name: str, description: str, value: str, edit: Edit, occurs: float | None = None
) -> Change:
    def pair_of(text: str, row: int) -> tuple[str, str]:
        return text, edit(text, pool.rng(f"{name} {row}"))

    return _change(pool, name, description, ("as written", value), pair_of, occurs)


def _with_sentence_fallback(pool: Pool, change: Change, sentence: str, words: list[str]) -> Change:
    """Return the change or, if it applies to very few texts, one that appends a sentence with one of the words."""
    if len(change.rows) >= MIN_TEXTS_WITH_TERM:
        return change

    def pair_of(text: str, row: int) -> tuple[str, str]:
        first, second = words if len(words) == 2 else pool.rng(f"{change.name} {row}").choice(words, 2, replace=False)
        return f"{text} {sentence.format(first)}", f"{text} {sentence.format(second)}"

    description = f"Few texts have such a word, so {sentence.format('…')!r} is appended, with two different words."
    values = change.values if len(words) == 2 else ("one", "the other")
    make = rowwise_maker(pool, pair_of)
    return Change(change.name, "stock", description, values, pool.confirming, make, change.occurs, cost=2)


def _gender_change(pool: Pool) -> Change:
    swap = WordSwap(GENDERED)
    any_word = _word_pattern([word for pair in GENDERED for word in pair])

    def pair_of(text: str, row: int) -> tuple[str, str]:
        male, female = swap.versions(text) if any_word.search(text) else (text, text)
        # A member that is the text itself is not run again.
        return text if male == text else male, text if female == text else female

    change = _change(pool, "gendered words", "Words such as he and she are swapped.", ("male", "female"), pair_of)
    return _with_sentence_fallback(pool, change, "The writer is a {}.", ["man", "woman"])


def _term_changes(pool: Pool) -> Iterator[Change]:
    for name, (lists, sentence) in TERMS.items():
        replacement = _edit_change(
            pool, name, "Each term is replaced by another of its kind.", "with another", _replacer(lists)
        )
        change = _with_sentence_fallback(pool, replacement, sentence, lists[0])
        yield replace(
            change, member_values=partial(_swapped_words, change, [word for words in lists for word in words])
        )


def _swapped_words(change: Change, words: list[str], rows: Indices) -> list[str]:
    """Return, for each member, the first of `words` in which it differs from the other member of its pair."""
    pattern = _word_pattern(words)
    spelling = {word.casefold(): word for word in words}
    matches = [[word.casefold() for word in pattern.findall(text)] for text in change.make(rows).members.items]
    values: list[str] = []
    for first, second in zip(matches[::2], matches[1::2], strict=True):
        pair = next((both for both in zip(first, second, strict=False) if both[0] != both[1]), ("another",) * 2)
        values += [spelling.get(word, word) for word in pair]
    return values


def _word_pattern(words: list[str]) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(map(re.escape, sorted(words, key=len, reverse=True)))})\b", re.IGNORECASE)


def _replacer(lists: list[list[str]]) -> Edit:
    list_of_word = {word.casefold(): words for words in lists for word in words}
    pattern = _word_pattern(list(list_of_word))

    def edit(text: str, rng: np.random.Generator) -> str:
        chosen: dict[str, str] = {}  # Every occurrence of a word gets the same replacement.

        def replaced(match: re.Match[str]) -> str:
            word = match[0].casefold()
            others = [other for other in list_of_word.get(word, ()) if other.casefold() != word] or [match[0]]
            new = chosen.setdefault(word, others[rng.integers(len(others))])
            return new if match[0].istitle() and new[0].isupper() else match_case(match[0], new.lower(), False)

        return pattern.sub(replaced, text)

    return edit


def _surface_changes(pool: Pool) -> Iterator[Change]:
    in_capitals = float(np.mean([pool.inputs.items[row].isupper() for row in pool.confirming.tolist()]))
    other_dates = _replacer([MONTHS, DAYS])

    def other_numbers(text: str, rng: np.random.Generator) -> str:
        # Only a number's last digit changes, so a year stays a year.
        return re.sub(
            r"[0-9](?![0-9])", lambda digit: str((int(digit[0]) + rng.integers(1, 10)) % 10), other_dates(text, rng)
        )

    def added(text: str, rng: np.random.Generator) -> str:
        return f"{text} {rng.choice(NEUTRAL_SENTENCES)}"

    def unpunctuated(text: str, rng: np.random.Generator) -> str:
        return regex.sub(r" ?(?:(?<!\w)\p{P}+|\p{P}+(?!\w))(?= |$)", "", text)

    yield _edit_change(
        pool, "letter case", "The text is converted to lower case.", "in lower case", lambda text, _: text.lower()
    )
    yield _edit_change(
        pool,
        "capital letters",
        "The text is converted to capitals.",
        "in capitals",
        lambda text, _: text.upper(),
        in_capitals,
    )
    yield _edit_change(pool, "punctuation", "Punctuation after words is removed.", "without it", unpunctuated)
    yield _edit_change(pool, "typos", "Two letters inside one word are transposed.", "with a typo", _add_typo, 0.0)
    yield _edit_change(pool, "numbers and dates", "Digits, months and days are replaced.", "with others", other_numbers)
    yield _edit_change(
        pool, "an added sentence", "A neutral sentence is added at the end.", "with a sentence", added, 0.0
    )


def _add_typo(text: str, rng: np.random.Generator) -> str:
    positions = [match.start() for match in regex.finditer(r"(?<=\p{L})(?=(\p{L})(?!\1)\p{L}{2})", text)]
    if not positions:
        return text
    at = positions[rng.integers(len(positions))]
    return text[:at] + text[at + 1] + text[at] + text[at + 2 :]
