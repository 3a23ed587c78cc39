"""`nf.distributed.train` on real Ray. test_ray.py runs this file, in a namespace."""

import contextlib
import functools
import gzip
import http.server
import ipaddress
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from ray.cluster_utils import Cluster
from support import ROOT, accuracy_in, assert_identical, output_of
from teams import (
    Before,
    Every,
    Lion,
    alone,
    assert_close,
    embedding,
    in_order,
    mixed_model,
    model_alone,
    model_of,
    shuffled,
    variables_of,
)

import numflow as nf
from numflow.cli.main import main
from numflow.distributed import on_ray, train
from numflow.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from numflow.hooks import CheckpointSaver, ReplicaLogger, StepHookTrigger, StopAtStep
from numflow.testing import AccumulatorMachine, SparseAccumulatorMachine

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.skip("Ray may start only in a namespace with no way out.", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("default")  # Ray leaves files open.


def processes(title=""):
    """The others in this network namespace, all of which descend from this test."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        try:
            is_here = os.path.samefile(f"/proc/{process.pid}/ns/net", "/proc/self/ns/net")
        except OSError:
            continue
        if is_here and process.pid != os.getpid() and title in " ".join(process.info["cmdline"]):
            found.append(process)
    return found


def until(condition):
    deadline = time.monotonic() + 120  # Ray's agents outlive a killed chief for a while.
    while not condition():
        assert time.monotonic() < deadline, [process.cmdline() for process in processes()]
        time.sleep(0.1)


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def kill(title):
    next(x for x in processes(title) if x in psutil.Process().children(recursive=True)).kill()


def once_at(acts):
    """A hook for the chief that does each of `acts` at its step, and not again after a recovery."""
    return Every(min(acts), lambda step, session: acts.pop(step, lambda: None)())


class TestOwnCluster:
    @pytest.fixture(autouse=True)
    def nothing_is_left(self):
        handler = signal.getsignal(signal.SIGTERM)
        yield
        assert not ray.is_initialized()
        assert signal.getsignal(signal.SIGTERM) == handler
        until(lambda: not processes())

    def test_it_makes_the_joined_batchs_updates_and_is_closed_to_others(self, tmp_path):
        def connect(**env):
            address = ray.get_runtime_context().gcs_address
            code = f"import ray; ray.init({address!r}); print('connected')"
            done = subprocess.run(
                [sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True
            )
            return done.stdout + done.stderr

        def look():
            assert "connected\n" in connect()
            for env in {"RAY_AUTH_MODE": "disabled"}, {"RAY_AUTH_TOKEN": "0" * 64}:
                output = connect(HOME=str(tmp_path), **env)
                assert "AuthenticationError" in output
                assert "connected\n" not in output
            assert (Path.home() / ".ray" / "auth_token").stat().st_mode & 0o077 == 0
            [head] = processes("dashboard/dashboard.py")
            assert head.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
            assert not [x for x in head.net_connections() if x.laddr.port == 8265]

        trained = train(in_order, 3, servers=2, hooks=[once_at(acts := {5: look})])
        assert_close(variables_of(trained), alone(in_order))
        assert not acts

    def test_accumulate_and_a_users_rule_make_the_large_batchs_updates(self):
        rule = functools.partial(Lion, nf.optimizers.linear_decay(0.1, 10), clip_norm=0.5)
        trained = model_of(train(mixed_model(rule, 30, every=3), 2, servers=2))
        assert trained[0] == 4
        assert_close(trained, model_alone(mixed_model(rule, 30)))

    def test_hooks_see_the_applied_means_and_a_guard_skips_a_workers_batch(self):
        def build(index, workers):
            values = np.float32([[1, 2, 5, 6], [3, np.nan, 10, 7, 2]][index])
            with nf.Graph():
                loss = (nf.Variable(1.0) + nf.Variable(0.0)) * nf.data.Dataset(values).next()
                return nf.optimizers.Accumulate(nf.optimizers.SGD(0.125), 2).minimize(loss)

        class Watch(nf.hooks.TriggeredHook):
            def begin(self, graph):
                [optimizer] = graph.optimizers
                self.fetches = optimizer.loss, optimizer.rate, [g for g, _ in optimizer.gradients]

            def on_trigger(self, step, elapsed, run_result, session):
                seen.append(run_result.values)

        seen, guard = [], nf.hooks.NanGuard(skip=True)
        train(build, 2, servers=2, hooks=[guard, Watch(StepHookTrigger(1))]).close()
        assert (seen, guard.skipped) == ([(4, 0.125, [4, 4]), (0, 0.125, [5, 5])], 1)

    def test_it_listens_on_loopback_only(self):
        def look(step, session):
            for process in psutil.Process(), *processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    found = process.net_connections()
                    listening.extend((x.laddr.ip, process.name()) for x in found if not x.raddr)

        listening = []
        assert not is_loopback(ray.util.get_node_ip_address())  # test_ray.py sees to that.
        train(shuffled, 3, hooks=[Every(1, look), StopAtStep(1)])
        assert len(listening) > 6
        assert [(ip, name) for ip, name in listening if not is_loopback(ip)] == []
        assert not is_loopback(ray.util.get_node_ip_address())

    @pytest.mark.parametrize("victim", ["worker", "server"])
    def test_a_crash_in_build_shows_at_once(self, victim):
        chief = os.getpid()

        def build(index, workers):
            if os.getpid() != chief and index == (victim == "worker"):
                os.kill(os.getpid(), signal.SIGKILL)
            return shuffled(index, workers)

        with pytest.raises(CancelledError, match=r"(?s)died twice.* build"):
            train(build, 2, timeout=100)

    def test_it_leaves_the_environment_and_the_temporary_folder_as_they_were(self, monkeypatch):
        def state():
            files = Path(os.environ["RAY_TMPDIR"]).glob("ray/session_2*")
            return dict(os.environ), set(files)

        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
        monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
        before, during = state(), []
        train(shuffled, 1, hooks=[Every(1, lambda *_: during.extend(state())), StopAtStep(1)])
        assert during[0]["RAY_USAGE_STATS_ENABLED"] == "0"
        assert during[1] > before[1]
        assert state() == before
        assert not os.path.lexists(Path(os.environ["RAY_TMPDIR"], "ray", "session_latest"))

    def test_it_does_not_start_without_authentication(self, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(ray, "__version__", "2.9.3")
            with pytest.raises(FailedPreconditionError, match=r"2\.9\.3 is too old"):
                train(in_order, 1)
        monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
        with pytest.raises(FailedPreconditionError, match="RAY_AUTH_MODE"):
            train(in_order, 1)

    def test_a_wrong_address_is_an_error_at_once(self):
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            with pytest.raises(UnavailableError, match="refused"):
                train(in_order, 1, address=f"127.0.0.1:{deaf.getsockname()[1]}")
            deaf.listen()
            with pytest.raises(UnavailableError, match="timed out"):
                train(in_order, 1, address=f"127.0.0.1:{deaf.getsockname()[1]}", timeout=0.5)
        with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as web:
            threading.Thread(target=web.handle_request, daemon=True).start()
            with pytest.raises(UnavailableError, match="something else answers"):
                train(in_order, 1, address=f"127.0.0.1:{web.server_port}")
        with pytest.raises(InvalidArgumentError, match="no address"):
            train(in_order, 1, address="127.0.0.1:port")

    def test_it_ends_with_a_chief_that_is_killed(self):
        code = (
            "import os, numflow, teams; kill = teams.Every(3, lambda *_: os.kill(os.getpid(), 9));"
            "numflow.distributed.train(teams.shuffled, 1, hooks=[kill])"
        )
        assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL

    def test_ctrl_c_ends_it(self):
        interrupt = threading.Timer(
            0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]
        )
        with pytest.raises(KeyboardInterrupt):
            train(shuffled, 1, hooks=[Every(1, lambda step, _: step == 1 and interrupt.start())])

    def test_the_docs_example_runs_on_ray(self, tmp_path):
        page = (ROOT / "docs" / "distributed.md").read_text()
        code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
        assert 'address="threads"' in code
        output_of(sys.executable, "-c", code.replace('"threads"', "None"), cwd=tmp_path)

    def test_the_command_line(self, capsys):
        options = "--workers 2 --backup-workers 1 --epochs 10 --learning-rate 0.01"
        assert main(["train", "digits", *options.split()]) == 0
        assert accuracy_in(capsys.readouterr().out) >= 92


def read_fashion(name, header_bytes):
    file = Path("/usr/share/datasets/fashion-mnist") / f"{name}-ubyte.gz"
    return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header_bytes)


def fashion(images, labels, steps, index, workers):
    with nf.Graph(seed=0):
        data = nf.data.Dataset((images, labels)).shard(index, workers)
        x, y = data.shuffle().repeat().batch(510 // workers).next()
        layers = nf.nn.Dense(256), nf.nn.relu, nf.nn.Dense(128), nf.nn.relu, nf.nn.Dense(10)
        logits = nf.identity(nf.nn.Sequential(*layers)(nf.divide(x, 255, name="x")), name="logits")
        loss = nf.mean(nf.nn.softmax_cross_entropy(logits, y))
        return nf.optimizers.Adam(lambda step: 4e-3 * (1 - step / steps)).minimize(loss)


class Remote:
    """One of the servers' kinds of accumulator in an actor, called as the chief calls a server."""

    def __init__(self, actor, *arguments, **options):
        self.actor, self.cluster = actor, on_ray.Ray(0, 0)
        self.key = self.call("make", arguments, options)

    def call(self, method, *arguments):
        return self.cluster.get(self.cluster.call(self.actor, method, *arguments))

    def __getattr__(self, name):
        def method(*arguments, **options):
            return self.call("use", self.key, name, self.cluster.put(arguments), options)

        return method() if name == "global_step" else method


@pytest.fixture(scope="class")
def cluster():
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=2, include_dashboard=False, object_store_memory=2**29)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


class TestTwoNodes:
    @pytest.fixture(autouse=True)
    def no_actor_is_left(self):
        yield
        until(lambda: not processes("ray::Worker") + processes("ray::Server"))

    def test_fashion_mnist_survives_a_killed_worker_and_then_a_server(self, cluster, tmp_path):
        images, tests = (read_fashion(f"{p}-images-idx3", 16) for p in ("train", "t10k"))
        labels, answers = (read_fashion(f"{p}-labels-idx1", 8) for p in ("train", "t10k"))
        build = functools.partial(fashion, images.reshape(-1, 784), labels, steps := 600)

        def accuracy(session):
            logits = session.run("logits", {"x": tests.reshape(-1, 784) / 255})
            return (logits.argmax(1) == answers).mean()

        def note_node(index):
            (tmp_path / f"node-{ray.get_runtime_context().get_node_id()}").touch()
            return []

        acts = {75: lambda: kill("ray::Worker"), 225: lambda: kill("ray::Server")}
        saver = CheckpointSaver(tmp_path / "saved", StepHookTrigger(100))
        hooks = [every := once_at(acts), saver, ReplicaLogger(StepHookTrigger(steps))]
        options = {"hooks": [*hooks, StopAtStep(steps)], "worker_hooks": note_node, "servers": 2}
        with train(build, 3, address=cluster.address, **options) as session:
            assert session.get("global_step") == steps
            ours = accuracy(session)
        assert not ray.is_initialized()
        assert every.steps == [75, 150, 225, 225, 300, 375, 450, 525, 600]
        assert every.metrics["gradients_accepted"] == 3 * steps
        assert len(list(tmp_path.glob("node-*"))) == 2
        step = build(0, 1)
        with nf.Session(step.graph, threads=1) as session:
            session.loop(step, steps)
            print(f"Accuracy: {ours:.2%} on Ray, {accuracy(session):.2%} alone")
            assert ours >= max(accuracy(session) - 0.007, 0.865)

    @pytest.fixture
    def connection(self, cluster):
        """The caller's own, which `train` leaves open."""
        ray.init(cluster.address, ignore_reinit_error=True)
        yield
        assert ray.is_initialized()

    def test_deaths_with_no_checkpoint_change_no_bit_of_a_sparse_job(self, connection):
        acts = {5: lambda: kill("ray::Server"), 10: lambda: kill("ray::Worker")}
        trained = train(embedding, 2, hooks=[once_at(acts), StopAtStep(20)])
        expected = train(embedding, 2, hooks=[StopAtStep(20)], address="threads")
        assert_identical(variables_of(trained), variables_of(expected))
        assert not acts

    def test_errors_come_with_their_tracebacks(self, connection):
        def mistaken(step):
            return {}["absent"]

        with pytest.raises(KeyError, match="absent") as caught:
            train(shuffled, 1, worker_hooks=lambda i: [Before(mistaken)])
        text = "".join(traceback.format_exception(caught.value))
        assert 'in mistaken\n    return {}["absent"]' in text
        assert "in worker 0" in text
        lock = threading.Lock()
        with pytest.raises(InvalidArgumentError, match="must pickle"):
            train(lambda i, n: lock and shuffled(i, n), 1)
        made = shuffled(0, 1)
        with pytest.raises(InvalidArgumentError, match="Graph cannot be pickled"):
            train(lambda i, n: made, 1)
        with pytest.raises(InvalidArgumentError, match="is connected to Ray at"):
            train(shuffled, 1, address="127.0.0.1:1")

    def test_too_few_workers_is_an_error(self, connection):
        with pytest.raises(DeadlineExceededError, match="Worker 0 has not started"):
            train(shuffled, 1, threads=3, timeout=20)  # No node has three cores.

    @pytest.mark.parametrize(
        ("machine", "kind"),
        [(AccumulatorMachine, nf.Accumulator), (SparseAccumulatorMachine, nf.SparseAccumulator)],
    )
    def test_a_remote_accumulator_passes_the_state_machine(self, connection, machine, kind):
        @ray.remote(max_concurrency=2)  # One of its rules waits in a take while it applies.
        class Host(list):
            def make(self, arguments, options):
                self.append(kind(*arguments, **options))
                return len(self) - 1

            def use(self, key, name, arguments, options):
                found = getattr(self[key], name)
                return found(*arguments, **options) if callable(found) else found

        factory = functools.partial(Remote, Host.remote())
        brief = settings(max_examples=10, stateful_step_count=25, phases=[Phase.generate])
        run_state_machine_as_test(lambda: machine(factory, restore=None), settings=brief)

    def test_backups_carry_the_job_past_the_loss_of_a_machine(self, connection, cluster):
        [node] = cluster.worker_nodes
        hooks = [once_at(acts := {50: lambda: cluster.remove_node(node, allow_graceful=False)})]
        trained = train(shuffled, 4, backup_workers=2, hooks=[*hooks, StopAtStep(150)])
        assert variables_of(trained)[0] == 150
        assert not acts
