"""Scalars and vectors in a kernel that is being generated. Their operators emit LLVM instructions.

No instruction carries a fast-math flag, so a result never depends on what it was fused with.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from numflow.graph.dtypes import BOOL, DType

UINT32: DType = np.dtype("uint32")


def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    if dtype.kind == "f":
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def type_suffix(dtype: DType, lanes: int) -> str:
    """How the name of an overloaded LLVM intrinsic spells a type."""
    element = "i1" if dtype == BOOL else f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return element if lanes == 1 else f"v{lanes}{element}"


def call_external(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Calls an LLVM intrinsic or a function of the C library."""
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def constant(builder: Any, number: Any, dtype: DType, lanes: int = 1) -> Value:
    numbers = np.broadcast_to(np.asarray(number).astype(dtype), lanes).tolist()
    elements = [ir.Constant(llvm_type(dtype), n if dtype.kind == "f" else int(n)) for n in numbers]
    value = elements[0] if lanes == 1 else ir.Constant(llvm_type(dtype, lanes), elements)
    return Value(builder, value, dtype, lanes)


def align(*items: Any) -> list[Value]:
    """Values and Python numbers as values of one type."""
    model = max((item for item in items if isinstance(item, Value)), key=lambda v: v.lanes)
    return [
        item.splat(model.lanes) if isinstance(item, Value) else model.like(item) for item in items
    ]


def _arithmetic(floats: str, signed: str, unsigned: str = "") -> Callable[[Any, Any], Value]:
    def method(left: Any, right: Any) -> Value:
        a, b = align(left, right)
        name = {"f": floats, "i": signed}.get(a.dtype.kind, unsigned or signed)
        return a.wrap(getattr(a.builder, name)(a.ir, b.ir))

    return method


def _reflected(method: Callable[[Any, Any], Value]) -> Callable[[Any, Any], Value]:
    return lambda right, left: method(left, right)


def _comparison(symbol: str) -> Callable[[Any, Any], Value]:
    def method(left: Any, right: Any) -> Value:
        a, b = align(left, right)
        floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": floats, "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        return a.wrap(getattr(a.builder, name)(symbol, a.ir, b.ir), BOOL)

    return method


class Value:
    """`lanes` numbers of one dtype. `//` and `%` truncate, as in C."""

    def __init__(self, builder: Any, value: Any, dtype: DType, lanes: int = 1) -> None:
        self.builder, self.ir, self.dtype, self.lanes = builder, value, dtype, lanes

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _reflected(__sub__)
    __truediv__ = _arithmetic("fdiv", "")
    __rtruediv__ = _reflected(__truediv__)
    __floordiv__ = _arithmetic("", "sdiv", "udiv")
    __mod__ = _arithmetic("frem", "srem", "urem")
    __and__ = _arithmetic("", "and_")
    __or__ = _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return self.wrap(self.builder.fneg(self.ir)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.dtype.kind == "f" else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known while it is generated; use code.when.")

    def wrap(self, value: Any, dtype: DType | None = None) -> Value:
        return Value(self.builder, value, self.dtype if dtype is None else dtype, self.lanes)

    def like(self, number: Any) -> Value:
        return constant(self.builder, number, self.dtype, self.lanes)

    def intrinsic(self, name: str, *others: Any) -> Value:
        """LLVM's intrinsic `name`, whose arguments and result all have one type."""
        first, *rest = align(self, *others)
        name = f"llvm.{name}.{type_suffix(first.dtype, first.lanes)}"
        arguments = [value.ir for value in (first, *rest)]
        return first.wrap(call_external(self.builder, name, first.ir.type, *arguments))

    def bits_as(self, dtype: DType) -> Value:
        return self.wrap(self.builder.bitcast(self.ir, llvm_type(dtype, self.lanes)), dtype)

    def astype(self, dtype: DType) -> Value:
        source, target = self.dtype, llvm_type(dtype, self.lanes)
        if dtype == BOOL:
            return self != 0
        narrows = dtype.itemsize < source.itemsize
        if source.kind == "f" and dtype.kind != "f":  # It must fit.
            name = "fptosi" if dtype.kind == "i" else "fptoui"
        elif source.kind == "f":
            name = "fptrunc" if narrows else "fpext"
        elif dtype.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = "trunc" if narrows else "sext" if source.kind == "i" else "zext"
        return self.wrap(getattr(self.builder, name)(self.ir, target), dtype)

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        empty = ir.Constant(llvm_type(self.dtype, lanes), ir.Undefined)
        vector = self.builder.insert_element(empty, self.ir, ir.IntType(32)(0))
        return Value(self.builder, vector, self.dtype, lanes).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by `other`."""
        second = self if other is None else other
        picks = constant(self.builder, order, UINT32, len(order))
        result = self.builder.shuffle_vector(self.ir, second.ir, picks.ir)
        return Value(self.builder, result, self.dtype, len(order))

    def lane(self, index: Any) -> Value:
        if self.lanes == 1:
            return self
        position = index.ir if isinstance(index, Value) else ir.IntType(32)(index)
        return Value(self.builder, self.builder.extract_element(self.ir, position), self.dtype)

    def packed(self) -> Value:
        """Up to 32 booleans as the bits of one uint32."""
        bits = self.builder.bitcast(self.ir, ir.IntType(self.lanes))
        return Value(self.builder, self.builder.zext(bits, llvm_type(UINT32)), UINT32)

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        bits = self.builder.bitcast(self.ir, ir.IntType(self.lanes))
        return Value(self.builder, self.builder.icmp_unsigned("!=", bits, bits.type(0)), BOOL)

    def trailing_zeros(self) -> Value:
        """The number of trailing zero bits of an integer that is not 0."""
        return self.wrap(self.builder.cttz(self.ir, ir.IntType(1)(1)))


def select(condition: Value, if_true: Any, if_false: Any) -> Value:
    a, b = align(if_true, if_false)
    a, b = (value.splat(max(condition.lanes, value.lanes)) for value in (a, b))
    return a.wrap(a.builder.select(condition.ir, a.ir, b.ir))


def lesser(a: Any, b: Any) -> Value:
    """The minimum; `b` if either is NaN."""
    return select(a < b, a, b)


def greater(a: Any, b: Any) -> Value:
    """The maximum; `b` if either is NaN."""
    return select(a > b, a, b)


def fma(a: Value, b: Any, c: Any) -> Value:
    """`a * b + c`, rounded once on every processor that can."""
    return a.intrinsic("fmuladd", b, c) if a.dtype.kind == "f" else a * b + c
