"""A worker: a session that turns each order into gradients, and holds no state of its own."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from numflow import _nest
from numflow._arguments import INT64_MAX
from numflow._memory import Array
from numflow.compiler.request import Request
from numflow.declarations.resources import Resources
from numflow.distributed.job_spec import JobSpec
from numflow.distributed.server import NewValues
from numflow.distributed.split_graph import Position, SplitGraph
from numflow.errors import InvalidArgumentError, UnavailableError
from numflow.graph.core import Tensor, contents
from numflow.hooks.dispatch.remote import RemoteSession
from numflow.hooks.saver import CheckpointSaver
from numflow.ops.stateful import state
from numflow.optimizers.contribution import Contribution, tensors_of
from numflow.runtime.additions.checks import Checker
from numflow.runtime.engine import Engine
from numflow.runtime.executable import EndOfData
from numflow.runtime.host import host_ops
from numflow.runtime.host.replicas import SEED_STRIDE

_MAX_FAILURES = 100  # A worker that has skipped so many batches for one order asks the chief.


class WorkOrder(NamedTuple):
    """The chief's request for gradients: the step, the worker's place in its data, and feeds."""

    step: int
    position: Position
    feeds: dict[str, Array]


class Report(NamedTuple):
    """What the chief learns of a worker's gradients, which themselves go straight to the servers.

    Attributes:
        weights, losses: The weight and the value of each term of the loss.
        settings: What the update reads besides the gradients, such as the learning rate.
        position: The worker's place in its data after the step.
        failures: The checker's number and the message, for each batch that it skipped. The chief
            decides whether that was right. A report of nothing but failures has no weights.
    """

    weights: list[float]
    losses: list[float]
    settings: list[Array]
    position: Position
    failures: list[tuple[int, str]]


class _ReadOnly(host_ops.Resource):
    """Refuses to let a worker's hook set what the chief and the servers hold."""

    opens_with_session = True

    def __init__(self, variables: Iterable[Tensor]) -> None:
        self._variables = set(variables)

    def open(self, engine: Engine) -> _ReadOnly:
        return self

    def note_write(self, values: Mapping[Tensor, Any]) -> None:
        for variable in self._variables.intersection(values):
            raise InvalidArgumentError(
                f"A worker's hook set {variable.name!r}, of which the worker has only a copy. Put "
                "the hook in hooks, not in worker_hooks."
            )


class Worker:
    """The actor that computes the gradients of one shard of the data."""

    def __init__(self, index: int) -> None:
        self._index, self._is_open = index, False
        self._failures: list[tuple[int, str]] = []

    def ping(self) -> None:
        """Answers once the process is up. `start` takes the answer, and so waits for it."""

    def start(
        self, job: JobSpec, signature: list[str], checkers: list[Checker], ping: None
    ) -> None:
        """Builds the graph, compares it with the chief's `signature`, and opens the session."""
        if self._is_open:
            return
        self._split = split = SplitGraph(job, index := self._index)
        for own, chiefs in zip(split.signature(), signature, strict=False):
            if own != chiefs:
                raise InvalidArgumentError(
                    f"build must give all workers one model, but worker {index} has {own} where "
                    f"the chief has {chiefs}."
                )
        self._row_writers: dict[str, Request] = {}
        with split.graph as graph:
            for shard in split.shards:
                for w, at in shard.index_places.items():
                    indices, rows = shard.means[at : at + 2]
                    write = state.write_rows(w, indices, rows)
                    self._row_writers[w.name] = Request(graph, (), (write,), (indices, rows))
            self._contribution = _fetches_for(split.step.contribution)
            self._remainder = split.step.remainder and _fetches_for(split.step.remainder)
        hooks = job.worker_hooks(index) if job.worker_hooks else ()
        hooks = list(hooks) if isinstance(hooks, Iterator) else hooks
        if isinstance(hooks, Collection) and any(isinstance(x, CheckpointSaver) for x in hooks):
            raise InvalidArgumentError(
                "A worker does not have the optimizer's state. Put CheckpointSaver in hooks, not "
                "in worker_hooks."
            )
        copies = [split.step.lr_scale, *(w for shard in split.shards for w in shard.state)]
        Resources.of(graph).declare(contents(graph).claim_path("copies"), _ReadOnly(copies))
        self._session = RemoteSession(
            graph, hooks, plugins=False, device=job.device, threads=job.threads
        )
        for number, (make_checks, error, on_failure) in enumerate(checkers):
            note = functools.partial(self._note_failure, number) if on_failure else None
            self._session.add_checks(make_checks, error=error, on_failure=note)
        self._is_open = True

    def compute(self, order: WorkOrder, *new_values: NewValues) -> tuple[Any, ...]:
        """Returns a report and each server's gradients; all `None` at the end of the data."""
        if not self._is_open:
            raise UnavailableError("It has been restarted.")
        split, engine = self._split, self._session.engine
        with engine.lock:
            has_gone_back = order.step < engine.step
            for name, value in (item for part in new_values for item in part.items()):
                self._store(name, value)
            split.go_to(engine, order.position)
            engine.state.store({split.graph.global_step: order.step})
            self._session.resume(has_gone_back)
        before = {x: engine.state.read(x) for x in split.changed}
        failures = self._failures = []
        if (found := self._run_until_due(order.feeds)) is None:
            engine.state.store(before)
            report = Report([], [], [], split.position(engine), failures) if failures else None
            return report, *(None for _ in split.shards)
        fetched, settings = found
        terms = fetched["terms"]
        # The servers add the terms' means, so each term carries an equal share of a change.
        changes = {x.name: [(engine.state.read(x) - before[x]) / len(terms)] for x in before}
        engine.state.store(before)
        given = [term | changes for term in terms]
        gradients = (
            [x for term in given for w in shard.variables for x in term[w.name]]
            for shard in split.shards
        )
        weights, losses = fetched["weights"].tolist(), fetched["losses"].tolist()
        return Report(weights, losses, settings, split.position(engine), failures), *gradients

    def close(self, error: BaseException | None) -> None:
        if self._is_open:
            self._session.finish(error)

    def _note_failure(self, checker: int, step: int, error: Exception) -> bool:
        self._failures.append((checker, str(error)))
        return True

    def _run_until_due(self, feeds: dict[str, Array]) -> tuple[Any, list[Array]] | None:
        """Runs one batch, or `Accumulate`'s window of them, and returns gradients and settings."""
        session, step, settings = self._session, self._split.step, None
        while not session.should_stop and (skipped := len(self._failures)) < _MAX_FAILURES:
            try:
                fetches = self._contribution, step.settings
                fetched, settings = session.run(fetches, feeds, targets=step.compute)
            except (EndOfData, StopIteration):
                if not session.should_stop:  # Some other data than that of training has ended.
                    raise
            else:
                if len(self._failures) == skipped and fetched.get("is_due", True):
                    return fetched, settings
        if settings is not None and self._remainder:
            leaves = _nest.leaves(self._remainder)
            with session.engine.lock:  # The session's hooks have seen each batch.
                values = session.engine.run(Request(session.graph, tuple(leaves)), ())
            fetched = _nest.refill(self._remainder, values)
            if fetched["is_due"]:
                return fetched, settings
        return None

    def _store(self, name: str, value: Any) -> None:
        """Stores a whole variable or some rows. A worker derives its seed from the chief's."""
        engine = self._session.engine
        if isinstance(value, tuple):
            engine.run(self._row_writers[name], value)
        elif name == contents(engine.graph).seed_slot.name and self._index:
            engine.device.write(name, (int(value) + self._index * SEED_STRIDE) & INT64_MAX)
        else:
            engine.device.write(name, value)


def _fetches_for(contribution: Contribution) -> dict[str, Any]:
    """The weights, the losses, each term's gradients by variable name, and any predicate."""
    terms = [{w.name: tensors_of(g) for g, w in term.pairs} for term in contribution.terms]
    fetches: dict[str, Any] = {
        "weights": contribution.weights(),
        "losses": contribution.losses(),
        "terms": terms,
    }
    return fetches if contribution.is_due is None else fetches | {"is_due": contribution.is_due}
