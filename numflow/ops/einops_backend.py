"""Lets einops work on tensors, including those with run-time sizes.

`einops.array_api` needs only `Tensor.__array_namespace__`, but cannot take a size that is `None`.
The functions at the top of einops look among the subclasses of its `AbstractBackend` instead.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from numflow.graph.core import Tensor
from numflow.ops import api as ops


class _Backend:
    """The methods that einops needs, beyond those that it finds on a tensor."""

    framework_name = "numflow"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def shape(self, x: Tensor) -> Any:
        # einops caches by shape, which would keep a run-time size's graph alive, but not by a list.
        return list(ops.shape(x)) if None in x.shape else x.shape

    def stack_on_zeroth_dimension(self, tensors: list[Tensor]) -> Tensor:
        return ops.stack(tensors)

    def add_axes(self, x: Tensor, n_axes: int, pos2len: dict[int, Any]) -> Tensor:
        x = ops.expand_dims(x, list(pos2len))
        return ops.broadcast_to(x, [pos2len.get(i, size) for i, size in enumerate(ops.shape(x))])

    def concat(self, tensors: list[Tensor], axis: int) -> Tensor:
        return ops.concatenate(tensors, axis)

    def is_float_type(self, x: Tensor) -> bool:
        return x.dtype.kind == "f"

    def einsum(self, pattern: str, *operands: Any) -> Tensor:
        return ops.einsum(pattern, *operands)


@functools.cache  # Which also keeps the subclass alive.
def _subclass(base: type) -> type:
    return type("NumflowBackend", (_Backend, base), {})


def register() -> None:
    """Makes tensors known to einops, if that has been imported. Entering a graph calls this."""
    if base := getattr(sys.modules.get("einops._backends"), "AbstractBackend", None):
        _subclass(base)
