"""The dataflow graph of a traced run: which kernel read which result, and how long buffers lived.

The graph is derived from the views of the timed calls alone, so every back end gets the same one.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numflow.backends.timings import Span, Timing
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.instance import PlanInstance
from numflow.compiler.kernel import Loop
from numflow.compiler.plan import Call, Space, View
from numflow.graph.core import Graph, Node, Tensor, contents
from numflow.graph.dtypes import DType
from numflow.graph.op import REGISTRY, Kind
from numflow.graph.walk import written_by_user
from numflow.tracing.graphs import Naming, line_of, plain

WAIT = "wait"


class Launch(NamedTuple):
    """A native run: its plan, its kernels in order, and the tensors that went in and came out."""

    instance: PlanInstance
    timings: Sequence[Timing]
    fed: Sequence[tuple[Tensor, Sizes]]
    fetched: Sequence[tuple[Tensor, View]]


class HostCall(NamedTuple):
    """A host op: when it ran, the waits within that time, and the shape of its result."""

    node: Tensor
    span: Span
    waits: Sequence[Span]
    shape: Sizes


@dataclass(eq=False)
class Output:
    """An array that a step of the dataflow graph produces.

    Attributes:
        size: The array's size in bytes.
        is_temporary: Whether the array is in the arena, and not a variable, a constant or a feed.
        allocated: The bytes of the arena that the array newly takes.
        is_piece: Whether the array is one of several that together fill a buffer.
        freed: When the array's last reader ended, or else when its launch did.
    """

    owner: Step
    dtype: DType
    shape: tuple[int, ...]
    size: int
    is_temporary: bool = False
    allocated: int = 0
    is_piece: bool = False
    freed: int | None = None

    @property
    def port(self) -> int:
        return self.owner.outputs.index(self)

    @property
    def name(self) -> str:
        return f"{self.owner.name}:{self.port}" if self.port else self.owner.name


@dataclass(eq=False)
class Step:
    """A node of the dataflow graph: a kernel, a host op, or a feed, variable or constant.

    Attributes:
        sources: The names of the user's nodes that the step computes.
        flops, moved: Floating-point operations and bytes, over all its launches.
        scratch, persistent: The bytes that the step needs while it runs, and keeps between runs.
    """

    name: str
    op: str
    line: str = ""
    sources: Sequence[str] = ()
    inputs: list[Output] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    flops: int = 0
    moved: int = 0
    scratch: int = 0
    persistent: int = 0
    is_on_host: bool = False


class Flow:
    """Builds the dataflow graph of a run from its native launches and host calls.

    Attributes:
        steps: The graph's nodes, each after its inputs.
    """

    def __init__(self, graph: Graph) -> None:
        self.steps: list[Step] = []
        self._name, self._graph = Naming(graph), graph
        self._taken: set[str] = set()
        self._given: dict[Hashable, Output] = {}  # Variables and constants.
        self._values: dict[Node, Output] = {}  # Feeds, fetches and the results of host ops.
        self._fed: Sequence[tuple[Tensor, Sizes]] = ()
        self._arena: dict[int, list[Output]] = {}  # By place: what has filled the buffer there.
        self._written: dict[Call[View], list[Output]] = {}

    def add_launch(self, launch: Launch) -> None:
        self._fed, self._arena, self._written = launch.fed, {}, {}
        self._instance = launch.instance
        for timing in launch.timings:
            self._add_kernel(timing)
        for x, view in launch.fetched:
            for output in self._arena.get(view.place, ()):
                output.freed, self._values[x] = None, output
        end = max((span.end for timing in launch.timings for span in timing.spans), default=0)
        for output in (x for outputs in self._arena.values() for x in outputs):
            output.freed = output.freed or end

    def add_host_call(self, call: HostCall) -> None:
        """Adds a host op. Its waits become a separate step, so that they do not count as work."""
        node, span, waits, shape = call
        name, line = self._name(node), line_of(node)
        step = Step(self._unique(name), plain(node.op.name), line, [name], is_on_host=True)
        if waits:
            own = self._name.claim(f"{name}/{WAIT}")
            self.steps.append(Step(own, WAIT, line, [name], spans=list(waits), is_on_host=True))
        edges = [span.start, *(time for wait in waits for time in wait[:2]), span.end]
        step.spans = list(map(Span, edges[::2], edges[1::2]))
        step.inputs = [self._values[x] for x in dict.fromkeys(node.inputs) if x in self._values]
        self._values[node] = self._hold(step, node.dtype, shape)

    def _add_kernel(self, timing: Timing) -> None:
        calls = timing.calls  # Empty for a GPU kernel that only does bookkeeping.
        main = max(calls, key=lambda call: (_flops(call), _moved(call)), default=None)
        node = self._instance.node(main.node) if main else None
        sources = dict.fromkeys(x for call in calls for x in sources_of(call, self._instance))
        ops = dict.fromkeys(op for call in calls for op in _ops(call, self._instance))
        step = Step(
            self._unique("numflow/control" if node is None else self._name.of_work(node)),
            plain("+".join(ops)) or "control",
            "" if node is None else line_of(node),
            [self._name.of_work(x) for x in sources],
            spans=timing.spans,
            scratch=timing.scratch,
        )
        end = max(span.end for span in step.spans)
        for call in calls:
            read = [x for view in (*call.inputs, *call.operands) for x in self._producers(view)]
            for output in *read, *self._written.get(call, ()):
                if output.owner is not step and output not in step.inputs:
                    step.inputs.append(output)
            for output in self._in_arena(call):
                output.freed = max(output.freed or 0, end)
            if call not in self._written:  # A GPU may take several kernels over one call.
                step.flops += timing.launches * _flops(call)
                step.moved += timing.launches * _moved(call)
            self._written[call] = [self._write(step, call, view) for view in call.outputs]
        self.steps.append(step)

    def _in_arena(self, call: Call[View]) -> list[Output]:
        places = (x.place for x in (*call.inputs, *call.operands) if x.space is Space.ARENA)
        return [output for place in places for output in self._arena.get(place, ())]

    def _write(self, step: Step, call: Call[View], view: View) -> Output:
        output = Output(step, view.dtype, view.shape, _size(view))
        step.outputs.append(output)
        output.is_temporary = view.space is Space.ARENA
        if output.is_temporary and any(x[:2] == view[:2] for x in call.operands):
            self._arena.setdefault(view.place, []).append(output)  # The call adds to the buffer.
        elif output.is_temporary:
            output.allocated, output.is_piece = output.size, call.node.op.kind is Kind.VIEW
            unread = [x for x in self._arena.get(view.place, ()) if x.freed is None]
            self._arena[view.place] = [output]
            for other in unread:
                if other.is_piece and output.is_piece:
                    self._arena[view.place].append(other)
                else:
                    other.freed = step.spans[0].start
        return output

    def _producers(self, view: View) -> Iterable[Output]:
        if view.space is Space.ARENA:
            return self._arena.get(view.place, ())
        if view.space is Space.FEED:
            x, shape = self._fed[view.place]
            if x not in self._values:
                self._values[x] = self._ready(x, "feed", shape)
            return [self._values[x]]
        if view.space is Space.STATE and view.place in self._graph:  # Not a side counter.
            if view.place not in self._given:
                variable = contents(self._graph).nodes[view.place]
                assert isinstance(variable, Tensor)
                output = self._given[view.place] = self._ready(variable, "variable", variable.shape)
                output.owner.persistent = output.size
            return [self._given[view.place]]
        if view.space is Space.CONSTANT and (array := self._instance.array(view.place)).ndim:
            if id(array) not in self._given:
                step = Step(self._name.claim("constant"), "constant", persistent=array.nbytes)
                self._given[id(array)] = self._hold(step, array.dtype, array.shape)
            return [self._given[id(array)]]
        return ()

    def _ready(self, x: Tensor, op: str, shape: Any) -> Output:
        step = Step(self._unique(self._name(x)), op, line_of(x))
        return self._hold(step, x.dtype, shape)

    def _hold(self, step: Step, dtype: DType, shape: tuple[int, ...]) -> Output:
        step.outputs.append(Output(step, dtype, shape, math.prod(shape) * dtype.itemsize))
        self.steps.append(step)
        return step.outputs[-1]

    def _unique(self, name: str) -> str:
        """Names a step. A node's first step keeps the node's name, which TensorBoard looks up."""
        name = self._name.claim(f"{name}/part") if name in self._taken else name
        self._taken.add(name)
        return name


def sources_of(call: Call[View], instance: PlanInstance) -> list[Node]:
    """The nodes of the user's program that `call` computes, or computes the gradients of."""
    return list(dict.fromkeys(written_by_user(instance.node(x)) for x in call.sources))


def _ops(call: Call[View], instance: PlanInstance) -> list[str]:
    """Names a call's ops: the primitive that does most of the work, and then the user's ops."""
    if call.kind is Kind.MAP and not call.formula.instructions:
        return ["copy"]
    core = () if call.kind is Kind.MAP else (call.node.op.name,)
    return [*core, *(node.op.name for node in sources_of(call, instance))]


def _size(view: View) -> int:
    """The bytes that a view touches. Broadcasts and overlapping windows count once."""
    if view.space is Space.INDEX or 0 in view.shape:
        return 0
    pairs = list(zip(view.shape, view.strides, strict=True))
    reach = 1 + sum((size - 1) * abs(stride) for size, stride in pairs)
    return min(math.prod(size for size, stride in pairs if stride), reach) * view.dtype.itemsize


def _moved(call: Call[View]) -> int:
    """The bytes that a call reads and writes."""
    views = [*call.inputs, *call.operands, *call.outputs]
    if call.kind is Kind.GATHER:  # A gather reads only the rows that it writes.
        views[0] = call.outputs[0]
    return sum(map(_size, views))


def _flops(call: Call[View]) -> int:
    """The floating-point operations of a call, by the `cost` rules of its ops."""
    shape = (*call.operands, *call.outputs)[0].shape
    total = 0
    if kernel := call.kernel:
        points = tuple(size for axis, size in enumerate(shape) if axis not in kernel.axes)
        for part in kernel.body:
            steps, sizes = (part.steps, shape) if isinstance(part, Loop) else ((part,), points)
            ops = (REGISTRY[s.function] for s in steps if s.function and "float" in s.dtype)
            total += sum(op.cost(sizes, sizes) for op in ops if op.cost)
    if call.inputs and call.inputs[0].dtype.kind == "f" and (cost := call.node.op.cost):
        total += cost(shape, *(view.shape for view in call.inputs))
    return total
