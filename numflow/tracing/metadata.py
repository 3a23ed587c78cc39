"""Fills a `RunMetadata` from the record of one run, and joins the metadata of several runs."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from numflow import _system
from numflow.tracing.flow import Output, Step
from numflow.tracing.graphs import DATA_TYPES, describe, shape_of

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions
    from numflow.proto.stats_pb2 import CostGraphDef, DeviceStepStats, NodeExecStats

_TASK = "/job:localhost/replica:0/task:0/device:"
HOST = "CPU:0"


@functools.cache
def _clock_offset() -> int:
    """Unix time minus the kernels' clock. It is read once, so all runs share one clock."""
    return time.time_ns() - _system.clock_ns()


def fill(metadata: RunMetadata, options: RunOptions, steps: list[Step], device: str) -> None:
    """Adds to `metadata` the timings, costs and partition graphs that `options` ask for.

    `device` is where the kernels ran, such as `CPU:0`.
    """
    places = {step: _TASK + (HOST if step.is_on_host else device) for step in steps}
    for place in dict.fromkeys([_TASK + device, *places.values()]):
        own = [step for step in steps if places[step] == place]
        if options.trace_level:
            _add_stats(metadata.step_stats.dev_stats.add(device=place), own)
        if options.output_partition_graphs:
            graph = metadata.partition_graphs.add()
            for step in own:
                inputs = [x.name for x in step.inputs]
                node = graph.node.add(name=step.name, op=step.op, input=inputs, device=place)
                describe(node, [(x.dtype, x.shape) for x in step.outputs], step.line)
                if step.sources:
                    node.attr["fused"].list.s.extend(name.encode() for name in step.sources)
    if options.trace_level:
        metadata.cost_graph.SetInParent()
        _add_costs(metadata.cost_graph, places)


def _add_stats(stats: DeviceStepStats, steps: list[Step]) -> None:
    """Adds a `NodeExecStats` for each span of time in which a kernel ran on some thread."""
    is_host = stats.device.endswith(HOST)
    allocator = "arena" if is_host else "gpu_arena"
    for step in steps:
        label = f"{step.name} = {step.op}({', '.join(x.name for x in step.inputs)})"
        outputs = [_output_fields(port, x, allocator) for port, x in enumerate(step.outputs)]
        for number, (start, end, thread) in enumerate(step.spans):
            start, end = start + _clock_offset(), end + _clock_offset()
            # Both ends are rounded, and not the duration, so that rounding makes no spans overlap.
            micros = end // 1000 - start // 1000
            node = stats.node_stats.add(
                node_name=step.name,
                timeline_label=label,
                thread_id=thread,
                output=outputs,
                scheduled_micros=start // 1000,
                all_start_micros=start // 1000,
                op_end_rel_micros=micros,
                all_end_rel_micros=micros,
                scheduled_nanos=start,
                all_start_nanos=start,
                op_end_rel_nanos=end - start,
                all_end_rel_nanos=end - start,
            )
            name = f"helper {thread}" if thread else "main"
            stats.thread_names[thread] = name if is_host else f"stream {thread}"
            if number == 0:
                _add_memory(node, step, allocator)
    stats.node_stats.sort(key=lambda node: node.all_start_nanos)


def _output_fields(port: int, x: Output, allocator: str) -> Any:
    """The fields of the `NodeOutput` message for the output `x`."""
    place = {
        "requested_bytes": x.size,
        "allocated_bytes": x.allocated,
        "allocator_name": allocator if x.is_temporary else "persistent",
    }
    kind = {"dtype": DATA_TYPES[x.dtype.name], "shape": shape_of(x.shape)}
    return {"slot": port, "tensor_description": kind | {"allocation_description": place}}


def _add_memory(node: NodeExecStats, step: Step, allocator: str) -> None:
    """Records a kernel's allocations. Only its first span gets them, so totals count once."""
    node.memory_stats.temp_memory_size = step.scratch
    temporaries = [x for x in step.outputs if x.allocated]
    if total := sum(x.size for x in temporaries):
        memory = node.memory.add(
            allocator_name=allocator, total_bytes=total, peak_bytes=total, live_bytes=total
        )
        memory.allocation_records.add(alloc_micros=node.all_start_micros, alloc_bytes=total)
        for freed, size in sorted((x.freed or 0, x.size) for x in temporaries):
            micros = (freed + _clock_offset()) // 1000
            memory.allocation_records.add(alloc_micros=micros, alloc_bytes=-size)


def _add_costs(graph: CostGraphDef, places: dict[Step, str]) -> None:
    """Fills the cost graph, given the device of each kernel."""
    ids = {step: number for number, step in enumerate(places)}
    for step, place in places.items():
        node = graph.node.add(
            name=step.name,
            device=place,
            id=ids[step],
            temporary_memory_size=step.scratch,
            persistent_memory_size=step.persistent,
            compute_cost=-(-sum(span.end - span.start for span in step.spans) // 1000),
        )
        for x in step.inputs:
            node.input_info.add(preceding_node=ids[x.owner], preceding_port=x.port)
        for x in step.outputs:
            dtype, shape = DATA_TYPES[x.dtype.name], shape_of(x.shape)
            node.output_info.add(size=x.size, alias_input_port=-1, dtype=dtype, shape=shape)
        # Counts go in `cost`: TensorFlow has no other field for them that every trace level fills.
        for unit, amount in (("flops", step.flops), ("bytes", step.moved)) if step.spans else ():
            graph.cost.add(cost=amount, dimension=f"{unit} of {step.name} ({step.line})")


def join(runs: Iterable[RunMetadata]) -> RunMetadata:
    """Merges runs: one timeline for each device, distinct partition graphs, and summed costs."""
    from numflow.proto import RunMetadata

    whole = RunMetadata()
    devices: dict[str, DeviceStepStats] = {}
    nodes: dict[str, CostGraphDef.Node] = {}
    costs: dict[str, float] = {}
    for run in runs:
        for stats in run.step_stats.dev_stats:
            if stats.device not in devices:
                devices[stats.device] = whole.step_stats.dev_stats.add()
            devices[stats.device].MergeFrom(stats)
        whole.partition_graphs.extend(
            [graph for graph in run.partition_graphs if graph not in whole.partition_graphs]
        )
        ids: dict[int, int] = {}
        for node in run.cost_graph.node:
            if node.name in nodes:
                nodes[node.name].compute_cost += node.compute_cost
            else:
                new = nodes[node.name] = whole.cost_graph.node.add()
                new.CopyFrom(node)
                new.id = len(nodes) - 1
                for edge in new.input_info:
                    edge.preceding_node = ids[edge.preceding_node]
            ids[node.id] = nodes[node.name].id
        for cost in run.cost_graph.cost:
            costs[cost.dimension] = costs.get(cost.dimension, 0) + cost.cost
    for dimension, total in costs.items():
        whole.cost_graph.cost.add(cost=total, dimension=dimension)
    return whole
