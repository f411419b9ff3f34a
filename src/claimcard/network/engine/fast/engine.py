"""Selection of a fast path for a set of edits. A path is used only if it agrees with plain hooks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError, ModelError
from claimcard.core.site import Site
from claimcard.core.user_code import out_of_memory
from claimcard.network.edits import Run, sites_of
from claimcard.network.engine.editing import Binding, group_by_signature
from claimcard.network.engine.fast.agreement import Agreement, Mismatch, reason_for, require_numbers
from claimcard.network.engine.fast.kept_layers import KeptLayers
from claimcard.network.engine.fast.kernels import Kernels
from claimcard.network.engine.fast.own_cache import WITH_PREFIX, OwnCache
from claimcard.network.engine.fast.partial_layers import OneToken, find_one_token_calls
from claimcard.network.engine.fast.prefix import Packed, SharedPrefix
from claimcard.network.engine.fast.resume import FromStates, Resume
from claimcard.network.engine.fast.sharing import MIN_TEXTS_TO_KEEP, Sharing, are_per_token
from claimcard.network.engine.plain import run_plain
from claimcard.network.state_guard import override_forward
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.trace import Trace

PLAIN = "plain hooks"
CHECKED_ROWS = 2
MIN_WORK = 4  # In runs, or in runs × rows. Less work does not repay the set-up of a fast path.

Path: TypeAlias = type[Resume] | type[SharedPrefix]
Result = TypeVar("Result")


class NeedsOrdinaryBatches(Exception):
    """A batch was formed for sharing prefixes, and that path has just been dropped. `args` are captured sites."""


class Reuse(NamedTuple):
    """What an audit keeps: the prefixes of `min_texts` texts, and the layers before `sites` for the `batches`."""

    min_texts: int = MIN_TEXTS_TO_KEEP
    sites: tuple[Site, ...] = ()
    batches: tuple[Indices, ...] = ()


class Engine:
    """Runs edits on the fastest path that applies and that agrees with plain hooks.

    Attributes:
        fast_paths: The paths to try, fastest first.
        used: The names of the paths that were used.
    """

    def __init__(self, trace: Trace, points: Mapping[Site, HookPoint], memory: float) -> None:
        self.trace = trace
        self.points = points
        self.fast_paths: tuple[Path, ...] = ()
        if trace.encoded.interface.engine != "plain":
            self.fast_paths = (SharedPrefix, OwnCache, Resume)
        self.used: set[str] = set()
        self._refusals: dict[str, str] = {}
        # Both are keyed by a path and the sites that it edits.
        self._is_usable: dict[Hashable, bool] = {}
        self._largest_checked: dict[Hashable, int] = defaultdict(int)
        self._unedited: dict[bytes, Tensor] = {}  # Unedited outputs of the rows used in checks.
        self.agreement = Agreement(trace)
        self.sharing = Sharing(trace, self.agreement, memory)
        self.reuse: Reuse | None = None
        self.kept = KeptLayers(trace, (), ())

    def keep(self, reuse: Reuse) -> None:
        self.reuse = reuse
        self.sharing.min_texts = reuse.min_texts
        self.kept = KeptLayers(self.trace, [self.points[site] for site in reuse.sites], reuse.batches)

    @property
    def description(self) -> str:
        return " and ".join(sorted(self.used))

    @property
    def refusals(self) -> dict[str, str]:
        """The reason why each dropped path was dropped."""
        return self._refusals | ({SharedPrefix.name: self.sharing.refusal} if self.sharing.refusal else {})

    @property
    def history(self) -> tuple[list[str], dict[str, str]]:
        """The used and dropped paths. The card reports them, so they are cached with each result."""
        return sorted(self.used), self.refusals

    def adopt(self, history: tuple[list[str], dict[str, str]]) -> None:
        """Merge the history of a cached result, or of a worker's, into this engine's."""
        used, refusals = history
        self.used.update(used)
        self._refusals |= refusals

    @contextmanager
    def tuned(self, visited: Iterable[Site] | None = None) -> Iterator[None]:
        """Use the faster kernels for standard layers inside this block.

        If `visited` lists the sites that an ordinary pass hooks, also skip the tokens whose results are never used.
        """
        one_token_forwards = {}
        if visited is not None and self._one_token:
            one_token_forwards = self._one_token.forwards([self.points[site] for site in visited])
        with override_forward(self._kernels), override_forward(one_token_forwards):
            yield

    @cached_property
    def _kernels(self) -> Mapping[nn.Module, Callable[..., Any]]:
        if not (self.fast_paths and torch.backends.mkldnn.is_available()):
            return {}
        findings = self.trace.findings
        if "kernels" not in findings:
            forwards = Kernels(self.trace.module, self.trace.float32_overrides).forwards
            findings["kernels"] = forwards if forwards and self._reproduces_the_trace(forwards) else {}
        return findings["kernels"]

    @cached_property
    def _one_token(self) -> OneToken | None:
        findings = self.trace.findings
        if "one token" not in findings and self.fast_paths:
            with override_forward(self._kernels), suppress(Exception):  # The model may have no gradients, or no scores.
                one_token = find_one_token_calls(self.trace)
                if one_token and self._reproduces_the_trace(one_token.forwards([])):
                    findings["one token"] = one_token
        return findings.get("one token")

    def _reproduces_the_trace(self, forwards: Mapping[nn.Module, Callable[..., Any]]) -> bool:
        trace = self.trace
        try:
            with torch.no_grad(), trace.precise(), override_forward(forwards):
                result = trace.comparable(trace.sample, trace.sample.forward(trace.module))
        except Exception:  # The model may rely on the usual memory layout, or this PyTorch may lack a routine.
            return False
        return result is not None and trace.result is not None and self.agreement.is_close(result, trace.result)

    def shares_prefixes(self, runs: Sequence[Run], captured: Iterable[Site] = ()) -> bool:
        """Return whether all of these runs, and captures at these sites, can be computed on a tree of prefixes."""
        if not self.sharing.is_possible:
            return False
        site_lists = {tuple(captured), *(sites_of([run]) for run in runs)}
        is_worthwhile = (any(runs) and len(runs) * len(self.trace.encoded) >= MIN_WORK) or self.sharing.saves_work
        return is_worthwhile and all(self.allows(SharedPrefix, sites) for sites in site_lists)

    def run(
        self, binding: Binding, runs: Sequence[Run], share: slice = slice(None)
    ) -> Iterator[tuple[list[int], Tensor]]:
        """For each group of runs with the same signature, yield their indices and `[runs, rows, outputs]` scores.

        `share` selects some of the groups, which get the same arithmetic as they would among all of them.
        """
        groups = group_by_signature(runs)
        recorded: dict[Path, Sequence[Resume | SharedPrefix]] = {}
        nan_flags: list[tuple[Path, Sequence[Site], Tensor]] = []

        def attempt(path: Path, group: Sequence[Run]) -> Tensor:
            if path not in recorded:
                # One unedited pass is recorded for all the groups that can use this path.
                path_runs = [runs[first] for first, *_ in groups if self.allows(path, sites_of([runs[first]]))]
                recorded[path] = self._record(path, binding, path_runs)
            scores = self._checked_run(recorded[path], binding, group)
            if issubclass(path, SharedPrefix):
                nan_flags.append((path, sites_of(group if path is Packed else group[:1]), scores.isnan().any()))
            return scores

        def is_suitable(path: Path) -> bool:
            if binding.is_for_tree:
                return path is SharedPrefix
            # Filling the model's own cache costs an extra pass, which does not pay off for a few runs. The cache is
            # also updated in place, so gradients cannot flow through it.
            return path is not OwnCache or (len(runs) >= MIN_WORK and not torch.is_grad_enabled())

        is_training = torch.is_grad_enabled() and binding.is_for_tree and any(runs)
        packed = None
        if is_training and Packed.fits(self.trace, len(runs), binding.batch.rows):
            packed = self.attempt(Packed, sites_of(runs), lambda: attempt(Packed, runs))
        if packed is not None:
            yield list(range(len(runs))), packed
        for indices in groups[share] if packed is None else ():
            group = [runs[index] for index in indices]
            yield indices, self._run_group(binding, group, filter(is_suitable, self.fast_paths), attempt)

        # The flags are read last, so that the host does not wait for the device after each group.
        for path, sites, has_nan in nan_flags:
            self.attempt(path, sites, partial(require_numbers, has_nan))
        if not all(self.allows(path, sites) for path, sites, _ in nan_flags):
            raise NeedsOrdinaryBatches

    def _record(self, path: Path, binding: Binding, runs: Sequence[Run]) -> Sequence[Resume | SharedPrefix]:
        """Return the path for each call of the batch."""
        if issubclass(path, SharedPrefix):
            with self.tuned():
                return path.for_batch(self.sharing, self.points, binding, runs)
        sites = set(sites_of(runs))
        rows, kept = binding.batch.rows, self.kept
        if path is Resume and kept.holds(sites, rows).all():
            with self.tuned(kept.sites):
                kept.compute(rows)
            if kept.holds(sites, rows).all():
                (call,) = binding.batch.calls
                return [Resume(self.trace, self.points, binding, call, runs, partial(kept.recording, rows))]
        if path is Resume and self._can_resume_from_states(binding, sites):
            path = FromStates
        with self.tuned(sites):
            return [path(self.trace, self.points, binding, call, runs) for call in binding.batch.calls]

    def _can_resume_from_states(self, binding: Binding, sites: set[Site]) -> bool:
        site, *others = sites
        is_stored = not others and site in binding.donors and binding.donors[site].holds(binding.batch.rows)
        return is_stored and self._one_token is not None and self._one_token.determines_output(self.points[site])

    def _run_group(
        self, binding: Binding, group: Sequence[Run], paths: Iterable[Path], attempt: Callable[..., Tensor]
    ) -> Tensor:
        # For very little work, recording and checking would cost more than they save.
        is_worthwhile = bool(group[0]) and max(len(group) * len(binding.items), len(self.trace.encoded)) >= MIN_WORK
        for path in paths if is_worthwhile or binding.is_for_tree else ():
            if (scores := self.attempt(path, sites_of(group[:1]), partial(attempt, path, group))) is not None:
                return scores
        if binding.is_for_tree:
            raise NeedsOrdinaryBatches
        if not group[0]:  # All runs without edits have the same result.
            with self.tuned(()):
                return run_plain(binding, (), self.points).expand(len(group), -1, -1)
        self.used.add(PLAIN)
        return torch.stack([run_plain(binding, run, self.points) for run in group])

    def allows(self, path: Path, sites: Sequence[Site]) -> bool:
        """Return whether a path applies to passes that hook these sites, and has not been dropped for them."""
        key = path.__name__, *sites
        if key not in self._is_usable:
            points = [self.points[site] for site in sites]
            if issubclass(path, Resume):
                self._is_usable[key] = bool(points) and path.applies(self.trace, points)
            else:
                with self.tuned():
                    is_possible = self.sharing.is_possible and are_per_token(self.trace, points)
                    self._is_usable[key] = is_possible and self.sharing.suits(points) and self.sharing.is_exact()
        return self._is_usable[key]

    def attempt(self, path: Path, sites: Sequence[Site], compute: Callable[[], Result]) -> Result | None:
        """Compute a result on a path, if it is allowed. Drop the path for these sites if it fails twice.

        An error that does not recur on the second attempt came from the model, and is raised.
        """
        if not self.allows(path, sites):
            return None
        failures: list[Exception] = []
        for _ in range(2):
            try:
                result = compute()
            except Exception as error:
                if isinstance(error, InputError) and not isinstance(error, ModelError):
                    return None  # If the input is invalid, plain hooks will raise the error.
                if out_of_memory(error):
                    raise
                failures.append(error)
                if isinstance(error, Mismatch):  # One wrong result is enough to drop the path.
                    break
            else:
                if failures:
                    raise failures[0]
                self.used.add(path.name)
                return result
        self._is_usable[path.__name__, *sites] = False
        self._refusals[path.name] = reason_for(failures[0])
        return None

    @contextmanager
    def first_of(self, key: Hashable, size: int = 1) -> Iterator[bool]:
        """Yield whether this kind of pass needs verifying at this size. It has been verified if the block ends."""
        yield size > self._largest_checked[key]
        self._largest_checked[key] = max(size, self._largest_checked[key])

    def _checked_run(self, calls: Sequence[Resume | SharedPrefix], binding: Binding, group: Sequence[Run]) -> Tensor:
        """Run a group. If a pass has a larger layout than any verified so far, verify its last run."""
        visited = sites_of(group[:1]) if calls[0].keeps_token_order else None

        def run_single(run: Run) -> Tensor:
            with self.tuned(visited):
                return torch.cat([scores[0] for call in calls for scores, _ in call.run([run])], 1)

        with self.tuned(visited):
            passes_by_call = [list(call.run(group)) for call in calls]
        # The runs are split over passes, and the answers over calls.
        scores_by_call = []
        for passes in passes_by_call:
            scores_by_call.append(torch.cat([pass_scores for pass_scores, _ in passes]))
        scores = torch.cat(scores_by_call, 2)  # [runs, rows, outputs]

        lengths = binding.encoded.lengths[binding.batch.rows]
        is_padded = isinstance(calls[0], Resume) and bool(np.ptp(lengths))
        checked = [np.arange(len(lengths))[:CHECKED_ROWS]]
        if isinstance(calls[0], SharedPrefix):  # A tree has no padding, and `Sharing` has verified a short text.
            checked = [lengths.argmax(0, keepdims=True)]
        elif is_padded:
            # The shortest row has the most padding, and the longest has the longest prefix. Each is run alone.
            checked = [lengths.argmin(0, keepdims=True), lengths.argmax(0, keepdims=True)]
        stop = 0
        for pass_scores, size in passes_by_call[0]:
            start, stop = stop, stop + len(pass_scores)
            for sites, index in {sites_of([group[index]]): index for index in range(start, stop)}.items():
                # Passes with and without a prefix are verified separately.
                kind = type(calls[0]).__name__, sites, size >= WITH_PREFIX
                # A padded batch is the harder case, so it also counts as an unpadded one.
                with self.first_of((kind, is_padded), size) as is_new, self.first_of((kind, False), size):
                    for items in checked if is_new else ():
                        self._check(scores[index], binding, items, group[index], run_single)
        return scores

    def _check(
        self, actual: Tensor, binding: Binding, items: Indices, run: Run, run_on_path: Callable[[Run], Tensor]
    ) -> None:
        subset = binding.part(items)

        def plain(run: Run) -> Tensor:
            if run:
                return run_plain(subset, run, self.points)
            if (key := subset.batch.rows.tobytes()) not in self._unedited:
                self._unedited[key] = run_plain(subset, (), self.points)
            return self._unedited[key]

        self.agreement.check(actual[items], run, self.points, plain, lambda run: run_on_path(run)[items])
