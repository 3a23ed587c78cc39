"""Batches a `while` whose test differs between the examples, as a branch of a `cond` may.

The loop goes on for as long as any example does, and the carries of the others stay as they are.
An example that has stopped must fail no check, and put no NaN into a gradient. So in each step it
repeats the work of one that goes on, on that one's values, and its results are dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numflow.graph.build import substitute
from numflow.graph.core import Node, Tensor, operands
from numflow.graph.walk import ancestors, predecessors
from numflow.ops import batching, sources
from numflow.ops.control import scan_nodes
from numflow.ops.math import elementwise, reductions
from numflow.ops.shape import indexing, padding, views


def rebuild(batcher: Any, node: Node, results: Sequence[Any]) -> dict[Node, Tensor]:
    """The replacements of the loop `node` and of its `results`, for the `Batcher` `batcher`."""
    old = scan_nodes.parts(node)
    firsts = [batcher.full(x) for x in old.firsts[1:]]
    loop = scan_nodes.Builder(batcher.result(old.steps), False, reductions.any(firsts[0]))
    carries = dict(zip(old.carries[1:], map(loop.carry, firsts), strict=True))
    goes_on = carries[old.carries[1]]
    some = reductions.argmax(padding.bordered(goes_on, ((0, 1),)))  # The batch may be empty.
    lender = batcher.example(elementwise.where(goes_on, sources.positions(goes_on, 0), some))

    def is_inside(x: Node) -> bool:
        return bool(x.scans - node.scans)

    def is_outer_batch(x: Tensor) -> bool:
        return not is_inside(x) and batcher.is_batched(x)

    def borrowed(batch: Tensor) -> Tensor:
        return indexing.gather(batcher.shared(batch), lender)

    stacks = [x for x in results if x.op is scan_nodes.STACKED]
    roots = [*old.nexts[1:], *old.checks, *(x.inputs[1] for x in stacks)]
    body: list[Any] = ancestors(roots, lambda x: predecessors(x) if is_inside(x) else ())
    # Where a step reads one row of an outer tensor, it borrows that row and not the whole tensor.
    for x in reversed(body):
        if is_inside(x) and x.op in (indexing.GATHER, indexing.TAKE) and not x.attrs["axis"]:
            table, indices = x.inputs
            while table.op is scan_nodes.ENTER:
                table = table.inputs[0]
            if is_outer_batch(table):
                rows = indexing.checked(scan_nodes.enter(indices, old.carries[0]), table, 0)
                rows += lender * sources.size_of(table, 0)
                merged = batcher.shared(batching.merge(batcher.result(table)))
                roots = substitute(roots, {x: indexing.gather(merged, rows)}, is_inside)

    outer = (x for y in body if is_inside(y) for x in operands(y) if is_outer_batch(x))
    changes = {x: borrowed(batcher.result(x)) for x in dict.fromkeys(outer)}
    changes |= {x: borrowed(carry) for x, carry in carries.items()}
    changes |= {old.carries[0]: batcher.shared(loop.step)}
    roots = substitute(roots, changes, is_inside)
    batcher.rebuild(roots)

    remaining = iter(roots)
    for carry, new in zip(carries.values(), remaining, strict=False):
        is_changed = views.expand_dims(goes_on, range(1, carry.ndim))
        loop.nexts[carry] = elementwise.where(is_changed, batcher.full(new), carry)
    loop.nexts[loop.flag] = reductions.any(loop.nexts[goes_on])
    checks = [batcher.result(next(remaining)) for _ in old.checks]
    outputs = [
        batcher.full(new) if batcher.is_batched(x) else batcher.result(new)
        for x, new in zip(stacks, remaining, strict=True)
    ]
    closed = loop.close(outputs, checks)
    found: dict[Node, Tensor] = {node: closed}
    for x, output in zip(stacks, outputs, strict=True):
        stack = scan_nodes.stacked(closed, output)
        found[x] = views.swapaxes(stack, 0, 1) if batcher.is_batched(x) else stack
    for x in results:
        if x.op is scan_nodes.FINAL:
            found[x] = scan_nodes.final(closed, carries[x.inputs[1]])
    return found
