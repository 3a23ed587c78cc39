"""What each op is in ONNX: one of its operators, or else other ops of numflow's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import numflow as nf
from numflow.graph.build import apply
from numflow.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from numflow.graph.node import ancestors, operands
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.control import scan_nodes
from numflow.ops.math import elementwise, scalars
from numflow.ops.nn import convolution
from numflow.ops.shape import indexing, slicing, windows
from numflow.ops.stateful import state
from numflow.saved.onnx_graph import END, Builder, Rule

OPSET, IR_VERSION = 20, 9
_ERF_IS_ONE, _ERF_TERMS = 6, 100  # For float64: where erf rounds to 1, and the terms needed there.


def _wide(dtype: DType) -> DType:
    """Few operators take booleans, and runtimes implement few for bytes."""
    return INT32 if dtype in (BOOL, UINT8) else dtype


def _widened(rule: Callable[..., str], *, keeps_dtype: bool = True) -> Rule:
    def widened(b: Builder, y: Tensor, *names: str) -> str:
        pairs = zip(names, operands(y), strict=True)
        result = rule(b, y, *(b.cast(name, x.dtype, _wide(x.dtype)) for name, x in pairs))
        return b.cast(result, _wide(y.dtype), y.dtype) if keeps_dtype else result

    return widened


def _plain(kind: str) -> Callable[..., str]:
    return lambda b, y, *names: b.op(kind, *names)


def _rewritten(function: Callable[..., Tensor]) -> Rule:
    return lambda b, y, *names: function(*y.inputs, **y.attrs)


def _logical(kind: str) -> Rule:
    return lambda b, y, *names: b.op(kind if y.dtype == BOOL else f"Bitwise{kind}", *names)


def _rounding(kind: str) -> Rule:
    return lambda b, y, x: b.op(kind, x) if y.dtype.kind == "f" else x


def _where(b: Builder, y: Tensor, condition: str, *sides: str) -> str:
    wide = _wide(y.dtype)
    return b.cast(
        b.op("Where", condition, *(b.cast(x, y.dtype, wide) for x in sides)), wide, y.dtype
    )


def _expm1(x: Tensor) -> Tensor:
    """Kahan's way: the rounding of `u` cancels."""
    u = nf.exp(x)
    return nf.where(abs(x) < 1, nf.where(u == 1, x, (u - 1) * x / nf.log(u)), u - 1)


def _log1p(x: Tensor) -> Tensor:
    u = 1 + x
    return nf.where(abs(x) < 1, nf.where(u == 1, x, nf.log(u) * x / (u - 1)), nf.log(u))


def _sigmoid(x: Tensor) -> Tensor:
    """Runtimes approximate `Sigmoid` to an absolute error, which loses small probabilities."""
    return 1 / (1 + nf.exp(-x))


def _erf(b: Builder, y: Tensor, name: str) -> str | Tensor:
    """Runtimes have `Erf` for float32 alone. In float64 it is a series of positive terms."""
    if y.dtype == FLOAT32:
        return b.op("Erf", name)
    x, total = nf.clip(y.inputs[0], -_ERF_IS_ONE, _ERF_IS_ONE), nf.ones((), y.dtype)
    square = x * x
    for n in range(_ERF_TERMS, 0, -1):
        total = 1 + total * square / (n + 0.5)
    return nf.clip(2 / math.sqrt(math.pi) * x * nf.exp(-square) * total, -1, 1)


def _power(b: Builder, y: Tensor, *names: str) -> str | Tensor:
    """Runtimes compute an integer `Pow` in doubles, so this squares and multiplies."""
    if y.dtype.kind == "f":
        return b.op("Pow", *names)
    base, exponent = (x.astype(_wide(y.dtype)) for x in y.inputs)
    result = nf.ones((), base.dtype)
    for bit in range(int(np.iinfo(y.dtype).max).bit_length()):
        result = nf.where((exponent & (1 << bit)) > 0, result * base, result)
        base = base * base
    return result.astype(y.dtype)


def _cast(b: Builder, y: Tensor, name: str) -> str:
    """ONNX leaves open what a float becomes that does not fit. numflow saturates, and NaN is 0."""
    x, wide = y.inputs[0], _wide(y.dtype)
    if x.dtype.kind != "f" or y.dtype.kind not in "iu":
        return b.cast(name, x.dtype, y.dtype)
    low, high = int(np.iinfo(y.dtype).min), int(np.iinfo(y.dtype).max)
    under, over = x <= float(low), x >= float(high + 1)
    name = b.cast(b.name(nf.where(under | over | nf.isnan(x), 0, x)), x.dtype, wide)
    for beyond, limit in (under, low), (over, high):
        name = b.op("Where", b.name(beyond), b.constant(limit, wide), name)
    return b.cast(name, wide, y.dtype)


def _or_nan(rule: Rule, has_nan: Callable[..., Tensor]) -> Rule:
    """ONNX leaves open what a maximum or minimum makes of NaN. In numflow it is NaN."""

    def with_nan(b: Builder, y: Tensor, *names: str) -> Any:
        result: Any = rule(b, y, *names)
        if y.dtype.kind != "f":
            return result
        where = b.name(has_nan(*map(nf.isnan, y.inputs), **y.attrs))
        return b.op("Where", where, b.constant(math.nan, y.dtype), result)

    return with_nan


def _any(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return nf.max(x, axes, keepdims=True)


def _remainder(b: Builder, y: Tensor, x: str, divisor: str) -> str:
    zero = b.constant(0, _wide(y.dtype))
    if y.dtype.kind != "f":  # A processor traps on 0, and on the smallest integer divided by -1.
        one = b.constant(1, _wide(y.dtype))
        traps = b.op("Or", b.op("Equal", divisor, zero), b.op("Equal", divisor, b.op("Neg", one)))
        return b.op("Mod", x, b.op("Where", traps, one, divisor))
    rest = b.op("Mod", x, divisor, fmod=1)
    overshot = b.op("Less", b.op("Mul", b.op("Sign", rest), b.op("Sign", divisor)), zero)
    return b.op("Where", overshot, b.op("Add", rest, divisor), rest)


def _floor_divide(b: Builder, y: Tensor, *_: str) -> str | Tensor:
    x, divisor = (z.astype(_wide(y.dtype)) for z in y.inputs)
    if y.dtype.kind == "f":
        quotient = nf.floor((x - x % divisor) / divisor + 0.5)
        quotient = nf.where(nf.isinf(divisor) & (x * divisor < 0) & nf.isfinite(x), -1, quotient)
        quotient = nf.where(nf.isinf(divisor) & (x * divisor > 0) & nf.isfinite(x), 0, quotient)
        return nf.where(divisor == 0, x / divisor, quotient)
    traps = (divisor == 0) | (divisor == -1)
    exact = nf.where(traps, x * divisor, x - x % divisor)
    return b.cast(b.op("Div", b.name(exact), b.name(nf.where(traps, 1, divisor))), x.dtype, y.dtype)


def _require(b: Builder, y: Tensor, ok: str, *_: str) -> str:
    b.require(y, ok)
    return ok


def _take(b: Builder, y: Tensor, *_: str) -> Tensor | None:
    """Not every provider checks a `Gather`'s indices, so only a scan's own step goes unchecked."""
    x, indices = y.inputs
    is_step = indices.op is scan_nodes.CARRY and indices.attrs["number"] == 0
    return indexing.gather(x, indices, y.attrs["axis"]) if is_step else None


def _after(b: Builder, y: Tensor, _: str) -> Tensor:
    x = y.inputs[0]
    for node in ancestors(y.controls, lambda node: node.controls):
        if node.op is state.CHECK:
            x = nf.where(elementwise.require(nf.all(node.inputs[0]), ""), x, x)
    return x


def _shape(b: Builder, y: Tensor) -> str:
    """That of an op with a `shape` attribute."""
    if None not in y.shape:
        return b.constant(y.shape)
    lenders = y.inputs[y.op.reads :]
    sizes = (
        b.size(lenders[s.lender], s.axis) if isinstance(s, sources.Like) else b.constant([s])
        for s in y.attrs["shape"]
    )
    return b.op("Concat", *sizes, axis=0)


def _reshape(b: Builder, y: Tensor, x: str) -> str:
    if y.shape.count(None) == 1 and 0 not in y.shape and b.sizes.keeps_its_rows(y):
        return b.op("Reshape", x, b.constant([size or -1 for size in y.shape]))
    return b.op("Reshape", x, _shape(b, y), allowzero=1)


def _iota(b: Builder, y: Tensor) -> str:
    count = b.op("ReduceProd", shape := _shape(b, y), keepdims=0) if y.ndim else b.constant(1)
    numbers = b.op("Range", b.constant(0), count, b.constant(1))
    return b.op("Reshape", numbers, shape, allowzero=1) if y.ndim else b.constant(0)


def _slice(b: Builder, y: Tensor, x: str) -> str:
    for axis, entry in reversed(list(enumerate(y.attrs["index"]))):
        if isinstance(entry, int):
            x = b.op("Gather", x, b.constant(entry), axis=axis)
            continue
        start, stop, step = entry[0], entry[1], entry[2] or 1
        if step < 0:  # Going backwards, ONNX clamps the bounds otherwise than NumPy.
            x, step = b.flip(x, axis), -step
            start, stop = (None if bound is None else ~bound for bound in (start, stop))
        if (start, stop, step) != (None, None, 1):
            bounds = start or 0, END if stop is None else stop
            start, stop = (max(-(2**62), min(bound, 2**62)) for bound in bounds)
            x = b.cut(x, axis, start, stop, step)
    return x


def _part(b: Builder, y: Tensor, x: str) -> str:
    axis, ends = y.attrs["axis"], [b.constant([0])]
    for lender in y.inputs[1:]:
        ends.append(b.op("Add", ends[-1], b.size(lender, axis)))
    return b.op("Slice", x, *ends[-2:], b.constant([axis]))


def _windows(x: Tensor, axis: int, window: windows.Window) -> Tensor:
    starts = sources.iota(nf.shape(x)[axis], x.graph)[: 1 - window.span or None : window.stride]
    return indexing.gather(x, starts[:, None] + windows.positions(window.span, window), axis)


def _adding(places: Callable[..., Tensor]) -> Rule:
    """An op that adds its first input where `places` reads a tensor like its last."""

    def rule(b: Builder, y: Tensor, *_: str) -> str:
        like, wide = y.inputs[-1], _wide(y.dtype)
        numbers = sources.iota(nf.shape(like), y.graph)
        flat = nf.zeros_like(numbers, wide), places(numbers, *y.inputs[1:-1], **y.attrs)
        names = (b.name(x.reshape(-1)) for x in (*flat, y.inputs[0].astype(wide)))
        sums = b.cast(b.op("ScatterElements", *names, reduction="add"), wide, y.dtype)
        return b.op("Reshape", sums, b.op("Shape", b.name(numbers)), allowzero=1)

    return rule


def _unslices(*xs: Tensor, indices: tuple[slicing.Index, ...]) -> Tensor:
    pairs = zip(xs, indices, strict=False)
    terms = (apply(slicing.UNSLICE, [x, xs[-1]], x.dtype, index=index) for x, index in pairs)
    return functools.reduce(nf.add, terms)


def _reduction(kind: str) -> Rule:
    return _widened(
        lambda b, y, x: b.op(kind, x, b.constant(y.attrs["axes"])) if y.attrs["axes"] else x
    )


def _total(kind: str, reduction: str, start: int) -> Rule:
    """Runtimes reduce int64 in doubles. Scattering all elements to one place is exact."""

    def rule(b: Builder, y: Tensor, name: str) -> Any:
        x = y.inputs[0]
        is_count = kind == "ReduceSum" and x.op is scalars.CAST and x.inputs[0].dtype.itemsize == 1
        if y.dtype != INT64 or is_count:
            return _reduction(kind)(b, y, name)
        for axis in y.attrs["axes"]:
            shape, is_kept = b.op("Shape", name), b.constant(np.arange(x.ndim) != axis, BOOL)
            first = b.op("Expand", b.constant(start), b.op("Where", is_kept, shape, b.constant(1)))
            places = b.op("Expand", b.constant(0), shape)
            name = b.op("ScatterElements", first, places, name, axis=axis, reduction=reduction)
        return name

    return rule


def _position(kind: str) -> Rule:
    """The first NaN wins, which ONNX leaves open."""

    def rule(b: Builder, y: Tensor, name: str) -> str:
        x, axes = y.inputs[0], y.attrs["axes"]
        found = b.op(kind, b.cast(name, x.dtype, _wide(x.dtype)), axis=axes[0])
        if x.dtype.kind != "f":
            return found
        first_nan = b.name(nf.argmax(is_nan := nf.isnan(x), axes[0], keepdims=True))
        return b.op("Where", b.name(_any(is_nan, axes)), first_nan, found)

    return rule


def _top_k(b: Builder, y: Tensor, _: str) -> str | None:
    x, k = y.inputs[0], y.attrs["k"]
    if x.dtype.kind == "f":  # NaN is the largest, so infinity makes room for it.
        x = nf.minimum(x.astype(FLOAT64), float(np.finfo(FLOAT64).max))
        x = nf.where(nf.isnan(x), math.inf, x)
    return b.op("TopK", b.name(x.astype(_wide(x.dtype))), b.constant([k]), results=2) if k else None


def _tensordot(a: Tensor, matrix: Tensor, summed: int) -> Tensor:
    return nf.reshape(a, (*nf.shape(a)[:-summed], nf.shape(matrix)[0])) @ matrix


def _sliding(b: Builder, x: Tensor, spans: Any, rule: Callable[..., str]) -> str:
    """`rule(x, **attributes)`, with the channels before the image's axes as ONNX has them."""
    inner = range(1, x.ndim - 1)
    attrs = zip(("kernel_shape", "strides", "dilations"), zip(*spans, strict=True), strict=True)
    y = rule(b.op("Transpose", b.name(x), perm=[0, x.ndim - 1, *inner]), **dict(attrs))
    return b.op("Transpose", y, perm=[0, *(axis + 1 for axis in inner), 1])


def _max_pool(b: Builder, y: Tensor, x: str, **attrs: Any) -> str:
    """`MaxPool` may skip NaN, and give the lowest finite number for -inf. A second finds those."""

    def number(value: Any) -> str:
        return b.constant(value, FLOAT32)

    def repair(result: str, x: str) -> str:
        is_above = b.cast(b.op("Greater", x, number(-math.inf)), BOOL, FLOAT32)
        rank = b.op("MaxPool", b.op("Where", b.op("IsNaN", x), number(2), is_above), **attrs)
        for mark, value in (0, -math.inf), (2, math.nan):
            result = b.op("Where", b.op("Equal", rank, number(mark)), number(value), result)
        return result

    result = b.op("MaxPool", x, **attrs)
    total = b.op("ReduceSum", b.op("GlobalAveragePool", x), keepdims=0)  # Faster than one sum.
    has_no_nan = b.op("Not", b.op("IsNaN", total))
    lowest = b.op("ReduceMin", result, keepdims=0)
    is_right = b.op("And", has_no_nan, b.op("Greater", lowest, number(np.finfo(FLOAT32).min)))
    return b.repaired(result, y, is_right, repair, x)


def _max_pool_after_relu(b: Builder, channels: int, x: str, **attrs: Any) -> str:
    """A quicker `_max_pool`: with nothing negative, relu(-a window's sum) is 0, or else NaN."""
    weights = b.constant(np.full((channels, 1, *attrs["kernel_shape"]), -1), FLOAT32)
    zero_or_nan = b.op("Relu", b.op("Conv", x, weights, group=channels, **attrs))
    return b.op("Add", b.op("MaxPool", x, **attrs), zero_or_nan)


def _convolution(b: Builder, y: Tensor, _: str, weights: str) -> str | None:
    if y.dtype != FLOAT32:  # Runtimes have these operators for float32 alone.
        return None
    weights = b.op("Transpose", weights, perm=[y.ndim - 1, y.ndim - 2, *range(y.ndim - 2)])
    pads = [width[side] for side in (0, 1) for width in y.attrs["widths"]]

    def convolve(x: str, **attrs: Any) -> str:
        return b.op("Conv", x, weights, pads=pads, **attrs)

    return _sliding(b, y.inputs[0], y.attrs["spans"], convolve)


def _pool(b: Builder, y: Tensor, _: str) -> str | None:
    x, spans = y.inputs[0], list[windows.Window]()
    for axis in reversed(range(1, x.ndim - 1, 2)):
        if x.op is not windows.WINDOWS or x.attrs["axis"] != axis:
            return None
        x, spans = x.inputs[0], [x.attrs["window"], *spans]
    if y.dtype != FLOAT32 or len(spans) > 3:
        return None
    if y.op is convolution.WINDOW_MAX:
        # onnxruntime has quick convolutions of single channels only for whole vectors of them.
        if x.op.name == "relu" and x.shape[-1] and x.shape[-1] % 8 == 0:
            return _sliding(b, x, spans, functools.partial(_max_pool_after_relu, b, x.shape[-1]))
        return _sliding(b, x, spans, functools.partial(_max_pool, b, y))
    count = b.constant(math.prod(window.size for window in spans), y.dtype)
    return b.op("Mul", _sliding(b, x, spans, functools.partial(b.op, "AveragePool")), count)


def _softmax(kind: str, masked: float) -> Rule:
    """ONNX's gives NaN for a row that is all -inf, and leaves NaN and inf open."""

    def rule(b: Builder, y: Tensor, x: str) -> str:
        axis = y.attrs["axis"]
        top = nf.max(y.inputs[0], axis, keepdims=True)
        special = b.name(nf.where(top == -math.inf, masked, top * 0))
        return b.op("Where", b.name(nf.isfinite(top)), b.op(kind, x, axis=axis), special)

    return rule


def _gelu(b: Builder, y: Tensor, x: str) -> str | None:
    approximate = "tanh" if y.attrs["approximate"] else "none"
    return b.op("Gelu", x, approximate=approximate) if y.dtype == FLOAT32 else None


def _normalize(b: Builder, y: Tensor, x: str) -> str | None:
    if not (y.attrs["centers"] and y.dtype == FLOAT32 and (width := y.shape[-1])):
        return None
    # A runtime may lose a small spread around a large mean, so the mean is taken off first.
    x = b.op("Sub", x, b.op("ReduceMean", x, b.constant([-1])))
    return b.op("LayerNormalization", x, b.constant([1] * width, y.dtype), epsilon=y.attrs["eps"])


_ARITHMETIC = {"negative": "Neg", "subtract": "Sub", "multiply": "Mul", "divide": "Div"}
_ARITHMETIC |= {n: n.title() for n in ["add", "abs", "sign", "sqrt", "exp", "log", "sin", "cos"]}
_ARITHMETIC |= {"tanh": "Tanh", "matmul": "MatMul"}
_TESTS = {"equal": "Equal", "less": "Less", "greater": "Greater", "isnan": "IsNaN"}
_TESTS |= {"less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual", "isinf": "IsInf"}

RULES: dict[str, Rule] = {
    **{name: _widened(_plain(kind)) for name, kind in _ARITHMETIC.items()},
    **{name: _widened(_plain(kind), keeps_dtype=False) for name, kind in _TESTS.items()},
    **{f"bitwise_{name}": _logical(name.title()) for name in ("and", "or", "xor")},
    **{name: _rounding(name.title()) for name in ("floor", "ceil")},
    **{name: _or_nan(_reduction(f"Reduce{name.title()}"), _any) for name in ("max", "min")},
    "maximum": _or_nan(_widened(_plain("Max")), nf.logical_or),
    "minimum": _or_nan(_widened(_plain("Min")), nf.logical_or),
    "sum": _total("ReduceSum", "add", 0),
    "prod": _total("ReduceProd", "mul", 1),
    **dict.fromkeys(("copy", "custom_gradient"), lambda b, y, x, *_: x),
    "invert": _logical("Not"),
    "not_equal": _rewritten(lambda a, b: ~(a == b)),
    "isfinite": _rewritten(lambda x: abs(x) < math.inf),
    "square": _rewritten(lambda x: x * x),
    "chain": _rewritten(lambda a, b: nf.where((a == 0) | (b == 0), 0, a * b)),
    "erf": _erf,
    "sigmoid": _rewritten(_sigmoid),
    "power": _power,
    "expm1": _rewritten(_expm1),
    "log1p": _rewritten(_log1p),
    "relu": lambda b, y, x: b.op("Relu", x) if y.dtype.kind == "f" else nf.maximum(y.inputs[0], 0),
    "remainder": _widened(_remainder),
    "floor_divide": _floor_divide,
    "where": _where,
    "cast": _cast,
    "require": _require,
    "after": _after,
    "size": lambda b, y: b.op("Squeeze", b.size(y.inputs[0], y.attrs["axis"])),
    "iota": _iota,
    "reshape": _reshape,
    "broadcast_to": lambda b, y, x: b.op("Expand", x, _shape(b, y)),
    "transpose": lambda b, y, x: b.op("Transpose", x, perm=y.attrs["axes"]) if y.ndim else x,
    "slice": _slice,
    "part": _part,
    "concatenate": lambda b, y, *names: b.op("Concat", *names, axis=y.attrs["axis"]),
    "pad": _widened(
        lambda b, y, x, value: b.op(
            "Pad", x, b.constant([w[side] for side in (0, 1) for w in y.attrs["widths"]]), value
        )
    ),
    "take": _take,
    "gather": lambda b, y, x, at: b.op("Gather", x, at, axis=y.attrs["axis"]),
    "windows": _rewritten(_windows),
    "unslice": _adding(slicing.sliced),
    "unslices": _rewritten(_unslices),
    "fold": _adding(windows.slide),
    "scatter_add": _adding(nf.take),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "cumsum": lambda b, y, x: b.op("CumSum", x, b.constant(y.attrs["axis"])),
    "top_k": _top_k,
    "tensordot": _rewritten(_tensordot),
    "convolution": _convolution,
    "window_max": _pool,
    "window_sum": _pool,
    "softmax": _softmax("Softmax", 0),
    "log_softmax": _softmax("LogSoftmax", -math.inf),
    "gelu": _gelu,
    "normalize": _normalize,
}
