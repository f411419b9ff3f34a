"""Fast paths for causal language models, which compute each distinct prefix once.

An edit at one token cannot change the tokens before it, the *prefix*. So only the rest, the *suffix*, is run again, and
the suffixes of many edits and rows share a pass.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.site import Site
from claimcard.network.devices import upload
from claimcard.network.edits import Edit, Run
from claimcard.network.engine.editing import Binding, group_by_signature
from claimcard.network.engine.fast.partial_layers import has_token_axis
from claimcard.network.engine.fast.resume import Recording, first_edit_time, skippable_calls
from claimcard.network.engine.fast.sharing import Sharing
from claimcard.network.engine.fast.token_tree import NONE, Texts
from claimcard.network.engine.fast.tree_passes import TreePass
from claimcard.network.forward import Call
from claimcard.network.inputs.positions import Selection, select
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.hooks import SiteHook, hook_sites
from claimcard.network.tracing.trace import ModuleCall, Trace

WINDOW_BUDGET_FACTOR = 4  # An edit's arithmetic covers its site's whole window, which may exceed the token budget.
MAX_PACKED_TOKENS = 2**14


def prefilled(sharing: Sharing, binding: Binding, starts: Indices) -> list[Texts]:
    """Compute the keys and values of a batch's tokens before `starts`. Return the texts of each of its calls."""
    prompts = [sharing.sequences[row] for row in binding.batch.rows.tolist()]
    shared = sharing.tree.start(Texts.of(prompts), starts)
    found = []
    for call in binding.batch.calls:
        texts = Texts.of([np.append(prompt, tail) for prompt, tail in zip(prompts, call.tails, strict=True)])
        texts.nodes[:, : shared.nodes.shape[1]] = shared.nodes
        found.append(texts)
    return found


def selected_nodes(texts: Texts, selection: Selection) -> Indices:
    """Return `[..., rows, window]`: the node at each selected position, or `NONE`. Each row may have several copies."""
    columns = np.arange(selection.window.start, selection.window.stop)
    is_selected = (columns >= selection.start[:, None]) & (columns < selection.stop[:, None])
    positions = np.clip(columns - selection.origin[:, None], 0, texts.nodes.shape[1] - 1)
    by_row = texts.nodes.reshape(len(positions), -1, texts.nodes.shape[1])  # [rows, copies, width]
    return np.where(is_selected[:, None], np.take_along_axis(by_row, positions[:, None], 2), NONE).swapaxes(0, 1)


def edit_nodes(
    tree_pass: TreePass, point: HookPoint, nodes: Indices, change: Callable[[Tensor], Tensor], activation: Tensor
) -> Tensor:
    """Apply `change` to the `[*nodes.shape, d]` activations. Only the pass's own nodes are written back."""
    states = point.layout.read(activation)  # [lanes, queries, d]
    changed = change(tree_pass.at(nodes, states)).flatten(0, -2)
    index = nodes.ravel() - tree_pass.growth.first
    own = np.flatnonzero(index >= 0)
    written = states.flatten(0, 1).index_copy(0, upload(index[own], states.device), changed[upload(own, states.device)])
    return point.layout.write(activation, slice(None), written.view(states.shape))


def _selection(binding: Binding, site: Site) -> Selection:
    width = int(binding.encoded.lengths[binding.batch.rows].max())
    return select(site, binding.encoded, binding.batch.rows, width, width)


def suffix_starts(binding: Binding, runs: Sequence[Run]) -> Indices:
    """Return `[rows, runs]`: the position of the first token that each run changes, or else of the last token."""
    selections = {site: _selection(binding, site) for site in {edit.site for edit in chain(*runs)}}
    starts = np.repeat(binding.encoded.lengths[binding.batch.rows, None] - 1, len(runs), 1)
    for index, run in enumerate(runs):
        for edit in run:
            selection = selections[edit.site]
            starts[:, index] = np.minimum(starts[:, index], binding.first_changed(edit, selection) - selection.origin)
    return starts


def edited_pass(
    sharing: Sharing, points: Mapping[Site, HookPoint], binding: Binding, texts: Texts, runs: Sequence[Run]
) -> tuple[TreePass, list[SiteHook]]:
    """Return a pass over each run's suffixes, and its hooks. Its texts are ordered by row, and then by run."""
    copies = texts.take(np.arange(len(texts.tokens)).repeat(len(runs)))
    growth = sharing.tree.grow(copies, suffix_starts(binding, runs).ravel(), copies.lengths, is_unedited=False)
    tree_pass = TreePass(sharing.tree, growth)
    visits: list[SiteHook] = []
    for indices in group_by_signature(runs):
        edits: Sequence[Edit]
        for edits in zip(*(runs[index] for index in indices), strict=True):
            point = points[edits[0].site]
            selection = _selection(binding, point.site)
            change = partial(binding.apply, edits, point, selection)
            nodes = selected_nodes(growth.texts, selection)[indices]
            visits.append((point, partial(edit_nodes, tree_pass, point, nodes, change)))
    return tree_pass, visits


def unedited_passes(
    sharing: Sharing, binding: Binding, reads: Sequence[tuple[HookPoint, Callable[[Selection, Tensor], None]]]
) -> Iterator[tuple[Call, Any]]:
    """Yield each call with the model's result. Each function is given its site's `[rows, window, d]` activations."""
    starts = sharing.first_positions(binding.batch.rows, [point for point, _ in reads])
    for call, texts in zip(binding.batch.calls, prefilled(sharing, binding, starts), strict=True):
        tree_pass = TreePass(sharing.tree, sharing.tree.grow(texts, starts, texts.lengths))
        visits = [(point, partial(_read, tree_pass, binding, point, function)) for point, function in reads]
        with hook_sites(sharing.trace.module, visits):
            result = tree_pass.result(call)
        yield call, result
        reads = ()  # The other calls differ only in the answer that follows the text.


def _read(
    tree_pass: TreePass,
    binding: Binding,
    point: HookPoint,
    function: Callable[[Selection, Tensor], None],
    activation: Tensor,
) -> None:
    selection = _selection(binding, point.site)
    (nodes,) = selected_nodes(tree_pass.growth.texts, selection)
    function(selection, tree_pass.at(nodes, point.layout.read(activation)))


def skipped_calls(trace: Trace, time: int) -> list[ModuleCall]:
    return skippable_calls(trace, time, lambda call: has_token_axis(call.output, trace.tokens))


def replaying(
    recording: Recording, skipped: Sequence[ModuleCall], recorded: TreePass, nodes: Indices
) -> AbstractContextManager[None]:
    """Replay calls from the `recorded` pass, in a pass whose `[lanes, queries]` nodes are copies of its `nodes`."""

    def copied(output: Tensor) -> Tensor:
        return recorded.at(nodes, output) if output.shape[:2] == recorded.lanes.queries.shape else output.clone()

    return recording.replaying(skipped, copied)


class SharedPrefix:
    """One model call on one batch. It skips the layers before an edit, as `Resume` does, and the tokens before it."""

    name = "a shared prefix"
    keeps_token_order = False

    def __init__(
        self, sharing: Sharing, points: Mapping[Site, HookPoint], binding: Binding, call: Call, texts: Texts
    ) -> None:
        self.sharing = sharing
        self.trace = sharing.trace
        self.points = points
        self.binding = binding
        self.call = call
        self.texts = texts

    @classmethod
    def for_batch(
        cls, sharing: Sharing, points: Mapping[Site, HookPoint], binding: Binding, runs: Sequence[Run]
    ) -> list["SharedPrefix"]:
        """Return the path for each call of the batch, recorded for these runs."""
        starts = sharing.first_positions(binding.batch.rows, [points[edit.site] for edit in chain(*runs)])
        paths = []
        for call, texts in zip(binding.batch.calls, prefilled(sharing, binding, starts), strict=True):
            paths.append(cls(sharing, points, binding, call, texts))
            paths[-1].record(starts, runs)
        return paths

    def record(self, starts: Indices, runs: Sequence[Run]) -> None:
        """Run the unedited tokens from `starts` on, and record the layers before each run's first edit."""
        tree = self.sharing.tree
        times = {first_edit_time(self.points, run) for run in runs if run}
        self._skipped = {time: skipped_calls(self.trace, time) for time in times}
        self._unedited = TreePass(tree, tree.grow(self.texts, starts, self.texts.lengths))
        self.texts = self._unedited.growth.texts
        self._recording = Recording()
        with self._recording.recording(chain(*self._skipped.values())):
            self._scores = self._unedited.scores(self.call)

    def run(self, runs: Sequence[Run]) -> Iterator[tuple[Tensor, int]]:
        """Yield `[runs, rows, outputs]` scores for each pass, as `Resume.run` does.

        Every layout has one size, because `Sharing` has verified the largest.
        """
        if not runs[0]:
            yield self._scores.expand(len(runs), -1, -1), 1
            return
        time = first_edit_time(self.points, runs[0])
        budget = self.sharing.tree.max_queries(after=time)
        tokens = (self.texts.lengths[:, None] - suffix_starts(self.binding, runs)).sum(0).max()
        windows = [_selection(self.binding, edit.site).window for edit in runs[0]]
        cells = self.call.size * max(window.stop - window.start for window in windows)
        passes = math.ceil(len(runs) / max(budget // max(tokens, cells // WINDOW_BUDGET_FACTOR), 1))
        for indices in np.array_split(np.arange(len(runs)), passes):
            yield self._one_pass([runs[index] for index in indices], self._skipped[time]), 1

    def _one_pass(self, runs: Sequence[Run], skipped: Sequence[ModuleCall]) -> Tensor:
        tree_pass, visits = edited_pass(self.sharing, self.points, self.binding, self.texts, runs)
        growth, queries = tree_pass.growth, tree_pass.lanes.queries
        self.sharing.tree.top = growth.first  # No later pass attends to these nodes.
        originals = self.texts.nodes[growth.text[queries] // len(runs), growth.position[queries]]
        skipping = replaying(self._recording, skipped, self._unedited, originals) if skipped else nullcontext()
        with skipping, hook_sites(self.trace.module, visits):
            scores = tree_pass.scores(self.call.take(np.arange(self.call.size).repeat(len(runs))))
        return scores.unflatten(0, (-1, len(runs))).transpose(0, 1)


class Packed(SharedPrefix):
    """For training edits: the runs of all sites in one pass, which is otherwise dominated by reading the weights."""

    name = "packed endings"

    @staticmethod
    def fits(trace: Trace, runs: int, rows: Indices) -> bool:
        """Return whether the pass is small enough even if every suffix is a whole text."""
        return bool(runs * trace.encoded.lengths[rows].sum() <= MAX_PACKED_TOKENS)

    @classmethod
    def for_batch(
        cls, sharing: Sharing, points: Mapping[Site, HookPoint], binding: Binding, runs: Sequence[Run]
    ) -> list[SharedPrefix]:
        every_text = prefilled(sharing, binding, binding.encoded.lengths[binding.batch.rows] - 1)
        return [cls(sharing, points, binding, *each) for each in zip(binding.batch.calls, every_text, strict=True)]

    def run(self, runs: Sequence[Run]) -> Iterator[tuple[Tensor, int]]:
        yield self._one_pass(runs, ()), 1
