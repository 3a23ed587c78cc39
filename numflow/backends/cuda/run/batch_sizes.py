"""The batch sizes of the coming runs, worked out on the host from the datasets' counters.

A CUDA graph cannot skip a cuBLAS call, so a graph with a branch for every batch size would pay for
all branches. Instead the host queues the graph for the sizes it predicts, and the GPU checks them.
"""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from numflow._memory import Array
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.bind.loop_entry import LoopEntry
from numflow.compiler.plan import Value
from numflow.ops import sources
from numflow.ops.stateful import state


def _in_order(roots: Sequence[Value]) -> list[Value]:
    """`roots` and all that they are computed from, each after its inputs."""
    inputs: dict[Value, tuple[Value, ...]] = {}
    pending = list(roots)
    while pending:
        if (x := pending.pop()) not in inputs:
            inputs[x] = x.inputs
            pending += x.inputs
    return list(graphlib.TopologicalSorter(inputs).static_order())


class BatchSizeForecast:
    """Predicts batch sizes, by evaluating in NumPy the nodes that compute them from counters.

    Attributes:
        order: The number of the loop entry at each position of the cycle.
    """

    def __init__(self, entries: Sequence[LoopEntry], read: Callable[[str], int]) -> None:
        self.order = np.repeat(np.arange(len(entries)), [entry.repeat for entry in entries])
        self._read, self._instances = read, [entry.instance for entry in entries]
        self._sizes = [
            entry.plan.prelude.fetches if entry.plan.prelude else () for entry in entries
        ]
        self._nodes = [_in_order(sizes) for sizes in self._sizes]
        written = [
            {x.attrs.get("slot") for s in entry.plan.stages for c in s.calls() for x in c.outputs}
            for entry in entries
        ]
        counters = {x.attrs["slot"] for xs in self._nodes for x in xs if x.op is state.VARIABLE}
        # Any other size, such as a sparse window's capacity, is expected to stay as it is.
        ticking = {name for name in counters if name.startswith("numflow/counters/")}
        self._advances = {x: np.array([x in own & ticking for own in written]) for x in counters}

    def stretches(self, position: int, count: int) -> Iterator[tuple[int, Sizes, int]]:
        """Predicts `count` runs, as (loop entry, batch sizes, repeats). The first is certain."""
        entries = self.order[(position + np.arange(count)) % len(self.order)]
        counters = {
            name: self._read(name) + np.cumsum(advances[entries]) - advances[entries]
            for name, advances in self._advances.items()
        }
        table = np.zeros((1 + max(map(len, self._sizes)), count), np.int64)
        table[0] = entries
        for entry, nodes in enumerate(self._nodes):
            values: dict[Value, Array] = {}
            for x in nodes:
                if x.op is state.VARIABLE:
                    values[x] = counters[x.attrs["slot"]]
                elif x.op is sources.CONSTANT:
                    values[x] = self._instances[entry].array(x.place)
                else:
                    assert x.op.reference is not None
                    values[x] = x.op.reference(*(values[y] for y in x.inputs), **x.attrs)
            for row, size in enumerate(self._sizes[entry], 1):
                np.copyto(table[row], values[size], where=entries == entry)
        changes = np.flatnonzero((table[:, 1:] != table[:, :-1]).any(0)) + 1
        for start, stop in itertools.pairwise([0, *changes.tolist(), count]):
            entry, *sizes = table[:, start].tolist()
            yield entry, tuple(sizes[: len(self._sizes[entry])]), stop - start
