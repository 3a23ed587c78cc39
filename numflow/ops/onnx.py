"""The builder protocol that ops' ONNX forms are written against, and helpers for common forms.

An op's `onnx` is called as `form(builder, y, *operand_names)`. It returns one of: the name of the
ONNX value that it emitted for `y`; a tensor that computes `y` with other ops, which is exported in
its place; or `None`, to export the op's expansion. `saved/onnx_graph.py` implements the builder, so
nothing here imports the `onnx` package.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Protocol

from numflow.errors import InvalidArgumentError
from numflow.graph.core import Tensor, operands
from numflow.graph.dtypes import BOOL, INT32, INT64, UINT8, DType
from numflow.graph.walk import explain

END = 2**63 - 1  # As the bound of a slice: the end of the axis.

Form = Callable[..., str | Tensor | None]
Axis = tuple[Tensor, int]


class OnnxBuilder(Protocol):
    """Emits the nodes of an ONNX graph, at opset 20. A `str` is the name of an ONNX value."""

    def name(self, tensor: Tensor) -> str:
        """Exports `tensor` and all that it needs, once, and returns its name."""

    def op(self, kind: str, *inputs: str, results: int = 1, pick: int = -1, **attrs: Any) -> str:
        """Emits the operator `kind` with so many `results`, and returns the name of one."""

    def constant(self, value: Any, dtype: DType = INT64, name: str = "constant") -> str:
        """Emits a constant array."""

    def cast(self, name: str, source: DType, target: DType) -> str:
        """Emits a `Cast`, unless the dtypes are equal."""

    def size(self, x: Tensor, axis: int) -> str:
        """The size of an axis of `x`, as a vector of one element."""

    def repaired(
        self, name: str, y: Tensor, is_right: str, repair: Callable[..., str], x: str
    ) -> str:
        """`name` if `is_right`, and otherwise `repair(name, x)`, which only then is computed."""

    def require(self, y: Tensor, ok: str) -> None:
        """Makes a run that needs `y` fail unless all of `ok` is true."""

    def require_size(self, y: Tensor, x: Tensor, axis: int, least: int) -> None:
        """Makes a run that needs `y` fail if that axis of `x` is shorter than `least`."""

    def require_equal(self, y: Tensor, sizes: Sequence[Axis | int]) -> None:
        """Makes a run that needs `y` fail unless all of `sizes` are equal."""

    def is_same_size(self, a: Axis, b: Axis) -> bool:
        """Whether two axes are known to have the same size in every run."""

    def is_step_number(self, x: Tensor) -> bool:
        """Whether `x` is the number of a scan's current step."""


def wide(dtype: DType) -> DType:
    """The dtype to compute in: few operators take booleans, and runtimes have few for bytes."""
    return INT32 if dtype in (BOOL, UINT8) else dtype


def widened(form: Callable[..., str], *, keeps_dtype: bool = True) -> Callable[..., str]:
    """`form` on operands that are cast to `wide` dtypes. With `keeps_dtype`, it is cast back."""

    def widened_form(b: OnnxBuilder, y: Tensor, *names: str) -> str:
        pairs = zip(names, operands(y), strict=True)
        result = form(b, y, *(b.cast(name, x.dtype, wide(x.dtype)) for name, x in pairs))
        return b.cast(result, wide(y.dtype), y.dtype) if keeps_dtype else result

    return widened_form


def operator(kind: str, *, keeps_dtype: bool = True) -> Callable[..., str]:
    """The form of an op that is the ONNX operator `kind`. A comparison does not keep its dtype."""
    return widened(lambda b, y, *names: b.op(kind, *names), keeps_dtype=keeps_dtype)


def rewritten(function: Callable[..., Tensor]) -> Form:
    """The form of an op that is exported as the ops of `function(*inputs, **attrs)`."""
    return lambda b, y, *names: function(*y.inputs, **y.attrs)


def first_operand(b: OnnxBuilder, y: Tensor, name: str, *others: str) -> str:
    """The form of an op whose result is its first operand."""
    return name


def unsupported(b: OnnxBuilder, y: Tensor, *names: str) -> NoReturn:
    """The form of an op that cannot be exported."""
    raise InvalidArgumentError(explain(y, "is an op that ONNX export does not cover"))


def unsupported_random(b: OnnxBuilder, y: Tensor, *names: str) -> NoReturn:
    """`unsupported`, with the likely reason that a model holds a random op."""
    what = "draws random numbers (was it built with training=True?)"
    raise InvalidArgumentError(explain(y, f"{what}, which ONNX export does not cover"))


def cut(b: OnnxBuilder, name: str, axis: int, start: int, stop: int, step: int) -> str:
    """Emits a slice of one axis."""
    return b.op("Slice", name, *(b.constant([n]) for n in (start, stop, axis, step)))


def flip(b: OnnxBuilder, name: str, axis: int) -> str:
    """Emits the reversal of one axis."""
    return cut(b, name, axis, -1, -END, -1)


def aligned(xs: Iterable[Tensor], axis: int) -> list[Axis | int]:
    """The axes of `xs` at the negative position `axis`, leaving out those known to have size 1."""
    return [(x, x.ndim + axis) for x in xs if x.ndim >= -axis and x.shape[axis] != 1]


def forbid_broadcasting(b: OnnxBuilder, y: Tensor, stop: int = 0) -> None:
    """Requires equal sizes of the inputs of `y`, on all axes before the negative position `stop`.

    ONNX would broadcast a run-time size that turns out to be 1, which numflow refuses.
    """
    for axis in range(-y.ndim, stop):
        b.require_equal(y, aligned(y.inputs, axis))
