import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optuna
import pytest
from numflow_optuna import Pruner, Sweep
from optuna.trial import TrialState

import numflow as nf
from numflow.errors import CancelledError, FailedPreconditionError, InvalidArgumentError
from numflow.testing import check_hook


@pytest.fixture
def job():
    """A regression with dropout, shuffled data that ends, and a window of two batches."""
    inputs = np.random.default_rng(0).standard_normal((14, 3), np.float32)
    rows = nf.data.Dataset((inputs, inputs[:, :1] - inputs[:, 1:2]))
    with nf.Graph(seed=0) as graph:
        model = nf.nn.Sequential(nf.nn.Dropout(0.25), nf.nn.Dense(1))
        x, y = rows.shuffle().repeat(10).batch(4).next()
        optimizer = nf.optimizers.Accumulate(nf.optimizers.SGD(0.05, 0.5), 2)
        train = optimizer.minimize(nf.mean(nf.nn.squared_error(model(x, training=True), y)))
        x, y = rows.batch(4).next()
        errors = nf.nn.squared_error(model(x, training=False), y)

    def evaluator():
        return nf.hooks.Evaluator({"val_loss": errors}, nf.hooks.StepHookTrigger(2), log=False)

    return SimpleNamespace(
        graph=graph, train=train, model=model, scale=optimizer.lr_scale, evaluator=evaluator
    )


class Listener(nf.hooks.Hook):
    def begin(self):
        self.steps, self.error = [], None

    def on_metrics(self, step):
        self.steps.append(step)

    def on_error(self, error):
        self.error = error


def test_a_trial_is_pruned_at_the_report_that_optuna_rejects(job):
    listener = Listener()

    def objective(trial):
        hooks = [pruner := Pruner(trial, "val_loss"), job.evaluator(), listener]
        with nf.MonitoredSession(job.graph, hooks) as session:
            session.set({job.scale: 1 - trial.number})
            session.loop(job.train, 9)
        return pruner.value

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(1, n_warmup_steps=4))
    study.optimize(objective, n_trials=2)
    good, idle = study.trials
    assert (good.state, list(good.intermediate_values)) == (TrialState.COMPLETE, [2, 4, 6, 8, 9])
    assert good.value == good.intermediate_values[9]
    assert idle.state == TrialState.PRUNED
    assert list(idle.intermediate_values) == listener.steps
    assert 4 <= listener.steps[-1] < 9
    assert isinstance(listener.error, CancelledError)


def test_a_step_that_is_repeated_is_reported_once(job):
    study = optuna.create_study()
    with nf.MonitoredSession(job.graph, [Pruner(study.ask(), "score")]) as session:
        start = session.snapshot()
        for score in 1, 2:
            session.restore(start)
            session.loop(job.train, 3)
            session.report({"score": score})
    assert study.trials[0].intermediate_values == {3: 1}


def test_a_metric_that_never_comes_is_an_error(job):
    study = optuna.create_study()
    refusal = pytest.raises(InvalidArgumentError, match=r"'val_los', .* are \['val_loss'\]")
    hooks = [Pruner(study.ask(), "val_los"), job.evaluator()]
    with refusal, nf.MonitoredSession(job.graph, hooks) as session:
        session.loop(job.train, 1)
    with (
        Sweep(job.graph, [job.evaluator()], monitor="val_los") as sweep,
        refusal,
        sweep.session(study.ask()) as session,
    ):
        session.loop(job.train, 2)


def test_bad_arguments_are_refused(job, tmp_path):
    study = optuna.create_study()
    with pytest.raises(InvalidArgumentError, match="needs an Optuna trial"):
        Pruner(study, "loss")
    with pytest.raises(InvalidArgumentError, match="name of a metric"):
        Pruner(study.ask(), job.scale)
    with pytest.raises(InvalidArgumentError, match="CheckpointSaver"):
        Sweep(job.graph, [nf.hooks.CheckpointSaver(tmp_path, nf.hooks.NoHookTrigger())])
    with Sweep(job.graph, monitor="score") as sweep, sweep.session(study.ask()) as session:
        with pytest.raises(InvalidArgumentError, match="not a number"):
            session.report({"score": [1, 2]})
        with pytest.raises(FailedPreconditionError, match="in use"), sweep.session(study.ask()):
            pass
        session.report({"score": 1})


@pytest.mark.parametrize("last", [15, 99])
def test_each_trial_of_a_sweep_equals_a_new_session(job, last):
    """The trials end by early stopping, at `last` or the data's end, and inside a window."""

    def hooks():
        stopper = nf.hooks.EarlyStopping("val_loss", patience=2)
        return [job.evaluator(), stopper, nf.hooks.StopAtStep(last)]

    def train(session, scale, runs):
        session.set({job.scale: scale})
        for _ in range(runs):
            session.run(job.train)
        steps = 0 if runs else session.loop(job.train)
        return steps, session.should_stop, session.get(job.model.variables)

    trials = [(1, 20.0, 0), (2, 0.1, 0), (3, 1.0, 5), (1, 20.0, 0), (None, 1.0, 0)]
    study, jobs, lengths = optuna.create_study(), set(), []
    with Sweep(job.graph, hooks()) as sweep:
        for seed, *settings in trials:
            with nf.MonitoredSession(job.graph, hooks(), seed=seed) as session:
                expected = train(session, *settings)
            with sweep.session(study.ask(), seed=seed) as session:
                np.testing.assert_equal(train(session, *settings), expected)
                jobs.add(session.job.id)
            lengths.append(expected[0])
    assert len(jobs) == len(trials)
    assert lengths[0] < lengths[1] == min(last, 20)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_sweep_goes_on_after_pruned_and_failed_trials(job, threads):
    def objective(trial):
        with sweep.session(trial) as session:
            session.set({job.scale: 50 if trial.number % 3 == 0 else 1})
            session.loop(job.train, 10)
            if trial.number % 3 == 1:
                raise KeyError
            return sweep.value

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=50))
    with Sweep(job.graph, [job.evaluator()], monitor="val_loss") as sweep:
        study.optimize(objective, n_trials=6, n_jobs=threads, catch=KeyError)
    states = [TrialState.PRUNED, TrialState.FAIL, TrialState.COMPLETE]
    assert [trial.state for trial in study.trials] == states * 2
    curves = [trial.intermediate_values for trial in study.trials]
    assert curves[1] == curves[2] == curves[4] == curves[5]
    assert study.best_value == curves[2][10]


def test_it_is_a_sound_hook():
    check_hook(lambda: Pruner(optuna.trial.FixedTrial({}), "val_loss"), ignore=("trial",))


def test_the_readmes_examples_run(tmp_path):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL))
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_layer_that_one_trial_unfreezes_is_frozen_for_the_next():
    with nf.Graph() as graph:
        late = nf.Variable(0.0, trainable=False)
        train = nf.optimizers.SGD(1.0).minimize(nf.Variable(0.0) + late)
    with Sweep(graph) as sweep:
        for _ in range(2):
            with sweep.session(optuna.trial.FixedTrial({})) as session:
                session.loop(train, 2)
                late.trainable = True
                session.loop(train, 1)
                assert session.get(late) == -1
