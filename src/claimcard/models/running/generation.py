"""Edits that stay in force while a language model generates: the one hook behind `Subject.generate` and `steer`.

A bare site, or `@all`, covers the prompt and every new token. `@last` covers the prompt's last token and every new
token, which are the tokens that the model predicts from. `@first` and an index name one token of the prompt.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.edits import Edit, Run, as_runs
from claimcard.core.errors import InputError
from claimcard.data.examples import Examples
from claimcard.data.inputs import Inputs
from claimcard.models.calling import blamed_on_the_user
from claimcard.models.huggingface import is_causal_lm, pretrained_part
from claimcard.models.inputs.encoding import Batch
from claimcard.models.inputs.positions import Selection, select
from claimcard.models.running.editing import Binding
from claimcard.models.running.passes import Passes
from claimcard.models.running.session import Session
from claimcard.models.tracing.hook_points import HookPoint
from claimcard.models.tracing.hooks import edited, hook


def generate(
    module: nn.Module,
    open_session: Callable[[Any], AbstractContextManager[Session]],
    text: Any,
    edits: Iterable[Edit],
    **options: Any,
) -> Any:
    """What `Subject.generate` does. `open_session` makes some inputs ready for the model."""
    if not (is_causal_lm(module) and hasattr(module, "generate")):
        raise InputError("Only a Hugging Face causal language model can generate. Use run for other models.")
    (run,) = as_runs([edits])
    is_single = _is_one_prompt(text)
    with open_session([text] if is_single else text) as session:
        encoded = session.encoded
        if is_single and encoded.inputs.kind == "text pair" and not encoded.interface.chat:
            raise InputError(
                "A tuple of two texts could be two prompts or one. For two continuations, pass a list. For one, join "
                "the texts, or use chat=True, which reads them as the system's message and the user's."
            )
        # One at a time, so that no prompt is padded.
        continuations = [continuation(session, row, run, **options) for row in range(len(encoded))]
    return continuations[0] if is_single else continuations


def _is_one_prompt(value: Any) -> bool:
    """One prompt is a text, a tuple of two parts, or a flat row of token ids."""
    if isinstance(value, Examples | Inputs):
        return False
    if isinstance(value, Mapping):
        value = value.get("input_ids")
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return True
    if isinstance(value, Tensor):
        return value.ndim == 1
    if isinstance(value, list | tuple | np.ndarray) and len(value) and isinstance(value[0], Integral):
        return True
    return isinstance(value, tuple) and len(value) == 2


def continuation(session: Session, row: int, run: Run, **options: Any) -> Any:
    """What the model writes after one prompt. Greedy, unless the options of its `generate` say otherwise.

    That is a text, or a list of texts if several sequences are asked for. With `return_dict_in_generate` it is the
    model's own result.
    """
    encoded = session.encoded
    if encoded.tokens is None:
        raise InputError("Generation takes texts, (image, text) or token ids, and no preprocess function of your own.")
    model: Any = session.trace.module
    tokenizer = encoded.interface.load_tokenizer()
    prompt = encoded.prompt(row)
    settings = {"pad_token_id": tokenizer.eos_token_id or 0}
    if options.get("generation_config") is None:
        settings |= {"do_sample": False, "return_dict_in_generate": False}

    length = encoded.length(row)
    for edit in run:
        if isinstance(edit.site.position, int):  # Refuse an index that this prompt does not have.
            select(edit.site, encoded, np.array([row]), length, length)
    with editing(session, run, row), blamed_on_the_user("The model's generate failed", "Check its options."):
        made = model.generate(prompt.pop("input_ids"), **(prompt | settings | options))
    if not isinstance(made, Tensor):
        return made
    texts = tokenizer.batch_decode(made[:, length:], skip_special_tokens=True)
    return texts[0] if len(texts) == 1 else texts


@contextmanager
def editing(session: Session, run: Run, row: int = 0) -> Iterator[None]:
    """Apply the edits in every pass of the model. `row` picks the dose, where an edit has one for each input."""
    if any(edit.values is None or edit.values.ndim > 1 for edit in run):
        raise InputError("Generation takes Erase, and Add with one vector. There is no donor for a new token.")
    if any(edit.dose is not None and edit.dose.ndim > 1 for edit in run):
        raise InputError("New tokens have no dose of their own. Give one number, and an edit for each position.")
    session.check([run], len(session.encoded))
    editor = _Editor(session, run, row)
    with ExitStack() as hooks:
        hooks.enter_context(editor.passes.followed(editor.checked_pass, editor.checked_generation))
        for index, edit in enumerate(run):
            hooks.enter_context(hook(session.hook_point(edit.site), partial(editor.visit, index)))
        yield


class _Editor:
    """Carries out the edits, and checks that each has landed."""

    def __init__(self, session: Session, run: Run, row: int) -> None:
        self.session = session
        self.run = run
        self.row = row
        self.passes = Passes(session.trace.module, session.encoded.virtual)
        self._embedding = pretrained_part(session.trace.module).get_input_embeddings()
        self._calls: Counter[int] = Counter()  # Of each edit's module, since the last pass ended.
        self._landed: set[int] = set()
        for site in (edit.site for edit in run):
            if site.position in ("diff", "mask"):
                raise InputError(f"Generation has no position {site.position!r}. Use '@last', or a token's index.")
            if site.position not in (None, "all") and not self._is_per_token(session.hook_point(site)):
                raise InputError(f"{site.path!r} has no state for each token. Leave out '@{site.position}'.")

    def visit(self, index: int, value: Any) -> Any:
        edit = self.run[index]
        point = self.session.hook_point(edit.site)
        # A module may run several times in each pass, and the site names one of those calls.
        call = self._calls[index] % self.session.trace.calls[id(point.module_call.module)]
        self._calls[index] += 1
        if call != point.module_call.call:
            return None
        self._landed.add(index)
        return edited(value, partial(self._apply, edit, point))

    @contextmanager
    def checked_pass(self, root: nn.Module) -> Iterator[None]:
        """A site of the text must run in every pass. A hook on `root` itself runs after this block."""
        try:
            yield
            for index, edit in enumerate(self.run):
                point = self.session.hook_point(edit.site)
                if self._is_per_token(point) and point.module_call.module is not root and not self._calls[index]:
                    raise _never_ran(edit)
        finally:
            self._calls.clear()

    @contextmanager
    def checked_generation(self, root: nn.Module) -> Iterator[None]:
        """Any other site, such as one of an image's encoder, must run at least once."""
        self._landed.clear()
        yield
        for index, edit in enumerate(self.run):
            if index not in self._landed:
                raise _never_ran(edit)

    def _is_per_token(self, point: HookPoint) -> bool:
        """The head counts too, though it may be given only the last token."""
        is_text = point.is_sequence and point.site.path not in self.session.encoded.non_text_paths
        return is_text and point.positions in (self.session.trace.tokens, 1)

    def _apply(self, edit: Edit, point: HookPoint, activation: Tensor) -> Tensor | None:
        states = point.layout.read(activation)  # [rows, positions, d]
        rows, positions, _ = states.shape
        covered = torch.ones(rows, positions, dtype=torch.bool)
        if edit.site.position is not None and self._is_per_token(point):
            # To put its virtual tokens in front, PEFT embeds the whole text before the pass begins.
            before_pass = point.module_call.module is self._embedding and not self.passes.running
            end = positions if before_pass else self.passes.end
            covered = self.passes.covered(edit.site.position, rows, positions, end)
        count = int(covered.sum())
        if not count:
            return None

        # Each token is edited as a row of its own, so it makes no difference which others share its pass.
        items = np.full(count, self.row)
        binding = Binding(self.session.encoded, Batch(items, items, []), items, {})
        selection = Selection(np.zeros_like(items), np.ones_like(items), is_text=False)
        covered = covered.to(states.device)
        changed = binding.apply([edit], point, selection, states[covered][None, :, None])  # [1, count, 1, d]
        states = states.clone()
        states[covered] = changed[0, :, 0]
        return point.layout.write(activation, slice(None), states)


def _never_ran(edit: Edit) -> InputError:
    return InputError(
        f"The module {edit.site.path!r} did not run on this prompt, or in this step, so its edit would do nothing. "
        "Choose a site that the model's generate passes, such as a block."
    )
