"""The base class of layers: where weights may be made, and freezing them."""

from types import SimpleNamespace

import numpy as np
import pytest

import numflow as nf
from numflow import nn
from numflow.errors import FailedPreconditionError, InvalidArgumentError


class Calling(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.Dense(2)(x),
        lambda x: nn.Sequential(nn.MultiHeadAttention(1))(x),
        lambda x: x * nf.Variable(1.0),
        lambda x: nf.scan(lambda c, row: (c, nn.Dense(2)(row)), None, x)[1],
    ],
)
@pytest.mark.parametrize("outer", [Calling, nn.Sequential])
def test_weights_made_in_a_call_are_refused(graph, outer, function):
    with pytest.raises(InvalidArgumentError, match=r"new weights; make it in __init__\(\) or bu"):
        outer(function)(nf.ones((3, 2)))


def test_layers_may_be_made_in_build_in_a_scan_and_without_weights(graph):
    x = nf.ones((3, 2))
    model = nn.Sequential(nn.MultiHeadAttention(1), Calling(lambda x: nn.Flatten()(x)))
    model(model(x))
    nf.scan(lambda c, row: (c, nn.Dense(2)(row)), None, x)
    assert (len(model.variables), len(graph.variables)) == (4, 7)


def test_a_layer_unfrozen_within_a_frozen_one_stays_so(graph):
    model = nn.Sequential(nn.MultiHeadAttention(1), head := nn.Dense(2))
    model.trainable = False
    head.trainable = True
    model(model(nf.ones((3, 2))))
    assert [v.name for v in model.trainable_variables] == [v.name for v in head.variables]
    model.trainable = True
    assert len(model.trainable_variables) == 6


@pytest.fixture
def job(graph):
    base, head = (nn.Dense(1, use_bias=False, weight_initializer=1) for _ in range(2))
    loss, optimizer = nf.sum(head(base(nf.ones((1, 1))))), nf.optimizers.SGD(0.125)
    with nf.Session(graph) as session:

        def moved(train):
            before = session.get([base.weights, head.weights])
            session.run(train)
            return np.not_equal(before, session.get([base.weights, head.weights])).ravel().tolist()

        yield SimpleNamespace(**locals())


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("what", ["layer", "variable"])
def test_an_op_that_would_ignore_a_switch_is_refused(job, what, trainable):
    switched = job.base if what == "layer" else job.base.weights
    switched.trainable = not trainable
    train = job.optimizer.minimize(job.loss)
    assert job.moved(train) == [not trainable, True]
    switched.trainable = trainable
    for run in job.session.run, job.session.loop, lambda op: job.session.run([job.loss, op]):
        with pytest.raises(FailedPreconditionError, match=r"(?s)minimize again.*test_layers.py"):
            run(train, 1) if run == job.session.loop else run(train)
    assert job.session.get(job.graph.global_step) == 1
    job.session.run(job.loss)
    switched.trainable = not trainable
    assert job.moved(train) == [not trainable, True]
    switched.trainable = trainable
    second = job.optimizer.minimize(job.loss)
    assert job.moved(second) == [trainable, True]
    switched.trainable = not trainable
    with pytest.raises(FailedPreconditionError, match="minimize again"):
        job.session.run(second)


@pytest.mark.parametrize("switches_back", [False, True])
def test_a_switch_between_two_minimize_calls_leaves_each_op_as_built(job, switches_back):
    both = job.optimizer.minimize(job.loss)
    job.session.run(both)
    job.head.trainable = False
    base_only = job.optimizer.minimize(job.loss)
    job.head.trainable = switches_back
    for _ in range(2):
        assert [job.moved(both), job.moved(base_only)] == [[True, True], [True, False]]


def test_a_hook_that_freezes_a_layer_ends_the_loop_on_that_step(job):
    class Freeze(nf.hooks.TriggeredHook):
        def on_trigger(self, step, elapsed, run_result, session):
            job.base.trainable = False

    train = nf.optimizers.Accumulate(job.optimizer, 2).minimize(job.loss)
    with nf.MonitoredSession(job.graph, [Freeze(nf.hooks.StepHookTrigger(2))]) as session:
        with pytest.raises(FailedPreconditionError, match="was frozen after"):
            session.loop(train, 5)
        assert session.get(job.graph.global_step) == 2


def test_freezing_only_running_averages_is_noticed(job):
    norm = nn.BatchNorm(use_scale=False, use_bias=False)
    train = job.optimizer.minimize(nf.sum(norm(job.base(nf.ones((2, 1))), training=True)))
    norm.trainable = False
    with pytest.raises(FailedPreconditionError, match="'batch_norm/mean' was frozen"):
        job.session.run(train)
