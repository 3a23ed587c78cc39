"""Calling a written kernel, which is a plain Numba function, without importing Numba.

As with any Numba function, the types of a call's arguments select the machine code. That code comes
from the kernel cache, and reads the arguments from a table like every other kernel.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numflow import _memory
from numflow._memory import Array
from numflow.graph.dtypes import BOOL, FLOAT64, INT64, DType

# "module.function" in `backends/cpu/written`, or a Numba function itself, which is never cached.
Function = str | Callable[..., None]


class Buffer(NamedTuple):
    """A C-contiguous array in memory that the caller keeps alive."""

    address: int
    shape: tuple[int, ...]
    dtype: DType


class Scratch(NamedTuple):
    """An array for a kernel's own use during one call. It starts with arbitrary values."""

    shape: tuple[int, ...]
    dtype: DType


Argument = Array | Buffer | Scratch | np.generic | float


class Parameter(NamedTuple):
    """The type of an argument, which decides its words in the table.

    A number is one word: a float64 if it is a float, and else an int64. An array is its address and
    then its sizes. Scratch memory can move between calls, so in place of an address a scratch array
    has that of a word which points to the memory, and an offset.
    """

    dtype: DType
    rank: int | None = None  # `None` for a number.
    is_scratch: bool = False


_ARRAYS = np.ndarray, Buffer
_parameter = functools.cache(Parameter)  # Accumulators bind a call for each sparse gradient.


class WrittenKernel(NamedTuple):
    """A written function with the types of its arguments, which `loader` turns into an address."""

    function: Function
    parameters: tuple[Parameter, ...]


def address_of(array: Array) -> int:
    """The address of a C-contiguous array's elements."""
    try:  # This is four times as fast as the usual way, below.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type, unused-ignore]
    except (TypeError, ValueError):  # It is read-only, or empty.
        return array.ctypes.data


def bind(
    function: Function, *arguments: Argument, reserve: Callable[[int], int] | None = None
) -> tuple[WrittenKernel, list[int]]:
    """The kernel and the table for the call `function(*arguments)`.

    `reserve` provides the memory of `Scratch` arguments. It takes a size in bytes, and returns the
    address of a word that points to them.
    """
    parameters, words, scratch_words, scratch_bytes = [], list[int](), [], 0
    for x in arguments:
        if isinstance(x, _ARRAYS):
            parameters.append(_parameter(x.dtype, len(shape := x.shape)))
            words.append(x.address if isinstance(x, Buffer) else address_of(x))
            words += shape
        elif isinstance(x, Scratch):
            parameters.append(_parameter(x.dtype, len(x.shape), True))
            scratch_words.append(len(words))
            words += 0, scratch_bytes, *x.shape
            scratch_bytes += _memory.round_up(math.prod(x.shape) * x.dtype.itemsize)
        else:
            dtype = x.dtype if isinstance(x, np.generic) else _number_dtype(x)
            parameters.append(_parameter(dtype))
            words.append(_float_bits(x) if dtype.kind == "f" else int(x))
    for position in scratch_words:
        assert reserve is not None
        words[position] = reserve(scratch_bytes)
    return WrittenKernel(function, tuple(parameters)), words


def _number_dtype(number: float) -> DType:
    return BOOL if isinstance(number, bool) else INT64 if isinstance(number, int) else FLOAT64


def _float_bits(number: Any) -> int:
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)
