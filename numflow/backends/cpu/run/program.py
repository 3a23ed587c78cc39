"""Assembling a bound stage into the interpreter's instructions and the kernels' tables."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from numflow._memory import Array
from numflow.backends.cpu.kernels import user_call
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.llvm.builder import WORD
from numflow.backends.cpu.run.calls import make_task
from numflow.backends.cpu.run.interpreter import POLL_CYCLES, InterpreterKernel, LoopControl, Opcode
from numflow.backends.cpu.run.memory import CpuMemory
from numflow.backends.cpu.run.partition import Phase, make_phases
from numflow.backends.cpu.run.tasks import Invocation, Task, padded_table
from numflow.backends.interface import Exit, Fault
from numflow.compiler.bind.loop_entry import LoopEntry
from numflow.compiler.plan import Call, Order, Space, Stage, Value, View

Instruction = tuple[int, int, int, int]

_set_limits, _LIMITS_AT = struct.Struct("6q").pack_into, LoopControl.NANOSECONDS * WORD
_get_results, _RESULTS_AT = struct.Struct("4q").unpack_from, LoopControl.EXIT * WORD
_PAUSED = int(Exit.PAUSED)
_CALL_CYCLES = 50  # For an instruction that is too small to have a `POLL` of its own.


class CpuProgram:
    """Runs a loop's entries over and over, until a limit. It keeps alive what its tables name.

    `interface.Program` and `TaskContext` describe its public methods.
    """

    def __init__(
        self, device: CpuMemory, entries: Sequence[LoopEntry], feeds: Sequence[Array]
    ) -> None:
        self._feeds, self._device, self.arena = feeds, device, device.arena
        self._arena_address = device.arena.ctypes.data
        self._kept: list[Any] = []
        self._checks: list[Value] = []
        self._control = padded_table([0] * LoopControl.WORDS)
        self._control_address = self._control.buffer_info()[0]
        self.fault_address = self._control_address + LoopControl.FAULT * WORD
        self._control[LoopControl.GLOBAL_STEP] = device.state["global_step"].ctypes.data
        self._control[LoopControl.MAILBOXES] = device.team.mailboxes.ctypes.data
        self._run = loader.function(InterpreterKernel())
        self._assembled: dict[tuple[Call[View], ...], list[Instruction]] = {}
        self._results: tuple[object, list[Array]] = None, []
        self.load(entries)

    def load(self, entries: Sequence[LoopEntry]) -> None:
        """Takes in the entries' new variants. Earlier calls are not assembled again."""
        instructions: list[Instruction] = []
        for entry in entries:
            self._instance = entry.instance
            instructions += self._assemble(entry.stage())
        instructions.append((Opcode.JUMP, 0, 0, -len(instructions) - 1))
        table = padded_table(itertools.chain(*instructions))
        self._control[LoopControl.INSTRUCTIONS], self._instructions = table.buffer_info()[0], table

    def feed(self, arrays: Sequence[Array]) -> None:
        for buffer, array in zip(self._feeds, arrays, strict=True):
            buffer[...] = array

    def launch(
        self, skip: int, runs: int, updates: int, step: int, seconds: float
    ) -> tuple[int, int, int, int]:
        _set_limits(self._control, _LIMITS_AT, int(seconds * 1e9), skip, runs, updates, step, 0)
        self._run(self._control_address)
        while (results := _get_results(self._control, _RESULTS_AT))[0] == _PAUSED:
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

    def address(self, view: View) -> int:
        if view.space is Space.ARENA:
            return int(self._arena_address + view.place)
        if view.space is Space.FEED:
            return int(self._feeds[view.place].ctypes.data)
        if view.space is Space.STATE:
            return self._device.state[view.place].ctypes.data
        if view.space is Space.CONSTANT:
            self._kept.append(array := self._instance.array(view.place))
            return int(array.ctypes.data)
        return 0

    def table(self, words: Iterable[int]) -> int:
        self._kept.append(table := padded_table(words))
        return table.buffer_info()[0]

    def check_numbers(self, call: Call[View]) -> list[int]:
        self._checks += call.checks
        return list(range(len(self._checks) - len(call.checks) + 1, len(self._checks) + 1))

    def scratch(self, share: int, size: int) -> int:
        return self._device.scratch(share, size)

    def _assemble(self, stage: Stage[View], then: Sequence[Instruction] = ()) -> list[Instruction]:
        """Returns the stage's instructions, followed by `then` under the stage's predicate."""
        code = self._body(stage)
        if stage.order is Order.COMMIT:
            code = [(Opcode.GATE, 0, 0, 0), *code]
        if stage.order is Order.RUN:
            code += [(Opcode.GATE, 0, 0, 0), (Opcode.END, 0, 0, 0)]
            code = [(Opcode.BEGIN, 0, 0, len(code)), *code]
        if stage.repeat != 1:
            counter = self.table([0])
            cycles = 0 if stage.over is None else len(code) * _CALL_CYCLES  # A scan's steps poll.
            again = (Opcode.REPEAT, counter, cycles, -len(code) - 1)
            code = [(Opcode.SET, counter, stage.repeat, 0), *code, again] if stage.repeat else []
        code += then
        for word, value in stage.when:
            address = self.address(word) + word.offset * WORD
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
        for are_stages, parts in itertools.groupby(stage.body, lambda p: isinstance(p, Stage)):
            if are_stages:
                code += (line for part in parts for line in self._assemble(cast(Stage[View], part)))
            else:
                code += self._calls(stage.order, cast(tuple[Call[View], ...], tuple(parts)))
        return code

    def _calls(self, order: Order, calls: tuple[Call[View], ...]) -> list[Instruction]:
        if calls not in self._assembled:
            phases = make_phases(order, list(map(self._task, calls)), self._device.threads)
            is_foreign = any(map(user_call.is_in, calls))  # A user's function has no known cost.
            code: list[Instruction] = []
            for phase in phases:
                code += self._phase(phase)
                cycles = int(sum(task.cost for task in phase[0])) + is_foreign * POLL_CYCLES // 4
                if order is not Order.COMMIT and cycles >= POLL_CYCLES // 4:
                    code.append((Opcode.POLL, cycles, 0, 0))
            self._assembled[calls] = code
        return self._assembled[calls]

    def _task(self, call: Call[View]) -> Task:
        return make_task(call, self)

    def _launch(self, task: Task, share: int) -> Invocation | None:
        return task.launch(self, share)

    def _phase(self, phase: Phase) -> list[Instruction]:
        shares = [
            [launch for task in tasks if (launch := self._launch(task, share))]
            for share, tasks in enumerate(phase)
        ]
        if len(shares) == 1:
            return [(Opcode.CALL, *launch, 0) for launch in shares[0]]
        self._device.team.start_helpers(len(shares) - 1)
        lists = [self.table([len(share), *itertools.chain(*share)]) for share in shares]
        return [(Opcode.FORK, self.table(lists), len(lists), 0)]
