"""Constant folding before a model is saved, so that its file holds statistics and not their data.

A node is *fixed* if it depends on no input and no random draw. A fixed node that comes from a
constant array is stored as its value, unless it only spreads a smaller array over a larger shape.
A fixed node that comes only from variables and scalars stays an op: it reveals no data, and storing
its value would repeat the weights.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from numflow.compiler.passes.prune import Pruned
from numflow.graph.core import Node, Tensor, operands
from numflow.graph.op import Effect, Kind
from numflow.graph.walk import ancestors
from numflow.ops import sources
from numflow.ops.control import scan_nodes
from numflow.ops.control.custom_gradient import CUSTOM_GRADIENT
from numflow.ops.linalg import matmul
from numflow.ops.shape import views

_REARRANGING = views.RESHAPE, views.TRANSPOSE, views.BROADCAST_TO


class Folding(NamedTuple):
    """How to store the nodes that a model needs.

    Attributes:
        kept: The nodes that are stored as they are.
        folded: The tensors that are stored as their values.
        blank: The tensors that are used only as shape inputs, and are stored as zeros.
        settled: The checks that are run once when saving, and left out.
    """

    kept: set[Node]
    folded: list[Tensor]
    blank: set[Tensor]
    settled: list[Node]


def fixed_nodes(pruned: Pruned) -> set[Node]:
    """The nodes that depend on no input and no random draw."""
    fixed = set[Node]()
    for node in pruned.nodes:
        is_source = node in pruned.fed or node.op.effect is Effect.DRAW
        if not is_source and fixed.issuperset(pruned.needs(node)):
            fixed.add(node)
    return fixed


def fold(pruned: Pruned, weights: Container[Node] = frozenset()) -> Folding:
    """Decides how to store `pruned`. The constants in `weights` count as variables."""
    fixed, outputs = fixed_nodes(pruned), pruned.request.fetches
    arrays: dict[Node, frozenset[Tensor]] = {}  # For each node: the stored arrays it needs.
    for node in filter(fixed.__contains__, pruned.nodes):
        needed = frozenset[Tensor]().union(*(arrays[x] for x in pruned.needs(node)))
        if isinstance(node, Tensor) and node not in weights and _is_stored_as_value(node, needed):
            needed = frozenset([node])
        arrays[node] = needed
    values = {x for needed in arrays.values() for x in needed}
    controls = {x for node in pruned.running for x in node.controls}
    settled = {x for x in controls if arrays.get(x) and not x.scans}

    def reads(node: Node) -> Iterable[Node]:
        if node in values or node in pruned.fed:
            return ()
        own = node.inputs[:1] if node.op is CUSTOM_GRADIENT else operands(node)
        return *own, *(x for x in node.controls if x not in settled)

    def needs(node: Node) -> Iterable[Node]:
        if node in values or node in pruned.fed:
            return ()
        left_out = settled.difference(node.inputs) if node.controls else set()
        return (x for x in pruned.needs(node) if x not in left_out)

    read, stored = set(ancestors(outputs, reads)), ancestors(outputs, needs)
    ends = [x for x in stored if isinstance(x, Tensor) and x in values]
    folded = [x for x in ends if x in read and x.op is not sources.CONSTANT]
    blank = {x for x in ends if x not in read}
    kept = set(stored) - {*folded, *blank, *pruned.fed}
    return Folding(kept, folded, blank, sorted(settled, key=lambda node: node.index))


def _size(x: Tensor) -> int:
    return math.prod(size or 0 for size in x.shape)


def _is_stored_as_value(x: Tensor, needed: frozenset[Tensor]) -> bool:
    """Whether to store the fixed `x` itself, and not the arrays `needed` to compute it."""
    if x.op is sources.CONSTANT:
        return x.ndim > 0
    if not needed or x.scans or scan_nodes.is_loop(x) or None in x.shape or x.op in _REARRANGING:
        return False
    is_outer_product = x.op is matmul.MATMUL and x.inputs[0].shape[-1] == 1
    is_elementwise = x.op.kind in (Kind.MAP, Kind.JOIN) or x.op.elementwise
    # Any other op may hide its input, as a covariance does, even where its result is the larger.
    return not (is_elementwise or is_outer_product) or _size(x) <= sum(map(_size, needed))
