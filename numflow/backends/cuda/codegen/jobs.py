"""From calls to jobs for the kernels, and to products for cuBLAS.

A job is a space of points that threads compute independently. Most calls are one job, which has
the compiler's kernel. A very long fold takes several, and so may a product or a scatter.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from numflow.backends.cuda.codegen import source
from numflow.backends.cuda.run.temporaries import HostLoop, Placed, Places, dense_strides
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.bind.space import product, space_of
from numflow.compiler.kernel import (
    FOLDS,
    IDENTITY,
    Access,
    Formula,
    Instruction,
    Kernel,
    Loop,
    Walk,
)
from numflow.compiler.passes.schedule import schedule
from numflow.compiler.plan import Call, Order, Space, Value, View
from numflow.graph.dtypes import FLOAT32, FLOAT64
from numflow.graph.op import Kind
from numflow.graph.shapes import Dynamic, Shape, is_unit
from numflow.ops.linalg import lapack
from numflow.ops.math import scalars
from numflow.ops.shape import indexing, sorting

# Up to these, a product inside a kernel saves more in launches than it loses to cuBLAS.
MAX_OWN_PRODUCTS = 2**23
MAX_OWN_DEPTH = 2048
# cuBLAS may add a product's terms in sequence, so a deeper one is split and its parts are summed.
MAX_BLAS_DEPTH = 8192
MAX_FLOAT32_SCATTER = 16_384  # With more indices, a row may get too many terms for float32.
TERMS_PER_THREAD = 64  # A longer fold is cut into pieces for more threads. A power of 2.
UNBOUNDED = 2**40  # More terms than any memory holds.
SCATTERS = {"add": "scatter", "set": "put", "max": "scatter_max"}  # The methods of their jobs.
MERGES = "merge_ascending", "merge_descending"
_WARP = 32
_SCATTER_THREADS = 2**16


@dataclass(frozen=True, eq=False)
class GridJob:
    """Work for the GPU. Views have a stride for each axis of `shape`, and one more for the terms.

    Attributes:
        method: "kernel" runs `kernel` on `operands` and `outputs`. The other methods read `inputs`:
            "scatter" adds them to the output, "put" stores them in it, "scatter_max" keeps the
            largest, "gemm" is for cuBLAS, "host" for LAPACK, and any other is a custom op's name.
        terms: The length of the folds, or the number of a scatter's indices.
        most_terms: A bound on `terms` that holds for all run-time sizes that share the code.
        run: For one of the `MERGES` of a sort, the length of the runs that it merges.
        split: How many threads share the terms of a point.
        rows: Jobs that have the same one are local to the rows of their first axis.
    """

    method: str
    shape: Sizes
    inputs: tuple[View, ...] = ()
    operands: tuple[View, ...] = ()
    outputs: tuple[View, ...] = ()
    kernel: Kernel | None = None
    checks: tuple[Value, ...] = ()
    terms: int = 1
    most_terms: int = UNBOUNDED
    split: int = 1
    when: tuple[tuple[View, int], ...] = ()
    rows: object = None
    commits: bool = False
    loops: tuple[HostLoop, ...] = ()
    run: int = 0

    @property
    def points(self) -> int:
        return product(self.shape)

    @property
    def is_gather(self) -> bool:
        return self.kernel is not None and self.kernel.arrays[0].picked_by is not None

    @property
    def is_map(self) -> bool:
        return self.kernel is not None and not self.kernel.axes and not self.is_gather

    @property
    def reads(self) -> tuple[View, ...]:
        return *self.inputs, *self.operands, *(word for word, _ in self.when)


def _strided(view: View, *strides: int) -> View:
    return view._replace(strides=strides)


def _reshaped(dense: View, shape: Sizes) -> View:
    return dense._replace(shape=shape, strides=dense_strides(shape))


def _copy(value: View, target: View) -> GridJob:
    arrays = (Access(value.dtype.name, Walk.STRIDED),) * 2
    kernel = Kernel(target.shape, (), arrays, schedule(IDENTITY, arrays))
    return GridJob("kernel", target.shape, (), (value,), (target,), kernel)


def _zeros(target: View) -> GridJob:
    zero = np.zeros((), target.dtype)
    return _copy(
        View(Space.CONSTANT, zero, target.dtype, 0, (), (0,) * len(target.shape), ()), target
    )


def _folding(formula: Formula, arrays: tuple[Access, ...], shape: Shape, run: int) -> Kernel:
    """A kernel for `formula` whose folds go over one more axis, after those of `shape`."""
    body = (x._replace(run=run) if isinstance(x, Loop) else x for x in schedule(formula, arrays))
    return Kernel((*shape, None), (len(shape),), arrays, tuple(body))


def _addition(like: View, *arguments: int) -> Instruction:
    add = scalars.routine(scalars.ADD, like.dtype, like.dtype)
    return Instruction("sum", like.dtype.name, arguments, add)


def _split(terms: int, width: int) -> int:
    """A fold's lanes: as many threads as a block has for `width` points, with 8 terms or more each.

    A run-time size counts as a usual one, so that a new size needs no new kernel.
    """
    width = _WARP if isinstance(width, Dynamic) else width
    most = _WARP if isinstance(terms, Dynamic) else min(terms // 8, _WARP)
    return 1 << max(min(most, source.THREADS >> (width - 1).bit_length()), 1).bit_length() - 1


def _reduction(job: GridJob, call: Call[View], places: Places) -> list[GridJob]:
    axes, (*maps, last) = call.node.attrs["axes"], call.formula.instructions
    inner = product(job.shape[axes[-1] + 1 :])
    width = inner if isinstance(inner, Dynamic) else min(inner, _WARP)
    job = replace(job, split=_split(job.terms, width))
    is_lone = call.formula.results == (len(call.operands) + len(maps),) and last.function in FOLDS
    if is_lone and not any(step.function in FOLDS for step in maps):
        return _in_pieces(job, last, axes[0], places)
    return [job]


def _in_pieces(job: GridJob, fold: Instruction, axis: int, places: Places) -> list[GridJob]:
    """Jobs for a kernel whose only result is `fold`. They lay its pieces along `axis`.

    A piece is a whole subtree of the fold's pairwise order, so cutting changes no bit.
    """
    job = replace(job, most_terms=(piece := job.split * TERMS_PER_THREAD))
    if job.terms <= piece:
        return [job]

    def along(sizes: Sizes, size: int) -> Sizes:
        return *sizes[:axis], size, *sizes[axis + 1 :]

    # Whole pieces, then the rest, which may be empty; then the partial results of them all.
    whole, rest = map(Dynamic, divmod(job.terms, piece))
    partial = places.temporary(job.outputs[0].dtype, along(job.shape, Dynamic(whole + 1)))
    steps = (along(x.strides, product([piece, x.strides[-1]])) for x in job.operands)
    operands = tuple(_strided(x, *step) for x, step in zip(job.operands, steps, strict=True))
    pieces = replace(job, shape=along(job.shape, whole), operands=operands, terms=piece)
    tail = replace(
        job,
        operands=tuple(x._replace(offset=x.offset + whole * x.strides[axis]) for x in operands),
        outputs=(partial._replace(offset=whole * partial.strides[axis]),),
        terms=rest,
    )
    merging = _pairwise(fold, partial, job.outputs[0], axis, places)
    return [replace(pieces, outputs=(partial,)), tail, *merging]


def _pairwise(
    fold: Instruction, parts: View, out: View, axis: int, places: Places
) -> list[GridJob]:
    """Jobs that combine `parts` pairwise along `axis`. In `out`, that axis has size 1."""
    arrays = Access(fold.dtype, Walk.STRIDED, has_terms=True), Access(fold.dtype, Walk.STRIDED)
    shape = *parts.shape[:axis], 1, *parts.shape[axis + 1 :]
    kernel = _folding(Formula((fold._replace(arguments=(0,)),), (1,)), arrays, shape, run=2)
    operand = _strided(parts, *parts.strides, parts.strides[axis])
    job = GridJob("kernel", shape, (), (operand,), (out,), kernel, terms=parts.shape[axis])
    return _in_pieces(job, fold, axis, places)


def _scatter(call: Call[View], places: Places) -> list[GridJob]:
    """A thread owns every so many rows of a column, and adds to them in the indices' order."""
    (updates, indices), (out,), axis = call.inputs, call.outputs, call.node.attrs["axis"]
    how, end, clears = indexing.scatter_mode(call.node.op, call.node.attrs)
    outer, size, inner = map(product, (out.shape[:axis], out.shape[axis:end], out.shape[end:]))
    count = product(indices.shape)
    owners = min(size, size if clears else count, max(_SCATTER_THREADS // max(outer * inner, 1), 1))
    shape = outer, Dynamic(owners and 1 << owners.bit_length() - 1), inner
    inputs = _strided(updates, product([count, inner]), 0, 1, inner), _strided(indices, 0, 0, 0, 1)
    is_long = out.dtype == FLOAT32 and count > MAX_FLOAT32_SCATTER and how == "add"
    sums = places.temporary(FLOAT64, out.shape) if is_long else out
    target = _strided(sums, product([size, inner]), 0, 1, inner)
    job = GridJob(SCATTERS[how], shape, inputs, outputs=(target,), terms=count)
    before = [_zeros(sums)] if clears else [_copy(out, sums)] * is_long
    return [*before, job, *[_copy(sums, out)] * is_long]


def _merges(call: Call[View], places: Places) -> list[GridJob]:
    """The jobs of an `argsort`. They write to the result and to a temporary in turn."""
    (x,), (out,) = call.inputs, call.outputs
    count = max((x.shape[-1] - 1).bit_length(), 1)
    targets = [out, places.temporary(out.dtype, out.shape) if count > 1 else out]
    method = MERGES[call.node.attrs["descending"]]
    jobs: list[GridJob] = []
    for level in range(count):
        inputs, target = (x, *jobs[-1].outputs) if jobs else (x,), targets[(count - 1 - level) % 2]
        jobs.append(GridJob(method, x.shape, inputs, outputs=(target,), run=Dynamic(1 << level)))
    return jobs


def _in_batch(view: View, batch: Sizes) -> View:
    """A factor of a matmul, broadcast to the result's batch axes."""
    pairs = zip(view.shape[:-2], view.strides[:-2], strict=True)
    own = [0 if is_unit(size) else stride for size, stride in pairs]
    strides = *[0] * (len(batch) - len(own)), *own, *view.strides[-2:]
    return view._replace(shape=(*batch, *view.shape[-2:]), strides=strides)


def blas_layout(view: View) -> tuple[int, int, bool] | None:
    """The stride between rows and that between matrices, and whether "rows" are its columns."""
    batch = [pair for pair in zip(view.shape[:-2], view.strides[:-2], strict=True) if pair[0] > 1]
    step = batch[-1][1] if batch else 0
    wanted = dense_strides(tuple(size for size, _ in batch))
    if step < 0 or [stride for _, stride in batch] != [step * n for n in wanted]:
        return None
    for is_transposed in False, True:
        order = -1 if is_transposed else 1
        (rows, columns), (down, across) = view.shape[-2:][::order], view.strides[-2:][::order]
        down = columns if rows == 1 else down
        if (across == 1 or columns == 1) and columns <= down < 2**31:
            return int(down), int(step), is_transposed
    return None


def _gemm(a: View, b: View, out: View, places: Places) -> Iterator[GridJob]:
    """The jobs that put `a @ b` in the dense `out`. All three have the same batch axes."""
    if (depth := a.shape[-1]) <= MAX_BLAS_DEPTH:
        factors = [x if blas_layout(x) else places.temporary(x.dtype, x.shape) for x in (a, b)]
        yield from (_copy(x, y) for x, y in zip((a, b), factors, strict=True) if x is not y)
        yield GridJob("gemm", out.shape, tuple(factors), outputs=(out,), terms=depth)
        return
    # A batch of whole chunks, then the rest; then the sum of their products.
    whole, rest = map(Dynamic, divmod(depth, MAX_BLAS_DEPTH))
    partial = places.temporary(out.dtype, (Dynamic(whole + (rest > 0)), *out.shape))
    for first, count, terms in [(0, whole, MAX_BLAS_DEPTH), (whole, 1, rest)][: 1 + (rest > 0)]:
        left, right = _chunks(a, -1, first, count, terms), _chunks(b, -2, first, count, terms)
        part = partial._replace(offset=first * partial.strides[0], shape=(count, *out.shape))
        yield from _gemm(left, right, part, places)
    yield from _pairwise(_addition(out), partial, _strided(out, 0, *out.strides), 0, places)


def _chunks(factor: View, axis: int, first: int, count: int, terms: int) -> View:
    """`count` chunks of the summed `axis`, from the `first`, along a new leading axis."""
    shape, step = list(factor.shape), product([MAX_BLAS_DEPTH, factor.strides[axis]])
    shape[axis] = terms
    offset = factor.offset + first * step
    return factor._replace(offset=offset, shape=(count, *shape), strides=(step, *factor.strides))


def _dot(call: Call[View]) -> Kernel:
    """A small product's kernel: a sum over its two factors, and then its epilogue."""
    assert call.kernel is not None
    count, (result, *arrays) = len(call.operands) + 1, call.kernel.arrays

    def moved(values: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(i + 1 + (i >= count) if i else count + 1 for i in values)

    epilogue = (x._replace(arguments=moved(x.arguments)) for x in call.formula.instructions)
    formula = Formula((_addition(call.inputs[0], 0, 1), *epilogue), moved(call.formula.results))
    factor = result._replace(has_terms=True)
    return _folding(formula, (factor, factor, *arrays), call.node.shape, UNBOUNDED)


def _matmul(job: GridJob, call: Call[View], places: Places) -> Iterator[GridJob]:
    *batch, _, columns = job.shape
    (a, matrix), unfolding = call.inputs, []
    if "summed" in call.node.attrs:  # A tensordot's first factor is copied, to be dense matrices.
        unfolding = [_copy(a, dense := places.temporary(a.dtype, a.shape))]
        a = _reshaped(dense, (*job.shape[:-1], matrix.shape[0]))
    a, b = (_in_batch(view, tuple(batch)) for view in (a, matrix))
    depth = a.shape[-1]
    is_large = job.points * depth > MAX_OWN_PRODUCTS or depth > MAX_OWN_DEPTH
    fits = max(math.prod(batch), depth, *job.shape) < 2**31 and job.points > 0
    if not (is_large and fits and a.dtype.kind == "f"):
        a = _strided(a, *a.strides[:-1], 0, a.strides[-1])
        b = _strided(b, *b.strides[:-2], 0, b.strides[-1], b.strides[-2])
        yield from unfolding
        kernel, operands = _dot(call), (a, b, *job.operands)
        yield replace(
            job, operands=operands, kernel=kernel, terms=depth, split=_split(depth, columns)
        )
        return
    # cuBLAS obeys no predicate. So it must not write a variable, though a temporary comes to no
    # harm; and branches with opposite predicates share one product.
    is_direct = job.outputs and job.outputs[0].dtype == a.dtype and not (job.commits or job.when)
    # Nor may it write a loop's carry that the epilogue still has to read.
    is_direct = is_direct and places.cells(job.outputs[:1]).isdisjoint(places.cells(job.operands))
    words = [word.place for word, _ in job.when]
    other_words, out = places.products.pop(call.node, (words, None))
    if out is None or other_words == words:
        out = call.outputs[0] if is_direct else places.temporary(a.dtype, job.shape)
        yield from unfolding
        target = out
        if unfolding:  # One tall product, and not a batch of low ones.
            a, target = (_reshaped(x, (product(job.shape[:-1]), x.shape[-1])) for x in (a, out))
            b = matrix
        yield from _gemm(a, b, target, places)
        places.products[call.node] = words, out
    if call.formula != IDENTITY or not is_direct:
        yield replace(job, operands=(out, *job.operands))


def make_jobs(placed: Placed, places: Places) -> list[GridJob]:
    call, stage, when, loops = placed
    if call.kernel is not None:
        points, terms, reads, writes = space_of(call)
        job = GridJob("kernel", points, (), reads, writes, call.kernel, call.checks, terms)
        jobs = [job := replace(job, when=when, commits=stage.order is Order.COMMIT)]
        if call.kind is Kind.MATMUL:
            jobs = list(_matmul(job, call, places))
        elif call.kind is Kind.REDUCE:
            jobs = _reduction(job, call, places)
    elif call.node.op is sorting.ARGSORT:
        jobs = _merges(call, places)
    elif call.kind is Kind.SCATTER:
        jobs = [replace(x, commits=stage.order is Order.COMMIT) for x in _scatter(call, places)]
    elif call.node.op in lapack.ON_ARRAYS:
        jobs = [GridJob("host", (1,), call.inputs, (), call.outputs)]
    else:
        own = GridJob(call.node.op.name, (1,), call.inputs, (), call.outputs, checks=(call.node,))
        jobs = [_zeros(call.outputs[0]), own]
    if call.kind is not Kind.MATMUL:
        jobs = [replace(job, when=when) for job in jobs]
    # The sum of a deep product's parts has an axis before the rows.
    if stage.order is Order.ROWS and jobs[-1].kernel and len(jobs[-1].shape) == call.node.ndim:
        jobs[-1] = replace(jobs[-1], rows=stage)
    return [replace(job, loops=loops) if loops else job for job in jobs if job.points]
