"""Exact edge patching and edge attribution (EAP-IG), within the model's own forward pass.

In a circuit's run, each target reads the corrupted run's residual stream, plus the change in every source that has an
edge to it. The model still computes its attention, positions and logits. Only the projections and MLPs are given other
inputs. A pair's tokens before its first difference cannot change, and neither can a target without edges, so neither
is computed. The faster CPU kernels are not used, because with gradients they keep two more copies of the weights.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices, to_floats
from claimcard.core.errors import InputError, ModelError
from claimcard.network.engine.fast.tree_passes import scores_at
from claimcard.network.engine.session import Session
from claimcard.network.forward import Call, wrap_backward_errors
from claimcard.network.inputs.encoding import split_into_batches
from claimcard.network.state_guard import evaluation_mode, override_forward
from claimcard.network.tracing.trace import FLOAT_BYTES
from claimcard.research.circuits.graph import PARTS
from claimcard.research.circuits.layers import Layer, find_layers, matrix_of, unsupported

# The share of the memory budget for one batch's outputs of every source. Its gradients take several times as much.
SOURCES_SHARE = 1 / 48
ACCELERATOR_FACTOR = 16  # Small batches would leave an accelerator idle.

# Maps scores, [runs, pairs, outputs], and the pairs' indices to a metric, [runs, pairs].
Metric = Callable[[Tensor, Indices], Tensor]


@dataclass(frozen=True, eq=False)
class _Recording:
    """One plain pass. `inputs` and `outputs` hold the tokens from the batch's first difference on, by module.

    `projected` holds the queries, keys and values of all the tokens.
    """

    inputs: dict[nn.Module, Tensor]
    outputs: dict[nn.Module, Tensor]
    projected: dict[nn.Module, Tensor]
    scores: Tensor


class EdgePatcher:
    """Runs pairs of texts of equal length under sets of edges.

    Args:
        clean, corrupted: Each pair's two rows in the session.
    """

    def __init__(self, session: Session, clean: Indices, corrupted: Indices, metric: Metric) -> None:
        self.graph, self.layers, self.final_norm = find_layers(session.trace)
        self.session = session
        self._rows = clean, corrupted
        self._metric = metric
        encoded = session.encoded
        assert encoded.tokens is not None
        pairs = [(encoded.tokens[row].ids, encoded.tokens[other].ids) for row, other in zip(*self._rows, strict=True)]
        self._first_difference = np.array([np.not_equal(*pair).argmax() for pair in pairs])
        self._check_additivity()

    def _check_additivity(self) -> None:
        """With every edge, each target reads the sum of all its sources, so the result must be the clean one."""
        items = np.arange(len(self._first_difference))
        items = next(self._batches(items))[:2]
        with self.session.trace.precise():
            clean, corrupted = self._record(items, 0), self._record(items, 1)
            try:
                scores = _Patched(self, items, clean, corrupted).run(self.graph.full)
            except ModelError as error:
                raise unsupported("its heads cannot be given separate inputs") from error
        if not self.session.engine.agreement.is_close(scores, clean.scores, corrupted.scores):
            raise unsupported("its embedding, heads and MLPs do not add up to its residual stream")

    def start_of(self, items: Indices) -> int:
        return int(self._first_difference[items].min())

    def call_for(self, items: Indices, side: int = 0) -> Call:
        """Return the call on the clean (0) or corrupted (1) texts. Both are scored on the clean texts' answers."""
        clean = self.session.encoded.calls(self._rows[0][items])[0]
        return replace(self.session.encoded.calls(self._rows[1][items])[0], answers=clean.answers) if side else clean

    def scores_of(self, call: Call) -> Tensor:
        """Run the model, with the unembedding limited to the last token and to any answers."""
        return scores_at(self.session.trace, call, lambda states: states[:, -1:], call.kwargs)

    def _batches(self, items: Indices) -> Iterator[Indices]:
        """Yield batches of one length, in order of their first difference."""
        encoded = self.session.encoded
        lengths = encoded.lengths[self._rows[0]]
        token_bytes = FLOAT_BYTES * len(self.graph.sources) * matrix_of(self.layers[0].output).shape[0]
        tokens = SOURCES_SHARE * self.session.memory / token_bytes
        tokens *= 1 if encoded.device.type == "cpu" else ACCELERATOR_FACTOR
        for length in np.unique(lengths[items]):
            group = items[lengths[items] == length]
            group = group[np.argsort(self._first_difference[group], kind="stable")]
            size = encoded.max_rows or max(int(tokens / (length - self.start_of(group))), 1)
            yield from split_into_batches(group, 1 if encoded.one_at_a_time else size)

    def _passes(self, items: Indices) -> Iterator[tuple[Indices, _Recording, _Recording]]:
        done = 0
        with self.session.trace.precise():
            for batch in self._batches(items):
                corrupted = self._record(batch, 1)
                yield batch, self._record(batch, 0), corrupted
                done += len(batch)
                progress.advance(done / len(items))

    def _record(self, items: Indices, side: int) -> _Recording:
        start = self.start_of(items)
        inputs: dict[nn.Module, Tensor] = {}
        outputs: dict[nn.Module, Tensor] = {}
        projected: dict[nn.Module, Tensor] = {}

        def keep_input(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            inputs[module] = args[0][:, start:].clone()

        def keep_output(module: nn.Module, args: Any, result: Any) -> None:
            if not isinstance(result, Tensor):
                raise unsupported("its MLP returns several tensors")
            outputs[module] = result[:, start:].clone()

        def keep_projected(module: nn.Module, args: Any, result: Tensor) -> None:
            projected[module] = result.clone()

        call = self.call_for(items, side)
        with ExitStack() as hooks, torch.no_grad():
            hooks.enter_context(self.final_norm.register_forward_pre_hook(keep_input))
            for layer in self.layers:
                for module in {layer.attention_norm, layer.output, layer.mlp_norm}:
                    hooks.enter_context(module.register_forward_pre_hook(keep_input))
                hooks.enter_context(layer.mlp.register_forward_hook(keep_output))
                for module in {part.module for part in layer.parts} if side else ():
                    hooks.enter_context(module.register_forward_hook(keep_projected))
            return _Recording(inputs, outputs, projected, self.scores_of(call))

    def _measured(self, scores: Tensor, items: Indices) -> Tensor:
        values = self._metric(self.session.encoded.by_answer(scores, self._rows[0][items])[None], items)[0]
        if not values.isfinite().all():
            raise InputError("The metric is NaN or infinite. Check the metric, and use fp32 if the model runs in fp16.")
        return values

    def evaluate(self, circuits: Sequence[Flags], items: Indices) -> Floats:
        """Return the metric of the clean run, the corrupted run and each circuit: `[2 + circuits, items]`."""
        circuits = [self.graph.pruned(mask) for mask in circuits]
        values = np.zeros((2 + len(circuits), len(self._first_difference)))
        for batch, clean, corrupted in self._passes(items):
            patched = _Patched(self, batch, clean, corrupted)
            values[:2, batch] = [to_floats(self._measured(each.scores, batch)) for each in (clean, corrupted)]
            for index, mask in enumerate(circuits, start=2):
                values[index, batch] = to_floats(self._measured(patched.run(mask), batch))
        return values[:, items]

    def attribute(self, items: Indices, fold: Indices, steps: int) -> Floats:
        """Return each edge's score, summed over the pairs of each fold: `[folds, sources, targets]`.

        A score is the source's clean output minus its corrupted one, times the metric's gradient at the target,
        averaged over inputs between the corrupted and the clean embeddings. `fold` has an entry for every pair.
        """
        totals = torch.zeros(fold.max() + 1, *self.graph.full.shape)
        for batch, clean, corrupted in self._passes(items):
            interpolated = _Interpolated(self, batch, clean, corrupted)
            for step in range(steps):
                with evaluation_mode(self.session.trace.module, grad=True), wrap_backward_errors("Use scan instead."):
                    # The midpoint rule, which is more accurate than either end for the same number of steps.
                    objective = self._measured(interpolated.run((step + 0.5) / steps), batch).sum()
                    for targets, scores in interpolated.edge_scores(objective):
                        totals[:, : scores.shape[1], targets].index_add_(0, torch.from_numpy(fold[batch]), scores.cpu())
            del interpolated  # Before the next batch's is allocated.
        return to_floats(totals) / steps


class _Pass:
    """Runs the model on a batch, with the inputs that a subclass gives to each target.

    Attributes:
        changes: `[sources, rows, tokens, d]`: each source's output minus its corrupted output.
    """

    def __init__(self, patcher: EdgePatcher, items: Indices, clean: _Recording, corrupted: _Recording) -> None:
        self.patcher = patcher
        self.graph = patcher.graph
        self.corrupted = corrupted
        self._call = patcher.call_for(items)
        self._start = patcher.start_of(items)
        first = patcher.layers[0].attention_norm
        self.dtype = corrupted.inputs[first].dtype
        embedding = clean.inputs[first].to(torch.promote_types(self.dtype, torch.float32)) - corrupted.inputs[first]
        self.changes = embedding.new_zeros(len(self.graph.sources), *embedding.shape)
        self.changes[0] = embedding

    def projections(self, index: int, part: int, project: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor] | None:
        """Return the heads whose query, key or value differs from the corrupted one, and `[heads, tokens, size]`."""
        raise NotImplementedError

    def write_heads(self, index: int, project: Callable[[Tensor], Tensor], heads: Tensor) -> None:
        raise NotImplementedError

    def run_mlp(self, index: int, mlp: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def final_input(self) -> Tensor:
        raise NotImplementedError

    def store_heads(self, index: int, outputs: Tensor, heads: Tensor) -> None:
        """Store the changes in some heads, from the layer's concatenated outputs, `[rows, tokens, heads × size]`."""
        module = self.patcher.layers[index].output
        change = (outputs - self.corrupted.inputs[module]).flatten(0, 1).unflatten(1, (self.graph.heads, -1))
        weights = matrix_of(module).T.unflatten(0, (self.graph.heads, -1))  # [heads, size, d]
        written = change.transpose(0, 1)[heads] @ weights[heads]
        self.changes[self.graph.first_source(index) + heads] = written.view(-1, *self.changes.shape[1:]).to(
            self.changes
        )

    def forward(self) -> Tensor:
        """Return the scores. The model's own residual stream is never read, so its writers return zeros."""
        overrides: dict[nn.Module, Callable[..., Any]] = {self.patcher.final_norm: self._final_norm}
        with ExitStack() as undo:
            for index, layer in enumerate(self.patcher.layers):
                overrides |= {part.module: partial(self._projection, index, part.module) for part in layer.parts}
                overrides |= {layer.output: partial(self._output, index), layer.mlp: partial(self._mlp, index)}
                if any(part.is_grouped for part in layer.parts) and hasattr(layer.attention, "num_key_value_groups"):
                    undo.callback(
                        setattr, layer.attention, "num_key_value_groups", layer.attention.num_key_value_groups
                    )
                    layer.attention.num_key_value_groups = 1  # type: ignore[assignment]
            undo.enter_context(override_forward(overrides))
            return self.patcher.scores_of(self._call)

    def _projection(self, index: int, module: nn.Module, forward: Any, states: Tensor) -> Tensor:
        result = None
        for number, part in enumerate(self.patcher.layers[index].parts):
            if part.module is module:
                if result is None:
                    result = self.corrupted.projected[module]
                    result = result[..., part.features.flatten()] if part.is_grouped else result.clone()
                if changed := self.projections(index, number, forward):
                    heads, values = changed
                    by_token = values.transpose(0, 1).reshape(len(result), -1, values.shape[0] * values.shape[2])
                    result[:, self._start :, part.columns[heads].flatten()] = by_token
        assert result is not None
        return result

    def _output(self, index: int, forward: Any, heads: Tensor) -> Tensor:
        self.write_heads(index, forward, heads[:, self._start :])
        return heads.new_zeros(*heads.shape[:2], self.changes.shape[-1])

    def _mlp(self, index: int, forward: Any, states: Tensor) -> Tensor:
        self.run_mlp(index, lambda stream: forward(self.patcher.layers[index].mlp_norm(stream.to(self.dtype))))
        return torch.zeros_like(states)

    def _final_norm(self, forward: Any, states: Tensor) -> Tensor:
        return forward(self.final_input()[:, -1:].to(self.dtype)).expand_as(states)


class _Patched(_Pass):
    """The run of a circuit."""

    def run(self, mask: Flags) -> Tensor:
        """`mask` must be pruned, so that every source in it is computed before it is read."""
        self._mask = torch.from_numpy(mask)
        with torch.no_grad():
            return self.forward()

    def _inputs(self, norm: nn.Module, targets: Tensor) -> Tensor:
        """`[targets, rows, tokens, d]`."""
        sources = self._mask[:, targets].any(1).nonzero()[:, 0]
        # A slice avoids copying most of the sources. The others in it may be stale, but have a weight of 0.
        chosen: Any = slice(int(sources[-1]) + 1) if len(sources) and 3 * len(sources) > sources[-1] else sources
        weights = self._mask[chosen][:, targets].T.to(self.changes)
        corrupted = self.corrupted.inputs[norm].to(self.changes)
        return torch.addmm(corrupted.flatten(), weights, self.changes[chosen].flatten(1)).view(-1, *corrupted.shape)

    def projections(self, index: int, part: int, project: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor] | None:
        layer = self.patcher.layers[index]
        first = self.graph.first_target(index) + part * self.graph.heads
        heads = self._mask[:, first : first + self.graph.heads].any(0).nonzero()[:, 0]
        if not len(heads):
            return None
        states = layer.attention_norm(self._inputs(layer.attention_norm, first + heads).flatten(1, 2).to(self.dtype))
        return heads, layer.parts[part].project(states, heads)

    def write_heads(self, index: int, project: Callable[[Tensor], Tensor], heads: Tensor) -> None:
        first = self.graph.first_source(index)
        if len(read := self._mask[first : first + self.graph.heads].any(1).nonzero()[:, 0]):
            self.store_heads(index, heads, read)

    def run_mlp(self, index: int, mlp: Callable[[Tensor], Tensor]) -> None:
        layer, source = self.patcher.layers[index], self.graph.first_source(index + 1) - 1
        if self._mask[source].any():
            (stream,) = self._inputs(layer.mlp_norm, torch.tensor([self.graph.first_target(index + 1) - 1]))
            self.changes[source] = mlp(stream).to(self.changes) - self.corrupted.outputs[layer.mlp]

    def final_input(self) -> Tensor:
        return self._inputs(self.patcher.final_norm, torch.tensor([len(self.graph.targets) - 1]))[0]


class _Interpolated(_Pass):
    """The whole model's run on a mixture of the two embeddings, with a separate gradient for each target."""

    def __init__(self, patcher: EdgePatcher, items: Indices, clean: _Recording, corrupted: _Recording) -> None:
        super().__init__(patcher, items, clean, corrupted)
        self._all_heads = torch.arange(self.graph.heads)
        for index, layer in enumerate(patcher.layers):
            self.store_heads(index, clean.inputs[layer.output], self._all_heads)
            change = clean.outputs[layer.mlp].to(self.changes) - corrupted.outputs[layer.mlp]
            self.changes[self.graph.first_source(index + 1) - 1] = change

    def run(self, share_clean: float) -> Tensor:
        embedding = self.corrupted.inputs[self.patcher.layers[0].attention_norm]
        self._stream = (embedding + share_clean * self.changes[0]).requires_grad_()
        self._block_inputs: list[Tensor] = []
        self._projected: dict[nn.Module, Tensor] = {}
        # By its first target: a layer's queries, keys or values, or the stream as one MLP or the logits read it.
        self._reads: dict[int, Tensor] = {}
        return self.forward()

    def projections(self, index: int, part: int, project: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        layer = self.patcher.layers[index]
        if len(self._block_inputs) == index:
            self._block_inputs.append(self._stream)
            self._normalised = layer.attention_norm(self._stream.to(self.dtype)).flatten(0, 1)
        module = layer.parts[part].module
        if module not in self._projected:
            self._projected[module] = project(self._normalised)
        values = self._projected[module][:, layer.parts[part].features].transpose(0, 1)
        self._reads[self.graph.first_target(index) + part * self.graph.heads] = values
        return self._all_heads, values

    def write_heads(self, index: int, project: Callable[[Tensor], Tensor], heads: Tensor) -> None:
        self._stream = self._stream + project(heads.contiguous())

    def run_mlp(self, index: int, mlp: Callable[[Tensor], Tensor]) -> None:
        stream = (self._block_inputs[index] if self.graph.is_parallel else self._stream).clone()
        self._reads[self.graph.first_target(index + 1) - 1] = stream
        self._stream = self._stream + mlp(stream)

    def final_input(self) -> Tensor:
        self._reads[len(self.graph.targets) - 1] = self._stream
        return self._stream

    def edge_scores(self, objective: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """For one group of targets at a time, yield its range and its edges' scores, `[rows, sources, targets]`."""
        gradients = torch.autograd.grad(objective, list(self._reads.values()))
        for first, gradient in zip(self._reads, gradients, strict=True):
            index, offset = divmod(first, self.graph.first_target(1))
            if index < self.graph.layers and offset < len(PARTS) * self.graph.heads:
                gradient = self._at_stream(self.patcher.layers[index], index, offset // self.graph.heads, gradient)
            gradient = gradient.reshape(-1, *self.changes.shape[1:]).flatten(2).to(self.changes)
            changes = self.changes[: self.graph.visible[first]].flatten(2)
            yield slice(first, first + len(gradient)), torch.einsum("srk,trk->rst", changes, gradient).float()

    def _at_stream(self, layer: Layer, index: int, part: int, gradient: Tensor) -> Tensor:
        """Carry each head's gradient back through its projection and the normalisation, `[heads, tokens, d]`."""
        stream = self._block_inputs[index].detach().flatten(0, 1).to(self.dtype)
        copies = stream.repeat(self.graph.heads, 1, 1).requires_grad_()
        return torch.autograd.grad(
            layer.attention_norm(copies), copies, gradient @ layer.parts[part].weights(slice(None))
        )[0]
