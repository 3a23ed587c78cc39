"""The chief's side of training: it alone decides which workers count, so all servers agree.

A round sends each idle worker an order. As reports come, the first `needed` workers' gradients go
to the servers by reference. Once every server has them all, each is told to update.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.distributed import ctrl_c
from numflow.distributed.cluster import Cluster, Ref
from numflow.distributed.server import Server
from numflow.distributed.setup import Job, Parts, Position
from numflow.distributed.worker import Order, Report, Worker
from numflow.errors import CancelledError, DeadlineExceededError, UnavailableError
from numflow.graph.tensor import Tensor
from numflow.hooks.dispatch import sigterm
from numflow.hooks.logger import log
from numflow.runtime.engine import Engine
from numflow.runtime.replicas import Tally

_LAST_WORDS_SECONDS = 5.0  # The wait for workers' `on_error`, and for those that are starting.
_SIGTERM_SECONDS = 1.0  # How long a step may go without an answer once SIGTERM has come.
_SHOWN_WORKERS = 5
# Once may be the loss of a machine.
_DIED_TWICE = (
    "Its process died twice while it started and ran build, as from a crash in native code, an "
    "exit or a lack of memory. Ray's log has the process's last output. {}"
).format


class Progress(Tally):
    """The part of the chief's checkpoints that is about the workers."""

    _opens_with_session = False

    def __init__(self) -> None:
        self.positions: list[Position] = []
        self.accepted = self.dropped = 0

    def _open(self, engine: Engine) -> Progress:
        return Progress()

    def counts(self) -> tuple[int, int, int]:
        return self.accepted, self.dropped, 0

    def state_dict(self) -> dict[str, Any]:
        return {"version": 1, **vars(self)}

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        self.positions = state["positions"]
        self.accepted, self.dropped = state["accepted"], state["dropped"]


@dataclass
class _Seat:
    """What the chief knows of a worker. It has at most one call under way.

    Attributes:
        refs: The results of that call, which is an order of the round `round`, or else its start.
        counted: The last round in which its gradients were used.
        version, constants: Those of the variables that it was last sent.
        has_left: Its data has ended, or one of its hooks has stopped it.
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
    trouble: str = ""

    @property
    def is_lost(self) -> bool:
        return self.failed_starts > 1


class Rounds:
    """Between `push` and `pull` the servers have the variables of record, and else `engine` has."""

    def __init__(self, cluster: Cluster, job: Job, parts: Parts) -> None:
        self._cluster, self._job, self._parts = cluster, job, parts
        self._servers: list[Any] = []
        self._seats: list[_Seat] = []
        self._synced: dict[Tensor, Array] = {}  # What the others had at the last push or pull.
        self._number = self._loaded = self._version = self._previous = 0
        self._news: list[Ref] = []  # What turns the previous version into this one.
        self._whole: list[Ref] = []
        self._values: dict[Tensor, Array] = {}  # The session's, at the last push.
        self._constants: Ref = None
        self._has_failed_to_load = False
        self.step = self._accepted = self._dropped = 0

    def push(self, engine: Engine, progress: Progress) -> None:
        """Hands over what the chief's hooks, or a checkpoint, have changed."""
        cluster, parts = self._cluster, self._parts
        if not self._servers:
            self._spawn(bool(engine.guards))
        synced, self._synced = self._synced, {}  # In case no pull follows.

        def changed(variables: Iterable[Tensor]) -> bool:
            values = {x: engine.device.read(x.name) for x in variables}
            self._values |= values
            return any(x not in synced or _differ(synced[x], values[x]) for x in values)

        if changed(parts.constants):
            self._constants = cluster.put({x.name: self._values[x] for x in parts.constants})
        positions, own = progress.positions, parts.position(engine)
        if len(positions) != len(self._seats) or positions[0]["counters"] != own["counters"]:
            positions = [own] * len(self._seats)  # A new job, another team, or a rewind.
        has_moved = positions != [seat.position for seat in self._seats]
        if changed(x for shard in parts.shards for x in shard.state) or has_moved:
            self._load(positions)
        self.step, self._accepted, self._dropped = engine.step, progress.accepted, progress.dropped

    def pull(self, progress: Progress) -> tuple[dict[Tensor, Array], Position]:
        """The variables for the chief's session to store, and the position for it to take."""
        graph, values = self._parts.graph, dict[Tensor, Array]()
        for part in self._answers(self._tell("read", True)):
            values |= {graph[name]: value for name, value in part.items()}
        self._synced, self._values = self._values | values, {}
        progress.positions = [seat.position for seat in self._seats]
        progress.accepted, progress.dropped = self._accepted, self._dropped
        return values | {graph.global_step: np.array(self.step)}, progress.positions[0]

    def advance(self, feeds: dict[str, Array]) -> bool:
        """Makes one update, unless too few workers have data left or want to go on."""
        deadline = time.monotonic() + (self._job.timeout or math.inf)
        while True:
            reports, receipts = self._collect(feeds, deadline)
            if len(reports) < self._job.needed:
                return False
            try:
                answers = self._answers(receipts)
                break
            except UnavailableError:
                self._answers(self._tell("check"))  # If they pass, gradients were lost on the way.
        scale, limit = 1.0, self._parts.rule.clip_norm
        if limit is not None:
            count = len(self._servers)  # A retry may have changed which gradients came last.
            squares = [x for i in range(count) for x in max(answers[i::count], key=len)]
            scale = limit / max(math.sqrt(math.fsum(squares)), limit)
        with ctrl_c.postponed():
            self._news = self._tell("update", self._number, reports[min(reports)].rate, scale)
            self._whole = [] if any(shard.rows for shard in self._parts.shards) else self._news
            self._previous, self._version = self._version, self._number
            self.step, self._accepted = self.step + 1, self._accepted + len(reports)
            for index, report in reports.items():
                seat = self._seats[index]
                seat.position, seat.counted = report.position, self._number
        return True

    def close(self, error: BaseException | None) -> None:
        """Ends all actors. It waits for a worker only if that has hooks to tell."""
        cluster, actors = self._cluster, [seat.actor for seat in self._seats] + self._servers
        told = error and CancelledError(f"Training has failed with {error!r}.")
        try:
            refs = [cluster.call(actor, "close", told, retries=False) for actor in actors]
            if self._job.worker_hooks and self._seats:
                cluster.wait(refs[: len(self._seats)], len(self._seats), _LAST_WORDS_SECONDS)
                if not error:
                    self._hear_ends(refs)
        finally:
            self._seats, self._servers = [], []
            for actor in actors:
                cluster.end(actor)

    def _hear_ends(self, refs: list[Ref]) -> None:
        """A worker that has not started may have no machine, and has no hooks yet."""
        started = {
            refs[seat.index]: seat
            for seat in self._seats
            if seat.round is not None or not seat.refs or self._cluster.wait(seat.refs, 1, 0)
        }
        for ref in self._cluster.wait([*started], len(started), self._job.timeout):
            with contextlib.suppress(UnavailableError):
                self._get(ref, f"worker {started[ref].index}")

    def _spawn(self, is_guarded: bool) -> None:
        cluster, self._sent_job = self._cluster, self._cluster.put(self._job)
        self._greeting = self._sent_job, self._parts.signature(), is_guarded
        for index in range(len(self._parts.shards)):
            self._servers.append(cluster.spawn(Server, index, None))
        for index in range(self._job.workers):
            self._seats.append(_Seat(index, cluster.spawn(Worker, index, self._job.device)))
            self._start(self._seats[-1])

    def _start(self, seat: _Seat) -> None:
        seat.refs = [self._call_once(seat.actor, "start", *self._greeting)]
        seat.round, seat.version, seat.constants = None, -1, None

    def _call_once(self, actor: Any, method: str, *arguments: Any) -> Ref:
        """A call that runs `build`. It waits for the actor to be up, but is not sent again."""
        is_up = self._cluster.call(actor, "ping")
        return self._cluster.call(actor, method, *arguments, is_up, retries=False)

    def _load(self, positions: Sequence[Position]) -> None:
        self._number += 1
        self._loaded = self._version = self._previous = self._number
        self._news, self._whole = [], []
        for seat, position in zip(self._seats, positions, strict=True):
            seat.position, seat.has_left = position, False
        loads = []
        for server, shard in zip(self._servers, self._parts.shards, strict=True):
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
        """A new round's reports, and the servers' receipts for their gradients."""
        self._number += 1
        job, reports, receipts = self._job, dict[int, Report](), list[Ref]()
        held: dict[int, list[Ref]] = {}
        # Of equally fast workers the last to be asked is late, so that must not always be the same.
        seats = sorted(self._seats, key=lambda seat: seat.counted)
        while late := self._next_to_answer(seats, 0):
            self._hear(late)
        while len(reports) < job.needed <= sum(not seat.has_left for seat in seats):
            able = [seat for seat in seats if not (seat.has_left or seat.is_lost)]
            ended = sum(seat.has_left for seat in seats)
            if len(able) < job.needed <= len(able) + ended:
                break  # The workers that there are have come to the end of their data.
            if len(able) < job.needed:
                raise CancelledError(f"Too few workers are left {self._counts(reports)}")
            for seat in able:
                if not seat.refs and seat.index not in reports:
                    self._order(seat, feeds)
            if not (first := self._next_by(deadline, seats)):
                if len(reports) + ended >= job.needed:
                    log(f"Too few workers with data left answered {self._counts(reports)}")
                    break
                raise DeadlineExceededError(
                    f"Too few workers answered in {job.timeout:g} s {self._counts(reports)}"
                )
            gradients = first.refs[1:]
            if report := self._hear(first):
                reports[first.index], held[first.index] = report, gradients
            # With no backups they are added in the workers' order, so that results repeat exactly.
            for index in sorted(held):
                if job.needed < job.workers or index == len(reports) - len(held):
                    for server, part in zip(self._servers, held.pop(index), strict=True):
                        message = self._version, self._number, index, reports[index].weights, part
                        receipts.append(self._cluster.call(server, "add", *message))
        return reports, receipts

    def _next_by(self, deadline: float, seats: list[_Seat]) -> _Seat | None:
        while (left := deadline - time.monotonic()) > 0:
            is_last_chance = sigterm.has_arrived
            if seat := self._next_to_answer(seats, min(left, _SIGTERM_SECONDS)):
                return seat
            if is_last_chance:  # Whatever is ending this process may have ended the workers too.
                raise CancelledError("SIGTERM came.")
        return None

    def _next_to_answer(self, seats: list[_Seat], seconds: float) -> _Seat | None:
        busy = {seat.refs[0]: seat for seat in seats if seat.refs}
        ready = busy and self._cluster.wait([*busy], 1, seconds)
        return busy[ready[0]] if ready else None

    def _order(self, seat: _Seat, feeds: dict[str, Array]) -> None:
        news = [] if seat.constants is self._constants else [self._constants]
        if seat.version != self._version:
            if seat.version != self._previous and not self._whole:
                self._whole = self._tell("read", False)
            news += self._news if seat.version == self._previous else self._whole
        order, results = Order(self.step, seat.position, feeds), 1 + len(self._servers)
        seat.refs = self._cluster.call(
            seat.actor, "compute", order, *news, results=results, retries=False
        )
        seat.round, seat.version, seat.constants = self._number, self._version, self._constants

    def _hear(self, seat: _Seat) -> Report | None:
        """The worker's report, if it counts in this round."""
        ref, seat.refs = seat.refs[0], []
        try:
            report: Report | None = self._get(ref, f"worker {seat.index}")
        except UnavailableError as error:
            seat.failed_starts = seat.failed_starts + 1 if seat.round is None else 0
            seat.trouble = _DIED_TWICE(error) if seat.is_lost else str(error)
            if not seat.is_lost:
                self._start(seat)
            self._answers(self._tell("check"))  # It may only have passed on a server's loss.
            fate = "could not start" if seat.is_lost else "was lost, and will rejoin"
            log(f"step {self.step}: worker {seat.index} {fate}: {seat.trouble}".splitlines()[0])
            return None
        if seat.round is None or seat.round < self._loaded:
            self._dropped += report is not None
        elif report is None:
            seat.has_left = True
        elif seat.round == self._number:
            return report
        else:
            seat.position, self._dropped = report.position, self._dropped + 1
        return None

    def _tell(self, method: str, *arguments: Any) -> list[Ref]:
        return [self._cluster.call(x, method, self._version, *arguments) for x in self._servers]

    def _answers(self, refs: list[Ref]) -> list[Any]:
        """Of the servers."""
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
        lines = [
            f" Worker {seat.index} {'has not started' if seat.round is None else 'is busy'}."
            + (seat.trouble and f" Its last failure: {seat.trouble}")
            for seat in self._seats
            if seat.refs or seat.is_lost
        ]
        counts = f"Gradients: {len(reports)} arrived, {self._job.needed} needed."
        return f"at step {self.step}. {counts}{''.join(lines[:_SHOWN_WORKERS])}"


def _differ(a: Array, b: Array) -> bool:
    """In any bit, so that a NaN equals itself."""
    return bool((a.view(f"u{a.itemsize}") != b.view(f"u{b.itemsize}")).any())
