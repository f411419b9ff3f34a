"""The card as one self-contained HTML page."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from claimcard.core.text import printable_lines
from claimcard.report import tables
from claimcard.report.style import data_uri

_TEMPLATES = Environment(
    loader=PackageLoader("claimcard.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(tables=tables, data_uri=data_uri)


def render(template: str, **values: Any) -> str:
    """Every page is made here. Escaping for HTML leaves control characters as they are, so they are spelled out."""
    return printable_lines(_TEMPLATES.get_template(template).render(values))
