"""Host ops: nodes that Python carries out between the native parts of a run, and that may wait."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from numflow import _system
from numflow._memory import Array
from numflow.compiler.passes import counters
from numflow.compiler.passes.split_host import Part
from numflow.compiler.request import Request
from numflow.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NumflowError,
)
from numflow.graph import shapes
from numflow.graph.build import apply
from numflow.graph.core import Graph, Node, Tensor, type_of
from numflow.graph.dtypes import BOOL, DType
from numflow.graph.op import Effect, Kind, Op
from numflow.graph.shapes import Shape
from numflow.graph.walk import explain, label
from numflow.ops.stateful import state
from numflow.runtime.accumulators.waits import Canceller
from numflow.runtime.host.recorder import Recorder
from numflow.runtime.host.unlocking import call_unlocked
from numflow.runtime.session_state import SessionState

V = TypeVar("V")


class Resource:
    """What a session keeps for host ops, outside its variables. A `DeclaredResource` opens it.

    Attributes:
        updates_received: How many updates the resource has brought in from other sessions. A loop
            whose host ops set the global step counts these as its steps.
    """

    updates_received = 0

    def state_dict(self) -> Any:
        """Returns the resource's part of a checkpoint, or `None`."""

    def load_state_dict(self, state: Any, /) -> None: ...

    def note_use(self) -> None:
        """Called on each thread that is about to use the session."""

    def note_write(self, values: Mapping[Tensor, Any]) -> None:
        """Called after variables have been set from outside a run."""

    def note_failure(self, error: BaseException) -> None:
        """Called when training has failed, or has been `Stopped`."""

    def close(self) -> None: ...


class Handler(NamedTuple):
    """The Python side of a host op.

    Attributes:
        call: `call(run, node, *inputs)` carries out the op and returns its result.
        waits: Whether the op may block.
        acts: Whether the op has a side effect. A dry run then repeats its last result instead.
    """

    call: Callable[..., Any]
    waits: bool
    acts: bool


_HANDLERS: dict[Op, Handler] = {}


def define(
    name: str,
    call: Callable[..., Any],
    *,
    waits: bool = False,
    acts: bool = True,
    effect: Effect = Effect.NONE,
) -> Op:
    """Defines a host op. `call`, `waits` and `acts` are as in `Handler`.

    With `Effect.SEND`, the op sends gradients, and a run of it counts as training.
    """
    op = Op(name, Kind.HOST, lambda *inputs, shape, **attrs: shape, effect=effect)
    _HANDLERS[op] = Handler(call, waits, acts)
    return op


def waits(node: Node) -> bool:
    return _HANDLERS[node.op].waits


def build(
    op: Op,
    graph: Graph,
    resource: str,
    inputs: Sequence[Tensor] = (),
    result: tuple[DType, Shape] = (BOOL, ()),
    *,
    after: Any = (),
    name: str | None = None,
    **attrs: Any,
) -> Tensor:
    """Adds a node of a host op, which works on the resource at the path `resource`."""
    controls = state.nodes_in(op.name, after)
    attrs |= {"resource": resource, "shape": result[1]}
    node = apply(op, inputs, result[0], name, graph=graph, controls=controls, **attrs)
    if op.effect is Effect.SEND:
        state.note_training(graph, node)
    return node


class HostResults:
    """The latest result of each host op, which a dry run repeats in place of calling the op.

    A hook's last firing is such a dry run. Results are copied, so they are kept only on request.
    """

    def __init__(self) -> None:
        self._is_keeping = False
        self._results: dict[Node, Any] = {}

    def start_keeping(self) -> None:
        self._is_keeping = True

    def record(self, node: Node, result: Any) -> None:
        if self._is_keeping:
            self._results[node] = _copy(result)

    def repeat(self, node: Node) -> Any:
        if node not in self._results:
            complaint = "has not run yet, and a hook's last firing may not make it"
            raise FailedPreconditionError(explain(node, complaint))
        return _copy(self._results[node])

    def clear(self) -> None:
        self._results.clear()


class HostEngine(Protocol):
    """The members of `Engine` that a run with host ops uses."""

    lock: threading.RLock
    state: SessionState
    host_results: HostResults
    is_closed: bool

    @property
    def resources(self) -> Mapping[str, Resource]: ...
    def resource(self, path: str) -> Resource: ...
    def catch_up(self) -> None: ...
    def run_natively(
        self,
        request: Request,
        arrays: Sequence[Array],
        recorder: Recorder | None,
        timeout: float | None,
    ) -> list[Any]: ...


class HostRun:
    """One run that has host ops. Its thread holds the engine's lock, except while it waits.

    Attributes:
        advanced: The draws whose own counters the run advances.
        canceller: Ends the run's waits.
    """

    advanced: frozenset[Node] = frozenset()
    _has_waited = False

    def __init__(
        self, engine: HostEngine, request: Request, timeout: float | None, recorder: Recorder | None
    ) -> None:
        self.engine, self.canceller, self._recorder = engine, Canceller(), recorder
        self._request = request
        self._timeout, self._start = timeout, time.monotonic()

    def resource(self, node: Node) -> Any:
        """Returns the resource that the host op `node` works on."""
        return self.engine.resource(node.attrs["resource"])

    def wait(self, timeout: float | None, function: Callable[[float | None], V]) -> V:
        """Calls `function`, which may block, while other runs can have the session.

        Its argument is the shorter of `timeout` and the time that the run has left.
        """
        if self._timeout is not None:
            left = round(max(self._timeout - (time.monotonic() - self._start), 0), 3)
            timeout = left if timeout is None else min(timeout, left)
        start = _system.clock_ns() if self._recorder else 0
        self._has_waited = True
        result = call_unlocked(self.engine.lock, function, timeout)
        if self._recorder:
            self._recorder.note_wait(start)
        self.engine.catch_up()
        return result

    def execute(self, parts: list[Part], arrays: Sequence[Array]) -> list[Any]:
        """Runs `parts` in order, with `arrays` as the feeds, and returns the fetched values."""
        if parts[0].ahead:
            return self._read_ahead(parts, arrays)
        request = self._request
        values: dict[Node, Any] = dict(zip(request.feeds, arrays, strict=True))
        drawn: dict[str, Array] = {}  # The counters advanced so far, and their new values.
        try:
            for native, unread, calls, _ in parts:
                if native:
                    feeds = [self._feed(x, values[x], x in unread) for x in native.feeds]
                    results = self.engine.run_natively(native, feeds, self._recorder, self._timeout)
                    values.update(zip(native.fetches, results, strict=True))
                    self.advanced = native.draws or self.advanced
                    names = [draw.inputs[0].name for draw in native.draws or ()]
                    for draw in native.side.draws if native.side else ():
                        names.append(counters.offset_name(draw, native.by_hook))
                    for name in names:
                        drawn[name] = self.engine.state.device.read(name)
                for node in calls:
                    values[node] = self._call(node, values)
        except BaseException as error:
            self._undo(drawn, [node for part in parts for node in part.calls], error)
            raise
        last = {x: position for position, x in enumerate(request.fetches)}
        return [
            values[x] if last[x] == i else _copy(values[x]) for i, x in enumerate(request.fetches)
        ]

    def _read_ahead(self, parts: list[Part], arrays: Sequence[Array]) -> list[Any]:
        """Gets the next batches of streams, and then makes the run in one native part."""
        (_, _, calls, draws), native = parts[0], parts[1].request
        assert native is not None
        self.advanced, read = frozenset(draws), self.engine.state.read
        self._has_waited = True
        numbers: dict[Tensor, int] = {}
        # During a wait, another thread's run may take the batches.
        while self._has_waited and numbers != (now := {x: int(read(x.inputs[0])) for x in draws}):
            numbers, self._has_waited = now, False
            batches = [np.asarray(self._call(node, numbers)) for node in calls]
        return self.engine.run_natively(native, [*arrays, *batches], self._recorder, self._timeout)

    def _call(self, node: Tensor, values: Mapping[Any, Any]) -> Any:
        """Carries out one host op, and records its time if the run is traced."""
        start = _system.clock_ns() if self._recorder else 0
        result = self._result(node, values)
        if self._recorder:
            self._recorder.note_call(node, result, start)
        return result

    def _result(self, node: Tensor, values: Mapping[Any, Any]) -> Any:
        """Calls a host op's handler, and adds the node's name and origin to its errors."""
        call, _, acts = _HANDLERS[node.op]
        if self._request.dry and acts:
            return self.engine.host_results.repeat(node)
        inputs = [values[x] if x in values else x.attrs["value"] for x in node.inputs]
        try:
            result = call(self, node, *inputs)
        except NumflowError as error:
            if "\n  built at " not in str(error):
                error.args = (f"{label(node)}: {error}\n  built at {node.origin}",)
            raise
        self.engine.host_results.record(node, result)
        return result

    def _feed(self, x: Tensor, value: Any, is_unread: bool) -> Array:
        """Checks a value that a native part is to be fed. One that it never reads is zeros."""
        if is_unread:
            return np.zeros([size or 0 for size in x.shape], x.dtype)
        if not isinstance(value, np.ndarray | np.generic):
            raise InvalidArgumentError(explain(x, "can be fetched, but ops cannot work on it"))
        if not shapes.fits(value.shape, x.shape):
            complaint = f"is {type_of(x)}, but gave {shapes.show(value.shape)}; declare its shape"
            raise InvalidArgumentError(explain(x, complaint))
        return np.asarray(value)

    def _undo(self, drawn: dict[str, Array], calls: list[Tensor], error: BaseException) -> None:
        """Puts a failed run's counters back, and tells its training resources of `error`.

        Counters advance in the first part, so that a run made during a wait gets other draws. A
        counter that such a run has advanced further is left alone.
        """
        engine = self.engine
        if engine.is_closed:
            return
        read = engine.state.device.read
        engine.state.store_by_name({x: n - 1 for x, n in drawn.items() if read(x) == n})
        for node in calls:
            if node.op.effect is Effect.SEND and node.attrs["resource"] in engine.resources:
                self.resource(node).note_failure(error)


def _copy(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value
