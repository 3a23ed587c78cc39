"""The learning-rate range test."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from support import assert_identical, classifier, state_of

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.optimizers import SGD, Accumulate, Adam, RateSearch, find_learning_rate


@pytest.mark.parametrize("rule", [SGD, Adam])
@pytest.mark.parametrize("every", [1, 2])
def test_each_rate_replaces_the_schedule_for_one_update(graph, rule, every):
    """Both rules move w by the rate. The windows' losses are w + 1, and the data ends often."""
    w, x = nf.Variable(0.0), nf.data.Dataset(np.float32([0, 2] * 2)).batch(2 // every).next()
    optimizer = Accumulate(rule(lambda step: 0.0 * step), every)
    train = optimizer.minimize(nf.mean(w + x))
    with nf.Session(graph) as session:
        session.set({optimizer.lr_scale: 0.5})
        search = find_learning_rate(session, train, start=0.01, end=1, steps=11)
    np.testing.assert_allclose(search.rates, 10 ** np.linspace(-2, 0, 11))
    np.testing.assert_allclose(search.losses, 1 - search.rates.cumsum() + search.rates, atol=1e-5)


def test_the_session_and_its_hooks_notice_nothing_and_the_suggestion_trains(tmp_path):
    class Untouched(nf.hooks.Hook):
        def after_restore(self):
            raise AssertionError

    job, states = classifier(), []
    for searches in False, True:
        saver = nf.hooks.CheckpointSaver(tmp_path / str(searches), nf.hooks.StepHookTrigger(10))
        with nf.MonitoredSession(job.graph, [saver, Untouched()]) as session:
            session.loop(job.train, 3)
            if searches:
                search = find_learning_rate(session, job.train, end=1e4)
                assert not list(saver.directory.iterdir())
            session.loop(job.train, 3)
            states.append(state_of(session))
    assert_identical(*states)
    assert 1e-3 < search.suggestion < 0.2
    assert len(search.rates) < 100
    assert search.plot(Figure().subplots()).lines[-1].get_xdata()[0] == search.suggestion


def test_the_fall_after_a_spike_is_not_suggested():
    losses = np.interp(range(60), [0, 20, 30, 40, 44, 48, 59], [3, 3, 1, 1, 11, 0.9, 0.9])
    rates = np.geomspace(1e-5, 10, 60)
    assert rates[22] < RateSearch(rates, losses).suggestion < rates[27]
    with pytest.raises(FailedPreconditionError, match="did not fall"):
        _ = RateSearch(rates, np.arange(60.0)).suggestion


def test_feeds_come_from_a_function_and_other_ops_are_refused(graph):
    w, x = nf.Variable(0.0), nf.placeholder("float32", [])
    train, numbers = SGD(1.0).minimize(0 * w + x), iter(range(10))
    with nf.Session(graph) as session:
        search = find_learning_rate(session, train, steps=10, feeds=lambda: {x: next(numbers)})
        assert search.losses.tolist() == list(range(10))
        with pytest.raises(InvalidArgumentError, match="one optimizer's minimize"):
            find_learning_rate(session, w.assign(1))
        with pytest.raises(InvalidArgumentError, match="end must be above start"):
            find_learning_rate(session, train, start=1, end=0.1)
        with pytest.raises(FailedPreconditionError, match="nan before any update"):
            find_learning_rate(session, train, feeds={x: np.nan})


def test_a_stream_is_read_anew_unless_it_has_only_one_iterator(graph):
    w, numbers = nf.Variable(0.0), np.arange(30, dtype=np.float32)[:, None]
    shared, one = iter(numbers), w - nf.stop_gradient(w) + 1
    own, only = (
        SGD(0.0).minimize(one * nf.mean(nf.data.Dataset.from_iterable(f, ("float32", [1])).next()))
        for f in (lambda: iter(numbers), lambda: shared)
    )
    with nf.Session(graph) as session:
        session.loop(own, 2)
        assert find_learning_rate(session, own, steps=10).losses.tolist() == list(range(2, 12))
        assert session.run(graph.optimizers[0].loss, targets=own) == 2
        with pytest.raises(InvalidArgumentError, match="would use up the session's batches"):
            find_learning_rate(session, only)


@pytest.mark.parametrize("every", [1, 2])
def test_a_bad_batch_is_skipped_if_the_session_would_skip_it(graph, every):
    w, x = nf.Variable(0.0), nf.data.Dataset(np.float32([1, 1, np.nan])).repeat().batch(1).next()
    train = Accumulate(SGD(1.0), every).minimize(nf.mean(w + x))
    with nf.MonitoredSession(graph, [guard := nf.hooks.NanGuard(skip=True)]) as session:
        search = find_learning_rate(session, train, start=0.01, end=1, steps=11)
        assert (len(search.rates), guard.skipped) == (11, 0)
        np.testing.assert_allclose(search.losses[1:], 1 - search.rates.cumsum()[:-1], atol=1e-5)
        session.set({w: np.inf})
        with pytest.raises(FailedPreconditionError, match="before any update"):
            find_learning_rate(session, train)
