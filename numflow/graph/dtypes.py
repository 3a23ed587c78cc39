"""The six dtypes, and how outside values become arrays of them."""

from typing import Any

import numpy as np

from numflow import _memory
from numflow._memory import Array, ErrorContext
from numflow.errors import InvalidArgumentError
from numflow.graph import context, foreign_arrays

DType = np.dtype[Any]

FLOAT32, FLOAT64, INT32, INT64, UINT8, BOOL = DTYPES = tuple[DType, ...](
    np.dtype(name) for name in ("float32", "float64", "int32", "int64", "uint8", "bool")
)
_NAMES = "float32, float64, int32, int64, uint8 and bool"
_WIDER = {"float16": FLOAT32, "int8": INT32, "int16": INT32, "uint16": INT32, "uint32": INT64}
_WIDER |= {"uint64": INT64} | {dtype.name: dtype for dtype in DTYPES}
_KIND_RANK = {"b": 0, "u": 1, "i": 1, "f": 2}


def as_dtype(dtype: Any) -> DType:
    """`dtype` as one of `DTYPES`. Raises if numflow does not support it."""
    try:
        found: DType = np.dtype(dtype)
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{dtype!r} is not a dtype; numflow has {_NAMES}.") from None
    if dtype is None or found not in DTYPES:
        shown = None if dtype is None else found
        raise InvalidArgumentError(f"The dtype {shown} is not supported; numflow has {_NAMES}.")
    return found


def default_float() -> DType:
    """The dtype of the graph that this thread has entered, or float32 outside any graph."""
    graphs = context.GRAPHS.get()
    return graphs[-1].dtype if graphs else FLOAT32


def floating(dtype: DType, least: DType = FLOAT32) -> DType:
    """The float dtype that NumPy's `exp` gives for `dtype`. Integers get at least `least`."""
    return dtype if dtype.kind == "f" else np.result_type(dtype, least)


def numeric(value: Any, in_context: ErrorContext) -> Array:
    """`value` as an array of real numbers, without a copy where it is one already."""
    try:
        array = foreign_arrays.as_numpy(value)
    except foreign_arrays.REFUSALS as error:
        raise InvalidArgumentError(in_context(f"is not an array of numbers ({error})")) from None
    if array.dtype.kind not in _KIND_RANK:
        raise InvalidArgumentError(in_context(f"holds {array.dtype} values; numflow has {_NAMES}"))
    if foreign_arrays.has_masked_entries(value, array.ndim):
        raise InvalidArgumentError(in_context("has masked entries; fill them first"))
    return array


def to_array(value: Any, in_context: ErrorContext) -> Array:
    """`value` in the dtype that suits it: the default for Python floats, and narrow ones widen."""
    array = numeric(value, in_context)
    if array.dtype == FLOAT64 and _is_python(value):
        return convert(array, default_float(), in_context)
    if array.dtype in DTYPES:
        return array
    if array.dtype.name not in _WIDER:
        raise InvalidArgumentError(in_context(f"holds {array.dtype} values; numflow has {_NAMES}"))
    return convert(array, _WIDER[array.dtype.name], in_context)


def _is_python(value: Any) -> bool:
    """Whether `value` consists of Python numbers, judging by its first element."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return not hasattr(value, "__array__") and not hasattr(value, "__dlpack__")


def casts_within_kind(source: DType, target: DType) -> bool:
    """Whether a value casts implicitly: float64 to float32 or int to float, not float to int."""
    return _KIND_RANK[source.kind] <= _KIND_RANK[target.kind]


def convert(value: Any, dtype: DType, in_context: ErrorContext) -> Array:
    """`value` as an array of `dtype`, refusing another kind and numbers that do not fit."""
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    if _surely_fits(value, dtype):
        return np.array(value, dtype)
    array = numeric(value, in_context)
    if array.dtype == dtype:
        return array
    if array.size and not casts_within_kind(array.dtype, dtype):
        raise InvalidArgumentError(in_context(f"must be {dtype}, but the value is {array.dtype}"))
    return cast(array, dtype, in_context)


def _surely_fits(value: Any, dtype: DType) -> bool:
    """Whether `value` is a Python number that needs no check, as most of those in formulas are."""
    if type(value) is float:
        return dtype.kind == "f" and (value == 0 or 1e-37 < abs(value) < 1e38)
    return type(value) is int and dtype == INT64 and abs(value) < 2**63


def cast(array: Array, dtype: DType, in_context: ErrorContext) -> Array:
    """A dense copy of `array` as `dtype`, of any kind, refusing numbers that are out of range."""
    _memory.require(array.size * dtype.itemsize, in_context)
    if array.size and dtype.kind in "iu":
        for extreme in array.min().item(), array.max().item():
            # Python compares floats with integers exactly. A fraction is truncated, so it fits.
            if not np.iinfo(dtype).min - 1 < extreme < np.iinfo(dtype).max + 1:
                raise InvalidArgumentError(
                    in_context(f"holds {extreme}, which does not fit {dtype}")
                )
    try:
        with np.errstate(over="raise", under="ignore"):
            return array.astype(dtype, order="C")
    except FloatingPointError:
        raise InvalidArgumentError(in_context(f"holds a number too large for {dtype}")) from None
