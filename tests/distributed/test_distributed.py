"""`nf.distributed.train` on threads. tests/slow/test_ray.py runs it on Ray."""

import functools
import itertools
import re
import signal
import threading
import time
from concurrent.futures import Future

import gpus
import numpy as np
import pytest
import safetensors.numpy
from support import accuracy_in, assert_identical
from teams import (
    FEATURES,
    LABELS,
    ROWS,
    Before,
    Every,
    alone,
    assert_close,
    classifier,
    embedding,
    in_order,
    shuffled,
    variables_of,
)

import numflow as nf
from numflow.cli.main import main
from numflow.distributed import cluster, coordinator
from numflow.distributed.split_graph import SplitGraph
from numflow.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NonFiniteError,
    UnavailableError,
)
from numflow.hooks import CheckpointSaver, ReplicaLogger, StepHookTrigger, StopAtStep
from numflow.optimizers import SGD, Adam, SyncReplicas

train = functools.partial(nf.distributed.train, address="threads")
device = gpus.fixture("simulator")


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    for thread in threading.enumerate():
        if thread.name.startswith(("numflow-worker", "numflow-server")):
            thread.join(30)
            assert not thread.is_alive()


@pytest.fixture
def network(monkeypatch):
    """Sets a function that carries out each call: `f(call, who, method, arguments)`.

    `call.restart()` replaces the actor with a new one.
    """

    def install(carry):
        class Actor:
            def __init__(self, make, who):
                self.make, self.who, self.real = make, who, make()

            def __getattr__(self, method):
                def call(*arguments):
                    return getattr(self.real, method)(*arguments)

                call.restart = lambda: setattr(self, "real", self.make())
                return lambda *arguments: carry(call, self.who, method, arguments)

        class Faulty(cluster.Threads):
            def spawn(self, kind, index, device):
                make = functools.partial(kind, index)
                thread = super().spawn(kind, index, device)[1]
                return Actor(make, f"{kind.__name__} {index}"), thread

        monkeypatch.setattr(cluster, "Threads", Faulty)

    return install


@pytest.fixture(scope="module")
def unbroken():
    return variables_of(train(shuffled, 3, hooks=[StopAtStep(20)]))


def test_workers_make_the_updates_of_the_joined_batch_whatever_the_servers():
    one, three = (variables_of(train(in_order, 3, servers=n)) for n in (1, 3))
    assert one[0] == 12
    assert_close(one, alone(in_order))
    assert_identical(three, one)


def test_a_graph_that_was_written_for_threads_runs_unchanged():
    def build(index, workers):
        optimizer = SyncReplicas(Adam(0.01, clip_norm=0.5), 3, 3)
        return classifier(ROWS.shard(index, 3).repeat(3).batch(10), optimizer)

    assert_close(variables_of(train(build, 3)), alone(in_order))
    with pytest.raises(InvalidArgumentError, match=r"takes 3 of 3 .* 2 of 3"):
        train(build, 3, backup_workers=1)


def test_sparse_gradients_and_updates_travel_as_rows(network):
    sizes = []

    def carry(call, who, method, arguments):
        result = call(*arguments)
        if method in ("add", "update"):
            sizes.extend(np.size(x) for x in nf._nest.leaves([arguments, result]))
        return result

    network(carry)
    trained = variables_of(train(embedding, 3, servers=2, hooks=[StopAtStep(20)]))
    assert_close(trained, alone(embedding, [StopAtStep(20)]))
    assert 12 * 8 <= max(sizes) <= 16 * 8


def test_batch_statistics_are_the_weighted_mean_of_the_workers():
    def build(index, workers):
        def norm(x):
            return nf.nn.BatchNorm(momentum=0.5)(x, training=True)

        rows = slice(*[(0, 10), (10, 40)][index]) if workers > 1 else slice(40)
        data = nf.data.Dataset((FEATURES[rows], LABELS[rows])).batch(30 if workers > 1 else 40)
        return classifier(data, SGD(0.0), middle=norm)

    with train(build, 2) as session:
        [(at, mean)] = [x for x in enumerate(session.graph.variables) if "mean" in x[1].name]
        assert np.abs(session.get(mean)).max() > 0.01
        assert_close([session.get(mean)], [alone(build)[at]])


def test_a_worker_on_cuda_takes_rows_and_whole_variables(device):
    def build(index, workers):
        with nf.Graph():
            ids = nf.data.Dataset(np.array([2, 0, 2, 1, 0, 2])).batch(2).next()
            table = nf.nn.Embedding(3, 2, sparse=True, weight_initializer=FEATURES[:3, :2])
            return SGD(0.1).minimize(nf.sum(nf.square(table(ids) - nf.Variable(1.0))))

    assert_close(variables_of(train(build, 1, device="cuda")), alone(build))


def test_the_chiefs_hooks_see_what_they_would_in_one_session():
    ours, theirs = (Every(5, fetches=["loss", "dense/bias"]) for _ in range(2))
    variables_of(train(in_order, 1, hooks=[ours]))
    alone(in_order, [theirs])
    assert ours.steps == [5, 10, 12]
    assert_close(nf._nest.leaves(ours.seen), nf._nest.leaves(theirs.seen))


def test_hooks_that_only_look_change_no_bit(unbroken):
    hooks = [Every(3, fetches="loss"), nf.hooks.NanGuard(), StopAtStep(20)]
    assert_identical(variables_of(train(shuffled, 3, hooks=hooks)), unbroken)


def test_what_the_chiefs_hooks_set_or_feed_holds_for_all():
    def build(index, workers):
        with nf.Graph() as graph:
            rate, w = nf.placeholder("float32", [], "rate"), nf.Variable(0.0, "w")
            return SGD(rate * (graph.global_step + 1)).minimize(w)

    def act(step, session):
        if step == 2:
            session.set({"sgd/lr_scale": 10})
        elif step == 3:
            session.run(session.graph["w"].assign_add(100))

    hooks = [nf.hooks.FeedFn(lambda: {"rate": 0.5}), Every(1, act), StopAtStep(4)]
    with train(build, 2, hooks=hooks) as session:
        assert session.get("w") == -0.5 - 1 - 15 + 100 - 20


def test_worker_0_may_straggle_and_all_of_its_late_gradients_are_dropped():
    may_go_on, is_back, steps = threading.Event(), threading.Event(), []

    def slow(step):
        steps.append(step)
        assert may_go_on.wait(60)
        if step:
            is_back.set()

    def fast(step):
        while not steps:
            time.sleep(0.001)
        if step == 12:
            may_go_on.set()
            assert is_back.wait(60)

    hooks = [every := Every(5), ReplicaLogger(StepHookTrigger(13), False), StopAtStep(20)]
    options = {"hooks": hooks, "worker_hooks": lambda i: [Before(fast if i else slow)]}
    assert variables_of(train(embedding, 3, backup_workers=1, **options))[0] == 20
    assert (every.steps, steps[:2]) == ([5, 10, 15, 20], [0, 12])
    assert every.metrics["gradients_accepted"] == 26
    assert every.metrics["gradients_dropped"] == 1


@pytest.mark.parametrize("build", [shuffled, embedding])
def test_a_late_worker_computes_with_the_variables_of_its_step(build):
    seen, record = [], {}

    def weights(session):
        return session.get([v for v in session.graph.variables if v.trainable])

    class Look(nf.hooks.Hook):
        def __init__(self, index):
            self.pauses = itertools.cycle([0, 0.002, 0.03][index:])

        def before_session_run(self, run_context):
            seen.append((run_context.step, weights(run_context.session)))
            time.sleep(next(self.pauses))

    hooks = [Every(1, lambda step, session: record.update({step: weights(session)}))]
    options = {"hooks": [*hooks, StopAtStep(30)], "worker_hooks": lambda i: [Look(i)]}
    train(build, 3, backup_workers=2, servers=2, **options).close()
    assert len(seen) > 30
    for step, values in seen:
        if step:
            assert_identical(values, record[step])


def test_every_worker_resumes_its_data_and_a_plain_session_restores_it(tmp_path, unbroken):
    for last_step in (7, 20, 20):
        hooks = [CheckpointSaver(tmp_path, StepHookTrigger(5)), StopAtStep(last_step)]
        trained = variables_of(train(shuffled, 3, servers=2, hooks=hooks))
    assert_identical(trained, unbroken)
    assert sorted(int(file.stem[-2:]) for file in tmp_path.iterdir()) == [5, 7, 10, 15, 20]
    session = nf.Session(shuffled(0, 1).graph)
    session.restore(tmp_path)
    assert_identical(variables_of(session), unbroken)


def test_a_job_goes_on_with_another_number_of_workers(tmp_path):
    saver = CheckpointSaver(tmp_path, StepHookTrigger(5))
    alone(in_order, [saver, StopAtStep(3)])
    train(in_order, 3, hooks=[saver, StopAtStep(7)]).close()
    assert_close(variables_of(train(in_order, 2, hooks=[saver])), alone(in_order))


def test_streams_and_seeds_are_each_workers_own():
    def streamed(index, workers):
        def batches():
            for start in range(0, 100, 30):
                rows = slice(start + index, start + 30, workers)
                yield FEATURES[rows], LABELS[rows]

        spec = ("float32", [None, 8]), ("int64", [None])
        return classifier(nf.data.Dataset.from_iterable(batches, spec).repeat(3))

    logger = Every(5, fetches="loss")
    assert_close(variables_of(train(streamed, 3, hooks=[logger])), alone(in_order))
    losses = [Every(1, fetches="loss") for _ in range(2)]
    unsharded = lambda index, workers: shuffled(0, 1)  # noqa: E731
    train(unsharded, 2, hooks=[StopAtStep(1)], worker_hooks=lambda i: [losses[i]]).close()
    assert losses[0].seen != losses[1].seen


def test_a_message_that_comes_twice_counts_once(network, unbroken):
    def twice(call, who, method, arguments):
        call(*arguments)
        return call(*arguments)

    network(twice)
    assert_identical(variables_of(train(shuffled, 3, servers=2, hooks=[StopAtStep(20)])), unbroken)


@pytest.mark.parametrize("has_saver", [False, True])
@pytest.mark.parametrize(
    ("victim", "fatal", "count"),
    [
        ("Worker 0", "compute", 9),
        ("Server 1", "add", 26),
        ("Server 0", "update", 9),
        ("Server 1", "update", 20),
        ("Server 1", "read", 3),
    ],
)
def test_a_death_changes_no_bit(network, unbroken, tmp_path, has_saver, victim, fatal, count):
    calls = itertools.count(1)

    def carry(call, who, method, arguments):
        if (who, method) == (victim, fatal) and next(calls) == count:
            call.restart()
        return call(*arguments)

    network(carry)
    hooks = [every := Every(7), *[CheckpointSaver(tmp_path, StepHookTrigger(5))] * has_saver]
    trained = train(shuffled, 3, servers=2, hooks=hooks, worker_hooks=lambda i: [StopAtStep(20)])
    assert_identical(variables_of(trained), unbroken)
    assert next(calls) > count
    assert sorted(set(every.steps)) == [7, 14, 20]
    if (victim, has_saver) == ("Server 0", True):
        assert every.steps == [7, 7, 14, 20]  # It went back to the checkpoint of step 5.


def test_a_round_is_made_again_if_gradients_reach_only_some_servers(network, unbroken):
    calls = itertools.count()

    def carry(call, who, method, arguments):
        if (who, method) == ("Server 1", "add") and next(calls) == 10:
            raise UnavailableError("The worker's machine has gone.")
        return call(*arguments)

    network(carry)
    assert_identical(variables_of(train(shuffled, 3, servers=2, hooks=[StopAtStep(20)])), unbroken)


def test_too_few_workers_is_an_error_with_the_counts(network, monkeypatch, unbroken):
    monkeypatch.setattr(coordinator, "_CLOSE_SECONDS", 0)
    may_go_on = Future()

    def hooks(index):
        return [Before(lambda step: step == 3 and index == 1 and may_go_on.result(60))]

    with pytest.raises(DeadlineExceededError, match=r"step 3.* 1 arrived, 2 needed.\s+Worker 1 is"):
        train(shuffled, 2, worker_hooks=hooks, timeout=3)
    may_go_on.set_result(None)

    def carry(call, who, method, arguments):
        if (who, method) == ("Worker 1", "start"):
            raise UnavailableError("It has no GPU.")
        return call(*arguments)

    network(carry)
    assert variables_of(train(shuffled, 2, backup_workers=1, hooks=[StopAtStep(5)]))[0] == 5
    with pytest.raises(CancelledError, match=r"Too few(.|\n)*Worker 1 has not started.* no GPU"):
        train(shuffled, 2)


@pytest.mark.parametrize(("victim", "builder"), [("Worker 1", "start"), ("Server 0", "load")])
@pytest.mark.parametrize("deaths", [1, 2])
def test_a_build_that_kills_its_process_is_tried_twice(network, unbroken, victim, builder, deaths):
    fates = [True] * deaths

    def carry(call, who, method, arguments):
        if (who, method) == (victim, builder) and fates and fates.pop():
            raise UnavailableError("Socket closed.")
        return call(*arguments)

    network(carry)
    if deaths == 1:
        assert_identical(variables_of(train(shuffled, 3, hooks=[StopAtStep(20)])), unbroken)
    else:
        with pytest.raises(CancelledError, match=r"(?s)died twice.* build.*Socket closed"):
            train(shuffled, 3, hooks=[StopAtStep(20)])


def test_the_chief_saves_no_weights_that_diverged(tmp_path):
    def spoil(step, session):
        session.set({session.graph.optimizers[0].lr_scale: 1e300})

    hooks = [CheckpointSaver(tmp_path, StepHookTrigger(2)), Every(3, spoil), StopAtStep(9)]
    with pytest.raises(NonFiniteError):
        train(shuffled, 2, hooks=hooks)
    assert [file.name for file in tmp_path.glob("*.safetensors")] == [
        "checkpoint-00000002.safetensors"
    ]


def test_the_chief_keeps_its_jobs_identity_and_refuses_another_jobs_folder(tmp_path):
    def job_after(build, workers, step):
        hooks = [CheckpointSaver(tmp_path, StepHookTrigger(9)), StopAtStep(step)]
        with train(build, workers, hooks=hooks) as session:
            return session.job.id

    def other_data(index, workers):
        rows = nf.data.Dataset((FEATURES + 1, LABELS))
        return classifier(rows.shard(index, workers).shuffle().repeat().batch(10))

    assert job_after(shuffled, 2, 2) == job_after(shuffled, 3, 4)
    with pytest.raises(FailedPreconditionError, match="data"):
        job_after(other_data, 3, 6)


def test_errors_and_ctrl_c_reach_the_caller_and_all_hooks():
    heard = []

    class Listener(nf.hooks.Hook):
        def on_error(self, error):
            heard.append(type(error))

    def poisoned(index, workers):
        data = nf.data.Dataset((FEATURES * [1, np.nan][index], LABELS)).repeat().batch(10)
        return classifier(data)

    with pytest.raises(NonFiniteError, match="at step 1") as caught:
        train(poisoned, 2, hooks=[nf.hooks.NanGuard(), Listener()])
    assert "  in worker 1" in caught.value.__notes__

    def interrupt(step):
        if step == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(
            shuffled, 1, hooks=[Listener()], worker_hooks=lambda i: [Before(interrupt), Listener()]
        )
    assert heard == [NonFiniteError, KeyboardInterrupt, CancelledError]


@pytest.mark.parametrize(
    ("place", "name", "count", "saved"),
    [
        (coordinator.Coordinator, "_send_order", 10, 3),
        (coordinator.Coordinator, "_call_servers", 4, 3),
        (SplitGraph, "go_to", 1, 5),
    ],
)
def test_ctrl_c_saves_a_whole_step(tmp_path, monkeypatch, unbroken, place, name, count, saved):
    calls, real = itertools.count(1), getattr(place, name)

    def interrupted(*arguments):
        result = real(*arguments)
        if threading.current_thread() is threading.main_thread() and next(calls) == count:
            signal.raise_signal(signal.SIGINT)
        return result

    hooks = [CheckpointSaver(tmp_path, StepHookTrigger(6)), StopAtStep(20)]
    monkeypatch.setattr(place, name, interrupted)
    # As when the rounds outlast the half second for which a session postpones Ctrl-C.
    monkeypatch.setattr("numflow.hooks.support.interrupts.Deferral._postpones", lambda self: False)
    with pytest.raises(KeyboardInterrupt):
        train(shuffled, 3, hooks=hooks)
    assert [file.name for file in tmp_path.iterdir()] == [f"checkpoint-{saved:08}.safetensors"]
    assert_identical(variables_of(train(shuffled, 3, hooks=hooks)), unbroken)


def test_sigterm_saves_the_step_that_was_reached(tmp_path, unbroken):
    def terminate(step):
        if step == 6:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    hooks = [CheckpointSaver(tmp_path, StepHookTrigger(100)), StopAtStep(20)]
    with pytest.raises(SystemExit):
        train(shuffled, 3, hooks=hooks, worker_hooks=lambda i: [Before(terminate)] * (i == 0))
    assert [file.name for file in tmp_path.iterdir()] == ["checkpoint-00000007.safetensors"]
    assert_identical(variables_of(train(shuffled, 3, hooks=hooks)), unbroken)


@pytest.mark.parametrize("is_due", [False, True])
def test_sigterm_saves_while_a_step_waits_for_a_worker(tmp_path, monkeypatch, unbroken, is_due):
    monkeypatch.setattr(coordinator, "_CLOSE_SECONDS", 0)
    may_go_on = threading.Event()

    def stall(step):
        if step == 6:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            may_go_on.wait(20)

    hooks = [CheckpointSaver(tmp_path, StepHookTrigger(7 if is_due else 100)), StopAtStep(20)]
    with pytest.raises(SystemExit):
        train(shuffled, 3, hooks=hooks, worker_hooks=lambda i: [Before(stall)] * (i == 0))
    may_go_on.set()
    assert [file.name for file in tmp_path.iterdir()] == ["checkpoint-00000006.safetensors"]
    assert_identical(variables_of(train(shuffled, 3, hooks=hooks)), unbroken)


@pytest.mark.parametrize("is_for_good", [False, True])
def test_the_data_may_end_while_a_backup_stands_in(network, is_for_good):
    may_start = threading.Event()

    def carry(call, who, method, arguments):
        if (who, method) == ("Worker 2", "start"):
            may_start.wait(0 if is_for_good else 60)
            raise UnavailableError("Its machine has gone.")
        return call(*arguments)

    def uneven(index, workers):
        return classifier(ROWS.shard(index, workers).batch(11))  # 4, 3 and 3 batches.

    assert variables_of(train(uneven, 3))[0] == 3  # After this, nothing is left to compile.
    network(carry)
    try:
        assert variables_of(train(uneven, 3, backup_workers=1, timeout=3))[0] == 3
    finally:
        may_start.set()


def test_the_end_waits_for_the_hooks_of_only_those_workers_that_have_started(monkeypatch):
    monkeypatch.setattr(coordinator, "_CLOSE_SECONDS", 0)
    may_start, events = threading.Event(), []

    class Slow(nf.hooks.Hook):
        def end(self):
            time.sleep(0.2)
            events.append("ended")

    def hooks(index):
        if index:
            may_start.wait(20)
            events.append("started")
        return [Slow()]

    train(shuffled, 2, backup_workers=1, hooks=[StopAtStep(2)], worker_hooks=hooks).close()
    assert events == ["ended"]
    may_start.set()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"build": None}, "build must be a function"),
        ({"build": lambda i, n: shuffled(i, n).graph}, "not the op of an optimizer's minimize"),
        (
            {"build": lambda i, n: [shuffled, embedding][i](i, n)},
            "one model, but worker 1 has embedding/.* sparse",
        ),
        ({"build": functools.cache(shuffled)}, "a graph that it has given before"),
        ({"workers": 0}, "workers must be at least 1"),
        ({"backup_workers": 2}, "backup_workers must be at most 1"),
        ({"worker_hooks": [StopAtStep(1)]}, "worker_hooks must be a function"),
        ({"worker_hooks": lambda i: [CheckpointSaver("x", StepHookTrigger(1))]}, "Put Checkpoint"),
        ({"worker_hooks": lambda i: iter([CheckpointSaver("x", StepHookTrigger(1))])}, "Put Check"),
        (
            {"worker_hooks": lambda i: [Every(1, lambda _, s: s.set({"adam/lr_scale": 0}))]},
            "Put the hook in hooks",
        ),
        ({"timeout": 0}, "timeout must be above 0"),
        ({"device": "cuda:1", "address": "head:6379"}, "Ray gives each worker its GPU"),
        ({"device": "tpu"}, "no device 'tpu'"),
    ],
)
def test_bad_arguments_are_named(options, complaint, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidArgumentError, match=complaint):
        train(**{"build": shuffled, "workers": 2, "hooks": [StopAtStep(3)]} | options)


def test_a_huge_timeout_is_none():
    assert variables_of(train(in_order, 1, timeout=1e30))[0] == 12


def test_the_command_line_trains_on_workers_and_resumes(capsys, tmp_path):
    def run(*more):
        options = "train digits --workers 2 --address threads --learning-rate 0.01 --out"
        return main([*options.split(), str(tmp_path), *more]), *capsys.readouterr()

    assert "46 steps" in run("--epochs", "2")[1]
    status, output, _ = run("--epochs", "6", "--backup-workers", "1")
    assert (status, "Resuming at epoch 2." in output, "92 steps" in output) == (0, True, True)
    assert accuracy_in(output) >= 90
    assert "number of workers is 2 and not 3" in run("--workers", "3")[2]
    assert main(["train", "digits", "--workers=2000", "--address=threads"])
    assert "--workers is 2,000, but only" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        run("--backup-workers=2")


def test_the_command_line_accumulates_on_workers_as_with_the_larger_batch(capsys, tmp_path):
    x = np.random.default_rng(0).standard_normal((160, 4))  # Each shard is whole batches.
    np.savez(tmp_path / "data.npz", x=x, y=x.sum(1))

    def weights(name, *more):
        options = "--target y --workers 2 --address threads --dropout 0 --epochs 3 --out"
        arguments = str(tmp_path / "data.npz"), *options.split(), str(tmp_path / name), *more
        assert main(["train", *arguments]) == 0
        assert re.search(r"\b6 steps", capsys.readouterr().out)
        arrays = safetensors.numpy.load_file(tmp_path / name / "model")
        return np.concatenate([x.ravel() for _, x in sorted(arrays.items()) if x.ndim == 2])

    accumulated = weights("accumulated", "--batch-size=16", "--accumulate=2")
    np.testing.assert_allclose(accumulated, weights("joined", "--batch-size=32"), atol=1e-5)


def test_step_targets_are_refused():
    for hooks in {"hooks": [nf.hooks.AverageWeights()]}, {"worker_hooks": _averaging}:
        with pytest.raises(InvalidArgumentError, match="step targets of AverageWeights"):
            train(in_order, 2, **hooks)


def _averaging(index):
    return [nf.hooks.AverageWeights()]
