"""The state behind a session, and its caches of plans."""

from __future__ import annotations

import collections
import functools
import secrets
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from numflow._memory import Array
from numflow.backends import registry
from numflow.compiler.passes import counters
from numflow.compiler.passes.lower import Pruned, Request
from numflow.compiler.passes.partial_feeds import MixedBatch, mixed_batches
from numflow.compiler.passes.split_host import Part, cut
from numflow.compiler.pipeline import compile_plan
from numflow.compiler.plan import Plan
from numflow.errors import CancelledError, FailedPreconditionError
from numflow.graph.dtypes import INT64
from numflow.graph.graph import Graph
from numflow.graph.node import Node, ancestors, explain
from numflow.graph.op import Kind
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.shape import views
from numflow.ops.stateful import state
from numflow.runtime import host_ops
from numflow.runtime.executable import Executable
from numflow.runtime.recorder import Recorder, recording

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions

V = TypeVar("V")
Turns = tuple[tuple[Request, int], ...]  # The runs of a cycle, each with how often it repeats.
# The checks that are to join a run, given its nodes and a test of whether it can compute another.
Guard = Callable[[Sequence[Node], Callable[[Node], bool]], Iterable[Node]]

CACHE_ENTRIES = 64
_INPUTS = sources.PLACEHOLDER, state.DRAW


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


class Survey(NamedTuple):
    """What a run does, found without compiling it."""

    trains: bool  # Updating a metric is not training.
    advance: int | None  # The most that it adds to the global step, if that is known.
    conditions: tuple[Tensor, ...]  # The predicates of its writes to the step.
    draws: frozenset[Node]
    advancing: frozenset[Node] = frozenset()  # The draws whose own counters it advances.
    fed: frozenset[Node] = frozenset()  # The feeds that it needs.
    mixed: tuple[MixedBatch, ...] = ()  # The batches that it reads only partly from feeds.
    request: Request | None = None  # One object for all equal requests, for caches by identity.


def _survey(request: Request) -> Survey:
    pruned = Pruned(request)
    draws = frozenset(node for node in pruned.nodes if node.op is state.DRAW)
    steps = pruned.writes.get(request.graph.global_step, [])
    conditions = tuple(x for write in steps for x in write.inputs[2:])
    return Survey(
        pruned.trains,
        pruned.advance,
        conditions if len(conditions) == len(steps) else (),
        draws,
        frozenset(pruned.advancing),
        frozenset(pruned.fed.keys() & pruned.nodes),
        tuple(mixed_batches(pruned)),
        request,
    )


def _recall(cache: collections.OrderedDict[Any, V], key: Hashable, make: Callable[[], V]) -> V:
    """A bounded cache that drops what was used longest ago."""
    if (value := cache.get(key)) is not None:
        cache.move_to_end(key)
        return value
    cache[key] = value = make()
    if len(cache) > CACHE_ENTRIES:
        cache.popitem(last=False)
    return value


class Engine:
    """A monitored session and the bare session that its hooks get share one engine.

    Callers hold `lock`, and call `catch_up` before anything else.
    """

    def __init__(self, graph: Graph, device: str, threads: int | None, seed: int | None) -> None:
        self.graph, self.lock = graph, threading.RLock()
        self.device_name, self.device = device, registry.open_device(device, threads)
        self.is_closed = False
        self.stop_requests = 0
        self.parts: dict[str, Stateful] = {}  # What else goes into checkpoints.
        self.resources: dict[str, host_ops.Resource] = {}
        self.last_results: dict[Node, Any] = {}  # Of host ops, for a hook's last firing.
        self.keeps_results = False
        self.shared_updates = 0  # How many the session has taken over from a group of workers.
        self._host_runs: dict[
            host_ops.HostRun, int | None
        ] = {}  # With the stops that each ignores.
        self._cuts: collections.OrderedDict[Request, list[Part]] = collections.OrderedDict()
        self.guards: list[Guard] = []
        self.after_growth: Callable[[], None] = lambda: None  # Called once new state has values.
        self.cycle: tuple[int, ...] | None = None  # The length and position of an unfinished cycle.
        self.cycle_to_resume: tuple[int, ...] | None = None  # The same, from a checkpoint.
        self._seed = next(s for s in (seed, graph._seed, secrets.randbits(63)) if s is not None)
        self._surveys: collections.OrderedDict[Request, Survey] = collections.OrderedDict()
        self._plans: collections.OrderedDict[Request, Plan] = collections.OrderedDict()
        self._executables: collections.OrderedDict[Hashable, Executable] = collections.OrderedDict()
        self._latest: tuple[Node | Request, Executable] | None = None
        self._revision, self._initialised, self._generation = -1, 0, 0
        self._trained_draws = len(graph._trained_draws)
        self._side_counters: set[str] = set()  # Those that the device has, by name.
        self.catch_up()

    @property
    def step(self) -> int:
        return self.device.step

    def catch_up(self, wanted: Sequence[Node] = ()) -> None:
        """Check that the session is open, and give values to any variables added since."""
        if self.is_closed:
            about = f" for {wanted[0].name!r}" if wanted else ""
            raise FailedPreconditionError(f"The session is closed and cannot be used{about}.")
        if (revision := self.graph._revision) != self._revision:
            self._forget()
            for variable in self.graph._state[self._initialised :]:
                self._initialise(variable)
                self._initialised += 1
            # Runs made before any training was built on a counter have not used up its draws.
            draws = self.graph._trained_draws[self._trained_draws :]
            self.store({draw.inputs[0]: 0 for draw in draws})
            self._trained_draws += len(draws)
            for path, declared in self.graph._resources.items():
                if declared._opens_with_session:
                    self.resource(path)
            self.after_growth()
            self._revision = revision

    def resource(self, path: str) -> host_ops.Resource:
        if path not in self.resources:
            self.resources[path] = self.graph._resources[path]._open(self)
        return self.resources[path]

    def stateful(self) -> dict[str, Stateful]:
        """What a checkpoint holds besides variables, by name."""
        return self.parts | {f"resources/{p}": self.resource(p) for p in self.graph._resources}

    def has_value(self, variable: Tensor) -> bool:
        return (
            not self.is_closed and variable.index <= self.graph._state[self._initialised - 1].index
        )

    def write(self, values: Mapping[Tensor, Any]) -> None:
        """Sets variables on the user's behalf."""
        self.store(values)
        for draw in self.graph._trained_draws if self._side_counters else ():
            if draw.inputs[0] in values or self.graph.global_step in values:  # Both make stamps.
                offsets = {counters.offset_name(draw, by_hook) for by_hook in (False, True)}
                for name in offsets & self._side_counters:
                    self.device.write(name, 0)
        for resource in self.resources.values():
            resource.note_write(values)

    def store(self, values: Mapping[Tensor, Any]) -> None:
        """Stores all of `values`, even if Ctrl-C comes in the middle."""
        self.store_by_name({variable.name: value for variable, value in values.items()})

    def store_by_name(self, values: Mapping[str, Any]) -> None:
        def store() -> None:
            for name, value in values.items():
                self.device.write(name, value)

        try:
            store()
        except KeyboardInterrupt:
            store()
            raise

    def survey(self, request: Request) -> Survey:
        return _recall(self._surveys, request, lambda: _survey(request))

    def executable(self, turns: Turns, arrays: Sequence[Array], timed: bool = False) -> Executable:
        if self.graph._freezing.ignored:
            for request, _ in turns:
                self.graph._freezing.check(request)
        key = turns, tuple([array.shape for array in arrays]) if arrays else (), timed
        if (executable := self._executables.get(key)) is not None:
            self._executables.move_to_end(key)
        else:
            plans = [(self._plan(request), repeat) for request, repeat in turns]
            executable = Executable(self.device, plans, turns[0][0].feeds, key[1], timed)
            _recall(self._executables, key, lambda: executable)
        if self.device.generation != self._generation:  # The others hold outgrown memory.
            self._generation = self.device.generation
            self._executables.clear()
            self._latest = None
            self._executables[key] = executable
        return executable

    def run(
        self,
        request: Request,
        arrays: Sequence[Array],
        options: RunOptions | None = None,
        metadata: RunMetadata | None = None,
        stops_ignored: int | None = None,
        recorder: Recorder | None = None,
    ) -> list[Any]:
        """For a loop's run, a stop beyond the first `stops_ignored` ends a wait with `Stopped`."""
        if metadata is not None:
            with recording(self, options, metadata) as recorder:
                return self.run(request, arrays, options, None, stops_ignored, recorder)
        if self._latest is not None and self._latest[0] is request and not recorder:
            return self._latest[1].run(arrays)
        if not (self.graph._resources and (parts := self.parts_of(request))):
            if recorder:
                return recorder.run_natively(request, arrays)
            executable = self.executable(((request, 1),), arrays)
            if not arrays:
                self._latest = request, executable
            return executable.run(arrays)
        if self.graph._freezing.ignored:
            self.graph._freezing.check(request)
        timeout = options.timeout_in_ms / 1000 or None if options else None
        run = host_ops.HostRun(self, request, timeout, recorder)
        try:
            self._host_runs[run] = stops_ignored
            self._cancel_stopped()
            return run.execute(parts, arrays)
        finally:
            del self._host_runs[run]

    def run_natively(self, request: Request, arrays: Sequence[Array]) -> list[Any]:
        return self.executable(((request, 1),), arrays).run(arrays)

    def parts_of(self, request: Request) -> list[Part]:
        """Its host ops and the native runs between them; none if it is one native run."""
        return _recall(self._cuts, request, lambda: cut(self._checked(request), host_ops.waits))

    def run_alone(self, node: Node) -> Any:
        """`run` of one node with no feeds. Repeats, as in a Python loop, skip the caches."""
        if self._latest is None or self._latest[0] is not node:
            fetches, targets = ((node,), ()) if isinstance(node, Tensor) else ((), (node,))
            request = Request(self.graph, fetches, targets)
            if self.graph._resources and self.parts_of(request):
                return next(iter(self.run(request, ())), None)
            self._latest = node, self.executable(((request, 1),), ())
        results = self._latest[1].run(())
        return results[0] if results else None

    def request_stop(self) -> None:
        """It takes no lock, so any thread or signal handler may call it."""
        self.stop_requests += 1
        self._cancel_stopped()

    def cancel_waits(self, error: CancelledError) -> None:
        """It takes no lock."""
        for run in self._host_runs.copy():
            run.canceller.cancel(error)

    def note_end(self, error: BaseException | None = None) -> None:
        """Tells those who wait for this session of `error`, or else of a stop if there was one."""
        if self.resources and (error or self.stop_requests):
            for resource in list(self.resources.values()):
                resource.note_failure(error or host_ops.Stopped())

    def _cancel_stopped(self) -> None:
        for run, ignored in self._host_runs.copy().items():
            if ignored is not None and self.stop_requests > ignored:
                run.canceller.cancel(host_ops.Stopped("A stop was requested."))

    def add_guard(self, guard: Guard) -> None:
        if guard not in self.guards:
            self.guards.append(guard)
            self._forget()

    def close(self) -> None:
        self.device.require_idle()
        self.is_closed = True
        self.cancel_waits(CancelledError("The session was closed."))
        while self.resources:
            self.resources.popitem()[1].close()
        self.last_results.clear()
        self._forget()
        self.device.close()

    def _forget(self) -> None:
        for cache in self._surveys, self._cuts, self._plans, self._executables:
            cache.clear()
        self._latest = None

    def _plan(self, request: Request) -> Plan:
        plan = _recall(self._plans, request, lambda: compile_plan(self._checked(request)))
        for name in sorted(counters.names_in(plan) - self._side_counters):
            self.device.add_state(name, (), INT64, "A counter {}.".format)
            self.device.write(name, 0)
            self._side_counters.add(name)
        return plan

    def _checked(self, request: Request) -> Request:
        """`request` with the guards' checks, unless it is refused for feeding a part of a batch."""
        if request.feeds and self.graph._readers and request.draws is None:
            for batch in self.survey(request).mixed:
                raise batch.error()
        self.graph._freezing.note_run(request)
        return self._guarded(request)

    def _guarded(self, request: Request) -> Request:
        """With the guards' checks. They may not bring in another feed, draw or host op."""
        if not self.guards or request.dry or request.draws is not None:
            return request
        run = Pruned(request)
        known = set(run.nodes)

        def adds_no_input(node: Node) -> bool:
            needed = ancestors([node], run.needs)
            new = (x.op for x in needed if x not in known and x not in run.fed)
            return not any(op in _INPUTS or op.kind is Kind.HOST for op in new)

        checks = [check for guard in self.guards for check in guard(run.running, adds_no_input)]
        return request._replace(targets=(*request.targets, *checks))

    def _initialise(self, variable: state.Variable) -> None:
        shape: Any = variable.shape
        blame = functools.partial(explain, variable)
        self.device.add_state(variable.name, shape, variable.dtype, blame)
        value: Any = self._seed if variable is self.graph._seed_slot else variable._initial
        is_fill = isinstance(value, Tensor) and value.op is views.BROADCAST_TO
        if is_fill and (fill := value.inputs[0]).op is sources.CONSTANT and not fill.shape:
            value = fill.attrs["value"]  # Such as an optimizer's zeros, which need no plan.
        if isinstance(value, Tensor):
            plan = compile_plan(Request(self.graph, (value,), dry=True))
            [value] = Executable(self.device, [(plan, 1)], (), ()).run(())
        self.device.write(variable.name, value)
