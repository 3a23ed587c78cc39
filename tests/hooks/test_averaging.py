"""`AverageWeights`, against averages of the weights that NumPy computes."""

import pickle
from types import SimpleNamespace

import gpus
import numpy as np
import pytest
from support import assert_identical, state_of

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.hooks import AverageWeights, EarlyStopping, Evaluator, StepHookTrigger
from numflow.optimizers import SGD, Accumulate

gpu = gpus.fixture("simulator")


def descent():
    """w is minus the step, and so is the metric "w"."""
    with nf.Graph() as graph:
        w = nf.Variable(0.0, "w")
        return graph, w, SGD(1.0).minimize(w)


def lookups(every=1):
    """A sparse table, of which each batch reads a few rows, some twice, and a batch norm."""
    ids = np.random.default_rng(0).integers(0, 12, 40)
    with nf.Graph(seed=0) as graph:
        x = nf.data.Dataset(ids).repeat().batch(4).next()
        model = nf.nn.Sequential(nf.nn.Embedding(13, 2, sparse=True), nf.nn.BatchNorm())
        loss = nf.mean(nf.square(model(x, training=True) - x.astype("float32")[:, None]))
        optimizer = Accumulate(SGD(0.01), every) if every > 1 else SGD(0.01)
        return SimpleNamespace(graph=graph, model=model, train=optimizer.minimize(loss))


def check_against_numpy(decay, every, start_step, device="cpu", steps=14):
    job, hook, history = lookups(every), AverageWeights(decay, start_step=start_step), []
    with nf.MonitoredSession(job.graph, [hook], device=device) as session:
        for step in range(1, steps + 1):
            session.loop(job.train, 1)
            history = [*history[: max(step - 1 - start_step, 0)], session.get(job.model.variables)]
            shares = (1 if decay is None else decay) ** np.arange(len(history))[::-1]
            averages = hook.values(session)
            for w, values in zip(job.model.variables, zip(*history, strict=True), strict=True):
                expected = np.average(values, 0, shares)
                np.testing.assert_allclose(averages[w], expected, 1e-5, 1e-6, err_msg=w.name)


@pytest.mark.parametrize(
    ("decay", "every", "start_step"), [(0.8, 1, 0), (None, 1, 4), (0.8, 3, 0), (0, 1, 0)]
)
def test_weights_statistics_and_sparse_rows_are_averaged_over_updates(decay, every, start_step):
    check_against_numpy(decay, every, start_step)


def test_on_cuda(gpu):
    check_against_numpy(0.8, 1, 0, "cuda", steps=3)


def test_training_is_unchanged_and_a_resume_or_a_rollback_repeats_the_bits(tmp_path):
    job, hook = lookups(3), AverageWeights(0.8)
    with nf.Session(job.graph) as plain:
        plain.loop(job.train, 9)
        trained = plain.get(job.model.variables)
    with nf.MonitoredSession(job.graph, [hook]) as session:
        session.loop(job.train, 4)
        session.run(job.train)
        session.save(tmp_path / "saved")
        snapshot, results = session.snapshot(), []
        for _ in range(2):
            session.restore(snapshot)
            session.loop(job.train, 5)
            results.append(hook.values(session).values())
        assert_identical(session.get(job.model.variables), trained)
    job, hook = lookups(3), pickle.loads(pickle.dumps(hook))
    with nf.MonitoredSession(job.graph, [hook]) as session:
        session.restore(tmp_path / "saved")
        session.loop(job.train, 5)
        assert_identical(results[0], results[1])
        assert_identical(results[0], hook.values(session).values())


def test_a_hook_that_joins_a_resumed_job_starts_from_there(tmp_path):
    graph, w, train = descent()
    with nf.Session(graph) as session:
        session.loop(train, 10)
        session.save(tmp_path / "saved")
    with nf.MonitoredSession(graph, [hook := AverageWeights(None)]) as session:
        session.loop(train, 2)
        session.restore(tmp_path / "saved")
        assert hook.values(session) == {w: -10}
        session.loop(train, 3)
        assert hook.values(session) == {w: -12}


def test_each_optimizer_averages_its_own_variables_and_late_ones_join(graph):
    a, b, frozen = (nf.Variable(0.0) for _ in range(3))
    norm, x = nf.nn.BatchNorm(use_scale=False, use_bias=False), nf.constant([[1.0], [3.0]])
    y = nf.mean(norm(x * (1 + 0 * a * b), training=True))
    first, second = SGD(1.0), SGD(1.0)
    critic, train = first.minimize(a + y, [a], advance_step=False), second.minimize(b + y, [b])
    with nf.MonitoredSession(graph, [hook := AverageWeights(None)]) as session:
        session.loop(nf.cycle(critic, critic, train), 2)
        session.run([critic, train])
        averages = hook.values(session)
        assert (averages[a], averages[b], frozen in averages) == (-3, -2, False)
        assert 0 < averages[norm.mean] < session.get(norm.mean)
        session.loop(second.minimize(b + frozen, [b, frozen]), 2)
        assert [hook.values(session)[w] for w in (b, frozen)] == [-3, -1.5]


def test_the_evaluator_and_early_stopping_use_the_averages(tmp_path):
    graph, w, train = descent()
    average = AverageWeights(None)
    evaluator = Evaluator({"error": abs(w + 2.5)}, StepHookTrigger(2), weights=average)
    stopper = EarlyStopping("error", patience=2)
    with nf.MonitoredSession(graph, [evaluator, stopper, average]) as session:
        assert (session.loop(train), stopper.best_step, stopper.best) == (8, 4, 0)
        with average.applied(session):
            nf.save(tmp_path / "model", session, inputs={}, outputs={"w": w})
        assert (nf.load(tmp_path / "model")()["w"], session.get(w)) == (-2.5, -4)
        session.clear_stop()
        session.run(train)
        assert (session.get(w), average.values(session)[w]) == (-9, -5)


def test_misuse_is_refused_and_leaves_the_trained_weights():
    job, average = lookups(), AverageWeights(0.8)
    with pytest.raises(InvalidArgumentError, match="among the session's hooks"):
        nf.MonitoredSession(job.graph, [Evaluator({}, StepHookTrigger(1), weights=average)])
    with pytest.raises(InvalidArgumentError, match="decay"):
        AverageWeights(1)
    with nf.MonitoredSession(job.graph, [average]) as session:
        session.loop(job.train, 3)
        before = state_of(session)
        for misuse in lambda: session.loop(job.train, 1), lambda: session.report({"loss": 1}):
            with pytest.raises(FailedPreconditionError, match="in place"), average.applied(session):
                misuse()
        assert_identical(state_of(session), before)


@pytest.mark.parametrize("by_saver", [False, True])
def test_averages_follow_freezing_and_survive_a_resume_after_it(tmp_path, by_saver):
    def build():
        with nf.Graph(seed=0) as graph:
            early, late = nf.Variable(0.0), nf.Variable(0.0, trainable=False)
            return graph, early, late, SGD(1.0).minimize(early + late)

    graph, early, late, train = build()
    with nf.MonitoredSession(graph, [hook := AverageWeights(None)]) as session:
        session.loop(train, 2)
        early.trainable, late.trainable = False, True
        session.loop(train, 2)
        assert hook.values(session) == {early: -1.75, late: -1.5}
        session.save(tmp_path / "checkpoint-4.safetensors")
    graph, early, late, train = build()
    savers = [nf.hooks.CheckpointSaver(tmp_path, StepHookTrigger(9))] * by_saver
    with nf.MonitoredSession(graph, [hook, *savers]) as session:
        if not by_saver:
            session.restore(tmp_path)
        session.run(train)
        assert hook.values(session) == {early: pytest.approx(-1.8), late: -2}


def test_a_worker_keeps_its_averages_to_itself(graph):
    w = nf.Variable(0.0)
    train = nf.optimizers.SyncReplicas(SGD(1.0), 1, 2).minimize(w)
    with (
        nf.MonitoredSession(graph, [hook := AverageWeights(None)]) as one,
        nf.Session(graph) as two,
    ):
        one.loop(train, 3)
        with hook.applied(one):
            two.run(train)  # Its first gradient is stale.
            two.run(train)
            assert (one.get(w), two.get(w)) == (-2, -two.get(graph.global_step))
        one.loop(train, 2)
        steps = one.get(graph.global_step)
        assert (one.get(w), hook.values(one)[w]) == (-steps, -(steps + 1) / 2)


def test_a_rollback_to_before_an_unfreezing_repeats_the_averages(graph):
    late = nf.Variable(0.0, trainable=False)
    train = SGD(1.0).minimize(nf.Variable(0.0) + late)
    with nf.MonitoredSession(graph, [hook := AverageWeights(None)]) as session:
        start = session.snapshot()
        for _ in range(2):
            session.loop(train, 2)
            late.trainable = True
            session.loop(train, 2)
            assert hook.values(session)[late] == -1.5
            session.restore(start)
