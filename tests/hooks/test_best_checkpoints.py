"""`CheckpointSaver(monitor=...)`."""

import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file

import numflow as nf
from numflow import hooks
from numflow.errors import InvalidArgumentError
from numflow.hooks import CheckpointSaver, StepHookTrigger


class Reporter(hooks.TriggeredHook):
    """Reports `values[step - 1]` as "error", and counts its firings."""

    def __init__(self, *values):
        super().__init__(StepHookTrigger(1), trigger_at_end=False)
        self.values, self.firings = values, 0

    def on_trigger(self, step, elapsed, run_result, session):
        self.firings += 1
        if self.values:
            session.report({"error": self.values[step - 1]})

    def state_dict(self):
        return {"firings": self.firings}

    def load_state_dict(self, state):
        self.firings = state["firings"]


class Later(Reporter):
    pass


@pytest.fixture
def descent(graph):
    """w is minus the step."""
    return nf.optimizers.SGD(1.0).minimize(nf.Variable(0.0, "w"))


def saver_of(folder, **options):
    return CheckpointSaver(folder, StepHookTrigger(3), 1, **{"monitor": "error"} | options)


def best_steps(saver):
    """The steps of the best files, by the weights that they hold."""
    return [-int(load_file(path)["w"]) for path in saver.best_paths]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_the_best_survive_pruning_a_crash_and_a_resume(graph, descent, tmp_path, mode, sign):
    values = sign * np.array([np.nan, 2, 5, 3, 1, 3, 9, 1.5, 2, 9])
    saver = saver_of(tmp_path, mode=mode, keep_best=3)
    assert saver.best_path is None
    with pytest.raises(KeyError), nf.MonitoredSession(graph, [saver, Reporter(*values)]) as session:
        {}[session.loop(descent, 5)]
    assert best_steps(saver) == [5, 2, 4]
    saver = pickle.loads(pickle.dumps(saver))
    with nf.MonitoredSession(graph, [saver, Reporter(*values)]) as session:
        assert (session.get("global_step"), best_steps(saver)) == (3, [5, 2, 4])
        session.loop(descent, 7)
    names = [f"best-0000000{step}" for step in (2, 5, 8)] + ["checkpoint-00000010"]
    assert sorted(path.stem for path in tmp_path.iterdir()) == names
    assert (best_steps(saver), saver.best_path) == ([5, 8, 2], tmp_path / f"{names[1]}.safetensors")


def test_a_rollback_loses_no_better_file(graph, descent, tmp_path):
    saver = saver_of(tmp_path, keep_best=2)
    with nf.MonitoredSession(graph, [saver]) as session:
        snapshot = session.snapshot()
        for rate, error in (1, 1.0), (2, 3.0), (3, 2.0):
            session.restore(snapshot)
            session.set({"sgd/lr_scale": rate})
            session.run(descent)
            session.report({"error": error})
    assert best_steps(saver) == [1, 3]
    assert len(list(tmp_path.glob("best-*"))) == 2


def test_a_file_has_the_measured_weights_and_later_hooks_state(graph, descent, tmp_path):
    def all_hooks():
        plateau = hooks.ReduceOnPlateau("error", patience=2, factor=0.5)
        return [Reporter(1, 3, 2), hooks.EarlyStopping("error", patience=2), plateau, Later()]

    saver = saver_of(tmp_path, keep_best=2)
    with nf.MonitoredSession(graph, [saver, *all_hooks()]) as session:
        assert (session.loop(descent), session.get("w")) == (3, -1)
        session.report({"error": 0.5})  # This is about the weights of step 1.
    assert best_steps(saver) == [1, 3]
    with nf.MonitoredSession(graph, listed := all_hooks()) as session:
        session.restore(saver.best_paths[1])
        assert (listed[-1].firings, session.get("sgd/lr_scale")) == (3, 0.5)


def test_a_report_that_causes_a_rollback_is_saved_as_it_was(graph, descent, tmp_path):
    class GoesBack(hooks.Hook):
        def after_session_creation(self, session):
            self.start = session.snapshot()

        def on_metrics(self, session):
            session.restore(self.start)

    with nf.MonitoredSession(graph, [saver := saver_of(tmp_path), GoesBack()]) as session:
        session.loop(descent, 2)
        session.report({"error": 1})
    assert (best_steps(saver), load_file(saver.best_path)["global_step"]) == ([2], 2)


def test_files_of_other_jobs_and_metrics_stay(graph, descent, tmp_path):
    (tmp_path / "best-00000001.safetensors").write_text("mine")
    for monitor, value in ("error", 1), ("error", 2), ("loss", 3):
        for file in tmp_path.glob("checkpoint-*") if value == 2 else ():
            file.unlink()
        with nf.MonitoredSession(graph, [saver := saver_of(tmp_path, monitor=monitor)]) as session:
            assert saver.best_path is None
            session.run(descent)
            session.report({monitor: value})
    assert len(list(tmp_path.glob("best-*"))) == 4
    assert (tmp_path / "best-00000001.safetensors").read_text() == "mine"


def test_a_metric_that_never_comes_is_an_error_after_the_save(graph, descent, tmp_path):
    complaint = "CheckpointSaver watches 'error', which nothing reports"
    with pytest.raises(InvalidArgumentError, match=complaint):  # noqa: SIM117
        with nf.MonitoredSession(graph, [saver_of(tmp_path)]) as session:
            session.run(descent)
    assert [path.stem for path in tmp_path.iterdir()] == ["checkpoint-00000001"]
    with pytest.raises(InvalidArgumentError, match="need monitor="):
        saver_of(tmp_path, monitor=None, keep_best=3)
