"""Compiling side by side, the progress line, pruning the cache, and sweeps that compile nothing."""

import contextlib
import gc
import io
import os
import sys
import threading
import tracemalloc

import numpy as np
import psutil
import pytest
from support import classifier

import numflow as nf
from numflow import _system
from numflow.backends import cache, compile_progress
from numflow.backends.cpu import device
from numflow.backends.cpu.llvm import loader, object_code, parallel_compile
from numflow.backends.cpu.run.interpreter import NestKernel


@pytest.fixture
def started(tmp_path, monkeypatch):
    """The compile workers that get started, in a process that has no kernels and two cores."""
    processes, start = [], parallel_compile._start
    monkeypatch.setattr(loader, "_addresses", {})
    monkeypatch.setattr(object_code, "_folder", lambda: tmp_path)
    monkeypatch.setattr(_system, "cores", lambda: 2)
    monkeypatch.setattr(parallel_compile, "KERNELS_EACH", 2)

    def recording(*arguments):
        processes.append(start(*arguments))
        return processes[-1]

    monkeypatch.setattr(parallel_compile, "_start", recording)
    return processes


def run_three_kernels(threads=None, first=nf.negative):
    with nf.Graph() as graph:
        x = nf.placeholder("float32", [2, 3])
        fetches = nf.max(x, axis=0), nf.min(x, axis=1), first(x)
    with nf.Session(graph, threads=threads) as session:
        results = session.run(fetches, {x: np.arange(6).reshape(2, 3)})
    assert [r.tolist() for r in results] == [[3, 4, 5], [0, 3], [[0, -1, -2], [-3, -4, -5]]]


def test_a_worker_compiles_all_but_the_custom_ops(started, monkeypatch):
    compiling, compiled = parallel_compile.compiling, []

    @contextlib.contextmanager
    def patient(wanted, *rest):
        with compiling(wanted, *rest):
            assert started[0].wait(150) == 0
            compiled.extend(kernel for kernel in wanted if loader.stored(kernel))
            yield

    monkeypatch.setattr(parallel_compile, "compiling", patient)
    before = loader.counts.copy()
    run_three_kernels(first=nf.custom_op(lambda x: -x))
    assert len(started) == 1
    assert [type(kernel).__name__ for kernel in compiled].count("GeneratedKernel") == 2
    assert loader.counts["loaded"] - before["loaded"] == 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_no_worker_outlives_an_error_and_the_next_run_works(started, monkeypatch, error):
    def failing(total):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(compile_progress, "counter", failing)
        with pytest.raises(error):
            run_three_kernels()
    assert [psutil.pid_exists(process.pid) for process in started] == [False]
    run_three_kernels(threads=1)
    assert len(started) == 1


def test_a_worker_that_cannot_start_is_not_missed(started, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    run_three_kernels()
    assert not started


def test_a_worker_stops_when_its_parent_is_gone(started, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", os.getppid)
        process = parallel_compile._start([NestKernel()], tmp_path)
    assert (process.wait(150), list(tmp_path.iterdir())) == (0, [])


def test_each_helper_starts_once_when_only_its_own_kernel_is_missing(started, monkeypatch):
    monkeypatch.setattr(_system, "cores", lambda: 4)
    with nf.Graph() as graph:
        x = nf.placeholder("float32", [600, 600])
        y = nf.exp(x)
    for threads in 1, 4:
        before = set(threading.enumerate())
        with nf.Session(graph, threads=threads) as session:
            session.run(y, {x: np.zeros(x.shape)})
            assert len(set(threading.enumerate()) - before) == threads - 1


class Terminal(io.StringIO):
    def isatty(self):
        return True


LINES = [f"numflow: compiling kernels, {done} of 3 done" for done in range(3)]


@pytest.mark.parametrize(
    ("stream", "setting", "patience", "expected"),
    [
        (Terminal, "", 0, "".join(f"\r{line}" for line in [*LINES, " " * len(LINES[0]), ""])),
        (io.StringIO, "", 0, f"{LINES[0]}\n"),
        (Terminal, "0", 0, ""),
        (Terminal, "", 1000, ""),
    ],
)
def test_the_progress_line(monkeypatch, stream, setting, patience, expected):
    monkeypatch.setenv("NUMFLOW_PROGRESS", setting)
    monkeypatch.setattr(compile_progress, "PATIENCE_SECONDS", patience)
    monkeypatch.setattr(sys, "__stderr__", errors := stream())
    with contextlib.redirect_stderr(errors), compile_progress.counter(3) as report:
        for done in range(3):
            report(done)
    assert errors.getvalue() == expected


def test_a_long_wait_is_explained_unless_standard_error_is_gone(started, monkeypatch, capsys):
    monkeypatch.delenv("NUMFLOW_PROGRESS", raising=False)
    monkeypatch.setattr(compile_progress, "PATIENCE_SECONDS", 0)
    (closed := io.StringIO()).close()
    for stream in None, closed:
        with contextlib.redirect_stderr(stream), compile_progress.counter(1) as report:
            report(0)
    run_three_kernels(threads=1)
    assert capsys.readouterr() == ("", "numflow: compiling kernels, 0 of 4 done\n")


@pytest.mark.parametrize("limit", [("MAX_ENTRIES", 3), ("MAX_BYTES", 3500)])
def test_the_cache_drops_what_was_used_longest_ago_and_no_other_file(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(cache, *limit)
    keys = [digit * 40 for digit in "123450"]
    others = {"notes.txt", "a" * 40, f"{'a' * 40}_1.part"}  # Other tools name files by SHA-1 too.
    for name in *others, f"{keys[0]}.numflow-abc.part":
        (tmp_path / name).write_bytes(bytes(1000))
        os.utime(tmp_path / name, (0, 0))
    for age, key in enumerate(keys[:-1], 1):
        cache.write(tmp_path, key, bytes(1000))
        os.utime(tmp_path / f"{key}.numflow", (age, age))
    assert cache.read(tmp_path, keys[0])
    cache.write(tmp_path, keys[-1], bytes(1000))
    kept = {f"{key}.numflow" for key in (keys[0], keys[-2], keys[-1])}
    assert set(os.listdir(tmp_path)) == others | kept


def test_a_sweep_compiles_nothing_after_its_first_trial_in_flat_memory():
    def trials(numbers):
        for number in numbers:
            job = classifier(rate=10 ** (-number / 4))
            with nf.Session(job.graph, seed=number) as session:
                session.loop(job.train, 8)
        del job, session
        gc.collect()
        return tracemalloc.get_traced_memory()[0], psutil.Process().num_fds()

    trials([0])
    counts = loader.counts.copy()
    tracemalloc.start()
    try:
        (early, files), (late, still) = trials([1, 2]), trials(range(3, 9))
    finally:
        tracemalloc.stop()
    assert (loader.counts, still) == (counts, files)
    assert late - early < 6 * 4000  # One trial's graph alone is fifty times that.


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 1.5),
        ("0::/not/seen", {"cpu.max": "50000 100000"}, 0.5),
        ("0::/", {"cpu.max": "max 100000"}, np.inf),
        ("3:cpuset:/\n2:cpu,cpuacct:/job", {"cpu,cpuacct/job/cpu.cfs_quota_us": "300000"}, 3),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1"}, np.inf),
        (None, {}, np.inf),
    ],
)
def test_the_quota_is_the_least_of_all_control_groups(tmp_path, groups, files, quota):
    if groups:
        (tmp_path / "proc/self").mkdir(parents=True)
        (tmp_path / "proc/self/cgroup").write_text(f"{groups}\n")
    for name, text in files.items():
        (path := tmp_path / "sys/fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
        path.with_name("cpu.cfs_period_us").write_text("100000\n")
    assert _system._cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(
    ("quota", "asked", "threads"),
    [(0.2, None, 1), (2.5, None, 3), (np.inf, None, 6), (np.inf, 4, 4), (2, 8, 2)],
)
def test_the_thread_count_stays_within_affinity_and_quota(monkeypatch, quota, asked, threads):
    monkeypatch.setattr(device, "THREADS_PER_CORE", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setattr(_system, "_cpu_quota", lambda _: quota)
    with nf.Session(nf.Graph(), threads=asked) as session:
        assert session._engine.device.threads == threads
