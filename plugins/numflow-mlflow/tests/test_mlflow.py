"""The hook against MLflow itself, on an SQLite file, with MLflow's telemetry off."""

import math
import os
import pickle
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numflow_mlflow import MLflow

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.testing import check_hook

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # MLflow reads this when it is imported.

import mlflow


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """Fails a test that tries to reach any host, and keeps the user's own settings out."""
    attempts = []

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise OSError("The tests use no network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    for name in list(os.environ):
        if name.startswith("MLFLOW_") and name != "MLFLOW_DISABLE_TELEMETRY":
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    yield
    assert attempts == []


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    """One store for all tests, since making its tables takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/runs.db"


@pytest.fixture
def store(uri, request):
    client, name = mlflow.MlflowClient(uri), request.node.name

    def curves(run_id):
        """For each metric, its (step, value) pairs."""
        keys = client.get_run(run_id).data.metrics
        found = {key: client.get_metric_history(run_id, key) for key in keys}
        return {key: sorted((x.step, x.value) for x in points) for key, points in found.items()}

    return SimpleNamespace(
        hook=lambda **options: MLflow(name, tracking_uri=uri, **{"every": 10} | options),
        runs=lambda: client.search_runs([client.get_experiment_by_name(name).experiment_id]),
        curves=curves,
        client=client,
    )


@pytest.fixture
def job():
    """The loss of step n is 101 - n."""
    with nf.Graph(seed=7) as graph:
        w = nf.Variable(100.0, name="w")
        train = nf.optimizers.SGD(1.0).minimize(w)
    return SimpleNamespace(graph=graph, w=w, train=train)


def losses(*steps):
    return [(step, 101 - step) for step in steps]


def test_a_run_has_its_parameters_metrics_and_status(job, store):
    hook = store.hook(run_name="mine", params={"data": "v2", "sizes": [3, 4]})
    with nf.MonitoredSession(job.graph, [hook]) as session:
        session.loop(job.train, 25)
        assert store.runs()[0].info.status == "RUNNING"
        assert store.curves(hook.run_id)["loss"][:1] == losses(10)
        session.report({"accuracy": np.float32(0.1), "loss": 3, "text": "a", "array": np.ones(2)})
        job_id = session.job.id
    [run] = store.runs()
    assert (run.info.run_id, run.info.run_name, run.info.status) == (
        hook.run_id,
        "mine",
        "FINISHED",
    )
    assert run.data.tags["numflow.job"] == job_id
    assert run.data.params == {
        "seed": "7",
        "trainable_weights": "1",
        "optimizer.class": "SGD",
        "optimizer.learning_rate": "1.0",
        "optimizer.momentum": "0.0",
        "data": "v2",
        "sizes": "[3, 4]",
    }
    assert store.curves(hook.run_id) == {
        "loss": [*losses(10, 20), (25, 75)],
        "accuracy": [(25, 0.1)],
        "reported/loss": [(25, 3)],
    }


def test_under_accumulate_it_logs_the_windows_loss_and_the_inner_optimizer(store):
    with nf.Graph() as graph:
        x = nf.data.Dataset(np.float32([1, 2, 3, 10])).batch(1).next()
        optimizer = nf.optimizers.Accumulate(nf.optimizers.SGD(0.5), 4)
        train = optimizer.minimize(nf.mean(x * nf.Variable(1.0)))
    with nf.MonitoredSession(graph, [hook := store.hook(every=1)]) as session:
        session.loop(train)
    assert store.curves(hook.run_id) == {"loss": [(1, 4)]}
    params = store.runs()[0].data.params
    assert (params["optimizer.accumulate"], params["optimizer.learning_rate"]) == ("4", "0.5")


@pytest.mark.parametrize(("error", "status"), [(KeyError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_a_job_that_fails_and_resumes_is_one_run(job, store, error, status):
    def session_with(**params):
        saver = nf.hooks.CheckpointSaver("checkpoints", nf.hooks.StepHookTrigger(20))
        return nf.MonitoredSession(job.graph, [saver, store.hook(params=params)])

    session = session_with(machine="a")
    session.loop(job.train, 35)
    with pytest.raises(error), session:
        raise error
    assert store.runs()[0].info.status == status
    with session_with(machine="b") as session:
        session.loop(job.train, 50 - int(session.get("global_step")))
        assert store.runs()[0].info.status == "RUNNING"
    [run] = store.runs()
    assert run.info.status == "FINISHED"
    assert store.curves(run.info.run_id) == {"loss": losses(10, 20, 30, 40, 50)}
    assert (run.data.params["machine"], run.data.params["repeat-1/machine"]) == ("a", "b")


def test_a_checkpoint_is_never_ahead_of_the_store(job, store):
    with nf.MonitoredSession(job.graph, [hook := store.hook()]) as session:
        session.loop(job.train, 40)
        session.save("saved")
        assert store.curves(hook.run_id) == {"loss": losses(10, 20, 30, 40)}


def test_a_rollback_writes_no_step_twice(job, store):
    with nf.MonitoredSession(job.graph, [hook := store.hook()]) as session:
        session.loop(job.train, 10)
        snapshot = session.snapshot()
        for w, steps in (90, 20), (90, 10), (50, 30):
            session.restore(snapshot)
            session.set({job.w: w})
            session.loop(job.train, steps)
    assert store.curves(hook.run_id) == {
        "loss": [*losses(10, 20, 30), (40, 21)],
        "repeat-1/loss": [(20, 41), (30, 31)],
    }


def test_each_job_is_a_run_and_an_idle_session_makes_none(job, store):
    hook = store.hook()
    with nf.Session(job.graph) as other:
        new_job = other.snapshot()
    with nf.MonitoredSession(job.graph, [hook]):
        pass
    assert (hook.run_id, store.runs()) == (None, [])
    with nf.MonitoredSession(job.graph, [hook]) as session:
        session.loop(job.train, 30)
        first = hook.run_id
        session.restore(new_job)
        session.loop(job.train, 10)
    assert [run.info.status for run in store.runs()] == ["FINISHED"] * 2
    assert store.curves(first) == {"loss": losses(10, 20, 30)}
    assert store.curves(hook.run_id) == {"loss": losses(10)}


def test_it_joins_the_scripts_active_run(job, store, uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with mlflow.start_run() as run:
        with nf.MonitoredSession(job.graph, [MLflow(every=10)]) as session:
            session.loop(job.train, 10)
        assert store.client.get_run(run.info.run_id).info.status == "RUNNING"
    assert store.curves(run.info.run_id) == {"loss": losses(10)}


def test_odd_names_and_numbers_are_logged_once(job, store):
    names = ["a'b\n", "../../up", "/root", "a//b/", "", "損失", "x" * 999, "top@5"]
    metrics = dict.fromkeys(names, 1) | {"nan": math.nan, "inf": math.inf, "zero": -0.0}
    with nf.MonitoredSession(job.graph, [store.hook(params={"a=b": "x" * 9999})]) as session:
        session.report(metrics)
        session.save("saved")
    with nf.MonitoredSession(job.graph, [hook := store.hook()]) as session:
        session.restore("saved")
        session.report(metrics)
    curves = store.curves(hook.run_id)
    assert [len(points) for points in curves.values()] == [1] * len(metrics)
    assert {"損失", "top_5", "_/_/up"} < curves.keys()


def test_a_long_parameter_is_the_same_on_resuming(job, store):
    for is_resumed in False, True:
        with nf.MonitoredSession(job.graph, [store.hook(params={"a": "x" * 9999})]) as session:
            if is_resumed:
                session.restore("saved")
            session.loop(job.train, 1)
            session.save("saved")
    assert not any(key.startswith("repeat") for key in store.runs()[0].data.params)


def test_what_a_later_hook_reports_at_the_end_is_kept(job, store):
    class Final(nf.hooks.Hook):
        def end(self, session):
            session.report({"final": 1})

    with nf.MonitoredSession(job.graph, [hook := store.hook(), Final()]) as session:
        session.loop(job.train, 10)
    assert store.curves(hook.run_id) == {"loss": losses(10), "final": [(10, 1)]}
    assert store.runs()[0].info.status == "FINISHED"


def test_it_pickles_while_it_logs(job, store):
    with nf.MonitoredSession(job.graph, [hook := store.hook()]) as session:
        session.loop(job.train, 10)
        copy = pickle.loads(pickle.dumps(hook))
        session.save("saved")
    with nf.MonitoredSession(job.graph, [copy]) as session:
        session.restore("saved")
        session.loop(job.train, 10)
    assert store.curves(hook.run_id) == {"loss": losses(10, 20)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experiment": ""}, "experiment must be"),
        ({"tracking_uri": 5}, "tracking_uri must be"),
        ({"params": ["a"]}, "params must be a dict"),
        ({"every": 0}, "every must be"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        MLflow(**options)


def test_it_is_a_sound_hook(store):
    store.client.search_experiments()  # MLflow keeps the database open from its first use.
    check_hook(lambda: store.hook(every=2), examples=3, ignore=("run_id",))


def test_a_session_that_does_not_name_it_does_not_import_mlflow(monkeypatch):
    monkeypatch.delenv("NUMFLOW_PLUGINS", raising=False)
    code = "import sys, numflow as nf; nf.MonitoredSession(nf.Graph()).close(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "numflow_mlflow" in modules
    assert "mlflow" not in modules


def test_the_readmes_example_runs_with_the_installed_plugin(monkeypatch):
    monkeypatch.delenv("NUMFLOW_PLUGINS", raising=False)
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    [code] = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    subprocess.run([sys.executable, "-c", code], check=True)
