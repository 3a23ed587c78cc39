"""Rendering a job as Python source, for the points that one block has of it.

Each point has `job.split` threads, which are the lanes of its folds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from numflow.backends.cuda.codegen import sorting, source, user_call
from numflow.backends.cuda.codegen.control import Expression, Local, Registers, SourceFlow
from numflow.backends.cuda.codegen.jobs import MERGES, SCATTERS, GridJob
from numflow.backends.cuda.codegen.source import SourceBuilder
from numflow.backends.renderer import Renderer
from numflow.compiler.kernel import Action, Loop, Step, steps_of
from numflow.compiler.plan import Value, View
from numflow.graph import scalar
from numflow.graph.dtypes import BOOL, INT64
from numflow.graph.scalar import Routine
from numflow.graph.shapes import Dynamic, is_unit
from numflow.ops.math import scalars

_FEW_REGISTERS = 3


class Effects(Protocol):
    """What a job needs from the run that it is part of."""

    def report(self, code: SourceBuilder, check: Value, value: str, limit: str) -> None: ...
    def store(self, code: SourceBuilder, view: View, index: str, value: str) -> None: ...


class PointRange(NamedTuple):
    """The points that a block has, and whether they are known to be few enough for one round."""

    start: str
    stop: str
    is_short: bool

    @contextlib.contextmanager
    def rounds(self, code: SourceBuilder, width: int) -> Iterator[str]:
        """The first point of each round. A loop, once unrolled, is several times the code."""
        if self.is_short:
            yield self.start
        else:
            with code.range(self.start, self.stop, width) as first:
                yield first


def emit(code: SourceBuilder, job: GridJob, span: PointRange, effects: Effects) -> None:
    if job.split > 1:
        _in_teams(code, job, span, effects)
        return
    with (
        span.rounds(code, source.THREADS) as first,
        code.under(f"if {(point := code.let(f'{first} + t'))} < {span.stop}"),
    ):
        if job.kernel is not None:
            _Threads(code, job, effects, point).render(job.kernel.body, {})
        elif job.method in SCATTERS.values():
            _scatter(code, job, point)
        elif job.method in MERGES:
            arrays, descending = (*job.inputs, *job.outputs), job.method == MERGES[True]
            sorting.merge(code, arrays, point, job.shape[-1], job.run, descending)
        else:
            status = user_call.call(code, job.method, (*job.inputs, *job.outputs))
            with code.under(f"if {status} != 0"):
                effects.report(code, job.checks[0], status, "0")


def evaluate(code: SourceBuilder, job: GridJob, effects: Effects) -> list[str]:
    """The names of the results of a map that has one point. They are not stored."""
    assert job.kernel is not None
    steps, values = [*steps_of(job.kernel.body)], dict[int, str]()
    computing = tuple(step for step in steps if step.action is not Action.STORE)
    _Threads(code, job, effects, "0").render(computing, values)
    return [values[step.value] for step in steps if step.action is Action.STORE]


class _Team(NamedTuple):
    """This thread's place among those of its point.

    Attributes:
        gap: The distance between the threads of two neighbouring lanes.
        is_real: Whether the block has this point. If not, the thread only takes part in barriers.
    """

    lane: str
    gap: int
    is_real: str


def _in_teams(code: SourceBuilder, job: GridJob, span: PointRange, effects: Effects) -> None:
    """Emits a job whose points have several threads each. One of them finishes the point."""
    assert job.kernel is not None
    body, width = job.kernel.body, source.THREADS // job.split
    # Neighbouring threads should read neighbouring elements. The order of the sum is the same.
    if is_unit(next((x.strides[-1] for x in job.operands[::-1] if x.strides[-1]), 1)):
        own, lane, gap = f"quotient(t, {job.split})", code.let(f"modulo(t, {job.split})"), 1
    else:
        own, lane, gap = f"modulo(t, {width})", code.let(f"quotient(t, {width})"), width
    end = 1 + max(i for i, part in enumerate(body) if isinstance(part, Loop))
    with span.rounds(code, width) as first:
        point, values = code.let(f"{first} + {own}"), dict[int, str]()
        team = _Team(lane, gap, code.let(f"{point} < {span.stop}"))
        threads = _Threads(code, job, effects, code.let(f"min({point}, {span.stop} - 1)"), team)
        threads.render(body[:end], values)
        if body[end:]:
            with code.under(f"if {team.is_real} & ({lane} == 0)"):
                threads.render(body[end:], values)


class _Threads(Renderer):
    """Emits a kernel's steps for one point. A value is the name of a local variable."""

    def __init__(
        self,
        code: SourceBuilder,
        job: GridJob,
        effects: Effects,
        point: str,
        team: _Team | None = None,
    ) -> None:
        assert job.kernel is not None
        self._source, self._job, self._effects, self._point = code, job, effects, point
        self._team, self._arrays, self._views = team, job.kernel.arrays, job.operands + job.outputs
        self.code, self.lanes = SourceFlow(code), job.split
        self.terms, self.most_terms = job.terms, job.terms
        if isinstance(job.terms, Dynamic):
            self.terms, self.most_terms = Expression(code.number(job.terms)), job.most_terms
        self._starts = {
            i: code.let(code.index(point, job.shape, view.strides))
            for i, view in enumerate(self._views)
            if self._arrays[i].has_terms
        }
        self._term = "0"

    def _index(self, array: int) -> str:
        code, view, picker = self._source, self._views[array], self._arrays[array].picked_by
        if array in self._starts:
            return f"{self._starts[array]} + {code.times(self._term, view.strides[-1])}"
        index = code.index(self._point, self._job.shape, view.strides)
        if picker is not None:
            index += f" + {code.times(self.load(picker), view.strides[-1])}"
        return index

    def load(self, array: int) -> str:
        return self._source.let(self._source.load(self._views[array], self._index(array)))

    def store(self, array: int, value: str) -> None:
        self._effects.store(self._source, self._views[array], self._index(array), value)

    def apply(self, routine: Routine, arguments: Sequence[str]) -> str:
        return self._source.let(self._source.apply(routine, *map(str, arguments)))

    def call(self, function: str, arguments: Sequence[str]) -> str:
        return user_call.evaluate(self._source, function, [*map(str, arguments)])

    def check(self, number: int, ok: str, value: str, limit: str) -> None:
        code = self._source
        with code.under(f"if {f'{self._team.is_real} and ' if self._team else ''}not {ok}"):
            quoted = code.statuses.get(ok, value)
            self._effects.report(code, self._job.checks[number], quoted, limit)

    def each_term(self, start: Any, count: Any, visit: Callable[[Any], None]) -> None:
        code, lanes, lane = self._source, self.lanes, self._team.lane if self._team else "0"
        with code.under(f"if {self._team.is_real}") if self._team else contextlib.nullcontext():
            if isinstance(count, int) and count % lanes == 0:  # Such a loop can be unrolled.
                with code.range(count // lanes) as turn:
                    self._term = code.let(f"{turn} * {lanes} + {lane}") if self._team else turn
                    visit(turn)
            else:
                with code.range(f"{start} + {lane}", f"{start} + {count}", lanes) as self._term:
                    visit(f"quotient({self._term}, {lanes})")

    def identity(self, fold: Step, has_lanes: bool) -> str:
        if fold.dtype == BOOL.name:
            return str(bool(fold.number))
        is_lowest = fold.number == np.iinfo(INT64).min  # Its magnitude is not an int64.
        return f"{fold.dtype}({f'{fold.number + 1} - 1' if is_lowest else fold.number})"

    def accumulate(self, fold: Step, total: str, arguments: Sequence[str]) -> str:
        if len(arguments) == 1:
            return str(self.combine(fold, total, *arguments))
        dtypes = [np.dtype(fold.dtype)] * 3  # The two factors of a matmul's term.
        return self.apply(scalar.trace("multiply_add", scalar.fma, *dtypes), [*arguments, total])

    def merge_lanes(self, fold: Step, total: str) -> str:
        """Merges through shared memory. All of the block's threads must reach each barrier."""
        if self._team is None:
            return str(total)
        code, (lane, gap, _), dtype = self._source, self._team, np.dtype(fold.dtype)
        shared = code.shared(source.stored_as(dtype))

        def slot(thread: str) -> Local:
            return Local(code, f"{shared}[{thread}]", dtype)

        slot("t").set(total)
        code.line("cuda.syncthreads()")
        with code.range(1, self.lanes.bit_length()) as level:
            half = code.let(f"{self.lanes} >> {level}")
            with code.under(f"if {lane} < {half}"):
                slot("t").set(
                    self.combine(fold, slot("t").get(), slot(f"t + {half} * {gap}").get())
                )
            code.line("cuda.syncthreads()")
        merged = code.let(str(slot(f"t - {lane} * {gap}").get()))
        code.line("cuda.syncthreads()")
        return merged

    def buffer(self, dtype: str, count: int, has_lanes: bool) -> Callable[[Any], Any]:
        if count <= _FEW_REGISTERS:
            zero = "False" if dtype == BOOL.name else f"{dtype}(0)"
            names = [str(self.code.cell(zero).get()) for _ in range(count)]
            return lambda position: Registers(self._source, names, position)
        name = self._source.local(source.stored_as(np.dtype(dtype)), count)
        return lambda position: Local(self._source, f"{name}[{position}]", np.dtype(dtype))


def _scatter(code: SourceBuilder, job: GridJob, point: str) -> None:
    """A point is a column and a class of rows. Its thread goes through all of the indices."""
    (updates, indices), (out,) = job.inputs, job.outputs
    owner, source_start, target_start = (
        code.let(code.index(point, job.shape, strides))
        for strides in ((0, 1, 0), updates.strides, out.strides)
    )
    with code.range(code.number(job.terms)) as term:
        row = code.let(code.load(indices, term))
        with code.under(f"if {row} & ({code.number(job.shape[1])} - 1) == {owner}"):
            index = code.let(f"{target_start} + {code.times(row, out.strides[-1])}")
            update = code.load(updates, f"{source_start} + {code.times(term, updates.strides[-1])}")
            if job.method == "put":
                with code.under(f"if {row} >= 0"):
                    code.store(out, index, update)
                return
            values = code.let(code.load(out, index)), code.let(f"{out.dtype}({update})")
            op = scalars.ADD if job.method == "scatter" else scalars.MAXIMUM
            code.store(out, index, code.apply(scalars.routine(op, out.dtype, out.dtype), *values))
