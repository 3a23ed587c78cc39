"""A state machine over whole jobs: two of them share a history folder, and are run by turns.

The oracle is a bare session that only trains. It never evaluates, samples, saves or restores.
"""

import collections
import contextlib
import functools
import itertools
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from safetensors.numpy import load_file, save_file
from support import ROOT, assert_identical, examples

import numflow as nf
from numflow.errors import FailedPreconditionError, NonFiniteError, OutOfRangeError

RATES = 2**-6, 2**-8  # Powers of two, so that the oracle's `lr_scale` gives the same bits.
HELD_OUT_ROWS = 6
OTHER_JOBS = {"seed": 7}, {"data_seed": 7}, {"widths": (16,)}


def build(window, seed=0, rate=RATES[0], data_seed=0, widths=(16, 3)):
    features = np.random.default_rng(data_seed).standard_normal((40, 8), np.float32)
    with nf.Graph(seed=seed) as graph:
        data = nf.data.Dataset((features, features[:, :3].argmax(1)))
        x, y = data.shuffle().repeat().batch(16).next()
        model = nf.nn.Sequential(nf.nn.Dropout(0.25), *map(nf.nn.Dense, widths))
        poison = nf.constant(1.0)
        loss = nf.mean(nf.nn.softmax_cross_entropy(model(x * poison, training=True), y))
        adam = nf.optimizers.Adam(rate)
        train = (nf.optimizers.Accumulate(adam, window) if window > 1 else adam).minimize(loss)
        held_out = nf.data.Dataset(features[:HELD_OUT_ROWS] + 1).batch(4)
        scores = model(held_out.next(), training=False)
    return SimpleNamespace(**locals())


@functools.cache
def oracle(window, seed, course):
    """The weights after one update at each rate of `course`."""
    job = build(window, seed)
    with nf.Session(job.graph) as session:
        for rate, updates in itertools.groupby(course):
            session.set({job.adam.lr_scale: rate / RATES[0]})
            session.loop(job.train, len(list(updates)))
        return session.get(job.model.variables)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*") if path.is_file()}


class CtrlC(nf.hooks.Hook):
    """Once armed, it is cut off by Ctrl-C after the next update."""

    is_armed = False

    def next_due(self, step):
        return step + 1 if self.is_armed else None

    def after_session_run(self, run_context, run_result):
        if self.is_armed:
            raise KeyboardInterrupt


is_open = precondition(lambda self: self.session is not None)
is_closed = precondition(lambda self: self.session is None)


class WholeJob(RuleBasedStateMachine):
    """`course` lists the rate of each update so far, and a job's `saved` those of checkpoints."""

    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.root, self.block, self.session = Path(self.scratch.name), contextlib.ExitStack(), None
        self.logs, self.rows = self.root / "logs", collections.Counter()

    def teardown(self):
        with self.scratch:
            self.block.close()

    @initialize(window=st.sampled_from([1, 2]), second_seed=st.sampled_from([0, 1]))
    def plan(self, window, second_seed):
        """With equal seeds the second job is the first one's script, run in another folder."""
        self.window, self.jobs = window, []
        for name, seed in ("a", 0), ("b", second_seed):
            (folder := self.root / name).mkdir()
            save_file({"theirs": np.ones(1)}, folder / "checkpoint-1.safetensors")
            job = SimpleNamespace(folder=folder, seed=seed, id=None, saved={}, newest=0)
            job.files, job.history_rows = contents(folder), None
            self.jobs.append(job)
        self.theirs = self.jobs[0].files["checkpoint-1.safetensors"]
        self.resume(0, RATES[0], 3, 2, False, 1, 7)

    @is_closed
    @rule(
        which=st.sampled_from([0, 1]),
        rate=st.sampled_from(RATES),
        every=st.sampled_from([3, 1, 50]),
        keep=st.sampled_from([2, 1, None]),
        guarded=st.booleans(),
        threads=st.sampled_from([1, 2]),
        updates=st.sampled_from([4, 1, 0]),
    )
    def resume(self, which, rate, every, keep, guarded, threads, updates):
        from numflow_history import History

        self.job = job = self.jobs[which]
        self.rate, self.every, self.ctrl_c = rate, every, CtrlC()
        self.built = build(self.window, job.seed, rate)
        saver = nf.hooks.CheckpointSaver(job.folder, nf.hooks.StepHookTrigger(every), keep)
        hooks = [saver, History(self.logs, every=2, plot=False), self.ctrl_c]
        hooks += [nf.hooks.NanGuard()] * guarded
        session = nf.MonitoredSession(self.built.graph, hooks, threads=threads)
        self.session = self.block.enter_context(session)
        assert self.step == job.newest
        self.course = job.saved.get(self.step, ())
        assert (session.job.id == job.id) == bool(self.step)
        job.id = session.job.id
        assert job.id != self.jobs[1 - which].id
        self.train(updates, True)

    @property
    def step(self):
        return int(self.session.get(self.built.graph.global_step))

    def note_save(self):
        self.job.saved[len(self.course)] = self.course
        self.job.newest = len(self.course)

    def leave(self, error=None):
        """Leaves the session's `with` block, by raising `error` if there is one."""
        self.session = None
        with pytest.raises(type(error)) if error else contextlib.nullcontext(), self.block:
            if error:
                raise error

    @is_open
    @rule(updates=st.integers(1, 7), is_native=st.booleans())
    def train(self, updates, is_native):
        last = self.step + updates
        if is_native:
            assert self.session.loop(self.built.train, updates) == updates
        while self.step < last:
            self.session.run(self.built.train)
        for _ in range(updates):
            self.course += (self.rate,)
            if len(self.course) % self.every == 0:
                self.note_save()

    @is_open
    @rule(then=st.sampled_from([1, 0]))
    def evaluate(self, then):
        self.session.rewind(self.built.held_out)
        scores = np.concatenate([self.session.run(self.built.scores) for _ in range(2)])
        assert len(scores) == HELD_OUT_ROWS
        with pytest.raises(OutOfRangeError):
            self.session.run(self.built.scores)
        assert not self.session.should_stop
        self.session.report({"score": float(scores.mean())})
        self.train(then, True)

    @is_open
    @rule(count=st.integers(2, 4))
    def sample(self, count):
        """Runs that use training's data and dropout, and do not train."""
        losses = {float(self.session.run(self.built.loss)) for _ in range(count)}
        assert len(losses) == count
        self.train(1, False)

    @precondition(lambda self: self.session is not None and self.checkpoints(self.job))
    @rule(updates=st.integers(1, 4))
    def go_back_and_train(self, updates):
        later = {path.read_bytes() for path in self.checkpoints(self.job)[1:]}
        self.session.restore(self.checkpoints(self.job)[0])
        self.course = self.job.saved[self.step]
        self.train(updates, True)
        self.stop()
        assert later <= set(contents(self.job.folder).values())

    @is_open
    @rule()
    def stop(self):
        self.session.request_stop()
        assert self.session.loop(self.built.train) == 0
        self.leave()
        self.note_save()

    @is_open
    @rule()
    def interrupt(self):
        self.leave(KeyboardInterrupt())
        self.note_save()

    @is_open
    @rule()
    def interrupt_a_hook(self):
        self.ctrl_c.is_armed = True
        with pytest.raises(KeyboardInterrupt) as caught:
            self.session.loop(self.built.train, 1)
        self.leave(caught.value)

    @is_open
    @rule(updates=st.integers(1, 7))
    def diverge(self, updates):
        """It is found by the guard, by a save that is due, or by the save at the end."""
        session, self.session = self.session, None
        with pytest.raises(NonFiniteError), self.block:
            session.loop(self.built.train, updates, {self.built.poison: np.nan})

    @precondition(lambda self: self.session is None and self.job.newest)
    @rule(change=st.sampled_from(OTHER_JOBS))
    def start_another_job_in_the_same_folder(self, change):
        from numflow_history import History

        other = build(self.window, **{"seed": self.job.seed} | change)
        saver = nf.hooks.CheckpointSaver(self.job.folder, nf.hooks.StepHookTrigger(1), 1)
        before = contents(self.job.folder), contents(self.logs)
        with pytest.raises(FailedPreconditionError):
            nf.MonitoredSession(other.graph, [History(self.logs, plot=False), saver])
        assert (contents(self.job.folder), contents(self.logs)) == before

    def checkpoints(self, job):
        return sorted(job.folder.glob("checkpoint-????????.safetensors"))

    @invariant()
    def side_runs_and_restarts_do_not_change_a_bit(self):
        if self.session is not None:
            expected = oracle(self.window, self.job.seed, self.course)
            assert_identical(self.session.get(self.built.model.variables), expected)

    @invariant()
    def a_finite_checkpoint_survives(self):
        for job in self.jobs:
            assert self.checkpoints(job) or not job.newest
            for path in self.checkpoints(job):
                assert all(np.isfinite(array).all() for array in load_file(path).values())

    @invariant()
    def no_file_of_another_job_or_tool_is_lost(self):
        for job in self.jobs:
            files = contents(job.folder)
            assert files["checkpoint-1.safetensors"] == self.theirs
            assert job is self.job or files == job.files
            job.files = files

    @invariant()
    def no_row_is_lost(self):
        files = {path: path.read_text().splitlines()[1:] for path in self.logs.glob("*.csv")}
        rows = collections.Counter(itertools.chain(*files.values()))
        assert not self.rows - rows
        self.rows = rows
        for job in self.jobs:
            path = job.id and history_of(self.logs, job.id)
            assert job is self.job or files.get(path) == job.history_rows
            job.history_rows = files.get(path)


def history_of(folder, job_id):
    index = folder / ".history.jobs"
    owners = json.loads(index.read_text()) if index.exists() else {}
    return next((folder / name for name, owner in owners.items() if owner == job_id), None)


@pytest.fixture(autouse=True)
def history_plugin(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "plugins" / "numflow-history")


@pytest.mark.hypothesis
def test_any_sequence_of_events():
    run_state_machine_as_test(WholeJob, settings=settings(examples(0.67), stateful_step_count=20))


@pytest.mark.parametrize("window", [1, 2])
def test_every_event_in_turn(window):
    """The few examples of a quick run may leave out a rule."""
    machine = WholeJob()
    events = [
        (machine.plan, window, 0),
        (machine.evaluate, 1),
        (machine.sample, 3),
        (machine.interrupt,),
        *((machine.start_another_job_in_the_same_folder, change) for change in OTHER_JOBS),
        (machine.resume, 1, RATES[0], 1, 1, False, 1, 4),
        (machine.diverge, 3),
        (machine.resume, 0, RATES[1], 1, None, True, 2, 4),
        (machine.go_back_and_train, 2),
        (machine.resume, 1, RATES[1], 50, 2, False, 1, 4),
        (machine.interrupt_a_hook,),
        (machine.resume, 1, RATES[0], 3, 2, True, 1, 4),
        (machine.stop,),
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(machine.teardown)
        for event, *arguments in events:
            event(*arguments)
            machine.side_runs_and_restarts_do_not_change_a_bit()
            machine.a_finite_checkpoint_survives()
            machine.no_file_of_another_job_or_tool_is_lost()
            machine.no_row_is_lost()
        assert all(job.history_rows for job in machine.jobs)
