"""The task of `sparse_matmul`. Threads share the rows of the result."""

from __future__ import annotations

from collections.abc import Iterable

from numflow.backends.cpu.kernels import offered
from numflow.backends.cpu.kernels.sparse_rows import (
    MOST_VECTORS,
    SparseRowsKernel,
    SparseVectorKernel,
)
from numflow.backends.cpu.llvm import loader, processor
from numflow.backends.cpu.run.tasks import Task, TaskContext, ranged_task, strided
from numflow.compiler.plan import Call, View
from numflow.ops.linalg import sparse


def _task(call: Call[View], context: TaskContext) -> Task:
    (values, x, starts, entries, *_), (out,) = call.inputs, call.outputs
    (count,), (height, width) = values.shape, out.shape
    needed = -(-width * x.dtype.itemsize // processor.vector_bytes())
    vectors = min(1 << (needed - 1).bit_length(), MOST_VECTORS)
    kernel = (
        SparseRowsKernel(x.dtype.name, vectors) if width > 1 else SparseVectorKernel(x.dtype.name)
    )
    addresses = [strided(context, view, ()).address for view in (values, starts, entries, x, out)]

    def prepare(ranges: list[range], share: int) -> tuple[loader.Kernel, Iterable[int]]:
        words = *addresses, count, *x.shape, ranges[0].start, ranges[0].stop
        return kernel, words

    cycles = (1 + count / max(height, 1)) * (4 + 2 * needed)
    return ranged_task((height if width else 0,), prepare, cycles)


@offered.offer(sparse.SPARSE_MATMUL)
def _choose(node: offered.Candidate) -> offered.Tiled:
    return offered.Tiled(_task)
