"""A prepared run: what a session has worked out about one kind of run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from numflow.compiler.bind.binding import Sizes
from numflow.compiler.instance import PlanInstance
from numflow.compiler.passes.partial_feeds import MixedBatch, mixed_batches
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.passes.split_host import Part
from numflow.compiler.request import Request
from numflow.graph.core import Node, Tensor
from numflow.ops.stateful import state
from numflow.runtime.executable import Executable

V = TypeVar("V")


class RunEffects(NamedTuple):
    """What a run reads and changes, found without compiling it.

    Attributes:
        trains: Whether the run trains. Updating a metric is not training.
        advance: The most that the run adds to the global step, or `None` if that is not known.
        conditions: The predicates of its writes to the step, if every such write has one.
        draws: The draws that it reads, of datasets and of random ops.
        advancing: The draws whose own counters it advances.
        fed: The feeds that it needs.
        mixed: The batches that it reads partly from feeds and partly from their dataset.
    """

    trains: bool
    advance: int | None
    conditions: tuple[Tensor, ...]
    draws: frozenset[Node]
    advancing: frozenset[Node] = frozenset()
    fed: frozenset[Node] = frozenset()
    mixed: tuple[MixedBatch, ...] = ()


class PreparedRun:
    """A request, with everything that has been derived from it so far.

    A `PlanCache` gives one object for all equal requests and fills it as it is used. Holding the
    object saves hashing the request and looking it up for each run.

    Attributes:
        is_current: False once the cache has dropped the object, for example because the graph has
            grown. It can still be run, but `PlanCache.refresh` gives its replacement.
        last_used: The cache's clock at the latest use.
        parts: The native runs and host ops that it is split into; empty if it is one native run.
        plan: The compiled plan of a native run.
        executable: The plan as linked for the latest run, whose feeds had `feed_shapes`.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.is_current, self.last_used = True, 0
        self.parts: list[Part] | None = None
        self.plan: PlanInstance | None = None
        self.executable: Executable | None = None
        self.feed_shapes: list[Sizes] = []
        self._derived: dict[Callable[[Request], Any], Any] = {}

    @functools.cached_property
    def pruned(self) -> Pruned:
        return Pruned(self.request)

    @functools.cached_property
    def effects(self) -> RunEffects:
        pruned = self.pruned
        steps = pruned.writes.get(self.request.graph.global_step, [])
        conditions = tuple(x for write in steps for x in write.inputs[2:])
        return RunEffects(
            pruned.trains,
            pruned.advance,
            conditions if len(conditions) == len(steps) else (),
            frozenset(node for node in pruned.nodes if node.op is state.DRAW),
            frozenset(pruned.advancing),
            frozenset(pruned.fed.keys() & pruned.nodes),
            tuple(mixed_batches(pruned)),
        )

    def derive(self, function: Callable[[Request], V]) -> V:
        """Returns `function(self.request)`, which is computed only once."""
        try:
            value: V = self._derived[function]
        except KeyError:
            value = self._derived[function] = function(self.request)
        return value

    def expire(self) -> None:
        """Marks the object as dropped from its cache, and frees what was compiled for it."""
        self.is_current = False
        self.parts = self.plan = self.executable = None
