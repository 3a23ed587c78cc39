"""CheckpointSaver: resuming, damage, signals and recovery."""

import os
import pickle
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from kills import check_survives, steps_in
from support import assert_identical, classifier, hook_scripts, run_python, start_python, state_of

import numflow as nf
from numflow.errors import DataLossError, FailedPreconditionError, NonFiniteError, UnavailableError
from numflow.hooks import CheckpointSaver, StepHookTrigger, StopAtStep
from numflow.hooks.dispatch import dispatcher
from numflow.testing import check_hook


def train(folder, last_step, keep=5, hooks=lambda job: []):
    job = classifier()
    saver = CheckpointSaver(folder, StepHookTrigger(10), keep)
    with nf.MonitoredSession(job.graph, [saver, StopAtStep(last_step), *hooks(job)]) as session:
        return session.loop(job.train), state_of(session)


def stamps(folder):
    return {file.name: file.stat().st_ino for file in folder.iterdir()}


def test_it_saves_on_its_steps_and_at_the_end_and_a_finished_job_does_nothing(tmp_path):
    assert train(tmp_path, 37)[0] == 37
    assert steps_in(tmp_path) == [10, 20, 30, 37]
    before = stamps(tmp_path)
    assert (train(tmp_path, 37)[0], stamps(tmp_path)) == (0, before)
    resumed = train(tmp_path, 60)
    assert resumed[0] == 23
    assert_identical(resumed[1], train(tmp_path / "unbroken", 60)[1])


def test_it_keeps_the_newest_across_restarts_and_leaves_other_files(tmp_path):
    (tmp_path / "notes.safetensors").write_text("mine")
    for last_step in 25, 42, 50:
        train(tmp_path, last_step, keep=3)
    assert steps_in(tmp_path) == [40, 42, 50]
    train(tmp_path, 51, keep=1)
    assert sorted(stamps(tmp_path)) == ["checkpoint-00000051.safetensors", "notes.safetensors"]


def test_a_damaged_file_is_reported_and_passed_over_but_all_of_them_is_an_error(tmp_path):
    train(tmp_path, 30)
    newest = tmp_path / "checkpoint-00000030.safetensors"
    newest.write_bytes(newest.read_bytes()[:-1])
    with pytest.warns(UserWarning, match="30.safetensors is damaged.*Using checkpoint-00000020"):
        assert train(tmp_path, 25, keep=1)[0] == 5
    assert sorted(stamps(tmp_path)) == ["checkpoint-00000025.safetensors", f"{newest.name}.damaged"]
    (tmp_path / "checkpoint-00000025.safetensors").write_bytes(b"")
    for _ in range(2):
        with pytest.raises(DataLossError, match="Every checkpoint"):
            train(tmp_path, 30)


def test_a_second_writer_is_refused_until_the_first_has_closed(tmp_path, graph):
    handler, saver = signal.getsignal(signal.SIGTERM), CheckpointSaver(tmp_path, StepHookTrigger(1))
    with nf.MonitoredSession(graph, [saver]) as session:
        for second in pickle.loads(pickle.dumps(saver)), saver:
            with pytest.raises(FailedPreconditionError, match="Another CheckpointSaver"):
                nf.MonitoredSession(graph, [second])
        session.run(graph.global_step.assign_add(1))
    assert signal.getsignal(signal.SIGTERM) is handler
    with nf.MonitoredSession(graph, [saver]) as session:
        assert session.get("global_step") == 1


def test_it_restores_before_and_saves_after_the_other_hooks(tmp_path, graph):
    w, tick = nf.Variable(0), graph.global_step.assign_add(1)

    class Setter(nf.hooks.Hook):
        def after_session_creation(self, session):
            self.found = session.get(w)

        def after_session_run(self, run_context):
            run_context.session.set({w: 5})

    for found, order in (0, -1), (5, 1):
        hooks = [setter := Setter(), CheckpointSaver(tmp_path, StepHookTrigger(1))]
        with pytest.raises(KeyError), nf.MonitoredSession(graph, hooks[::order]) as session:
            {}[session.run(tick)]
        assert setter.found == found


def watchers(job):
    feeds = {job.x: job.features[:20], job.y: (job.labels[:20] + 1) % 3}  # It gets worse.
    return [
        nf.hooks.Evaluator({"m": job.loss}, StepHookTrigger(4), feeds=feeds),
        nf.hooks.ReduceOnPlateau("m", factor=0.5, patience=2, mode="min"),
        nf.hooks.EarlyStopping("m", patience=9, mode="min"),
    ]


def test_hooks_resume_where_they_were_and_an_early_stop_is_final(tmp_path):
    steps, unbroken = train(tmp_path / "unbroken", 999, hooks=watchers)
    parts = [train(tmp_path, last_step, hooks=watchers) for last_step in (7, 22, 999, 999)]
    assert [done for done, _ in parts] == [7, 15, steps - 22, 0]
    assert_identical(parts[-1][1], unbroken)


def test_a_job_that_ends_with_its_best_weights_keeps_them_when_it_is_run_again(tmp_path):
    train(tmp_path, 30, hooks=watchers)
    before = stamps(tmp_path)
    assert (train(tmp_path, 30, hooks=watchers)[0], stamps(tmp_path)) == (0, before)


def test_after_going_back_the_later_checkpoints_are_set_aside(tmp_path):
    train(tmp_path, 30)
    job = classifier()
    with nf.MonitoredSession(job.graph, [CheckpointSaver(tmp_path, StepHookTrigger(10))]) as s:
        s.restore(tmp_path / "checkpoint-00000010.safetensors")
        s.loop(job.train, 5)
    assert (train(tmp_path, 16)[0], len(list(tmp_path.glob("*.abandoned")))) == (1, 2)


def test_a_cycle_resumes_at_its_place(tmp_path, graph):
    w = nf.Variable(1)
    turns = nf.cycle(graph.global_step.assign_add(1), w.assign(w * 2), w.assign_add(1))
    for last_step in 2, 4:
        hooks = [CheckpointSaver(tmp_path, StepHookTrigger(9)), StopAtStep(last_step)]
        with nf.MonitoredSession(graph, hooks) as session:
            session.loop(turns)
            result = session.get(w)
    assert result == 15


def test_three_kills_change_no_bit(tmp_path):
    assert check_survives(tmp_path, 3) >= 2


def test_sigterm_saves_and_exits_with_143(tmp_path):
    process = start_python(f"""
        import numflow as nf, support
        job = support.classifier()
        folders = [{str(tmp_path)!r} + name for name in ("/a", "/b")]
        savers = [nf.hooks.CheckpointSaver(f, nf.hooks.NoHookTrigger()) for f in folders]
        with nf.MonitoredSession(job.graph, savers) as session:
            session.loop(job.train, 10)
            print(flush=True)
            session.loop(job.train)
    """)
    try:
        process.stdout.readline()
        process.terminate()
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert (process.returncode, "Traceback" in errors) == (143, False)
    [step] = steps_in(tmp_path / "a")
    assert steps_in(tmp_path / "b") == [step]
    assert_identical(train(tmp_path / "a", step + 5)[1], train(tmp_path / "c", step + 5)[1])


@pytest.mark.parametrize(("start", "status"), [("run()", 143), ("start() or thread.join()", -15)])
def test_sigterm_ends_a_wait_on_any_thread(tmp_path, start, status):
    process = start_python(f"""
        import os, signal, threading, time, numflow as nf
        with nf.Graph() as graph:
            total = nf.ConditionalAccumulator("float32")
        saver = nf.hooks.CheckpointSaver({str(tmp_path)!r}, nf.hooks.NoHookTrigger())
        session = nf.MonitoredSession(graph, [saver])
        _, held = session.run([total.apply_grad(1), total.handle])

        def terminate():
            while not held._waits:
                time.sleep(0.01)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

        threading.Thread(target=terminate).start()
        thread = threading.Thread(target=session.run, args=[total.take_grad(2, timeout=60)])
        thread.{start}
    """)
    errors = process.communicate()[1]
    assert (process.returncode, steps_in(tmp_path)) == (status, [0]), errors


def test_a_forked_child_still_dies_of_sigterm(tmp_path):
    out = run_python(f"""
        import os, signal, time, numflow as nf
        saver = nf.hooks.CheckpointSaver({str(tmp_path)!r}, nf.hooks.NoHookTrigger())
        with nf.MonitoredSession(nf.Graph(), [saver]):
            if os.fork() == 0:
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """).out
    assert int(out) == -signal.SIGTERM


FULL_DISK = """
import os, resource, sys, numflow as nf, support, test_saver
folder = sys.argv[1]
test_saver.train(folder, 20)
{fill}
try:
    test_saver.train(folder, 40, keep=1)
except nf.errors.ResourceExhaustedError as error:
    print(error)
print(sorted(os.listdir(folder)))
with nf.Session(support.classifier().graph) as session:
    session.restore(folder)
    print("step", session.get("global_step"))
"""


@pytest.mark.parametrize("cause", ["No space left on device", "File too large"])
def test_a_full_disk_is_a_clear_error_and_spares_the_earlier_files(tmp_path, cause):
    fill, prefix = "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))", []
    if "space" in cause:
        mount = 'mount -t tmpfs -o size=256k none "$0" && exec "$@"'
        prefix = ["unshare", "-rm", "sh", "-c", mount, tmp_path]
        if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
            pytest.skip("a small file system cannot be mounted here")
        fill = "os.system(f'cat /dev/zero > {folder}/../filler')"
    command = [*prefix, sys.executable, "-c", FULL_DISK.format(fill=fill), tmp_path / "run"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == [
        f"Cannot save {tmp_path}/run/checkpoint-00000030.safetensors: {cause}.",
        str([f"checkpoint-000000{step}.safetensors" for step in (10, 20)]),
        "step 20",
    ], done.stderr


class Flaky(nf.hooks.Hook):
    def __init__(self, *steps):
        self.steps, self.opened = list(steps), []

    def after_session_creation(self, session):
        self.opened.append(session.get("global_step"))

    def next_due(self):
        return self.steps[0] if self.steps else None

    def after_session_run(self):
        del self.steps[0]
        raise UnavailableError("the peer is gone")


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(dispatcher, "RETRY_PAUSES", (0,) * 5)


@pytest.mark.usefixtures("no_pauses")
def test_recovery_goes_back_to_the_newest_checkpoint_even_from_the_last_step(tmp_path):
    flaky = Flaky(13, 13, 17, 21, 24, 27, 35)
    steps, state = train(tmp_path, 35, hooks=lambda job: [flaky])
    assert (steps, flaky.opened) == (35, [0, 10, 10, 10, 20, 20, 20, 30])
    assert_identical(state, train(tmp_path / "unbroken", 35)[1])


@pytest.mark.usefixtures("no_pauses")
def test_recovery_gives_up_if_it_gets_no_further(tmp_path):
    flaky = Flaky(*[13] * 99)
    with pytest.raises(UnavailableError, match="5 attempts to recover"):
        train(tmp_path, 35, hooks=lambda job: [flaky])
    assert flaky.opened == [0, *[10] * 5]


@pytest.mark.hypothesis
def test_it_passes_check_hook(tmp_path):
    folders = (tmp_path / str(number) for number in range(999))
    options = {"trigger": StepHookTrigger(3), "monitor": "val_loss", "keep_best": 2}
    check_hook(lambda: CheckpointSaver(next(folders), **options), examples=hook_scripts())
    assert any(np.any(steps_in(folder)) for folder in tmp_path.iterdir())


def counting(graph):
    """A variable, and a step that adds 1 to it."""
    w = nf.Variable(0.0, "w")
    return w, nf.group(w.assign_add(1), graph.global_step.assign_add(1))


def value_in(file, name="w"):
    return safetensors.numpy.load_file(file)[name]


def test_a_step_that_is_trained_again_is_set_aside_each_time(tmp_path, graph):
    w, step = counting(graph)
    for start in None, 100, 200:
        with nf.MonitoredSession(graph, [CheckpointSaver(tmp_path, StepHookTrigger(2))]) as session:
            if start:
                session.restore(tmp_path / "checkpoint-00000002.safetensors")
                session.set({w: start})
            session.loop(step, 2 if start else 4)
    found = {file.name.split("safetensors")[1]: value_in(file) for file in tmp_path.glob("*04.*")}
    assert found == {".abandoned": 4, ".2.abandoned": 102, "": 202}


def test_going_back_sets_aside_the_steps_before_the_next_save_too(tmp_path, graph):
    _, step = counting(graph)
    with nf.MonitoredSession(graph, [CheckpointSaver(tmp_path, StepHookTrigger(1))]) as session:
        session.loop(step, 2)
    with nf.MonitoredSession(graph, [CheckpointSaver(tmp_path, StepHookTrigger(9), 1)]) as session:
        session.restore(tmp_path / "checkpoint-00000001.safetensors")
        session.loop(step, 2)
    kept = ["checkpoint-00000002.safetensors.abandoned", "checkpoint-00000003.safetensors"]
    assert sorted(stamps(tmp_path)) == kept


def test_files_that_it_did_not_write_are_never_removed_or_renamed(tmp_path, graph):
    _, step = counting(graph)
    for name in "1", "00000002", "00000003", "900":
        safetensors.numpy.save_file({"a": np.ones(1)}, tmp_path / f"checkpoint-{name}.safetensors")
    (tmp_path / "checkpoint-7.safetensors").write_text("mine")
    before = stamps(tmp_path)
    for steps in 3, 6:
        with nf.MonitoredSession(graph, [CheckpointSaver(tmp_path, StepHookTrigger(1), 1)]) as s:
            s.loop(step, steps)
            s.save(tmp_path / f"checkpoint-{s.get('global_step') - 2:08}.safetensors")
    assert stamps(tmp_path).items() > before.items()
    own = sorted(stamps(tmp_path).keys() - before.keys())
    assert [value_in(tmp_path / name) for name in own] == [3, 9, 9]


def test_a_save_does_not_list_the_folder(tmp_path, graph, monkeypatch):
    _, step = counting(graph)
    with nf.MonitoredSession(graph, [CheckpointSaver(tmp_path, StepHookTrigger(1), None)]) as s:
        with monkeypatch.context() as patch:
            for name in "listdir", "scandir":
                patch.setattr(os, name, lambda *path: pytest.fail("It listed the folder."))
            s.loop(step, 5)
        assert steps_in(tmp_path) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("cut_off", [False, True])
def test_ctrl_c_saves_unless_a_hook_was_cut_off(tmp_path, graph, cut_off):
    class Interrupted(nf.hooks.Hook):
        def after_session_run(self, run_context):
            if cut_off and run_context.step == 12:
                raise KeyboardInterrupt

    _, step = counting(graph)
    hooks = [CheckpointSaver(tmp_path, StepHookTrigger(10)), Interrupted()]
    with pytest.raises(KeyboardInterrupt), nf.MonitoredSession(graph, hooks) as session:  # noqa: PT012
        session.loop(step, 13)
        signal.raise_signal(signal.SIGINT)
    assert steps_in(tmp_path) == ([10] if cut_off else [10, 13])


def test_a_diverged_job_saves_nothing_and_keeps_its_earlier_files(tmp_path):
    job = classifier()
    saver = CheckpointSaver(tmp_path, StepHookTrigger(10), keep=2)
    refusal = pytest.raises(NonFiniteError, match="'sequential/dense/weights' holds NaN at step 30")
    with refusal, nf.MonitoredSession(job.graph, [saver]) as session:
        session.loop(job.train, 25)
        job.features[:] = np.nan
        session.loop(job.train, 4)
        session.set({w: session.get(w) for w in job.model.variables})
        with pytest.raises(NonFiniteError):
            session.save(tmp_path / "checkpoint-00000020.safetensors")
        session.loop(job.train, 30)
    assert steps_in(tmp_path) == [10, 20]
    newest = safetensors.numpy.load_file(tmp_path / "checkpoint-00000020.safetensors")
    assert all(np.isfinite(array).all() for array in newest.values())


def test_infinities_are_saved_if_they_are_deliberate(tmp_path, graph):
    w = nf.Variable(1e30, "w")
    mask, lowest = nf.Variable([0, -np.inf], "mask"), nf.Variable(nf.zeros([2]) + np.inf, "lowest")
    given, pruned = nf.Variable(0.0, "given"), nf.Variable(0.0, "pruned")
    record = nf.Variable(0.0, "record", trainable=False)
    writes = [
        lowest.assign(nf.minimum(lowest, -mask)),
        pruned.assign(nf.where(w > 0, -np.inf, pruned)),
        record.assign(given - given),
    ]
    for is_resumed in False, True:
        with nf.Session(graph) as session:
            session.restore(tmp_path / "file") if is_resumed else session.set({given: np.inf})
            session.run(writes)
            session.save(tmp_path / "file")
    with nf.Session(graph) as session:
        session.set({w: session.run(w.assign(w * w))})
        with pytest.raises(NonFiniteError, match="'w' holds inf"):
            session.save(tmp_path / "file")
    found = [value_in(tmp_path / "file", x.name) for x in (mask, lowest, given, pruned, record)]
    np.testing.assert_equal(found, [[0, -np.inf], [0, np.inf], np.inf, -np.inf, np.nan])
