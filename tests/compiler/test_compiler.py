"""What plans look like, and that time and memory stay in proportion."""

import dataclasses
import gc

import numpy as np
import psutil
import pytest
from support import calls_of, classifier, plan_for, run_poisoned

import numflow as nf
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.run.program import CpuProgram
from numflow.compiler.bind.binding import Binding
from numflow.compiler.instance import PlanInstance
from numflow.compiler.passes.fusion.groups import MAX_FUSED_OPS
from numflow.compiler.pipeline import compile_plan
from numflow.compiler.plan import Order
from numflow.compiler.request import Request
from numflow.graph.op import Kind
from numflow.ops.stateful import state
from numflow.runtime.executable import Executable


def functions_of(call):
    return [step.function for step in call.formula.instructions]


def test_unused_ops_are_pruned_and_repeated_ones_merged(graph):
    x = nf.placeholder("float32", [None])
    nf.log(x)
    total = nf.add(nf.exp(x * 2, name="first"), nf.exp(x * 2), name="total")
    instance = compile_plan(Request(graph, (total,), feeds=(x,)))
    [call] = calls_of(instance.plan)
    assert functions_of(call) == ["multiply", "exp", "add"]
    assert {"first", "total"} <= {instance.node(x).name for x in call.sources}


def test_a_single_instruction_on_one_array_is_repeated_and_not_stored(graph):
    x, w = nf.placeholder("float32", [None, 3]), nf.constant(np.eye(3, dtype="float32"))

    def stored(shared):
        calls = calls_of(plan_for(fetches=[(shared * x) @ w * shared], feeds=[x]))
        return sum(len(call.outputs) for call in calls)

    assert (stored(1 - nf.square(x)), stored(nf.exp(x)), stored(x + x @ w)) == (2, 3, 3)


def raw_regression():
    with nf.Graph():
        arrays = np.ones((50, 8), "float32"), np.ones((50, 3), "float32")
        x, y = nf.data.Dataset(arrays).repeat().batch(16).next()
        w1, b1, w2, b2 = (nf.Variable(nf.ones(shape)) for shape in ((8, 16), 16, (16, 3), 3))
        loss = nf.mean((nf.tanh(x @ w1 + b1) @ w2 + b2 - y) ** 2)
        return nf.optimizers.SGD(0.1).minimize(loss)


@pytest.mark.parametrize("make", [raw_regression, lambda: classifier(dropout=0).train])
def test_raw_ops_with_sgd_fuse_as_well_as_layers_with_adam(make):
    plan = plan_for(make())
    [rows] = [stage for stage in plan.stages if stage.order is Order.ROWS]
    forward, last, backward = (call for call in rows.body if call.kind is Kind.MATMUL)
    assert functions_of(forward) in (["add", "tanh"], ["add", "relu"])
    assert all(call.formula.instructions for call in (last, backward))
    assert not any(call.kind is Kind.MAP and call.node.shape == (None, 16) for call in rows.body)
    # Each weight's gradient goes straight into its update, and is never stored.
    commits = [call for stage in plan.stages if stage.order is Order.COMMIT for call in stage.body]
    updates = [call for call in commits if call.kind is Kind.MATMUL]
    assert sorted(call.node.shape for call in updates) == [(8, 16), (16, 3)]
    assert all(x.op is state.VARIABLE for call in updates for x in call.outputs)
    # Adam also writes its vector of step counts, which are integers.
    assert sum(call.node.ndim > 0 and call.node.dtype.kind == "f" for call in commits) == 4


def test_only_commit_stages_write_variables_and_they_hold_no_checks():
    plan = plan_for(classifier().train)
    orders = [stage.order is Order.COMMIT for stage in plan.stages]
    assert orders == sorted(orders)
    for stage, commits in zip(plan.stages, orders, strict=True):
        for call in stage.body:
            assert any(x.op is state.VARIABLE for x in call.outputs) == commits
            assert not (commits and call.checks)


def test_a_predicate_skips_a_write_and_the_work_that_only_it_needs(graph):
    ticks, w = nf.Variable(0), nf.Variable(np.ones((2, 2)))
    is_due = ticks % 3 == 2
    writes = [
        ticks.assign_add(1),
        state.write(state.ASSIGN, w, w / nf.sum(w) + w @ w, when=is_due),
        state.write(state.ASSIGN_ADD, graph.global_step, 1, when=is_due),
    ]
    for stage in plan_for(*writes).stages:
        assert bool(stage.when) or all(call.node.ndim == 0 for call in stage.body)
    with nf.Session(graph) as session:
        assert session.loop(writes, 2) == 2
        assert session.get(ticks) == 6
        assert session.get(w).tolist() == [[0.25 + 2 * 2.25**2] * 2] * 2


@pytest.mark.parametrize("repeat", [0, 1, 5])
def test_a_stage_repeats(graph, repeat):
    v = nf.Variable(1)
    plan, nodes = compile_plan(Request(graph, (), (v.assign(v * 2),)))
    stages = tuple(dataclasses.replace(stage, repeat=repeat) for stage in plan.stages)
    with nf.Session(graph) as session:
        repeated = PlanInstance(dataclasses.replace(plan, stages=stages), nodes)
        Executable(session._engine.device, [(repeated, 1)], (), ()).run(())
        assert session.get(v) == 2**repeat


@pytest.mark.parametrize("rows", [None, 64])
def test_buffers_are_reused(graph, rows):
    h = x = nf.placeholder("float32", [rows, 32])
    total = 0
    for i in range(200):
        h = nf.nn.softmax(h @ np.eye(32, dtype="float32"))
        total += nf.sum(nf.exp(x + i))
    binding = Binding(plan_for(fetches=[h, total], feeds=[x]), [(64, 32)])
    assert binding.arena.size < 16 * (64 * 32 * 4)


def test_a_chain_of_10000_ops_builds_differentiates_and_runs(graph):
    y = x = nf.placeholder("float64", [None])
    for _ in range(2500):
        y = nf.sin(y * 1.0 + 0.0) - 0.0
    value, slope = np.array([0.5, 1.0]), 1
    with nf.Session(graph) as session:
        wanted = [y, *nf.gradients(y, [x])]
        actual = session.run(wanted, {x: value})
    for _ in range(2500):
        value, slope = np.sin(value), slope * np.cos(value)
    np.testing.assert_allclose(actual, [value, slope], rtol=1e-9)
    calls = calls_of(plan_for(fetches=wanted, feeds=[x]))
    assert max(len(call.formula.instructions) for call in calls) <= MAX_FUSED_OPS
    assert len({call.formula for call in calls}) < 20


def test_a_chain_of_3000_views_runs(graph):
    y = x = nf.placeholder("float32", [None, 2])
    for _ in range(1500):
        y = y.T[::-1]
    with nf.Session(graph) as session:
        assert session.run(y, {x: [[1, 2], [3, 4]]}).tolist() == [[1, 2], [3, 4]]


def test_new_batch_sizes_and_learning_rates_compile_nothing():
    def use(batch, rate):
        job = classifier(rows=96, batch=batch, rate=rate)
        with nf.Session(job.graph) as session:
            session.loop(job.train, 20)
            session.run(job.loss, {job.x: job.features[:batch], job.y: job.labels[:batch]})

    use(16, 0.01)
    before = loader.counts.copy()
    for batch, rate in (1, 0.9), (7, 1.0), (19, 0.1), (95, 0.25), (1000, 0):
        use(batch, rate)
    assert loader.counts == before


def growth_in_mebibytes(work):
    gc.collect()
    before = psutil.Process().memory_info().rss
    work()
    gc.collect()
    return (psutil.Process().memory_info().rss - before) / 2**20


def test_memory_is_flat_over_a_million_steps():
    job = classifier(batch=8, widths=(4, 4, 2))
    with nf.Session(job.graph) as session:
        session.loop(job.train, 100)
        assert growth_in_mebibytes(lambda: session.loop(job.train, 1_000_000)) < 1
        assert session.get("global_step") == 1_000_100


def test_memory_is_flat_over_many_batch_sizes():
    job = classifier(widths=(8, 512, 3), dropout=0)
    with nf.Session(job.graph) as session:

        def predict(sizes):
            for size in sizes:
                session.run(job.logits, {job.x: np.ones((size, 8), "float32")})

        predict(range(1000, 900, -1))
        assert growth_in_mebibytes(lambda: predict(range(1, 1200))) < 16


def test_10000_steps_with_no_hook_due_return_to_python_a_handful_of_times(monkeypatch):
    job, launches, launch = classifier(), [], CpuProgram.launch
    logger = nf.hooks.TensorLogger({"loss": job.loss}, nf.hooks.StepHookTrigger(10**6), False)
    with nf.MonitoredSession(job.graph, [logger, nf.hooks.StopAtStep(10_010)]) as session:
        session.loop(job.train, 10)
        monkeypatch.setattr(CpuProgram, "launch", lambda *a: launches.append(1) or launch(*a))
        assert session.loop(job.train) == 10_000
    assert len(launches) <= 10


def test_an_ensembles_members_are_the_rows_of_one_stage():
    random = np.random.default_rng(0)
    with nf.Graph(seed=0) as graph:
        x = nf.placeholder("float32", [None, 8])
        layers = [random.normal(size=(17, *s)).astype("float32") for s in [(8, 96), (96, 8)]]
        first, second = map(nf.Variable, layers)
        hidden = nf.tanh(nf.exp(x) @ first)
        train = nf.optimizers.SGD(1.0).minimize(nf.mean(hidden @ second))
    stages = plan_for(train, feeds=(x,)).stages
    [stage] = [s for s in stages if any(call.kind is Kind.MATMUL for call in s.calls())]
    assert stage.order is Order.ROWS
    feeds, results = {x: random.normal(size=(400, 8)).astype("float32")}, []
    for threads, fetches in (1, []), (3, []), (2, [hidden]):
        with nf.Session(graph, threads=threads) as session:
            run_poisoned(session, fetches, feeds, [train])
            results.append(np.stack([session.get(first), session.get(second).mT]))
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()
    change = np.tanh(np.exp(feeds[x]) @ layers[0]).mean(1, keepdims=True) / (17 * 8)
    np.testing.assert_allclose(results[0][1], layers[1].mT - change, atol=1e-6)
