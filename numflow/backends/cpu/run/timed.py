"""A program that logs when each kernel ran. Ordinary programs have no timing code at all."""

from __future__ import annotations

import collections
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numflow import _system
from numflow._memory import Array
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.cpu.run.meetings import now
from numflow.backends.cpu.run.memory import CpuMemory
from numflow.backends.cpu.run.program import CpuProgram
from numflow.backends.cpu.run.sections import Assembler, Calls, Instruction, Writer
from numflow.backends.cpu.run.tasks import Invocation, Task
from numflow.backends.timings import Span, Timing
from numflow.compiler.bind.loop_entry import LoopEntry
from numflow.compiler.plan import Call, View

MAX_SPANS = 2**17  # For each thread, in one run. Pages that are never written take no memory.
_ENTRY_WORDS = 4


class TimerKernel(NamedTuple):
    """Runs a kernel, and logs (number, thread, start, end). A log's first row holds its length.

    Table: the kernel, its table, its number, the log, and then the count and the nanoseconds of the
    launches that found the log full. Each share has its own log, so no lock is needed.
    """

    capacity: int

    def emit(self, code: Code) -> None:
        kernel, table, number, log = code.read(4)
        start = now(code)
        code.call(kernel, table)
        end, length = now(code), code.load(log) + 1
        code.store(log, length)
        with code.when(length <= self.capacity):
            entry = log + length * (_ENTRY_WORDS * WORD)
            for position, value in enumerate((number, _system.emit_thread_id(code), start, end)):
                code.store(entry + position * WORD, value)
        with code.when(length > self.capacity):
            for position, amount in (4, 1), (5, end - start):
                word = code.table + position * WORD
                code.store(word, code.load(word) + amount)


class _Timer(NamedTuple):
    """The timer around one share's part of a call.

    Attributes:
        table: The position of its table among the words of its section.
    """

    call: Call[View]
    share: int
    scratch_bytes: int
    table: int


class _TimingAssembler(Assembler):
    """Puts a timer around each kernel, numbered from `first`, and adds to a program's `logs`."""

    def __init__(self, first: int, logs: dict[int, Array]) -> None:
        super().__init__()
        self.timers: list[_Timer] = []
        self._first, self._logs = first, logs
        self._scratch_bytes = 0

    def scratch(self, share: int, size: int) -> int:
        self._scratch_bytes = size
        return super().scratch(share, size)

    def _launch(self, task: Task, share: int) -> Invocation | None:
        self._scratch_bytes = 0
        if (launch := super()._launch(task, share)) is None:
            return None
        if share not in self._logs:
            self._logs[share] = np.zeros((MAX_SPANS + 1, _ENTRY_WORDS), np.uint64)
        number = self._first + len(self.timers)
        table = self.table([*launch, number, self._logs[share].ctypes.data, 0, 0])
        assert task.call is not None
        self.timers.append(_Timer(task.call, share, self._scratch_bytes, table // WORD))
        return Invocation(loader.address(TimerKernel(MAX_SPANS)), table)


class TimedCpuProgram(CpuProgram):
    """A program with the usual kernels, tables and shares, and a timer around each kernel.

    The launches of a kernel that do not fit in the log become one span, as long as all of them.
    """

    def __init__(
        self, device: CpuMemory, entries: Sequence[LoopEntry], feeds: Sequence[Array]
    ) -> None:
        self._logs: dict[int, Array] = {}
        self._timers: list[_Timer] = []
        self._overflows: list[Array] = []  # The last two words of each timer's table.
        super().__init__(device, entries, feeds)

    def launch(
        self, skip: int, runs: int, updates: int, step: int, seconds: float
    ) -> tuple[int, int, int, int]:
        for log in self._logs.values():
            log[0, 0] = 0
        for overflow in self._overflows:
            overflow.fill(0)
        return super().launch(skip, runs, updates, step, seconds)

    def timings(self) -> list[Timing]:
        caller = threading.get_ident()
        spans: dict[int, list[Span]] = collections.defaultdict(list)
        for share, log in self._logs.items():
            for number, thread, start, end in log[1 : int(log[0, 0]) + 1].tolist():
                # The caller also takes shares that no helper has started.
                spans[number].append(Span(start, end, 0 if thread == caller else share))
        launches = {number: len(own) for number, own in spans.items()}
        ends = {share: int(log[-1, 3]) for share, log in self._logs.items()}
        scratch: dict[Call[View], dict[int, int]] = collections.defaultdict(dict)  # By share.
        for number, (call, share, size, _) in enumerate(self._timers):
            scratch[call][share] = max(scratch[call].get(share, 0), size)
            count, nanoseconds = self._overflows[number].tolist()
            if count:
                spans[number].append(Span(ends[share], ends[share] + nanoseconds, share))
                ends[share] += nanoseconds
                launches[number] = launches.get(number, 0) + count
        found: dict[Call[View], Timing] = {}
        for number, own in spans.items():
            call = self._timers[number].call
            rest, size = found.get(call, Timing((call,), [])), sum(scratch[call].values())
            found[call] = Timing((call,), sorted(rest.spans + own), launches[number], size)
        return sorted(found.values(), key=lambda timing: timing.spans[0])

    def _link(self, calls: Calls, write: Writer) -> list[Instruction]:
        assembler = _TimingAssembler(len(self._timers), self._logs)
        words, code = self._place(assembler.assemble(write, self._threads))
        self._timers += assembler.timers
        self._overflows += (words[timer.table + 4 : timer.table + 6] for timer in assembler.timers)
        return code
