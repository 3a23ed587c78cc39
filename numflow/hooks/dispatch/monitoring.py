"""What a monitored session shares with the built-in hooks, through the session that they get."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from numflow.compiler.passes.lower import Request
from numflow.graph.node import Node
from numflow.hooks.dispatch.bare import BareSession, Training
from numflow.hooks.dispatch.updates import Updates
from numflow.runtime.engine import CACHE_ENTRIES
from numflow.runtime.session import Session


@dataclass
class Monitoring(Training):
    """The state of one monitored session, beyond that of its data.

    Attributes:
        hooks: All of the session's hooks, in order.
        last_request: The run that made the last monitored step.
        ran_at: For each kind of step in a graph with several tasks, about when it last began.
        ended_at: The step at which training data last ran out.
        is_callers_report: Whether the report under way comes from the caller, and not from a hook.
        is_about_best: Whether it was made while the best weights were in the place of the last.
        fetched: What the caller has fetched in runs that do not train, if `EarlyStopping` is used.
    """

    hooks: list[Any] = field(default_factory=list)
    last_request: Request | None = None
    ran_at: dict[Request, int] = field(default_factory=dict)
    ended_at: int | None = None
    is_callers_report: bool = False
    is_about_best: bool = False
    fetched: set[Node] = field(default_factory=set)
    _latest: tuple[Request | None, int, Updates | None] = None, 0, None
    _updates: dict[tuple[Request, int], Updates] = field(default_factory=dict)

    def updates(self, request: Request) -> Updates:
        latest, revision, found = self._latest
        if found is not None and request is latest and revision == request.graph._revision:
            return found  # A loop repeats its request, and hashing it is not free.
        key = request, request.graph._revision
        if (found := self._updates.get(key)) is None:
            if len(self._updates) >= CACHE_ENTRIES:
                self._updates.clear()
            found = self._updates[key] = Updates.of(request)
        self._latest = *key, found
        return found


def of(session: Session) -> Monitoring:
    """The state behind `session`. It is blank if a hook is called by hand with a plain session."""
    if isinstance(session, BareSession) and isinstance(session._training, Monitoring):
        return session._training
    return Monitoring(lambda metrics: None)


def has_stopped(session: Session) -> bool:
    """Whether a stop was requested, or training data ran out at the present step."""
    engine, state = session._engine, of(session)
    return bool(engine.stop_requests or (state.ended and state.ended_at == engine.step))
