"""The embedding layer: a table of vectors that are looked up by integer."""

from __future__ import annotations

from typing import Any

from numflow._arguments import integer
from numflow.graph.core import Tensor, type_of
from numflow.graph.variables import set_sparse_gradient
from numflow.nn.initializers import normal, variable
from numflow.nn.layer import Layer, layer_error
from numflow.nn.layers import require_floats
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.math import elementwise


class Embedding(Layer):
    """Looks up `weights[ids]`, for ids below `rows`. By default the weights are `normal(0.02)`.

    With `sparse`, optimizers get an `IndexedSlices` for the weights, and update only the rows that
    were looked up. If the loss also uses the weights in another way, their gradient is dense.
    """

    def __init__(
        self,
        rows: int,
        width: int,
        *,
        sparse: bool = False,
        weight_initializer: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        require_floats(self)
        self.rows, self.width = integer("rows", rows, 1), integer("width", width, 1)
        self.sparse = sparse
        self._initial = normal(0.02) if weight_initializer is None else weight_initializer

    def build(self, ids: Any) -> None:
        self.weights = variable("weights", self._initial, (self.rows, self.width), self.dtype)
        set_sparse_gradient(self.weights, bool(self.sparse))

    def call(self, ids: Any) -> Tensor:
        ids = sources.as_tensor(ids)
        if ids.dtype.kind not in "iu":
            raise layer_error(f"needs integers, not {type_of(ids)}")
        message = "got the id {value}, which is out of range for {limit} rows"
        ok = elementwise.require((ids >= 0) & (ids < self.rows), message, ids, self.rows)
        return ops.take(self.weights, ops.where(ok, ids, 0), 0)
