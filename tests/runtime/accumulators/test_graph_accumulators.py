"""Accumulators as ops: runs that are cut, wait, and share state through containers."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis.stateful import run_state_machine_as_test
from recorded import DENSE, SPARSE, play
from support import assert_identical, classifier, examples, state_of

import numflow as nf
from numflow.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    NonFiniteError,
)
from numflow.testing import AccumulatorMachine


class ThroughOps:
    """An accumulator on arrays, made of a session that runs an op for each call."""

    def __init__(self, kind, dtype, shape, reduction_type):
        with nf.Graph() as graph:
            self.ops = kind(dtype, shape, reduction_type=reduction_type)
        self.session = nf.Session(graph)

    def apply_grad(self, *gradient, **options):
        feeds = {}

        def fed(value):
            if not isinstance(value, np.ndarray) or value.dtype.name not in ("float32", "float64"):
                return value
            with self.session.graph:
                feeds[x := nf.placeholder(value.dtype, [None] * value.ndim)] = value
            return x

        return bool(self.session.run(self.ops.apply_grad(*map(fed, gradient), **options), feeds))

    @property
    def global_step(self):
        return self.session.run(self.ops.global_step)

    def __getattr__(self, name):
        return lambda *a, **k: self.session.run(getattr(self.ops, name)(*a, **k))


@pytest.mark.parametrize(
    ("kind", "cases"),
    [(nf.ConditionalAccumulator, DENSE), (nf.SparseConditionalAccumulator, SPARSE)],
)
def test_the_recorded_cases(kind, cases):
    played = [case for case in cases if case["dtype"] != "float16"]
    for case in played:
        play(
            case,
            lambda dtype, shape, reduction_type: ThroughOps(kind, dtype, shape, reduction_type),
        )
    assert len(played) > 30


def test_the_state_machine_with_checkpoints(tmp_path):
    def factory(dtype, shape, reduction_type):
        if np.dtype(dtype) == np.float16:
            return nf.Accumulator(dtype, shape, reduction_type=reduction_type)
        return ThroughOps(nf.ConditionalAccumulator, dtype, shape, reduction_type)

    def restore(old):
        if isinstance(old, ThroughOps):
            old.session.save(tmp_path / "saved")
            old.session = nf.Session(old.session.graph)
            old.session.restore(tmp_path / "saved")
        return old

    run_state_machine_as_test(
        lambda: AccumulatorMachine(factory, restore=restore), settings=examples(1)
    )


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads
        nf.reset_containers(["", "a", "b"])


def until_waiting(session, accumulator, waits=1):
    held, deadline = session.run(accumulator.handle), time.monotonic() + 30
    while len(held._waits) < waits:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def through_accumulators(job, every):
    """An op for each micro-batch, and one for the update."""
    optimizer, applies, means = nf.optimizers.SGD(0.1), [], []
    with job.graph:
        for gradient, w in optimizer.compute_gradients(job.loss):
            total = nf.ConditionalAccumulator("float32", w.shape)
            applies.append(total.apply_grad(gradient, total.global_step, nf.shape(job.x)[0]))
            means.append((total.take_grad(every), w))
    return nf.group(applies), optimizer.apply_gradients(means)


def test_training_through_them_matches_accumulate_and_an_evaluation_uses_no_data():
    job, twin = classifier(), classifier()
    add, update = through_accumulators(job, 3)
    with nf.Session(job.graph) as session, nf.Session(twin.graph) as other:
        assert session.loop(nf.cycle(add, add, add, update), 2) == 2
        for _ in range(2):
            session.run(job.loss)
            session.run(add)
        loss, _, _ = session.run([job.loss, add, update])  # The take comes after the applies.
        assert session.get(["global_step", "numflow/counters/dataset"]) == [3, 9]
        train = nf.optimizers.Accumulate(nf.optimizers.SGD(0.1), 3).minimize(twin.loss)
        other.loop(train, 2)
        losses = [other.run(twin.loss, targets=train) for _ in range(3)]
        assert loss == pytest.approx(losses[-1], rel=1e-5)
        for ours, theirs in zip(job.model.variables, twin.model.variables, strict=True):
            np.testing.assert_allclose(session.get(ours), other.get(theirs), atol=1e-6)


def test_a_waiting_run_blocks_no_other_and_then_reads_the_variables_as_they_are(graph, pool):
    total, w, x = (
        nf.ConditionalAccumulator("float32"),
        nf.Variable(1.0),
        nf.data.Dataset(np.arange(9)).next(),
    )
    add = total.apply_grad(x.astype("float32"), total.global_step)
    update = w.assign(w + total.take_grad(2, after=add) + 100 * x.astype("float32"))
    with nf.MonitoredSession(graph) as session:
        session.run(add)
        session.run(total.take_grad(1))
        waiting = pool.submit(session.run, [w, update])
        until_waiting(session, total)
        session.set({w: 10})
        session.run(add)  # It gets a batch of its own.
        assert waiting.result() == [1, 10 + (1 + 2) / 2 + 100]


def test_a_timeout_changes_no_variable_or_position_and_loses_no_gradient():
    job = classifier()
    add, update = through_accumulators(job, 2)
    with nf.Session(job.graph) as session:
        before = state_of(session)
        with pytest.raises(DeadlineExceededError, match="1 arrived, 2 needed, 0 dropped") as info:
            session.run([add, update], options=nf.RunOptions(timeout_in_ms=20))
        assert "test_graph_accumulators.py" in str(info.value)
        assert_identical(state_of(session), before)
        session.run([add, update])
        assert session.get("global_step") == 1


def test_closing_stopping_and_ctrl_c_end_only_their_own_waits(graph, pool):
    total = nf.ConditionalAccumulator("float32", shared_name="total")
    take, (a, b, c) = total.take_grad(2), (nf.Session(graph) for _ in range(3))
    c.run(total.apply_grad(4))
    closed, stopped = pool.submit(a.run, take), pool.submit(b.loop, take)
    until_waiting(c, total, 2)
    a.close()
    b.request_stop()
    assert isinstance(closed.exception(), CancelledError)
    assert stopped.result() == 0

    def interrupt():
        until_waiting(b, total)
        time.sleep(0.1)  # Python misses a signal that comes just as a thread begins to block.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt) and c.run(take, options=nf.RunOptions(timeout_in_ms=60_000))
    assert c.run(take, targets=total.apply_grad(6)) == 5


def test_containers_share_and_reset(graph, pool):
    names = [("a", "x"), ("a", "x"), ("b", "x"), ("a", None)]
    a, same, b, own = (
        nf.ConditionalAccumulator("float32", container=c, shared_name=n) for c, n in names
    )
    with nf.Session(graph) as first:
        first.run([total.apply_grad(1) for total in (a, b, own)])
    with nf.Session(graph) as session:
        counts = [total.num_accumulated() for total in (same, b, own)]
        assert session.run(counts) == [1, 1, 0]
        assert session.run(a.handle) is session.run(same.handle)
        assert session.run(a.operation) is None
        waiting = pool.submit(session.run, a.take_grad(2))
        until_waiting(session, a)
        nf.reset_containers(["a"])
        assert isinstance(waiting.exception(), CancelledError)
        assert session.run(counts) == [0, 1, 0]


@pytest.mark.usefixtures("pool")
def test_a_mismatch_in_sharing_is_an_error(graph):
    session, dense = nf.Session(graph), nf.ConditionalAccumulator
    session.run(dense("float32", [2], shared_name="x").operation)
    for other in (
        dense("float64", [2], shared_name="x"),
        dense("float32", [3], shared_name="x"),
        dense("float32", [2], shared_name="x", reduction_type="SUM"),
        nf.SparseConditionalAccumulator("float32", [2], shared_name="x"),
    ):
        with pytest.raises(
            InvalidArgumentError, match=r"is a MEAN Accumulator of float32\[2\], but"
        ):
            session.run(other.num_accumulated())


def test_ops_work_on_a_sparse_take_and_mistakes_are_named(graph):
    rows = nf.SparseConditionalAccumulator("float32", [5, None])
    add = rows.apply_grad([3, 1, 3], nf.ones([3, 2]) * 2)
    taken, unknown = rows.take_grad(1), nf.ConditionalAccumulator("float32")
    take = unknown.take_grad(1)
    with nf.Session(graph) as session:
        assert session.run(nf.sum(taken.values, axis=1) * taken.indices, targets=add).tolist() == [
            4,
            24,
        ]
        with pytest.raises(InvalidArgumentError, match=r"gave \[2\]; declare its shape"):
            session.run(take + 1, targets=unknown.apply_grad([1, 2]))
        with pytest.raises(InvalidArgumentError, match="ops cannot work on it"):
            session.run(rows.handle + 1)
    with pytest.raises(InvalidArgumentError, match=r"has the shape \[3\], not \[2\]"):
        nf.ConditionalAccumulator("float32", [2]).apply_grad(nf.ones([3]))
    with pytest.raises(InvalidArgumentError, match=r"local_step .* a scalar of int64"):
        unknown.apply_grad(1, nf.ones([]))


def test_a_last_firing_never_waits_and_a_failed_check_comes_before_the_apply(graph):
    total, x = nf.ConditionalAccumulator("float32"), nf.placeholder("float32", [])
    add = total.apply_grad(x, total.global_step, after=nf.check(x != 0, "x is 0"))
    take = total.take_grad(1, after=add)
    train = nf.optimizers.SGD(1).apply_gradients([(take, nf.Variable(0.0))])
    seen = []
    logger = nf.hooks.TensorLogger(
        {"g": take, "n": total.global_step}, nf.hooks.StepHookTrigger(2), formatter=seen.append
    )
    with nf.MonitoredSession(graph, [logger, nf.hooks.NanGuard()]) as session:
        with pytest.raises(InvalidArgumentError, match="x is 0"):
            session.run(train, {x: 0})
        assert session.run(total.num_accumulated()) == 0
        session.loop(train, 3, {x: 5})
    assert seen == [{"g": 5, "n": 1}, {"g": 5, "n": 3}]
    with (
        pytest.raises(NonFiniteError),
        nf.MonitoredSession(graph, [nf.hooks.NanGuard()]) as session,
    ):
        session.run(train, {x: np.inf})


def test_a_saver_keeps_held_gradients(graph, tmp_path):
    rows = nf.SparseConditionalAccumulator("float64")
    for value in 1, 3:
        saver = nf.hooks.CheckpointSaver(tmp_path, nf.hooks.NoHookTrigger())
        with nf.MonitoredSession(graph, [saver]) as session:
            session.run(rows.apply_grad([7], [value]))
    with nf.Session(graph) as session:
        session.restore(tmp_path)
        assert session.run(rows.take_grad(2, timeout=0).values).tolist() == [2]


def test_a_gradient_with_no_step_counts_for_the_current_one(graph):
    dense, sparse = nf.ConditionalAccumulator("float32"), nf.SparseConditionalAccumulator("float32")
    applies = [dense.apply_grad(2.0), sparse.apply_grad([1], [3.0])]
    takes = [dense.take_grad(1, 0), sparse.take_grad(1, 0).values]
    with nf.Session(graph) as session:
        for _ in range(3):
            assert session.run(applies) == [True, True]
            assert session.run(takes) == [2, 3]
        assert not session.run(dense.apply_grad(2.0, local_step=0))
