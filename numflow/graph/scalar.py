"""The language in which each scalar function is defined, once for all devices.

A *rule* is a Python function of `Scalar` values. `trace` calls it, and records what it does as a
`Routine`: plain data, made of a few primitives that every device has. Rules take care of NaN,
division by zero and overflow themselves, so the primitives are the processor's plain instructions.
"""

from __future__ import annotations

import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from numflow.graph.dtypes import BOOL, FLOAT32, INT32, INT64, DType

UINT32: DType = np.dtype("uint32")
_name = functools.cache(operator.attrgetter("name"))  # NumPy works out a dtype's name each time.

Rule = Callable[..., "Scalar"]


class Step(NamedTuple):
    """One primitive of a `Routine`, applied to the results of the steps that `arguments` number.

    `primitive` is one of:

    - "input", and "literal", whose value is `number`;
    - the name of a function in Python's `operator` module, such as "add" or "lt";
    - "select", "fma", "convert", "bits", or a name that `Scalar.library` takes;
    - "loop", then a "carried" for each of its arguments, the body, and "end". See `iterate`.
    """

    primitive: str
    dtype: str
    arguments: tuple[int, ...] = ()
    number: float = 0


@dataclass(frozen=True, repr=False)
class Routine:
    """A scalar function for given dtypes, as a list of steps. The inputs are the first steps.

    `symbol` ends in a digest of the steps, so it can stand for them in a kernel's cache key.
    """

    symbol: str
    steps: tuple[Step, ...] = field(compare=False)
    result: int = field(compare=False)

    @property
    def inputs(self) -> list[str]:
        """The dtypes of the inputs."""
        return [step.dtype for step in self.steps if step.primitive == "input"]

    @property
    def dtype(self) -> str:
        """The dtype of the result."""
        return self.steps[self.result].dtype

    def __repr__(self) -> str:
        return self.symbol


@functools.cache
def trace(name: str, rule: Rule, *dtypes: DType, **attrs: Any) -> Routine:
    """The routine that `rule(*inputs, **attrs)` stands for, given inputs of `dtypes`."""
    steps: list[Step] = []
    result = rule(*(Scalar(steps, "input", dtype) for dtype in dtypes), **attrs)
    digest = hashlib.sha256(repr((steps, result.index)).encode()).hexdigest()
    return Routine(f"{name}_{digest[:20]}", tuple(steps), result.index)


def _binary(
    primitive: str, dtype: DType | None = None, *, reflected: bool = False
) -> Callable[[Scalar, Any], Scalar]:
    def method(left: Scalar, right: Any) -> Scalar:
        a, b = _alike(right, left) if reflected else _alike(left, right)
        return a.then(primitive, a, b, dtype=dtype)

    return method


class Scalar:
    """A number that a rule computes. Both operands of an operator have the same dtype.

    Integers wrap around. `//` and `%` truncate as in C, and must not overflow or divide by 0.
    `/` is for floats, and `>>` keeps the sign of a signed integer.
    """

    __array_ufunc__ = None  # NumPy's scalars then leave their operators to this class.

    def __init__(
        self, steps: list[Step], primitive: str, dtype: DType, *arguments: Scalar, number: Any = 0
    ) -> None:
        self._steps, self.index, self.dtype = steps, len(steps), dtype
        steps.append(Step(primitive, _name(dtype), tuple(x.index for x in arguments), number))

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", reflected=True)
    __floordiv__, __mod__ = _binary("floordiv"), _binary("mod")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("lshift"), _binary("rshift")
    __lt__, __le__ = _binary("lt", BOOL), _binary("le", BOOL)
    __gt__, __ge__ = _binary("gt", BOOL), _binary("ge", BOOL)
    __eq__, __ne__ = _binary("eq", BOOL), _binary("ne", BOOL)  # type: ignore[assignment]

    def __neg__(self) -> Scalar:
        return self.then("neg", self)

    def __invert__(self) -> Scalar:
        return self ^ -1

    def __abs__(self) -> Scalar:
        return self.library("fabs") if self.is_float else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("A rule cannot branch on a Scalar; use `select` or `iterate`.")

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def then(self, primitive: str, *arguments: Scalar, dtype: DType | None = None) -> Scalar:
        """Adds a step to this scalar's routine. The result has this scalar's dtype by default."""
        return Scalar(self._steps, primitive, self.dtype if dtype is None else dtype, *arguments)

    def like(self, number: Any) -> Scalar:
        """`number` in this scalar's dtype."""
        rounded = np.asarray(number).astype(self.dtype).item()
        return Scalar(self._steps, "literal", self.dtype, number=rounded)

    def library(self, name: str, *others: Any) -> Scalar:
        """A function of floats that C, LLVM and CUDA all have, under this name.

        Examples are "sqrt", "floor", "rint", "copysign" and "pow". Only those that round exactly
        give the same bits on every device.
        """
        return self.then(name, *_alike(self, *others))

    def astype(self, dtype: DType) -> Scalar:
        """This number in another dtype. A float that does not fit an integer gives any value."""
        return self if dtype == self.dtype else self.then("convert", self, dtype=dtype)

    def bits_as(self, dtype: DType) -> Scalar:
        """The same bits, read as another dtype of the same size."""
        return self.then("bits", self, dtype=dtype)


def _alike(*items: Any) -> list[Scalar]:
    """Scalars and Python numbers as scalars of one dtype."""
    model = next(item for item in items if isinstance(item, Scalar))
    scalars = [item if isinstance(item, Scalar) else model.like(item) for item in items]
    if len(dtypes := {_name(x.dtype) for x in scalars}) > 1:
        raise TypeError(f"A rule mixes {' and '.join(sorted(dtypes))}; use `astype`.")
    return scalars


def integers_for(dtype: DType) -> DType:
    """The integers that are as wide as the floats `dtype`."""
    return INT32 if dtype == FLOAT32 else INT64


def select(condition: Scalar, if_true: Any, if_false: Any) -> Scalar:
    """One of two values, without a branch: both are computed."""
    a, b = _alike(if_true, if_false)
    return a.then("select", condition, a, b)


def lesser(a: Any, b: Any) -> Scalar:
    """The minimum; `b` if either is NaN."""
    return select(a < b, a, b)


def greater(a: Any, b: Any) -> Scalar:
    """The maximum; `b` if either is NaN."""
    return select(a > b, a, b)


def fma(a: Scalar, b: Any, c: Any) -> Scalar:
    """`a * b + c`. Floats are rounded once, on every processor that can."""
    return a.then("fma", *_alike(a, b, c)) if a.is_float else a * b + c


def iterate(
    body: Callable[..., Sequence[Scalar]], going_on: Scalar, *values: Scalar
) -> list[Scalar]:
    """The loop `while going_on: going_on, *values = body(*values)`. Returns the last `values`.

    A vector runs the body until all of its lanes are done, and ignores what finished lanes compute.
    """
    going_on.then("loop", going_on, *values)
    _, *carried = (x.then("carried") for x in (going_on, *values))
    going_on.then("end", *body(*carried))
    return carried
