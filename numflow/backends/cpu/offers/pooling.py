"""The task of the kernel for max pooling's gradient."""

from __future__ import annotations

import itertools
import operator

from numflow.backends.cpu.kernels.convolution.max_pooling import MaxGradientKernel
from numflow.backends.cpu.kernels.offered import Answer, Candidate, Tiled, offer
from numflow.backends.cpu.llvm import processor
from numflow.backends.cpu.run.tasks import Task, TaskContext, strided
from numflow.compiler.plan import Call, View
from numflow.graph import shapes
from numflow.ops.nn import pooling


@offer(pooling.WINDOW_MAX_GRADIENT)
def _max_gradient(node: Candidate) -> Answer:
    taps = shapes.product(node.shape[2:-1:2])
    return Tiled(_task) if node.shape[-1] and taps and taps <= pooling.MAX_TAPS else None


def _task(call: Call[View], context: TaskContext) -> Task:
    (dy, x, y), (dx,) = call.inputs, call.outputs
    item, channels = x.dtype.itemsize, y.shape[-1]
    is_dense = all(view.strides[-1] == 1 for view in call.inputs)
    lanes = min(processor.vector_bytes() // item, 1 << channels.bit_length() - 1) if is_dense else 1
    taps = list(itertools.product(*map(range, x.shape[2:-1:2])))
    offsets = [
        sum(map(operator.mul, tap, view.strides[2:-1:2])) * item for view in (x, dx) for tap in taps
    ]
    arrays = tuple(
        strided(context, view, (view.strides[0], *view.strides[1::step]))
        for view, step in ((dy, 1), (x, 2), (y, 1), (dx, 2))
    )
    kernel = MaxGradientKernel(x.dtype.name, lanes, len(taps))
    return Task(y.shape, arrays, 1, lambda task, share: (kernel, offsets), len(taps) * 2 / lanes)
