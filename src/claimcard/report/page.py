"""The card as one self-contained HTML page."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from claimcard.core.text import printable_lines
from claimcard.report import site_tables, tables, value_tables
from claimcard.report.narrow import narrow_uri
from claimcard.report.signing.first_page import first_page
from claimcard.report.signing.fitting import print_size
from claimcard.report.style import data_uri

_TEMPLATES = Environment(
    loader=PackageLoader("claimcard.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(tables=tables, site_tables=site_tables, value_tables=value_tables)
_TEMPLATES.globals.update(data_uri=data_uri, narrow_uri=narrow_uri)
_TEMPLATES.globals.update(first_page=first_page, print_size=print_size)


def render(template: str, **values: Any) -> str:
    """Every page is made here. Escaping for HTML leaves control characters as they are, so they are spelled out."""
    return printable_lines(_TEMPLATES.get_template(template).render(values))
