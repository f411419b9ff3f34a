"""Words and letter case in any script, by Unicode's rules."""

import unicodedata
from functools import lru_cache

import regex

# Chinese, Japanese, Thai, Lao, Khmer and Burmese put no spaces between words.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Bopomofo}\p{Yi}\p{Line_Break=Complex_Context}]"
_KATAKANA = r"\p{Word_Break=Katakana}"
# A soft hyphen and a word joiner are invisible, and do not end a word.
_LETTER = rf"[[\w\xad\u2060]--{_UNSPACED}--{_KATAKANA}]"
# \X is one character as a reader sees it: a letter together with its accents or vowel signs.
_PIECE = regex.compile(rf"(?:(?={_LETTER})\X)+|(?:(?={_KATAKANA})\X)+|\X", regex.VERSION1)
_UNSPACED_CHARACTER = regex.compile(_UNSPACED)
_TURKISH_LETTER = regex.compile("[ıİğĞ]")
_GREEK_ACCENT = regex.compile("(?<=\\p{Greek}\\p{Mn}*)\u0301")
_LOOK_ALIKES = str.maketrans({"’": "'", "\xa0": " ", "\u202f": " ", "\xad": "", "\u2060": ""})


def pieces(text: str) -> list[str]:
    """The text, cut wherever a word may begin or end. Joined again, the pieces are the text.

    `he's` is `he`, `'` and `s`. In a script without spaces a word may begin at any character, so each is a piece.
    """
    return _PIECE.findall(text)


def words_in(text: str) -> list[str]:
    """The pieces that are no spaces or punctuation."""
    return [piece for piece in pieces(tidy(text)) if piece[0].isalnum()]


def is_unspaced(text: str) -> bool:
    """Whether some of the text is in a script without spaces."""
    return bool(_UNSPACED_CHARACTER.search(text))


def tidy(text: str) -> str:
    """One form for texts that look the same, such as é stored as one character or as two."""
    return unicodedata.normalize("NFC", text.translate(_LOOK_ALIKES))


@lru_cache(maxsize=2**16)
def bare(piece: str) -> str:
    """Without case and accents. Pieces that are the same word agree in this, and so do some that are not."""
    folded = unicodedata.normalize("NFD", tidy(piece).casefold())
    return regex.sub(r"\p{Mn}", "", folded).replace("ı", "i")


def has_turkish_letter(text: str) -> bool:
    return bool(_TURKISH_LETTER.search(tidy(text)))


def is_turkish(text: str) -> bool:
    """Whether the text has a letter that marks Turkish or Azeri. Names such as İzmir occur in any language."""
    return has_turkish_letter(text) and any(has_turkish_letter(word) and not word.istitle() for word in pieces(text))


def lower(text: str, turkish: bool) -> str:
    """In Turkish, I goes with ı, and İ with i."""
    return text.replace("I", "ı").replace("İ", "i").lower() if turkish else text.lower()


def upper(text: str, turkish: bool) -> str:
    capitals = text.replace("i", "İ").upper() if turkish else text.upper()
    return unicodedata.normalize("NFC", capitals)


def capitalised(text: str, turkish: bool) -> str:
    first = "İ" if turkish and text.startswith("i") else text[:1].title()
    return first + text[1:]


def without_greek_accents(text: str) -> str:
    """Greek drops its accents in capitals: άντρας is ΑΝΤΡΑΣ."""
    return unicodedata.normalize("NFC", _GREEK_ACCENT.sub("", unicodedata.normalize("NFD", text)))


def same_word(found: str, listed: str, turkish: bool) -> bool:
    """Whether the two differ at most in letter case. STRASSE is Straße in capitals, but Masse is not Maße."""
    found = tidy(found)
    listed = tidy(listed)
    if not turkish and has_turkish_letter(found + listed) and same_word(found, listed, turkish=True):
        return True
    if lower(found, turkish).replace("ς", "σ") == lower(listed, turkish).replace("ς", "σ"):
        return True
    return _is_in_capitals(found, listed, turkish) or _is_in_capitals(listed, found, turkish)


def _is_in_capitals(capitals: str, word: str, turkish: bool) -> bool:
    expected = upper(word, turkish)
    # A lone Η is the article, and not ή ("or") without its accent.
    return capitals == expected or (len(capitals) > 1 and capitals == without_greek_accents(expected))


def in_case_of(found: str, word: str, turkish: bool) -> str:
    """`word`, in the letter case that `found` has."""
    found = tidy(found)
    word = unicodedata.normalize("NFC", word)
    turkish = turkish or has_turkish_letter(found + word)
    cased = [letter for letter in found if letter.islower() or letter.istitle()]
    if found.isupper() and len(cased) > 1:
        keeps_accents = found != without_greek_accents(found)
        return upper(word, turkish) if keeps_accents else without_greek_accents(upper(word, turkish))
    if found.istitle() and " " in found:
        return " ".join(capitalised(part, turkish) for part in word.split(" "))
    if not cased:
        return word
    return capitalised(word, turkish) if cased[0].istitle() else lower(word, turkish)
