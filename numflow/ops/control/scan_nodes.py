"""The nodes that make up a scan, and how a saved model's scans are checked.

A scan's body is ordinary nodes of the graph: those that depend on its `carry` nodes. The `scan`
node closes the loop, by pairing each carry with its first value and its next value. So pruning,
feeds and draws need to know nothing of scans, and a node that no step changes is outside the loop.

A `while` node is a scan that tests its second carry, the *flag*, before each step, and stops if it
is false. Its `steps` give the most steps that it may make, or are a scalar if there is no limit.
Its third carry counts the steps, and the rows of a stack beyond that count are undefined.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from numflow.graph.build import apply
from numflow.graph.core import Node, Operation, Tensor, contents, operands, scans_of, type_of
from numflow.graph.dtypes import FLOAT32, INT64
from numflow.graph.op import Kind, Op, expect
from numflow.graph.walk import ancestors
from numflow.ops import onnx, sources, stored
from numflow.ops.math import elementwise
from numflow.ops.shape import indexing, views
from numflow.ops.stored import StoredNode

ESCAPED = "has another value at each step of a loop; to use it outside, return it from the step"


class _LoadedScan(NamedTuple):
    """A loaded scan's body with what that reads, and how deep scans nest in it, itself included."""

    body: set[Node]
    depth: int


def _load_scan(node: StoredNode) -> Tensor:
    """Checks a stored scan's structure, and builds its step counter afresh.

    Each step stores its results unchecked at the step's number, so a file must not supply that.
    """
    xs, attrs = list(node.inputs), node.attrs
    number, count = attrs["scan"], attrs["carries"]
    expect(count and len(xs) > 3 * count + attrs["checks"], "the inputs that it counts")
    steps, carries, firsts, nexts, *_ = parts(Operation(SCAN, tuple(xs), attrs))
    for i, (carry, first, new) in enumerate(zip(carries, firsts, nexts, strict=True)):
        is_own = carry.op is CARRY and carry.attrs == {"scan": number, "number": i}
        expect(is_own and carry.dtype == first.dtype == new.dtype, "carries of one dtype each")
        for at, x in (1 + count + i, first), (1 + 2 * count + i, new):
            xs[at] = views.broadcast_to(x, sources.shape(carry))
    is_while = node.op is WHILE
    expect(steps.ndim in (1, 1 - is_while), "a count of its steps")
    expect(type_of(carries[0]) == "int64[]", "a count of its steps")
    if is_while:
        expect([*map(type_of, carries[1:3])] == ["bool[]", "int64[]"], "a flag and a count")
        expect(not attrs["reverse"], "to run forwards")
    expect(all(number not in x.scans for x in (steps, *firsts)), "to start from outside itself")
    xs[1 + count] = _first_step(steps, attrs["reverse"])
    xs[1 + 2 * count] = elementwise.add(carries[0], -1 if attrs["reverse"] else 1)
    scan = node.build(inputs=xs)
    body = set(ancestors(xs, lambda x: operands(x) if x.scans - scan.scans else ()))
    inner = [x for x in body if is_loop(x) and x.scans - scan.scans]
    expect(all(x.attrs["scan"] != number for x in inner), "not to be inside itself")
    used = {x for x in body if x.op is CARRY and x.attrs["scan"] == number}
    expect(used == set(carries), "a first value for each carry")
    depth = 1 + max((node.model.findings[x].depth for x in inner), default=0)
    expect(depth <= stored.MAX_SCAN_DEPTH, f"scans that nest at most {stored.MAX_SCAN_DEPTH} deep")
    node.model.findings[scan] = _LoadedScan(body, depth)
    return scan


def _load_stacked(node: StoredNode) -> Tensor:
    scan, x, _ = node.inputs
    is_own = x.scans <= scan.scans | {scan.attrs["scan"]}
    expect(is_own and x in node.model.findings[scan].body, "a tensor of its scan's body")
    expect(parts(scan).steps.ndim, "a limit on its loop's steps")
    return stacked(scan, x)


def _first_step(steps: Tensor, reverse: bool) -> Tensor:
    return sources.size_of(steps, 0) - 1 if reverse else sources.scalar(0, INT64, steps.graph)


def _check_final(scan: Tensor, carry: Tensor) -> None:
    expect(carry in set(parts(scan).carries), "one of its scan's carries")


# The value that a step gets from the step before. Its only input is a shape input.
CARRY: Op = Op(
    "carry",
    Kind.SOURCE,
    lambda like, scan, number: like,
    dtypes="T -> T",
    attributes={"scan": stored.integer(), "number": stored.integer()},
    # A carry is exported this way only outside its loop, where just its shape is needed.
    onnx=lambda b, y: y.inputs[0],
    reads=0,
    scans=lambda y: frozenset([y.attrs["scan"]]),
)
# The loop itself, which has no value. `parts` names its inputs.
SCAN: Op = Op(
    "scan",
    Kind.LOOP,
    lambda *inputs, **attrs: (),
    dtypes="any* -> loop",
    attributes={
        "scan": stored.integer(),
        "reverse": stored.flag,
        "carries": stored.integer(),
        "checks": stored.integer(),
    },
    load=_load_scan,
    scans=lambda y: scans_of(y.inputs) - {y.attrs["scan"]},
)
WHILE: Op = dataclasses.replace(SCAN, name="while")
# An outer tensor, as a `while` sees it. What reads it is inside the loop of its second input.
ENTER = Op(
    "enter",
    Kind.VIEW,
    lambda x, step: x,
    grad=lambda dy, y, i: dy,
    dtypes="T int64 -> T",
    onnx=onnx.first_operand,
    elementwise=True,
    reads=1,
    rows=lambda y: (True,),
    view=lambda strides, result, x, step: (0, strides),
    scans=lambda y: scans_of(y.inputs),
)
# A carry of a scan, after the last step.
FINAL = Op(
    "final", Kind.LOOP, lambda scan, carry: carry, dtypes="loop T -> T", check=_check_final, reads=1
)
# A tensor of a scan's body, with a row for each step. Differentiation adds more of these.
STACKED = Op(
    "stacked",
    Kind.LOOP,
    lambda scan, x, steps: (*steps, *x),
    dtypes="loop T any -> T",
    load=_load_stacked,
    reads=1,
)
# The compiler's view of an outer tensor from a body. It reads nothing, so that fusion stops at it.
CAPTURED = Op(
    "captured",
    Kind.VIEW,
    lambda x: x,
    elementwise=True,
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


def is_loop(node: Node) -> bool:
    """Whether `node` is a `scan` or a `while`, and not one of their results."""
    return node.op is SCAN or node.op is WHILE


def parts(scan: Node) -> Parts:
    """Splits the inputs of a `scan` node into their roles."""
    (steps, *rest), n = scan.inputs, scan.attrs["carries"]
    ends = 0, n, 2 * n, 3 * n, 3 * n + scan.attrs["checks"], len(rest)
    return Parts(steps, *(tuple(rest[a:b]) for a, b in itertools.pairwise(ends)))


class Builder:
    """A scan whose body is being built. Given the first value of a `flag`, it is a `while`.

    Attributes:
        step: The number of the step, which counts down with `reverse`.
        count: The same number, for the body to compute with. A `while` has a carry for it.
        flag: The carry that says whether a `while` goes on. It stays as it is, unless told.
        firsts, nexts: For each carry, its first value and its value after a step.
    """

    def __init__(self, steps: Tensor, reverse: bool, flag: Tensor | None = None) -> None:
        self.steps, self.reverse = steps, reverse
        self.number = contents(steps.graph).reserve_index()
        self.firsts: dict[Tensor, Tensor] = {}
        self.step = self.count = self.carry(first := _first_step(steps, reverse))
        self.nexts = {self.step: elementwise.add(self.step, -1 if reverse else 1)}
        self._op = SCAN if flag is None else WHILE
        if flag is not None:
            self.flag, self.count = self.carry(flag), self.carry(first)
            self.nexts |= {self.flag: self.flag, self.count: self.count + 1}

    def carry(self, first: Tensor) -> Tensor:
        """Adds a carry that starts as `first`. Put its next value in `nexts` before closing."""
        carry = apply(CARRY, [first], first.dtype, scan=self.number, number=len(self.firsts))
        self.firsts[carry] = first
        return carry

    def row(self, x: Tensor) -> Tensor:
        """The current step's row of `x`."""
        return indexing.gather(x, self.step)

    def close(
        self, outputs: Sequence[Tensor], checks: Sequence[Tensor], name: str | None = None
    ) -> Tensor:
        """Builds the `scan` node, whose steps also compute `outputs` and `checks`."""
        nexts = [self.nexts[carry] for carry in self.firsts]
        inputs = [self.steps, *self.firsts, *self.firsts.values(), *nexts, *checks, *outputs]
        return apply(
            self._op,
            inputs,
            FLOAT32,  # So that gradients find their way through it.
            name,
            scan=self.number,
            reverse=self.reverse,
            carries=len(nexts),
            checks=len(checks),
        )


def enter(x: Tensor, step: Tensor) -> Tensor:
    return apply(ENTER, [x, step], x.dtype)


def final(scan: Tensor, carry: Tensor) -> Tensor:
    return apply(FINAL, [scan, carry], carry.dtype)


def stacked(scan: Tensor, x: Tensor) -> Tensor:
    return apply(STACKED, [scan, x, scan.inputs[0]], x.dtype)
