"""What each op is in ONNX: one of its operators, or else other ops of numflow's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numflow as nf
from numflow.graph.build import apply
from numflow.graph.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8, DType
from numflow.graph.node import ancestors, operands
from numflow.graph.tensor import Tensor
from numflow.ops import convolution, elementwise, slicing, sources, state, windows
from numflow.saved.onnx_graph import END, Builder, Rule

OPSET, IR_VERSION = 20, 9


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
    """ONNX has no assertion, but an index that is out of range fails a run."""
    return b.op("Gather", b.constant([True], BOOL), b.cast(b.op("Not", ok), BOOL, INT64))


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
    if y.shape.count(None) == 1 and 0 not in y.shape:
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
    return nf.take(x, starts[:, None] + windows.positions(window.span, window), axis)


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


def _position(kind: str) -> Rule:
    return _widened(lambda b, y, x: b.op(kind, x, axis=y.attrs["axes"][0]))


def _top_k(b: Builder, y: Tensor, x: str) -> str | None:
    wide, k = b.cast(x, y.inputs[0].dtype, _wide(y.inputs[0].dtype)), y.attrs["k"]
    return b.op("TopK", wide, b.constant([k]), results=2) if k else None


def _tensordot(a: Tensor, matrix: Tensor, summed: int) -> Tensor:
    return nf.reshape(a, (*nf.shape(a)[:-summed], nf.shape(matrix)[0])) @ matrix


def _sliding(b: Builder, kind: str, x: Tensor, spans: Any, *weights: str, **attrs: Any) -> str:
    """ONNX has the channels before the image's axes."""
    inner = range(1, x.ndim - 1)
    attrs |= zip(("kernel_shape", "strides", "dilations"), zip(*spans, strict=True), strict=True)
    y = b.op(kind, b.op("Transpose", b.name(x), perm=[0, x.ndim - 1, *inner]), *weights, **attrs)
    return b.op("Transpose", y, perm=[0, *(axis + 1 for axis in inner), 1])


def _convolution(b: Builder, y: Tensor, _: str, weights: str) -> str | None:
    if y.dtype != FLOAT32:  # Runtimes have these operators for float32 alone.
        return None
    weights = b.op("Transpose", weights, perm=[y.ndim - 1, y.ndim - 2, *range(y.ndim - 2)])
    pads = [width[side] for side in (0, 1) for width in y.attrs["widths"]]
    return _sliding(b, "Conv", y.inputs[0], y.attrs["spans"], weights, pads=pads)


def _pool(b: Builder, y: Tensor, _: str) -> str | None:
    x, spans = y.inputs[0], list[windows.Window]()
    for axis in reversed(range(1, x.ndim - 1, 2)):
        if x.op is not windows.WINDOWS or x.attrs["axis"] != axis:
            return None
        x, spans = x.inputs[0], [x.attrs["window"], *spans]
    if y.dtype != FLOAT32 or len(spans) > 3:
        return None
    if y.op is convolution.WINDOW_MAX:
        return _sliding(b, "MaxPool", x, spans)
    count = b.constant(math.prod(window.size for window in spans), y.dtype)
    return b.op("Mul", _sliding(b, "AveragePool", x, spans), count)


def _softmax(kind: str, masked: float) -> Rule:
    """ONNX's gives NaN for a row that is all -inf."""

    def rule(b: Builder, y: Tensor, x: str) -> str:
        axis = y.attrs["axis"]
        is_masked = b.name(nf.max(y.inputs[0], axis, keepdims=True) == -math.inf)
        return b.op("Where", is_masked, b.constant(masked, y.dtype), b.op(kind, x, axis=axis))

    return rule


def _gelu(b: Builder, y: Tensor, x: str) -> str | None:
    approximate = "tanh" if y.attrs["approximate"] else "none"
    return b.op("Gelu", x, approximate=approximate) if y.dtype == FLOAT32 else None


def _normalize(b: Builder, y: Tensor, x: str) -> str | None:
    if not (y.attrs["centers"] and y.dtype == FLOAT32 and (width := y.shape[-1])):
        return None
    return b.op("LayerNormalization", x, b.constant([1] * width, y.dtype), epsilon=y.attrs["eps"])


_ARITHMETIC = {"negative": "Neg", "subtract": "Sub", "multiply": "Mul", "divide": "Div"}
_ARITHMETIC |= {"maximum": "Max", "minimum": "Min", "power": "Pow", "matmul": "MatMul"}
_ARITHMETIC |= {n: n.title() for n in ["add", "abs", "sign", "sqrt", "exp", "log", "sin", "cos"]}
_ARITHMETIC |= {name: name.title() for name in ["tanh", "sigmoid"]}
_TESTS = {"equal": "Equal", "less": "Less", "greater": "Greater", "isnan": "IsNaN"}
_TESTS |= {"less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual", "isinf": "IsInf"}

RULES: dict[str, Rule] = {
    **{name: _widened(_plain(kind)) for name, kind in _ARITHMETIC.items()},
    **{name: _widened(_plain(kind), keeps_dtype=False) for name, kind in _TESTS.items()},
    **{f"bitwise_{name}": _logical(name.title()) for name in ("and", "or", "xor")},
    **{name: _rounding(name.title()) for name in ("floor", "ceil")},
    **{name: _reduction(f"Reduce{name.title()}") for name in ("sum", "prod", "max", "min")},
    **dict.fromkeys(("copy", "custom_gradient"), lambda b, y, x, *_: x),
    "invert": _logical("Not"),
    "not_equal": _rewritten(lambda a, b: ~(a == b)),
    "isfinite": _rewritten(lambda x: abs(x) < math.inf),
    "square": _rewritten(lambda x: x * x),
    "chain": _rewritten(lambda a, b: nf.where((a == 0) | (b == 0), 0, a * b)),
    "erf": lambda b, y, x: b.cast(b.op("Erf", b.cast(x, y.dtype, FLOAT32)), FLOAT32, y.dtype),
    "expm1": _rewritten(_expm1),
    "log1p": _rewritten(_log1p),
    "relu": lambda b, y, x: b.op("Relu", x) if y.dtype.kind == "f" else nf.maximum(y.inputs[0], 0),
    "remainder": _widened(_remainder),
    "floor_divide": _floor_divide,
    "where": _where,
    "cast": lambda b, y, x: b.cast(x, y.inputs[0].dtype, y.dtype),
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
    "take": lambda b, y, x, at: b.op(
        "Gather", x, b.cast(at, y.inputs[1].dtype, INT64), axis=y.attrs["axis"]
    ),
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
