"""The interpreter: a native loop over a table of instructions, and its helper threads' loop.

Only the calling thread follows the instructions. At a fork it posts a share of the work in each
helper's mailbox, does its own, and then takes back any share that nobody has started. So a helper
that is asleep, starved of a core or lost in a `fork()` costs time but cannot hang a run.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from llvmlite import ir

from numflow import _system
from numflow.backends.cpu.llvm import processor
from numflow.backends.cpu.llvm.builder import WORD, Cell, Code
from numflow.backends.interface import TIME_SLICE_SECONDS, Exit
from numflow.backends.llvm_ir.values import UINT32, Value, call_external, select
from numflow.graph.dtypes import INT64

_LINGER_NANOSECONDS = 1_000_000  # How long an idle helper watches its mailbox before it sleeps.
_SPINS_BEFORE_YIELDING = 500
_REVIEW_NANOSECONDS = 20_000_000  # How often a helper asks whether it has had a core to itself.
_RESTS = 10_000, 900_000  # A helper's shortest and longest rest, in microseconds.
POLL_CYCLES = 50_000  # The estimated work between two looks at the clock within a run.
_ARRAY_DATA = object.__basicsize__  # Where an ndarray has its data's address, in NumPy's C ABI.
_FLUSH_SUBNORMALS = 0x8040  # The FTZ and DAZ bits of x86's MXCSR. Arm has no slow case to avoid.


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


class Mailbox:
    """Positions in a helper's mailbox, which has cache lines to itself."""

    SHARE, BUSY, ASLEEP, PIPE = range(4)
    WATCHED, RAN, REST = range(8, 11)  # Private: see `_resting_when_crowded`.
    WORDS = 16


def now(code: Code, of_thread: bool = False) -> Value:
    """The time in nanoseconds, or the nanoseconds for which this thread has had a core."""
    nanoseconds: Value = _system.emit_clock(code, of_thread)
    return nanoseconds


@contextlib.contextmanager
def _flushing_subnormals(code: Code) -> Iterator[None]:
    """Makes the code in the block treat subnormal numbers as zero, which is much faster on x86."""
    if not processor.IS_X86:
        yield
        return
    space = code.reserve(WORD)
    pointer = code.pointer(space, ir.IntType(8))

    def set_mode(mode: Value) -> None:
        code.store(space, mode)
        call_external(code.builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), pointer)

    call_external(code.builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), pointer)
    before = code.load(space, UINT32)
    set_mode(before | _FLUSH_SUBNORMALS)
    yield
    set_mode(before)


def _relax(code: Code, spins: Cell) -> None:
    """Emits one iteration of a spin wait, which yields the core once it has gone on for long."""
    spins.add(1)
    if processor.IS_X86:
        call_external(code.builder, "llvm.x86.sse2.pause", ir.VoidType())
    with code.when(spins.get() > _SPINS_BEFORE_YIELDING):
        _system.emit_yield(code)


def _feed_from_queues(code: Code, run: Value) -> None:
    """Emits code that copies the arrays for the launch's run number `run` into the feeds."""
    count = code.load(code.table + LoopControl.QUEUE_COUNT * WORD)
    feeds = code.load(code.table + LoopControl.QUEUES * WORD)
    with code.range(count) as i:
        feed, array = feeds + i * (2 * WORD), code.load(feeds + ((run + 2) * count + i) * WORD)
        arguments = code.load(feed), code.load(array + _ARRAY_DATA), code.load(feed + WORD)
        code.call_c("memmove", "word(*,*,word)", *arguments)


def _run_share(code: Code, share: Value) -> None:
    with code.range(code.load(share)) as i:
        pair = share + WORD + i * (2 * WORD)
        code.call(code.load(pair), code.load(pair + WORD))


def _fork(code: Code, mailboxes: Value, shares: Value, count: Value) -> None:
    """Emits code that runs `count` shares, with the helpers, and waits until all are done."""

    def word(helper: Value, position: int) -> Value:
        return mailboxes + ((helper - 1) * Mailbox.WORDS + position) * WORD

    with code.range(1, count) as helper:
        code.store(word(helper, Mailbox.BUSY), 1)
        code.store_release(word(helper, Mailbox.SHARE), code.load(shares + helper * WORD))
        with code.when(code.load_acquire(word(helper, Mailbox.ASLEEP)) != 0, likely=False):
            code.store_release(word(helper, Mailbox.ASLEEP), code.constant(0))
            _system.emit_wake(code, code.load(word(helper, Mailbox.PIPE)), shares)
    _run_share(code, code.load(shares))
    with code.range(1, count) as helper:
        unclaimed = code.exchange(word(helper, Mailbox.SHARE), 0)
        with code.when(unclaimed != 0):
            _run_share(code, unclaimed)
            code.store(word(helper, Mailbox.BUSY), 0)
    with code.range(1, count) as helper:
        spins = code.cell(0)
        with code.repeat_while(lambda: code.load_acquire(word(helper, Mailbox.BUSY)) != 0):
            _relax(code, spins)


@contextlib.contextmanager
def _resting_when_crowded(code: Code) -> Iterator[Callable[[Value], None]]:
    """Makes a helper back off on a busy machine. Yields a function to call between shares.

    A helper that loses its core in the middle of a share holds up the calling thread. So a helper
    that had a core for under two thirds of its time awake sleeps, twice as long each time, and the
    calling thread takes its shares. The function takes the current time.
    """
    watched, ran, rest = (
        code.table + position * WORD for position in (Mailbox.WATCHED, Mailbox.RAN, Mailbox.REST)
    )
    used = functools.partial(now, code, of_thread=True)
    since, before = code.cell(now(code) - code.load(watched)), code.cell(used() - code.load(ran))

    def review(at: Value) -> None:
        with code.when(at - since.get() > _REVIEW_NANOSECONDS, likely=False):
            is_crowded = (used() - before.get()) * 3 < (at - since.get()) * 2
            longer = code.load(rest) * 2 + _RESTS[0]
            longer = select(longer < _RESTS[1], longer, longer.like(_RESTS[1]))
            code.store(rest, select(is_crowded, longer, code.load(rest) >> 1))
            with code.when(is_crowded):
                _system.emit_sleep(code, longer)
            since.set(now(code))
            before.set(used())

    yield review
    code.store(watched, now(code) - since.get())
    code.store(ran, used() - before.get())


class HelperKernel(NamedTuple):
    """The loop of a helper thread. Its table is a mailbox. It returns when idle for long."""

    linger: int = _LINGER_NANOSECONDS

    def emit(self, code: Code) -> None:
        post = code.table + Mailbox.SHARE * WORD
        spins, deadline = code.cell(0), code.cell(now(code) + self.linger)
        awake = code.cell(1)
        with (
            _flushing_subnormals(code),
            _resting_when_crowded(code) as review,
            code.repeat_while(lambda: awake.get() != 0),
        ):
            with code.when(code.load_acquire(post) != 0):
                share = code.exchange(post, 0)
                with code.when(share != 0):
                    _run_share(code, share)
                    code.store_release(code.table + Mailbox.BUSY * WORD, code.constant(0))
                spins.set(0)
                review(at := now(code))
                deadline.set(at + self.linger)
            _relax(code, spins)
            with code.when(spins.get() > _SPINS_BEFORE_YIELDING):
                review(at := now(code))
                awake.set((at < deadline.get()).astype(INT64))
        code.store_release(code.table + Mailbox.ASLEEP * WORD, code.constant(1))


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
        with _flushing_subnormals(code), code.repeat_while(lambda: exit_.get() == Exit.RUNNING):
            opcode, a, b, c = (code.load(at.get() + WORD * i) for i in range(INSTRUCTION_WORDS))
            at.add(size)
            with code.when(opcode == Opcode.CALL):
                code.call(a, b)
            with code.when(opcode == Opcode.FORK):
                _fork(code, mailboxes, a, b)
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


class ForkKernel(NamedTuple):
    """Runs shares in parallel outside any plan, or serially if another thread has the helpers.

    Table: the address of the team's claim word, the mailboxes, the list of shares, their number.
    """

    def emit(self, code: Code) -> None:
        claim, mailboxes, shares, count = code.read(4)
        is_mine = code.claim(claim, code.constant(1))
        with _flushing_subnormals(code), code.either(is_mine) as (together, alone):
            with together:
                _fork(code, mailboxes, shares, count)
                code.store_release(claim, code.constant(0))
            with alone, code.range(count) as share:
                _run_share(code, code.load(shares + share * WORD))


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
