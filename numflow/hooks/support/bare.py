"""The bare session that hooks are given, and the state that it shares with the monitored one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pluggy

from numflow._memory import Array
from numflow.compiler.request import Request
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Node, Tensor
from numflow.runtime import requests
from numflow.runtime.engine import Engine
from numflow.runtime.session import Session, SessionDelegate, attach, delegate_of, engine_of


@dataclass
class MonitoredState:
    """What a monitored session knows about its training. `SessionStatus` shows it to hooks.

    Attributes:
        hooks: All of the session's hooks, in order.
        manager: The plugin manager that calls them.
        on_report: Passes reported metrics to the hooks.
        call_hooks: Calls a hookspec whose only argument is the session.
        after_restore: Tells the hooks of a restore.
        complete_calls: Finishes the calls of hooks that are under way.
        clean_up: What to call when the hooks have ended.
        ended: The draws of the training data that has run out.
        ended_at: The step at which training data last ran out.
        exhausted: The `StopIteration` by which a hook said that the training data has ended.
        last_request: The run that made the last step.
        last_feeds: The feeds of that run, or `None` if no step has been made.
        rewound: For each dataset that was rewound after that run, its position before the rewind.
        ran_at: In a graph with several tasks, about when each kind of step last began.
        is_closing: Whether the hooks are making their final firings, or are ending.
        is_callers_report: Whether the report under way comes from the caller, and not from a hook.
        is_about_best: Whether that report was made with the best weights in place of the last.
        fetched: What the caller has fetched in runs that do not train, for `while_stopped`.
    """

    hooks: list[Any] = field(default_factory=list)
    manager: pluggy.PluginManager | None = None
    on_report: Callable[[dict[str, Any]], None] = lambda metrics: None
    call_hooks: Callable[[str], object] = lambda spec: None
    after_restore: Callable[[], None] = lambda: None
    complete_calls: Callable[[], None] = lambda: None
    clean_up: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    ended: set[Node | None] = field(default_factory=set)
    ended_at: int | None = None
    exhausted: StopIteration | None = None
    last_request: Request | None = None
    last_feeds: dict[Tensor, Array] | None = None
    rewound: dict[Tensor, Any] = field(default_factory=dict)
    ran_at: dict[Request, int] = field(default_factory=dict)
    is_closing: bool = False
    is_callers_report: bool = False
    is_about_best: bool = False
    fetched: set[Node] = field(default_factory=set)


class StateTracker(SessionDelegate):
    """The delegate that keeps a `MonitoredState` true across rewinds and restores."""

    def __init__(self, engine: Engine, state: MonitoredState, by_hook: bool) -> None:
        self.engine, self.state, self.by_hook = engine, state, by_hook

    def before_rewind(self, draw: Tensor) -> None:
        position = draw.inputs[0]
        self.state.rewound.setdefault(position, self.engine.state.read(position))
        self.state.ended.discard(draw)

    def before_save(self) -> None:
        self.state.complete_calls()

    def after_restore(self, is_whole: bool) -> None:
        if is_whole:
            self.state.ended.clear()
            self.state.last_feeds, self.state.rewound = None, {}
        self.state.after_restore()

    def after_clear_stop(self) -> None:
        self.state.exhausted = None
        self.state.call_hooks("after_clear_stop")


class BareSession(Session):
    """A session over a monitored session's engine, whose runs call no hooks."""

    def __init__(self, engine: Engine, state: MonitoredState) -> None:
        attach(self, engine, StateTracker(engine, state, by_hook=True))

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Passes `metrics` to the `on_metrics` of each hook."""
        if not isinstance(metrics, Mapping):
            raise InvalidArgumentError(f"report takes a dict of metrics, not {metrics!r}.")
        engine = engine_of(self)
        with engine.lock:
            if not engine.is_closed:
                state_of(self).on_report(dict(metrics))


def state_of(session: Session) -> MonitoredState:
    """The state behind `session`. It is blank if a hook is called by hand with a plain session."""
    delegate = delegate_of(session)
    return delegate.state if isinstance(delegate, StateTracker) else MonitoredState()


def has_stopped(session: Session) -> bool:
    """Whether a stop was requested, or training data ran out at the present step."""
    engine, state = engine_of(session), state_of(session)
    return bool(engine.stops.count or (state.ended and state.ended_at == engine.step))


def fetch_on_last_batch(session: Session, fetches: Any) -> Any:
    """Computes `fetches` on the batch and the feeds of the last step, and writes nothing."""
    engine, state = engine_of(session), state_of(session)
    request, nodes, feeds = requests.prepare(engine.graph, fetches, state.last_feeds, ())
    if not nodes:
        return fetches
    with engine.lock:
        engine.catch_up(nodes)
        positions = {counter: session.get(counter) for counter in state.rewound}
        try:
            engine.state.store(state.rewound)
            results = dry_run(engine, request.fetches, feeds)
        finally:
            engine.state.store(positions)
    return requests.shape_results(fetches, nodes, results)


def dry_run(engine: Engine, fetches: tuple[Tensor, ...], feeds: dict[Tensor, Array]) -> list[Any]:
    """Computes `fetches` in a run that writes nothing and repeats the last draws.

    If `feeds` has only a part of a batch that the fetches need, the dataset gives the whole batch.
    """
    while fetches:
        run = engine.plans.prepare(Request(engine.graph, fetches, (), tuple(feeds), dry=True))
        if not (partial := {x for batch in run.effects.mixed for x in batch.fed}):
            return engine.execute(run, list(feeds.values()))
        feeds = {x: array for x, array in feeds.items() if x not in partial}
    return []
