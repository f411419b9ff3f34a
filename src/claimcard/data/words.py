"""Word segmentation and letter case for any script, following Unicode's rules."""

import unicodedata
from functools import lru_cache

import regex

# Chinese, Japanese, Thai, Lao, Khmer and Burmese put no spaces between words.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Bopomofo}\p{Yi}\p{Line_Break=Complex_Context}]"
_KATAKANA = r"\p{Word_Break=Katakana}"
# A soft hyphen and a word joiner are invisible, and do not end a word.
_LETTER = rf"[[\w\xad\u2060]--{_UNSPACED}--{_KATAKANA}]"
# \X matches a grapheme cluster: a letter together with its accents or vowel signs.
_PIECE = regex.compile(rf"(?:(?={_LETTER})\X)+|(?:(?={_KATAKANA})\X)+|\X", regex.VERSION1)
_UNSPACED_CHARACTER = regex.compile(_UNSPACED)
_TURKISH_LETTER = regex.compile("[ıİğĞ]")
_GREEK_ACCENT = regex.compile("(?<=\\p{Greek}\\p{Mn}*)\u0301")
_LOOK_ALIKES = str.maketrans({"’": "'", "\xa0": " ", "\u202f": " ", "\xad": "", "\u2060": ""})


def split_segments(text: str) -> list[str]:
    """Split a text at every possible word boundary. Joining the pieces restores the text.

    `he's` becomes `he`, `'` and `s`. In a script without spaces, every character is a separate piece.
    """
    return _PIECE.findall(text)


def words_in(text: str) -> list[str]:
    """Return the words of a text, without spaces and punctuation."""
    return [piece for piece in split_segments(normalise_text(text)) if piece[0].isalnum()]


def is_unspaced(text: str) -> bool:
    """Whether any of the text is in a script that has no spaces between words."""
    return bool(_UNSPACED_CHARACTER.search(text))


def normalise_text(text: str) -> str:
    """Normalise texts that look the same, such as é stored as one code point or as two."""
    return unicodedata.normalize("NFC", text.translate(_LOOK_ALIKES))


@lru_cache(maxsize=2**16)
def strip_case_and_accents(piece: str) -> str:
    """Strip case and accents, to make a lookup key. Matching words share a key, and so do some different words."""
    folded = unicodedata.normalize("NFD", normalise_text(piece).casefold())
    return regex.sub(r"\p{Mn}", "", folded).replace("ı", "i")


def has_turkish_letter(text: str) -> bool:
    return bool(_TURKISH_LETTER.search(normalise_text(text)))


def is_turkish(text: str) -> bool:
    """Whether the text has a letter specific to Turkish or Azeri, ignoring names such as İzmir."""
    return has_turkish_letter(text) and any(
        has_turkish_letter(word) and not word.istitle() for word in split_segments(text)
    )


def lower(text: str, turkish: bool) -> str:
    """Convert to lower case. Turkish pairs I with ı, and İ with i."""
    return text.replace("I", "ı").replace("İ", "i").lower() if turkish else text.lower()


def upper(text: str, turkish: bool) -> str:
    capitals = text.replace("i", "İ").upper() if turkish else text.upper()
    return unicodedata.normalize("NFC", capitals)


def capitalised(text: str, turkish: bool) -> str:
    first = "İ" if turkish and text.startswith("i") else text[:1].title()
    return first + text[1:]


def without_greek_accents(text: str) -> str:
    """Remove Greek accents, which are dropped in capitals: άντρας becomes ΑΝΤΡΑΣ."""
    return unicodedata.normalize("NFC", _GREEK_ACCENT.sub("", unicodedata.normalize("NFD", text)))


def same_word(word: str, listed: str, turkish: bool) -> bool:
    """Whether two words differ at most in letter case. STRASSE matches Straße, but Masse does not match Maße."""
    word = normalise_text(word)
    listed = normalise_text(listed)
    if not turkish and has_turkish_letter(word + listed) and same_word(word, listed, turkish=True):
        return True
    if lower(word, turkish).replace("ς", "σ") == lower(listed, turkish).replace("ς", "σ"):
        return True
    return _is_upper_case_of(word, listed, turkish) or _is_upper_case_of(listed, word, turkish)


def _is_upper_case_of(capitals: str, word: str, turkish: bool) -> bool:
    expected = upper(word, turkish)
    # A single Η is the article, not ή ("or") without its accent.
    return capitals == expected or (len(capitals) > 1 and capitals == without_greek_accents(expected))


def match_case(template: str, word: str, turkish: bool) -> str:
    """Return `word` in the letter case of `template`."""
    template = normalise_text(template)
    word = unicodedata.normalize("NFC", word)
    turkish = turkish or has_turkish_letter(template + word)
    cased = [letter for letter in template if letter.islower() or letter.istitle()]
    if template.isupper() and len(cased) > 1:
        keeps_accents = template != without_greek_accents(template)
        return upper(word, turkish) if keeps_accents else without_greek_accents(upper(word, turkish))
    if template.istitle() and " " in template:
        return " ".join(capitalised(part, turkish) for part in word.split(" "))
    if not cased:
        return word
    return capitalised(word, turkish) if cased[0].istitle() else lower(word, turkish)
