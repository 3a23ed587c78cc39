"""Leaving out bad batches: `NanGuard(skip=True)`, `session.skip` and `session.add_checks`."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support import classifier

import numflow as nf
from numflow.errors import InvalidArgumentError, NonFiniteError
from numflow.hooks import CheckpointSaver, NanGuard, StepHookTrigger, StopAtStep
from numflow.optimizers import SGD, Accumulate, SyncReplicas
from numflow.runtime.session import engine_of

NAN = np.nan
DIRTY = [NAN, 1, 2, NAN, np.inf, 4, 8, 16, NAN]
CLEAN = [1, 2, 4, 8, 16]


def job(values, optimizer=None, streamed=False):
    """A job in which SGD subtracts each batch from `w`."""
    values = np.float32(values)
    with nf.Graph(seed=0) as graph:
        data = nf.data.Dataset(values)
        if streamed:
            once = iter(values)  # Skipping must not start the stream again.
            data = nf.data.Dataset.from_iterable(lambda: once, ("float32", []))
        w = nf.Variable(1.0, "w")
        loss = w * data.next()
        train = (optimizer := optimizer or SGD(1.0, momentum=0.5)).minimize(loss)
    return SimpleNamespace(**locals())


def trained(job, hooks=()):
    with nf.MonitoredSession(job.graph, hooks) as session:
        return session.loop(job.train), session.get(job.w)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("every", [1, 2])
def test_skipping_equals_training_without_the_bad_batches(every, streamed):
    def optimizer():
        return Accumulate(SGD(1.0, momentum=0.5), every) if every > 1 else None

    guard, expected = NanGuard(skip=True), trained(job(CLEAN, optimizer()))
    for others in [], [nf.hooks.LossLogger(StepHookTrigger(1))]:
        assert trained(job(DIRTY, optimizer(), streamed), [guard, *others]) == expected
        assert guard.skipped == 4


def test_a_skipped_run_gives_its_fetches_and_takes_fed_batches(graph):
    x, w = nf.placeholder("float32", []), nf.Variable(1.0)
    train = SGD(1.0).minimize(loss := w * x)
    with nf.MonitoredSession(graph, [guard := NanGuard(skip=True)]) as session:
        losses = [session.run([loss, train], {x: value})[0] for value in (1, NAN, 2)]
        assert np.array_equal(losses, [1, NAN, 0], equal_nan=True)
        assert (session.get([w, graph.global_step]), guard.skipped) == ([-2, 2], 1)


def test_a_skipped_last_batch_shows_the_update_that_is_made_without_it():
    dirty = job([2, 4, NAN], optimizer := Accumulate(SGD(1.0), 4))
    fetches = optimizer.loss, 2 * optimizer.gradients[0][0], nf.isfinite(dirty.loss)
    with nf.MonitoredSession(dirty.graph, [NanGuard(skip=True)]) as session:
        seen = [session.run(fetches, targets=dirty.train) for _ in range(3)]
        assert (seen[-1], session.get(dirty.w)) == ((3, 6, False), -2)


def test_a_cycle_goes_on_with_its_next_run():
    first = job(DIRTY[:-1], SGD(1.0))
    with first.graph:
        other = nf.Variable(0.0)
        second = SGD(1.0).minimize(other * 1, advance_step=False)
    with nf.MonitoredSession(first.graph, [NanGuard(skip=True)]) as session:
        assert session.loop(nf.cycle(second, first.train), 5) == 5
        assert session.get([first.w, other]) == [-30, -8]


def test_skipping_ends_if_every_batch_is_bad(graph):
    train = SGD(1.0).minimize(nf.Variable(1.0) * nf.data.Dataset(np.float32([NAN])).repeat().next())
    with nf.MonitoredSession(graph, [guard := NanGuard(skip=True, max_skips=5)]) as session:
        with pytest.raises(NonFiniteError, match=r"(?s)at step 1;.*already skipped 5"):
            session.loop(train)
        assert guard.skipped == 5


def test_a_job_that_skips_resumes(tmp_path):
    for last in 1, 2, 9:
        guard, saver = NanGuard(skip=True), CheckpointSaver(tmp_path, StepHookTrigger(1))
        _, w = trained(job(DIRTY, Accumulate(SGD(1.0), 2)), [guard, saver, StopAtStep(last)])
    assert (w, guard.skipped) == (1 - 1.5 - 6 - 16, 4)


def test_a_worker_thread_skips_its_own_batch():
    jobs = [job(x, SyncReplicas(SGD(1.0), 2, 2, timeout=20)) for x in (DIRTY, CLEAN)]
    sessions = [nf.MonitoredSession(x.graph, [NanGuard(skip=True)]) for x in jobs]
    thread = threading.Thread(target=sessions[1].loop, args=(jobs[1].train, 5))
    with sessions[0], sessions[1]:
        thread.start()
        assert sessions[0].loop(jobs[0].train, 5) == 5
        thread.join()
        assert [x.get("w") for x in sessions] == [-30, -30]


@pytest.mark.parametrize(("every", "expected"), [(1, -30), (2, -22.5)])
def test_the_chief_counts_what_workers_skip(every, expected):
    def build(index, workers):
        return job(DIRTY, Accumulate(SGD(1.0), every)).train

    guard = NanGuard(skip=True)
    with nf.distributed.train(build, 2, hooks=[guard], address="threads") as session:
        assert session.get("w") == expected
    assert guard.skipped >= 6  # The job may end before a worker has reported its last batch.


def test_the_chief_ends_a_job_whose_batches_are_all_bad():
    def build(index, workers):
        with nf.Graph():
            return SGD(1.0).minimize(nf.Variable(1.0) * NAN)

    with pytest.raises(NonFiniteError, match="already skipped 5"):
        nf.distributed.train(build, 1, hooks=[NanGuard(skip=True, max_skips=5)], address="threads")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_retry_may_skip_the_batch_that_failed(streamed):
    dirty = job(DIRTY, SGD(1.0), streamed)
    with nf.MonitoredSession(dirty.graph, [NanGuard()]) as session:
        for batches, passed in (1, 1), (2, 2), (5, 1):
            with pytest.raises(NonFiniteError):
                session.loop(dirty.train)
            assert session.skip(dirty.data, batches) == passed
        assert (session.loop(dirty.train), session.get(dirty.w)) == (0, -30)
        with pytest.raises(InvalidArgumentError, match="batches"):
            session.skip(dirty.data, -1)
        with pytest.raises(InvalidArgumentError, match="does not read"):
            session.skip(nf.data.Dataset(np.ones(2)))


@pytest.mark.parametrize("streamed", [False, True])
def test_skipping_the_last_batch_ends_the_window(streamed):
    dirty = job([2, 4, NAN], Accumulate(SGD(1.0), 4), streamed)
    with nf.MonitoredSession(dirty.graph, [NanGuard()]) as session:
        with pytest.raises(NonFiniteError):
            session.loop(dirty.train)
        assert (session.skip(dirty.data, 0), session.get(dirty.w)) == (0, 1)
        assert (session.skip(dirty.data), session.get(dirty.w)) == (1, -2)


def test_anyone_may_add_checks():
    def small(update):
        return [nf.check(abs(g) < 5, f"{w.name} is steep") for g, w in update.gradients]

    clean, seen = job(CLEAN, SGD(1.0)), []
    with nf.Session(clean.graph) as session:
        session.add_checks(small, on_failure=lambda step, error: seen.append(step) or not seen[1:])
        with pytest.raises(InvalidArgumentError, match="w is steep at step 4; that update was not"):
            session.loop(clean.train)
        assert (seen, session.get(clean.w)) == ([3, 3], -6)
        with pytest.raises(InvalidArgumentError, match="make_checks must be a function"):
            session.add_checks([])
        session.add_checks(lambda update: [update.loss])
        with pytest.raises(InvalidArgumentError, match=r"must return nf\.check ops"):
            session.run(clean.train)


def test_the_error_is_that_of_the_first_listed_check_that_fails():
    def checks(update):
        rows = nf.check(clean.data.next() * nf.ones(4) < 0, "rows")
        return [nf.check(update.loss < x, f"over {x}") for x in (9, 0)] + [rows]

    clean = job(CLEAN)
    with nf.Session(clean.graph) as session:
        session.add_checks(checks)
        with pytest.raises(InvalidArgumentError, match="over 0 at step 1"):
            session.run(clean.train)
        assert session.skip(clean.data, 9) == len(CLEAN)


def test_a_checked_update_still_writes_in_place():
    trained = classifier()
    with nf.MonitoredSession(trained.graph, [NanGuard()]) as session:
        plans = engine_of(session).plans
        stages = plans._plan(plans.prepare_node(trained.train)).plan.stages
    commits = [call for stage in stages if stage.order.name == "COMMIT" for call in stage.calls()]
    assert all(call.formula.instructions for call in commits)  # None is a mere copy.
