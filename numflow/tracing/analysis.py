"""Reads numflow's or TensorFlow's `RunMetadata` as bars, memory curves and kernel totals."""

from __future__ import annotations

import collections
import itertools
import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from numflow.tracing.graphs import DATA_TYPES

if TYPE_CHECKING:
    from numflow.proto import RunMetadata
    from numflow.proto.stats_pb2 import CostGraphDef, NodeExecStats

_COST = re.compile(r"(flops|bytes) of ([^(]*) \((.*)\)")


class TraceBar(NamedTuple):
    """One span of time in which a kernel ran on one thread.

    Attributes:
        lane: The name of the thread's track. A thread whose bars overlap has further lanes.
        start: Unix time in nanoseconds.
        duration: In nanoseconds.
    """

    device: str
    lane: str
    name: str
    op: str
    inputs: list[str]
    outputs: list[str]
    start: int
    duration: int


@dataclass
class KernelTotals:
    """A row of the table: one kernel's totals over its threads and launches.

    `flops` and `bytes` are `None` if they are not known.
    """

    name: str
    op: str
    output: str
    nanoseconds: int = 0
    share: float = 0.0
    flops: float | None = None
    bytes: float | None = None
    line: str = ""


def _times(node: NodeExecStats) -> tuple[int, int]:
    """The start and the duration, in nanoseconds.

    Older versions of TensorFlow, and its GPU tracks, record only microseconds.
    """
    if node.all_start_nanos:
        return node.all_start_nanos, max(node.all_end_rel_nanos, 0)
    return node.all_start_micros * 1000, max(node.all_end_rel_micros, 0) * 1000


def _outputs(node: NodeExecStats) -> list[str]:
    """The type of each output, as in `float32[8, 4]`."""
    from numflow.proto.tensor_pb2 import DataType

    names: dict[int, str] = {DataType.Value(key): name for name, key in DATA_TYPES.items()}
    tensors = (output.tensor_description for output in node.output)
    return [f"{names.get(x.dtype, '')}{[dim.size for dim in x.shape.dim]}" for x in tensors]


def bars(metadata: RunMetadata) -> list[TraceBar]:
    """The timeline's bars: all spans, by device and then by start time."""
    found = []
    for stats in metadata.step_stats.dev_stats:
        # For each thread, the time at which the last bar of each of its lanes ends.
        ends: dict[int, list[int]] = collections.defaultdict(list)
        for node in sorted(stats.node_stats, key=_times):
            (start, duration), own = _times(node), ends[node.thread_id]
            row = next((i for i, end in enumerate(own) if end <= start), len(own))
            own[row : row + 1] = [start + duration]
            thread = stats.thread_names.get(node.thread_id, f"thread {node.thread_id}")
            lane = f"{thread} ({row + 1})" if row else thread
            name = node.node_name
            op, _, rest = node.timeline_label.partition(f"{name} = ")[2].partition("(")
            inputs = list(filter(None, rest.removesuffix(")").split(", ")))
            op = op or name.rpartition(":")[2]  # A GPU track names its bars `node:Op`.
            found.append(
                TraceBar(stats.device, lane, name, op, inputs, _outputs(node), start, duration)
            )
    return found


def memory(metadata: RunMetadata) -> dict[str, list[tuple[int, int]]]:
    """The curve of each allocator: (time, bytes in use) at each change."""
    changes: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for stats in metadata.step_stats.dev_stats:
        for used in (used for node in stats.node_stats for used in node.memory):
            for record in used.allocation_records:
                changes[used.allocator_name][record.alloc_micros * 1000] += record.alloc_bytes
    return {
        name: list(zip(times, itertools.accumulate(own[t] for t in times), strict=True))
        for name, own in changes.items()
        for times in [sorted(own)]
    }


def fused(metadata: RunMetadata) -> dict[str, list[str]]:
    """The user's nodes that each kernel computes. It is empty without partition graphs."""
    return {
        node.name: [name.decode(errors="replace") for name in node.attr["fused"].list.s]
        for graph in metadata.partition_graphs
        for node in graph.node
        if "fused" in node.attr
    }


def table(metadata: RunMetadata, all_bars: list[TraceBar]) -> list[KernelTotals]:
    """The totals of each kernel, with the kernel that took longest first."""
    rows: dict[str, KernelTotals] = {}
    for bar in all_bars:
        # TensorFlow repeats every stream's bars in the device "stream:all".
        if not bar.device.endswith("/stream:all"):
            row = rows.setdefault(
                bar.name, KernelTotals(bar.name, bar.op, "".join(bar.outputs[:1]))
            )
            row.nanoseconds += bar.duration
    total = sum(row.nanoseconds for row in rows.values())
    for row in rows.values():
        row.share = row.nanoseconds / (total or 1)
    for cost in metadata.cost_graph.cost:
        if (match := _COST.fullmatch(cost.dimension)) and match[2] in rows:
            row = rows[match[2]]
            setattr(row, match[1], (getattr(row, match[1]) or 0) + cost.cost)
            row.line = match[3]
    nodes = {node.id: node for node in metadata.cost_graph.node}
    for node in nodes.values():
        if node.name in rows and rows[node.name].bytes is None:
            _estimate(rows[node.name], node, nodes)
    return sorted(rows.values(), key=lambda row: -row.nanoseconds)


def _estimate(
    row: KernelTotals, node: CostGraphDef.Node, nodes: dict[int, CostGraphDef.Node]
) -> None:
    """Derives a kernel's bytes, and a matrix product's flops, from the sizes of its tensors.

    TensorFlow records neither count.
    """
    inputs = [
        output
        for edge in node.input_info
        if edge.preceding_node in nodes and edge.preceding_port >= 0
        for output in nodes[edge.preceding_node].output_info[edge.preceding_port :][:1]
    ]
    row.bytes = sum(max(x.size, 0) for x in (*inputs, *node.output_info))
    matrices = [x.shape.dim for x in (*inputs[:2], *node.output_info[:1])]
    sizes = [dim.size for shape in matrices for dim in shape]
    if "MatMul" in row.op and list(map(len, matrices)) == [2, 2, 2] and min(sizes) >= 0:
        row.flops = 2 * math.isqrt(math.prod(sizes))  # `sizes` has m, n and k twice each.
