"""The chief's side of training. The chief alone decides which workers count, so all servers agree.

A round sends each idle worker an order. As reports come, the first `needed` workers' gradients go
to the servers by reference. Once every server has all of those, each is told to update.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.distributed import ctrl_c
from numflow.distributed.cluster import Cluster, Ref
from numflow.distributed.job_spec import JobSpec
from numflow.distributed.server import Server
from numflow.distributed.split_graph import Position, SplitGraph
from numflow.distributed.worker import Report, Worker, WorkOrder
from numflow.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    UnavailableError,
)
from numflow.graph.core import Tensor
from numflow.hooks.logger import log
from numflow.hooks.support import sigterm
from numflow.optimizers.contribution import tensors_of
from numflow.runtime.additions.checks import Checker
from numflow.runtime.engine import Engine
from numflow.runtime.host.replicas import LastUpdate, Tally, mean_loss

_CLOSE_SECONDS = 5.0  # How long the end waits for `on_error`, and for workers that are starting.
_SIGTERM_SECONDS = 1.0  # How long a step may go without an answer once SIGTERM has come.
_SHOWN_WORKERS = 5
# A first death may be the loss of a machine, so a start is tried twice.
_DIED_TWICE = (
    "Its process died twice while it started and ran build, as from a crash in native code, an "
    "exit or a lack of memory. Ray's log has the process's last output. {}"
).format


class WorkerProgress(Tally):
    """The workers' data positions and gradient counts, which the chief's checkpoints hold."""

    opens_with_session = False
    last_update: LastUpdate | None = None

    def __init__(self) -> None:
        self.positions: list[Position] = []
        self.accepted = self.dropped = 0

    def open(self, engine: Engine) -> WorkerProgress:
        return WorkerProgress()

    def counts(self) -> tuple[int, int, int]:
        return self.accepted, self.dropped, 0

    def state_dict(self) -> dict[str, Any]:
        counts = {"accepted": self.accepted, "dropped": self.dropped}
        return {"version": 1, "positions": self.positions, **counts}

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        self.positions = state["positions"]
        self.accepted, self.dropped = state["accepted"], state["dropped"]


@dataclass
class _WorkerRecord:
    """What the chief knows of a worker, which has at most one call under way.

    Attributes:
        refs: The results of that call: an order of the round `round`, or else the worker's start.
        counted: The last round in which the worker's gradients were used.
        version, constants: The version of the variables, and the constants, that it was last sent.
        has_left: Whether its data has ended, or one of its hooks has stopped it.
        failed_starts: How many of its starts in a row have ended in its death.
    """

    index: int
    actor: Any
    position: Position = field(default_factory=dict)
    refs: list[Ref] = field(default_factory=list)
    round: int | None = None
    counted: int = 0
    version: int = -1
    constants: Ref = None
    has_left: bool = False
    failed_starts: int = 0
    last_failure: str = ""

    @property
    def is_lost(self) -> bool:
        return self.failed_starts > 1


class Coordinator:
    """Starts the workers and servers, and makes rounds with them.

    Between `push` and `pull` the servers have the authoritative variables; otherwise the chief's
    engine has. Loads and rounds are numbered in one sequence, and a version of the variables is the
    number of the load or round that made it.
    """

    def __init__(self, cluster: Cluster, job: JobSpec, split: SplitGraph) -> None:
        self._cluster, self._job, self._split = cluster, job, split
        self._servers: list[Any] = []
        self._workers: list[_WorkerRecord] = []
        self._synced: dict[Tensor, Array] = {}  # What the servers and workers had at the last pull.
        self._last_number = self._loaded = self._version = self._previous = 0
        self._latest_changes: list[Ref] = []  # What turns the previous version into this one.
        self._whole_values: list[Ref] = []  # This version, for workers that are further behind.
        self._values: dict[Tensor, Array] = {}  # The session's values at the last push.
        self._constants: Ref = None
        self._has_failed_to_load = False
        self._last_update: LastUpdate | None = None
        self.step = self._accepted = self._dropped = 0

    def push(self, engine: Engine, progress: WorkerProgress) -> None:
        """Sends out what the chief's hooks, or a checkpoint, have changed."""
        cluster, split = self._cluster, self._split
        if not self._servers:
            self._spawn(engine.checks.checkers)
        synced, self._synced = self._synced, {}  # In case no pull follows.

        def changed(variables: Iterable[Tensor]) -> bool:
            values = {x: engine.state.read(x) for x in variables}
            self._values |= values
            return any(x not in synced or _differ(synced[x], values[x]) for x in values)

        if changed(split.constants):
            self._constants = cluster.put({x.name: self._values[x] for x in split.constants})
        positions, own = progress.positions, split.position(engine)
        if len(positions) != len(self._workers) or positions[0]["counters"] != own["counters"]:
            # The job is new, or has another number of workers, or has been rewound.
            positions = [own] * len(self._workers)
        has_moved = positions != [worker.position for worker in self._workers]
        if changed(x for shard in split.shards for x in shard.state) or has_moved:
            self._load_servers(positions)
        self.step, self._accepted, self._dropped = engine.step, progress.accepted, progress.dropped

    def pull(self, progress: WorkerProgress) -> tuple[dict[Tensor, Array], Position]:
        """Fetches the variables, and the position of worker 0, for the chief's session to take."""
        graph, values = self._split.graph, dict[Tensor, Array]()
        for part in self._answers(self._call_servers("read", True)):
            values |= {graph[name]: value for name, value in part.items()}
        self._synced, self._values = self._values | values, {}
        progress.positions = [worker.position for worker in self._workers]
        progress.accepted, progress.dropped = self._accepted, self._dropped
        progress.last_update = self._last_update
        return values | {graph.global_step: np.array(self.step)}, progress.positions[0]

    def advance(self, feeds: dict[str, Array]) -> bool:
        """Makes one update. Returns false if too few workers have data left or want to go on."""
        deadline = time.monotonic() + (self._job.timeout or math.inf)
        while True:
            reports, receipts = self._collect(feeds, deadline)
            if len(reports) < self._job.needed:
                return False
            try:
                answers = self._answers(receipts)
                break
            except UnavailableError:
                # If the servers pass the check, gradients were lost on the way.
                self._answers(self._call_servers("check"))
        count = len(self._servers)  # A retry may have changed which gradients came last.
        squared_norm = math.fsum(x for i in range(count) for x in max(answers[i::count], key=len))
        with ctrl_c.postponed():
            update = self._last_number, squared_norm, reports[min(reports)].settings
            self._latest_changes = self._call_servers("update", *update)
            self._whole_values = (
                []
                if any(shard.index_places for shard in self._split.shards)
                else self._latest_changes
            )
            self._previous, self._version = self._version, self._last_number
            self.step, self._accepted = self.step + 1, self._accepted + len(reports)
            loss = mean_loss((reports[i].weights, reports[i].losses) for i in sorted(reports))
            rate, means = float(update[-1][0]), functools.cache(self._applied_means)
            self._last_update = LastUpdate(loss, rate, means)
            for index, report in reports.items():
                worker = self._workers[index]
                worker.position, worker.counted = report.position, self._last_number
        return True

    def close(self, error: BaseException | None) -> None:
        """Ends all actors. It waits for the workers only if they have hooks to end."""
        cluster, actors = self._cluster, [worker.actor for worker in self._workers] + self._servers
        told = error and CancelledError(f"Training has failed with {error!r}.")
        try:
            refs = [cluster.call(actor, "close", told, retries=False) for actor in actors]
            if self._job.worker_hooks and self._workers:
                cluster.wait(refs[: len(self._workers)], len(self._workers), _CLOSE_SECONDS)
                if not error:
                    self._wait_for_ends(refs)
        finally:
            self._workers, self._servers = [], []
            for actor in actors:
                cluster.end(actor)

    def _applied_means(self) -> list[Array]:
        """Fetches the latest update's mean gradients, in the order of the optimizer's pairs."""
        if not self._servers:
            raise FailedPreconditionError("The job has ended, and its servers had the gradients.")
        found: dict[Tensor, Array] = {}
        answers = self._answers(self._call_servers("applied"))
        for shard, means in zip(self._split.shards, answers, strict=True):
            found |= zip(shard.means, means, strict=True)
        updates = self._split.step.updates.values()
        return [found[x] for update in updates for x in tensors_of(update.mean)]

    def _wait_for_ends(self, refs: list[Ref]) -> None:
        """Waits for the workers that have started. Any other may have no machine, and no hooks."""
        started = {
            refs[worker.index]: worker
            for worker in self._workers
            if worker.round is not None or not worker.refs or self._cluster.wait(worker.refs, 1, 0)
        }
        for ref in self._cluster.wait([*started], len(started), self._job.timeout):
            with contextlib.suppress(UnavailableError):
                self._get(ref, f"worker {started[ref].index}")

    def _spawn(self, checkers: list[Checker]) -> None:
        # A worker only notes its failures, so it needs no copy of the hook that decides on them.
        self._checkers = list(checkers)
        sent = [x._replace(on_failure=x.on_failure and _ask_chief) for x in checkers]
        cluster, self._sent_job = self._cluster, self._cluster.put(self._job)
        self._start_arguments = self._sent_job, self._split.signature(), sent
        for index in range(len(self._split.shards)):
            self._servers.append(cluster.spawn(Server, index, None))
        for index in range(self._job.workers):
            self._workers.append(
                _WorkerRecord(index, cluster.spawn(Worker, index, self._job.device))
            )
            self._start(self._workers[-1])

    def _start(self, worker: _WorkerRecord) -> None:
        worker.refs = [self._call_once(worker.actor, "start", *self._start_arguments)]
        worker.round, worker.version, worker.constants = None, -1, None

    def _call_once(self, actor: Any, method: str, *arguments: Any) -> Ref:
        """Makes a call that runs `build`. It waits for the actor to be up, but is never retried."""
        is_up = self._cluster.call(actor, "ping")
        return self._cluster.call(actor, method, *arguments, is_up, retries=False)

    def _load_servers(self, positions: Sequence[Position]) -> None:
        """Gives the servers the chief's state as a new version, and the workers `positions`."""
        self._last_number += 1
        self._loaded = self._version = self._previous = self._last_number
        self._latest_changes, self._whole_values = [], []
        for worker, position in zip(self._workers, positions, strict=True):
            worker.position, worker.has_left = position, False
        loads = []
        for server, shard in zip(self._servers, self._split.shards, strict=True):
            values = {x.name: self._values[x] for x in shard.state}
            loads.append(self._call_once(server, "load", self._sent_job, self._version, values))
        try:
            self._answers(loads)
        except UnavailableError as error:
            if self._has_failed_to_load:
                raise CancelledError(f"A server cannot start. {_DIED_TWICE(error)}") from error
            self._has_failed_to_load = True
            raise
        self._has_failed_to_load = False

    def _collect(
        self, feeds: dict[str, Array], deadline: float
    ) -> tuple[dict[int, Report], list[Ref]]:
        """Starts a round, and returns its reports and the servers' receipts for the gradients."""
        self._last_number += 1
        job, reports, receipts = self._job, dict[int, Report](), list[Ref]()
        held: dict[int, list[Ref]] = {}
        # Among equally fast workers, the last to be asked is late. Ask first those whose gradients
        # have counted least recently, so that the same worker is not always dropped.
        workers = sorted(self._workers, key=lambda worker: worker.counted)
        while late := self._next_to_answer(workers, 0):
            self._receive(late)
        while len(reports) < job.needed <= sum(not worker.has_left for worker in workers):
            able = [worker for worker in workers if not (worker.has_left or worker.is_lost)]
            ended = sum(worker.has_left for worker in workers)
            if len(able) < job.needed <= len(able) + ended:
                break  # Too many workers have reached the end of their data.
            if len(able) < job.needed:
                raise CancelledError(f"Too few workers are left {self._counts(reports)}")
            for worker in able:
                if not worker.refs and worker.index not in reports:
                    self._send_order(worker, feeds)
            if not (first := self._next_by(deadline, workers)):
                if len(reports) + ended >= job.needed:
                    log(f"Too few workers with data left answered {self._counts(reports)}")
                    break
                raise DeadlineExceededError(
                    f"Too few workers answered in {job.timeout:g} s {self._counts(reports)}"
                )
            gradients = first.refs[1:]
            if report := self._receive(first):
                reports[first.index], held[first.index] = report, gradients
            # With no backups, gradients are added in the workers' order, for repeatable results.
            for index in sorted(held):
                if job.needed < job.workers or index == len(reports) - len(held):
                    for server, part in zip(self._servers, held.pop(index), strict=True):
                        message = (
                            self._version,
                            self._last_number,
                            index,
                            reports[index].weights,
                            part,
                        )
                        receipts.append(self._cluster.call(server, "add", *message))
        return reports, receipts

    def _next_by(self, deadline: float, workers: list[_WorkerRecord]) -> _WorkerRecord | None:
        """The next worker to answer before `deadline`, if any does."""
        while (left := deadline - time.monotonic()) > 0:
            is_last_chance = sigterm.has_arrived
            if worker := self._next_to_answer(workers, min(left, _SIGTERM_SECONDS)):
                return worker
            if is_last_chance:  # Whatever is ending this process may have ended the workers too.
                raise CancelledError("SIGTERM came.")
        return None

    def _next_to_answer(self, workers: list[_WorkerRecord], seconds: float) -> _WorkerRecord | None:
        busy = {worker.refs[0]: worker for worker in workers if worker.refs}
        ready = busy and self._cluster.wait([*busy], 1, seconds)
        return busy[ready[0]] if ready else None

    def _send_order(self, worker: _WorkerRecord, feeds: dict[str, Array]) -> None:
        """Asks `worker` for gradients, and sends it the values that it lacks."""
        lacking = [] if worker.constants is self._constants else [self._constants]
        if worker.version != self._version:
            if worker.version != self._previous and not self._whole_values:
                self._whole_values = self._call_servers("read", False)
            lacking += (
                self._latest_changes if worker.version == self._previous else self._whole_values
            )
        order, results = WorkOrder(self.step, worker.position, feeds), 1 + len(self._servers)
        worker.refs = self._cluster.call(
            worker.actor, "compute", order, *lacking, results=results, retries=False
        )
        worker.round, worker.version, worker.constants = (
            self._last_number,
            self._version,
            self._constants,
        )

    def _receive(self, worker: _WorkerRecord) -> Report | None:
        """Takes a worker's answer, and returns its report if that counts in this round."""
        ref, worker.refs = worker.refs[0], []
        try:
            report: Report | None = self._get(ref, f"worker {worker.index}")
        except UnavailableError as error:
            worker.failed_starts = worker.failed_starts + 1 if worker.round is None else 0
            worker.last_failure = _DIED_TWICE(error) if worker.is_lost else str(error)
            if not worker.is_lost:
                self._start(worker)
            self._answers(self._call_servers("check"))  # The error may be a server's.
            fate = "could not start" if worker.is_lost else "was lost, and will rejoin"
            message = f"step {self.step}: worker {worker.index} {fate}: {worker.last_failure}"
            log(message.splitlines()[0])
            return None
        if worker.round is None or worker.round < self._loaded:
            self._dropped += bool(report and report.weights)
        elif report is None:
            worker.has_left = True
        else:
            for number, message in report.failures:
                self._checkers[number].skip_or_raise(self.step, message)
            if worker.round == self._last_number and report.weights:
                return report
            worker.position, self._dropped = report.position, self._dropped + bool(report.weights)
        return None

    def _call_servers(self, method: str, *arguments: Any) -> list[Ref]:
        return [self._cluster.call(x, method, self._version, *arguments) for x in self._servers]

    def _answers(self, refs: list[Ref]) -> list[Any]:
        """Waits for the results of calls to the servers."""
        if len(self._cluster.wait(refs, len(refs), self._job.timeout)) < len(refs):
            raise DeadlineExceededError(
                f"A parameter server gave no answer in {self._job.timeout:g} s."
            )
        return [self._get(ref, "a parameter server") for ref in refs]

    def _get(self, ref: Ref, who: str) -> Any:
        try:
            return self._cluster.get(ref)
        except Exception as error:
            error.add_note(f"  in {who}")
            raise

    def _counts(self, reports: Mapping[int, Report]) -> str:
        """Describes a round that is short of gradients, for an error message."""
        lines = [
            f" Worker {worker.index} {'has not started' if worker.round is None else 'is busy'}."
            + (worker.last_failure and f" Its last failure: {worker.last_failure}")
            for worker in self._workers
            if worker.refs or worker.is_lost
        ]
        counts = f"Gradients: {len(reports)} arrived, {self._job.needed} needed."
        return f"at step {self.step}. {counts}{''.join(lines[:_SHOWN_WORKERS])}"


def _ask_chief(step: int, error: Exception) -> bool:
    """Stands for a checker's `on_failure` on its way to a worker."""
    return True


def _differ(a: Array, b: Array) -> bool:
    """Whether `a` and `b` differ in any bit, so that a NaN equals itself."""
    return bool((a.view(f"u{a.itemsize}") != b.view(f"u{b.itemsize}")).any())
