"""Whether a model takes whole numbers as measurements, in floats, or as ids, in integers.

The numbers cannot tell: ages and token ids look alike. So the model is tried on them.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations, islice
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from claimcard.core.blame import out_of_memory
from claimcard.core.layout import first_tensor

# The type that each tensor of a dict is cast to. A lone tensor has the key None.
Casts: TypeAlias = dict[str | None, torch.dtype]

# What a model does with ids, and never with measurements.
LOOKUPS = ("embedding", "embedding_bag", "one_hot", "index_select", "gather", "take", "__getitem__", "eq", "__eq__")
MOST_TRIALS = 256


class Trial(NamedTuple):
    """One pass. `looks_up` says whether the model used any integers as ids."""

    ran: bool
    looks_up: bool
    output: Tensor | None


def cast(batch: Any, casts: Casts) -> Any:
    """A tensor or a dict of tensors, in the types that `choose_casts` chose."""
    if not casts:
        return batch
    if isinstance(batch, Mapping):
        return {key: torch.as_tensor(value).to(casts[key]) if key in casts else value for key, value in batch.items()}
    return torch.as_tensor(batch).to(casts[None])


def choose_casts(batch: Any, run: Callable[[Any], Any], floating: torch.dtype) -> Casts:
    """The casts under which `run`, a pass of the model, takes this batch. Empty if it is right as it is."""
    tensors: Mapping[str | None, Any] = batch if isinstance(batch, Mapping) else {None: batch}
    whole = [key for key, value in tensors.items() if isinstance(value, Tensor) and _is_whole(value)]
    if not whole:
        return {}
    all_floats: Casts = dict.fromkeys(whole, floating)

    as_given = _try(run, batch)
    if as_given.ran:
        if as_given.looks_up:
            return {}
        # The model may treat integers in a way of its own, as by scaling 8-bit pixels. Then they stay.
        as_floats = _try(run, cast(batch, all_floats))
        return all_floats if as_floats.ran and _same(as_given.output, as_floats.output) else {}

    # An embedding takes no narrow integers, such as the codes of a pandas category. A boolean may be a mask.
    narrow = (torch.uint8, torch.int8, torch.int16)
    widened: Casts = {key: torch.int64 for key in whole if tensors[key].dtype in narrow}
    for floats in islice(_subsets(whole), MOST_TRIALS):
        casts = widened | dict.fromkeys(floats, floating)
        if not casts:  # That is the batch as it was given.
            continue
        trial = _try(run, cast(batch, casts))
        if not (trial.ran and (floats or trial.looks_up)):
            continue
        # Only what must be a float becomes one: a mask of floats, for one, would mean something else.
        if len(floats) > 1:
            for key in floats:
                fewer = widened | {other: dtype for other, dtype in casts.items() if other != key}
                if _try(run, cast(batch, fewer)).ran:
                    casts = fewer
        return casts
    # The model fails for another reason, which the next pass reports. It should not be hidden by one of type.
    return widened if as_given.looks_up else all_floats


def _subsets(keys: list[str | None]) -> Iterator[tuple[str | None, ...]]:
    """Which tensors to try as floats: none, all but a few that may be ids, or only a few."""
    for count in range(len(keys) // 2 + 1):
        for few in combinations(keys, count):
            yield few
            yield tuple(key for key in keys if key not in few)


def _is_whole(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized)


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return torch.allclose(first.double(), second.double(), equal_nan=True)


def _try(run: Callable[[Any], Any], batch: Any) -> Trial:
    watcher = _LookupWatcher()
    try:
        with torch.no_grad(), watcher:
            result = run(batch)
    except Exception as error:  # A wrong type raises whatever the model's own code makes of it.
        if out_of_memory(error):
            raise
        return Trial(False, watcher.looks_up, None)
    return Trial(True, watcher.looks_up, first_tensor(result))


class _LookupWatcher(TorchFunctionMode):
    looks_up = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in LOOKUPS:
            # In `table[index]` it is the index that counts. The table may be the input, with columns taken from it.
            operands = tree_leaves(args[1:] if name == "__getitem__" else (args, kwargs))
            self.looks_up |= any(isinstance(operand, Tensor) and _is_whole(operand) for operand in operands)
        return func(*args, **(kwargs or {}))
