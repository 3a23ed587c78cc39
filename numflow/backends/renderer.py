"""The walk over a kernel's steps and loops, which all back ends share.

This module holds the loops over the terms, and so the order of every fold. A back end's subclass
spreads the points and the lanes over its vectors or threads, and says how to load, store and
compute. A value is whatever object the back end's code builder uses for a number.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from numflow.compiler.kernel import Action, Body, Loop, Step
from numflow.graph.scalar import Routine

_MOST_TERMS = 2**48  # No memory holds more.


class ControlFlow(Protocol):
    """What the renderer needs of a code builder. Its integers must have Python's operators.

    A cell is a local variable, with `get()` and `set(value)`.
    """

    def cell(self, initial: Any) -> Any: ...
    def range(self, *bounds: Any) -> AbstractContextManager[Any]: ...
    def when(self, condition: Any) -> AbstractContextManager[Any]: ...
    def repeat_while(self, condition: Callable[[], Any]) -> AbstractContextManager[Any]: ...


class Renderer(abc.ABC):
    """Emits the code for one point of a kernel, or for one vector of points.

    Attributes:
        terms: The number of terms, as a value.
        most_terms: A bound on that number, if one is known now.
        lanes: The lanes in the order of a fold, which `compiler/kernel.py` describes.
    """

    code: ControlFlow
    terms: Any
    most_terms: int | None
    lanes: int

    @abc.abstractmethod
    def load(self, array: int) -> Any: ...

    @abc.abstractmethod
    def store(self, array: int, value: Any) -> None: ...

    @abc.abstractmethod
    def apply(self, routine: Routine, arguments: Sequence[Any]) -> Any: ...

    @abc.abstractmethod
    def call(self, function: str, arguments: Sequence[Any]) -> Any:
        """Calls a user's scalar function."""

    @abc.abstractmethod
    def check(self, number: int, ok: Any, value: Any, limit: Any) -> None:
        """Records a failure of the kernel's check `number` unless `ok`."""

    @abc.abstractmethod
    def each_term(self, start: Any, count: Any, visit: Callable[[Any], None]) -> None:
        """Calls `visit` where loads and stores refer to each lane's next term, for `count` terms.

        `visit` takes the number of terms that the lane has had, counting from term 0.
        """

    @abc.abstractmethod
    def identity(self, fold: Step, has_lanes: bool) -> Any:
        """The value from which `fold` starts: in each lane, or as it is after merging them."""

    @abc.abstractmethod
    def accumulate(self, fold: Step, total: Any, arguments: Sequence[Any]) -> Any:
        """`total` combined with the current term, in the lanes that have one."""

    @abc.abstractmethod
    def merge_lanes(self, fold: Step, total: Any) -> Any:
        """All lanes of `total` combined, by halves."""

    @abc.abstractmethod
    def buffer(self, dtype: str, count: int, has_lanes: bool) -> Callable[[Any], Any]:
        """Local room for `count` values, as a function from a position to its cell."""

    def render(self, body: Body, values: dict[int, Any]) -> None:
        """Emits `body`. `values` holds the values so far, and gets the new ones."""
        self._buffers: dict[int, Callable[[Any], Any]] = {}
        for part in body:
            if isinstance(part, Loop):
                values |= self._loop(part, values)
            else:
                self._step(part, values)

    def _step(self, step: Step, values: dict[int, Any]) -> None:
        arguments = [values[i] for i in step.arguments]
        if step.action is Action.LOAD:
            values[step.value] = self.load(int(step.number))
        elif step.action is Action.STORE:
            self.store(int(step.number), values[step.value])
        elif step.action is Action.CALL:
            values[step.value] = self.call(step.function, arguments)
        elif step.action is Action.CHECK:
            self.check(int(step.number), *arguments)
            values[step.value] = arguments[0]
        else:
            assert step.routine is not None
            values[step.value] = self.apply(step.routine, arguments)

    def _loop(self, loop: Loop, known: dict[int, Any]) -> dict[int, Any]:
        """Emits `loop`, and returns the results of its folds."""
        code, size = self.code, self.lanes * loop.run
        folds = [step for step in loop.steps if step.action is Action.FOLD]
        if not folds or (self.most_terms is not None and self.most_terms <= size):
            return self._chunk(loop, known, 0, self.terms)
        # The chunks' results merge like the carries of a binary counter: `waiting` has one result
        # for each bit that is set in the number of chunks so far. The last chunk takes them all.
        levels = (-(-(self.most_terms or _MOST_TERMS) // size) - 1).bit_length() + 1
        waiting = [self.buffer(fold.dtype, levels, has_lanes=False) for fold in folds]
        totals = [code.cell(self.identity(fold, has_lanes=False)) for fold in folds]
        with code.range(0, self.terms, size) as start:
            count, number = code.cell(self.terms - start), start // size
            bits, level = code.cell(number), code.cell(0)
            with code.when(count.get() > size):
                count.set(size)
                bits.set(number & ~(number + 1))
            results = self._chunk(loop, known, start, count.get())
            for fold, total in zip(folds, totals, strict=True):
                total.set(results[fold.value])
            with code.repeat_while(lambda: (bits.get() >> level.get()) != 0):
                with code.when(((bits.get() >> level.get()) & 1) != 0):
                    for fold, total, earlier in zip(folds, totals, waiting, strict=True):
                        total.set(self.combine(fold, earlier(level.get()).get(), total.get()))
                level.set(level.get() + 1)
            for total, earlier in zip(totals, waiting, strict=True):
                earlier(level.get()).set(total.get())
        return {fold.value: total.get() for fold, total in zip(folds, totals, strict=True)}

    def combine(self, fold: Step, first: Any, second: Any) -> Any:
        assert fold.routine is not None
        return self.apply(fold.routine, [first, second])

    def _chunk(self, loop: Loop, known: dict[int, Any], start: Any, count: Any) -> dict[int, Any]:
        folds = [step for step in loop.steps if step.action is Action.FOLD]
        totals = {fold.value: self.code.cell(self.identity(fold, True)) for fold in folds}
        for step in loop.steps:
            if step.action is Action.KEEP:
                assert self.most_terms is not None
                turns = -(-self.most_terms // self.lanes)
                self._buffers[step.value] = self.buffer(step.dtype, max(turns, 1), has_lanes=True)

        def visit(turn: Any) -> None:
            values = dict(known)
            for step in loop.steps:
                if step.action is Action.FOLD:
                    total, arguments = totals[step.value], [values[i] for i in step.arguments]
                    total.set(self.accumulate(step, total.get(), arguments))
                elif step.action is Action.KEEP:
                    self._buffers[step.value](turn).set(values[step.value])
                elif step.action is Action.RECALL:
                    values[step.value] = self._buffers[step.value](turn).get()
                else:
                    self._step(step, values)

        self.each_term(start, count, visit)
        return {fold.value: self.merge_lanes(fold, totals[fold.value].get()) for fold in folds}
