"""A session's bounded caches of prepared runs and of linked executables."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from numflow._memory import Array
from numflow.compiler import store
from numflow.compiler.instance import PlanInstance
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.passes.split_host import Part, cut
from numflow.compiler.request import Request
from numflow.declarations.freezing import Freezing
from numflow.declarations.readers import Readers
from numflow.declarations.resources import Resources
from numflow.declarations.training_ops import TrainingOps
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Node, Tensor
from numflow.graph.walk import explain
from numflow.runtime.additions.joining import can_add
from numflow.runtime.executable import Executable
from numflow.runtime.host import host_ops
from numflow.runtime.prepared import PreparedRun
from numflow.runtime.session_state import SessionState
from numflow.tracing.listing import NativePart

# The runs of a loop's cycle, each with the number of times that it repeats.
LoopRequests = tuple[tuple[Request, int], ...]
# Gives the checks to add to a run, from the run's nodes and a test of whether it may add a node.
Guard = Callable[[Sequence[Node], Callable[[Node], bool]], Iterable[Node]]

CACHE_ENTRIES = 64


class PlanCache:
    """Links requests' plans for one session, and keeps the most recently used results.

    The plans themselves come from `compiler/store.py`, which all sessions share.
    """

    def __init__(self, state: SessionState) -> None:
        self._state, self._graph, self._device = state, state.graph, state.device
        self._freezing = Freezing.of(state.graph)
        self._guards: list[Guard] = []
        self._runs: dict[Request, PreparedRun] = {}
        self._runs_by_node: dict[Node, PreparedRun] = {}
        self._executables: collections.OrderedDict[Hashable, Executable] = collections.OrderedDict()
        self._clock = 0  # Only `prepare` advances it, since only `prepare` drops a run.
        self._generation = 0

    def prepare(self, request: Request) -> PreparedRun:
        """Returns the one prepared run for all requests that equal `request`."""
        if (run := self._runs.get(request)) is None:
            if len(self._runs) >= CACHE_ENTRIES:
                self._drop(min(self._runs.values(), key=lambda run: run.last_used))
            run = self._runs[request] = PreparedRun(request)
        self._clock += 1
        run.last_used = self._clock
        return run

    def prepare_node(self, node: Node) -> PreparedRun:
        """Returns the prepared run of one node of the graph, without feeds."""
        if (run := self._runs_by_node.get(node)) is None:
            fetches, targets = ((node,), ()) if isinstance(node, Tensor) else ((), (node,))
            run = self._runs_by_node[node] = self.prepare(Request(self._graph, fetches, targets))
        run.last_used = self._clock
        return run

    def refresh(self, run: PreparedRun) -> PreparedRun:
        """Returns `run` or, if the cache has dropped it, its replacement. This counts as a use."""
        if not run.is_current:
            return self.prepare(run.request)
        run.last_used = self._clock
        return run

    def extend(
        self, run: PreparedRun, fetches: tuple[Tensor, ...], targets: tuple[Node, ...]
    ) -> PreparedRun:
        """Returns `run` with a hook's `fetches` and `targets` after its own."""
        request = run.request
        return self.prepare(
            request._replace(
                fetches=request.fetches + fetches,
                targets=request.targets + targets,
                own=request.own or (len(request.fetches), len(request.targets)),
            )
        )

    def parts(self, run: PreparedRun) -> list[Part]:
        """Returns a run's host ops and the native runs between them; none if it has no host op."""
        if run.parts is None:
            has_host_ops = bool(Resources.of(self._graph).by_path)
            run.parts = cut(self._checked(run), host_ops.waits) if has_host_ops else []
        return run.parts

    def preview(self, request: Request) -> list[NativePart | Node]:
        """Returns the plans and host ops that a run would have, in order, and records nothing."""
        run = PreparedRun(request)
        for batch in run.effects.mixed:
            raise batch.error()
        request = self._guarded(run)
        found: list[NativePart | Node] = []
        for native, _, calls, _ in cut(request, host_ops.waits) or [Part(request, frozenset(), ())]:
            if native:
                plan = store.plan_for(Pruned(native), self._device.offers)
                found.append(NativePart(plan, native.feeds))
            found += calls
        return found

    def run_natively(self, run: PreparedRun, arrays: Sequence[Array]) -> list[Any]:
        """Runs a current prepared run that has no host ops, and returns what it fetches."""
        shapes = [array.shape for array in arrays]
        if run.executable is None or shapes != run.feed_shapes:
            executable = self.executable(((run.request, 1),), arrays)
            run.executable, run.feed_shapes = executable, shapes
        return run.executable.run(arrays)

    def executable(
        self, requests: LoopRequests, arrays: Sequence[Array], timed: bool = False
    ) -> Executable:
        """Returns the runs of `requests`, linked for the shapes of the feeds `arrays`."""
        shapes = tuple([array.shape for array in arrays]) if arrays else ()
        key = requests, shapes, timed
        if (executable := self._executables.get(key)) is not None:
            self._executables.move_to_end(key)
        else:
            plans = [(self._plan(self.prepare(request)), repeat) for request, repeat in requests]
            executable = Executable(self._device, plans, requests[0][0].feeds, shapes, timed)
            self._executables[key] = executable
            if len(self._executables) > CACHE_ENTRIES:
                self._executables.popitem(last=False)
        if self._device.generation != self._generation:
            # The device has a larger arena now, and the other executables keep the old one alive.
            self._generation = self._device.generation
            self._executables = collections.OrderedDict({key: executable})
            for run in self._runs.values():
                run.executable = None
        return executable

    def add_guard(self, guard: Guard) -> None:
        """Makes `guard` add its checks to every later run that may write variables."""
        if guard not in self._guards:
            self._guards.append(guard)
            self.clear()

    def clear(self) -> None:
        for run in self._runs.values():
            run.expire()
        for cache in self._runs, self._runs_by_node, self._executables:
            cache.clear()

    def _drop(self, run: PreparedRun) -> None:
        run.expire()
        del self._runs[run.request]
        self._runs_by_node = {x: run for x, run in self._runs_by_node.items() if run.is_current}

    def _plan(self, run: PreparedRun) -> PlanInstance:
        if run.plan is None:
            request = self._checked(run)
            pruned = run.pruned if request is run.request else Pruned(request)
            run.plan = store.plan_for(pruned, self._device.offers)
        self._state.add_side_counters(run.plan.plan)
        return run.plan

    def _checked(self, run: PreparedRun) -> Request:
        """Returns the request with the guards' checks. Refuses one that feeds part of a batch."""
        request = run.request
        if request.feeds and Readers.of(self._graph).by_dataset and request.draws is None:
            for batch in run.effects.mixed:
                raise batch.error()
        for training in TrainingOps.of(self._graph).all if request.draws is None else ():
            if (rate := training.update.rate) in run.pruned.fed:
                complaint = "is an optimizer's rate; set lr_scale, or give it a placeholder to feed"
                raise InvalidArgumentError(explain(rate, complaint))
        if not request.dry:
            self._freezing.note_run(run.pruned.running)
        return self._guarded(run)

    def _guarded(self, run: PreparedRun) -> Request:
        """Adds the guards' checks, which may not bring in another feed, draw or host op."""
        request = run.request
        if not self._guards or request.dry or request.draws is not None:
            return request
        running, can_compute = run.pruned.running, functools.partial(can_add, run.pruned)
        checks = [check for guard in self._guards for check in guard(running, can_compute)]
        return request._replace(targets=(*request.targets, *checks))
