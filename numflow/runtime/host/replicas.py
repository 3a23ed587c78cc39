"""Synchronous training on threads: the group that the workers' sessions share.

The group holds the authoritative copy of the variables, and an accumulator for each gradient. The
worker whose gradients complete a round makes the update in its own session and publishes the new
variables, which the other workers copy.
"""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numflow._arguments import INT64_MAX, real
from numflow._memory import Array
from numflow.compiler.request import Request
from numflow.declarations.training import Trained
from numflow.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NumflowError,
    OutOfRangeError,
)
from numflow.graph.core import Node, Tensor, contents, type_of
from numflow.graph.op import Effect
from numflow.graph.walk import ancestors
from numflow.ops.stateful import state
from numflow.runtime.accumulators.gradient_means import GradientMeans
from numflow.runtime.accumulators.waits import Wait
from numflow.runtime.checkpoints import training_data
from numflow.runtime.engine import Engine
from numflow.runtime.executable import EndOfData, FailedCheck
from numflow.runtime.host import containers, host_ops
from numflow.runtime.stops import Stopped

_OUT_OF_DATA, _FAILED, _STOPPED = "ran out of data", "failed", "stopped"
_RATE = "/lr_scale"  # Setting a variable with this suffix makes no gradient stale.
_WRITES = state.ASSIGN, state.ASSIGN_ADD
_MAX_BACKLOG = 16  # How many updates may wait for the step targets of an idle worker.
SEED_STRIDE = 0x9E3779B97F4A7C15  # Far from the small steps between seeds that people choose.

_Values = Mapping[str, Array]


class PeersOutOfData(OutOfRangeError):
    """Training is over, because too many of the other workers have run out of data."""


class LastUpdate(NamedTuple):
    """What the latest update from several workers applied.

    `means` gives the mean gradients, in the layout that `GradientMeans` describes.
    """

    loss: float
    rate: float
    means: Callable[[], Sequence[Array]]


def mean_loss(parts: Iterable[tuple[Sequence[float], Sequence[float]]]) -> float:
    """The loss of an update, from each worker's weights and losses for the terms of its loss."""
    terms = zip(*(zip(weights, losses, strict=True) for weights, losses in parts), strict=True)
    return sum(
        sum(weight * loss for weight, loss in term if weight) / total
        for term in terms
        if (total := sum(weight for weight, _ in term))
    )


class Tally(host_ops.Resource):
    """A resource that counts workers' gradients, for `ReplicaLogger`."""

    def counts(self) -> tuple[int, int, int]:
        """The numbers of gradients accepted and dropped in all, and dropped of this session's."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Replica:
    """The declaration by which a graph's sessions join a group of workers.

    Attributes:
        needed, total: How many workers' gradients an update takes, and how many workers there are.
        update: The run that updates the variables, and fetches the rate. Its first feeds are the
            gradients' means, and the rest are settings, such as a learning rate.
        gradients: How many of those feeds are means.
        written: The variables that the update writes.
        shared: Those variables, and the ones that the update or the gradients read.
    """

    container: str
    name: str
    needed: int
    total: int
    update: Request
    gradients: int
    written: tuple[Tensor, ...]
    shared: tuple[Tensor, ...]

    opens_with_session = True

    def signature(self) -> list[str]:
        """Describes what all the workers of a group must agree on."""
        variables = (f"{x.name} as {type_of(x)}" for x in self.shared)
        means = [f"a gradient as {type_of(x)}" for x in self.update.feeds[: self.gradients]]
        return [f"{self.needed} of {self.total} workers", *sorted(variables), *means, "no more"]

    def open(self, engine: Engine) -> Member:
        return Member(self, engine)


class NoGroup(host_ops.Resource):
    """The declaration that replaces a `Replica` when a distributed job takes over its updates."""

    opens_with_session = False
    last_update = None

    def open(self, engine: Engine) -> NoGroup:
        return self

    def step(self, *arguments: Any) -> bool:
        raise FailedPreconditionError("Only nf.distributed.train can run this, in this graph.")


class ReplicaGroup:
    """The state that the workers share. Callers hold `lock`.

    It refers to workers by number or weakly, so that it keeps no abandoned session alive.

    Attributes:
        version: A number that changes whenever earlier gradients become stale.
        seeds: The seed of each worker whose session is open.
        active: The workers with open sessions that have trained. There are at most `total`.
        absent: Why each worker that will give no more gradients left.
        arrived: The weights and losses of the workers whose gradients the current round has.
        position: The data positions and random counters of the latest checkpoint restored.
        edits: What workers' own ops have written to variables, for the next update to start from.
        edited_at: For each such variable, how many updates there had been at its latest edit.
    """

    def __init__(self, replica: Replica, values: dict[str, Array]) -> None:
        self.lock, self.signature, self.values = threading.RLock(), replica.signature(), values
        self.needed, self.total = replica.needed, replica.total
        self.sums = GradientMeans(replica.update.feeds[: replica.gradients])
        self.version = self.updates = self.accepted = self.dropped = self.joined = 0
        self.seeds: weakref.WeakKeyDictionary[Member, int] = weakref.WeakKeyDictionary()
        self.active: weakref.WeakSet[Member] = weakref.WeakSet()
        self.position: dict[str, Array] = {}
        self.edits: dict[str, Array] = {}
        self.edited_at: dict[str, int] = {}
        self.trainers: set[int] = set()  # A session may also be there only to evaluate.
        self.absent: dict[int, str] = {}
        self.arrived: dict[int, tuple[list[float], list[float]]] = {}
        self.last_update: LastUpdate | None = None
        self.waits: list[Wait] = []
        self.is_reset = False

    def add(
        self, worker: int, gradients: Sequence[Array], weights: list[float], losses: list[float]
    ) -> None:
        self.sums.add(gradients, weights)
        self.arrived[worker] = weights, losses
        self.accepted += 1

    def next_round(self, error: NumflowError | None = None) -> None:
        """Gives up the round, and wakes the workers that wait. Its gradients count as dropped."""
        self.accepted -= len(self.arrived)
        self.dropped += len(self.arrived)
        self.sums.clear()
        self.arrived = {}
        self.wake(error)

    def wake(self, error: NumflowError | None) -> None:
        """Ends all waits for the update, with `error` if there is one."""
        for wait in self.waits:
            if error:
                wait.fail(error)
            else:
                wait.result = True
                wait.wake()
        self.waits = []

    def counts(self) -> str:
        """Describes the round and the workers, for an error message."""
        reasons = collections.Counter(self.absent.values())
        return (
            f"Gradients: {len(self.arrived)} arrived, {self.needed} needed, {self.dropped} dropped "
            f"as stale. Workers: {self.joined} of {self.total} joined"
            + "".join(f", {count} {reason}" for reason, count in reasons.items())
        )

    def shortage(self) -> NumflowError | None:
        """The error to raise if too few workers are left to complete the round."""
        if self.is_reset:
            return CancelledError("The workers' container was reset. Open new sessions.")
        if (
            max(len(self.trainers), self.total) - len(self.absent.keys() - self.arrived)
            >= self.needed
        ):
            return None
        reasons = set(self.absent.values())
        kind = PeersOutOfData if reasons - {_STOPPED} == {_OUT_OF_DATA} else CancelledError
        return kind(f"Too few workers are left. {self.counts()}.")

    def _reset(self) -> None:
        with self.lock:
            self.is_reset = True
            self.next_round(self.shortage())


class Member(Tally):
    """One session's membership of a group. Callers hold the session's lock."""

    def __init__(self, replica: Replica, engine: Engine) -> None:
        self._replica, self._engine = replica, engine
        self._shared = {x.name: x for x in replica.shared}
        self._held: dict[str, Array] = {}  # The group's arrays that the session has copies of.
        self.dropped = 0
        self.last_update: LastUpdate | None = None  # As of this session's latest step.
        self._position: dict[str, Array] = {}  # The group's position, once the session has it.
        # Whether the session has restored a checkpoint since its last step, and so has a position
        # of its own.
        self._has_restored = False
        self._editable: list[Tensor] = []  # The shared variables that the user's own ops write.
        self._graph_size = 0  # The number of nodes when `_editable` was found.
        # The updates that the step targets have yet to see, with the variables before and after.
        self._backlog: collections.deque[tuple[LastUpdate, _Values, _Values]] = collections.deque()
        with containers.lock:
            self.group = self._find_group()
            with self.group.lock:
                self._number = self.group.joined = self.group.joined + 1
                self._counted = self._updates = self._version = 0
                self._take_own_seed()
                self._pull()

    def step(
        self,
        run: host_ops.HostRun,
        node: Node,
        weights: Array,
        losses: Array,
        inputs: Sequence[Array],
    ) -> bool:
        """Gives gradients, waits for the update if they count, and takes the newest variables.

        Returns whether the gradients counted, which stale ones do not.
        """
        group, wait = self.group, None
        with group.lock:
            self._require_room("train")
            group.active.add(self)
            self._offer_edits()
            group.trainers.add(self._number)
            group.absent.pop(self._number, None)
            is_fresh = self._version == group.version
            if not is_fresh:
                group.dropped += 1
                self.dropped += 1
            elif error := group.shortage():
                raise error
            else:
                self._contribute(inputs, weights, losses)
                if self._number in group.arrived:
                    group.waits.append(wait := Wait(False, 0))
        if wait:
            self._wait(run, wait, node.attrs["timeout"])
        with group.lock:
            self._pull()
            self._run_step_targets()
            self.last_update = group.last_update
        self.updates_received += self._updates - self._counted
        self._counted, self._has_restored = self._updates, False
        return is_fresh

    def counts(self) -> tuple[int, int, int]:
        return self.group.accepted, self.group.dropped, self.dropped

    def note_write(self, values: Mapping[Tensor, Any]) -> None:
        """Publishes the variables that this session has set, even if it has missed updates."""
        group = self.group
        with group.lock:
            if contents(self._engine.graph).seed_slot in values:
                self._take_own_seed()
            new = self._read([x for x in values if x.name in self._shared])
            if any(not name.endswith(_RATE) for name in new):
                self._require_room("set or restore variables")
            is_whole = len(new) == len(self._shared)  # A checkpoint sets every shared variable.
            if is_whole and (slots := [x for x in self._position_slots() if x in values]):
                self._has_restored = True
                self._backlog.clear()
                self._position = group.position = self._read(slots)
            group.edits = {k: x for k, x in group.edits.items() if k not in new}
            changed = {k: x for k, x in new.items() if x.tobytes() != group.values[k].tobytes()}
            is_current = is_whole or self._version == group.version
            group.values |= changed
            self._held |= {name: group.values[name] for name in new}
            if any(not name.endswith(_RATE) for name in changed):
                group.version += 1
                group.next_round()
            if is_current:
                self._version, self._updates = group.version, group.updates

    def note_failure(self, error: BaseException) -> None:
        if isinstance(error, EndOfData):
            self._leave(_OUT_OF_DATA)
        elif isinstance(error, Stopped):
            self._leave(_STOPPED)
        elif isinstance(error, FailedCheck):
            pass  # The run may be skipped. If it is not, its own error follows.
        elif not isinstance(error, DeadlineExceededError | CancelledError | PeersOutOfData):
            self._leave(_FAILED)  # Those three errors are about the other workers.

    def close(self) -> None:
        with containers.lock, self.group.lock:
            if self._number in self.group.trainers:
                self._leave(_STOPPED)
            del self.group.seeds[self]
            self.group.active.discard(self)
            if not self.group.seeds and not self.group.is_reset:
                containers.forget(self._replica.container, self._replica.name)

    def _find_group(self) -> ReplicaGroup:
        """The group of the declared name, which is made from this session if there is none."""
        replica = self._replica
        key = replica.container, replica.name
        group = containers.find(*key, lambda: ReplicaGroup(replica, self._read(replica.shared)))
        if isinstance(group, ReplicaGroup) and group.joined and not group.seeds:
            # Every session of the group was abandoned.
            containers.forget(*key)
            return self._find_group()
        theirs = group.signature if isinstance(group, ReplicaGroup) else ["an accumulator"]
        for own, other in zip(replica.signature(), theirs, strict=False):
            if own != other:
                raise InvalidArgumentError(
                    f"The open sessions that share {replica.name!r} have {other}, where this one "
                    f"has {own}. Close them, or give this job its own shared_name."
                )
        assert isinstance(group, ReplicaGroup)
        return group

    def _require_room(self, action: str) -> None:
        """Refuses a session beyond the group's size, and undoes what that session has set."""
        group = self.group
        if self not in group.active and len(group.active) >= group.total:
            self._held = {}
            self._pull()
            raise FailedPreconditionError(
                f"This session cannot {action}: it shares {self._replica.name!r} with as many open "
                f"sessions that have trained as total_replicas allows ({group.total}), and has "
                "their variables. If it is a new job, close them before you open it, or give it "
                "its own shared_name. If it replaces a worker, close that one."
            )

    def _offer_edits(self) -> None:
        """Hands in what ops such as `w.assign(clip(w))` have written since the last step.

        Every worker may run such an op, so only the first result for each update counts.
        """
        group, replica, nodes = self.group, self._replica, contents(self._engine.graph).nodes
        if self._graph_size != len(nodes):
            own = set(ancestors(replica.update.targets))
            writes = (x for x in list(nodes.values()) if x.op in _WRITES and x not in own)
            rates = (x for x in replica.shared if x.name.endswith(_RATE))
            self._editable = [*{x.inputs[0] for x in writes} & {*replica.written, *rates}]
            self._graph_size = len(nodes)
        for name, value in self._read(self._editable).items():
            is_first = group.edited_at.get(name, -1) < self._updates
            if is_first and name in self._held and value.tobytes() != self._held[name].tobytes():
                group.edits[name], group.edited_at[name] = value, group.updates

    def _contribute(self, inputs: Sequence[Array], given: Array, losses: Array) -> None:
        """Adds to the round. `inputs` are the gradients of each term, and then the settings."""
        weights = [real("weight", weight) for weight in given.tolist()]
        group, count = self.group, self._replica.gradients * len(weights)
        try:
            if self._number not in group.arrived:  # Else this is another try, after a timeout.
                group.add(self._number, inputs[:count], weights, losses.tolist())
            if len(group.arrived) >= group.needed:
                self._update(inputs[count:])
        except BaseException as error:
            group.next_round(CancelledError(f"The round was lost when a worker raised {error!r}."))
            raise

    def _update(self, settings: Sequence[Array]) -> None:
        """Makes the round's update in this session, and publishes the result."""
        group = self.group
        self._pull()  # Another worker's hook may have set the learning rate.
        self._held, self._version = {}, -1  # In case this is cut short.
        self._engine.state.store({self._shared[name]: x for name, x in group.edits.items()})
        means = group.sums.take()
        [rate] = self._engine.run(self._replica.update, [*means, *map(np.asarray, settings)])
        group.last_update = LastUpdate(mean_loss(group.arrived.values()), rate, lambda: means)
        new = self._read(self._replica.written)
        old = group.values | group.edits
        group.values, group.edits = old | new, {}
        self._held = dict(group.values)
        group.version, group.updates, group.arrived = group.version + 1, group.updates + 1, {}
        group.wake(None)
        for member in list(group.seeds):
            if member._engine.step_targets:
                member._hear_of_update(group.last_update, old, dict(group.values))

    def _hear_of_update(self, update: LastUpdate, old: _Values, new: _Values) -> None:
        """Keeps an update for this session's step targets. Any worker's thread may call it."""
        self._backlog.append((update, old, new))
        if len(self._backlog) > _MAX_BACKLOG and self._engine.lock.acquire(blocking=False):
            try:
                self._run_step_targets()
            finally:
                self._engine.lock.release()

    def _run_step_targets(self) -> None:
        """Runs the step targets once for each update of the group since they last ran."""
        engine, latest = self._engine, self.last_update
        try:
            while self._backlog:
                engine.catch_up()
                self.last_update, old, new = self._backlog.popleft()
                path = next(path for path, x in engine.resources.items() if x is self)
                request, sources = engine.step_targets.for_group(path, self._replica.shared)
                if request.targets:
                    engine.run(request, [(new if is_new else old)[x] for x, is_new in sources])
        finally:
            self.last_update = latest

    def _wait(self, run: host_ops.HostRun, wait: Wait, seconds: float | None) -> None:
        def sleep(timeout: float | None) -> None:
            if run.canceller.error:
                wait.fail(run.canceller.error)
            wait.sleep(timeout)
            with self.group.lock:
                if wait.result is None:
                    raise wait.error or DeadlineExceededError(
                        f"No update came in {timeout:g} s. {self.group.counts()}."
                    )

        run.canceller.waits.add(wait)
        try:
            run.wait(seconds, sleep)
        finally:
            run.canceller.waits.discard(wait)

    def _pull(self) -> None:
        """Copies the group's newer variables, and a position that another worker has restored."""
        group, engine = self.group, self._engine
        newer = {k: x for k, x in group.values.items() if self._held.get(k) is not x}
        engine.state.store({self._shared[name]: value for name, value in newer.items()})
        self._held, self._version, self._updates = dict(group.values), group.version, group.updates
        if self._position is not group.position and not self._has_restored:
            # All workers draw equally many batches a round, so one position holds for all of them.
            found = (x for x in self._position_slots() if x.name in group.position)
            engine.state.store({x: group.position[x.name] for x in found})
        self._position = group.position

    def _position_slots(self) -> list[Tensor]:
        """The variables that say where training's random ops and datasets are."""
        graph = self._engine.graph
        paths = {draw.attrs["path"] for draw in Trained.of(graph).draws}
        names = (training_data.slot_name(x, role) for x in paths for role in training_data.ROLES)
        return [graph[name] for name in names if name in graph]

    def _read(self, variables: Sequence[Tensor]) -> dict[str, Array]:
        return {x.name: self._engine.state.read(x) for x in variables}

    def _leave(self, reason: str) -> None:
        with self.group.lock:
            self.group.trainers.add(self._number)
            self.group.absent.setdefault(self._number, reason)
            if error := self.group.shortage():
                self.group.wake(error)

    def _take_own_seed(self) -> None:
        """Changes a seed that another worker has, or both would drop out the same units."""
        seeds, slot = self.group.seeds, contents(self._engine.graph).seed_slot
        seeds.pop(self, None)
        seed = self._engine.state.seed
        while seed in seeds.values():
            seed = (seed + SEED_STRIDE) & INT64_MAX
        seeds[self] = seed
        self._engine.state.store({slot: seed})


def _step(run: host_ops.HostRun, node: Node, is_due: Array, *given: Array) -> Any:
    weights, losses, *inputs = given
    return np.bool_(bool(is_due) and run.resource(node).step(run, node, weights, losses, inputs))


SYNC = host_ops.define("sync_replicas", _step, waits=True, effect=Effect.SEND)
