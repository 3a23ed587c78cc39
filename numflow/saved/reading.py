"""Decodes the arrays of a model's file into a graph, trusting nothing in them.

Each node is checked against its op's record (the dtype rule, the attribute parsers and the op's own
check), and is built again through the op's shape rule.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from numflow import discovery
from numflow._memory import Array
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.errors import DataLossError, FailedPreconditionError, NotFoundError
from numflow.graph import shapes
from numflow.graph.core import Graph, Node, Operation, Tensor, contents, type_of
from numflow.graph.dtypes import BOOL, DType, as_dtype
from numflow.graph.op import REGISTRY, RESULT, Effect, Op, expect
from numflow.graph.origin import Origin
from numflow.graph.shapes import Mismatch, Shape
from numflow.ops import sources
from numflow.ops.control import custom
from numflow.ops.control.custom import CustomOp
from numflow.ops.control.scan_nodes import is_loop
from numflow.ops.stateful import state
from numflow.ops.stored import (
    MAX_ELEMENTS,
    MAX_SCAN_DEPTH,
    ModelBeingLoaded,
    StoredNode,
    checked_integer,
)
from numflow.proto.graph_pb2 import GraphDef, NodeDef
from numflow.proto.tensor_pb2 import DataType
from numflow.runtime.checkpoints.file_format import MODEL
from numflow.tracing.graphs import DATA_TYPES, printable

VERSION = 1
GRAPH, PREPROCESSING, CUSTOM = "numflow/graph", "numflow/preprocessing", "custom"
MAX_GRAPH_BYTES, MAX_NODES = 2**27, 500_000

_DTYPES = {DataType.Value(code): as_dtype(name) for name, code in DATA_TYPES.items()}
_DESCRIPTIONS = {"dtype", "_output_shapes", "line"}
# A shape rule or a parser may meet nonsense with any of these.
_REFUSALS = Mismatch, ValueError, TypeError, LookupError, ArithmeticError, RecursionError


class Decoded(NamedTuple):
    """A model as a graph. `weights` are its constants that were variables when it was saved."""

    graph: Graph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    preprocessing: Any
    weights: frozenset[Node]


class _StoredLine(Origin):
    """The source line that a model records for a node. It is shown, and its file never opened."""

    def __str__(self) -> str:
        return self.file


def decode(
    source: str, arrays: Mapping[str, Array], notes: Mapping[str, Any], ops: Mapping[str, Any]
) -> Decoded:
    """Builds the model's graph, which shares the arrays' memory. `source` names the file."""
    reader = _Reader(source, arrays, ops)
    try:
        expect(type(version := notes[MODEL]) is int and version > 0, "a version")
        if version > VERSION:
            raise FailedPreconditionError(
                f"{source} is a model of format version {version}, and this numflow reads up to "
                f"{VERSION}. Upgrade numflow."
            )
        with reader.graph:
            return reader.read(notes)
    except (DecodeError, *_REFUSALS) as error:
        reason = printable(str(error).partition("\n")[0].rstrip("."))[:300]
        reason = f"it lacks {reason}" if isinstance(error, KeyError) else reason
        raise DataLossError(
            f"{source} is not a sound model: in {reader.place}, {reason}."
        ) from None


def _plugin_ops() -> dict[str, CustomOp]:
    """The custom ops that installed plugins define. A file may name no other unless it is given."""
    values: list[Any] = [plugin.value for plugin in discovery.installed_plugins()]
    modules = (getattr(value, "__module__", None) or value.__name__ for value in values)
    return custom.defined_by({module.partition(".")[0] for module in modules})


def _stored_op(name: str) -> Op:
    """The op called `name`, if a saved model may hold it."""
    if name not in REGISTRY:
        discovery.installed_plugins()  # Importing a plugin defines its ops.
    op = REGISTRY.get(name)
    if op is None or op.dtypes is None:
        raise Mismatch("it needs an op that this numflow has; a newer one may")
    return op


class _Reader:
    """Decodes one model. `place` says what it is reading, for error messages."""

    def __init__(self, source: str, arrays: Mapping[str, Array], ops: Mapping[str, Any]) -> None:
        self.graph, self.place = Graph(seed=0), "its header"
        self._source, self._arrays, self._ops = source, arrays, dict(ops)
        self._nodes: dict[str, Any] = {}
        self._model = ModelBeingLoaded(source, arrays, self.graph, {})

    def read(self, notes: Mapping[str, Any]) -> Decoded:
        self.place = "its preprocessing"
        preprocessing = json.loads(self._arrays[PREPROCESSING].tobytes())
        self.place = "its graph"
        content = self._arrays[GRAPH]
        expect(content.nbytes <= MAX_GRAPH_BYTES, f"at most {MAX_GRAPH_BYTES >> 20} MiB")
        stored = GraphDef.FromString(content.tobytes()).node
        expect(len(stored) <= MAX_NODES, f"at most {MAX_NODES:,} nodes")
        for own in stored:
            self.place = f"the {own.op!r:.80} node {own.name!r:.80}"
            expect(own.name not in self._nodes, "a name of its own")
            known = len(contents(self.graph).nodes)
            self._nodes[own.name] = node = self._node(own)
            line = _StoredLine(printable(own.attr["line"].s.decode(errors="replace")), 0)
            new = reversed(contents(self.graph).nodes.values())
            for _, made in zip(range(len(contents(self.graph).nodes) - known), new, strict=False):
                made.origin, made.name = line, made.name if made is not node else own.name
        self.place = "its inputs and outputs"
        inputs, outputs = (
            {key: self._value(name) for key, name in dict.items(notes[role])}
            for role in ("inputs", "outputs")
        )
        expect(outputs and not any(y.scans for y in outputs.values()), "outputs outside all scans")
        fed = tuple(dict.fromkeys(x for x in inputs.values() if x.op is sources.PLACEHOLDER))
        expect(len(fed) == len(inputs), "a placeholder for each input")
        pruned = Pruned(Request(self.graph, tuple(outputs.values()), feeds=fed))
        for node in pruned.nodes:
            is_known = node.op is not sources.PLACEHOLDER or node in pruned.fed
            expect(is_known, f"{node.name!r} as an input")
        for key, x in inputs.items():
            x.name = key
        weights = (self._nodes[own.name] for own in stored if own.op == state.VARIABLE.name)
        return Decoded(self.graph, inputs, outputs, preprocessing, frozenset(weights))

    def _earlier(self, name: str) -> Any:
        # A node may refer only to earlier nodes, so the graph has no cycle.
        expect(name in self._nodes, f"{name!r} to be an earlier node")
        return self._nodes[name]

    def _value(self, name: str) -> Tensor:
        node: Tensor = self._earlier(name)
        expect(isinstance(node, Tensor) and not is_loop(node), f"{name!r} to have a value")
        return node

    def _node(self, own: NodeDef) -> Node:
        op = None if own.op == CUSTOM else _stored_op(own.op)
        names = [name for name in own.input if not name.startswith("^")]
        controls = tuple(self._earlier(name[1:]) for name in own.input if name.startswith("^"))
        expect(not controls or (op and op.effect is Effect.ORDER), "no control input")
        expect(not any(map(is_loop, controls)), "no scan as a control input")
        reads_loop = op and op.dtype_rule.inputs[:1] == ("loop",)
        xs = [self._earlier(names.pop(0))] if reads_loop else []
        expect(all(map(is_loop, xs)), "a scan as its first input")
        xs += map(self._value, names)
        stored = {key: json.loads(own.attr[key].s) for key in own.attr.keys() - _DESCRIPTIONS}
        if op is None:
            y = self._custom(stored["name"])(*xs)
        elif op.dtype_rule.results == ("nothing",):
            attrs = self._checked_attributes(op, xs, BOOL, stored)
            return contents(self.graph).add(Operation(op, tuple(xs), attrs, controls))
        else:
            attrs = self._checked_attributes(op, xs, dtype := _dtype_of(own), stored)
            node = StoredNode(self._model, op, xs, controls, attrs, dtype, _shape_of(own))
            y = op.load(node) if op.load else node.build()
        shape: Any = y.shape
        if y.dtype != _dtype_of(own) or not shapes.fits(shape, _shape_of(own)):
            recorded = f"{_dtype_of(own)}{shapes.show(_shape_of(own))}"
            raise Mismatch(f"it is recorded as {recorded}, but comes out as {type_of(y)}")
        expect(math.prod(filter(None, y.shape)) <= MAX_ELEMENTS, "at most 2**40 elements")
        expect(len(y.scans) <= MAX_SCAN_DEPTH, f"scans that nest at most {MAX_SCAN_DEPTH} deep")
        return y

    def _custom(self, name: str) -> CustomOp:
        if name not in self._ops:
            self._ops = _plugin_ops() | self._ops
        if name not in self._ops:
            raise NotFoundError(
                f"{self._source} uses the custom op {name!r}, and a model holds no code. Install "
                f"the plugin that has it, or load the model with ops={{{name!r}: the op}}."
            )
        op: CustomOp = self._ops[name]
        return op

    def _checked_attributes(
        self, op: Op, xs: list[Tensor], dtype: DType, stored: dict[str, Any]
    ) -> dict[str, Any]:
        """Checks a stored node against its op's record, and returns its parsed attributes."""
        keys = {*op.attributes, *([RESULT] if op.results > 1 else [])}
        expect(stored.keys() == keys, f"the attributes {sorted(keys)}")
        number = checked_integer(stored.get(RESULT, 0), 0, op.results - 1)
        op.dtype_rule.check([x.dtype for x in xs], dtype, number)
        attrs, place = {}, self.place
        for key, parse in op.attributes.items():
            self.place = f"the attribute {key!r} of {place}"
            attrs[key] = parse(stored[key], xs)
        self.place = place
        if op.check:
            op.check(*xs, **attrs)
        return attrs | {RESULT: number} if op.results > 1 else attrs


def _dtype_of(own: NodeDef) -> DType:
    expect(own.attr["dtype"].type in _DTYPES, "a dtype that numflow has")
    return _DTYPES[own.attr["dtype"].type]


def _shape_of(own: NodeDef) -> Shape:
    expect(len(recorded := own.attr["_output_shapes"].list.shape) == 1, "a shape")
    return tuple(None if dim.size == -1 else dim.size for dim in recorded[0].dim)
