"""Memory planning: temporaries whose lifetimes do not overlap share memory in one arena."""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Callable

from numflow._memory import round_up
from numflow.compiler.plan import Call, Order, Plan, Stage, Value
from numflow.graph.op import Kind
from numflow.ops.control import scan_nodes


class Arena:
    """The byte offset of each temporary of `plan`, and the size that holds them all."""

    def __init__(self, plan: Plan, shape_of: Callable[[Value], tuple[int, ...]]) -> None:
        self.offsets: dict[Value, int] = {}
        self.bytes: dict[Value, int] = {}
        self.size = 0
        self._free: list[tuple[int, int]] = []  # (start, end), sorted, none touching another.
        self._shape_of = shape_of

        def temporaries(*values: Value) -> list[Value]:
            bases = dict.fromkeys(x.base for x in values)
            return [x for x in bases if x.op.kind is not Kind.SOURCE or x.op is scan_nodes.CARRY]

        def used_by(part: Call[Value] | Stage[Value]) -> list[Value]:
            """The temporaries that `part` touches. A scan's must live through all of its steps."""
            calls = part.calls() if isinstance(part, Stage) else (part,)
            return temporaries(*(x for c in calls for x in (*c.outputs, *c.inputs, *c.operands)))

        uses = [list(map(used_by, stage.body)) for stage in plan.stages]
        self._uses_left = collections.Counter(x for stage in uses for call in stage for x in call)
        flags = [flag for stage in plan.stages for flag, _ in stage.when]
        self._uses_left.update(temporaries(*plan.fetches, *flags))  # These are never freed.
        for stage, calls in zip(plan.stages, uses, strict=True):
            self._place_stage(stage.order, calls)

    def _place_stage(self, order: Order, calls: list[list[Value]]) -> None:
        """Places the temporaries of one stage, given those that each of its calls touches.

        A row-local or commit stage has no barriers, so its memory is freed only at its end. Before
        that, a buffer first written in a row-local stage may be reused for one with the same number
        and size of rows, because each row then stays with the thread that had it.
        """
        born: set[Value] = set()
        spare: dict[tuple[int, int], list[Value]] = collections.defaultdict(list)
        dead: list[Value] = []
        for values in calls:
            for x in values:
                if x not in self.offsets:
                    self.bytes[x] = math.prod(self._shape_of(x)) * x.dtype.itemsize
                    twins = spare[self._rows_and_bytes(x)] if order is Order.ROWS else None
                    self.offsets[x] = self.offsets[twins.pop()] if twins else self._take(x)
                    born.add(x)
            self._uses_left.subtract(values)
            for x in values:
                if self._uses_left[x]:
                    continue
                if order is Order.SERIAL:
                    self._release(x)
                elif order is Order.ROWS and x in born:
                    spare[self._rows_and_bytes(x)].append(x)
                else:
                    dead.append(x)
        for x in (*dead, *(x for twins in spare.values() for x in twins)):
            self._release(x)

    def _rows_and_bytes(self, x: Value) -> tuple[int, int]:
        return self._shape_of(x)[0], self.bytes[x]

    def _span(self, x: Value) -> int:
        return round_up(max(self.bytes[x], 1))

    def _take(self, x: Value) -> int:
        """Allocates `x` in the smallest gap that fits, or else at the end of the arena."""
        span = self._span(x)
        gaps = [
            (end - start, i) for i, (start, end) in enumerate(self._free) if end - start >= span
        ]
        if gaps:
            i = min(gaps)[1]
            start, end = self._free[i]
            self._free[i : i + 1] = [(start + span, end)] if end - start > span else []
            return start
        ends_in_gap = bool(self._free) and self._free[-1][1] == self.size
        start = self._free.pop()[0] if ends_in_gap else self.size
        self.size = start + span
        return start

    def _release(self, x: Value) -> None:
        start, end = self.offsets[x], self.offsets[x] + self._span(x)
        i = bisect.bisect(self._free, (start, end))
        if i < len(self._free) and self._free[i][0] == end:
            end = self._free.pop(i)[1]
        if i and self._free[i - 1][1] == start:
            i -= 1
            start = self._free.pop(i)[0]
        self._free.insert(i, (start, end))
