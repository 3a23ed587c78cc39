"""Lowering: rebuilds a pruned run in the compiler's graph, as primitives, writes and checks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from numflow.compiler.passes import draws, writes
from numflow.compiler.passes.expand import Offers, PrimitiveGraph
from numflow.compiler.passes.output_layers import OutputLayers
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.passes.recompute import Recomputation
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.build import apply
from numflow.graph.core import Node, Tensor
from numflow.graph.op import Effect, Kind
from numflow.graph.walk import ancestors, explain
from numflow.ops import sources
from numflow.ops.control import scan_nodes
from numflow.ops.math import elementwise
from numflow.ops.stateful import state


@dataclass
class Lowered:
    """A run in the compiler's graph: the roots from which fusion works back.

    Attributes:
        targets: Tensors that are computed although nothing reads them.
        checks: The `require` nodes that must run.
    """

    graph: PrimitiveGraph
    fetches: list[Tensor] = field(default_factory=list)
    targets: list[Tensor] = field(default_factory=list)
    writes: list[writes.Write] = field(default_factory=list)
    checks: list[Tensor] = field(default_factory=list)
    batch_sizes: list[draws.Batch] = field(default_factory=list)


def lower(run: Pruned, offers: Offers) -> Lowered:
    """Lowers `run`. Each new node has as its `source` the user's node that it stands for."""
    graph, request = PrimitiveGraph(offers, run.numbers), run.request
    result = Lowered(graph)
    values: dict[Node, Tensor] = {}
    while_steps = {x.inputs[1] for x in run.nodes if x.op is scan_nodes.WHILE}
    again = Recomputation(run.nodes, run.fed)
    output_layers = OutputLayers(run, graph)

    def add_values(nodes: Iterable[Node]) -> None:
        for node in nodes:
            if isinstance(node, Tensor) and node not in values:
                with context.setting(context.SOURCE, node):
                    values[node] = _value(node, run, values, result, again)
                    output_layers.substitute(node, values, add_values)
                if node in while_steps:
                    graph.while_steps[node.attrs["scan"]] = values[node]

    # A node fuses into its earliest user. With the checks first, a gradient that is checked fuses
    # into its check and not into its update, which can then still write in place.
    checks = [x for x in run.running if x.op.kind is Kind.EFFECT and x.op.effect is Effect.CHECK]
    has_scans = any(x.scans for x in run.nodes)  # A scan must follow all that its results read.
    add_values(run.nodes if has_scans else ancestors(checks, run.needs))
    for node in checks:
        with context.setting(context.SOURCE, node):
            text = node.attrs["message"].rstrip(".").replace("{", "{{").replace("}", "}}")
            result.checks.append(elementwise.require(values[node.inputs[0]], f"failed: {text}"))
    add_values(run.nodes)
    for nodes in run.writes.values():
        with context.setting(context.SOURCE, nodes[0]):
            result.writes.append(writes.lower(graph, nodes, values))
    if run.side.resets:
        with context.setting(context.SOURCE, request.graph.global_step):
            result.writes.append(draws.reset_side_counters(graph, run))
    for node in (*request.targets, *(x for n in run.running for x in n.controls)):
        if node.op.kind is not Kind.EFFECT:
            result.targets.append(values[node])
    for fetch in request.fetches:
        with context.setting(context.SOURCE, fetch):
            result.fetches.append(graph.temporary(values[fetch]))
    return result


def _value(
    node: Tensor, run: Pruned, values: dict[Node, Tensor], result: Lowered, again: Recomputation
) -> Tensor:
    """Lowers one tensor, and adds to `result` any write or batch size that it brings."""
    op, graph = node.op, result.graph
    if node in run.fed:
        return graph.source(sources.PLACEHOLDER, node, feed=run.fed[node])
    if op is sources.PLACEHOLDER:
        raise InvalidArgumentError(explain(node, "is needed by this run, but was not fed"))
    if op is state.VARIABLE:
        return graph.slot(node)
    if op is sources.CONSTANT:
        return graph.constant(node)
    if op is sources.BATCH_RANGE:
        result.batch_sizes.append(draws.batch_size(graph, node))
        return result.batch_sizes[-1].node
    if op.effect is Effect.DRAW:
        number, advances = draws.number(graph, run, node)
        result.writes += advances
        return number
    if op.effect is Effect.READ_POSITION:
        return draws.is_last(graph, run, node, values)
    # An input that was pruned is a shape input with a static shape, so it is never read.
    inputs = [
        again.read(node, x, values) if x in values else graph.source(sources.PLACEHOLDER, x)
        for x in node.inputs
    ]
    if op.effect is Effect.WRITE:
        return writes.new_value(inputs[0], node, inputs)
    return apply(op, inputs, node.dtype, graph=graph, **node.attrs)
