"""`Accumulate` and users' rules on several workers, with `SyncReplicas` and with `train`."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_identical
from teams import (
    FEATURES,
    LABELS,
    ROWS,
    Every,
    Lion,
    assert_close,
    classifier,
    mixed_model,
    model_alone,
    model_of,
)

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError, NonFiniteError
from numflow.hooks import CheckpointSaver, FeedFn, NanGuard, StepHookTrigger, StopAtStep
from numflow.optimizers import SGD, Accumulate, Adam, Muon, Rule, SyncReplicas

train = functools.partial(nf.distributed.train, address="threads")
adam = functools.partial(Adam, nf.optimizers.linear_decay(0.1, 10), clip_norm=0.5)
lion = functools.partial(Lion, 0.1, clip_norm=0.5)
muon = functools.partial(Muon, 0.1)


def on_sessions(build, workers, worker_hooks=lambda index: ()):
    """Trains a `SyncReplicas` with a session for each worker, and returns the first session."""
    steps = [build(index, workers) for index in range(workers)]
    sessions = [nf.MonitoredSession(x.graph, worker_hooks(i)) for i, x in enumerate(steps)]
    with ThreadPoolExecutor(workers) as pool:
        loops = [pool.submit(s.loop, step) for s, step in zip(sessions, steps, strict=True)]
        assert {loop.result() for loop in loops} == {int(sessions[0].get("global_step"))}
    for session in sessions[1:]:
        session.close()
    return sessions[0]


@pytest.mark.parametrize(("rule", "every"), [(adam, 3), (lion, 3), (lion, 1), (muon, 3)])
@pytest.mark.parametrize(("run", "is_sync"), [(on_sessions, True), (train, True), (train, False)])
def test_workers_make_the_updates_of_the_large_batch(rule, every, run, is_sync):
    options = {"servers": 2} if run is train else {}
    trained = model_of(run(mixed_model(rule, 30, every, is_sync), 2, **options))
    assert trained[0] == 4
    assert_close(trained, model_alone(mixed_model(rule, 30)))


@pytest.mark.parametrize("run", [on_sessions, train])
@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("is_fed", [False, True])
def test_a_short_window_at_the_end_of_the_data_is_applied_or_dropped(run, drops, is_fed):
    values = np.float32([[1, 2, 3, 4, 5], [3, 4, 5, 6, 9]])

    def build(index, workers):
        with nf.Graph():
            x = nf.identity(nf.data.Dataset(values[index]).batch(1).next(), name="x")
            optimizer = Accumulate(SyncReplicas(SGD(1), 2, 2), 3, drop_remainder=drops)
            return optimizer.minimize(nf.mean(x * nf.Variable(0.0)))

    def feeding(index):
        batches = iter(values[index, :, None])
        return [FeedFn(lambda: {"x": next(batches)})] * is_fed

    assert model_of(run(build, 2, worker_hooks=feeding)) == ([1, -3] if drops else [2, -9])


def test_hooks_follow_the_updates_and_a_resumed_job_changes_no_bit(tmp_path):
    def build(index, workers):
        data = ROWS.shard(index, workers).shuffle().repeat().batch(5)
        return classifier(data, Accumulate(adam(), 3))

    unbroken = model_of(train(build, 2, hooks=[StopAtStep(6)]))
    chiefs, workers = Every(2, fetches="loss"), Every(1)
    for last_step in 3, 6:
        hooks = [CheckpointSaver(tmp_path, StepHookTrigger(2)), chiefs, StopAtStep(last_step)]
        trained = model_of(train(build, 2, hooks=hooks, worker_hooks=lambda i: [workers] * i))
    assert_identical(trained, unbroken)
    assert (chiefs.steps, workers.steps) == ([2, 3, 4, 6], [1, 2, 3, 4, 5, 6])
    with nf.Session(build(0, 1).graph) as session:
        assert session.restore(tmp_path) == ([], [])


@pytest.mark.parametrize("hook_is_due", [False, True])
def test_workers_refuse_a_checkpoint_that_holds_micro_batches(tmp_path, hook_is_due):
    def build(index, workers):
        return classifier(ROWS.shard(index, workers).repeat().batch(5), Accumulate(adam(), 3))

    def hooks():
        saver = CheckpointSaver(tmp_path, StepHookTrigger(100))
        return [saver, StopAtStep(4), *[Every(1, fetches="loss")] * hook_is_due]

    step = build(0, 1)
    with nf.MonitoredSession(step.graph, hooks()) as session:
        for _ in range(4):
            session.run(step)
    files = {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")}
    with pytest.raises(FailedPreconditionError, match="middle of Accumulate's window"):
        train(build, 2, hooks=hooks())
    assert files == {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")} != {}
    with nf.MonitoredSession(step.graph, hooks()) as session:
        session.run(step.graph.optimizers[0].flush)
    assert model_of(train(build, 2, hooks=hooks()))[0] == 4


@pytest.mark.parametrize("is_stream", [False, True])
def test_sessions_that_accumulate_resume_from_one_workers_checkpoint(tmp_path, is_stream):
    rows = ROWS.batch(5).repeat()
    if is_stream:
        batches = [(FEATURES[i : i + 5], LABELS[i : i + 5]) for i in range(0, 50, 5)]
        spec = ("float32", [None, 8]), ("int64", [None])
        rows = nf.data.Dataset.from_iterable(lambda: batches, spec).repeat()

    def trained(last_step, folder):
        def build(index, workers):
            return classifier(rows.shard(index, 2), Accumulate(SyncReplicas(adam(), 2, 2), 3))

        saver = CheckpointSaver(tmp_path / folder, StepHookTrigger(2))
        steps = [build(i, 2) for i in range(2)]
        hooks = [StopAtStep(last_step)], [StopAtStep(last_step), saver]
        sessions = [nf.MonitoredSession(x.graph, own) for x, own in zip(steps, hooks, strict=True)]
        with ThreadPoolExecutor(2) as pool, sessions[1]:
            assert all(pool.map(nf.MonitoredSession.loop, sessions, steps))
        return model_of(sessions[0])

    assert trained(3, "broken")[0] == 3
    assert_identical(trained(5, "broken"), trained(5, "unbroken"))


def test_the_chiefs_guard_checks_every_micro_batch():
    def build(index, workers):
        data = nf.data.Dataset((np.where(np.arange(100)[:, None], FEATURES, np.nan), LABELS))
        return classifier(data.batch(5), Accumulate(SGD(0.1), 3))

    with pytest.raises(NonFiniteError):
        train(build, 1, hooks=[NanGuard()])


def test_on_servers_a_rule_may_read_the_step_variables_feeds_and_random_numbers():
    class Reader(Rule):
        def update(self, gradient, weight, state, rate, step):
            graph = weight.graph
            change = step + 10 * graph.global_step + graph["setting"] + graph["fed"]
            return weight + nf.stack([change, nf.random.uniform(())]), {}

    def build(index, workers):
        with nf.Graph(seed=0):
            nf.Variable(100.0, "setting", trainable=False), nf.placeholder("float32", [], "fed")
            a, b = (nf.Variable(np.zeros(2, "float32"), name) for name in "ab")
            return Reader(1).minimize(nf.sum(a + b))

    look = Every(1, lambda step, session: seen.append(session.get(["a", "b"])))
    hooks, seen = [FeedFn(lambda: {"fed": 1000}), look, StopAtStep(3)], []
    train(build, 2, servers=2, hooks=hooks).close()
    changes = np.diff(seen, axis=0, prepend=0)
    assert changes[..., 0].tolist() == [[1101] * 2, [1112] * 2, [1123] * 2]
    assert len(set(changes[..., 1].round(4).flat)) == 6


@pytest.mark.parametrize("servers", [1, 2])
def test_on_servers_a_rule_may_read_another_trained_variable(servers):
    class Sum(Rule):
        def update(self, gradient, weight, state, rate, step):
            return weight.graph["a"] + weight.graph["b"], {}

    def build(index, workers):
        with nf.Graph():
            return Sum(1).minimize(nf.Variable(1.0, "a") * nf.Variable(2.0, "b"))

    assert model_of(train(build, 2, servers=servers, hooks=[StopAtStep(3)])) == [3, 12, 12]


def test_the_wrappers_nest_in_one_order_and_take_one_weight(graph):
    with pytest.raises(InvalidArgumentError, match=r"write Accumulate\(SyncReplicas"):
        SyncReplicas(Accumulate(SGD(1), 2), 1, 1)
    with pytest.raises(InvalidArgumentError, match="not both"):
        Accumulate(SyncReplicas(SGD(1), 1, 1, weight=1), 2, weight=2)
    x, w = nf.placeholder("float32", []), nf.Variable(0.0)
    optimizer = Accumulate(SyncReplicas(SGD(1), 1, 1, weight=x), 2)
    step = optimizer.minimize(x * w)
    assert graph.optimizers == [optimizer]
    with nf.Session(graph) as session:
        for value in 1, 3, 8:
            session.run(step, {x: value})
        assert session.get(w) == -2.5
        session.run(optimizer.flush)
        assert session.get([w, graph.global_step]) == [-10.5, 2]
    with pytest.raises(InvalidArgumentError, match="only once"):
        optimizer.minimize(x * w)
