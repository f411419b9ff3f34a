"""Where candidate subspaces come from.

Each source is one file, with the `NAMES` that `--candidate` takes and `offers(trial, name) -> list[Offer]`, which may
look only at the trial's fitting rows. It may also have `check(study, plan)`, to refuse early. To add a source, add a
file.
"""

import pkgutil
from functools import cache
from importlib import import_module
from types import ModuleType


@cache
def all_sources() -> dict[str, ModuleType]:
    files = [import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    return {name: file for file in files for name in file.NAMES}
