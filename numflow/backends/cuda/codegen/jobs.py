"""From calls to jobs for the kernels, and to products for cuBLAS.

A job is a space of points that threads compute independently. How a sum is divided among threads
follows from its shapes alone, so no result depends on what else a run computes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from numflow.backends.cuda.codegen import source
from numflow.backends.cuda.codegen.source import product
from numflow.backends.cuda.run.temporaries import Placed, Places, dense_strides
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.plan import IDENTITY, Call, Formula, Order, Value, View
from numflow.graph.dtypes import FLOAT32, FLOAT64
from numflow.graph.op import Kind
from numflow.graph.shapes import Dynamic, is_unit
from numflow.ops.shape import indexing

# Up to these, a product inside a kernel saves more in launches than it loses to cuBLAS.
MAX_OWN_PRODUCTS = 2**23
MAX_OWN_DEPTH = 2048
# cuBLAS may add a product's terms in sequence, so a deeper one is split and its parts are summed.
MAX_BLAS_DEPTH = 8192
MAX_FLOAT32_SCATTER = 16_384  # With more indices, a row may get too many terms for float32.
TERMS_PER_THREAD = 64  # A longer sum takes several passes, which also keeps it accurate.
_WARP = 32
_SCATTER_THREADS = 2**16


@dataclass(frozen=True, eq=False)
class GridJob:
    """Views have a stride for each axis of `shape`. Those of `inputs` have one more, for the terms.

    Attributes:
        method: What the formula starts from: "map" (nothing), "gather", "dot", or a reduction's
            name. "scatter" adds to its output, "put" stores rows in it, "gemm" is for cuBLAS, and
            any other is a custom op's name; these have no formula.
        terms: The length of the sum, or of the indexed axis.
        split: How many threads share the terms of a point.
        rows: Jobs that have the same one are local to the rows of their first axis.
    """

    method: str
    shape: Sizes
    inputs: tuple[View, ...] = ()
    operands: tuple[View, ...] = ()
    outputs: tuple[View, ...] = ()
    formula: Formula = IDENTITY
    checks: tuple[Value, ...] = ()
    terms: int = 1
    split: int = 1
    when: tuple[tuple[View, int], ...] = ()
    rows: object = None
    commits: bool = False

    @property
    def points(self) -> int:
        return product(self.shape)

    @property
    def reads(self) -> tuple[View, ...]:
        return *self.inputs, *self.operands, *(word for word, _ in self.when)


def _strided(view: View, *strides: int) -> View:
    return view._replace(strides=strides)


def _reshaped(dense: View, shape: Sizes) -> View:
    return dense._replace(shape=shape, strides=dense_strides(shape))


def _copy(value: View, target: View) -> GridJob:
    return GridJob("map", target.shape, operands=(value,), outputs=(target,))


def _split(terms: int, width: int) -> int:
    """As many threads as a block has for `width` points, each with 8 terms or more.

    A run-time size counts as a usual one, so that a new size needs no new kernel.
    """
    width = _WARP if isinstance(width, Dynamic) else width
    most = _WARP if isinstance(terms, Dynamic) else min(terms // 8, _WARP)
    return 1 << max(min(most, source.THREADS >> (width - 1).bit_length()), 1).bit_length() - 1


def _reduce(
    function: str, x: View, out: View, first: int, after: int, places: Places
) -> list[GridJob]:
    outer, terms, inner = x.shape[:first], product(x.shape[first:after]), product(x.shape[after:])
    split = _split(terms, inner if isinstance(inner, Dynamic) else min(inner, _WARP))
    x = _strided(x, *dense_strides((*outer, terms, inner))[:first], 1, inner)
    if terms <= (chunk := split * TERMS_PER_THREAD):
        out = _strided(out, *dense_strides((*outer, inner)))
        return [GridJob(function, (*outer, inner), (x,), outputs=(out,), terms=terms, split=split)]
    # Whole chunks, then the rest, which may be empty; then the partial results of them all.
    whole, rest = map(Dynamic, divmod(terms, chunk))
    partial = places.temporary(x.dtype, (*outer, Dynamic(whole + 1), inner))
    x = _strided(x, *x.strides[:first], product([chunk, inner]), 1, inner)
    chunks = GridJob(
        function, (*outer, whole, inner), (x,), (), (partial,), terms=chunk, split=split
    )
    tail = replace(
        chunks,
        shape=(*outer, 1, inner),
        inputs=(x._replace(offset=x.offset + whole * chunk * inner),),
        outputs=(partial._replace(offset=whole * inner),),
        terms=rest,
    )
    return [chunks, tail, *_reduce(function, partial, out, first, first + 1, places)]


def _gather(call: Call[View]) -> list[GridJob]:
    (x, indices), (out,), axis = call.inputs, call.outputs, call.node.attrs["axis"]
    if not x.shape[axis]:  # Even the 0 that replaces a bad index is out of range.
        return []
    before, after = x.strides[:axis], x.strides[axis + 1 :]
    inputs = (
        _strided(x, *before, *[0] * len(indices.shape), *after, x.strides[axis]),
        _strided(indices, *[0] * len(before), *indices.strides, *[0] * len(after)),
    )
    return [GridJob("gather", out.shape, inputs, outputs=(out,))]


def _scatter(call: Call[View], places: Places) -> list[GridJob]:
    """A thread owns every so many rows of a column, and adds to them in the indices' order."""
    (updates, indices), (out,), axis = call.inputs, call.outputs, call.node.attrs["axis"]
    outer, size, inner = product(out.shape[:axis]), out.shape[axis], product(out.shape[axis + 1 :])
    count = product(indices.shape)
    puts = call.node.op is indexing.PUT
    owners = min(size, count if puts else size, max(_SCATTER_THREADS // max(outer * inner, 1), 1))
    shape = outer, Dynamic(owners and 1 << owners.bit_length() - 1), inner
    inputs = _strided(updates, product([count, inner]), 0, 1, inner), _strided(indices, 0, 0, 0, 1)
    is_long = out.dtype == FLOAT32 and count > MAX_FLOAT32_SCATTER and not puts
    sums = places.temporary(FLOAT64, out.shape) if is_long else out
    target = _strided(sums, product([size, inner]), 0, 1, inner)
    if puts:
        return [GridJob("put", shape, inputs, outputs=(target,), terms=count)]
    zeros = GridJob("sum", out.shape, (sums,), outputs=(sums,), terms=0)
    adds = GridJob("scatter", shape, inputs, outputs=(target,), terms=count)
    return [zeros, adds, _copy(sums, out)] if is_long else [zeros, adds]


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
    yield from _reduce("sum", partial, out, 0, 1, places)


def _chunks(factor: View, axis: int, first: int, count: int, terms: int) -> View:
    """`count` chunks of the summed `axis`, from the `first`, along a new leading axis."""
    shape, step = list(factor.shape), product([MAX_BLAS_DEPTH, factor.strides[axis]])
    shape[axis] = terms
    offset = factor.offset + first * step
    return factor._replace(offset=offset, shape=(count, *shape), strides=(step, *factor.strides))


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
        yield replace(job, method="dot", inputs=(a, b), terms=depth, split=_split(depth, columns))
        return
    # cuBLAS obeys no predicate. So it must not write a variable, though a temporary comes to no
    # harm; and branches with opposite predicates share one product.
    is_direct = job.outputs and job.outputs[0].dtype == a.dtype and not (job.commits or job.when)
    words = [word.place for word, _ in job.when]
    other_words, out = places.products.pop(call.node, (words, None))
    if out is None or other_words == words:
        out = job.outputs[0] if is_direct else places.temporary(a.dtype, job.shape)
        yield from unfolding
        target = out
        if unfolding:  # One tall product, and not a batch of low ones.
            a, target = (_reshaped(x, (product(job.shape[:-1]), x.shape[-1])) for x in (a, out))
            b = matrix
        yield from _gemm(a, b, target, places)
        places.products[call.node] = words, out
    if job.formula != IDENTITY or not is_direct:
        yield replace(job, operands=(out, *job.operands))


def make_jobs(placed: Placed, places: Places) -> list[GridJob]:
    call, stage, when = placed
    shape, commits = (*call.outputs, *call.operands)[0].shape, stage.order is Order.COMMIT
    job = GridJob("map", shape, (), call.operands, call.outputs, call.formula, call.checks)
    job = replace(job, when=when, commits=commits)
    if call.kind is Kind.MATMUL:
        jobs = list(_matmul(job, call, places))
    elif call.kind is Kind.REDUCE:
        axes, function = call.node.attrs["axes"], call.node.op.name
        jobs = _reduce(function, call.inputs[0], call.outputs[0], axes[0], axes[-1] + 1, places)
    elif call.kind is Kind.CUSTOM:
        zeros = GridJob("sum", shape, call.outputs, outputs=call.outputs, terms=0)
        own = GridJob(
            call.node.op.name, (1,), call.inputs, outputs=call.outputs, checks=(call.node,)
        )
        jobs = [zeros, own]
    elif call.kind is Kind.GATHER:
        jobs = _gather(call)
    else:
        jobs = _scatter(call, places) if call.kind is Kind.SCATTER else [job]
    if call.kind is not Kind.MATMUL:
        jobs = [replace(job, when=when) for job in jobs]
    ends_in_cublas = call.kind is Kind.MATMUL and jobs[-1].method not in ("dot", "map")
    if stage.order is Order.ROWS and jobs and not ends_in_cublas:
        jobs[-1] = replace(jobs[-1], rows=stage)
    return [job for job in jobs if job.points]
