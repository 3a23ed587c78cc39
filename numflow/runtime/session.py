"""The public `Session`, and the functions by which other packages reach inside one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from numflow import _nest
from numflow._arguments import integer, optional_seed
from numflow.backends import registry
from numflow.declarations.readers import DatasetInGraph, datasets_in
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph, Node, Tensor, contents
from numflow.runtime import options as run_options
from numflow.runtime import requests, skipping
from numflow.runtime.additions.checks import Checker, PendingUpdate
from numflow.runtime.checkpoints import divergence, job, snapshots, training_data, transfer
from numflow.runtime.checkpoints.conversion import Convert
from numflow.runtime.checkpoints.file_format import as_path
from numflow.runtime.checkpoints.job import Job
from numflow.runtime.checkpoints.snapshots import Snapshot
from numflow.runtime.engine import Engine
from numflow.runtime.executable import EndOfData
from numflow.runtime.loop import Loop
from numflow.runtime.stops import Stopped
from numflow.tracing.listing import Listing

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions

MAX_THREADS = 1024
NO_TARGETS = ()  # The default of `targets`.


class SessionDelegate:
    """The points at which the hooks' machinery takes part in a session's methods.

    This base class is the delegate of a session without hooks. `attach` installs another.

    Attributes:
        by_hook: Whether the session's runs are a hook's own. Such a run, if it only reads, sees
            the last training draw, and has side counters of its own.
    """

    by_hook = False

    def advance(self, loop: Loop) -> None:
        """Makes one or more of a loop's runs. The caller holds the engine's lock."""
        loop.run_natively()

    def data_ended(self, error: EndOfData) -> None:
        """Called when the data of a loop's own targets has ended."""

    def before_rewind(self, draw: Tensor) -> None:
        """Called before the dataset of `draw` goes back to its start."""

    def before_save(self) -> None:
        """Called before the session's state goes into a checkpoint or a snapshot."""

    def after_restore(self, is_whole: bool) -> None:
        """Called after a restore: of all the session's state if `is_whole`, else of variables."""

    def after_clear_stop(self) -> None:
        """Called after all stop requests have been taken back."""


class Session:
    """Holds the values of a graph's variables, and runs the graph.

    Args:
        device: "cpu", or an NVIDIA GPU: "cuda", "cuda:1", or "cuda+tf32" for TF32 matmuls.
        threads: The most threads that a run may use; by default, one per core. Small runs use one.
            Results do not depend on it.
        seed: Replaces the graph's seed.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        device: str = "cpu",
        threads: int | None = None,
        seed: int | None = None,
    ) -> None:
        threads, seed = check_settings(graph, device, threads, seed)
        self._engine, self._delegate = Engine(graph, device, threads, seed), SessionDelegate()
        identity = job.Identity(graph, contents(graph).seed if seed is None else seed)
        self._engine.add_checkpoint_parts({job.PART: identity})

    @property
    def graph(self) -> Graph:
        """The graph that the session runs."""
        return self._engine.graph

    @property
    def job(self) -> Job:
        """The job that the session is running. After a resume, that is the checkpoint's job."""
        engine = self._engine
        with engine.lock:
            engine.catch_up()
            return job.identity_of(engine).job(engine.state.seed)

    def run(
        self,
        fetches: Any = None,
        feeds: Mapping[Any, Any] | None = None,
        *,
        targets: Any = (),
        options: RunOptions | None = None,
        run_metadata: RunMetadata | None = None,
    ) -> Any:
        """Runs once, and returns the values of `fetches` in the same nesting.

        `fetches` and `targets` are tensors, operations or names, nested in lists, tuples and dicts.
        Targets are run but not returned. `feeds` gives values to any tensors, in place of what
        would compute them. A run that fails changes no variable. `options.timeout_in_ms` limits
        its waits and while loops. `run_metadata` is cleared, then filled as `options` ask.
        """
        engine = self._engine
        if options is not None or run_metadata is not None:
            run_options.check(options, run_metadata)
        elif (
            feeds is None
            and targets is NO_TARGETS
            and isinstance(fetches, Node)
            and fetches.graph is engine.graph
            and not self._delegate.by_hook
        ):
            with engine.lock:
                return engine.run_node(fetches)
        request, nodes, values = requests.prepare(engine.graph, fetches, feeds, targets)
        if self._delegate.by_hook:
            request = request._replace(by_hook=True)
        with engine.lock:
            engine.catch_up(nodes or request.targets)
            results = engine.run(request, list(values.values()), options, run_metadata)
        return requests.shape_results(fetches, nodes, results)

    def loop(
        self, targets: Any, steps: int | None = None, feeds: Mapping[Any, Any] | None = None
    ) -> int:
        """Runs `targets` natively until `steps` are done, their data ends or a stop is requested.

        Returns the number of steps done. Steps are updates if the targets can advance the global
        step, and runs if not. Ctrl-C ends the loop between runs.
        """
        engine = self._engine
        values = requests.values_for(engine.graph, feeds)
        cycle = requests.for_loop(engine.graph, targets, values)
        first = cycle[0][0].targets
        with engine.lock:
            engine.catch_up(first)
            loop = Loop(engine, cycle, values, steps, self._delegate.by_hook)
        try:
            while not loop.is_over:
                with engine.lock:
                    engine.catch_up(first)
                    rollbacks, loop.mark = engine.rollbacks, (engine.device.step, loop.done)
                    self._delegate.advance(loop)
                    if engine.rollbacks != rollbacks:
                        loop.follow_rollback()
                loop.give_way()
        except EndOfData as error:
            if not loop.ends_with(error):
                raise
            self._delegate.data_ended(error)
        except Stopped:
            pass
        engine.note_end()
        return max(loop.done, 0)

    def explain(self, targets: Any = (), *, fetches: Any = None, feeds: Any = None) -> str:
        """Describes how a run would be computed: its stages, kernels, shapes and source lines.

        Nothing is run, and no hook is called. `targets` may be a `cycle`. `feeds` are the tensors
        that would be fed, or a dict with those as its keys; placeholders need not be listed. The
        text is for reading, and its form may change in any release.
        """
        engine = self._engine
        cycle = requests.for_explaining(engine.graph, targets, fetches, feeds)
        listing = Listing(engine.device_name)
        with engine.lock:
            engine.catch_up()
            for request, repeat in cycle:
                parts = engine.plans.preview(request._replace(by_hook=self._delegate.by_hook))
                listing.add_run((*request.fetches, *request.targets), repeat, parts)
        return str(listing)

    def get(self, variables: Any) -> Any:
        """Returns copies of the values of `variables` (or their names), in the same nesting."""
        engine = self._engine
        found = [requests.find_variable(engine.graph, item) for item in _nest.leaves(variables)]
        with engine.lock:
            engine.note_use()
            # Trained values stay readable even if a variable added since cannot be made.
            if not found or engine.is_closed or not all(map(engine.state.has_value, found)):
                engine.catch_up(found)
            return _nest.refill(variables, (engine.state.read(v)[()] for v in found))

    def set(self, values: Mapping[Any, Any]) -> None:
        """Gives new values to variables: all of them, or none if one does not fit."""
        engine = self._engine
        arrays = requests.values_for(engine.graph, values)
        variables = [requests.find_variable(engine.graph, x) for x in arrays]
        with engine.lock:
            engine.catch_up(variables)
            divergence.note_given(engine, arrays)
            if (step := arrays.get(engine.graph.global_step)) is not None and step != engine.step:
                job.identity_of(engine).jumps.append(int(step))
            engine.write(arrays)

    @contextlib.contextmanager
    def substituting(self, values: Mapping[Any, Any]) -> Iterator[None]:
        """Gives variables other values inside a `with` block, and then puts their own back.

        Unlike `set`, it does not pass the values on to other workers. Other threads wait for the
        block to end. It is meant for evaluating and exporting, and not for training.
        """
        engine = self._engine
        arrays = requests.values_for(engine.graph, values)
        with engine.lock:
            own = self.get({x: x for x in arrays})
            try:
                engine.state.store(arrays)
                yield
            finally:
                if not engine.is_closed:
                    engine.state.store(own)

    def rewind(self, dataset: Any) -> None:
        """Takes `dataset` back to its first batch. A shuffled one repeats its orders."""
        engine = self._engine
        draw = _read_by(engine.graph, dataset).draw
        with engine.lock:
            engine.catch_up((draw,))
            self._delegate.before_rewind(draw)
            engine.write(dict.fromkeys(training_data.position_slots(draw), 0))

    def skip(self, dataset: Any, batches: int = 1) -> int:
        """Passes over the next `batches` of `dataset`, and returns how many of them it had.

        After a run has failed, the next batch is the one that it failed on. Skipping the last batch
        ends `Accumulate`'s window, as training on it would.
        """
        read = _read_by(self._engine.graph, dataset)
        with self._engine.lock:
            self._engine.catch_up((read.draw,))
            return skipping.pass_over(self._engine, read, integer("batches", batches))

    def add_checks(
        self,
        make_checks: Callable[[PendingUpdate], Any],
        *,
        error: Callable[[str], Exception] = InvalidArgumentError,
        on_failure: Callable[[int, Exception], bool | None] | None = None,
    ) -> None:
        """Compiles checks into each of the session's training runs, so that loops stay native.

        Args:
            make_checks: Is called once for each training op, with a `PendingUpdate`, and returns
                `nf.check` ops. They see every batch, also inside `Accumulate`'s window.
            error: The class of the error for a run in which any fails. It tells of the first.
            on_failure: Is called with the global step and that error, before it is raised. If it
                returns true, the run is skipped: it gives its fetches and uses up its batch, but
                changes no variable.
        """
        checker = Checker(make_checks, error, on_failure)
        for name, given in checker._asdict().items():
            if not callable(given) and not (given is None and name == "on_failure"):
                raise InvalidArgumentError(f"{name} must be a function or a class, not {given!r}.")
        with self._engine.lock:
            self._engine.add_checker(checker)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint: all variables, data positions, random counters and hooks' state.

        What was at `path` is replaced only once the new file is whole. A saved model, another
        tool's weights and another job's saver's file are never replaced. If training has made a
        variable NaN or infinite, it raises `NonFiniteError`.
        """
        with self._engine.lock:
            self._delegate.before_save()
            transfer.save(self._engine, as_path(path))

    def snapshot(self, *, without: Any = None) -> Snapshot:
        """Copies into memory all that `save` would write, for `restore` to roll back to.

        The result is a dict of numbers, strings and arrays, in which "step" is the global step.
        A rollback leaves the state of the hook `without` alone, so that hook may keep the
        snapshot in its own `state_dict`.
        """
        with self._engine.lock:
            self._delegate.before_save()
            return snapshots.from_state(self.graph, *transfer.gather(self._engine, without))

    def restore(
        self,
        path: str | os.PathLike[str] | Mapping[str, Any],
        *,
        variables: Any = None,
        rename: transfer.Rename = None,
        convert: Convert = None,
        strict: bool = True,
        rewind_data: bool = True,
    ) -> transfer.Restored:
        """Reads a checkpoint, the newest sound one in a folder, or anyone's safetensors weights.

        Returns `(missing, unused)`: the names of the variables that got no value, and of the
        file's arrays that nothing took. If it fails, nothing has changed.

        A checkpoint that was trained on other data gives its variables to a new job, which keeps
        its own seed, data positions and hooks' state.

        `path` may also be a `snapshot`. If a hook restores one, a loop that is running still ends
        at the same step.

        Args:
            variables: Restores only these. By default a checkpoint restores all that `save` wrote,
                and other files the model's variables, without the step or optimizers' state.
            rename: A dict or function from a name in the file to a variable, its name, or `None`.
            convert: For weights that must be transposed, joined or split. It takes the file's
                arrays by name, and returns a dict from variables, or their names, to arrays.
            strict: Makes it an error for a variable to get no value. Without `variables`, it is
                also an error for numflow's own file to hold model weights that nothing takes.
            rewind_data: If false, datasets stay where they are, so the batches that were trained
                on since are passed over.
        """
        engine = self._engine
        if isinstance(path, Mapping):
            file, stored = snapshots.as_file(engine.graph, path)
        else:
            file, stored = transfer.find(as_path(path))
        with engine.lock:
            engine.catch_up()
            result = transfer.restore(
                engine,
                file,
                stored,
                variables,
                rename,
                strict,
                rewind_data=rewind_data,
                is_rollback=isinstance(path, Mapping),
                convert=convert,
            )
            is_whole = stored.notes is not None and variables is None
            engine.rollbacks += is_whole and isinstance(path, Mapping)
            self._delegate.after_restore(is_whole)
        return result

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Passes `metrics` to the `on_metrics` of each hook, if there are hooks."""

    def request_stop(self, *, by: Any = None) -> None:
        """Ends any loop that is running, and any later one that trains. Any thread may call it.

        `by` is the requester, such as a hook, for `clear_stop`. Its requests count only once.
        """
        self._engine.stops.request(by)

    def clear_stop(self, *, by: Any = None) -> None:
        """Lets training go on after a stop. With `by`, only that requester's stop is taken back.

        Data that has ended still needs `rewind`, and a `StopAtStep` a later `last_step`.
        """
        engine = self._engine
        with engine.lock:
            engine.catch_up()
            if by is None:
                engine.stops.withdraw_all()
                self._delegate.after_clear_stop()
            else:
                engine.stops.withdraw(by)

    def close(self) -> None:
        """Frees the session's memory and threads, and cancels any of its runs that is waiting."""
        with self._engine.lock:
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        self._engine.note_end(error)
        self.close()
        return None


def _read_by(graph: Graph, dataset: Any) -> DatasetInGraph:
    """Returns the record of how `graph` reads `dataset`."""
    for read in datasets_in(graph):
        if read.dataset is dataset:
            return read
    raise InvalidArgumentError(
        f"The graph does not read {dataset!r}; pass the dataset whose next() was called."
    )


def engine_of(session: Session) -> Engine:
    """Returns the engine inside `session`."""
    return session._engine


def delegate_of(session: Session) -> SessionDelegate:
    """Returns the delegate of `session`."""
    return session._delegate


def attach(session: Session, engine: Engine, delegate: SessionDelegate) -> None:
    """Sets up a subclass's instance over an existing engine, in place of `Session.__init__`."""
    session._engine, session._delegate = engine, delegate


def check_settings(
    graph: Any, device: Any, threads: Any, seed: Any
) -> tuple[int | None, int | None]:
    """Checks a session's settings, and returns the thread count and the seed."""
    if not isinstance(graph, Graph):
        raise InvalidArgumentError(f"A session needs a Graph, not {graph!r}.")
    registry.find(device).check()
    count = None if threads is None else integer("threads", threads, 1, MAX_THREADS)
    return count, optional_seed(seed)
