"""Merges what the due hooks ask for into the caller's run, and gives each hook its results."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numflow._memory import Array
from numflow.compiler.request import Request
from numflow.declarations.readers import Readers
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Node, Tensor
from numflow.graph.walk import explain
from numflow.hooks.dispatch.adapter import HookAdapter
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.hooks.support.bare import dry_run
from numflow.runtime import options, requests
from numflow.runtime.engine import Engine
from numflow.runtime.prepared import PreparedRun
from numflow.runtime.session import NO_TARGETS

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions

# A hook, its fetches as given and as nodes, the request before they were added, and whether the
# hook wants metadata. A plain tuple, because one is made for each hook on each step.
_Asked = tuple[HookAdapter, Any, tuple[Node, ...], Request, bool]


class MergedRun:
    """The caller's run together with what each of `hooks` adds. The caller's fetches stay first.

    The constructor calls each hook's `before_session_run`. The attributes `run`, `feeds`, `options`
    and `metadata` are then the arguments with which to execute the merged run.
    """

    # For each fetch: its value if a separate run has computed it, or else `None`.
    _precomputed: list[Any] | None = None

    def __init__(
        self,
        engine: Engine,
        hooks: Sequence[HookAdapter],
        context: SessionRunContext,
        run: PreparedRun,
        feeds: dict[Tensor, Array],
        metadata: RunMetadata | None,
    ) -> None:
        self._plans, self._context = engine.plans, context
        self.run, self.feeds, self.metadata = run, feeds, metadata
        self.options: RunOptions | None = context.args.options
        if self.options is not None:  # Hooks get a copy.
            self.options = options.merge([self.options])
        self._feeders: dict[Tensor, str] = {}
        self._asked: list[_Asked] = []
        for hook in hooks:
            self._asked.append(self._ask(hook))
        if self._feeders:
            self._add_feeds(feeds, "the caller")
            self.run = self._plans.prepare(self.run.request._replace(feeds=tuple(self.feeds)))
        may_mix = self.feeds and self.run.request.own and Readers.of(engine.graph).by_dataset
        if may_mix and self.run.effects.mixed:
            self._keep_batches_whole(engine, run.request)

    def hand_out(self, results: list[Any]) -> None:
        """Calls each hook's `after_session_run` with its own part of `results`."""
        if self._precomputed is not None:
            computed = iter(results)
            results = [next(computed) if x is None else x for x in self._precomputed]
        for hook, fetches, nodes, before, wants_metadata in self._asked:
            start = len(before.fetches)
            if isinstance(fetches, Tensor):
                values: Any = results[start]
            elif nodes:
                values = requests.shape_results(fetches, nodes, results[start:])
            else:
                values = fetches
            result = SessionRunResult(
                values, self.metadata if wants_metadata else None, self.options
            )
            try:
                if method := hook.methods.get("after_session_run"):
                    method(self._context, result)
            except BaseException as error:
                hook.annotate(error, "after_session_run")
                raise

    def _ask(self, hook: HookAdapter) -> _Asked:
        """Calls a hook's `before_session_run`, and merges the answer into the run."""
        method, before = hook.methods.get("before_session_run"), self.run.request
        try:
            args = method(self._context) if method else None
        except BaseException as error:
            hook.annotate(error, "before_session_run")
            raise
        if args is None:
            return hook, None, (), before, False
        if not isinstance(args, SessionRunArgs):
            raise InvalidArgumentError(
                f"before_session_run of the hook {hook.name} gave {args!r}, not SessionRunArgs."
            )
        graph, fetches = before.graph, args.fetches
        try:
            if isinstance(fetches, Node) and fetches.graph is graph and args.targets is NO_TARGETS:
                nodes: tuple[Node, ...] = (fetches,)
                self.run = self._plans.extend_by_node(self.run, fetches)
            else:
                nodes, tensors, targets = requests.find_parts(graph, fetches, args.targets)
                # The common case, such as a loss logger.
                if len(nodes) == 1 and args.targets is NO_TARGETS:
                    self.run = self._plans.extend_by_node(self.run, nodes[0])
                elif tensors or targets:
                    self.run = self._plans.extend(self.run, tensors, targets)
            if args.feeds is not None:
                self._add_feeds(requests.values_for(graph, args.feeds), f"the hook {hook.name}")
            has_options = args.options is not None or args.want_metadata
            return hook, fetches, nodes, before, has_options and self._add_options(args)
        except Exception as error:
            error.add_note(f"  asked for by the hook {hook.name}")
            raise

    def _keep_batches_whole(self, engine: Engine, callers: Request) -> None:
        """Takes out of the run each hook that would make it read a batch only partly from feeds.

        Such a hook's fetches are computed now, from the dataset's batch. Its targets are skipped.
        """
        engine.catch_up()
        whole = self.run.request
        self.run = self._plans.prepare(callers._replace(feeds=whole.feeds, own=whole.own))
        if self.run.effects.mixed:
            return  # The caller's own feeds are at fault, and the run will be refused.
        precomputed: list[Any] = [None] * len(callers.fetches)
        for before, after in itertools.pairwise([*(asked[3] for asked in self._asked), whole]):
            fetches = after.fetches[len(before.fetches) :]
            extended = self._plans.extend(self.run, fetches, after.targets[len(before.targets) :])
            if extended.effects.mixed:
                precomputed += dry_run(engine, fetches, self.feeds)
            else:
                self.run = extended
                precomputed += [None] * len(fetches)
        self._precomputed = precomputed

    def _add_options(self, args: SessionRunArgs) -> bool:
        """Merges a hook's options into the run's, and says whether the hook wants metadata."""
        self.options = options.merge(x for x in (self.options, args.options) if x is not None)
        has_asked = options.asks_for_metadata(args.options)
        if args.want_metadata and not has_asked:
            self.options = options.merge([self.options, options.full_trace()])
        if self.metadata is None and (has_asked or args.want_metadata):
            self.metadata = options.new_metadata()
        return has_asked or args.want_metadata

    def _add_feeds(self, feeds: dict[Tensor, Array], feeder: str) -> None:
        """Adds the feeds of a hook or of the caller, and refuses a tensor that is fed twice."""
        if feeds and not self._feeders:
            self.feeds = {}  # The caller's feeds are added again, last.
        for x, array in feeds.items():
            if x in self.feeds:
                first, second = sorted((self._feeders[x], feeder), key=lambda f: f != "the caller")
                raise InvalidArgumentError(explain(x, f"is fed by both {first} and {second}"))
            self.feeds[x], self._feeders[x] = array, feeder
