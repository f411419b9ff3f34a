"""The sublayers that write to a transformer's residual stream, found by experiment and not by name.

Each experiment feeds random activations to every block, bypasses the normalisation layers, and sets some outputs to a
constant. Once every writer is constant, a block only passes its input through, up to a scale. That is the check on
which path patching relies.
"""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.network.forward import map_tensors
from claimcard.network.tensors import first_tensor
from claimcard.network.tracing.attention import attentions_of, bypass_norm, contains_call, is_norm, mixes_features
from claimcard.network.tracing.blocks import blocks_of
from claimcard.network.tracing.heads import attention_sites, hook_call
from claimcard.network.tracing.hook_points import HookPoint, concatenated_heads, find_hook_point
from claimcard.network.tracing.hooks import edit_activation
from claimcard.network.tracing.trace import ModuleCall, Trace

MIN_TOLERANCE = 1e-4
MAX_LEAK = 1e-3  # The largest change at other tokens, relative to the changed token's, that counts as rounding.


@dataclass(frozen=True, eq=False)
class Sublayer:
    """A writer to the residual stream. `site` determines its whole contribution, and does not include the stream.

    `is_mlp` is true if it acts on each token separately, unlike attention or a state-space layer.
    """

    site: Site
    module_call: ModuleCall
    is_mlp: bool


def mlp_sites(trace: Trace) -> list[Site]:
    """Return the site of each writer that acts on each token separately, in execution order."""
    return [sublayer.site for sublayer in _Experiments(trace).other_writers() if sublayer.is_mlp]


def sublayers(trace: Trace) -> list[Sublayer]:
    """Return every writer in execution order, or raise an error if they do not add up to the residual stream."""
    experiments = _Experiments(trace)
    others = experiments.other_writers()
    if cause := experiments.unexplained([find_hook_point(trace, writer.site) for writer in others]):
        raise InputError(
            f"This model's direct paths cannot be isolated: {cause}. Scan without to= (--to), which measures each "
            "part's total effect."
        )
    return sorted([*experiments.heads, *others], key=lambda sublayer: sublayer.module_call.end)


class _Experiments:
    """Passes over the traced rows, in which each block gets its own random input."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._all_blocks = blocks_of(trace)
        self._blocks = [
            block
            for block in self._all_blocks
            if block.input and block.output and block.input.shape == block.output.shape and len(block.input.shape) == 3
        ]
        self.heads = [
            Sublayer(concatenated_heads(trace, site)[0], attention.module_call, is_mlp=False)
            for attention, site in zip(attentions_of(trace), _attention_sites(trace), strict=True)
        ]
        self._held_heads = [(find_hook_point(trace, each.site), 1.0) for each in self.heads]
        self._layers = {part for block in self._blocks for part in block.module.modules() if _has_weights(part)}

    def other_writers(self) -> list[Sublayer]:
        """Return the writers other than attention."""
        branches = self._branches()
        constant = {id(point.module_call): (point, 1.0) for points in branches for point in points}
        baseline = self._run(constant.values())

        # A branch may only feed another, as an MLP's first layer does. One branch of each block is tried per pass.
        writers: list[tuple[ModuleCall, HookPoint]] = []
        for index in range(max(map(len, branches), default=0)):
            tried = [(block, own[index]) for block, own in zip(self._blocks, branches, strict=True) if index < len(own)]
            doubled = self._run((constant | {id(point.module_call): (point, 2.0) for _, point in tried}).values())
            writers += [(block, point) for block, point in tried if _differ(doubled[id(block)], baseline[id(block)])]

        points = [point for _, point in sorted(writers, key=lambda writer: writer[1].time)]
        before, after = (self._run([(point, 1.0) for point in points], nudges=nudges) for nudges in (False, True))
        found = []
        for point in points:
            change = point.layout.read(after[id(point)] - before[id(point)], self._trace.sample.size).abs()
            is_local = not (change[:, 1:] > MAX_LEAK * change[:, 0].max()).any()
            found.append(Sublayer(point.site, point.module_call, is_local))
        return found

    def unexplained(self, writers: list[HookPoint]) -> str | None:
        """Return why the heads and these writers do not account for every change to the stream, or None if they do."""
        if not self._all_blocks:
            return "it has no repeated blocks that share a residual stream"
        first, second = (self._run([(point, 1.0) for point in writers], seed) for seed in (0, 1))
        tolerance = max(MIN_TOLERANCE, 8 * torch.finfo(self._trace.encoded.dtype or torch.float32).eps)
        for block in self._all_blocks:
            if id(block) not in first:
                return f"{block.path!r} does not return one activation for each of its input's"
            given = (second[id(block.input)] - first[id(block.input)]).flatten()
            returned = (second[id(block)] - first[id(block)]).flatten()
            passed_through = given * (given @ returned) / (given @ given)
            if not (returned - passed_through).norm() < tolerance * passed_through.norm():
                return f"in {block.path!r}, the parts that can be held fixed do not add up to the residual stream"
        return None

    def _branches(self) -> list[list[HookPoint]]:
        """For each block, return the outermost calls with weights whose outputs do not include the stream."""
        trace = self._trace
        attentions = attentions_of(trace)
        eligible = []
        for block in self._blocks:
            assert block.output is not None
            calls = []
            for call in trace.module_calls:
                is_inside = call is not block and contains_call(block, call)
                if not (is_inside and call.output and call.output.shape[-1:] == block.output.shape[-1:]):
                    continue
                is_attention = any(
                    contains_call(call, each.module_call)
                    or (contains_call(each.module_call, call) and call.start <= (each.projection or call).end)
                    for each in attentions
                )
                if not is_attention and not self._layers.isdisjoint(call.module.modules()):
                    calls.append(call)
            eligible.append(calls)

        watched = [call for calls in eligible for call in calls]
        first, second = (self._run((), seed, watched=watched) for seed in (0, 1))
        branches = []
        for calls in eligible:
            points: list[HookPoint] = []
            end = 0
            for call in calls:
                is_constant = id(call) in first.keys() & second.keys() and not _differ(
                    first[id(call)], second[id(call)]
                )
                if call.start > end and is_constant:
                    end = call.end
                    try:
                        points.append(find_hook_point(trace, trace.site_at(call)))
                    except InputError:  # It cannot be held. If it is a writer, the check of the stream fails.
                        continue
            branches.append(points)
        return branches

    def _run(
        self,
        constants: Iterable[tuple[HookPoint, float]],
        seed: int = 0,
        nudges: bool = False,
        watched: list[ModuleCall] | None = None,
    ) -> Mapping[int, Tensor]:
        """Run one pass. Return tensors by the `id` of each block, block input, held point and watched call.

        A held point's tensor is the one that it replaced. With `nudges`, only each row's first token gets a different
        input. With `watched`, every layer with weights returns a constant.
        """
        seen: dict[int, Tensor] = {}

        def feed(block: ModuleCall, activation: Tensor) -> Tensor:
            generator = torch.Generator().manual_seed(seed)
            states = torch.randn(activation.shape, generator=generator)
            if nudges:
                first_tokens = states.select(int(block.input is not None and block.input.batch_axis == 0), 0)
                first_tokens += torch.randn(first_tokens.shape, generator=generator)
            states = states.to(activation)
            seen[id(block.input)] = states.float().clone()
            return states

        def record(key: object, value: float | None, activation: Tensor) -> Tensor | None:
            seen[id(key)] = activation.float().clone()
            return None if value is None else torch.full_like(activation, value)

        with ExitStack() as hooks, torch.no_grad():

            def visit(call: ModuleCall, io: str, function: Any) -> None:
                hooks.enter_context(hook_call(call.module, io, call.call, partial(edit_activation, function=function)))

            for part in {part for block in self._blocks for part in block.module.modules()}:
                if is_norm(part):
                    hooks.enter_context(part.register_forward_hook(bypass_norm))
                elif watched is not None and part in self._layers:
                    hooks.enter_context(part.register_forward_hook(_return_ones))
            for point, value in (*self._held_heads, *constants):
                visit(point.module_call, point.io, partial(record, point, value))
            for call in (*self._blocks, *(watched or ())):
                visit(call, "output", partial(record, call, None))
            for block in self._blocks:
                visit(block, "input", partial(feed, block))
            self._trace.sample.forward(self._trace.module)
        return seen


def _attention_sites(trace: Trace) -> list[Site]:
    return attention_sites(trace) if attentions_of(trace) else []


def _has_weights(module: nn.Module) -> bool:
    """Whether the module itself mixes features. Fused experts keep their weights in tensors of other names."""
    own = module.parameters(recurse=False)
    return mixes_features(module) or (not is_norm(module) and any(weight.squeeze().ndim >= 2 for weight in own))


def _return_ones(module: nn.Module, args: Any, result: Any) -> Any:
    if first_tensor(result) is None:
        return None
    return map_tensors(lambda tensor: torch.ones_like(tensor) if tensor.is_floating_point() else tensor, result)


def _differ(first: Tensor, second: Tensor) -> bool:
    return not torch.equal(first.nan_to_num(), second.nan_to_num())
