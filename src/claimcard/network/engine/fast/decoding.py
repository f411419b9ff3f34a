"""Generation on a tree of prefixes, for several runs of edits at once.

Each prompt is computed once for all the runs, and a finished reply leaves the batch. A step takes two passes:

1. The unedited layers, up to the edited sites. They run on each sequence's own text and on its donors, which are fed
   the same tokens, as in `generation_edits.py`. Runs whose replies agree so far share this pass.
2. The layers from the first edit on, for each sequence.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
from torch import Tensor

from claimcard.core.arrays import Flags, Indices
from claimcard.core.site import Site
from claimcard.network.devices import upload
from claimcard.network.edits import Edit, Run, needs_donor, sites_of
from claimcard.network.engine.editing import Binding, group_by_signature
from claimcard.network.engine.fast.agreement import require_numbers
from claimcard.network.engine.fast.prefix import edit_nodes, edited_pass, replaying, skipped_calls
from claimcard.network.engine.fast.resume import Recording, first_edit_time
from claimcard.network.engine.fast.sharing import Sharing
from claimcard.network.engine.fast.token_tree import NONE, Texts
from claimcard.network.engine.fast.tree_passes import TreePass
from claimcard.network.forward import Call, StopPass
from claimcard.network.inputs.positions import Selection
from claimcard.network.tracing.blocks import blocks_of
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.hooks import SiteHook, hook_sites
from claimcard.network.tracing.trace import Trace

# Maps the unfinished sequences and their logits to each one's next token, and whether that token ends it.
Step: TypeAlias = Callable[[Indices, Tensor], tuple[Indices, Flags]]


def covers_new_tokens(edit: Edit) -> bool:
    """A position other than these, or a dose for each position, refers only to the prompt."""
    return edit.site.position in (None, "all", "last") and (edit.dose is None or edit.dose.ndim < 2)


def decode(
    sharing: Sharing, points: Mapping[Site, HookPoint], binding: Binding, runs: Sequence[Run], step: Step, steps: int
) -> Indices:
    """Return the `[runs, rows, steps]` new tokens, padded with 0. Sequences are numbered by row, and then by run.

    The runs' per-row values must be those of the batch alone.
    """
    binding = replace(binding, by_token=True)
    rows = binding.batch.rows
    unedited = _Unedited(sharing, points, rows, runs)
    prompts = Texts.of([sharing.sequences[row] for row in (*rows, *unedited.rows)], spare=steps)
    prompts = sharing.tree.start(prompts, prompts.lengths - (np.arange(len(prompts.tokens)) < len(rows)))
    unedited.texts = prompts.take(np.arange(len(rows), len(prompts.tokens)))
    tree_pass, visits = edited_pass(sharing, points, binding, prompts.take(np.arange(len(rows))), runs)
    skipping: AbstractContextManager[None] = nullcontext()

    written = np.zeros((len(rows) * len(runs), steps), dtype=np.intp)
    active = np.arange(len(written))
    for index in range(steps):
        with skipping, hook_sites(sharing.trace.module, visits):
            logits = tree_pass.scores(Call(len(active), (), read_at=-1))
        require_numbers(logits.isnan().any())
        written[active, index], is_finished = step(active, logits)
        if is_finished.all() or index + 1 == steps:
            break
        active = active[~is_finished]
        unedited.advance(active, written[:, index])
        texts = tree_pass.growth.texts.take(np.flatnonzero(~is_finished))
        tree_pass = _next_pass(sharing, texts, written[active, index], is_unedited=not any(runs))
        nodes = np.full(len(written), NONE)
        nodes[active] = tree_pass.growth.texts.last_nodes(1)[:, 0]
        visits = _edits_of_new_tokens(points, binding, runs, unedited, tree_pass, nodes.reshape(len(rows), -1).T)
        skipping = unedited.replaying(active[tree_pass.growth.text[tree_pass.lanes.queries]])
    return written.reshape(len(rows), len(runs), steps).swapaxes(0, 1)


def _next_pass(sharing: Sharing, texts: Texts, tokens: Indices, is_unedited: bool) -> TreePass:
    lengths = texts.lengths
    texts.tokens[np.arange(len(tokens)), lengths] = tokens
    return TreePass(sharing.tree, sharing.tree.grow(texts, lengths, lengths + 1, is_unedited))


def _edits_of_new_tokens(
    points: Mapping[Site, HookPoint],
    binding: Binding,
    runs: Sequence[Run],
    unedited: "_Unedited",
    tree_pass: TreePass,
    nodes: Indices,
) -> list[SiteHook]:
    """Return the hooks that edit the `[runs, rows]` nodes, which are `NONE` for finished sequences."""
    one_token = Selection(0 * binding.items, 0 * binding.items + 1, is_text=False)
    visits: list[SiteHook] = []
    for indices in group_by_signature(runs):
        for number, first in enumerate(runs[indices[0]]):
            if not covers_new_tokens(first):
                continue
            edits = [runs[index][number] for index in indices]
            if needs_donor(first):
                targets = zip(edits, unedited.donor_states(first.site, indices, number), strict=True)
                edits = [Edit(edit.site, edit.subspace, values, dose=edit.dose) for edit, values in targets]
            point = points[first.site]
            change = partial(binding.apply, edits, point, one_token)
            visits.append((point, partial(edit_nodes, tree_pass, point, nodes[indices, :, None], change)))
    return visits


def _replaces_all_before(trace: Trace, points: Mapping[Site, HookPoint], run: Run, time: int) -> bool:
    """Return whether the run replaces a block's whole output at this time, leaving its own earlier layers unused."""
    edit, *others = run
    point = points[edit.site]
    is_full_patch = needs_donor(edit) and covers_new_tokens(edit) and edit.subspace is None and edit.dose is None
    is_whole = point.io == "output" and point.layout.features == slice(None) and point.time == time
    is_stack = any(point.module_call is block for block in blocks_of(trace))
    is_stack = is_stack and not any(call.has_side_effects for call in trace.module_calls)
    return not others and is_full_patch and is_whole and is_stack


class _Unedited:
    """The unedited texts that the sequences need: a prompt, their own or a donor's, and then the sequence's tokens.

    Attributes:
        rows: The input row of each text.
        texts: Those of the unfinished sequences.
    """

    texts: Texts

    def __init__(self, sharing: Sharing, points: Mapping[Site, HookPoint], rows: Indices, runs: Sequence[Run]) -> None:
        self._sharing = sharing
        time = min((first_edit_time(points, run) for run in runs if run), default=0)
        self._skipped = skipped_calls(sharing.trace, time)
        numbers: dict[tuple[int, int], int] = {}  # By sequence and input row.

        def texts_of(index: int, prompts: Indices) -> Indices:
            keys = [(item * len(runs) + index, row) for item, row in enumerate(prompts.tolist())]
            return np.array([numbers.setdefault(key, len(numbers)) for key in keys])

        self._donors: dict[tuple[int, int], Indices] = {}  # By the indices of a run and of an edit in it.
        own = np.zeros((len(rows), len(runs)), dtype=np.intp)
        sites = {site for site in sites_of(runs) if points[site].time == time}
        for index, run in enumerate(runs if sites else ()):
            for number, edit in enumerate(run):
                if needs_donor(edit) and covers_new_tokens(edit):
                    sites.add(edit.site)
                    self._donors[index, number] = texts_of(index, rows if edit.donors is None else edit.donors)
            is_unused = run and _replaces_all_before(sharing.trace, points, run, time)
            own[:, index] = self._donors[index, 0] if is_unused else texts_of(index, rows)
        self._own = own.ravel()
        self._sequences, self.rows = np.array(list(numbers), dtype=np.intp).reshape(-1, 2).T
        self._points = [points[site] for site in sites]
        self._active = np.arange(len(self.rows))
        self._states: dict[Site, Tensor] = {}

    def advance(self, sequences: Indices, tokens: Indices) -> None:
        """Run the texts of these sequences on the latest of `tokens`, which has an entry for every sequence."""
        is_active = np.isin(self._sequences[self._active], sequences)
        self._active = self._active[is_active]
        self.texts = self.texts.take(np.flatnonzero(is_active))
        if not len(self._active):
            return
        tree_pass = _next_pass(self._sharing, self.texts, tokens[self._sequences[self._active]], is_unedited=True)
        self.texts = tree_pass.growth.texts
        self._pass = tree_pass
        self._nodes = np.full(len(self.rows), NONE)
        self._nodes[self._active] = self.texts.last_nodes(1)[:, 0]
        self._recording = Recording()
        self._states = {}

        def read(point: HookPoint, activation: Tensor) -> None:
            self._states[point.site] = tree_pass.at(self._nodes, point.layout.read(activation))
            if len(self._states) == len(self._points):
                raise StopPass

        visits = [(point, partial(read, point)) for point in self._points]
        with self._recording.recording(self._skipped), hook_sites(self._sharing.trace.module, visits):
            tree_pass.run_without_logits()

    def replaying(self, sequences: Indices) -> AbstractContextManager[None]:
        """Replay the layers before the first edit, in a pass over these `[lanes, queries]` sequences."""
        if not len(self.rows):
            return nullcontext()
        return replaying(self._recording, self._skipped, self._pass, self._nodes[self._own[sequences]])

    def donor_states(self, site: Site, run_indices: Sequence[int], number: int) -> Tensor:
        """Return `[runs, rows, d]`: the donors' latest activations for the edit with this number in each run."""
        states = self._states[site]
        return states[upload(np.stack([self._donors[index, number] for index in run_indices]), states.device)]
