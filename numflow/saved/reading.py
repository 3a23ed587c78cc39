"""From the arrays of a model's file to a graph, trusting nothing in them.

Each node is checked against its signature, and built again through its op's shape rule.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from numflow import _memory, discovery
from numflow._memory import Array
from numflow.compiler.passes.lower import Pruned, Request
from numflow.errors import DataLossError, FailedPreconditionError, NotFoundError
from numflow.graph import shapes
from numflow.graph.build import apply
from numflow.graph.dtypes import DType, as_dtype
from numflow.graph.graph import Graph, contents
from numflow.graph.node import Node, Operation, ancestors, operands
from numflow.graph.op import REGISTRY, Op
from numflow.graph.origin import Origin
from numflow.graph.shapes import Mismatch, Shape
from numflow.graph.tensor import Tensor, type_of
from numflow.ops import sources
from numflow.ops.control import scan_nodes
from numflow.ops.control.custom import CustomOp
from numflow.ops.linalg import tensordot
from numflow.ops.math import elementwise, scalars
from numflow.ops.nn import convolution, normalization
from numflow.ops.shape import indexing, padding, views
from numflow.ops.stateful import hashing, state
from numflow.proto.graph_pb2 import GraphDef, NodeDef
from numflow.proto.tensor_pb2 import DataType
from numflow.runtime.checkpoints.file_format import MODEL
from numflow.saved.signatures import MAX_ELEMENTS, SIGNATURES, expect
from numflow.tracing.graphs import DATA_TYPES, printable

VERSION = 1
GRAPH, PREPROCESSING, CUSTOM = "numflow/graph", "numflow/preprocessing", "custom"
MAX_GRAPH_BYTES, MAX_NODES, MAX_SCAN_DEPTH = 2**27, 500_000, 8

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
    """It must not be looked up: its file is whatever the model says."""

    def __str__(self) -> str:
        return self.file


def decode(
    source: str, arrays: Mapping[str, Array], notes: Mapping[str, Any], ops: Mapping[str, Any]
) -> Decoded:
    """`source` names the file in messages. The graph keeps the arrays, and does not copy them."""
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
    """The custom ops that the modules of installed plugins hold."""
    values: list[Any] = [plugin.value for plugin in discovery.installed_plugins()]
    packages = {(getattr(v, "__module__", None) or v.__name__).partition(".")[0] for v in values}
    modules = [m for name, m in sys.modules.copy().items() if name.partition(".")[0] in packages]
    return {v._name: v for m in modules for v in vars(m).values() if isinstance(v, CustomOp)}


class _Reader:
    def __init__(self, source: str, arrays: Mapping[str, Array], ops: Mapping[str, Any]) -> None:
        self.graph, self.place = Graph(seed=0), "its header"
        self._source, self._arrays, self._ops = source, arrays, dict(ops)
        self._nodes: dict[str, Any] = {}
        self._bodies: dict[Node, set[Node]] = {}  # For each scan: its body, and what that reads.
        self._depths: dict[Node, int] = {}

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
        expect(name in self._nodes, f"{name!r} to be an earlier node")  # So there is no cycle.
        return self._nodes[name]

    def _value(self, name: str) -> Tensor:
        node: Tensor = self._earlier(name)
        expect(
            isinstance(node, Tensor) and node.op is not scan_nodes.SCAN, f"{name!r} to have a value"
        )
        return node

    def _node(self, own: NodeDef) -> Node:
        names = [name for name in own.input if not name.startswith("^")]
        controls = tuple(self._earlier(name[1:]) for name in own.input if name.startswith("^"))
        expect(not controls or own.op in ("after", "group"), "no control input")
        expect(all(x.op is not scan_nodes.SCAN for x in controls), "no scan as a control input")
        xs = [self._earlier(names.pop(0))] if own.op in ("final", "stacked") else []
        expect(all(x.op is scan_nodes.SCAN for x in xs), "a scan as its first input")
        xs += map(self._value, names)
        stored = {key: json.loads(own.attr[key].s) for key in own.attr.keys() - _DESCRIPTIONS}
        if own.op == CUSTOM:
            y = self._custom(stored["name"])(*xs)
        else:
            expect(own.op in SIGNATURES, "an op that this numflow has; a newer one may")
            signature, op = SIGNATURES[own.op], REGISTRY[own.op]
            parsers = signature.attributes
            expect(stored.keys() == parsers.keys(), f"the attributes {sorted(parsers)}")
            is_operation = op in (state.CHECK, state.GROUP)
            dtype = as_dtype(bool) if is_operation else _dtype_of(own)
            signature.check_dtypes(xs, dtype)
            attrs, place = {}, self.place
            for key, parse in parsers.items():
                self.place = f"the attribute {key!r} of {place}"
                attrs[key] = parse(stored[key], xs)
            self.place = place
            if is_operation:
                return contents(self.graph).add(Operation(op, tuple(xs), attrs, controls))
            if op is sources.PLACEHOLDER:
                y = sources.placeholder(dtype, _shape_of(own))
            else:
                y = self._tensor(op, xs, dtype, {**attrs, "controls": controls})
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

    def _tensor(self, op: Op, xs: list[Tensor], dtype: DType, attrs: dict[str, Any]) -> Tensor:
        """Here stands what each op's builder sees to, and its shape rule takes for granted."""
        if op in (sources.CONSTANT, state.VARIABLE):
            as_dtype(self._arrays[attrs["array"]].dtype)
            return sources.hold(self._arrays[attrs["array"]], self.graph)
        if op is hashing.SHUFFLE:  # It would never return from a position or grid out of range.
            count = _scalar(xs[2])
            expect(0 < count <= hashing.SHUFFLE_MAX_ROWS, "a count that fits 32 bits")
            return hashing.shuffle(elementwise.maximum(xs[0], 0), xs[1], count)
        if op is scan_nodes.SCAN:
            return self._scan(xs, dtype, attrs)
        if op in (indexing.GATHER, indexing.SCATTER):  # These trust their indices.
            op = indexing.TAKE if op is indexing.GATHER else indexing.SCATTER_ADD
        elif op is indexing.PUT:
            expect(xs[2].ndim, "rows")
            size = sources.size_of(xs[2], 0)
            ok = elementwise.require(xs[1] < size, "has no row {value}", xs[1])
            xs[1] = elementwise.where(ok, xs[1], -1)
        elif op is state.DRAW:
            xs = [state.Slot(_scalar(xs[0]), trainable=False)]
        elif op in (scalars.CAST, hashing.UNIT_INTERVAL):
            attrs["dtype"] = dtype.name
        elif op is padding.PAD:
            expect(not xs[1].ndim, "a scalar to pad with")
        elif op is normalization.NORMALIZE:
            expect(xs[0].ndim, "an axis")
        elif op in (convolution.WINDOW_MAX, convolution.WINDOW_SUM):
            rank = xs[0].ndim
            expect(rank > 2 and rank % 2 == 0 and all(xs[0].shape[2:-1:2]), "windows")
        elif op in (tensordot.TENSORDOT, convolution.CONVOLUTION):
            rank = 2 + len(attrs.get("spans", ()))
            expect(xs[1].ndim == rank and xs[1].shape[-1] is not None, f"{rank} axes of weights")
            if op is convolution.CONVOLUTION:
                sizes = *(window.size for window in attrs["spans"]), xs[0].shape[-1]
                is_match = xs[0].ndim == rank > 2 and all(map(shapes.same, sizes, xs[1].shape))
                expect(is_match, "weights that suit its windows")
            # They may be a view that takes no memory, but each of their rows has an offset.
            rows = math.prod(filter(None, xs[1].shape[:-1]))
            _memory.require(32 * rows, lambda complaint: f"{self._source} {complaint}.")
        elif op is scan_nodes.FINAL:
            expect(xs[1] in set(scan_nodes.parts(xs[0]).carries), "one of its scan's carries")
        elif op is scan_nodes.STACKED:
            is_own = xs[1].scans <= xs[0].scans | {xs[0].attrs["scan"]}
            expect(is_own and xs[1] in self._bodies[xs[0]], "a tensor of its scan's body")
            xs[2] = xs[0].inputs[0]
        return apply(op, xs, dtype, graph=self.graph, **attrs)

    def _scan(self, xs: list[Tensor], dtype: DType, attrs: dict[str, Any]) -> Tensor:
        """A step's results are stored unchecked at its number, so the counting is done here."""
        number, count = attrs["scan"], attrs["carries"]
        expect(count and len(xs) > 3 * count + attrs["checks"], "the inputs that it counts")
        steps, carries, firsts, nexts, *_ = scan_nodes.parts(
            Operation(scan_nodes.SCAN, tuple(xs), attrs)
        )
        for i, (carry, first, new) in enumerate(zip(carries, firsts, nexts, strict=True)):
            is_own = carry.op is scan_nodes.CARRY and carry.attrs == {"scan": number, "number": i}
            expect(is_own and carry.dtype == first.dtype == new.dtype, "carries of one dtype each")
            for at, x in (1 + count + i, first), (1 + 2 * count + i, new):
                xs[at] = views.broadcast_to(x, sources.shape(carry))
        expect(steps.ndim == 1 and type_of(carries[0]) == "int64[]", "a count of its steps")
        expect(all(number not in x.scans for x in (steps, *firsts)), "to start from outside itself")
        length = sources.size_of(steps, 0)
        xs[1 + count] = length - 1 if attrs["reverse"] else sources.zeros_like(length)
        xs[1 + 2 * count] = elementwise.add(carries[0], -1 if attrs["reverse"] else 1)
        scan = apply(scan_nodes.SCAN, xs, dtype, **attrs)
        body = set(ancestors(xs, lambda x: operands(x) if x.scans - scan.scans else ()))
        inner = [x for x in body if x.op is scan_nodes.SCAN and x.scans - scan.scans]
        expect(all(x.attrs["scan"] != number for x in inner), "not to be inside itself")
        used = {x for x in body if x.op is scan_nodes.CARRY and x.attrs["scan"] == number}
        expect(used == set(carries), "a first value for each carry")
        self._depths[scan] = depth = 1 + max(map(self._depths.__getitem__, inner), default=0)
        expect(depth <= MAX_SCAN_DEPTH, f"scans that nest at most {MAX_SCAN_DEPTH} deep")
        self._bodies[scan] = body
        return scan


def _dtype_of(own: NodeDef) -> DType:
    expect(own.attr["dtype"].type in _DTYPES, "a dtype that numflow has")
    return _DTYPES[own.attr["dtype"].type]


def _shape_of(own: NodeDef) -> Shape:
    expect(len(recorded := own.attr["_output_shapes"].list.shape) == 1, "a shape")
    return tuple(None if dim.size == -1 else dim.size for dim in recorded[0].dim)


def _scalar(x: Tensor) -> int:
    expect(x.op is sources.CONSTANT and not x.ndim, f"{x.name!r} to be a stored scalar")
    return int(x.attrs["value"])
