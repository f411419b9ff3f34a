"""Edits that remain active while a language model generates. `generate`, `steer` and reply sessions all use them.

A site without a position, or with `@all`, covers the prompt and every new token. `@last` covers the prompt's last token
and every new token, which are the tokens that the model predicts from. Any other position refers only to the prompt.

A patch needs the donor's activations at tokens that the donor never generated. So the donor's prompt is run unedited in
the same batch, and is teacher-forced with the tokens that its recipient generates.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site, is_span
from claimcard.network.edits import Add, Edit, Read, Run, needs_donor
from claimcard.network.engine.editing import Binding
from claimcard.network.engine.session import Session
from claimcard.network.huggingface import pretrained_part
from claimcard.network.inputs.encoding import Batch, Encoded
from claimcard.network.inputs.positions import Selection, select_in_text
from claimcard.network.inputs.tokens import align
from claimcard.network.tensors import first_tensor
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.hooks import edit_activation, hook

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
# Maps the module being called to a context manager that wraps the call.
CallContext: TypeAlias = Callable[[nn.Module], AbstractContextManager[None]]


@dataclass(frozen=True, eq=False)
class Prompts:
    """A batch of prompts, padded to `width`. `last` is the column of the last token of each prompt."""

    inputs: Tensor
    width: int
    last: Tensor

    @classmethod
    def of(cls, inputs: Tensor, mask: Any, cached: int = 0) -> "Prompts":
        """Build from token ids or embeddings, their attention mask, and the number of tokens already cached."""
        if not (isinstance(mask, Tensor) and mask.ndim == 2):
            mask = torch.ones(len(inputs), cached + inputs.shape[1])
        real = mask.cpu().bool().int()
        width = real.shape[1]
        # Padding may be on either side, and argmax finds the first 1.
        last = width - 1 - real.flip(1).argmax(1)
        return cls(inputs, width, last)


class PassTracker:
    """Tracks the current prompts, and which tokens of the text each forward pass contains.

    A call of `generate` sets the prompts. Any other pass starts new prompts, unless it continues the previous pass,
    either from a cache or by repeating its input with one more token.

    A pass that continues from a cache contains only the newest tokens, and an adapter may prepend virtual tokens. So an
    activation is located by its end: its last position is always the newest token.

    Attributes:
        end: The number of tokens up to the end of the latest pass, including padding but not virtual tokens.
        running: Whether a pass is in progress.
    """

    def __init__(self, module: nn.Module, virtual: int) -> None:
        self._module = module
        self._virtual = virtual
        self._inner = pretrained_part(module)
        self._prompts: Prompts | None = None
        self._generating = False
        self._counted_virtual = 0  # The number of virtual tokens included in the length of this generation's passes.
        self.end = 0
        self.running = False

    @contextmanager
    def tracking(self, around_pass: CallContext, around_generation: CallContext) -> Iterator[None]:
        """Track the model's passes inside this block.

        The `generate` of a wrapper such as PEFT's calls the inner Hugging Face model, never the wrapper's own
        `forward`. A wrapper may also call the inner `forward` directly, which bypasses hooks. So both `forward` methods
        are wrapped.
        """
        with ExitStack() as undo:
            for module in {self._module, self._inner}:
                undo.enter_context(_wrapped(module, "forward", partial(self._tracked_forward, module, around_pass)))
            undo.enter_context(_wrapped(self._inner, "generate", partial(self._tracked_generate, around_generation)))
            yield

    def last_of_prompts(self, rows: int) -> Tensor:
        """Return, per row, the column of its prompt's last token. Beams and samples of a prompt are adjacent."""
        assert self._prompts is not None
        return self._prompts.last.repeat_interleave(rows // len(self._prompts.last))

    def _tracked_generate(self, around: CallContext, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        named = _named_arguments(generate, args, kwargs)
        inputs = _input_tokens(named)
        if inputs is None or self._generating:
            return generate(*args, **kwargs)
        self._prompts = Prompts.of(inputs, named.get("attention_mask"))
        self.end = 0
        self._generating = True
        try:
            with around(self._inner):
                return generate(*args, **kwargs)
        finally:
            self._generating = False

    def _tracked_forward(
        self, module: nn.Module, around: CallContext, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.running:  # The wrapper's `forward` is calling the inner model.
            return forward(*args, **kwargs)
        self._locate(_named_arguments(forward, args, kwargs))
        self.running = True
        try:
            with around(module):
                return forward(*args, **kwargs)
        finally:
            self.running = False

    def _locate(self, named: Mapping[str, Any]) -> None:
        """Determine from a pass's arguments where in the text it ends, and whether it starts new prompts."""
        inputs = _input_tokens(named)
        if inputs is None:
            inputs = first_tensor(named)
        assert inputs is not None
        cached = self._cached(named)
        end = cached + inputs.shape[1]
        if self._generating:
            assert self._prompts is not None
            if self.end == 0:
                # Virtual tokens are included in the count only if the first pass is longer than the prompts.
                counts_virtual = end >= self._prompts.width + self._virtual
                self._counted_virtual = self._virtual if counts_virtual else 0
            end -= self._counted_virtual
        elif not self._continues(inputs, cached):
            self._prompts = Prompts.of(inputs, named.get("attention_mask"), cached)
        self.end = end

    def _continues(self, inputs: Tensor, cached: int) -> bool:
        prompts = self._prompts
        if prompts is None or len(inputs) % len(prompts.inputs):
            return False
        if cached:
            return True
        return inputs.shape[1] == self.end + 1 and inputs[:, : prompts.width].equal(prompts.inputs)

    def _cached(self, named: Mapping[str, Any]) -> int:
        """Return the number of tokens that the pass reads from a cache."""
        for name, value in named.items():
            if hasattr(value, "get_seq_length"):
                with suppress(ValueError):
                    return int(value.get_seq_length())
            if name in CACHE_ARGUMENTS and value is not None:
                return self.end  # A recurrent state does not record how many tokens it has seen.
        return 0


def _named_arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs


def _input_tokens(named: Mapping[str, Any]) -> Tensor | None:
    """Return the `[rows, tokens]` ids, or the `[rows, tokens, d]` embeddings that were passed instead."""
    return first_tensor([named.get(name) for name in ("inputs_embeds", "input_ids", "inputs")])


@contextmanager
def _wrapped(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Route calls of a method through `wrapper`. The signature is preserved, because transformers inspects it."""
    attributes = vars(module)
    method = getattr(module, name)
    was_instance_attribute = name in attributes
    attributes[name] = update_wrapper(partial(wrapper, method), method, updated=())
    try:
        yield
    finally:
        if was_instance_attribute:
            attributes[name] = method
        else:
            del attributes[name]


@dataclass(frozen=True, eq=False)
class GenerationBatch:
    """The prompts of one call of `generate`.

    Attributes:
        rows: `[blocks, prompts]`. Block 0 holds the edited rows, followed by one block per distinct list of donors.
        items: The indices of the edited rows among the requested rows, and so in an edit's per-row values.
        block_of_edit: Maps the index of each edit that has donors to the block that holds them.
    """

    rows: Indices
    items: Indices
    block_of_edit: dict[int, int]

    @classmethod
    def of(cls, run: Run, rows: Indices, items: Indices) -> "GenerationBatch":
        blocks = [rows[items]]
        block_of_donors: dict[bytes, int] = {}
        block_of_edit = {}
        for index, edit in enumerate(run):
            if needs_donor(edit):
                donors = (rows if edit.donors is None else edit.donors)[items]
                if donors.tobytes() not in block_of_donors:
                    block_of_donors[donors.tobytes()] = len(blocks)
                    blocks.append(donors)
                block_of_edit[index] = block_of_donors[donors.tobytes()]
        return cls(np.stack(blocks), items, block_of_edit)


def check_supported(session: Session, run: Run) -> None:
    """Raise an error if an edit cannot be applied during generation."""
    for edit in run:
        site = edit.site
        is_single_position = not (site.position in (None, "all") or is_span(site))
        has_pooled_target = edit.values is not None and edit.values.ndim == 2 and not isinstance(edit, Add)
        if (edit.values is not None and edit.values.ndim == 3) or (has_pooled_target and not is_single_position):
            raise InputError("Captured states have no values for newly generated tokens. Name donors instead.")
        if isinstance(edit, Read) or site.part == "pattern":
            raise InputError(f"{str(site)!r} is not supported during generation. Use answers instead.")
        if site.position == "mask":
            raise InputError("Generation has no position 'mask'. Use '@last', a span, or a token's index.")
        if site.position not in (None, "all") and not _is_per_token(session, session.hook_point(site)):
            raise InputError(f"{site.path!r} has no per-token activations. Remove '@{site.position}'.")


@contextmanager
def applying_edits(session: Session, run: Run, batch: GenerationBatch | None = None) -> Iterator[None]:
    """Apply the edits in every forward pass. Without a `batch`, the prompts are whatever the user passes in."""
    check_supported(session, run)
    editor = _Editor(session, run, batch)
    with ExitStack() as hooks:
        hooks.enter_context(editor.tracker.tracking(editor.checked_pass, editor.checked_generation))
        for index, edit in enumerate(run):
            hooks.enter_context(hook(session.hook_point(edit.site), partial(editor.visit, index)))
        yield


def _is_per_token(session: Session, point: HookPoint) -> bool:
    """Return whether a site has one position per token. This includes the head, which may get only the last token."""
    is_text = point.is_sequence and point.site.path not in session.encoded.non_text_paths
    return is_text and point.positions in (session.trace.tokens, 1)


def _donor_columns(encoded: Encoded, site: Site, batch: GenerationBatch, block: int) -> Indices:
    """Return `[prompts, width]`: the donor's column for each column that the site covers in the padded prompts.

    Columns that are not covered get −1. Block 0 is the edited rows themselves.
    """
    assert encoded.tokens is not None
    front = encoded.front(batch.rows.ravel()).reshape(batch.rows.shape)
    sources = np.full((batch.rows.shape[1], encoded.lengths[batch.rows].max()), -1)
    for prompt, (row, donor) in enumerate(zip(batch.rows[0], batch.rows[block], strict=True)):
        span = select_in_text(site, encoded, row)
        donor_span = select_in_text(site, encoded, donor)
        positions = np.arange(len(span))
        if len(span) != len(donor_span):
            recipient_ids = encoded.tokens[row].ids[span.start : span.stop]
            positions = align(recipient_ids, encoded.tokens[donor].ids[donor_span.start : donor_span.stop])
        sources[prompt, front[0, prompt] + np.array(span)] = front[block, prompt] + donor_span.start + positions
    return sources


class _Editor:
    """Applies the edits from hooks, and checks that each one was applied."""

    def __init__(self, session: Session, run: Run, batch: GenerationBatch | None) -> None:
        self.session = session
        self.run = run
        self.batch = batch
        self.tracker = PassTracker(session.trace.module, session.encoded.virtual)
        self._embedding = pretrained_part(session.trace.module).get_input_embeddings()
        self._calls: Counter[int] = Counter()  # Calls of each edit's module since the last pass ended.
        self._applied: set[int] = set()
        self._donor_columns: dict[int, Tensor] = {}
        for index, edit in enumerate(run):
            if batch and _is_per_token(session, session.hook_point(edit.site)):
                sources = _donor_columns(session.encoded, edit.site, batch, batch.block_of_edit.get(index, 0))
                self._donor_columns[index] = torch.from_numpy(sources)

    def visit(self, index: int, value: Any) -> Any:
        point = self.session.hook_point(self.run[index].site)
        # A module may run several times per pass, and the site refers to one of those calls.
        call = self._calls[index] % self.session.trace.calls[id(point.module_call.module)]
        self._calls[index] += 1
        if call != point.module_call.call:
            return None
        self._applied.add(index)
        return edit_activation(value, partial(self._apply, index, point))

    @contextmanager
    def checked_pass(self, root: nn.Module) -> Iterator[None]:
        """Check that each per-token site ran in this pass. `root` is exempt, because its hooks run after this block."""
        try:
            yield
            for index, edit in enumerate(self.run):
                point = self.session.hook_point(edit.site)
                is_required = _is_per_token(self.session, point) and point.module_call.module is not root
                if is_required and not self._calls[index]:
                    raise _never_ran(edit)
        finally:
            self._calls.clear()

    @contextmanager
    def checked_generation(self, root: nn.Module) -> Iterator[None]:
        """Check that every site, such as one in an image encoder, ran at least once during generation."""
        self._applied.clear()
        yield
        for index, edit in enumerate(self.run):
            if index not in self._applied:
                raise _never_ran(edit)

    def _apply(self, index: int, point: HookPoint, activation: Tensor) -> Tensor | None:
        edit = self.run[index]
        batch = self.batch
        prompts = batch.rows.size if batch else 1
        states = point.layout.read(activation, prompts)  # [rows, positions, d]
        rows, positions, _ = states.shape
        # PEFT embeds the whole text before the pass begins, in order to prepend its virtual tokens.
        before_pass = point.module_call.module is self._embedding and not self.tracker.running
        end = positions if before_pass else self.tracker.end
        # Columns in the padded text. Those of virtual tokens are negative.
        columns = torch.arange(end - positions, end).expand(rows, -1)

        # Beams and samples of one prompt are adjacent.
        prompt = torch.arange(rows) * prompts // rows
        covered, sources = self._coverage(index, point, prompt, columns)
        row, position = covered.nonzero(as_tuple=True)
        if not len(row):
            return None

        # Each token is edited as a separate row, so the result does not depend on the other tokens in the pass.
        items = batch.items[prompt[row].numpy()] if batch else np.zeros(len(row), dtype=np.intp)
        values = edit.values
        if values is None:
            assert batch is not None
            donor_rows = row + batch.block_of_edit[index] * (rows // len(batch.rows))
            values = states[donor_rows, sources[row, position] - (end - positions)]
        elif values.ndim == 2:
            values = values[items]
        dose = self._dose_per_token(edit, items, prompt[row], columns[row, position])
        by_token = (
            Add(edit.site, values, dose) if isinstance(edit, Add) else Edit(edit.site, edit.subspace, values, dose=dose)
        )

        indices = np.arange(len(row))
        binding = Binding(self.session.encoded, Batch(indices, indices, self.session.encoded), indices, {})
        selection = Selection(0 * indices, 0 * indices + 1, is_text=False)
        changed = binding.apply([by_token], point, selection, states[row, position][None, :, None])  # [1, tokens, 1, d]
        states = states.clone()
        states[row, position] = changed[0, :, 0]
        return point.layout.write(activation, slice(None), states)

    def _coverage(self, index: int, point: HookPoint, prompt: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return two `[rows, positions]` tensors: whether the edit applies, and the donor's column."""
        position = self.run[index].site.position
        covered = torch.ones(columns.shape, dtype=torch.bool)
        if self.batch is None:
            if position == "all" and _is_per_token(self.session, point):
                covered = columns >= 0
            elif position == "last":
                covered = columns >= self.tracker.last_of_prompts(len(columns))[:, None]
            return covered, columns

        is_edited = (prompt < len(self.batch.items))[:, None]
        if index not in self._donor_columns:
            return covered & is_edited, columns
        sources = self._donor_columns[index][prompt % len(self.batch.items)]  # [rows, width]
        in_prompt = (columns >= 0) & (columns < sources.shape[1])
        sources = sources.gather(1, columns.clamp(0, sources.shape[1] - 1))
        covers_new_tokens = position in (None, "all", "last")
        outside = torch.where(columns < 0, position is None, covers_new_tokens)
        return torch.where(in_prompt, sources >= 0, outside) & is_edited, torch.where(in_prompt, sources, columns)

    def _dose_per_token(self, edit: Edit, items: Indices, prompt: Tensor, column: Tensor) -> Tensor | None:
        """Return the dose at each edited token. A per-position dose covers only the prompt, so new tokens get 0."""
        if edit.dose is None or edit.dose.ndim == 0:
            return edit.dose
        if edit.dose.ndim == 1:
            return edit.dose[items]
        assert self.batch is not None
        encoded = self.session.encoded
        rows = self.batch.rows.ravel()
        if edit.dose.shape[1] < encoded.lengths[self.batch.rows[0]].max():
            raise InputError(f"The dose for {str(edit.site)!r} has {edit.dose.shape[1]} positions. Give one per token.")
        token = column - torch.from_numpy(encoded.front(rows))[prompt]
        in_prompt = (token >= 0) & (column < encoded.lengths[rows].max())
        return edit.dose.cpu()[torch.from_numpy(items), token * in_prompt] * in_prompt


def _never_ran(edit: Edit) -> InputError:
    return InputError(
        f"The module {edit.site.path!r} did not run on this prompt, or in this step, so its edit would do nothing. "
        "Choose a site that the model's generate always runs, such as a block."
    )
