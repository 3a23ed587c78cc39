"""A session's memory and threads on the CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numflow import _memory, _system
from numflow._memory import Array, Blame, round_up
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.llvm.builder import WORD
from numflow.backends.cpu.run.program import Program
from numflow.backends.cpu.run.thread_team import Team
from numflow.backends.cpu.run.timed import TimedProgram
from numflow.backends.interface import Device
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.bind.cycle import Turn, in_turn
from numflow.graph.dtypes import UINT8, DType

THREADS_PER_CORE = 1  # More would only cut the work smaller. The tests do that on purpose.


class CpuDevice(Device):
    """Runs take turns, so all of a session's programs share one arena and one space for feeds.

    Attributes:
        state: The memory of each variable and counter, by name. It never moves.
    """

    def __init__(self, threads: int | None) -> None:
        cores = _system.cores()
        self.threads = min(threads or cores, cores * THREADS_PER_CORE)
        self.state: dict[str, Array] = {}
        self.team = Team(self.threads)
        self.arena = self._feeds = np.zeros(0, UINT8)
        self._scratch = [self.arena] * self.threads
        self._scratch_addresses = np.zeros(self.threads, np.int64)

    @property
    def step(self) -> int:
        return self.state["global_step"].item()  # type: ignore[no-any-return]

    def add_state(self, name: str, shape: Sizes, dtype: DType, blame: Blame) -> None:
        self.state[name] = _memory.allocate(shape, dtype, blame)

    def read(self, name: str) -> Array:
        return self.state[name].copy()

    def write(self, name: str, value: Any) -> None:
        self.state[name][...] = value

    def link(
        self,
        turns: Sequence[Turn],
        feeds: Sequence[tuple[Sizes, DType, Blame]],
        earlier: Program | None,
        timed: bool = False,
    ) -> Program:
        for binding in (binding for turn in turns for binding in turn.bindings()):
            binding.require_memory(reusable=self.arena.size)
            self.arena = self._at_least(self.arena, binding.arena.size, binding.blame_largest)
        root, arrays = in_turn(turns), self._feed_arrays(feeds)
        kind = TimedProgram if timed else Program
        with loader.together(lambda: kind(self, root, arrays), self.threads):
            if earlier and earlier.arena is self.arena:
                earlier.load(root)
                return earlier
            return kind(self, root, arrays)

    def _feed_arrays(self, feeds: Sequence[tuple[Sizes, DType, Blame]]) -> list[Array]:
        offsets = [0]
        for shape, dtype, _ in feeds:
            offsets.append(offsets[-1] + round_up(math.prod(shape) * dtype.itemsize))
        if feeds:
            blame = max(feeds, key=lambda feed: math.prod(feed[0]))[2]
            self._feeds = self._at_least(self._feeds, offsets[-1], blame)
        return [
            np.ndarray(shape, dtype, self._feeds, offset)
            for (shape, dtype, _), offset in zip(feeds, offsets, strict=False)
        ]

    def scratch(self, share: int, size: int) -> int:
        """The address of a word that points to at least `size` bytes for this share's own use."""
        if size > self._scratch[share].size:
            larger = _memory.allocate((size,), UINT8, "A kernel's scratch space {}.".format)
            # One statement with no call after the first store, so that Ctrl-C cannot part them.
            self._scratch_addresses[share], self._scratch[share] = larger.ctypes.data, larger
        return self._scratch_addresses.ctypes.data + share * WORD

    def close(self) -> None:
        self.team.close()
        self.state.clear()
        self._scratch.clear()
        self.arena = self._feeds = np.zeros(0, UINT8)

    def _at_least(self, memory: Array, size: int, blame: Blame) -> Array:
        if size <= memory.size:
            return memory
        larger = _memory.allocate((size,), UINT8, blame)
        self.generation += 1
        return larger
