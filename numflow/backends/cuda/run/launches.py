"""One run of a plan, for given batch sizes, as kernels that decide for themselves whether to act.

The host queues many runs without waiting. The first kernel of a run checks that the queue has not
been stopped and that the batch has the sizes that the run was made for, and sets the flag `GO` for
the other kernels. The last kernel counts the run, or stops the queue. No kernel reads a word of
`Control` that another of its threads may write, so the threads of a block always agree.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from numflow._arguments import INT64_MAX
from numflow.backends.cuda.codegen import generated, source
from numflow.backends.cuda.codegen.jobs import GridJob, blas_layout, make_jobs
from numflow.backends.cuda.codegen.packing import KernelLevel, Lane, Packing
from numflow.backends.cuda.codegen.source import GridLaunch, SourceBuilder
from numflow.backends.cuda.driver import BlasMatrix, Gemm
from numflow.backends.cuda.run.temporaries import Placed, Places
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.bind.loop_entry import LoopEntry
from numflow.compiler.bind.space import product
from numflow.compiler.plan import Call, Space, Value, View
from numflow.graph.dtypes import INT64
from numflow.graph.shapes import Dynamic

_MAX_ROW_BLOCKS = 2048  # A few for each multiprocessor; beyond that, a block takes more rows.


class Control:
    """Positions in the device's control words. The host sets them all before it queues any run."""

    MAX_UPDATES, MAX_STEP, RUNS, UPDATES, STOP, GO = range(6)
    FAULT = 6  # The least number of a failed check, or one of these:
    NO_FAULT, OTHER_SIZES = INT64_MAX, -1
    WORDS = 7


class RunKernels:
    """The kernels and cuBLAS calls of one run, in levels whose members can run in parallel.

    Attributes:
        places: Where the run's temporaries are.
        fetches: Where the run's results are.
        checks: The run's checks, by number. Each has two words for its message, which end up as
            the smallest values that failed.
        writes: The names of the state that the run may write.
        tables: The arrays that the run takes rows from, such as datasets.
        first_commit: The first level that writes state, or else the last level. The run can be
            abandoned before that level.
        loops: For each level, the loops that the host runs it in.
    """

    def __init__(self, entry: LoopEntry, sizes: Sizes) -> None:
        self.places = places = Places(entry.instance)
        self._calls: dict[GridJob, tuple[int, Call[View]]] = {}  # Numbered in the plan's order.
        prelude: list[GridJob] = []
        self._expected: list[tuple[View, int]] = []
        if entry.prelude and entry.plan.prelude:
            calls, words = places.adopt(entry.plan.prelude, entry.prelude)
            prelude = self._make_jobs(calls)
            self._expected = list(zip(words, sizes, strict=True))
        calls, self.fetches = places.adopt(entry.plan, entry.variants[sizes])
        jobs = self._make_jobs(calls)
        self.checks = list(dict.fromkeys(check for job in jobs for check in job.checks))
        self._numbers = {check: number for number, check in enumerate(self.checks)}
        self.writes = {x.place for job in jobs for x in job.outputs if x.space is Space.STATE}
        sources = (job.operands[0] for job in jobs if job.is_gather)
        self.tables = [x.place for x in sources if x.space is Space.CONSTANT]
        self._packing = Packing(prelude, jobs, places)
        self.first_commit = self._packing.first_level_of(job for job in jobs if job.commits)
        self.loops = [level.loops for level in self._packing.levels]

    def levels(
        self, address: Callable[[View], int], control: int, fault_values: int
    ) -> list[list[GridLaunch | Gemm]]:
        """Generates each level's work, given the addresses of views, `Control` and fault values."""
        self._control, self._fault_values = control, fault_values
        work: list[list[GridLaunch | Gemm]] = []
        for number, level in enumerate(self._packing.levels):
            has_kernel = self._has_kernel(number)
            kernel = [self._kernel(SourceBuilder(address), number, level)] if has_kernel else []
            work.append([*kernel, *(_gemm(job, address) for job in level.gemms)])
        return work

    def on_host(self) -> Iterator[tuple[int, GridJob, Value]]:
        """The jobs for the host, each with the number of the level before it, and its node."""
        for number, level in enumerate(self._packing.levels):
            yield from ((number, job, self._calls[job][1].node) for job in level.on_host)

    def contents(self) -> Iterator[list[list[GridJob]]]:
        """The jobs in each piece of work that `levels` gives."""
        for number, level in enumerate(self._packing.levels):
            jobs = [job for lane in level.lanes for job in lane.jobs]
            jobs += [] if number else self._packing.scalars
            yield [jobs] * self._has_kernel(number) + [[job] for job in level.gemms]

    def calls_of(self, jobs: Iterable[GridJob]) -> tuple[Call[View], ...]:
        return tuple(dict.fromkeys(call for _, call in sorted(self._calls[job] for job in jobs)))

    def report(self, code: SourceBuilder, check: Value, value: str, limit: str) -> None:
        """Emits the code that records a failed check."""
        number, fault_values = self._numbers[check], code.pointer(self._fault_values, INT64)
        name = code.parameter(number)
        code.line(f"lower({code.pointer(self._control, INT64)}, {Control.FAULT}, {name})")
        code.line(f"lower({fault_values}, 2 * {name}, {value})")
        code.line(f"lower({fault_values}, 2 * {name} + 1, {limit})")

    def store(self, code: SourceBuilder, view: View, index: str, value: str) -> None:
        """Emits a store. A store to the global step also counts the update and tests the limits."""
        if view.space is Space.STATE and view.place == "global_step":
            updates = self._word(code, Control.UPDATES)
            count = code.let(f"{updates} + int64({value} != {code.load(view, index)})")
            most, last = (self._word(code, at) for at in (Control.MAX_UPDATES, Control.MAX_STEP))
            code.line(f"{updates} = {count}")
            with code.under(f"if ({count} >= {most}) | ({value} >= {last})"):
                self._stop(code)
        code.store(view, index, value)

    def _make_jobs(self, calls: list[Placed]) -> list[GridJob]:
        pairs = [(job, placed.call) for placed in calls for job in make_jobs(placed, self.places)]
        self._calls |= {job: (n, call) for n, (job, call) in enumerate(pairs, len(self._calls))}
        return [job for job, _ in pairs]

    def _has_kernel(self, number: int) -> bool:
        levels = self._packing.levels
        return bool(levels[number].lanes) or number in (0, len(levels) - 1)

    def _word(self, code: SourceBuilder, position: int) -> str:
        return f"{code.pointer(self._control, INT64)}[{position}]"

    def _stop(self, code: SourceBuilder) -> None:
        code.line(f"lower({code.pointer(self._control, INT64)}, {Control.STOP}, -1)")

    def _kernel(self, code: SourceBuilder, number: int, level: KernelLevel) -> GridLaunch:
        """Generates a level's kernel. In the first and last ones, block 0 updates `Control`."""
        if number == 0:
            go, blocks = self._open(code, level), 1
        else:
            go, blocks = code.let(f"{self._word(code, Control.GO)} != 0"), 0
        if number >= self._packing.gate:
            is_sound = code.let(f"{self._word(code, Control.FAULT)} == {Control.NO_FAULT}")
            go = code.let(f"{go} & {is_sound}")
            if number == len(self._packing.levels) - 1:
                blocks = 1
                with code.under("if (block == 0) & (t == 0)"):
                    code.line(f"{self._word(code, Control.RUNS)} += int64({go})")
                    with code.under(f"if not {is_sound}"):
                        self._stop(code)
        for lane in level.lanes:
            blocks = self._lane(code, lane, go, blocks)
        return code.finish(blocks)

    def _open(self, code: SourceBuilder, level: KernelLevel) -> str:
        """Emits the run's scalar jobs, and returns the name of the flag that the run may go on."""
        read = [x for lane in level.lanes for job in lane.jobs for x in job.reads]
        read += [word for word, _ in self._expected]
        wanted = {view.place for view in read if view.space is Space.ARENA}
        in_all_threads: list[GridJob] = []
        for job in reversed(self._packing.scalars):
            if any(view.place in wanted for view in job.outputs):
                in_all_threads.insert(0, job)
                wanted |= {view.place for view in job.operands if view.space is Space.ARENA}

        def hold(job: GridJob) -> None:
            results = generated.evaluate(code, job, self)
            code.registers |= zip((view.place for view in job.outputs), results, strict=True)

        is_running = code.let(f"{self._word(code, Control.STOP)} == 0")
        for job in in_all_threads:
            hold(job)
        tests = (f"({code.load(word, '0')} == {code.parameter(n)})" for word, n in self._expected)
        go = code.let(" & ".join([is_running, *tests]))
        with code.under("if (block == 0) & (t == 0)"):
            code.line(f"{self._word(code, Control.GO)} = int64({go})")
            with code.under(f"if {go}") if self._packing.scalars else contextlib.nullcontext():
                for job in self._packing.scalars:
                    if job not in in_all_threads:
                        hold(job)
                    for view in job.outputs:
                        code.store(view, "0", code.registers[view.place])
            if self._expected:
                with code.under(f"elif {is_running}"):
                    code.line(f"{self._word(code, Control.FAULT)} = {Control.OTHER_SIZES}")
        return go

    def _lane(self, code: SourceBuilder, lane: Lane, go: str, first_block: int) -> int:
        """Emits a lane's jobs for the blocks from `first_block`. Returns the next free block."""
        leader = next(iter(lane.jobs))
        if lane.kind == "rows":
            units, share = leader.shape[0], -(-leader.shape[0] // _MAX_ROW_BLOCKS)
        elif lane.kind == "spread":
            units, share = leader.points, source.THREADS // leader.split
        else:
            units = share = 1
        blocks, first = -(-units // share), code.let(f"block - {code.parameter(first_block)}")
        with code.under(f"if {go} & ({first} >= 0) & ({first} < {code.parameter(blocks)})"):
            if share == 1:
                after = code.let(f"{first} + 1")
            else:
                size = code.parameter(share)
                first = code.let(f"{first} * {size}")
                after = code.let(f"min({first} + {size}, {code.parameter(int(units))})")
            ordered = sorted(lane.jobs, key=lane.jobs.__getitem__)
            for depth, jobs in itertools.groupby(ordered, lane.jobs.__getitem__):
                if depth:
                    code.line("cuda.syncthreads()")
                for job in jobs:
                    each = 1 if lane.kind == "spread" else product(job.shape[lane.kind == "rows" :])
                    start, stop = (code.let(code.times(x, each)) for x in (first, after))
                    is_known = lane.kind == "spread" or (share == 1 and type(each) is not Dynamic)
                    is_short = is_known and share * each * job.split <= source.THREADS
                    test = " and ".join(f"{code.load(x, '0')} == {n}" for x, n in job.when)
                    with code.under(f"if {test}") if test else contextlib.nullcontext():
                        generated.emit(code, job, generated.PointRange(start, stop, is_short), self)
        return first_block + blocks


def _gemm(job: GridJob, address: Callable[[View], int]) -> Gemm:
    """The cuBLAS call for a product. cuBLAS is column-major, so it is asked for c' = b' a'."""

    def matrix(view: View) -> BlasMatrix:
        layout = blas_layout(view)
        assert layout is not None
        return BlasMatrix(address(view) + view.offset * view.dtype.itemsize, *layout)

    (a, b), (c,), (*batch, rows, columns) = job.inputs, job.outputs, map(int, job.shape)
    sizes = math.prod(batch), columns, rows, int(job.terms)
    return Gemm(a.dtype, *sizes, matrix(b), matrix(a), matrix(c))
