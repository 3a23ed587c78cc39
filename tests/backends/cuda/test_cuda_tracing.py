"""Traces from the CUDA back end, on a GPU or on its stand-in."""

import time

import gpus
import numpy as np
from support import assert_identical
from traces import bars, costs, traced

import numflow as nf
from numflow.graph.core import contents

large = gpus.fixture("host")
small = gpus.fixture("simulator")


def test_kernels_and_cublas_are_timed_and_the_work_counts_once(large, graph):
    x = nf.constant(np.ones((256, 256), "float32"))
    y = nf.tanh(nf.matmul(x, x, name="product") / 256)
    with nf.Session(graph, device="cuda") as session:
        traced(session, y)
        start = time.monotonic_ns()
        metadata = traced(session, y)
        took = time.monotonic_ns() - start
    assert [stats.device[-5:] for stats in metadata.step_stats.dev_stats] == ["GPU:0"]
    assert 0 < sum(bar.all_end_rel_nanos for bar in bars(metadata) if not bar.thread_id) < took
    product, epilogue = (bar for bar in bars(metadata) if bar.node_name.startswith("product"))
    assert product.all_start_nanos + product.all_end_rel_nanos <= epilogue.all_start_nanos
    assert epilogue.timeline_label.endswith(", product)")
    flops = sum(cost for name, cost in costs(metadata).items() if name.startswith("flops"))
    assert flops == 256**2 * (2 * 256 + 2)


def test_tracing_changes_nothing_and_leaves_out_what_was_skipped(small, graph):
    x = nf.data.Dataset(np.arange(14, dtype="float32").reshape(7, 2)).batch(4).next()
    loss = nf.sum(nf.nn.Dense(2)(x))
    train = nf.optimizers.Accumulate(nf.optimizers.Adam(0.1), 2).minimize(loss)
    with nf.Session(graph, device="cuda") as plain, nf.Session(graph, device="cuda") as session:
        plain.loop(train)
        assert not small or not small.calls["cuEventRecordWithFlags"]
        runs = [traced(session, train) for _ in range(2)]
        assert_identical(session.get(contents(graph).state), plain.get(contents(graph).state))
    assert [any("sqrt" in bar.timeline_label for bar in bars(run)) for run in runs] == [False, True]


def test_a_function_and_its_gradient_run_on_the_gpu(small):
    f, metadata = nf.function(lambda x: x * x, device="cuda"), nf.RunMetadata()
    assert nf.grad(f).run(3.0, options=nf.RunOptions(trace_level=3), run_metadata=metadata) == 6
    assert metadata.function_graphs[0].partition_graphs[0].node[-1].device.endswith("GPU:0")
