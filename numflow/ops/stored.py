"""What ops need in order to be loaded from a saved model: attribute parsers, and the stored node.

The public functions give an op only the inputs and attributes that its kernels are safe with, but a
file can hold anything. An op's `attributes`, `check` and `load` are written with these helpers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from numflow._memory import Array
from numflow.graph.build import apply
from numflow.graph.core import Graph, Node, Tensor
from numflow.graph.dtypes import DType
from numflow.graph.op import Op, Parser, expect
from numflow.graph.shapes import Shape

MAX_ELEMENTS = 2**40  # So that no size or stride in bytes comes near the end of an int64.
MAX_SCAN_DEPTH = 8


class ModelBeingLoaded(NamedTuple):
    """What the nodes of one saved model share while they are loaded.

    Attributes:
        source: The file's name, for messages.
        findings: What the `load` of an earlier node found out, for the `load` of later ones.
    """

    source: str
    arrays: Mapping[str, Array]
    graph: Graph
    findings: dict[Node, Any]


class StoredNode(NamedTuple):
    """A node of a saved model that has passed its op's dtype rule, parsers and check.

    `dtype` and `shape` are as the file records them. The reader compares the built node with both.
    """

    model: ModelBeingLoaded
    op: Op
    inputs: Sequence[Tensor]
    controls: Sequence[Node]
    attrs: Mapping[str, Any]
    dtype: DType
    shape: Shape

    def build(self, op: Op | None = None, inputs: Sequence[Tensor] | None = None) -> Tensor:
        """Builds the tensor as it is stored, or with another op or other inputs."""
        op, inputs = op or self.op, self.inputs if inputs is None else inputs
        graph = self.model.graph
        return apply(op, inputs, self.dtype, graph=graph, controls=self.controls, **self.attrs)


def with_dtype_attribute(node: StoredNode) -> Tensor:
    """The `load` of an op whose attribute `dtype` names its result's dtype, and is not stored."""
    return node._replace(attrs={**node.attrs, "dtype": node.dtype.name}).build()


def checked_integer(value: Any, low: float = 0, high: float = MAX_ELEMENTS) -> int:
    """Returns the JSON `value` if it is an integer from `low` to `high`, or raises `Mismatch`."""
    expect(type(value) is int and low <= value <= high, f"an integer from {low} to {high}")
    return int(value)


def integer(low: int = 0, high: int = MAX_ELEMENTS) -> Parser:
    """A parser of an integer from `low` to `high`."""
    return lambda value, inputs: checked_integer(value, low, high)


def _exactly(kind: type) -> Parser:
    def parse(value: Any, inputs: Sequence[Tensor]) -> Any:
        expect(type(value) is kind, f"a {kind.__name__}")
        return value

    return parse


flag, text, real, _list = _exactly(bool), _exactly(str), _exactly(float), _exactly(list)


def each(parse: Parser) -> Parser:
    """A parser of a list, which becomes a tuple of what `parse` makes of each item."""
    return lambda value, inputs: tuple(parse(item, inputs) for item in _list(value, inputs))


def axis(of: int = 0) -> Parser:
    """A parser of an axis, counted from 0, of the input with the number `of`."""
    return lambda value, inputs: checked_integer(value, 0, inputs[of].ndim - 1)


def sorted_axes(value: Any, inputs: Sequence[Tensor]) -> Any:
    """Parses distinct axes of the first input, in ascending order."""
    axes = each(axis())(value, inputs)
    expect(list(axes) == sorted(set(axes)), "distinct axes in order")
    return axes
