"""Memory planning: temporaries whose lifetimes do not overlap share memory in one arena."""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Callable

from numflow._memory import round_up
from numflow.compiler.passes.order import needed_whole
from numflow.compiler.plan import Call, Order, Plan, Stage, Transient, Value
from numflow.graph.op import Kind
from numflow.ops.control import scan_nodes


class Arena:
    """The byte offset of each temporary of `plan`, and the size that holds them all."""

    def __init__(self, plan: Plan, shape_of: Callable[[Value], tuple[int, ...]]) -> None:
        self.offsets: dict[Value, int] = {}
        self.bytes: dict[Value, int] = {}
        self.transients: dict[Value, Transient] = {}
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
            self._place_stage(stage, calls)

    def _place_stage(self, stage: Stage[Value], calls: list[list[Value]]) -> None:
        """Places the temporaries of one stage, given those that each of its calls touches.

        A row-local or commit stage has no barriers, so its memory is freed only at its end. Before
        that, a buffer that a row-local stage uses row by row may be reused for one with the same
        number and size of rows. Each row then stays with the thread that had it, in its cache.
        """
        is_rows, born, dead = stage.order is Order.ROWS, set[Value](), list[Value]()
        shared = self._read_across_rows(stage, calls) if is_rows else set()
        spare: dict[tuple[int, int], list[Value]] = collections.defaultdict(list)
        counts = collections.Counter(x for values in calls for x in values)
        for part, values in zip(stage.body, calls, strict=True):
            self._uses_left.subtract(values)
            ending = [x for x in values if not self._uses_left[x]]
            own = [x for x in self._overwritable(part) if x in ending and x not in shared]
            overwritten = set[Value]()
            for x in values:
                if x in self.offsets:
                    continue
                self.bytes[x] = math.prod(self._shape_of(x)) * x.dtype.itemsize
                twins = spare[self._rows_and_bytes(x)] if is_rows else []
                if is_rows and own and own[0].dtype == x.dtype:
                    overwritten.add(own[0])
                    twins = [own.pop(0)]
                self.offsets[x] = self.offsets[twins.pop()] if twins else self._take(x)
                born.add(x)
            for x in ending:
                if is_rows and x in born:
                    rows, size = self._rows_and_bytes(x)
                    number = len(self.transients)
                    self.transients[x] = Transient(number, counts[x], rows, size // max(rows, 1))
                if stage.order is Order.SERIAL:
                    self._release(x)
                elif not is_rows or (x in shared and x not in born):
                    dead.append(x)
                elif x not in overwritten:
                    spare[self._rows_and_bytes(x)].append(x)
        for x in (*dead, *(x for twins in spare.values() for x in twins)):
            self._release(x)

    def _read_across_rows(self, stage: Stage[Value], calls: list[list[Value]]) -> set[Value]:
        """The temporaries of which a row of a row-local stage may use more than its own row."""
        found: set[Value] = set()
        for part, values in zip(stage.body, calls, strict=True):
            if isinstance(part, Stage) or (whole := needed_whole(part)) is None:
                found.update(values)
            else:
                rows = self._shape_of(part.node)[:1]
                found.update(whole, (x for x in values if self._shape_of(x)[:1] != rows))
        return found

    @staticmethod
    def _overwritable(part: Call[Value] | Stage[Value]) -> list[Value]:
        """The operands that a map reads element by element, so that a result may replace them."""
        if isinstance(part, Stage) or part.kind is not Kind.MAP:
            return []
        if any(x.base is not x for x in part.outputs):
            return []
        viewed = {x.base for x in part.operands if x.base is not x}
        return [
            x
            for x in dict.fromkeys(part.operands)
            if x.base is x and x not in viewed and x.shape == part.node.shape
        ]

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
