"""Formatting that the terminal's table of kernels shares with the HTML page."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numflow.tracing import analysis
from numflow.tracing.analysis import KernelTotals, TraceBar
from numflow.tracing.flow import WAIT
from numflow.tracing.graphs import printable

if TYPE_CHECKING:
    from numflow.proto import RunMetadata

HEADINGS = ["Time, us", "Share", "GFLOP/s", "GB/s", "Kernel", "Ops", "Output", "Line"]
NUMERIC = 4  # How many of the first columns hold numbers.


def duration(nanoseconds: float) -> str:
    for unit, size in ("s", 1e9), ("ms", 1e6):
        if nanoseconds >= size:
            return f"{nanoseconds / size:,.2f} {unit}"
    return f"{nanoseconds / 1e3:.2f} us"


def amount(size: int) -> str:
    for unit, shift in ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if size >> shift > 0:
            return f"{size / 2**shift:,.1f} {unit}"
    return f"{size} B"


def cells(row: KernelTotals) -> list[str]:
    """Formats one kernel's totals, with a cell for each of `HEADINGS`."""

    def rate(count: float | None) -> str:
        return f"{count / row.nanoseconds:,.1f}" if count and row.nanoseconds else "-"

    numbers = f"{row.nanoseconds / 1e3:,.2f}", f"{row.share:.1%}", rate(row.flops), rate(row.bytes)
    return [*numbers, *map(printable, (row.name, row.op, row.output, row.line))]


def summary(metadata: RunMetadata, bars: list[TraceBar], rows: list[KernelTotals]) -> str:
    """Sums up a trace's time and memory in a few sentences."""
    kernels = [row for row in rows if row.op != WAIT]
    busy = sum(row.nanoseconds for row in kernels)
    span = max(bar.start + bar.duration for bar in bars) - min(bar.start for bar in bars)
    text = f"{len(kernels)} kernels took {duration(busy)}, within {duration(span)}."
    if waited := sum(row.nanoseconds for row in rows) - busy:
        text += f" Waiting took {duration(waited)}."
    if curves := analysis.memory(metadata):
        peak = sum(max(size for _, size in curve) for curve in curves.values())
        text += f" Temporaries peak at {amount(peak)}."
    if kept := sum(node.persistent_memory_size for node in metadata.cost_graph.node):
        text += f" Persistent memory is {amount(kept)}."
    return text
