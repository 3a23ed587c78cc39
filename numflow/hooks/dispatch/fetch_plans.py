"""Chooses the plan for a run to which the due hooks have added fetches.

Each set of fetches could have a plan of its own, but hooks with different periods are due in very
many combinations. So beyond the first few, sets share one plan, which computes the fetches of all
of them. A set gets its own plan once it has spent several times as long in the shared plan as
compiling would take. Fetches change no bit of any result, so the choice affects only the time.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.errors import InvalidArgumentError, ResourceExhaustedError
from numflow.graph.core import Tensor
from numflow.graph.op import Effect, Kind
from numflow.graph.walk import ancestors
from numflow.ops import sources
from numflow.runtime.plan_cache import PlanCache
from numflow.runtime.prepared import PreparedRun

Fetches = tuple[Tensor, ...]

_FIRST_SETS = 4  # How many sets get their own plans at once.
_MAX_SETS, _MAX_SHARED = 4096, 512
_SECONDS_FOR_EACH_NODE = 2e-4  # About five times what compiling and linking take.
_IMPURE = Kind.EFFECT, Kind.HOST, Kind.CUSTOM


class FetchPlans:
    """The plans for one request together with hooks' fetches. `PreparedRun.derive` keeps it.

    Attributes:
        own_runs: The run for each set of fetches that has a plan of its own, unless it has expired.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self.own_runs: dict[Fetches, PreparedRun] = {}
        self._seconds: dict[Fetches, float] = {}  # The time of each set in the shared plan.
        self._places: dict[Tensor, int | None] = {}  # `None` for a tensor that cannot be shared.
        self._shared: Fetches = ()
        self._shared_run: PreparedRun | None = None
        self._pruned: Pruned | None = None  # The request's nodes, once sharing has begun.
        self._may_share = True

    def execute(
        self,
        plans: PlanCache,
        base: PreparedRun,
        fetches: Fetches,
        expected: Callable[[], Iterable[Tensor]],
        execute: Callable[..., list[Any]],
        arguments: tuple[Any, ...],
    ) -> list[Any]:
        """Calls `execute(run, *arguments)`, and returns the values of `base` and of `fetches`.

        It is for a set that has no current run of its own. `expected` gives the tensors that hooks
        are likely to ask for in other runs.
        """
        if self._pruned is None and len(self.own_runs) >= _FIRST_SETS:
            self._pruned = Pruned(self._request)
            self._may_share = not _has_lasting_effects(self._pruned)
            self._share([*(x for earlier in self.own_runs for x in earlier), *expected()])
        if self._pruned is None or not self._may_share or not (places := self._find(fetches)):
            return execute(self._own_run(plans, base, fetches), *arguments)
        if self._shared_run is None or not self._shared_run.is_current:
            self._shared_run = plans.extend(base, self._shared, ())
        is_warm, start = self._shared_run.executable is not None, time.perf_counter()
        try:
            values = execute(plans.refresh(self._shared_run), *arguments)
        except (InvalidArgumentError, ResourceExhaustedError):
            # A failed run changes nothing, and the fault may be in a tensor that nobody asked for.
            values = execute(self._own_run(plans, base, fetches), *arguments)
            self._may_share = False
            return values
        if is_warm:
            if len(self._seconds) >= _MAX_SETS:
                self._seconds.clear()
            self._seconds[fetches] = self._seconds.get(fetches, 0) + time.perf_counter() - start
            if self._seconds[fetches] > _SECONDS_FOR_EACH_NODE * len(self._pruned.nodes):
                self._own_run(plans, base, fetches)
        return _selected(values, len(self._request.fetches), places)

    def _own_run(self, plans: PlanCache, base: PreparedRun, fetches: Fetches) -> PreparedRun:
        if len(self.own_runs) >= _MAX_SETS:
            self.own_runs = {key: run for key, run in self.own_runs.items() if run.is_current}
        self._seconds.pop(fetches, None)
        run = self.own_runs[fetches] = plans.extend(base, fetches, ())
        return run

    def _find(self, fetches: Fetches) -> list[Any]:
        """The positions of `fetches` in the shared plan; none if it cannot have all of them."""
        if None in (places := list(map(self._places.get, fetches))):
            self._share(fetches)
            places = list(map(self._places.get, fetches))
        return [] if None in places else places

    def _share(self, tensors: Iterable[Tensor]) -> None:
        """Adds to the shared plan those of `tensors` that have no effect, and need no new input."""
        assert self._pruned is not None
        pruned, before = self._pruned, self._shared
        unseen = [x for x in dict.fromkeys(tensors) if x not in self._places]
        known = {*pruned.running, *pruned.fed} if unseen else set()
        for x in unseen:
            if len(self._shared) < _MAX_SHARED:
                new = set(ancestors([x], lambda n: () if n in known else pruned.needs(n))) - known
                is_pure = not any(n.op.kind in _IMPURE or n.op is sources.PLACEHOLDER for n in new)
                self._places[x] = len(self._shared) if is_pure else None
                self._shared += (x,) if is_pure else ()
        if self._shared is not before:
            self._shared_run = None


def _has_lasting_effects(run: Pruned) -> bool:
    """Whether a run has host ops that a failure does not undo. Those of streams are undone."""
    streams = {x.attrs["path"] for x in run.nodes if x.op.effect is Effect.DRAW}
    paths = {x.attrs["resource"] for x in run.nodes if x.op.kind is Kind.HOST}
    return bool(paths - streams)


def _selected(values: list[Any], own: int, places: Sequence[int]) -> list[Any]:
    """The first `own` of `values`, and those at `places` after them. No array is given twice."""
    chosen = [values[own + place] for place in places]
    return values[:own] + ([x.copy() for x in chosen] if len({*places}) < len(places) else chosen)
