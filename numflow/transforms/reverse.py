"""Reverse-mode differentiation: one walk back over the graph, asking each op for its gradient."""

from __future__ import annotations

from collections.abc import Container, Iterable, Reversible

from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.core import Tensor, operands
from numflow.graph.op import Kind
from numflow.graph.walk import ancestors, explain, graph_of
from numflow.ops.control import recomputing, scan_nodes
from numflow.ops.shape import filling, slicing
from numflow.transforms import forward, scan_gradient
from numflow.transforms.gradient_path import add_to, between
from numflow.transforms.spectra import Spectra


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
    graph_of([y, *xs])
    if y.dtype.kind != "f":
        raise InvalidArgumentError(explain(y, f"is {y.dtype}; only floats have gradients"))

    path = between(set(xs), ancestors([y], operands))
    for x in xs:
        if x in path and x.scans - y.scans:
            raise InvalidArgumentError(explain(x, scan_nodes.ESCAPED))
    if mode == "forward":
        return [forward.gradient(y, x, between({x}, path), gradients) for x in xs]
    with context.setting(context.SOURCE, y):
        totals = {y: filling.full_like(y, 1)}
    walk_back(path, path, totals)
    return [totals.get(x) for x in xs]


def walk_back(
    nodes: Reversible[Tensor], path: Container[Tensor], totals: dict[Tensor, Tensor]
) -> None:
    """Passes the gradients in `totals` back through `nodes`, to their inputs that are on `path`."""
    # For each scan, the gradients for its results. One backward scan handles all of them.
    results: dict[Tensor, dict[Tensor, Tensor]] = {}
    # For each tensor, the gradients for its slices. They are summed into one buffer, because
    # padding each to the full size would take quadratic time.
    slices: dict[Tensor, list[Tensor]] = {}

    again, spectra = recomputing.Recomputation(path), Spectra()

    def add_slices(x: Tensor) -> None:
        with context.setting(context.SOURCE, x):
            add_to(totals, x, slicing.add_unslices(slices.pop(x)))

    for node in reversed(nodes):
        if node in slices:
            add_slices(node)
        with context.setting(context.SOURCE, node):
            if node in totals and node.op is recomputing.REMAT:
                again.add(node)
            if node in results:
                loop, given = again.copy(node), {again.copy(x): g for x, g in results[node].items()}
                if any(
                    x.inputs[0] is not loop for x in given
                ):  # One has left its function unmarked.
                    loop, given = node, results[node]
                for x, total in scan_gradient.backward(loop, given, again, walk_back):
                    x = again.original(x)
                    add_to(totals, x, again.settled(total, x, node))
            elif node in totals and node.op.kind is Kind.LOOP:
                results.setdefault(node.inputs[0], {})[node] = totals[node]
            elif node in totals and node.op.grad:
                y = again.copy(node)
                dy = spectra.checked(y, totals[node])
                for i, x in enumerate(operands(node)):
                    if x in path and (dx := node.op.grad(dy, y, i)) is not None:
                        if node.op is slicing.SLICE:
                            slices.setdefault(x, []).append(dx)
                        else:
                            add_to(totals, x, again.settled(dx, x, node))
    for x in list(slices):  # In a scan's body, the sliced tensor may be outside `nodes`.
        add_slices(x)
