"""Edits that stay in force while a language model generates."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from claimcard.core.edits import Edit, Run
from claimcard.core.errors import InputError
from claimcard.models.encoding import Batch
from claimcard.models.hooks import visiting
from claimcard.models.positions import Selection, select
from claimcard.models.session import Session
from claimcard.models.steps import Binding


@contextmanager
def during_generation(session: Session, run: Run) -> Iterator[None]:
    """Apply edits to every pass of the model, with positions counted from the start of the text.

    A pass that continues from a cache holds only the newest tokens, so each is placed by the cache's length. A whole
    site covers the generated tokens too. Any other position is one of the prompt's, which is the session's one input.
    """
    if any(edit.values is None or edit.values.ndim > 1 for edit in run):
        raise InputError("Generation takes Erase, and Add with one vector. There is no donor for a new token.")
    session.check([run], 1)
    encoded, row = session.encoded, np.arange(1)
    binding = Binding(encoded, Batch(row, row, []), row, {})
    seen = 0

    def locate(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal seen
        caches = [value for value in (*args, *kwargs.values()) if hasattr(value, "get_seq_length")]
        seen = int(caches[0].get_seq_length()) if caches else 0

    def apply(edit: Edit, activation: Tensor) -> Tensor | None:
        tap = session.tap(edit.site)
        states = tap.layout.read(activation)
        start, stop = 0, states.shape[1]
        if edit.site.position not in (None, "all"):
            window = select(edit.site, encoded, row, encoded.length(0), encoded.length(0)).window
            start, stop = max(window.start - seen, 0), min(window.stop - seen, stop)
        if start >= stop:
            return None
        selection = Selection(np.array([start]), np.array([stop]), is_text=False)
        edited = binding.apply([edit], tap, selection, states[None, :, start:stop])
        return tap.layout.write(activation, selection.window, edited[0])

    module = session.survey.module
    visits = [(session.tap(edit.site), partial(apply, edit)) for edit in run]
    with module.register_forward_pre_hook(locate, with_kwargs=True), visiting(module, visits):
        yield
