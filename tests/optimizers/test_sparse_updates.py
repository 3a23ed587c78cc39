"""Row-wise gradients and updates, alone and under the wrappers and the guard."""

import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close, assert_identical, calls_of, plan_for, run_poisoned, state_of

import numflow as nf
from numflow.errors import InvalidArgumentError, NonFiniteError
from numflow.optimizers import SGD, Accumulate, Adagrad, Adam, AdamW, Lion, RMSProp, SyncReplicas

ROWS = 40
RULES = {
    "sgd": lambda: SGD(0.1),
    "momentum": lambda: SGD(0.1, 0.9),
    "adam": lambda: Adam(0.1),
    "adamw": lambda: AdamW(0.1, clip_norm=0.1),
    "rmsprop": lambda: RMSProp(0.1, momentum=0.5, centered=True),
    "adagrad": lambda: Adagrad(0.1),
    "lion": lambda: Lion(0.1),
}
IDS = np.random.default_rng(0).integers(0, 25, (50, 2))


def job(make_optimizer, *, sparse=True, rows=ROWS, batch=None):
    """Looks one table up twice, and has a dense variable too. Without `batch`, `ids` is fed."""
    with nf.Graph(seed=0) as graph:
        if batch:
            ids = nf.data.Dataset(IDS).shuffle().repeat(2).batch(batch).next()
        else:
            ids = nf.placeholder("int64", [None, 2])
        normal = nf.nn.initializers.normal(1.0)
        table = nf.nn.Embedding(rows, 3, sparse=sparse, weight_initializer=normal)
        gain = nf.Variable(1.0, "gain")
        errors = nf.sum(table(ids[:, 0]) * table(ids[:, 1]), -1) * gain - 1
        loss = nf.mean(nf.square(errors))
        optimizer = make_optimizer()
        train = optimizer.minimize(loss)
    weights = table.weights
    return SimpleNamespace(**locals())


def trained(j, batches, threads=None):
    with nf.Session(j.graph, threads=threads) as session:
        for batch in batches:
            run_poisoned(session, None, {j.ids: batch}, j.train)
        return session.get([j.weights, j.gain])


def assert_all_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, ulps=256)


def test_the_gradient_is_the_dense_ones_rows_and_feeds_the_sparse_accumulators():
    j = job(RULES["sgd"])
    [(gradient, _)] = j.optimizer.compute_gradients(j.loss, [j.weights])
    assert isinstance(gradient, nf.IndexedSlices)
    with j.graph:
        in_graph = nf.SparseConditionalAccumulator("float32", reduction_type="SUM")
        taken = in_graph.take_grad(1, after=in_graph.apply_grad(*gradient))
    with nf.Session(j.graph) as session:
        fetches = [gradient, taken, *nf.gradients(j.loss, [j.weights])]
        rows, by_graph, dense = session.run(fetches, {j.ids: IDS})
    on_arrays = nf.SparseAccumulator("float32", (ROWS, 3), reduction_type="SUM")
    on_arrays.apply_grad(*rows)
    for total in by_graph, on_arrays.take_grad(1):
        assert list(total.indices) == list(np.unique(IDS))
        assert_close(total.values, dense[total.indices])


@pytest.mark.parametrize("name", RULES)
def test_on_the_same_rows_each_step_it_equals_the_dense_update_and_leaves_the_others(name):
    start = trained(job(RULES[name]), [])[0]
    sparse, dense = (trained(job(RULES[name], sparse=s), [IDS] * 3) for s in (True, False))
    is_named = np.isin(np.arange(ROWS), IDS)
    assert_all_close([sparse[0][is_named], sparse[1]], [dense[0][is_named], dense[1]])
    assert_identical([sparse[0][~is_named]], [start[~is_named]])
    assert (sparse[0] != start)[is_named].all()


def test_a_row_that_is_not_named_keeps_its_state():
    j = job(RULES["adam"])
    with nf.Session(j.graph) as session:
        session.run(j.train, {j.ids: [[0, 1]]})
        before = session.get([j.weights, "adam/embedding/weights/m"])
        session.run(j.train, {j.ids: [[2, 3]]})
        after = session.get([j.weights, "adam/embedding/weights/m"])
    assert_identical([x[:2] for x in after], [x[:2] for x in before])
    assert after[1][:4].all()


@pytest.mark.parametrize("wrap", [lambda rule: rule, lambda rule: Accumulate(rule, 3)])
@pytest.mark.parametrize("name", RULES)
def test_no_call_walks_a_million_rows(name, wrap):
    j = job(lambda: wrap(RULES[name]()), rows=10**6)
    calls = calls_of(plan_for(j.train, feeds=[j.ids]))
    large = [c for c in calls if math.prod(filter(None, c.node.shape)) >= 10**6]
    assert {call.node.op.name for call in large} == {"put"}


@pytest.mark.parametrize("name", ["adamw", "adagrad"])
@pytest.mark.parametrize("rows", [25, 5000])
def test_accumulating_equals_the_joined_batches(name, rows):
    parts = np.split(IDS, [2, 20, 21, 30, 31])  # Two windows, whose rows differ.
    joined = trained(job(RULES[name], rows=rows), [IDS[:21], IDS[21:]])
    assert_all_close(trained(job(lambda: Accumulate(RULES[name](), 3), rows=rows), parts), joined)


def test_a_flush_applies_the_rows_held_and_an_empty_one_does_nothing():
    j = job(lambda: Accumulate(RULES["adamw"](), 5))
    with nf.Session(j.graph) as session:
        for batch in IDS[:3], IDS[3:10], None, None, IDS[10:12], None:
            session.run(*((j.optimizer.flush,) if batch is None else (j.train, {j.ids: batch})))
        assert session.get(j.graph.global_step) == 2
        actual = session.get([j.weights, j.gain])
    assert_all_close(actual, trained(job(RULES["adamw"]), [IDS[:10], IDS[10:12]]))


def test_a_native_loop_equals_the_dense_one_and_resumes_in_mid_window(tmp_path):
    def make(sparse):
        return job(lambda: Accumulate(RULES["adagrad"](), 3), sparse=sparse, batch=8)

    j, dense = make(True), make(False)
    with nf.Session(dense.graph) as session:
        assert session.loop(dense.train) == 5
        expected = session.get(dense.weights)
    with nf.Session(j.graph, threads=1) as session:
        for _ in range(5):
            session.run(j.train)
        session.save(tmp_path / "saved")
        session.loop(j.train)
        assert_close(session.get(j.weights), expected, ulps=256)
        unbroken = state_of(session)
    with nf.Session(j.graph, threads=2) as session:
        session.restore(tmp_path / "saved")
        session.loop(j.train)
        assert_identical(state_of(session), unbroken)


def test_threads_that_share_wide_rows_change_no_bit(graph, rng):
    table = nf.nn.Embedding(300, 512, sparse=True)
    train = Adam(0.1).minimize(nf.sum(nf.square(table(rng.integers(0, 300, 1000)))))
    states = []
    for threads in 1, 3:
        with nf.Session(graph, threads=threads) as session:
            session.loop(train, 2)
            states.append(state_of(session))
    assert_identical(*states)


def test_replicas_equal_the_joined_batches():
    shares = [[IDS[:3], IDS[30:40]], [IDS[3:30], IDS[40:]]]
    jobs = [job(lambda: SyncReplicas(RULES["adamw"](), 2, 2)) for _ in shares]

    def work(j, session, batches):
        for batch in batches:
            session.run(j.train, {j.ids: batch})
        return session.get([j.weights, j.gain])

    with (
        nf.Session(jobs[0].graph) as a,
        nf.Session(jobs[1].graph) as b,
        ThreadPoolExecutor() as pool,
    ):
        first, second = pool.map(work, jobs, [a, b], shares)
    assert_identical(first, second)
    assert_all_close(first, trained(job(RULES["adamw"]), [IDS[:30], IDS[30:]]))


@pytest.mark.parametrize("wrap", [lambda rule: rule, lambda rule: Accumulate(rule, 2)])
def test_the_guard_names_a_bad_row_and_nothing_changes(graph, wrap):
    table, scale = nf.nn.Embedding(ROWS, 3, sparse=True), nf.placeholder("float32", [])
    rows = table([1, 5, 1])
    gradient = nf.IndexedSlices([1, 5, 1], rows * scale, None)
    train = wrap(Adam(0.1)).apply_gradients([(gradient, table.weights)])
    with nf.MonitoredSession(graph, [nf.hooks.NanGuard()]) as session:
        for _ in range(2):
            session.run(train, {scale: 1})
            before = state_of(session)
            with pytest.raises(NonFiniteError, match="gradient of 'embedding/weights'"):
                session.run(train, {scale: np.inf})
            assert_identical(state_of(session), before)


@pytest.mark.parametrize("bad", [-1, ROWS])
def test_a_bad_id_or_index_fails_the_run_and_changes_nothing(bad):
    j = job(RULES["adam"])
    with j.graph:
        direct = SGD(1).apply_gradients(
            [(nf.IndexedSlices([0, bad], np.ones((2, 3)), None), j.weights)]
        )
    with nf.Session(j.graph) as session:
        before = state_of(session)
        with pytest.raises(InvalidArgumentError, match=f"id {bad}, .* for {ROWS} rows"):
            session.run(j.train, {j.ids: [[0, bad]]})
        with pytest.raises(InvalidArgumentError, match=f"index {bad}, .* for {ROWS} rows"):
            session.run(direct)
        assert_identical(state_of(session), before)


def test_an_empty_batch_changes_no_row():
    j = job(RULES["adam"])
    assert_identical(trained(j, [IDS[:0]])[:1], trained(j, [])[:1])


def test_slices_that_do_not_fit_are_refused(graph):
    w = nf.Variable(np.zeros((5, 3), "float32"))
    for indices, shape in ([0.5], (1, 3)), ([[0]], (1, 3)), ([0], (2, 3)), ([0], (1, 4)), ([0], 1):
        with pytest.raises(InvalidArgumentError, match=r"vector of integers|not rows of"):
            SGD(1).apply_gradients([(nf.IndexedSlices(indices, np.ones(shape), None), w)])


def test_a_tied_table_has_a_dense_gradient(graph):
    table = nf.nn.Embedding(5, 3, sparse=True)
    [(gradient, _)] = SGD(1).compute_gradients(nf.sum(table([1]) @ table.weights.T))
    assert gradient.shape == (5, 3)


def test_another_write_to_the_table_is_refused():
    j = job(RULES["sgd"])
    with nf.Session(j.graph) as session, pytest.raises(InvalidArgumentError, match="written twice"):
        session.run([j.train, j.weights.assign_add(1)], {j.ids: IDS})


def test_a_micro_batch_weighs_its_examples_and_not_its_lookups(graph):
    ids, table = nf.placeholder("int64", (None, None)), nf.nn.Embedding(6, 2, sparse=True)
    loss = nf.mean(nf.sum(nf.mean(table(ids), 1), 1))
    train = nf.optimizers.Accumulate(nf.optimizers.SGD(1.0), 2).minimize(loss)
    with nf.Session(graph) as session:
        before = session.get(table.weights)
        for batch in np.zeros((2, 1), int), np.ones((2, 9), int):
            session.run(train, {ids: batch})
        np.testing.assert_allclose((before - session.get(table.weights))[:2], 0.5, rtol=1e-5)


def test_a_lookup_inside_a_scan_is_warned_of(graph):
    table = nf.nn.Embedding(6, 2, sparse=True)
    _, rows = nf.scan(lambda carry, i: (carry, table(i)), 0.0, nf.constant([1, 2]))
    with pytest.warns(UserWarning, match="inside a scan"):
        nf.optimizers.SGD(1.0).minimize(nf.sum(rows))
