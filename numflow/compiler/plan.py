"""What the compiler hands to a back end.

Calls and stages are generic over how they refer to data. In a `Plan` that is a tensor, whose sizes
may be unknown. Binding replaces each with a `View`, which has concrete sizes and a place.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from numflow.graph.dtypes import DType
from numflow.graph.node import Node
from numflow.graph.op import Kind
from numflow.graph.shapes import Shape
from numflow.graph.tensor import Tensor

T = TypeVar("T")


class Step(NamedTuple):
    function: str  # A name from the scalar table.
    dtype: str
    arguments: tuple[int, ...]


class Formula(NamedTuple):
    """A fused chain of scalar functions. It holds no size and no constant, so kernels are shared.

    Values are numbered: first the operands (a matmul's product before the others), then the steps.
    """

    steps: tuple[Step, ...]
    results: tuple[int, ...]


IDENTITY = Formula((), (0,))


@dataclass(frozen=True, eq=False)
class Call(Generic[T]):
    """One kernel launch.

    Attributes:
        kind: MAP, MATMUL, REDUCE, GATHER, SCATTER or CUSTOM.
        node: It has the shape of the results and, unless this is a map, the op's attributes.
        inputs: The inputs of `node`, unless this is a map.
        formula: The whole of a map, or the epilogue of a matmul.
        operands: What the formula reads, broadcast to the shape of `node`.
        outputs: Where the results go.
        checks: The `require` steps of the formula, in order.
        sources: The user's nodes that this call computes.
    """

    kind: Kind
    node: Tensor
    inputs: tuple[T, ...] = ()
    formula: Formula = IDENTITY
    operands: tuple[T, ...] = ()
    outputs: tuple[T, ...] = ()
    checks: tuple[Tensor, ...] = ()
    sources: tuple[Node, ...] = ()


class Order(enum.Enum):
    """How the parts of a stage relate."""

    SERIAL = enum.auto()  # Each may need all that came before.
    ROWS = enum.auto()  # Row r of each needs only row r of the earlier ones: no barriers.
    COMMIT = enum.auto()  # Independent writes that cannot fail; skipped once a check has failed.
    CHOICE = enum.auto()  # The first whose predicate holds. If none does, back to the host.
    RUN = enum.auto()  # Serial, and one whole run: the native loop counts it and may stop after it.


@dataclass(frozen=True, eq=False)
class Stage(Generic[T]):
    """Calls or stages that run `repeat` times, if each int64 word in `when` has its value.

    A scan's stage is `over` a vector, and binding makes that vector's length the `repeat`.
    """

    order: Order
    body: tuple[Call[T] | Stage[T], ...]
    when: tuple[tuple[T, int], ...] = ()
    repeat: int = 1
    over: Tensor | None = None

    def calls(self) -> Iterator[Call[T]]:
        for part in self.body:
            yield from part.calls() if isinstance(part, Stage) else (part,)


class Layout(NamedTuple):
    """What is known of a tensor's memory before its sizes are."""

    base: Tensor  # The tensor that owns the memory.
    strides: Shape
    dense: bool
    follows_rows: bool  # Its row r lies within row r of `base`.


class Space(enum.Enum):
    """Where a view's memory is, and what its `place` means there."""

    ARENA = enum.auto()  # A byte offset.
    FEED = enum.auto()  # The number of the feed.
    STATE = enum.auto()  # The variable's name.
    CONSTANT = enum.auto()  # The array.
    INDEX = enum.auto()  # Nowhere: each element's value is its offset.


class View(NamedTuple):
    """A strided array. Offsets and strides count elements."""

    space: Space
    place: Any
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    static_strides: Shape  # What holds for every binding. Kernels specialise on this alone.


class Extent(NamedTuple):
    """The size of a dataset's batch, which the state decides."""

    node: Tensor
    size: Tensor  # In the user's graph.
    dataset: Node  # The dataset's draw, in the user's graph.


@dataclass(frozen=True, eq=False)
class Plan:
    """One kind of run, for any sizes.

    Attributes:
        stages: Compute stages, then commit stages.
        fetches: Dense tensors in the arena that hold the results.
        layouts: Of every tensor that a call refers to.
        shaped: The tensors whose shape rules must run again at binding, in order.
        extents: The batch sizes that binding needs.
        prelude: A plan that fetches them, if there are any.
    """

    stages: tuple[Stage[Tensor], ...]
    fetches: tuple[Tensor, ...]
    layouts: Mapping[Tensor, Layout]
    shaped: tuple[Tensor, ...]
    extents: tuple[Extent, ...]
    prelude: Plan | None
