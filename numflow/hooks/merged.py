"""One run that serves the caller and every hook that is due."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numflow._memory import Array
from numflow.compiler.lower import Request
from numflow.errors import InvalidArgumentError
from numflow.graph.node import Node, explain
from numflow.graph.tensor import Tensor
from numflow.hooks.registered import Registered
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.runtime import options, requests

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions


class MergedRun:
    """Asks each of `hooks` what it adds to the caller's `request`, whose fetches stay first."""

    def __init__(
        self,
        hooks: Sequence[Registered],
        context: SessionRunContext,
        request: Request,
        feeds: dict[Tensor, Array],
        metadata: RunMetadata | None,
    ) -> None:
        self.request, self.metadata, self._context = request, metadata, context
        self.feeds: dict[Tensor, Array] = {}
        self._feeders: dict[Tensor, str] = {}
        self._options = [] if context.args.options is None else [context.args.options]
        self._own = len(request.fetches)
        self._asked = [(hook, *self._ask(hook)) for hook in hooks]
        if self.feeds:
            self._feed(feeds, "the caller")
            self.request = self.request._replace(feeds=tuple(self.feeds))
        else:
            self.feeds = feeds
        self.options: RunOptions | None = options.merge(self._options) if self._options else None
        if metadata is None and any(wants for *_, wants in self._asked):
            self.metadata = options.new_metadata()

    def hand_out(self, results: list[Any]) -> None:
        """Calls each hook's `after_session_run` with its own part of `results`."""
        remaining = itertools.islice(results, self._own, None)
        for hook, fetches, nodes, wants_metadata in self._asked:
            values = [next(remaining) for node in nodes if isinstance(node, Tensor)]
            result = SessionRunResult(
                None if fetches is None else requests.shape_results(fetches, nodes, values),
                self.metadata if wants_metadata else None,
                self.options,
            )
            hook.call("after_session_run", run_context=self._context, run_result=result)

    def _ask(self, hook: Registered) -> tuple[Any, tuple[Node, ...], bool]:
        """The hook's fetches, as it gave them and as nodes, and whether it wants metadata."""
        args = hook.call("before_session_run", run_context=self._context)
        if args is None:
            return None, (), False
        if not isinstance(args, SessionRunArgs):
            raise InvalidArgumentError(
                f"before_session_run of the hook {hook.name} gave {args!r}, not SessionRunArgs."
            )
        graph, fetches, targets, fed, *_ = self.request
        try:
            added, nodes, feeds = requests.prepare(graph, args.fetches, args.feeds, args.targets)
            if args.options is not None:
                options.check(args.options)
                self._options.append(args.options)
        except Exception as error:
            error.add_note(f"  asked for by the hook {hook.name}")
            raise
        self.request = Request(graph, fetches + added.fetches, targets + added.targets, fed)
        if feeds:
            self._feed(feeds, f"the hook {hook.name}")
        has_asked = options.asks_for_metadata(args.options)
        if args.want_metadata and not has_asked:
            self._options.append(options.full_trace())
        return args.fetches, nodes, has_asked or args.want_metadata

    def _feed(self, feeds: dict[Tensor, Array], feeder: str) -> None:
        for x, array in feeds.items():
            if x in self.feeds:
                first, second = sorted((self._feeders[x], feeder), key=lambda f: f != "the caller")
                raise InvalidArgumentError(explain(x, f"is fed by both {first} and {second}"))
            self.feeds[x], self._feeders[x] = array, feeder
