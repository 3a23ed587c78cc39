"""Copy coalescing: removes the copies of loops and updates, by letting two buffers be one.

A loop copies its first values into the carries, each step's results into them, and them into its
results. `x.at[i].set(v)` copies `x` and then changes a part. Where the two buffers of such a copy
never hold different values that are both still needed, they share memory, and the copy goes. So a
step updates a large carry in place, at a cost that does not depend on its size.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from numflow.compiler.plan import Call, Order, Stage, Value
from numflow.graph.op import Kind
from numflow.ops.control import scan_nodes
from numflow.ops.math import scalars
from numflow.ops.shape import updates, views

_Part = Call[Value] | Stage[Value]


def coalesce(stages: Sequence[Stage[Value]], fetches: Sequence[Value]) -> tuple[Stage[Value], ...]:
    """`stages` without the copies that can go. It changes the `base` of the values it merges."""
    whole = Stage(Order.SERIAL, tuple(stages))
    found = [(depth, call) for depth, call in _by_depth(whole) if _is_copy(call)]
    # A call outside all loops is within two stages.
    found = [(depth, x) for depth, x in found if depth > 2 or x.outputs[0].op is updates.UPDATE]
    if not found:
        return tuple(stages)
    copies = [call for _, call in sorted(found, key=lambda pair: -pair[0])]  # Inner loops first.
    conflicts = _Conflicts(copies)
    conflicts.live_before(whole, conflicts.among(fetches))
    classes = {x: {x} for x in conflicts.buffers}
    for copy in copies:
        ours, theirs = (classes[x.base] for x in _arrays(copy))
        if ours is not theirs and all(conflicts.of[x].isdisjoint(theirs) for x in ours):
            ours |= theirs
            classes |= dict.fromkeys(theirs, ours)
    values = [*(x for call in whole.calls() for x in _arrays(call)), *_flags(whole), *fetches]
    # The buffer that is used first stands for its class, since the arena places that one.
    owners: dict[int, Value] = {}
    bases = {
        x.base: owners.setdefault(id(classes[x.base]), x.base) for x in values if x.base in classes
    }
    for x, base in [(x, bases[x.base]) for x in (*values, *bases) if x.base in bases]:
        x.base = base
    gone = {copy for copy in copies if copy.operands[0].base is copy.outputs[0].base}

    def without_copies(stage: Stage[Value]) -> Stage[Value]:
        parts = (without_copies(x) if isinstance(x, Stage) else x for x in stage.body)
        return replace(stage, body=tuple(x for x in parts if x not in gone))

    return tuple(map(without_copies, stages))


def _by_depth(part: _Part, depth: int = 0) -> Iterator[tuple[int, Call[Value]]]:
    if isinstance(part, Stage):
        for inner in part.body:
            yield from _by_depth(inner, depth + 1)
    else:
        yield depth, part


def _flags(stage: Stage[Value]) -> Iterator[Value]:
    yield from (flag for flag, _ in stage.when)
    for part in stage.body:
        yield from _flags(part) if isinstance(part, Stage) else ()


def _arrays(call: Call[Value]) -> tuple[Value, ...]:
    return *call.inputs, *call.operands, *call.outputs


def _is_whole(x: Value) -> bool:
    """Whether `x` is all of a temporary, with its elements in their order."""
    while x.op.view and (x.op is views.RESHAPE or x.op.elementwise):
        x = x.inputs[0]
    return x is x.base and (x.op.kind is not Kind.SOURCE or x.op is scan_nodes.CARRY)


def _is_copy(call: Call[Value]) -> bool:
    return (
        call.kind is Kind.MAP
        and all(step.function == scalars.COPY.name for step in call.formula.instructions)
        and len(call.operands) == len(call.outputs) == 1
        and call.operands[0].shape == call.outputs[0].shape
        and all(map(_is_whole, _arrays(call)))
    )


class _Conflicts:
    """Finds which buffers of some copies cannot share memory, by a backward analysis of liveness.

    Attributes:
        of: For each buffer, those that are written while it is in use, or the other way round.
    """

    def __init__(self, copies: Iterable[Call[Value]]) -> None:
        self._copies = set(copies)
        self.buffers = {x.base for copy in self._copies for x in _arrays(copy)}
        self.of: dict[Value, set[Value]] = collections.defaultdict(set)
        self._needs: dict[Stage[Value], set[Value]] = {}

    def among(self, values: Iterable[Value]) -> set[Value]:
        return {x.base for x in values} & self.buffers

    def live_before(self, part: _Part, live: set[Value]) -> set[Value]:
        """The buffers whose values are needed before `part`, if those in `live` are after it."""
        if isinstance(part, Call):
            self._note_writes(part, live | self.among(_arrays(part)))
            filled = [x for x in part.outputs if _is_whole(x) and part.kind is not Kind.SCATTER]
            return live - self.among(filled) | self.among([*part.inputs, *part.operands])
        if part.order is Order.ROWS:
            self._note_rows(part)
        flags = self.among(flag for flag, _ in part.when)
        repeats = part.order is Order.WHILE or part.over is not None
        if repeats:  # The next step needs what the body reads before it writes it.
            if part not in self._needs:
                self._needs[part] = self._through(part, set())
            live = live | self._needs[part] | flags
        before = self._through(part, live)
        return before | live | flags if repeats or part.when else before

    def _through(self, stage: Stage[Value], live: set[Value]) -> set[Value]:
        for part in reversed(stage.body):
            live = self.live_before(part, live)
        return live

    def _note_rows(self, stage: Stage[Value]) -> None:
        """Threads run a row-local stage without barriers, so any of its calls may overlap."""
        in_use: set[Value] = set()
        for call in stage.calls():
            if call not in self._copies or len({x.base.shape for x in _arrays(call)}) > 1:
                in_use |= self.among(_arrays(call))
        for call in stage.calls():
            self._note_writes(call, in_use)

    def _note_writes(self, call: Call[Value], in_use: set[Value]) -> None:
        others = in_use - self.among(call.operands if call in self._copies else ())
        for x in self.among(call.outputs):
            self.of[x] |= others
            for other in others:
                self.of[other].add(x)
