"""The tasks of a wide output layer with its cross-entropy and gradients, a block of rows at a time.

For each block, a product stores the logits in the workspace, a kernel turns them into their
gradient there, and further products read that.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from numflow.backends.cpu.kernels import offered
from numflow.backends.cpu.kernels.cross_entropy import CrossEntropyKernel
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.run.products import plain_product
from numflow.backends.cpu.run.tasks import Task, TaskContext, ranged_task, strided
from numflow.compiler.passes.output_layers import GROUP_ROWS, OUTPUT_LAYER, RESULTS, block_rows
from numflow.compiler.plan import Call, Space, View
from numflow.ops.math import scalars


def _matrix(x: View, rows: int, columns: int, stride: int, top: int = 0) -> View:
    """Some rows of the dense array `x`, taken as a matrix."""
    return x._replace(offset=x.offset + top * stride, shape=(rows, columns), strides=(stride, 1))


def _transposed(x: View) -> View:
    return x._replace(shape=x.shape[::-1], strides=x.strides[::-1])


def _tasks(call: Call[View], context: TaskContext) -> list[Task]:
    attrs, names = call.node.attrs, ("h", "w", "labels", *call.node.attrs["extras"], *RESULTS)
    views = dict(zip(names, (*call.inputs, *call.outputs), strict=True))
    w, rows, tasks = views["w"], math.prod(views["labels"].shape), []
    (width, classes), stride = w.shape, views["workspace"].shape[1]
    block = block_rows(rows, width, classes)
    log = scalars.routine(scalars.LOG, w.dtype)
    kernel = CrossEntropyKernel(w.dtype.name, log, "dy" in views, "d_bias" in attrs["wanted"])

    def multiply(a: View, b: View, out: View, addend: View | None = None) -> None:
        tasks.append(plain_product(context, a, b, out, addend))

    for top in range(0, max(rows, 1), max(block, 1)):  # With no rows, the gradients are zeros.
        count = min(rows - top, block)
        h, groups = _matrix(views["h"], count, width, width, top), -(-count // GROUP_ROWS)
        logits = work = _matrix(views["workspace"], count, classes, stride)
        sums = _matrix(views["workspace"], groups, classes, stride, block)
        if "logits" in views:
            logits = _matrix(views["logits"], count, classes, classes, top)
        else:
            bias = _matrix(views["bias"], count, classes, 0) if "bias" in views else None
            multiply(h, w, work, bias)
        by_row = (_matrix(views.get(x, h), count, 1, 1, top) for x in ("labels", "loss", "dy"))
        tasks.append(_rows_task(context, kernel, *by_row, logits, work, sums))
        if "d_h" in attrs["wanted"]:
            multiply(work, _transposed(w), _matrix(views["d_h"], count, width, width, top))
        if "d_w" in attrs["wanted"]:
            a, b = (work, h) if attrs["is_tied"] else (h, work)
            multiply(_transposed(a), b, views["d_w"], views["d_w"] if top else None)
        if "d_bias" in attrs["wanted"]:
            ones = View(Space.CONSTANT, np.ones(groups + 1, w.dtype), w.dtype, 0, (), (), ())
            out = _matrix(views["d_bias"], 1, classes, classes)
            multiply(_matrix(ones, 1, groups, groups), sums, out, out if top else None)
    return tasks


def _rows_task(context: TaskContext, kernel: CrossEntropyKernel, *views: View) -> Task:
    """The task for one block. `views` are the arrays in the kernel's table."""
    *by_row, logits, work, sums = (strided(context, x, x.strides) for x in views)
    rows, classes = views[-2].shape
    words = [classes, GROUP_ROWS, *(x.address for x in by_row), logits.address, logits.strides[0]]
    words += work.address, sums.address, work.strides[0]

    def prepare(ranges: list[range], share: int) -> tuple[loader.Kernel, Iterable[int]]:
        return kernel, [
            ranges[0].start * GROUP_ROWS,
            min(ranges[0].stop * GROUP_ROWS, rows),
            *words,
        ]

    return ranged_task((-(-rows // GROUP_ROWS),), prepare, GROUP_ROWS * classes)


offered.offer(OUTPUT_LAYER)(lambda node: offered.Tiled(_tasks))
