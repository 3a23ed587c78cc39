"""An accumulator's settings, and its round: the gradients that it holds between two takes."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from numflow._arguments import integer
from numflow._memory import Array, ErrorContext
from numflow.backends.interface import Backend
from numflow.errors import InvalidArgumentError
from numflow.graph import dtypes, shapes
from numflow.graph.dtypes import FLOAT32, FLOAT64, DType
from numflow.graph.shapes import Shape
from numflow.ops import sources

State = dict[str, Array]
Sizes = tuple[int, ...]

FLOAT16: DType = np.dtype("float16")


class AccumulatorSettings(NamedTuple):
    """An accumulator's arguments. Accumulators with equal settings behave alike on any device."""

    dtype: DType
    shape: Shape | None
    reduction_type: str

    @property
    def sum_dtype(self) -> DType:
        return FLOAT64 if self.dtype == FLOAT64 else FLOAT32


def check_settings(dtype: Any, shape: Any, reduction_type: Any) -> AccumulatorSettings:
    try:
        found = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        found = None
    if found is None or found not in (FLOAT16, FLOAT32, FLOAT64):
        shown = repr(dtype) if found is None else found
        raise InvalidArgumentError(
            f"An accumulator's dtype must be float16, float32 or float64, not {shown}."
        )
    if not isinstance(reduction_type, str) or reduction_type not in ("MEAN", "SUM"):
        raise InvalidArgumentError(
            f"reduction_type must be 'MEAN' or 'SUM', not {reduction_type!r}."
        )
    sizes = tuple(
        size if size is None else integer("A size in an accumulator's shape", size)
        for size in (() if shape is None else shapes.as_tuple(shape))
    )
    return AccumulatorSettings(np.dtype(found.name), sizes or None, reduction_type)


def dense_array(value: Any, dtype: DType, in_context: ErrorContext) -> Array:
    """`value` as a contiguous array of `dtype`, cast by the rules for feeds."""
    array = dtypes.convert(value, dtype, in_context)
    return array if array.flags.c_contiguous else sources.snapshot(array, in_context)


def entry(state: Mapping[str, Any], key: str, dtype: DType, shape: Shape | None = None) -> Array:
    """`state[key]`, which must be an array of this dtype and shape."""
    value = state[key]
    if not isinstance(value, np.ndarray | np.generic):
        raise bad_state(f"{key!r} is {type(value).__name__}, not an array")
    if value.dtype != dtype or not (shape is None or shapes.fits(value.shape, shape)):
        wanted = f"{dtype}{'' if shape is None else shapes.show(shape)}"
        raise bad_state(f"{key!r} is {value.dtype}{shapes.show(value.shape)}, not {wanted}")
    return np.asarray(value, order="C")


def bad_state(complaint: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"The saved state does not fit this accumulator: {complaint}.")


class Round(abc.ABC):
    """The gradients accepted since the last take. Setting `count` and `weight` to 0 empties it.

    Attributes:
        shape: The shape that the first gradient fixed. It means nothing while `count` is 0.
    """

    KEYS: ClassVar[tuple[str, ...]]  # The keys that `save` gives.

    def __init__(self, settings: AccumulatorSettings, backend: Backend) -> None:
        self.settings, self.count, self.weight = settings, 0, 0.0
        self.shape: Sizes | None = None

    @abc.abstractmethod
    def check(self, shape: Sizes) -> None:
        """Refuses a shape that is at odds with the settings or with the gradients held."""

    @abc.abstractmethod
    def add(self, gradient: Any, weight: float) -> None:
        """Adds and counts a checked gradient, or does neither."""

    @abc.abstractmethod
    def result(self) -> Any:
        """Computes what a take returns, and changes nothing."""

    @abc.abstractmethod
    def save(self) -> State: ...

    @abc.abstractmethod
    def check_saved(self, state: Mapping[str, Any], count: int, weight: float) -> Sizes:
        """Refuses arrays that `save` cannot have made, and returns the `shape` that they fix."""

    @abc.abstractmethod
    def merge(self, state: Mapping[str, Any], count: int, weight: float) -> None:
        """Adds all the gradients of a checked, saved round, or none."""

    def narrowed(self, result: Array) -> Array:
        """Casts a result to the accumulator's dtype."""
        with np.errstate(over="ignore", under="ignore"):
            return result.astype(self.settings.dtype, copy=False)
