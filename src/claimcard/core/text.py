"""Users' text, made safe to show."""

import unicodedata


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive a terminal or reorder a line."""
    return "".join(
        ascii(char)[1:-1]
        if unicodedata.category(char) in ("Cc", "Cs") or unicodedata.bidirectional(char) in ("RLO", "LRO")
        else char
        for char in text
    )
