"""The checked cast, for conversions that numflow makes without being asked."""

from __future__ import annotations

import numpy as np

from numflow.graph.core import Tensor
from numflow.graph.dtypes import DType
from numflow.ops.math import elementwise


def narrowed(x: Tensor, dtype: DType, name: str | None = None) -> Tensor:
    """Casts `x` to `dtype`, of the same kind or a higher one. A number out of range fails the run.

    A cast that cannot overflow has no check. `name` names the check in its error message.
    """
    y = x.astype(dtype)
    if np.can_cast(x.dtype, dtype) or (dtype.kind == "f" and x.dtype.kind != "f"):
        return y
    if dtype.kind == "f":
        fits = elementwise.isinf(y) == elementwise.isinf(x)
        ok = elementwise.require(fits, f"got a number too large for {dtype}", name=name)
    else:
        message = f"got {{value}}, which does not fit {dtype}; to wrap it around, cast it first"
        ok = elementwise.require(y == x, message, x, name=name)
    return elementwise.where(ok, y, 0)
