"""A session's memory on a GPU."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from numflow import _memory
from numflow._memory import Array, ErrorContext, round_up
from numflow.backends.cuda.driver import Gpu, Handle, Piece, Queue
from numflow.backends.cuda.run.constants import DeviceCopy
from numflow.backends.cuda.run.launches import Control
from numflow.backends.cuda.run.temporaries import ALIGNMENT
from numflow.backends.interface import Device
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.plan import Space, View
from numflow.errors import UnavailableError
from numflow.graph.dtypes import INT64, DType

_WORDS = 128


class CudaMemory(Device):
    """The part of `CudaDevice` that programs use.

    Runs never overlap, so all of a session's programs share one arena and one space for feeds.

    Attributes:
        control: The words of `Control`, then the step and the other counters. One copy brings them
            all to the host, which keeps them until more work is queued.
    """

    def __init__(self, gpu: Gpu, allows_tf32: bool) -> None:
        self.queue, self.label = Queue(gpu, allows_tf32), f"GPU:{gpu.number}"
        self.control = gpu.allocate(_WORDS * INT64.itemsize, "A session {}.".format)
        self.queue.upload(self.control.value, np.zeros(_WORDS, INT64))
        self.arena = self._feeds = Handle(0)
        self._state: dict[str, tuple[Handle, Sizes, DType]] = {}
        self._positions: dict[str, int] = {}  # The position of each counter that is in `control`.
        self._words: list[int] | None = None
        self._settings = np.zeros(Control.WORDS, INT64)
        self._constants: dict[int, DeviceCopy] = {}  # By the array's id.

    @property
    def step(self) -> int:
        return self.word("global_step")

    def word(self, name: str) -> int:
        """The value of an int64 counter, without a copy from the GPU if the host has it."""
        if name not in self._positions:
            return int(self.read(name))
        return (self._words or self._fetch_words())[self._positions[name]]

    def add_state(self, name: str, shape: Sizes, dtype: DType, in_context: ErrorContext) -> None:
        position = self._positions.get(name, Control.WORDS + len(self._positions))
        if not shape and dtype == INT64 and position < _WORDS:
            self._positions[name] = position
            memory = Handle(self.control.value + position * INT64.itemsize)
        else:
            memory = self.queue.gpu.allocate(math.prod(shape) * dtype.itemsize, in_context)
        self._state[name] = memory, shape, dtype

    def read(self, name: str) -> Array:
        memory, shape, dtype = self._state[name]
        return self.download(memory.value, shape, dtype)

    def write(self, name: str, value: Any) -> None:
        memory, shape, dtype = self._state[name]
        self._words = None
        self.upload(memory.value, np.broadcast_to(np.asarray(value, dtype), shape))

    def close(self) -> None:
        if self._state:
            gpu = self.queue.gpu
            self._state.clear()
            self._constants.clear()
            del self.queue, self.control, self.arena, self._feeds
            with contextlib.suppress(UnavailableError):  # What a failed GPU held is gone anyway.
                gpu.collect()

    def upload(self, address: int, array: Array) -> None:
        if not array.flags.c_contiguous:
            _memory.require(array.nbytes, "A copy for the GPU {}.".format)
        self.queue.upload(address, np.ascontiguousarray(array))

    def download(self, address: int, shape: Sizes, dtype: DType) -> Array:
        _memory.require(math.prod(shape) * dtype.itemsize, "A copy from the GPU {}.".format)
        return self.queue.download(np.empty(shape, dtype), address)

    def replay(
        self, graphs: Iterable[Piece], settings: Sequence[int], one_by_one: bool
    ) -> list[int]:
        """Sets the words of `Control`, runs the graphs, and returns the words' final values."""
        self._words, self._settings[:] = None, settings
        try:
            self.queue.upload(self.control.value, self._settings, waits=False)
            self.queue.replay(graphs, one_by_one)
        finally:  # Also after Ctrl-C: nothing else may use the arena until the graphs are done.
            words = self._fetch_words()
        return words

    def address(self, view: View) -> int:
        """The address of a variable or constant. A constant or dataset is copied on first use."""
        if view.space is Space.STATE:
            return int(self._state[view.place][0].value)
        return int(self.copy_of(view.place).memory.value)

    def copy_of(self, array: Array) -> DeviceCopy:
        if id(array) not in self._constants:
            self._constants[id(array)] = DeviceCopy(array, self.queue.gpu, self.upload)
        return self._constants[id(array)]

    def arena_for(self, size: int, in_context: ErrorContext) -> Handle:
        """Returns the arena, which is replaced if it has fewer than `size` bytes."""
        self.arena = self._at_least(self.arena, size, in_context)
        return self.arena

    def feeds_for(
        self, feeds: Sequence[tuple[Sizes, DType, ErrorContext]]
    ) -> tuple[Handle, list[int]]:
        """Returns the memory for the feeds, and the address of each."""
        sizes = [round_up(math.prod(s) * dtype.itemsize + 1, ALIGNMENT) for s, dtype, _ in feeds]
        if feeds:
            in_context = feeds[sizes.index(max(sizes))][2]
            self._feeds = self._at_least(self._feeds, sum(sizes), in_context)
        return self._feeds, [*itertools.accumulate(sizes, initial=self._feeds.value)][:-1]

    def _fetch_words(self) -> list[int]:
        words: list[int] = self.download(self.control.value, (_WORDS,), INT64).tolist()
        self._words = words
        return words

    def _at_least(self, memory: Handle, size: int, in_context: ErrorContext) -> Handle:
        if size <= memory.size:
            return memory
        larger = self.queue.gpu.allocate(size, in_context)
        self.generation += 1
        return larger
