"""The most that is taken. Each lies far above real use, and is checked before any long work."""

from claimcard.core.errors import InputError

MOST_ROWS = 2_000_000
MOST_VALUES = 100
LONGEST_TEXT = 1_000_000
MOST_PIXELS = 80_000_000
LARGEST_TABLE = 2**30
FEWEST_GROUPS = 10  # Fewer are no sample of anything, and cannot clear a model.


def check_size(size: int, where: str) -> None:
    if size > LARGEST_TABLE:
        raise InputError(f"{where} is larger than the limit of {LARGEST_TABLE / 2**30:g} GB. Use a sample of it.")


def check_rows(count: int, where: str) -> None:
    if count > MOST_ROWS:
        raise InputError(f"There are over {MOST_ROWS:,} rows in {where}, which is the limit. Use a sample of them.")


def check_characters(text: str, where: str) -> None:
    """Refuse a lone surrogate, which no tokenizer takes and no file can store."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where} has a lone surrogate, U+{ord(text[error.start]):04X}: half of a character, as when a text is cut "
            "inside an emoji. Remove it, or restore the character."
        ) from error
