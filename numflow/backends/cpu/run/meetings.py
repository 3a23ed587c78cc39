"""Meetings of threads: how the calling thread and its helpers take the shares of a fork.

The caller posts one ticket, which all helpers watch, so a fork costs it the same for any number of
threads. Each thread takes the share with its own number, whose data its cache may still hold, and
then any share that nobody has started. So a helper that is asleep, starved of a core or lost in a
`fork()` costs time but cannot hang a run.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from llvmlite import ir

from numflow import _system
from numflow.backends.cpu.llvm import processor
from numflow.backends.cpu.llvm.builder import WORD, Cell, Code
from numflow.backends.llvm_ir.values import UINT32, Value, call_external, lesser, select
from numflow.graph.dtypes import INT64

_LINGER_NANOSECONDS = 1_000_000  # How long an idle helper watches for a ticket before it sleeps.
_SPINS_BEFORE_STEALING = 100  # A helper that is awake has taken its own share by then.
_SPINS_BEFORE_YIELDING = 500
_REVIEW_NANOSECONDS = 20_000_000  # How often a helper asks whether it has had a core to itself.
_RESTS = 10_000, 900_000  # A helper's shortest and longest rest, in microseconds.
_FLUSH_SUBNORMALS = 0x8040  # The FTZ and DAZ bits of x86's MXCSR. Arm has no slow case to avoid.
_WAKES = 4  # Whoever starts a share wakes up to so many helpers, as in a tree.
_SERIAL_UNIT = 2**16  # A ticket is the fork's serial number times this, plus its count of shares.


class Mailbox:
    """Positions in a thread's mailbox. The calling thread has the first of a team's.

    Processors fetch cache lines in pairs. The words that change at each fork have a pair to
    themselves, and the words that seldom change have another.
    """

    # Of the share with the thread's number: the last ticket for which it was taken, times 2, plus
    # 1 once it is done. It only grows, so a helper that acts on an old ticket can take nothing.
    STATE = 0
    TICKET, SHARES = 0, 1  # In its place for the caller: the latest fork, and its list of shares.
    NUMBER, ASLEEP, PIPE = range(16, 19)
    WATCHED, RAN, REST = range(19, 22)  # Private: see `_resting_when_crowded`.
    OWNED = 22  # Of the caller's: whether a thread is using the team, if several may.
    WORDS = 32


def now(code: Code, of_thread: bool = False) -> Value:
    """The time in nanoseconds, or the nanoseconds for which this thread has had a core."""
    nanoseconds: Value = _system.emit_clock(code, of_thread)
    return nanoseconds


@contextlib.contextmanager
def flushing_subnormals(code: Code) -> Iterator[None]:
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


def _run_share(code: Code, share: Value) -> None:
    with code.range(code.load(share)) as i:
        pair = share + WORD + i * (2 * WORD)
        code.call(code.load(pair), code.load(pair + WORD))


def _word(mailboxes: Value, thread: Value | int, position: int) -> Value:
    return mailboxes + (thread * Mailbox.WORDS + position) * WORD


def _start(code: Code, mailboxes: Value, share: Value, count: Value) -> None:
    """Emits code that wakes the helpers below `share` in the tree, and then runs the share."""
    first = share * _WAKES + 1
    with code.range(first, lesser(first + _WAKES, count)) as helper:
        asleep = _word(mailboxes, helper, Mailbox.ASLEEP)
        with (
            code.when(code.load_acquire(asleep) != 0, likely=False),
            code.when(code.exchange(asleep, 0) != 0),
        ):
            _system.emit_wake(code, code.load(_word(mailboxes, helper, Mailbox.PIPE)), asleep)
    _run_share(code, code.load(code.load(_word(mailboxes, 0, Mailbox.SHARES)) + share * WORD))


def _take(code: Code, mailboxes: Value, ticket: Value, share: Value) -> None:
    """Emits code that runs a share, unless another thread has taken it."""
    state = _word(mailboxes, share, Mailbox.STATE)
    seen = code.load_acquire(state)
    with code.when(seen < ticket * 2), code.when(code.claim(state, ticket * 2, seen)):
        _start(code, mailboxes, share, ticket % _SERIAL_UNIT)
        code.store_release(state, ticket * 2 + 1)


def fork(code: Code, mailboxes: Value, shares: Value, count: Value) -> None:
    """Emits code that runs `count` shares, with the helpers, and waits until all are done."""
    posted = _word(mailboxes, 0, Mailbox.TICKET)
    ticket = (code.load(posted) | (_SERIAL_UNIT - 1)) + 1 + count
    code.store(_word(mailboxes, 0, Mailbox.SHARES), shares)
    code.store_release(posted, ticket)
    _start(code, mailboxes, code.constant(0), count)
    with code.range(1, count) as share:
        _take(code, mailboxes, ticket, share)
    with code.range(1, count) as share:
        spins, state = code.cell(0), _word(mailboxes, share, Mailbox.STATE)
        with code.repeat_while(lambda: code.load_acquire(state) <= ticket * 2):
            _relax(code, spins)


@contextlib.contextmanager
def _resting_when_crowded(code: Code) -> Iterator[Callable[[Value], None]]:
    """Makes a helper back off on a busy machine. Yields a function to call between shares.

    A helper that loses its core in the middle of a share holds up the calling thread. So a helper
    that had a core for under two thirds of its time awake sleeps, twice as long each time, and the
    other threads take its shares. The function takes the current time.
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
        number = code.load(code.table + Mailbox.NUMBER * WORD)
        mailboxes = code.table - number * (Mailbox.WORDS * WORD)
        spins, deadline = code.cell(0), code.cell(now(code) + self.linger)
        awake, known = code.cell(1), code.cell(0)
        with (
            flushing_subnormals(code),
            _resting_when_crowded(code) as review,
            code.repeat_while(lambda: awake.get() != 0),
        ):
            ticket = code.load_acquire(_word(mailboxes, 0, Mailbox.TICKET))
            count = ticket % _SERIAL_UNIT
            with code.when((ticket != known.get()) & (number < count)):
                known.set(ticket)
                _take(code, mailboxes, ticket, number)
                spins.set(0)
                review(at := now(code))
                deadline.set(at + self.linger)
            is_idle = (spins.get() == _SPINS_BEFORE_STEALING) & (number < count)
            with code.when(is_idle), code.range(number, number + count - 2) as other:
                _take(code, mailboxes, ticket, other % (count - 1) + 1)
            _relax(code, spins)
            with code.when(spins.get() > _SPINS_BEFORE_YIELDING):
                review(at := now(code))
                awake.set((at < deadline.get()).astype(INT64))
        code.store_release(code.table + Mailbox.ASLEEP * WORD, code.constant(1))


class ForkKernel(NamedTuple):
    """Runs shares in parallel outside any plan, or serially if another thread has the helpers.

    Table: the address of the team's claim word, the mailboxes, the list of shares, their number.
    """

    def emit(self, code: Code) -> None:
        claim, mailboxes, shares, count = code.read(4)
        is_mine = code.claim(claim, code.constant(1))
        with flushing_subnormals(code), code.either(is_mine) as (together, alone):
            with together:
                fork(code, mailboxes, shares, count)
                code.store_release(claim, code.constant(0))
            with alone, code.range(count) as share:
                _run_share(code, code.load(shares + share * WORD))
