"""Assembling a whole scan as one section, if its step is a plain list of calls.

Three things then become possible, none of which changes a bit of any result:

- Kernels read a step's inputs, and write its outputs, in their rows of the whole arrays. The
  addresses in their tables move before each step, and nothing is copied.
- A product packs a factor that no step changes only once.
- If each row of the batch needs only the same row of the step before, every thread takes some rows
  through all steps, and the threads do not meet in between.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from numflow.backends.cpu.kernels import user_call
from numflow.backends.cpu.kernels.matmul.settings import PACKED_B_BYTES
from numflow.backends.cpu.kernels.steps import PointKernel, StepsKernel
from numflow.backends.cpu.llvm import loader, processor
from numflow.backends.cpu.run import partition
from numflow.backends.cpu.run.calls import make_tasks
from numflow.backends.cpu.run.interpreter import POLL_CYCLES, Opcode
from numflow.backends.cpu.run.partition import Phase, Threads
from numflow.backends.cpu.run.sections import Address, Assembler, At, Groups, Instruction, Region
from numflow.backends.cpu.run.split_sums import copying
from numflow.backends.cpu.run.tasks import Invocation, Strided, Task, strided
from numflow.compiler.plan import Call, Space, Stage, Value, View
from numflow.graph.op import Kind
from numflow.ops.control import scan_nodes
from numflow.ops.shape import indexing, views

Buffer = tuple[Space, Any]

# Rough figures, in processor cycles.
MIN_STEP_CYCLES = 1_000  # For each thread. In less, cache lines that two threads share would show.
_STRETCH_CYCLES = 30_000_000  # The threads meet this often, so that Ctrl-C is noticed.
_CALL_CYCLES = 50
_MEETING_CYCLES = 3_000
_NEAR_BYTES_PER_CYCLE, _FAR_BYTES_PER_CYCLE = 32, 8  # From a core's own cache, and from beyond it.
MAX_KEPT_BYTES = 128 * 2**20  # Of packed factors, if each thread packed all of them.


def groups_of(stage: Stage[View]) -> Groups | None:
    """The calls of a stage, or `None` if it holds a branch or another loop."""
    groups: Groups = []
    for are_stages, parts in itertools.groupby(stage.body, lambda part: isinstance(part, Stage)):
        if not are_stages:
            groups.append((stage.order, [part for part in parts if isinstance(part, Call)]))
        for part in parts if are_stages else ():
            assert isinstance(part, Stage)
            if part.when or part.over is not None or (inner := groups_of(part)) is None:
                return None
            groups += inner
    return groups


def write(groups: Groups, steps: int, assembler: Assembler, threads: Threads) -> list[Instruction]:
    """The instructions that make all `steps` of a scan."""
    return _Scan(groups, assembler, threads).instructions(steps)


def _buffer(view: View) -> Buffer:
    return view.space, id(view.place) if view.space is Space.CONSTANT else view.place


def _views(call: Call[View]) -> tuple[View, ...]:
    return *call.inputs, *call.operands, *call.outputs


def _bytes(view: View) -> int:
    return math.prod(view.shape) * view.dtype.itemsize


def _is_own_buffer(x: Value) -> bool:
    """Whether `x` is all of a buffer that holds nothing from one step to the next."""
    while x.op is views.RESHAPE:
        x = x.inputs[0]
    return x.base is x and x.op.kind is not Kind.SOURCE


def _span(view: View, axes: slice) -> tuple[int, int]:
    """The least and the greatest offset among the view's first elements along `axes`."""
    ends = [
        (n - 1) * stride for n, stride in zip(view.shape[axes], view.strides[axes], strict=True)
    ]
    return view.offset + sum(min(x, 0) for x in ends), view.offset + sum(max(x, 0) for x in ends)


class _Scan:
    """Assembles one scan. Its addresses in `Region.STEP` are resolved for each share.

    The place of such an address is an array's address and the bytes of one step's row of it, or a
    scalar's address and `None`. Each thread computes the scalars, such as the step's number, apart.
    """

    def __init__(self, groups: Groups, assembler: Assembler, threads: Threads) -> None:
        self._assembler, self._threads = assembler, threads
        self._calls = [call for _, calls in groups for call in calls]
        self._groups = groups
        self._counter = self._calls[-1].outputs[0]  # A step ends by counting itself.
        self._writes = collections.Counter(_buffer(x) for c in self._calls for x in c.outputs)
        self._places: dict[Buffer, At] = {}
        self._start: list[int] = []  # The entries of the `PointKernel` that runs before the steps.
        self._copies: set[Call[View]] = set()  # Gathers and puts of the step's row that remain.
        gone = {call for call in self._calls if self._moves_in_place(call)}
        self._calls = [call for call in self._calls if call not in gone]
        self._scalars = self._find_scalars()
        for space, place in self._scalars:
            scalar = View(space, place, self._counter.dtype, 0, (), (), ())
            self._places[space, place] = At(
                Address((Region.STEP, (assembler.address(scalar), None)))
            )
        factors = (call.inputs[1] for call in self._calls if call.kind is Kind.MATMUL)
        steady = [x for x in factors if _buffer(x) not in {*self._writes, *self._places}]
        self._steady_bytes = sum(map(_bytes, steady))
        if self._steady_bytes * threads.total <= MAX_KEPT_BYTES:
            assembler.steady = steady
        self._tasks = {call: replace(self._task(call), call=call) for call in self._calls}

    def instructions(self, steps: int) -> list[Instruction]:
        tasks = [task for task in self._tasks.values() if 0 not in task.shape]
        groups = [
            (order, [self._tasks[call] for call in calls if call in self._tasks])
            for order, calls in self._groups
        ]
        phases = partition.make_phases(groups, self._threads, self._assembler.address)
        if any(map(user_call.is_in, self._calls)):  # A user's function may take any time.
            code, repeats = self._in_phases(phases, POLL_CYCLES // 4), steps
            left = self._assembler.table([0])
        else:
            left, shares = self._assembler.table([0]), self._row_shares(tasks, phases, steps)
            if shares > 1 or all(len(phase) == 1 for phase in phases):
                code, repeats = self._apart(tasks, shares, steps, left)
            else:
                code, repeats = self._in_phases(phases, 0), steps
        for flag in self._assembler.kept_flags:
            self._start += flag, 0, 0, flag
        first = [(Opcode.CALL, *self._pointing(self._start), 0), (Opcode.SET, left, repeats, 0)]
        return [*first, *code, (Opcode.REPEAT, left, len(tasks) * _CALL_CYCLES, -len(code) - 1)]

    def _row_of(self, whole: View) -> At:
        """The place of the current step's row of a dense array."""
        start = strided(self._assembler, whole, ()).address
        return At(Address((Region.STEP, (start, _bytes(whole) // whole.shape[0]))))

    def _moves_in_place(self, call: Call[View]) -> bool:
        """If `call` copies the step's row from or to an array, lets kernels use that row itself."""
        op, node = call.node.op, call.node
        if op not in (indexing.GATHER, indexing.PUT) or call.kind is Kind.MAP or node.attrs["axis"]:
            return False
        (source, index), [target] = call.inputs, call.outputs
        if node.inputs[1].op is not scan_nodes.CARRY or _buffer(index) != _buffer(self._counter):
            return False
        whole, row = (source, target) if op is indexing.GATHER else (target, source)
        if self._writes[_buffer(whole)] != (whole is target):
            return False
        is_own = _is_own_buffer(node if whole is source else node.inputs[0])
        writes = self._writes[_buffer(row)]
        if (
            is_own
            and writes
            and (whole is target or writes == 1)
            and _buffer(row) not in self._places
        ):
            self._places[_buffer(row)] = self._row_of(whole)
            return True
        self._copies.add(call)
        return False

    def _find_scalars(self) -> set[Buffer]:
        """The buffers that steps write, and of which they use only the first element."""
        used = (x for call in self._calls for x in _views(call))
        longer = {_buffer(x) for x in used if _span(x, slice(None)) != (0, 0)}
        stacks = {_buffer(call.outputs[0]) for call in self._copies if call.kind is Kind.SCATTER}
        return self._writes.keys() - longer - stacks - self._places.keys() & {
            _buffer(x) for call in self._calls for x in call.outputs
        }

    def _placed(self, view: View) -> View:
        place = self._places.get(_buffer(view))
        return view if place is None else view._replace(place=place)

    def _task(self, call: Call[View]) -> Task:
        if call not in self._copies:
            inputs, operands, outputs = (
                tuple(map(self._placed, xs)) for xs in (call.inputs, call.operands, call.outputs)
            )
            placed = replace(call, inputs=inputs, operands=operands, outputs=outputs)
            [task] = make_tasks(placed, self._assembler)  # No loop has an output layer.
            return task
        [row] = self._row_views(call)
        is_put, item = call.kind is Kind.SCATTER, row.dtype.itemsize
        rows, columns = math.prod(row.shape[:1]), math.prod(row.shape[1:])
        own = strided(self._assembler, self._placed(row), ()).address
        stacked = self._row_of(call.outputs[0] if is_put else call.inputs[0]).address
        places = (own, stacked) if is_put else (stacked, own)
        arrays = tuple(Strided(address, (columns * item, item)) for address in places)
        kernel, words, _ = copying(self._assembler, row.dtype)
        return Task((rows, columns), arrays, 0, lambda task, share: (kernel, words), item / 12)

    def _row_views(self, call: Call[View]) -> tuple[View, ...]:
        """The arrays of a call, but for the whole array and the index of one that copies a row."""
        if call not in self._copies:
            return _views(call)
        return call.inputs[:1] if call.kind is Kind.SCATTER else call.outputs

    def _is_scalar(self, call: Call[View]) -> bool:
        """Whether `call` computes only scalars, or stacks one."""
        arrays = self._row_views(call) if call in self._copies else call.outputs
        return all(_buffer(x) in self._scalars for x in arrays)

    def _rows(self) -> int:
        """The number of rows, if each needs only its own past and the scalars. Otherwise 1."""
        counts: set[int] = set()
        strides: dict[Buffer, int] = {}
        changing = {_buffer(x) for call in self._calls for x in call.outputs} - self._scalars
        for call, task in self._tasks.items():
            arrays = self._row_views(call)
            if self._is_scalar(call):
                if any(_buffer(x) in changing for x in arrays):
                    return 1
                continue
            by_row = [True] * len(arrays)
            if call.kind is not Kind.MAP and call not in self._copies:
                local = call.node.op.rows(call.node) if call.node.op.rows else ()
                picks_one = call.kind is Kind.GATHER and not call.inputs[1].shape
                local = local or (False,) * len(call.inputs)
                if not any(local) and not picks_one:
                    return 1
                by_row[: len(call.inputs)] = local[: len(call.inputs)]
            if not task.shape or any(_buffer(x) in self._scalars for x in call.outputs):
                return 1
            counts.add(task.shape[0])
            for x, is_by_row in zip(arrays, by_row, strict=True):
                if _buffer(x) in changing:
                    if not is_by_row or x.shape[:1] != task.shape[:1]:
                        return 1
                    low, high = _span(x, slice(1, None))
                    if not 0 <= low <= high < strides.setdefault(_buffer(x), x.strides[0]):
                        return 1
                    if x.strides[0] != strides[_buffer(x)]:
                        return 1
        return counts.pop() if len(counts) == 1 else 1

    def _row_shares(self, tasks: list[Task], phases: list[Phase], steps: int) -> int:
        """Among how many threads to divide the rows. 1 if that is impossible, or is slower."""
        cycles = sum(task.cost for task in tasks)
        worth = min(cycles / MIN_STEP_CYCLES, cycles * steps / partition.MIN_SHARE_CYCLES)
        if (shares := min(int(worth), self._threads.total)) < 2 or (rows := self._rows()) < 2:
            return 1

        def time(share_cycles: float, factor_bytes: float) -> float:
            is_near = factor_bytes <= 3 * PACKED_B_BYTES[processor.vector_bytes()]
            speed = _NEAR_BYTES_PER_CYCLE if is_near else _FAR_BYTES_PER_CYCLE
            return max(share_cycles, factor_bytes / speed)

        # Apart, each thread reads all of the factors at each step; in phases, only some columns.
        widest = max(map(len, phases))
        in_phases = time(sum(_cost(phase[0]) for phase in phases), self._steady_bytes / widest)
        in_phases += _MEETING_CYCLES * sum(len(phase) > 1 for phase in phases)
        times = {
            count: time(cycles * -(-rows // count) / rows, self._steady_bytes)
            for count in range(2, min(shares, rows) + 1)
        }
        best = min(times, key=times.__getitem__)
        return best if times[best] <= in_phases else 1

    def _apart(
        self, tasks: list[Task], shares: int, steps: int, left: int
    ) -> tuple[list[Instruction], int]:
        """The instructions for one stretch of steps without meetings, and the stretches' number."""
        cycles = int(_cost(tasks) / shares) + len(tasks) * _CALL_CYCLES
        stretch = min(max(_STRETCH_CYCLES // cycles, 1), steps)
        stretches, assembler, launches = -(-steps // stretch), self._assembler, []
        head = left, stretch, steps - (stretches - 1) * stretch
        for share in range(shares):
            parts = (part for task in tasks for part in self._part(task, share, shares))
            first = len(assembler.words)
            own = assembler.launches(parts, share)
            own.insert(0, self._resolve(first, is_private=share > 0))
            table = assembler.table([*head, len(own), *itertools.chain(*own)])
            launches.append([Invocation(loader.address(StepsKernel()), table)])
        return [*assembler.fork(launches), (Opcode.POLL, cycles * stretch, 0, 0)], stretches

    def _part(self, task: Task, share: int, shares: int) -> list[Task]:
        """A share's part of `task`. All compute the scalars, but only the first stacks them."""
        assert task.call is not None
        if shares > 1 and not self._is_scalar(task.call):
            return [task.part(0, share, shares)]
        is_put = task.call in self._copies and task.call.kind is Kind.SCATTER
        return [] if share and is_put else [task]

    def _in_phases(self, phases: list[Phase], extra_cycles: int) -> list[Instruction]:
        """The instructions for one step, in which the threads meet after each phase."""
        first = len(self._assembler.words)
        code = self._assembler.phases(phases, extra_cycles)
        return [(Opcode.CALL, *self._resolve(first, is_private=False), 0), *code]

    def _resolve(self, first: int, is_private: bool) -> Invocation:
        """Resolves the words from `first` on, and returns the launch that moves them to a step.

        If `is_private`, the scalars are copies, which get their values before the first step.
        """
        assembler, words = self._assembler, self._assembler.words
        copies: dict[int, int] = {}

        def scalar(address: int) -> int:
            if is_private and address not in copies:
                copies[address] = assembler.table([0])
                self._start += copies[address], 0, 1, address
            return copies.get(address, address)

        counter, entries = scalar(assembler.address(self._counter)), list[int]()
        for position in range(first, len(words)):
            if isinstance(word := words[position], Address) and word.base[0] is Region.STEP:
                start, stride = word.base[1]
                words[position] = (scalar(start) if stride is None else start) + int(word)
                if stride is not None:
                    entries += assembler.word_at(position), words[position], stride, counter
        return self._pointing(entries)

    def _pointing(self, entries: Sequence[int]) -> Invocation:
        table = self._assembler.table([len(entries) // 4, *entries])
        return Invocation(loader.address(PointKernel()), table)


def _cost(tasks: Iterable[Task]) -> float:
    return sum(task.cost for task in tasks)
