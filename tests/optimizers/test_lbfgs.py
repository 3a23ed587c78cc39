"""L-BFGS against the two-loop recursion, and with what a training op meets."""

import gpus
import numpy as np
import pytest
from support import assert_identical, state_of

import numflow as nf
from numflow.declarations.training_ops import TrainingOps
from numflow.errors import InvalidArgumentError
from numflow.optimizers import LBFGS
from numflow.optimizers.split_step import SplitStep


def rosenbrock(w):
    return nf.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)


def two_loop(gradient, pairs):
    factors = []
    for s, y in pairs[::-1]:
        factors.append(s @ gradient / (s @ y))
        gradient = gradient - factors[-1] * y
    r = gradient * (pairs[-1][0] @ pairs[-1][1] / (pairs[-1][1] @ pairs[-1][1]) if pairs else 1)
    for (s, y), factor in zip(pairs, factors[::-1], strict=True):
        r = r + s * (factor - y @ r / (s @ y))
    return -r


def test_each_step_has_the_direction_of_the_recursion_and_meets_the_wolfe_conditions(graph):
    w = nf.Variable(np.array([-1.2, 1, -1.2, 1]))
    loss, optimizer, pairs = rosenbrock(w), LBFGS(history=3), []
    train = optimizer.minimize(loss)
    now = w, loss, optimizer.gradients[0][0]
    with nf.Session(graph) as session:
        for _ in range(25):
            (a, before, g), (b, after, h) = session.run(now, targets=train), session.run(now)
            wanted, s = two_loop(g, pairs[-3:]), b - a
            np.testing.assert_allclose(s / np.linalg.norm(s), wanted / np.linalg.norm(wanted), 1e-6)
            assert after <= before + 1e-4 * (g @ s)
            assert abs(h @ s) <= 0.9 * abs(g @ s)
            pairs.append((s, h - g))
        assert 25 < session.get(optimizer.evaluations) < 40
        assert session.loop(train, 175) == 175
        np.testing.assert_allclose(session.get(w), 1, 1e-9)
        assert session.get(graph.global_step) == 200


@pytest.mark.parametrize("start", [1e-3, 0.9, 0.25, -1, np.nan])
def test_it_steps_back_from_nan_and_never_makes_the_loss_worse(graph, start):
    w = nf.Variable(np.float32(start))
    loss = -nf.log(w) - 3 * nf.log(1 - w)
    train = LBFGS().minimize(loss)
    with nf.Session(graph) as session:
        losses = [session.run(loss, targets=train) for _ in range(40)]
        assert not (np.diff(losses) > 0).any()
        np.testing.assert_allclose(session.get(w), 0.25 if start > 0 else start, 1e-3)
        assert all(np.isfinite(x).all() for x in session.get(graph.variables) if x.ndim)


def factored(w):
    return nf.log(nf.linalg.cholesky(nf.reshape(w, (1, 1)))[0, 0]) + guarded(w) / 2


def guarded(w):
    return nf.after(nf.check(w > 0, "positive"), nf.log(abs(w)))


def in_loops(w):
    def step(total, _):
        return total + nf.cond(w < 9, guarded, nf.sin, w) / 2, None

    return nf.scan(step, nf.zeros_like(w), length=2)[0]


@pytest.mark.parametrize("log", [factored, in_loops])
def test_it_steps_back_from_a_failed_check_but_not_at_its_start(graph, log):
    w = nf.Variable(np.float32(0.9))
    train = LBFGS().minimize(4 * w - log(w))
    with nf.Session(graph) as session:
        session.loop(train, 30)  # The first trial is at -0.1.
        np.testing.assert_allclose(session.get(w), 0.25, 1e-3)
        session.set({w: -1})
        with pytest.raises(InvalidArgumentError, match="positive"):
            session.run(train)


def network():
    random = np.random.default_rng(0)
    ids = random.integers(0, 6, 40)
    with nf.Graph(seed=0) as graph:
        x, y = (
            nf.data.Dataset((ids, np.sin(ids, dtype="float32"))).shuffle().repeat().batch(16).next()
        )
        table, head = nf.nn.Embedding(6, 3, sparse=True), nf.nn.Dense(1, use_bias=False)
        hidden = nf.nn.Dropout(0.1)(table(x), training=True)
        hidden = nf.scan(lambda h, _: (nf.tanh(h), None), hidden, length=2)[0]
        loss = nf.mean((head(hidden)[:, 0] - y) ** 2)
        return graph, LBFGS(history=3).minimize(loss), loss, table


def test_trial_points_have_the_batch_and_the_draws_of_their_run():
    graph, train, loss, _ = network()
    with nf.Session(graph) as session:
        for _ in range(12):  # A run that does not train first sees training's last draws.
            assert session.run(loss, targets=train) > session.run(loss)


def test_a_resumed_run_with_hooks_and_freezing_is_the_same(tmp_path):
    def trained(folder, *stops):
        for stop in stops:
            graph, train, _, table = network()
            saver = nf.hooks.CheckpointSaver(tmp_path / folder, nf.hooks.StepHookTrigger(2))
            with nf.MonitoredSession(graph, [saver, nf.hooks.NanGuard()]) as session:
                while (step := session.get(graph.global_step)) < stop:
                    table.trainable = not 4 <= step < 8
                    before = session.get(table.variables[0])
                    session.loop(train, 2)
                    assert (
                        np.array_equal(session.get(table.variables[0]), before) != table.trainable
                    )
                state = state_of(session)
        return state

    assert_identical(trained("whole", 10), trained("parts", 2, 6, 10))


def test_it_runs_on_cuda(graph):
    w = nf.Variable(np.array([-1.2, 1, -1.2, 1]))
    train, found = LBFGS(history=3).minimize(rosenbrock(w)), []
    with gpus.using("gpu" if gpus.HAS_DRIVER else "simulator"):
        for device in "cpu", "cuda":
            with nf.Session(graph, device=device) as session:
                session.loop(train, 5)
                found.append(session.get(w))
    np.testing.assert_allclose(*found, 1e-9)


def test_what_it_cannot_do_is_refused(graph):
    w, optimizer = nf.Variable(np.ones(2)), LBFGS()
    loss = rosenbrock(w)
    halved = [(g / 2, v) for g, v in optimizer.compute_gradients(loss)]
    for wrong, message in [
        (lambda: nf.optimizers.Accumulate(optimizer, 2), "needs an update rule"),
        (lambda: nf.optimizers.SyncReplicas(optimizer, 2, 2), "needs an update rule"),
        (lambda: optimizer.apply_gradients(halved), "only its own gradients"),
        (lambda: LBFGS(history=0), "history"),
        (lambda: [optimizer.minimize(loss) for _ in range(2)], "one for each"),
        (lambda: SplitStep(TrainingOps.of(graph).all[0], 2, 2), "Workers need an update rule"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            wrong()
