"""Lets `x.at[...]` work in the memory of `x`, where nothing needs the old values afterwards.

An update is two calls: a copy of `x`, and a scatter into the copy. This pass drops the copy if `x`
is a temporary that is not used again, or a loop's carry that next receives the result.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from numflow.compiler.kernel import IDENTITY
from numflow.compiler.plan import Call, Stage, Value
from numflow.graph.op import Kind
from numflow.ops.control import scan_nodes
from numflow.ops.math import scalars
from numflow.ops.shape.updates import UPDATE

_Scope = tuple[Stage[Value], ...]  # The loops and the stages with predicates that a call is in.


def _walk(stages: Iterable[Stage[Value]], outer: _Scope) -> Iterator[tuple[Call[Value], _Scope]]:
    for stage in stages:
        scope = (*outer, stage) if stage.when or stage.over is not None else outer
        for part in stage.body:
            yield from _walk([part], scope) if isinstance(part, Stage) else [(part, scope)]


def _flags(stages: Iterable[Call[Value] | Stage[Value]]) -> Iterator[Value]:
    for stage in stages:
        if isinstance(stage, Stage):
            yield from (*(flag for flag, _ in stage.when), *_flags(stage.body))


def _copies(call: Call[Value], source: Value, target: Value) -> bool:
    """Whether `call` does nothing but copy all of `source` to `target`."""
    functions = [step.function for step in call.formula.instructions]
    is_copy = call.kind is Kind.MAP and (
        call.formula == IDENTITY or functions == [scalars.COPY.name]
    )
    return is_copy and call.operands == (source,) and call.outputs == (target,)


def update_in_place(
    stages: Sequence[Stage[Value]], fetches: Sequence[Value]
) -> tuple[Stage[Value], ...]:
    """`stages` without needless copies. An update in place gets the `base` of what it updates."""
    placed = list(_walk(stages, ()))
    scatters = [i for i, (c, _) in enumerate(placed) if c.kind is Kind.SCATTER]
    if not (scatters := [i for i in scatters if placed[i][0].node.op is UPDATE]):
        return tuple(stages)
    uses: dict[Value, list[int]] = collections.defaultdict(list)  # In the order that they run.
    for i, (call, _) in enumerate(placed):
        for x in _arrays(call):
            uses[x.base].append(i)
    kept = {x.base for x in (*fetches, *_flags(stages))}
    homes: dict[Value, Value] = {}
    dropped: set[Call[Value]] = set()
    for i in scatters:
        new, scope = placed[i][0].node, placed[i][1]
        old, first = new.inputs[2], uses[new][0]
        home = homes.get(old, old)
        later = [j for j in uses[old] if j >= i]
        if old.base is not old or old in kept or not _copies(placed[first][0], old, new):
            continue
        if home.op is scan_nodes.CARRY and placed[uses[home][0]][1] != scope:
            # The body may leave anything in the carry, if it ends by storing the next value.
            inside = [j for j in uses[home] if j >= i and placed[j][1][: len(scope)] == scope]
            if len(inside) != 1 or (old is not home and later):
                continue
            last, last_scope = placed[inside[0]]
            if last_scope != scope or any(x.base is home for x in (*last.inputs, *last.operands)):
                continue
            if _copies(last, new, home):
                dropped.add(last)
            elif max(uses[new]) >= inside[0]:
                continue
        elif later or old.op.kind in (Kind.SOURCE, Kind.LOOP) or placed[uses[old][0]][1] != scope:
            continue
        homes[new] = home
        dropped.add(placed[first][0])
    for x in *fetches, *_flags(stages), *(x for c, _ in placed for x in _arrays(c)):
        while True:  # Through the chain of views that leads to the memory.
            x.base = homes.get(x.base, x.base)
            if not x.op.view:
                break
            x = x.inputs[0]
    return tuple(_without(stage, dropped) for stage in stages)


def _arrays(call: Call[Value]) -> tuple[Value, ...]:
    return *call.inputs, *call.operands, *call.outputs


def _without(stage: Stage[Value], dropped: set[Call[Value]]) -> Stage[Value]:
    parts = (part for part in stage.body if part not in dropped)
    body = (_without(part, dropped) if isinstance(part, Stage) else part for part in parts)
    return dataclasses.replace(stage, body=tuple(body))
