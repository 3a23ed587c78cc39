import math
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numflow_health import Health

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.testing import check_hook


class Reports(nf.hooks.Hook):
    """For each tag, the (step, value) pairs that were reported."""

    def begin(self):
        self.found = {}

    def on_metrics(self, step, metrics):
        for tag, value in metrics.items():
            self.found.setdefault(tag, []).append((step, value))


def reported(graph, targets, steps, every, *hooks):
    with nf.MonitoredSession(graph, [*hooks, Health(every=every), seen := Reports()]) as session:
        session.loop(targets, steps)
    return seen.found


def norm(*arrays):
    return math.sqrt(sum(np.sum(np.square(x, dtype=float)) for x in arrays))


def test_the_figures_are_those_of_each_layers_gradient_and_change(caplog):
    inputs = np.random.default_rng(0).standard_normal((4, 3), np.float32)
    with nf.Graph(seed=0) as graph:
        layers = {name: nf.nn.Dense(3, name=name) for name in ("first", "second")}
        loss = nf.mean(nf.square(layers["second"](layers["first"](nf.constant(inputs)))))
        train = nf.optimizers.SGD(0.1, 0.5, clip_norm=0.01).minimize(loss)
    found = reported(graph, train, 7, 3)
    assert re.search(r"step 6 +gradient norm +update ratio\nfirst +\S+ +\S+\nsecond", caplog.text)
    for name, layer in layers.items():
        with nf.Session(graph) as session:
            session.loop(train, 5)
            old, gradients = session.run((layer.variables, nf.gradients(loss, layer.variables)))
            session.run(train)
            change = map(np.subtract, session.get(layer.variables), old)
        assert [step for step, _ in found[f"gradient_norm/{name}"]] == [3, 6]
        assert found[f"gradient_norm/{name}"][1][1] == pytest.approx(norm(*gradients))
        assert found[f"update_ratio/{name}"][1][1] == pytest.approx(norm(*change) / norm(*old))


@pytest.mark.parametrize("is_flushed", [False, True])
def test_under_accumulate_the_gradient_is_the_windows_mean(is_flushed):
    with nf.Graph() as graph:
        x = nf.data.Dataset(np.float32([1, 2, 3, 10])).repeat().batch(1).next()
        optimizer = nf.optimizers.Accumulate(nf.optimizers.SGD(0.5), 4)
        train = optimizer.minimize(nf.mean(x * nf.Variable(8.0, name="w")))
    with nf.MonitoredSession(graph, [Health(every=1), seen := Reports()]) as session:
        for last in [train] * 3 + [optimizer.flush if is_flushed else train]:
            session.run(last)
    mean = 2 if is_flushed else 4
    assert seen.found == {"gradient_norm/w": [(1, mean)], "update_ratio/w": [(1, mean / 16)]}


@pytest.mark.parametrize("window", [1, 2])
def test_a_gans_discriminator_is_measured_though_it_leaves_the_step_alone(window):
    with nf.Graph() as graph:
        d, g = nf.Variable(64.0, name="d"), nf.Variable(64.0, name="g")
        x = nf.data.Dataset(np.float32([1, 3])).repeat().batch(1).next()
        critic = nf.optimizers.Accumulate(nf.optimizers.SGD(1.0), window)
        train_d = critic.minimize(nf.mean(x * d) + 100 * g, [d], advance_step=False)
        train_g = nf.optimizers.SGD(1.0).minimize(4 * g + 100 * d, [g])
    found = reported(graph, nf.cycle(train_d, train_d, train_g), 5, 2)
    assert found["gradient_norm/g"] == [(2, 4), (4, 4)]
    assert found["gradient_norm/d"] == [(2, window), (4, window)]
    assert found["update_ratio/d"][0] == (2, pytest.approx(window / (64 - 8 / window)))


def test_tasks_that_take_turns_are_all_measured_and_a_shared_layer_for_each():
    with nf.Graph() as graph:
        a, b, trunk = (nf.Variable(1.0, name=name) for name in ("a", "b", "trunk"))
        optimizer = nf.optimizers.SGD(0.0)
        tasks = optimizer.minimize(2 * a + 3 * trunk), optimizer.minimize(4 * b + 5 * trunk)
    found = reported(graph, nf.cycle(*tasks), 5, 4)
    assert {tag: x for tag, x in found.items() if "norm" in tag} == {
        "gradient_norm/b": [(4, 4)],
        "gradient_norm/trunk/1": [(4, 5)],
        "gradient_norm/a": [(5, 2)],
        "gradient_norm/trunk/0": [(5, 3)],
    }


def test_an_idle_optimizer_is_not_waited_for_long_and_a_late_one_is_found():
    with nf.Graph() as graph:
        first = nf.optimizers.SGD(0.0).minimize(nf.Variable(1.0, name="a"))
    with nf.MonitoredSession(graph, [hook := Health(every=100), seen := Reports()]) as session:
        session.loop(first, 100)
        assert hook.next_due(100) == 200
        with graph:
            second = nf.optimizers.SGD(0.0).minimize(nf.Variable(0.0, name="b"))
        session.loop(second, 120)
        assert hook.next_due(220) == 300
    assert seen.found == {
        "gradient_norm/a": [(100, 1)],
        "update_ratio/a": [(100, 0)],
        "gradient_norm/b": [(200, 1)],
        "update_ratio/b": [(200, 0)],
    }


@pytest.mark.parametrize("window", [1, 2])
def test_a_sparse_table_is_measured_on_its_updated_rows(window):
    with nf.Graph(seed=0) as graph:
        ids = nf.data.Dataset(np.int64([7, 2, 7, 7])).repeat().batch(4 // window).next()
        table = nf.nn.Embedding(50, 3, sparse=True, name="table")
        sgd = nf.optimizers.SGD(0.5)
        optimizer = sgd if window == 1 else nf.optimizers.Accumulate(sgd, window)
        train = optimizer.minimize(nf.mean(table(ids)))
    with nf.Session(graph) as session:
        rows = session.get(table.variables[0])[[2, 7]]
    found, expected = reported(graph, train, 1, 1), norm([1 / 12] * 3, [3 / 12] * 3)
    assert found["gradient_norm/table"] == [(1, pytest.approx(expected))]
    assert found["update_ratio/table"] == [(1, pytest.approx(expected / 2 / norm(rows), rel=1e-5))]


@pytest.mark.parametrize("where", ["chief", "worker"])
def test_with_several_workers_the_gradients_are_their_mean(where):
    def build(index, workers):
        with nf.Graph(seed=0):
            x = nf.data.Dataset(np.float32([1, 7])).shard(index, workers).repeat().batch(1).next()
            ones = np.ones((9, 1), np.float32)
            table = nf.nn.Embedding(9, 1, sparse=True, weight_initializer=ones, name="table")
            loss = nf.mean(x * nf.Variable(8.0, name="w")) + nf.mean(table(x.astype("int64")))
            sgd = nf.optimizers.SGD(0.5)
            optimizer = sgd if where == "chief" else nf.optimizers.SyncReplicas(sgd, 2, 2)
            return optimizer.minimize(loss)

    hooks = [Health(every=2), seen := Reports(), nf.hooks.StopAtStep(3)]
    if where == "chief":
        nf.distributed.train(build, 2, hooks=hooks, address="threads").close()
    else:
        own, other = build(0, 2), build(1, 2)
        with (
            ThreadPoolExecutor() as pool,
            nf.MonitoredSession(own.graph, hooks) as session,
            nf.Session(other.graph) as peer,
        ):
            steps = pool.submit(peer.loop, other, 3)
            assert session.loop(own) == steps.result()
    assert seen.found == {
        "gradient_norm/w": [(2, 4)],
        "update_ratio/w": [(2, pytest.approx(2 / 6))],
        "gradient_norm/table": [(2, pytest.approx(norm([0.5, 0.5])))],
        "update_ratio/table": [(2, pytest.approx(0.25 / 0.75))],
    }


def test_a_layer_is_measured_only_while_it_is_not_frozen():
    with nf.Graph() as graph:
        a, b = (nf.Variable(1.0, name=name) for name in "ab")
        train = nf.optimizers.SGD(0.0).minimize(a + b)
    with nf.MonitoredSession(graph, [Health(every=2), seen := Reports()]) as session:
        for b.trainable in True, False, True:
            session.loop(train, 2)
    assert seen.found["gradient_norm/a"] == [(2, 1), (4, 1), (6, 1)]
    assert seen.found["gradient_norm/b"] == [(2, 1), (6, 1)]


@pytest.mark.parametrize("size", [1e-30, 1e30, math.inf])
def test_extreme_gradients_keep_their_size(size):
    with nf.Graph() as graph:
        w = nf.Variable(np.zeros(4, np.float32), name="w")
        train = nf.optimizers.SGD(1.0).apply_gradients([(np.full(4, size, np.float32), w)])
    with nf.MonitoredSession(graph, [Health(every=1), seen := Reports()]) as session:
        session.run(train)
        session.set({w: np.zeros(4)})
    assert seen.found["gradient_norm/w"] == [(1, pytest.approx(2 * size, abs=0, rel=1e-6))]
    assert seen.found["update_ratio/w"] == [(1, math.inf)]


def test_what_another_hook_does_to_the_weights_is_not_the_update():
    class Reset(nf.hooks.Hook):
        def after_session_run(self, run_context):
            run_context.session.set({"w": 8})

    with nf.Graph() as graph:
        train = nf.optimizers.SGD(1.0).minimize(nf.Variable(8.0, name="w"))
    assert reported(graph, train, 2, 2, Reset())["update_ratio/w"] == [(2, 1 / 8)]


def test_a_pickled_hook_resumes_between_two_tasks_of_a_firing(tmp_path):
    with nf.Graph() as graph:
        tasks = [nf.optimizers.SGD(0.0).minimize(nf.Variable(1.0, name=name)) for name in "ab"]
    with nf.MonitoredSession(graph, [hook := Health(every=4)]) as session:
        session.loop(nf.cycle(*tasks), 4)
        session.save(tmp_path / "saved")
        copy = pickle.loads(pickle.dumps(hook))
    with nf.MonitoredSession(graph, [copy, seen := Reports()]) as session:
        session.restore(tmp_path / "saved")
        session.loop(nf.cycle(*tasks), 2)
    assert seen.found == {"gradient_norm/a": [(5, 1)], "update_ratio/a": [(5, 0)]}


@pytest.mark.parametrize("options", [{"every": 0}, {"every": "often"}, {"log": "no"}])
def test_bad_options_are_refused(options):
    with pytest.raises(InvalidArgumentError, match=f"{next(iter(options))} must be"):
        Health(**options)


def test_it_is_a_sound_hook():
    check_hook(lambda: Health(every=2, log=False), examples=5)


def test_the_readmes_examples_run_with_the_installed_plugin(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMFLOW_PLUGINS", raising=False)
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL))
    subprocess.run([sys.executable, "-W", "error", "-c", code], cwd=tmp_path, check=True)
