"""Rendering a document as one self-contained HTML page, without scripts."""

import math

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.cells import cell_len

from claimcard.core.errors import printable_lines
from claimcard.report.document import (
    Blocks,
    Bullets,
    Columns,
    Document,
    Example,
    Facts,
    FirstPage,
    Paragraph,
    Section,
    Table,
    with_short_names,
)
from claimcard.report.figures import data_uri, narrow_uri

PHONE_WIDTH_CHARS = 48
FONT_SIZES = (10.5, 10.0, 9.5, 9.0, 8.5, 8.0, 7.5, 7.0)
SHEET_WIDTH, SHEET_HEIGHT = 525, 720  # In points: A4's width and Letter's height, less the page's margins.
CHAR_WIDTH, LINE_HEIGHT = 0.6, 1.3  # In units of the font size, for a wide font.
FIXED_LINES = 7  # The outcome label and the signature line.
IMAGE_LINES = 6


def page(document: Document, figures: bool = False) -> bytes:
    """Render a full HTML page. With `figures`, the `on_request` charts are included."""
    return _render("page.html", document, figures).encode(errors="replace")


def fragment(document: Document) -> str:
    """Render the page's content with its style sheet, for a notebook."""
    return _render("document.html", document, figures=False)


def _render(template: str, document: Document, figures: bool) -> str:
    """Render a template. HTML escaping ignores control characters, so those are escaped separately."""
    body = document.body("all" if figures else "default")
    return printable_lines(_TEMPLATES.get_template(template).render(document=document, body=body))


def _is_wide(table: Table) -> bool:
    """Whether the table has too many columns, or too much text, for a phone."""
    widths = [max(map(len, column)) for column in zip(*table.rows, strict=False)]
    return len(widths) > 4 or sum(widths) > PHONE_WIDTH_CHARS


def _print_size(first: FirstPage) -> float:
    """Return the largest font size, in points, at which the first page is estimated to fit on one printed page."""
    for size in FONT_SIZES:
        line_chars = SHEET_WIDTH / (CHAR_WIDTH * size)
        headline = 1.5 * _height([with_short_names(first.headline)], 0.6 * line_chars)
        if (FIXED_LINES + headline + _height(first.blocks(), line_chars)) * LINE_HEIGHT * size <= SHEET_HEIGHT:
            break
    return size


def _height(blocks: Blocks, line_chars: float) -> float:
    """Estimate the height of the blocks, in lines of `line_chars` characters."""
    total = 0.0
    for block in blocks:
        match block:
            case str(text) | Paragraph(text):
                total += 0.3 + sum(math.ceil(cell_len(line) / line_chars) for line in text.splitlines())
            case Bullets(items):
                total += sum(math.ceil(cell_len(item) / (line_chars - 2)) for item in items)
            case Facts(facts):
                total += 1 + sum(math.ceil(cell_len(value) / (line_chars - 10)) for _, value in facts)
            case Table():
                total += _height([block.caption], line_chars) + 1.15 * (len(block.rows) + 1) + 0.7
            case Example(title, versions):
                texts = ["".join(piece for piece, _ in version.text) + version.caption for version in versions]
                total += _height([title, *texts, *(version.reply for version in versions)], line_chars)
                total += IMAGE_LINES * any(version.image for version in versions)
            case Section():
                total += 2 + _height(block.blocks, line_chars)
            case Columns(left, right):
                total += max(_height(side, 0.46 * line_chars) for side in (left, right))
    return total


_TEMPLATES = Environment(
    loader=PackageLoader("claimcard.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(data_uri=data_uri, narrow_uri=narrow_uri, is_wide=_is_wide, print_size=_print_size)
_TEMPLATES.globals.update(with_short_names=with_short_names, kind_of=lambda block: type(block).__name__)
