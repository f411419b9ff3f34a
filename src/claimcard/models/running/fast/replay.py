"""Computing everything before a site once, and answering from that record afterwards."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.models.calling import Call, map_tensors
from claimcard.models.overrides import overriding
from claimcard.models.tracing.trace import Trace
from claimcard.models.tracing.watching import ModuleCall


class _Recorded(BaseException):
    """Ends a pass whose remainder nobody needs. A model's own `except Exception` lets it through."""


def finished_by(trace: Trace, time: int, replayable: Callable[[ModuleCall], bool]) -> list[ModuleCall]:
    """The outermost calls that are over by this time, and whose results can be replayed.

    Calls are told apart by counting. So a call is not skipped if it holds a module that runs again after it, whose
    later calls would be miscounted, or if it leaves something for later layers. Its parts are skipped in its place.
    """
    found: list[ModuleCall] = []
    for module_call in trace.module_calls[1:]:
        outermost = not found or module_call.start > found[-1].end
        must_run = module_call.holds_shared or module_call.has_side_effects
        if module_call.end <= time and outermost and not must_run and replayable(module_call):
            found.append(module_call)
    return found


class Recording:
    """The results of some calls in one unedited pass, which stops after the last of them."""

    def __init__(self, root: nn.Module, call: Call, module_calls: Iterable[ModuleCall]) -> None:
        wanted = {(module_call.module, module_call.call) for module_call in module_calls}
        self._results: dict[tuple[nn.Module, int], Any] = {}

        def record(key: tuple[nn.Module, int], compute: Callable[[], Any]) -> Any:
            result = compute()
            if key in wanted:
                self._results[key] = map_tensors(torch.clone, result)
                if len(self._results) == len(wanted):
                    raise _Recorded
            return result

        if wanted:
            with torch.no_grad(), _by_call({module for module, _ in wanted}, record), suppress(_Recorded):
                call.forward(root)

    def rewrite(self, change: Callable[[tuple[nn.Module, int], Any], Any]) -> None:
        self._results = {key: change(key, result) for key, result in self._results.items()}

    def result_of(self, module_call: ModuleCall) -> Any:
        return self._results[module_call.module, module_call.call]

    @contextmanager
    def replaying(self, module_calls: Sequence[ModuleCall], spread: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """For one pass, these calls return their recorded results, which `spread` copies for each edit."""
        skipped = {(module_call.module, module_call.call) for module_call in module_calls} & self._results.keys()

        def replay(key: tuple[nn.Module, int], compute: Callable[[], Any]) -> Any:
            return map_tensors(spread, self._results[key]) if key in skipped else compute()

        with _by_call({module for module, _ in skipped}, replay):
            yield


@contextmanager
def _by_call(
    modules: set[nn.Module], handle: Callable[[tuple[nn.Module, int], Callable[[], Any]], Any]
) -> Iterator[None]:
    counts: Counter[nn.Module] = Counter()

    def counted(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        counts[module] += 1
        return handle((module, counts[module] - 1), partial(forward, *args, **kwargs))

    with overriding({module: partial(counted, module) for module in modules}):
        yield
