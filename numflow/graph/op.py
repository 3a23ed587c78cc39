"""The record that defines an op, and the registry of all of them."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numflow.graph.shapes import Shape

if TYPE_CHECKING:
    from numflow.graph.tensor import Tensor

REGISTRY: dict[str, Op] = {}


class Kind(enum.Enum):
    """What the compiler does with an op."""

    SOURCE = enum.auto()  # Has a value without a kernel.
    VIEW = enum.auto()  # Its input's memory, with other strides.
    MAP = enum.auto()  # A scalar function; fuses with its neighbours.
    MATMUL = enum.auto()  # Takes the maps after it as an epilogue.
    REDUCE = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    JOIN = enum.auto()  # Filled by copying into views of it.
    COMPOSITE = enum.auto()  # Replaced by its definition, after differentiation.
    EFFECT = enum.auto()  # Writes state, or orders ops that do.
    HOST = enum.auto()  # Carried out by Python, between the native parts of a run.


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """Everything that is known about an op, apart from its kernels.

    Attributes:
        shape: `(*input_shapes, **attrs)` gives the result's shape or raises `Mismatch`.
        reference: `(*arrays, **attrs)` gives the result in NumPy. Only tests call it.
        grad: `(dy, y, i)` gives the gradient for input `i` of the node `y`; `None` is zero.
        reads: How many inputs are read, if not all. The rest lend only their shapes.
        rows: `(y)` says for each input whether row r of `y` needs only its row r. Inputs marked
            False are needed whole. An op without it is not local to a row.
        expand: `(*inputs, **attrs)` gives the result in simpler ops, or `None` to stay as it is.
        view: `(strides, shape, *input_shapes, **attrs)` gives a view's offset and strides.
        pieces: `(y)` gives a join's copies in order, each as (value, view of `y`).
        adds: Whether each piece after the first is added to its view, and not copied there.
    """

    name: str
    kind: Kind
    shape: Callable[..., Shape]
    reference: Callable[..., Any] | None = None
    grad: Callable[[Tensor, Tensor, int], Tensor | None] | None = None
    reads: int | None = None
    rows: Callable[[Tensor], tuple[bool, ...]] | None = None
    expand: Callable[..., Tensor | None] | None = None
    view: Callable[..., tuple[int | None, Shape]] | None = None
    pieces: Callable[[Tensor], list[tuple[Tensor, Tensor]]] | None = None
    adds: bool = False

    def __post_init__(self) -> None:
        if REGISTRY.setdefault(self.name, self) is not self:
            raise ValueError(f"There is already an op named {self.name!r}.")

    def __repr__(self) -> str:
        return f"<op {self.name}>"
