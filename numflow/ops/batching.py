"""What an op's `batch` rule works with, and the rules that several ops share.

`nf.vmap` traces a function on one example, and then rebuilds each node for the whole batch. A
batched tensor has the batch as its first axis. `transforms/batching.py` has the defaults for ops
without a rule.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from numflow.graph.build import apply
from numflow.graph.core import Tensor
from numflow.ops import sources
from numflow.ops.shape import filling, views


class Batch(NamedTuple):
    """One node to be computed for each example of a batch. At least one operand is batched.

    Attributes:
        y: The node for one example. A rule reads its attributes and shapes, but builds on `inputs`.
        inputs: Its inputs, with the batch axis where `is_batched`. A shape input never has that.
        size: The number of examples, as an entry of `nf.shape`.
    """

    y: Tensor
    inputs: tuple[Tensor, ...]
    is_batched: tuple[bool, ...]
    size: int | Tensor

    def full(self, i: int) -> Tensor:
        """Input `i` with the batch axis. An input that all examples share is broadcast."""
        return self.inputs[i] if self.is_batched[i] else repeated(self.inputs[i], self.size)

    def example(self, i: int) -> Tensor:
        """A tensor with the shape of one example's input `i`, to be used only for that shape."""
        return one_example(self.inputs[i]) if self.is_batched[i] else self.inputs[i]

    def aligned(self, i: int) -> Tensor:
        """Input `i`, in a shape that broadcasts against the batched result."""
        x, missing = self.inputs[i], self.y.ndim - self.y.inputs[i].ndim
        return views.expand_dims(x, range(1, 1 + missing)) if self.is_batched[i] and missing else x

    def apply(self, inputs: Sequence[Tensor] | None = None, **changes: Any) -> Tensor:
        """Applies the op to `inputs`, by default all in `full`, with some attributes changed."""
        inputs = [*map(self.full, range(len(self.inputs)))] if inputs is None else inputs
        return apply(self.y.op, inputs, self.y.dtype, **{**self.y.attrs, **changes})


def repeated(x: Tensor, size: int | Tensor) -> Tensor:
    """`x` for each of `size` examples, as a view."""
    return views.broadcast_to(x, (size, *sources.shape(x)))


def one_example(x: Tensor) -> Tensor:
    """Zeros in the shape of one example of the batched `x`."""
    with x.graph:
        return filling.zeros(sources.shape(x)[1:], x.dtype)


def merge(x: Tensor) -> Tensor:
    """`x` with its first two axes as one."""
    sizes = sources.shape(x)
    with x.graph:  # A size of -1 would fail if another axis were empty.
        [count] = sources.shape(views.reshape(filling.zeros(sizes[:2]), -1))
    return views.reshape(x, (count, *sizes[2:]))


def split(x: Tensor, like: Tensor) -> Tensor:
    """Undoes `merge`: the first axis of `x` becomes the first two of `like`."""
    return views.reshape(x, (*sources.shape(like)[:2], *sources.shape(x)[1:]))


def move(x: Tensor, start: int, to: int, count: int = 1) -> Tensor:
    """`x` with `count` adjacent axes moved, so that they begin at `to` in place of `start`."""
    order = [axis for axis in range(x.ndim) if not start <= axis < start + count]
    order[to:to] = range(start, start + count)
    return x if order == sorted(order) else views.transpose(x, order)


def leading(b: Batch) -> Tensor:
    """The rule of an op that takes any number of leading axes, and treats them independently.

    Every input gets the batch axis, and an attribute called `axis` or `axes` moves up by one.
    """
    attrs, changes = b.y.attrs, dict[str, Any]()
    if "axis" in attrs:
        changes["axis"] = attrs["axis"] + (attrs["axis"] >= 0)
    if "axes" in attrs:
        changes["axes"] = tuple(axis + (axis >= 0) for axis in attrs["axes"])
    return b.apply(**changes)


def in_rows(b: Batch) -> Tensor | None:
    """The rule of an op whose first input and result have a batch axis already, as images have.

    The examples become more rows. If another input is batched, the op is left to the default.
    """
    if any(b.is_batched[1:]):
        return None
    return split(b.apply([merge(b.inputs[0]), *b.inputs[1:]]), b.inputs[0])
