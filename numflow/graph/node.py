"""Nodes: plain data that says which op applies to which inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from numflow.graph.op import Op
from numflow.graph.origin import Origin

if TYPE_CHECKING:
    from numflow.graph.graph import Graph
    from numflow.graph.tensor import Tensor

_OUTSIDE = frozenset[int]()


class Node:
    """A tensor or an operation. `graph` and `name` are public.

    `inputs` are the tensors that the op works on, and `controls` the nodes that must run with it.
    `source` is the node that this one was derived from, by differentiation or by the compiler.
    `scans` are the numbers of the scans whose steps its value changes with: it is inside those.
    """

    __slots__ = (
        "attrs",
        "controls",
        "graph",
        "index",
        "inputs",
        "name",
        "op",
        "origin",
        "scans",
        "source",
    )

    graph: Graph
    name: str
    index: int
    origin: Origin
    source: Node | None

    def __init__(
        self,
        op: Op,
        inputs: tuple[Tensor, ...],
        attrs: Mapping[str, Any],
        controls: tuple[Node, ...] = (),
    ) -> None:
        self.op, self.inputs, self.attrs, self.controls = op, inputs, attrs, controls
        self.scans = op.scans(self) if op.scans else scans_of(operands(self) + controls)


class Operation(Node):
    """A node that is run for its effects. Fetching it gives `None`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<Operation {self.name!r}>"


def operands(node: Node) -> tuple[Tensor, ...]:
    """The inputs whose values the node reads."""
    return node.inputs[: node.op.reads]


def scans_of(nodes: Iterable[Node]) -> frozenset[int]:
    found = [node.scans for node in nodes if node.scans]
    return _OUTSIDE.union(*found) if found else _OUTSIDE


def predecessors(node: Node) -> tuple[Node, ...]:
    return node.inputs + node.controls


def ancestors(
    roots: Iterable[Node], edges: Callable[[Node], Iterable[Node]] = predecessors
) -> list[Node]:
    """`roots` and all that `edges` leads to, in the order of creation, which is topological."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for node in edges(pending.pop()):
            if node not in seen:
                seen.add(node)
                pending.append(node)
    return sorted(seen, key=lambda node: node.index)


def written_by_user(node: Node) -> Node:
    while node.source is not None:
        node = node.source
    return node


def label(node: Node) -> str:
    node = written_by_user(node)
    return f"{node.op.name} {node.name!r}"


def explain(node: Node, complaint: str) -> str:
    """An error message that names the node and the user's line."""
    return f"{label(node)} {complaint}.\n  built at {node.origin}"
