"""Elementwise fusion: puts each node in a group, which will be one call.

The walk goes back from the results. A map or a matmul joins the earliest group that uses it, if
that group reads it element by element. Every other user comes later, so no cycle can form.

Some nodes join all of their users: one whose two users have opposite predicates, and those that
cost less to repeat than to store, such as a single instruction on one array. Last, maps move back
to the group that makes their inputs, if that group then stores less.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from numflow.compiler.passes.expand import PrimitiveGraph
from numflow.compiler.passes.lower import Lowered
from numflow.compiler.passes.writes import Write
from numflow.compiler.plan import Value
from numflow.graph import shapes
from numflow.graph.core import Tensor, operands
from numflow.graph.op import Kind
from numflow.graph.walk import ancestors
from numflow.ops import sources
from numflow.ops.linalg import matmul
from numflow.ops.math import scalars

# Compile time grows faster than a kernel's length, and short kernels recur more often.
MAX_FUSED_OPS = 32
MIN_MEMBERS = 16  # Threads could not share fewer evenly.
_SMALL_MATRIX = 2**16
_CHEAP = scalars.ADD, scalars.SUBTRACT, scalars.MULTIPLY, scalars.NEGATIVE, scalars.SQUARE


@dataclass(eq=False)
class Group:
    """The nodes that become one call.

    Attributes:
        nodes: The nodes, latest first. The call runs at the position of the latest.
        core: The one node that is not a map, if there is one; or else the last of several folds.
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
        """Whether `node`, which the group reads, can be computed inside it."""
        return (
            self.nodes[0].op.kind is Kind.MAP
            and (node.op.kind is Kind.MAP or (node.op.kind is Kind.MATMUL and self.core is None))
            and node.shape == self.nodes[0].shape
            and node not in self.reads_apart
            and len(self.nodes) < MAX_FUSED_OPS
            and self._stays_tall(node, graph)
            and not (self.writes and _is_members_gradient(node))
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


def is_of_members(result: Tensor | Value, *inputs: Tensor | Value) -> bool:
    """Whether work is on a stack of batches, as in an ensemble. Its members then count as rows."""
    is_stack = result.ndim > 2 and (result.shape[0] or 0) >= MIN_MEMBERS
    return is_stack and any(None in x.shape for x in (result, *inputs))


def _is_members_gradient(node: Tensor) -> bool:
    """Whether `node` is a stack of small products over a batch.

    Fused with an update, it would run last, when its factors have long left the cache.
    """
    size = shapes.product(node.shape[1:]) if node.op is matmul.MATMUL else None
    return size is not None and size <= _SMALL_MATRIX and is_of_members(node, *node.inputs)


def kept_by(lowered: Lowered) -> set[Tensor]:
    """The tensors that must be stored, even if no call reads them."""
    predicates = [write.when for write in lowered.writes if write.when is not None]
    roots = *lowered.fetches, *lowered.targets, *predicates
    return {lowered.graph.layouts[x].base for x in roots}


def group_nodes(lowered: Lowered) -> list[Group]:
    """Assigns each needed node to a group, and returns the groups in the order that they run."""
    layouts = lowered.graph.layouts
    predicates = [write.when for write in lowered.writes if write.when is not None]
    kept = kept_by(lowered)
    always = kept | set(lowered.checks)
    writes: dict[Tensor, list[Write]] = collections.defaultdict(list)
    for write in lowered.writes:
        writes[write.value].append(write)

    users: dict[Tensor, set[Group]] = collections.defaultdict(set)
    groups: list[Group] = []
    repeated: set[Tensor] = set()

    def take(group: Group, node: Tensor) -> None:
        group.nodes.append(node)
        if node.op.kind is not Kind.MAP:
            group.core = node
        for x in operands(node):
            base = layouts[x].base
            users[base].add(group)
            group.reads.add(base)
            if x is not base or node.op.kind is not Kind.MAP:
                group.reads_apart.add(base)

    for node in reversed(ancestors([*always, *writes], operands)):
        assert isinstance(node, Tensor)
        if node.op.kind in (Kind.SOURCE, Kind.VIEW):
            continue
        if results := lowered.graph.offered.get(node):
            # An op's results are consecutive nodes, so the users of all of them are known by now.
            if not (groups and node in groups[-1].stored):
                guards = {user.when for x in results for user in users[x]}
                when = guards.pop() if len(guards) == 1 and always.isdisjoint(results) else None
                groups.append(Group([], when, stored=dict.fromkeys(results), feeds_others=True))
                take(groups[-1], node)
            continue
        is_shared = len(users[node]) > 1 and not writes[node] and node not in always
        if is_shared and _is_better_repeated(node, users[node], lowered.graph):
            repeated.add(node)
            for user in users[node]:
                take(user, node)
            continue
        # A node is skipped along with its users if they all have one predicate.
        guards = {user.when for user in users[node]} | {write.when for write in writes[node]}
        when = guards.pop() if len(guards) == 1 and node not in always else None
        group = min(users[node], key=lambda user: user.nodes[0].index, default=None)
        if group is None or group.when is not when or not group.admits(node, lowered.graph):
            groups.append(group := Group([], when))
        take(group, node)
        group.writes += writes[node]
        has_other_users = bool(users[node] - {group})
        if has_other_users or node in kept:
            group.stored[node] = None
        group.feeds_others |= has_other_users or any(node is flag for flag in predicates)
    for group in groups:
        readers = {user for x in group.stored for user in users[x]} - {group}
        for later in sorted(readers, key=lambda user: user.nodes[0].index):
            private = {x for x in group.stored if x not in always and users[x] <= {group, later}}
            if len(private) > 1:
                _move_back(later, group, private, repeated, lowered.graph)
    return groups[::-1]


def _move_back(
    later: Group, early: Group, private: set[Tensor], repeated: set[Tensor], graph: PrimitiveGraph
) -> None:
    """Moves the maps that need only `early`'s values into it, if fewer arrays are then stored.

    So a GELU stores its derivative for the backward pass, and not all that goes into that.

    Args:
        private: The values that `early` stores only for `later`.
        repeated: The nodes that several groups compute, and none may store.
    """
    last = early.nodes[0]
    if last.op.kind is not Kind.MAP or early.writes or early.when is not later.when:
        return
    known, moved = set(early.nodes), list[Tensor]()
    results = {later.nodes[0], *later.stored, *(write.value for write in later.writes)}
    for node in reversed(later.nodes):
        is_free = node.op.rule and node.shape == last.shape and node not in known
        arrays = {x for x in node.inputs if x.ndim or x.op is not sources.CONSTANT}
        if is_free and node not in results and arrays and last not in arrays and arrays <= known:
            known.add(node)
            moved.append(node)
    staying = [node for node in later.nodes if node not in known or node in results]
    reads = {graph.layouts[x].base for node in staying for x in operands(node)}
    added = sorted((reads & known) - early.stored.keys(), key=lambda x: x.index)
    freed = private - reads
    saves = sum(x.dtype.itemsize for x in freed) > sum(x.dtype.itemsize for x in added)
    if saves and repeated.isdisjoint(added) and len(known) <= MAX_FUSED_OPS:
        early.nodes[1:1] = reversed(moved)
        early.reads.update(x for node in moved for x in node.inputs)
        early.stored = dict.fromkeys([*(x for x in early.stored if x not in freed), *added])
        later.nodes, later.reads, later.reads_apart = staying, reads, later.reads_apart & reads


def _is_better_repeated(node: Tensor, users: set[Group], graph: PrimitiveGraph) -> bool:
    """Whether each of several users should compute `node`, so that it is never stored."""
    if not all(user.admits(node, graph) for user in users):
        return False
    if len(users) == 2 and are_exclusive(*users):
        return True
    # An update that read one more variable might keep that one from being written in place.
    if any(user.writes for user in users):
        return False
    if (
        not node.ndim
    ):  # If a mean's count were stored with the mean, its gradient would have to wait.
        return _is_count(node)
    return node.op in _CHEAP and len({x for x in node.inputs if x.shape == node.shape}) < 2


def _is_count(x: Tensor, depth: int = 4) -> bool:
    """Whether `x` is a short product of sizes and constants."""
    if x.op not in (scalars.CAST, scalars.MULTIPLY):
        return x.op in (sources.SIZE, sources.CONSTANT)
    return depth > 0 and all(_is_count(y, depth - 1) for y in x.inputs)


def are_exclusive(a: Group, b: Group) -> bool:
    """Whether no run has both groups, because one's predicate is the negation of the other's."""
    if a.when is None or b.when is None:
        return False
    p, q = sorted((a.when.inputs[0], b.when.inputs[0]), key=lambda flag: flag.index)
    return q.op is scalars.INVERT and q.inputs[0] is p
