"""Accumulators in a graph. Their methods build host ops, which call an accumulator on arrays."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

import numpy as np

from numflow._arguments import integer, optional_name, real
from numflow.declarations.resources import Resources
from numflow.errors import InvalidArgumentError
from numflow.graph import context, dtypes, shapes
from numflow.graph.build import error_context
from numflow.graph.core import Node, Operation, Tensor, contents, type_of
from numflow.graph.dtypes import BOOL, FLOAT64, INT64, DType
from numflow.graph.op import Effect, Op
from numflow.graph.shapes import Shape
from numflow.graph.walk import graph_of
from numflow.ops import sources
from numflow.ops.stateful import state
from numflow.runtime.accumulators.base import INT64_MIN, BaseAccumulator
from numflow.runtime.accumulators.dense import Accumulator
from numflow.runtime.accumulators.pending import FLOAT16, AccumulatorSettings, check_settings
from numflow.runtime.accumulators.sparse import IndexedSlices, SparseAccumulator
from numflow.runtime.engine import Engine
from numflow.runtime.host import containers, host_ops
from numflow.runtime.host.host_ops import HostRun


class _SessionAccumulator(host_ops.Resource):
    """A session's link to its accumulator. A shared one may be reset, so it is looked up anew."""

    def __init__(self, declared: _GraphAccumulator, device: str) -> None:
        self._declared, self._device = declared, device
        self._own = None if declared.shared_name else self._make()

    def _make(self) -> BaseAccumulator[Any]:
        dtype, shape, reduction = self._declared._settings
        return self._declared._kind(dtype, shape, reduction_type=reduction, device=self._device)

    def get(self) -> Any:
        wanted = self._declared
        if not wanted.shared_name:
            return self._own
        found = containers.find(wanted.container, wanted.shared_name, self._make)
        if type(found) is not wanted._kind or found._settings != wanted._settings:
            is_accumulator = isinstance(found, BaseAccumulator)
            theirs = _describe(type(found), found._settings) if is_accumulator else "SyncReplicas"
            raise InvalidArgumentError(
                f"{wanted.shared_name!r} in the container {wanted.container!r} is {theirs}, but "
                f"is declared here as {_describe(wanted._kind, wanted._settings)}."
                f"\n  built at {wanted.operation.origin}"
            )
        return found

    def state_dict(self) -> Any:
        return self.get()._snapshot()

    def load_state_dict(self, state: Any, /) -> None:
        self.get()._load_snapshot(state)


class _Declared(NamedTuple):
    """The resource that an accumulator declares in its graph. Sessions open it on first use."""

    accumulator: _GraphAccumulator
    opens_with_session: bool = False

    def open(self, engine: Engine) -> _SessionAccumulator:
        return _SessionAccumulator(self.accumulator, engine.device_name)


def _describe(kind: type, settings: AccumulatorSettings) -> str:
    shape = shapes.show(settings.shape) if settings.shape else " of any shape"
    return f"a {settings.reduction_type} {kind.__name__} of {settings.dtype}{shape}"


def _of(run: HostRun, node: Node) -> Any:
    return run.resource(node).get()


def _apply_grad(run: HostRun, node: Node, weight: Any, step: Any, *gradient: Any) -> Any:
    local_step = None if node.attrs["has_default_step"] else int(step)
    return np.bool_(
        _of(run, node).apply_grad(*gradient, local_step=local_step, weight=float(weight))
    )


def _take_grad(run: HostRun, node: Node, num_required: Any) -> Any:
    accumulator = _of(run, node)
    return run.wait(
        node.attrs["timeout"],
        lambda timeout: accumulator._take(int(num_required), timeout, run.canceller),
    )


def _wait_for_step(run: HostRun, node: Node, step: Any) -> Any:
    accumulator = _of(run, node)
    return run.wait(
        node.attrs["timeout"],
        lambda timeout: np.int64(accumulator._wait_for_step(int(step), timeout, run.canceller)),
    )


def _reading(name: str, read: Any) -> Op:
    return host_ops.define(name, lambda run, node: np.int64(read(_of(run, node))), acts=False)


HANDLE = host_ops.define("accumulator", _of, acts=False)
APPLY = host_ops.define("apply_grad", _apply_grad, effect=Effect.SEND)
TAKE = host_ops.define("take_grad", _take_grad, waits=True)
FIELD = host_ops.define("slices_field", lambda run, node, x: x[node.attrs["field"]], acts=False)
WAIT = host_ops.define("wait_for_step", _wait_for_step, waits=True)
SET_STEP = host_ops.define("set_global_step", lambda run, n, s: _of(run, n).set_global_step(int(s)))
CLOSE = host_ops.define("close_accumulator", lambda run, node: _of(run, node).close())
STEP = _reading("accumulator_step", lambda accumulator: accumulator.global_step)
COUNT = _reading("num_accumulated", lambda accumulator: accumulator.num_accumulated())
DROPPED = _reading("num_dropped", lambda accumulator: accumulator.num_dropped())


class _GraphAccumulator:
    """The base of the accumulators in a graph, with every method but `apply_grad` and `take_grad`.

    Each op that a method builds first runs the ops that it is `after`.

    Attributes:
        operation: The node that declares the accumulator.
        handle: Fetching it gives the session's accumulator on arrays.
    """

    _kind: ClassVar[type[BaseAccumulator[Any]]]

    def __init__(
        self,
        dtype: Any,
        shape: Any = None,
        *,
        container: str = "",
        shared_name: str | None = None,
        reduction_type: str = "MEAN",
        name: str | None = None,
    ) -> None:
        self._settings = check_settings(dtype, shape, reduction_type)
        if self._settings.dtype == FLOAT16:
            raise InvalidArgumentError(
                "In a graph, an accumulator is float32 or float64, not float16."
            )
        containers.check_names(container, shared_name)
        self.container, self.shared_name = container, shared_name
        self._graph = graph = graph_of()
        self._path = contents(graph).claim_path(
            context.SCOPE.get() + (optional_name(name) or "accumulator")
        )
        self._applied_shapes: list[Shape] = []  # The shapes of the gradients, or of their rows.
        self.handle: Tensor = self._build(HANDLE, result=(INT64, ()))
        self.operation: Operation = state.group(self.handle, name=name)
        Resources.of(graph).declare(self._path, _Declared(self))

    @property
    def global_step(self) -> Tensor:
        """The accumulator's own step, as an int64 scalar."""
        return self._build(STEP, result=(INT64, ()))

    def num_accumulated(self, *, after: Any = (), name: str | None = None) -> Tensor:
        """How many gradients the next take would get."""
        return self._build(COUNT, result=(INT64, ()), after=after, name=name)

    def num_dropped(self, *, after: Any = (), name: str | None = None) -> Tensor:
        """How many gradients have been dropped as stale, in all."""
        return self._build(DROPPED, result=(INT64, ()), after=after, name=name)

    def set_global_step(self, step: Any, *, after: Any = (), name: str | None = None) -> Operation:
        """An operation that sets the step. Gradients that are held stay."""
        return state.group(
            self._build(SET_STEP, [self._integer("step", step)], after=after), name=name
        )

    def wait_for_step(
        self, step: Any, timeout: float | None = None, *, after: Any = (), name: str | None = None
    ) -> Tensor:
        """Waits until the accumulator's step is at least `step`, and gives the step it found."""
        inputs, seconds = [self._integer("step", step)], _timeout(timeout)
        return self._build(WAIT, inputs, (INT64, ()), after=after, name=name, timeout=seconds)

    def close(self, *, after: Any = (), name: str | None = None) -> Operation:
        """An operation that cancels waits, and refuses later waits and gradients."""
        return state.group(self._build(CLOSE, after=after), name=name)

    def _build(self, op: Op, *arguments: Any, **keywords: Any) -> Tensor:
        graph_of([*(arguments[0] if arguments else ()), self._graph.global_step])
        return host_ops.build(op, self._graph, self._path, *arguments, **keywords)

    def _tensor(self, what: str, value: Any, dtype: DType, rank: int | None = None) -> Tensor:
        in_context = error_context(f"The {what} for the accumulator", self._path)
        if not isinstance(value, Node):
            array = sources.snapshot(dtypes.convert(value, dtype, in_context), in_context)
            value = sources.hold(array, self._graph)
        x = sources.as_tensor(value)
        if not dtypes.casts_within_kind(x.dtype, dtype) or rank not in (None, x.ndim):
            wanted = {0: f"a scalar of {dtype}", 1: f"a vector of {dtype}"}.get(rank or 0, dtype)
            raise InvalidArgumentError(in_context(f"must be {wanted}, not {type_of(x)}"))
        return x

    def _integer(self, what: str, value: Any, low: int = INT64_MIN) -> Tensor:
        value = value if isinstance(value, Node) else integer(what, value, low)
        return self._tensor(what, value, INT64, 0)

    def _note_shape(self, shape: Shape, declared: Shape | None, what: str) -> None:
        if declared is not None and not _agree(shape, declared):
            complaint = f"has the shape {shapes.show(shape)}, not {shapes.show(declared)}"
            raise InvalidArgumentError(
                error_context(f"{what} for the accumulator", self._path)(complaint)
            )
        self._applied_shapes.append(shape)

    def _apply(self, gradient: list[Tensor], local_step: Any, weight: Any, **rest: Any) -> Tensor:
        weight = weight if isinstance(weight, Node) else real("weight", weight)
        first = [
            self._tensor("weight", weight, FLOAT64, 0),
            self._integer("local_step", 0 if local_step is None else local_step),
        ]
        rest |= {"has_default_step": local_step is None}
        return self._build(APPLY, [*first, *gradient], (BOOL, ()), **rest)

    def _take(self, num_required: Any, timeout: Any, shape: Shape, **rest: Any) -> Tensor:
        inputs = [self._integer("num_required", num_required, 1)]
        result = self._settings.dtype, shape
        return self._build(TAKE, inputs, result, timeout=_timeout(timeout), **rest)

    def _likely_shape(self, declared: Shape | None) -> Shape:
        """The declared shape, filled in with the sizes that the graph's gradients so far share."""
        known = [
            shape for shape in self._applied_shapes if len(shape) == len(self._applied_shapes[0])
        ]
        sizes = zip(*known, strict=True)
        common = tuple(same[0] if len(set(same)) == 1 else None for same in sizes)
        if declared is None or not known:
            return common if declared is None else declared
        return tuple(b if a is None else a for a, b in zip(declared, common, strict=True))


def _agree(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(
        None in pair or pair[0] == pair[1] for pair in zip(a, b, strict=True)
    )


def _timeout(seconds: Any) -> float | None:
    return None if seconds is None or seconds == np.inf else real("timeout", seconds)


class ConditionalAccumulator(_GraphAccumulator):
    """An `Accumulator` for each session, or one for all that give a `container` and `shared_name`.

    Its methods take tensors, and build ops.
    """

    _kind = Accumulator

    def apply_grad(
        self,
        grad: Any,
        local_step: Any = None,
        weight: Any = 1.0,
        *,
        after: Any = (),
        name: str | None = None,
    ) -> Tensor:
        """An op that applies the gradient, and gives whether it was accepted."""
        grad = self._tensor("gradient", grad, self._settings.dtype)
        self._note_shape(grad.shape, self._settings.shape, "The gradient")
        return self._apply([grad], local_step, weight, after=after, name=name)

    def take_grad(
        self,
        num_required: Any,
        timeout: float | None = None,
        *,
        after: Any = (),
        name: str | None = None,
    ) -> Tensor:
        """An op that waits for `num_required` gradients, and gives their mean or sum.

        Sizes that were not declared are those of the gradients applied in this graph so far.
        """
        shape = self._likely_shape(self._settings.shape)
        return self._take(num_required, timeout, shape, after=after, name=name)


class SparseConditionalAccumulator(_GraphAccumulator):
    """A `SparseAccumulator` in a graph, as `ConditionalAccumulator` is for an `Accumulator`."""

    _kind = SparseAccumulator

    def apply_grad(
        self,
        indices: Any,
        values: Any,
        dense_shape: Any = None,
        local_step: Any = None,
        weight: Any = 1.0,
        *,
        after: Any = (),
        name: str | None = None,
    ) -> Tensor:
        """An op that applies the gradient, and gives whether it was accepted."""
        gradient = [
            self._tensor("indices", indices, INT64, 1),
            self._tensor("values", values, self._settings.dtype),
            *([] if dense_shape is None else [self._tensor("dense_shape", dense_shape, INT64, 1)]),
        ]
        self._note_shape(gradient[1].shape[1:], self._row_shape, "A row")
        return self._apply(gradient, local_step, weight, after=after, name=name)

    def take_grad(
        self,
        num_required: Any,
        timeout: float | None = None,
        *,
        after: Any = (),
        name: str | None = None,
    ) -> IndexedSlices:
        """The slices of a take, as three tensors. A run that needs several of them takes once."""
        row = self._likely_shape(self._row_shape)
        take = self._take(num_required, timeout, (), after=after, name=name)
        types = (INT64, (None,)), (take.dtype, (None, *row)), (INT64, (len(row) + 1,))
        return IndexedSlices(*(self._build(FIELD, [take], t, field=i) for i, t in enumerate(types)))

    @property
    def _row_shape(self) -> Shape | None:
        return self._settings.shape and self._settings.shape[1:]
