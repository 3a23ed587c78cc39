"""A worker: a session that turns each order into gradients, and keeps nothing of value."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numflow as nf
from numflow._arguments import INT64_MAX
from numflow._memory import Array
from numflow.compiler.passes.lower import Request
from numflow.distributed.server import News
from numflow.distributed.setup import Job, Parts, Position
from numflow.errors import InvalidArgumentError, UnavailableError
from numflow.graph.tensor import Tensor
from numflow.hooks.saver import CheckpointSaver
from numflow.ops.stateful import state
from numflow.optimizers.optimizer import tensors_of
from numflow.runtime import host_ops
from numflow.runtime.engine import Engine
from numflow.runtime.executable import EndOfData
from numflow.runtime.replicas import SEED_STRIDE


class Order(NamedTuple):
    step: int
    position: Position
    feeds: dict[str, Array]


class Report(NamedTuple):
    """What the chief needs to know of some gradients. They go straight to the servers."""

    weights: list[float]
    rate: float
    position: Position


class _ReadOnly(host_ops.Resource):
    """Refuses to let a worker's hook set what the chief and the servers hold."""

    _opens_with_session = True

    def __init__(self, variables: Iterable[Tensor]) -> None:
        self._variables = set(variables)

    def _open(self, engine: Engine) -> _ReadOnly:
        return self

    def note_write(self, values: Mapping[Tensor, Any]) -> None:
        for variable in self._variables.intersection(values):
            raise InvalidArgumentError(
                f"A worker's hook set {variable.name!r}, of which the worker has only a copy. Put "
                "the hook in hooks, not in worker_hooks."
            )


class Worker:
    def __init__(self, index: int) -> None:
        self._index, self._is_open = index, False

    def ping(self) -> None:
        """Answers once the process is up. `start` takes the answer, and so waits for it."""

    def start(self, job: Job, signature: list[str], is_guarded: bool, ping: None) -> None:
        if self._is_open:
            return
        self._parts = parts = Parts(job, index := self._index)
        for own, chiefs in zip(parts.signature(), signature, strict=False):
            if own != chiefs:
                raise InvalidArgumentError(
                    f"build must give all workers one model, but worker {index} has {own} where "
                    f"the chief has {chiefs}."
                )
        self._row_writers: dict[str, Request] = {}
        with parts.graph as graph:
            for shard in parts.shards:
                for w, at in shard.rows.items():
                    indices, rows = shard.update.feeds[at : at + 2]
                    write = state.write_rows(w, indices, rows)
                    self._row_writers[w.name] = Request(graph, (), (write,), (indices, rows))
        self._gradients = [{w.name: tensors_of(g) for g, w in term.pairs} for term in parts.terms]
        hooks = job.worker_hooks(index) if job.worker_hooks else ()
        hooks = list(hooks) if isinstance(hooks, Iterator) else hooks
        if isinstance(hooks, Collection) and any(isinstance(x, CheckpointSaver) for x in hooks):
            raise InvalidArgumentError(
                "A worker does not have the optimizer's state. Put CheckpointSaver in hooks, not "
                "in worker_hooks."
            )
        copies = [parts.rule.lr_scale, *(w for shard in parts.shards for w in shard.state)]
        graph._resources[graph._paths.claim("copies")] = _ReadOnly(copies)
        self._session = nf.MonitoredSession(
            graph, hooks, plugins=False, device=job.device, threads=job.threads
        )
        if is_guarded:
            nf.hooks.NanGuard().after_session_creation(self._session)
        self._is_open = True

    def compute(self, order: Order, *news: News) -> tuple[Any, ...]:
        """A report, and the gradients for each server. All are `None` if it has no more to give."""
        if not self._is_open:
            raise UnavailableError("It has been restarted.")
        parts, session, engine = self._parts, self._session, self._session._engine
        with engine.lock:
            has_gone_back = order.step < engine.step
            for name, value in (item for part in news for item in part.items()):
                self._take(name, value)
            parts.go_to(engine, order.position)
            engine.store({parts.graph.global_step: order.step})
            if has_gone_back:  # As after any recovery.
                session._roster.open(session._bare)
            session._training.ended.clear()
        nothing = (None,) * (1 + len(parts.shards))
        if session.should_stop:
            return nothing
        before = {x: engine.device.read(x.name) for x in parts.changed}
        try:
            weights, rate, terms = session.run(
                (parts.weights, parts.rate, self._gradients), order.feeds, targets=parts.compute
            )
        except (EndOfData, StopIteration):
            if session.should_stop:  # Else it was some other data than that of training.
                return nothing
            raise
        # The servers add the terms' means, so each term carries an equal share of a change.
        changes = {x.name: [(engine.device.read(x.name) - before[x]) / len(terms)] for x in before}
        engine.store(before)
        given = [term | changes for term in terms]
        gradients = (
            [x for term in given for w in shard.given for x in term[w.name]]
            for shard in parts.shards
        )
        return Report(weights.tolist(), float(rate), parts.position(engine)), *gradients

    def close(self, error: BaseException | None) -> None:
        if self._is_open:
            self._session._finish(error)

    def _take(self, name: str, value: Any) -> None:
        engine = self._session._engine
        if isinstance(value, tuple):
            engine.run(self._row_writers[name], value)
        elif name == engine.graph._seed_slot.name and self._index:
            engine.device.write(name, (int(value) + self._index * SEED_STRIDE) & INT64_MAX)
        else:
            engine.device.write(name, value)
