"""Arithmetic on run-time sizes, so that `n * 2` or `n + 1` may stand in a shape.

A shape can refer only to the axes of tensors. So a formula of sizes becomes the length of a tensor
that is built to match it. Only that tensor's shape is used, so it is never computed.
"""

from __future__ import annotations

from numflow.graph.build import apply
from numflow.graph.core import Tensor
from numflow.graph.dtypes import INT64
from numflow.graph.shapes import Mismatch
from numflow.ops import sources
from numflow.ops.math import scalars
from numflow.ops.shape import slicing, views

_ARITHMETIC = scalars.ADD, scalars.SUBTRACT, scalars.MULTIPLY, scalars.FLOOR_DIVIDE


def as_size(formula: Tensor) -> int | Tensor:
    """`formula`, which combines entries of `nf.shape` and integers, as one such entry."""
    if formula.op is sources.SIZE:
        return formula
    if formula.op not in _ARITHMETIC or formula.shape or formula.dtype != INT64:
        raise Mismatch(
            "a run-time size must be an entry of nf.shape(x), or a formula of such entries with "
            f"+, -, * and //, not {formula!r}"
        )
    a, b = (
        int(x.attrs["value"]) if x.op is sources.CONSTANT else as_size(x) for x in formula.inputs
    )
    if isinstance(a, int) and isinstance(b, int):
        assert formula.op.reference
        return int(formula.op.reference(a, b))
    if formula.op in (scalars.ADD, scalars.MULTIPLY) and isinstance(a, int):
        a, b = b, a
    if isinstance(b, int) and b == (formula.op in (scalars.MULTIPLY, scalars.FLOOR_DIVIDE)):
        return a
    with formula.graph:
        return sources.shape(_as_long_as(formula, a, b))[0]


def _as_long_as(formula: Tensor, a: int | Tensor, b: int | Tensor) -> Tensor:
    """A tensor whose length is the op of `formula`, applied to the sizes `a` and `b`."""
    first = sources.iota([a])
    if formula.op is scalars.MULTIPLY:
        return views.reshape(sources.iota([a, b]), -1)
    if formula.op is scalars.FLOOR_DIVIDE:
        if not isinstance(b, int):
            return views.reshape(first, [-1, b])
        if b < 1:
            raise Mismatch(f"a size cannot be divided by {b}")
        return slicing.along(first, 0, (b - 1, None, b))
    if formula.op is scalars.SUBTRACT:
        if not isinstance(b, int):
            raise Mismatch("a run-time size cannot be subtracted in a shape")
        b = -b
    if isinstance(b, int) and b < 0:
        rest = slicing.along(first, 0, (-b, None, None))
        # A part, unlike a slice, fails the run if the difference is negative.
        return apply(slicing.PART, [first, sources.iota([-b]), rest], INT64, axis=0)
    return slicing.concatenate([first, sources.iota([b])])
