"""`Accumulate`, and clipping."""

import numpy as np
import pytest
from support import assert_close, assert_identical, calls_of, plan_for, state_of

import numflow as nf
from numflow.compiler.plan import Order
from numflow.declarations.training_ops import TrainingOps
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.core import contents
from numflow.graph.op import Kind
from numflow.optimizers import SGD, Accumulate, Adam
from numflow.runtime.loop import Loop

RULES = {"sgd": lambda: SGD(0.1), "momentum": lambda: SGD(0.1, 0.5), "adam": lambda: Adam(0.1)}
RULES["clipped"] = lambda: SGD(0.1, clip_norm=0.01)


class Fit:
    """A small network on `rows` rows. Its batches may also be fed."""

    def __init__(self, optimizer, batch=4, rows=40, epochs=1, shuffle=False):
        random = np.random.default_rng(0)
        self.arrays = random.standard_normal((rows, 3)), random.standard_normal((rows, 2))
        with nf.Graph(seed=0) as self.graph:
            data = nf.data.Dataset(self.arrays).repeat(epochs).batch(batch)
            self.x, self.y = (data.shuffle() if shuffle else data).next()
            first, second = (nf.nn.Dense(n, dtype="float64") for n in (5, 2))
            model = nf.nn.Sequential(first, nf.tanh, second)
            self.loss = nf.mean(nf.square(model(self.x) - self.y))
            self.train, self.variables = optimizer.minimize(self.loss), model.variables

    def trained(self, bounds=None):
        with nf.Session(self.graph) as session:
            if bounds is None:
                session.loop(self.train)
            for start, stop in bounds or ():
                x, y = (array[start:stop] for array in self.arrays)
                session.run(self.train, {self.x: x, self.y: y})
            return session.get([*self.variables, self.graph.global_step])


def assert_all_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, ulps=1024)


def scalar_job(optimizer):
    """A variable at 0, and a step whose gradient is fed."""
    w, g = nf.Variable(0.0), nf.placeholder("float32", [])
    return w, g, optimizer.apply_gradients([(g, w)])


@pytest.mark.parametrize("rule", RULES)
def test_unequal_micro_batches_give_the_big_batchs_update(rule):
    small = Fit(Accumulate(RULES[rule](), 3))
    pieces = [(0, 1), (1, 14), (14, 20), (20, 29), (29, 31), (31, 40)]
    assert_all_close(small.trained(pieces), Fit(RULES[rule](), batch=20).trained())


def test_a_short_last_batch_counts_by_its_size():
    small = Fit(Accumulate(SGD(0.1), 3), batch=16, epochs=2)
    assert_all_close(small.trained(), Fit(SGD(0.1), batch=40, epochs=2).trained())


def test_a_window_of_one_is_the_plain_optimizer():
    assert_identical(Fit(Accumulate(Adam(0.1), 1)).trained(), Fit(Adam(0.1)).trained())


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_ten_batches_in_windows_of_four(drop_remainder):
    def schedule(step):
        return 0.1 / (step + 1)

    small = Fit(Accumulate(SGD(schedule), 4, drop_remainder=drop_remainder)).trained()
    assert_all_close(
        small, Fit(SGD(schedule), 16, 40).trained([(0, 16), (16, 32), (32, 40)][: small[-1]])
    )
    assert small[-1] == 3 - drop_remainder


def test_a_dropped_remainder_does_not_reach_the_next_pass(graph):
    data, w = nf.data.Dataset(np.float32([1, 3, 100])), nf.Variable(0.0)
    train = Accumulate(SGD(1), 2, drop_remainder=True).minimize(w * data.next())
    with nf.Session(graph) as session:
        for passes in 1, 2:
            assert (session.loop(train), session.get(w)) == (1, -2 * passes)
            session.rewind(data)


def test_a_fed_batch_neither_reads_nor_ends_the_dataset():
    job = Fit(Accumulate(SGD(0.1), 4), batch=40)
    with nf.Session(job.graph) as session:
        session.run(job.train, {job.x: job.arrays[0], job.y: job.arrays[1]})
        assert session.get(job.graph.global_step) == 0
        assert session.loop(job.train) == 1


def test_another_datasets_end_does_not_close_the_window():
    job = Fit(Accumulate(SGD(0.1), 4))
    with job.graph:
        other = nf.data.Dataset(np.arange(1)).next()
    with nf.Session(job.graph) as session:
        session.run([job.train, other])
        assert session.get(job.graph.global_step) == 0


def test_token_counts_weigh_and_an_empty_micro_batch_adds_no_nan(graph, rng):
    values, mask = nf.placeholder("float64", [None]), nf.placeholder("float64", [None])
    w, tokens = nf.Variable(np.float64(0)), nf.sum(mask)
    train = Accumulate(SGD(1), 3, weight=tokens).minimize(nf.sum(w * values * mask) / tokens)
    batches = rng.standard_normal((3, 100))
    with nf.Session(graph) as session:
        for batch, count in zip(batches, (10, 100, 0), strict=True):
            session.run(train, {values: batch, mask: np.arange(100) < count})
        assert_close(session.get(w), -np.mean([*batches[0, :10], *batches[1]]))
        before = session.get(w)
        session.loop(train, 1, {values: batches[0], mask: np.zeros(100)})
        assert session.get([w, graph.global_step]) == [before, 2]


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf])
def test_a_bad_weight_fails_the_run_and_changes_nothing(graph, bad):
    weight = nf.placeholder("float32", [])
    _, g, train = scalar_job(Accumulate(SGD(1), 2, weight=weight))
    with nf.Session(graph) as session:
        session.run(train, {g: 1, weight: 5})
        before = state_of(session)
        with pytest.raises(InvalidArgumentError, match="weight must be finite and not negative"):
            session.run(train, {g: 1, weight: bad})
        assert_identical(state_of(session), before)


def test_clipping_follows_the_mean(graph):
    w, g, train = scalar_job(Accumulate(SGD(1, clip_norm=1), 2))
    with nf.Session(graph) as session:
        for value in 10, -9:
            session.run(train, {g: value})
        assert session.get(w) == -0.5


@pytest.mark.parametrize("scale", [0, 0.1, 1, 1e30])
def test_clip_norm_is_over_all_gradients_together(graph, scale):
    a, b = nf.Variable([0.0, 0.0]), nf.Variable(np.float64(0))
    train = SGD(1, clip_norm=2.5).apply_gradients([([3 * scale, 0.0], a), (4.0 * scale, b)])
    with nf.Session(graph) as session:
        session.run(train)
        found = session.get(a)[0], session.get(b)
        np.testing.assert_allclose(found, -np.array([3, 4]) * min(scale, 0.5), 1e-6)


def test_an_inf_does_not_outlive_its_window(graph):
    w, g, train = scalar_job(Accumulate(SGD(1), 2))
    with nf.Session(graph) as session:
        session.loop(train, 1, {g: np.inf})
        session.set({w: 0})
        session.loop(train, 1, {g: 3})
        assert session.get(w) == -3


def test_flush_applies_a_short_window_and_does_nothing_to_an_empty_one(graph):
    optimizer = Accumulate(SGD(1, momentum=0.5), 4)
    with pytest.raises(FailedPreconditionError, match="nothing to flush"):
        optimizer.flush  # noqa: B018
    w, g, train = scalar_job(optimizer)
    with nf.Session(graph) as session:
        for value in 1, 3:
            session.run(train, {g: value})
        for _ in range(2):
            session.run(optimizer.flush)
            assert session.get([w, graph.global_step]) == [-2, 1]
        session.loop(train, 1, {g: 8})
        assert session.get(w) == -2 - (1 + 8)


def test_stopping_in_a_window_and_resuming_changes_no_bit():
    job = Fit(Accumulate(Adam(0.1), 4), batch=7, epochs=3, shuffle=True)
    with nf.Session(job.graph) as first, nf.Session(job.graph) as second:
        for _ in range(3):
            first.run([job.train, job.loss])
        second.set(dict(zip(contents(job.graph).state, state_of(first), strict=True)))
        assert second.loop(job.train) == 5
        assert_identical(second.get([*job.variables, job.graph.global_step]), job.trained())


def test_hooks_and_loops_count_updates_and_windows_between_stay_native(monkeypatch):
    job, fired, runs = Fit(Accumulate(SGD(0.1), 4), epochs=None), [], []

    class Note(nf.hooks.TriggeredHook):
        def on_trigger(self, step, elapsed, run_result, session):
            fired.append(step)

    count = Loop.count
    monkeypatch.setattr(Loop, "count", lambda *given: (runs.append(given[1]), count(*given)))
    hooks = [Note(nf.hooks.StepHookTrigger(50)), nf.hooks.StopAtStep(120)]
    with nf.MonitoredSession(job.graph, hooks) as session:
        assert session.loop(job.train, 7) == 7
        assert session.loop(job.train) == 113
    assert fired == [50, 100, 120]
    assert sum(runs) == 480
    assert len(runs) < 30


def test_a_micro_step_skips_the_optimizer_and_stores_no_gradient():
    stages = plan_for(Fit(Accumulate(Adam(0.1), 4)).train).stages
    for stage in stages:
        for call in stage.calls():
            assert stage.when or all(step.function != "sqrt" for step in call.formula.instructions)
            assert stage.when or None in call.node.shape or call.kind is not Kind.MATMUL
    commits = [call for stage in stages if stage.order is Order.COMMIT for call in stage.calls()]
    assert sum(call.kind is Kind.MATMUL for call in commits) == 4  # Two weights, in two branches.
    assert all(call.formula.instructions for call in commits if call.node.ndim)  # No copies.


def test_fetching_the_gradients_changes_no_bit():
    job = Fit(Accumulate(Adam(0.1), 3))
    [(operation, _, pairs, *_)] = TrainingOps.of(job.graph).all
    assert (operation, [w for _, w in pairs]) == (job.train, job.variables)
    gradients = [gradient for gradient, _ in pairs]
    assert len(calls_of(plan_for(job.train, fetches=gradients))) > len(
        calls_of(plan_for(job.train))
    )
    with nf.Session(job.graph) as session:
        for _ in range(10):
            session.run([job.train, gradients])
        assert_identical(session.get([*job.variables, job.graph.global_step]), job.trained())


def test_it_stands_in_for_the_optimizer(graph):
    inner, w = SGD(1), nf.Variable(0.0)
    scale, optimizer = inner.lr_scale, Accumulate(inner, 2)
    train = optimizer.minimize(loss := 3 * w, advance_step=False)
    assert (graph.optimizers, optimizer.lr_scale) == ([optimizer], scale)
    with nf.Session(graph) as session:
        session.set({optimizer.lr_scale: 2})
        assert session.loop(train, 5) == 5
        assert session.get([w, graph.global_step]) == [-12, 0]
    inner.minimize(loss)
    assert graph.optimizers == [optimizer, inner]


def test_windows_of_different_lengths_advance_the_step_once_a_run(graph):
    a, b, c = (nf.Variable(0.0) for _ in range(3))
    twos = Accumulate(SGD(1), 2)
    train = [twos.minimize(a * 1), twos.minimize(b * 2), Accumulate(SGD(1), 3).minimize(c * 1)]
    with nf.Session(graph) as session:
        assert session.loop(train, 4) == 4  # Runs 2, 3, 4 and 6.
        assert session.get([a, b, c, graph.global_step]) == [-3, -6, -2, 4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Accumulate(SGD(1), -1), "every must be at least 0"),
        (lambda: Accumulate(SGD(1), 2.0), "every must be an integer"),
        (lambda: Accumulate(SGD, 2), "needs an update rule"),
        (lambda: Accumulate(Accumulate(SGD(1), 2), 2), "needs an update rule"),
        (lambda: Accumulate(SGD(1), 2, weight=nf.ones([3])), "must be a scalar"),
        (lambda: Accumulate(SGD(1), 2, weight=-1), "weight must be at least 0"),
        (lambda: Adam(1, clip_norm=-1), "clip_norm must be at least 0"),
    ],
)
def test_bad_settings_are_refused(graph, make, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make()


def test_settings_of_zero_turn_clipping_and_accumulation_off(graph):
    w, g, train = scalar_job(Accumulate(SGD(1, clip_norm=0), 0))
    with nf.Session(graph) as session:
        session.run(train, {g: 5})
        assert session.get([w, graph.global_step]) == [-5, 1]
