"""Expansion of composite ops and elimination of common subexpressions, in the compiler's own graph.

Ops are applied to that graph with the ordinary functions. For each op, the graph returns an equal
tensor that it already has, a simpler tensor, or the op's expansion. No rewrite changes a bit of any
result, so a result does not depend on what else the run fetches.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from numflow.compiler.plan import OFFERED_KINDS, Offered, Value
from numflow.graph import context, shapes
from numflow.graph.build import apply
from numflow.graph.core import Graph, Node, Tensor, contents, operands
from numflow.graph.op import RESULT, Kind, Op
from numflow.graph.shapes import Shape
from numflow.ops import sources
from numflow.ops.control import scan_nodes
from numflow.ops.linalg import matmul
from numflow.ops.math import scalars
from numflow.ops.shape import updates, views
from numflow.ops.stateful import state

# Says whether the device has its own kernel for a composite node. The answer may depend on the
# node's op, dtypes, static shapes and attributes, but must be the same for all results of one op.
Offers = Callable[[Tensor], Offered]


class Layout(NamedTuple):
    """What is known about a tensor's memory before its run-time sizes are. See `Value`."""

    base: Tensor
    strides: Shape
    dense: bool
    follows_rows: bool


class PrimitiveGraph(Graph):
    """The compiler's graph. It keeps only ops that have kernels, and no expression twice.

    Attributes:
        layouts: The layout of each tensor.
        pieces: For each join, its copies as (value, destination).
        offered: For each result of a composite that the device runs whole, all its op's results.
        shaped: Each tensor with a run-time size, even if it was rewritten, so that binding still
            checks its shape.
        slots: The source that reads each piece of the session's state, by name.
        while_steps: The step of each `while`, by the loop's number.
    """

    def __init__(self, offers: Offers, numbers: Mapping[Node, int]) -> None:
        self.layouts: dict[Tensor, Layout] = {}
        self.pieces: dict[Tensor, list[tuple[Tensor, Tensor]]] = {}
        self.offered: dict[Tensor, tuple[Tensor, ...]] = {}
        self.shaped: list[Tensor] = []
        self.slots: dict[str, Tensor] = {}
        self.while_steps: dict[int, Tensor] = {}
        self._offers, self._numbers = offers, numbers
        self._known: dict[Hashable, Tensor] = {}
        self._values: dict[Tensor, Value] = {}
        super().__init__()
        contents(self).rewrite, self._adopt = self._simplified, contents(self).add_unnamed

    def source(self, op: Op, like: Tensor, **attrs: Any) -> Tensor:
        """A new source with the dtype and shape of `like`."""
        return self._keep(Tensor(op, (), attrs, like.dtype, like.shape))

    def slot(self, like: Tensor, name: str | None = None) -> Tensor:
        """The source that reads the variable `like`, or the state called `name` that is like it."""
        name = name or like.name
        if name not in self.slots:
            self.slots[name] = self.source(state.VARIABLE, like, slot=name)
        return self.slots[name]

    def constant(self, like: Tensor) -> Tensor:
        """The source for a constant of the user's graph. Equal constants share one."""
        if not is_argument(like):
            return sources.scalar(like.attrs["value"], like.dtype, self)
        if (key := ("argument", constant_identity(like))) not in self._known:
            self._known[key] = self.source(sources.CONSTANT, like, argument=self._numbers[like])
        return self._known[key]

    def value(self, tensor: Tensor) -> Value:
        """`tensor` as plain data, for a plan. Its inputs must not be changed after this."""
        known, pending, new = self._values, [tensor], []
        while pending:
            if (x := pending.pop()) not in known:
                _, strides, dense, follows_rows = self.layouts[x]
                source = self._numbers[self._original(x)]
                known[x] = Value(
                    x.op, x.attrs, x.dtype, x.shape, source, strides, dense, follows_rows
                )
                new.append(x)
                pending += x.inputs
        for x in new:
            known[x].inputs = tuple(map(known.__getitem__, x.inputs))
            known[x].base = known[self.layouts[x].base]
        return known[tensor]

    def values(self, tensors: Iterable[Tensor]) -> tuple[Value, ...]:
        return tuple(map(self.value, tensors))

    def stored(self, x: Tensor) -> Tensor:
        """`x`, or a copy of it if `x` is an index sequence, which has no memory."""
        return copy(x) if self._is_index(x) else x

    def dense(self, x: Tensor) -> Tensor:
        """`x`, or a copy of it if `x` is not stored densely in row-major order."""
        return x if self.is_dense(x) else copy(x)

    def is_dense(self, x: Tensor) -> bool:
        return self.layouts[x].dense and not self._is_index(x)

    def temporary(self, x: Tensor) -> Tensor:
        """`x`, or a copy of it, stored densely in the arena, where no commit can change it."""
        return copy(x) if self.layouts[x].base.op.kind is Kind.SOURCE else self.dense(x)

    def _original(self, node: Node) -> Node:
        """The node of the user's graph from which `node` was derived."""
        while node.graph is self:
            assert node.source is not None
            node = node.source
        return node

    def _is_index(self, x: Tensor) -> bool:
        return self.layouts[x].base.op in (sources.IOTA, sources.BATCH_RANGE)

    def _keep(self, tensor: Tensor) -> Tensor:
        self._adopt(tensor)
        self.layouts[tensor] = self._layout(tensor)
        if any(None in x.shape for x in (tensor, *tensor.inputs)):
            self.shaped.append(tensor)
        return tensor

    def _simplified(self, tensor: Tensor) -> Tensor:
        key = _identity(tensor)
        if key not in self._known:
            self._known[key] = self._rewrite(tensor)
        return self._known[key]

    def _rewrite(self, tensor: Tensor) -> Tensor:
        op, read = tensor.op, operands(tensor)
        answer = op.kind in OFFERED_KINDS and self._offers(tensor)
        is_offered, expand = answer is True, answer if callable(answer) else op.expand
        placed = self.stored if op.strided else self.dense
        arranged = tuple(map(placed, read)) if is_offered else self._arranged(tensor)
        inputs = (*arranged, *tensor.inputs[len(read) :])
        if any(new is not old for new, old in zip(inputs, tensor.inputs, strict=True)):
            return apply(op, inputs, tensor.dtype, **tensor.attrs)
        if is_offered:
            return self._keep_whole(tensor)
        self._keep(tensor)
        expanded: Tensor | None = expand(*inputs, **tensor.attrs) if expand else None
        if expanded is not None:
            return expanded
        if op.pieces:
            self.pieces[tensor] = op.pieces(tensor)
        return _without_idle_views(tensor)

    def _keep_whole(self, tensor: Tensor) -> Tensor:
        """Keeps a composite unexpanded, along with the other results that its kernel writes."""
        op, inputs, results = tensor.op, tensor.inputs, [tensor]
        if op.results > 1:
            results = []
            for number in range(op.results):
                attrs = {**tensor.attrs, RESULT: number}
                given = [x.dtype for x in inputs]
                dtype = op.dtype_rule.result(given, number) if op.dtypes else tensor.dtype
                shape = op.shape(*(x.shape for x in inputs), **attrs)
                results.append(Tensor(op, inputs, attrs, dtype, shape))
        for result in results:
            self._known[_identity(result)] = self._keep(result)
            self.offered[result] = tuple(results)
        return self._known[_identity(tensor)]

    def _arranged(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """The tensor's operands in the layouts that its kernel needs."""
        xs, kind = operands(tensor), tensor.op.kind
        # An expansion may check only sizes and constants. That too must wait for its branch.
        loops = context.SOURCE.get().scans if tensor.op is scalars.REQUIRE else frozenset()
        if missing := self.while_steps.keys() & (loops - tensor.scans):
            return scan_nodes.enter(xs[0], self.while_steps[min(missing)]), *xs[1:]
        if matmul.is_tall(tensor):
            return self.dense(xs[0]), self.stored(xs[1])
        if kind is Kind.MATMUL:
            return tuple(map(self.stored, xs))
        if tensor.op is updates.UPDATE:  # The last operand is only copied.
            return self.dense(xs[0]), self.dense(xs[1]), xs[2]
        regroups = tensor.op is views.RESHAPE and not views.only_moves_units(
            xs[0].shape, tensor.shape
        )
        if regroups or kind in (Kind.REDUCE, Kind.GATHER, Kind.SCATTER, Kind.CUSTOM):
            return tuple(map(self.dense, xs))
        return xs

    def _layout(self, tensor: Tensor) -> Layout:
        op, compact = tensor.op, shapes.row_major(tensor.shape)
        if op.view is None or op.rows is None:
            return Layout(tensor, compact, dense=True, follows_rows=True)
        parent = self.layouts[tensor.inputs[0]]
        input_shapes = [x.shape for x in tensor.inputs]
        _, strides = op.view(parent.strides, tensor.shape, *input_shapes, **tensor.attrs)
        dense = ((op is views.RESHAPE or op.elementwise) and parent.dense) or all(
            size == 1 or (stride is not None and stride == wanted)
            for size, stride, wanted in zip(tensor.shape, strides, compact, strict=True)
        )
        follows_rows = parent.follows_rows and tensor.ndim > 0 and op.rows(tensor)[0]
        return Layout(parent.base, strides, dense, follows_rows)


def copy(x: Tensor) -> Tensor:
    """A map that copies `x` into dense memory of its own."""
    return scalars.call(scalars.COPY, x)


def is_argument(constant: Node) -> bool:
    """Whether a plan leaves out the value of this constant of the user's graph.

    It keeps only the numbers in gradient rules. They must merge with those in expansions, or else
    the backward pass of a composite could share no work with its forward pass.
    """
    return constant.source is None or constant.attrs["value"].ndim > 0


def constant_identity(constant: Node) -> Hashable:
    """A key that is equal for equal scalars, and for constants that hold the very same array."""
    value = constant.attrs["value"]
    return (value.dtype, value.tobytes()) if value.ndim == 0 else id(value)


def _identity(tensor: Tensor) -> Hashable:
    """A key that is equal for tensors that compute the same value in the same way."""
    if tensor.op is sources.CONSTANT:
        return constant_identity(tensor)
    return tensor.op, tensor.dtype, *(x.index for x in tensor.inputs), *tensor.attrs.items()


def _without_idle_views(tensor: Tensor) -> Tensor:
    """Skips views, and chains of views, that change nothing, since any view stops fusion."""
    x = tensor
    if tensor.op is views.BROADCAST_TO and tensor.inputs[0].shape == tensor.shape:
        return tensor.inputs[0]
    if tensor.op is views.TRANSPOSE and (inner := tensor.inputs[0]).op is views.TRANSPOSE:
        axes = [inner.attrs["axes"][axis] for axis in tensor.attrs["axes"]]
        return inner.inputs[0] if axes == sorted(axes) else tensor
    while x.op is views.RESHAPE and tensor.shape.count(None) < 2 and 0 not in tensor.shape:
        x = x.inputs[0]
        if x.shape == tensor.shape:
            return x
    return tensor
