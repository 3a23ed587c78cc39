"""EarlyStopping and ReduceOnPlateau: directions, names, the best weights and their state."""

import pickle

import numpy as np
import pytest
from support import ROOT, assert_identical, state_of

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError, NumflowError
from numflow.hooks import (
    CheckpointSaver,
    EarlyStopping,
    Evaluator,
    NoHookTrigger,
    ReduceOnPlateau,
    StepHookTrigger,
    StopAtStep,
)

GOLDENS = ROOT / "tests" / "goldens" / "hooks_v1"


@pytest.fixture
def descent(graph):
    """w is minus the step."""
    return nf.optimizers.SGD(1.0).minimize(nf.Variable(0.0, "w"))


@pytest.fixture
def six_batches(graph):
    """The same, on data that ends."""
    data = nf.data.Dataset(np.ones(6, np.float32))
    return nf.optimizers.SGD(1.0).minimize(nf.Variable(0.0, "w") * data.next()), data


def best_at(graph, step, every=2):
    miss = nf.abs(graph["w"] + step)
    return Evaluator({"val_loss": miss}, StepHookTrigger(every), log=False)


@pytest.mark.parametrize("kind", [EarlyStopping, ReduceOnPlateau])
def test_the_direction_comes_from_a_well_known_name_or_must_be_given(kind):
    lower = "val_loss", "loss/1", "error_rate", "valRMSE", "dice_loss", "test/cross_entropy"
    higher = "val_accuracy", "acc", "roc_auc", "macro_f1", "top5_acc", "recall@10", "ValAccuracy"
    assert {kind(name).mode for name in lower} == {"min"}
    assert {kind(name).mode for name in higher} == {"max"}
    for name in "m", "score", "neg_log_loss", "accuracy_drop", "1-accuracy", "gloss", "loss_scale":
        with pytest.raises(InvalidArgumentError, match="mode='min' or mode='max'"):
            kind(name)
    assert kind("val_loss", mode="max").mode == "max"


def test_an_accuracy_keeps_the_highest(graph, descent):
    with nf.MonitoredSession(graph, [EarlyStopping("val_accuracy", patience=2)]) as session:
        for value in 0.5, 0.9, 0.7, 0.6:
            session.run(descent)
            session.report({"val_accuracy": value})
        assert (session.should_stop, session.get("w")) == (True, -2)


@pytest.mark.parametrize("kind", [EarlyStopping, ReduceOnPlateau])
def test_a_name_that_nobody_reports_is_an_error_as_soon_as_that_is_clear(graph, descent, kind):
    refusal = pytest.raises(InvalidArgumentError, match=r"nothing reports.*\['val_loss'\]")
    with refusal:  # A slip for what an Evaluator will report.
        nf.MonitoredSession(graph, [best_at(graph, 2), kind("val_los", mode="min")])
    hooks = [best_at(graph, 2), kind("accuracy"), StopAtStep(9)]
    with refusal, nf.MonitoredSession(graph, hooks) as session:
        try:
            session.loop(descent)  # The caller will have no turn to report it.
        finally:
            assert session.get("global_step") == 0
    with refusal, nf.MonitoredSession(graph, [kind("val_los", mode="min")]) as session:
        for step in range(9):
            assert step < 2
            session.run(descent)
            session.report({"val_loss": 1})
    with refusal, nf.MonitoredSession(graph, [best_at(graph, 2), kind("accuracy")]) as session:
        session.loop(descent, 3)


@pytest.mark.parametrize("reporter", ["evaluator", "caller"])
def test_a_name_that_five_evaluations_lack_is_refused(graph, descent, reporter):
    hooks = [EarlyStopping("val_accuracy"), *[best_at(graph, 2)] * (reporter == "evaluator")]
    refusal = pytest.raises(InvalidArgumentError, match=r"nothing reports.*\['val_loss'\]")
    with refusal, nf.MonitoredSession(graph, hooks) as session:
        for done in range(99):
            assert done < 6
            session.loop(descent, 2)
            if reporter == "caller":
                session.report({"val_loss": 1})


def test_a_misspelt_direction_word_is_pointed_out():
    with pytest.raises(InvalidArgumentError, match="Did you mean 'val_loss'"):
        EarlyStopping("val_los")


def test_a_metric_that_comes_seldom_is_not_refused(graph, descent):
    class Costly(nf.hooks.TriggeredHook):
        def on_trigger(self, step, elapsed, run_result, session):
            session.report({"bleu": 0.5})

    stopper = EarlyStopping("top5_acc", patience=1)
    with nf.MonitoredSession(graph, [stopper]) as session:
        for _ in range(9):
            session.loop(descent, 4)
            session.report({"top1_acc": 0.1, "loss": 1})
        session.report({"top5_acc": 0.5})
    assert stopper.best_step == 36
    hooks = [best_at(graph, 2), Costly(StepHookTrigger(30)), stopper := EarlyStopping("bleu")]
    with nf.MonitoredSession(graph, hooks) as session:
        session.loop(descent, 40)
    assert stopper.best_step == 30


def test_after_a_stop_only_the_callers_usual_evaluation_sees_the_last_weights(graph, descent):
    miss = nf.abs(graph["w"] + 2)
    with nf.MonitoredSession(graph, [EarlyStopping("val_loss"), StopAtStep(5)]) as session:
        for _ in range(2):
            session.loop(descent, 2)
            session.report({"val_loss": session.run(miss)})
        session.loop(descent)
        assert [session.run(x) for x in ("global_step", miss, "w", miss)] == [5, 3, -2, 0]


def test_a_restore_to_an_earlier_step_takes_back_stop_at_step(graph, descent, tmp_path):
    with nf.MonitoredSession(graph, [StopAtStep(5)]) as session:
        session.loop(descent, 3)
        session.save(tmp_path / "early")
        session.loop(descent)
        session.restore(tmp_path / "early")
        assert (session.loop(descent), session.should_stop) == (2, True)
        session.request_stop()
        session.restore(tmp_path / "early")
        assert session.should_stop


@pytest.mark.parametrize("natively", [True, False])
@pytest.mark.parametrize(("best", "last"), [(4, 7), (4, 8), (7, 7)])
def test_the_open_session_has_the_best_weights_after_a_stop(graph, descent, best, last, natively):
    hooks = [best_at(graph, best), EarlyStopping("val_loss"), StopAtStep(last)]
    with nf.MonitoredSession(graph, hooks) as session:
        while not session.should_stop:
            session.loop(descent) if natively else session.run(descent)
        assert session.run("w") == -best
    assert hooks[0].values == {"val_loss": last - best}


def test_the_end_of_the_data_brings_the_best_weights_and_a_rewind_the_last(graph, six_batches):
    train, data = six_batches
    hooks = [best_at(graph, 2, every=1), EarlyStopping("val_loss", patience=99)]
    with nf.MonitoredSession(graph, hooks) as session:
        assert (session.loop(train), session.run("w")) == (6, -2)
        assert (session.loop(train), session.run("w")) == (0, -2)
        session.rewind(data)
        assert (session.loop(train, 1), session.run("w")) == (1, -7)


def test_a_caller_that_evaluates_after_each_epoch_sees_the_last_weights(graph, six_batches):
    train, data = six_batches
    with nf.MonitoredSession(graph, [EarlyStopping("val_loss")]) as session:
        seen = []
        for _ in range(3):
            session.rewind(data)
            session.loop(train)
            assert session.should_stop
            seen.append(session.get("w"))
            session.report({"val_loss": abs(seen[-1] + 12)})
        assert (seen, session.run("w")) == ([-6, -12, -18], -12)


def test_a_model_saved_after_a_stop_has_the_best_of_the_callers_reports(graph, descent, tmp_path):
    x = nf.placeholder("float32", [])
    with nf.MonitoredSession(graph, [EarlyStopping("val_loss"), StopAtStep(5)]) as session:
        for value in 2, 1, 3:
            session.run(descent)
            session.report({"val_loss": value})
        session.loop(descent)
        nf.save(tmp_path / "model", session, inputs={"x": x}, outputs={"y": x * graph["w"]})
    assert nf.load(tmp_path / "model")(x=1.0) == {"y": -2}


def test_more_steps_go_on_from_the_last_weights_with_any_of_two_stoppers(graph, descent, tmp_path):
    metrics = {"val_loss": nf.abs(graph["w"] + 2), "accuracy": -nf.abs(graph["w"] + 4)}

    def fit(folder, last_step, *names):
        hooks = [Evaluator(metrics, StepHookTrigger(2), log=False), StopAtStep(last_step)]
        hooks += [EarlyStopping(name, patience=9) for name in names]
        hooks.append(CheckpointSaver(tmp_path / folder, NoHookTrigger()))
        with nf.MonitoredSession(graph, hooks) as session:
            session.loop(descent)
            return hooks[0].values, hooks[-2].best, state_of(session)

    fit("resumed", 7, "val_loss", "accuracy")
    resumed, unbroken = fit("resumed", 10, "accuracy"), fit("unbroken", 10, "accuracy")
    assert resumed[:2] == unbroken[:2] == ({"val_loss": 8, "accuracy": -6}, 0)
    assert_identical(resumed[2], unbroken[2])


def test_weights_that_are_set_after_a_stop_are_trained_on(graph, six_batches):
    train, data = six_batches
    with nf.MonitoredSession(graph, [best_at(graph, 2), EarlyStopping("val_loss")]) as session:
        session.loop(train)
        session.rewind(data)
        session.set({"w": 100})
        assert (session.loop(train, 1), session.get("w")) == (1, 99)


class Tally(nf.hooks.Hook):
    def __init__(self, tag="", count=0):
        self.tag, self.total = tag, count

    def state_dict(self):
        return self.total

    def load_state_dict(self, state):
        self.total = state


def restored(graph, path, hooks):
    with nf.MonitoredSession(graph, hooks) as session:
        session.restore(path)
    return hooks


@pytest.mark.usefixtures("descent")
def test_state_is_matched_by_what_a_hook_watches(graph, tmp_path):
    path = tmp_path / "saved"
    hooks = [EarlyStopping("val_loss"), EarlyStopping("acc"), Tally("a", 1), Tally("b", 2)]
    with nf.MonitoredSession(graph, hooks) as session:
        session.report({"val_loss": 7, "acc": 0.5})
        session.save(path)
    stoppers = [EarlyStopping(name, patience=9) for name in ("auc", "acc", "val_loss")]
    assert [x.best for x in restored(graph, path, stoppers)] == [None, 0.5, 7]
    assert restored(graph, path, [EarlyStopping("acc", mode="min")])[0].best is None
    assert [x.total for x in restored(graph, path, [Tally("c"), Tally("b")])] == [0, 2]
    with pytest.raises(FailedPreconditionError, match="nothing says which"):
        restored(graph, path, [Tally("a"), Tally("a")])


@pytest.mark.usefixtures("descent")
def test_version_1_states_go_to_the_same_hooks_and_never_to_others(graph):
    path = GOLDENS / "two_stoppers.safetensors"
    both = restored(graph, path, [EarlyStopping("val_loss"), EarlyStopping("val_accuracy")])
    assert [(x.best, x.best_step) for x in both] == [(1, 2), (0.9, 3)]
    with pytest.raises(NumflowError, match="Train on once with the hooks that it was saved with"):
        restored(graph, path, [EarlyStopping("val_accuracy")])


def test_half_of_the_state_methods_is_refused(graph):
    class Forgetful(nf.hooks.Hook):
        def state_dict(self):
            return {}

    with pytest.raises(InvalidArgumentError, match="Define both"):
        nf.MonitoredSession(graph, [Forgetful()])


def test_the_first_releases_pickles_still_work(graph, descent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for hooks in pickle.loads((GOLDENS / "built_in.pickle").read_bytes()):  # New, and used.
        with nf.MonitoredSession(graph, hooks) as session:
            assert session.loop(descent) == 5
        assert (hooks[1].best, hooks[-2].values) == (-5, -5)
