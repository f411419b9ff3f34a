"""The edge graph of a transformer, with the names of the MIB benchmark, and the choice of a circuit in it.

A *source* writes to the residual stream: the input, a head or an MLP. A *target* reads it: a head's query, key or
value, an MLP, or the logits. Both are numbered in execution order, and a set of edges is a `[sources, targets]` mask.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.errors import InputError

PARTS = "qkv"


@dataclass(frozen=True)
class Graph:
    """With `is_parallel`, each block's MLP reads the block's input, and so does not see the block's heads."""

    layers: int
    heads: int
    is_parallel: bool

    @cached_property
    def sources(self) -> list[str]:
        blocks = ([*(f"a{layer}.h{head}" for head in range(self.heads)), f"m{layer}"] for layer in range(self.layers))
        return ["input", *(name for block in blocks for name in block)]

    @cached_property
    def targets(self) -> list[str]:
        names = []
        for layer in range(self.layers):
            names += [f"a{layer}.h{head}<{part}>" for part in PARTS for head in range(self.heads)] + [f"m{layer}"]
        return [*names, "logits"]

    def first_source(self, layer: int) -> int:
        """The number of the layer's first head. Its other heads follow, and then its MLP."""
        return 1 + layer * (self.heads + 1)

    def first_target(self, layer: int) -> int:
        """The number of the layer's first query. Its other queries follow, and then its keys, values and MLP."""
        return layer * (len(PARTS) * self.heads + 1)

    @cached_property
    def visible(self) -> Indices:
        """`[targets]`: the number of sources that run before each target."""
        counts = []
        for layer in range(self.layers):
            first = self.first_source(layer)
            counts += [first] * (len(PARTS) * self.heads) + [first + self.heads * (not self.is_parallel)]
        return np.array([*counts, len(self.sources)])

    @cached_property
    def node_of(self) -> Indices:
        """`[targets]`: the source that each target feeds. The logits count as one more."""
        number = {name: index for index, name in enumerate([*self.sources, "logits"])}
        return np.array([number[name.partition("<")[0]] for name in self.targets])

    @cached_property
    def full(self) -> Flags:
        return np.arange(len(self.sources))[:, None] < self.visible

    @property
    def size(self) -> int:
        return int(self.visible.sum())

    def names(self, edges: Indices) -> list[str]:
        """Name some edges, given as indices into a flattened mask."""
        sources, targets = np.divmod(edges, len(self.targets))
        return [f"{self.sources[u]}->{self.targets[v]}" for u, v in zip(sources, targets, strict=True)]

    def mask(self, edges: Indices) -> Flags:
        mask = np.zeros_like(self.full)
        mask.flat[edges] = True
        return mask

    def parse(self, names: Iterable[str]) -> Flags:
        sources, targets = ({name: index for index, name in enumerate(each)} for each in (self.sources, self.targets))
        mask = np.zeros_like(self.full)
        for name in names:
            source, _, target = "".join(str(name).split()).lower().partition("->")
            if not (source in sources and target in targets and self.full[sources[source], targets[target]]):
                raise InputError(
                    f"{name!r:.60} is not an edge of this model, which has {self.layers} layers of {self.heads} heads. "
                    "Write edges as 'input->a0.h1<q>', 'a0.h1->m1' or 'm1->logits'."
                )
            mask[sources[source], targets[target]] = True
        return mask

    def pruned(self, mask: Flags) -> Flags:
        """Keep the edges that lie on a path from the input to the logits. No other edge can affect the output."""
        sources, targets = np.nonzero(mask)
        nodes = self.node_of[targets]
        while True:
            is_fed = np.bincount(nodes, minlength=len(self.sources) + 1) > 0
            is_read = np.bincount(sources, minlength=len(self.sources) + 1) > 0
            is_fed[0] = is_read[-1] = True
            kept = is_fed[sources] & is_read[nodes]
            if kept.all():
                return self.mask(sources * len(self.targets) + targets)
            sources, targets, nodes = sources[kept], targets[kept], nodes[kept]

    def ranked(self, priority: Floats) -> Indices:
        """Return every edge, in descending order of `priority`, `[sources, targets]`."""
        edges = np.flatnonzero(self.full)
        return edges[np.argsort(-priority.flat[edges], kind="stable")]

    def best(self, ranking: Indices, size: int) -> Flags:
        """Return a circuit of at most `size` edges, all on paths from the input to the logits.

        It is the longest start of the ranking that has so few after pruning, filled up with the next edges between
        its nodes.
        """

        def start(count: int) -> Flags:
            return self.pruned(self.mask(ranking[:count]))

        mask = start(bisect_right(range(len(ranking) + 1), size, key=lambda count: start(count).sum()) - 1)
        is_node = np.append(mask.any(1), True)
        is_node[0] = True
        is_free = is_node[:-1, None] & is_node[self.node_of] & ~mask
        mask.flat[ranking[is_free.flat[ranking]][: size - mask.sum()]] = True
        return mask
