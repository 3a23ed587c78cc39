"""Reverse-mode differentiation: one walk back over the graph, asking each op for its gradient."""

from __future__ import annotations

from collections.abc import Container, Iterable, Reversible

from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.node import Node, ancestors, explain, operands
from numflow.graph.op import Kind
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.control import scan, scan_nodes
from numflow.ops.math import elementwise
from numflow.ops.shape import slicing, views
from numflow.transforms import forward


def gradients(
    y: Tensor, xs: Tensor | Iterable[Tensor], *, mode: str = "reverse"
) -> list[Tensor | None]:
    """The gradient of the sum of `y` for each of `xs`, or `None` where `y` does not depend on it.

    The results are ordinary tensors, and can be differentiated again. `mode="forward"` is for
    columns, of the shape (rows, 1), where each row of `y` depends only on the same row of each.
    Higher derivatives are then cheaper.
    """
    if mode not in ("reverse", "forward"):
        raise InvalidArgumentError(f"mode must be 'reverse' or 'forward', not {mode!r}.")
    xs = [xs] if isinstance(xs, Tensor) or not isinstance(xs, Iterable) else list(xs)
    for value in (y, *xs):
        if not isinstance(value, Tensor):
            raise InvalidArgumentError(f"gradients takes tensors, not {value!r}.")
    context.graph_of([y, *xs])
    if y.dtype.kind != "f":
        raise InvalidArgumentError(explain(y, f"is {y.dtype}; only floats have gradients"))

    path = between(set(xs), ancestors([y], operands))
    for x in xs:
        if x in path and x.scans - y.scans:
            raise InvalidArgumentError(explain(x, scan_nodes.ESCAPED))
    if mode == "forward":
        return [forward.gradient(y, x, between({x}, path)) for x in xs]
    with context.setting(context.SOURCE, y):
        totals = {y: sources.full_like(y, 1)}
    walk_back(path, path, totals)
    return [totals.get(x) for x in xs]


def between(xs: Container[Node], nodes: Iterable[Node]) -> dict[Tensor, None]:
    """The float tensors among `nodes` that depend on `xs`, but not through `stop_gradient`."""
    path: dict[Tensor, None] = {}
    for node in nodes:
        is_float = isinstance(node, Tensor) and node.dtype.kind == "f"
        inputs = () if node.op is elementwise.STOP_GRADIENT else operands(node)
        if is_float and (node in xs or any(x in path for x in inputs)):
            assert isinstance(node, Tensor)
            path[node] = None
    return path


def add_to(totals: dict[Tensor, Tensor], x: Tensor, dx: Tensor) -> None:
    dx = views.sum_to(dx, x)
    totals[x] = totals[x] + dx if x in totals else dx


def walk_back(
    nodes: Reversible[Tensor], path: Container[Tensor], totals: dict[Tensor, Tensor]
) -> None:
    """Passes the gradients in `totals` back through `nodes`, to their inputs that are on `path`."""
    results: dict[Tensor, dict[Tensor, Tensor]] = {}  # Those of one scan go back together.
    slices: dict[Tensor, list[Tensor]] = {}  # Added one by one, n of them would cost n wholes.

    def add_slices(x: Tensor) -> None:
        with context.setting(context.SOURCE, x):
            add_to(totals, x, slicing.add_unslices(slices.pop(x)))

    for node in reversed(nodes):
        if node in slices:
            add_slices(node)
        with context.setting(context.SOURCE, node):
            if node in results:
                for x, total in scan.backward(node, results[node], path):
                    add_to(totals, x, total)
            elif node in totals and node.op.kind is Kind.LOOP:
                results.setdefault(node.inputs[0], {})[node] = totals[node]
            elif node in totals and node.op.grad:
                for i, x in enumerate(operands(node)):
                    if x in path and (dx := node.op.grad(totals[node], node, i)) is not None:
                        if node.op is slicing.SLICE:
                            slices.setdefault(x, []).append(dx)
                        else:
                            add_to(totals, x, dx)
    for x in list(slices):  # Those where the walk through a scan's step ends.
        add_slices(x)
