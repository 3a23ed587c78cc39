"""Rotary position embeddings."""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow._arguments import real
from numflow.graph import shapes
from numflow.graph.build import checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import FLOAT64
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.math.elementwise import promote


def rotary_embedding(
    x: Any,
    positions: Any = None,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
    frequencies: Any = None,
    name: str | None = None,
) -> Tensor:
    """Rotates pair i of the features of `x` by the angle `position * base ** (-2 * i / width)`.

    `x` is (..., length, width). `positions` broadcasts to all its axes but the last, and by default
    counts along the length. Pair i is the features i and i + width / 2, or with `interleaved`,
    2i and 2i + 1. `frequencies` replaces the powers of `base`. If it has n entries, only the first
    2n features are rotated.
    """
    with graph_of([x, positions, frequencies]):
        [x] = promote("rotary_embedding", x, kinds="f")
        with checking("rotary_embedding", name, x):
            if x.ndim < 1 + (positions is None) or not (width := x.shape[-1]):
                raise Mismatch("it needs (..., length, width), with a known width")
            if frequencies is None:
                if width % 2 or not real("base", base):
                    raise Mismatch("it needs an even width, and a base above 0")
                frequencies = base ** (sources.iota([width // 2]).astype(FLOAT64) * (-2 / width))
            frequencies = ops.cast(frequencies, FLOAT64)
            pairs = frequencies.shape[0] if frequencies.ndim == 1 else None
            if not pairs or 2 * pairs > width:
                raise Mismatch(f"frequencies must be a vector of 1 to {width // 2} numbers")
        *rows, _ = ops.shape(x)
        positions = sources.iota(rows[-1:]) if positions is None else sources.as_tensor(positions)
        with checking("rotary_embedding", name, x, positions):
            common = shapes.broadcast(x.shape[:-1], positions.shape)
            if [size == 1 for size in common] != [size == 1 for size in x.shape[:-1]]:
                raise Mismatch("the positions must broadcast to all axes but the last")
        # In float32, the angles at late positions would keep only a few digits.
        angles = ops.expand_dims(positions.astype(FLOAT64), -1) * frequencies
        axis = -1 if interleaved else -2
        signs = ops.constant(np.reshape([-1, 1], (2,) if interleaved else (2, 1)), x.dtype)
        cos, sin = (ops.expand_dims(f(angles).astype(x.dtype), axis) for f in (ops.cos, ops.sin))
    is_whole = 2 * pairs == width
    halves = (pairs, 2) if interleaved else (2, pairs)
    paired = ops.reshape(x if is_whole else x[..., : 2 * pairs], (*rows, *halves))
    turned = ops.reshape(paired * cos + ops.flip(paired, axis) * (sin * signs), (*rows, 2 * pairs))
    if is_whole:
        return sources.named(turned, name)
    return ops.concatenate([turned, x[..., 2 * pairs :]], -1, name=name)
