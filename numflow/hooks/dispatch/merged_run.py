"""Merges what the due hooks ask for into the caller's run, and gives each hook its results."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from numflow._memory import Array
from numflow.compiler.passes.partial_feeds import mixed_batches
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.declarations.readers import Readers
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Node, Tensor
from numflow.graph.walk import explain
from numflow.hooks.dispatch.adapter import HookAdapter
from numflow.hooks.dispatch.fetch_plans import FetchPlans
from numflow.hooks.dispatch.manager import Answers
from numflow.hooks.run import SessionRunArgs, SessionRunResult
from numflow.hooks.support.bare import dry_run
from numflow.runtime import options, requests
from numflow.runtime.engine import Engine
from numflow.runtime.prepared import PreparedRun
from numflow.runtime.session import NO_TARGETS

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions

# A hook's fetches as given and as nodes, the position of their first value among the results, and
# whether the hook wants metadata. A plain tuple, because one is made for each hook on each step.
_Asked = tuple[Any, tuple[Node, ...], int, bool]
_NO_FETCHES: tuple[Tensor, ...] = ()
_NOTHING: _Asked = None, (), 0, False
_CACHED_FETCHES = 4096


class MergedRun:
    """The caller's run together with the hooks' `answers` to `before_session_run`.

    Attributes:
        feeds, options, metadata: Those of the caller and the hooks together.
    """

    # For each result: its value if a separate run has computed it, or else `None`.
    _precomputed: list[Any] | None = None
    _results: list[Any]
    _has_targets = False
    _feeders: dict[Tensor, str] | None = None  # Who feeds each tensor, once a hook has fed any.

    def __init__(
        self,
        engine: Engine,
        answers: Answers,
        run: PreparedRun,
        feeds: dict[Tensor, Array],
        run_options: RunOptions | None,
        metadata: RunMetadata | None,
    ) -> None:
        self._engine, self._run, self.feeds, self.metadata = engine, run, feeds, metadata
        # Hooks get a copy of the caller's options.
        self.options = None if run_options is None else options.merge([run_options])
        self._answers, self._fetches = answers, _NO_FETCHES
        self._asked: dict[HookAdapter, _Asked] = {}
        graph, start = engine.graph, len(run.request.fetches)
        for hook, args in answers:
            # The usual answer, one tensor and nothing else, needs none of the general checks.
            if (
                type(args) is SessionRunArgs
                and type(x := args.fetches) is Tensor
                and x.graph is graph
                and args.targets is NO_TARGETS
                and args.feeds is None
                and args.options is None
                and not args.want_metadata
            ):
                self._asked.setdefault(hook, (x, (), start + len(self._fetches), False))
                self._fetches += (x,)
            else:
                self._add(hook, args)
        if self._feeders:
            self._add_feeds(feeds, "the caller")
            self._run = run = engine.plans.prepare(run.request._replace(feeds=tuple(self.feeds)))
        if self._has_targets:
            targets = tuple(x for _, own in self._parts() for x in own)
            self._run = engine.plans.extend(run, (), targets)
        if self.feeds and Readers.of(graph).by_dataset:
            self._keep_batches_whole(run)

    def execute(
        self, execute: Callable[..., list[Any]], expected: Callable[[], Iterable[Tensor]] | None
    ) -> list[Any]:
        """Makes the run with `execute`, and returns its results, of which the caller's are first.

        `expected` gives the tensors that hooks are likely to ask for in other runs. Without it,
        the run computes only what was asked for.
        """
        plans, run, fetches = self._engine.plans, self._run, self._fetches
        arrays = [*self.feeds.values()] if self.feeds else ()
        if not fetches:
            results = execute(run, arrays, self.options, self.metadata)
        elif self.metadata is not None or expected is None:
            results = execute(plans.extend(run, fetches, ()), arrays, self.options, self.metadata)
        elif (own := (chooser := run.derive(FetchPlans)).own_runs.get(fetches)) and own.is_current:
            results = execute(plans.refresh(own), arrays, self.options, None)
        else:
            results = chooser.execute(
                plans, run, fetches, expected, execute, (arrays, self.options)
            )
        if self._precomputed is not None:
            computed = iter(results)
            results = [next(computed) if x is None else x for x in self._precomputed]
        self._results = results
        return results

    def result_for(self, hook: HookAdapter) -> SessionRunResult:
        """The hook's own part of the results."""
        fetches, nodes, start, wants_metadata = self._asked.get(hook, _NOTHING)
        if isinstance(fetches, Tensor):
            values: Any = self._results[start]
        elif nodes:
            values = requests.shape_results(fetches, nodes, self._results[start:])
        else:
            values = fetches
        return SessionRunResult(values, self.metadata if wants_metadata else None, self.options)

    def _add(self, hook: HookAdapter, args: Any) -> None:
        """Merges one answer into the run."""
        if not isinstance(args, SessionRunArgs):
            raise InvalidArgumentError(
                f"before_session_run of the hook {hook.name} gave {args!r}, not SessionRunArgs."
            )
        request, fetches = self._run.request, args.fetches
        try:
            if fetches is None and args.targets is NO_TARGETS:
                nodes: tuple[Node, ...] = ()
                tensors: tuple[Tensor, ...] = ()
                targets: tuple[Node, ...] = ()
            else:
                nodes, tensors, targets = requests.find_parts(request.graph, fetches, args.targets)
            if args.feeds is not None:
                feeds = requests.values_for(request.graph, args.feeds)
                self._add_feeds(feeds, f"the hook {hook.name}")
            has_options = args.options is not None or args.want_metadata
            wants_metadata = has_options and self._add_options(args)
        except Exception as error:
            error.add_note(f"  asked for by the hook {hook.name}")
            raise
        start = len(request.fetches) + len(self._fetches)
        self._asked.setdefault(hook, (fetches, nodes, start, wants_metadata))
        self._fetches += tensors
        self._has_targets |= bool(targets)

    def _parts(self) -> list[tuple[tuple[Tensor, ...], tuple[Node, ...]]]:
        """The tensors to fetch and the targets of each answer."""
        graph = self._engine.graph
        return [requests.find_parts(graph, x.fetches, x.targets)[1:] for _, x in self._answers]

    def _keep_batches_whole(self, callers: PreparedRun) -> None:
        """Takes out of the run each hook that would make it read a batch only partly from feeds.

        Such a hook's fetches are computed now, from the dataset's batch. Its targets are skipped.
        """
        engine, plans = self._engine, self._engine.plans
        engine.catch_up()
        if not self._run.derive(_MixesBatches)[self._fetches] or callers.effects.mixed:
            return  # If the caller's own feeds are at fault, the run will be refused.
        run, precomputed = callers, list[Any]([None] * len(callers.request.fetches))
        for fetches, targets in self._parts():
            extended = plans.extend(run, fetches, targets)
            if extended.effects.mixed:
                precomputed += dry_run(engine, fetches, self.feeds)
            else:
                run = extended
                precomputed += [None] * len(fetches)
        self._run, self._fetches, self._precomputed = run, (), precomputed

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
        if not feeds:
            return
        if self._feeders is None:
            self.feeds, self._feeders = {}, {}  # The caller's feeds are added again, last.
        for x, array in feeds.items():
            if x in self.feeds:
                first, second = sorted((self._feeders[x], feeder), key=lambda f: f != "the caller")
                raise InvalidArgumentError(explain(x, f"is fed by both {first} and {second}"))
            self.feeds[x], self._feeders[x] = array, feeder


class _MixesBatches(dict[tuple[Tensor, ...], bool]):
    """Whether adding some fetches to a request makes it read a batch only partly from its feeds."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def __missing__(self, fetches: tuple[Tensor, ...]) -> bool:
        if len(self) == _CACHED_FETCHES:
            self.clear()
        request = self._request._replace(fetches=self._request.fetches + fetches)
        self[fetches] = bool(mixed_batches(Pruned(request)))
        return self[fetches]
