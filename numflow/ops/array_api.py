"""The array API standard's dtype functions and inspection, and its second names for some ops."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numflow.errors import InvalidArgumentError
from numflow.graph import context, dtypes
from numflow.graph.build import checking
from numflow.graph.core import Graph, Tensor
from numflow.graph.dtypes import BOOL, DTYPES, INT64, DType
from numflow.graph.shapes import MAX_RANK, Mismatch
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.shape import filling

VERSION = "2024.12"
_VERSIONS = "2021.12", "2022.12", "2023.12", VERSION
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


class FloatInfo(NamedTuple):
    """The limits of a float dtype."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    """The limits of an integer dtype."""

    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(x: Any) -> DType:
    return dtypes.as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else x)


def finfo(type: Any) -> FloatInfo:
    """The `bits`, `eps`, `max`, `min`, `smallest_normal` and `dtype` of a float dtype or tensor."""
    if (dtype := _dtype_of(type)).kind != "f":
        raise InvalidArgumentError(f"finfo takes a float dtype, not {dtype}.")
    info = np.finfo(dtype)
    eps, most, tiny = float(info.eps), float(info.max), float(info.tiny)
    return FloatInfo(info.bits, eps, most, -most, tiny, dtype)


def iinfo(type: Any) -> IntegerInfo:
    """The `bits`, `max`, `min` and `dtype` of an integer dtype or tensor."""
    if (dtype := _dtype_of(type)).kind not in "iu":
        raise InvalidArgumentError(f"iinfo takes an integer dtype, not {dtype}.")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of `kind`: a dtype, a name such as "integral", or a tuple of those."""
    dtype = dtypes.as_dtype(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return bool(dtype == dtypes.as_dtype(kind))
    if kind not in _KINDS:
        raise InvalidArgumentError(f"{kind!r} is not one of the kinds {', '.join(_KINDS)}.")
    return dtype.kind in _KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype to which an op promotes these tensors, dtypes and Python scalars."""
    weak = [x for x in arrays_and_dtypes if type(x) in (bool, int, float)]
    given = [_dtype_of(x) for x in arrays_and_dtypes if type(x) not in (bool, int, float)]
    if not given:
        raise InvalidArgumentError("result_type needs at least one tensor or dtype.")
    dtype: DType = np.result_type(*given)
    if dtype.kind != "f" and float in map(type, weak):
        graphs = (x.graph.dtype for x in arrays_and_dtypes if isinstance(x, Tensor))
        return next(graphs, dtypes.default_float())
    return INT64 if dtype == BOOL and int in map(type, weak) else dtype


def can_cast(from_: Any, to: Any) -> bool:
    """Whether promotion turns the dtype or tensor `from_` into the dtype `to`."""
    return bool(np.can_cast(_dtype_of(from_), dtypes.as_dtype(to)))


def astype(
    x: Any, dtype: Any, *, copy: bool = True, device: Any = None, name: str | None = None
) -> Tensor:
    """The array API's name for `cast`. `copy` makes no difference: a tensor never changes."""
    with filling.graph_for(device, x):
        return elementwise.cast(x, dtype, name=name)


def pow(a: Any, b: Any, *, name: str | None = None) -> Tensor:
    """The array API's name for `power`."""
    return elementwise.power(a, b, name=name)


def bitwise_invert(x: Any, *, name: str | None = None) -> Tensor:
    """The array API's name for `invert`."""
    return elementwise.invert(x, name=name)


def reciprocal(x: Any, *, name: str | None = None) -> Tensor:
    """`1 / x`."""
    return elementwise.divide(1, *elementwise.promote("reciprocal", x, kinds="f"), name=name)


def positive(x: Any, *, name: str | None = None) -> Tensor:
    """`+x`, which is `x`."""
    return sources.named(sources.as_tensor(x), name)


def real(x: Any, *, name: str | None = None) -> Tensor:
    """The real part of `x`, which is `x`: no dtype is complex."""
    return positive(x, name=name)


def conj(x: Any, *, name: str | None = None) -> Tensor:
    """The complex conjugate of `x`, which is `x`: no dtype is complex."""
    return positive(x, name=name)


def to_device(x: Tensor, device: Any) -> Tensor:
    """`x`, if `device` is its own graph. A tensor cannot move to another."""
    filling.graph_for(device, x)
    return x


def check_version(version: str | None) -> None:
    """Refuses a version of the standard that numflow does not follow."""
    with checking("The array API namespace", None):
        if version is not None and version not in _VERSIONS:
            raise Mismatch(f"the version must be one of {', '.join(_VERSIONS)}, not {version!r}")


class NamespaceInfo:
    """What `nf.__array_namespace_info__()` returns. A device is a graph."""

    def capabilities(self) -> dict[str, Any]:
        """Which optional parts of the standard numflow has."""
        return {
            "boolean indexing": False,
            "data-dependent shapes": False,
            "max dimensions": MAX_RANK,
        }

    def devices(self) -> list[Graph]:
        """The graph that this thread has entered, if any."""
        return list(context.GRAPHS.get()[-1:])

    def default_device(self) -> Graph | None:
        """The graph that this thread has entered, or `None`."""
        return next(iter(self.devices()), None)

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType | None]:
        """The dtypes that functions give unless they are told otherwise."""
        floats = dtypes.default_float() if device is None else filling.graph_for(device).dtype
        return {
            "real floating": floats,
            "complex floating": None,
            "integral": INT64,
            "indexing": INT64,
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """The dtypes of `kind`, as `isdtype` takes it, by their names."""
        return {dtype.name: dtype for dtype in DTYPES if kind is None or isdtype(dtype, kind)}
