"""Making and reading the RunMetadata of a traced run, and a trace whose every text is awkward."""

import numflow as nf

ODD_NAMES = {  # With how each is shown.
    name: name.replace("\n", "\\n").replace("\x1b", "\\x1b")
    for name in (
        "<img src=x onerror=document.title=1>",
        "</script><script>document.title=1</script>",
        "\" onmouseover='document.title=1' \"",
        "two\nlines &amp; \x1b[31mred",
    )
}
EVERYTHING = nf.RunOptions(trace_level="FULL_TRACE", output_partition_graphs=True)


def traced(session, fetches, feeds=None, options=EVERYTHING):
    metadata = nf.RunMetadata()
    session.run(fetches, feeds, options=options, run_metadata=metadata)
    return metadata


def bars(metadata):
    return [node for stats in metadata.step_stats.dev_stats for node in stats.node_stats]


def costs(metadata):
    return {cost.dimension.partition(" (")[0]: cost.cost for cost in metadata.cost_graph.cost}


def write_odd_trace(path):
    metadata = nf.RunMetadata()
    for number, name in enumerate(ODD_NAMES, 1):
        stats = metadata.step_stats.dev_stats.add(device=name, thread_names={0: name})
        node = stats.node_stats.add(
            node_name=name,
            timeline_label=f"{name} = {name}()",
            all_start_micros=10 * number,
            all_end_rel_micros=number,
        )
        records = [{"alloc_micros": 10 * number, "alloc_bytes": 8}]
        node.memory.add(allocator_name=name, allocation_records=records)
        metadata.cost_graph.cost.add(cost=1, dimension=f"flops of {name} ({name})")
        kernel = metadata.partition_graphs.add().node.add(name=name)
        kernel.attr["fused"].list.s.extend([name.encode(), b"\xff"])
    path.write_bytes(metadata.SerializeToString())
    return path
