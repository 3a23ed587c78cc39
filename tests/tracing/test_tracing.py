"""What a traced run puts in its RunMetadata, and the Profiler."""

import collections
import itertools
import json
import pickle
import re
import threading
import time

import numpy as np
import pytest
from support import assert_identical, classifier, run_python, state_of
from traces import EVERYTHING, bars, costs, traced

import numflow as nf
from numflow.backends.cpu.run import timed
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.hooks import Profiler, StepHookTrigger
from numflow.runtime.session import engine_of
from numflow.testing import check_hook


def filled(metadata):
    return [field.name for field, _ in metadata.ListFields()]


def memory_in_use(metadata):
    changes = collections.Counter()
    for used in (used for bar in bars(metadata) for used in bar.memory):
        for record in used.allocation_records:
            changes[record.alloc_micros] += record.alloc_bytes
    return list(itertools.accumulate(changes[moment] for moment in sorted(changes)))


@pytest.mark.parametrize("kind", [nf.Session, nf.MonitoredSession])
@pytest.mark.parametrize(
    ("options", "fields"),
    [
        (None, []),
        ({"timeout_in_ms": 9000}, []),
        ({"trace_level": 1}, ["step_stats", "cost_graph"]),
        ({"trace_level": 2}, ["step_stats", "cost_graph"]),
        ({"output_partition_graphs": True}, ["partition_graphs"]),
    ],
)
def test_only_what_is_asked_for_is_filled_and_nothing_older_stays(kind, options, fields):
    job = classifier()
    with kind(job.graph) as session:
        metadata = traced(session, job.train)
        assert filled(metadata) == ["step_stats", "cost_graph", "partition_graphs"]
        options = options and nf.RunOptions(**options)
        session.run(job.train, options=options, run_metadata=metadata)
        assert filled(metadata) == fields
        session.run(job.train, options=options)


def test_a_fused_kernel_has_its_ops_line_sizes_and_costs(graph):
    x = nf.placeholder("float32", (None, 300), name="x")
    w = nf.Variable(np.ones((300, 200), "float32"), name="w")
    y = nf.tanh(nf.matmul(x, w, name="product"), name="y")
    with nf.Session(graph, threads=1) as session:
        before = time.time_ns()
        metadata = traced(session, nf.sum(y, 1, name="total"), {x: np.ones((100, 300))})
        after = time.time_ns()
    product, total = bars(metadata)
    assert product.timeline_label == "product = matmul+tanh(x, w)"
    assert total.timeline_label == "total = sum(product)"
    assert product.all_start_nanos + product.all_end_rel_nanos <= total.all_start_nanos
    assert (
        before - 10**8 < product.all_start_micros * 1000 <= product.all_start_nanos < after + 10**8
    )
    assert abs(product.all_end_rel_micros * 1000 - product.all_end_rel_nanos) < 1000
    assert product.all_end_rel_micros > 0
    [output] = product.output
    assert [dim.size for dim in output.tensor_description.shape.dim] == [100, 200]
    assert output.tensor_description.allocation_description.requested_bytes == 80_000
    assert [used.total_bytes for used in product.memory] == [80_000]

    nodes = {node.name: node for node in metadata.cost_graph.node}
    assert [x.preceding_node for x in nodes["product"].input_info] == [nodes["x"].id, nodes["w"].id]
    sizes = {name: node.output_info[0].size for name, node in nodes.items()}
    assert sizes == {"x": 120_000, "w": 240_000, "product": 80_000, "total": 400}
    assert [node.persistent_memory_size for node in nodes.values()] == [0, 240_000, 0, 0]
    assert nodes["product"].temporary_memory_size > 0
    assert nodes["product"].compute_cost == -(-product.all_end_rel_nanos // 1000)
    assert costs(metadata) == {
        "flops of product": 100 * 200 * (2 * 300 + 1),
        "bytes of product": 440_000,
        "flops of total": 20_000,
        "bytes of total": 80_400,
    }
    [kernel] = [node for node in metadata.partition_graphs[0].node if node.name == "product"]
    assert kernel.attr["fused"].list.s == [b"product", b"y"]
    assert re.fullmatch(rb"test_tracing.py:\d+", kernel.attr["line"].s)


def test_the_three_views_of_a_training_step_agree():
    job = classifier()
    with nf.Session(job.graph, threads=1) as session:
        metadata = traced(session, [job.loss, job.train])
        arena = engine_of(session).device.arena.size
    [graph], seen = metadata.partition_graphs, {}
    for node, cost in zip(graph.node, metadata.cost_graph.node, strict=True):
        assert node.name == cost.name not in seen
        edges = [(name.partition(":")[0], int(name.partition(":")[2] or 0)) for name in node.input]
        assert [(seen[name].id, port) for name, port in edges] == [
            (edge.preceding_node, edge.preceding_port) for edge in cost.input_info
        ]
        assert all(port < len(seen[name].output_info) for name, port in edges)
        seen[node.name] = cost
    labels = {f"{x.name} = {x.op}({', '.join(x.input)})" for x in graph.node if "fused" in x.attr}
    assert labels == {bar.timeline_label for bar in bars(metadata)}
    for first, second in itertools.pairwise(bars(metadata)):
        assert first.all_start_micros + first.all_end_rel_micros <= second.all_start_micros
    users = {node.name for node in nf.timeline.graph_def(job.graph).node}
    assert {re.sub(r"/part(_\d+)?$", "", bar.node_name) for bar in bars(metadata)} <= users
    in_use = memory_in_use(metadata)
    assert min(in_use) == in_use[-1] == 0 < max(in_use) <= arena


def test_a_buffer_that_is_filled_in_pieces_has_every_piece_as_an_input(graph):
    x = nf.placeholder("float32", (2, 3))
    total = nf.sum(nf.concatenate([x, x * 2, x]), 1, name="total")
    with nf.Session(graph) as session:
        [kernels] = traced(session, total, {x: np.ones((2, 3))}).partition_graphs
    assert (kernels.node[-1].name, len(kernels.node[-1].input)) == ("total", 3)


@pytest.mark.parametrize("threads", [1, 3])
def test_tracing_changes_no_result(threads):
    def train(options):
        job = classifier(rows=300, batch=128, widths=(200, 100, 3))
        with nf.Session(job.graph, threads=threads) as session:
            ask = {"options": options, "run_metadata": nf.RunMetadata()}
            losses = [session.run(job.loss, targets=job.train, **ask) for _ in range(7)]
            return [*losses, *state_of(session)]

    assert_identical(train(EVERYTHING), train(None))


def test_each_thread_has_its_bars_and_the_work_counts_once(graph):
    x = nf.constant(np.ones((600, 600), "float32"))
    y = nf.matmul(x, x, name="y")
    with nf.Session(graph, threads=2) as session:
        for _ in range(200):  # The caller takes the share of a helper that is slow to wake.
            [stats] = (metadata := traced(session, y)).step_stats.dev_stats
            if len(stats.thread_names) == 2:
                break
    assert dict(stats.thread_names) == {0: "main", 1: "helper 1"}
    assert sorted(bar.thread_id for bar in stats.node_stats) == [0, 1]
    assert costs(metadata)["flops of y"] == 2 * 600**3
    assert sum(used.total_bytes for bar in stats.node_stats for used in bar.memory) == 4 * 600**2


def test_skipped_kernels_and_other_batch_sizes_are_not_reported(graph):
    x = nf.data.Dataset(np.ones((7, 3), "float32")).batch(4).next()
    loss = nf.sum(nf.nn.Dense(2)(x))
    train = nf.optimizers.Accumulate(nf.optimizers.Adam(0.1), 2).minimize(loss)
    with nf.Session(graph) as session:
        runs = [traced(session, [loss, train]) for _ in range(2)]
    assert [any("sqrt" in bar.timeline_label for bar in bars(run)) for run in runs] == [False, True]
    for run, rows in zip(runs, (4, 3), strict=True):
        shapes = [[d.size for d in x.shape.dim] for n in run.cost_graph.node for x in n.output_info]
        assert [rows, 3] in shapes
        assert len({bar.node_name for bar in bars(run)}) == len(bars(run))


def test_compiling_is_not_a_kernels_time_and_an_untraced_run_has_no_timer(tmp_path):
    code = """
        import time
        import numflow as nf
        from numflow.backends.cpu.llvm import loader as kernels
        from numflow.backends.cpu.run import timed

        with nf.Graph() as graph:
            x = nf.Variable(1.0)
        session, metadata = nf.Session(graph), nf.RunMetadata()
        timer, timed.TimerKernel = timed.TimerKernel, None
        session.run(x + 1)
        timed.TimerKernel, start = timer, time.monotonic_ns()
        session.run(x * x, options=nf.RunOptions(trace_level=3), run_metadata=metadata)
        [bar] = metadata.step_stats.dev_stats[0].node_stats
        print(bar.all_end_rel_nanos / (time.monotonic_ns() - start))
    """
    assert float(run_python(code, NUMFLOW_CACHE_DIR=tmp_path).out) < 0.1


def test_launches_beyond_a_full_log_still_count(graph, monkeypatch):
    start = nf.placeholder("float32", (8, 8))
    last, _ = nf.scan(lambda x, _: (x @ start, None), start, length=50)
    totals = []
    for capacity in timed.MAX_SPANS, 5:
        monkeypatch.setattr(timed, "MAX_SPANS", capacity)
        with nf.Session(graph, threads=1) as session:
            metadata = traced(session, last, {start: np.eye(8)})
        totals.append({cost.dimension: cost.cost for cost in metadata.cost_graph.cost})
    assert totals[0] == totals[1]
    assert 5 < len(bars(metadata)) < 15


def test_a_failed_run_leaves_no_metadata_and_a_run_of_nothing_has_no_bars(graph):
    ok = nf.placeholder("bool", ())
    check = nf.check(ok, "not so")
    with nf.Session(graph) as session:
        metadata = traced(session, check, {ok: True})
        with pytest.raises(InvalidArgumentError, match="not so"):
            session.run(check, {ok: False}, options=EVERYTHING, run_metadata=metadata)
        assert not filled(metadata)
        assert not bars(traced(session, nf.group()))


def test_waiting_for_an_accumulator_shows_as_a_wait(graph):
    accumulator = nf.ConditionalAccumulator("float32", (2,))
    doubled = nf.multiply(accumulator.take_grad(1, name="take"), 2, name="doubled")
    with nf.Session(graph) as session:
        shared = session.run(accumulator.handle)
        shared.apply_grad(np.ones(2, "float32"))
        traced(session, doubled)  # So that the clock below does not run while it compiles.
        timer = threading.Timer(0.4, shared.apply_grad, (np.ones(2, "float32"), 1))
        timer.start()
        metadata = traced(session, doubled)
        timer.join()
    longest = max(bars(metadata), key=lambda bar: bar.all_end_rel_nanos)
    assert longest.timeline_label == "take/wait = wait()"
    assert longest.all_end_rel_micros > 200_000
    assert bars(metadata)[-1].timeline_label == "doubled = multiply(take)"
    for first, second in itertools.pairwise(bars(metadata)):
        assert first.all_start_nanos + first.all_end_rel_nanos <= second.all_start_nanos


@pytest.mark.parametrize("name", ["a:1", "^a", "a = f(b, c)", "two\nlines", "\ud800", "<b>'\"é"])
def test_any_name_gives_a_label_that_parses(graph, name):
    x = nf.placeholder("float32", (), name=name)
    with nf.Session(graph) as session:
        metadata = traced(session, nf.add(x, 1, name=name), {x: 1})
    [bar], (feed, kernel) = bars(metadata), metadata.partition_graphs[0].node
    parsed = re.fullmatch(r"(.*) = (.*)\(([^:^,]*)\)", bar.timeline_label)
    assert parsed.groups() == (kernel.name, "add", feed.name)


def test_a_hook_that_wants_metadata_gets_a_full_trace_in_a_loop():
    class Wanting(nf.hooks.Hook):
        def before_session_run(self):
            return nf.hooks.SessionRunArgs(want_metadata=True)

        def after_session_run(self, run_result):
            seen.append(run_result.run_metadata)

    job, seen = classifier(), []
    with nf.MonitoredSession(job.graph, [Wanting()]) as session:
        session.loop(job.train, 2)
    assert [filled(metadata) for metadata in seen] == [["step_stats", "cost_graph"]] * 2
    assert bars(seen[0])[-1].all_start_nanos < bars(seen[1])[0].all_start_nanos


def read(path):
    return nf.RunMetadata.FromString(path.read_bytes())


def launches_of(name, metadata):
    return sum(bar.node_name == name for bar in bars(metadata))


def test_the_profiler_puts_steps_10_to_12_on_one_clock(tmp_path):
    job, plain = classifier(), classifier()
    profiler = pickle.loads(pickle.dumps(Profiler(tmp_path / "new", StepHookTrigger(10), steps=3)))
    with nf.MonitoredSession(job.graph, [profiler], threads=1) as session:
        session.loop(job.train, 11)
        session.run(job.loss)
        session.loop(job.train, 1)
        assert profiler.next_due(12) == 20
        session.loop(job.train, 8)
        state = state_of(session)
    with nf.Session(plain.graph) as session:
        session.loop(plain.train, 20)
        assert_identical(state, state_of(session))
    names = sorted(path.name for path in (tmp_path / "new").iterdir())
    assert names == ["trace-10.json", "trace-10.pb", "trace-20.json", "trace-20.pb"]
    three, one = (read(tmp_path / "new" / name) for name in names[1::2])
    assert len(three.step_stats.dev_stats) == len(three.partition_graphs) == 1
    assert [bar.node_name for bar in bars(three)] == [bar.node_name for bar in bars(one)] * 3
    for first, second in itertools.pairwise(bars(three) + bars(one)):
        assert first.all_start_nanos + first.all_end_rel_nanos <= second.all_start_nanos
    assert costs(three) == {key: 3 * cost for key, cost in costs(one).items()}
    assert [node.id for node in three.cost_graph.node] == list(range(len(one.cost_graph.node)))
    chrome = json.loads((tmp_path / "new" / "trace-10.json").read_text())
    assert chrome == nf.timeline.chrome_trace(three)


def test_a_profiled_step_has_all_its_micro_batches(graph, tmp_path):
    x = nf.data.Dataset(np.ones((8, 3), "float32")).repeat().batch(4).next()
    w = nf.Variable(np.ones((3, 2), "float32"))
    loss = nf.sum(nf.square(nf.matmul(x, w, name="product")))
    train = nf.optimizers.Accumulate(nf.optimizers.SGD(0.01), 4).minimize(loss)
    hook = nf.hooks.create("profiler", directory=tmp_path, every=3)
    with nf.MonitoredSession(graph, [hook]) as session:
        session.loop(train, 5)
    [path] = tmp_path.glob("*.pb")
    assert (path.name, launches_of("product", read(path))) == ("trace-3.pb", 4)


def test_a_step_has_a_cycles_other_runs_up_to_a_limit(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(nf.hooks.profiler, "MAX_RUNS_IN_A_STEP", 4)
    critic = nf.Variable(0.0).assign_add(1, name="critic")
    tick = graph.global_step.assign_add(1, name="tick")
    with nf.MonitoredSession(graph, [Profiler(tmp_path, StepHookTrigger(2))]) as session:
        session.loop(nf.cycle(critic, critic, tick), 3)
        session.loop(critic, 1000)
        session.run(tick)
    traces = [read(tmp_path / f"trace-{step}.pb") for step in (2, 4)]
    assert [[bar.node_name for bar in bars(trace)] for trace in traces] == [
        ["critic"] * 2 + ["tick"],
        ["critic"] * 3 + ["tick"],
    ]


def test_the_profiler_on_a_timer_traces_the_first_step(tmp_path):
    job = classifier()
    hook = Profiler(tmp_path, nf.hooks.TimeHookTrigger(1000))
    with nf.MonitoredSession(job.graph, [hook]) as session:
        session.loop(job.train, 5)
    assert [path.name for path in tmp_path.glob("*.pb")] == ["trace-1.pb"]


def test_the_profiler_is_a_sound_hook(tmp_path):
    check_hook(lambda: Profiler(tmp_path, StepHookTrigger(4), steps=2), examples=3)


def test_the_profiler_refuses_bad_settings_before_training(graph, tmp_path):
    with pytest.raises(InvalidArgumentError, match="Expected a trigger"):
        Profiler(tmp_path, 10)
    with pytest.raises(InvalidArgumentError, match="steps must be at least 1"):
        Profiler(tmp_path, StepHookTrigger(1), steps=0)
    (tmp_path / "file").touch()
    with pytest.raises(FailedPreconditionError, match="Cannot make the directory"):
        nf.MonitoredSession(graph, [Profiler(tmp_path / "file", StepHookTrigger(1))])
