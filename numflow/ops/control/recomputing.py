"""The nodes behind `nf.remat`, with which a gradient computes a function's values again.

The function's nodes are ordinary ones, and a `remat` node marks each result. Differentiation gives
the gradient rules copies of those nodes. The copies read the function's inputs through `barrier`
views, so the compiler cannot merge them with the originals, whose memory is then free early.
"""

from __future__ import annotations

import collections
from collections.abc import Container
from typing import Any

from numflow.graph.build import apply, copy_with
from numflow.graph.core import Node, Tensor, operands
from numflow.graph.op import Kind, Op
from numflow.graph.walk import ancestors, predecessors, written_by_user
from numflow.ops import onnx, sources, stored
from numflow.ops.control.custom_gradient import CUSTOM_GRADIENT, INCOMING, RULE
from numflow.ops.math import reductions
from numflow.ops.shape import indexing

# Inputs: a result, then the older tensors that it comes from. `region` is a number for the call.
REMAT = Op(
    "remat",
    Kind.COMPOSITE,
    lambda y, *_, region: y,
    grad=lambda dy, y, i: dy,
    dtypes="T any* -> T",
    attributes={"region": stored.integer()},
    onnx=onnx.first_operand,
    elementwise=True,
    reads=1,
    expand=lambda y, *_, region: y,
)
# Its input, as another value to the compiler. Being a view, it also stops fusion.
BARRIER = Op(
    "barrier",
    Kind.VIEW,
    lambda x, region: x,
    grad=lambda dy, y, i: dy,
    dtypes="T -> T",
    attributes={"region": stored.integer()},
    onnx=onnx.first_operand,
    elementwise=True,
    rows=lambda y: (True,),
    view=lambda strides, result, x, region: (0, strides),
)


def _is_computed(x: Node) -> bool:
    """Whether `x` can be computed again, as a variable, a draw or a host op cannot."""
    return x.op.kind not in (Kind.SOURCE, Kind.EFFECT, Kind.HOST) or x.op in (RULE, INCOMING)


def _uses(node: Node) -> tuple[Tensor, ...]:
    return node.inputs if node.op in (CUSTOM_GRADIENT, RULE) else operands(node)


def marked(y: Any, region: int) -> Any:
    """Marks a result of the function whose nodes have the indices above `region`."""
    if not isinstance(y, Tensor) or y.dtype.kind != "f" or y.index < region or not _is_computed(y):
        return y
    nodes = ancestors([y], lambda x: _uses(x) if x.index > region and _is_computed(x) else ())
    older = [x for x in nodes if isinstance(x, Tensor) and x.index < region and _is_computed(x)]
    return apply(REMAT, [y, *older], y.dtype, region=region)


def is_recomputed(x: Node, barrier: Node) -> bool:
    """Whether `x` is a node of the function that is computed again from `barrier`."""
    return _is_computed(x) and barrier.attrs["region"] < x.index < written_by_user(barrier).index


class Recomputation:
    """The copies that one reverse walk uses. It contains what stands for a tensor of `path`."""

    def __init__(self, path: Container[Tensor]) -> None:
        self._path = path
        self._copies: dict[Node, Any] = {}
        self._originals: dict[Node, Any] = {}
        self._regions: dict[Node, int] = {}
        self._by_region: dict[int, dict[Node, Any]] = collections.defaultdict(dict)

    def __contains__(self, x: object) -> bool:
        return isinstance(x, Tensor) and self.original(x) in self._path

    def copy(self, x: Tensor) -> Tensor:
        """The node that gradient rules are to read in place of `x`."""
        found: Tensor = self._copies.get(x, x)
        return found

    def original(self, x: Tensor) -> Tensor:
        found: Tensor = self._originals.get(x, x)
        return found

    def add(self, marker: Tensor) -> None:
        """Copies the nodes behind a `remat` node. Its function's other results share the copies."""
        (y, *older), region = marker.inputs, marker.attrs["region"]
        new, given = self._by_region[region], set[Node](older)

        def is_inside(x: Node) -> bool:
            return _is_computed(x) and x not in given

        for x in ancestors([y], lambda x: _uses(x) if is_inside(x) else ()):
            if x in new or not isinstance(x, Tensor):
                continue
            is_number = x.op is sources.CONSTANT and not x.ndim
            if is_inside(x) and any(z in new for z in predecessors(x)):
                new[x] = self._copies[x] = copy_with(x, new)
                self._regions[x] = region
            elif not (is_inside(x) or is_number or x.op is sources.IOTA or x.scans - y.scans):
                # Within another such function, the input is itself computed again.
                new[x] = apply(BARRIER, [self.copy(x)], x.dtype, region=region)
            if x in new:
                self._originals[new[x]] = x

    def settled(self, dx: Tensor, x: Tensor, user: Tensor) -> Tensor:
        """The gradient `dx` that `user` gives `x`, made to be stored at once if it leaves a copy.

        A weight's gradient would otherwise fuse into its update, at the end of the run, and keep
        all that it reads alive until then.
        """
        region = self._regions.get(user)
        if region is None or region == self._regions.get(x) or dx.op is indexing.SCATTER_ADD:
            return dx
        return apply(BARRIER, [reductions.sum_to(dx, x)], dx.dtype, region=region)
