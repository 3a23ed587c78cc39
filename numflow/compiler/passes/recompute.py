"""Recomputation: late readers compute cheap functions of a convolution's result again.

A backward pass reads several such functions of one image, such as the image less its mean, the
normalized image and its activation. Storing them all would take several times the memory, and
fetching one takes longer than computing it. So only the image is kept. No bit changes.
"""

from __future__ import annotations

import collections
from collections.abc import Container, Mapping, Sequence

from numflow.graph.build import apply
from numflow.graph.core import Node, Tensor, operands
from numflow.graph.op import Kind, Op
from numflow.ops.linalg.matmul import MATMUL
from numflow.ops.math import scalars
from numflow.ops.nn.convolution import CONVOLUTION, INPUT_GRADIENT, WEIGHT_GRADIENT

_CHEAP = {
    *(scalars.ADD, scalars.SUBTRACT, scalars.MULTIPLY),
    *(scalars.RELU, scalars.MAXIMUM, scalars.MINIMUM),
}
_PRODUCTS = {MATMUL, CONVOLUTION, INPUT_GRADIENT, WEIGHT_GRADIENT}
_LATE = 2  # A reader is late if so many products have run since the convolution.
_LONGEST_CHAIN = 8

# Its input under another name, so that what is computed from it merges with nothing earlier.
_ALIAS = Op(
    "alias",
    Kind.VIEW,
    lambda x, use: x,
    rows=lambda y: (True,),
    view=lambda strides, *shapes, use: (0, strides),
)


class Recomputation:
    """Decides which inputs of `nodes` to compute again. The `fed` nodes have no producers."""

    def __init__(self, nodes: Sequence[Node], fed: Container[Node]) -> None:
        # For each cheap function of a convolution's result, the nodes from that result to it.
        chains: dict[Node, tuple[Node, ...]] = {}
        self._times = times = dict[Node, int]()
        late: dict[Node, list[tuple[Node, Node]]] = collections.defaultdict(list)
        clock = 0
        for node in nodes:
            if not isinstance(node, Tensor) or node in fed or node.scans:
                continue
            inputs, clock = operands(node), clock + (node.op in _PRODUCTS)
            times[node] = clock
            if node.op is CONVOLUTION:
                chains[node] = (node,)
            for x in filter(chains.__contains__, inputs):
                if clock - times[(chain := chains[x])[0]] >= _LATE:
                    late[chain[0]].append((node, x))
                elif node.op in _CHEAP and len(chain) < _LONGEST_CHAIN and _is_unary(node, x):
                    chains[node] = *chain, node
        self._steps: dict[tuple[Node, Node], tuple[Node, ...]] = {}
        for reads in late.values():
            needed = {chains[x] for _, x in reads}
            shared = sum(len(set(links)) == 1 for links in zip(*needed, strict=False))
            if len(needed) > 1:
                self._steps |= {(reader, x): chains[x][shared - 1 :] for reader, x in reads}

    def read(self, reader: Node, x: Node, values: Mapping[Node, Tensor]) -> Tensor:
        """The value of the input `x` for `reader`, given the `values` that are lowered so far."""
        before, *steps = self._steps.get((reader, x), (x,))
        if not steps:
            return values[x]
        # Only maps at about the same time share the steps, so that those fuse into them.
        value = values[before]
        value = apply(
            _ALIAS, [value], value.dtype, use=(self._times[reader], reader.op.kind is Kind.MAP)
        )
        for step in steps:
            inputs = [value if z is before else values[z] for z in step.inputs]
            before, value = step, apply(step.op, inputs, value.dtype)
        return value


def _is_unary(node: Tensor, x: Tensor) -> bool:
    """Whether the map `node` has the shape of `x`, and its other inputs are far smaller."""
    others = (z for z in node.inputs if z is not x)
    return node.shape == x.shape and all(
        set(z.shape[1:-1]) <= {1} and z.shape != x.shape for z in others
    )
