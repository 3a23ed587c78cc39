"""Synchronous training on threads: the group that the workers' sessions share.

The group holds the variables of record, and an accumulator for each gradient. The worker whose
gradients complete a round makes the update in its own session and publishes it; the others copy it.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numflow._arguments import INT64_MAX, real
from numflow._memory import Array
from numflow.compiler.lower import Request
from numflow.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    NumflowError,
    OutOfRangeError,
)
from numflow.graph.node import Node
from numflow.graph.tensor import Tensor, type_of
from numflow.runtime import containers, host
from numflow.runtime.accumulators.dense import Accumulator
from numflow.runtime.accumulators.waits import Wait
from numflow.runtime.engine import Engine
from numflow.runtime.executable import EndOfData

_OUT_OF_DATA, _FAILED, _CLOSED = "ran out of data", "failed", "closed"
_SEED_STRIDE = 0x9E3779B97F4A7C15  # Far from the small steps between seeds that people choose.


@dataclass(frozen=True, eq=False)
class Replica:
    """What one worker's graph declares.

    Attributes:
        update: The run that updates the variables, given the means as its feeds.
        written: The variables that it writes.
        shared: Those, and the variables that it or the gradients read.
    """

    container: str
    name: str
    needed: int
    total: int
    update: Request
    written: tuple[Tensor, ...]
    shared: tuple[Tensor, ...]

    _opens_with_session = True

    def signature(self) -> list[str]:
        variables = (f"{x.name} as {type_of(x)}" for x in self.shared)
        return [f"{self.needed} of {self.total} workers", *sorted(variables), "no more"]

    def _open(self, engine: Engine) -> Worker:
        return Worker(self, engine)


class Group:
    """Attributes:
    version: Changes when gradients computed before are stale.
    absent: Why each worker that will give no more gradients left.
    """

    def __init__(self, replica: Replica, values: dict[str, Array]) -> None:
        self.lock, self.signature, self.values = threading.RLock(), replica.signature(), values
        self.needed, self.total = replica.needed, replica.total
        self.sums = [Accumulator(mean.dtype) for mean in replica.update.feeds]
        self.version = self.updates = self.accepted = self.dropped = self.joined = 0
        self.seeds: dict[Worker, int] = {}  # Of those whose sessions are open.
        self.absent: dict[Worker, str] = {}
        self.arrived: set[Worker] = set()
        self.waits: list[Wait] = []
        self.is_reset = False

    def add(self, worker: Worker, gradients: Sequence[Array], weight: float) -> None:
        for total, gradient in zip(self.sums, gradients, strict=True):
            total.apply_grad(gradient, total.global_step, weight)
        self.arrived.add(worker)
        self.accepted += 1

    def next_round(self, error: NumflowError | None = None) -> None:
        """Wakes those that wait. Gradients that no update has used count as dropped."""
        self.accepted -= len(self.arrived)
        self.dropped += len(self.arrived)
        for total in self.sums:
            if total.num_accumulated():
                total.take_grad(1)
        self.arrived = set()
        self.wake(error)

    def wake(self, error: NumflowError | None) -> None:
        for wait in self.waits:
            if error:
                wait.fail(error)
            else:
                wait.prize = True
                wait.wake()
        self.waits = []

    def counts(self) -> str:
        reasons = collections.Counter(self.absent.values())
        return (
            f"Gradients: {len(self.arrived)} arrived, {self.needed} needed, {self.dropped} dropped "
            f"as stale. Workers: {self.joined} of {self.total} joined"
            + "".join(f", {count} {reason}" for reason, count in reasons.items())
        )

    def shortage(self) -> NumflowError | None:
        """The error for a round that too few workers are left to complete."""
        if self.is_reset:
            return CancelledError("The workers' container was reset. Open new sessions.")
        if max(self.joined, self.total) - len(self.absent.keys() - self.arrived) >= self.needed:
            return None
        reasons = set(self.absent.values())
        kind = OutOfRangeError if reasons - {_CLOSED} == {_OUT_OF_DATA} else CancelledError
        return kind(f"Too few workers are left. {self.counts()}.")

    def _reset(self) -> None:
        with self.lock:
            self.is_reset = True
            self.next_round(self.shortage())


class Worker(host.Resource):
    """A session's part in a group. Callers hold the session's lock."""

    def __init__(self, replica: Replica, engine: Engine) -> None:
        self._replica, self._engine = replica, engine
        self._shared = {x.name: x for x in replica.shared}
        self._held: dict[str, Array] = {}  # The group's arrays that the session has copies of.
        self.dropped = 0
        with containers.lock:
            make = lambda: Group(replica, self._read(replica.shared))  # noqa: E731
            self.group: Group = containers.find(replica.container, replica.name, make)
            self._check_fit()
            with self.group.lock:
                self.group.joined += 1
                self._version, self._updates = -1, self.group.updates
                self._take_own_seed()
                self._pull()

    def step(
        self, run: host.HostRun, node: Node, weight: float, gradients: Sequence[Array]
    ) -> bool:
        """Gives gradients, waits for the update if they count, and takes the newest variables."""
        group, wait = self.group, None
        with group.lock:
            group.absent.pop(self, None)
            is_fresh = self._version == group.version
            if not is_fresh:
                group.dropped += 1
                self.dropped += 1
            elif error := group.shortage():
                raise error
            else:
                self._contribute(gradients, weight)
                if self in group.arrived:
                    group.waits.append(wait := Wait(False, 0))
        if wait:
            self._wait(run, wait, node.attrs["timeout"])
        with group.lock:
            self._pull()
        return is_fresh

    def note_write(self, values: Mapping[Tensor, Any]) -> None:
        """What one session sets or restores holds for all, unless it is from an earlier step."""
        group = self.group
        with group.lock:
            if self._engine.graph._seed_slot in values:
                self._take_own_seed()
            new = self._read([x for x in values if x.name in self._shared])
            if "global_step" in new and new["global_step"] < group.values["global_step"]:
                self._held, self._version = {}, -1
                return
            changed = {k: x for k, x in new.items() if x.tobytes() != group.values[k].tobytes()}
            is_current = self._version == group.version or len(new) == len(self._shared)
            group.values |= changed
            self._held |= {name: group.values[name] for name in new}
            if any(not name.endswith("/lr_scale") for name in changed):
                group.version += 1
                group.next_round()
            self._version = group.version if is_current else -1

    def note_failure(self, error: BaseException) -> None:
        if isinstance(error, EndOfData):
            self._leave(_OUT_OF_DATA)
        elif isinstance(error, host.Stopped):
            self._leave(_CLOSED)
        elif not isinstance(error, DeadlineExceededError | CancelledError | OutOfRangeError):
            self._leave(_FAILED)  # Those three only tell of the other workers.

    def close(self) -> None:
        with containers.lock, self.group.lock:
            self._leave(_CLOSED)
            del self.group.seeds[self]
            if not self.group.seeds and not self.group.is_reset:
                containers.forget(self._replica.container, self._replica.name)

    def _contribute(self, gradients: Sequence[Array], weight: float) -> None:
        group, weight = self.group, real("weight", weight)
        try:
            if self not in group.arrived:  # Else this is another try, after a timeout.
                group.add(self, gradients, weight)
            if len(group.arrived) >= group.needed:
                self._update()
        except BaseException as error:
            group.next_round(CancelledError(f"The round was lost when a worker raised {error!r}."))
            raise

    def _update(self) -> None:
        group = self.group
        self._pull()  # Another worker's hook may have set the learning rate.
        self._held, self._version = {}, -1  # In case this is cut short.
        self._engine.run(self._replica.update, [np.asarray(s.take_grad(1)) for s in group.sums])
        new = self._read(self._replica.written)
        group.values |= new
        self._held = dict(group.values)
        group.version, group.updates, group.arrived = group.version + 1, group.updates + 1, set()
        group.wake(None)

    def _wait(self, run: host.HostRun, wait: Wait, seconds: float | None) -> None:
        run.canceller.waits.add(wait)
        try:
            with run.waiting(seconds) as timeout:
                if run.canceller.error:
                    wait.fail(run.canceller.error)
                wait.sleep(timeout)
                with self.group.lock:
                    if wait.prize is None:
                        raise wait.error or DeadlineExceededError(
                            f"No update came in {timeout:g} s. {self.group.counts()}."
                        )
        finally:
            run.canceller.waits.discard(wait)

    def _pull(self) -> None:
        group, engine = self.group, self._engine
        news = {k: x for k, x in group.values.items() if self._held.get(k) is not x}
        engine.store({self._shared[name]: value for name, value in news.items()})
        engine.shared_updates += group.updates - self._updates
        self._held, self._version, self._updates = dict(group.values), group.version, group.updates

    def _read(self, variables: Sequence[Tensor]) -> dict[str, Array]:
        return {x.name: self._engine.device.read(x.name) for x in variables}

    def _leave(self, reason: str) -> None:
        with self.group.lock:
            self.group.absent.setdefault(self, reason)
            if error := self.group.shortage():
                self.group.wake(error)

    def _take_own_seed(self) -> None:
        """Workers with one seed would all drop out the same units."""
        seeds, slot = self.group.seeds, self._engine.graph._seed_slot
        seeds.pop(self, None)
        seed = int(self._engine.device.read(slot.name))
        while seed in seeds.values():
            seed = (seed + _SEED_STRIDE) & INT64_MAX
        seeds[self] = seed
        self._engine.store({slot: seed})

    def _check_fit(self) -> None:
        theirs = getattr(self.group, "signature", ["an accumulator"])
        for own, other in zip(self._replica.signature(), theirs, strict=False):
            if own != other:
                raise InvalidArgumentError(
                    f"The open sessions that share {self._replica.name!r} have {other}, where this "
                    f"one has {own}. Give separate jobs their own shared_name."
                )


def _step(run: host.HostRun, node: Node, weight: Any, *gradients: Array) -> Any:
    return np.bool_(run.resource(node).step(run, node, float(weight), gradients))


SYNC = host.define("sync_replicas", _step, waits=True)
