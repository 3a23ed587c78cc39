"""Hooks that put values into runs, and take them out at the end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from numflow._memory import Array
from numflow.errors import InvalidArgumentError
from numflow.graph.graph import Graph
from numflow.graph.tensor import Tensor
from numflow.hooks import lookup
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.hooks.spec import Hook
from numflow.runtime import requests
from numflow.runtime.session import Session


class FeedFn(Hook):
    """Feeds each run the dict that `feed_fn()` returns. `StopIteration` is the end of the data.

    As with a dataset, feeds that training depends on are used up only by training runs. Other runs
    see the last ones, unless the caller feeds its own.
    """

    def __init__(self, feed_fn: Callable[[], Mapping[Any, Any]]) -> None:
        if not callable(feed_fn):
            raise InvalidArgumentError(f"FeedFn takes a function, not {feed_fn!r}.")
        self.feed_fn = feed_fn

    def begin(self, graph: Graph) -> None:
        self._feeds: dict[Tensor, Array] = {}
        self._is_used_up = True

    def before_session_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        graph = run_context.session.graph
        is_new_due = run_context._survey.trains or graph._trained.isdisjoint(self._feeds)
        if self._is_used_up and is_new_due:
            self._feeds = requests.values_for(graph, self.feed_fn())
            self._is_used_up = False
        if run_context._survey.trains or graph._trained.isdisjoint(self._feeds):
            return SessionRunArgs(feeds=self._feeds)
        own = {requests.find(graph, x) for x in run_context.args.feeds or ()}
        return SessionRunArgs(feeds={x: a for x, a in self._feeds.items() if x not in own})

    def after_session_run(
        self, run_context: SessionRunContext, run_result: SessionRunResult
    ) -> None:
        if run_context._survey.trains or run_context.session.graph._trained.isdisjoint(self._feeds):
            self._is_used_up = True

    def __getstate__(self) -> dict[str, Any]:
        return {"feed_fn": self.feed_fn}


class FinalOps(Hook):
    """Runs `fetches` once, when the session ends cleanly.

    Attributes:
        values: Their values after that, and `None` before.
    """

    def __init__(self, fetches: Any, feeds: Mapping[Any, Any] | None = None) -> None:
        self.fetches, self.feeds = fetches, feeds
        self.values: Any = None

    def begin(self, graph: Graph) -> None:
        self.values = None
        requests.prepare(graph, self.fetches, self.feeds, ())  # Fail now, and not after training.

    def end(self, session: Session) -> None:
        self.values = session.run(self.fetches, self.feeds)

    def __getstate__(self) -> dict[str, Any]:
        given = {
            "fetches": lookup.as_names(self.fetches),
            "feeds": lookup.keys_as_names(self.feeds),
        }
        return vars(self) | given
