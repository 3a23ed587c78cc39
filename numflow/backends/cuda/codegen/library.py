"""The scalar functions that need a loop or a branch. They take and return int64.

Numba compiles these as device functions. It widens each operation to 64 bits, so every step of
32-bit arithmetic is cast back.
"""

from typing import Any

from numpy import int64, uint32

from numflow.ops.stateful.hashing import (
    SHUFFLE_MULTIPLIERS,
    SHUFFLE_ROUNDS,
    THREEFRY_PARITY,
    THREEFRY_ROTATIONS,
)

# A byte for each rotation: a tuple that is indexed in a loop would go through memory.
_ROTATIONS = int.from_bytes(bytes(sum(THREEFRY_ROTATIONS, ())), "little")
_FIRST, _SECOND = SHUFFLE_MULTIPLIERS


def floor_divide(a: Any, b: Any) -> Any:
    return int64(0) if b == 0 else -a if b == -1 else a // b


def remainder(a: Any, b: Any) -> Any:
    return int64(0) if b == 0 or b == -1 else a % b


def power(base: Any, exponent: Any) -> Any:
    result = int64(1)
    while exponent > 0:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


def threefry(key: Any, counter: Any) -> Any:
    k0, k1 = uint32(key), uint32(key >> 32)
    k2 = uint32(k0 ^ k1 ^ uint32(THREEFRY_PARITY))
    a, b = uint32(uint32(counter) + k0), uint32(uint32(counter >> 32) + k1)
    for block in range(5):
        for turn in range(4):
            bits = uint32((_ROTATIONS >> ((block & 1) * 32 + turn * 8)) & 31)
            a = uint32(a + b)
            b = uint32((uint32(b << bits) | uint32(b >> uint32(uint32(32) - bits))) ^ a)
        k0, k1, k2 = k1, k2, k0
        a, b = uint32(a + k0), uint32(b + k1 + uint32(block + 1))
    return int64(a) | (int64(b) << 32)


def shuffle(position: Any, key: Any, count: Any, shift: Any, height: Any) -> Any:
    k0, k1, mask = uint32(key), uint32(key >> 32), (1 << shift) - 1
    x = position if position < count else int64(0)
    while True:
        column, row = x & mask, x >> shift
        for turn in range(SHUFFLE_ROUNDS):
            mixed = uint32(uint32(column if turn & 1 else row) + k0 + uint32(turn << 16))
            mixed = uint32(mixed * uint32(_FIRST))
            mixed = uint32(uint32((mixed >> uint32(15)) ^ mixed ^ k1) * uint32(_SECOND))
            if turn & 1:
                row += ((int64(mixed) >> 16) * height) >> 16
                row -= height if row >= height else 0
            else:
                column = (column + (((int64(mixed) >> 16) << shift) >> 16)) & mask
        x = (row << shift) | column
        if x < count:
            return x


FUNCTIONS = floor_divide, remainder, power, threefry, shuffle
