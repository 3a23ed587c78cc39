"""`optimizer.gradients`, `.rate` and `.loss` are what the update applies, and window sizes vary."""

import threading

import numpy as np
import pytest

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.optimizers import SGD, Accumulate, SyncReplicas


def dense(gradient):
    if not isinstance(gradient, nf.IndexedSlices):
        return gradient
    assert (gradient.indices >= 0).all()
    total = np.zeros(gradient.dense_shape)
    np.add.at(total, gradient.indices, gradient.values)
    return total


class Watcher(nf.hooks.Hook):
    """Checks every few steps that SGD moved each variable by the rate times its gradient."""

    def __init__(self, every=1):
        self.every, self.losses, self.rates = every, [], []

    def next_due(self, step):
        return (step // self.every + 1) * self.every

    def before_session_run(self, run_context):
        self.updates = run_context.updates
        wanted = [(x.gradients, x.rate, x.loss) for x in self.updates]
        return nf.hooks.SessionRunArgs(wanted)

    def after_session_run(self, run_context, run_result):
        if run_context.current_step == run_context.step:
            return
        for update, (pairs, rate, loss) in zip(self.updates, run_result.values, strict=True):
            for (gradient, old), (_, w) in zip(pairs, update.gradients, strict=True):
                moved = old - run_context.session.get(w)
                np.testing.assert_allclose(moved, rate * dense(gradient), atol=1e-5)
            self.losses.append(float(loss))
            self.rates.append(float(rate))


def problem(values, batch=1):
    """A loss whose value is the mean of the batch, with a dense and a sparse gradient."""
    x = nf.data.Dataset(np.float32(values)).batch(batch).next()
    w, table = nf.Variable(1.0, "w"), nf.nn.Embedding(12, 2, sparse=True)
    y = w * x + nf.sum(table(x.astype("int64")), axis=1)
    return nf.mean(x + (y - nf.stop_gradient(y)))


def test_a_window_shows_its_weighted_means(graph):
    inner = SGD(lambda step: 0.5 / (step + 1))
    optimizer = Accumulate(inner, 2)
    train = optimizer.minimize(problem([1, 2, 3, 10, 5, 5, 8, 9, 9, 9, 3], batch=2))
    assert optimizer.optimizer is inner
    with nf.MonitoredSession(graph, [watcher := Watcher()]) as session:
        session.set({optimizer.lr_scale: 2})
        session.loop(train)
    assert watcher.losses == [4, 6.75, 7]
    assert watcher.rates == pytest.approx([1, 1 / 2, 1 / 3])
    assert (inner.loss is optimizer.loss, inner.rate is optimizer.rate) == (True, True)


def test_a_flush_shows_what_it_applies_and_a_resume_keeps_the_mean(graph, tmp_path):
    optimizer = Accumulate(SGD(0.5), 4)
    train = optimizer.minimize(problem([1, 2, 3, 10, 4, 6, 1, 1]))
    with nf.MonitoredSession(graph, [Watcher()]) as session:
        session.run(train), session.run(train)
        session.save(tmp_path / "middle")
    with nf.MonitoredSession(graph, [watcher := Watcher()]) as session:
        session.restore(tmp_path / "middle")
        for _ in range(4):
            session.run(train)
        session.run(optimizer.flush)
    assert watcher.losses == [4, 5]


def test_a_window_sums_its_loss_only_once_that_is_wanted(graph):
    optimizer = Accumulate(SGD(0.5), 2)
    x, w = nf.placeholder("float32", []), nf.Variable(1.0)
    train = optimizer.minimize(w * x + nf.where(nf.after(nf.check(x < 9, "big"), x) > 0, 0.0, 0.0))
    with nf.Session(graph) as session:
        session.run(train, {x: 9}), session.run(train, {x: 9})  # Nothing computes the loss.
        session.set({w: 1})
        loss = optimizer.loss
        assert [session.run(loss, {x: value}, targets=train) for value in (1, 5)] == [1, 3]


def test_each_op_of_a_cycle_shows_its_own_update(graph):
    optimizer, a, b = SGD(0.25), nf.Variable(1.0), nf.Variable(2.0)
    with pytest.raises(FailedPreconditionError, match="no gradients before"):
        _ = optimizer.gradients
    first = optimizer.minimize(a * a)
    loss = b * b
    second = optimizer.apply_gradients([(2 * g, b) for g in nf.gradients(loss, [b])])
    assert optimizer.loss is loss
    with nf.MonitoredSession(graph, [watcher := Watcher()]) as session:
        session.loop(nf.cycle(first, second), 4)
    assert watcher.losses == [1, 4, 0.25, 0]


def test_gradients_are_shown_before_clipping(graph):
    optimizer, w = SGD(1.0, clip_norm=1.0), nf.Variable(1.0)
    train = optimizer.minimize(5 * w)
    with nf.Session(graph) as session:
        assert session.run(optimizer.gradients, targets=train) == [(5, 1)]
        assert session.get(w) == 0
        with pytest.raises(InvalidArgumentError, match="rate; set lr_scale"):
            session.run(train, {optimizer.rate: 2})


DATA = [1, 2, 3, 10, 5, 5, 8, 2]


def test_threads_show_the_mean_of_all_workers():
    watchers, sessions = [Watcher(), Watcher()], []
    for index, watcher in enumerate(watchers):
        with nf.Graph(seed=0) as graph:
            optimizer = Accumulate(SyncReplicas(SGD(0.5), 2, 2), 2)
            train = optimizer.minimize(problem(DATA[index::2]))
        sessions.append((nf.MonitoredSession(graph, [watcher]), train))
    threads = [threading.Thread(target=s.loop, args=(train, 2)) for s, train in sessions]
    for thread in threads:
        thread.start()
    for thread, (session, _) in zip(threads, sessions, strict=True):
        thread.join()
        session.close()
    assert [watcher.losses for watcher in watchers] == [[4, 5]] * 2


@pytest.mark.parametrize("every", [1, 2, lambda step: 2 + 0 * step])
def test_the_chief_shows_the_mean_of_all_workers(every):
    def build(index, workers):
        with nf.Graph(seed=0):
            optimizer = SGD(0.5) if every == 1 else Accumulate(SGD(0.5), every)
            return optimizer.minimize(problem(DATA[index::workers]))

    watcher = Watcher(2 if every == 1 else 1)
    nf.distributed.train(build, 2, hooks=[watcher], address="threads", servers=2).close()
    assert watcher.losses == ([6.5, 5] if every == 1 else [4, 5])


def test_a_hook_changes_the_size_of_the_window(graph):
    class Grow(nf.hooks.TriggeredHook):
        def on_trigger(self, step, elapsed, run_result, session):
            session.set({every: session.get(every) + 1})

    every = nf.Variable(1, "every")
    train = Accumulate(SGD(0.5), every).minimize(problem(range(12)))
    hooks = [watcher := Watcher(), Grow(nf.hooks.StepHookTrigger(2), False)]
    with nf.MonitoredSession(graph, hooks) as session:
        assert session.loop(train) == 6
    assert watcher.losses == [0, 1, 2.5, 4.5, 7, 10]


def test_the_size_may_follow_the_step_or_a_feed(graph):
    loss, fed = problem(range(12)), nf.placeholder("int64", [])
    train, other = (Accumulate(SGD(0.5), x).minimize(loss) for x in (lambda step: step + 1, fed))
    with nf.MonitoredSession(graph, [watcher := Watcher()]) as session:
        session.loop(train, 3)
        for size in 9, 9, 2:  # A window that is already larger ends with the next run.
            session.run(other, {fed: size})
        with pytest.raises(InvalidArgumentError, match="is -1, but every must not be negative"):
            session.run(other, {fed: -1})
    assert watcher.losses == [0, 1.5, 4, 7]


@pytest.mark.parametrize(
    "every", [lambda step: step / 2, lambda step: step + nf.constant([1, 2]), lambda step: None]
)
def test_a_size_that_is_no_whole_number_is_refused(graph, every):
    with pytest.raises(InvalidArgumentError, match="every"):
        Accumulate(SGD(0.5), every).minimize(2 * nf.Variable(1.0))


def test_an_optimizer_lists_the_update_of_each_of_its_ops(graph):
    a, b, optimizer = nf.Variable(1.0, "a"), nf.Variable(1.0, "b"), Accumulate(SGD(0.1), 2)
    assert optimizer.updates == []
    optimizer.minimize(a), SGD(0.1).minimize(a), optimizer.minimize(b)
    assert [[w.name for _, w in x.gradients] for x in optimizer.updates] == [["a"], ["b"]]


@pytest.mark.parametrize("every", [None, 2])
def test_the_new_weights_can_be_fetched_from_the_run_that_makes_them(graph, every):
    optimizer = Accumulate(SGD(0.5), every) if every else SGD(0.5)
    train = optimizer.minimize(problem([1, 2, 3, 10]))
    [(new, w)] = optimizer.updates[0].new_weights  # The sparse table has none.
    with nf.Session(graph) as session:
        session.run(train)
        old, fetched = session.run((w, new), targets=train)
        assert fetched == session.get(w) != old
