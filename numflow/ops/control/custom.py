"""Ops from a user's own function, which a back end compiles with Numba.

A `CustomOp` defines an ordinary `Op` for each list of input types that it is applied to.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Container, Sequence
from types import FunctionType
from typing import Any, NamedTuple, overload

from numflow._arguments import optional_name
from numflow.errors import InvalidArgumentError
from numflow.graph import dtypes, shapes
from numflow.graph.build import apply, error_context
from numflow.graph.core import Node, Tensor
from numflow.graph.dtypes import BOOL, INT64, DType
from numflow.graph.names import Names
from numflow.graph.op import Kind, Op
from numflow.graph.origin import Origin, caller
from numflow.graph.shapes import Mismatch, Shape
from numflow.graph.walk import explain, graph_of
from numflow.ops import onnx, sources
from numflow.ops.control.closures import outside_values
from numflow.ops.control.custom_gradient import checked_gradients
from numflow.ops.math import elementwise, narrowing, scalars
from numflow.ops.shape import views

_RAISED = "failed: its function raised an exception"
# Stand-ins for run-time sizes, for a shape rule that cannot compute with `None`.
_TRIAL_SIZES = 720, 5040


class Variant(NamedTuple):
    """A user's function, specialised to one list of input types, for a back end to compile.

    Attributes:
        name: The name of the variant's op.
        given: The Python function, unchecked.
        ranks: The ranks of the inputs and the result, if the function takes arrays.
        origin: The line that first applied the variant.
        constants: The values that the function read from outside itself at that time.
    """

    name: str
    given: Any
    inputs: tuple[DType, ...]
    result: DType
    ranks: tuple[int, ...] | None
    origin: Origin
    constants: dict[str, object]

    @property
    def function(self) -> Any:
        """The function to compile. Raises `TypeError` if its constants have changed since."""
        now = outside_values(self.given)
        if changed := [name for name, value in self.constants.items() if now.get(name) != value]:
            raise TypeError(
                f"it reads {changed[0]}, which has changed since the op was applied. Make that an "
                "input of the op, or apply the op again after changing it."
            )
        return self.given


# The variants, by the name of their op. A scalar function has a second op, whose name ends in
# `RETURNS`. It takes the function's result and inputs, and says whether the function returned
# without raising. A back end may have to call the function again to tell.
VARIANTS: dict[str, Variant] = {}
RETURNS = " returns"
_names, _lock = Names(), threading.Lock()
_owners: dict[Op, CustomOp] = {}  # The custom op that each variant's op belongs to.
# Every living custom op, oldest first, with the packages that define it and its function.
_defined: weakref.WeakKeyDictionary[CustomOp, set[str]] = weakref.WeakKeyDictionary()


def owner_of(op: Op) -> CustomOp | None:
    """The custom op that `op` is a variant of, if any."""
    return _owners.get(op)


def name_of(op: CustomOp) -> str:
    """The name under which saved models refer to `op`."""
    return op._name


def defined_by(packages: Container[str]) -> dict[str, CustomOp]:
    """The custom ops that the top-level `packages` have defined, by name. The newest wins."""
    with _lock:
        return {op._name: op for op, own in _defined.items() if any(p in packages for p in own)}


def _register_definition(op: CustomOp, module: str) -> CustomOp:
    with _lock:
        _defined[op] = {name.partition(".")[0] for name in (module, op.__module__ or "")}
    return op


def failure(node: Node, cause: BaseException) -> InvalidArgumentError:
    """The error of a run in which the function of the custom op `node` raised `cause`."""
    said = type(cause).__name__ + (f": {cause}" if str(cause) else "")
    error = InvalidArgumentError(explain(node, f"failed: its function raised {said.rstrip('.')}"))
    error.__cause__ = cause
    return error


class CustomOp:
    """The op that `custom_op` makes of a function. Call it on tensors, with an optional `name=`."""

    def __init__(
        self,
        function: Any,
        shape: Callable[..., Any] | None,
        dtype: Any,
        gradient: Callable[..., Any] | None,
        name: str | None,
    ) -> None:
        self._function = function = getattr(function, "py_func", function)
        if not isinstance(function, FunctionType):
            raise InvalidArgumentError(f"custom_op takes a Python function, not {function!r}.")
        for what, given in ("shape", shape), ("gradient", gradient):
            if given is not None and not callable(given):
                raise InvalidArgumentError(f"A custom op's {what} is a function, not {given!r}.")
        parameters = inspect.signature(function).parameters.values()
        self._arity = len(parameters) - (shape is not None)
        if self._arity < 1 or any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters):
            wanted = "inputs" if shape is None else "inputs and then its result"
            raise InvalidArgumentError(
                f"{function.__name__} must take one or more {wanted}, as positional arguments."
            )
        self._shape, self._gradient = shape, gradient
        self._dtype = None if dtype is None else dtypes.as_dtype(dtype)
        self._name = optional_name(name) or f"{function.__module__}.{function.__qualname__}"
        self._ops: dict[Any, Op] = {}
        functools.update_wrapper(self, function)

    def __call__(self, *inputs: Any, name: str | None = None) -> Tensor:
        if len(inputs) != self._arity:
            complaint = f"takes {self._arity} inputs, not {len(inputs)}"
            raise InvalidArgumentError(error_context(self._name, name)(complaint))
        if self._shape is None:
            xs = elementwise.promote(self._name, *inputs)
        else:
            xs = [sources.as_tensor(x, graph_of(inputs)) for x in inputs]
        dtype = xs[0].dtype if self._dtype is None else self._dtype
        if self._shape is None:
            return apply(self._op_for(xs, dtype, None), xs, dtype, name)
        try:
            result = self._static_shape([x.shape for x in xs])
        except Mismatch as reason:
            raise InvalidArgumentError(error_context(self._name, name)(str(reason))) from None
        op = self._op_for(xs, dtype, (*(x.ndim for x in xs), len(result)))
        return apply(op, xs, dtype, name, shape=result, message=_RAISED)

    def __repr__(self) -> str:
        return f"<custom op {self._name}>"

    def __reduce__(self) -> Any:
        """Pickles by name if the op has replaced its function, as when decorating."""
        name = self._function.__name__
        if getattr(sys.modules.get(self._function.__module__), name, None) is self:
            return name
        return CustomOp, (self._function, self._shape, self._dtype, self._gradient, self._name)

    def _op_for(self, xs: Sequence[Tensor], dtype: DType, ranks: tuple[int, ...] | None) -> Op:
        """The op of the variant for these inputs, which is defined on first use."""
        inputs, constants = tuple(x.dtype for x in xs), outside_values(self._function)
        key = inputs, ranks, *constants.items()
        with _lock:
            if key not in self._ops:
                # A function that is defined again, or whose constants have changed, is another op.
                name = _names.claim(f"{self._name}({', '.join(map(str, inputs))})")
                variant = Variant(name, self._function, inputs, dtype, ranks, caller(), constants)
                self._ops[key] = self._define(variant)
                _owners[self._ops[key]] = self
        return self._ops[key]

    def _define(self, variant: Variant) -> Op:
        name = variant.name
        if variant.ranks is not None:
            VARIANTS[name] = variant
            return Op(name, Kind.CUSTOM, self._bound_shape, grad=self._grad)
        value, returns = (
            Op(name + role, Kind.MAP, shapes.broadcast, cost=cost, rows=views.broadcast_rows)
            for role, cost in ((" value", scalars.per_element), (RETURNS, None))
        )
        # Numba computes integers in 64 bits, so a narrower result is checked as it is cast back.
        wide = variant._replace(result=INT64) if variant.result.kind in "iu" else variant
        VARIANTS[value.name] = VARIANTS[returns.name] = wide

        def expand(*xs: Tensor) -> Tensor:
            y = apply(value, xs, wide.result)
            ok = elementwise.require(apply(returns, [y, *xs], BOOL), _RAISED)
            y = elementwise.where(ok, y, y)  # So that whatever needs `y` runs the check.
            return narrowing.narrowed(y, variant.result)

        return Op(
            name,
            Kind.COMPOSITE,
            shapes.broadcast,
            grad=self._grad,
            onnx=onnx.unsupported,
            expand=expand,
        )

    def _grad(self, dy: Tensor, y: Tensor, i: int) -> Tensor | None:
        if self._gradient is None:
            complaint = "has no gradient; give custom_op one, or use nf.stop_gradient"
            raise InvalidArgumentError(explain(y, complaint))
        with y.graph:
            return checked_gradients(self._gradient(dy, y, *y.inputs), y.inputs, y)[i]

    def _rule(self, inputs: Sequence[Shape]) -> Shape:
        """Calls the user's shape rule, and checks what it returns."""
        assert self._shape is not None
        try:
            sizes = shapes.as_tuple(self._shape(*inputs))
        except Exception as error:
            shown = " and ".join(map(shapes.show, inputs))
            raise Mismatch(f"has a shape rule that refuses {shown} ({error!r})") from error
        shape = tuple(size if size is None else shapes.whole(size, "a size") for size in sizes)
        if any(size is not None and size < 0 for size in shape):
            raise Mismatch(f"has a shape rule that gives {shapes.show(shape)}")
        return shape

    def _static_shape(self, inputs: Sequence[Shape]) -> Shape:
        """The result's shape at build time. A rule that fails on `None` is tried on two sizes."""
        try:
            return self._rule(inputs)
        except Mismatch as reason:
            if not isinstance(reason.__cause__, TypeError) or all(None not in x for x in inputs):
                raise
        small, large = (
            self._rule([tuple(trial if size is None else size for size in x) for x in inputs])
            for trial in _TRIAL_SIZES
        )
        return tuple(a if a == b else None for a, b in zip(small, large, strict=False))

    def _bound_shape(self, *inputs: Shape, shape: Shape, message: str) -> Shape:
        """The op's shape rule: once all sizes are known, they must fit the static `shape`."""
        if any(None in x for x in inputs):
            return shape
        found: Any = self._rule(inputs)
        if None in found or not shapes.fits(found, shape):
            given, promised = shapes.show(found), shapes.show(shape)
            raise Mismatch(f"its shape rule gives {given} for these, but {promised} in general")
        return tuple(found)


@overload
def custom_op(
    function: Callable[..., Any],
    *,
    shape: Callable[..., Any] | None = None,
    dtype: Any = None,
    gradient: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Callable[..., Tensor]: ...
@overload
def custom_op(
    *,
    shape: Callable[..., Any] | None = None,
    dtype: Any = None,
    gradient: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Tensor]]: ...
def custom_op(
    function: Callable[..., Any] | None = None,
    *,
    shape: Callable[..., Any] | None = None,
    dtype: Any = None,
    gradient: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Any:
    """Makes a function that Numba can compile into an op. It may be used as a decorator.

    Without `shape`, the function takes and returns numbers: the op is elementwise, broadcasts and
    fuses with its neighbours. With `shape`, it takes arrays and fills the last, which starts as 0.
    An exception in the function fails the run.

    Args:
        shape: From the inputs' shapes to the result's.
        dtype: Of the result. By default it is that of the first input.
        gradient: `(dy, y, *inputs)`, all tensors, gives a tensor or `None` for each input.
        name: For messages and saved graphs. By default it is the function's, with its module.
    """
    module = sys._getframe(1).f_globals.get("__name__", "")

    def define(function: Callable[..., Any]) -> CustomOp:
        return _register_definition(CustomOp(function, shape, dtype, gradient, name), module)

    return define if function is None else define(function)
