"""Edits that stay in force while a language model generates."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.edits import Edit, Run, as_runs
from claimcard.core.errors import InputError
from claimcard.core.layout import first_tensor
from claimcard.core.site import Site
from claimcard.models.encoding import Batch
from claimcard.models.hooks import visiting
from claimcard.models.huggingface import is_causal_lm
from claimcard.models.positions import Selection, select
from claimcard.models.session import Session
from claimcard.models.steps import Binding


def generate(
    module: nn.Module,
    open_session: Callable[[Any], AbstractContextManager[Session]],
    text: Any,
    edits: Iterable[Edit],
    **options: Any,
) -> Any:
    """What `Subject.generate` does. `open_session` makes some inputs ready for the model."""
    if not is_causal_lm(module):
        raise InputError("Only a Hugging Face causal language model can generate. Use run for other models.")
    (run,) = as_runs([edits])
    with open_session([text]) as session, during_generation(session, run):
        return continuation(session, **options)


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
        seen = _cached_tokens(args, kwargs)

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


@contextmanager
def adding(session: Session, vectors: Mapping[Site, Tensor]) -> Iterator[None]:
    """Add vectors in every pass that the user makes, for any batch of prompts.

    A whole site covers every token, and `@last` each prompt's last token and all that follow it. Without a cache, a
    pass continues the one before if it repeats that one's prompts and is one token longer.
    """
    prompts: Tensor | None = None
    length = start = 0

    def locate(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal prompts, length, start
        seen, given = (
            _cached_tokens(args, kwargs),
            first_tensor((args, kwargs.get("input_ids"), kwargs.get("inputs_embeds"))),
        )
        assert given is not None
        follows = prompts is not None and given.shape[1] == length + 1 and given[:, : prompts.shape[1]].equal(prompts)
        if prompts is None or not (seen or follows):
            prompts = given
        length = given.shape[1]
        start = min(max(prompts.shape[1] - 1 - seen, 0), length - 1)

    def add(site: Site, activation: Tensor) -> Tensor:
        layout, window = session.tap(site).layout, slice(start if site.position == "last" else 0, None)
        return layout.write(activation, window, layout.read(activation)[:, window] + vectors[site].to(activation))

    module = session.survey.module
    visits = [(session.tap(site), partial(add, site)) for site in vectors]
    with module.register_forward_pre_hook(locate, with_kwargs=True), visiting(module, visits):
        yield


def _cached_tokens(args: Any, kwargs: dict[str, Any]) -> int:
    caches = [value for value in (*args, *kwargs.values()) if hasattr(value, "get_seq_length")]
    return int(caches[0].get_seq_length()) if caches else 0


def continuation(session: Session, **options: Any) -> str:
    """What the model writes after the session's first text. Greedy, unless the options of `generate` say otherwise."""
    encoded = session.encoded
    assert encoded.tokens is not None
    model: Any = session.survey.module
    ids, tokenizer = torch.tensor([encoded.tokens[0].ids], device=encoded.device), encoded.interface.load_tokenizer()
    settings = {"do_sample": False, "pad_token_id": tokenizer.eos_token_id or 0, **options}
    made = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return tokenizer.decode(made[0, ids.shape[1] :], skip_special_tokens=True)
