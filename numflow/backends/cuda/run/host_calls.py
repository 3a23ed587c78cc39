"""The calls of a run that the host computes, between two of the run's graphs: LAPACK's."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from numflow.backends import lapack
from numflow.backends.cuda.codegen.jobs import GridJob
from numflow.backends.cuda.driver import Queue
from numflow.compiler.plan import Value, View
from numflow.graph.dtypes import INT64
from numflow.graph.op import RESULT
from numflow.ops.linalg.lapack import ON_ARRAYS


class HostCall:
    """Copies a job's inputs from the GPU, computes all its results, and copies those back.

    `go` is the address of the word that says whether the current run is under way.
    """

    def __init__(
        self, job: GridJob, node: Value, queue: Queue, address: Callable[[View], int], go: int
    ) -> None:
        def located(view: View) -> tuple[int, View]:
            return address(view) + view.offset * view.dtype.itemsize, view

        self._queue, self._function = queue, ON_ARRAYS[node.op]
        self._attrs = {key: value for key, value in node.attrs.items() if key != RESULT}
        self._conditions = [(go, 1), *((located(word)[0], value) for word, value in job.when)]
        self._inputs, self._outputs = [*map(located, job.inputs)], [*map(located, job.outputs)]

    def __call__(self) -> None:
        download = self._queue.download
        if any(download(np.empty((), INT64), at) != value for at, value in self._conditions):
            return
        inputs = [download(np.empty(x.shape, x.dtype), at) for at, x in self._inputs]
        results = lapack.on_one_thread(lambda: self._function(*inputs, **self._attrs))
        for (at, _), result in zip(self._outputs, results, strict=True):
            self._queue.upload(at, result)
