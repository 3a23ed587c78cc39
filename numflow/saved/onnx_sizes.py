"""Traces the run-time sizes of an exported graph back to where they come from.

numflow checks sizes when it binds a plan. ONNX allows more, such as broadcasting a size that turns
out to be 1, so an exported graph makes those checks itself. Sizes of one origin need no check.
"""

from __future__ import annotations

import contextlib

from numflow.graph.build import infer
from numflow.graph.core import Tensor
from numflow.graph.shapes import Mismatch
from numflow.ops.onnx import Axis

_TRIAL_SIZES = 1_000_003, 7_000_003


class SizeOrigins:
    """Follows run-time sizes back through the ops that only pass them on."""

    def __init__(self) -> None:
        self._origins: dict[Axis, Axis] = {}

    def origin(self, x: Tensor, axis: int) -> Axis:
        """The earliest axis that is known to have the same size as this one."""
        path = [(x, axis)]
        while path[-1] not in self._origins and (earlier := _passed_on(*path[-1])):
            path.append(earlier)
        found = self._origins.get(path[-1], path[-1])
        self._origins |= dict.fromkeys(path, found)
        return found

    def identity(self, size: Axis | int) -> object:
        """A key that is equal for two sizes only if they are equal in every run."""
        if isinstance(size, int):
            return size
        if (known := size[0].shape[size[1]]) is not None:
            return known
        root, axis = self.origin(*size)
        return root.index, axis


def _passed_on(y: Tensor, axis: int) -> Axis | None:
    """The input's axis that gives `y` this size, found by trying sizes on the op's shape rule."""
    for i, x in enumerate(y.inputs):
        for own in (own for own, size in enumerate(x.shape) if size is None):
            results = []
            for trial in _TRIAL_SIZES:
                shapes = [z.shape for z in y.inputs]
                shapes[i] = (*x.shape[:own], trial, *x.shape[own + 1 :])
                with contextlib.suppress(Mismatch):
                    results.append(infer(y, shapes)[axis])
            if tuple(results) == _TRIAL_SIZES:
                return x, own
    return None
