"""Shapes, and the arithmetic that ops' shape rules share.

A rule runs twice: on static shapes when the op is built, with `None` for a size known only at run
time, and on concrete shapes when a plan is bound, with a `Dynamic` in each of those places.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

Size = int | None
Shape = tuple[Size, ...]

MAX_RANK = 32


class Mismatch(Exception):
    """A rule's refusal of its inputs. The caller adds the node and the user's line to the text."""


class Dynamic(int):
    """The value of a run-time size. Even when it is 1 it does not broadcast."""


def is_unit(size: Size) -> bool:
    """Whether an axis of this size broadcasts."""
    return size == 1 and not isinstance(size, Dynamic)


def show(shape: Iterable[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def product(sizes: Iterable[Size]) -> Size:
    """The product of `sizes`, or `None` if one of them is not known."""
    known: list[Any] = list(sizes)
    return None if None in known else math.prod(known)


def same(a: Size, b: Size, note: str = "") -> Size:
    """The one size that `a` and `b` must both be."""
    if a is None or b is None:
        return b if a is None else a
    if a != b:
        raise Mismatch(f"{a} != {b}{note}")
    return a


def broadcast(*shapes: Shape) -> Shape:
    """The shape that `shapes` broadcast to, by NumPy's rule."""
    common: Shape = ()
    for shape in shapes:  # Usually all are the same, or are scalars'.
        if shape and common and (shape != common or 1 in shape):
            return _stretched(shapes)
        common = common or shape
    return tuple(common)


def _stretched(shapes: Sequence[Shape]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if is_unit(result[axis]):
                result[axis] = size
            elif not is_unit(size):
                note = " (a run-time size never broadcasts)" if 1 in (size, result[axis]) else ""
                result[axis] = same(result[axis], size, note)
    return tuple(result)


def fits(concrete: Sequence[int], shape: Shape) -> bool:
    """Whether an array with the sizes `concrete` has the static shape `shape`."""
    return len(concrete) == len(shape) and all(
        size is None or size == actual for actual, size in zip(concrete, shape, strict=True)
    )


def row_major(shape: Shape) -> Shape:
    """The strides of a dense array, in elements; `None` where one depends on a run-time size."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def whole(value: Any, what: str) -> int:
    """`value` as an int, if it is an integer."""
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise Mismatch(f"{what} must be an integer, not {value!r}")


def one_axis(axis: Any, rank: int) -> int:
    """`axis`, which may count from the end, as a number from 0."""
    number = whole(axis, "an axis")
    if not -rank <= number < rank:
        raise Mismatch(f"axis {number} is out of range for {rank} axes")
    return number % rank


def many_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """`axes`, which is one, several, or `None` for all, as numbers from 0 in the order given."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(one_axis(axis, rank) for axis in as_tuple(axes))
    if len(set(found)) != len(found):
        raise Mismatch(f"an axis is repeated in {axes}")
    return found


def as_tuple(value: Any) -> tuple[Any, ...]:
    """A sequence as a tuple, and anything else as a tuple of one."""
    several = isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) == 1
    return tuple(value) if several else (value,)
