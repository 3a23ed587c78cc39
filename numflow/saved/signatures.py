"""What a stored node must be like, beyond its op's shape rule.

The public functions give an op only the dtypes and attributes that its kernels are safe with. A
file can hold anything, so this states the same again. It is the stored format: it may only grow.
"""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numflow.graph.dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from numflow.graph.shapes import Mismatch
from numflow.graph.tensor import Tensor
from numflow.ops.shape.selection import MAX_K
from numflow.ops.shape.windows import Window
from numflow.ops.sources import Like

MAX_ELEMENTS = 2**40  # So that no size or stride in bytes comes near the end of an int64.
MAX_WINDOW = 2**16

# From an attribute's JSON value and the node's inputs, to the attribute.
Parser = Callable[[Any, Sequence[Tensor]], Any]

_FLOATS, _INTEGERS = (FLOAT32, FLOAT64), (INT32, INT64, UINT8)
_DTYPES: dict[str, Sequence[DType]] = {
    "any": DTYPES,
    "float": _FLOATS,
    "integer": _INTEGERS,
    "number": (*_FLOATS, *_INTEGERS),
    "bits": (*_INTEGERS, BOOL),
    "total": (*_FLOATS, INT64),
    "int64": (INT64,),
    "bool": (BOOL,),
}


def expect(holds: object, what: str) -> None:
    if not holds:
        raise Mismatch(f"it needs {what}")


def _integer(value: Any, low: float = 0, high: float = MAX_ELEMENTS) -> int:
    expect(type(value) is int and low <= value <= high, f"an integer from {low} to {high}")
    return int(value)


def _exactly(kind: type) -> Parser:
    def parse(value: Any, xs: Sequence[Tensor]) -> Any:
        expect(type(value) is kind, f"a {kind.__name__}")
        return value

    return parse


def _each(parse: Parser) -> Parser:
    return lambda value, xs: tuple(parse(item, xs) for item in _exactly(list)(value, xs))


def _count(value: Any, xs: Sequence[Tensor]) -> int:
    return _integer(value)


def _axis(of: int = 0) -> Parser:
    """An axis of the input numbered `of`."""
    return lambda value, xs: _integer(value, 0, xs[of].ndim - 1)


def _axes(value: Any, xs: Sequence[Tensor]) -> Any:
    axes = _each(_axis())(value, xs)
    expect(list(axes) == sorted(set(axes)), "distinct axes in order")
    return axes


def _one_axis(value: Any, xs: Sequence[Tensor]) -> Any:
    expect(len(axes := _axes(value, xs)) == 1, "one axis")
    return axes


def _order(value: Any, xs: Sequence[Tensor]) -> Any:
    axes = _each(_axis())(value, xs)
    expect(sorted(axes) == list(range(xs[0].ndim)), "each axis once")
    return axes


def _template(lowest: int = 0) -> Parser:
    return _each(
        lambda v, xs: Like(*map(_integer, v)) if isinstance(v, list) else _integer(v, lowest)
    )


def _entry(value: Any, xs: Sequence[Tensor]) -> Any:
    if not isinstance(value, list):
        return _integer(value, -MAX_ELEMENTS)
    start, stop, step = (v if v is None else _integer(v, -math.inf, math.inf) for v in value)
    expect(step != 0, "a step that is not 0")
    return start, stop, step and max(-MAX_ELEMENTS, min(step, MAX_ELEMENTS))


def _width(value: Any, xs: Sequence[Tensor]) -> tuple[int, int]:
    before, after = map(_integer, value)
    return before, after


def _window(value: Any, xs: Sequence[Tensor]) -> Window:
    return Window(*(_integer(number, 1, MAX_WINDOW) for number in value))


def _message(value: Any, xs: Sequence[Tensor]) -> Any:
    """It is formatted when its check fails."""
    for _, field, *rest in string.Formatter().parse(_text(value, xs)):
        expect(field in (None, "value", "limit") and not any(rest), "only {value} and {limit}")
    return value


_flag, _text, _index, _widths = _exactly(bool), _exactly(str), _each(_entry), _each(_width)


class Signature(NamedTuple):
    """`inputs` and `result` are sets of dtypes. `T` is one dtype throughout, from the set `T`."""

    inputs: list[str]  # A `*` after one stands for any number of them.
    result: str
    T: str
    attributes: dict[str, Parser]

    def check_dtypes(self, xs: Sequence[Tensor], dtype: DType) -> None:
        extra = len(xs) - len(self.inputs) + 1
        sets = [s.rstrip("*") for s in self.inputs for _ in range(extra if "*" in s else 1)]
        expect(len(sets) == len(xs), f"the inputs ({', '.join(self.inputs)})")
        pairs = list(zip((*sets, self.result), (*(x.dtype for x in xs), dtype), strict=True))
        expect(
            len({own for name, own in pairs if name == "T"}) < 2
            and all(own in _DTYPES[self.T if name == "T" else name] for name, own in pairs),
            f"the dtypes ({', '.join(self.inputs)}) -> {self.result}".replace("T", self.T),
        )


SIGNATURES: dict[str, Signature] = {}


def _define(names: str, types: str, T: str = "any", /, **attributes: Parser) -> None:
    *inputs, _, result = types.split()
    SIGNATURES.update(dict.fromkeys(names.split(), Signature(inputs, result, T, attributes)))


_define("placeholder", "-> any")
_define("constant variable", "-> any", array=_text)
_define("size", "any -> int64", axis=_axis())
_define("iota", "any* -> int64", shape=_template())
_define("draw", "int64 -> int64", path=_text)
_define("group", "-> any")
_define("check", "bool -> any", message=_text)

_define("identity stop_gradient copy after", "T -> T")
_define("custom_gradient", "T any* any -> T", arguments=_count)
_define("negative abs sign floor ceil square relu", "T -> T", "number")
_define("sqrt exp expm1 log log1p sin cos tanh erf sigmoid", "T -> T", "float")
_define("isnan isinf isfinite", "float -> bool")
_define("invert", "T -> T", "bits")
_define("add multiply maximum minimum", "T T -> T")
_define("subtract floor_divide remainder power matmul", "T T -> T", "number")
_define("divide chain", "T T -> T", "float")
_define("equal not_equal less less_equal greater greater_equal", "T T -> bool")
_define("bitwise_and bitwise_or bitwise_xor", "T T -> T", "bits")
_define("where", "bool T T -> T")
_define("cast", "any -> any")
_define("require", "bool int64 int64 -> bool", message=_message)
_define("threefry", "int64 int64 -> int64")
_define("unit_interval", "int64 -> float")
_define("shuffle", "int64 int64 int64 int64 int64 -> int64")

_define("reshape", "T any* -> T", shape=_template(-1))
_define("broadcast_to", "T any* -> T", shape=_template())
_define("transpose", "T -> T", axes=_order)
_define("slice", "T -> T", index=_index)
_define("unslice", "T any -> T", index=_index)
_define("unslices", "T T* any -> T", "number", indices=_each(_index))
_define("concatenate", "T T* -> T", axis=_axis())
_define("part", "T any any* -> T", axis=_axis())
_define("pad", "T T -> T", widths=_widths)
_define("windows", "T -> T", axis=_axis(), window=_window)
_define("fold", "T any -> T", "float", axis=_axis(1), window=_window)
_define("take gather", "T integer -> T", axis=_axis())
_define("scatter_add scatter", "T integer any -> T", "number", axis=_axis(2))
_define("put", "T int64 any -> T", axis=lambda value, xs: _integer(value, 0, 0))

_define("sum prod", "T -> T", "total", axes=_axes)
_define("max min", "T -> T", axes=_axes)
_define("argmax argmin", "any -> int64", axes=_one_axis)
_define("cumsum", "T -> T", "total", axis=_axis())
_define("top_k", "number -> int64", k=lambda value, xs: _integer(value, 0, MAX_K))

_define("tensordot", "T T -> T", "float", summed=lambda v, xs: _integer(v, 1, xs[0].ndim - 1))
_define("convolution", "T T -> T", "float", spans=_each(_window), widths=_widths)
_define("window_max window_sum", "T -> T", "float")
_define("softmax log_softmax", "T -> T", "float", axis=_axis())
_define("softmax_cross_entropy", "T bits -> T", "float")
_define("label_mask", "bits any -> bool")
_define("gelu", "T -> T", "float", approximate=_flag)
_define("normalize", "T -> T", "float", eps=_exactly(float), centers=_flag)

_define("carry", "T -> T", scan=_count, number=_count)
_define("scan", "any* -> float", scan=_count, reverse=_flag, carries=_count, checks=_count)
_define("final", "any T -> T")
_define("stacked", "any T any -> T")
