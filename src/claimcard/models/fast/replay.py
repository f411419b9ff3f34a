"""Computing everything before a site once, and answering from that record afterwards."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.models.calling import Call, map_tensors
from claimcard.models.fast.overrides import overriding
from claimcard.models.survey import Firing, Survey


class _Recorded(BaseException):
    """Ends a pass whose remainder nobody needs. A model's own `except Exception` lets it through."""


def finished_by(survey: Survey, time: int, replayable: Callable[[Firing], bool]) -> list[Firing]:
    """The outermost calls that are over by this time, and whose results can be replayed.

    Calls are told apart by counting. So a call is not skipped if it holds a module that runs again after it, whose
    later calls would be miscounted. Its parts are skipped in its place.
    """
    found: list[Firing] = []
    for firing in survey.firings[1:]:
        outermost = not found or firing.start > found[-1].end
        if firing.end <= time and outermost and not firing.holds_shared and replayable(firing):
            found.append(firing)
    return found


class Recording:
    """The results of some calls in one unedited pass, which stops after the last of them."""

    def __init__(self, root: nn.Module, call: Call, firings: Iterable[Firing]) -> None:
        wanted = {(firing.module, firing.call) for firing in firings}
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

    @contextmanager
    def replaying(self, firings: Sequence[Firing], spread: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """For one pass, these calls return their recorded results, which `spread` copies for each edit."""
        skipped = {(firing.module, firing.call) for firing in firings} & self._results.keys()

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
