"""Fusion: groups primitives into calls, and decides which calls write variables in place.

The walk goes back from the results. A map or a matmul joins the earliest kernel that uses it, if
that kernel reads it element by element. Every other user comes later, so no cycle can form, and
nothing is computed twice. A node that two kernels with opposite predicates use joins both.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from numflow.compiler.passes.expand import PrimitiveGraph
from numflow.compiler.passes.lower import Lowered
from numflow.compiler.passes.writes import Write
from numflow.compiler.plan import Call, Formula, Instruction, Value
from numflow.graph import context
from numflow.graph.core import Tensor, operands
from numflow.graph.op import Kind
from numflow.graph.walk import ancestors
from numflow.ops import sources
from numflow.ops.linalg import matmul
from numflow.ops.math import scalars
from numflow.ops.shape import indexing, views

# Compile time grows faster than a kernel's length, and short kernels recur more often.
MAX_FUSED_OPS = 32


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


@dataclass(eq=False)
class _Kernel:
    """The nodes that become one call.

    Attributes:
        nodes: The nodes, latest first. The call runs at the position of the latest.
        core: The one node that is not a map, if there is one.
        stored: The nodes whose values the call writes to the arena.
        reads: The tensors that own the memory that the call reads.
        reads_apart: Those of `reads` that the call does not read element by element.
        feeds_others: Whether another call, or a predicate, reads one of the call's results.
    """

    nodes: list[Tensor]
    when: Tensor | None
    core: Tensor | None = None
    stored: dict[Tensor, None] = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)
    reads: set[Tensor] = field(default_factory=set)
    reads_apart: set[Tensor] = field(default_factory=set)
    feeds_others: bool = False

    def admits(self, node: Tensor, graph: PrimitiveGraph) -> bool:
        """Whether `node`, which the kernel reads, can be computed inside it."""
        return (
            self.nodes[0].op.kind is Kind.MAP
            and (node.op.kind is Kind.MAP or (node.op.kind is Kind.MATMUL and self.core is None))
            and node.shape == self.nodes[0].shape
            and node not in self.reads_apart
            and len(self.nodes) < MAX_FUSED_OPS
            and self._stays_tall(node, graph)
        )

    def _stays_tall(self, node: Tensor, graph: PrimitiveGraph) -> bool:
        """Whether, with `node`, the epilogue of a tall product can still be flattened.

        A stack of matrices times one matrix runs as a single product with the leading axes merged,
        so those axes must also be mergeable in all that the epilogue reads.
        """
        if self.core is not None:
            maps = [node] if matmul.is_tall(self.core) else []
        else:
            maps = self.nodes if matmul.is_tall(node) else []
        return all(
            set(x.shape[:-1]) <= {1} or (x.shape[:-1] == node.shape[:-1] and graph.is_dense(x))
            for step in maps
            for x in step.inputs
        )


def fuse(lowered: Lowered) -> Fused:
    """The calls for `lowered`. A write is in place if no other update reads the old value."""
    kernels = _group(lowered)
    last = {k for k in kernels if k.writes and not k.feeds_others and not _checks(k)}
    readers: dict[Tensor, list[_Kernel]] = collections.defaultdict(list)
    for kernel in last:
        for base in kernel.reads:
            readers[base].append(kernel)
    fused, graph = Fused([], [], []), lowered.graph

    def guarded(call: Call[Value], when: Tensor | None) -> Guarded:
        return Guarded(call, None if when is None else graph.value(when))

    for kernel in kernels:
        if kernel.writes and (core := kernel.core) is not None and core.op is indexing.PUT:
            [call] = _calls(kernel, kernel.writes, lowered)
            fused.copies.append(guarded(call, kernel.when))
            continue
        in_place = []
        for write in kernel.writes:
            variable = write.variable
            has_other_reader = any(
                other is not kernel and not _are_exclusive(other, kernel)
                for other in readers[variable]
            )
            is_safe = not has_other_reader and variable not in kernel.reads_apart
            if kernel in last and is_safe and write.when is kernel.when:
                in_place.append(write)
            else:
                kernel.stored[write.value] = None
                fused.copies.append(guarded(copy_call(graph, write.value, variable), write.when))
        calls = _calls(kernel, in_place, lowered)
        (fused.updates if in_place else fused.compute).extend(
            guarded(call, kernel.when) for call in calls
        )
    return fused


def _group(lowered: Lowered) -> list[_Kernel]:
    """Assigns each needed node to a kernel, and returns the kernels in the order that they run."""
    layouts = lowered.graph.layouts
    predicates = [write.when for write in lowered.writes if write.when is not None]
    kept = {layouts[x].base for x in (*lowered.fetches, *lowered.targets, *predicates)}
    always = kept | set(lowered.checks)
    writes: dict[Tensor, list[Write]] = collections.defaultdict(list)
    for write in lowered.writes:
        writes[write.value].append(write)

    users: dict[Tensor, set[_Kernel]] = collections.defaultdict(set)
    kernels: list[_Kernel] = []

    def take(kernel: _Kernel, node: Tensor) -> None:
        kernel.nodes.append(node)
        if node.op.kind is not Kind.MAP:
            kernel.core = node
        for x in operands(node):
            base = layouts[x].base
            users[base].add(kernel)
            kernel.reads.add(base)
            if x is not base or node.op.kind is not Kind.MAP:
                kernel.reads_apart.add(base)

    for node in reversed(ancestors([*always, *writes], operands)):
        assert isinstance(node, Tensor)
        if node.op.kind in (Kind.SOURCE, Kind.VIEW):
            continue
        if results := lowered.graph.offered.get(node):
            # An op's results are consecutive nodes, so the users of all of them are known by now.
            if not (kernels and node in kernels[-1].stored):
                guards = {user.when for x in results for user in users[x]}
                when = guards.pop() if len(guards) == 1 and always.isdisjoint(results) else None
                kernels.append(_Kernel([], when, stored=dict.fromkeys(results), feeds_others=True))
                take(kernels[-1], node)
            continue
        has_two = len(users[node]) == 2 and not writes[node] and node not in always
        are_branches = has_two and _are_exclusive(*users[node])
        if are_branches and all(k.admits(node, lowered.graph) for k in users[node]):
            for branch in users[node]:
                take(branch, node)
            continue
        # A node is skipped along with its users if they all have one predicate.
        guards = {user.when for user in users[node]} | {write.when for write in writes[node]}
        when = guards.pop() if len(guards) == 1 and node not in always else None
        kernel = min(users[node], key=lambda user: user.nodes[0].index, default=None)
        if kernel is None or kernel.when is not when or not kernel.admits(node, lowered.graph):
            kernels.append(kernel := _Kernel([], when))
        take(kernel, node)
        kernel.writes += writes[node]
        has_other_users = bool(users[node] - {kernel})
        if has_other_users or node in kept:
            kernel.stored[node] = None
        kernel.feeds_others |= has_other_users or any(node is flag for flag in predicates)
    return kernels[::-1]


def _are_exclusive(a: _Kernel, b: _Kernel) -> bool:
    """Whether no run has both kernels, because one's predicate is the negation of the other's."""
    if a.when is None or b.when is None:
        return False
    p, q = sorted((a.when.inputs[0], b.when.inputs[0]), key=lambda flag: flag.index)
    return q.op is scalars.INVERT and q.inputs[0] is p


def _checks(kernel: _Kernel) -> tuple[Tensor, ...]:
    return tuple(node for node in reversed(kernel.nodes) if node.op is scalars.REQUIRE)


def copy_call(graph: PrimitiveGraph, source: Tensor, destination: Tensor) -> Call[Value]:
    """The call that copies `source` to `destination`."""
    x, y = graph.values([source, destination])
    return Call(Kind.MAP, y, operands=(x,), outputs=(y,), sources=(y,))


def _addition(graph: PrimitiveGraph, source: Tensor, destination: Tensor) -> Call[Value]:
    add = scalars.routine(scalars.ADD, source.dtype, source.dtype)
    formula = Formula((Instruction(scalars.ADD.name, source.dtype.name, (0, 1), add),), (2,))
    call = copy_call(graph, source, destination)
    return replace(call, formula=formula, operands=(*call.outputs, *call.operands))


def _calls(kernel: _Kernel, in_place: list[Write], lowered: Lowered) -> list[Call[Value]]:
    """The calls for `kernel`: one for each piece of a join, and otherwise a single call."""
    core, graph = kernel.core, lowered.graph
    if core is not None and core.op.kind is Kind.COMPOSITE:
        given, made = graph.values(operands(core)), graph.values(kernel.stored)
        return [Call(Kind.COMPOSITE, made[0], given, outputs=made, sources=(graph.value(core),))]
    if core is not None and core.op.kind is Kind.JOIN:
        first, *others = graph.pieces[core]
        later = _addition if core.op.adds else copy_call
        return [copy_call(graph, *first), *(later(graph, *piece) for piece in others)]
    formula, read = _formula(kernel, [*kernel.stored, *(write.value for write in in_place)])
    node, inputs = (kernel.nodes[0], ()) if core is None else (core, operands(core))
    outputs = *kernel.stored, *(write.variable for write in in_place)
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
        graph.values(_checks(kernel)),
        graph.values(reversed(kernel.nodes)),
    )
    return [call]


def _flat(x: Tensor) -> Tensor:
    is_one_row = set(x.shape[:-1]) <= {1}
    return views.squeeze(x, range(x.ndim - 1)) if is_one_row else matmul.tall(x)


def _formula(kernel: _Kernel, results: list[Tensor]) -> tuple[Formula, tuple[Tensor, ...]]:
    """The formula that computes `results` in `kernel`, and the operands that it reads."""
    maps = [node for node in reversed(kernel.nodes) if node is not kernel.core]
    inside = set(maps)
    read = [] if kernel.core is None else [kernel.core]
    numbers = dict.fromkeys(read, 0)
    slots: dict[tuple[Tensor, int], int] = {}
    for node in maps:
        for i, x in enumerate(node.inputs):
            # Each use of a scalar constant is an operand of its own. Otherwise a learning rate that
            # happened to equal the momentum would need another kernel.
            is_scalar = x.op is sources.CONSTANT and x.ndim == 0
            if x not in inside and (is_scalar or x not in numbers):
                numbers[x] = slots[node, i] = len(read)
                read.append(x)
    numbers |= {node: number for number, node in enumerate(maps, len(read))}
    instructions = tuple(
        Instruction(
            node.op.name,
            node.dtype.name,
            tuple(slots.get((node, i), numbers[x]) for i, x in enumerate(node.inputs)),
            node.op.rule
            and scalars.routine(node.op, *(x.dtype for x in node.inputs), **node.attrs),
        )
        for node in maps
    )
    formula = Formula(instructions, tuple(numbers[node] for node in results))
    return formula, tuple(read[kernel.core is not None :])
