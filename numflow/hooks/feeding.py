"""Hooks that feed values to runs, and that fetch values when the session ends."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from numflow._memory import Array
from numflow.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError
from numflow.graph.core import Graph, Tensor
from numflow.graph.walk import explain
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.hooks.spec import Hook
from numflow.hooks.support import lookup
from numflow.hooks.support.status import GraphStatus, SessionStatus
from numflow.runtime import requests
from numflow.runtime.session import Session

_Run = tuple[tuple[Any, ...], ...]  # What tells runs apart: their fetches, targets and feeds.


class FeedFn(Hook):
    """Feeds each run the dict that `feed_fn()` returns. `StopIteration` is the end of the data.

    Feeds that training depends on are used up only by training runs. Other runs see the last ones,
    unless the caller feeds its own. Such a run is refused if it has already been made on this
    batch, or if the caller feeds only a part of the batch. Scalars do not count as a batch.
    Any other feeds are used up by each run, unless it only fetches values that do not need them.
    """

    declares_all_metrics = True

    def __init__(self, feed_fn: Callable[[], Mapping[Any, Any]]) -> None:
        if not callable(feed_fn):
            raise InvalidArgumentError(f"FeedFn takes a function, not {feed_fn!r}.")
        self.feed_fn = feed_fn

    def begin(self, graph: Graph) -> None:
        self._feeds: dict[Tensor, Array] = {}
        self._is_used_up = True
        self._readers: set[_Run] = set()  # The runs that have read this batch, without training.
        self._reader: _Run | None = None  # The current run, if it is such a run.

    def before_session_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        graph, self._reader = run_context.session.graph, None
        if not run_context.takes_batch:
            return None
        consumes, known = self._consumes_feeds(run_context), self._feeds.keys()
        if self._is_used_up and consumes:
            self._feeds = requests.values_for(graph, self._next_feeds(run_context))
            self._is_used_up = False
            consumes = self._feeds.keys() == known or self._consumes_feeds(run_context)
        if consumes:
            return SessionRunArgs(feeds=self._feeds)
        own = dict.fromkeys(requests.find(graph, x) for x in run_context.args.feeds or ())
        self._check_rereading(run_context, own)
        return SessionRunArgs(feeds={x: a for x, a in self._feeds.items() if x not in own})

    def after_session_run(
        self, run_context: SessionRunContext, run_result: SessionRunResult
    ) -> None:
        if run_context.takes_batch and self._consumes_feeds(run_context):
            self._is_used_up = True
            self._readers.clear()
        elif self._reader:
            self._readers.add(self._reader)

    def __getstate__(self) -> dict[str, Any]:
        return {"feed_fn": self.feed_fn}

    def _consumes_feeds(self, run_context: SessionRunContext) -> bool:
        """Whether the run uses up the current feeds, so that the next run needs new ones."""
        if run_context.trains or not self._feeds:
            return True
        if self._feeds_training(run_context):
            return False
        # A fetch that needs none of the feeds, such as a metric's value, leaves them for later.
        return run_context.args.fetches is None or bool(self._callers_run(run_context)[1])

    def _feeds_training(self, run_context: SessionRunContext) -> bool:
        return GraphStatus(run_context.session.graph).training_depends_on(list(self._feeds))

    def _callers_run(self, run_context: SessionRunContext) -> tuple[_Run, list[Tensor]]:
        """The caller's run with the hook's feeds added, and those of them that it needs."""
        session, args = run_context.session, run_context.args
        _, fetches, targets = requests.find_parts(session.graph, args.fetches, args.targets)
        own = (requests.find(session.graph, x) for x in args.feeds or ())
        fed = tuple(dict.fromkeys([*own, *self._feeds]))
        needed = SessionStatus(session).feeds_used(fetches, fed, targets=targets)
        return (fetches, targets, fed), [x for x in self._feeds if x in needed]

    def _next_feeds(self, run_context: SessionRunContext) -> Mapping[Any, Any]:
        """Calls `feed_fn`. The end of data that training does not need is an error in training."""
        try:
            return self.feed_fn()
        except StopIteration:
            if self._feeds and run_context.trains and not self._feeds_training(run_context):
                complaint = "has no value left from its FeedFn, and training does not depend on it"
                raise OutOfRangeError(explain(next(iter(self._feeds)), complaint)) from None
            raise

    def _check_rereading(self, run_context: SessionRunContext, own: dict[Any, None]) -> None:
        """Refuses a run that does not train, if the last batch would give it wrong results.

        Such a run cannot have a new batch, since calling `feed_fn` early could change training.
        """
        run, needed = self._callers_run(run_context)
        batch = [x for x in needed if x.ndim]
        if not (unfed := ", ".join(repr(x.name) for x in batch if x not in own)):
            return
        if not own.keys().isdisjoint(batch):
            raise InvalidArgumentError(
                "This run is fed only a part of a batch, and the rows from FeedFn are other ones. "
                f"Feed {unfed} too."
            )
        if run in self._readers:
            raise FailedPreconditionError(
                "This run does not train, so FeedFn would give it the same batch as last time. "
                f"Feed {unfed} yourself."
            )
        self._reader = run


class FinalOps(Hook):
    """Runs `fetches` once, when the session ends cleanly.

    Attributes:
        values: The values of `fetches` once the session has ended, and `None` before.
    """

    declares_all_metrics = True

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
