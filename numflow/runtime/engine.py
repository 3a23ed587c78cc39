"""The engine behind a session, which ties its state, its plan cache and its stops together."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from numflow._memory import Array
from numflow.backends import registry
from numflow.compiler.request import Request
from numflow.declarations.freezing import Freezing
from numflow.declarations.resources import Resources
from numflow.declarations.training_ops import TrainingOps
from numflow.errors import CancelledError, FailedPreconditionError, NumflowError
from numflow.graph.core import Graph, Node, Tensor, Variable, contents
from numflow.runtime.additions import joining
from numflow.runtime.additions.checks import Checker, Checks, as_flushed
from numflow.runtime.additions.step_targets import StepTargets
from numflow.runtime.executable import FailedCheck
from numflow.runtime.host.host_ops import HostResults, HostRun, Resource
from numflow.runtime.host.recorder import Recorder, recording
from numflow.runtime.plan_cache import PlanCache
from numflow.runtime.prepared import PreparedRun
from numflow.runtime.session_state import SessionState
from numflow.runtime.stops import Stopped, Stops

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions


class Stateful(Protocol):
    """An object whose state goes into checkpoints."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


class DeclaredResource(Protocol):
    """What a graph declares, with `Resources.declare`, for each session to open a resource from."""

    @property
    def opens_with_session(self) -> bool:
        """Whether the resource is opened at once, and not when a run first needs it."""

    def open(self, engine: Engine) -> Resource: ...


class CyclePosition:
    """The position of an unfinished training loop in its cycle of runs, for checkpoints.

    Attributes:
        current: The cycle's length and the position in it, or `None` if no loop is unfinished.
    """

    def __init__(self) -> None:
        self.current: tuple[int, ...] | None = None
        self._restored: tuple[int, ...] | None = None

    def record(self, length: int, position: int | None) -> None:
        """Records where a loop is. `None` means that the loop has finished."""
        self.current = None if position is None else (length, position)

    def restore(self, stored: Sequence[int] | None) -> None:
        """Takes a checkpoint's position, from which the next training loop will start."""
        self.current = self._restored = tuple(stored) if stored else None

    def take_restored(self, length: int) -> int | None:
        """Returns, only once after a restore, where a cycle of `length` runs is to start."""
        restored, self._restored = self._restored, None
        return None if restored is None else restored[1] if restored[0] == length else 0


class Engine:
    """Runs the requests of one graph on one device. It is what is inside a `Session`.

    A monitored session and the session that its hooks get share one engine. Callers hold `lock`,
    and call `catch_up` before anything else.

    Args:
        only: For a parameter server: the engine holds just the global step and these variables,
            which start as zeros, and opens no resources.

    Attributes:
        state: The values of the variables and counters.
        plans: The caches of prepared runs and executables.
        checks: The checks that join every training run.
        stops: The stop requests.
        host_results: The latest results of host ops, for dry runs.
        cycle: Where an unfinished loop is.
        rollbacks: How many times the session has gone back to a snapshot.
        step_targets: The ops that hooks add to each update.
        before_growth: Is called when the graph has changed, and may add to it.
    """

    def __init__(
        self,
        graph: Graph,
        device: str,
        threads: int | None,
        seed: int | None,
        *,
        only: Sequence[Variable] | None = None,
    ) -> None:
        self.graph, self.lock = graph, threading.RLock()
        self.device_name, self.device = device, registry.find(device).open(threads)
        self.state = SessionState(graph, self.device, seed, only)
        self.plans, self.checks = PlanCache(self.state), Checks()
        self.stops, self.host_results, self.cycle = Stops(), HostResults(), CyclePosition()
        self.is_closed, self.rollbacks = False, 0
        self.step_targets = StepTargets(graph)
        self.before_growth: Callable[[], None] = lambda: None
        self._checkpoint_parts: dict[str, Stateful] = {}
        self._open_resources: dict[str, Resource] = {}
        self._after_growth: Callable[[], None] = lambda: None
        self._graph_contents, self._revision_seen = contents(graph), -1
        self._declared: Mapping[str, DeclaredResource] = (
            Resources.of(graph).by_path if only is None else {}
        )
        self.catch_up()

    @property
    def step(self) -> int:
        """The global step."""
        return self.device.step

    @property
    def resources(self) -> Mapping[str, Resource]:
        """The resources that have been opened, by path."""
        return self._open_resources

    @property
    def checkpoint_parts(self) -> Mapping[str, Stateful]:
        """The objects, other than resources, whose state goes into checkpoints, by name."""
        return self._checkpoint_parts

    def add_checkpoint_parts(self, parts: Mapping[str, Stateful]) -> None:
        self._checkpoint_parts |= parts

    def call_after_growth(self, function: Callable[[], None]) -> None:
        """Sets the function that is called whenever new variables have got their values."""
        self._after_growth = function

    def catch_up(self, wanted: Sequence[Node] = ()) -> None:
        """Checks that the session is open, and takes in whatever the graph has gained.

        `wanted` are the nodes that the caller is about to use; an error names the first.
        """
        if self.is_closed:
            about = f" for {wanted[0].name!r}" if wanted else ""
            raise FailedPreconditionError(f"The session is closed and cannot be used{about}.")
        self.note_use()
        if self._graph_contents.revision != self._revision_seen:
            Freezing.of(self.graph).settle()
            self.before_growth()
            revision = self._graph_contents.revision
            self.plans.clear()
            if TrainingOps.of(self.graph).sums_window_losses:
                self.plans.add_guard(joining.window_loss_sums)
            self.state.initialise_new_variables()
            for path, declared in self._declared.items():
                if declared.opens_with_session:
                    self.resource(path)
            self._after_growth()
            self._revision_seen = revision

    def note_use(self) -> None:
        """Tells the resources that this thread uses the session. `catch_up` does so too."""
        for resource in self._open_resources.values():
            resource.note_use()

    def resource(self, path: str) -> Resource:
        """Returns the resource that the graph declares at `path`, opening it on first use."""
        if path not in self._open_resources:
            self._open_resources[path] = self._declared[path].open(self)
        return self._open_resources[path]

    def write(self, values: Mapping[Tensor, Any]) -> None:
        """Sets variables on the user's behalf, and tells what depends on their values."""
        self.state.store(values)
        self.state.reset_side_counters(values)
        for resource in self._open_resources.values():
            resource.note_write(values)

    def run(
        self,
        request: Request,
        arrays: Sequence[Array],
        options: RunOptions | None = None,
        metadata: RunMetadata | None = None,
    ) -> list[Any]:
        """Prepares `request` and executes it."""
        return self.execute(self.plans.prepare(request), arrays, options, metadata)

    def run_node(self, node: Node) -> Any:
        """Catches up, runs one node without feeds, and returns its value, if it has one.

        This is the usual call from a Python loop, so a repeat builds no request.
        """
        if self.is_closed or self._graph_contents.revision != self._revision_seen:
            self.catch_up((node,))
        elif self._open_resources:
            self.note_use()
        run = self.plans.prepare_node(node)
        results = self.execute(run, ())
        return results[0] if results else None

    def execute(
        self,
        run: PreparedRun,
        arrays: Sequence[Array],
        options: RunOptions | None = None,
        metadata: RunMetadata | None = None,
        stops_ignored: int | None = None,
    ) -> list[Any]:
        """Makes one run, with `arrays` as its feeds, and returns the values of its fetches.

        A loop passes `stops_ignored`: any further stop request ends the run's waits with `Stopped`.
        """
        try:
            if run.executable is not None and not arrays and metadata is None and options is None:
                return run.executable.run(arrays)  # The usual case: a native run is repeated.
            if metadata is None:
                return self._execute(run, arrays, options, stops_ignored, None)
            with recording(self.graph, self.device.label, options, metadata) as recorder:
                return self._execute(run, arrays, options, stops_ignored, recorder)
        except FailedCheck as failure:
            check = failure.check
        return self.skip_or_raise(check, run, arrays, stops_ignored)

    def add_checker(self, checker: Checker) -> None:
        """Makes the checks of `checker` join all later training runs, unless they already do."""
        if checker not in self.checks.checkers:
            self.checks.checkers.append(checker)
            self.plans.add_guard(self.checks.for_run)
            self.plans.clear()

    def skip_or_raise(
        self, check: Node, run: PreparedRun, arrays: Sequence[Array], stops_ignored: int | None
    ) -> list[Any]:
        """Raises the error of the `check` that failed in `run`, unless the run is to be skipped.

        A skipped run uses up its draws and gives its fetches, but trains nothing. If its batch was
        the last, the micro-batches before it are applied, as they would have been with it.
        """
        try:
            self.checks.skip_or_raise(self._first_failure(check, run, arrays), self.step)
        except Exception as error:
            self.note_end(error)
            raise
        self.catch_up()
        request, running = run.request, set(run.pruned.running)
        windowed = [
            (x, x.window) for x in TrainingOps.of(self.graph).all if x.window and x.op in running
        ]
        count, ends = len(request.fetches), tuple(window.is_last for _, window in windowed)
        passing = self._passing(run, request.fetches + ends)
        results = self.execute(passing, arrays, stops_ignored=stops_ignored)
        if ended := list(itertools.compress(windowed, results[count:])):
            shown = as_flushed(request.fetches, [training for training, _ in ended])
            closing = tuple(window.close for _, window in ended)
            last = self.plans.prepare(
                Request(self.graph, (*shown.values(),), closing, request.feeds)
            )
            values = self.execute(last, arrays, stops_ignored=stops_ignored)
            for position, value in zip(shown, values, strict=True):
                results[position] = value
        return results[:count]

    def _passing(self, run: PreparedRun, fetches: tuple[Tensor, ...]) -> PreparedRun:
        """Returns a run that makes the draws of `run` and computes `fetches`, but does no more."""
        draws = run.effects.advancing
        targets = tuple(sorted(draws, key=lambda draw: draw.index))
        return self.plans.prepare(
            run.request._replace(fetches=fetches, targets=targets, dry=True, draws=draws, own=None)
        )

    def _first_failure(self, failed: Node, run: PreparedRun, arrays: Sequence[Array]) -> Node:
        """Returns the first listed check that fails in `run`. Kernels may find another first."""
        checks = self.checks.listed_with(failed)
        if failed is checks[0]:
            return failed
        counters = {x.inputs[0]: self.state.read(x.inputs[0]) for x in run.effects.advancing}
        try:
            results = self.execute(self._passing(run, tuple(x.inputs[0] for x in checks)), arrays)
        except NumflowError:  # Some host ops cannot be repeated.
            return failed
        finally:
            self.state.store(counters)
        return next((x for x, ok in zip(checks, results, strict=True) if not ok.all()), failed)

    def run_natively(
        self,
        request: Request,
        arrays: Sequence[Array],
        recorder: Recorder | None,
        timeout: float | None,
    ) -> list[Any]:
        """Makes a run that has no host ops, such as one native part of a run that has some."""
        before = self.device.timeout
        try:
            self.device.timeout = timeout
            if recorder:
                executable = self.plans.executable(((request, 1),), arrays, timed=True)
                return recorder.run(executable, request, arrays)
            return self.plans.run_natively(self.plans.prepare(request), arrays)
        finally:
            self.device.timeout = before

    def note_end(self, error: BaseException | None = None) -> None:
        """Tells other sessions that wait for this one of `error`, or else of a stop, if any."""
        if self._open_resources and (error or self.stops.count):
            for resource in list(self._open_resources.values()):
                resource.note_failure(error or Stopped())

    def close(self) -> None:
        """Cancels the runs that are waiting, closes the resources, and frees the device."""
        self.device.require_idle()
        self.is_closed = True
        self.stops.cancel_waits(CancelledError("The session was closed."))
        while self._open_resources:
            self._open_resources.popitem()[1].close()
        self.host_results.clear()
        self.plans.clear()
        self.device.close()

    def _execute(
        self,
        run: PreparedRun,
        arrays: Sequence[Array],
        options: RunOptions | None,
        stops_ignored: int | None,
        recorder: Recorder | None,
    ) -> list[Any]:
        run = self.plans.refresh(run)
        timeout = options.timeout_in_ms / 1000 or None if options else None
        if not (parts := self.plans.parts(run)):
            if recorder or timeout:
                return self.run_natively(run.request, arrays, recorder, timeout)
            return self.plans.run_natively(run, arrays)
        host_run = HostRun(self, run.request, timeout, recorder)
        try:
            self.stops.watch(host_run.canceller, stops_ignored)
            return host_run.execute(parts, arrays)
        finally:
            self.stops.unwatch(host_run.canceller)
