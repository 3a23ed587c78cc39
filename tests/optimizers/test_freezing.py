"""A change of `trainable` takes effect on the training ops that exist, and checkpoints hold it."""

from types import SimpleNamespace

import numpy as np
import pytest

import numflow as nf
from numflow import nn
from numflow.errors import FailedPreconditionError, NotFoundError
from numflow.optimizers import SGD, Accumulate, AdamW, SyncReplicas


def unit():
    return nn.Dense(1, use_bias=False, weight_initializer=1)


@pytest.fixture
def job(graph):
    base, head = unit(), unit()
    loss, optimizer = nf.sum(head(base(nf.ones((1, 1))))), SGD(0.125)
    with nf.Session(graph) as session:

        def moved(train):
            before = session.get([base.weights, head.weights])
            session.run(train)
            return np.not_equal(before, session.get([base.weights, head.weights])).ravel().tolist()

        yield SimpleNamespace(**locals())


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("what", ["layer", "variable", "listed"])
def test_an_op_follows_a_switch(job, what, trainable):
    switched = job.base.weights if what == "variable" else job.base
    switched.trainable = not trainable
    listed = job.base.trainable_variables + job.head.variables if what == "listed" else None
    train = job.optimizer.minimize(job.loss, listed)
    sizes = []
    for value in [not trainable, trainable] * 3:
        switched.trainable = value
        assert job.moved(nf.group(train)) == [value, True]
        assert len(job.optimizer.gradients) == 1 + value
        sizes.append(train.controls)
    assert sizes[:2] == sizes[-2:]  # No variant is built twice.


def test_a_new_op_follows_later_switches_too(job):
    first = job.optimizer.minimize(job.loss)
    job.base.trainable = False
    assert job.moved(first) == [False, True]
    second = job.optimizer.minimize(job.loss)
    assert job.moved(first) == job.moved(second) == [False, True]
    job.base.trainable = True
    assert job.moved(first) == job.moved(second) == [True, True]


@pytest.mark.parametrize("switches_back", [False, True])
def test_a_switch_between_two_minimize_calls_leaves_each_op_as_built(job, switches_back):
    both = job.optimizer.minimize(job.loss)
    job.session.run(both)
    job.head.trainable = False
    job.session.run(job.loss)
    base_only = job.optimizer.minimize(-job.loss)
    job.head.trainable = switches_back
    for _ in range(2):
        assert [job.moved(both), job.moved(base_only)] == [[True, True], [True, False]]
    for _ in range(2):  # A GAN's loop may switch before each run.
        job.head.trainable = True
        assert job.moved(both) == [True, True]
        job.head.trainable = False
        assert job.moved(base_only) == [True, False]
    assert job.moved(both) == [True, False]
    job.head.trainable = True
    assert [job.moved(both), job.moved(base_only)] == [[True, True], [True, False]]


def test_an_unfrozen_layer_joins_the_op_that_trains_its_model(graph):
    first, other = nn.Sequential(inner := unit(), unit()), unit()
    inner.trainable = False
    loss = nf.sum(other(first(nf.ones((1, 1)))))
    optimizers = SGD(0.1), SGD(0.1)
    ops = [
        x.minimize(loss, y.trainable_variables)
        for x, y in zip(optimizers, (first, other), strict=True)
    ]
    inner.trainable = True
    with nf.Session(graph) as session:
        session.run(ops)
    assert [[w for _, w in x.gradients] for x in optimizers] == [first.variables, other.variables]


def test_a_switch_that_an_op_cannot_follow_is_refused(job):
    job.base.trainable = False
    [(gradient, w)] = job.optimizer.compute_gradients(job.loss)
    by_hand = job.optimizer.apply_gradients([(nf.clip(gradient, -1, 1), w)])
    job.base.trainable = True
    with pytest.raises(FailedPreconditionError, match=r"(?s)made by hand.*test_freezing.py"):
        job.session.loop(by_hand, 1)
    job.base.trainable = False
    assert job.moved(by_hand) == [False, True]
    shared = SyncReplicas(SGD(0.125), 1, 1).minimize(job.loss)
    job.head.trainable = False
    assert job.moved(by_hand) == [False, False]
    with pytest.raises(FailedPreconditionError, match="all workers of a SyncReplicas"):
        job.session.run(shared)
    job.head.trainable = True
    assert job.moved(shared) == job.moved(by_hand) == [False, True]


class Switch(nf.hooks.Hook):
    """Sets `trainable` on the steps of `plan`, and has no state of its own."""

    def __init__(self, layer, plan):
        self.layer, self.plan = layer, plan

    def next_due(self, step):
        return min((x for x in self.plan if x > step), default=None)

    def after_session_run(self, run_context):
        if run_context.current_step in self.plan:
            self.layer.trainable = self.plan[run_context.current_step]


def test_a_distributed_job_refuses_a_switch():
    def build(index, workers):
        with nf.Graph():
            model = nn.Sequential(unit(), unit())
            hook.layer = hook.layer or model
            return SGD(0.1).minimize(nf.sum(model(nf.ones((1, 1)))))

    hook = Switch(None, {1: False})
    with pytest.raises(FailedPreconditionError, match="all processes of a job"):
        nf.distributed.train(build, 1, hooks=[hook, nf.hooks.StopAtStep(3)], address="threads")


def fine_tuning(every=1, trainable=False, streamed=False):
    rows = np.arange(64) % 5
    with nf.Graph(seed=0) as graph:
        data = nf.data.Dataset(rows).batch(4)
        if streamed:
            data = nf.data.Dataset.from_iterable(lambda: rows.reshape(-1, 4), ("int64", [None]))
        base = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.BatchNorm())
        base.trainable = trainable
        model = nn.Sequential(base, nn.Dense(1))
        loss = nf.mean(nf.square(model(data.next(), training=True) - 1))
        optimizer = AdamW(0.1, weight_decay=0.5)
        optimizer = Accumulate(optimizer, every) if every > 1 else optimizer
        train = optimizer.minimize(loss)
    return SimpleNamespace(**locals())


def values(session, part=""):
    return {v.name: session.get(v).tolist() for v in session.graph.variables if part in v.name}


@pytest.mark.parametrize("streamed", [False, True])
def test_a_frozen_layer_keeps_its_weights_statistics_and_optimizer_state(streamed):
    job = fine_tuning(trainable=True, streamed=streamed)
    with nf.MonitoredSession(job.graph, [Switch(job.base, {2: False, 5: True})]) as session:
        session.loop(job.train, 2)
        before = values(session, "sequential/sequential/")
        assert len(before) == 11
        session.loop(job.train, 3)
        assert values(session, "sequential/sequential/") == before
        session.loop(job.train, 1)
        assert all(
            x != before[name] for name, x in values(session, "sequential/sequential/").items()
        )
        job.model.trainable = False
        before = values(session, "sequential/")
        assert session.loop(job.train) == 10  # The data is still used up.
        assert values(session, "sequential/") == before


def test_unfreezing_equals_building_a_new_op():
    results = []
    for builds_again in False, True:
        job = fine_tuning()
        with nf.Session(job.graph) as session:
            session.loop(job.train, 2)
            job.base.trainable = True
            session.loop(job.optimizer.minimize(job.loss) if builds_again else job.train, 3)
            results.append(values(session))
    assert results[0] == results[1]


def test_a_switch_inside_a_window_counts_only_unfrozen_runs(graph):
    x, a, b = nf.placeholder("float32", []), nf.Variable(0.0), nf.Variable(0.0)
    optimizer = Accumulate(SGD(1.0), 2)
    train = optimizer.minimize(x * (a + b))
    with nf.Session(graph) as session:
        for value, trainable in (2, True), (2, True), (4, False), (8, True), (16, True):
            b.trainable = trainable
            session.run(train, {x: value})
        assert session.get([a, b]) == [-8, -6]
        b.trainable = False
        session.run(optimizer.flush)
        assert session.get([a, b]) == [-24, -6]


@pytest.mark.parametrize("every", [1, 2])
def test_a_job_that_switches_resumes_from_any_step(every, tmp_path):
    def train(folder, *last_steps):
        for last in last_steps:
            job = fine_tuning(every)
            saver = nf.hooks.CheckpointSaver(tmp_path / folder, nf.hooks.StepHookTrigger(1))
            hooks = [
                saver,
                Switch(job.base, {2: True, 4: False, 6: True}),
                nf.hooks.StopAtStep(last),
            ]
            with nf.MonitoredSession(job.graph, [*hooks, nf.hooks.AverageWeights()]) as session:
                session.loop(job.train)
                assert job.base.trainable == (last in (2, 3, 6, 7))
                result = values(session)
        return result

    assert train("broken", *range(1, 8)) == train("whole", 7)


def test_a_rollback_undoes_a_switch_and_a_file_does_not(tmp_path):
    job = fine_tuning()
    with nf.Session(job.graph) as session:
        session.loop(job.train, 1)
        snapshot = session.snapshot()
        session.save(tmp_path / "frozen")
        results = []
        for source in snapshot, tmp_path / "frozen", snapshot:
            job.base.trainable = True
            session.loop(job.train, 2)
            results.append(values(session))
            session.save(tmp_path / "unfrozen")
            session.restore(source)
            assert (
                job.base.trainable == bool(job.base.trainable_variables) == (source is not snapshot)
            )
        assert results[0] == results[1] == results[2]
    job = fine_tuning()
    with job.graph:
        nf.Variable(0.0, "extra")
    with nf.Session(job.graph) as session, pytest.raises(NotFoundError, match="extra"):
        session.restore(tmp_path / "unfrozen")
    assert not job.base.trainable
    assert not job.base.trainable_variables


def test_freezing_only_running_averages_takes_effect(job):
    norm = nn.BatchNorm(use_scale=False, use_bias=False)
    train = job.optimizer.minimize(nf.sum(norm(job.base(nf.ones((2, 1))), training=True)))
    for trainable in False, True:
        norm.trainable = trainable
        job.session.run(train)
        assert job.session.get(norm.mean).any() == trainable


@pytest.mark.parametrize("by_recovery", [False, True])
def test_going_back_to_a_file_undoes_a_switch_that_a_hook_made(graph, tmp_path, by_recovery):
    class Unfreeze(nf.hooks.Hook):
        fails = by_recovery

        def after_session_run(self, run_context):
            if run_context.current_step == 4:
                late.trainable = True
            elif run_context.current_step == 5 and self.fails:
                self.fails = False
                raise nf.errors.UnavailableError("planted")

    late = nf.Variable(0.0, trainable=False)
    train = SGD(1.0).minimize(nf.Variable(0.0) + late)
    saver = nf.hooks.CheckpointSaver(tmp_path, nf.hooks.StepHookTrigger(3))
    with nf.MonitoredSession(graph, [Unfreeze(), saver]) as session:
        session.loop(train, 5)
        if not by_recovery:
            session.restore(tmp_path)
            session.loop(train, 2)
        assert session.get(late) == -1
        late.trainable = True  # The program now asks for it too.
        session.restore(tmp_path)
        assert late.trainable
