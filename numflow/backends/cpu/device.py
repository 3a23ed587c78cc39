"""The CPU as a session's device."""

from __future__ import annotations

from collections.abc import Sequence

from numflow import _system
from numflow._memory import ErrorContext
from numflow.backends.cpu.kernels import offered
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.offers import (  # noqa: F401 (Importing them registers their offers.)
    attention,
    convolution,
    lapack,
    lookups,
    output_layers,
    pooling,
    sorting,
    sparse,
)
from numflow.backends.cpu.run.memory import CpuMemory
from numflow.backends.cpu.run.program import CpuProgram
from numflow.backends.cpu.run.timed import TimedCpuProgram
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.bind.loop_entry import LoopEntry
from numflow.compiler.plan import Offered, Value
from numflow.graph.dtypes import DType

# More threads would only cut the work into smaller shares. Tests raise this to force that.
THREADS_PER_CORE = 1


class CpuDevice(CpuMemory):
    """A session's memory and threads on the CPU, and the linking of programs that use them."""

    label = "CPU:0"

    def __init__(self, threads: int | None) -> None:
        cores = _system.cores()
        super().__init__(min(threads or cores, cores * THREADS_PER_CORE))

    def offers(self, node: Value) -> Offered:
        answer = offered.offer_for(node)
        return answer.expand if isinstance(answer, offered.Rewrite) else answer is not None

    def link(
        self,
        entries: Sequence[LoopEntry],
        feeds: Sequence[tuple[Sizes, DType, ErrorContext]],
        earlier: CpuProgram | None,
        timed: bool = False,
    ) -> CpuProgram:
        for entry in entries:
            self.grow_arena(entry)
        arrays, kind = self.feed_arrays(feeds), TimedCpuProgram if timed else CpuProgram
        with loader.together(lambda: kind(self, entries, arrays), self.threads):
            if earlier and earlier.arena is self.arena:
                earlier.load(entries)
                return earlier
            return kind(self, entries, arrays)
