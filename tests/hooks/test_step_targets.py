"""Step targets, the variables of hooks, and the hookspecs about restores and stops."""

import concurrent.futures

import numpy as np
import pytest
from support import assert_close, assert_identical, classifier

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.hooks import CheckpointSaver, Hook, StepHookTrigger, StopAtStep
from numflow.optimizers import SGD, Accumulate, SyncReplicas


class Sums(Hook):
    """Sums what each update shows of the variable `w`."""

    def __init__(self, w):
        self.w = w

    def begin(self, graph):
        names = "count", "old", "new", "gradient", "loss"
        self.sums = {name: nf.Variable(np.float32(0), name) for name in names}

    def step_targets(self, optimizer):
        gradient = sum(g for g, w in optimizer.gradients if w is self.w)
        values = 1, self.w, optimizer.updated(self.w), gradient, optimizer.loss
        return [x.assign_add(y) for x, y in zip(self.sums.values(), values, strict=True)]

    def read(self, session):
        return list(session.get(self.sums).values())


class Average(Hook):
    def begin(self, graph):
        self.means = {w: nf.Variable(w) for w in graph.model_variables}

    def step_targets(self, optimizer):
        return [x.assign(x + (optimizer.updated(w) - x) / 2) for w, x in self.means.items()]


def line(optimizer, slopes):
    """A weight that starts at 0, and a training op whose gradients are `slopes` in turn."""
    w = nf.Variable(0.0, "w")
    return w, optimizer.minimize(w * nf.data.Dataset(np.float32(slopes)).next())


@pytest.mark.parametrize("by_loop", [True, False])
def test_targets_join_each_update_and_see_its_tensors(graph, by_loop):
    w, train = line(SGD(1), [1, 2, 4])
    with nf.MonitoredSession(graph, [hook := Sums(w)]) as session:
        session.loop(train) if by_loop else [session.run(train) for _ in range(3)]
        session.run(w * 2)
        assert hook.read(session) == [3, 0 - 1 - 3, -1 - 3 - 7, 7, 0 - 2 - 12]


def test_targets_run_once_a_window_and_for_a_flush(graph):
    w, train = line(optimizer := Accumulate(SGD(1), 2), [1, 3, 5, 7, 9, 0])
    with nf.MonitoredSession(graph, [hook := Sums(w)]) as session:
        session.loop(train, 2)
        session.run(train)
        assert hook.read(session) == [2, -2, -2 - 8, 2 + 6, -12]
        session.run(optimizer.flush)
        session.run(optimizer.flush)
        assert hook.read(session) == [3, -2 - 8, -2 - 8 - 17, 17, -12 - 72]


def test_each_optimizer_of_a_cycle_has_its_own_targets_and_a_shared_op_runs_once(graph):
    a, b = nf.Variable(0.0), nf.Variable(0.0)
    slow = Accumulate(SGD(1), 2).minimize(a, advance_step=False)
    fast = SGD(1).minimize(b)

    class Counts(Hook):
        def begin(self):
            self.counts = [nf.Variable(0)]
            self.shared = self.counts[0].assign_add(1)

        def step_targets(self):
            self.counts.append(nf.Variable(0))
            return self.shared, self.counts[-1].assign_add(1)

    with nf.MonitoredSession(graph, [hook := Counts()]) as session:
        session.loop(nf.cycle(slow, slow, slow, slow, fast), 3)
        assert session.get(hook.counts) == [9, 6, 3]
        session.loop(nf.group(slow, fast), 4)
        assert session.get(hook.counts) == [13, 8, 7]


def test_a_training_op_that_is_built_later_gets_targets_too(graph):
    w, other, optimizer = nf.Variable(0.0), nf.Variable(0.0), SGD(1)
    first = optimizer.minimize(other * 5, [other])
    with nf.MonitoredSession(graph, [hook := Sums(w)]) as session:
        session.run(first)
        second = optimizer.minimize(w * 2, [w])
        session.loop(nf.cycle(second, first), 2)
        assert hook.read(session) == [3, -2, -4, 2, -25]


def test_a_write_whose_value_is_used_and_a_check_wait_for_the_update(graph):
    _, train = line(Accumulate(SGD(1), 2), [1] * 8)

    class Chained(Hook):
        def step_targets(self):
            self.count, self.total = nf.Variable(0), nf.Variable(0)
            count = self.count.assign_add(1)
            return self.total.assign_add(nf.after(nf.check(count < 3, "too many"), count))

    with nf.MonitoredSession(graph, [hook := Chained()]) as session:
        for _ in range(5):
            session.run(train)
        with pytest.raises(InvalidArgumentError, match="too many"):
            session.run(train)
        assert session.get([hook.count, hook.total, "global_step"]) == [2, 3, 2]


def test_updated_covers_sparse_tables_and_statistics(graph):
    table, norm = nf.nn.Embedding(5, 2, sparse=True), nf.nn.BatchNorm()
    ids = nf.data.Dataset(np.array([0, 3, 3, 1] * 2)).batch(2).next()
    rows = table(ids)
    train = Accumulate(SGD(1), 2).minimize(nf.mean(norm(rows, training=True) * rows))
    with nf.MonitoredSession(graph, [hook := Average()]) as session:
        expected = session.get(list(hook.means))
        while session.loop(train, 1):
            new = session.get(list(hook.means))
            expected = [x + (y - x) / 2 for x, y in zip(expected, new, strict=True)]
        for actual, wanted in zip(session.get(list(hook.means.values())), expected, strict=True):
            assert_close(actual, wanted)


@pytest.mark.parametrize("needed", [1, 2])
def test_every_workers_targets_see_every_update_of_the_group(graph, needed):
    w = nf.Variable(0.0)
    train = SyncReplicas(SGD(1), needed, 2).minimize(w * 2)
    hooks = [Sums(w), Sums(w)]
    sessions = [nf.MonitoredSession(graph, [hook]) for hook in hooks]
    with sessions[0], sessions[1], concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda session: session.loop(train, 20), sessions[:needed]))
        if needed == 1:  # The second worker is late, and catches up.
            sessions[1].run(train)
        for hook, session in zip(hooks, sessions, strict=True):
            assert hook.read(session) == [20, -380, -420, 40, -760]


def test_what_cannot_join_an_update_is_refused(graph):
    w, _ = line(optimizer := SGD(1), [1])
    host = nf.ConditionalAccumulator("float32", ()).apply_grad(w)
    for target, cause in (w.assign(1), "as the update does"), (host, "Python"), (3, "Expected"):
        hook = type("Bad", (Hook,), {"step_targets": lambda self, x=target: x})()
        with pytest.raises(InvalidArgumentError, match=cause) as caught:
            nf.MonitoredSession(graph, [hook])
        assert "step_targets of the hook Bad" in caught.value.__notes__[0]
    with nf.Session(graph) as session, pytest.raises(InvalidArgumentError, match="step target"):
        session.run(optimizer.updated(w))


def test_training_keeps_its_bits_and_a_second_session_adds_no_variable():
    job, hook, results = classifier(), Average(), []
    before, sizes = job.graph.variables, set()
    for hooks in [], [hook], [hook], [Average()]:
        with nf.MonitoredSession(job.graph, hooks) as session:
            session.loop(job.train, 5)
            assert_identical(session.get(before), (results or [[session.get(before)]])[0][0])
            results.append(
                [session.get(before), *(session.get([*x.means.values()]) for x in hooks)]
            )
            sizes.add(len(job.graph.variables))
    assert len(sizes) == 2
    for _, means in results[2:]:
        assert_identical(means, results[1][1])
    assert job.graph.model_variables == list(hook.means)
    assert not any(x.trainable for x in hook.means.values())


def test_checkpoints_restore_with_and_without_a_hooks_variables(tmp_path):
    class Other(Hook):
        def begin(self):
            self.variable = nf.Variable(7.0)

    def job(steps, *hooks):
        with nf.Graph() as graph:
            w, train = line(SGD(1), [4] * 9)
        with nf.MonitoredSession(
            graph, [*hooks, CheckpointSaver(tmp_path, StepHookTrigger(9))]
        ) as s:
            s.loop(train, steps)
            return s.get([w, *(x for x in graph.variables if x.name.startswith("variable"))])

    assert job(1) == [-4]
    assert job(1, Average()) == [-8, -6]  # The average starts from the restored weight.
    assert job(1, Other(), Average()) == [-12, 7, -9]  # Its variable now has another name.
    assert job(1, Other()) == [-16, 7]
    assert job(1) == [-20]


def test_after_restore_follows_every_kind_of_restore(graph, tmp_path):
    w, train = line(SGD(1), [1] * 9)
    events = []

    class Listener(Hook):
        def after_session_creation(self, session):
            events.append("open")
            self.bare = session

        def after_restore(self, session, step):
            events.append((step, session.get(w)))

    hooks = [listener := Listener(), CheckpointSaver(tmp_path, StepHookTrigger(9)), StopAtStep(3)]
    with nf.MonitoredSession(graph, hooks) as session:
        session.loop(train, 1)
        snapshot = session.snapshot()
        for restorer in session, listener.bare:
            assert (session.loop(train), session.should_stop) == (2, True)
            restorer.restore(snapshot)
        session.loop(train, 1)
        session.restore(snapshot, variables=[w])
    nf.MonitoredSession(graph, hooks).close()
    assert events == ["open", (1, -1), (1, -1), (2, -1), "open", (2, -1)]


def test_clear_stop_lets_training_go_on(graph):
    _, train = line(SGD(1), [1] * 20)
    hooks = [last := StopAtStep(2), nf.hooks.EarlyStopping("loss", patience=2)]
    with nf.MonitoredSession(graph, hooks) as session:
        session.request_stop()
        session.clear_stop()
        assert session.loop(train) == 2
        session.clear_stop()
        assert session.should_stop
        last.last_step = 99
        for steps in 3, 2:
            session.clear_stop()
            for _ in range(steps):
                assert session.loop(train, 1) == 1
                session.report({"loss": 1})
            assert session.should_stop
        session.request_stop(by=last)
        session.clear_stop(by=hooks[1])
        assert session.should_stop
        session.clear_stop(by=last)
        assert not session.should_stop


def test_targets_follow_freezing_and_leave_out_a_skipped_update(graph):
    w, other = nf.Variable(0.0), nf.Variable(0.0)
    slope = nf.data.Dataset(np.float32([1, np.nan, 2, 4, 8])).next()
    train = SGD(1).minimize((w + other) * slope)
    with nf.MonitoredSession(graph, [hook := Sums(w), nf.hooks.NanGuard(skip=True)]) as session:
        session.loop(train, 2)
        w.trainable = False
        session.run(train)
        w.trainable = True
        session.run(train)
        assert hook.read(session)[:4] == [4, 0 - 1 - 3 - 3, -1 - 3 - 3 - 11, 11]


def test_an_unnamed_variable_never_starts_afresh_at_a_freezing(graph):
    class Totals(Hook):
        def __init__(self, initial):
            self.initial = initial

        def step_targets(self, optimizer):
            self.totals = {w: nf.Variable(self.initial(w)) for _, w in optimizer.gradients}
            return [total.assign_add(1.0) for total in self.totals.values()]

    first, second = nf.Variable(10.0), nf.Variable(20.0)
    train = SGD(1).minimize(first + second)
    with nf.MonitoredSession(graph, [hook := Totals(lambda w: w)]) as session:
        session.loop(train, 2)
        first.trainable = False
        session.run(train)
        assert session.get(hook.totals[second]) == 23
    with nf.MonitoredSession(graph, [Totals(lambda w: 0.0)]) as session:
        session.run(train)
        first.trainable = True
        for _ in range(2):
            with pytest.raises(InvalidArgumentError, match="Give it a name"):
                session.run(train)


def test_a_hooks_random_op_draws_the_same_numbers_in_each_session():
    class Walk(Hook):
        def step_targets(self):
            self.position = nf.Variable(0.0)
            return self.position.assign_add(nf.random.normal([]))

    with nf.Graph(seed=0) as graph:
        _, train = line(SGD(1), [1, 2])
    ends = []
    for hooks in [walk := Walk()], [walk], [Walk(), Walk()]:
        with nf.MonitoredSession(graph, hooks) as session:
            session.loop(train)
            ends += session.get([hook.position for hook in hooks])
    assert ends[0] == ends[1] == ends[2] != ends[3]
