"""`Recorder`, the base class of the plugins that gather values."""

from types import SimpleNamespace

import numpy as np
import pytest

import numflow as nf


class Notebook(nf.hooks.Recorder):
    def begin(self, graph):
        super().begin(graph)
        self.calls = []

    def record(self, session, step, values):
        self.calls.append((step, values))

    def train_from(self, session, step):
        self.calls.append(f"from {step}")

    def close(self, session, error):
        self.calls.append(error)


@pytest.fixture
def job():
    """The loss of step n is 101 - n."""
    with nf.Graph() as graph:
        w = nf.Variable(100.0, name="w")
        nf.Variable([1.0, 2.0], name="vector", trainable=False)
        train = nf.optimizers.SGD(1.0).minimize(w)
    return SimpleNamespace(graph=graph, train=train)


def test_it_gathers_the_loss_and_reports_as_python_numbers(job):
    hook = Notebook(every=10)
    with nf.MonitoredSession(job.graph, [hook]) as session:
        session.loop(job.train, 15)
        session.report({"loss": np.float32(0.1), "count": np.ones(1, int), "names": ["a"]})
    reported = {"reported/loss": 0.1, "count": 1, "names": ["a"]}
    assert hook.calls == ["from 0", (10, {"loss": 91}), (15, reported), (15, {"loss": 85}), None]
    assert [type(x) for x in hook.calls[2][1].values()] == [float, int, list]


def test_it_says_when_training_goes_on_from_an_earlier_step(job):
    hook = Notebook(every=10)
    with nf.MonitoredSession(job.graph, [hook]) as session:
        session.loop(job.train, 5)
        snapshot = session.snapshot()
        session.loop(job.train, 7)
        session.restore(snapshot)
        session.run("w")
        assert hook.calls == ["from 0", (10, {"loss": 91})]
        session.loop(job.train, 5)
    assert hook.calls[2:] == ["from 5", (10, {"loss": 91}), None]


def test_close_gets_the_error_that_ended_the_session(job):
    hook = Notebook()
    with pytest.raises(KeyError) as caught, nf.MonitoredSession(job.graph, [hook]):
        raise KeyError
    assert hook.calls == [caught.value]


def test_arrays_are_refused_unless_the_subclass_takes_them(job):
    class Arrays(Notebook):
        takes_arrays = True

    with pytest.raises(nf.errors.InvalidArgumentError, match="records scalars, but 'v'"):
        nf.MonitoredSession(job.graph, [Notebook({"v": "vector"})])
    with nf.MonitoredSession(job.graph, [hook := Arrays({"v": "vector"}, every=1)]) as session:
        session.run(job.train)
    assert hook.calls[1][1]["v"].tolist() == [1, 2]


def test_under_accumulate_the_loss_is_the_windows_mean(graph):
    x = nf.data.Dataset(np.float32([1, 2, 3, 10, 5, 7])).batch(1).next()
    optimizer = nf.optimizers.Accumulate(nf.optimizers.SGD(0.0), 4)
    train = optimizer.minimize(nf.mean(x * nf.Variable(1.0)))
    with nf.MonitoredSession(graph, [hook := Notebook(every=1)]) as session:
        session.loop(train)
    assert hook.calls == ["from 0", (1, {"loss": 4}), (2, {"loss": 6}), None]
