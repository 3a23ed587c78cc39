"""The scalar table on the CPU, one vector at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from numflow.backends.cpu.kernels import transcendental
from numflow.backends.cpu.llvm.builder import Code
from numflow.backends.cpu.llvm.values import UINT32, Value, align, greater, lesser, select
from numflow.graph.dtypes import BOOL, INT64, DType
from numflow.ops.stateful import hashing


def _is_float(x: Value) -> bool:
    return x.dtype.kind == "f"


def maximum(a: Value, b: Value) -> Value:
    return _or_nan(greater(a, b), a)


def minimum(a: Value, b: Value) -> Value:
    return _or_nan(lesser(a, b), a)


def _or_nan(result: Value, a: Value) -> Value:
    """NaN where `a` is. All bits set is a NaN, and setting them is quicker than a selection."""
    if not _is_float(a):
        return result
    integers = transcendental.integers_for(a.dtype)
    return (result.bits_as(integers) | -(a != a).astype(integers)).bits_as(a.dtype)


def _sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, x))


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """As in NumPy: the quotient rounds down, and an integer divided by 0 gives 0."""
    if _is_float(a):
        rest = a % b
        quotient = (a - rest) / b
    else:
        # The processor traps on 0, and on the smallest integer divided by -1.
        flips = (b == -1) & (b < 0)
        safe = select(flips | (b == 0), 1, b)
        quotient, rest = select(flips, -a, a // safe), a % safe
    overshot = (rest != 0) & ((rest < 0) != (b < 0))
    quotient, rest = select(overshot, quotient - 1, quotient), select(overshot, rest + b, rest)
    if _is_float(a):
        return select(b == 0, a / b, quotient.intrinsic("rint")), rest
    return select(b == 0, 0, quotient), rest


def _power(code: Code, a: Value, b: Value) -> Value:
    if _is_float(a):
        return a.intrinsic("pow", b)
    result, base, left = code.cell(a.like(1)), code.cell(a), code.cell(b)
    with code.repeat_while(lambda: (left.get() > 0).any()):
        result.set(select((left.get() & 1) == 1, result.get() * base.get(), result.get()))
        base.set(base.get() * base.get())
        left.set(left.get() >> 1)
    return result.get()


def _halves(x: Value) -> tuple[Value, Value]:
    return x.astype(UINT32), (x >> 32).astype(UINT32)


def _threefry(key: Value, counter: Value) -> Value:
    low, high = hashing.threefry_rounds(*_halves(key), *_halves(counter))
    return low.astype(INT64) | (high.astype(INT64) << 32)  # type: ignore[no-any-return]


def _unit_interval(bits: Value, dtype: DType) -> Value:
    """Random digits under the exponent of 1 make a float from 1 up to 2."""
    integers = transcendental.integers_for(dtype)
    digits: Value = bits.astype(integers) & (2 ** np.finfo(dtype).nmant - 1)
    one = int(np.ones((), dtype).view(integers))
    return (digits | one).bits_as(dtype) - 1


def _shuffle(code: Code, position: Value, key: Value, *grid: Value) -> Value:
    count, shift, height = (value.astype(UINT32) for value in grid)
    # A lane past the end of the batch must not start outside the range: it might never return.
    x = code.cell(select(position < grid[0], position, 0).astype(UINT32))
    pending = code.cell(code.constant(True, BOOL, position.lanes))
    with code.repeat_while(lambda: pending.get().any()):
        moved = hashing.shuffle_rounds(x.get(), shift, height, *_halves(key), lesser)
        x.set(select(pending.get(), moved, x.get()))
        pending.set(x.get() >= count)
    return x.get().astype(INT64)


_PLAIN: dict[str, Callable[..., Value]] = {
    "copy": lambda x: x,
    "where": select,
    "negative": operator.neg,
    "abs": operator.abs,
    "sign": _sign,
    "floor": lambda x: x.intrinsic("floor") if _is_float(x) else x,
    "ceil": lambda x: x.intrinsic("ceil") if _is_float(x) else x,
    "square": lambda x: x * x,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": transcendental.exp,
    "expm1": transcendental.expm1,
    "log": transcendental.log,
    "log1p": transcendental.log1p,
    "tanh": transcendental.tanh,
    "erf": transcendental.erf,
    "sigmoid": transcendental.sigmoid,
    "relu": lambda x: greater(0, x),
    "add": lambda a, b: a | b if a.dtype == BOOL else a + b,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "chain": lambda a, b: select((a == 0) | (b == 0), 0, a * b),
    "divide": operator.truediv,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "maximum": maximum,
    "minimum": minimum,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "invert": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "threefry": _threefry,
}
_TYPED: dict[str, Callable[[Value, DType], Value]] = {
    "cast": Value.astype,
    "unit_interval": _unit_interval,
}
_BRANCHING: dict[str, Callable[..., Value]] = {
    "sin": lambda code, x: transcendental.sine(code, x, 0),
    "cos": lambda code, x: transcendental.sine(code, x, 1),
    "power": _power,
    "shuffle": _shuffle,
}


def evaluate(code: Code, function: str, dtype: DType, arguments: list[Value]) -> Value:
    """The scalar function's result. It has one lane if all the arguments do."""
    arguments = align(*arguments)
    if function in _TYPED:
        return _TYPED[function](arguments[0], dtype)
    if function in _BRANCHING:
        return _BRANCHING[function](code, *arguments)
    return _PLAIN[function](*arguments)
