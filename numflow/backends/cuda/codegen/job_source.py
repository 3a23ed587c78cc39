"""The source of one job, for the points that one block has of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from numflow.backends.cuda.codegen import source, user_call
from numflow.backends.cuda.codegen.jobs import GridJob
from numflow.backends.cuda.codegen.source import SourceBuilder
from numflow.compiler.plan import Value, View
from numflow.graph import scalar
from numflow.graph.dtypes import BOOL, DType
from numflow.graph.shapes import Dynamic, is_unit
from numflow.ops.control import custom
from numflow.ops.math import scalars

_COMBINE = {"dot": scalars.ADD, "sum": scalars.ADD, "prod": scalars.MULTIPLY}
_COMBINE |= {"max": scalars.MAXIMUM, "min": scalars.MINIMUM}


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


def _identity(method: str, dtype: DType) -> str:
    if dtype == BOOL:
        return str(method in ("prod", "min"))
    if method not in ("max", "min"):
        return f"{dtype}({int(method == 'prod')})"
    if dtype.kind == "f":
        return f"{dtype}({'inf' if method == 'min' else '-inf'})"
    limits = np.iinfo(dtype)
    return f"{dtype}({limits.max if method == 'min' else f'{limits.min + 1} - 1'})"


def evaluate(
    code: SourceBuilder, job: GridJob, point: str, effects: Effects, *first: str
) -> list[str]:
    """The names of the formula's results at `point`. `first` is what it starts from."""
    loads = (code.load(view, code.index(point, job.shape, view.strides)) for view in job.operands)
    values = [*first, *map(code.let, loads)]
    checks = iter(job.checks)
    for function, _, positions, routine in job.formula.instructions:
        arguments = [values[i] for i in positions]
        if function == "require":
            with code.under(f"if not {arguments[0]}"):
                quoted = code.statuses.get(arguments[0], arguments[1])
                effects.report(code, next(checks), quoted, arguments[2])
            values.append(arguments[0])
        elif routine is None:
            values.append(user_call.evaluate(code, function, arguments))
        else:
            values.append(code.let(code.apply(routine, *arguments)))
    return [values[i] for i in job.formula.results]


def _finish(code: SourceBuilder, job: GridJob, point: str, effects: Effects, *first: str) -> None:
    """Every load comes before the first store, because an output may be an operand too."""
    for view, value in zip(job.outputs, evaluate(code, job, point, effects, *first), strict=True):
        effects.store(code, view, code.index(point, job.shape, view.strides), value)


def _start(code: SourceBuilder, job: GridJob, point: str, view: View) -> Callable[[str], str]:
    """Gives the index of each term of `view` at `point`."""
    start = code.let(code.index(point, job.shape, view.strides))
    return lambda term: f"{start} + {code.times(term, view.strides[-1])}"


@contextlib.contextmanager
def _terms(code: SourceBuilder, job: GridJob, part: str) -> Iterator[str]:
    """Every `split`-th term from `part`. A loop of a known length can be unrolled."""
    if isinstance(job.terms, Dynamic) or job.terms % job.split:
        with code.range(part, code.number(job.terms), job.split) as term:
            yield term
    else:
        with code.range(job.terms // job.split) as turn:
            yield turn if job.split == 1 else code.let(f"{turn} * {job.split} + {part}")


def _fold(code: SourceBuilder, job: GridJob, point: str, part: str, total: str) -> None:
    if not job.terms and not isinstance(job.terms, Dynamic):
        return
    indices = [_start(code, job, point, view) for view in job.inputs]
    with _terms(code, job, part) as term:
        values = [
            code.let(code.load(x, at(term))) for x, at in zip(job.inputs, indices, strict=True)
        ]
        dtype = job.inputs[0].dtype
        if job.method == "dot":
            routine = scalar.trace("multiply_add", scalar.fma, dtype, dtype, dtype)
        else:
            routine = scalars.routine(_COMBINE[job.method], dtype, dtype)
        code.line(f"{total} = {code.apply(routine, *values, total)}")


def _new_total(code: SourceBuilder, job: GridJob) -> str:
    code.line(f"{(total := code.name())} = {_identity(job.method, job.inputs[0].dtype)}")
    return total


def _fold_together(code: SourceBuilder, job: GridJob, span: PointRange, effects: Effects) -> None:
    """Each point has `split` threads. All of the block's threads reach each barrier."""
    dtype, width = job.inputs[0].dtype, source.THREADS // job.split
    # Neighbouring threads should read neighbouring elements. The order of the sum is the same.
    if is_unit(job.inputs[-1].strides[-1]):
        own, part, gap = f"quotient(t, {job.split})", code.let(f"modulo(t, {job.split})"), 1
    else:
        own, part, gap = f"modulo(t, {width})", code.let(f"quotient(t, {width})"), width
    shared = code.shared(source.stored_as(dtype))
    with span.rounds(code, width) as first:
        point, total = code.let(f"{first} + {own}"), _new_total(code, job)
        with code.under(f"if {point} < {span.stop}"):
            _fold(code, job, point, part, total)
        code.line(f"{shared}[t] = {total}")
        code.line("cuda.syncthreads()")
        with code.under(f"if ({part} == 0) & ({point} < {span.stop})"):
            with code.range(1, job.split) as other:
                term = code.let(f"{shared}[t + {other} * {gap}]{' != 0' * (dtype == BOOL)}")
                combine = scalars.routine(_COMBINE[job.method], dtype, dtype)
                code.line(f"{total} = {code.apply(combine, total, term)}")
            _finish(code, job, point, effects, total)
        code.line("cuda.syncthreads()")


def _scatter(code: SourceBuilder, job: GridJob, point: str) -> None:
    (updates, indices), (out,) = job.inputs, job.outputs
    owner = code.let(code.index(point, job.shape, (0, 1, 0)))
    update_at, out_at = _start(code, job, point, updates), _start(code, job, point, out)
    with code.range(code.number(job.terms)) as term:
        row = code.let(code.load(indices, term))
        with code.under(f"if {row} & ({code.number(job.shape[1])} - 1) == {owner}"):
            index = code.let(out_at(row))
            if job.method == "put":
                with code.under(f"if {row} >= 0"):
                    code.store(out, index, code.load(updates, update_at(term)))
                return
            update = f"{out.dtype}({code.load(updates, update_at(term))})"
            values = code.let(code.load(out, index)), code.let(update)
            code.store(
                out, index, code.apply(scalars.routine(scalars.ADD, out.dtype, out.dtype), *values)
            )


def emit(code: SourceBuilder, job: GridJob, span: PointRange, effects: Effects) -> None:
    if job.split > 1:
        _fold_together(code, job, span, effects)
        return
    with (
        span.rounds(code, source.THREADS) as first,
        code.under(f"if {(point := code.let(f'{first} + t'))} < {span.stop}"),
    ):
        if job.method == "map":
            _finish(code, job, point, effects)
        elif job.method in ("scatter", "put"):
            _scatter(code, job, point)
        elif job.method in custom.VARIANTS:
            status = user_call.call(code, job.method, (*job.inputs, *job.outputs))
            with code.under(f"if {status} != 0"):
                effects.report(code, job.checks[0], status, "0")
        elif job.method == "gather":
            x, indices = job.inputs
            row = code.let(code.load(indices, code.index(point, job.shape, indices.strides)))
            value = code.let(code.load(x, _start(code, job, point, x)(row)))
            _finish(code, job, point, effects, value)
        else:
            _fold(code, job, point, "0", total := _new_total(code, job))
            _finish(code, job, point, effects, total)
