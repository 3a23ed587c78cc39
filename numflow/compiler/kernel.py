"""The kernel IR: what one generated kernel computes, in a form that every back end renders.

A kernel runs the same *steps* at each *point* of its iteration space, and the points are
independent. If it has folds (sums, products, maxima or minima), each point also has *terms*, which
its loops go over. For a softmax, a point is a row and the terms are that row's elements.

**The order of a fold.** The terms are cut into chunks of `lanes * run`. Within a chunk, term i goes
to lane `i % lanes`, and each lane combines its terms in sequence. The upper half of the lanes is
then combined with the lower half, until one is left. The chunks' results are combined pairwise: the
first 2**k of them, for the largest k that leaves some over, with the rest. A device chooses `lanes`
from the fold's shape alone, so no result depends on fusion, fetches or threads.

All of this is plain data, which can be hashed and printed.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from numflow.graph import shapes
from numflow.graph.scalar import Routine
from numflow.graph.shapes import Shape

FOLDS = "sum", "prod", "max", "min"
RUN = 16  # The terms that a lane adds in sequence, as in each of NumPy's partial sums.
FEW_TERMS = 12  # Up to so many, a vector may be better filled with points than with terms.
MAX_BUFFERED_TERMS = 4096  # With more, a later loop computes a value again in place of keeping it.


class Instruction(NamedTuple):
    """One application of a scalar function in a `Formula`, or a fold of a value over its terms."""

    function: str  # The name of a map op, or one of `FOLDS`.
    dtype: str
    arguments: tuple[int, ...]  # The numbers of earlier values.
    # What it computes, unless it is a check or a user's function. For a fold, how two combine.
    routine: Routine | None


class Formula(NamedTuple):
    """A fused chain of instructions. It holds no size and no constant, so kernels are shared.

    Values are numbered: first the operands (a matmul's product before the others), and then the
    result of each instruction.
    """

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]


IDENTITY = Formula((), (0,))


class Walk(enum.StrEnum):
    """How an array is laid out along the kernel's `innermost` axis."""

    FIXED = enum.auto()  # It has one element for the whole kernel.
    ROW = enum.auto()  # It is broadcast along that axis.
    DENSE = enum.auto()
    STRIDED = enum.auto()


class Access(NamedTuple):
    """How a kernel reads or writes one strided array. The strides themselves are its arguments.

    Attributes:
        has_terms: Whether it has an element for each term, and not only one for each point.
        is_index: Whether it has no memory: each element's value is its offset.
        picked_by: For the source of a gather, the number of the array that holds the indices.
    """

    dtype: str
    walk: Walk
    has_terms: bool = False
    is_index: bool = False
    picked_by: int | None = None


class Action(enum.StrEnum):
    """What a `Step` does."""

    LOAD = enum.auto()  # The value is the current element of array `number`.
    STORE = enum.auto()  # Writes the argument to the current element of array `number`.
    APPLY = enum.auto()  # The value is `routine` of the arguments.
    CALL = enum.auto()  # The value is the user's `function` of the arguments.
    CHECK = enum.auto()  # The kernel's check `number` fails if the first argument is false.
    FOLD = enum.auto()  # After the loop, the value is all arguments combined, from `number` on.
    KEEP = enum.auto()  # Writes the value to its local buffer, which has room for each term.
    RECALL = enum.auto()  # Reads the value from its local buffer, in a later loop.


class Step(NamedTuple):
    """One statement of a kernel. `value` and `arguments` are numbers of the formula's values."""

    action: Action
    value: int
    dtype: str
    arguments: tuple[int, ...] = ()
    number: float = 0
    function: str = ""
    routine: Routine | None = None

    def __str__(self) -> str:
        name, arguments = f"v{self.value}", ", ".join(f"v{i}" for i in self.arguments)
        return {
            Action.LOAD: f"{name} = a{self.number}",
            Action.STORE: f"a{self.number} = {name}",
            Action.FOLD: f"{name} = {self.function} of all {arguments}",
            Action.KEEP: f"keep {name}",
            Action.RECALL: f"recall {name}",
        }.get(self.action, f"{name} = {self.function}({arguments})")


class Loop(NamedTuple):
    """Steps that run for each term of a point. `run` is part of the order of their folds."""

    steps: tuple[Step, ...]
    run: int = RUN


Body = tuple[Step | Loop, ...]


class Kernel(NamedTuple):
    """A generated kernel, or the epilogue of a matmul, whose array 0 is then the product.

    Attributes:
        shape: The iteration space. A size that is known only at run time is `None`.
        axes: The adjacent axes that hold the terms. The others index the points.
        arrays: The arrays that the kernel reads, and then those that it writes.
        innermost: The axis along which `Walk` describes the arrays, and along which vectors should
            run. `None` if every axis is 1, or if the kernel is not for a device with vectors.
    """

    shape: Shape
    axes: tuple[int, ...]
    arrays: tuple[Access, ...]
    body: Body
    innermost: int | None = None

    @property
    def terms(self) -> int | None:
        """The number of terms of each point."""
        return shapes.product(self.shape[axis] for axis in self.axes)

    def __str__(self) -> str:
        points = [size for axis, size in enumerate(self.shape) if axis not in self.axes]
        terms = shapes.show(self.shape[axis] for axis in self.axes)
        arrays = (
            f"a{i}: {x.walk} {'index' if x.is_index else x.dtype}"
            + ("" if x.picked_by is None else f" at a{x.picked_by}")
            for i, x in enumerate(self.arrays)
        )
        lines = [f"for each point of {shapes.show(points)}, with {', '.join(arrays)}"]
        for part in self.body:
            if isinstance(part, Loop):
                lines += f"  for each term of {terms}", *(f"    {step}" for step in part.steps)
            else:
                lines.append(f"  {part}")
        return "\n".join(lines)


def steps_of(body: Body) -> Iterator[Step]:
    """All steps of `body`, in and outside its loops."""
    for part in body:
        yield from part.steps if isinstance(part, Loop) else (part,)
