"""Scheduling within a call: turns its formula into a kernel's loops, loads and stores.

A fold needs a loop over the terms, and whatever uses its result must wait for the next loop. Folds
that do not depend on each other share a loop. A value that a later loop needs again is kept in a
local buffer if the terms are known to be few, and is otherwise computed again.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable

import numpy as np

from numflow.compiler.kernel import (
    FEW_TERMS,
    FOLDS,
    MAX_BUFFERED_TERMS,
    Access,
    Action,
    Body,
    Formula,
    Kernel,
    Loop,
    Step,
    Walk,
)
from numflow.compiler.plan import Call, Stage, Value
from numflow.graph import shapes
from numflow.graph.op import Kind
from numflow.graph.shapes import Shape
from numflow.ops import sources
from numflow.ops.shape.views import stretch

_GENERATED = Kind.MAP, Kind.REDUCE, Kind.GATHER, Kind.MATMUL


def with_kernels(stages: Iterable[Stage[Value]]) -> tuple[Stage[Value], ...]:
    """`stages`, with a kernel for each call of a kind that back ends generate code for."""

    def scheduled(part: Call[Value] | Stage[Value]) -> Call[Value] | Stage[Value]:
        if isinstance(part, Stage):
            return with_kernels([part])[0]
        return dataclasses.replace(part, kernel=_kernel(part)) if part.kind in _GENERATED else part

    return tuple(dataclasses.replace(s, body=tuple(map(scheduled, s.body))) for s in stages)


def gather_strides(source: Shape, indices: Shape, axis: int) -> tuple[Shape, Shape]:
    """The strides of a gather's source and of its indices, along the axes of its result."""
    before, after = source[:axis], source[axis + 1 :]
    return (*before, *[0] * len(indices), *after), (*[0] * axis, *indices, *[0] * len(after))


def _kernel(call: Call[Value]) -> Kernel:
    axes = call.node.attrs["axes"] if call.kind is Kind.REDUCE else ()
    shape = call.domain.shape
    rank, terms = len(shape), shapes.product(shape[axis] for axis in axes)
    innermost = _innermost(shape, axes, terms, (*call.operands, *call.outputs))

    def access(x: Value, strides: Shape | None = None) -> Access:
        strides = stretch(x.strides, x.shape, rank) if strides is None else strides
        stride = 0 if innermost is None else strides[innermost]
        walk = Walk.DENSE if stride == 1 else Walk.STRIDED
        if stride == 0:
            walk = Walk.FIXED if set(strides) <= {0} else Walk.ROW
        has_terms = any(rank - axis <= x.ndim and x.shape[axis - rank] != 1 for axis in axes)
        is_index = x.base.op in (sources.IOTA, sources.BATCH_RANGE)
        return Access(_name(x.dtype), walk, has_terms, is_index)

    arrays = [access(x) for x in (*call.operands, *call.outputs)]
    if call.kind is Kind.MATMUL:
        arrays.insert(0, Access(_name(call.node.dtype), Walk.DENSE))
    if call.kind is Kind.GATHER:
        table, picks = (stretch(x.strides, x.shape, x.ndim) for x in call.inputs)
        strides = gather_strides(table, picks, call.node.attrs["axis"])
        source, indices = map(access, call.inputs, strides)
        arrays[:0] = source._replace(picked_by=1), indices
    is_short = terms is not None and terms <= MAX_BUFFERED_TERMS
    body = schedule(call.formula, tuple(arrays), is_short and axes[-1:] in ((), (rank - 1,)))
    return Kernel(shape, axes, tuple(arrays), body, innermost)


def _innermost(
    shape: Shape, axes: tuple[int, ...], terms: int | None, arrays: Iterable[Value]
) -> int | None:
    """The last axis that is not 1, unless it holds few terms and the points fill vectors better."""
    long = [axis for axis, size in enumerate(shape) if size != 1]
    points = [axis for axis in long if axis not in axes]
    if not axes or not points or terms is None or terms > FEW_TERMS:
        return max(long, default=None)
    # A vector goes on into the next axis of points only if every array keeps its stride there.
    layouts = [stretch(x.strides, x.shape, len(shape)) for x in arrays]
    last, span = points[-1], shape[points[-1]]
    for axis in reversed(points[:-1]):
        if any(x[axis] != shapes.product([x[last], span]) for x in layouts):
            break
        span = shapes.product([span, shape[axis]])
    return last if span is None or span >= 2 * terms else long[-1]


@functools.cache
def _name(dtype: np.dtype[np.generic]) -> str:
    return dtype.name  # NumPy works the name out in Python each time.


def identity(function: str, dtype: str) -> float:
    """The value from which a fold starts."""
    if function in ("sum", "prod"):
        return int(function == "prod")
    extremes: tuple[float, float] = (0, 1) if dtype == "bool" else (-math.inf, math.inf)
    if "int" in dtype:
        extremes = np.iinfo(dtype).min, np.iinfo(dtype).max
    return extremes[function == "min"]


@functools.lru_cache(4096)
def schedule(formula: Formula, arrays: tuple[Access, ...], has_buffers: bool = False) -> Body:
    """The body of a kernel for `formula`, whose operands and then results are in `arrays`."""
    return _Scheduler(formula, arrays, has_buffers).body()


class _Scheduler:
    """Orders a formula's values. All that no loop needs comes after the last loop.

    The stores outside loops come last of all, because such an output may be an operand too.
    """

    def __init__(self, formula: Formula, arrays: tuple[Access, ...], has_buffers: bool) -> None:
        count = len(arrays) - len(formula.results)
        self._arrays, self._has_buffers = arrays, has_buffers
        self._stores = list(enumerate(formula.results, count))
        self._steps = [
            Step(Action.LOAD, i, x.dtype, number=i) for i, x in enumerate(arrays[:count])
        ]
        self._has_terms = [x.has_terms for x in arrays[:count]]
        self._after = [0] * count  # How many loops must be over before each value can be computed.
        checks = 0
        for value, (function, dtype, arguments, routine) in enumerate(formula.instructions, count):
            action, number = Action.APPLY if routine else Action.CALL, 0.0
            if is_fold := function in FOLDS:
                action, number = Action.FOLD, identity(function, dtype)
            elif function == "require":
                action, number, checks = Action.CHECK, checks, checks + 1
            self._steps.append(Step(action, value, dtype, arguments, number, function, routine))
            self._has_terms.append(not is_fold and any(self._has_terms[i] for i in arguments))
            self._after.append(max((self._after[i] for i in arguments), default=0) + is_fold)
        self._outside: list[Step | list[Step]] = []
        self._known: set[int] = set()  # The values that exist outside the loops.
        self._made_in: dict[int, list[Step]] = {}  # The first loop that computes each other value.

    def body(self) -> Body:
        for number in range(max(self._after, default=0) + 1):
            self._add_loop(number)
        for step in self._steps:
            if step.action is not Action.LOAD and not self._has_terms[step.value]:
                self._compute(step.value, [], set())
        stores = [pair for pair in self._stores if not self._arrays[pair[0]].has_terms]
        for _, value in stores:
            self._compute(value, [], set())
        self._outside += (self._store(*pair) for pair in stores)
        return tuple(Loop(tuple(x)) if isinstance(x, list) else x for x in self._outside)

    def _add_loop(self, number: int) -> None:
        """Adds a loop with all the folds, checks and stores that are ready after `number` loops."""
        loop: list[Step] = []
        inside: set[int] = set()
        for step in self._steps:
            if step.action is Action.FOLD and self._after[step.value] == number + 1:
                for argument in step.arguments:
                    self._compute(argument, loop, inside)
                loop.append(step)
                self._known.add(step.value)
            is_ready = self._has_terms[step.value] and self._after[step.value] == number
            if step.action is Action.CHECK and is_ready:
                self._compute(step.value, loop, inside)
        for array, value in self._stores:
            if self._arrays[array].has_terms and self._after[value] == number:
                self._compute(value, loop, inside)
                loop.append(self._store(array, value))
        self._outside += [loop] if loop else []

    def _store(self, array: int, value: int) -> Step:
        return Step(Action.STORE, value, self._steps[value].dtype, number=array)

    def _compute(self, value: int, loop: list[Step], inside: set[int]) -> None:
        """Adds the steps that `value` needs: to `loop`, or before it if they are the same for all
        terms. `inside` holds the values that `loop` has so far.
        """
        if value in self._known or value in inside:
            return
        step, earlier = self._steps[value], self._made_in.get(value)
        if earlier is not None and self._has_buffers:
            if (keep := Step(Action.KEEP, value, step.dtype)) not in earlier:
                earlier.append(keep)
            step = keep._replace(action=Action.RECALL)
        for argument in step.arguments:
            self._compute(argument, loop, inside)
        if not self._has_terms[value]:
            self._outside.append(step)
            self._known.add(value)
            return
        loop.append(step)
        inside.add(value)
        if step.action is not Action.LOAD or self._arrays[value].walk is Walk.STRIDED:
            self._made_in.setdefault(value, loop)
