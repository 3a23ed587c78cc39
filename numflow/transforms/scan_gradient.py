"""The gradient of a scan, which is a second scan that runs in the other direction."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

from numflow.errors import InvalidArgumentError
from numflow.graph.build import substitute
from numflow.graph.core import Node, Tensor, operands
from numflow.graph.dtypes import FLOAT64
from numflow.graph.op import Kind
from numflow.graph.walk import ancestors, explain
from numflow.ops.control import scan, scan_nodes
from numflow.ops.math import elementwise
from numflow.ops.shape import filling, indexing
from numflow.transforms.gradient_path import add_to, between

_SHORT_SCAN = 2048  # Up to this many steps, gradients can be summed one by one in float32.


def _backward_loop(node: Tensor) -> tuple[scan_nodes.Builder, Callable[[Tensor], Tensor]]:
    """A loop that retraces the steps of `node`, and a function for its current row of a stack."""
    forward = scan_nodes.parts(node)
    if node.op is scan_nodes.SCAN:
        loop = scan_nodes.Builder(forward.steps, not node.attrs["reverse"])
        return loop, loop.row
    if not forward.steps.ndim:
        complaint = "has a gradient only if it is given max_steps; or else use nf.stop_gradient"
        raise InvalidArgumentError(explain(node, complaint))
    if forward.steps.shape == (1,):  # A branch's gradient need not wait for the branch.
        loop = scan_nodes.Builder(forward.steps, False, forward.firsts[1])
        return loop, lambda x: scan_nodes.enter(x, loop.step)[0]
    made = scan_nodes.final(node, forward.carries[2])
    loop = scan_nodes.Builder(forward.steps, False, made > 0)
    left = made - 1 - loop.count
    loop.nexts[loop.flag] = left > 0
    position = elementwise.maximum(left, 0)  # Under `vmap`, a row may have finished already.
    return loop, lambda x: indexing.gather(x, position)


def backward(
    node: Tensor,
    gradients: Mapping[Tensor, Tensor],
    path: Container[Tensor],
    walk_back: Callable[[list[Tensor], Container[Tensor], dict[Tensor, Tensor]], None],
) -> list[tuple[Tensor, Tensor]]:
    """The gradients for the tensors on `path` that the scan `node` uses, as (tensor, gradient).

    Args:
        gradients: The gradients for the scan's results.
        walk_back: The reverse walk, which differentiates the body. The body may hold more scans.
    """
    forward = scan_nodes.parts(node)
    firsts, nexts = (dict(zip(forward.carries, xs, strict=True)) for xs in forward[2:4])

    def is_inside(x: Node) -> bool:
        return bool(x.scans - node.scans)

    def edges(x: Node) -> Sequence[Node]:
        if isinstance(x, Tensor) and x in nexts:
            return [nexts[x]]
        return operands(x) if is_inside(x) else ()

    nodes = ancestors([result.inputs[1] for result in gradients], edges)
    carries = [x for x in nodes if isinstance(x, Tensor) and x in nexts and x.dtype.kind == "f"]
    outer = [x for x in nodes if isinstance(x, Tensor) and x in path and not is_inside(x)]
    body = between({*carries, *outer}, nodes)
    # The gradients for the steps' rows of `xs` are stacked. All others are summed over the steps.
    step = forward.carries[0]
    rows = [x for x in body if x.op is indexing.GATHER and x.inputs[1] is step]
    rows = [x for x in rows if not is_inside(x.inputs[0])]

    loop, row = _backward_loop(node)
    totals: dict[Tensor, Tensor] = {}
    lasts: dict[Tensor, Tensor] = {}
    for result, gradient in gradients.items():
        if result.op is scan_nodes.FINAL:
            add_to(lasts, result.inputs[1], gradient)
        elif result.inputs[1] in body:
            add_to(totals, result.inputs[1], row(gradient))
    passed = {x: loop.carry(lasts[x] if x in lasts else filling.zeros_like(x)) for x in carries}
    for x in carries:
        if nexts[x] in body:
            add_to(totals, nexts[x], passed[x])
    ends = {*outer, *rows}
    walk_back([x for x in body if x not in ends], body, totals)

    length = forward.steps.shape[0]
    is_long = length is None or length > _SHORT_SCAN
    sums = {
        x: loop.carry(filling.zeros_like(x, FLOAT64 if is_long else x.dtype))
        for x in outer
        if x in totals
    }
    rows = [x for x in rows if x in totals]
    results = [totals[x] if x in totals else filling.zeros_like(x) for x in carries]
    results += [*(total + totals[x] for x, total in sums.items()), *(totals[x] for x in rows)]
    # The forward scan keeps each step's carries and products; the rest is computed again.
    products = [x for x in nodes if x.op.kind is Kind.MATMUL and x.scans == step.scans]
    kept = [*forward.carries[1:], *([] if node.scans else products)]
    saved = {x: row(scan_nodes.stacked(node, x)) for x in kept if isinstance(x, Tensor)}
    results = substitute(results, saved | {step: loop.step}, lambda x: step.scans <= x.scans)
    loop.nexts |= zip([*passed.values(), *sums.values()], results, strict=False)
    outputs = results[len(passed) + len(sums) :]
    back = loop.close(outputs, scan.step_checks(loop, results))
    return [
        *((firsts[x], scan_nodes.final(back, passed[x])) for x in carries if firsts[x] in path),
        *((x, scan_nodes.final(back, total).astype(x.dtype)) for x, total in sums.items()),
        *((x.inputs[0], scan_nodes.stacked(back, dx)) for x, dx in zip(rows, outputs, strict=True)),
    ]
