"""Run-time sizes in an exported graph: where each comes from, and what numflow requires of it.

numflow checks sizes when it binds a plan. ONNX allows more, such as broadcasting a size that turns
out to be 1, so an exported graph makes those checks itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from numflow.graph.build import infer
from numflow.graph.op import Kind
from numflow.graph.shapes import Mismatch
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.linalg import matmul
from numflow.ops.math import reductions
from numflow.ops.nn import convolution
from numflow.ops.shape import selection, slicing, views, windows

Axis = tuple[Tensor, int]

_TRIAL_SIZES = 1_000_003, 7_000_003
_EXTREMES = reductions.MAX, reductions.MIN, reductions.ARGMAX, reductions.ARGMIN


class Sizes:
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

    def conditions(self, y: Tensor) -> Iterator[Tensor]:
        """Boolean scalars that must be true of the sizes of `y`'s inputs."""
        for x, axis, least in _least_sizes(y):
            if x.shape[axis] is None:
                yield sources.size_of(x, axis) >= least
        for group in _equal_sizes(y):
            distinct = {self._identity(size): size for size in group}
            first, *others = (
                size if isinstance(size, int) else sources.size_of(*size)
                for size in distinct.values()
            )
            yield from (other == first for other in others)  # type: ignore[misc]

    def keeps_its_rows(self, reshaped: Tensor) -> bool:
        """Whether a reshape's one run-time size is sure to be what -1 would give."""
        x = reshaped.inputs[0]
        if -1 in reshaped.attrs["shape"]:
            return not any(isinstance(s, sources.Like) for s in reshaped.attrs["shape"])
        before, after = (
            [self._identity((z, axis)) for axis, size in enumerate(z.shape) if size != 1]
            for z in (x, reshaped)
        )
        return before == after

    def _identity(self, size: Axis | int) -> object:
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


def _least_sizes(y: Tensor) -> Iterator[tuple[Tensor, int, int]]:
    """The axes that `y` needs to be long enough, as (input, axis, least size)."""
    attrs = y.attrs
    if y.op in _EXTREMES:
        yield from ((y.inputs[0], axis, 1) for axis in attrs["axes"])
    elif y.op is selection.TOP_K:
        yield y.inputs[0], y.ndim - 1, attrs["k"]
    elif y.op is slicing.SLICE:
        for axis, entry in enumerate(attrs["index"]):
            if isinstance(entry, int):
                yield y.inputs[0], axis, max(entry + 1, -entry)
    elif y.op is windows.WINDOWS:
        yield y.inputs[0], attrs["axis"], attrs["window"].span
    elif y.op is convolution.CONVOLUTION:
        for axis, (window, width) in enumerate(zip(attrs["spans"], attrs["widths"], strict=True)):
            yield y.inputs[0], axis + 1, window.span - sum(width)
    elif y.op in (convolution.WINDOW_MAX, convolution.WINDOW_SUM):
        while (y := y.inputs[0]).op is windows.WINDOWS:  # A pooling operator replaces these.
            yield from _least_sizes(y)


def _equal_sizes(y: Tensor) -> Iterator[list[Axis | int]]:
    """The groups of sizes that numflow needs to be equal, and that ONNX would broadcast."""
    xs, axes = y.inputs, range(-y.ndim, -2 if y.op is matmul.MATMUL else 0)
    if y.op is views.BROADCAST_TO:
        xs = y.inputs[:1]
    elif y.op.kind is not Kind.MAP and y.op is not matmul.MATMUL:
        return
    for axis in axes:
        group: list[Axis | int] = [
            (x, x.ndim + axis) for x in xs if x.ndim >= -axis and x.shape[axis] != 1
        ]
        if group and y.op is views.BROADCAST_TO:
            size = y.attrs["shape"][axis]
            is_lent = isinstance(size, sources.Like)
            group.append((y.inputs[1 + size.lender], size.axis) if is_lent else size)
        if len(group) > 1:
            yield group
