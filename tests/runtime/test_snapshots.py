"""Rolling a session back in memory."""

import gpus
import numpy as np
import pytest
from support import assert_identical, classifier, state_of

import numflow as nf
from numflow.errors import InvalidArgumentError

gpu = gpus.fixture("simulator")


class Tally(nf.hooks.TriggeredHook):
    """Counts its firings in an array that it changes in place."""

    def __init__(self):
        super().__init__(nf.hooks.StepHookTrigger(1), trigger_at_end=False)
        self.count = np.zeros(1)

    def on_trigger(self, step, elapsed, run_result, session):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class GoBackOnce(nf.hooks.Hook):
    """Takes a snapshot after its run `first`, and restores it after its run `last`."""

    def __init__(self, first, last, **options):
        self.first, self.last, self.options = first, last, options
        self.runs, self.kept = 0, None

    def after_session_run(self, run_context):
        self.runs += 1
        if self.runs == self.first:
            self.kept = run_context.session.snapshot(without=self)
        if self.runs == self.last:
            run_context.session.restore(self.kept, **self.options)

    def state_dict(self):
        return {"runs": self.runs, "kept": self.kept}

    def load_state_dict(self, state):
        self.runs, self.kept = state["runs"], state["kept"]


def summing(stream, every=1):
    """Training adds up the numbers 1, 2, 3 and so on, in windows of `every`."""
    numbers = np.arange(1, 41, dtype=np.float32)
    with nf.Graph(seed=0) as graph:
        if stream:
            data = nf.data.Dataset.from_iterable(lambda: numbers[:, None], ("float32", [1]))
        else:
            data = nf.data.Dataset(numbers).batch(1)
        w = nf.Variable(0.0)
        optimizer = nf.optimizers.Accumulate(nf.optimizers.SGD(every), every)
        return graph, w, optimizer.minimize(-w * nf.mean(data.next()))


def test_a_snapshot_can_be_restored_again_and_again_with_the_hooks_state():
    job, tally = classifier(), Tally()
    with nf.MonitoredSession(job.graph, [tally]) as session:
        session.loop(job.train, 5)
        snapshot = session.snapshot()
        session.loop(job.train, 9)
        expected = state_of(session)
        for _ in range(2):
            assert session.restore(snapshot) == ([], [])
            assert (session.get("global_step"), snapshot["step"], tally.count) == (5, 5, 5)
            session.loop(job.train, 9)
            assert_identical(state_of(session), expected)


def check_a_rollback_inside_a_window(stream, device):
    graph, w, train = summing(stream, every=2)
    with nf.MonitoredSession(graph, [hook := GoBackOnce(3, 8)], device=device) as session:
        assert session.loop(train, 5) == 5
        assert (session.get(w), session.get("global_step"), hook.runs) == (55, 5, 15)


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_ends_at_the_same_step_after_a_rollback_into_a_window(stream):
    check_a_rollback_inside_a_window(stream, "cpu")


def test_a_rollback_on_cuda(gpu):
    check_a_rollback_inside_a_window(False, "cuda")


@pytest.mark.parametrize("stream", [False, True])
def test_a_rollback_can_pass_over_the_batches_since(stream):
    graph, w, train = summing(stream)
    with nf.MonitoredSession(graph, [GoBackOnce(2, 5, rewind_data=False)]) as session:
        assert session.loop(train, 6) == 6
        assert session.get(w) == 1 + 2 + 6 + 7 + 8 + 9


def test_an_endless_loop_can_be_rolled_back_to_before_its_start():
    class GoBackAtFive(GoBackOnce):
        def next_due(self, step):
            return step + 1 if self.runs < 5 else None

    graph, w, train = summing(stream=False)
    with nf.MonitoredSession(graph, [GoBackAtFive(1, 5)]) as session:
        session.loop(train, 3)
        assert session.loop(train) == 37
        assert session.get(w) == sum(range(41))


def test_a_cycle_goes_on_from_its_place_in_the_snapshot(graph):
    w = nf.Variable(1.0)
    double, add = w.assign(2 * w), nf.optimizers.SGD(1.0).minimize(-w)
    with nf.MonitoredSession(graph, [GoBackOnce(4, 8)]) as session:
        assert session.loop(nf.cycle(double, double, add), 3) == 3
        assert session.get(w) == 85


def test_a_snapshot_in_a_hooks_state_survives_a_checkpoint(tmp_path):
    graph, w, train = summing(stream=False)
    with nf.MonitoredSession(graph, [GoBackOnce(2, 5, rewind_data=False)]) as session:
        session.loop(train, 3)
        session.save(tmp_path / "saved")
    with nf.MonitoredSession(graph, [GoBackOnce(2, 5, rewind_data=False)]) as session:
        session.restore(tmp_path / "saved")
        session.loop(train, 3)
        assert session.get(w) == 1 + 2 + 6 + 7 + 8 + 9


def test_a_snapshot_restores_chosen_variables_and_other_dicts_are_refused():
    graph, w, train = summing(stream=False)
    with nf.Session(graph) as session:
        snapshot = session.snapshot()
        session.loop(train, 2)
        session.restore(snapshot, variables=[w])
        assert session.get([w, graph.global_step]) == [0, 2]
        with pytest.raises(InvalidArgumentError, match=r"use session\.set"):
            session.restore({w.name: 1.0})
