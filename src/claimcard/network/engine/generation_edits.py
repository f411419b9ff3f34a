"""Edits that stay in force while a language model generates: the one hook behind `generate`, `steer` and replies.

A bare site, or `@all`, covers the prompt and every new token. `@last` covers the prompt's last token and every new
token, which are the tokens that the model predicts from. Any other position lies in the prompt alone.

A patch needs the donor's state at tokens that the donor never wrote. So the donor's prompt rides in the same batch as a
*twin*, unedited, and is fed whatever its recipient writes.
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
from claimcard.network.edits import Add, Edit, Read, Run, takes_a_donor
from claimcard.network.engine.editing import Binding
from claimcard.network.engine.session import Session
from claimcard.network.huggingface import pretrained_part
from claimcard.network.inputs.encoding import Batch, Encoded
from claimcard.network.inputs.positions import Selection, select_in_text
from claimcard.network.inputs.tokens import align
from claimcard.network.tensors import first_tensor
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.hooks import edited, hook

# MERGED: Following a language model through its passes, to know which tokens of the text each one holds.
# MERGED: A pass that continues from a cache holds only the newest tokens, and an adapter may put virtual tokens in front. So an
# MERGED: activation is placed by its end: its last position is always the newest token.


CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
# Given the module that is called, a block for the call to run in.
Around: TypeAlias = Callable[[nn.Module], AbstractContextManager[None]]


@dataclass(frozen=True, eq=False)
class Prompts:
    """A batch of prompts, padded to `width`. `last` indexes the last token of each."""

    given: Tensor
    width: int
    last: Tensor

    @classmethod
    def of(cls, given: Tensor, mask: Any, cached: int = 0) -> "Prompts":
        """From token ids or embeddings, their attention mask, and the number of earlier tokens in a cache."""
        if not (isinstance(mask, Tensor) and mask.ndim == 2):
            mask = torch.ones(len(given), cached + given.shape[1])
        real = mask.cpu().bool().int()
        width = real.shape[1]
        # Padding may be on either side, and argmax finds the first 1.
        last = width - 1 - real.flip(1).argmax(1)
        return cls(given, width, last)


class Passes:
    """The current prompts, and how far the text has come.

    A call of `generate` states its prompts. Any other pass brings new ones, unless it continues the pass before: from
    a cache, or by repeating that one's prompts with one token more.

    Attributes:
        end: The number of tokens up to the end of the latest pass, with padding and without virtual tokens.
        running: Whether a pass is under way.
    """

    def __init__(self, module: nn.Module, virtual: int) -> None:
        self._module = module
        self._virtual = virtual
        self._inner = pretrained_part(module)
        self._prompts: Prompts | None = None
        self._generating = False
        self._counted_virtual = 0  # The virtual tokens that this generation's passes count along with the text.
        self.end = 0
        self.running = False

    @contextmanager
    def followed(self, around_pass: Around, around_generation: Around) -> Iterator[None]:
        """Follow the model within this block.

        A wrapper's `generate`, such as PEFT's, runs the Hugging Face model inside it and never the wrapper's own
        `forward`. And a wrapper may call the inner `forward` directly, which skips hooks. So both are wrapped.
        """
        with ExitStack() as undo:
            for module in {self._module, self._inner}:
                undo.enter_context(_wrapped(module, "forward", partial(self._pass, module, around_pass)))
            undo.enter_context(_wrapped(self._inner, "generate", partial(self._generation, around_generation)))
            yield

    def last_of_prompts(self, rows: int) -> Tensor:
        """`[rows]`: the column of each prompt's last token. Beams and samples of one prompt are next to each other."""
        assert self._prompts is not None
        return self._prompts.last.repeat_interleave(rows // len(self._prompts.last))

    def _generation(self, around: Around, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        named = _by_name(generate, args, kwargs)
        given = _tokens(named)
        if given is None or self._generating:
            return generate(*args, **kwargs)
        self._prompts = Prompts.of(given, named.get("attention_mask"))
        self.end = 0
        self._generating = True
        try:
            with around(self._inner):
                return generate(*args, **kwargs)
        finally:
            self._generating = False

    def _pass(
        self, module: nn.Module, around: Around, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.running:  # The wrapper's pass has reached the model inside it.
            return forward(*args, **kwargs)
        self._locate(_by_name(forward, args, kwargs))
        self.running = True
        try:
            with around(module):
                return forward(*args, **kwargs)
        finally:
            self.running = False

    def _locate(self, named: Mapping[str, Any]) -> None:
        """From the arguments of a pass, find where in the text it ends, and whether it brings new prompts."""
        given = _tokens(named)
        if given is None:
            given = first_tensor(named)
        assert given is not None
        cached = self._cached(named)
        end = cached + given.shape[1]
        if self._generating:
            assert self._prompts is not None
            if self.end == 0:
                # Only a first pass that is longer than the prompts shows that virtual tokens are counted with them.
                counts_virtual = end >= self._prompts.width + self._virtual
                self._counted_virtual = self._virtual if counts_virtual else 0
            end -= self._counted_virtual
        elif not self._continues(given, cached):
            self._prompts = Prompts.of(given, named.get("attention_mask"), cached)
        self.end = end

    def _continues(self, given: Tensor, cached: int) -> bool:
        prompts = self._prompts
        if prompts is None or len(given) % len(prompts.given):
            return False
        if cached:
            return True
        return given.shape[1] == self.end + 1 and given[:, : prompts.width].equal(prompts.given)

    def _cached(self, named: Mapping[str, Any]) -> int:
        """The number of tokens that the pass takes from a cache."""
        for name, value in named.items():
            if hasattr(value, "get_seq_length"):
                with suppress(ValueError):
                    return int(value.get_seq_length())
            if name in CACHE_ARGUMENTS and value is not None:
                return self.end  # A recurrent model's state does not say how many tokens it has seen.
        return 0


def _by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs


def _tokens(named: Mapping[str, Any]) -> Tensor | None:
    """The token ids `[rows, tokens]`, or the embeddings `[rows, tokens, d]` that stand in for them."""
    return first_tensor([named.get(name) for name in ("inputs_embeds", "input_ids", "inputs")])


@contextmanager
def _wrapped(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Pass calls of a method through `wrapper`. The method's signature stays, since transformers reads it."""
    own = vars(module)
    method = getattr(module, name)
    was_own = name in own
    own[name] = update_wrapper(partial(wrapper, method), method, updated=())
    try:
        yield
    finally:
        if was_own:
            own[name] = method
        else:
            del own[name]


@dataclass(frozen=True, eq=False)
class Lineup:
    """The prompts of one call of `generate`.

    Attributes:
        rows: `[blocks, prompts]`: the edited rows, and then a block of twins for each different list of donors.
        items: Where the edited rows stand among those that were asked for, which is how edits count their values.
        block_of_edit: For each edit that takes a donor, by its place in the run, the block of its twins.
    """

    rows: Indices
    items: Indices
    block_of_edit: dict[int, int]

    @classmethod
    def of(cls, run: Run, rows: Indices, items: Indices) -> "Lineup":
        blocks = [rows[items]]
        block_of_donors: dict[bytes, int] = {}
        block_of_edit = {}
        for index, edit in enumerate(run):
            if takes_a_donor(edit):
                donors = (rows if edit.donors is None else edit.donors)[items]
                if donors.tobytes() not in block_of_donors:
                    block_of_donors[donors.tobytes()] = len(blocks)
                    blocks.append(donors)
                block_of_edit[index] = block_of_donors[donors.tobytes()]
        return cls(np.stack(blocks), items, block_of_edit)


def check_can_be_held(session: Session, run: Run) -> None:
    for edit in run:
        site = edit.site
        is_one_token_at_a_time = not (site.position in (None, "all") or is_span(site))
        has_a_mean = edit.values is not None and edit.values.ndim == 2 and not isinstance(edit, Add)
        if (edit.values is not None and edit.values.ndim == 3) or (has_a_mean and not is_one_token_at_a_time):
            raise InputError("Captured states do not say what a new token's should be. Name donors in their place.")
        if isinstance(edit, Read) or site.part == "pattern":
            raise InputError(f"{str(site)!r} cannot be followed through written replies. Use answers for this.")
        if site.position == "mask":
            raise InputError("Generation has no position 'mask'. Use '@last', a span, or a token's index.")
        if site.position not in (None, "all") and not _is_per_token(session, session.hook_point(site)):
            raise InputError(f"{site.path!r} has no state for each token. Leave out '@{site.position}'.")


@contextmanager
def editing(session: Session, run: Run, lineup: Lineup | None = None) -> Iterator[None]:
    """Apply the edits in every pass of the model. Without a `lineup`, the prompts are whatever the user passes."""
    check_can_be_held(session, run)
    editor = _Editor(session, run, lineup)
    with ExitStack() as hooks:
        hooks.enter_context(editor.passes.followed(editor.checked_pass, editor.checked_generation))
        for index, edit in enumerate(run):
            hooks.enter_context(hook(session.hook_point(edit.site), partial(editor.visit, index)))
        yield


def _is_per_token(session: Session, point: HookPoint) -> bool:
    """The head counts too, though it may be given only the last token."""
    is_text = point.is_sequence and point.site.path not in session.encoded.non_text_paths
    return is_text and point.positions in (session.trace.tokens, 1)


def _sources(encoded: Encoded, site: Site, lineup: Lineup, block: int) -> Indices:
    """`[prompts, width]`: for each column that a site covers in the padded prompts, the column of its donor's token.

    Others have −1. Block 0 is the edited rows themselves.
    """
    assert encoded.tokens is not None
    front = encoded.front(lineup.rows.ravel()).reshape(lineup.rows.shape)
    sources = np.full((lineup.rows.shape[1], encoded.lengths[lineup.rows].max()), -1)
    for prompt, (row, donor) in enumerate(zip(lineup.rows[0], lineup.rows[block], strict=True)):
        own = select_in_text(site, encoded, row)
        theirs = select_in_text(site, encoded, donor)
        places = np.arange(len(own))
        if len(own) != len(theirs):
            own_ids = encoded.tokens[row].ids[own.start : own.stop]
            places = align(own_ids, encoded.tokens[donor].ids[theirs.start : theirs.stop])
        sources[prompt, front[0, prompt] + np.array(own)] = front[block, prompt] + theirs.start + places
    return sources


class _Editor:
    """Carries out the edits, and checks that each has landed."""

    def __init__(self, session: Session, run: Run, lineup: Lineup | None) -> None:
        self.session = session
        self.run = run
        self.lineup = lineup
        self.passes = Passes(session.trace.module, session.encoded.virtual)
        self._embedding = pretrained_part(session.trace.module).get_input_embeddings()
        self._calls: Counter[int] = Counter()  # Of each edit's module, since the last pass ended.
        self._landed: set[int] = set()
        self._sources: dict[int, Tensor] = {}
        for index, edit in enumerate(run):
            if lineup and _is_per_token(session, session.hook_point(edit.site)):
                sources = _sources(session.encoded, edit.site, lineup, lineup.block_of_edit.get(index, 0))
                self._sources[index] = torch.from_numpy(sources)

    def visit(self, index: int, value: Any) -> Any:
        point = self.session.hook_point(self.run[index].site)
        # A module may run several times in each pass, and the site names one of those calls.
        call = self._calls[index] % self.session.trace.calls[id(point.module_call.module)]
        self._calls[index] += 1
        if call != point.module_call.call:
            return None
        self._landed.add(index)
        return edited(value, partial(self._apply, index, point))

    @contextmanager
    def checked_pass(self, root: nn.Module) -> Iterator[None]:
        """A site of the text must run in every pass. A hook on `root` itself runs after this block."""
        try:
            yield
            for index, edit in enumerate(self.run):
                point = self.session.hook_point(edit.site)
                is_due = _is_per_token(self.session, point) and point.module_call.module is not root
                if is_due and not self._calls[index]:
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

    def _apply(self, index: int, point: HookPoint, activation: Tensor) -> Tensor | None:
        edit = self.run[index]
        lineup = self.lineup
        prompts = lineup.rows.size if lineup else 1
        states = point.layout.read(activation, prompts)  # [rows, positions, d]
        rows, positions, _ = states.shape
        # To put its virtual tokens in front, PEFT embeds the whole text before the pass begins.
        before_pass = point.module_call.module is self._embedding and not self.passes.running
        end = positions if before_pass else self.passes.end
        columns = torch.arange(end - positions, end).expand(rows, -1)  # In the padded text. Virtual ones are negative.

        # Beams and further samples of one prompt are next to each other.
        prompt = torch.arange(rows) * prompts // rows
        covered, sources = self._covered(index, point, prompt, columns)
        row, place = covered.nonzero(as_tuple=True)
        if not len(row):
            return None

        # Each token is edited as a row of its own, so it makes no difference which others share its pass.
        items = lineup.items[prompt[row].numpy()] if lineup else np.zeros(len(row), dtype=np.intp)
        values = edit.values
        if values is None:
            assert lineup is not None
            twins = row + lineup.block_of_edit[index] * (rows // len(lineup.rows))
            values = states[twins, sources[row, place] - (end - positions)]
        elif values.ndim == 2:
            values = values[items]
        dose = self._dose_of_each_token(edit, items, prompt[row], columns[row, place])
        by_token = (
            Add(edit.site, values, dose) if isinstance(edit, Add) else Edit(edit.site, edit.subspace, values, dose=dose)
        )

        each = np.arange(len(row))
        binding = Binding(self.session.encoded, Batch(each, each, []), each, {})
        selection = Selection(0 * each, 0 * each + 1, is_text=False)
        changed = binding.apply([by_token], point, selection, states[row, place][None, :, None])  # [1, tokens, 1, d]
        states = states.clone()
        states[row, place] = changed[0, :, 0]
        return point.layout.write(activation, slice(None), states)

    def _covered(self, index: int, point: HookPoint, prompt: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Both are `[rows, positions]`: whether the edit acts there, and the column that its donor's state is in."""
        position = self.run[index].site.position
        covered = torch.ones(columns.shape, dtype=torch.bool)
        if self.lineup is None:
            if position == "all" and _is_per_token(self.session, point):
                covered = columns >= 0
            elif position == "last":
                covered = columns >= self.passes.last_of_prompts(len(columns))[:, None]
            return covered, columns

        is_edited = (prompt < len(self.lineup.items))[:, None]
        if index not in self._sources:
            return covered & is_edited, columns
        sources = self._sources[index][prompt % len(self.lineup.items)]  # [rows, width]
        in_prompt = (columns >= 0) & (columns < sources.shape[1])
        sources = sources.gather(1, columns.clamp(0, sources.shape[1] - 1))
        is_held = position in (None, "all", "last")
        outside = torch.where(columns < 0, position is None, is_held)
        return torch.where(in_prompt, sources >= 0, outside) & is_edited, torch.where(in_prompt, sources, columns)

    def _dose_of_each_token(self, edit: Edit, items: Indices, prompt: Tensor, column: Tensor) -> Tensor | None:
        """A dose for each position counts the prompt's tokens, so new ones get none."""
        if edit.dose is None or edit.dose.ndim == 0:
            return edit.dose
        if edit.dose.ndim == 1:
            return edit.dose[items]
        assert self.lineup is not None
        encoded = self.session.encoded
        rows = self.lineup.rows.ravel()
        if edit.dose.shape[1] < encoded.lengths[self.lineup.rows[0]].max():
            raise InputError(f"The dose for {str(edit.site)!r} has {edit.dose.shape[1]} positions. Give one for each.")
        token = column - torch.from_numpy(encoded.front(rows))[prompt]
        in_prompt = (token >= 0) & (column < encoded.lengths[rows].max())
        return edit.dose.cpu()[torch.from_numpy(items), token * in_prompt] * in_prompt


def _never_ran(edit: Edit) -> InputError:
    return InputError(
        f"The module {edit.site.path!r} did not run on this prompt, or in this step, so its edit would do nothing. "
        "Choose a site that the model's generate passes, such as a block."
    )
