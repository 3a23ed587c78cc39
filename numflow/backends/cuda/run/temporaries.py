"""Placing a run's temporary arrays in the GPU's arena."""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, cast

from numflow._arguments import INT64_MAX
from numflow._memory import round_up
from numflow.compiler.bind.binding import Binding, Sizes
from numflow.compiler.bind.space import product
from numflow.compiler.instance import PlanInstance
from numflow.compiler.plan import Call, Order, Plan, Space, Stage, Value, View
from numflow.graph.dtypes import DType
from numflow.graph.shapes import Dynamic

ALIGNMENT = 256
# Jobs whose buffers share memory cannot run in parallel, which costs kernels. So buffers share
# memory only if that saves this much.
WORTH_SHARING_BYTES = 64 * 2**20
_DECIDED = Order.IF, Order.WHILE


@dataclasses.dataclass(frozen=True, eq=False)
class HostLoop:
    """Calls that the host launches up to `most` times, while each flag in `when` has its value.

    That is a branch, a `while`, or a scan that holds one of those.
    """

    when: tuple[tuple[View, int], ...]
    most: int


class Placed(NamedTuple):
    """A call, with the stage that it is in and all the predicates and loops that it is under."""

    call: Call[View]
    stage: Stage[View]
    when: tuple[tuple[View, int], ...]
    loops: tuple[HostLoop, ...]


def dense_strides(shape: Sizes) -> Sizes:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


class Places:
    """Gives views new offsets in the arena or constants' arrays, and marks `Dynamic` strides.

    Attributes:
        products: For a matmul, the places of its predicates and of its product.
    """

    def __init__(self, instance: PlanInstance) -> None:
        self.size, self._instance = 0, instance
        self.products: dict[Value, tuple[list[object], View]] = {}
        self._bytes: dict[int, int] = {}  # By offset.
        self._overlaps: dict[int, list[int]] = {}

    def temporary(self, dtype: DType, shape: Sizes) -> View:
        place = self._reserve(math.prod(shape) * dtype.itemsize)
        return View(Space.ARENA, place, dtype, 0, shape, dense_strides(shape), ())

    def is_scalar(self, view: View) -> bool:
        """Whether the view is all of a temporary of one element. Those never share memory."""
        return view.space is Space.ARENA and self._bytes.get(view.place) == view.dtype.itemsize

    def cells(self, views: Iterable[View]) -> frozenset[Hashable]:
        """Keys for the views' writable memory. Views that may overlap have a key in common."""
        found: set[Hashable] = set()
        for view in views:
            if view.space in (Space.ARENA, Space.STATE):
                found.update(self._overlaps.get(view.place, [view.place]))
        return frozenset(found)

    def adopt(self, plan: Plan, binding: Binding) -> tuple[list[Placed], tuple[View, ...]]:
        """Places a binding's arrays. Returns its calls, with scans unrolled, and its fetches."""
        offsets = self._offsets(binding)

        def place(x: Value, view: View) -> object:
            if view.space is Space.CONSTANT:
                return self._instance.array(view.place)
            return offsets.get(x.base, view.place)

        def moved(values: Iterable[Value], views: Iterable[View]) -> tuple[View, ...]:
            return tuple(
                _marked(view, place(x, view)) for x, view in zip(values, views, strict=True)
            )

        def walk(
            own: Stage[Value],
            bound: Stage[View],
            when: tuple[tuple[View, int], ...],
            loops: tuple[HostLoop, ...],
        ) -> Iterator[Placed]:
            words = moved((word for word, _ in own.when), (word for word, _ in bound.when))
            when += tuple(zip(words, (value for _, value in own.when), strict=True))
            body = list(zip(own.body, bound.body, strict=True))
            repeat = bound.repeat
            if own.order in _DECIDED or (repeat > 1 and _has_decision(own)):
                loops += (HostLoop(when, INT64_MAX if own.order is Order.WHILE else repeat),)
                when, repeat = (), 1
            for part, twin in (pair for _ in range(repeat) for pair in body):
                if isinstance(part, Stage):
                    yield from walk(part, cast(Stage[View], twin), when, loops)
                    continue
                call = cast(Call[View], twin)
                call = dataclasses.replace(
                    call,
                    inputs=moved(part.inputs, call.inputs),
                    operands=moved(part.operands, call.operands),
                    outputs=moved(part.outputs, call.outputs),
                )
                yield Placed(call, bound, when, loops)

        calls = list(walk(Stage(Order.SERIAL, plan.stages), binding.stage, (), ()))
        return calls, moved(plan.fetches, binding.fetches)

    def _reserve(self, size: int) -> int:
        place, self.size = self.size, self.size + round_up(max(size, 1), ALIGNMENT)
        self._bytes[place] = size
        return place

    def _offsets(self, binding: Binding) -> dict[Value, int]:
        """Reserves each array's memory, keeping the binding's reuse only if that saves much."""
        arena, offsets = binding.arena, {}
        if sum(arena.bytes.values()) > arena.size + WORTH_SHARING_BYTES:
            start = self._reserve(arena.size)
            large = [x for x, size in arena.bytes.items() if size > x.dtype.itemsize]
            offsets = {x: start + arena.offsets[x] for x in large}
            starts = sorted(set(offsets.values()))
            # Where arrays start at one place, the largest comes last and wins.
            for x in sorted(large, key=arena.bytes.__getitem__):
                place, end = offsets[x], offsets[x] + arena.bytes[x]
                first, stop = bisect.bisect_left(starts, place), bisect.bisect_left(starts, end)
                self._overlaps[place] = starts[first:stop]
        return offsets | {x: self._reserve(n) for x, n in arena.bytes.items() if x not in offsets}


def _has_decision(stage: Stage[Value]) -> bool:
    inner = (part for part in stage.body if isinstance(part, Stage))
    return stage.order in _DECIDED or any(map(_has_decision, inner))


def _marked(view: View, place: object) -> View:
    """`view` at `place`, with the strides that depend on run-time sizes marked as `Dynamic`."""
    pairs = zip(view.strides, view.static_strides, strict=True)
    strides = tuple(Dynamic(stride) if static is None else int(stride) for stride, static in pairs)
    return view._replace(place=place, strides=strides)
