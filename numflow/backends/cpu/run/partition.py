"""Dividing a stage's tasks among threads.

The result is a list of phases, with a barrier after each. A phase is a list of shares, and a share
is the work of one thread.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from numflow.backends.cpu.kernels.matmul import tiles
from numflow.backends.cpu.llvm import processor
from numflow.backends.cpu.run.tasks import Task
from numflow.compiler.plan import Call, Order, Space, Transient, View

Phase = list[list[Task]]  # For each share, its tasks in order.

# Below this, the barrier and fetching data from another core's cache cost more than a share saves.
MIN_SHARE_CYCLES = 20_000
# A slice of rows should fit in the second-level cache, and far outweigh what each slice rereads.
SLICE_BYTES = 512 * 1024
_MOST_COMMON_BYTES = 64 * 1024
_MOST_SLICES = 32  # Each slice costs more tables to assemble.
_LEAST_FETCHED_BYTES = 8 * 1024  # Reading this much from another core takes longer than a barrier.


class Threads(NamedTuple):
    """How many threads there are, and among how many an earlier stage has divided its rows."""

    total: int
    with_rows: int = 1


def _shares(tasks: Sequence[Task], threads: int) -> int:
    """How many threads the tasks are worth."""
    return max(min(int(sum(task.cost for task in tasks) // MIN_SHARE_CYCLES), threads), 1)


def _is_wide_product(task: Task) -> bool:
    """Whether the task is a product A @ B that is better split by columns.

    Split by rows, each thread would pack all of B, which is larger than its part of A.
    """
    return task.own_axes == 2 and len(task.shape) == 2 and task.shape[1] >= task.shape[0]


def _split(task: Task, shares: int) -> list[Task]:
    """Splits one task into up to `shares` parts, along the axis that suits it."""
    if shares == 1:
        return [task]
    task = task.merged()
    last = len(task.shape) - 1
    unit = tiles.PANEL_VECTORS * processor.vector_bytes() // 4
    pieces = [*task.shape[:last], -(-task.shape[last] // unit)]
    ample = [axis for axis, count in enumerate(pieces) if count >= 4 * shares or count == shares]
    if _is_wide_product(task) and last in ample:
        axis = last
    else:
        axis = ample[0] if ample else pieces.index(max(pieces))
    shares = min(shares, pieces[axis])
    return [task.part(axis, share, shares, unit if axis == last else 1) for share in range(shares)]


def _alone(task: Task, threads: int) -> Phase:
    return [[part] for part in _split(task, _shares([task], threads))]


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


def _by_rows(tasks: list[Task], threads: int) -> list[Phase]:
    """Divides row-local tasks: each thread takes the same rows of all, with no barrier between."""
    phases: list[Phase] = []
    for apart, group in itertools.groupby(
        tasks, lambda task: _is_wide_product(task) and _shares([task], 2) > 1
    ):
        run = list(group)
        shares = _shares(run, threads)
        if apart or min(task.shape[0] for task in run) < shares:
            phases += [_alone(task, threads) for task in run]
        else:
            parts = ([task.part(0, i, shares) for task in run] for i in range(shares))
            rows, *others = {task.shape[0] for task in run}
            phases.append([list(_sliced(tasks, 0 if others else rows)) for tasks in parts])
    return phases


def _side_by_side(tasks: list[Task], threads: int) -> Phase:
    """Divides independent tasks: large ones are split, and each part goes to the lightest share."""
    phase: Phase = [[] for _ in range(_shares(tasks, threads))]
    loads = [0.0] * len(phase)
    for task in sorted(tasks, key=lambda task: -task.cost):
        parts = _split(task, _shares([task], len(phase)))
        # In the order of the shares, so that a thread keeps the same part from phase to phase.
        shares = sorted(sorted(range(len(phase)), key=loads.__getitem__)[: len(parts)])
        for share, part in zip(shares, parts, strict=True):
            phase[share].append(part)
            loads[share] += part.cost
    return phase


def _buffers(views: Sequence[View]) -> set[tuple[Space, object]]:
    """The memory of those views that a call can write."""
    return {(x.space, x.place) for x in views if x.space is not Space.CONSTANT}


def _block_shares(task: Task, threads: Threads) -> int:
    """Among how many threads to divide the task's blocks of terms. 1 means not to."""
    if not task.blocks or not task.call:
        return 1
    count, shares = task.blocks.length, min(task.blocks.length, threads.with_rows)
    read = sum(
        math.prod(x.shape) * x.dtype.itemsize for x in task.call.inputs or task.call.operands
    )
    is_even = count % shares == 0 or count >= 4 * shares
    is_better = read >= _LEAST_FETCHED_BYTES and shares >= _shares([task], threads.total)
    return shares if is_even and is_better else 1


def _after_blocks(task: Task, shares: int, phase: Phase) -> Task:
    """Adds the task's blocks to `phase`, and returns the task that must follow that."""
    assert task.blocks is not None
    length, parts, total = task.blocks
    phase += [[] for _ in range(len(phase), shares)]
    for i in range(shares):
        own = parts(length * i // shares, length * (i + 1) // shares)
        phase[i] += (replace(part, call=task.call) for part in own)
    return replace(total, call=task.call)


def _in_turn(tasks: list[Task], threads: Threads) -> list[Phase]:
    """Divides tasks that may need earlier ones. Their blocks share a phase where they can."""
    phases: list[Phase] = []
    early: Phase = []  # The latest phase of blocks,
    written = _buffers(())  # and what has been written since.
    for task in tasks:
        assert task.call is not None
        rest, reads = task, _buffers(task.call.inputs or task.call.operands)
        if (shares := _block_shares(task, threads)) > 1:
            if not early or reads & written:
                early, written = [], set()
                phases.append(early)
            rest = _after_blocks(task, shares, early)
        phases.append(_alone(rest, threads.total))
        written |= _buffers(task.call.outputs)
    return phases


def _commits(tasks: list[Task], threads: Threads) -> list[Phase]:
    """Divides independent tasks, with a first phase for their blocks."""
    early: Phase = []
    pairs = ((task, _block_shares(task, threads)) for task in tasks)
    rest = [_after_blocks(task, shares, early) if shares > 1 else task for task, shares in pairs]
    return [phase for phase in (early, _side_by_side(rest, threads.total)) if phase]


def make_phases(order: Order, tasks: list[Task], threads: Threads) -> list[Phase]:
    """Divides consecutive tasks of a stage, whose `order` says how they depend on each other."""
    tasks = [task for task in tasks if 0 not in task.shape]
    if order is Order.ROWS:
        return _by_rows(tasks, threads.total)
    return _commits(tasks, threads) if order is Order.COMMIT else _in_turn(tasks, threads)
