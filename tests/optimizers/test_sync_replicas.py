"""Synchronous training on worker threads."""

import contextlib
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_identical

import numflow as nf
from numflow.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NonFiniteError,
    OutOfRangeError,
)
from numflow.hooks import StepHookTrigger, StopAtStep
from numflow.optimizers import SGD, Adam, SyncReplicas
from numflow.runtime.session import engine_of

FEATURES = np.random.default_rng(0).standard_normal((100, 8), np.float32)
LABELS = FEATURES[:, :3].argmax(1)


def build(optimizer, data=None, seed=0):
    data = data or nf.data.Dataset((FEATURES, LABELS)).shuffle().repeat().batch(16)
    with nf.Graph(seed=seed) as graph:
        x, y = data.next()
        model = nf.nn.Sequential(nf.nn.Dense(16), nf.nn.relu, nf.nn.Dense(3))
        loss = nf.mean(nf.nn.softmax_cross_entropy(model(x), y))
        train = optimizer.minimize(loss)
    return SimpleNamespace(**locals())


@contextlib.contextmanager
def team(jobs, hooks=lambda i: []):
    """Yields the sessions, and a function that starts a call on a thread."""
    with ThreadPoolExecutor(len(jobs)) as pool, contextlib.ExitStack() as stack:
        sessions = [
            nf.MonitoredSession(job.graph, hooks(i), threads=1) for i, job in enumerate(jobs)
        ]
        yield [stack.enter_context(session) for session in sessions], pool.submit


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def group_of(session):
    return engine_of(session).resources["sync_replicas"].group


def test_workers_with_unequal_batches_make_the_updates_of_the_joined_batch():
    rows = nf.data.Dataset((FEATURES, LABELS)).repeat(3)  # Its last batch is 10 rows: 4, 3 and 3.
    jobs = [
        build(SyncReplicas(Adam(0.01, clip_norm=0.5), 3, 3), rows.shard(i, 3).batch(10), seed=i)
        for i in range(3)
    ]
    with team(jobs) as (sessions, start):
        loops = [start(s.loop, job.train) for s, job in zip(sessions, jobs, strict=True)]
        assert [loop.result() for loop in loops] == [12] * 3
        results = [s.get(job.graph.variables) for s, job in zip(sessions, jobs, strict=True)]
    assert_identical(results[0], results[1])
    assert_identical(results[0], results[2])
    alone = build(Adam(0.01, clip_norm=0.5), rows.batch(30))
    with nf.Session(alone.graph) as session:
        session.loop(alone.train)
        for ours, theirs in zip(results[0], session.get(alone.graph.variables), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_straggler_holds_nobody_up_and_all_of_its_gradients_are_dropped():
    job, may_go_on, reports = build(SyncReplicas(SGD(0.1), 2, 3)), threading.Event(), []

    class Slow(nf.hooks.Hook):
        def before_session_run(self):
            assert may_go_on.wait(60)

        def on_metrics(self, metrics):
            reports.append(metrics)

    def hooks(i):
        return [Slow(), nf.hooks.ReplicaLogger(StepHookTrigger(5))] if i == 0 else []

    with team([job] * 3, hooks) as (sessions, start):
        slow, *fast = (start(session.loop, job.train, 20) for session in sessions)
        assert [loop.result() for loop in fast] == [20, 20]
        before = sessions[1].get(job.graph.variables)
        may_go_on.set()
        assert slow.result() == 20
        assert_identical(sessions[0].get(job.graph.variables), before)
    assert reports == [
        {"gradients_accepted": 40, "gradients_dropped": 1, "own_gradients_dropped": 1}
    ]


def test_many_workers_with_backups_stop_together_and_count_every_gradient():
    job = build(SyncReplicas(SGD(0.1), 3, 5))

    def work(session):
        with session:
            runs = 0
            while not session.should_stop:
                runs += session.run(job.train) is None
            return runs, session.get(job.graph.variables)

    with team([job] * 5, lambda i: [StopAtStep(200)]) as (sessions, start):
        group = group_of(sessions[0])
        runs, results = zip(*(f.result() for f in [start(work, s) for s in sessions]), strict=True)
    assert (group.accepted, group.dropped) == (600, sum(runs) - 600)
    for result in results:
        assert_identical(result, results[0])


def test_when_data_runs_out_the_rest_wake_with_the_counts():
    rows = nf.data.Dataset((FEATURES, LABELS)).batch(100)
    jobs = [build(SyncReplicas(SGD(0.1), 3, 4), rows.repeat(n)) for n in (None, None, 0, 0)]
    with team(jobs) as (sessions, start):
        loops = [start(sessions[i].loop, jobs[i].train) for i in (0, 1)]
        until(lambda: len(group_of(sessions[0]).arrived) == 2)
        assert [sessions[i].loop(jobs[i].train) for i in (2, 3)] == [0, 0]
        for loop in loops:
            with pytest.raises(OutOfRangeError, match=r"2 arrived, 3 needed.* 2 ran out of data"):
                loop.result()


@pytest.mark.parametrize("how", ["failed", "stopped"])
def test_when_a_worker_fails_a_backup_takes_over_or_the_rest_are_told(how):
    job = build(SyncReplicas(SGD(0.1), 2, 3))

    def lose(session):
        if how == "stopped":
            session.request_stop()
            session.loop(job.train)
            return
        with pytest.raises(NonFiniteError):
            session.run(job.train, {job.x: FEATURES * np.nan, job.y: LABELS})

    with team([job] * 3, lambda i: [nf.hooks.NanGuard()]) as ((a, b, c), start):
        lose(c)
        loop = start(a.loop, job.train)
        assert b.loop(job.train, 5) == 5
        lose(b)
        with pytest.raises(CancelledError, match=f"Too few workers.* 2 {how}"):
            loop.result()
        assert a.get("global_step") == 5
        assert all(np.isfinite(value).all() for value in a.get(job.graph.variables))


def test_a_timeout_gives_the_counts_and_a_second_try_is_not_counted_twice():
    job = build(SyncReplicas(SGD(0.1), 2, 2, timeout=0.01))
    with team([job]) as ([a], _):
        for _ in range(2):
            with pytest.raises(DeadlineExceededError, match=r"1 arrived, 2 needed.* 1 of 2 joined"):
                a.run(job.train)
        with nf.Session(job.graph) as b:
            b.run(job.train)
            assert (b.get("global_step"), group_of(b).accepted) == (1, 2)


def test_a_stop_or_a_reset_ends_a_wait():
    job = build(SyncReplicas(SGD(0.1), 3, 4, container="team"))
    with team([job] * 2) as ((a, b), start):
        loops = start(a.loop, job.train), start(b.loop, job.train)
        until(lambda: len(group_of(a).arrived) == 2)
        a.request_stop()
        assert loops[0].result() == 0
        nf.reset_containers("team")
        with pytest.raises(CancelledError, match="reset"):
            loops[1].result()


def test_what_one_worker_restores_or_sets_holds_for_all(tmp_path):
    job = build(SyncReplicas(SGD(0.1), 2, 2))

    def train(last_step, scale):
        def hooks(i):
            saver = nf.hooks.CheckpointSaver(tmp_path, StepHookTrigger(5))
            return [StopAtStep(last_step), *([saver] if i == 1 else [])]

        with team([job] * 2, hooks) as (sessions, start):
            sessions[1].set({job.optimizer.lr_scale: scale})
            done = [f.result() for f in [start(s.loop, job.train) for s in sessions]]
            return done, sessions[0].get(job.model.variables)

    done, first = train(7, scale=1)
    assert (done, train(7, scale=1)[0]) == ([7, 7], [0, 0])
    done, second = train(12, scale=0)
    assert done == [5, 5]
    assert_identical(second, first)


@pytest.mark.parametrize("is_stream", [False, True])
def test_after_one_worker_restores_all_go_on_from_their_next_rows(tmp_path, is_stream):
    rows = nf.data.Dataset((FEATURES, LABELS)).repeat().batch(16)
    if is_stream:  # Five batches, so that the workers' epochs differ in length.
        batches = [(FEATURES[i : i + 8], LABELS[i : i + 8]) for i in range(0, 40, 8)]
        spec = tuple((x.dtype, [None, *x.shape[1:]]) for x in (FEATURES, LABELS))
        rows = nf.data.Dataset.from_iterable(lambda: batches, spec).repeat()
    jobs = [build(SyncReplicas(SGD(0.1), 2, 2), rows.shard(i, 2)) for i in range(2)]

    def train(last_step, folder):
        saver = nf.hooks.CheckpointSaver(tmp_path / folder, StepHookTrigger(5))
        with team(jobs, lambda i: [StopAtStep(last_step), *[saver] * i]) as (sessions, start):
            loops = [start(s.loop, job.train) for s, job in zip(sessions, jobs, strict=True)]
            assert all(loop.result() for loop in loops)
            return sessions[0].get(jobs[0].model.variables)

    train(8, "broken")
    assert_identical(train(11, "broken"), train(11, "unbroken"))


def test_workers_of_one_graph_draw_differently_and_jobs_that_differ_are_refused():
    job = build(SyncReplicas(SGD(0.1), 2, 2))
    with team([job] * 2) as ((a, b), _):
        assert a.run(job.y).tolist() != b.run(job.y).tolist()
        with pytest.raises(InvalidArgumentError, match=r"have 2 of 2 workers, where .* 2 of 3"):
            nf.Session(build(SyncReplicas(SGD(0.1), 2, 3)).graph)
        nf.Session(build(SyncReplicas(SGD(0.1), 2, 3, shared_name="other")).graph).close()
    with pytest.raises(InvalidArgumentError, match="replicas_to_aggregate must be at most 2"):
        SyncReplicas(SGD(0.1), 3, 2)


def test_what_a_late_worker_sets_or_restores_holds_for_all(tmp_path):
    job = build(SyncReplicas(SGD(0.1), 1, 2))
    w, bias = job.model.variables[:2]
    with team([job] * 2) as ((a, b), _):
        b.loop(job.train, 3)
        b.save(tmp_path / "saved")
        b.loop(job.train, 5)
        a.set({w: np.ones(w.shape)})
        trained = b.get(bias)
        for session in a, b:  # Their gradients are stale, so they only catch up.
            session.run(job.train)
            assert_identical(session.get([w, bias]), [np.ones(w.shape, "float32"), trained])
        a.restore(tmp_path / "saved")
        b.run(job.train)
        assert b.get("global_step") == 3


@pytest.mark.parametrize("halving", [[0], [1], [0, 1]])
def test_an_op_that_writes_a_trained_variable_counts_once_whoever_runs_it(graph, halving):
    w = nf.Variable(64.0)
    job = SimpleNamespace(graph=graph, train=SyncReplicas(SGD(2), 2, 2).minimize(w))
    halve = w.assign(w / 2)
    with team([job] * 2) as (sessions, start):
        for _ in range(2):
            for i in halving:
                sessions[i].run(halve)
            first = start(sessions[0].run, job.train)
            until(lambda: group_of(sessions[0]).arrived)
            sessions[1].run(job.train)
            first.result()
        assert [session.get(w) for session in sessions] == [13, 13]


def test_a_session_beyond_total_replicas_may_evaluate_but_not_train():
    job, other = (build(SyncReplicas(SGD(rate), 1, 1)) for rate in (0.1, 0.2))
    session = nf.Session(job.graph)
    session.loop(job.train, 7)
    before = session.get(job.graph.variables)
    with nf.Session(other.graph) as extra:
        for act in lambda: extra.run(other.train), lambda: extra.set({"global_step": 0}):
            with pytest.raises(FailedPreconditionError, match=r"total_replicas.* shared_name"):
                act()
            assert_identical(extra.get(other.graph.variables), before)
        assert session.loop(job.train, 1) == 1
        session.close()
        extra.run(other.train)  # It catches up,
        extra.run(other.train)  # and takes the closed session's place.
        assert extra.get("global_step") == 9


def test_sessions_that_were_abandoned_do_not_count():
    job = build(SyncReplicas(SGD(0.1), 1, 1))
    nf.Session(job.graph).loop(job.train, 7)
    gc.collect()
    with nf.Session(job.graph) as session:
        assert session.get("global_step") == 0


def test_workers_share_a_stop_hook_and_feed_a_rate(graph):
    rate, w = nf.placeholder("float32", []), nf.Variable(0.0)
    job = SimpleNamespace(graph=graph, train=SyncReplicas(SGD(rate), 2, 2).minimize(w))
    hooks = [StopAtStep(4)]
    with team([job] * 2, lambda i: hooks) as (sessions, start):
        loops = [start(session.loop, job.train, 9, {rate: 0.5}) for session in sessions]
        assert ([loop.result() for loop in loops], sessions[0].get(w)) == ([4, 4], -2)


def test_the_worker_with_more_data_still_saves_at_the_end(tmp_path):
    rows = nf.data.Dataset((FEATURES, LABELS)).batch(100)
    jobs = [build(SyncReplicas(SGD(0.1), 2, 2), rows.repeat(n)) for n in (3, 2)]
    saver = nf.hooks.CheckpointSaver(tmp_path, StepHookTrigger(9))
    with pytest.raises(OutOfRangeError), team(jobs, lambda i: [saver][i:]) as ((a, b), start):
        start(b.loop, jobs[1].train) and a.loop(jobs[0].train)
    assert [file.name for file in tmp_path.iterdir()] == ["checkpoint-00000002.safetensors"]
