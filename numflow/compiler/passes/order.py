"""Scheduling: orders calls into stages.

Row-local calls share a stage, in which threads need no barrier. Calls with a predicate get stages
of their own, and the writes to variables come last.
"""

from __future__ import annotations

from collections.abc import Iterator

from numflow.compiler.passes.fusion.fuse import Fused, Guarded
from numflow.compiler.passes.fusion.groups import is_of_members
from numflow.compiler.plan import Call, Order, Stage, Value
from numflow.graph.op import Kind
from numflow.ops.control.recomputing import BARRIER

# Moving a call out of the way of a row-local stage keeps its buffers alive for longer.
MAX_MOVED_CALLS = 8


def arrange(fused: Fused) -> tuple[Stage[Value], ...]:
    """The compute stages for `fused`, followed by its commit stages."""
    stages = [
        Stage(order, tuple(part), when)
        for when, calls in _by_predicate(fused.compute)
        for order, part in _RowGrouping(calls).parts
        if part
    ]
    for commits in fused.updates, fused.copies:
        stages += [Stage(Order.COMMIT, tuple(calls), w) for w, calls in _by_predicate(commits)]
    return tuple(stages)


def _by_predicate(
    calls: list[Guarded],
) -> Iterator[tuple[tuple[tuple[Value, int], ...], list[Call[Value]]]]:
    """Groups calls by predicate, starting with the calls that have none.

    The order is valid because a call depends only on calls with its own predicate or with none.
    """
    groups: dict[Value | None, list[Call[Value]]] = {None: []}
    for call, when in calls:
        groups.setdefault(when, []).append(call)
    for when, group in groups.items():
        if group:
            yield (() if when is None else ((when, 1),)), group


def _regions_read(call: Call[Value]) -> Iterator[int]:
    for x in *call.inputs, *call.operands:
        while x.op.view:
            if x.op is BARRIER:
                yield x.attrs["region"]
            x = x.inputs[0]


class _RowGrouping:
    """Splits calls into serial and row-local stages, which are listed in `parts`.

    A row-local stage grows for as long as the other calls can move to before or after it.
    """

    def __init__(self, calls: list[Call[Value]]) -> None:
        self.parts: list[tuple[Order, list[Call[Value]]]] = []
        self._open()
        # Where there is a run-time batch axis, other first axes (a weight's) are not rows.
        has_batch = any(call.node.shape[:1] == (None,) for call in calls)
        regions: set[int] = set()
        for call in calls:
            # What one `remat` has computed again must be freed before the next begins.
            if new := {*_regions_read(call)} - regions:
                regions |= new
                self._open()
            rows = call.node.shape[0] if call.node.shape else 1
            is_stack = has_batch and is_of_members(call.domain, *call.inputs)
            self._place(call, rows is None or (rows > 1 and not has_batch) or is_stack, is_stack)

    def _open(self) -> None:
        self.before: list[Call[Value]] = []
        self.rows: list[Call[Value]] = []
        self.after: list[Call[Value]] = []
        self.made_in_rows: set[Value] = set()
        self.made_after: set[Value] = set()
        self.moved = 0
        self.parts += [(Order.SERIAL, self.before), (Order.ROWS, self.rows)]
        self.parts.append((Order.SERIAL, self.after))

    def _place(self, call: Call[Value], has_rows: bool, is_stack: bool) -> None:
        touched = {x.base for x in (*call.inputs, *call.operands, *call.outputs)}
        whole = needed_whole(call) if has_rows else None
        is_late = touched & self.made_after or (is_stack and whole and whole & self.made_in_rows)
        if self.moved >= MAX_MOVED_CALLS or (whole is not None and is_late):
            self._open()
        made = [x.base for x in call.outputs]
        if whole is not None and not whole & self.made_in_rows:
            self.rows.append(call)
            self.made_in_rows.update(made)
            return
        self.moved += bool(self.rows) and any(x.ndim for x in touched)
        if touched & self.made_in_rows or touched & self.made_after:
            self.after.append(call)
            self.made_after.update(made)
        else:
            self.before.append(call)


def needed_whole(call: Call[Value]) -> set[Value] | None:
    """The buffers that one row needs all of, or `None` if the call is not local to rows."""
    node = call.node
    local = () if call.kind is Kind.MAP or not node.op.rows else node.op.rows(node)
    if call.kind is not Kind.MAP and not any(local):
        return None
    if not all(x.follows_rows for x in call.outputs):
        return None
    by_row = [*local[: len(call.inputs)]]
    by_row += (x.ndim == node.ndim and x.shape[0] != 1 for x in call.operands)
    return {
        x.base
        for x, is_by_row in zip((*call.inputs, *call.operands), by_row, strict=True)
        if not (is_by_row and x.follows_rows)
    }
