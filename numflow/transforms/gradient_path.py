"""The path of a gradient: the tensors that it passes through, and its totals at each of them."""

from __future__ import annotations

from collections.abc import Container, Iterable

from numflow.graph.core import Node, Tensor, operands
from numflow.ops.math import elementwise, reductions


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
    """Adds `dx` to the gradient for `x`, summed over the axes along which `x` was broadcast."""
    dx = reductions.sum_to(dx, x)
    totals[x] = totals[x] + dx if x in totals else dx
