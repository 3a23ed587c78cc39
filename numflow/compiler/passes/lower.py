"""Pruning and lowering: what one run needs, as primitives, writes and checks."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, field
from typing import NamedTuple

from numflow.compiler.passes import counters
from numflow.compiler.passes.expand import PrimitiveGraph, copy
from numflow.compiler.plan import Extent
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.build import apply
from numflow.graph.dtypes import BOOL, INT64
from numflow.graph.graph import Graph
from numflow.graph.node import Node, ancestors, explain, label, operands
from numflow.graph.op import Kind
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.shape import indexing
from numflow.ops.stateful import state


class Request(NamedTuple):
    """A kind of run.

    Attributes:
        dry: It writes no variable and advances no counter.
        draws: If given, it is a part of a run that was cut, and advances exactly these, dry or not.
        side: What such a part does to the side counters.
        by_hook: It is a hook's own run.
        own: If hooks have added to it, how many of the fetches and targets are the caller's.
    """

    graph: Graph
    fetches: tuple[Tensor, ...]
    targets: tuple[Node, ...] = ()
    feeds: tuple[Tensor, ...] = ()
    dry: bool = False
    draws: frozenset[Node] | None = None
    side: counters.Side | None = None
    by_hook: bool = False
    own: tuple[int, int] | None = None


class Write(NamedTuple):
    variable: Tensor
    value: Tensor  # A map or a put, so that its kernel can store straight into the variable.
    when: Tensor | None  # An int64 word: 1 to write.


@dataclass
class Lowered:
    graph: PrimitiveGraph
    fetches: list[Tensor] = field(default_factory=list)
    targets: list[Tensor] = field(default_factory=list)  # Computed, though nothing reads them.
    writes: list[Write] = field(default_factory=list)
    checks: list[Tensor] = field(default_factory=list)
    extents: list[Extent] = field(default_factory=list)


class Pruned:
    """The part of the user's graph that a request needs.

    Attributes:
        nodes: Those needed for a value, an effect or a run-time size.
        running: Those needed for a value or an effect.
        writes: The ops that write each variable.
        sends: The host ops that train, as by giving a gradient to an accumulator.
        trains: Whether it sends, or writes anything but the totals of metrics.
        advancing: The draws whose own counters it advances.
        side: What it does to the side counters. Any other draw repeats the last one.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.fed = {tensor: number for number, tensor in enumerate(request.feeds)}
        for tensor in request.feeds:
            if tensor in request.graph._unfeedable:
                raise InvalidArgumentError(explain(tensor, "is inside a dataset; feed the batch"))
        roots = [*request.fetches, *request.targets]
        self._ends: set[Node] = set()  # For each stream that the run reads: whether it ends.
        self.nodes = ancestors(roots, self.needs)
        if ends := [x for node in self.nodes if node.op is state.IS_LAST for x in node.inputs]:
            self._ends = {x for x in ends if x in self.fed or x.inputs[0] in set(self.nodes)}
            self.nodes = ancestors(roots, self.needs)
        self.running = [node for node in ancestors(roots, self._runs) if node not in self.fed]
        self.writes = {} if request.dry else self._find_writes()
        self.sends = [] if request.dry else [x for x in self.running if x.attrs.get("trains")]
        self._training = [*self.sends]
        self._training += (
            x for v, xs in self.writes.items() if not state.only_measures(v) for x in xs
        )
        self.trains = bool(self._training)
        self.advancing, self.side = set(request.draws or ()), request.side or counters.Side()
        if request.draws is None and not request.dry:
            self.advancing = self._find_advancing()
            self.side = self._find_side()

    @property
    def advance(self) -> int | None:
        """The most that the run adds to the global step, if that is known."""
        total, writes = 0, self.writes.get(self.request.graph.global_step, [])
        if any(node.attrs.get("sets_step") for node in self.sends):
            return None
        if writes and _is_tick(writes[0]):
            return 1
        for write in writes:
            amount = write.inputs[1]
            is_known = amount.op is sources.CONSTANT and amount not in self.fed
            if write.op is state.ASSIGN or not is_known or amount.attrs["value"] < 0:
                return None
            total += int(amount.attrs["value"])
        return total

    def _runs(self, node: Node) -> tuple[Node, ...]:
        return () if node in self.fed else operands(node) + node.controls

    def needs(self, node: Node) -> tuple[Node, ...]:
        if node in self.fed:
            return ()
        lenders = (x for x in node.inputs if None in x.shape or node.op is sources.EXTENT)
        return (*self._runs(node), *lenders, *(x for x in node.inputs if x in self._ends))

    def _find_writes(self) -> dict[Tensor, list[Node]]:
        writes: dict[Tensor, list[Node]] = {}
        for node in self.running:
            if node.op in (state.ASSIGN, state.ASSIGN_ADD, state.ASSIGN_ROWS):
                writes.setdefault(node.inputs[0], []).append(node)
        for variable, nodes in writes.items():  # The user's own way of counting wins.
            writes[variable] = [node for node in nodes if not _is_tick(node)] or nodes
        for variable, (first, *others) in writes.items():
            for other in others:
                if {first.op, other.op} != {state.ASSIGN_ADD}:
                    raise InvalidArgumentError(
                        f"The variable {variable.name!r} is written twice in one run; only "
                        f"assign_add can be repeated.\n  by {label(first)} at {first.origin}"
                        f"\n  by {label(other)} at {other.origin}"
                    )
        return writes

    def _find_advancing(self) -> set[Node]:
        trained = self.request.graph._trained
        trained_now = set(ancestors(self._training, self.needs))
        return {
            node
            for node in self.nodes
            if node.op is state.DRAW and (node in trained_now or node not in trained)
        }

    def _find_side(self) -> counters.Side:
        """What hooks add to a run neither moves a side counter nor resets one."""
        request, own = self.request, set(self.running)
        if request.own:
            roots = (*request.fetches[: request.own[0]], *request.targets[: request.own[1]])
            own.intersection_update(ancestors(roots, self._runs))
        idle = set(request.graph._trained_draws) - self.advancing
        if not own.isdisjoint(self._training):
            steps = self.writes.get(request.graph.global_step, [])
            always_steps = bool(self.advance) and any(len(write.inputs) == 2 for write in steps)
            return counters.Side(resets=bool(idle) and not always_steps and not request.by_hook)
        # A hook that only reads sees the last training draw. Its loops and metrics must move on.
        is_hooks_read = request.by_hook and request.fetches and not self.writes
        return counters.Side(frozenset(() if is_hooks_read else idle & own))


def _is_tick(write: Node) -> bool:
    return "is_tick" in write.attrs


def lower(pruned: Pruned) -> Lowered:
    return _Lowering(pruned).result


class _Lowering:
    def __init__(self, pruned: Pruned) -> None:
        self.pruned, self.graph = pruned, PrimitiveGraph()
        self.result = Lowered(self.graph)
        self.values: dict[Node, Tensor] = {}
        self.slots: dict[str, Tensor] = {}
        for node in pruned.nodes:
            if isinstance(node, Tensor):
                with context.setting(context.SOURCE, node):
                    self.values[node] = self._value(node)
        for node in pruned.running:
            if node.op is state.CHECK:
                with context.setting(context.SOURCE, node):
                    self._check(node)
        for variable, writes in pruned.writes.items():
            with context.setting(context.SOURCE, writes[0]):
                if writes[0].op is state.ASSIGN_ROWS:
                    self._write_rows(writes[0])
                else:
                    self._write(variable, writes)
        if pruned.side.resets:
            with context.setting(context.SOURCE, pruned.request.graph.global_step):
                resets = self._word(counters.RESETS)
                self.result.writes.append(Write(resets, resets + 1, None))
        for node in (*pruned.request.targets, *(x for n in pruned.running for x in n.controls)):
            if node.op.kind is not Kind.EFFECT:
                self.result.targets.append(self.values[node])
        for fetch in pruned.request.fetches:
            with context.setting(context.SOURCE, fetch):
                self.result.fetches.append(self.graph.temporary(self.values[fetch]))

    def _slot(self, variable: Tensor, name: str | None = None) -> Tensor:
        name = name or variable.name
        if name not in self.slots:
            self.slots[name] = self.graph.source(state.VARIABLE, variable, slot=name)
        return self.slots[name]

    def _word(self, name: str) -> Tensor:
        """The int64 scalar of that name in the session's state."""
        return self._slot(self.pruned.request.graph.global_step, name)

    def _value(self, node: Tensor) -> Tensor:
        op = node.op
        if node in self.pruned.fed:
            return self.graph.source(sources.PLACEHOLDER, node, feed=self.pruned.fed[node])
        if op is sources.PLACEHOLDER:
            raise InvalidArgumentError(explain(node, "is needed by this run, but was not fed"))
        if op is state.VARIABLE:
            return self._slot(node)
        if op is state.DRAW:
            return self._draw(node)
        if op is sources.EXTENT:
            return self._extent(node)
        if op is state.IS_LAST:
            return self._is_last(dict(node.attrs["datasets"]), node.inputs)
        # An input that was pruned lends a static shape, and is never read.
        inputs = [
            self.values[x] if x in self.values else self.graph.source(sources.PLACEHOLDER, x)
            for x in node.inputs
        ]
        if op in (state.ASSIGN, state.ASSIGN_ADD):
            return _updated(inputs[0], node, inputs)
        return apply(op, inputs, node.dtype, graph=self.graph, **node.attrs)

    def _draw(self, node: Tensor) -> Tensor:
        request, counter = self.pruned.request, self._slot(node.inputs[0])
        if node in self.pruned.side.draws:
            number, changes = counters.side_draw(node, request.by_hook, self._word)
        elif node in self.pruned.advancing:
            number, changes = counter, {counter: counter + 1}
        else:
            return elementwise.maximum(counter - 1, 0)
        if not request.dry or request.draws is not None:
            self.result.writes += (Write(slot, value, None) for slot, value in changes.items())
        return number

    def _extent(self, node: Tensor) -> Tensor:
        count = node.inputs[0]
        # A count that is not a dataset's is never 0.
        [dataset] = [x for x in ancestors([count]) if x.op is state.DRAW] or [node]
        extent = self.graph.source(sources.EXTENT, node)
        self.result.extents.append(Extent(extent, count, dataset))
        return extent

    def _is_last(self, batches: dict[str, int], streams: tuple[Tensor, ...]) -> Tensor:
        ends = [
            self._slot(draw.inputs[0]) == batches[draw.attrs["path"]] - 1
            for draw in self.pruned.nodes
            if draw in self.pruned.advancing and draw.attrs["path"] in batches
        ]
        ends += [self.values[x] for x in streams if x in self.values]
        return functools.reduce(operator.or_, ends, sources.scalar(False, BOOL, self.graph))

    def _check(self, node: Node) -> None:
        text = node.attrs["message"].rstrip(".").replace("{", "{{").replace("}", "}}")
        ok = elementwise.require(self.values[node.inputs[0]], f"failed: {text}")
        self.result.checks.append(ok)

    def _write_rows(self, write: Node) -> None:
        slot = self._slot(write.inputs[0])
        rows, indices, *predicate = (self.values[x] for x in write.inputs[1:])
        value = indexing.put(self.graph.temporary(rows), self.graph.temporary(indices), slot)
        when = predicate[0].astype(INT64) if predicate else None
        self.result.writes.append(Write(slot, value, when))

    def _write(self, variable: Tensor, writes: list[Node]) -> None:
        inputs = {node: [self.values[x] for x in node.inputs] for node in writes}
        when = None
        # A lone predicate skips the work, as do those of ticks; several others become selections.
        if len(writes) == 1 or _is_tick(writes[0]):
            predicates = [given[2] for given in inputs.values() if len(given) > 2]
            if len(predicates) == len(writes):
                when = functools.reduce(operator.or_, predicates).astype(INT64)
            writes, inputs = writes[:1], {writes[0]: inputs[writes[0]][:2]}
        value = functools.reduce(
            lambda old, node: _updated(old, node, inputs[node]), writes, self.values[variable]
        )
        value = value if value.op.kind is Kind.MAP else copy(value)
        self.result.writes.append(Write(self._slot(variable), value, when))


def _updated(old: Tensor, write: Node, inputs: list[Tensor]) -> Tensor:
    _, amount, *predicate = inputs
    new = amount if write.op is state.ASSIGN else old + amount
    return elementwise.where(predicate[0], new, old) if predicate else new
