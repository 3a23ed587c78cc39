"""Fusion: turns groups of nodes into calls, and decides which calls write variables in place."""

from __future__ import annotations

import collections
from dataclasses import replace
from typing import NamedTuple

from numflow.compiler.kernel import Formula, Instruction
from numflow.compiler.passes.expand import PrimitiveGraph
from numflow.compiler.passes.fusion.folds import fuse_folds
from numflow.compiler.passes.fusion.groups import Group, are_exclusive, group_nodes, kept_by
from numflow.compiler.passes.lower import Lowered
from numflow.compiler.passes.writes import Write
from numflow.compiler.plan import Call, Value
from numflow.graph import context
from numflow.graph.core import Tensor, operands
from numflow.graph.op import Kind
from numflow.ops import sources
from numflow.ops.linalg import matmul
from numflow.ops.math import scalars
from numflow.ops.shape import indexing, updates, views

_COMBINE = {"sum": scalars.ADD, "prod": scalars.MULTIPLY}
_COMBINE |= {"max": scalars.MAXIMUM, "min": scalars.MINIMUM}


class Guarded(NamedTuple):
    """A call, and the int64 flag that must be 1 for it to run, if it has one."""

    call: Call[Value]
    when: Value | None


class Fused(NamedTuple):
    """The calls of a run, in three groups that run in this order.

    Attributes:
        compute: The calls that write only temporaries, in a valid order.
        updates: The calls that compute variables' new values and store them in place.
        copies: The calls that copy or scatter values computed earlier into variables.
    """

    compute: list[Guarded]
    updates: list[Guarded]
    copies: list[Guarded]


def fuse(lowered: Lowered) -> Fused:
    """The calls for `lowered`. A write is in place if no other update reads the old value."""
    groups = fuse_folds(group_nodes(lowered), kept_by(lowered), lowered.graph)
    last = {k for k in groups if k.writes and not k.feeds_others and not _checks(k)}
    readers: dict[Tensor, list[Group]] = collections.defaultdict(list)
    for group in last:
        for base in group.reads:
            readers[base].append(group)
    fused, graph = Fused([], [], []), lowered.graph

    def guarded(call: Call[Value], when: Tensor | None) -> Guarded:
        return Guarded(call, None if when is None else graph.value(when))

    for group in groups:
        if group.writes and (core := group.core) is not None and core.op is indexing.PUT:
            [call] = _calls(group, group.writes, lowered)
            fused.copies.append(guarded(call, group.when))
            continue
        in_place = []
        for write in group.writes:
            variable = write.variable
            has_other_reader = any(
                other is not group and not are_exclusive(other, group)
                for other in readers[variable]
            )
            is_safe = not has_other_reader and variable not in group.reads_apart
            if group in last and is_safe and write.when is group.when:
                in_place.append(write)
            else:
                group.stored[write.value] = None
                fused.copies.append(guarded(copy_call(graph, write.value, variable), write.when))
        calls = _calls(group, in_place, lowered)
        (fused.updates if in_place else fused.compute).extend(
            guarded(call, group.when) for call in calls
        )
    return fused


def _checks(group: Group) -> tuple[Tensor, ...]:
    return tuple(node for node in reversed(group.nodes) if node.op is scalars.REQUIRE)


def copy_call(graph: PrimitiveGraph, source: Tensor, destination: Tensor) -> Call[Value]:
    """The call that copies `source` to `destination`."""
    x, y = graph.values([source, destination])
    return Call(Kind.MAP, y, operands=(x,), outputs=(y,), sources=(y,))


def _addition(graph: PrimitiveGraph, source: Tensor, destination: Tensor) -> Call[Value]:
    add = scalars.routine(scalars.ADD, source.dtype, source.dtype)
    formula = Formula((Instruction(scalars.ADD.name, source.dtype.name, (0, 1), add),), (2,))
    call = copy_call(graph, source, destination)
    return replace(call, formula=formula, operands=(*call.outputs, *call.operands))


def _calls(group: Group, in_place: list[Write], lowered: Lowered) -> list[Call[Value]]:
    """The calls for `group`: one for each piece of a join, and otherwise a single call."""
    core, graph = group.core, lowered.graph
    if core is not None and core.op.kind is Kind.COMPOSITE:
        given, made = graph.values(operands(core)), graph.values(group.stored)
        return [Call(Kind.COMPOSITE, made[0], given, outputs=made, sources=(graph.value(core),))]
    if core is not None and core.op.kind is Kind.JOIN:
        first, *others = graph.pieces[core]
        later = _addition if core.op.adds else copy_call
        return [copy_call(graph, *first), *(later(graph, *piece) for piece in others)]
    if core is not None and core.op is updates.UPDATE:
        given, out = graph.values(core.inputs[:2]), graph.value(core)
        scatter = Call(Kind.SCATTER, out, given, outputs=(out,), sources=(out,))
        return [copy_call(graph, core.inputs[2], core), scatter]
    results = [*group.stored, *(write.value for write in in_place)]
    formula, read = _formula(group, results, graph)
    node, inputs = (group.nodes[0], ()) if core is None else (core, operands(core))
    outputs = *group.stored, *(write.variable for write in in_place)
    if node.op.kind is Kind.REDUCE:
        inputs, outputs = (), tuple(_with_folded_axes(x, x, node) for x in outputs)
    if matmul.is_tall(node):  # The call works on views whose leading axes are merged.
        with context.setting(context.SOURCE, node):
            inputs = matmul.tall(inputs[0]), inputs[1]
            read, outputs = tuple(map(_flat, read)), tuple(map(matmul.tall, outputs))
            node = inputs[0] @ inputs[1]
    call = Call(
        Kind.MAP if core is None else core.op.kind,
        graph.value(node),
        graph.values(inputs),
        formula,
        graph.values(read),
        graph.values(outputs),
        graph.values(_checks(group)),
        graph.values(reversed(group.nodes)),
    )
    return [call]


def _flat(x: Tensor) -> Tensor:
    is_one_row = set(x.shape[:-1]) <= {1}
    return views.squeeze(x, range(x.ndim - 1)) if is_one_row else matmul.tall(x)


def _with_folded_axes(x: Tensor, reader: Tensor, fold: Tensor) -> Tensor:
    """`x`, with the axes of size 1 that `fold` keeps, if `reader` is in its kernel without them."""
    if fold.op.kind is not Kind.REDUCE or reader.ndim == fold.ndim or not (x.ndim or x is reader):
        return x
    with context.setting(context.SOURCE, reader):
        return views.expand_dims(x, range(reader.ndim - fold.ndim, 0))


def _instruction(node: Tensor, arguments: tuple[int, ...]) -> Instruction:
    routine = None
    if node.op.kind is Kind.REDUCE:
        routine = scalars.routine(_COMBINE[node.op.name], node.dtype, node.dtype)
    elif node.op.rule:
        routine = scalars.routine(node.op, *(x.dtype for x in node.inputs), **node.attrs)
    return Instruction(node.op.name, node.dtype.name, arguments, routine)


def _formula(
    group: Group, results: list[Tensor], graph: PrimitiveGraph
) -> tuple[Formula, tuple[Tensor, ...]]:
    """The formula that computes `results` in `group`, and the operands that it reads."""
    nodes = [x for x in reversed(group.nodes) if x.op.kind in (Kind.MAP, Kind.REDUCE)]
    inside, core = set(nodes), nodes[0] if group.core is None else group.core
    read = [] if core in inside else [core]
    first, numbers = len(read), dict.fromkeys(read, 0)
    slots: dict[tuple[Tensor, int], int] = {}
    for node in nodes:
        for i, x in enumerate(node.inputs):
            if graph.layouts[x].base in inside:
                continue
            x = _with_folded_axes(x, node, core)
            # Each use of a scalar constant is an operand of its own. Otherwise a learning rate that
            # happened to equal the momentum would need another kernel.
            if x not in numbers or (x.op is sources.CONSTANT and x.ndim == 0):
                numbers[x] = len(read)
                read.append(x)
            slots[node, i] = numbers[x]
    numbers |= {node: number for number, node in enumerate(nodes, len(read))}

    def arguments(node: Tensor) -> tuple[int, ...]:
        return tuple(
            slots[node, i] if (node, i) in slots else numbers[graph.layouts[x].base]
            for i, x in enumerate(node.inputs)
        )

    instructions = tuple(_instruction(node, arguments(node)) for node in nodes)
    return Formula(instructions, tuple(numbers[node] for node in results)), tuple(read[first:])
