"""The nodes of a scan.

Its body is ordinary nodes of the graph: those that depend on its `carry` nodes. The `scan` node
closes the loop, by pairing each carry with its first value and its next. So pruning, feeds and
draws need to know nothing of scans, and what no step changes is outside the loop by construction.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from numflow.graph.build import apply
from numflow.graph.dtypes import FLOAT32
from numflow.graph.graph import contents
from numflow.graph.node import Node, scans_of
from numflow.graph.op import Kind, Op
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.shape import indexing

ESCAPED = "has another value at each step of a scan; to use it outside, return it from the step"

# What a step gets from the one before. Its input lends the shape.
CARRY = Op(
    "carry",
    Kind.SOURCE,
    lambda like, scan, number: like,
    reads=0,
    scans=lambda y: frozenset([y.attrs["scan"]]),
)
# Its inputs are listed in `Parts`. It has no value of its own.
SCAN = Op(
    "scan",
    Kind.LOOP,
    lambda *inputs, **attrs: (),
    scans=lambda y: scans_of(y.inputs) - {y.attrs["scan"]},
)
# A carry of a scan, after the last step.
FINAL = Op("final", Kind.LOOP, lambda scan, carry: carry, reads=1)
# A tensor of a scan's body, with a row for each step. Differentiation adds more of these.
STACKED = Op("stacked", Kind.LOOP, lambda scan, x, steps: (*steps, *x), reads=1)
# The compiler's view of an outer tensor from a body. It reads nothing, so that fusion stops at it.
CAPTURED = Op(
    "captured",
    Kind.VIEW,
    lambda x: x,
    reads=0,
    rows=lambda y: (True,),
    view=lambda strides, result, x: (0, strides),
)


class Parts(NamedTuple):
    """The inputs of a `scan` node. The first carry is the step's number."""

    steps: Tensor  # A vector with an element for each step.
    carries: tuple[Tensor, ...]
    firsts: tuple[Tensor, ...]
    nexts: tuple[Tensor, ...]
    checks: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


def parts(scan: Node) -> Parts:
    (steps, *rest), n = scan.inputs, scan.attrs["carries"]
    ends = 0, n, 2 * n, 3 * n, 3 * n + scan.attrs["checks"], len(rest)
    return Parts(steps, *(tuple(rest[a:b]) for a, b in itertools.pairwise(ends)))


class Builder:
    """A scan whose body is being built.

    Attributes:
        step: The number of the step, which counts down with `reverse`.
        firsts, nexts: For each carry.
    """

    def __init__(self, steps: Tensor, reverse: bool) -> None:
        self.steps, self.reverse = steps, reverse
        self.number = contents(steps.graph).reserve_index()
        self.firsts: dict[Tensor, Tensor] = {}
        length = sources.size_of(steps, 0)
        self.step = self.carry(length - 1 if reverse else sources.zeros_like(length))
        self.nexts = {self.step: elementwise.add(self.step, -1 if reverse else 1)}

    def carry(self, first: Tensor) -> Tensor:
        carry = apply(CARRY, [first], first.dtype, scan=self.number, number=len(self.firsts))
        self.firsts[carry] = first
        return carry

    def row(self, x: Tensor) -> Tensor:
        return indexing.gather(x, self.step)

    def close(
        self, outputs: Sequence[Tensor], checks: Sequence[Tensor], name: str | None = None
    ) -> Tensor:
        nexts = [self.nexts[carry] for carry in self.firsts]
        inputs = [self.steps, *self.firsts, *self.firsts.values(), *nexts, *checks, *outputs]
        return apply(
            SCAN,
            inputs,
            FLOAT32,  # So that gradients find their way through it.
            name,
            scan=self.number,
            reverse=self.reverse,
            carries=len(nexts),
            checks=len(checks),
        )


def final(scan: Tensor, carry: Tensor) -> Tensor:
    return apply(FINAL, [scan, carry], carry.dtype)


def stacked(scan: Tensor, x: Tensor) -> Tensor:
    return apply(STACKED, [scan, x, scan.inputs[0]], x.dtype)
