"""A GPU as a session's device."""

from __future__ import annotations

from collections.abc import Sequence

from numflow._memory import ErrorContext
from numflow.backends.cuda.run.memory import CudaMemory
from numflow.backends.cuda.run.program import CudaProgram
from numflow.backends.cuda.run.timed import TimedCudaProgram
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.bind.loop_entry import LoopEntry
from numflow.compiler.plan import Value
from numflow.graph.dtypes import DType
from numflow.ops.linalg import lapack
from numflow.ops.shape import sorting


class CudaDevice(CudaMemory):
    """A session's memory on a GPU, and the linking of programs that use it."""

    def offers(self, node: Value) -> bool:
        return node.op is sorting.ARGSORT or node.op in lapack.ON_ARRAYS

    def link(
        self,
        entries: Sequence[LoopEntry],
        feeds: Sequence[tuple[Sizes, DType, ErrorContext]],
        earlier: CudaProgram | None,
        timed: bool = False,
    ) -> CudaProgram:
        program = earlier or (TimedCudaProgram if timed else CudaProgram)(self, entries, feeds)
        program.load()
        return program
