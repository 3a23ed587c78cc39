"""Builds an ONNX graph from a saved model. Each op's record says what the op becomes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.core import Node, Tensor, operands
from numflow.graph.dtypes import BOOL, INT32, INT64, DType
from numflow.graph.names import Names
from numflow.graph.op import Kind, Op
from numflow.graph.walk import ancestors
from numflow.ops import sources
from numflow.ops.control import scan_nodes
from numflow.ops.onnx import Axis, flip, forbid_broadcasting, unsupported
from numflow.saved.onnx_sizes import SizeOrigins
from numflow.saved.reading import Decoded

MAX_BYTES = 2**31 - 2**24  # The most bytes of weights. A protobuf message holds 2 GiB.
OPSET, IR_VERSION = 20, 9


class _Emitted(NamedTuple):
    """An ONNX node, and the names that it reads, from within its subgraphs too."""

    node: onnx.NodeProto
    reads: set[str]


class _Check(NamedTuple):
    """A check: all of `ok` must be true if the model's outputs need the tensor `guarded`."""

    guarded: str
    ok: str


def _info(name: str, dtype: DType, shape: Sequence[Any]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def _live(emitted: list[_Emitted], outputs: Iterable[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that `outputs` need, and the names that those read from elsewhere."""
    kept, wanted = [], set(outputs)
    for node, reads in reversed(emitted):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.difference_update(node.output)
            wanted |= reads
    return kept[::-1], wanted


class OnnxGraphBuilder:
    """Converts one model. It implements `ops.onnx.OnnxBuilder`, which documents those methods.

    Each node is emitted in the outermost loop that has its inputs, so that loops repeat no work.
    But nothing leaves a `while`, which may make no step.
    """

    def __init__(self, model: Decoded) -> None:
        self._model, self._claim = model, Names().claim
        self._names: dict[Node, str] = {x: self._claim(name) for name, x in model.inputs.items()}
        self._scopes: list[list[_Emitted]] = [[]]  # The graph, and the bodies of the open loops.
        self._checks: list[list[_Check]] = [[]]  # For each scope.
        # For each node that is being converted: what it requires, as tensors or ONNX names.
        self._conditions: dict[Node, list[Tensor | str]] = {}
        self._sizes = SizeOrigins()
        self._depths: dict[str, int] = {}
        self._floor = 0  # The depth of the innermost open `while`.
        self._arrays: dict[str, Any] = {}
        request = Request(model.graph, (*model.outputs.values(),), feeds=(*model.inputs.values(),))
        self._loops = [x for x in Pruned(request).nodes if x.op.kind is Kind.LOOP]

    def graph(self) -> onnx.GraphProto:
        """Converts the whole model."""
        inputs, outputs = self._model.inputs, self._model.outputs
        for name in outputs:
            if self._claim(name) != name:
                raise InvalidArgumentError(f"In ONNX, {name!r} cannot name an input and an output.")
        with self._model.graph:
            for scan in self._loops:  # In order, so that no loop is emitted inside a later one.
                if scan_nodes.is_loop(scan) and not scan.scans:
                    self.name(scan)
            results = [self.name(y) for y in outputs.values()]
            if ok := self._all_checks(results):
                results = self._failing_unless(ok, results, outputs.values())
            for name, result in zip(outputs, results, strict=True):
                self._emit(helper.make_node("Identity", [result], [name]))
        nodes, read = _live(self._scopes[0], outputs)
        arrays = {name: array for name, array in self._arrays.items() if name in read}
        if sum(array.nbytes for array in arrays.values()) > MAX_BYTES:
            raise InvalidArgumentError("The weights are over 2 GiB, the limit for an ONNX file.")
        return helper.make_graph(
            nodes,
            "numflow",
            [
                _info(
                    name,
                    x.dtype,
                    [f"{name}_{i}" if n is None else n for i, n in enumerate(x.shape)],
                )
                for name, x in inputs.items()
            ],
            [_info(name, y.dtype, y.shape) for name, y in outputs.items()],
            [numpy_helper.from_array(array, name) for name, array in arrays.items()],
        )

    def name(self, tensor: Node) -> str:
        def needs(x: Node) -> Sequence[Node]:
            if x in self._names or scan_nodes.is_loop(x):
                return ()
            shape_inputs = (
                () if x.op.kind is Kind.LOOP else (z for z in x.inputs if None in z.shape)
            )
            return *operands(x), *shape_inputs

        for y in ancestors([tensor], needs):
            if y not in self._names:
                with context.setting(context.SOURCE, y):
                    result = self._convert(y)
                self._names[y] = self._name_of(result)
                for ok in self._conditions.pop(y, ()):
                    self._add_check(self._names[y], self._name_of(ok))
        return self._names[tensor]

    def _name_of(self, value: Tensor | str) -> str:
        return value if isinstance(value, str) else self.name(value)

    def require(self, y: Tensor, ok: Tensor | str) -> None:
        self._conditions.setdefault(y, []).append(ok)

    def require_size(self, y: Tensor, x: Tensor, axis: int, least: int) -> None:
        if x.shape[axis] is None:
            self.require(y, sources.size_of(x, axis) >= least)

    def require_equal(self, y: Tensor, sizes: Sequence[Axis | int]) -> None:
        if len(distinct := {self._sizes.identity(size): size for size in sizes}) > 1:
            values: Any = (
                s if isinstance(s, int) else sources.size_of(*s) for s in distinct.values()
            )
            first, *others = values
            for other in others:
                self.require(y, other == first)

    def is_same_size(self, a: Axis, b: Axis) -> bool:
        return self._sizes.identity(a) == self._sizes.identity(b)

    def is_step_number(self, x: Tensor) -> bool:
        return x.op is scan_nodes.CARRY and x.attrs["number"] == 0

    def _add_check(self, guarded: str, ok: str) -> None:
        depth = max(self._floor, self._depths.get(guarded, 0), self._depths.get(ok, 0))
        self._checks[depth].append(_Check(guarded, ok))

    def _all_checks(self, results: Iterable[str]) -> str | None:
        """Emits whether the innermost scope's checks on `results` pass; `None` if it has none."""
        nodes, needed = _live(self._scopes[-1], results)
        needed.update(name for node in nodes for name in node.output)
        counts = [
            self.op("ReduceSum", self.cast(self.op("Not", ok), BOOL, INT32), keepdims=0)
            for ok in dict.fromkeys(ok for guarded, ok in self._checks[-1] if guarded in needed)
        ]
        if not counts:
            return None
        failures = functools.reduce(functools.partial(self.op, "Max"), counts)
        return self.op("Equal", failures, self.constant(0, INT32))

    def _failing_unless(self, ok: str, names: list[str], outputs: Iterable[Tensor]) -> list[str]:
        """Returns the outputs `names`, made to fail the run unless `ok` is true.

        ONNX has no assertion, but an index that is out of range fails a run on most providers. On
        the others, floats become NaN. Other dtypes have no such value, so they pass through a
        reshape that no provider can do.
        """
        index = self.cast(self.op("Not", ok), BOOL, INT64)
        ok = self.op("And", ok, self.op("Gather", self.constant([True], BOOL), index))
        size = self.op("Where", ok, self.constant([1]), self.constant([2]))
        zero = self.op("Reshape", self.constant([0]), size)
        return [
            self.op("Where", ok, name, self.constant(np.nan, y.dtype))
            if y.dtype.kind == "f"
            else self.op("Reshape", name, self.op("Add", self.op("Shape", name), zero), allowzero=1)
            for name, y in zip(names, outputs, strict=True)
        ]

    def _convert(self, y: Any) -> str | Tensor:
        """Emits `y` by its op's ONNX form, or else returns its expansion."""
        op: Op = y.op
        if scan_nodes.is_loop(y):
            return self._loop(y)
        if op.kind is Kind.MAP:
            forbid_broadcasting(self, y)
        result: str | Tensor | None = None
        if op.onnx:
            result = op.onnx(self, y, *(self._names[x] for x in operands(y)))
        if result is None and op.expand:
            result = op.expand(*y.inputs, **y.attrs)
        return unsupported(self, y) if result is None else result

    def constant(self, value: Any, dtype: DType = INT64, name: str = "constant") -> str:
        self._arrays[name := self._claim(name)] = np.asarray(value, dtype)
        return name

    def op(self, kind: str, *inputs: str, results: int = 1, pick: int = -1, **attrs: Any) -> str:
        outputs = [self._claim(kind) for _ in range(results)]
        self._emit(helper.make_node(kind, inputs, outputs, outputs[0], **attrs))
        return outputs[pick]

    def cast(self, name: str, source: DType, target: DType) -> str:
        to = helper.np_dtype_to_tensor_dtype(target)
        return name if source == target else self.op("Cast", name, to=to)

    def size(self, x: Tensor, axis: int) -> str:
        if x.shape[axis] is not None:
            return self.constant([x.shape[axis]])
        if x.scans and not (origin := self._sizes.origin(x, axis))[0].scans:
            x, axis = origin  # A scan of no steps has no row to measure.
        return self.op("Shape", self.name(x), start=axis, end=axis + 1)

    def repaired(
        self, name: str, y: Tensor, is_right: str, repair: Callable[..., str], x: str
    ) -> str:
        depth, branches, reads = len(self._scopes), {}, set[str]()
        for key, compute in ("then_branch", lambda name, x: name), ("else_branch", repair):
            self._scopes.append([])
            copies = [self._claim("copy"), self._claim("copy")]
            for outer, copy in zip((name, x), copies, strict=True):
                self._emit(helper.make_node("Identity", [outer], [copy]), depth=depth)
            result = compute(*copies)
            nodes, own = _live(self._scopes.pop(), [result])
            output = _info(result, y.dtype, [None] * y.ndim)
            branches[key] = helper.make_graph(nodes, self._claim("branch"), [], [output])
            reads |= own
        self._emit(
            helper.make_node("If", [is_right], [end := self._claim("If")], **branches), reads
        )
        return end

    def _emit(self, node: onnx.NodeProto, reads: Iterable[str] = (), depth: int = 0) -> None:
        reads = {*node.input, *reads}
        depth = max(depth, self._floor, *(self._depths.get(name, 0) for name in reads))
        self._depths |= dict.fromkeys(node.output, depth)
        self._scopes[depth].append(_Emitted(node, reads))

    def _loop(self, scan: Tensor) -> str:
        """Emits a scan or a `while` as a `Loop`, and names all of the scan's results."""
        parts, depth = scan_nodes.parts(scan), len(self._scopes)
        results = [x for x in self._loops if not scan_nodes.is_loop(x) and x.inputs[0] is scan]
        stacks = [x for x in results if x.op is scan_nodes.STACKED]
        given = [*parts.nexts, *(x.inputs[1] for x in stacks)]
        is_while, floor, true = scan.op is scan_nodes.WHILE, self._floor, self.constant(True, BOOL)
        starts = [self.op("Squeeze", self.size(parts.steps, 0)) if parts.steps.ndim else ""]
        starts += self.name(parts.firsts[1]) if is_while else true, *map(self.name, parts.firsts)
        if is_while:
            roots = [*given, *parts.checks]
            for x in ancestors(roots, lambda x: operands(x) if x.scans - scan.scans else ()):
                if x.scans <= scan.scans:
                    self.name(x)
            self._floor = depth
        types = [(INT64, ()), (BOOL, ()), *((x.dtype, x.shape) for x in parts.carries)]
        inputs = [self._claim("carry") for _ in types]
        self._depths |= dict.fromkeys(inputs, depth)
        self._names = {x: s for x, s in self._names.items() if scan.attrs["scan"] not in x.scans}
        self._names |= zip(parts.carries, inputs[2:], strict=True)
        self._scopes.append([])
        self._checks.append([])
        names, kinds = [*map(self.name, given)], [(x.dtype, x.shape) for x in given]
        goes_on = names[1] if is_while else inputs[1]
        if ok := self._all_checks([*names, *map(self.name, parts.checks)]):
            # One more carry, the first: whether the checks of all steps so far have passed.
            inputs.insert(2, passed := self._claim("carry"))
            self._depths[passed] = depth
            starts.insert(2, true)
            types.insert(2, (BOOL, ()))
            names, kinds = [self.op("And", passed, ok), *names], [(BOOL, ()), *kinds]
            goes_on = self.op("And", goes_on, names[0]) if is_while else goes_on
        outputs = [self._claim("next") for _ in range(1 + len(names))]
        for name, output in zip([goes_on, *names], outputs, strict=True):
            self._emit(helper.make_node("Identity", [name], [output]), depth=depth)
        nodes, reads = _live(self._scopes.pop(), outputs)
        self._checks.pop()
        self._floor = floor
        self._names = {x: s for x, s in self._names.items() if self._depths.get(s, 0) < depth}
        body = helper.make_graph(
            nodes,
            self._claim("body"),
            [_info(name, *own) for name, own in zip(inputs, types, strict=True)],
            [_info(name, *own) for name, own in zip(outputs, [(BOOL, ()), *kinds], strict=True)],
        )
        ends = [self._claim("Loop") for _ in names]
        self._emit(helper.make_node("Loop", starts, ends, ends[0], body=body), reads - {*inputs})
        if ok:
            self._add_check(ends[0], ends[0])
        named = dict(zip((*parts.carries, *stacks), ends[bool(ok) :], strict=True))
        for x in results:
            if x.op is scan_nodes.FINAL:
                self._names[x] = named[x.inputs[1]]
            elif isinstance(x, Tensor):
                name = self._with_row_shape(named[x], x, scan)
                self._names[x] = flip(self, name, 0) if scan.attrs["reverse"] else name
        return ends[0]

    def _with_row_shape(self, name: str, stack: Tensor, scan: Tensor) -> str:
        """Restores the run-time sizes of a stack's rows, which a loop of no steps gives as 0."""
        if stack.shape[0] or None not in stack.shape[1:]:
            return name
        axes = [
            (stack, axis) if size is not None else self._sizes.origin(stack, axis)
            for axis, size in enumerate(stack.shape)
        ]
        if any(x.scans - scan.scans for x, _ in axes):  # Only a step could compute that size.
            self._add_check(name, self.name(sources.size_of(scan.inputs[0], 0) > 0))
            return name
        shape = self.op("Concat", *(self.size(*axis) for axis in axes), axis=0)
        return self.op("Reshape", name, shape, allowzero=1)
