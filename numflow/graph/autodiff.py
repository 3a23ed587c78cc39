"""Reverse-mode differentiation: one walk back over the graph, asking each op for its gradient."""

from __future__ import annotations

from collections.abc import Iterable

from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.node import Node, ancestors, explain, operands
from numflow.graph.tensor import Tensor
from numflow.ops import slicing, sources, views


def gradients(y: Tensor, xs: Tensor | Iterable[Tensor]) -> list[Tensor | None]:
    """The gradient of the sum of `y` for each of `xs`, or `None` where `y` does not depend on it.

    The results are ordinary tensors, and can be differentiated again.
    """
    xs = [xs] if isinstance(xs, Tensor) or not isinstance(xs, Iterable) else list(xs)
    for value in (y, *xs):
        if not isinstance(value, Tensor):
            raise InvalidArgumentError(f"gradients takes tensors, not {value!r}.")
    context.graph_of([y, *xs])
    if y.dtype.kind != "f":
        raise InvalidArgumentError(explain(y, f"is {y.dtype}; only floats have gradients"))

    path = _between(set(xs), y)
    with context.setting(context.SOURCE, y):
        totals = {y: sources.full_like(y, 1)}
    slices: dict[Tensor, list[Tensor]] = {}  # Added one by one, n of them would cost n wholes.

    def add(x: Tensor, dx: Tensor) -> None:
        totals[x] = totals[x] + dx if x in totals else dx

    for node in reversed(path):
        if node in slices:
            with context.setting(context.SOURCE, node):
                add(node, slicing.add_unslices(slices[node]))
        if node not in totals or node.op.grad is None:
            continue
        with context.setting(context.SOURCE, node):
            for i, x in enumerate(operands(node)):
                if x in path and (dx := node.op.grad(totals[node], node, i)) is not None:
                    if node.op is slicing.SLICE:
                        slices.setdefault(x, []).append(dx)
                    else:
                        add(x, views.sum_to(dx, x))
    return [totals.get(x) for x in xs]


def _between(xs: set[Node], y: Tensor) -> dict[Tensor, None]:
    """The float tensors that depend on `xs` and that `y` depends on, in order."""
    path: dict[Tensor, None] = {}
    for node in ancestors([y], operands):
        is_float = isinstance(node, Tensor) and node.dtype.kind == "f"
        if is_float and (node in xs or any(x in path for x in operands(node))):
            assert isinstance(node, Tensor)
            path[node] = None
    return path
