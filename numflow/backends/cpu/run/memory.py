"""A session's memory and threads on the CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numflow import _memory
from numflow._memory import Array, ErrorContext, round_up
from numflow.backends.cpu.llvm.builder import WORD
from numflow.backends.cpu.run.thread_team import ThreadTeam
from numflow.backends.interface import Device
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.bind.loop_entry import LoopEntry
from numflow.graph.dtypes import UINT8, DType


class CpuMemory(Device):
    """The part of `CpuDevice` that programs use.

    Runs never overlap, so all of a session's programs share one arena and one space for feeds.

    Attributes:
        state: The memory of each variable and counter, by name. It never moves.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.state: dict[str, Array] = {}
        self.team = ThreadTeam(self.threads)
        self.arena = self._feeds = np.zeros(0, UINT8)
        self._scratch = [self.arena] * (2 * self.threads)
        self._scratch_addresses = np.zeros(2 * self.threads, np.int64)

    @property
    def step(self) -> int:
        return self.state["global_step"].item()  # type: ignore[no-any-return]

    def add_state(self, name: str, shape: Sizes, dtype: DType, in_context: ErrorContext) -> None:
        self.state[name] = _memory.allocate(shape, dtype, in_context)

    def read(self, name: str) -> Array:
        return self.state[name].copy()

    def write(self, name: str, value: Any) -> None:
        self.state[name][...] = value

    def grow_arena(self, entry: LoopEntry) -> None:
        """Replaces the arena if it is too small for one of the entry's bindings."""
        for binding in entry.bindings():
            entry.require_memory(binding, reusable=self.arena.size)
            self.arena = self._at_least(self.arena, binding.arena.size, entry.largest(binding))

    def feed_arrays(self, feeds: Sequence[tuple[Sizes, DType, ErrorContext]]) -> list[Array]:
        """Returns an array for each feed, in the shared space, which grows if it is too small."""
        offsets = [0]
        for shape, dtype, _ in feeds:
            offsets.append(offsets[-1] + round_up(math.prod(shape) * dtype.itemsize))
        if feeds:
            in_context = max(feeds, key=lambda feed: math.prod(feed[0]))[2]
            self._feeds = self._at_least(self._feeds, offsets[-1], in_context)
        return [
            np.ndarray(shape, dtype, self._feeds, offset)
            for (shape, dtype, _), offset in zip(feeds, offsets, strict=False)
        ]

    def scratch(self, share: int, size: int, lasts: bool = False) -> int:
        """The address of a word that points to at least `size` bytes for this share's own use.

        If it `lasts`, it is other memory than what each kernel may overwrite.
        """
        share += lasts * self.threads
        if size > self._scratch[share].size:
            larger = _memory.allocate((size,), UINT8, "A kernel's scratch space {}.".format)
            # One statement with no call after the first store, so that Ctrl-C cannot separate them.
            self._scratch_addresses[share], self._scratch[share] = larger.ctypes.data, larger
        return self._scratch_addresses.ctypes.data + share * WORD

    def close(self) -> None:
        self.team.close()
        self.state.clear()
        self._scratch.clear()
        self.arena = self._feeds = np.zeros(0, UINT8)

    def _at_least(self, memory: Array, size: int, in_context: ErrorContext) -> Array:
        if size <= memory.size:
            return memory
        larger = _memory.allocate((size,), UINT8, in_context)
        self.generation += 1
        return larger
