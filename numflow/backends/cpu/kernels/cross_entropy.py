"""The kernel that turns long rows of logits into their cross-entropies and their gradient.

It reads a row from memory once, and takes each exponential once. Its results follow the rules of
`softmax_cross_entropy` for rows with -inf or NaN, and for rows whose loss has the gradient 0.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.kernels.attention.arithmetic import falling_exp
from numflow.backends.cpu.llvm.builder import CACHE_LINE, WORD, Code
from numflow.backends.llvm_ir import routines
from numflow.backends.llvm_ir.values import Value, greater, lesser, select
from numflow.graph.dtypes import FLOAT64
from numflow.graph.scalar import Routine

_CHUNK = 32  # Vectors that are added in their own dtype. The chunks' sums are added in float64.


class CrossEntropyKernel(NamedTuple):
    """The kernel for some groups of rows. `log` is the routine of that scalar function.

    Table: the first row and the stop, the classes, the rows in a group, the labels, the losses,
    their gradients, the logits and their stride, and then with one stride the logits' gradient
    (which may replace them) and its sums over each group.
    """

    dtype: str
    log: Routine
    has_gradient: bool
    has_sums: bool

    def emit(self, code: Code) -> None:
        dtype = np.dtype(self.dtype)
        item, lanes = dtype.itemsize, 2 * code.vector_bytes // dtype.itemsize
        first, stop, classes, group, labels, losses, dys = code.read(7)
        logits, logit_stride, gradients, sums, stride = code.read(5)
        lowest = code.constant(np.finfo(dtype).min, dtype, lanes)
        zero, whole = lowest.like(0), classes & -lanes
        rest = code.first_lanes(classes - whole, lanes)

        def each(start: Value, end: Value, visit: Callable[[Value, Value | None], None]) -> None:
            with code.range(start * item, lesser(end, whole) * item, lanes * item) as offset:
                visit(offset, None)
            with code.when(end > whole):
                visit(whole * item, rest)

        def kept(x: Value, mask: Value | None, other: Value) -> Value:
            return x if mask is None else select(mask, x, other)

        with code.range(first, stop) as row:
            source, target = logits + row * logit_stride, gradients + row * stride
            label, tops = code.load(labels + row * WORD) * item, code.cell(lowest)

            def compare(offset: Value, mask: Value | None) -> None:
                x = kept(code.load(source + offset, dtype, lanes, mask), mask, lowest)
                tops.set(greater(x, tops.get()))

            each(row.like(0), classes, compare)
            top, picked = _folded(greater, tops.get()), code.load(source + label, dtype)
            part, parts = code.cell(zero), code.cell(zero.astype(FLOAT64))

            def exponentiate(offset: Value, mask: Value | None) -> None:
                for line in range(0, lanes * item, CACHE_LINE):
                    code.prefetch(source + logit_stride + offset + line, level=2)
                power = falling_exp(code.load(source + offset, dtype, lanes, mask) - top)
                part.add(kept(power, mask, zero))
                if self.has_gradient:
                    code.store(target + offset, power, mask)

            with code.range(0, classes, _CHUNK * lanes) as start:
                each(start, lesser(start + _CHUNK * lanes, classes), exponentiate)
                parts.add(part.get().astype(FLOAT64))
                part.set(0)
            # The largest term is 1, so the bound only matters for a fully masked row.
            total = _folded(Value.__add__, parts.get()).astype(dtype)
            total = greater(total.like(1), total)
            code.store(losses + row * item, routines.render(self.log, [total]) - (picked - top))
            if not self.has_gradient:
                return
            dy, own_sums = code.load(dys + row * item, dtype), sums + row // group * stride
            code.store(target + label, code.load(target + label, dtype) - total)

            def scale(offset: Value, mask: Value | None) -> None:
                x = select(dy != 0, code.load(target + offset, dtype, lanes, mask) * factor, zero)
                code.store(target + offset, x, mask)
                if self.has_sums:
                    before = code.load(own_sums + offset, dtype, lanes, mask)
                    code.store(own_sums + offset, select(is_first, zero, before) + x, mask)

            factor, is_first = dy / total, row % group == 0
            each(row.like(0), classes, scale)


def _folded(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    while (half := x.lanes // 2) > 1:
        x = combine(x.shuffle(range(half)), x.shuffle(range(half, 2 * half)))
    return combine(x.lane(0), x.lane(1))
