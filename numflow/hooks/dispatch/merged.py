"""One run that serves the caller and every hook that is due."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numflow._memory import Array
from numflow.compiler.passes.lower import Request
from numflow.errors import InvalidArgumentError
from numflow.graph.node import Node, explain
from numflow.graph.tensor import Tensor
from numflow.hooks.dispatch.adapter import Registered
from numflow.hooks.dispatch.bare import read_apart
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.runtime import options, requests

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions

_NONE = ()
# A hook, its fetches as given and as nodes, the request before it, and if it wants metadata.
_Asked = tuple[Registered, Any, tuple[Node, ...], Request, bool]


class MergedRun:
    """Asks each of `hooks` what it adds to the caller's `request`, whose fetches stay first."""

    _apart: list[Any] | None = None  # For each fetch: its value, if the run does not compute it.

    def __init__(
        self,
        hooks: Sequence[Registered],
        context: SessionRunContext,
        request: Request,
        feeds: dict[Tensor, Array],
        metadata: RunMetadata | None,
    ) -> None:
        request = context._survey.request or request
        self.request, self.feeds, self.metadata, self._context = request, feeds, metadata, context
        self.options: RunOptions | None = context.args.options
        if self.options is not None:  # Hooks get a copy.
            self.options = options.merge([self.options])
        self._feeders: dict[Tensor, str] = {}
        self._asked: list[_Asked] = []
        for hook in hooks:
            self._asked.append(self._ask(hook))
        if self._feeders:
            self._feed(feeds, "the caller")
            self.request = self.request._replace(feeds=tuple(self.feeds))
        may_mix = self.feeds and self.request.own and request.graph._readers
        if may_mix and context.session._engine.survey(self.request).mixed:
            self._keep_batches_whole(request)

    def hand_out(self, results: list[Any]) -> None:
        """Calls each hook's `after_session_run` with its own part of `results`."""
        if self._apart is not None:
            joined = iter(results)
            results = [next(joined) if x is None else x for x in self._apart]
        for hook, fetches, nodes, before, wants_metadata in self._asked:
            start = len(before.fetches)
            values = requests.shape_results(fetches, nodes, results[start:]) if nodes else fetches
            result = SessionRunResult(
                values, self.metadata if wants_metadata else None, self.options
            )
            hook.call("after_session_run", self._context, result)

    def _ask(self, hook: Registered) -> _Asked:
        args = hook.call("before_session_run", self._context)
        if args is None:
            return hook, None, (), self.request, False
        if not isinstance(args, SessionRunArgs):
            raise InvalidArgumentError(
                f"before_session_run of the hook {hook.name} gave {args!r}, not SessionRunArgs."
            )
        before, (earlier, fetched, request, nodes) = self.request, hook.last_asked
        try:
            # A hook that asks for one node again gets the same request, which the engine knows.
            if before is not earlier or args.fetches is not fetched or args.targets is not _NONE:
                graph, fetches, targets, fed = before[:4]
                own = before.own or (len(fetches), len(targets))
                nodes, tensors, others = requests.find_parts(graph, args.fetches, args.targets)
                request = Request(graph, fetches + tensors, targets + others, fed, own=own)
                if isinstance(args.fetches, Node) and args.targets is _NONE:
                    hook.last_asked = before, args.fetches, request, nodes
            self.request = request
            if args.feeds is not None:
                self._feed(requests.values_for(before.graph, args.feeds), f"the hook {hook.name}")
            has_options = args.options is not None or args.want_metadata
            wants_metadata = has_options and self._add_options(args)
            return hook, args.fetches, nodes, before, wants_metadata
        except Exception as error:
            error.add_note(f"  asked for by the hook {hook.name}")
            raise

    def _keep_batches_whole(self, callers: Request) -> None:
        """Takes out of the run each hook that would make it read a batch only partly from feeds.

        Such a hook's fetches are computed now, from the dataset's batch. Its targets are skipped.
        """
        engine, whole = self._context.session._engine, self.request
        engine.catch_up()
        self.request = callers._replace(feeds=whole.feeds, own=whole.own)
        if engine.survey(self.request).mixed:
            return  # The run will be refused.
        apart: list[Any] = [None] * len(callers.fetches)
        for before, after in itertools.pairwise([*(asked[3] for asked in self._asked), whole]):
            fetches = after.fetches[len(before.fetches) :]
            joined = self.request._replace(
                fetches=self.request.fetches + fetches,
                targets=self.request.targets + after.targets[len(before.targets) :],
            )
            if engine.survey(joined).mixed:
                apart += read_apart(engine, fetches, self.feeds)
            else:
                self.request = joined
                apart += [None] * len(fetches)
        self._apart = apart

    def _add_options(self, args: SessionRunArgs) -> bool:
        """Returns whether they ask for metadata."""
        self.options = options.merge(x for x in (self.options, args.options) if x is not None)
        has_asked = options.asks_for_metadata(args.options)
        if args.want_metadata and not has_asked:
            self.options = options.merge([self.options, options.full_trace()])
        if self.metadata is None and (has_asked or args.want_metadata):
            self.metadata = options.new_metadata()
        return has_asked or args.want_metadata

    def _feed(self, feeds: dict[Tensor, Array], feeder: str) -> None:
        if feeds and not self._feeders:
            self.feeds = {}  # The caller's come last.
        for x, array in feeds.items():
            if x in self.feeds:
                first, second = sorted((self._feeders[x], feeder), key=lambda f: f != "the caller")
                raise InvalidArgumentError(explain(x, f"is fed by both {first} and {second}"))
            self.feeds[x], self._feeders[x] = array, feeder
