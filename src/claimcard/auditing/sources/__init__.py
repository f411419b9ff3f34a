"""Where candidate subspaces come from.

Each source is one file, with `offers(trial, name) -> list[Offer]`, which may look only at the trial's fitting rows. It
may also have `check(study, plan)`, to refuse early. To add a source, add a file, and name it in `core/choices.py`.
"""

from functools import cache
from importlib import import_module
from types import ModuleType

from claimcard.core.choices import CANDIDATE_SOURCES


@cache
def all_sources() -> dict[str, ModuleType]:
    return {name: import_module(f"{__name__}.{file}") for name, file in CANDIDATE_SOURCES.items()}
