"""The interpreter: a native loop over a table of instructions.

Only the calling thread follows the instructions. At a fork, `meetings.py` brings in the helpers.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from numflow import _system
from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.cpu.run.meetings import flushing_subnormals, fork, now
from numflow.backends.interface import TIME_SLICE_SECONDS, Exit
from numflow.backends.llvm_ir.values import Value
from numflow.graph.dtypes import INT64

POLL_CYCLES = 50_000  # The estimated work between two looks at the clock within a run.
_ARRAY_DATA = object.__basicsize__  # Where an ndarray has its data's address, in NumPy's C ABI.


class Opcode(enum.IntEnum):
    """What an instruction does. An instruction is four words: the opcode, and a, b and c.

    Jumps count instructions, starting from the next one.
    """

    CALL = 0  # Call kernel a with table b.
    FORK = 1  # Run b shares, listed at a. A share is a count, then (kernel, table) pairs.
    UNLESS = 2  # Jump by c unless the word at a is b.
    SET = 3  # Store b at a.
    REPEAT = 4  # Count down the word at a, and jump by c while it is positive. Polls with b.
    JUMP = 5  # Jump by c.
    GATE = 6  # Leave if a check has failed.
    BEGIN = 7  # Begin a run. Jump by c, past its end, if it is to be skipped.
    END = 8  # Count a run, and leave if a limit is reached.
    LEAVE = 9  # Leave with the `Exit` a.
    POLL = 10  # Count a cycles of work, and pause if the run is far past its deadline.


INSTRUCTION_WORDS = 4


class LoopControl:
    """Positions in the interpreter's table."""

    INSTRUCTIONS, GLOBAL_STEP, MAILBOXES = range(3)
    NANOSECONDS, SKIP, MAX_RUNS, MAX_UPDATES, MAX_STEP = range(3, 8)  # Set for each launch.
    EXIT, RUNS, UPDATES, CHOICE = range(8, 12)  # Results. If `PAUSED`, the next call resumes.
    FAULT = 12  # The number of the failed check, from 1, then two values for its message.
    PAUSED_AT, FIRST_STEP = 15, 16  # Of a paused run: its next instruction, and its global step.
    # The feeds that change with each run. Their table has each one's address and bytes, and then
    # for each run, the `id` of a NumPy array for each.
    QUEUE_COUNT, QUEUES = 17, 18
    WORDS = 19


def _feed_from_queues(code: Code, run: Value) -> None:
    """Emits code that copies the arrays for the launch's run number `run` into the feeds."""
    count = code.load(code.table + LoopControl.QUEUE_COUNT * WORD)
    feeds = code.load(code.table + LoopControl.QUEUES * WORD)
    with code.range(count) as i:
        feed, array = feeds + i * (2 * WORD), code.load(feeds + ((run + 2) * count + i) * WORD)
        source = code.load(array + _ARRAY_DATA)
        _system.emit_copy(code, code.load(feed), source, code.load(feed + WORD))


class InterpreterKernel(NamedTuple):
    """The native loop. Its table is a `LoopControl`. It returns between runs, or before a commit.

    A run that is still computing a whole time slice after the deadline pauses. The run has written
    no state by then, so the caller may either resume it or give it up.
    """

    def emit(self, code: Code) -> None:
        first, global_step, mailboxes, nanoseconds, *limits = code.read(8)
        skip, max_runs, max_updates, max_step = code.cell(limits[0]), *limits[1:]
        size, fault = INSTRUCTION_WORDS * WORD, code.table + LoopControl.FAULT * WORD
        at, exit_, runs, updates, step = map(code.cell, (first, Exit.RUNNING, 0, 0, 0))
        deadline = now(code) + nanoseconds
        grace, until_poll = int(TIME_SLICE_SECONDS * 1e9), code.cell(POLL_CYCLES)
        saved = {
            LoopControl.EXIT: exit_,
            LoopControl.RUNS: runs,
            LoopControl.UPDATES: updates,
            LoopControl.SKIP: skip,
            LoopControl.PAUSED_AT: at,
            LoopControl.FIRST_STEP: step,
        }

        def poll(cycles: Value) -> None:
            until_poll.add(-cycles)
            with code.when(until_poll.get() < 0, likely=False):
                until_poll.set(POLL_CYCLES)
                with code.when(now(code) - deadline >= grace):
                    exit_.set(Exit.PAUSED)

        was_paused = code.load(code.table + LoopControl.EXIT * WORD) == Exit.PAUSED
        with code.either(was_paused) as (resume, start):
            with resume:
                for position, cell in saved.items():
                    cell.set(code.load(code.table + position * WORD))
                exit_.set(Exit.RUNNING)
            with start:
                code.store(fault, 0)
        with flushing_subnormals(code), code.repeat_while(lambda: exit_.get() == Exit.RUNNING):
            opcode, a, b, c = (code.load(at.get() + WORD * i) for i in range(INSTRUCTION_WORDS))
            at.add(size)
            with code.when(opcode == Opcode.CALL):
                code.call(a, b)
            with code.when(opcode == Opcode.FORK):
                fork(code, mailboxes, a, b)
            with code.when(opcode == Opcode.UNLESS), code.when(code.load(a) != b):
                at.add(c * size)
            with code.when(opcode == Opcode.SET):
                code.store(a, b)
            with code.when(opcode == Opcode.REPEAT):
                code.store(a, code.load(a) - 1)
                with code.when(code.load(a) > 0):
                    at.add(c * size)
                poll(b)
            with code.when(opcode == Opcode.POLL):
                poll(a)
            with code.when(opcode == Opcode.JUMP):
                at.add(c * size)
            with code.when(opcode == Opcode.GATE), code.when(code.load(fault) != 0):
                exit_.set(Exit.FAULT)
            with code.when(opcode == Opcode.BEGIN):
                step.set(code.load(global_step))
                with code.when(runs.get() > 0):
                    _feed_from_queues(code, runs.get())
                with code.when(skip.get() > 0):
                    skip.add(-1)
                    at.add(c * size)
            with code.when(opcode == Opcode.END):
                runs.add(1)
                updates.add((code.load(global_step) != step.get()).astype(INT64))
                is_done = (runs.get() >= max_runs) | (updates.get() >= max_updates)
                with code.either(is_done | (code.load(global_step) >= max_step)) as (done, more):
                    with done:
                        exit_.set(Exit.LIMIT)
                    with more, code.when(now(code) >= deadline):
                        exit_.set(Exit.TIME)
            with code.when(opcode == Opcode.LEAVE):
                exit_.set(a)
        for position, cell in saved.items():
            code.store(code.table + position * WORD, cell.get())


class NestKernel(NamedTuple):
    """Repeats a kernel along one more axis, by moving the addresses in its table and back.

    Table: the kernel, its table, the repeats, the number of moves, then each as (word, stride).
    """

    def emit(self, code: Code) -> None:
        kernel, table, repeats, count = code.read(4)

        def move(times: Value | int) -> None:
            with code.range(count) as i:
                pair = code.table + (i * 2 + 4) * WORD
                word = code.load(pair)
                code.store(word, code.load(word) + code.load(pair + WORD) * times)

        with code.range(repeats):
            code.call(kernel, table)
            move(1)
        move(-repeats)
