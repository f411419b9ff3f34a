"""The size of type at which the first page fits one sheet. A page runs no script, so this is worked out beforehand."""

import math

from rich.cells import cell_len

from claimcard.report.signing.first_page import FirstPage

SIZES = (10.5, 10.0, 9.5, 9.0, 8.5, 8.0, 7.5, 7.0)
# In points: A4's width and Letter's height, less the margins that style.css sets.
WIDTH, HEIGHT = 525, 720
LETTER = 0.6  # The width of a letter in a wide font, in units of its size.
LINE = 1.3
FIXED_LINES = 14  # Headings, gaps and the place to sign.
IMAGE_LINES = 5


def print_size(page: FirstPage) -> float:
    """The largest that fits, in points."""
    return next((size for size in SIZES if _lines(page, size) * LINE * size <= HEIGHT), SIZES[-1])


def _lines(page: FirstPage, size: float) -> float:
    def lines(text: str, part_of_width: float = 1) -> int:
        return math.ceil(cell_len(text) * LETTER * size / (part_of_width * WIDTH))

    total = FIXED_LINES + 1.5 * lines(page.headline, 0.6)
    total += sum(lines(" ".join(sentences)) for sentences in (page.answer, page.question, page.changes))
    total += sum(lines(fact, 0.9) for _, fact in page.facts)
    total += max(lines(" ".join(page.to_do), 0.43) + 1, sum(lines(line, 0.45) for line in page.not_tested))

    # The tables stand beside the examples.
    blocks = [lines(caption, 0.45) + 1.15 * (len(table.rows) + 1) + 1 for caption, table in page.tables]
    examples = 2.0 * bool(page.examples)
    for example in page.examples:
        examples += lines(example.title, 0.47) + IMAGE_LINES * bool(example.images) + 0.5
        examples += sum(lines("".join(text for text, _ in pieces), 0.45) for pieces in example.texts)
    return total + max(sum(blocks), examples)
