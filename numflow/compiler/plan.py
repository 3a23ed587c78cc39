"""The plan: the compiler's output, which a back end turns into kernels and runs.

A plan is plain data that never changes. It refers to no graph, so all graphs of one structure can
share it: it knows their nodes only by number, and a `PlanInstance` supplies the nodes.

Calls and stages are generic over how they refer to data. In a `Plan` that is a `Value`, whose sizes
may be unknown. Binding replaces each with a `View`, which has concrete sizes and a place.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from numflow.compiler.kernel import IDENTITY, Formula, Kernel
from numflow.graph.dtypes import DType
from numflow.graph.op import Kind, Op
from numflow.graph.shapes import Shape

T = TypeVar("T")
# Whether a device has a kernel for a composite node, or else the device's own `expand` rule for it.
Offered = bool | Callable[..., Any]
OFFERED_KINDS = Kind.COMPOSITE, Kind.MATMUL, Kind.SCATTER  # The primitives can only get a rule.


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """An array in a plan: the result of `op` on `inputs`. Ops' rules take it in place of a tensor.

    Attributes:
        attrs: The op's attributes. Those of a source say where the array is: a placeholder has the
            number of its `feed`, and a variable the name of its `slot`. A constant has its `value`,
            or else is an `argument`: the number of the node that has the value.
        source: The number of the graph's node that this value computes, or helps to compute.
        strides: What is known of the strides before the run-time sizes are.
        dense: Whether the elements are in row-major order, without gaps.
        follows_rows: Whether the value's row r lies within row r of `base`.
        base: The value that owns the memory, which is this one unless it is a view, or shares
            the memory of another value.
    """

    op: Op
    attrs: Mapping[str, Any]
    dtype: DType
    shape: Shape
    source: int
    strides: Shape
    dense: bool
    follows_rows: bool
    base: Value = field(init=False)
    inputs: tuple[Value, ...] = field(init=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def place(self) -> Any:
        """The `place` of the views of a constant."""
        return self.attrs["value"] if "value" in self.attrs else self.attrs["argument"]


@dataclass(frozen=True, eq=False)
class Call(Generic[T]):
    """One kernel launch.

    Attributes:
        kind: MAP, MATMUL, REDUCE, GATHER, SCATTER or CUSTOM; or COMPOSITE, for a kernel that the
            device offers in place of an op's expansion.
        node: The value that gives the shape of the results and, unless the call is a map, the op
            and its attributes. For an op with several results, it is the first. For a reduction,
            which may have several folds and maps, it is the last fold.
        inputs: The inputs that `node` reads, unless the call is a map or a reduction.
        formula: The whole of a map or a reduction, or the epilogue of a matmul.
        operands: What the formula reads, broadcast to the shape of `domain`.
        outputs: Where the results go. A composite has one for each result, even an unused one.
        checks: The `require` values of the formula, in order.
        sources: The values that this call computes, stored or not.
        kernel: The formula as loops, loads and stores. `None` for a scatter, a custom op or a
            composite, whose kernels are written for each device.
    """

    kind: Kind
    node: Value
    inputs: tuple[T, ...] = ()
    formula: Formula = IDENTITY
    operands: tuple[T, ...] = ()
    outputs: tuple[T, ...] = ()
    checks: tuple[Value, ...] = ()
    sources: tuple[Value, ...] = ()
    kernel: Kernel | None = None

    @property
    def domain(self) -> Value:
        """A value whose shape is the call's iteration space."""
        return self.node.inputs[0] if self.kind is Kind.REDUCE else self.node


class Order(enum.Enum):
    """How the parts of a stage depend on each other, and so how they may be run."""

    SERIAL = enum.auto()  # Each part may need all that came before it.
    ROWS = enum.auto()  # Row r of a part needs only row r of earlier parts: no barriers.
    COMMIT = enum.auto()  # Independent writes that cannot fail; skipped once a check has failed.
    IF = enum.auto()  # Serial: a branch, whose predicate an earlier part of its stage computes.
    WHILE = enum.auto()  # Serial, and repeats for as long as its predicate holds.
    CHOICE = enum.auto()  # Runs the first part whose predicate holds, or else returns to Python.
    RUN = enum.auto()  # Serial, and one whole run: the native loop counts it and may stop after it.


@dataclass(frozen=True, eq=False)
class Stage(Generic[T]):
    """Calls or stages that run `repeat` times, if each int64 flag in `when` has its value.

    A scan's stage is `over` a vector, and binding makes that vector's length the `repeat`.
    """

    order: Order
    body: tuple[Call[T] | Stage[T], ...]
    when: tuple[tuple[T, int], ...] = ()
    repeat: int = 1
    over: Value | None = None

    def calls(self) -> Iterator[Call[T]]:
        for part in self.body:
            yield from part.calls() if isinstance(part, Stage) else (part,)


class Space(enum.Enum):
    """Where a view's memory is, and what its `place` means there."""

    ARENA = enum.auto()  # A byte offset.
    FEED = enum.auto()  # The number of the feed.
    STATE = enum.auto()  # The variable's name.
    CONSTANT = enum.auto()  # The array or its node's number. `PlanInstance.array` takes both.
    INDEX = enum.auto()  # Nowhere: each element's value is its offset.


class Transient(NamedTuple):
    """A temporary that one row-local stage both makes and uses up, in `calls` calls."""

    number: int
    calls: int
    rows: int
    row_bytes: int


class View(NamedTuple):
    """A strided array. Offsets and strides count elements."""

    space: Space
    place: Any
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    static_strides: Shape  # What holds for every binding. Kernels specialise on this alone.
    transient: Transient | None = None


class BatchSize(NamedTuple):
    """The size of a dataset's batch, which is computed from the session's state."""

    node: Value  # The vector of that size.
    dataset: int  # The number of the dataset's draw.


@dataclass(frozen=True, eq=False)
class Plan:
    """The compiled form of one kind of run, which holds for any run-time sizes.

    Attributes:
        stages: Compute stages, then commit stages.
        fetches: Dense values in the arena that hold the results.
        slots: The names of the session's state that the plan refers to.
        shaped: The values whose shape rules must run again at binding, in order.
        batch_sizes: The batch sizes that binding needs.
        prelude: A plan that fetches those batch sizes, if there are any.
    """

    stages: tuple[Stage[Value], ...]
    fetches: tuple[Value, ...]
    slots: frozenset[str]
    shaped: tuple[Value, ...]
    batch_sizes: tuple[BatchSize, ...]
    prelude: Plan | None
