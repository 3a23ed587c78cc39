"""Relocatable code: the instructions and kernel tables for some consecutive calls.

Working out the tables takes far longer than a small step. So, like a section of an object file,
they are written with offsets in place of a session's addresses. Each session that runs the same
binding copies the section, and adds its own addresses.
"""

from __future__ import annotations

import enum
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np

from numflow._memory import Array, round_up
from numflow.backends.cpu.kernels import user_call
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.llvm.builder import CACHE_LINE, WORD
from numflow.backends.cpu.run.calls import make_tasks
from numflow.backends.cpu.run.interpreter import INSTRUCTION_WORDS, POLL_CYCLES, Opcode
from numflow.backends.cpu.run.partition import Phase, Threads, make_phases
from numflow.backends.cpu.run.tasks import Invocation, Kept, Task
from numflow.compiler.plan import Call, Order, Space, Value, View

Calls = tuple[Call[View], ...]
Groups = list[tuple[Order, list[Call[View]]]]  # Consecutive calls, by the stages that they are in.
Instruction = tuple[int, int, int, int]

_PADDING = [0] * (CACHE_LINE // WORD)  # Kernels write to some tables, so no two share a line.
# The store counts calls, so this bounds its memory. Larger tables mean more work than assembling.
_SHARED_BYTES_PER_CALL = 4096


class Region(enum.Enum):
    """What an address can be relative to, besides the `Space` of a view."""

    TABLES = enum.auto()  # The program's copy of the section.
    FAULT = enum.auto()  # The words in which a kernel records a failed check.
    CHECKS = enum.auto()  # Not memory: the number of the section's first check in the program.
    SCRATCH = enum.auto()  # The place is the share, and the bytes that it needs.
    TRANSIENT = enum.auto()  # The arena, for the transient whose number is the place.
    COMMON = enum.auto()  # Memory that all shares of a task use. The place is a number, and a size.
    KEPT = enum.auto()  # As `SCRATCH`, for memory that lasts through the steps of a scan.
    STEP = enum.auto()  # Not in a finished section: `scans.py` resolves these.


Base = tuple[Space | Region, Any]  # With the place in it.


class Address(int):
    """An offset from a base. It may be moved by adding or subtracting, and be put in a table."""

    base: Base

    def __new__(cls, base: Base, offset: int = 0) -> Self:
        address = super().__new__(cls, offset)
        address.base = base
        return address

    def __add__(self, offset: int) -> Address:
        return Address(self.base, int(self) + _plain(offset)) if offset else self

    __radd__ = __add__

    def __sub__(self, offset: int) -> Address:
        return self + -_plain(offset)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and (self.base, int(self)) == (other.base, int(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


@dataclass(frozen=True, eq=False)
class At:
    """The `place` of a view that has been moved to another address."""

    address: int


def _plain(offset: int) -> int:
    if isinstance(offset, Address):
        raise TypeError("An address can be moved only by a plain number.")
    return offset


class Section(NamedTuple):
    """Assembled calls, which refer to no session.

    Attributes:
        words: The tables, followed by `length` instructions.
        relocations: The positions of the words that are offsets, and the number of each one's base.
        checks: The checks, in the order of their numbers.
        helpers: How many helper threads the instructions use.
        arrays: The arrays whose real addresses are among the words.
    """

    words: Array
    length: int
    relocations: tuple[Array, Array]
    bases: tuple[Base, ...]
    checks: tuple[Value, ...]
    helpers: int
    arrays: tuple[Array, ...]

    def place(self, address_of: Callable[[Base], int]) -> tuple[Array, list[Instruction]]:
        """Returns a copy of the words for one program, and the instructions among them."""
        words, (positions, numbers) = self.words.copy(), self.relocations
        own = words.ctypes.data
        bases = [own if base[0] is Region.TABLES else address_of(base) for base in self.bases]
        words[positions] += np.array(bases, np.int64)[numbers]
        code = words[len(words) - self.length * INSTRUCTION_WORDS :]
        return words, cast(list[Instruction], code.reshape(-1, INSTRUCTION_WORDS).tolist())


class Assembler:
    """Writes one section. `TaskContext` describes the methods that tasks call.

    Attributes:
        words: The tables so far.
        kept_flags: The `flag` of each `Kept` memory.
    """

    fault_address: int = Address((Region.FAULT, None))
    threads = 1

    def __init__(self) -> None:
        self.words: list[int] = []
        self.steady: Sequence[View] = ()
        self.kept_flags: list[int] = []
        self._kept_bytes: dict[int, int] = {}  # By share.
        self._most_shares = 1
        self._checks: list[Value] = []
        self._arrays: list[Array] = []
        self._rooms = itertools.count()
        self._moves: dict[Base, int] = {}  # Those of the task whose tables are being written.

    def assemble(self, write: Writer, threads: Threads) -> Section:
        self.threads = threads.total
        code = write(self, threads)
        words = [*self.words, *itertools.chain(*code)]
        moving = {at: word.base for at, word in enumerate(words) if isinstance(word, Address)}
        bases = {base: number for number, base in enumerate(dict.fromkeys(moving.values()))}
        numbers = [bases[base] for base in moving.values()]
        return Section(
            np.array(words, np.int64),
            len(code),
            (np.array(list(moving), np.intp), np.array(numbers, np.intp)),
            tuple(bases),
            tuple(self._checks),
            self._most_shares - 1,
            tuple(self._arrays),
        )

    def address(self, view: View) -> int:
        if isinstance(view.place, At):
            return view.place.address
        if view.space is Space.INDEX:
            return 0
        if view.space is Space.ARENA:
            if view.transient:
                return Address((Region.TRANSIENT, view.transient.number), view.place)
            return Address((Space.ARENA, 0), view.place)
        if isinstance(view.place, np.ndarray):  # It belongs to the plan, and not to a graph.
            self._arrays.append(view.place)
            return view.place.ctypes.data
        return Address((view.space, view.place))

    def table(self, words: Iterable[int]) -> int:
        table = [*words, *_PADDING]
        if moves := self._moves:
            table = [x + moves.get(x.base, 0) if isinstance(x, Address) else x for x in table]
        self.words += table
        return self.word_at(len(self.words) - len(table))

    def word_at(self, position: int) -> int:
        return Address((Region.TABLES, None), position * WORD)

    def check_numbers(self, call: Call[View]) -> list[int]:
        first = Address((Region.CHECKS, None), len(self._checks))
        self._checks += call.checks
        return [first + number for number in range(len(call.checks))]

    def scratch(self, share: int, size: int) -> int:
        return Address((Region.SCRATCH, (share, size)))

    def common(self, size: int) -> int:
        return Address((Region.COMMON, (next(self._rooms), size)))

    def keep(self, share: int, size: int) -> Kept:
        offset = self._kept_bytes.get(share, 0)
        self._kept_bytes[share] = offset + round_up(size)
        self.kept_flags.append(flag := self.table([0]))
        return Kept(Address((Region.KEPT, (share, offset + size))), offset, flag)

    def _launch(self, task: Task, share: int) -> Invocation | None:
        self._moves = {(Region.TRANSIENT, number): by for number, by in (task.moves or {}).items()}
        launch, self._moves = task.launch(self, share), {}
        return launch

    def launches(self, tasks: Iterable[Task], share: int) -> list[Invocation]:
        return [launch for task in tasks if (launch := self._launch(task, share))]

    def phases(self, phases: list[Phase], extra_cycles: int | None) -> list[Instruction]:
        """The instructions for `phases`. Unless `extra_cycles` is `None`, a long one may pause."""
        code: list[Instruction] = []
        for phase in phases:
            code += self.fork([self.launches(tasks, share) for share, tasks in enumerate(phase)])
            cycles = int(max(sum(task.cost for task in tasks) for tasks in phase)) + (
                extra_cycles or 0
            )
            if extra_cycles is not None and cycles >= POLL_CYCLES // 4:
                code.append((Opcode.POLL, cycles, 0, 0))
        return code

    def fork(self, shares: list[list[Invocation]]) -> list[Instruction]:
        """The instructions that run `shares` side by side."""
        self._most_shares = max(self._most_shares, len(shares))
        if len(shares) == 1:
            return [(Opcode.CALL, *launch, 0) for launch in shares[0]]
        lists = [self.table([len(share), *itertools.chain(*share)]) for share in shares]
        return [(Opcode.FORK, self.table(lists), len(lists), 0)]


Writer = Callable[[Assembler, Threads], list[Instruction]]  # Makes a section's instructions.


def write_calls(groups: Groups, assembler: Assembler, threads: Threads) -> list[Instruction]:
    """The instructions for consecutive stages, of which only the last may be a commit."""
    tasks = [
        (order, [replace(x, call=call) for call in calls for x in make_tasks(call, assembler)])
        for order, calls in groups
    ]
    phases = make_phases(tasks, threads, assembler.address)
    last = [phases.pop()] if groups[-1][0] is Order.COMMIT else []
    # A user's function has no known cost.
    foreign = {call for _, calls in groups for call in calls if user_call.is_in(call)}
    code: list[Instruction] = []
    for phase in phases:
        is_foreign = any(task.call in foreign for task in phase[0])
        code += assembler.phases([phase], is_foreign * POLL_CYCLES // 4)
    return [*code, (Opcode.GATE, 0, 0, 0), *assembler.phases(last, None)] if last else code


# By a section's first call, and then the threads. So it lives as long as its binding.
_sections: weakref.WeakKeyDictionary[Call[View], dict[Threads, Section]] = (
    weakref.WeakKeyDictionary()
)


def section_for(write: Writer, calls: Calls, threads: Threads) -> Section:
    """The section for `calls`, which is assembled only if no session has needed it before."""
    known = _sections.setdefault(calls[0], {})
    if (section := known.get(threads)) is None:
        section = Assembler().assemble(write, threads)
        size = sum(array.nbytes for array in (section.words, *section.arrays))
        if size <= _SHARED_BYTES_PER_CALL * len(calls) and not loader.is_dry_run():
            known[threads] = section
    return section
