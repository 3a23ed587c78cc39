"""Dividing tasks among threads, with few meetings.

The result is a list of phases, after each of which the threads meet. A phase is a list of shares,
and a share is the work of one thread. A task joins the latest phase if none of its parts overlaps
another share's memory. That holds for independent tasks, and where each thread stays with its rows.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from numflow.backends.cpu.run import cuts, footprints
from numflow.backends.cpu.run.footprints import AddressOf, Use
from numflow.backends.cpu.run.tasks import Task
from numflow.compiler.plan import Call, Order, Space, Transient, View

Phase = list[list[Task]]  # For each share, its tasks in order.
Group = tuple[Order, list[Task]]  # Consecutive tasks of a stage, and how they depend on each other.

# Below this, a meeting and fetching data from another core's cache cost more than a share saves.
MIN_SHARE_CYCLES = 20_000
# These are fractions of that.
_LEAST_PART = 1 / 8  # For a thread that other work keeps awake.
_EACH_AT_A_MEETING = 1 / 128  # The calling thread reads a word of each helper's.
_LEAST_JOINING_PART = 1 / 64  # For one that already has a share of the phase.
# A slice of rows should fit in the second-level cache, and far outweigh what each slice rereads.
SLICE_BYTES = 512 * 1024
_MOST_COMMON_BYTES = 64 * 1024
_MOST_SLICES = 32  # Each slice costs more tables to assemble.
_LEAST_FETCHED_BYTES = 8 * 1024  # Reading this much from another core takes longer than a meeting.
_LONGEST_PHASE_CYCLES = 30_000_000  # Ctrl-C is noticed only between phases.
_MOST_USES = 512  # That a new task is compared with.


class Threads(NamedTuple):
    """How many threads there are, and among how many an earlier stage has divided its work."""

    total: int
    with_rows: int = 1


def _meeting() -> float:
    """The cycles that a meeting takes."""
    return MIN_SHARE_CYCLES / 4


def _cost(tasks: Sequence[Task]) -> float:
    return sum(task.cost for task in tasks)


def _shares(cycles: float, threads: int, least: float = 1) -> int:
    """How many threads so much work is worth, if each needs `least` times `MIN_SHARE_CYCLES`."""
    return max(min(int(cycles / (MIN_SHARE_CYCLES * least)), threads), 1)


def _transients(run: list[Task], rows: int) -> set[Transient]:
    """The temporaries that need room for one slice only.

    They are those that only `run` uses, unless their memory holds other rows earlier in `run`.
    """
    uses = [
        {
            (x.place, x.transient)
            for x in (*c.inputs, *c.operands, *c.outputs)
            if x.space is Space.ARENA
        }
        for c in (cast(Call[View], task.call) for task in run)
    ]
    counts = collections.Counter(x for pairs in uses for _, x in pairs)
    taken, found = set[int](), set[Transient]()
    for pairs in uses:
        taken |= {at for at, x in pairs if not x or (x.calls, x.rows) != (counts[x], rows)}
        found |= {x for at, x in pairs if x and at not in taken}
    return found


def _sliced(tasks: list[Task], all_rows: int) -> Iterator[Task]:
    """Interleaves row-local tasks in slices of rows, so that each finds its inputs in the cache.

    Every slice keeps its temporaries in the last slice's rows, so they need never leave the cache.
    `all_rows` is the number of rows of all shares together, or 0 if that differs among the tasks.
    """
    for is_light, group in itertools.groupby(tasks, lambda j: j.common_bytes <= _MOST_COMMON_BYTES):
        run, count = list(group), 1
        if is_light and len(run) > 1:
            rows = min(task.shape[0] for task in run)
            row_bytes = max(sum(abs(x.strides[0]) for x in task.arrays) for task in run)
            count = max(min(rows * row_bytes // SLICE_BYTES, rows, _MOST_SLICES), 1)
        if count == 1:
            yield from run
            continue
        transients = _transients(run, all_rows)
        for i in range(count):
            distance = rows * (count - 1) // count - rows * i // count
            moves = {x.number: distance * x.row_bytes for x in transients}
            yield from (replace(task.part(0, i, count), moves=moves) for task in run)


def _row_runs(tasks: list[Task], threads: int) -> Iterator[list[Task]]:
    """Splits row-local tasks into runs, with each product that is better cut by columns alone."""
    for is_apart, group in itertools.groupby(
        tasks, lambda task: cuts.is_wide_product(task) and _shares(task.cost, threads) > 1
    ):
        run = list(group)
        yield from ([task] for task in run) if is_apart else [run]


def _in_rows(run: list[Task], shares: int) -> Phase:
    """Divides row-local tasks so that each thread takes the same rows of all."""
    rows, *others = {task.shape[0] for task in run}
    parts = ([task.part(0, i, shares) for task in run] for i in range(shares))
    return [list(_sliced(tasks, 0 if others else rows)) for tasks in parts]


def _lightest(phase_loads: list[float], count: int) -> list[int]:
    """The least loaded shares, in order, so that a thread keeps its part from phase to phase."""
    return sorted(sorted(range(len(phase_loads)), key=phase_loads.__getitem__)[:count])


def _side_by_side(tasks: list[Task], worth: Callable[[float], int]) -> Phase:
    """Divides independent tasks: large ones are cut, and each part goes to the lightest share."""
    total = _cost(tasks)
    phase: Phase = [[] for _ in range(worth(total))]
    loads = [0.0] * len(phase)
    for task in sorted(tasks, key=lambda task: -task.cost):
        # Larger parts run better, and a quarter of a share is small enough to even out the loads.
        enough = max(math.ceil(4 * len(phase) * task.cost / max(total, 1)), 2)
        parts = cuts.best(task, min(worth(task.cost), len(phase), enough)).parts()
        for share, part in zip(_lightest(loads, len(parts)), parts, strict=True):
            phase[share].append(part)
            loads[share] += part.cost
    return phase


class _Schedule:
    """Places tasks, in a valid order, into `phases`.

    The latest parallel phase stays open, with serial tasks before and after it. Each new task goes
    to the earliest of those three places that it can, or else opens the next phase.
    """

    def __init__(self, threads: Threads, width: int, address_of: AddressOf) -> None:
        """`width` is the number of threads that the largest piece of work is worth."""
        self.phases: list[Phase] = []
        self._threads, self._width, self._address_of = threads, width, address_of
        self._open: Phase = []
        self._after: list[Task] = []
        self.close()

    def close(self) -> None:
        """Ends the open phase. Later tasks follow all earlier ones."""
        self.phases += [self._open] if self._open else []
        self.phases += ([[task]] for task in self._after)
        self._open, self._after = [], []
        self._loads: list[float] = []
        self._open_uses: list[tuple[Use, Sequence[int]]] = []  # With the share of each part.
        self._after_uses: list[Use] = []

    def add_rows(self, run: list[Task]) -> None:
        """Adds row-local tasks: by rows, unless those are so few that other cuts are faster."""
        most = self.worth(_cost(run))
        shares = min(most, *(task.shape[0] for task in run))
        if shares > 1 and not (len(run) == 1 and cuts.is_wide_product(run[0])):
            by_rows = [cuts.along(task, 0, shares) for task in run]
            apart = (cuts.best(task, self.worth(task.cost)).cycles for task in run)
            meetings = (len(run) - 1) * _meeting()
            # Rows have an advantage that the estimates leave out: they stay in one core's cache.
            if sum(cut.cycles for cut in by_rows) <= 1.2 * (sum(apart) + meetings):
                uses = [use for cut in by_rows for use in footprints.of_cut(cut, self._address_of)]
                self._add_parallel(_in_rows(run, shares), uses)
                return
        for task in run:
            self.add(task, may_sum_rows=False)

    def add(self, task: Task, may_sum_rows: bool = True) -> None:
        """Adds a task that may need any earlier one."""
        is_total = self.add_blocks(task, may_sum_rows)
        rest = self.total_of(task) if is_total else task

        def uses_of(cut: cuts.Cut) -> list[Use]:
            if is_total:
                return footprints.of_total(cut, task)
            return footprints.of_cut(cut, self._address_of)

        most, joining = self.worth(rest.cost), len(self._open)
        if 1 < most != joining and rest.cost * (1 / max(joining, 1) - 1 / most) < _meeting():
            cut = cuts.best(rest, _shares(rest.cost, joining, _LEAST_JOINING_PART))
            if cut.size > 1 and self._join([[part] for part in cut.parts()], uses_of(cut)):
                return
        if (cut := cuts.best(rest, most)).size > 1:
            self._add_parallel([[part] for part in cut.parts()], uses_of(cut))
            return
        if len(self._open_uses) + len(self._after_uses) > _MOST_USES:
            self.close()
        uses = uses_of(cut) if self._open else []
        must_follow = self._follows_serial(uses)
        is_free = not must_follow and not any(a.meets(b) for a in uses for b, _ in self._open_uses)
        if not self._open or (is_free and rest.cost < 2 * _meeting()):
            self.phases.append([[rest]])
            return
        if not must_follow and rest.cost:  # A user's function has no cost, and stays on the caller.
            cut = cuts.best(rest, _shares(rest.cost, len(self._open), _LEAST_JOINING_PART))
            if self._join([[part] for part in cut.parts()], uses_of(cut)):
                return
        self._after.append(rest)
        self._after_uses += uses

    def add_blocks(self, task: Task, may_sum_rows: bool = True) -> bool:
        """Adds the task's blocks of terms, if that pays. The task's total must then follow."""
        if not task.blocks or not task.call:
            return False
        blocks, most = task.blocks, self.worth(task.cost)
        owners = max(self._threads.with_rows, len(self._open))
        rows = min(owners, blocks.length)
        inputs = task.call.inputs or task.call.operands
        read = sum(math.prod(x.shape) * x.dtype.itemsize for x in inputs)
        # If each thread sums the rows that it computed, less passes between the cores.
        is_even = blocks.length % rows == 0 or blocks.length >= 4 * rows
        is_local = is_even and rows >= max(most, 2) and read >= _LEAST_FETCHED_BYTES
        is_local &= may_sum_rows
        groups = rows if is_local else min(blocks.length, most)
        count = 1 if is_local else cuts.best(task, most // groups).size
        if not is_local:
            longest = cuts.best(task, count).cycles * -(-blocks.length // groups) / blocks.length
            if longest + _meeting() >= 0.8 * cuts.best(task, most).cycles:
                return False
        starts = [blocks.length * i // groups for i in range(groups + 1)]
        terms = [min(start * blocks.size, blocks.terms) for start in starts]
        shares = _block_shares(task, starts, count)
        uses = footprints.of_blocks(task, terms, count, self._address_of)
        if not self._join(shares, uses):
            saves_fetching = rows == owners and read >= 4 * _LEAST_FETCHED_BYTES
            if task.cost < _meeting() and not saves_fetching:
                return False
            self._add_parallel(shares, uses)
        return True

    @staticmethod
    def total_of(task: Task) -> Task:
        assert task.blocks is not None
        return replace(task.blocks.total, call=task.call)

    def worth(self, cycles: float) -> int:
        """The threads for some work. If it is worth a meeting, it takes those that are awake."""
        most = math.isqrt(int(cycles / (MIN_SHARE_CYCLES * _EACH_AT_A_MEETING)))
        shares = _shares(cycles, min(self._width, most), _LEAST_PART)
        return shares if cycles - cycles / shares >= MIN_SHARE_CYCLES else 1

    def _follows_serial(self, uses: list[Use]) -> bool:
        return any(use.meets(other) for use in uses for other in self._after_uses)

    def _add_parallel(self, parts: Phase, uses: list[Use]) -> None:
        if not self._join(parts, uses):
            self.close()
            self._put(parts, uses, range(len(parts)))

    def _join(self, parts: Phase, uses: list[Use]) -> bool:
        """Adds the parts to the open phase, if they can run there."""
        is_full = max(len(self._open_uses), len(uses)) > _MOST_USES
        if not self._open or is_full or max(self._loads) > _LONGEST_PHASE_CYCLES:
            return False
        if self._follows_serial(uses):
            return False
        met = [(a, b, theirs) for a in uses for b, theirs in self._open_uses if a.meets(b)]
        shares: Sequence[int] = range(len(parts))
        if not met:
            idle = [0.0] * (max(self._width, len(parts)) - len(self._loads))
            is_worth_more = _cost(parts[0]) >= _LEAST_PART * MIN_SHARE_CYCLES
            loads = self._loads + idle * (is_worth_more or len(parts) > len(self._loads))
            shares = _lightest(loads, len(parts))
        elif any(a.crosses(shares, b, theirs) for a, b, theirs in reversed(met)):
            return False
        self._put(parts, uses, shares)
        return True

    def _put(self, parts: Phase, uses: list[Use], shares: Sequence[int]) -> None:
        for share, tasks in zip(shares, parts, strict=True):
            while share >= len(self._open):
                self._open.append([])
                self._loads.append(0)
            self._open[share] += tasks
            self._loads[share] += _cost(tasks)
        self._open_uses += ((use, shares) for use in uses)


def _block_shares(task: Task, starts: list[int], count: int) -> Phase:
    """The tasks for each range of blocks, with each range cut into `count` shares."""
    assert task.blocks is not None
    shares: Phase = []
    for start, stop in itertools.pairwise(starts):
        own = task.blocks.parts(start, stop)
        parts = [cuts.best(replace(part, call=task.call), count).parts() for part in own]
        shares += ([each[i] for each in parts if i < len(each)] for i in range(count))
    return shares


def make_phases(groups: Sequence[Group], threads: Threads, address_of: AddressOf) -> list[Phase]:
    """Divides consecutive stages. Only the last may be a commit, and it is then the last phase."""
    runs: list[Group] = []
    for order, group in groups:
        tasks = [task for task in group if 0 not in task.shape]
        if order is Order.ROWS:
            runs += ((order, run) for run in _row_runs(tasks, threads.total))
        else:
            runs += [(order, tasks)] if order is Order.COMMIT else ((order, [x]) for x in tasks)
    commits = runs.pop()[1] if groups and groups[-1][0] is Order.COMMIT else None
    largest = max(map(_cost, [*(run for _, run in runs), commits or []]))
    width = max(_shares(largest, threads.total), threads.with_rows)
    if width == 1:
        phases = [_in_rows(run, 1) if order is Order.ROWS else [run] for order, run in runs]
        return phases if commits is None else [*phases, [commits]]
    schedule = _Schedule(threads, width, address_of)
    for order, run in runs:
        if order is Order.ROWS:
            schedule.add_rows(run)
        else:
            schedule.add(run[0])
    # Blocks write no variable, so they may come before the commit.
    rest = [schedule.total_of(x) if schedule.add_blocks(x) else x for x in commits or ()]
    schedule.close()
    if commits is not None:
        schedule.phases.append(_side_by_side(rest, schedule.worth))
    return schedule.phases
