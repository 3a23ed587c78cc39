"""Signals, forks, threads and imports, most in a process of their own."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from support import finish, run_python, start_python

import numflow as nf

LARGE_JOB = "support.classifier(rows=700, batch=256, widths=(200, 96, 3))"


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_loop_between_steps_and_the_session_goes_on(threads):
    process = start_python(f"""
        import signal, time, numflow as nf, support
        signal.signal(signal.SIGINT, signal.default_int_handler)
        job = {LARGE_JOB}
        with nf.Session(job.graph, threads={threads}) as session:
            session.loop(job.train, 5)
            try:
                print("looping", flush=True)
                session.loop(job.train)
            except KeyboardInterrupt:
                print(time.monotonic())
            session.loop(job.train, 2)
            steps, interrupted = session.get("global_step"), support.state_of(session)
        with nf.Session(job.graph) as session:
            session.loop(job.train, steps)
            support.assert_identical(support.state_of(session), interrupted)
    """)
    assert process.stdout.readline() == "looping\n"
    time.sleep(0.3)
    sent = time.monotonic()
    process.send_signal(signal.SIGINT)
    assert float(finish(process).out) - sent < 1


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_long_scan_and_changes_nothing(graph, threads):
    steps = nf.placeholder("uint8", (None, 0))
    v = nf.Variable(np.ones(2 if threads == 1 else 200_000, "float32"))
    last, _ = nf.scan(lambda x, _: (x + 1, None), v, steps)
    train = nf.group(v.assign(last), graph.global_step.assign_add(1))
    with nf.Session(graph, threads=threads) as session:
        session.run(train, {steps: np.zeros((3, 0), "uint8")})
        endless = np.zeros((10**9 if threads == 1 else 10**6, 0), "uint8")
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            session.run(train, {steps: endless})
        assert (session.get(v)[0], session.get("global_step")) == (4, 1)
        assert session.loop(train, 2, {steps: np.zeros((3, 0), "uint8")}) == 2
        assert session.get(v)[0] == 10


def test_runs_that_pause_for_signals_go_on_where_they_were(graph):
    v = nf.Variable(np.int64(0))
    last, _ = nf.scan(lambda x, _: (x + 1, None), v, length=30_000_000)
    train = nf.group(v.assign(last), graph.global_step.assign_add(1))
    with nf.Session(graph) as session:
        assert session.loop(train, 2) == 2
        assert session.get([v, graph.global_step]) == [60_000_000, 2]


def test_sessions_work_in_a_forked_child():
    run_python(f"""
        import os, numflow as nf, support
        job = {LARGE_JOB}
        inherited = nf.Session(job.graph, threads=2)
        inherited.loop(job.train, 5)
        if (child := os.fork()) == 0:
            with nf.Session(job.graph, threads=2) as session, inherited:
                session.loop(job.train, 10)
                inherited.loop(job.train, 5)
                support.assert_identical(support.state_of(session), support.state_of(inherited))
                assert session.run(nf.erf(job.loss) * 0) == 0
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert inherited.loop(job.train, 5) == 5
    """)


def test_helpers_sleep_when_idle_and_leave_with_their_session():
    run_python(f"""
        import gc, threading, time, psutil, numflow as nf, support
        job = {LARGE_JOB}
        files = psutil.Process().num_fds()
        closed, dropped = (nf.Session(job.graph, threads=3) for _ in range(2))
        closed.loop(job.train, 5), dropped.loop(job.train, 5)
        helpers = [thread for thread in threading.enumerate() if thread.name == "numflow"]
        assert len(helpers) == 4
        time.sleep(0.3)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.05
        closed.close()
        del dropped
        gc.collect()
        for helper in helpers:
            helper.join(30)
        assert (threading.active_count(), psutil.Process().num_fds()) == (1, files)
    """)


def test_importing_compiles_nothing_and_needs_no_extra():
    run_python("""
        import sys, numflow
        assert not numflow.backends.cpu.llvm.loader.counts
        assert not {"numba", "sklearn", "rich", "hypothesis"} & set(sys.modules)
    """)


@pytest.mark.parametrize("setting", ["enable", "disable"])
def test_importing_leaves_the_garbage_collector_as_it_was(setting):
    code = f"import gc; gc.{setting}(); import numflow; print(gc.isenabled())"
    assert run_python(code).out.strip() == str(setting == "enable")


def test_a_signal_handler_cannot_run_inside_a_run():
    run_python("""
        import signal, numpy as np, numflow as nf
        with nf.Graph() as graph:
            v = nf.Variable(np.ones((500, 500)))
        session, product, other, refused = nf.Session(graph, threads=1), v @ v, nf.sum(v - 8), []
        session.run(product), session.run(other)

        def handler(*_):
            try:
                session.run(other)
            except nf.errors.FailedPreconditionError:
                refused.append(session.get(v))

        signal.signal(signal.SIGALRM, handler)
        for _ in range(30):
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            assert np.all(session.run(product) == 500)
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert refused
    """)
