"""The batch sizes of the coming runs, worked out on the host from the datasets' counters.

A CUDA graph cannot skip a cuBLAS call, so a graph with a branch for every batch size would pay for
all branches. Instead the host queues the graph for the sizes it predicts, and the GPU checks them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from numflow._memory import Array
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.bind.cycle import Turn
from numflow.graph.node import Node, ancestors
from numflow.ops.stateful import state


class BatchSizeForecast:
    """Predicts batch sizes, by evaluating in NumPy the nodes that compute them from counters.

    Attributes:
        order: The number of the turn at each position of the cycle.
    """

    def __init__(self, turns: Sequence[Turn], read: Callable[[str], int]) -> None:
        self.order = np.repeat(np.arange(len(turns)), [turn.repeat for turn in turns])
        self._read = read
        self._sizes = [turn.plan.prelude.fetches if turn.plan.prelude else () for turn in turns]
        self._nodes = [ancestors(sizes) for sizes in self._sizes]
        written = [
            {x.attrs.get("slot") for s in turn.plan.stages for c in s.calls() for x in c.outputs}
            for turn in turns
        ]
        counters = {x.attrs["slot"] for xs in self._nodes for x in xs if x.op is state.VARIABLE}
        # Any other size, such as a sparse window's capacity, is expected to stay as it is.
        ticking = {name for name in counters if name.startswith("numflow/counters/")}
        self._advances = {x: np.array([x in own & ticking for own in written]) for x in counters}

    def stretches(self, position: int, count: int) -> Iterator[tuple[int, Sizes, int]]:
        """Predicts `count` runs, as (turn, batch sizes, repeats). The first run is certain."""
        turns = self.order[(position + np.arange(count)) % len(self.order)]
        counters = {
            name: self._read(name) + np.cumsum(advances[turns]) - advances[turns]
            for name, advances in self._advances.items()
        }
        table = np.zeros((1 + max(map(len, self._sizes)), count), np.int64)
        table[0] = turns
        for turn, nodes in enumerate(self._nodes):
            values: dict[Node, Array] = {}
            for x in nodes:
                if x.op is state.VARIABLE:
                    values[x] = counters[x.attrs["slot"]]
                else:
                    assert x.op.reference is not None
                    values[x] = x.op.reference(*(values[y] for y in x.inputs), **x.attrs)
            for row, size in enumerate(self._sizes[turn], 1):
                np.copyto(table[row], values[size], where=turns == turn)
        changes = np.flatnonzero((table[:, 1:] != table[:, :-1]).any(0)) + 1
        for start, stop in itertools.pairwise([0, *changes.tolist(), count]):
            turn, *sizes = table[:, start].tolist()
            yield turn, tuple(sizes[: len(self._sizes[turn])]), stop - start
