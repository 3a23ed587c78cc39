"""What `LossLogger` reports."""

import numpy as np
import pytest

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.hooks import EarlyStopping, Evaluator, LossLogger, Recorder, StepHookTrigger

EACH = StepHookTrigger(1)


class Listener(nf.hooks.Hook):
    def begin(self):
        self.heard = []

    def on_metrics(self, step, metrics):
        self.heard += [(step, *item) for item in metrics.items()]


def job(losses, batch=1, every=1):
    """The loss of a batch is the mean of its `losses`."""
    w, x = nf.Variable(1.0), nf.data.Dataset(np.float32(losses)).batch(batch).next()
    optimizer = nf.optimizers.Accumulate(nf.optimizers.SGD(0.0), every)
    return optimizer.minimize(loss := nf.mean(w * x)), loss


@pytest.mark.parametrize("is_given", [False, True])
def test_a_window_is_logged_and_reported_as_its_weighted_mean(graph, caplog, is_given):
    train, loss = job([1, 2, 3, 10, 1, 1, 7], batch=2, every=2)
    logger, listener = LossLogger(EACH, loss=loss if is_given else None), Listener()
    with nf.MonitoredSession(graph, [listener, logger, LossLogger(EACH)]) as session:
        session.loop(train)
    assert listener.heard == [(1, "loss", 4), (2, "loss", 3)]
    assert [line.split(") ")[1] for line in caplog.messages[::2]] == ["loss = 4", "loss = 3"]


def test_early_stopping_on_the_loss_in_a_cell_that_is_run_twice(graph):
    for best in 3, 2:
        train, _ = job([5, best, 4, 4, 0])
        stopper = EarlyStopping("loss", patience=2)
        with nf.MonitoredSession(graph, [stopper, LossLogger(EACH)]) as session:
            assert (session.loop(train), stopper.best) == (4, best)


def test_a_watched_loss_has_one_meaning(graph):
    train, _ = job([1] * 9)
    stopper, held_out = EarlyStopping("loss"), Evaluator({"loss": nf.constant(7.0)}, EACH)
    with nf.MonitoredSession(graph, [LossLogger(EACH), held_out, stopper]) as session:
        assert (session.loop(train), stopper.best) == (6, 7)
    with nf.MonitoredSession(graph, [LossLogger(EACH, report=False), stopper]) as session:
        session.run(train)
        session.report({"loss": 7})
    with nf.MonitoredSession(graph, [LossLogger(EACH), stopper]) as session:
        assert session.loop(train) == 6  # It is too late to go by the program's loss.
        with pytest.raises(InvalidArgumentError, match=r"report=False"):
            session.report({"loss": 7})
    both = nf.cycle(train, job([2] * 9)[0])
    with (
        pytest.raises(InvalidArgumentError, match=r"trains on \['loss/0', 'loss/1'\]"),
        nf.MonitoredSession(graph, [LossLogger(EACH), stopper]) as session,
    ):
        session.loop(both)


@pytest.mark.parametrize("by_epochs", [False, True])
def test_the_programs_own_loss_is_watched_in_place_of_the_loggers(graph, tmp_path, by_epochs):
    w, data = nf.Variable(0.0), nf.data.Dataset(np.float32([1] * (2 if by_epochs else 99)))
    train = nf.optimizers.SGD(1.0).minimize(w * data.next())
    for losses in [9, 5, 6], [7, 1]:
        stopper, slower = EarlyStopping("loss", patience=2), nf.hooks.ReduceOnPlateau("loss")
        saver = nf.hooks.CheckpointSaver(tmp_path, StepHookTrigger(99))
        with nf.MonitoredSession(graph, [LossLogger(EACH), stopper, slower, saver]) as session:
            for loss in losses:
                if by_epochs:
                    session.rewind(data)
                session.loop(train, None if by_epochs else 2)
                session.report({"loss": loss})
    assert (stopper.best, stopper.best_step, slower.best) == (5, 4, 5)
    with nf.Session(graph) as session:
        session.restore(tmp_path)
        assert session.get([graph.global_step, w]) == [8, -4]


def test_a_recorder_does_not_get_the_loss_twice(graph):
    class Rows(Recorder):
        def record(self, session, step, values):
            rows.append((step, values))

    rows, (train, _) = [], job([1, 2])
    with nf.MonitoredSession(graph, [LossLogger(EACH), Rows(every=2)]) as session:
        session.loop(train)
    assert rows == [(2, {"loss": 2})]
