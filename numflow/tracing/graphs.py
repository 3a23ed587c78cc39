"""Converts a user's graph to a `GraphDef`, with names that TensorFlow's viewers can parse."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from numflow.graph.core import Graph, Node, Tensor, contents
from numflow.graph.dtypes import DType
from numflow.graph.names import Names
from numflow.graph.shapes import Shape
from numflow.graph.walk import ancestors, copied_from, written_by_user

if TYPE_CHECKING:
    from numflow.proto.graph_pb2 import GraphDef, NodeDef

DATA_TYPES: dict[str, Any] = {
    "float32": "DT_FLOAT",
    "float64": "DT_DOUBLE",
    "int32": "DT_INT32",
    "int64": "DT_INT64",
    "uint8": "DT_UINT8",
    "bool": "DT_BOOL",
}
_SYNTAX = re.compile(r"[:^(),=]")  # These characters have a meaning in inputs and labels.


def printable(text: str) -> str:
    """`text` on one line, with escapes for control characters and what UTF-8 cannot hold."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def line_of(node: Node) -> str:
    """Where `node` was built, as `file:line`. Traces get shared, so they quote no source."""
    return printable(f"{os.path.basename(node.origin.file)}:{node.origin.line}")


def plain(name: str) -> str:
    """`name` without the characters that have a meaning in a `GraphDef` or a timeline label."""
    return _SYNTAX.sub("_", printable(name))


class Naming:
    """Gives each node a distinct name for traces, which stays the same as the graph grows.

    A gradient's nodes are named `gradients/<forward node>/<op>`.
    """

    def __init__(self, graph: Graph) -> None:
        self._names: dict[Node, str] = {}
        self.claim = Names().claim
        for node in contents(graph).nodes.values():
            self(node)
        self._views: dict[Node, Node] = {}
        for node in reversed(contents(graph).nodes.values()):
            if node.op.view and (node in self._views or _is_named(node)):
                self._views[node.inputs[0]] = node if _is_named(node) else self._views[node]

    def of_work(self, node: Node) -> str:
        """The name for the kernel that computes `node`.

        An op such as `sum` gives the user's name to a view of its result, and a view has no kernel.
        So an unnamed node takes the name of a named view of it, if there is one.
        """
        return self(node if _is_named(node) else self._views.get(node, node))

    def __call__(self, node: Node) -> str:
        if node not in self._names:
            root = written_by_user(node)
            name = f"gradients/{root.name}/{node.op.name}"
            if copied_from(node) is root:  # A loop's body is made of copies.
                name = root.name if root is node else f"{root.name}/copy"
            self._names[node] = self.claim(plain(name))
        return self._names[node]


def _is_named(node: Node) -> bool:
    """Whether `node` was given a name, and does not have its default one."""
    return not node.name.endswith(f"{node.op.name}:{node.index}")


def shape_of(shape: Shape) -> Any:
    """`shape` as the fields of a `TensorShapeProto`."""
    return {"dim": [{"size": -1 if size is None else size} for size in shape]}


def describe(node: NodeDef, outputs: list[tuple[DType, Shape]], line: str) -> None:
    """Adds a node's dtype, output shapes and source line to its `NodeDef`.

    TensorBoard draws the edges from the attribute `_output_shapes`.
    """
    if outputs:
        node.attr["dtype"].type = DATA_TYPES[outputs[0][0].name]
    for _, shape in outputs:
        node.attr["_output_shapes"].list.shape.add(**shape_of(shape))
    if line:
        node.attr["line"].s = line.encode()


def graph_def(graph: Graph, roots: Iterable[Node]) -> GraphDef:
    """A `GraphDef` of `roots` and their ancestors, without arrays such as a dataset's."""
    from numflow.proto.graph_pb2 import GraphDef

    result, name = GraphDef(), Naming(graph)
    for node in ancestors(roots):
        inputs = [*map(name, node.inputs), *(f"^{name(x)}" for x in node.controls)]
        own = result.node.add(name=name(node), op=plain(node.op.name), input=inputs)
        outputs = [(node.dtype, node.shape)] if isinstance(node, Tensor) else []
        describe(own, outputs, line_of(node))
        for key, value in node.attrs.items():
            if getattr(value, "ndim", 0) == 0 and key not in own.attr:
                own.attr[key].s = printable(str(value)).encode()
    return result
