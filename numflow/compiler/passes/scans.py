"""Compiles each scan or `while` into a stage that repeats.

To the graph around it, a scan is one call that reads what its body uses. The body is fused and
arranged as a small run of its own, whose variables are the carries.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from numflow.compiler.passes.expand import copy
from numflow.compiler.passes.fusion.fuse import copy_call, fuse
from numflow.compiler.passes.lower import Lowered
from numflow.compiler.passes.order import arrange
from numflow.compiler.passes.writes import Write
from numflow.compiler.plan import Call, Order, Stage, Value
from numflow.compiler.request import Request
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.build import apply
from numflow.graph.core import Node, Tensor, operands
from numflow.graph.dtypes import INT64
from numflow.graph.op import Kind
from numflow.graph.walk import ancestors, explain
from numflow.ops import sources
from numflow.ops.control import scan_nodes
from numflow.ops.shape import indexing

_StagePart = Call[Value] | Stage[Value]


def refuse_insiders(request: Request) -> None:
    """Raises if `request` fetches, runs or feeds a node that is inside the body of a scan."""
    for node in *request.fetches, *request.targets, *request.feeds:
        if node.scans:  # For a group, the message names the member that is inside.
            culprit = next(x for x in ancestors([node], lambda x: x.controls) if x.scans)
            raise InvalidArgumentError(explain(culprit, scan_nodes.ESCAPED))


class Scans:
    """The scans of a lowered run.

    Creating it detaches each body from the graph around it, so that fusion treats the two apart.
    That rewrites the inputs of nodes in the compiler's graph in place.
    """

    def __init__(self, lowered: Lowered) -> None:
        self._graph = lowered.graph
        self._parts: dict[Tensor, scan_nodes.Parts] = {}
        self._values: dict[Tensor, Tensor] = {}  # The body's tensor behind each result.
        # A body's own checks are among its scan's inputs.
        lowered.checks = [x for x in lowered.checks if not x.scans]
        lowered.targets = [x for x in lowered.targets if not x.scans]
        nodes = [x for x in self._graph.layouts if x.op.kind is Kind.LOOP]
        for scan in nodes:  # Inner ones come first.
            if scan_nodes.is_loop(scan):
                with context.setting(context.SOURCE, scan):
                    self._detach(scan, [x for x in nodes if x.inputs[0] is scan])
        self._tensors = {self._graph.value(x): x for x in nodes}

    def _detach(self, scan: Tensor, results: list[Tensor]) -> None:
        parts = scan_nodes.parts(scan)
        used = dict.fromkeys(parts.firsts)

        def is_inside(x: Node) -> bool:
            return scan.attrs["scan"] in x.scans

        def from_inside(x: Tensor) -> Tensor:
            if is_inside(x) or x.op.kind is Kind.SOURCE:
                return x
            if x.op is scan_nodes.CAPTURED:  # Copies of a scan share some nodes.
                x = x.inputs[0]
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

    def insert_stages(self, stages: Sequence[Stage[Value]]) -> tuple[Stage[Value], ...]:
        """`stages`, with a stage in place of the calls of each scan and of its results."""
        loops = (self._tensors[c.node] for s in stages for c in s.calls() if c.kind is Kind.LOOP)
        results = [x for x in loops if x in self._values]

        def replaced(part: _StagePart) -> Iterable[_StagePart]:
            if isinstance(part, Stage) or part.kind is not Kind.LOOP:
                return [part]
            if not scan_nodes.is_loop(scan := self._tensors[part.node]):
                return []
            with context.setting(context.SOURCE, scan):
                return [self._stage(scan, [x for x in results if x.inputs[0] is scan])]

        bodies = (tuple(new for part in stage.body for new in replaced(part)) for stage in stages)
        return tuple(dataclasses.replace(s, body=b) for s, b in zip(stages, bodies, strict=True))

    def _stage(self, scan: Tensor, results: list[Tensor]) -> Stage[Value]:
        """The stage that sets the carries, repeats the body, and copies out the final carries."""
        graph, parts, origin = self._graph, self._parts[scan], self._graph.values([scan])

        def move(value: Tensor, target: Tensor) -> Call[Value]:
            return dataclasses.replace(copy_call(graph, value, target), sources=origin)

        def arranged(body: Lowered) -> list[_StagePart]:
            stages = self.insert_stages(arrange(fuse(body)))
            return [  # A carry is a temporary, so writing it is not a commit.
                Stage(Order.SERIAL, stage.body) if stage.order is Order.COMMIT else stage
                for stage in stages
            ]

        count, *writes = (
            Write(carry, value if value.op.kind is Kind.MAP else copy(value), None)
            for carry, value in zip(parts.carries, parts.nexts, strict=True)
        )
        values = {x: graph.dense(self._values[x]) for x in results if x.op is scan_nodes.STACKED}
        before: list[_StagePart] = []  # Stack a carry before the step overwrites it.
        after: list[_StagePart] = []
        for x, value in values.items():
            node, out = graph.values([indexing.put(value, count.variable, x), x])
            put = Call(Kind.SCATTER, node, node.inputs[:2], outputs=(out,), sources=origin)
            (before if graph.layouts[value].base.op is scan_nodes.CARRY else after).append(put)
        body = Lowered(graph, fetches=[*values.values()], writes=writes, checks=[*parts.checks])
        step = *before, *arranged(body), *after
        advance = arranged(Lowered(graph, writes=[count]))
        start = map(move, parts.firsts, parts.carries)
        end = (move(self._values[x], x) for x in results if x.op is scan_nodes.FINAL)
        if scan.op is scan_nodes.SCAN:
            repeated = Stage(Order.SERIAL, (*step, *advance), over=graph.value(parts.steps))
            return Stage(Order.SERIAL, (*start, repeated, *end))
        decision = _decision(scan, parts)
        test, when = arranged(Lowered(graph, writes=[decision])), graph.value(decision.variable)
        if parts.steps.shape == (1,):  # Only a saved model can ask for the step's last number.
            is_read = any(self._values[x] is count.variable for x in results)
            repeated = Stage(Order.IF, (*step, *advance * is_read), ((when, 1),))
        else:
            repeated = Stage(Order.WHILE, (*step, *advance, *test), ((when, 1),))
        return Stage(Order.SERIAL, (*start, *test, repeated, *end))


def _decision(loop: Tensor, parts: scan_nodes.Parts) -> Write:
    """The write of the int64 predicate that says whether a `while` makes another step."""
    step, goes_on = parts.carries[:2]
    if parts.steps.ndim:
        goes_on &= step < sources.size_of(parts.steps, 0)
    predicate = apply(scan_nodes.CARRY, [step], INT64, scan=loop.attrs["scan"], number=-1)
    return Write(predicate, goes_on.astype(INT64), None)
