"""The CUDA back end against the CPU's, on a GPU or on its stand-in."""

import functools
import itertools
import re
import time
from unittest import mock

import gpus
import numpy as np
import pytest
from compiler.test_random_graphs import Drawing, check_inexact_results
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test
from op_cases import ALL, BITS, FLOATS, NUMBERS
from support import assert_close, assert_identical, classifier, evaluate, examples, state_of

import numflow as nf
from numflow.backends import compile_progress
from numflow.backends.cuda import driver
from numflow.backends.cuda.codegen import jobs, packing
from numflow.backends.cuda.run import program, temporaries
from numflow.backends.cuda.run.batch_sizes import BatchSizeForecast
from numflow.ops.math import scalars
from numflow.testing.accumulators import AccumulatorMachine, SparseAccumulatorMachine

either = gpus.fixture("simulator", "host")
small = gpus.fixture("simulator")
large = gpus.fixture("host")
stand_in = gpus.fixture("simulator", or_gpu=False)
compiled = gpus.fixture("host", or_gpu=False)


def sessions(graph):
    return nf.Session(graph), nf.Session(graph, device="cuda")


def assert_same_state(cpu, cuda):
    for actual, expected in zip(state_of(cuda), state_of(cpu), strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)
        else:
            np.testing.assert_array_equal(actual, expected)


def on_cuda(function, *arrays, dynamic=False):
    """The results of `function`, and its references'."""
    with nf.Graph(seed=0) as graph:
        shapes = [(None, *a.shape[1:]) if dynamic else a.shape for a in arrays]
        inputs = [nf.placeholder(a.dtype, shape) for a, shape in zip(arrays, shapes, strict=True)]
        results = function(*inputs)
    feeds = dict(zip(inputs, arrays, strict=True))
    with nf.Session(graph, device="cuda") as session:
        return zip(
            gpus.run_poisoned(session, results, feeds), evaluate(results, feeds), strict=True
        )


def little(**options):
    return classifier(**{"rows": 7, "batch": 3, "widths": (4, 5, 3)} | options)


@pytest.fixture
def long_queues(monkeypatch):
    """However slow the stand-in is, runs seem to take no time, and many are queued at once."""
    monkeypatch.setattr(program, "time", mock.Mock(perf_counter=itertools.count(0, 1e-6).__next__))


@pytest.fixture
def all_by_cublas(monkeypatch):
    monkeypatch.setattr(jobs, "MAX_OWN_PRODUCTS", 0)


def test_training_follows_the_cpu_across_short_batches_to_the_end_of_the_data(either, long_queues):
    job = little(epochs=3)
    cpu, cuda = sessions(job.graph)
    assert cuda.loop(job.train, 4) == cpu.loop(job.train, 4) == 4
    assert cuda.loop(job.train) == cpu.loop(job.train) == 5
    assert_same_state(cpu, cuda)
    with pytest.raises(nf.errors.OutOfRangeError, match="no batch left"):
        cuda.run(job.train)
    cuda.rewind(job.data)
    assert cuda.loop(job.train, 1) == 1


@pytest.mark.parametrize("variation", ["cuBLAS", "shared memory", "many kernels"])
def test_training_follows_the_cpu_however_it_is_laid_out(small, monkeypatch, variation):
    if variation != "many kernels":
        monkeypatch.setattr(jobs, "MAX_OWN_PRODUCTS", 50)
    if variation == "shared memory":
        monkeypatch.setattr(temporaries, "WORTH_SHARING_BYTES", -(2**30))
    if variation == "many kernels":
        monkeypatch.setattr(packing, "MAX_KERNEL_WEIGHT", 40)
    job = little(widths=(4, 6, 5, 3))
    cpu, cuda = sessions(job.graph)
    for session in cpu, cuda:
        session.loop(job.train, 3)
    assert_close(*(session.run(job.loss, targets=job.train) for session in (cuda, cpu)))
    assert_same_state(cpu, cuda)


@pytest.mark.parametrize(
    ("widths", "batch"),
    [((784, 256, 128, 10), 128), *[((1024, 1024, 1024, 10), 512)] * gpus.IS_THOROUGH],
)
def test_a_large_model_follows_the_cpu(large, widths, batch):
    job = classifier(2 * batch + 40, batch, widths=widths, dropout=0, rate=1e-5)
    cpu, cuda = sessions(job.graph)
    assert cuda.loop(job.train, 4) == cpu.loop(job.train, 4)
    for actual, expected in zip(state_of(cuda), state_of(cpu), strict=True):
        # By the norm, because rounding can put a single ReLU on its other side.
        assert np.linalg.norm(actual - expected) <= 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("engine", ["gpu"] if gpus.HAS_DRIVER else ["simulator", "host"])
def test_random_graphs_match_numpy(engine):
    if engine == "host" and not gpus.IS_THOROUGH:
        pytest.skip("it compiles many kernels")

    @examples(4 if gpus.IS_THOROUGH else 1)
    @given(st.data(), st.sampled_from([0, 2**23]), st.sampled_from([-(2**30), 2**30]))
    def check(data, products, saving):
        with nf.Graph() as graph:
            drawing = Drawing(data.draw)
            writes, expected = drawing.writes()
        fetched = dict([drawing.pool[-1], drawing.pick(), drawing.pick()])
        with (
            mock.patch.object(jobs, "MAX_OWN_PRODUCTS", products),
            mock.patch.object(temporaries, "WORTH_SHARING_BYTES", saving),
            nf.Session(graph, device="cuda") as session,
        ):
            results = session.run(list(fetched), drawing.case.feeds, targets=writes)
            results += session.get(list(expected))
        for result, value in zip(results, [*fetched.values(), *expected.values()], strict=True):
            np.testing.assert_array_equal(result, value, strict=True)

    with gpus.using(engine):
        check()


def test_a_gpu_explains_a_step_without_compiling_it(stand_in):
    job = classifier()
    with nf.Session(job.graph, device="cuda") as session:
        with mock.patch.object(session._engine.device, "link") as link:
            text = session.explain(job.train)
        assert (link.called, session.get(job.graph.global_step)) == (False, 0)
    assert " on cuda" in text
    assert "matmul add relu" in text


def test_inexact_results_of_random_graphs_do_not_depend_on_fetches():
    @examples(2 if gpus.IS_THOROUGH else 0.3)
    @given(st.data())
    def check(data):
        check_inexact_results(data, "cuda")

    with gpus.using("gpu" if gpus.HAS_DRIVER else "simulator"):
        check()


def test_results_depend_on_neither_fetches_nor_how_runs_are_queued(large):
    job = classifier(rows=40)
    looped, stepped = (nf.Session(job.graph, device="cuda") for _ in range(2))
    looped.loop(job.train, 40)
    for _ in range(40):
        stepped.run([job.loss, job.logits], targets=job.train)
    assert_identical(state_of(looped), state_of(stepped))


def test_random_numbers_and_shuffles_are_the_cpus(either):
    with nf.Graph(seed=5) as graph:
        rows = nf.data.Dataset(np.arange(1000)).shuffle().batch(20).next()
        exact = [rows, *(nf.random.uniform((9,), dtype=dtype) for dtype in FLOATS)]
        normal = nf.random.normal((9,))
    cpu, cuda = sessions(graph)
    for _ in range(2):
        (*ours, drawn), (*theirs, expected) = (s.run([*exact, normal]) for s in (cuda, cpu))
        assert_identical(ours, theirs)
        assert_close(drawn, expected)


def edge_values(dtype):
    if dtype in FLOATS:
        return np.array([np.nan, np.inf, -np.inf, 0, 1, -1, 0.3, -2.5, 7, 3e9, -1e19], dtype)
    if dtype == "bool":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, 0, 1, -1, 2, 7, -7]).astype(dtype)


@pytest.mark.parametrize("dtype", ALL)
def test_scalar_functions_keep_their_dtypes_and_agree_with_the_cpu_at_the_edges(large, dtype):
    """The simulator has NumPy's promotion, and a GPU has Numba's."""
    unary, binary = ["identity"], ["add", "multiply", "maximum", "minimum", "less", "equal"]
    if dtype in NUMBERS:
        unary += ["negative", "abs", "sign", "square", "floor", "ceil"]
        binary += ["subtract", "floor_divide", "remainder"]
    if dtype in FLOATS:
        unary += ["sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "isinf", "isfinite"]
        binary += ["divide", "power"]
    if dtype in BITS:
        unary += ["invert"]
        binary += ["bitwise_and", "bitwise_or", "bitwise_xor"]
    with nf.Graph() as graph:
        a, b = (nf.constant(x.ravel()) for x in np.meshgrid(*[edge_values(dtype)] * 2))
        results = {name: getattr(nf, name)(a) for name in unary}
        results |= {name: getattr(nf, name)(a, b) for name in binary}
        results |= {other: nf.cast(a, other) for other in ALL}
        results |= {"where": nf.where(a < b, a, b), "max": nf.max(b[a.shape[0] // 2 :])}
        results |= {"relu": nf.nn.relu(a)} if dtype in NUMBERS else {}
        results |= {"chain": scalars.chain(a, b)} if dtype in FLOATS else {}
    cpu, cuda = (session.run(results) for session in sessions(graph))
    for name in results:
        np.testing.assert_allclose(cuda[name], cpu[name], 1e-5 * (dtype in FLOATS), err_msg=name)
        assert cpu[name].dtype.kind == "f" or np.array_equal(cuda[name], cpu[name]), name


def test_a_small_models_step_is_two_kernels_and_none_of_it_is_contracted_or_widened(
    compiled, long_queues
):
    job = classifier(64, 32, widths=(64, 64, 10), dropout=0)
    with job.graph:
        gradients = nf.gradients(job.loss, job.model.variables)
    with nf.Session(job.graph, device="cuda") as session:
        session.run(job.train)
        compiled.calls.clear()
        session.loop(job.train, 40)
        assert compiled.calls["kernel"] == 2 * 40
        assert compiled.calls["cuGraphLaunch"] < 20
        before = set(compiled.engine.ptx)
        session.run(gradients)
    new = [ptx for kernel, ptx in compiled.engine.ptx.items() if kernel not in before]
    assert new
    for ptx in new:
        assert not re.search(r"\.f64|\.local|\bcall\b", ptx)
    [(_, expected)] = on_cuda(lambda x: [x * x + x], np.ones(5, "float32"))
    assert "fma" not in list(compiled.engine.ptx.values())[-1]
    assert expected.tolist() == [2] * 5


def test_new_batch_sizes_and_constants_need_no_new_kernel(stand_in):
    job = little()
    with nf.Session(job.graph, device="cuda") as session:
        session.run(job.logits, {job.x: job.features[:2]})
        session.run(job.train)
        stand_in.calls.clear()
        for rows in 3, 5, 7:
            session.run(job.logits, {job.x: job.features[:rows]})
        session.loop(job.train, 3)
    faster = little(rate=0.5)
    nf.Session(faster.graph, device="cuda").run(faster.train)
    assert stand_in.calls["cuModuleLoadData"] == 0


def test_long_sums_are_accurate(large, rng):
    x = rng.random((3, 10**7 if gpus.HAS_DRIVER else 300_001), "float32")
    for actual, _ in on_cuda(lambda x: [nf.sum(x, 1), nf.sum(x.T, 0)], x, dynamic=True):
        np.testing.assert_allclose(actual, x.sum(1, "float64"), 5e-7)


def test_the_gradient_of_a_million_takes_of_one_row_is_accurate(large, graph):
    table = nf.Variable(np.ones((1, 1), "float32"))
    [gradient] = nf.gradients(nf.mean(nf.take(table, np.zeros(10**6, "int64"), 0)), [table])
    np.testing.assert_allclose(nf.Session(graph, device="cuda").run(gradient), 1, 1e-6)


def test_a_deep_product_is_accurate(large):
    x = np.full((10**6, 2), 1e-3, "float32")
    [(actual, _)] = on_cuda(lambda x: [x.T @ x], x, dynamic=True)
    np.testing.assert_allclose(actual, 1, 2e-4)


@pytest.mark.parametrize("depth", [12, 14])
def test_a_deep_product_is_split_in_any_layout(small, all_by_cublas, monkeypatch, rng, depth):
    monkeypatch.setattr(jobs, "MAX_BLAS_DEPTH", 4)
    a, b = (rng.standard_normal(shape, "float32") for shape in [(2, 3, depth), (2, depth, 2)])
    for actual, expected in on_cuda(lambda a, b: [a @ b, nf.tanh(a[0] @ a[1].T)], a, b):
        assert_close(actual, expected)


@pytest.mark.parametrize("shape", [(1100,), (2, 520, 3), (1024, 1)])
def test_sums_in_several_passes(small, rng, shape):
    x = rng.integers(-99, 99, shape)
    axis = int(np.argmax(shape))
    for actual, expected in on_cuda(lambda x: [nf.sum(x, axis), nf.min(x, axis)], x):
        assert_close(actual, expected)


def test_many_rows_share_a_block(large, rng):
    x = rng.standard_normal((5001, 3), "float32")
    for actual, expected in on_cuda(lambda x: [nf.nn.softmax(x @ x[:3].T)], x, dynamic=True):
        assert_close(actual, expected)


def test_a_scatter_adds_in_the_cpus_order(large, rng):
    with nf.Graph() as graph:
        table = nf.Variable(np.zeros((700, 130), "float32"))
        picked = nf.take(table, rng.integers(-5, 700, 900), 0)
        [gradient] = nf.gradients(nf.sum(picked * rng.random((900, 130), "float32")), [table])
    assert_identical(*(session.run([gradient]) for session in sessions(graph)))


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: nf.swapaxes(scalars.call(scalars.COPY, nf.swapaxes(x, -1, -2)), -1, -2),
    "padded": lambda x: nf.concatenate([x, x], -1)[..., 1 : x.shape[-1] + 1],
    "reversed": lambda x: x[..., ::-1, :],
    "batch reversed": lambda x: x[::-1],
    "repeated": lambda x: nf.broadcast_to(x[..., :1, :], x.shape),
}


def test_cublas_gets_every_layout_of_a_product(small, all_by_cublas, rng):
    @examples(3)
    @given(
        st.sampled_from(FLOATS),
        st.tuples(*[st.sampled_from([3, 1, 4])] * 3),
        st.tuples(*[st.sampled_from([(), (2,), (1, 2), (3, 1), (3, 2)])] * 2),
        st.tuples(*[st.sampled_from(sorted(LAYOUTS))] * 2),
    )
    def check(dtype, sizes, batches, layouts):
        def products(a, b):
            product = LAYOUTS[layouts[0]](a) @ LAYOUTS[layouts[1]](b)
            return [product, product > 0][sizes[0] == 4 :]

        a, b = (rng.standard_normal((*batches[i], *sizes[i : i + 2]), dtype) for i in range(2))
        for actual, expected in on_cuda(products, a, b):
            assert_close(actual, expected)

    check()
    assert not small or min(small.calls[f"cublas{x}gemmStridedBatched"] for x in "SD")


def test_tf32_is_used_only_when_asked_for(large, rng):
    a = rng.standard_normal((256, 256), "float32")
    with nf.Graph() as graph:
        product = nf.constant(a) @ a
    errors = []
    for device in "cuda", "cuda:0+tf32":
        assert not large or not large.calls["cublasSetMathMode"]
        errors.append(
            abs(nf.Session(graph, device=device).run(product) - a.astype(float) @ a).max()
        )
    assert errors[0] < 2e-4
    assert errors[1] < 0.2
    assert not large or large.calls["math mode 3"]


def test_a_bad_index_in_the_middle_of_a_queue_changes_nothing(either, long_queues, all_by_cublas):
    labels = np.array([0, 1] * 7 + [9, 5] + [0, 1] * 4)
    with nf.Graph(seed=0) as graph:
        x, y = nf.data.Dataset((np.ones((24, 2), "float32"), labels)).batch(2).next()
        loss = nf.mean(nf.nn.softmax_cross_entropy(nf.nn.Dense(2)(x), y, name="entropy"))
        train = nf.optimizers.SGD(0.1, 0.9).minimize(loss)
    cpu, cuda = sessions(graph)
    cpu.loop(train, 7)
    for _ in range(2):
        with pytest.raises(nf.errors.InvalidArgumentError, match=r"entropy.*label 5.*2 classes"):
            cuda.loop(train)
        assert_same_state(cpu, cuda)
    feeds = {x: np.ones((1, 2)), y: [7]}
    with pytest.raises(nf.errors.InvalidArgumentError, match="label 7"):
        cuda.run(train, feeds)
    cuda.run(train, feeds | {y: [1]})
    assert cuda.get(graph.global_step) == 8


def test_a_nan_guard_stops_or_skips_and_changes_nothing(small, long_queues):
    features = np.ones((12, 2), "float32")
    features[7] = np.inf
    with nf.Graph(seed=0) as graph:
        x = (data := nf.data.Dataset(features).batch(2)).next()
        train = nf.optimizers.Adam(0.1).minimize(nf.mean(nf.nn.Dense(2)(x) ** 2, name="loss"))
    cpu = nf.Session(graph)
    cpu.loop(train, 3)
    with nf.MonitoredSession(graph, [nf.hooks.NanGuard()], device="cuda") as cuda:
        with pytest.raises(nf.errors.NonFiniteError, match=r"'loss'.* at step 4"):
            cuda.loop(train)
        assert_same_state(cpu, cuda)
    cpu.skip(data)
    with nf.MonitoredSession(graph, [nf.hooks.NanGuard(skip=True)], device="cuda") as cuda:
        assert cuda.loop(train) == 3 + cpu.loop(train) == 5
        assert_same_state(cpu, cuda)


@pytest.mark.parametrize("products", [2**23, 0])
def test_gradient_accumulation_follows_the_cpu(small, long_queues, monkeypatch, products, rng):
    monkeypatch.setattr(jobs, "MAX_OWN_PRODUCTS", products)
    with nf.Graph(seed=0) as graph:
        x = nf.data.Dataset(rng.random((9, 2), "float32")).shuffle().repeat(2).batch(2).next()
        optimizer = nf.optimizers.Accumulate(nf.optimizers.Adam(0.1), 3)
        train = optimizer.minimize(nf.mean(nf.nn.Dense(2)(x) ** 2))
    cpu, cuda = sessions(graph)
    assert cuda.loop(train, 2) == cpu.loop(train, 2) == 2
    assert_same_state(cpu, cuda)
    if small and not products:  # Both branches use one product for the weights' gradient.
        small.calls.clear()
        cuda.run(train)
        assert small.calls["gemm"] == 2
    assert cuda.loop(train) == cpu.loop(train) == 2
    assert_same_state(cpu, cuda)


def test_hooks_fire_on_their_steps_and_a_checkpoint_moves_between_devices(small, tmp_path):
    job, steps = little(), []

    class Note(nf.hooks.TriggeredHook):
        def on_trigger(self, step, elapsed, run_result, session):
            steps.append(step)

    for device, last in ("cuda", 4), ("cpu", 5), ("cuda", 7):
        saver = nf.hooks.CheckpointSaver(tmp_path, nf.hooks.StepHookTrigger(99))
        hooks = [Note(nf.hooks.StepHookTrigger(3)), saver, nf.hooks.StopAtStep(last)]
        with nf.MonitoredSession(job.graph, hooks, device=device) as session:
            session.loop(job.train)
            if last == 7:
                (cpu := nf.Session(job.graph)).loop(job.train, 7)
                assert_same_state(cpu, session)
    assert steps == [3, 4, 5, 6, 7]


def test_the_device_stops_a_queue_at_its_limit(small, long_queues):
    with nf.Graph() as graph:
        stride = graph.global_step.assign_add(3)
    with nf.MonitoredSession(graph, [nf.hooks.StopAtStep(100)], device="cuda") as session:
        assert session.loop(stride) == 34
        assert session.get(graph.global_step) == 102


def test_the_device_refuses_a_run_that_was_queued_for_other_sizes(small, long_queues):
    with nf.Graph() as graph:
        rows = nf.data.Dataset(np.arange(5)).repeat().batch(2).next()
        total = nf.Variable(0)
        add = total.assign_add(nf.sum(rows))
    session = nf.Session(graph, device="cuda")
    session.loop(add, 3)

    def stubborn(self, position, count, stretches=BatchSizeForecast.stretches):
        yield *next(stretches(self, position, count))[:2], count

    with mock.patch.object(BatchSizeForecast, "stretches", stubborn):
        assert session.loop(add, 30) == 30
    assert session.get(total) == 11 * 10


@pytest.mark.parametrize(("rows", "changed"), [(100, slice(2, 3)), (10**5, slice(None))])
def test_a_change_to_a_datasets_array_reaches_the_gpu(small, graph, rows, changed):
    array = np.arange(rows)
    batch = nf.data.Dataset(array).batch(2).next()
    with nf.Session(graph, device="cuda") as session:
        assert session.run(batch).tolist() == [0, 1]
        array[changed] *= -1
        assert session.run(batch).tolist() == array[2:4].tolist()


def test_a_long_wait_for_the_compiler_is_explained(stand_in, graph, monkeypatch, capsys):
    monkeypatch.setenv("NUMFLOW_PROGRESS", "1")
    monkeypatch.setattr(compile_progress, "PATIENCE_SECONDS", 0)
    nf.Session(graph, device="cuda").run(nf.constant([1, 2]) + 1)
    assert capsys.readouterr().err == "numflow: compiling kernels, 0 of 2 done\n"


def test_a_cycle_over_two_datasets_follows_the_cpu(small, long_queues):
    with nf.Graph(seed=1) as graph:
        first, second = (nf.data.Dataset(np.arange(n)).shuffle().repeat().batch(2) for n in (5, 3))
        state = nf.Variable(1)
        d = state.assign(state * 3 % 1009 + nf.sum(first.next()))
        g = state.assign(state * 5 % 1013 + nf.sum(first.next()) * nf.sum(second.next()))
        cycle = nf.cycle(d, d, nf.group(g, graph.global_step.assign_add(1)))
    cpu, cuda = sessions(graph)
    assert cuda.loop(cycle, 9) == cpu.loop(cycle, 9) == 9
    assert_same_state(cpu, cuda)


def test_little_work_is_queued_at_once(large):
    with nf.Graph() as graph:
        w = nf.Variable(np.zeros(2**24 if gpus.HAS_DRIVER else 2**13, "float32"))
        step = w.assign(nf.sin(w + 1))
    session, seconds = nf.Session(graph, device="cuda"), []
    device = session._engine.device

    def timed(*arguments, replay=device.replay):
        start = time.perf_counter() if gpus.HAS_DRIVER else time.thread_time()
        words = replay(*arguments)
        seconds.append((time.perf_counter() if gpus.HAS_DRIVER else time.thread_time()) - start)
        if len(seconds) == 12:
            session.request_stop()
        return words

    with mock.patch.object(device, "replay", timed):
        steps = session.loop(step)
    assert max(seconds) < 0.1
    assert steps > 2 * len(seconds)


@pytest.mark.parametrize("call", ["cuLaunchKernel", "cuGraphLaunch", "cuMemcpyDtoHAsync"])
def test_ctrl_c_leaves_whole_steps_and_a_usable_session(small, all_by_cublas, call):
    job = little(rows=6, dropout=0)
    cpu, cuda = sessions(job.graph)
    calls = itertools.count()

    def interrupted(name, *arguments, real=driver._call):
        if name == call and next(calls) == 2:
            raise KeyboardInterrupt
        return real(name, *arguments)

    with mock.patch.object(driver, "_call", interrupted), pytest.raises(KeyboardInterrupt):
        cuda.loop(job.train)
    done = cuda._engine.step
    cuda.loop(job.train, 2)
    cpu.loop(job.train, done + 2)
    assert_same_state(cpu, cuda)


@pytest.mark.parametrize(
    ("machine", "kind"),
    [(AccumulatorMachine, nf.Accumulator), (SparseAccumulatorMachine, nf.SparseAccumulator)],
)
def test_accumulators_keep_the_rules(either, machine, kind):
    run_state_machine_as_test(
        lambda: machine(functools.partial(kind, device="cuda")),
        settings=settings(stateful_step_count=50 if gpus.IS_THOROUGH else 12),
    )


def test_an_accumulator_rounds_each_product(compiled):
    nf.Accumulator("float32", device="cuda").apply_grad([1, 2])
    nf.SparseAccumulator("float32", device="cuda").apply_grad([0], [1])
    texts = [ptx for kernel, ptx in compiled.engine.ptx.items() if "import add" in kernel.text]
    assert len(texts) >= 2
    assert all("mul.rn" in ptx and "fma" not in ptx for ptx in texts)


def test_an_accumulator_in_a_graph_works_on_the_sessions_gpu(small, graph):
    w = nf.Variable(np.ones(3, "float32"))
    accumulator = nf.ConditionalAccumulator("float32", (3,))
    gives = [accumulator.apply_grad(w * factor) for factor in (2, 4)]
    update = w.assign(accumulator.take_grad(2, after=gives))
    with nf.Session(graph, device="cuda") as session:
        assert session.run(update).tolist() == [3, 3, 3]


@pytest.mark.parametrize("dtype", FLOATS)
def test_large_accumulators_give_the_cpus_bits(large, rng, dtype):
    gradients = rng.standard_normal((3, 700, 41), dtype)
    indices, results = rng.integers(0, 900, (3, 700)), []
    for device in "cpu", "cuda":
        dense, sparse = (
            kind(dtype, device=device) for kind in (nf.Accumulator, nf.SparseAccumulator)
        )
        for rows, gradient, weight in zip(indices, gradients, (0.3, 1, 7), strict=True):
            dense.apply_grad(gradient, weight=weight)
            sparse.apply_grad(rows, gradient, weight=weight)
        results.append([dense.take_grad(3), sparse.take_grad(3).values])
    assert_identical(*results)
