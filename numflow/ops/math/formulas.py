"""Scalar ops that are formulas in other scalar functions.

A formula is written once, with the functions of this module, which take `Scalar` values and tensors
alike. On scalars it is the op's rule, and on tensors its ONNX form: runtimes lack most functions
for float64.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numflow.graph.core import Tensor
from numflow.graph.dtypes import FLOAT32
from numflow.graph.op import Op
from numflow.graph.scalar import Scalar, fma
from numflow.ops import onnx, sources
from numflow.ops.math import exact, scalars


def formula_op(
    name: str,
    formula: Callable[..., Any],
    reference: Callable[..., Any],
    *partials: scalars.Partial,
    **fields: Any,
) -> Op:
    """Defines the scalar op `formula`, which takes one float for each of `partials`."""
    dtypes = "T " * len(partials) + "-> T, T: float"
    fields = {"rule": formula, "onnx": onnx.rewritten(formula), **fields}
    return scalars.scalar_op(name, dtypes, reference, *partials, **fields)


def lifted(op: Op) -> Callable[..., Any]:
    """The scalar op `op` as a function for formulas. A number takes the dtype of the last value."""

    def function(*values: Any) -> Any:
        if any(isinstance(x, Tensor) for x in values):
            return scalars.call(op, *values)
        assert op.rule is not None
        like = [x for x in values if isinstance(x, Scalar)][-1]
        return op.rule(*(x if isinstance(x, Scalar) else like.like(x) for x in values))

    return function


where, minimum, maximum = map(lifted, [scalars.WHERE, scalars.MINIMUM, scalars.MAXIMUM])
exp, expm1, log, log1p = map(lifted, [scalars.EXP, scalars.EXPM1, scalars.LOG, scalars.LOG1P])
sqrt, sin, cos = map(lifted, [scalars.SQRT, scalars.SIN, scalars.COS])
rint, signbit, copysign = map(lifted, [exact.RINT, exact.SIGNBIT, exact.COPYSIGN])


def like(x: Any, number: float) -> Any:
    """`number` in the dtype of `x`."""
    return x.like(number) if isinstance(x, Scalar) else sources.scalar(number, x.dtype, x.graph)


def by_width(x: Any, single: Any, double: Any) -> Any:
    """`single` if `x` is float32, and otherwise `double`."""
    return single if x.dtype == FLOAT32 else double


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """The polynomial of `x`, with the constant term first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = fma(x, total, coefficient) if isinstance(x, Scalar) else x * total + coefficient
    return total
