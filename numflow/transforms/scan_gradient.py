"""The gradient of a scan, which is a second scan that runs in the other direction."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

from numflow.errors import InvalidArgumentError
from numflow.graph.build import substitute
from numflow.graph.core import Node, Tensor, operands
from numflow.graph.op import Kind
from numflow.graph.walk import ancestors, explain
from numflow.ops.control import scan, scan_nodes
from numflow.ops.control.recomputing import REMAT
from numflow.ops.math import elementwise, scalars
from numflow.ops.shape import filling, indexing
from numflow.transforms.gradient_path import add_to, between
from numflow.transforms.scan_sums import StepSums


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

    rows, outer = ([x for x in xs if x in totals] for xs in (rows, outer))
    results = [totals[x] if x in totals else filling.zeros_like(x) for x in carries]
    results += [totals[x] for x in (*rows, *outer)]
    own = [x for x in nodes if isinstance(x, Tensor) and x.scans == step.scans]
    kept = [*forward.carries[1:], *([] if node.scans else _worth_keeping(own, carries))]
    saved = {x: row(scan_nodes.stacked(node, x)) for x in kept}
    results = substitute(results, saved | {step: loop.step}, lambda x: step.scans <= x.scans)
    loop.nexts |= zip(passed.values(), results, strict=False)
    outputs = results[len(passed) :][: len(rows)]
    terms = dict(zip(outer, results[len(passed) + len(rows) :], strict=True))
    widest = 0 if any(map(_saves_memory, filter(is_inside, nodes))) else scan.widest_stack(own)
    room = [(*x.shape[:-1], widest) for x in carries if widest]
    sums = StepSums(loop, terms, outputs, room)
    back = loop.close([*sums.outputs], scan.step_checks(loop, results))
    return [
        *((firsts[x], scan_nodes.final(back, passed[x])) for x in carries if firsts[x] in path),
        *sums.totals(back),
        *((x.inputs[0], scan_nodes.stacked(back, dx)) for x, dx in zip(rows, outputs, strict=True)),
    ]


def _saves_memory(node: Node) -> bool:
    """Whether `node` belongs to a part of a step whose intermediate values are not to be kept."""
    return node.op.kind is Kind.LOOP or node.op is REMAT


def _worth_keeping(step: Sequence[Tensor], carries: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that the forward scan may keep, besides its carries. The rest are recomputed.

    They are the products, and gates: sigmoids and tanhs that follow a product, and whose gradients
    need only their results. A product is stacked only if the backward scan still reads it.
    """
    kept = [x for x in step if x.op.kind is Kind.MATMUL]
    after_product, usual_shapes = set(kept), {x.shape for x in (*kept, *carries)}
    for x in sorted(step, key=lambda x: x.index):
        if not after_product.isdisjoint(operands(x)):
            if x.op in (scalars.SIGMOID, scalars.TANH) and x.shape in usual_shapes:
                kept.append(x)
            else:
                after_product.add(x)
    return kept
