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


class _FetchSet:
    """The tensors that hooks add to one run, and how that run is made.

    Attributes:
        own: The run with just these fetches, once it has one.
        places: The positions of the fetches among those of the shared plan.
        seconds: The time spent in the shared plan.
    """

    __slots__ = ("own", "places", "seconds")

    def __init__(self) -> None:
        self.own: PreparedRun | None = None
        self.places: list[int] = []
        self.seconds = 0.0


class FetchPlans:
    """The plans for one request together with hooks' fetches. `PreparedRun.derive` keeps it."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._sets: dict[Fetches, _FetchSet] = {}
        self._places: dict[Tensor, int | None] = {}  # `None` for a tensor that cannot be shared.
        self._shared: Fetches = ()
        self._shared_run: PreparedRun | None = None
        self._pruned: Pruned | None = None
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

        `expected` gives tensors that hooks are likely to ask for in other runs.
        """
        found = self._sets.get(fetches) or self._add(fetches, expected)
        if found.own is not None and found.own.is_current:
            return execute(plans.refresh(found.own), *arguments)
        if self._pruned is None or not (found.places and self._may_share):
            found.own = plans.extend(base, fetches, ())
            return execute(found.own, *arguments)
        if self._shared_run is None or not self._shared_run.is_current:
            self._shared_run = plans.extend(base, self._shared, ())
        is_warm, start = self._shared_run.executable is not None, time.perf_counter()
        try:
            values = execute(plans.refresh(self._shared_run), *arguments)
        except (InvalidArgumentError, ResourceExhaustedError):
            # A failed run changes nothing, and the fault may be in a tensor that nobody asked for.
            found.own = plans.extend(base, fetches, ())
            values, self._may_share = execute(found.own, *arguments), False
            return values
        found.seconds += time.perf_counter() - start if is_warm else 0.0
        if found.seconds > _SECONDS_FOR_EACH_NODE * len(self._pruned.nodes):
            found.own, found.seconds = plans.extend(base, fetches, ()), 0.0
        return _selected(values, len(self._request.fetches), found.places)

    def _add(self, fetches: Fetches, expected: Callable[[], Iterable[Tensor]]) -> _FetchSet:
        if len(self._sets) == _MAX_SETS:
            self._sets = {key: x for key, x in self._sets.items() if x.own and x.own.is_current}
        found = self._sets[fetches] = _FetchSet()
        if self._pruned is None and len(self._sets) > _FIRST_SETS:
            self._pruned = Pruned(self._request)
            self._may_share = not _has_lasting_effects(self._pruned)
            self._share([*(x for earlier in self._sets for x in earlier), *expected()])
        if self._pruned is not None:
            self._share(fetches)
            places = [self._places.get(x) for x in fetches]
            found.places = [] if None in places else [x for x in places if x is not None]
        return found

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
