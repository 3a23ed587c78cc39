"""The scalar functions. Each is an elementwise op, whose `rule` defines it for every device.

This module holds the records. `elementwise.py` holds the public functions, which promote dtypes.
"""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence
from operator import and_, eq, ge, gt, invert, le, lt, mul, ne, neg, or_, sub, truediv, xor
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL, DType
from numflow.graph.op import Effect, Kind, Op, expect
from numflow.graph.scalar import Routine, Rule, greater, select, trace
from numflow.ops import onnx, sources, stored
from numflow.ops.math import arithmetic, transcendental
from numflow.ops.onnx import OnnxBuilder, operator, rewritten, wide
from numflow.ops.shape import filling, views

Partial = Callable[..., Tensor | None] | None


def per_element(result: Sequence[int], *operands: Sequence[int]) -> int:
    """The `cost` of a scalar function: one operation for each element of the result."""
    return math.prod(result)


def scalar_op(
    name: str, dtypes: str, reference: Callable[..., Any], *partials: Partial, **fields: Any
) -> Op:
    """Defines an elementwise op, with any further `fields` of `Op`.

    `partials` has a function `(dy, y, *inputs)` for each input, which returns its gradient.
    """

    def grad(dy: Tensor, y: Tensor, i: int) -> Tensor | None:
        partial = partials[i]
        return partial(dy, y, *y.inputs) if partial else None

    def shape(*inputs: shapes.Shape, **attrs: Any) -> shapes.Shape:
        return shapes.broadcast(*inputs)

    fields = {"cost": per_element, "rows": views.broadcast_rows, **fields}
    return Op(name, Kind.MAP, shape, reference, grad if partials else None, dtypes, **fields)


def call(op: Op, *values: Any) -> Tensor:
    """Applies `op` without promotion. Python numbers take the dtype of the last tensor."""
    like = [x for x in values if isinstance(x, Tensor)][-1]
    xs = [x if isinstance(x, Tensor) else sources.scalar(x, like.dtype, like.graph) for x in values]
    return apply(op, xs, BOOL if op.dtype_rule.results == ("bool",) else like.dtype)


def routine(op: Op, *dtypes: DType, **attrs: Any) -> Routine:
    """What a kernel computes for `op` on inputs of `dtypes`. Checks and custom ops have no rule."""
    assert op.rule is not None
    return trace(op.name, op.rule, *dtypes, **attrs)


def chain(a: Tensor, b: Tensor) -> Tensor:
    """The product in the chain rule: zero if either factor is, even when the other is inf or NaN.

    This keeps the gradient finite through the branch of a `where` that was not taken, and through
    the norm of a zero vector.
    """
    return apply(CHAIN, (a, b), b.dtype)


def _where(condition: Tensor, a: Any, b: Any) -> Tensor:
    return call(WHERE, condition, a, b)


def _zero_grad(dy: Tensor, y: Tensor, *inputs: Tensor) -> Tensor:
    """The gradient of a step function."""
    return filling.zeros_like(dy)


# Copying, converting, choosing and checking.


def _cast_onnx(b: OnnxBuilder, y: Tensor, name: str) -> str:
    """Saturates, and turns NaN into 0. ONNX leaves open what a float that does not fit becomes."""
    x, dtype = y.inputs[0], wide(y.dtype)
    if x.dtype.kind != "f" or y.dtype.kind not in "iu":
        return b.cast(name, x.dtype, y.dtype)
    low, high = int(np.iinfo(y.dtype).min), int(np.iinfo(y.dtype).max)
    under, over = x <= float(low), x >= float(high + 1)
    name = b.cast(b.name(_where(under | over | call(ISNAN, x), 0, x)), x.dtype, dtype)
    for beyond, limit in (under, low), (over, high):
        name = b.op("Where", b.name(beyond), b.constant(limit, dtype), name)
    return b.cast(name, dtype, y.dtype)


def _where_onnx(b: OnnxBuilder, y: Tensor, condition: str, *sides: str) -> str:
    chosen = b.op("Where", condition, *(b.cast(x, y.dtype, wide(y.dtype)) for x in sides))
    return b.cast(chosen, wide(y.dtype), y.dtype)


def _require(ok: Array, value: Array, limit: Array, message: str) -> Array:
    ok, value, limit = np.broadcast_arrays(ok, value, limit)
    if not ok.all():
        raise ValueError(message.format(value=value[~ok][0], limit=limit[~ok][0]))
    return ok


def _parse_message(value: Any, inputs: Sequence[Tensor]) -> Any:
    """Parses a check's message. It is a format string, so it may name only two plain fields."""
    for _, field, *rest in string.Formatter().parse(stored.text(value, inputs)):
        expect(field in (None, "value", "limit") and not any(rest), "only {value} and {limit}")
    return value


def _require_onnx(b: OnnxBuilder, y: Tensor, ok: str, *_: str) -> str:
    b.require(y, ok)
    return ok


COPY = scalar_op(
    "copy",
    "T -> T",
    np.copy,
    lambda dy, y, x: dy,
    rule=lambda x: x,
    onnx=onnx.first_operand,
    cost=None,
)
CAST = scalar_op(
    "cast",
    "any -> any",
    lambda x, dtype: x.astype(dtype),
    lambda dy, y, x: dy.astype(x.dtype),
    rule=arithmetic.cast,
    load=stored.with_dtype_attribute,
    onnx=_cast_onnx,
)
WHERE: Op = scalar_op(
    "where",
    "bool T T -> T",
    np.where,
    None,
    lambda dy, y, condition, a, b: _where(condition, dy, 0),
    lambda dy, y, condition, a, b: _where(condition, 0, dy),
    rule=select,
    onnx=_where_onnx,
)
# Returns `ok`, and fails the run where it is false. `message` may quote the other two inputs.
REQUIRE = scalar_op(
    "require",
    "bool int64 int64 -> bool",
    _require,
    attributes={"message": _parse_message},
    onnx=_require_onnx,
    effect=Effect.CHECK,
)


# Functions of one number.


def _unary(
    name: str, dtypes: str, reference: Any, rule: Rule, partial: Partial, form: onnx.Form
) -> Op:
    return scalar_op(name, f"T -> T, T: {dtypes}", reference, partial, rule=rule, onnx=form)


def _rounding(name: str) -> Op:
    """Defines NumPy's function `name`, which rounds floats and leaves integers as they are."""
    return _unary(
        name,
        "number",
        getattr(np, name),
        lambda x: x.library(name) if x.is_float else x,
        _zero_grad,
        lambda b, y, x: b.op(name.title(), x) if y.dtype.kind == "f" else x,
    )


def _exact_expm1(x: Tensor) -> Tensor:
    """`exp(x) - 1` by Kahan's method, in which the rounding error of `u` cancels."""
    u = call(EXP, x)
    return _where(abs(x) < 1, _where(u == 1, x, (u - 1) * x / call(LOG, u)), u - 1)


def _exact_log1p(x: Tensor) -> Tensor:
    u = 1 + x
    return _where(abs(x) < 1, _where(u == 1, x, call(LOG, u) * x / (u - 1)), call(LOG, u))


NEGATIVE = _unary("negative", "number", np.negative, neg, lambda dy, y, x: -dy, operator("Neg"))
SIGN = _unary("sign", "number", np.sign, arithmetic.sign, _zero_grad, operator("Sign"))
ABS = _unary(
    "abs", "number", np.abs, abs, lambda dy, y, x: chain(dy, call(SIGN, x)), operator("Abs")
)
FLOOR = _rounding("floor")
CEIL = _rounding("ceil")
SQUARE = _unary(
    "square",
    "number",
    np.square,
    lambda x: x * x,
    lambda dy, y, x: chain(dy, x + x),
    rewritten(lambda x: x * x),
)
SQRT = _unary(
    "sqrt",
    "float",
    np.sqrt,
    lambda x: x.library("sqrt"),
    lambda dy, y, x: chain(dy, 0.5 / y),
    operator("Sqrt"),
)
EXP = _unary(
    "exp", "float", np.exp, transcendental.exp, lambda dy, y, x: chain(dy, y), operator("Exp")
)
EXPM1 = _unary(
    "expm1",
    "float",
    np.expm1,
    transcendental.expm1,
    lambda dy, y, x: chain(dy, call(EXP, x)),
    rewritten(_exact_expm1),
)
LOG = _unary(
    "log", "float", np.log, transcendental.log, lambda dy, y, x: chain(dy, 1 / x), operator("Log")
)
LOG1P = _unary(
    "log1p",
    "float",
    np.log1p,
    transcendental.log1p,
    lambda dy, y, x: chain(dy, 1 / (1 + x)),
    rewritten(_exact_log1p),
)
SIN = _unary(
    "sin",
    "float",
    np.sin,
    transcendental.sin,
    lambda dy, y, x: chain(dy, call(COS, x)),
    operator("Sin"),
)
COS: Op = _unary(
    "cos",
    "float",
    np.cos,
    transcendental.cos,
    lambda dy, y, x: chain(dy, -call(SIN, x)),
    operator("Cos"),
)
TANH = _unary(
    "tanh",
    "float",
    np.tanh,
    transcendental.tanh,
    lambda dy, y, x: chain(dy, 1 - call(SQUARE, y)),
    operator("Tanh"),
)
SIGMOID = _unary(
    "sigmoid",
    "float",
    lambda x: 1 / (1 + np.exp(-x)),
    transcendental.sigmoid,
    lambda dy, y, x: chain(dy, y * (1 - y)),
    # Runtimes approximate `Sigmoid` to an absolute error, which loses small probabilities.
    rewritten(lambda x: 1 / (1 + call(EXP, -x))),
)
RELU = _unary(
    "relu",
    "number",
    lambda x: np.maximum(x, 0),
    lambda x: greater(0, x),
    lambda dy, y, x: _where(y > 0, dy, 0),  # It reads the result, so the input need not be stored.
    lambda b, y, x: b.op("Relu", x) if y.dtype.kind == "f" else call(MAXIMUM, y.inputs[0], 0),
)


# Functions of two numbers.


def _floor_divide_onnx(b: OnnxBuilder, y: Tensor, *_: str) -> str | Tensor:
    x, divisor = (z.astype(wide(y.dtype)) for z in y.inputs)
    if y.dtype.kind == "f":
        quotient = call(FLOOR, (x - x % divisor) / divisor + 0.5)
        only_divisor_is_inf = call(ISINF, divisor) & call(ISFINITE, x)
        quotient = _where(only_divisor_is_inf & (x * divisor < 0), -1, quotient)
        quotient = _where(only_divisor_is_inf & (x * divisor > 0), 0, quotient)
        return _where(divisor == 0, x / divisor, quotient)
    traps = (divisor == 0) | (divisor == -1)
    exact = _where(traps, x * divisor, x - x % divisor)
    return b.cast(b.op("Div", b.name(exact), b.name(_where(traps, 1, divisor))), x.dtype, y.dtype)


def _remainder_onnx(b: OnnxBuilder, y: Tensor, x: str, divisor: str) -> str:
    zero = b.constant(0, wide(y.dtype))
    if y.dtype.kind != "f":  # A processor traps on 0, and on the smallest integer divided by -1.
        one = b.constant(1, wide(y.dtype))
        traps = b.op("Or", b.op("Equal", divisor, zero), b.op("Equal", divisor, b.op("Neg", one)))
        return b.op("Mod", x, b.op("Where", traps, one, divisor))
    rest = b.op("Mod", x, divisor, fmod=1)
    overshot = b.op("Less", b.op("Mul", b.op("Sign", rest), b.op("Sign", divisor)), zero)
    return b.op("Where", overshot, b.op("Add", rest, divisor), rest)


def _power_onnx(b: OnnxBuilder, y: Tensor, *names: str) -> str | Tensor:
    """Emits `Pow`, but squares and multiplies integers, which runtimes would round to doubles."""
    if y.dtype.kind == "f":
        return b.op("Pow", *names)
    base, exponent = (x.astype(wide(y.dtype)) for x in y.inputs)
    result = sources.scalar(1, base.dtype, y.graph)
    for bit in range(int(np.iinfo(y.dtype).max).bit_length()):
        result = _where((exponent & (1 << bit)) > 0, result * base, result)
        base = base * base
    return result.astype(y.dtype)


def propagating_nan(form: Callable[..., str], has_nan: Callable[..., Tensor]) -> onnx.Form:
    """The ONNX `form` of a maximum or minimum, made to return NaN for NaN, which ONNX leaves open.

    `has_nan(*whether_each_input_is_nan, **attrs)` says where the result must be NaN.
    """

    def with_nan(b: OnnxBuilder, y: Tensor, *names: str) -> str:
        result = form(b, y, *names)
        if y.dtype.kind != "f":
            return result
        where = b.name(has_nan(*(call(ISNAN, x) for x in y.inputs), **y.attrs))
        return b.op("Where", where, b.constant(math.nan, y.dtype), result)

    return with_nan


def _extreme(name: str, reference: Any, rule: Rule, kind: str) -> Op:
    """Defines a maximum or minimum, whose gradient is split evenly at a tie."""

    def share(dy: Tensor, y: Tensor, own: Tensor, other: Tensor) -> Tensor:
        return _where(own == y, _where(other == y, dy * 0.5, dy), 0)

    form = propagating_nan(operator(kind), lambda a, b: a | b)
    return scalar_op(
        name,
        "T T -> T",
        reference,
        share,
        lambda dy, y, a, b: share(dy, y, b, a),
        rule=rule,
        onnx=form,
    )


_NUMBERS, _FLOATS = "T T -> T, T: number", "T T -> T, T: float"
_PRODUCT_RULE = lambda dy, y, a, b: chain(dy, b), lambda dy, y, a, b: chain(dy, a)

ADD = scalar_op(
    "add",
    "T T -> T",
    np.add,
    lambda dy, y, a, b: dy,
    lambda dy, y, a, b: dy,
    rule=lambda a, b: a | b if a.dtype == BOOL else a + b,
    onnx=operator("Add"),
)
SUBTRACT = scalar_op(
    "subtract",
    _NUMBERS,
    np.subtract,
    lambda dy, y, a, b: dy,
    lambda dy, y, a, b: -dy,
    rule=sub,
    onnx=operator("Sub"),
)
MULTIPLY = scalar_op(
    "multiply", "T T -> T", np.multiply, *_PRODUCT_RULE, rule=mul, onnx=operator("Mul")
)
CHAIN: Op = scalar_op(
    "chain",
    _FLOATS,
    lambda a, b: np.where((a == 0) | (b == 0), 0, a * b),
    *_PRODUCT_RULE,
    # With `==` and `|`, AVX-512 would take five instructions in place of three.
    rule=lambda a, b: select((a != 0) & (b != 0), a * b, 0),
    onnx=rewritten(lambda a, b: _where((a == 0) | (b == 0), 0, a * b)),
)
DIVIDE = scalar_op(
    "divide",
    _FLOATS,
    np.divide,
    lambda dy, y, a, b: chain(dy, 1 / b),
    lambda dy, y, a, b: chain(dy, -y / b),
    rule=truediv,
    onnx=operator("Div"),
)
FLOOR_DIVIDE = scalar_op(
    "floor_divide",
    _NUMBERS,
    np.floor_divide,
    _zero_grad,
    _zero_grad,
    rule=lambda a, b: arithmetic.divide_with_remainder(a, b)[0],
    onnx=_floor_divide_onnx,
)
REMAINDER = scalar_op(
    "remainder",
    _NUMBERS,
    np.remainder,
    lambda dy, y, a, b: dy,
    lambda dy, y, a, b: chain(dy, -(a // b)),
    rule=lambda a, b: arithmetic.divide_with_remainder(a, b)[1],
    onnx=onnx.widened(_remainder_onnx),
)
POWER: Op = scalar_op(
    "power",
    _NUMBERS,
    np.power,
    lambda dy, y, a, b: chain(dy, chain(b, call(POWER, a, b - 1))),
    lambda dy, y, a, b: chain(dy, chain(y, call(LOG, a))),
    rule=arithmetic.power,
    onnx=_power_onnx,
)
MAXIMUM: Op = _extreme("maximum", np.maximum, arithmetic.maximum, "Max")
MINIMUM: Op = _extreme("minimum", np.minimum, arithmetic.minimum, "Min")


# Comparisons and tests.


def _predicate(name: str, inputs: str, rule: Rule, form: str | Callable[..., Tensor]) -> Op:
    """Defines NumPy's boolean function `name`. `form` is an ONNX operator, or else other ops."""
    own = operator(form, keeps_dtype=False) if isinstance(form, str) else rewritten(form)
    return scalar_op(name, f"{inputs} -> bool", getattr(np, name), rule=rule, onnx=own)


EQUAL = _predicate("equal", "T T", eq, "Equal")
NOT_EQUAL = _predicate("not_equal", "T T", ne, lambda a, b: ~(a == b))
LESS = _predicate("less", "T T", lt, "Less")
LESS_EQUAL = _predicate("less_equal", "T T", le, "LessOrEqual")
GREATER = _predicate("greater", "T T", gt, "Greater")
GREATER_EQUAL = _predicate("greater_equal", "T T", ge, "GreaterOrEqual")
ISNAN: Op = _predicate("isnan", "float", lambda x: x != x, "IsNaN")
ISINF: Op = _predicate("isinf", "float", lambda x: abs(x) == math.inf, "IsInf")
ISFINITE: Op = _predicate(
    "isfinite", "float", lambda x: abs(x) < math.inf, lambda x: abs(x) < math.inf
)


# Bitwise functions, which on booleans are the logical ones.


def _bitwise(name: str, inputs: str, rule: Rule, kind: str) -> Op:
    def form(b: OnnxBuilder, y: Tensor, *names: str) -> str:
        return b.op(kind if y.dtype == BOOL else f"Bitwise{kind}", *names)

    return scalar_op(name, f"{inputs} -> T, T: bits", getattr(np, name), rule=rule, onnx=form)


INVERT = _bitwise("invert", "T", invert, "Not")
BITWISE_AND = _bitwise("bitwise_and", "T T", and_, "And")
BITWISE_OR = _bitwise("bitwise_or", "T T", or_, "Or")
BITWISE_XOR = _bitwise("bitwise_xor", "T T", xor, "Xor")
