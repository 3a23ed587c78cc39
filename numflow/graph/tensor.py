"""Tensors and their operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numflow  # Operators reach the ops at call time, because the ops are built on this module.
from numflow.graph import shapes
from numflow.graph.dtypes import DType
from numflow.graph.node import Node
from numflow.graph.op import Op
from numflow.graph.shapes import Shape


def _operator(function: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return getattr(numflow, function)(*((other, self) if reflected else (self, other)))

    return method


def _both_ways(function: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    return _operator(function), _operator(function, reflected=True)


class Tensor(Node):
    """An array that a session computes. `None` in its `shape` is a size known at run time."""

    __slots__ = ("dtype", "shape")

    # Makes `array + tensor` come here, where NumPy would treat the tensor as an element.
    __array_ufunc__ = None

    def __init__(
        self,
        op: Op,
        inputs: tuple[Tensor, ...],
        attrs: Mapping[str, Any],
        dtype: DType,
        shape: Shape,
        controls: tuple[Node, ...] = (),
    ) -> None:
        super().__init__(op, inputs, attrs, controls)
        self.dtype, self.shape = dtype, shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def T(self) -> Tensor:
        """With its axes reversed."""
        return numflow.transpose(self)

    def astype(self, dtype: Any) -> Tensor:
        """`nf.cast` of it."""
        return numflow.cast(self, dtype)

    def reshape(self, *shape: Any) -> Tensor:
        """`nf.reshape` of it, to a shape or to the sizes given one by one."""
        return numflow.reshape(self, shape[0] if len(shape) == 1 else shape)

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("power")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = Node.__hash__

    def __neg__(self) -> Tensor:
        return numflow.negative(self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return numflow.abs(self)

    def __invert__(self) -> Tensor:
        return numflow.invert(self)

    def __getitem__(self, index: Any) -> Tensor:
        return numflow.ops.shape.indexing.subscript(self, index)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape or self.shape[0] is None:
            raise TypeError(f"{self!r} has no first axis of known size to iterate over.")
        return (self[row] for row in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no truth value until it is run. To choose, use nf.where; to "
            "combine conditions, use &, | and ~."
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value until it is run. To compute with it, use numflow's "
            "functions, such as nf.mean; to see it, fetch it with session.run."
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {type_of(self)}>"


def type_of(tensor: Tensor, shape: Shape | None = None) -> str:
    """Such as `float32[32, 10]`."""
    return f"{tensor.dtype}{shapes.show(tensor.shape if shape is None else shape)}"
