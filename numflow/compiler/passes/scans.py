"""Scans as stages that repeat.

To the graph around it, a scan is one call that reads what its body uses. The body is fused and
arranged as a small run of its own, whose variables are the carries.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from numflow.compiler.passes.expand import copy
from numflow.compiler.passes.fuse import fuse
from numflow.compiler.passes.lower import Lowered, Request, Write
from numflow.compiler.passes.order import arrange
from numflow.compiler.plan import Call, Order, Stage
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.build import apply
from numflow.graph.node import Node, ancestors, explain, operands, written_by_user
from numflow.graph.op import Kind
from numflow.graph.tensor import Tensor
from numflow.ops.control import scan_nodes
from numflow.ops.shape import indexing

Part = Call[Tensor] | Stage[Tensor]


def refuse_insiders(request: Request) -> None:
    for node in *request.fetches, *request.targets, *request.feeds:
        if node.scans:  # If it is a group, one of its members says more.
            culprit = next(x for x in ancestors([node], lambda x: x.controls) if x.scans)
            raise InvalidArgumentError(explain(culprit, scan_nodes.ESCAPED))


class Scans:
    """Cuts each body loose from the graph around it. That changes the nodes of `lowered`."""

    def __init__(self, lowered: Lowered) -> None:
        self._graph = lowered.graph
        self._parts: dict[Tensor, scan_nodes.Parts] = {}
        self._values: dict[Tensor, Tensor] = {}  # For each result, what it keeps of the body.
        # A body's own checks are among its scan's inputs.
        lowered.checks = [x for x in lowered.checks if not x.scans]
        lowered.targets = [x for x in lowered.targets if not x.scans]
        nodes = [x for x in self._graph.layouts if x.op.kind is Kind.LOOP]
        for scan in nodes:  # Inner ones come first.
            if scan.op is scan_nodes.SCAN:
                with context.setting(context.SOURCE, scan):
                    self._cut(scan, [x for x in nodes if x.inputs[0] is scan])

    def _cut(self, scan: Tensor, results: list[Tensor]) -> None:
        parts = scan_nodes.parts(scan)
        used = dict.fromkeys(parts.firsts)

        def is_inside(x: Node) -> bool:
            return scan.attrs["scan"] in x.scans

        def from_inside(x: Tensor) -> Tensor:
            if is_inside(x) or x.op.kind is Kind.SOURCE:
                return x
            x = (
                x.inputs[0] if x.op is scan_nodes.CAPTURED else x
            )  # Copies of a scan share some nodes.
            used[x] = None
            return apply(scan_nodes.CAPTURED, [x], x.dtype)

        nexts, checks = (tuple(map(from_inside, xs)) for xs in (parts.nexts, parts.checks))
        values = {result: from_inside(result.inputs[1]) for result in results}
        roots = [*nexts, *checks, *values.values()]
        for node in ancestors(roots, lambda x: operands(x) if is_inside(x) else ()):
            if is_inside(node):
                read = tuple(map(from_inside, operands(node)))
                node.inputs = read + node.inputs[len(read) :]
        self._parts[scan] = parts._replace(nexts=nexts, checks=checks)
        self._values |= values
        scan.inputs = tuple(used)

    def spell_out(self, stages: Sequence[Stage[Tensor]]) -> tuple[Stage[Tensor], ...]:
        """`stages`, with a stage in place of the calls of each scan and of its results."""
        results = [c.node for stage in stages for c in stage.calls() if c.node in self._values]

        def spelt(part: Part) -> Iterable[Part]:
            if isinstance(part, Stage) or part.kind is not Kind.LOOP:
                return [part]
            if part.node.op is not scan_nodes.SCAN:
                return []
            with context.setting(context.SOURCE, part.node):
                return [self._stage(part.node, [x for x in results if x.inputs[0] is part.node])]

        bodies = (tuple(new for part in stage.body for new in spelt(part)) for stage in stages)
        return tuple(dataclasses.replace(s, body=b) for s, b in zip(stages, bodies, strict=True))

    def _stage(self, scan: Tensor, results: list[Tensor]) -> Stage[Tensor]:
        graph, parts, origin = self._graph, self._parts[scan], (written_by_user(scan),)

        def move(value: Tensor, target: Tensor) -> Call[Tensor]:
            return Call(Kind.MAP, target, operands=(value,), outputs=(target,), sources=origin)

        def arranged(body: Lowered) -> list[Part]:
            stages = self.spell_out(arrange(fuse(body), graph.layouts))
            return [  # A carry is no state, so its write is no commit.
                Stage(Order.SERIAL, stage.body) if stage.order is Order.COMMIT else stage
                for stage in stages
            ]

        count, *writes = (
            Write(carry, value if value.op.kind is Kind.MAP else copy(value), None)
            for carry, value in zip(parts.carries, parts.nexts, strict=True)
        )
        values = {x: graph.dense(self._values[x]) for x in results if x.op is scan_nodes.STACKED}
        before: list[Part] = []  # What is kept of a carry, before the step overwrites it.
        after: list[Part] = []
        for x, value in values.items():
            node = indexing.put(value, count.variable, x)
            put = Call(Kind.SCATTER, node, operands(node), outputs=(x,), sources=origin)
            (before if graph.layouts[value].base.op is scan_nodes.CARRY else after).append(put)
        body = Lowered(graph, fetches=[*values.values()], writes=writes, checks=[*parts.checks])
        step = *before, *arranged(body), *after, *arranged(Lowered(graph, writes=[count]))
        start = map(move, parts.firsts, parts.carries)
        end = (move(self._values[x], x) for x in results if x.op is scan_nodes.FINAL)
        return Stage(Order.SERIAL, (*start, Stage(Order.SERIAL, step, over=parts.steps), *end))
