"""The plans and bindings that all sessions of the process share.

A sweep builds one graph again and again, with other rates, seeds and data. Only the first of them
is compiled and bound. The store holds plain data, and drops what has gone unused for longest.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from numflow import _system
from numflow.compiler.bind.binding import Binding, Sizes
from numflow.compiler.instance import PlanInstance
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.passes.scans import refuse_insiders
from numflow.compiler.pipeline import compile_pruned
from numflow.compiler.plan import Offered, Plan, Value
from numflow.compiler.structure import structure_of
from numflow.graph import shapes
from numflow.graph.core import Tensor
from numflow.graph.op import Kind

# The limit on the sum of the entries' weights. A unit stands for a few hundred bytes.
CAPACITY = 100_000
_CALL_WEIGHT = 6
_KEPT_PART = 0.9  # A full store makes room for many entries at once, so that it is rarely sorted.


@dataclass(slots=True)
class _Entry:
    content: Any
    weight: int
    last_used: int


class _Entries(dict[Hashable, _Entry]):
    load = 0  # At least the sum of the weights.

    def drop_oldest(self, most_left: float) -> None:
        self.load = sum(entry.weight for entry in self.values())
        for key, entry in sorted(self.items(), key=lambda item: item[1].last_used):
            if self.load <= most_left:
                break
            del self[key]
            self.load -= entry.weight


_entries = _Entries()
_shared: weakref.WeakSet[Plan] = weakref.WeakSet()  # The plans that are known to be plain data.
_clock = itertools.count()
_lock = threading.RLock()  # Only changes take it. Two threads may both compile a new plan.
_system.on_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def plan_for(run: Pruned, offers: Callable[[Value], Offered]) -> PlanInstance:
    """The plan for `run`, which is compiled only if the store has none of its structure.

    `offers` is the device's method of that name. A stored plan is used only if the device gives
    the answers that the plan was compiled with.
    """
    refuse_insiders(run.request)
    structure, nodes = structure_of(run), tuple(run.numbers)
    key = structure, getattr(offers, "__func__", None)  # Each back end has an entry of its own.
    if structure is not None and (found := _get(key)):
        plan, answers = found
        if all(offers(question) == answer for question, answer in answers):
            return PlanInstance(plan, nodes)
    asked: list[tuple[Value, Offered]] = []

    def ask(node: Tensor) -> Offered:
        question = _detached(node, tuple(_detached(x) for x in node.inputs))
        asked.append((question, offers(question)))
        return asked[-1][1]

    plan = compile_pruned(run, ask)
    if structure is not None:
        _shared.update(filter(None, [plan, plan.prelude]))
        _put(key, (plan, asked), len(nodes) + _weight(plan))
    return PlanInstance(plan, nodes)


def binding_for(plan: Plan, feeds: Sequence[Sizes], batch_sizes: Sizes) -> Binding:
    """The binding of `plan` for these sizes, which is made only if the store has none."""
    key = plan, tuple(feeds), batch_sizes
    binding: Binding | None = _get(key)
    if binding is None:
        binding = Binding(plan, feeds, batch_sizes)
        # A user's shape rule may give another answer next time.
        if plan in _shared and not any(x.op.kind is Kind.CUSTOM for x in plan.shaped):
            _put(key, binding, _weight(plan))
    return binding


def clear() -> None:
    """Empties the store. Open sessions keep the plans that they have."""
    with _lock:
        _entries.drop_oldest(0)


def _get(key: Hashable) -> Any:
    if (entry := _entries.get(key)) is None:
        return None
    entry.last_used = next(_clock)
    return entry.content


def _put(key: Hashable, content: object, weight: int) -> None:
    if weight > CAPACITY:
        return
    with _lock:
        if _entries.load + weight > CAPACITY:
            _entries.drop_oldest(min(CAPACITY - weight, CAPACITY * _KEPT_PART))
        _entries.load += weight
        _entries[key] = _Entry(content, weight, next(_clock))


def _weight(plan: Plan) -> int:
    calls = [call for stage in plan.stages for call in stage.calls()]
    return _CALL_WEIGHT * (1 + len(calls)) + sum(len(call.sources) for call in calls)


def _detached(x: Tensor, inputs: tuple[Value, ...] = ()) -> Value:
    """What a device may know of a node when it is asked for a kernel, as plain data."""
    strides = shapes.row_major(x.shape)
    value = Value(x.op, x.attrs, x.dtype, x.shape, 0, strides, dense=True, follows_rows=True)
    value.base, value.inputs = value, inputs
    return value
