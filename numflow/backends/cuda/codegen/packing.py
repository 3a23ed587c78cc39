"""Packing jobs into as few kernels as their dependencies allow.

Threads can meet only within a block, or between kernels. So a run is a list of levels, each one
kernel and some products for cuBLAS that need nothing of each other. A kernel's blocks are divided
among lanes, and a job may follow another in a lane if each block needs only its own results.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from numflow.backends.cuda.codegen import source
from numflow.backends.cuda.codegen.jobs import GridJob
from numflow.backends.cuda.run.temporaries import HostLoop, Places
from numflow.compiler.kernel import Action, steps_of
from numflow.compiler.plan import Space
from numflow.graph.shapes import is_unit

# About a kernel's lines. It bounds the compile time, and keeps the parameters within 4 KiB.
MAX_KERNEL_WEIGHT = 448
_MAX_ROUNDS = 16  # With more points or terms for each thread than these, one block is too slow.
_MAX_TERMS = 256


@dataclass(eq=False)
class Lane:
    """Attributes:
    kind: "rows" (a block takes some rows of each job), "block" (one block takes all of each job)
        or "spread" (the blocks share one job).
    jobs: Each with the number of barriers before it.
    """

    kind: str
    jobs: dict[GridJob, int] = field(default_factory=dict)


@dataclass(eq=False)
class KernelLevel:
    """One kernel and some products, and the loops, outermost first, that the host runs them in."""

    loops: tuple[HostLoop, ...] = ()
    lanes: list[Lane] = field(default_factory=list)
    gemms: list[GridJob] = field(default_factory=list)
    on_host: list[GridJob] = field(default_factory=list)  # In order, after all else of the level.
    weight: int = 0

    def take(self, job: GridJob, needs: list[GridJob]) -> bool:
        """Adds `job` after `needs`, which are in this level, if it can."""
        if job.method == "host":
            self.on_host.append(job)
            return True
        if job.method == "gemm":
            self.gemms += [] if needs else [job]
            return not needs
        kind = _lane_kind(job)
        own = [lane for lane in self.lanes if lane.kind == kind and _joins(job, lane, needs)]
        depths = {other: depth for lane in own for other, depth in lane.jobs.items()}
        is_full = self.weight and self.weight + _weight(job) > MAX_KERNEL_WEIGHT
        if is_full or any(other not in depths for other in needs):
            return False
        depths[job] = max((depths[other] + 1 for other in needs), default=0)
        self.lanes = [lane for lane in self.lanes if lane not in own] + [Lane(kind, depths)]
        self.weight += _weight(job)
        return True


def _weight(job: GridJob) -> int:
    if job.kernel is None:
        return 4 + 9 * len(job.reads)
    steps = steps_of(job.kernel.body)
    return 4 + len(job.when) + sum(14 if step.action is Action.FOLD else 1 for step in steps)


def _lane_kind(job: GridJob) -> str:
    def suits_block(points: int, rounds: int) -> bool:
        threads = source.THREADS
        return points * job.split <= rounds * threads and points * job.terms <= _MAX_TERMS * threads

    if job.rows is not None and suits_block(math.prod(job.shape[1:]), _MAX_ROUNDS):
        return "rows"
    return "block" if suits_block(job.points, _MAX_ROUNDS // 8) else "spread"


def _joins(job: GridJob, lane: Lane, needs: list[GridJob]) -> bool:
    if lane.kind == "rows":
        other = next(iter(lane.jobs))
        return other.rows is job.rows and other.shape[0] == job.shape[0]
    return lane.kind == "block" and any(other in lane.jobs for other in needs)


class Packing:
    """Attributes:
    scalars: Jobs that compute one number from the state alone. In the first kernel, each thread
        works out those that it needs, which spares them a kernel of their own.
    levels: At least two.
    gate: The first level after every check and job for the host, and never the first. No
        commit comes before it.
    """

    def __init__(self, prelude: list[GridJob], jobs: list[GridJob], places: Places) -> None:
        self.scalars: list[GridJob] = []
        self.levels, self.gate = [KernelLevel(), KernelLevel()], 1
        self._places = places
        self._held: set[int] = set()  # The places of the results of `scalars`.
        self._last_compute = 0  # Commits wait for it, so that they are not spread over kernels.
        self._floor = 0  # The first level after the latest start or end of a host's loop.
        self._level_of: dict[GridJob, int] = {}
        self._writer: dict[object, GridJob] = {}
        self._readers: dict[object, list[GridJob]] = {}
        self._writes = collections.Counter(x for job in jobs for x in places.cells(job.outputs))
        for job in *prelude, *jobs:
            if job.loops != self.levels[-1].loops:
                self._floor = len(self.levels)
                self.levels.append(KernelLevel(job.loops))
            has_room = job in prelude or self.levels[0].weight < MAX_KERNEL_WEIGHT // 2
            has_room = has_room and not self._floor
            self._place(job, self._needs(job), has_room and self._is_scalar(job))
        if self.gate == len(self.levels) or self.levels[-1].loops:
            self.levels.append(KernelLevel())

    def first_level_of(self, jobs: Iterable[GridJob]) -> int:
        """The number of the first level that has one of `jobs`, or else of the last level."""
        return min((self._level_of[job] for job in jobs), default=len(self.levels) - 1)

    def _needs(self, job: GridJob) -> list[GridJob]:
        """The jobs that must come before this one, which is then noted for those after it."""
        reads, writes = self._places.cells(job.reads), self._places.cells(job.outputs)
        needs = [self._writer[cell] for cell in reads | writes if cell in self._writer]
        needs += [other for cell in writes for other in self._readers.pop(cell, [])]
        for cell in reads - writes:
            self._readers.setdefault(cell, []).append(job)
        self._writer |= dict.fromkeys(writes, job)
        return needs

    def _is_scalar(self, job: GridJob) -> bool:
        return (
            job.is_map
            and not (job.checks or job.when or job.commits)
            and all(map(is_unit, job.shape))
            and all(map(self._places.is_scalar, job.outputs))
            and all(self._writes[x.place] < 2 for x in job.outputs)  # A scan's change as it runs.
            and all(x.space is not Space.ARENA or x.place in self._held for x in job.operands)
        )

    def _place(self, job: GridJob, needs: list[GridJob], is_scalar: bool) -> None:
        earliest = max(self.gate, self._last_compute) if job.commits else 0
        number = max([earliest, self._floor, *(self._level_of[other] for other in needs)])
        if is_scalar:
            self.scalars.append(job)
            self._held.update(view.place for view in job.outputs)
            self.levels[0].weight += _weight(job)
        else:
            if job.method != "gemm":
                needs = [other for other in needs if other not in self.scalars]
            while True:
                self.levels += [KernelLevel(job.loops)] if number == len(self.levels) else []
                near = [other for other in needs if self._level_of[other] == number]
                if self.levels[number].take(job, near):
                    break
                number += 1
        self._level_of[job] = number
        self._last_compute = max(self._last_compute, 0 if job.commits else number)
        self.gate = max(self.gate, number + 1 if job.checks or job.method == "host" else 0)
