"""Forward-mode differentiation, for a model that maps one number in each row to its results.

For such a model a first derivative costs the same as in reverse mode, but higher ones cost less: a
second derivative shares the first one's matrix products, which reverse mode doubles at each order.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping

from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.build import apply
from numflow.graph.core import Graph, Tensor, operands, type_of
from numflow.graph.declarations import Declarations
from numflow.graph.op import Kind
from numflow.graph.walk import explain
from numflow.ops import sources
from numflow.ops.control import recomputing
from numflow.ops.linalg import factorizations, lapack
from numflow.ops.math import cumsum, reductions
from numflow.ops.nn import gelu, normalization, softmax
from numflow.ops.shape import filling, indexing, padding, slicing, updates, views
from numflow.transforms.spectra import Spectra

Reverse = Callable[[Tensor, Tensor], list[Tensor | None]]  # `gradients` in reverse mode.

_ELEMENTWISE = gelu.GELU, sources.IDENTITY, recomputing.REMAT  # The composites that act as maps.
_ALONG_AN_AXIS = (
    *(slicing.CONCATENATE, cumsum.CUMSUM, softmax.SOFTMAX, softmax.LOG_SOFTMAX),
    *(indexing.TAKE, indexing.GATHER, indexing.SCATTER_ADD, updates.UPDATE),
)


class _Slopes(Declarations):
    """The derivatives that were built so far, which higher derivatives reuse."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.by_input: dict[Tensor, dict[Tensor, Tensor]] = {}


def _keeps_rows_apart(y: Tensor, path: Mapping[Tensor, None]) -> bool:
    """Whether forward mode can pass through `y`: each row needs only the same row of `path`."""
    if y.op in _ELEMENTWISE or y.op is normalization.NORMALIZE:
        return y.ndim > (y.op is normalization.NORMALIZE)
    if y.op in _ALONG_AN_AXIS:
        return bool(y.attrs["axis"] > 0)
    if y.op is padding.PAD:
        return not any(y.attrs["widths"][0])
    if y.op in (slicing.UNSLICE, slicing.UNSLICES):
        return all(i[0] == slicing.WHOLE for i in y.attrs.get("indices") or [y.attrs["index"]])
    if y.op in lapack.ON_ARRAYS or y.op in factorizations.OPS:
        return y.inputs[0].ndim > 2
    is_known = y.op.kind in (Kind.MAP, Kind.MATMUL, Kind.VIEW, Kind.REDUCE)
    if not (is_known and y.ndim and y.op.rows and y.op.grad):
        return False
    local = y.op.rows(y)
    return all(local[i] for i, x in enumerate(operands(y)) if x in path)


def gradient(y: Tensor, x: Tensor, path: Mapping[Tensor, None], reverse: Reverse) -> Tensor | None:
    """The gradient of the sum of `y` for the column `x`, or `None` if `y` does not depend on it.

    All rows of `x` are perturbed at once. Rows are independent, so each row of `y` then has the
    derivative for its own row of `x`.
    """
    if x.shape[1:] != (1,):
        raise InvalidArgumentError(explain(x, f"is {type_of(x)}; forward mode needs (rows, 1)"))
    for node in path:
        if node is not x and not _keeps_rows_apart(node, path):
            raise InvalidArgumentError(explain(node, "cannot be differentiated in forward mode"))
    slopes, spectra = _Slopes.of(x.graph).by_input.setdefault(x, {}), Spectra()
    for node in path:
        with context.setting(context.SOURCE, node):
            if node not in slopes:
                slope = filling.full_like(x, 1) if node is x else _slope(node, slopes, reverse)
                slopes |= {} if slope is None else {node: slope}
            if node in slopes:
                slopes[node] = spectra.checked(node, slopes[node])
    if y not in slopes:
        return None
    with context.setting(context.SOURCE, y):
        if y.shape == x.shape:
            return slopes[y]
        return views.reshape(reductions.sum(slopes[y], range(1, y.ndim)), sources.shape(x))


def _slope(y: Tensor, slopes: Mapping[Tensor, Tensor], reverse: Reverse) -> Tensor | None:
    """The derivative of `y`, given the derivatives `slopes` of its operands."""
    xs = operands(y)
    if not (used := [i for i, x in enumerate(xs) if x in slopes]) or y.op.grad is None:
        return None
    is_linear = y.op.kind in (Kind.MATMUL, Kind.VIEW) or y.op is reductions.SUM
    if y.op is not slicing.CONCATENATE and not (is_linear and len(used) == 1):
        # A map's Jacobian is diagonal, so its gradient serves both ways.
        is_map = y.op.kind is Kind.MAP or y.op in _ELEMENTWISE
        is_map = is_map and all(xs[i].dtype == y.dtype for i in used)
        terms = [
            y.op.grad(slopes[xs[i]], y, i) if is_map else _transposed(y, i, slopes[xs[i]], reverse)
            for i in used
        ]
        if not (found := [term for term in terms if term is not None]):
            return None
        total: Tensor = functools.reduce(operator.add, found)
        return total if total.shape == y.shape else views.broadcast_to(total, sources.shape(y))
    inputs = [slopes.get(x, x) for x in xs]
    if y.op is slicing.CONCATENATE:
        inputs = [slopes[x] if x in slopes else filling.zeros_like(x) for x in xs]
    return apply(y.op, [*inputs, *y.inputs[len(xs) :]], y.dtype, **y.attrs)


def _transposed(y: Tensor, i: int, slope: Tensor, reverse: Reverse) -> Tensor | None:
    """The Jacobian of `y` for input `i`, times `slope`.

    The op's gradient is the transposed Jacobian times `dy`, so this is its own gradient for `dy`.
    """
    assert y.op.grad is not None
    dy = apply(sources.IDENTITY, [filling.full_like(y, 1)], y.dtype)
    dx = y.op.grad(dy, y, i)
    return None if dx is None else reverse(dx * slope, dy)[0]
