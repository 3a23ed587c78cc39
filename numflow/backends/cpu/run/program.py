"""Assembling a bound stage into the interpreter's instructions, with a session's addresses."""

from __future__ import annotations

import functools
import itertools
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from numflow._memory import Array, allocate
from numflow.backends import lapack
from numflow.backends.cpu.kernels import user_call
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.llvm.builder import WORD
from numflow.backends.cpu.run import scans
from numflow.backends.cpu.run.interpreter import InterpreterKernel, LoopControl, Opcode
from numflow.backends.cpu.run.memory import CpuMemory
from numflow.backends.cpu.run.partition import Threads
from numflow.backends.cpu.run.sections import (
    Base,
    Calls,
    Groups,
    Instruction,
    Region,
    Section,
    Writer,
    section_for,
    write_calls,
)
from numflow.backends.cpu.run.tasks import padded_table
from numflow.backends.interface import Exit, Fault
from numflow.compiler.bind.loop_entry import LoopEntry
from numflow.compiler.plan import Call, Order, Space, Stage, Value, View
from numflow.graph.dtypes import UINT8
from numflow.ops.linalg.lapack import ON_ARRAYS

_set_limits, _LIMITS_AT = struct.Struct("6q").pack_into, LoopControl.NANOSECONDS * WORD
_get_results, _RESULTS_AT = struct.Struct("4q").unpack_from, LoopControl.EXIT * WORD
_PAUSED = int(Exit.PAUSED)
_COMMON_ROOM = "The threads' scratch space {}.".format
_CALL_CYCLES = 50  # For an instruction that is too small to have a `POLL` of its own.


def _parts_of(stage: Stage[View]) -> Iterator[tuple[Order, list[Call[View]]] | Stage[View]]:
    """The parts of a stage, with the calls of those that always run once in their place."""
    for are_stages, parts in itertools.groupby(stage.body, lambda part: isinstance(part, Stage)):
        if not are_stages:
            yield stage.order, cast(list[Call[View]], list(parts))
            continue
        for part in cast(Iterator[Stage[View]], parts):
            is_plain = not part.when and part.repeat == 1 and part.over is None
            is_plain &= part.order in (Order.SERIAL, Order.ROWS, Order.COMMIT)
            yield from _parts_of(part) if is_plain else (part,)


def _sections_of(stage: Stage[View]) -> Iterator[Groups | Stage[View]]:
    """Joins the calls up to a branch, a loop or a commit, so that they can share meetings."""
    groups: Groups = []
    for part in _parts_of(stage):
        groups += [] if isinstance(part, Stage) else [part]
        if groups and (isinstance(part, Stage) or part[0] is Order.COMMIT):
            yield groups
            groups = []
        if isinstance(part, Stage):
            yield part
    if groups:
        yield groups


class CpuProgram:
    """Runs a loop's entries over and over, until a limit. It keeps alive what its tables name.

    `interface.Program` describes its public methods.
    """

    def __init__(
        self, device: CpuMemory, entries: Sequence[LoopEntry], feeds: Sequence[Array]
    ) -> None:
        self._feeds, self._device, self.arena = feeds, device, device.arena
        self._feed_words = [(buffer.ctypes.data, buffer.nbytes) for buffer in feeds]
        self._arena_address = device.arena.ctypes.data
        self._kept: list[Any] = []
        self._checks: list[Value] = []
        self._control = padded_table([0] * LoopControl.WORDS)
        self._control_address = self._control.buffer_info()[0]
        self.fault_address = self._control_address + LoopControl.FAULT * WORD
        self._control[LoopControl.GLOBAL_STEP] = device.state["global_step"].ctypes.data
        self._control[LoopControl.MAILBOXES] = device.team.mailboxes.ctypes.data
        self._run = self._interpret = loader.function(InterpreterKernel())
        # Two entries may share a binding, and still have different constants.
        self._assembled: dict[tuple[LoopEntry, Calls], list[Instruction]] = {}
        self._results: tuple[object, list[Array]] = None, []
        self._threads = Threads(device.threads)
        self._has_while = False
        self.load(entries)

    def load(self, entries: Sequence[LoopEntry]) -> None:
        """Takes in the entries' new variants. Earlier calls are not assembled again."""
        instructions: list[Instruction] = []
        for entry in entries:
            self._entry = entry
            instructions += self._assemble(entry.stage())
        instructions.append((Opcode.JUMP, 0, 0, -len(instructions) - 1))
        table = padded_table(itertools.chain(*instructions))
        self._control[LoopControl.INSTRUCTIONS], self._instructions = table.buffer_info()[0], table

    def feed(self, arrays: Sequence[Array], queues: Sequence[Sequence[Array]] = ()) -> None:
        for buffer, array in zip(self._feeds, arrays, strict=True):
            buffer[...] = array
        self._control[LoopControl.QUEUE_COUNT] = len(queues)
        if queues:  # The caller keeps the arrays alive.
            words = itertools.chain(
                *self._feed_words[-len(queues) :],
                map(id, itertools.chain(*zip(*queues, strict=True))),
            )
            self._queues = padded_table(words)
            self._control[LoopControl.QUEUES] = self._queues.buffer_info()[0]

    def launch(
        self, skip: int, runs: int, updates: int, step: int, seconds: float
    ) -> tuple[int, int, int, int]:
        deadline = None
        if self._has_while and (timeout := self._device.timeout):
            deadline, seconds = time.monotonic() + timeout, min(seconds, timeout)
        _set_limits(self._control, _LIMITS_AT, int(seconds * 1e9), skip, runs, updates, step, 0)
        self._run(self._control_address)
        while (results := _get_results(self._control, _RESULTS_AT))[0] == _PAUSED:
            self._device.require_time(deadline)
            self._control[LoopControl.NANOSECONDS] = (
                0  # Python runs its signal handlers in this loop.
            )
            self._run(self._control_address)
        return results

    def fault(self) -> Fault:
        number, value, limit = self._control[LoopControl.FAULT : LoopControl.FAULT + 3]
        check = self._checks[number - 1]
        return Fault(check, value, limit, user_call.take_exception(self.fault_address, check))

    def results(self, views: tuple[View, ...]) -> list[Any]:
        if views is not self._results[0]:
            self._results = views, [self._in_arena(view) for view in views]
        return [x.copy() if x.ndim else x[()] for x in self._results[1]]

    def _in_arena(self, view: View) -> Array:
        offset = view.place + view.offset * view.dtype.itemsize if 0 not in view.shape else 0
        return np.ndarray(view.shape, view.dtype, self.arena, offset)

    def _address(self, base: Base) -> int:
        """The number that a section's offsets from `base` are added to."""
        region, place = base
        if region is Space.CONSTANT:
            self._kept.append(array := self._entry.instance.array(place))
            return int(array.ctypes.data)
        if region is Space.STATE:
            return self._device.state[place].ctypes.data
        if region is Region.TRANSIENT:
            return int(self._arena_address)
        if region is Space.ARENA:
            return int(self._arena_address + place)
        if region is Space.FEED:
            return int(self._feeds[place].ctypes.data)
        if region in (Region.SCRATCH, Region.KEPT):
            return self._device.scratch(place[0], place[1], lasts=region is Region.KEPT)
        if region is Region.COMMON:
            self._kept.append(room := allocate((place[1],), UINT8, _COMMON_ROOM))
            return room.ctypes.data
        return self.fault_address if region is Region.FAULT else len(self._checks) + 1

    def _assemble(self, stage: Stage[View], then: Sequence[Instruction] = ()) -> list[Instruction]:
        """Returns the stage's instructions, followed by `then` under the stage's predicate."""
        if stage.over is not None and stage.repeat and (groups := scans.groups_of(stage)):
            write = functools.partial(scans.write, groups, stage.repeat)
            return self._calls(tuple(stage.calls()), write)
        code = self._body(stage)
        if stage.order is Order.RUN:
            code += [(Opcode.GATE, 0, 0, 0), (Opcode.END, 0, 0, 0)]
            code = [(Opcode.BEGIN, 0, 0, len(code)), *code]
        if stage.order is Order.WHILE:  # It jumps back to the test of its predicate.
            self._has_while = True
            code += [(Opcode.GATE, 0, 0, 0), (Opcode.POLL, len(code) * _CALL_CYCLES, 0, 0)]
            code.append((Opcode.JUMP, 0, 0, -len(code) - 1 - len(stage.when)))
        if stage.repeat != 1:
            self._kept.append(table := padded_table([0]))
            counter = table.buffer_info()[0]
            cycles = 0 if stage.over is None else len(code) * _CALL_CYCLES  # A scan's steps poll.
            again = (Opcode.REPEAT, counter, cycles, -len(code) - 1)
            code = [(Opcode.SET, counter, stage.repeat, 0), *code, again] if stage.repeat else []
        code += then
        for word, value in stage.when:
            address = self._address((word.space, word.place)) + word.offset * WORD
            code = [(Opcode.UNLESS, address, value, len(code)), *code]
        return code

    def _body(self, stage: Stage[View]) -> list[Instruction]:
        """Returns the instructions for one pass over the stage's parts."""
        code: list[Instruction] = []
        if stage.order is Order.CHOICE:
            code.append((Opcode.LEAVE, Exit.UNBOUND, 0, 0))
            choice = self._control_address + LoopControl.CHOICE * WORD
            for number, option in reversed(list(enumerate(stage.body))):
                done = [(Opcode.SET, choice, number, 0), (Opcode.JUMP, 0, 0, len(code))]
                code = self._assemble(cast(Stage[View], option), done) + code
            return code
        for part in _sections_of(stage):
            if isinstance(part, Stage):
                code += self._assemble(part)
            else:
                calls = tuple(call for _, own in part for call in own)
                code += self._calls(calls, functools.partial(write_calls, part))
        return code

    def _calls(self, calls: Calls, write: Writer) -> list[Instruction]:
        if (key := (self._entry, calls)) not in self._assembled:
            self._assembled[key] = self._link(calls, write)
            if any(call.node.op in ON_ARRAYS for call in calls):
                self._run = functools.partial(lapack.on_one_thread, self._interpret)
        return self._assembled[key]

    def _link(self, calls: Calls, write: Writer) -> list[Instruction]:
        return self._place(section_for(write, calls, self._threads))[1]

    def _place(self, section: Section) -> tuple[Array, list[Instruction]]:
        """Makes the program's own copy of `section`. Returns its words and its instructions."""
        self._device.team.start_helpers(section.helpers)
        if section.helpers >= self._threads.with_rows:
            self._threads = self._threads._replace(with_rows=section.helpers + 1)
        words, code = section.place(self._address)
        self._kept += words, section.arrays
        self._checks += section.checks
        return words, code
