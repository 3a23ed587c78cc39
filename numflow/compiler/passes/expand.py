"""The compiler's own graph, which holds only primitives and no expression twice.

Ops are applied to it with the ordinary functions. It answers each with an equal tensor that it
already has, a simpler one, or the op's definition. No rewrite changes a bit of any result, so what
else a run fetches cannot either.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from numflow.compiler.plan import Layout
from numflow.graph import shapes
from numflow.graph.build import apply
from numflow.graph.graph import Graph, N
from numflow.graph.node import operands
from numflow.graph.op import Kind, Op
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.linalg import matmul
from numflow.ops.math import scalars
from numflow.ops.shape import views


class PrimitiveGraph(Graph):
    """Attributes:
    layouts: Of each tensor that was kept.
    pieces: For each join, its copies as (value, destination).
    shaped: Each tensor with a run-time size, kept or not, so that no shape check is lost.
    """

    def __init__(self) -> None:
        self.layouts: dict[Tensor, Layout] = {}
        self.pieces: dict[Tensor, list[tuple[Tensor, Tensor]]] = {}
        self.shaped: list[Tensor] = []
        self._known: dict[Hashable, Tensor] = {}
        super().__init__()

    def source(self, op: Op, like: Tensor, **attrs: Any) -> Tensor:
        """A new source with the dtype and shape of `like`."""
        tensor = self._add(Tensor(op, (), attrs, like.dtype, like.shape), None)
        self._note_shape(tensor)
        return tensor

    def stored(self, x: Tensor) -> Tensor:
        """`x` in memory, with any strides."""
        return copy(x) if self._is_index(x) else x

    def dense(self, x: Tensor) -> Tensor:
        return x if self.is_dense(x) else copy(x)

    def is_dense(self, x: Tensor) -> bool:
        return self.layouts[x].dense and not self._is_index(x)

    def temporary(self, x: Tensor) -> Tensor:
        """`x` dense in the arena, where no commit can change it."""
        return copy(x) if self.layouts[x].base.op.kind is Kind.SOURCE else self.dense(x)

    def _is_index(self, x: Tensor) -> bool:
        return self.layouts[x].base.op in (sources.IOTA, sources.EXTENT)

    def _add(self, node: N, name: str | None, *, default_name: str | None = None) -> N:
        self._stamp(node)
        node.name = node.op.name
        if isinstance(node, Tensor):
            self.layouts[node] = self._layout(node)
        return node

    def _add_tensor(self, tensor: Tensor, name: str | None) -> Tensor:
        key = _identity(tensor)
        if key not in self._known:
            self._known[key] = self._rewrite(tensor)
        return self._known[key]

    def _rewrite(self, tensor: Tensor) -> Tensor:
        op = tensor.op
        inputs = (*self._arranged(tensor), *tensor.inputs[len(operands(tensor)) :])
        if any(new is not old for new, old in zip(inputs, tensor.inputs, strict=True)):
            return apply(op, inputs, tensor.dtype, **tensor.attrs)
        self._note_shape(self._add(tensor, None))
        if op.expand and (expanded := op.expand(*inputs, **tensor.attrs)) is not None:
            return expanded
        if op.pieces:
            self.pieces[tensor] = op.pieces(tensor)
        return _without_idle_views(tensor)

    def _arranged(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """The tensor's operands in the layouts that its kernel needs."""
        xs, kind = operands(tensor), tensor.op.kind
        if matmul.is_tall(tensor):
            return self.dense(xs[0]), self.stored(xs[1])
        if kind is Kind.MATMUL:
            return tuple(map(self.stored, xs))
        regroups = tensor.op is views.RESHAPE and not views.only_moves_units(
            xs[0].shape, tensor.shape
        )
        if regroups or kind in (Kind.REDUCE, Kind.GATHER, Kind.SCATTER, Kind.CUSTOM):
            return tuple(map(self.dense, xs))
        return xs

    def _note_shape(self, tensor: Tensor) -> None:
        if any(None in x.shape for x in (tensor, *tensor.inputs)):
            self.shaped.append(tensor)

    def _layout(self, tensor: Tensor) -> Layout:
        op, compact = tensor.op, shapes.row_major(tensor.shape)
        if op.view is None or op.rows is None:
            return Layout(tensor, compact, dense=True, follows_rows=True)
        parent = self.layouts[tensor.inputs[0]]
        input_shapes = [x.shape for x in tensor.inputs]
        _, strides = op.view(parent.strides, tensor.shape, *input_shapes, **tensor.attrs)
        dense = (op is views.RESHAPE and parent.dense) or all(
            size == 1 or (stride is not None and stride == wanted)
            for size, stride, wanted in zip(tensor.shape, strides, compact, strict=True)
        )
        follows_rows = parent.follows_rows and tensor.ndim > 0 and op.rows(tensor)[0]
        return Layout(parent.base, strides, dense, follows_rows)


def copy(x: Tensor) -> Tensor:
    return scalars.call(scalars.COPY, x)


def _identity(tensor: Tensor) -> Hashable:
    if tensor.op is sources.CONSTANT:
        value = tensor.attrs["value"]
        return (tensor.dtype, value.tobytes()) if value.ndim == 0 else id(value)
    return tensor.op, tensor.dtype, *(x.index for x in tensor.inputs), *tensor.attrs.items()


def _without_idle_views(tensor: Tensor) -> Tensor:
    """Looks through views that end where they began, because any view stops fusion."""
    x = tensor
    if tensor.op is views.BROADCAST_TO and tensor.inputs[0].shape == tensor.shape:
        return tensor.inputs[0]
    while x.op is views.RESHAPE and tensor.shape.count(None) < 2 and 0 not in tensor.shape:
        x = x.inputs[0]
        if x.shape == tensor.shape:
            return x
    return tensor
