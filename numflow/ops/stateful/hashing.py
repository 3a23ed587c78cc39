"""The counter-based functions behind random numbers and shuffling.

They hold no state, so a draw is the same on any thread or device, and after a resume. The rounds of
each are written once, for its rule and its NumPy reference alike.
"""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.graph.build import apply
from numflow.graph.core import Graph, Tensor, contents
from numflow.graph.dtypes import INT64, DType
from numflow.graph.op import expect
from numflow.graph.scalar import UINT32, Scalar, integers_for, iterate, lesser, select
from numflow.ops import onnx, sources, stored
from numflow.ops.math import elementwise, scalars
from numflow.ops.stored import StoredNode

# Threefry-2x32 with 20 rounds: Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
THREEFRY_PARITY = 0x1BD11BDA

SHUFFLE_ROUNDS = 8
SHUFFLE_MULTIPLIERS = (0x9E3779B1, 0x85EBCA6B)
SHUFFLE_MAX_ROWS = 2**32 - 1
# A smaller grid gives some orders of a few rows more often than others.
SHUFFLE_MIN_SIDE = 8


def _halves(x: Any) -> tuple[Any, Any]:
    return x.astype(UINT32), (x >> 32).astype(UINT32)


def threefry_rounds(k0: Any, k1: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Threefry's rounds on uint32 words, held in any type that has the integer operators."""
    keys = (k0, k1, k0 ^ k1 ^ THREEFRY_PARITY)
    a, b = a + k0, b + k1
    for block in range(1, 6):
        for bits in THREEFRY_ROTATIONS[(block - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + keys[block % 3], b + keys[(block + 1) % 3] + block
    return a, b


def _threefry(key: Any, counter: Any) -> Any:
    low, high = threefry_rounds(*_halves(key), *_halves(counter))
    return low.astype(INT64) | (high.astype(INT64) << 32)


def _unit_interval(bits: Array, dtype: str) -> Array:
    digits = np.finfo(dtype).nmant
    return np.asarray((bits & (2**digits - 1)) / 2**digits, dtype)


def _unit_interval_rule(bits: Scalar, dtype: str) -> Any:
    """Random digits under the exponent of 1 make a float from 1 up to 2."""
    integers = integers_for(np.dtype(dtype))
    digits = bits.astype(integers) & (2 ** np.finfo(dtype).nmant - 1)
    return (digits | int(np.ones((), dtype).view(integers))).bits_as(np.dtype(dtype)) - 1


def _covering_mask(x: Any) -> Any:
    """`x` with all bits set below its highest one."""
    for bits in 1, 2, 4, 8, 16, 32:
        x = x | (x >> bits)
    return x


def _is_above(a: Any, b: Any) -> Any:
    """Compares int64 values as unsigned."""
    return (a > b) ^ ((a < 0) ^ (b < 0))


def _bounded(key: Array, counter: Array, most: Array) -> Array:
    shape = np.broadcast(key, counter, most).shape
    key, counter, most = (np.broadcast_to(x, shape).flatten() for x in (key, counter, most))
    drawn = _threefry(key, counter) & _covering_mask(most)
    while (is_rejected := _is_above(drawn, most)).any():
        key = key + 1
        drawn = np.where(is_rejected, _threefry(key, counter) & _covering_mask(most), drawn)
    return np.reshape(drawn, shape)


def _bounded_rule(key: Scalar, counter: Scalar, most: Scalar) -> Scalar:
    """Draws as many bits as `most` has, until they are in range. Over half of the draws are."""
    mask = _covering_mask(most)

    def attempt(key: Scalar, _: Scalar) -> list[Scalar]:
        drawn = _threefry(key, counter) & mask
        return [_is_above(drawn, most), key + 1, drawn]

    return iterate(attempt, most != 0, key, most)[1]


def _shuffle_rounds(x: Any, shift: Any, height: Any, k0: Any, k1: Any, minimum: Any) -> Any:
    """A Feistel permutation of a grid `2**shift` wide and `height` high, on uint32 words."""
    mask = ((shift * 0 + 1) << shift) - 1
    column, row = x & mask, x >> shift
    first, second = SHUFFLE_MULTIPLIERS
    for number in range(SHUFFLE_ROUNDS):
        mixed = ((column if number % 2 else row) + k0 + (number << 16)) * first
        mixed = (((mixed >> 15) ^ mixed ^ k1) * second) >> 16
        if number % 2:
            row = row + ((mixed * height) >> 16)
            row = minimum(row, row - height)  # Unsigned, so this is modulo the height.
        else:
            column = (column + ((mixed * (mask + 1)) >> 16)) & mask
    return (row << shift) | column


def _shuffle(position: Array, key: Array, count: Array, shift: Array, height: Array) -> Array:
    """Applies the permutation until it lands below `count`, which keeps it one to one."""
    position = np.where(position < count, position, 0)
    x, shift, height = (np.atleast_1d(v).astype(np.uint32) for v in (position, shift, height))
    pending = np.ones(np.broadcast(x, key).shape, bool)
    while pending.any():
        x = np.where(pending, _shuffle_rounds(x, shift, height, *_halves(key), np.minimum), x)
        pending = x >= count
    return x.astype(INT64).reshape(np.broadcast(position, key).shape)


def _shuffle_rule(position: Scalar, key: Scalar, *grid: Scalar) -> Scalar:
    count, shift, height = (x.astype(UINT32) for x in grid)

    def permute(x: Scalar) -> list[Scalar]:
        moved = _shuffle_rounds(x, shift, height, *_halves(key), lesser)
        return [moved >= count, moved]

    # A lane past the end of the batch must not start outside the range: it might never return.
    is_inside = position < grid[0]
    first = select(is_inside, position, 0).astype(UINT32)
    return iterate(permute, is_inside.like(True), first)[0].astype(INT64)


def _load_shuffle(node: StoredNode) -> Tensor:
    """Computes the grid afresh, as the kernel never returns if it or a position is out of range."""
    positions, key, count = node.inputs[0], node.inputs[1], sources.stored_scalar(node.inputs[2])
    expect(0 < count <= SHUFFLE_MAX_ROWS, "a count that fits 32 bits")
    return shuffle(elementwise.maximum(positions, 0), key, count)


THREEFRY = scalars.scalar_op(
    "threefry", "int64 int64 -> int64", _threefry, rule=_threefry, onnx=onnx.unsupported_random
)
UNIT_INTERVAL = scalars.scalar_op(
    "unit_interval",
    "int64 -> float",
    _unit_interval,
    rule=_unit_interval_rule,
    load=stored.with_dtype_attribute,
)
BOUNDED_INTEGER = scalars.scalar_op(
    "bounded_integer",
    "int64 int64 int64 -> int64",
    _bounded,
    rule=_bounded_rule,
    onnx=onnx.unsupported_random,
)
SHUFFLE = scalars.scalar_op(
    "shuffle",
    "int64 int64 int64 int64 int64 -> int64",
    _shuffle,
    rule=_shuffle_rule,
    load=_load_shuffle,
)


def mix(key: Any, counter: Any) -> Tensor:
    """64 random bits for each int64 `key` and `counter`."""
    return apply(THREEFRY, elementwise.promote("threefry", key, counter), INT64)


def path_key(path: str) -> int:
    """An int64 hash of the name of a random op or dataset."""
    digest = hashlib.sha256(path.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def stream_key(graph: Graph, path: str) -> Tensor:
    """The key of the random op at `path`, under the session's seed."""
    return mix(contents(graph).seed_slot, path_key(path))


def unit_interval(bits: Tensor, dtype: DType) -> Tensor:
    """Random bits as floats from 0 up to 1."""
    return apply(UNIT_INTERVAL, [bits], dtype, dtype=dtype.name)


def bounded_integer(key: Tensor, counter: Tensor, most: Tensor) -> Tensor:
    """An integer from 0 to `most`, each equally likely. `most` and the result are unsigned."""
    return apply(BOUNDED_INTEGER, [key, counter, most], INT64)


def shuffle(positions: Tensor, key: Tensor, count: int) -> Tensor:
    """The entries at `positions` of the permutation of `range(count)` that `key` picks."""
    shift = ((max(count, SHUFFLE_MIN_SIDE**2) - 1).bit_length() + 1) // 2
    height = max(-(-count // 2**shift), SHUFFLE_MIN_SIDE)
    inputs = elementwise.promote("shuffle", positions, key, count, shift, height)
    return apply(SHUFFLE, inputs, INT64)
